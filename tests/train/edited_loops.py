"""The loop as a real function with room for a test's lines, in today's spelling and in that of release f72c489.

It runs through main(), in the process group that is there: the pool's three ranks, or a group of one.
"""

import random
from argparse import Namespace
from functools import partial
from unittest import mock

import numpy as np
import torch
from harness import records
from rank_pool import run_main
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddp_mnist

# A test's lines are functions of `now`, which holds the loop's variables. They may return one of these.
CONTINUE, BREAK, RETURN = JUMPS = "continue", "break", "return"


def at(steps, action):
    """Lines that run in those steps only. The action is a jump or a function."""
    return lambda now: now.run.step in steps and (action if action in JUMPS else action(now))


def nothing(now):
    pass


def update(now):
    now.optimizer.param_groups[0]["lr"] = now.run.args.lr * ddp_mnist.lr_factor(now.run.step, now.run.total)
    now.optimizer.step()


def loop(now, lines):
    def run_lines(*places):
        results = (lines.get(place, nothing)(now) for place in places)
        return next((result for result in results if isinstance(result, str)), None)

    if run_lines("top", "resume", "resumed") == RETURN:
        return
    now.ddp = DistributedDataParallel(now.run.model_with_loss, gradient_as_bucket_view=True)
    for epoch in now.run.epochs():
        now.epoch = epoch
        run_lines("epoch_start")
        for _ in lines["steps"](now):
            jump = run_lines("step_start", "backward", "after_backward", "update", "after_step", "step_end")
            if jump == RETURN:
                return
            if jump == BREAK:
                break
        if run_lines("test", "epoch_end") == BREAK:
            break


LINES = {
    "resume": lambda now: now.run.resume(now.optimizer, **now.others),
    "steps": lambda now: now.run.steps(now.epoch),
    "backward": lambda now: setattr(now, "loss", now.run.backward(now.ddp, now.others.get("scaler"))),
    "update": update,
    "test": lambda now: now.run.test(now.epoch, keep=[]),
}
RELEASED_LINES = LINES | {
    "resume": nothing,
    "backward": lambda now: setattr(now, "loss", ddp_mnist._accumulate_gradients(now.ddp, now.run)),
    "after_step": lambda now: now.run.after_step(now.loss),
}


def fit(now, lines, run):
    now.run, now.optimizer = run, ddp_mnist.build_optimizer(run.model, run.args)
    loop(now, LINES | lines)


def released_train(now, lines, model, dataset, job, device, args, test_set, report):
    now.optimizer = ddp_mnist.build_optimizer(model, args)
    now.run = run = ddp_mnist._Run(model, now.optimizer, dataset, test_set, job, device, args, report)
    loop(now, RELEASED_LINES | lines)
    return run.step, (run.step - run.start) * args.batch_size / run.training_seconds


class Noisy(list):
    shift = 0  # for the loop to set, as it would call set_epoch

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + self.shift + 0.01 * (torch.rand(1) + random.random() + np.random.rand()), label


def build_model():
    return nn.Sequential(nn.Linear(6, 300), nn.Dropout(), nn.Linear(300, 2))


def train(spelling="fit", *flags, to="c", functions=None, **lines):
    """Three epochs of four steps, with a save at step 10 and at each epoch's end."""
    data = torch.randn(48, 6, generator=torch.Generator().manual_seed(0))
    now = Namespace(samples=Noisy((row, int(row[0] > 0)) for row in data), seen={}, others={})
    given = {"fit": partial(fit, now, lines), "build_model": build_model, "load_datasets": lambda _: [now.samples] * 2}
    sizes = ["--batch-size=12", "--micro-batch-size=3", "--epochs=3", "--checkpoint-every=10"]
    with mock.patch.dict(vars(ddp_mnist)):  # main() replaces the script's functions for good
        if spelling == "train":
            ddp_mnist.train = partial(released_train, now, lines)
        main = partial(ddp_mnist.main, **given | (functions or {}))
        result = run_main(ddp_mnist, main, *sizes, *[f"--checkpoint={to}"] * bool(to), *flags)
    model = now.run.model if "run" in now else None
    vars(result).update(seen=now.seen, others=now.others, model=model, lines=records(result.out, "epoch="))
    return result
