"""Ranks find each other between hosts that are set up as stock Ubuntu is, and after restarts."""

import os
import socket

import pytest
import two_hosts
from harness import TORCHRUN, TRAIN, edited_copy, free_port, records
from training import SYNTHETIC

import ddp_mnist

pytestmark = pytest.mark.slow


@pytest.fixture
def hosts(launch):
    if reason := two_hosts.unavailable():
        pytest.skip(reason)
    return two_hosts.Hosts(launch)


def on_both(hosts, *args, env=None):
    """The README's two-node command."""
    meet = ["--nnodes=2", "--master_addr=host0", "--nproc_per_node=1"]
    return [hosts.start(node, *TORCHRUN, f"--node_rank={node}", *meet, *args, env=env) for node in (0, 1)]


def test_training_crosses_two_hosts_with_no_variable_set(hosts):
    first, _ = [run.succeeds(90) for run in on_both(hosts, TRAIN, SYNTHETIC, "--device=cpu", "--timeout=30")]
    assert first.done["world_size"] == "2" and float(first.done["test_accuracy"]) > 0.9


def test_an_interface_that_the_user_has_set_is_kept():
    os.environ["GLOO_SOCKET_IFNAME"] = "ib0"
    ddp_mnist._choose_gloo_interface(["127.0.0.1"], 0)
    assert os.environ.pop("GLOO_SOCKET_IFNAME") == "ib0"
    ddp_mnist._choose_gloo_interface(["127.0.1.1", "127.0.1.1"], 1)
    assert os.environ["GLOO_SOCKET_IFNAME"] == socket.if_indextoname(1)


def crashes(*steps):
    """The last rank dies once at each of these steps. Ranks take turns to be late, so that stale addresses show."""
    return f"""
    def lr_factor(step, total, real=lr_factor):
        if step in {steps} and dist.get_rank() == 1 and not os.path.exists(f"died{{step}}"):
            Path(f"died{{step}}").touch()
            os._exit(1)
        return real(step, total)

    def _connect(job, *args, real=_connect):
        time.sleep(len(list(Path().glob("died*"))) % 2 == job.rank)
        return real(job, *args)
    """


RESUMING = [SYNTHETIC, "--device=cpu", "--checkpoint=c", "--checkpoint-every=1", "--timeout=30"]


def test_two_restarts_in_a_row_each_reconnect_and_resume(launch, tmp_path):
    script = edited_copy(TRAIN, tmp_path, crashes(3, 6))
    run = launch.torchrun(2, "--max-restarts=2", script, *RESUMING).succeeds()
    assert [line["step"] for line in records(run.out, "resume")] == ["2", "5"]
    assert run.done["steps"] == "20"


def test_two_nodes_whose_restart_counts_differ_reconnect_under_c10d(launch, tmp_path):
    # Rank 0 doesn't notice the death, so its agent restarts it for the other node's sake, and counts no restart.
    unaware = """
    def _train(*args, real=_train):
        try:
            return real(*args)
        except RuntimeError:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(300)

    emit("attempt", count=os.environ["TORCHELASTIC_RESTART_COUNT"])
    """
    script = edited_copy(TRAIN, tmp_path, crashes(3), unaware)
    meet = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1", "--nnodes=2"]
    runs = [launch.start(*TORCHRUN, *meet, "--max-restarts=1", script, *RESUMING) for _ in range(2)]
    out = "".join(run.succeeds(120).out for run in runs)
    assert sorted(line["count"] for line in records(out, "attempt")) == ["0", "0", "0", "1"]
    assert records(out, "resume") == [{"step": "2"}] and records(out, "done")[0]["steps"] == "20"
