"""Training resumes exactly, and never trains on from a checkpoint that doesn't fit."""

import errno
import fcntl
import math
import os
import re
import resource
import signal
import sys
import time
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from edited_loops import SAMPLES, at, attempt, build_model, interrupt, nothing, saved_step, see, start, train
from harness import TRAIN, edited_copy, free_port, wait_until
from PIL import Image
from torch import nn
from training import DETERMINISTIC, assert_same_weights, at_step, checkpoint

import ddp_mnist

pytestmark = pytest.mark.slow


def test_resume_after_kill_gives_the_weights_of_an_uninterrupted_run(hardware):
    def die_in_the_next_save(_):
        os.fsync = lambda file: (file.truncate(100), os.kill(os.getpid(), signal.SIGKILL))

    options = {"ranks": hardware.up_to(3), "setup": lambda: os.environ.update(CUBLAS_WORKSPACE_CONFIG=":4096:8")}
    train(hardware.flag, to="whole", **options)
    attempt(hardware.flag, to="new folder/c", step_end=at([10], die_in_the_next_save), **options).fails()
    assert "resume step=8" in train(hardware.flag, to="new folder/c", **options).out
    assert_same_weights("new folder/c", "whole")
    assert os.listdir("new folder") == ["c"]


USERS_COPY = """
    from torchvision import datasets, transforms

    def load_datasets(args):
        lazy = transforms.Compose([transforms.Grayscale(), transforms.ToTensor(), lambda image: image - 0.5])
        return datasets.ImageFolder("train", lazy), datasets.ImageFolder("test", lazy)

    class LoggedDropout(nn.Dropout):
        def forward(self, x):
            mask = super().forward(torch.ones_like(x))
            if self.training:
                with open(f"masks{dist.get_rank()}", "a") as log:
                    print(mask[0].tolist(), file=log)
            return x * mask

    def build_model():
        features = [nn.Conv2d(1, 4, 5, 3), nn.BatchNorm2d(4, momentum=0.9), nn.ReLU(), nn.Flatten()]
        return nn.Sequential(*features, LoggedDropout(), nn.Linear(256, 10))
"""


def test_a_copy_with_image_folder_dropout_and_batchnorm_survives_sigterm_to_all(launch, tmp_path, hardware):
    for seed, (split, count) in enumerate([("train", 64), ("test", 301)]):
        digits = ddp_mnist.draw_digits(count, seed)
        for index, (image, label) in enumerate(zip(digits.images, digits.labels, strict=True)):
            (folder := tmp_path / split / str(int(label))).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[0].numpy()).save(folder / f"{index}.png")
    count, args = hardware.up_to(2), [hardware.flag, "--workers=2", "--batch-size=8", "--epochs=3"]
    pause = at_step(10, 0, "time.sleep(2)")
    script = edited_copy(TRAIN, tmp_path, DETERMINISTIC, USERS_COPY, pause)
    whole, *_ = [run.succeeds() for run in launch.ranks(count, script, *args, "--checkpoint=whole")]
    masks = [path.read_text().splitlines() for path in tmp_path.glob("masks*")]
    assert len({mask for of_rank in masks for mask in of_rank}) == count * 24

    (tmp_path / "happened").unlink()
    ranks = launch.ranks(count, script, *args, "--checkpoint=c")
    ranks[0].until((tmp_path / "happened").exists)
    for run in ranks:
        commands = [Path(f"/proc/{pid}/cmdline").read_text() for pid in run.family()]
        assert sum(script.name in command for command in commands) == 3  # Python 3.14 adds a resource tracker
        run.signal_all(signal.SIGTERM)
    for run in ranks:
        run.refuses(within=25)
    assert 10 <= checkpoint(tmp_path / "c")["step"] < 24
    for run in launch.ranks(count, script, *args, "--checkpoint=c"):
        run.succeeds()
    assert_same_weights(tmp_path / "c", tmp_path / "whole")

    copy = {"__name__": "copy"}
    exec(script.read_text().replace('Folder("', f'Folder("{tmp_path}/'), copy)
    model = copy["build_model"]().eval()
    model.load_state_dict(checkpoint(tmp_path / "whole")["model"])
    correct = sum(int(model(image[None]).argmax()) == label for image, label in copy["load_datasets"](None)[1])
    assert (whole.done["dataset"], whole.done["test_samples"]) == ("ImageFolder", "301")
    assert whole.done["test_accuracy"] == f"{correct / 301:.4f}"


