"""The scripts under Slurm without run_slurm.sh: a user's own sbatch file, salloc, and an interactive shell."""

import os
import sys

import pytest
from harness import COMPILE, INFER, TRAIN, edited_copy, free_port, records
from training import SYNTHETIC

import ddp_mnist

TRAINING = f"$PYTHON {TRAIN} {SYNTHETIC} --device=cpu"
# The three scripts hold the same find_job, so where only that is in question, one of them reports what it found.
REPORT = """
    def main():
        job, visible = find_job(), os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")
        torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: len(visible)
        emit("found", launcher=job.launcher, size=job.world_size, gpu=visible[own_gpus(job, "auto")[0]])
"""


def found(text):
    return sorted(tuple(line.values()) for line in records(text, "found"))


@pytest.mark.slurm
@pytest.mark.slow
def test_plain_srun_trains_and_infers_on_two_nodes(sbatch):
    job = sbatch("--nodes=2", "--gres=gpu:1", f"--wrap=srun {TRAINING} && srun $PYTHON {INFER} --device=cpu")
    training, *inference = records(job.ends("COMPLETED").log, "done")
    assert "launcher=srun" in job.log and (training["world_size"], training["test_samples"]) == ("2", "1000")
    assert [done["found"] for done in inference] == ["100", "100"]


@pytest.mark.slurm
@pytest.mark.slow
def test_under_srun_torchruns_variables_win(sbatch):
    torchrun = f"-m torch.distributed.run --nproc_per_node=2 --master_port={free_port()}"
    job = sbatch(f"--wrap=srun {TRAINING.replace('$PYTHON', '$PYTHON ' + torchrun)}").ends("COMPLETED")
    assert "start launcher=torchrun backend=gloo world_size=2" in job.log


@pytest.mark.slurm
@pytest.mark.slow
def test_a_batch_script_without_srun_exits_at_once(sbatch):
    jobs = [sbatch("--ntasks=2", f"--wrap=$PYTHON {script}") for script in (f"{TRAIN} {SYNTHETIC}", INFER, COMPILE)]
    for job in jobs:
        assert "2 tasks, but only one was started. Use `srun" in job.ends("FAILED", within=60).log


@pytest.mark.slurm
@pytest.mark.slow
@pytest.mark.parametrize("gpus", ["--gres=gpu:2", "--gpus-per-task=1", "--gres=gpu:1"])
def test_each_task_takes_its_own_gpu_or_is_refused(sbatch, tmp_path, gpus):
    job = sbatch("--nodes=1", "--ntasks=2", gpus, f"--wrap=srun $PYTHON {edited_copy(INFER, tmp_path, REPORT)}")
    if gpus == "--gres=gpu:1":
        assert "2 ranks on this node but 1 GPU" in job.ends("FAILED").log
    else:
        assert found(job.ends("COMPLETED").log) == [("srun", "2", "0"), ("srun", "2", "1")]


@pytest.mark.slurm
@pytest.mark.slow
@pytest.mark.parametrize("shell", ["salloc", "srun --pty"])
def test_an_interactive_shell_is_plain_python_until_srun_is_typed(cluster, launch, tmp_path, shell):
    report = f"$PYTHON {edited_copy(INFER, tmp_path, REPORT)}"
    # With --pty, the other tasks run the command too, but without a terminal.
    typed = f"test -t 0 || exit 0; {report} </dev/null >plain; srun --overlap {report} >nested; true"
    command = [*cluster.prefix, *shell.split(), "--nodes=1", "--ntasks=2", "--gres=gpu:2", "bash", "-c", typed]
    in_terminal = f"import pty; pty.spawn({command})"
    launch.start(sys.executable, "-c", in_terminal, env=cluster.env).succeeds()
    assert found((tmp_path / "plain").read_text()) == [("python", "1", "0")]
    assert found((tmp_path / "nested").read_text()) == [("srun", "2", "0"), ("srun", "2", "1")]


def test_an_unknown_first_node_is_an_error_not_localhost(tmp_path):
    os.environ.update(PATH=str(tmp_path), SLURM_STEP_NODELIST="n[1-2]")  # as in a container without scontrol
    with pytest.raises(SystemExit, match=r"cannot determine the first node's address.*MASTER_ADDR"):
        ddp_mnist.rendezvous_url(ddp_mnist.Job("srun", 1, 2, 0, 1))


def test_where_node_details_are_hidden_the_nodes_name_is_used(tmp_path):
    (tmp_path / "scontrol").write_text('#!/bin/sh\n[ "$2" = hostnames ] && echo n1 n2')
    (tmp_path / "scontrol").chmod(0o755)
    os.environ.update(PATH=str(tmp_path), SLURM_STEP_NODELIST="n[1-2]", MASTER_PORT="7")
    assert ddp_mnist.rendezvous_url(ddp_mnist.Job("srun", 1, 2, 0, 1)) == "tcp://n1:7"


def test_jobs_and_steps_that_share_a_node_get_different_ports():
    urls = set()
    for job in range(123_456, 123_556):
        for step in range(5):
            os.environ.update(SLURM_JOB_ID=str(job), SLURM_STEP_ID=str(step))
            urls.add(ddp_mnist.rendezvous_url(ddp_mnist.Job("srun", 1, 2, 1, 2)))
    assert len(urls) == 500 and all(url.startswith("tcp://127.0.0.1:") for url in urls)
