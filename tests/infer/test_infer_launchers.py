"""Each copy of the script finds its share of the inputs."""

import os
import sys
from pathlib import Path

import pytest
import torch
from harness import INFER, records
from outcomes import counts, outputs

SRUN = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": 1, "SLURM_LOCALID": 1, "SLURM_GTIDS": "0,1"}


@pytest.mark.slow
def test_under_torchrun_each_copy_does_its_own_share(quick, hardware):
    run = quick.torchrun(hardware.exactly(2), INFER, hardware.flag, "--num-inputs=21").succeeds()
    shares = sorted((done["written"], done["skipped"], done["found"]) for done in records(run.out, "done"))
    assert shares == [("10", "0", "10"), ("11", "0", "11")]


@pytest.mark.parametrize("env", [{"RANK": 1, "WORLD_SIZE": 2}, SRUN], ids=["torchrun", "srun"])
def test_one_of_several_copies_must_be_told_whether_the_inputs_are_its_own(task, env):
    task(**env).refuses("already_split=True", "False")
    task(
        "go(numbers(), Model, already_split=False); go(numbers(), Model, out='own', already_split=True)", **env
    ).succeeds()
    assert sorted(outputs()) == ["n1", "n3"] and len(outputs("own")) == 4


def test_a_copy_that_starts_late_goes_on_and_a_file_that_arrived_meanwhile_costs_no_other_its_output(quick):
    os.mkdir("in")
    torch.save(torch.eye(2), "b.pt")
    for rank, names in enumerate([range(1, 30), [0]]):
        for name in names:
            torch.save(torch.eye(3), f"in/{name}.pt")
        run = quick.python(INFER, "--device=cpu", "--inputs=in", "--shared=b.pt", env={"RANK": rank, "WORLD_SIZE": 2})
        assert 5 < counts(run)[0] < 25
    assert all(Path(f"outputs/{name}.pt.pt").exists() for name in range(1, 30))


@pytest.mark.slow
def test_a_command_that_is_typed_into_sruns_terminal_does_all_and_shows_a_progress_bar(launch):
    in_terminal = "import pty, sys; sys.exit(bool(pty.spawn(sys.argv[1:])))"
    env = SRUN | {"SLURM_PTY_PORT": 1, "TQDM_NCOLS": 80, "TQDM_NROWS": 24, "TQDM_MININTERVAL": 0, "TQDM_MINITERS": 1}
    out = launch.python("-c", in_terminal, sys.executable, INFER, "--device=cpu", "--nprocs=1", env=env).succeeds().out
    assert "written=200" in out and "200/200" in out
