"""Signals and faults end training soon and loudly, and leave no process behind."""

import os
import re
import signal

import pytest
from harness import TRAIN, edited_copy, wait_until
from training import ENDLESS, SYNTHETIC, at_step, checkpoint

pytestmark = pytest.mark.slow
SOON = 25  # below Slurm's and torchrun's 30 s of grace, and far below the default --timeout


@pytest.fixture
def training(quick, tmp_path, hardware):
    """Start an endless run. Returns it once it trains, and the pid of its last rank."""

    def start(launcher, *args, edit="", count=None):
        count = count or hardware.up_to(2)
        report = at_step(3, count - 1, "Path('p').write_text(str(os.getpid())); Path('p').rename('pid')")
        args = [SYNTHETIC, ENDLESS, hardware.flag, "--checkpoint=c", "--checkpoint-every=1000000", *args]
        run = getattr(quick, launcher)(count, edited_copy(TRAIN, tmp_path, report, edit), *args)
        run.until((tmp_path / "pid").exists)
        return run, int((tmp_path / "pid").read_text())

    return start


@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
def test_sigterm_to_the_launcher_or_to_loader_workers_too_saves_and_exits_non_zero(training, tmp_path, launcher):
    run, _ = training(launcher, "--workers=1")
    os.kill(run.pid, signal.SIGTERM)  # which torchrun passes on to the workers, as Slurm does
    run.fails(within=SOON)
    assert f"stopped by SIGTERM at step {checkpoint(tmp_path / 'c')['step']}." in run.err


def test_ctrl_c_ends_everything(training):
    run, _ = training("spawn", "--workers=1")
    os.killpg(run.pid, signal.SIGINT)
    run.fails(within=SOON)


@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
def test_sigkill_to_the_parent_leaves_no_orphans(training, launcher):
    # mp.spawn's own safeguard is a SIGINT on Linux. Ours must not need it.
    deaf = "def build_model(build=build_model):\n    signal.signal(signal.SIGINT, signal.SIG_IGN)\n    return build()"
    run, _ = training(launcher, "--workers=1", edit=deaf)
    os.kill(run.pid, signal.SIGKILL)
    run.fails(within=SOON)


def test_a_killed_rank_fails_the_job(training):
    run, rank = training("spawn", "--workers=1")
    os.kill(rank, signal.SIGKILL)
    run.fails("SIGKILL", within=SOON)


def test_a_frozen_rank_fails_the_job_within_the_timeout(training, hardware):
    timeout, grace = (60, 90) if hardware.device == "cuda" else (8, SOON)  # NCCL is slow to start
    run, rank = training("spawn", f"--timeout={timeout}", count=hardware.exactly(2))
    os.kill(rank, signal.SIGSTOP)
    assert re.search("(?i)timed? ?out", run.fails(within=timeout + grace).err)


def test_a_forked_helper_dies_of_its_sigterm_and_the_run_goes_on(quick, tmp_path):
    helper = """
    def lr_factor(step, total):
        if step == 2:
            started = mp.get_context("fork").Event()
            helper = mp.get_context("fork").Process(target=lambda: started.set() or time.sleep(1000))
            helper.start()
            started.wait()
            helper.terminate()
            helper.join(10)
            assert helper.exitcode == -signal.SIGTERM
        return 1
    """
    (run,) = quick.ranks(1, edited_copy(TRAIN, tmp_path, helper), SYNTHETIC, "--device=cpu")
    assert run.succeeds(60).done["steps"] == "20"


def test_a_bug_in_a_loader_worker_keeps_its_traceback_and_ends_the_rank(quick, tmp_path, hardware):
    bug = """
    def collate(batch):
        assert torch.utils.data.get_worker_info() is None, "a bug in the data"
        return batch
    """
    (run,) = quick.ranks(1, edited_copy(TRAIN, tmp_path, bug), SYNTHETIC, hardware.flag, "--workers=1")
    run.until(lambda: "a bug in the data" in run.err).fails("Traceback", within=SOON)


def test_a_first_collective_that_never_returns_fails_with_advice(quick, tmp_path, hardware):
    # This stands in for broken peer-to-peer, where NCCL blocks beyond the reach of torch's timeout.
    script = edited_copy(TRAIN, tmp_path, "dist.all_reduce = lambda tensor: time.sleep(1000)")
    (run,) = quick.ranks(1, script, SYNTHETIC, hardware.flag, "--timeout=2")
    run.refuses("first collective failed", "NCCL_P2P_DISABLE=1", within=60)


def test_ranks_whose_torchrun_was_killed_while_they_started_end(quick, tmp_path):
    late = "Path('started').touch()\nwhile not os.path.exists('killed'): time.sleep(0.05)"
    run = quick.torchrun(1, edited_copy(TRAIN, tmp_path, late), SYNTHETIC).until((tmp_path / "started").exists)
    os.kill(run.pid, signal.SIGKILL)
    wait_until(run.process.poll)
    (tmp_path / "killed").touch()
    run.fails("rendezvous failed", within=SOON)
