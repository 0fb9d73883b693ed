"""Training resumes exactly, and never trains on from a checkpoint that doesn't fit."""

import errno
import fcntl
import math
import os
import resource
import signal
import time
from pathlib import Path

import pytest
import torch
from edited_loops import at, attempt, interrupt, nothing, saved_step, see, start, train
from harness import wait_until
from training import assert_same_weights, checkpoint


def test_resume_after_kill_gives_the_weights_of_an_uninterrupted_run(hardware):
    def die_in_the_next_save(_):
        os.fsync = lambda file: (file.truncate(100), os.kill(os.getpid(), signal.SIGKILL))

    options = {"ranks": hardware.up_to(3), "setup": lambda: os.environ.update(CUBLAS_WORKSPACE_CONFIG=":4096:8")}
    train(hardware.flag, to="whole", **options)
    attempt(hardware.flag, to="new folder/c", step_end=at([10], die_in_the_next_save), **options).fails()
    assert "resume step=8" in train(hardware.flag, to="new folder/c", **options).out
    assert_same_weights("new folder/c", "whole")
    assert sorted(os.listdir("new folder")) == [".c.lock", "c"]


@pytest.mark.parametrize("damage", ["truncated", "one bit", "bare state dict", "future format"])
def test_a_corrupt_checkpoint_is_refused_and_left_untouched(damage):
    train(ranks=1)
    data = bytearray((path := Path("c")).read_bytes())
    if damage == "bare state dict":
        torch.save(checkpoint(path)["model"], path)
    elif damage == "future format":
        torch.save(checkpoint(path) | {"format": 2}, path)
    else:
        data[data.index(checkpoint(path)["model"]["0.bias"].numpy().tobytes())] ^= 1
        path.write_bytes(data[:1000] if damage == "truncated" else data)
    before = path.read_bytes()
    attempt("--force", ranks=1).refuses("cannot resume from c")
    assert path.read_bytes() == before


def test_a_finished_checkpoint_is_only_tested():
    first = train(ranks=2)
    before = Path("c").read_bytes()
    assert train(ranks=2).done == first.done | {"samples_per_s": "0"} and Path("c").read_bytes() == before


def test_a_step_that_ruins_the_weights_fails_the_run_and_keeps_the_good_checkpoint():
    ruin = at([8], lambda now: now.run.model[0].weight.grad.fill_(math.nan))  # its loss is still finite
    assert "done" not in attempt(ranks=2, after_backward=ruin).refuses("not finite at step 8").out
    assert saved_step() == 4 and all(weight.isfinite().all() for weight in checkpoint("c")["model"].values())


def test_ranks_that_see_different_checkpoints_refuse_to_train():
    train(ranks=1, to="c1")
    attempt(ranks=2, to="c{rank}").refuses("disagree", "the checkpoint")
    assert saved_step("c0") is None


@pytest.mark.parametrize("form", ["checkpoint", "state dict"])
def test_init_from_gives_the_weights_with_a_fresh_optimizer_and_schedule(form):
    train(ranks=1, to="old")
    weights = checkpoint("old")["model"]
    if form == "state dict":
        torch.save(weights, "old")
    train("--epochs=2", ranks=1, to="by hand", top=lambda now: now.run.model.load_state_dict(weights))
    assert train("--init-from=old", "--epochs=2", ranks=1).done["steps"] == "8"
    assert_same_weights("c", "by hand")
    attempt("--init-from=by hand", "--epochs=2", ranks=1).refuses("init_from")
    Path("old").unlink()
    assert train("--init-from=old", "--epochs=2", ranks=1).lines == train("--epochs=2", ranks=1).lines


@pytest.mark.parametrize("room", [2_000, 30_000])
def test_a_save_that_runs_out_of_room_names_the_cause_and_keeps_the_old_file(room):
    fill_the_disk = at([5], lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)))
    attempt(ranks=1, to="folder/c", step_end=fill_the_disk).refuses("cannot write", "File too large")
    assert sorted(os.listdir("folder")) == [".c.lock", "c"] and saved_step("folder/c") == 4


def test_a_second_job_is_refused_for_as_long_as_the_first_lives():
    first = start("--workers=1", ranks=1, step_end=at([6], lambda _: (Path("waiting").touch(), time.sleep(100))))
    wait_until(Path("waiting").exists)
    Path("link").symlink_to("c")
    attempt(ranks=2, to="link").refuses("another job is using", "another --checkpoint")
    assert saved_step() == 4
    os.kill(first.runs[0].pid, signal.SIGKILL)
    first.wait()  # for its loader worker too
    assert "resume step=4" in train(ranks=1, to="link").out and Path("link").is_symlink() and saved_step() == 12


def test_a_file_system_without_locks_gets_one_warning():
    def lockf(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    (warning,) = train(ranks=2, setup=lambda: setattr(fcntl, "lockf", lockf)).err.splitlines()
    assert "lock" in warning and saved_step() == 12


@pytest.mark.parametrize("where", ["state", "named object"])
def test_what_a_resume_could_not_load_is_named_before_it_replaces_a_good_checkpoint(where):
    def top(now):
        now.others["scheduler"] = torch.optim.lr_scheduler.StepLR(now.optimizer, 1)

    def spoil(now):
        holder = now.run.state if where == "state" else vars(now.others["scheduler"])
        holder["mine"] = Path() if now.run.job.rank else 0

    attempt(ranks=2, top=top, step_end=at([5], spoil)).refuses("could not load", "Path")
    assert saved_step() == 4


@pytest.mark.parametrize("env", [{}, {"RESUME": 0, "SLURM_RESTART_COUNT": 0, "TORCHELASTIC_MAX_RESTARTS": 0}])
def test_a_checkpoint_is_refused_before_the_data_is_loaded_unless_asked_for(env):
    Path("c").write_text("mine")
    assert not attempt(ranks=2, env=env, load_datasets=lambda _: see("loaded", 1)).refuses("--resume").seen
    assert Path("c").read_text() == "mine"


def test_each_way_to_ask_for_a_resume_carries_on_exactly():
    interrupt(1, "--resume", env={})
    interrupt(3, "--force", env={})
    interrupt(5, env={"RESUME": 1})
    interrupt(7, env={"SLURM_RESTART_COUNT": 1})
    assert "resume step=7" in train(top=nothing, env={"TORCHELASTIC_MAX_RESTARTS": 3}).out
    train(to="whole")
    assert_same_weights("c", "whole")
