"""pin_gpu gives each rank a GPU of its own, as cuda:0. These test its arithmetic, and are no GPU tests."""

import os
from typing import NamedTuple

import pytest
import torch

import compile_cache_share as share
from compile_cache_share import pin_gpu

TASK_3_OF_4 = {"SLURM_LOCALID": "3", "SLURM_GTIDS": "4,5,6,7", "SLURM_GPUS_ON_NODE": "4"}


@pytest.fixture
def driver(monkeypatch):
    """A pretend machine with four GPUs. Like CUDA, it reads CUDA_VISIBLE_DEVICES only at the first query."""
    started = []

    def listed():
        return [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",") if gpu not in ("", "-1")]

    def is_available():
        if not started:
            started.append(listed())
            monkeypatch.setattr(torch.cuda, "default_generators", started[0])
        return bool(started[0])

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(listed()))
    monkeypatch.setattr(torch.cuda, "init", is_available)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    return started


@pytest.mark.parametrize(
    ("listed", "env", "seen"),
    [
        (None, {}, ["0"]),
        (None, {"RANK": "7", "LOCAL_RANK": "2"}, ["2"]),
        ("3, 1,0", {"LOCAL_RANK": "1"}, ["1"]),
        ("MIG-a,MIG-b", {"LOCAL_RANK": "1"}, ["MIG-b"]),
        ("", {"LOCAL_RANK": "1"}, []),
        ("-1", {"LOCAL_RANK": "1"}, []),
        ("0,1,2,3", TASK_3_OF_4, ["3"]),  # --gres=gpu:4
        ("2", TASK_3_OF_4, ["2"]),  # --gpus-per-task=1
        ("2", TASK_3_OF_4 | {"LOCAL_RANK": "3"}, ["2"]),
        ("0,1,2,3", TASK_3_OF_4 | {"SLURM_LOCALID": "0", "SLURM_GTIDS": "0", "LOCAL_RANK": "2"}, ["2"]),  # torchrun
    ],
)
def test_a_rank_sees_its_own_gpu_alone(driver, listed, env, seen):
    os.environ.update(env | ({} if listed is None else {"CUDA_VISIBLE_DEVICES": listed}))
    pin_gpu()
    torch.cuda.is_available()
    assert driver == [seen]


class Job(NamedTuple):
    local_rank: int
    gpus_bound: bool


@pytest.mark.parametrize(("job", "seen"), [(Job(2, False), "2"), (Job(2, True), "0")])
def test_a_job_is_returned_with_its_gpu_bound(driver, job, seen):
    assert (pinned := pin_gpu(job)) == Job(2, True) and type(pinned) is Job and driver == [[seen]]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"LOCAL_RANK": "4"}, "5 ranks on this node but 4 GPU"),
        ({"LOCAL_RANK": "1", "CUDA_VISIBLE_DEVICES": "0,-1,1"}, "2 ranks on this node but 1 GPU"),
        (TASK_3_OF_4 | {"SLURM_GPUS_ON_NODE": "1", "CUDA_VISIBLE_DEVICES": "0"}, "4 ranks on this node but 1 GPU"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "cannot tell which rank.*LOCAL_RANK"),
    ],
)
def test_ranks_never_end_up_on_one_gpu(driver, env, message):
    os.environ.update(env)
    with pytest.raises(SystemExit, match=message):
        pin_gpu()


def test_a_spawned_process_must_say_which_rank_it_is(driver, monkeypatch):
    monkeypatch.setattr(share.mp, "parent_process", object)
    with pytest.raises(SystemExit, match=r"cannot tell which rank.*LOCAL_RANK"):
        pin_gpu()
