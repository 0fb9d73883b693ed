"""The three scripts under Slurm: through run_slurm.sh, a user's own sbatch file, and an interactive shell."""

import sys

import pytest
import torch
from harness import COMPILE, INFER, ROOT, TRAIN, edited_copy, free_port, importing_the_scripts, records

pytestmark = [pytest.mark.slurm, pytest.mark.slow]
LAUNCHER = ROOT / "run_slurm.sh"
SMALL = ["--dataset=synthetic", "--device=cpu", "--epochs=2"]
# In its first run, a job waits in step 5 until it has been told to stop.
PAUSE = """
def lr_factor(step, total, real=lr_factor):
    import os, time
    if step == 5 and "SLURM_RESTART_COUNT" not in os.environ and not os.path.exists("paused"):
        open("paused", "w").close()
        time.sleep(3)
    return real(step, total)
"""
PIN = """
import os, ddp_mnist, compile_cache_share

def worker(job, url, args):
    compile_cache_share.pin_gpu(job)
    os.write(1, f"pinned size={job.world_size} gpu={os.environ['CUDA_VISIBLE_DEVICES']}\\n".encode())

ddp_mnist.main(worker=worker)
"""


def test_a_requeued_job_resumes_with_no_flag_and_gives_the_weights_of_an_uninterrupted_one(sbatch, tmp_path):
    whole = sbatch("--nodes=2", "--gres=gpu:1", f"--wrap=srun $PYTHON {TRAIN} {' '.join(SMALL)} --checkpoint=whole")
    job = sbatch("--nodes=2", LAUNCHER, edited_copy(TRAIN, tmp_path, PAUSE), *SMALL, "--checkpoint=c", "--workers=1")
    job.until((tmp_path / "paused").exists).warn()
    assert int(records(job.restarts(1).ends("COMPLETED").log, "resume")[0]["step"]) >= 5
    assert "launcher=srun backend=gloo world_size=2" in whole.ends("COMPLETED").log
    ours, true = (torch.load(tmp_path / name)["model"] for name in ("c", "whole"))
    torch.testing.assert_close(ours, true, rtol=0, atol=0)


def test_a_child_of_a_requeued_job_and_of_torchrun_takes_its_first_attempt_for_no_resume(sbatch, tmp_path):
    """With no arguments, the launcher trains with a checkpoint of the job's own. The child is given that one."""
    offline = "import torchvision\ntorchvision.datasets.MNIST.mirrors = []"
    edited_copy(TRAIN, tmp_path, offline).rename(tmp_path / "ddp_mnist.py")
    first = sbatch(LAUNCHER)
    submit = f"sbatch --dependency=afterany:{first.id} {LAUNCHER} ddp_mnist.py --checkpoint=checkpoint-{first.id}.pt"
    torchrun = f"$PYTHON -m torch.distributed.run --max-restarts=1 --master_port={free_port()} --no-python"
    requeue = 'test "$SLURM_RESTART_COUNT" || { scontrol requeue $SLURM_JOB_ID; sleep 60; }'
    child = sbatch(f"--wrap={requeue}; {torchrun} {submit}").restarts(1).child()
    assert first.ends("COMPLETED") and "--resume" in child.ends("FAILED").log


@pytest.mark.parametrize("command", [LAUNCHER, "--wrap=srun $PYTHON"], ids=["run_slurm.sh", "srun"])
def test_on_two_nodes_inferences_copies_take_shares_and_only_rank_0_compiles(sbatch, tmp_path, command):
    def start(*args):
        words = [command, *args] if command == LAUNCHER else [" ".join(map(str, [command, *args]))]
        return sbatch("--nodes=2", *words, env={"TORCHINDUCTOR_VEC_ISA_OK": "0"})

    no_kernels = edited_copy(COMPILE, tmp_path, "build_model = lambda args: nn.Linear(128, 4, bias=False)")
    inference, compiling = start(INFER, "--device=cpu"), start(no_kernels, "--device=cpu", "--inference")
    written = [int(done["written"]) for done in records(inference.ends("COMPLETED").log, "done")]
    assert len(written) == 2 and min(written) > 0 and sum(written) == 200
    assert [line["source"] for line in records(compiling.ends("COMPLETED").log, "rank=")] == ["compiled", "rank0"]


def test_training_in_a_batch_script_without_srun_exits_at_once(sbatch):
    assert "srun" in sbatch("--ntasks=2", f"--wrap=$PYTHON {TRAIN} {' '.join(SMALL)}").ends("FAILED", within=60).log


def test_a_command_typed_into_an_interactive_shell_is_plain_python(cluster, launch, tmp_path):
    # With --pty, the other task runs the command too, but without a terminal.
    typed = f"test -t 0 || exit 0; $PYTHON {TRAIN} {' '.join(SMALL)} --nprocs=1 >training;"
    typed += f"TORCH_COMPILE_DISABLE=1 $PYTHON {COMPILE} --device=cpu --nprocs=1 --timeout=30 >compiling"
    command = [*cluster.prefix, "srun", "--pty", "--nodes=1", "--ntasks=2", "bash", "-c", typed]
    launch.start(sys.executable, "-c", f"import pty; pty.spawn({command})", env=cluster.env).succeeds()
    for name in "training", "compiling":
        assert records((tmp_path / name).read_text(), "done")[0]["world_size"] == "1"


@pytest.mark.gpu(2)
@pytest.mark.parametrize(
    "command",
    [
        "srun --ntasks=2 --gpus-per-task=1 $PYTHON",
        "srun --ntasks=1 $PYTHON -m torch.distributed.run --nproc_per_node=2 --master_port={port}",
    ],
    ids=["srun binds them", "torchrun under srun"],
)
def test_each_rank_is_pinned_to_a_gpu_of_its_own(gpus, sbatch, tmp_path, command):
    (tmp_path / "pin.py").write_text(PIN)
    wrap = f"--wrap={command.format(port=free_port())} pin.py"
    job = sbatch("--nodes=1", "--ntasks=2", "--gpus=2", wrap, env=importing_the_scripts()).ends("COMPLETED")
    assert sorted((line["size"], line["gpu"]) for line in records(job.log, "pinned")) == [("2", "0"), ("2", "1")]
