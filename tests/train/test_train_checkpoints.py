"""Training resumes exactly, and never trains on from a checkpoint that doesn't fit."""

import argparse
import os
import re
import resource
import signal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import TRAIN, edited_copy, records
from PIL import Image
from training import DETERMINISTIC, SYNTHETIC, assert_same_weights, at_step, checkpoint

import ddp_mnist

KILLED_IN_THIRD_SAVE = """
    import pathlib
    real_open, saves = pathlib.Path.open, []

    def dying_open(path, mode="r", *args, **kwargs):
        file = real_open(path, mode, *args, **kwargs)
        if mode == "wb" and "probe" not in path.name:
            saves.append(path)
            if len(saves) == 3:
                os.write(file.fileno(), b"the first half")
                os.kill(os.getpid(), signal.SIGKILL)
        return file

    pathlib.Path.open = dying_open
"""


@pytest.mark.slow
def test_resume_after_kill_gives_the_weights_of_an_uninterrupted_run(launch, tmp_path, hardware):
    count = hardware.up_to(3)  # with three, the order of a sum matters
    args = [SYNTHETIC, hardware.flag, "--epochs=2", "--checkpoint-every=7"]
    script = edited_copy(TRAIN, tmp_path, DETERMINISTIC)
    for run in launch.ranks(count, script, *args, "--checkpoint=whole"):
        run.succeeds()
    dies = edited_copy(TRAIN, tmp_path, DETERMINISTIC, KILLED_IN_THIRD_SAVE)
    for run in launch.ranks(count, dies, *args, "--checkpoint=new folder/c"):
        run.fails()
    assert checkpoint(tmp_path / "new folder/c")["step"] == 14
    assert "resume step=14" in launch.spawn(count, script, *args, "--checkpoint=new folder/c").succeeds().out
    assert_same_weights(tmp_path / "new folder/c", tmp_path / "whole")
    assert os.listdir(tmp_path / "new folder") == ["c"]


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


@pytest.mark.slow
def test_a_copy_with_image_folder_dropout_and_batchnorm_survives_sigterm_to_all(launch, tmp_path, hardware):
    for seed, (split, count) in enumerate([("train", 64), ("test", 301)]):
        digits = ddp_mnist.draw_digits(count, seed)
        for index, (image, label) in enumerate(zip(digits.images, digits.labels, strict=True)):
            (folder := tmp_path / split / str(int(label))).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[0].numpy()).save(folder / f"{index}.png")
    count, args = hardware.up_to(2), [hardware.flag, "--workers=2", "--batch-size=8", "--epochs=3"]
    script = edited_copy(TRAIN, tmp_path, DETERMINISTIC, USERS_COPY)
    whole, *_ = [run.succeeds() for run in launch.ranks(count, script, *args, "--checkpoint=whole")]
    masks = [path.read_text().splitlines()[1:] for path in tmp_path.glob("masks*")]
    assert len({mask for of_rank in masks for mask in of_rank}) == count * 24

    pause = at_step(10, 0, "Path('paused').touch(); time.sleep(2)")
    ranks = launch.ranks(count, edited_copy(TRAIN, tmp_path, DETERMINISTIC, USERS_COPY, pause), *args, "--checkpoint=c")
    ranks[0].until((tmp_path / "paused").exists)
    for run in ranks:
        assert len(run.family()) == 3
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


