"""Followers and restarts compile nothing, give eager's results, and never wait for ever."""

import os
import shutil
import signal
from argparse import Namespace

import pytest
from compiling import NO_PROBES, CountingCompiler
from harness import COMPILE, Launcher, edited_copy, records

pytestmark = pytest.mark.slow
CPU = "--device=cpu"


@pytest.fixture(scope="module")
def first_job(tmp_path_factory):
    """A cold job on two nodes, which saves its bundle."""
    folder = tmp_path_factory.mktemp("first job")
    launch, compiler = Launcher(folder), CountingCompiler(tmp_path_factory.mktemp("bin"))
    env = compiler.env | {"OMP_NUM_THREADS": 1}  # the compiler's path and the thread count are in torch's keys
    temps = [tmp_path_factory.mktemp("node") for _ in range(2)]
    try:
        runs = launch.nodes(1, [[COMPILE, CPU, "--bundle=bundle"]] * 2, [env | {"TMPDIR": t} for t in temps])
        leader, _ = [run.succeeds() for run in runs]
        return Namespace(
            run=leader, runs=compiler.runs, compiler=compiler, env=env, bundle=folder / "bundle", temps=temps
        )
    finally:
        launch.close()


@pytest.fixture
def bundle(first_job, tmp_path):
    return shutil.copy(first_job.bundle, tmp_path / "bundle")


def sources(run):
    lines = records(run.out, "rank=")
    assert set(lines[0]) == {"rank", "device", "source", "compile_s", "cache_hits", "cache_misses", "max_error"}
    assert set(run.done) == {"world_size", "followers_missed"}
    assert all(float(line["max_error"]) < 1e-4 for line in lines)
    assert all(line["cache_misses"] == "0" != line["cache_hits"] for line in lines if line["source"] != "compiled")
    return [line["source"] for line in lines]


def test_a_follower_on_another_node_compiles_nothing(first_job):
    assert sources(first_job.run) == ["compiled", "rank0"]
    assert set(first_job.runs) == {0}
    assert first_job.run.done["followers_missed"] == "0" and "Warning" not in first_job.run.err
    assert not [path for temp in first_job.temps for path in temp.iterdir() if "torchelastic" not in path.name]


def test_a_restart_from_the_bundle_compiles_nothing_on_any_rank(launch, first_job, bundle):
    before, env = first_job.compiler.runs, first_job.env
    run = launch.spawn(3, COMPILE, CPU, "--bundle=bundle", env=env).succeeds()
    assert sources(run) == ["bundle", "rank0", "rank0"]
    assert first_job.compiler.runs == before and bundle.read_bytes() == first_job.bundle.read_bytes()


def test_control_torchs_artifact_alone_recompiles_and_is_called_out(launch, tmp_path, first_job, bundle):
    artifact_alone = """
    def install(bundle, source, ours=install):
        shipped = ours(bundle, source)
        kernels = {name for name in shipped if source == "rank0" and ".main." in name}
        for name in kernels:  # the probes of the CPU stay, since they are slow to build
            (cache_state().folder / name).unlink()
        return shipped - kernels
    """
    before, env = first_job.compiler.runs, first_job.env
    script = edited_copy(COMPILE, tmp_path, artifact_alone)
    leader, _ = [run.succeeds() for run in launch.ranks(2, script, CPU, "--bundle=bundle", env=env)]
    assert set(first_job.compiler.runs - before) == {1}
    follower = records(leader.out, "rank=1")[0]
    assert (follower["source"], follower["cache_misses"]) == ("compiled", "0")
    assert "rank(s) [1] missed" in leader.err


def test_a_stale_bundle_is_rebuilt_while_followers_outwait_the_timeout(launch, tmp_path, first_job, bundle):
    slow = """
    def pack(real=pack):
        time.sleep(11)
        return real()
    """
    before, env = first_job.compiler.runs, first_job.env
    args = [CPU, "--bundle=bundle", "--regional", "--inference", "--hidden-size=32", "--num-layers=9", "--timeout=10"]
    leader, _ = [run.succeeds() for run in launch.ranks(2, edited_copy(COMPILE, tmp_path, slow), *args, env=env)]
    assert sources(leader) == ["compiled", "rank0"] and "stale" in leader.err
    assert records(leader.out, "rank=0")[0]["cache_misses"] == "1"  # one block, forward only
    assert set(first_job.compiler.runs - before) == {0} and bundle.read_bytes() != first_job.bundle.read_bytes()


