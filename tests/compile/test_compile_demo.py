"""The demo and the recipe under their launchers, with the compiler's runs counted. tests/slurm has it under srun."""

import os
import shutil
import signal
from argparse import Namespace
from contextlib import closing

import pytest
import two_hosts
from compiling import NO_NEW_VARIABLES_WHILE_COMPILING, WARM_COMPILER, CountingCompiler, compiled_training
from harness import COMPILE, TORCHRUN, Launcher, edited_copy, importing_the_scripts, records

CPU = "--device=cpu"


def sources(run):
    lines = records(run.out, "rank=")
    assert set(lines[0]) == {"rank", "device", "source", "compile_s", "cache_hits", "cache_misses", "max_error"}
    assert run.done == {"world_size": str(len(lines)), "followers_missed": "0"}
    return [line["source"] for line in lines]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A cold job under torchrun, with the CPU's vector code, which saves its bundle."""
    folder, temp = tmp_path_factory.mktemp("first job"), tmp_path_factory.mktemp("temp")
    compiler = CountingCompiler(tmp_path_factory.mktemp("bin"))  # its path is in torch's keys
    script = edited_copy(COMPILE, folder, NO_NEW_VARIABLES_WHILE_COMPILING)
    with closing(Launcher(folder)) as launch:
        run = launch.torchrun(2, script, CPU, "--bundle=bundle", env=compiler.env | {"TMPDIR": temp}).succeeds()
    return Namespace(run=run, runs=compiler.runs, compiler=compiler, bundle=folder / "bundle", temp=temp)


@pytest.mark.slow
def test_a_follower_with_an_empty_cache_compiles_nothing(first):
    assert sources(first.run) == ["compiled", "rank0"] and set(first.runs) == {0}
    assert not [path for path in first.temp.rglob("*") if path.is_file()]


@pytest.mark.slow
def test_a_restart_from_the_bundle_under_plain_python_compiles_nothing_on_any_rank(launch, first, tmp_path):
    shutil.copy(first.bundle, tmp_path)
    run = launch.python(COMPILE, CPU, "--bundle=bundle", env=first.compiler.env).succeeds()
    assert sources(run) == ["bundle", "rank0"] and "start launcher=spawn backend=gloo world_size=2" in run.out
    assert first.compiler.runs == first.runs


@pytest.mark.parametrize("flag", ["--regional", "--no-share", "--inference"])
def test_the_demo_runs_your_own_model_with_dropout(tmp_path, flag, hardware):
    edit = "build_model = lambda _: nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.Dropout()) for _ in 'ab'))"
    with closing(Launcher(tmp_path, preload=WARM_COMPILER if hardware.device == "cpu" else None)) as launch:
        run = launch.spawn(hardware.exactly(2), edited_copy(COMPILE, tmp_path, edit), hardware.flag, flag).succeeds()
    assert sources(run) == ["compiled", "compiled" if flag == "--no-share" else "rank0"]


@pytest.mark.slow
def test_compiled_training_learns(tmp_path):
    with closing(Launcher(tmp_path, preload=WARM_COMPILER)) as launch:
        run = launch.spawn(2, *compiled_training(tmp_path), CPU, "--epochs=10", env=importing_the_scripts()).succeeds()
    assert float(run.done["test_accuracy"]) > 0.8 and not run.warnings


def test_the_demo_fails_if_a_gradient_differs_from_eagers(quick, tmp_path):
    edit = "def compile_shared(model, *_, **__):\n    next(model.parameters()).register_hook(lambda grad: grad * 1.01)"
    quick.python(edited_copy(COMPILE, tmp_path, f"{edit}\n    return model"), CPU).fails("differ from eager")


def test_ctrl_c_leaves_no_process_and_no_cache(quick, tmp_path):
    edit = "tempfile.tempdir = os.getcwd()\ndef step(*_):\n    Path('compiling').touch()\n    time.sleep(1000)"
    run = quick.python(edited_copy(COMPILE, tmp_path, edit), CPU).until((tmp_path / "compiling").exists)
    assert list(tmp_path.glob("compile-cache-*"))
    os.killpg(run.pid, signal.SIGINT)
    assert run.ends(within=25) != 0 and not list(tmp_path.glob("compile-cache-*"))


@pytest.mark.slow
def test_all_that_is_above_the_demo_stands_alone_and_connects_two_stock_ubuntu_hosts(launch, tmp_path):
    if reason := two_hosts.unavailable():
        pytest.skip(reason)
    use = "pin_gpu()\ndist.init_process_group('gloo')\n"
    use += "del os.environ['GLOO_SOCKET_IFNAME']  # as if that group were NCCL's\ncompile_shared(nn.ReLU(), id)"
    (tmp_path / "own.py").write_text(COMPILE.read_text().split("# ==== The demo")[0] + use)
    hosts, args = two_hosts.Hosts(launch), ["--nnodes=2", "--master_addr=host0", "own.py"]
    env = {"GLOO_SOCKET_IFNAME": "eth0"}
    runs = [hosts.start(node, *TORCHRUN, f"--node_rank={node}", *args, env=env) for node in (0, 1)]
    assert all(run.succeeds() for run in runs)
