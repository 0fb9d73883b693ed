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


@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
def test_sigkill_to_the_parent_leaves_no_orphans(training, launcher):
    # mp.spawn's own safeguard is a SIGINT on Linux. Ours must not need it.
    deaf = "def build_model(build=build_model):\n    signal.signal(signal.SIGINT, signal.SIG_IGN)\n    return build()"
    run, _ = training(launcher, "--workers=1", edit=deaf)
    os.kill(run.pid, signal.SIGKILL)
    run.fails(within=SOON)


def test_a_killed_rank_fails_the_job(training):
    run, rank = training("spawn")
    os.kill(rank, signal.SIGKILL)
    run.fails("SIGKILL", within=SOON)


def test_a_frozen_rank_fails_the_job_within_the_timeout(training, hardware):
    if hardware.device == "cuda":  # NCCL is slow to start, and its watchdog may speak first, in words of its own
        timeout, grace, message = 60, 90, "imeout"
    else:
        timeout, grace, message = 8, SOON, "Timeout (0:00:08)"
    run, rank = training("spawn", f"--timeout={timeout}", count=hardware.exactly(2))
    os.kill(rank, signal.SIGSTOP)
    run.fails(message, within=timeout + grace)


def digits_whose_reads(action, of="train"):
    """An edit that runs `action` in each read of a batch of one data set. `self.reads` counts them."""
    return f"""
    import ctypes

    class Troubled(Digits):
        reads = 0

        def __getitems__(self, indices):
            if len(indices) > 8:  # and not the few samples that the ranks compare at the start
                self.reads += 1
                {action}
            return super().__getitems__(indices)

    def load_datasets(args):
        sets = {{"train": draw_digits(6400, 0), "test": draw_digits(6400, 1)}}
        sets["{of}"].__class__ = Troubled
        return sets.values()
    """


def test_sigterm_is_honoured_within_a_few_steps_that_have_just_turned_slow(training, tmp_path):
    run, _ = training("spawn", edit=digits_whose_reads("self.reads > 60 and (Path('slow').touch(), time.sleep(1.5))"))
    run.until((tmp_path / "slow").exists)
    os.kill(run.pid, signal.SIGTERM)
    run.refuses("stopped by SIGTERM", within=SOON)
    assert 59 <= checkpoint(tmp_path / "c")["step"] < 64


def test_sigterm_during_a_long_evaluation_loses_no_step(training, tmp_path):
    run, _ = training("spawn", edit=digits_whose_reads("Path('testing').touch(); time.sleep(1.5)", of="test"))
    run.until((tmp_path / "testing").exists)
    os.kill(run.pid, signal.SIGTERM)
    run.refuses("stopped by SIGTERM at step 50 ", within=SOON)
    assert checkpoint(tmp_path / "c")["step"] == 50 and "test_loss" not in run.out  # no result of half a test


@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_stuck_in_a_read_say_where_and_end_on_sigterm(training, hardware, workers):
    # Locking a mutex twice is like a read from dead storage: Python never gets to run its signal handlers.
    hang = "self.reads > 9 and [ctypes.CDLL(None).pthread_mutex_lock(m) for m in [ctypes.c_buffer(64)] * 2]"
    timeout = 60 if hardware.device == "cuda" else 6
    flags = f"--timeout={timeout}", f"--workers={workers}"
    run, _ = training("spawn", *flags, edit=digits_whose_reads(hang), count=1)  # two ranks' stacks can interleave
    run.until(lambda: ("in _next_data" if workers else "in __getitems__") in run.err)
    assert run.process.poll() is None  # a long compile would look the same
    os.kill(run.pid, signal.SIGTERM)
    run.fails("SIGKILL", within=timeout + SOON)


def test_a_forked_helper_dies_of_its_sigterm_and_the_run_goes_on(launch, tmp_path):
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
        time.sleep(0.25)  # so that the run outlasts --timeout
        return 1
    """
    (run,) = launch.ranks(1, edited_copy(TRAIN, tmp_path, helper), SYNTHETIC, "--device=cpu", "--timeout=3")
    assert run.succeeds(60).done["steps"] == "20" and "Timeout" not in run.err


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
    advice = ["NCCL_P2P_DISABLE=1", "NCCL_NVLS_ENABLE=0"] if hardware.device == "cuda" else ["Check"]
    run.refuses("first collective failed", *advice, within=60)
