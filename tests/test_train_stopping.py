"""Signals and faults end training soon and loudly, and leave no process behind."""

import os
import signal
import socket

import pytest
from harness import TRAIN, edited_copy
from training import ENDLESS, SYNTHETIC, at_step, checkpoint

pytestmark = pytest.mark.slow
SOON = 25  # below Slurm's and torchrun's 30 s of grace, and far below the default --timeout


@pytest.fixture
def training(launch, tmp_path, hardware):
    """Start an endless run. Returns it once it trains, and the pid of its last rank."""

    def start(launcher, *args, edit="", count=None):
        count = count or hardware.up_to(2)
        report = at_step(3, count - 1, "Path('p').write_text(str(os.getpid())); Path('p').rename('pid')")
        args = [SYNTHETIC, ENDLESS, hardware.flag, "--checkpoint=c", "--checkpoint-every=1000000", *args]
        run = getattr(launch, launcher)(count, edited_copy(TRAIN, tmp_path, report, edit), *args)
        run.until((tmp_path / "pid").exists)
        return run, int((tmp_path / "pid").read_text())

    return start


@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
def test_sigterm_to_the_launcher_saves_and_exits_non_zero(training, tmp_path, launcher):
    run, _ = training(launcher)
    os.kill(run.pid, signal.SIGTERM)
    run.fails(within=SOON)
    assert f"stopped by SIGTERM at step {checkpoint(tmp_path / 'c')['step']} " in run.err


def test_sigterm_to_one_rank_stops_all_soon_even_when_steps_are_slow(training, tmp_path):
    slow = """
    def build_model(fast=build_model):
        model = fast()
        model.register_forward_hook(lambda *_: time.sleep(0.6))
        return model
    """
    run, rank = training("spawn", edit=slow)
    os.kill(rank, signal.SIGTERM)
    run.refuses("stopped by SIGTERM", within=SOON)
    assert 3 <= checkpoint(tmp_path / "c")["step"] < 10


@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
def test_ctrl_c_ends_everything(training, launcher):
    run, _ = training(launcher, "--workers=1")
    os.killpg(run.pid, signal.SIGINT)
    run.fails(within=SOON)


def test_sigkill_to_the_parent_leaves_no_orphans(training):
    # mp.spawn's own safeguard is a SIGINT on Linux. Ours must not need it.
    deaf = "def build_model(build=build_model):\n    signal.signal(signal.SIGINT, signal.SIG_IGN)\n    return build()"
    run, _ = training("spawn", "--workers=1", edit=deaf)
    os.kill(run.pid, signal.SIGKILL)
    run.fails(within=SOON)


def test_a_killed_rank_fails_the_job(training):
    run, rank = training("spawn")
    os.kill(rank, signal.SIGKILL)
    run.fails("SIGKILL", within=SOON)


def test_a_frozen_rank_fails_the_job_within_the_timeout(training, hardware):
    run, rank = training("spawn", "--timeout=8", count=hardware.exactly(2))
    os.kill(rank, signal.SIGSTOP)
    assert "timed out" in run.fails(within=8 + SOON + 60 * (hardware.device == "cuda")).err.lower()


def test_a_bug_in_a_loader_worker_keeps_its_traceback_and_ends_the_rank(launch, tmp_path, hardware):
    bug = """
    def collate(batch):
        assert torch.utils.data.get_worker_info() is None, "a bug in the data"
        return batch
    """
    (run,) = launch.ranks(1, edited_copy(TRAIN, tmp_path, bug), SYNTHETIC, hardware.flag, "--workers=1")
    run.until(lambda: "a bug in the data" in run.err).fails("Traceback", within=SOON)


def test_an_absent_rank_fails_the_rendezvous_with_advice(launch, hardware):
    args = [TRAIN, SYNTHETIC, hardware.flag, "--timeout=2"]
    for run in [launch.ranks(2, *args, only=[rank], env={"LOCAL_RANK": 0})[0] for rank in (0, 1)]:  # two ports
        run.refuses("rendezvous failed", "every rank started", "MASTER_ADDR", "GLOO_SOCKET_IFNAME", within=60)


def test_a_taken_port_is_named(launch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        (run,) = launch.ranks(1, TRAIN, SYNTHETIC, env={"MASTER_PORT": taken.getsockname()[1]})
        run.refuses("EADDRINUSE", "MASTER_PORT is free", within=60)


def test_a_first_collective_that_never_returns_fails_with_advice(launch, tmp_path, hardware):
    # This stands in for broken peer-to-peer, where NCCL blocks beyond the reach of torch's timeout.
    script = edited_copy(TRAIN, tmp_path, "dist.all_reduce = lambda tensor: time.sleep(1000)")
    (run,) = launch.ranks(1, script, SYNTHETIC, hardware.flag, "--timeout=2")
    run.refuses("first collective failed", "NCCL_P2P_DISABLE=1" if hardware.device == "cuda" else "Check", within=60)
