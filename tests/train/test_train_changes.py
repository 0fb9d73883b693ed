"""A resume stops if the run has changed, and goes on if it has not."""

from pathlib import Path

import pytest
import torch
from edited_loops import SAMPLES, attempt, interrupt, saved_step, train
from harness import TRAIN, replaced
from torch import nn
from training import checkpoint

pytestmark = pytest.mark.slow


FILES = {
    "task.py": """
import time
from pathlib import Path

import ddp_mnist
from parts.layers import Layer, torch

ddp_mnist.FLAGS.add_argument("--drop", type=float, default=float(Path("drop.txt").read_text()))
ddp_mnist.FLAGS.add_argument("--name", default=str(time.time()))
ddp_mnist.FLAGS.add_argument("--tags", type=set)
ddp_mnist.FLAGS.add_argument("--logs", type=Path)
ddp_mnist.FLAGS.set_defaults(batch_size=8, checkpoint="c", device="cpu")

def build_model():
    return Layer(4, 2)  # a comment

def load_datasets(args):
    offset = float(Path("offset.txt").read_text())
    return [(torch.arange(4.0).mul(index).sin() + offset, index % 2) for index in range(16)], []

if __name__ == "__main__":
    ddp_mnist.main(build_model=build_model, load_datasets=load_datasets)
""",
    "parts/layers.py": """
import torch

class Layer(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).relu()
""",
    "ddp_mnist.py": TRAIN.read_text(),
    "drop.txt": "0.41",
    "offset.txt": "0.00",
}


def run_task(launcher, *flags, edits=None):
    for path, text in FILES.items():
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(replaced(text, {old: new for old, new in (edits or {}).items() if old in text}))
    return launcher.python("task.py", "--resume", "--nprocs=1", "--drop=0.41", "--tags=abcdefgh", *flags)


@pytest.mark.parametrize(
    ("flags", "edits", "named"),
    [
        ([], {".relu()": ".tanh()"}, "parts.layers"),
        ([], {"Layer(4, 2)": "Layer(4, 2).train()"}, "__main__"),
        ([], {"label_smoothing=0.2": "label_smoothing=0.1"}, "ddp_mnist's code"),
        ([], {"0.00": "0.50"}, "samples"),
        (["--drop=0.2"], {"0.41": "0.2"}, "drop"),  # what was typed equals the default, both times
        (["--name=mine"], {}, "name"),
        (["--seed=1"], {}, "seed"),
        (["--bf16"], {}, "bf16"),
    ],
)
def test_a_change_stops_a_resume_and_force_names_it(quick, flags, edits, named):
    run_task(quick).succeeds()
    before = Path("c").read_bytes()
    run_task(quick, *flags, edits=edits).refuses(named, "--force")
    assert Path("c").read_bytes() == before
    assert any(named in warning for warning in run_task(quick, *flags, "--force", edits=edits).succeeds().warnings)


def test_comments_paths_defaults_and_another_process_or_launcher_are_no_change(quick, launch):
    run_task(quick).succeeds()
    flags = ["--logs=elsewhere", "--micro-batch-size=1", "--checkpoint-every=1", "--data-dir=other", "--workers=1"]
    edits = {"# a comment": "# another", "Layer(4, 2)": "Layer(\n4,   2,\n)"}
    assert "resume step=2" in run_task(launch, *flags, edits=edits).succeeds().out
    assert "resume step=2" in quick.ranks(2, "task.py", "--resume", "--drop=0.41", "--tags=abcdefgh")[0].succeeds().out


def test_a_file_that_is_edited_while_the_data_loads_counts_as_it_was_imported(quick):
    edits = {"    offset =": "    Path('parts/layers.py').write_text('edited = 1')\n    offset ="}
    run_task(quick, edits=edits).succeeds()
    run_task(quick, edits=edits | {".relu()": ".tanh()"}).refuses("parts.layers")


def test_with_force_a_finished_run_trains_on_with_its_optimizer_at_a_new_rate():
    lines = {"ranks": 2, "update": lambda now: now.optimizer.step()}
    train(**lines)
    attempt("--epochs=4", "--lr=0.5", **lines).refuses("epochs", "lr", "--force")
    train("--force", "--epochs=4", "--lr=0.5", **lines)
    optimizer = checkpoint("c")["optimizer"]
    assert saved_step() == optimizer["state"][0]["step"] == 16 and optimizer["param_groups"][0]["lr"] == 0.5
    assert train("--epochs=4", "--lr=0.5", **lines).err == ""
    attempt("--force", "--epochs=1", **lines).refuses("done 16 steps")


def adam(decay=0.1, reverse=False, kind=torch.optim.AdamW):
    def build_optimizer(model, args):
        first, *others = model.parameters()
        return kind([{"params": [first]}, {"params": others[:: -1 if reverse else 1], "weight_decay": decay}], args.lr)

    return {"build_optimizer": build_optimizer}


def scheduled(gamma=0.9):
    def top(now):
        now.others["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(now.optimizer, gamma)

    return {"top": top, "update": lambda now: (now.optimizer.step(), now.others["scheduler"].step())}


@pytest.mark.parametrize(
    ("flags", "task", "named"),
    [
        (["--batch-size=6"], {}, "batch_size is 12"),
        ([], {"data": SAMPLES[:47]}, "samples is 48"),
        ([], {"build_model": lambda: nn.Sequential(nn.Linear(6, 9), nn.Dropout(), nn.Linear(9, 2))}, "the layout"),
        ([], adam(reverse=True), "the layout"),
        ([], adam(5), "weight_decay"),
        ([], adam(kind=torch.optim.SGD), "the class of the optimizer"),
        (["--lr=0.1"], {}, "base_lrs"),
        ([], scheduled(0.5), "gamma"),
    ],
)
def test_what_cannot_take_effect_is_refused_even_with_force(flags, task, named):
    interrupt(2, ranks=1, **adam() | scheduled())
    before = Path("c").read_bytes()
    attempt("--force", *flags, ranks=1, **adam() | scheduled() | task).refuses(named, "--init-from c")
    assert Path("c").read_bytes() == before
