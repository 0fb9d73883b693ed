"""ddp_mnist.py finds its launcher, picks the right device, and refuses bad arguments."""

import os
import shutil
import sys

import pytest
import torch
from harness import TRAIN, edited_copy, free_port

import ddp_mnist
from ddp_mnist import Job, _find_job, _own_gpus


def test_the_gpu_follows_the_local_rank_not_the_global_one(fake_gpus):
    fake_gpus(4)
    os.environ.update(TORCHELASTIC_RUN_ID="x", RANK="7", WORLD_SIZE="8", LOCAL_RANK="3", LOCAL_WORLD_SIZE="4")
    os.environ.update(SLURM_GPUS_PER_TASK="4", SLURM_STEP_ID="0")  # torchrun's ranks share their task's GPUs
    assert list(_own_gpus(_find_job(), "auto")) == [3]
    assert list(_own_gpus(_find_job(), "cpu")) == []


@pytest.mark.parametrize(("visible", "bound"), [("3", True), ("2,3", False), ("", False)])
def test_tasks_count_as_bound_only_if_no_two_can_see_one_gpu(visible, bound):
    os.environ.update(SLURM_STEP_NUM_TASKS="4", SLURM_GTIDS="0,1,2,3", SLURM_PROCID="3", SLURM_LOCALID="3")
    os.environ.update(SLURM_GPUS_ON_NODE="4", CUDA_VISIBLE_DEVICES=visible)
    assert _find_job() == Job("srun", 3, 4, 3, 4, bound)


def test_copies_on_one_node_split_its_gpus(fake_gpus):
    fake_gpus(5)
    assert [list(_own_gpus(Job(local_rank=rank, local_size=2), "auto")) for rank in (0, 1)] == [[0, 2, 4], [1, 3]]


def test_more_ranks_than_gpus_is_refused_with_both_numbers(fake_gpus):
    fake_gpus(2)
    assert ddp_mnist._plan_job(None, "auto").world_size == 2
    with pytest.raises(SystemExit, match=r"3 ranks on this node but 2 GPU.*at most 2"):
        ddp_mnist._plan_job(3, "auto")
    fake_gpus(1)
    assert ddp_mnist._plan_job(None, "auto").world_size == 1
    with pytest.raises(SystemExit, match=r"2 ranks on this node but 1 GPU"):
        _own_gpus(Job("torchrun", 1, 2, 1, 2), "auto")


def test_without_a_usable_gpu_cuda_is_refused_and_auto_warns(fake_gpus, capsys):
    fake_gpus(0)
    with pytest.raises(SystemExit, match=r"0 GPUs.*--device cpu"):
        ddp_mnist._plan_job(None, "cuda")
    for assigned, warnings in ("", 0), ("0,1", 1):
        os.environ["CUDA_VISIBLE_DEVICES"] = assigned
        assert ddp_mnist._plan_job(None, "auto").world_size == 2
        assert not _own_gpus(Job(), "auto") and not _own_gpus(Job(local_rank=1), "auto")
        assert capsys.readouterr().err.count("torch cannot use them") == warnings


@pytest.mark.slow
def test_virtual_local_rank_gives_each_rank_its_one_gpu(launch, tmp_path):
    if torch.__version__ < "2.10":
        pytest.skip("torchrun has --virtual-local-rank since 2.10")
    edit = """
    def main():
        torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
        emit(gpu=os.environ["CUDA_VISIBLE_DEVICES"], index=_own_gpus(_find_job(), "cuda")[0])
    """
    script, env = edited_copy(TRAIN, tmp_path, edit), {"CUDA_VISIBLE_DEVICES": "4,6"}
    run = launch.torchrun(2, "--virtual-local-rank", script, env=env).succeeds()
    assert sorted(run.out.splitlines()) == ["gpu=4 index=0", "gpu=6 index=0"]