@pytest.mark.parametrize("damage", ["empty", "truncated", "one bit", "bare state dict", "future format"])
def test_a_corrupt_checkpoint_is_refused_and_left_untouched(damage):
    train(ranks=1)
    data = bytearray((path := Path("c")).read_bytes())
    if damage == "bare state dict":
        torch.save(checkpoint(path)["model"], path)
    elif damage == "future format":
        torch.save(checkpoint(path) | {"format": 2}, path)
    else:
        data[data.index(checkpoint(path)["model"]["0.bias"].numpy().tobytes())] ^= 1
        path.write_bytes({"empty": b"", "truncated": data[:1000], "one bit": data}[damage])
    before, cause = path.read_bytes(), {"one bit": "corrupt", "bare state dict": "format", "future format": "format 2"}
    attempt("--force", ranks=1).refuses("cannot resume from c", cause.get(damage, "not a zip"))
    assert path.read_bytes() == before


def test_a_finished_checkpoint_is_only_tested():
    first = train(ranks=2)
    before = Path("c").read_bytes()
    assert train(ranks=2).done == first.done | {"samples_per_s": "0"} and Path("c").read_bytes() == before


def test_a_finished_checkpoint_opens_in_a_read_only_folder(launch, unshare):
    command = f"{sys.executable} {TRAIN} --dataset=synthetic --batch-size=2560 --device=cpu --checkpoint=folder/c"
    then_read_only = f"{command} && mount --bind -o ro folder folder && {command}"
    job = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    assert "resume step=1" in launch.start(*unshare, "sh", "-c", then_read_only, env=job).succeeds().out


def test_an_unwritable_path_fails_before_training():
    Path("file").touch()
    assert not attempt(to="file/c", step_start=lambda _: see("trained", 1)).refuses("cannot write").seen


def test_a_batch_larger_than_the_training_set_is_refused():
    attempt("--batch-size=49", ranks=2).refuses("49 is more than the 48")


def test_a_step_that_ruins_the_weights_fails_the_run_and_keeps_the_good_checkpoint():
    ruin = at([8], lambda now: now.run.model[0].weight.grad.fill_(math.nan))  # its loss is still finite
    assert "done" not in attempt(ranks=2, after_backward=ruin).refuses("not finite at step 8").out
    assert saved_step() == 4 and all(weight.isfinite().all() for weight in checkpoint("c")["model"].values())


def test_ranks_that_see_different_checkpoints_refuse_to_train():
    train(ranks=1, to="c1")
    attempt(ranks=2, to="c{rank}").refuses("different checkpoints")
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


def test_an_existing_checkpoint_wins_over_init_from():
    last = train(ranks=1).lines[-1:]
    torch.save(build_model().state_dict(), "other")
    assert train("--init-from=other", ranks=1).lines == train("--init-from=absent", ranks=1).lines == last


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), ("linear", '"0.weight"')])
def test_a_missing_or_mismatched_init_from_is_named(name, cause):
    torch.save(nn.Linear(1, 1).state_dict(), "linear")
    attempt(f"--init-from={name}", ranks=1).refuses(f"--init-from {name}", cause)


def test_a_checkpoint_that_is_a_symbolic_link_stays_one():
    Path("c").symlink_to("scratch/real")
    train(ranks=1)
    assert Path("c").is_symlink() and saved_step("scratch/real") == 12


def test_saving_holds_no_copy_of_the_model():
    def build_model():
        # Too large for malloc to take a copy from memory that it has kept.
        (model := nn.Linear(6, 2)).large = nn.Parameter(torch.ones(5000, 5000), requires_grad=False)
        return model

    def note_peak(_):
        see("peaks", 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]))

    def reset_peak(now):
        Path("/proc/self/clear_refs").write_text("5")
        note_peak(now)

    run = train("--epochs=1", ranks=1, build_model=build_model, step_end=at([4], reset_peak), test=note_peak)
    before, after = run.seen["peaks"]
    assert after - before < 20_000_000 < 100_000_000 < Path("c").stat().st_size


@pytest.mark.parametrize("room", [2_000, 15_000, 30_000])
def test_a_save_that_runs_out_of_room_names_the_cause_and_keeps_the_old_file(room):
    fill_the_disk = at([5], lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)))
    attempt(ranks=1, to="folder/c", step_end=fill_the_disk).refuses("cannot write", "File too large")
    assert os.listdir("folder") == ["c"] and saved_step("folder/c") == 4


