"""The demo under its launchers, and the two functions as a block that is copied. Compiler runs are counted."""

import os
import shutil
import signal
import sys
from argparse import Namespace

import pytest
import two_hosts
from compiling import NO_PROBES, CountingCompiler
from harness import COMPILE, TORCHRUN, Launcher, edited_copy, records

import compile_cache_share as share

CPU = "--device=cpu"
NO_KERNELS = "build_model = lambda args: nn.Sequential(nn.Linear(args.hidden_size, 4, bias=False))"


def sources(run):
    lines = records(run.out, "rank=")
    assert set(lines[0]) == {"rank", "device", "source", "compile_s", "cache_hits", "cache_misses", "max_error"}
    assert set(run.done) == {"world_size", "followers_missed"}
    assert all(float(line["max_error"]) < 1e-4 for line in lines)
    assert all(line["cache_misses"] == "0" != line["cache_hits"] for line in lines if line["source"] != "compiled")
    return [line["source"] for line in lines]


@pytest.fixture(scope="module")
def first_job(tmp_path_factory):
    """A cold job under torchrun, with the CPU's vector code, which saves its bundle."""
    folder, temp = tmp_path_factory.mktemp("first job"), tmp_path_factory.mktemp("temp")
    launch, compiler = Launcher(folder), CountingCompiler(tmp_path_factory.mktemp("bin"))
    env = compiler.env | {"OMP_NUM_THREADS": 1}  # the compiler's path and the thread count are in torch's keys
    try:
        run = launch.torchrun(2, COMPILE, CPU, "--bundle=bundle", env=env | {"TMPDIR": temp}).succeeds()
        return Namespace(run=run, runs=compiler.runs, compiler=compiler, env=env, bundle=folder / "bundle", temp=temp)
    finally:
        launch.close()


@pytest.fixture
def bundle(first_job, tmp_path):
    return shutil.copy(first_job.bundle, tmp_path / "bundle")


@pytest.mark.slow
def test_a_follower_with_an_empty_cache_compiles_nothing(first_job):
    assert sources(first_job.run) == ["compiled", "rank0"] and set(first_job.runs) == {0}
    assert first_job.run.done["followers_missed"] == "0" and "Warning" not in first_job.run.err
    assert not [path for path in first_job.temp.rglob("*") if path.is_file()]


@pytest.mark.slow
def test_a_restart_from_the_bundle_compiles_nothing_on_any_rank(launch, first_job, bundle):
    before = first_job.compiler.runs
    run = launch.spawn(2, COMPILE, CPU, "--bundle=bundle", env=first_job.env).succeeds()
    assert sources(run) == ["bundle", "rank0"] and "start launcher=spawn backend=gloo world_size=2" in run.out
    assert first_job.compiler.runs == before and bundle.read_bytes() == first_job.bundle.read_bytes()


@pytest.mark.slow
def test_a_kernel_that_is_built_despite_hits_and_a_wrong_gradient_are_both_called_out(
    launch, tmp_path, first_job, bundle
):
    faults = """
    def install(bundle, source, real=install):
        shipped = real(bundle, source)
        kernel = min(name for name in shipped if ".main." in name)
        Path(cache_folders()[0], kernel).unlink()
        return shipped - {kernel}

    def compile_shared(model, *args, real=compile_shared, **kwargs):
        compiled = real(model, *args, **kwargs)
        next(model.parameters()).register_hook(lambda grad: grad * 1.01)
        return compiled
    """
    before, script = first_job.compiler.runs, edited_copy(COMPILE, tmp_path, faults)
    run = launch.ranks(1, script, CPU, "--bundle=bundle", env=first_job.env)[0].refuses("stale", "differ from eager")
    (line,) = records(run.out, "rank=")
    assert (line["source"], line["cache_misses"]) == ("compiled", "0") and "done" not in run.out
    assert first_job.compiler.runs - before == {0: 1}