@pytest.mark.parametrize(
    ("env", "job", "threads"),
    [
        ({}, Job(local_size=4), [4]),
        ({}, Job(local_size=32), [1]),
        ({"SLURM_CPUS_PER_TASK": "6"}, Job("srun", local_size=4), [6]),
        ({"OMP_NUM_THREADS": "3"}, Job(local_size=4), []),
    ],
)
def test_cores_are_divided_unless_the_user_has_chosen(monkeypatch, env, job, threads):
    os.environ.pop("OMP_NUM_THREADS", None)
    os.environ.update(env)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(torch, "set_num_threads", (asked := []).append)
    ddp_mnist._share_cores(job)
    assert asked == threads


INVALID = "--epochs=0 --lr=0 --lr=nan --lr=inf --batch-size=0 --batch-size=1 --checkpoint-every=0 --workers=-1 "
INVALID += "--nprocs=0 --seed=-1 --seed=4294967296 --timeout=0 --dataset=cifar --epochs=1.5 --micro-batch-size=0"


@pytest.mark.parametrize("args", INVALID.split())
def test_an_invalid_value_is_refused_before_any_process_starts(monkeypatch, capsys, fake_gpus, args):
    fake_gpus(0)
    monkeypatch.setattr("sys.argv", ["script", args])
    monkeypatch.setattr(ddp_mnist.mp, "spawn", lambda *_, **__: pytest.fail("processes were started"))
    with pytest.raises(SystemExit) as stop:
        ddp_mnist.main()
    message = (capsys.readouterr().err + str(stop.value.code)).split("error:")[1]
    assert args.split("=")[0] in message and "unrecognized" not in message


def test_nprocs_under_a_launcher_is_refused():
    os.environ.update(TORCHELASTIC_RUN_ID="x", RANK="0", WORLD_SIZE="2")
    with pytest.raises(SystemExit, match="torchrun sets the number"):
        ddp_mnist._plan_job(2, "cpu")


@pytest.mark.parametrize("flag", ["--local-rank=1", "--local_rank=1"])
def test_the_flag_of_torch_distributed_launch_is_accepted(monkeypatch, flag):
    monkeypatch.setattr("sys.argv", ["script", flag, "--seed=3"])
    assert ddp_mnist.parse_args().seed == 3


@pytest.mark.slow
def test_torch_distributed_launch_trains(launch):
    launcher = ["-m", "torch.distributed.launch", "--nproc_per_node=2", f"--master_port={free_port()}"]
    assert launch.python(*launcher, TRAIN, "--dataset=synthetic", "--device=cpu").succeeds().done["world_size"] == "2"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["mpirun.openmpi --allow-run-as-root --oversubscribe", "mpiexec.mpich"])
def test_mpirun_is_refused_with_the_command_to_use(launch, command):
    if not shutil.which(command.split()[0]):
        pytest.skip("needs: apt-get install openmpi-bin mpich")
    run = launch.start(*command.split(), "-host", "localhost:2", "-n", 2, sys.executable, TRAIN, "--dataset=synthetic")
    assert "start" not in run.refuses("each copy would run alone", "torchrun --nproc_per_node").out


def test_sruns_own_mpi_variables_are_not_taken_for_mpiexecs():
    os.environ.update(SLURM_STEP_ID="0", SLURM_STEP_NUM_TASKS="2", SLURM_PROCID="1", SLURM_LOCALID="0", PMI_SIZE="2")
    assert _find_job().launcher == "srun"
    os.environ.update(MPI_LOCALNRANKS="2")  # mpiexec in an allocation starts its helpers through srun
    with pytest.raises(SystemExit, match="mpiexec"):
        _find_job()


def test_tasks_that_each_see_all_gpus_are_not_bound_whatever_slurm_gpus_per_task_says():
    os.environ.update(SLURM_STEP_NUM_TASKS="2", SLURM_GTIDS="0,1", SLURM_PROCID="1", SLURM_LOCALID="1")
    os.environ.update(SLURM_GPUS_ON_NODE="2", CUDA_VISIBLE_DEVICES="0,1", SLURM_GPUS_PER_TASK="1")  # --gpu-bind=none
    assert not _find_job().gpus_bound
