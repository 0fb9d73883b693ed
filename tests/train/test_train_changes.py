"""A resume stops if the run has changed, and goes on if it has not."""

import runpy
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from edited_loops import SAMPLES, Ranks, attempt, interrupt, saved_step, train
from harness import TRAIN, replaced
from torch import nn
from training import SYNTHETIC, checkpoint

import ddp_mnist

pytestmark = pytest.mark.slow
FILES = {
    "task.py": '''
import time
from functools import partial
from pathlib import Path

import torch

import ddp_mnist
import parts.layers
from parts.data import SIZE, make as make_samples

ddp_mnist.FLAGS.add_argument("--scale", type=float, default=1, help="of the inputs")
ddp_mnist.FLAGS.add_argument("--name", default=str(time.time()))
ddp_mnist.FLAGS.add_argument("--tags", type=set, default=set("abcdefgh"))
ddp_mnist.FLAGS.add_argument("--logs", type=Path, default="logs")
ddp_mnist.FLAGS.set_defaults(batch_size=8, checkpoint="c", workers=0)
STARTED = time.time()
CONFIG = {"smoothing": 0.0}
CONFIG["smoothing"] = 0.1

def build_model(width):
    """Two layers."""
    return torch.nn.Sequential(parts.layers.Layer(4, width), parts.layers.REGISTRY["head"](width, 2))

def load_datasets(args):
    return make_samples(SIZE, float(Path("offset.txt").read_text())), []

def compute_metrics(model, batch):
    from losses import loss

    assert STARTED
    return {"loss": loss(model(batch[0]), batch[1], label_smoothing=CONFIG["smoothing"])}  # a comment

def unused():
    return 1

if __name__ == "__main__":
    ddp_mnist.main(
        build_model=partial(build_model, width=3), load_datasets=load_datasets, compute_metrics=compute_metrics
    )
''',
    "parts/layers.py": """
from torch import nn, relu as activate

REGISTRY = {}
GAIN = 2

def register(kind):
    REGISTRY[kind.__name__.lower()] = kind

class Layer(nn.Linear):
    def forward(self, x):
        return activate(super().forward(x)) * GAIN

@register
class Head(nn.Linear):
    def forward(self, x):
        return super().forward(x) + 1

def never_called():
    return 2
""",
    "parts/data.py": """
import torch

SIZE = 16

def make(size, offset):
    return [(torch.arange(4.0).mul(index).sin() + offset, index % 2) for index in range(size)]
""",
    "losses.py": """
import torch.nn.functional as F

def loss(logits, labels, **options):
    return F.cross_entropy(logits, labels, reduction="none", **options)
""",
    "offset.txt": "0",
}


def run_file(name):
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(Path.cwd()))
    runpy.run_path(name, run_name="__main__")


def run_task(*flags, edits=None, name="task.py", ranks=1):
    for path, text in FILES.items():
        Path(path).parent.mkdir(exist_ok=True)
        changes = {old: new for old, new in (edits or {}).items() if old in text and (old == "0") == (text == "0")}
        Path(name if path == "task.py" else path).write_text(replaced(text, changes))
    return Ranks(partial(run_file, name), *flags, ranks=ranks).wait()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("finished"))
        assert run_task().done
        return Path("c").read_bytes()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"super().forward(x))": "-super().forward(x))"}, "the code of layers.Layer"),
        ({"GAIN = 2": "GAIN = 3"}, "the code of layers.GAIN"),
        ({"relu as": "tanh as"}, "the code of layers.activate"),
        ({"(x) + 1": "(x) + 2"}, "the code of layers.Head"),
        ({"F.cross_entropy": "2 * F.cross_entropy"}, "the code of losses.loss"),
        ({"torch.nn.functional as F": "torch.nn.functional as G, torch as F"}, "the code of losses.F"),
        ({'"] = 0.1': '"] = 0.2'}, "the code of CONFIG"),
        ({", compute_metrics=compute_metrics": ""}, "the code of main"),
        ({"default=1,": "default=2,"}, "--scale is 1 in the checkpoint, but 2 now"),
        ({"str(time.time())": "time.ctime()"}, "--name's default"),
        ({"0": "0.5"}, "different samples for one index"),
        ("--scale=2", "--scale is 1 in the checkpoint, but 2 now"),
        ("--name=mine", "but mine now"),
        ("--seed=1", "seed is 0 in the checkpoint, but 1 now"),
        ("--lr=0.1", "lr is 0.01 in the checkpoint, but 0.1 now"),
        ("--epochs=2", "epochs is 1 in the checkpoint, but 2 now"),
        ("--bf16", "bf16 is False"),
    ],
)
def test_a_change_stops_a_resume_and_force_records_it(finished, change, named):
    Path("c").write_bytes(finished)
    rerun = partial(run_task, change) if isinstance(change, str) else partial(run_task, edits=change)
    rerun().refuses(named, "another --checkpoint", "--force")
    assert Path("c").read_bytes() == finished
    if "Layer" in named or "--scale" in named:
        assert rerun("--force").done and rerun().done


