"""Whatever the loop holds, and wherever it is interrupted, it ends with the weights and buffers of a whole run."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from edited_loops import BREAK, CONTINUE, RETURN, attempt, sigterm
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR
from training import assert_same_weights, checkpoint

pytestmark = pytest.mark.slow
STEPS = range(1, 13)


def build_model():
    return nn.Sequential(nn.Linear(6, 300), nn.BatchNorm1d(300), nn.Dropout(), nn.Linear(300, 2))


def draw_loop(rng, interruptions):
    """A loop's lines. Each of `interruptions`, a (place, step, how), happens once, and leaves a file."""
    skips_before, skips_after, tests_before, tests_after = (rng.sample(STEPS, rng.randint(0, 3)) for _ in range(4))
    schedule, shortens = rng.choice([None, "step", "epoch"]), rng.random() < 0.4

    def interrupt(now, place):
        for how in "sigterm", RETURN:
            happened = Path(f"{place}{now.run.step}{how}.{now.run.job.rank}")
            if (place, now.run.step, how) in interruptions and not happened.exists():
                happened.touch()
                return sigterm() if how == "sigterm" else RETURN

    def top(now):
        if schedule:
            now.others["scheduler"] = ExponentialLR(now.optimizer, 0.9)

    def epoch_start(now):
        now.optimizer.param_groups[0]["weight_decay"] = shared(random.random() + np.random.rand())
        now.samples.shift = now.epoch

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
        if shortens and now.run.step in (3, 7):
            return BREAK
        return interrupt(now, "bottom")

    def epoch_end(now):
        interrupt(now, "end")
        if schedule == "epoch":
            now.others["scheduler"].step()

    return {
        "top": top,
        "epoch_start": epoch_start,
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


@pytest.mark.parametrize(("seed", "ranks"), [*((seed, 1) for seed in range(8)), (100, 3), (101, 3)])
def test_a_random_loop_resumes_exactly(seed, ranks):
    rng, interruptions = random.Random(seed), []
    lines, with_workers = draw_loop(rng, interruptions), seed % 4 == 0
    flags = [f"--micro-batch-size={rng.choice([2, 4, 12])}", f"--checkpoint-every={rng.choice([1, 3, 100])}"]

    def run(to):
        workers = f"--workers={rng.randint(0, 2) * with_workers}"
        return attempt(*flags, workers, ranks=ranks, to=to, build_model=build_model, **lines)

    whole = run("whole")
    kinds = [("top", "sigterm"), ("bottom", "sigterm"), ("top", RETURN), ("top", RETURN), ("bottom", RETURN)]
    for step in rng.sample([*STEPS, 5, 9], 3):  # a step that follows an epoch's end is the hardest
        place, how = rng.choice(kinds)
        interruptions.append((place, step, how))
    interruptions.append(("end", rng.choice([3, 4, 7, 8]), "sigterm"))
    for _ in range(len(interruptions) + 1):
        before = len(list(Path().glob("*.0")))
        last = run("c")
        if len(list(Path().glob("*.0"))) == before:
            break
    assert last.done["test_loss"] == whole.done["test_loss"] and "warning" not in whole.err + last.err
    assert checkpoint("c")["step"] == 12
    assert_same_weights("c", "whole")
