"""ddp_mnist.py finds its launcher and its peers, also on other hosts and after restarts, or says what to do."""

import shutil
import sys

import pytest
import two_hosts
from harness import TORCHRUN, TRAIN, edited_copy, free_port, records
from training import SYNTHETIC

pytestmark = pytest.mark.slow


def test_spawned_ranks_use_every_function_that_main_is_given_and_a_misspelt_one_is_refused(quick):
    program = """
    import functools, ddp_mnist

    NAMES = "build_model load_datasets collate compute_metrics build_optimizer lr_factor fit shards worker".split()
    THE_SCRIPTS = {name: getattr(ddp_mnist, name) for name in NAMES}

    def noted(name, *arguments):
        ddp_mnist.emit("called", name=name)
        return THE_SCRIPTS[name](*arguments)

    if __name__ == "__main__":
        ddp_mnist.main(**{name: functools.partial(noted, name) for name in NAMES})
    """
    run = quick.program(program, SYNTHETIC, "--device=cpu", "--nprocs=1").succeeds()
    assert len({line["name"] for line in records(run.out, "called")}) == 9 and run.done["steps"] == "20"
    quick.program("import ddp_mnist; ddp_mnist.main(load_dataset=print)", SYNTHETIC).fails("no {'load_dataset'}")


@pytest.mark.parametrize("flag", ["--epochs=0", "--lr=nan", "--nprocs=0", "--seed=4294967296", "--device=cuda"])
def test_an_invalid_value_is_refused_before_any_rank_starts(quick, flag):
    run = quick.python(TRAIN, SYNTHETIC, flag, env={"CUDA_VISIBLE_DEVICES": ""})
    assert run.refuses("error:", flag.split("=")[0]).out == ""


@pytest.mark.parametrize("command", ["mpirun.openmpi --allow-run-as-root --oversubscribe", "mpiexec.mpich"])
def test_mpirun_is_refused_with_the_command_to_use(launch, command):
    if not shutil.which(command.split()[0]):
        pytest.skip("needs: apt-get install openmpi-bin mpich")
    run = launch.start(*command.split(), "-host", "localhost:2", "-n", 2, sys.executable, TRAIN, SYNTHETIC)
    assert "start" not in run.refuses("torchrun --nproc_per_node").out


def test_training_crosses_two_hosts_with_no_variable_set(launch):
    if reason := two_hosts.unavailable():
        pytest.skip(reason)
    hosts, meet = two_hosts.Hosts(launch), ["--nnodes=2", "--master_addr=host0", "--nproc_per_node=1"]
    runs = [hosts.start(n, *TORCHRUN, f"--node_rank={n}", *meet, TRAIN, SYNTHETIC, "--device=cpu") for n in (0, 1)]
    first, _ = [run.succeeds(90) for run in runs]
    assert first.done["world_size"] == "2" and float(first.done["test_accuracy"]) > 0.9


def crashes(*steps):
    """The last rank dies once at each of these steps. Ranks take turns to be late, so that stale addresses show."""
    return f"""
    def lr_factor(step, total, real=lr_factor):
        if step in {steps} and dist.get_rank() == 1 and not os.path.exists(f"died{{step}}"):
            Path(f"died{{step}}").touch()
            os._exit(1)
        return real(step, total)

    def connect_ranks(job, *args, real=connect_ranks):
        time.sleep(len(list(Path().glob("died*"))) % 2 == job.rank)
        return real(job, *args)
    """


RESUMING = [SYNTHETIC, "--device=cpu", "--checkpoint=c", "--checkpoint-every=1", "--timeout=30"]


def test_two_restarts_in_a_row_each_reconnect_and_resume(quick, tmp_path):
    script = edited_copy(TRAIN, tmp_path, crashes(3, 6))
    run = quick.torchrun(2, "--max-restarts=2", script, *RESUMING).succeeds()
    assert [line["step"] for line in records(run.out, "resume")] == ["2", "5"]
    assert run.done["steps"] == "20"


def test_two_nodes_whose_restart_counts_differ_reconnect_under_c10d(quick, tmp_path):
    # Rank 0 doesn't notice the death, so its agent restarts it for the other node's sake, and counts no restart.
    unaware = """
    def run_task(*args, real=run_task):
        try:
            return real(*args)
        except RuntimeError:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(300)

    emit("attempt", count=os.environ["TORCHELASTIC_RESTART_COUNT"])
    """
    script = edited_copy(TRAIN, tmp_path, crashes(3), unaware)
    meet = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1", "--nnodes=2"]
    runs = [quick.start(*TORCHRUN, *meet, "--max-restarts=1", script, *RESUMING) for _ in range(2)]
    out = "".join(run.succeeds(120).out for run in runs)
    assert sorted(line["count"] for line in records(out, "attempt")) == ["0", "0", "0", "1"]
    assert records(out, "resume") == [{"step": "2"}] and records(out, "done")[0]["steps"] == "20"
