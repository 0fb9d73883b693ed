"""The pin, and sharing Triton's kernels. These assert no computed value, so without GPUs they use the stand-in."""

import shutil

import pytest
from compiling import NO_PROBES, CountingCompiler, compiled_training
from harness import COMPILE, edited_copy, importing_the_scripts, records

pytestmark = [pytest.mark.gpu(2), pytest.mark.usefixtures("gpus")]
PIN = "import os, torch\nfrom compile_cache_share import compile_shared, pin_gpu\n"
SECOND_TASK = {"SLURM_LOCALID": 1, "SLURM_GTIDS": "4,5", "SLURM_GPUS_ON_NODE": 2}
SHARE = f"""{PIN}
import gc
pin_gpu()
torch.distributed.init_process_group("gloo")  # the stand-in's NCCL waits for no other rank
model, report = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.NORM(8)).cuda(), {{}}
compile_shared(model, lambda model: model(torch.ones(4, 8).cuda()).sum().backward(), report=report)
print(report["source"], "StaticTritonCompileResult" in {{type(value).__name__ for value in gc.get_objects()}})
"""


@pytest.fixture
def compiler(tmp_path):
    return CountingCompiler(tmp_path, ptxas=True)


@pytest.mark.parametrize(
    ("env", "seen"),
    [
        ({"RANK": 7, "LOCAL_RANK": 1}, "1"),
        ({"LOCAL_RANK": 1, "CUDA_VISIBLE_DEVICES": "1, 0"}, "0"),
        (SECOND_TASK | {"CUDA_VISIBLE_DEVICES": "0,1"}, "1"),  # --gres=gpu:2
        (SECOND_TASK | {"CUDA_VISIBLE_DEVICES": "1"}, "1"),  # --gpus-per-task=1
    ],
)
def test_a_rank_sees_its_own_gpu_alone(quick, env, seen):
    code = "pin_gpu()\nprint(os.environ['CUDA_VISIBLE_DEVICES'], torch.ones(1).cuda().device)"
    assert quick.program(PIN + code, env=env).succeeds().out == f"{seen} cuda:0\n"


@pytest.mark.parametrize(
    ("code", "env", "cause"),
    [
        ("pin_gpu()", {"LOCAL_RANK": 1, "CUDA_VISIBLE_DEVICES": "0,-1,1"}, "2 ranks on this node but 1 GPU"),
        ("pin_gpu()", SECOND_TASK | {"SLURM_GPUS_ON_NODE": 1, "CUDA_VISIBLE_DEVICES": 0}, "but 1 GPU"),
        ("pin_gpu()", {"OMPI_COMM_WORLD_SIZE": 2}, "LOCAL_RANK"),
        ("def rank(_): pin_gpu()\nif __name__ == '__main__': torch.multiprocessing.spawn(rank)", {}, "LOCAL_RANK"),
        ("torch.cuda.is_available()\npin_gpu()", {}, "too late"),
    ],
)
def test_ranks_never_end_up_on_one_gpu(quick, code, env, cause):
    quick.program(PIN + code, env=env).fails(cause)


@pytest.mark.slow
@pytest.mark.parametrize(("cache", "is_on"), [("cache", True), ("cache{rank}", False)])
def test_the_static_launcher_is_on_only_if_all_caches_have_one_path(quick, tmp_path, cache, is_on):
    runs = quick.program(SHARE.replace("NORM", "LayerNorm"), ranks=2, env={"TORCHINDUCTOR_CACHE_DIR": tmp_path / cache})
    assert [run.succeeds().out for run in runs] == [f"compiled {is_on}\n", f"rank0 {is_on}\n"]


@pytest.mark.slow
def test_with_a_sync_batch_norm_every_rank_compiles_and_none_hangs(quick, tmp_path):
    runs = quick.program(SHARE.replace("NORM", "SyncBatchNorm"), ranks=2, env={"TORCHINDUCTOR_CACHE_DIR": tmp_path})
    assert all(run.succeeds(within=60) for run in runs) and "every rank compiles" in runs[0].err


@pytest.mark.slow
def test_followers_and_later_jobs_in_other_folders_run_neither_ptxas_nor_a_c_compiler(launch, tmp_path, compiler):
    edit = "build_model = lambda args: nn.LayerNorm(128)\n"
    edit += "demo = lambda *args, real=demo: real(*args) | {'max_error': 0}"  # the stand-in computes nothing
    script, env = edited_copy(COMPILE, tmp_path, edit), compiler.env | NO_PROBES
    (temp := tmp_path / "temp").mkdir()
    first = launch.spawn(2, script, "--bundle=bundle", env=env | {"TMPDIR": temp}).succeeds()
    assert "backend=nccl" in first.out and set(before := compiler.runs) == {0}

    shutil.rmtree(temp)
    temp.touch()  # so that no one can make the first job's cache folder again
    second = launch.spawn(2, script, "--bundle=bundle", env=env).succeeds()
    assert [line["source"] for line in records(second.out, "rank=")] == ["bundle", "rank0"] and compiler.runs == before


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["spawn", "torchrun"])
def test_compiled_training_gives_each_rank_its_own_gpu_and_only_rank_0_compiles(launch, tmp_path, compiler, launcher):
    env = compiler.env | NO_PROBES | importing_the_scripts()
    run = getattr(launch, launcher)(2, *compiled_training(tmp_path), "--epochs=1", env=env).succeeds()
    assert sorted(line["gpu"] for line in records(run.out, "pinned")) == ["0", "1"] and "backend=nccl" in run.out
    assert set(compiler.runs) == {0} and not run.warnings
