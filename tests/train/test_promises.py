"""What worked with a release still does. released/ holds files that they wrote."""

import copy
import shutil
from collections import UserDict

import pytest
import torch
from edited_loops import SCRIPTS, attempt, see, train
from harness import ROOT, records
from released import task
from torch import nn
from training import checkpoint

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
    assert lines[::2] == ["resume step=3", "epoch=2 step=8 loss=1.539551"]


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


def test_a_checkpoint_that_was_saved_after_a_break_gives_each_rank_its_state_and_ends_as_the_release_did(quick):
    shutil.copy(RELEASED / "checkpoint-1-ea6c75f.pt", "c")
    command = [RELEASED / "rich_task.py", "--gamma=0.5", "--every=3"]
    env = {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    for flags, named in (["--resume", "--seed=1"], "seed"), (["--force", "--epochs=4"], "--init-from"):
        runs = [run.fails() for run in quick.ranks(2, *command, *flags, env=env)]
        assert any(named in run.err for run in runs)
    runs = [run.succeeds() for run in quick.ranks(2, *command, "--resume", env=env)]
    assert [records(run.out, "own") for run in runs] == [[{"sum": f"{n}", "mean": f"{n}.0"}] for n in (9, 18)]
    expected = [1.047936674507795, 2.0301084606056143, 2.9499637979325217, 3.9667422480548606]
    assert checkpoint("c")["model"]["weight"].flatten().tolist() == pytest.approx(expected, abs=1e-13)


def test_a_checkpoint_of_plain_training_resumes_under_the_same_names_and_serves_init_from():
    def top(now):
        now.others["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(now.optimizer, 0.7**0.25)

    def resumed(now):
        see("loaded", copy.deepcopy([x.state_dict() for x in (now.run.model, now.optimizer, now.others["scheduler"])]))

    old = checkpoint(RELEASED / "plain-8d8bfaa/halfway.pt")
    torch.save(old | {"best": 0.5}, "c")
    task = dict(
        ranks=2,
        data=[(torch.ones(6) * index, index % 3) for index in range(58)],
        build_model=lambda: nn.Sequential(nn.Linear(6, 20), nn.BatchNorm1d(20), nn.Dropout(), nn.Linear(20, 3)),
        build_optimizer=lambda model, args: torch.optim.AdamW(model.parameters(), args.lr),
    )
    flags = ["--batch-size=14", "--lr=0.005", "--micro-batch-size=7"]
    attempt(*flags, **task).refuses("scheduler")
    fresh = train(*flags, "--init-from=c", to=None, top=top, resumed=resumed, **task)
    torch.testing.assert_close(fresh.seen["loaded"][0][0], old["model"], rtol=0, atol=0)
    run = train(*flags, top=top, resumed=resumed, **task)
    ((model, optimizer, scheduler),) = run.seen["loaded"]
    torch.testing.assert_close([model, optimizer["state"]], [old["model"], old["optimizer"]["state"]], rtol=0, atol=0)
    assert scheduler["last_epoch"] == 6 and checkpoint("c")["extras"]["state"] == {"best": 0.5}
    assert [(line["epoch"], line["step"]) for line in run.lines] == [("2", "8"), ("3", "12")]


def test_a_batchs_own_to_need_not_take_non_blocking_or_return_anything():
    class Points(list):
        def to(self, device):
            self.append(device)

    def compute_metrics(model, batch):
        assert batch["x"].pop() == torch.device("cpu")
        return SCRIPTS.compute_metrics(model, batch["x"])

    train(ranks=1, collate=lambda batch: UserDict(x=Points(SCRIPTS.collate(batch))), compute_metrics=compute_metrics)