def test_a_second_job_is_refused_for_as_long_as_the_first_lives():
    first = start("--workers=1", ranks=1, step_end=at([6], lambda _: (Path("waiting").touch(), time.sleep(100))))
    wait_until(Path("waiting").exists)
    Path("link").symlink_to("c")
    attempt(ranks=2, to="link").refuses("another job is using", "another --checkpoint")
    assert saved_step() == 4
    os.kill(first.pids[0], signal.SIGKILL)
    assert "resume step=4" in train(ranks=1).out


def test_a_file_system_without_locks_gets_one_warning():
    def lockf(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    (warning,) = train(ranks=2, setup=lambda: setattr(fcntl, "lockf", lockf)).err.splitlines()
    assert "has no locks" in warning and saved_step() == 12


def test_two_jobs_on_one_file_never_mix_their_writes_and_kills_leave_no_pile(launch, tmp_path):
    program = """
    import os, signal, time
    from pathlib import Path
    import ddp_mnist

    def write_for_ever(letter):
        while True:
            ddp_mnist.write_file(Path("folder/c"), letter * 1_000_000)

    for _ in range(5):
        jobs = [os.fork() or write_for_ever(letter) for letter in (b"a", b"b", b"c")]
        ends = time.monotonic() + 0.5
        while time.monotonic() < ends or not os.path.exists("folder/c"):
            if os.path.exists("folder/c"):
                assert (data := Path("folder/c").read_bytes())[:1] * 1_000_000 == data != b""
        for job in jobs:
            os.kill(job, signal.SIGKILL)
            os.waitpid(job, 0)
    """
    assert launch.program(program).succeeds(60).err == ""  # so no job has failed
    assert len(os.listdir(tmp_path / "folder")) <= 3
    ddp_mnist.write_file(tmp_path / "folder/c", b"")
    assert os.listdir(tmp_path / "folder") == ["c"]


def test_numpy_scalars_are_saved_as_plain_numbers_and_resume():
    decay = np.logspace(-4, -1, 4)[2]
    task = {"ranks": 1, "build_optimizer": lambda model, _: torch.optim.SGD(model.parameters(), weight_decay=decay)}
    interrupt(2, **task)
    assert train(**task).done and checkpoint("c")["optimizer"]["param_groups"][0]["weight_decay"] == decay


@pytest.mark.parametrize("where", ["state", "optimizer", "named object"])
def test_what_a_resume_could_not_load_is_named_before_it_replaces_a_good_checkpoint(where):
    def top(now):
        now.others["scheduler"] = torch.optim.lr_scheduler.StepLR(now.optimizer, 1)

    def spoil(now):
        holders = {"state": now.run.state, "optimizer": now.optimizer.param_groups[0]}
        holders.get(where, vars(now.others["scheduler"]))["mine"] = Path() if now.run.job.rank else 0

    attempt(ranks=2, top=top, step_end=at([5], spoil)).refuses("could not load", "Path")
    assert saved_step() == 4


def test_an_object_in_the_models_state_is_saved_with_one_warning_whose_advice_works():
    class Extra(nn.Linear):
        def get_extra_state(self):
            return Fraction(1, 3)

        def set_extra_state(self, state):
            see("loaded", state)

    task = {"ranks": 1, "build_model": lambda: Extra(6, 2)}
    (warning,) = train(**task).err.splitlines()
    assert "fractions.Fraction" in warning and "torch.serialization.add_safe_globals" in warning
    again = train(setup=lambda: torch.serialization.add_safe_globals([Fraction]), **task)
    assert again.seen["loaded"] == [Fraction(1, 3)]


class Float32Momentum(torch.optim.Optimizer):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            momentum = self.state[weight].setdefault("momentum", weight.grad.float())
            weight.data -= 0.01 * momentum.lerp_(weight.grad.float(), 0.1)


def test_float32_state_of_bfloat16_weights_comes_back_as_it_was_saved():
    task = dict(
        ranks=1,
        data=[(inputs.bfloat16(), label) for inputs, label in SAMPLES],
        build_model=lambda: nn.Linear(6, 2).bfloat16(),
        build_optimizer=lambda model, _: Float32Momentum(model.parameters(), {"lr": 1}),
    )
    train(to="whole", top=nothing, **task)
    interrupt(6, **task)
    train(top=nothing, **task)
    torch.testing.assert_close(checkpoint("c")["optimizer"], checkpoint("whole")["optimizer"], rtol=0, atol=0)