def assert_refused(train, path, cause, **changes):
    before = path.read_bytes()
    with pytest.raises(ddp_mnist.Stop, match=f"cannot resume from {path}.*{cause}"):
        train(**changes)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"seed": 1}, "seed=0, not 1"),
        ({"batch_size": 4}, "batch_size=8, not 4"),
        ({"epochs": 2}, "epochs=1, not 2"),
        ({"lr": 0.1}, "lr=0.01, not 0.1"),
        ({"dataset": ddp_mnist.draw_digits(17, 0)}, "samples=16, not 17"),
        ({"dataset": list(ddp_mnist.draw_digits(16, 0))}, "dataset=synthetic, not list"),
        ({"model": torch.nn.Linear(1, 1)}, "state_dict"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused_and_left_untouched(train, tmp_path, changes, cause):
    train()
    assert_refused(train, tmp_path / "c", cause, **changes)


@pytest.mark.parametrize("damage", ["empty", "truncated", "one bit", "bare state dict", "future format"])
def test_a_corrupt_checkpoint_is_refused_and_left_untouched(train, tmp_path, damage):
    train()
    data = bytearray((path := tmp_path / "c").read_bytes())
    if damage == "bare state dict":
        torch.save(checkpoint(path)["model"], path)
    elif damage == "future format":
        torch.save(checkpoint(path) | {"format": 2}, path)
    else:
        data[len(data) // 2] ^= 1
        path.write_bytes({"empty": b"", "truncated": data[:1000], "one bit": data}[damage])
    cause = {"one bit": "corrupt", "bare state dict": "format", "future format": "format 2"}
    assert_refused(train, path, cause.get(damage, "not a zip"))


def test_a_finished_checkpoint_is_only_evaluated(train, tmp_path):
    train()
    before = (tmp_path / "c").read_bytes()
    model = ddp_mnist.build_model()
    assert train(model) == (2, 0)
    torch.testing.assert_close(model.state_dict(), checkpoint(tmp_path / "c")["model"], rtol=0, atol=0)
    assert (tmp_path / "c").read_bytes() == before


def test_an_unwritable_path_fails_before_training(train, tmp_path):
    (tmp_path / "file").touch()
    model = ddp_mnist.build_model()
    model.register_forward_hook(lambda *_: pytest.fail("training began"))
    with pytest.raises(ddp_mnist.Stop, match="cannot write"):
        train(model, checkpoint=tmp_path / "file" / "c")


def test_a_batch_larger_than_the_training_set_is_refused(train):
    with pytest.raises(ddp_mnist.Stop, match="17 is more than the 16"):
        train(batch_size=17)


def test_a_last_step_that_ruins_the_weights_is_not_saved(train, tmp_path):
    model = ddp_mnist.build_model()
    model[0].weight.register_hook(lambda grad: grad * float("nan"))  # the only loss is still finite
    with pytest.raises(ddp_mnist.Stop, match="not finite"):
        train(model, batch_size=16)
    assert not (tmp_path / "c").exists()


@pytest.mark.slow
def test_ranks_that_see_different_checkpoints_refuse_to_train(launch, tmp_path, hardware, train):
    train(dataset=ddp_mnist.draw_digits(2560, 0), batch_size=128, checkpoint=tmp_path / "c1")
    first, second = launch.ranks(hardware.exactly(2), TRAIN, SYNTHETIC, hardware.flag, "--checkpoint=c{rank}")
    first.refuses("different checkpoints", within=60)
    second.refuses()
    assert not (tmp_path / "c0").exists()


@pytest.mark.slow
def test_a_non_finite_loss_fails_the_run_and_keeps_the_good_checkpoint(launch, tmp_path, hardware):
    count = hardware.up_to(2)
    poison = at_step(8, count - 1, "return math.nan")
    args = [SYNTHETIC, hardware.flag, "--checkpoint=c", "--checkpoint-every=5"]
    run = launch.spawn(count, edited_copy(TRAIN, tmp_path, poison), *args).refuses("not finite")
    assert not records(run.out, "done")
    saved = checkpoint(tmp_path / "c")
    assert saved["step"] == 5 and all(weight.isfinite().all() for weight in saved["model"].values())


def test_other_epochs_are_refused_with_the_way_to_train_on(train, tmp_path):
    train()
    assert_refused(train, tmp_path / "c", f"--init-from {tmp_path / 'c'} and another --checkpoint", epochs=2)


@pytest.mark.parametrize("form", ["checkpoint", "state dict"])
def test_init_from_gives_the_weights_with_a_fresh_optimizer_and_schedule(train, tmp_path, form):
    train(by_hand := ddp_mnist.build_model(), checkpoint=tmp_path / "old")
    if form == "state dict":
        torch.save(by_hand.state_dict(), tmp_path / "old")
    train(by_hand, checkpoint=tmp_path / "by hand", epochs=2)
    assert train(init_from=tmp_path / "old", epochs=2)[0] == 4
    assert_same_weights(tmp_path / "c", tmp_path / "by hand")


def test_an_existing_checkpoint_wins_over_init_from(train, tmp_path):
    train()
    torch.save(ddp_mnist.build_model().state_dict(), tmp_path / "other")
    for init_from in "other", "absent":
        train(model := ddp_mnist.build_model(), init_from=tmp_path / init_from)
        torch.testing.assert_close(model.state_dict(), checkpoint(tmp_path / "c")["model"], rtol=0, atol=0)


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), ("linear", 'Missing.*"0.weight".*"bias"')])
def test_a_missing_or_mismatched_init_from_is_named(train, tmp_path, name, cause):
    torch.save(torch.nn.Linear(1, 1).state_dict(), tmp_path / "linear")
    with pytest.raises(ddp_mnist.Stop, match=f"(?s)--init-from {tmp_path / name}.*{cause}"):
        train(init_from=tmp_path / name)


def test_a_checkpoint_that_is_a_symbolic_link_stays_one(train, tmp_path):
    (tmp_path / "c").symlink_to("scratch/real")
    train(checkpoint_every=1)
    assert (tmp_path / "c").is_symlink() and checkpoint(tmp_path / "scratch/real")["step"] == 2


