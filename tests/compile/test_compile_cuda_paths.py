"""Triton's kernels are shared too. These assert no computed value, so without GPUs they use the stand-in."""

import shutil
import sys

import pytest
from compiling import NO_PROBES, CountingCompiler
from harness import COMPILE, edited_copy, free_port, records

pytestmark = [pytest.mark.gpu(2), pytest.mark.usefixtures("gpus"), pytest.mark.slow]
# Each rank says which GPUs it sees, and which launchers its kernels have.
TELLING = """
build_model = lambda args: nn.Sequential(nn.Linear(args.hidden_size, 8), nn.LayerNorm(8), nn.GELU())

def demo(*args, real=demo):
    report = real(*args) | {"max_error": 0, "gpus": os.environ["CUDA_VISIBLE_DEVICES"]}
    kinds = {type(value).__name__ for value in gc.get_objects()}
    launchers = {"static": "StaticTritonCompileResult", "triton": "TritonCompileResult"}
    return report | {"launchers": "+".join(name for name, kind in launchers.items() if kind in kinds)}
"""


@pytest.fixture
def compiler(tmp_path):
    return CountingCompiler(tmp_path, ptxas=True)


def told(run):
    lines = records(run.out, "rank=")
    assert "backend=nccl" in run.out and {line["device"] for line in lines} == {"cuda:0"}
    assert len({line["gpus"] for line in lines if "," not in line["gpus"]}) == 2
    return [(line["source"], line["launchers"]) for line in lines]


def test_a_follower_with_an_empty_cache_at_the_same_path_compiles_nothing_and_keeps_the_static_launcher(
    launch, tmp_path, compiler, unshare
):
    (cache := tmp_path / "cache").mkdir()
    one_path = f"import contextlib\nscratch_folder = lambda: contextlib.nullcontext({str(cache)!r})"
    script = edited_copy(COMPILE, tmp_path, TELLING, one_path)
    on_its_own_node = [*unshare, "sh", "-c", 'mount -t tmpfs none cache && exec "$@"', "sh", sys.executable]
    env = compiler.env | NO_PROBES | {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    runs = [launch.start(*on_its_own_node, script, env=env | {"RANK": i, "LOCAL_RANK": i}) for i in (0, 1)]
    leader, _ = [run.succeeds() for run in runs]
    assert told(leader) == [("compiled", "static"), ("rank0", "static")]
    assert set(compiler.runs) == {0} and not list(cache.iterdir())


def test_followers_and_later_jobs_in_other_folders_run_neither_ptxas_nor_a_c_compiler(launch, tmp_path, compiler):
    script, env = edited_copy(COMPILE, tmp_path, TELLING), compiler.env | NO_PROBES
    (first := tmp_path / "first").mkdir()
    leader, _ = [run.succeeds() for run in launch.ranks(2, script, "--bundle=bundle", env=env | {"TMPDIR": first})]
    assert told(leader) == [("compiled", "triton"), ("rank0", "triton")] and set(compiler.runs) == {0}

    shutil.rmtree(first)
    first.touch()  # so that no one can make the first job's cache folder again
    before = compiler.runs
    run = launch.spawn(2, script, "--bundle=bundle", env=env).succeeds()
    assert told(run) == [("bundle", "triton"), ("rank0", "triton")] and compiler.runs == before


def test_a_cuda_query_before_the_pin_is_an_error(launch):
    program = "import torch, compile_cache_share\ntorch.cuda.is_available()\ncompile_cache_share.pin_gpu()"
    launch.program(program).refuses("the pin came too late: CUDA started with")
