"""What worked with a release still does. released/ holds files that they wrote."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from edited_loops import SCRIPTS, attempt, see, train
from harness import ROOT, TRAIN, edited_copy
from released import task
from training import checkpoint

import ddp_mnist

RELEASED = ROOT / "tests/released"
FLAGS = ["--batch-size=4", "--epochs=2"]
TASK = {"ranks": 2, "data": task.SAMPLES, "test_set": [], "build_model": task.Model}
FINAL_WEIGHT = torch.tensor(
    [[1.0449429210301813, 2.029044579102405], [2.9531019273807617, 3.9680226935140084]], dtype=torch.float64
)


def resume(name, **lines):
    """Its lines of output between the first and the last."""
    shutil.copy(RELEASED / name, "c")
    run = train(*FLAGS, **TASK | lines)
    assert run.err == "" and checkpoint("c").keys() >= checkpoint(RELEASED / name).keys()
    return run.out.splitlines()[1:-1], run.seen


def test_a_half_done_checkpoint_of_the_first_release_ends_at_its_weights():
    lines, _ = resume("checkpoint-1.pt")
    torch.testing.assert_close(checkpoint("c")["model"]["weight"], FINAL_WEIGHT, rtol=0, atol=1e-13)
    assert lines == ["resume step=3", "epoch=1 step=4", "epoch=2 step=8 loss=1.539551"]  # it lacks epoch 1's losses


@pytest.mark.parametrize("release", ["f72c489", "8d8bfaa"])
def test_a_half_done_checkpoint_with_extras_gives_back_its_state_and_the_epochs_loss(release):
    lines, seen = resume(f"checkpoint-1-{release}.pt", fit=lambda run: (SCRIPTS.fit(run), see("state", run.state)))
    (state,) = seen["state"]
    assert state["steps"] == [1, 2, 3, 4, 5, 6] and state["last"].item() == pytest.approx(2.0422, abs=1e-4)
    torch.testing.assert_close(checkpoint("c")["model"]["weight"], FINAL_WEIGHT, rtol=0, atol=1e-13)
    assert lines == ["resume step=6", "epoch=2 step=8 loss=1.539551"]


def test_a_half_done_checkpoint_with_a_scheduler_ends_at_the_releases_weights():
    lines, _ = resume(
        "checkpoint-1-cf8390b.pt",
        top=lambda now: now.others.update(scheduler=torch.optim.lr_scheduler.StepLR(now.optimizer, 4, 0.5)),
        update=lambda now: (now.optimizer.step(), now.others["scheduler"].step()),
    )
    expected = [1.0542437813201802, 2.034627688630518, 2.9433568385898274, 3.961773241234494]
    assert checkpoint("c")["model"]["weight"].flatten().tolist() == pytest.approx(expected, abs=1e-13)
    assert lines == ["resume step=3", "epoch=1 step=4 loss=1.569543", "epoch=2 step=8 loss=1.532002"]


def test_what_a_released_checkpoint_records_is_compared():
    shutil.copy(RELEASED / "checkpoint-1-8d8bfaa.pt", "c")
    other_betas = {"build_optimizer": lambda model, args: torch.optim.AdamW(model.parameters(), args.lr, fused=True)}
    attempt(*FLAGS, "--seed=1", **TASK | other_betas).refuses("seed is 0", "(0.8, 0.95) in the checkpoint")


def test_released_flags_keep_their_defaults(monkeypatch):
    monkeypatch.setattr("sys.argv", ["script"])
    defaults = dict(
        dataset="auto", workers=0, batch_size=128, micro_batch_size=None, epochs=1, lr=0.01, checkpoint=None
    )
    defaults |= dict(checkpoint_every=100, init_from=None, compile=False, bf16=False, nprocs=None, device="auto")
    defaults |= dict(seed=0, timeout=300, data_dir=Path("data"))
    assert defaults.items() <= vars(ddp_mnist.parse_args()).items()


@pytest.mark.slow
def test_a_rank_with_loader_workers_runs_under_cprofile(launch, tmp_path):
    script = edited_copy(TRAIN, tmp_path, "load_datasets = lambda args: [[(torch.ones(1, 28, 28), 0)] * 128] * 2")
    (run,) = launch.ranks(1, "-m", "cProfile", "-o", "profile", script, "--device=cpu", "--workers=1")
    assert run.succeeds(60).done["test_samples"] == "128"


PART_1 = """
class Points:
    '''Its `to` takes no non_blocking, and returns nothing.'''

    def __init__(self, samples):
        self.x = torch.stack(samples)

    def to(self, device):
        self.x = self.x.to(device)

Letter = NamedTuple("Letter", [("to", str)])
BUILT = []

def build_model(*args):
    assert not args and not BUILT
    BUILT.append(nn.Linear(1, 1, bias=False))
    return BUILT[0]

def load_datasets(args):
    return [list(torch.ones(8, 1))] * 2

def collate(batch):
    return Points(batch), Letter("you"), nn.utils.rnn.pack_sequence(batch)

def compute_metrics(model, batch):
    points, letter, packed = batch
    assert model is BUILT[0] and letter.to == "you" and len(packed.data) == len(points.x)
    points.to(model.weight.device)
    return {"loss": (model(points.x) - 2) ** 2}

def build_optimizer(model, args):
    return torch.optim.SGD(model.parameters(), 0.2)

def lr_factor(step, total):
    return 1

"""


def released_part_1(tmp_path):
    """Today's script, with all of its part 1 replaced by one as the releases have it."""
    text, count = re.subn(r"(?s)# ==== 1\..*?(?=# ==== 2\.)", lambda _: PART_1, TRAIN.read_text())
    assert count == 1
    (tmp_path / "mine.py").write_text(text)
    return tmp_path / "mine.py"


@pytest.mark.slow
def test_a_replaced_part_1_with_state_and_objects_of_its_own_trains(launch, tmp_path):
    done = launch.spawn(2, released_part_1(tmp_path), "--device=cpu", "--batch-size=4", "--epochs=20").succeeds().done
    assert list(done)[:4] == ["dataset", "world_size", "steps", "test_samples"] and float(done["test_loss"]) < 1e-3