def test_saving_holds_no_copy_of_the_model(group_of_one, tmp_path):
    def peak_bytes():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    model = torch.nn.Linear(5000, 5000)  # too large for malloc to take a copy from memory that it has kept
    optimizer = torch.optim.SGD(model.parameters())
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_bytes()
    ddp_mnist.save(model, optimizer, {}, 1, ddp_mnist.Job(), tmp_path / "c")
    assert peak_bytes() - before < 20_000_000 < 100_000_000 < (tmp_path / "c").stat().st_size


@pytest.mark.parametrize("width", [30, 2000], ids=["small writes", "a large one"])
def test_a_save_that_runs_out_of_room_names_the_cause_and_keeps_the_old_file(group_of_one, tmp_path, width):
    (tmp_path / "c").write_text("old")
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(40 if width == 30 else 1)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in range(0, 140_000, 7_001):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(ddp_mnist.Stop, match=r"cannot write.*File too large"):
                ddp_mnist.save(model, torch.optim.SGD(model.parameters()), {}, 1, ddp_mnist.Job(), tmp_path / "c")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert os.listdir(tmp_path) == ["c"] and (tmp_path / "c").read_text() == "old"


@pytest.mark.slow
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


def test_set_defaults_reaches_the_scripts_flags_and_a_refusal_says_how_to_resume(train, tmp_path, monkeypatch):
    monkeypatch.setattr(ddp_mnist, "FLAGS", flags := argparse.ArgumentParser(add_help=False))
    monkeypatch.setattr("sys.argv", ["program", "--epochs=1"])
    flags.set_defaults(lr=3e-4, epochs=10, checkpoint="run.pt", width=1)
    flags.add_argument("--width", default=2)
    args = ddp_mnist.parse_args()
    assert (args.lr, args.epochs, args.checkpoint, args.width) == (3e-4, 1, Path("run.pt"), 2)
    train()
    assert_refused(train, tmp_path / "c", "lr=0.01, not 0.0003.*old value resumes it", lr=args.lr)


def test_numpy_scalars_are_saved_as_plain_numbers_and_resume(train, tmp_path, monkeypatch):
    decay = np.logspace(-4, -1, 4)[2]
    monkeypatch.setattr(ddp_mnist, "build_optimizer", lambda m, _: torch.optim.SGD(m.parameters(), weight_decay=decay))
    train()
    assert checkpoint(tmp_path / "c")["optimizer"]["param_groups"][0]["weight_decay"] == decay
    assert train() == (2, 0)


@pytest.mark.parametrize("where", ["state", "optimizer", "named object"])
def test_what_a_resume_could_not_load_is_named_before_it_replaces_a_good_checkpoint(
    train, tmp_path, monkeypatch, where
):
    def fit(run):
        optimizer = torch.optim.SGD(run.model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        run.resume(optimizer, scheduler=scheduler)
        holders = {"state": run.state, "optimizer": optimizer.param_groups[0], "named object": vars(scheduler)}
        for step in run.steps(1):
            holders[where]["mine"] = Path() if step == 2 else 0

    monkeypatch.setattr(ddp_mnist, "fit", fit)
    with pytest.raises(ddp_mnist.Stop, match=r"could not load.*Path"):
        train(checkpoint_every=1)
    assert checkpoint(tmp_path / "c")["step"] == 1 and os.listdir(tmp_path) == ["c"]


def test_an_object_in_the_models_state_is_saved_with_one_warning_whose_advice_works(train, tmp_path, capsys):
    class Extra(torch.nn.Sequential):
        def get_extra_state(self):
            return Fraction(1, 3)

        def set_extra_state(self, state):
            self.loaded = state

    train(Extra(ddp_mnist.build_model()), checkpoint_every=1)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "fractions.Fraction" in warning and "torch.serialization.add_safe_globals" in warning
    with torch.serialization.safe_globals([Fraction]):
        assert train(model := Extra(ddp_mnist.build_model())) == (2, 0) and model.loaded == Fraction(1, 3)


def test_resume_fills_an_empty_dict_of_extras(group_of_one, tmp_path):
    model, job, extras = torch.nn.Linear(1, 1), ddp_mnist.Job(), {}
    optimizer = torch.optim.SGD(model.parameters())
    ddp_mnist.save(model, optimizer, {}, 1, job, tmp_path / "c", {"best": 0.5})
    ddp_mnist.resume(model, optimizer, {}, job, tmp_path / "c", extras)
    assert extras == {"best": 0.5}


def test_a_resume_warns_with_both_values_when_the_optimizers_settings_have_changed(train, monkeypatch, capsys):
    def build_optimizer(model, args):
        first, *others = model.parameters()
        return torch.optim.AdamW([{"params": [first]}, {"params": others, "weight_decay": decay}])

    monkeypatch.setattr(ddp_mnist, "build_optimizer", build_optimizer)
    decay = 0.125
    train()
    train()
    assert capsys.readouterr().err == ""
    decay = 5
    train()
    warning = capsys.readouterr().err
    assert "weight_decay: 0.125" in warning and "weight_decay: 5" in warning