def test_results_that_differ_from_eager_fail_the_run(launch, tmp_path, first_job, bundle):
    wrong_gradient = """
    def compile_shared(model, *args, real=compile_shared, **kwargs):
        compiled = real(model, *args, **kwargs)
        next(model.parameters()).register_hook(lambda grad: grad * 1.01)
        return compiled
    """
    script, env = edited_copy(COMPILE, tmp_path, wrong_gradient), first_job.env
    assert "done" not in launch.ranks(1, script, CPU, "--bundle=bundle", env=env)[0].refuses("differ from eager").out


def test_no_share_lets_every_rank_compile(launch, compiler, hardware):
    count, args = hardware.up_to(2), [hardware.flag, "--no-share", "--inference", "--num-layers=1"]
    leader, *_ = [run.succeeds() for run in launch.ranks(count, COMPILE, *args, env=compiler.env | NO_PROBES)]
    assert sources(leader) == ["compiled"] * count and set(compiler.runs) == set(range(count))


def test_the_function_keeps_the_models_state_and_works_in_a_users_cache(launch, tmp_path, compiler, cold):
    users_program = """
    def main():
        dist.init_process_group("gloo")
        torch.manual_seed(dist.get_rank())
        model, inputs = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()), torch.randn(4, 8)
        model[0].bias.grad = torch.ones(8)

        def state():
            rng = [torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1:3]]
            return copy.deepcopy([model.state_dict(), [parameter.grad for parameter in model.parameters()], rng])

        def warm_up(compiled):
            compiled(inputs).sum().backward()
            torch.optim.SGD(model.parameters(), lr=random.random() + np.random.rand()).step()

        before = state()
        compiled = compile_shared(model, warm_up, bundle_path="notes.txt")
        torch.testing.assert_close(state(), before, rtol=0, atol=0)
        with torch.compiler.set_stance("fail_on_recompile"):
            warm_up(compiled)
        dist.barrier()
        os._exit(0)
    """
    (tmp_path / "notes.txt").write_text("my notes")
    (tmp_path / "real/ab").mkdir(parents=True)
    (tmp_path / "real/ab/unrelated.main.so").touch()
    (tmp_path / "cache0").symlink_to("real")
    script = edited_copy(COMPILE, tmp_path, users_program)
    leader, follower = [run.succeeds() for run in launch.ranks(2, script, env=cold)]
    assert set(compiler.runs) == {0} and "warning" not in follower.err
    assert (tmp_path / "notes.txt").read_text() == "my notes" and "not a readable bundle" in leader.err
    assert not (tmp_path / "cache1/ab/unrelated.main.so").exists()


@pytest.mark.parametrize(
    ("fault", "flag", "message"),
    [
        ("1 / 0", "--seed=0", "rank 0 failed to compile: division by zero"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "--seed=0", "by peer"),
        ("time.sleep(1000)", "--compile-timeout=2", "Timed out"),
    ],
)
def test_a_follower_does_not_wait_for_a_rank_0_that_failed(launch, tmp_path, hardware, fault, flag, message):
    script = edited_copy(COMPILE, tmp_path, f"def step(*_):\n    {fault}")
    launch.ranks(hardware.exactly(2), script, hardware.flag, flag)[1].fails(message, within=60)


def test_ctrl_c_leaves_no_process_and_no_cache(launch, tmp_path, hardware):
    (temp := tmp_path / "temp").mkdir()
    run = launch.spawn(hardware.up_to(2), COMPILE, hardware.flag, env={"TMPDIR": temp})
    run.until(lambda: "start" in run.out and list(temp.glob("compile-cache-*/??")))
    os.killpg(run.pid, signal.SIGINT)
    run.fails(within=25)
    assert not list(temp.glob("compile-cache-*"))


def test_a_missing_compiler_gets_a_clear_message(launch):
    launch.ranks(1, COMPILE, CPU, env={"CXX": "no-such-compiler"})[0].refuses("no-such-compiler", "Install g++")