def test_a_copy_under_another_name_is_compared_with_the_original(finished):
    Path("c").write_bytes(finished)
    run_task(name="copy.py", edits={'"] = 0.1': '"] = 0.2'}).refuses("the code of CONFIG")


def test_what_decides_no_result_is_no_change(finished):
    Path("c").write_bytes(finished)
    edits = {"a comment": "another", "Two layers.": "A model.", "Layer(4, width)": "Layer(\n4,   width,\n)"}
    edits |= {"return 1": "return 3", "return 2": "return 3", "of the inputs": "", "workers=0": "workers=1"}
    flags = ["--logs=elsewhere", "--scale=1", "--micro-batch-size=1", "--checkpoint-every=1", "--data-dir=other"]
    assert "resume step=2" in run_task(*flags, edits=edits, name="copy.py", ranks=2).out


def test_the_same_task_resumes_under_another_launcher_and_hash_seed(finished, launch):
    Path("c").write_bytes(finished)
    assert run_task().done
    shutil.copy(TRAIN, ".")
    assert "resume step=2" in launch.spawn(1, "task.py", "--device=cpu", env={"PYTHONHASHSEED": 7}).succeeds().out


def test_in_a_copy_of_the_script_parts_1_and_2_count_and_the_machinery_does_not():
    def run(edits):
        Path("mine.py").write_text(replaced(TRAIN.read_text(), edits))
        return Ranks(partial(run_file, "mine.py"), SYNTHETIC, "--batch-size=1280", "--checkpoint=c", ranks=1).wait()

    assert run({}).done and run({'Choose another folder.") from None\n\n\n': 'Sorry.") from None\n\n\n'}).done
    run({"label_smoothing=0.2": "label_smoothing=0.1"}).refuses("the code of compute_metrics")
    run({"            optimizer.step()\n": "            pass\n"}).refuses("the code of fit")


def adam(decay=0.1, reverse=False, kind=torch.optim.AdamW):
    def build_optimizer(model, args):
        first, *others = model.parameters()
        return kind([{"params": [first]}, {"params": others[:: -1 if reverse else 1], "weight_decay": decay}], args.lr)

    return {"build_optimizer": build_optimizer}


def test_with_force_a_new_setting_takes_effect_and_a_finished_run_trains_on_with_its_optimizer():
    train(ranks=2, **adam())
    attempt(ranks=2, **adam(5)).refuses("weight_decay of group 1 of the optimizer is 0.1 in the checkpoint, but 5")
    train("--force", "--epochs=4", ranks=2, **adam(5))
    optimizer = checkpoint("c")["optimizer"]
    assert saved_step() == optimizer["state"][0]["step"] == 16 and optimizer["param_groups"][1]["weight_decay"] == 5
    assert train("--epochs=4", ranks=1, **adam(5)).done["samples_per_s"] == "0"


def scheduled(gamma=0.9):
    def top(now):
        now.others["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(now.optimizer, gamma)

    return {"top": top, "update": lambda now: (now.optimizer.step(), now.others["scheduler"].step())}


@pytest.mark.parametrize(
    ("flags", "task", "named"),
    [
        (["--batch-size=6"], {}, "batch_size is 12"),
        ([], {"data": SAMPLES[:47]}, "samples is 48"),
        ([], {"build_model": lambda: nn.Sequential(nn.Linear(6, 9), nn.Dropout(), nn.Linear(9, 2))}, "the parameters"),
        ([], adam(reverse=True), "or their order"),
        ([], adam(kind=torch.optim.SGD), "the class of the optimizer"),
        (["--epochs=4"], {}, "epochs is 3"),
        (["--lr=0.1"], {}, "lr is 0.01"),
        ([], scheduled(0.5), "gamma in scheduler"),
    ],
)
def test_what_cannot_take_effect_is_refused_even_with_force(flags, task, named):
    interrupt(2, ranks=1, **adam() | scheduled())
    before = Path("c").read_bytes()
    attempt("--force", *flags, ranks=1, **adam() | scheduled() | task).refuses(named, "--init-from c")
    assert Path("c").read_bytes() == before


def test_force_leaves_a_schedulers_rate_alone_and_cannot_undo_steps():
    interrupt(6, ranks=1, **adam() | scheduled())
    attempt("--force", "--epochs=1", ranks=1, **adam()).refuses("it has done 6 steps, of now 4")
    train("--force", ranks=1, **adam(5) | scheduled())
    assert checkpoint("c")["optimizer"]["param_groups"][1]["lr"] == pytest.approx(0.01 * 0.9**12)


def test_set_defaults_reaches_the_scripts_flags(monkeypatch):
    monkeypatch.setattr(ddp_mnist, "FLAGS", flags := type(ddp_mnist.FLAGS)(add_help=False))
    monkeypatch.setattr("sys.argv", ["program", "--epochs=1"])
    flags.set_defaults(lr=3e-4, epochs=10, checkpoint="run.pt", width=1)
    flags.add_argument("--width", default=2)
    args = ddp_mnist.parse_args()
    assert (args.lr, args.epochs, args.checkpoint, args.width) == (3e-4, 1, Path("run.pt"), 2)
