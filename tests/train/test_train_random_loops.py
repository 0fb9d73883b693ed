"""Whatever the loop holds, and wherever it is interrupted, it ends with the weights and buffers of a whole run."""

import random

import numpy as np
import pytest
import torch
from edited_loops import CONTINUE, RETURN, train
from rank_pool import on_three_ranks, sigterm
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR
from training import assert_same_weights, checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")  # a scheduler may follow steps that were skipped
STEPS = range(1, 13)


def build_model():
    return nn.Sequential(nn.Linear(6, 300), nn.BatchNorm1d(300), nn.Dropout(), nn.Linear(300, 2))


def draw_loop(rng, interruptions):
    """A loop's lines. Each of `interruptions`, a (place, step, how), happens once and is then removed."""
    skips_before, skips_after, tests_before, tests_after = (rng.sample(STEPS, rng.randint(0, 3)) for _ in range(4))
    schedule, new_workers = rng.choice([None, "step", "epoch"]), rng.random() < 0.5

    def interrupt(now, place):
        for how in "sigterm", RETURN:
            if (place, now.run.step, how) in interruptions:
                interruptions.remove((place, now.run.step, how))
                return sigterm(True) if how == "sigterm" else RETURN

    def top(now):
        if schedule:
            now.others["scheduler"] = ExponentialLR(now.optimizer, 0.9)

    def epoch_start(now):
        now.optimizer.param_groups[0]["weight_decay"] = shared(random.random() + np.random.rand())
        now.samples.shift = now.epoch * new_workers

    def step_start(now):
        torch.rand(now.run.step % 3)
        if now.run.step in tests_before:
            now.run.test(now.epoch)
        return interrupt(now, "top") or (now.run.step in skips_before and CONTINUE)

    def step_end(now):
        if schedule == "step":
            now.others["scheduler"].step()
        if now.run.step in tests_after:
            now.optimizer.param_groups[0]["eps"] = 1e-6 * now.run.test(now.epoch)["loss"]
        return interrupt(now, "bottom")

    def epoch_end(now):
        interrupt(now, "end")
        if schedule == "epoch":
            now.others["scheduler"].step()

    return {
        "top": top,
        "epoch_start": epoch_start,
        "steps": lambda now: now.run.steps(now.epoch, new_workers=new_workers),
        "step_start": step_start,
        "after_backward": lambda now: now.run.step in skips_after and CONTINUE,
        "update": lambda now: now.optimizer.step(),
        "step_end": step_end,
        "epoch_end": epoch_end,
    }


def shared(noise):
    """Each rank draws its own, so this depends on all of them."""
    torch.distributed.all_reduce(total := torch.tensor(noise))
    return total.item()


def check_a_random_loop(seed):
    rng, interruptions = random.Random(seed), []  # the same on every rank, and apart from the run's noise
    lines, with_workers = draw_loop(rng, interruptions), seed % 4 == 0
    flags = [f"--micro-batch-size={rng.choice([2, 4, 12])}", f"--checkpoint-every={rng.choice([1, 3, 100])}"]

    def run(to):
        workers = f"--workers={rng.randint(1, 2) * with_workers}"
        return train("fit", *flags, workers, to=to, functions={"build_model": build_model}, **lines)

    whole = run("whole")
    kinds = [("top", "sigterm"), ("bottom", "sigterm"), ("top", RETURN), ("top", RETURN), ("bottom", RETURN)]
    for step in rng.sample([*STEPS, 5, 9], 3):  # a step that follows an epoch's end is the hardest
        place, how = rng.choice(kinds)
        interruptions.append((place, step, how))
    interruptions.append(("end", rng.choice([4, 8]), "sigterm"))
    for _ in range(len(interruptions) + 1):
        left = len(interruptions)
        last = run("c")
        if len(interruptions) == left:
            break
    assert not whole.failed and not last.failed and "warning" not in whole.err + last.err
    assert checkpoint("c")["step"] == 12 and last.lines[-1]["test_loss"] == whole.lines[-1]["test_loss"]
    assert_same_weights("c", "whole")


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 24))])
def test_a_random_loop_resumes_exactly(group_of_one, tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    check_a_random_loop(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 104))
@on_three_ranks
def test_a_random_loop_resumes_exactly_on_three_ranks(seed):
    check_a_random_loop(seed)
