"""The scripts under Slurm without run_slurm.sh: a user's own sbatch file, salloc, and an interactive shell."""

import os
import sys

import pytest
from harness import COMPILE, INFER, TRAIN, free_port, importing_the_scripts, records
from training import SYNTHETIC

import compile_cache_share
import ddp_mnist

TRAINING = f"$PYTHON {TRAIN} {SYNTHETIC} --device=cpu"
# Each script has its own launcher code. They must agree, and then the process says what they found.
REPORT = """
import os, torch
import compile_cache_share as compiling, ddp_mnist as training, multi_gpu_inference as inference

job, visible = inference.find_job(), os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")
torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: len(visible)
index = inference.own_gpus(job, "auto")[0]
assert training._find_job() == job and training._own_gpus(job, "auto")[0] == index
assert compiling.find_launcher() == job.launcher and compiling.own_gpu_index(len(visible)) == index
inference.emit("found", launcher=job.launcher, size=job.world_size, gpu=visible[index])
"""


@pytest.fixture
def report(tmp_path):
    (tmp_path / "report.py").write_text(REPORT)
    return "$PYTHON report.py"


def found(text):
    return sorted(tuple(line.values()) for line in records(text, "found"))


@pytest.mark.slurm
@pytest.mark.slow
def test_plain_srun_trains_and_infers_on_two_nodes(sbatch):
    job = sbatch("--nodes=2", "--gres=gpu:1", f"--wrap=srun {TRAINING} && srun $PYTHON {INFER} --device=cpu")
    training, *inference = records(job.ends("COMPLETED").log, "done")
    assert "launcher=srun" in job.log and (training["world_size"], training["test_samples"]) == ("2", "1000")
    assert len(inference) == 2 and sum(int(done["found"]) for done in inference) == 200


@pytest.mark.slurm
@pytest.mark.slow
def test_under_srun_torchruns_variables_win(sbatch, report):
    torchrun = f"$PYTHON -m torch.distributed.run --nproc_per_node=2 --master_port={free_port()} --no-python"
    job = sbatch("--gres=gpu:2", f"--wrap=srun {torchrun} {report}", env=importing_the_scripts())
    assert found(job.ends("COMPLETED").log) == [("torchrun", "2", "0"), ("torchrun", "2", "1")]


@pytest.mark.slurm
@pytest.mark.slow
def test_a_batch_script_without_srun_exits_at_once(sbatch):
    jobs = [sbatch("--ntasks=2", f"--wrap=$PYTHON {script}") for script in (f"{TRAIN} {SYNTHETIC}", INFER, COMPILE)]
    for job in jobs:
        assert "2 tasks, but only one was started. Use `srun" in job.ends("FAILED", within=60).log


@pytest.mark.slurm
@pytest.mark.slow
@pytest.mark.parametrize("gpus", ["--gpus-per-task=1", "--gres=gpu:1"])
def test_each_task_takes_its_own_gpu_or_is_refused(sbatch, report, gpus):
    job = sbatch("--nodes=1", "--ntasks=2", gpus, f"--wrap=srun {report}", env=importing_the_scripts())
    if gpus == "--gres=gpu:1":
        assert "2 ranks on this node but 1 GPU" in job.ends("FAILED").log
    else:
        assert found(job.ends("COMPLETED").log) == [("srun", "2", "0"), ("srun", "2", "1")]


@pytest.mark.slurm
@pytest.mark.slow
@pytest.mark.parametrize("shell", ["salloc", "srun --pty"])
def test_an_interactive_shell_is_plain_python_until_srun_is_typed(cluster, launch, tmp_path, report, shell):
    # With --pty, the other tasks run the command too, but without a terminal.
    typed = f"test -t 0 || exit 0; {report} </dev/null >plain; srun --overlap {report} >nested; true"
    command = [*cluster.prefix, *shell.split(), "--nodes=1", "--ntasks=2", "--gres=gpu:2", "bash", "-c", typed]
    in_terminal = f"import pty; pty.spawn({command})"
    launch.start(sys.executable, "-c", in_terminal, env=cluster.env | importing_the_scripts()).succeeds()
    assert found((tmp_path / "plain").read_text()) == [("python", "1", "0")]
    assert found((tmp_path / "nested").read_text()) == [("srun", "2", "0"), ("srun", "2", "1")]


@pytest.fixture(params=["training", "compiling"])
def meeting_place(request, tmp_path):
    """Where the second of two tasks under plain srun looks for the first. There is no scontrol, as in a container."""

    def find(job_id=1, step_id=0, tasks_here=1):
        os.environ.update(PATH=str(tmp_path), SLURM_STEP_NODELIST="n[1-2]", SLURM_STEP_NUM_TASKS="2", SLURM_PROCID="1")
        os.environ.update(SLURM_JOB_ID=str(job_id), SLURM_STEP_ID=str(step_id), SLURM_GTIDS=",".join("10"[:tasks_here]))
        if request.param == "training":
            return ddp_mnist._rendezvous_url(ddp_mnist.Job("srun", 1, 2, 0, tasks_here))
        compile_cache_share.find_launcher()
        del os.environ["RANK"]
        return f"tcp://{os.environ.pop('MASTER_ADDR')}:{os.environ.pop('MASTER_PORT')}"

    return find


def test_an_unknown_first_node_is_an_error_not_localhost(meeting_place):
    with pytest.raises((SystemExit, ddp_mnist.Stop), match=r"the first node's address.*MASTER_ADDR"):
        meeting_place()


def test_where_node_details_are_hidden_the_nodes_name_is_used(meeting_place, tmp_path):
    (tmp_path / "scontrol").write_text('#!/bin/sh\n[ "$2" = hostnames ] && echo n1 n2')
    (tmp_path / "scontrol").chmod(0o755)
    os.environ["MASTER_PORT"] = "7"
    assert meeting_place() == "tcp://n1:7"


def test_jobs_and_steps_that_share_a_node_get_different_ports(meeting_place):
    urls = {meeting_place(job, step, tasks_here=2) for job in range(123_456, 123_556) for step in range(5)}
    assert len(urls) == 500 and all(url.startswith("tcp://127.0.0.1:") for url in urls)
