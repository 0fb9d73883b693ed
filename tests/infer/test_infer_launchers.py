"""Each copy of the script finds its share of the inputs, the GPUs and the cores, or says what is wrong."""

import os
import shutil
import sys

import pytest
import torch
from harness import INFER, records

import multi_gpu_inference as infer
from multi_gpu_inference import Job, Stop, find_job, own_gpus


@pytest.mark.slow
def test_under_torchrun_each_copy_does_its_own_share(launch, tmp_path, hardware):
    run = launch.torchrun(hardware.exactly(2), INFER, hardware.flag, "--num-inputs=21").succeeds()
    shares = sorted((done["written"], done["skipped"], done["found"]) for done in records(run.out, "done"))
    assert shares == [("10", "0", "10"), ("11", "0", "11")]
    assert len(list(tmp_path.glob("outputs/*.pt"))) == 21


@pytest.mark.slurm
@pytest.mark.slow
def test_under_srun_two_nodes_share_a_folder_and_one_process_resumes_it(sbatch, python, tmp_path):
    (tmp_path / "in").mkdir()
    for index in range(20):
        torch.save(torch.rand(9, 9), f"in/{index}.pt")
    args = INFER, "--device=cpu", "--inputs=in", "--shared=in/0.pt"
    job = sbatch("--nodes=2", f"--wrap=srun $PYTHON {' '.join(map(str, args))}").ends("COMPLETED")
    first, second = (int(done["written"]) for done in records(job.log, "done"))
    assert first + second == 20 and first and second
    torch.save(torch.rand(9, 9), "in/7.pt")
    done = python(*args).succeeds().done
    assert (done["written"], done["skipped"]) == ("1", "19")


def test_one_of_several_copies_must_be_told_whether_the_inputs_are_its_own(go, tmp_path):
    os.environ.update(RANK="1", WORLD_SIZE="2")
    inputs, model = [(index, torch.ones(1)) for index in range(5)], torch.nn.Identity()
    with pytest.raises(Stop, match=r"one of 2 copies.*already_split=True if.*False if"):
        go(inputs, model)
    for already_split, names in (False, "13"), (True, "01234"):
        go(inputs, model, already_split=already_split)
        assert sorted(path.stem for path in tmp_path.glob("out/*.pt")) == list(names)


def test_it_runs_on_a_python_that_was_built_for_an_old_linux_as_condas_is(go, monkeypatch):
    for name in "memfd_create", "MFD_CLOEXEC", "pidfd_open", "copy_file_range":
        monkeypatch.delattr(os, name, raising=False)
    go([("x", torch.ones(1))], torch.nn.Identity())
    assert torch.load("out/x.pt") == 1


def test_the_gpu_follows_the_local_rank_not_the_global_one(fake_gpus):
    fake_gpus(4)
    os.environ.update(TORCHELASTIC_RUN_ID="x", RANK="7", WORLD_SIZE="8", LOCAL_RANK="3", LOCAL_WORLD_SIZE="4")
    os.environ.update(SLURM_GPUS_PER_TASK="4", SLURM_STEP_ID="0")  # torchrun's ranks share their task's GPUs
    assert (list(own_gpus(find_job(), "auto")), list(own_gpus(find_job(), "cpu"))) == ([3], [])


@pytest.mark.parametrize(("visible", "bound"), [("3", True), ("2,3", False), ("", False)])
def test_tasks_count_as_bound_only_if_no_two_can_see_one_gpu(visible, bound):
    os.environ.update(SLURM_STEP_NUM_TASKS="4", SLURM_GTIDS="0,1,2,3", SLURM_PROCID="3", SLURM_LOCALID="3")
    os.environ.update(SLURM_GPUS_ON_NODE="4", CUDA_VISIBLE_DEVICES=visible, SLURM_STEP_ID="0", PMI_SIZE="4")
    assert find_job() == Job("srun", 3, 4, 3, 4, bound)


def test_copies_on_one_node_split_its_gpus_and_too_many_are_refused(fake_gpus):
    fake_gpus(5)
    assert [list(own_gpus(Job(local_rank=rank, local_size=2), "auto")) for rank in (0, 1)] == [[0, 2, 4], [1, 3]]
    with pytest.raises(Stop, match="6 ranks on this node but 5 GPU"):
        own_gpus(Job(local_rank=5, local_size=6), "auto")


def test_without_a_usable_gpu_cuda_is_refused_and_auto_warns(fake_gpus, capsys):
    fake_gpus(0)
    with pytest.raises(Stop, match=r"0 GPUs.*--device cpu"):
        own_gpus(Job(), "cuda")
    for assigned, warnings in ("", 0), ("0,1", 1):
        os.environ["CUDA_VISIBLE_DEVICES"] = assigned
        assert not own_gpus(Job(), "auto") and not own_gpus(Job(local_rank=1), "auto")
        assert capsys.readouterr().err.count("torch cannot use them") == warnings


@pytest.mark.parametrize(
    ("env", "job", "threads"),
    [
        ({}, Job(local_size=4), [2]),
        ({}, Job(local_size=32), [1]),
        ({"SLURM_CPUS_PER_TASK": "6"}, Job("srun", local_size=4), [3]),
        ({"OMP_NUM_THREADS": "3"}, Job(local_size=4), []),
    ],
)
def test_cores_are_divided_unless_the_user_has_chosen(monkeypatch, env, job, threads):
    os.environ.pop("OMP_NUM_THREADS", None)
    os.environ.update(env)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(torch, "set_num_threads", (asked := []).append)
    infer.share_cores(job, 2)
    assert asked == threads


@pytest.mark.parametrize(("workers", "cores"), [(1, []), (2, [[3, 7]]), (5, [])])
def test_cpu_workers_keep_to_cores_of_their_own_if_there_are_enough(monkeypatch, workers, cores):
    os.environ.pop("OMP_NUM_THREADS", None)
    asked = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 3, 6, 7})
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, own: asked.append(own))
    monkeypatch.setattr(os, "sched_setscheduler", lambda *_: None)
    infer.keep_to_own_cores(workers - 1, workers)
    assert asked == cores


@pytest.mark.parametrize("flag", ["num-inputs", "batch-size", "nprocs", "timeout", "readers", "inputs", "shared"])
def test_an_invalid_value_is_refused(python, flag):
    python(INFER, f"--{flag}=0", "--local_rank=0").refuses("error:", f"--{flag}")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["mpirun.openmpi --allow-run-as-root --oversubscribe", "mpiexec.mpich"])
def test_mpirun_is_refused_with_the_command_to_use(launch, command):
    if not shutil.which(command.split()[0]):
        pytest.skip("needs: apt-get install openmpi-bin mpich")
    run = launch.start(*command.split(), "-host", "localhost:2", "-n", 2, sys.executable, INFER)
    run.refuses("each copy would run alone", "torchrun --nproc_per_node")