def test_the_demo_shares_one_region_of_a_model_with_dropout(launch, tmp_path, compiler, hardware):
    edit = "build_model = lambda args: nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Dropout()) for _ in 'abc'))"
    count, args = hardware.up_to(2), [hardware.flag, "--regional", "--hidden-size=8"]
    runs = launch.ranks(count, edited_copy(COMPILE, tmp_path, edit), *args, env=compiler.env | NO_PROBES)
    leader, *_ = [run.succeeds() for run in runs]
    assert sources(leader) == ["compiled", "rank0"][:count] and set(compiler.runs) == {0}


@pytest.mark.slow
def test_two_hosts_connect_with_no_variable_set_and_no_share_lets_both_compile(launch, tmp_path):
    if reason := two_hosts.unavailable():
        pytest.skip(reason)
    forget = """
    def demo(*args, real=demo):  # as if the caller's group were NCCL's, so that compile_shared has to choose too
        del os.environ["GLOO_SOCKET_IFNAME"]
        return real(*args)
    """
    hosts, meet = two_hosts.Hosts(launch), ["--nnodes=2", "--master_addr=host0", "--nproc_per_node=1"]
    args = [edited_copy(COMPILE, tmp_path, NO_KERNELS, forget), CPU, "--no-share", "--inference", "--timeout=60"]
    runs = [hosts.start(node, *TORCHRUN, f"--node_rank={node}", *meet, *args, env=NO_PROBES) for node in (0, 1)]
    leader, _ = [run.succeeds() for run in runs]
    assert sources(leader) == ["compiled"] * 2 and leader.done["followers_missed"] == "0"


@pytest.mark.slow
@pytest.mark.parametrize(("send", "signum"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)])
def test_ctrl_c_or_a_kill_leaves_no_process_and_no_cache(launch, tmp_path, send, signum):
    (temp := tmp_path / "temp").mkdir()
    script = edited_copy(COMPILE, tmp_path, "def step(*_):\n    Path('compiling').touch()\n    time.sleep(1000)")
    run = launch.spawn(1, script, CPU, env={"TMPDIR": temp}).until((tmp_path / "compiling").exists)
    assert list(temp.glob("compile-cache-*"))
    send(run.pid, signum)
    run.fails(within=25)
    assert not list(temp.glob("compile-cache-*"))


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        *((f"--{flag}=0", {}, "at least 1") for flag in ("hidden-size", "num-layers", "compile-timeout", "nprocs")),
        ("--bundle=x --no-share", {}, "no use for --bundle"),
        ("--nprocs=2", {"RANK": "0", "WORLD_SIZE": "1"}, "leave out --nprocs"),
        ("", {"OMPI_COMM_WORLD_SIZE": "2"}, "each copy would run alone"),
        ("", {"SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, "2 tasks, but only one was started"),
    ],
)
def test_a_mistaken_command_is_refused(monkeypatch, capsys, flags, env, message):
    os.environ.update(env)
    monkeypatch.setattr(sys, "argv", ["demo", *flags.split()])
    with pytest.raises(SystemExit) as refusal:
        share.main()
    assert message in f"{refusal.value} {capsys.readouterr().err}"


@pytest.mark.parametrize(("wanted", "message"), [("cpu", r"absent was not found. Install g\+\+"), ("cuda", "0 GPUs")])
def test_a_missing_compiler_or_gpu_gets_a_clear_message(fake_gpus, monkeypatch, wanted, message):
    os.environ["CXX"] = "absent"
    fake_gpus(0)
    monkeypatch.setattr(share.mp, "parent_process", lambda: None)
    with pytest.raises(SystemExit, match=message):
        share.choose_device(wanted)


def test_all_that_is_above_the_demo_stands_alone(launch, tmp_path):
    pytest.importorskip("ruff")
    block, _ = COMPILE.read_text().split("# ==== The demo")
    (tmp_path / "block.py").write_text(block)
    assert "def compile_shared" in block and "def pin_gpu" in block
    launch.python("-m", "ruff", "check", "--isolated", "--select=F821", "block.py").succeeds()
