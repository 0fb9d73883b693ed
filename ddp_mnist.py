# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.9", "torchvision>=0.24", "tqdm"]
# ///
"""Data-parallel training that counts every test sample once, and resumes exactly.

The usual loop hangs, counts test samples twice and cannot resume, because every rank (one process,
on one GPU) keeps its own idea of where it is. Here the batch, the learning rate and the random
state are functions of (seed, step), and the ranks take every other decision together.

    python ddp_mnist.py                        # one rank per GPU, or 2 on the CPU
    torchrun --nproc_per_node=2 ddp_mnist.py   # also with --nnodes
    srun python ddp_mnist.py --checkpoint run.pt

The launcher, the number of ranks and --micro-batch-size change the result only by rounding, unless
your task draws noise or couples a batch's samples: see compute_metrics. With --checkpoint, SIGTERM
saves and stops, and the same command resumes. If your code or flags have changed, it stops to ask.

Edit part 1, your task, and part 2, the loop. Or leave this file alone, and in one of your own call
ddp_mnist.main(build_model=build_model, fit=fit), under `if __name__ == "__main__"`. Of the rest,
you need only the docstrings of Run, in part 3. Part 4 is data and noise, 5 checkpoints, and 6
launching. The demo's data comes last, and can be deleted.
"""

import argparse
import ast
import copy
import faulthandler
import fcntl
import gc
import hashlib
import inspect
import io
import itertools
import math
import multiprocessing.util
import os
import pickle
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import types
import uuid
import weakref
import zipfile
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info
from tqdm import tqdm

FLAGS = argparse.ArgumentParser(add_help=False)  # parse_args adds the script's flags to these

# ==== 1. Yours: the whole task, in plain single-device PyTorch ====================================

# Your flags go here, and arrive in `args`. A resume must have the same values, except for flags
# with type=Path. Of a default that is computed, as from the time or the environment, only the code
# is compared. FLAGS.set_defaults also works for the script's flags.
# FLAGS.add_argument("--hidden-size", type=int, default=128)


def build_model(args: argparse.Namespace | None = None) -> nn.Module:
    """Put all that is trained in here: a loss's parameters, or several models in an nn.ModuleDict.

    `args` has the flags. A part in eval mode stays in it, but a whole model is put in train mode.
    """
    model = nn.Sequential(
        nn.Conv2d(1, 8, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(8, 32, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(512, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )
    return model.to(memory_format=torch.channels_last)  # much faster pooling


def load_datasets(args: argparse.Namespace) -> tuple[Any, Any]:
    """The training set and the test set, or [] for none: map-style Datasets. This may download.

    Augment as you like. For each batch, the global generators of torch, NumPy and Python are
    seeded, and so are those that the data set holds.
    """
    return _load_digits(args)


def collate(batch: Any) -> Any:
    """Make one batch of a list of samples: tuples, lists and dicts of anything. Pad them here."""
    return batch if hasattr(batch, "_fields") else default_collate(batch)  # Digits gives a batch


def compute_metrics(model: nn.Module, batch: Any) -> dict[str, Tensor]:
    """One value per item, where an item is a sample, a token or a pixel. "loss" is trained on.

    Whatever in the batch has a .to() is on the device. Each key is averaged for you, and printed
    as test_<key>. So divide by nothing, and leave out padding with `values[mask]`. If a model
    gives you its mean over n tokens, return `loss.expand(n)`. For F1 or AUROC, return predictions
    and labels too, and give run.test `keep=`.

    This sees one rank's micro-batch, and so does BatchNorm. A contrastive loss finds only those
    negatives, and cross_entropy(weight=w) divides by only those weights, unless you give it
    reduction="none". In the test, ranks get unequal numbers of batches: call no collective there.
    """
    inputs, labels = batch
    logits = model(inputs)
    loss = F.cross_entropy(logits, labels, reduction="none", label_smoothing=0.2)
    if labels.is_floating_point():  # soft labels: a probability for each class
        labels = labels.argmax(1)
    return {"loss": loss, "accuracy": logits.argmax(1) == labels}


def build_optimizer(model: nn.Module, args: argparse.Namespace) -> torch.optim.Optimizer:
    """It can't be sharded, or need a closure. Each group's `lr` is that group's peak."""
    return torch.optim.AdamW(model.parameters(), args.lr, betas=(0.8, 0.95), fused=True)


def lr_factor(step: int, total: int) -> float:
    """The share of its peak rate that every group gets at this step, which counts from 1."""
    warm_up = step / (0.1 * total)
    decay = (total + 1 - step) / (0.9 * total)
    return min(warm_up, decay, 1)


# ==== 2. The loop =================================================================================


def fit(run: "Run") -> None:
    """Add and skip lines as you like. For several losses, as in a GAN, see Run.micro_batches.

    All ranks must make the same calls of `run`, and `continue`, `break` or `return` alike, or the
    job hangs. They get the same `loss` and `metrics` to decide by. Only printing and writing files
    go under `if run.job.rank == 0`.
    """
    optimizer = build_optimizer(run.model, run.args)
    # Keep this above run.resume, which replaces the peaks by the rates of the last step done.
    peak_lrs = [float(group["lr"]) for group in optimizer.param_groups]
    # Name all else that has state, or a resume starts it anew: scheduler=scheduler, ema=ema.
    run.resume(optimizer)
    if run.args.compile:
        run.model_with_loss.compile()
    # DDP's options go here, such as find_unused_parameters=True if some parameters get no gradient.
    ddp = DistributedDataParallel(run.model_with_loss, gradient_as_bucket_view=True)

    for epoch in run.epochs():
        # Call your data set's set_epoch here. To unfreeze layers, do so and wrap in DDP again,
        # under `if epoch >= N and <still frozen>`. Not `== N`: a resume skips the earlier epochs.
        for step in run.steps(epoch):  # seeds each step; saves and stops between steps
            loss = run.backward(ddp)  # noqa: F841
            # The gradients and `loss` are now means over all ranks' items. Clip here.
            # A scheduler replaces the next two lines, which would overrule it.
            for group, peak in zip(optimizer.param_groups, peak_lrs, strict=True):
                group["lr"] = peak * float(lr_factor(step, run.total))
            optimizer.step()
            # Log here; only float(loss) waits for the device. Step a scheduler, update an EMA, or
            # call run.test every N steps. After a `return`, a rerun trains on, as a time budget
            # needs. To stop for good, make the same check after run.resume too.

        metrics = run.test(epoch)  # noqa: F841
        # Keep a best model here, with run.save_weights(path) and a score in run.state, or `break`.
        # For an EMA, give model=ema.module to both run.test and run.save_weights.
        # A resume may run these lines with no step before them, so use run.step and not `step`.
        # It also redoes the steps since the last save: a log that you append to gets them twice.


def shards(size: int, steps: range, job: "Job", args: argparse.Namespace) -> Iterator[list[int]]:
    """This rank's part of each step's batch. All ranks take every step, so none waits in vain.

    A sampler of your own goes here. Let each batch depend only on args.seed and on the number of
    steps done before it, which is what `steps` holds, or a resume is not exact.
    """
    for done in steps:
        epoch, batch = divmod(done, size // args.batch_size)
        if batch == 0 or done == steps.start:
            # Unlike default_rng, RandomState gives the same order in every version of NumPy.
            order = np.random.RandomState([args.seed, epoch]).permutation(size)
        first = batch * args.batch_size
        yield order[first + job.rank : first + args.batch_size : job.world_size].tolist()


# ==== 3. The run: steps, gradients, the test, and when to save ====================================


class Job(NamedTuple):
    """This process's place among the copies of the script that were launched."""

    launcher: str = "python"
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    gpus_bound: bool = False  # the GPUs that this process sees are its alone


class Stop(Exception):
    """Ends the run with a message, and without a save."""


class Run:
    """All that a run does besides learning. Every rank must make the same calls."""

    def __init__(
        self,
        model: nn.Module,
        datasets: tuple[Any, Any],
        job: Job,
        device: torch.device,
        args: argparse.Namespace,
        checkpoint: "_Checkpoint",
    ) -> None:
        self.model = model
        self.job = job
        self.device = device
        self.args = args
        self.state: dict[Any, Any] = {}  # yours, and saved for each rank. It resumes on the CPU
        self.model_with_loss = _ModelWithLoss(self)  # to wrap in DDP; it calls compute_metrics
        self._train_set, self._test_set = datasets
        self._per_epoch = len(self._train_set) // args.batch_size
        self.step = 0  # the step under way or last done, counting from 1
        self.total = args.epochs * self._per_epoch

        self._epoch = 1
        self._after_break = False  # the loop has left this epoch's steps early
        self._current: _Step | None = None  # a step that has begun, and has not been ended
        self._losses = _Losses(after=0)
        self._checkpoint = checkpoint
        self._health = _Health(model)
        self._sigterm = _Sigterm()
        self._progress = _Progress(args.timeout)
        self._weights_in: MutableMapping[nn.Module, list] = weakref.WeakKeyDictionary()
        self._report: dict[str, Any] = {"test_samples": len(self._test_set)}

    def resume(self, optimizer: Optimizer, **others: Any) -> None:
        """Load --checkpoint, if it exists. From now on, save the optimizer and `others` in it.

        Those need state_dict and load_state_dict: schedulers, more optimizers, an EMA, a scaler.
        """
        if saved := self._checkpoint.load(self.model, optimizer, others, self.state, self.total):
            self.step = saved["step"]
            self._epoch = saved.get("epoch") or math.ceil(self.step / self._per_epoch)
            self._after_break = saved.get("after_break", False)
            sums = saved.get("sums") or {"steps": 0, "loss": 0, "items": 0}
            self._losses = _Losses(self.step - sums["steps"], sums["loss"], sums["items"])
            self._health.overflows = saved.get("overflows", 0)
        for other in others.values():
            if isinstance(other, torch.GradScaler):
                self._health.watch(other, self.step)

    def epochs(self) -> Iterator[int]:
        """From 1, or from the epoch of the last step done, whose end may not have run yet."""
        self._sigterm.catch()
        try:
            while self._epoch <= self.args.epochs:
                self._seed("first lines", self._epoch)
                yield self._epoch
                self._end_left_step(going_to="the next epoch")
                self._epoch += 1
                self._after_break = False
        finally:
            self._progress.close(self.step)
            if self._current is None:
                self._sigterm.release()

    def steps(self, epoch: int) -> Iterator[int]:
        """The steps up to that epoch's end. Each is checked and saved when your lines have ended.

        After `break` or `return`, the step is saved by the next test or epoch, or when fit returns.
        The next epoch goes on from there. A step that you leave with no batch read and no optimizer
        stepped was not done, so the one before it is saved.
        """
        if self.args.checkpoint and not self._checkpoint.given:
            raise Stop("--checkpoint needs a call of run.resume(optimizer) before the loop.")
        self._end_left_step(going_to="more steps")
        last = min(epoch * self._per_epoch, self.total)
        if self._after_break:  # in a resume: the run that saved had already left these steps
            self._after_break = False
            last = self.step
        self._sigterm.catch()
        self._progress.open(self.step, self.total, self.job)

        # The loader reads ahead, so it gets a copy of the plan.
        plan = shards(len(self._train_set), range(self.step, last), self.job, self.args)
        splits, for_loader = itertools.tee(_split(shard, self.args) for shard in plan)
        work = (
            task
            for step, parts in enumerate(for_loader, self.step + 1)
            for task in _numbered(f"step {step}", parts)
        )
        batches = self._load(self._train_set, work)
        with register_optimizer_step_post_hook(self._note_optimizer_step), self._progress.timed():
            for _, parts in zip(range(self.step, last), splits, strict=False):
                if self.step % self._per_epoch == 0:
                    self._losses = _Losses(after=self.step)
                self.step += 1
                self._progress.steps += 1
                self._progress.note(self.step)
                self._seed("step", self.step)  # so no random state needs saving
                step = self._current = _Step(parts, itertools.islice(batches, len(parts)))
                try:
                    yield self.step
                except GeneratorExit:
                    # `break`, `return` and an exception all look alike here. So don't save: if one
                    # rank has raised, it would wait for the others for ever.
                    step.unread = iter(())  # lets the loader's workers go
                    if self._current is step:
                        step.left_with = self._checkpoint.fingerprints(self.model, self.state)
                        self._seed("last lines", self.step)
                    raise
                self._end_step(step)
        self._seed("last lines", self.step)

    def backward(self, ddp: DistributedDataParallel, scaler: Any = None) -> Tensor:
        """Replace the gradients by those of this step's mean loss, and return that loss.

        For fp16, use torch.autocast in compute_metrics. Give a torch.GradScaler here and to
        `resume`, and replace optimizer.step() by scaler.step(optimizer) and scaler.update().
        Clip only after scaler.unscale_(optimizer).
        """
        step = self._step_under_way()
        if scaler:
            self._health.watch(scaler, self.step - 1)
        # With static_graph, DDP learns the graph from its first pass, and can't accumulate in it.
        must_exchange = ddp.static_graph and ddp not in self._weights_in
        if must_exchange and len(set(gather(len(step.parts)))) > 1:
            raise Stop("static_graph needs a --batch-size that is a multiple of the ranks.")
        self.warm_up(ddp)
        weights = self._weights_in[ddp]
        for weight in weights:
            weight.grad = None

        batch_size = self.args.batch_size
        loss_sum: Any = 0
        items = 0
        for part, batch in zip(step.parts, self.micro_batches(), strict=True):
            is_last = part is step.parts[-1]
            with nullcontext() if is_last or must_exchange else ddp.no_sync():
                losses = ddp(batch)
                loss = losses.sum(dtype=torch.float64)
                loss_sum += loss.detach()
                items += losses.numel()
                if is_last:  # the ranks add these up while the backward pass runs
                    on_cpu = loss_sum.item() if loss_sum.is_cpu else 0
                    wait_for_sums = _start_adding_up(items, self._sigterm.came_here, on_cpu)
                # Every item must weigh the same, so scale the sum, and undo DDP's averaging.
                loss = loss * (self.job.world_size / batch_size)
                (scaler.scale(loss) if scaler else loss).backward()

        items, sigterms, on_cpu = wait_for_sums()
        self._sigterm.is_agreed = sigterms > 0
        if loss_sum.is_cpu:
            loss_sum.fill_(on_cpu)
        else:
            dist.all_reduce(loss_sum)  # only queued, so this waits for no GPU
        if items not in (0, batch_size):  # tokens or pixels: divide by their number
            for weight in weights:
                if weight.grad is not None:
                    weight.grad *= batch_size / items
        self._losses.add(loss_sum, int(items))
        step.loss = loss_sum / max(items, 1)
        return step.loss.clone()

    def warm_up(self, ddp: DistributedDataParallel) -> None:
        """Spend DDP's first pass, which rounds differently, or a resume is not exact.

        It runs none of your code. `backward` calls it; a step of your own calls it for each DDP.
        """
        if ddp in self._weights_in:
            return
        self._weights_in[ddp] = list(ddp.parameters())  # ddp.zero_grad() walks the whole model
        if not ddp.static_graph:
            module = ddp.module
            ddp.module = _EmptyLoss(module)
            with torch.compiler.set_stance("force_eager"):
                ddp(None).sum().backward()
            ddp.module = module
            ddp.zero_grad()

    def micro_batches(self) -> Iterator[Any]:
        """This rank's part of this step's batch, on the device. A second call reads it anew.

        It is for a step of your own making, in place of `backward`. tests/recipes/gan.py has one.
        """
        step = self._step_under_way()
        batches = step.unread
        if step.reads:
            key = f"step {self.step}, read {step.reads}"
            batches = self._load(self._train_set, _numbered(key, step.parts))
        step.reads += 1
        step.is_done = True
        for batch in batches:
            yield _move(batch, self.device)

    def first_batch(self) -> Any:
        """One micro-batch on the device, alike on all ranks, as for a compile. No step loses it."""
        first = next(shards(len(self._train_set), range(1), self.job._replace(rank=0), self.args))
        work = _numbered(self.args.seed, _split(first, self.args)[:1])
        with self._progress.aside(self.device):
            (batch,) = _load(self._train_set, work, self.args.workers)
        return _move(batch, self.device)

    def test(
        self, epoch: int, keep: Container[str] = (), *, model: Any = None, dataset: Any = None
    ) -> dict[str, Any]:
        """For each key of compute_metrics, its mean; or, if in `keep`, every value, in order.

        Call it anywhere in the loop. It prints a line, which at an epoch's end has backward's loss.
        By default it tests run.model on the test set. For an EMA, give model=ema.module.
        """
        model = self.model if model is None else model
        dataset = self._test_set if dataset is None else dataset
        in_a_step = self._current is not None and not self._current.left_with
        if not in_a_step:
            self._end_left_step(going_to="a test")
        with self._progress.aside(self.device):
            self._seed("test", self.step)
            # A resume would not redo a test inside a step, so that one runs to its end.
            metrics = self._measure(model, dataset, keep, may_stop=not in_a_step)
        self._sigterm.agree()
        if not in_a_step and self._current is None:
            self._stop_if_agreed()

        results = {
            f"test_{key}": format(mean, ".4f" if key == "accuracy" else ".7g")
            for key, mean in metrics.items()
            if key not in keep
        }
        self._report |= {"test_samples": len(dataset)} | results
        losses = self._losses
        if not in_a_step and self.step - losses.after == self._per_epoch and losses.items:
            results = {"loss": f"{losses.total / losses.items:.6f}"} | results
        if self.job.rank == 0:
            self._progress.bar.clear()
            emit(epoch=epoch, step=self.step, **results)
        return metrics

    def save_weights(self, path: Path | str, *, model: Any = None) -> None:
        """Call it on every rank. Rank 0 writes the plain state dict, whole or not at all."""
        with together():
            if self.job.rank == 0:
                with _replacing(path) as file:
                    torch.save((self.model if model is None else model).state_dict(), file)

    def _end_step(self, step: "_Step") -> None:
        self._current = None
        for _ in step.unread:  # or the next step would get this one's batch
            pass
        if step.loss is None:  # otherwise the ranks have told each other in `backward`
            self._sigterm.agree()
        # Save at an epoch's end before its last lines, so that a kill in a test loses no step.
        is_due = self.step % self._per_epoch == 0 or self._sigterm.is_agreed
        is_due |= bool(self.args.checkpoint) and self.step % self.args.checkpoint_every == 0
        if is_due or self.step % 50 == 0:  # not at every step: a check waits for the device
            self._health.check(self.step)
            self._progress.bar.set_postfix(loss=float(step.loss or 0), refresh=False)
        if is_due:
            self._save(self.step, self._epoch)
        self._stop_if_agreed()

    def _end_left_step(self, going_to: str) -> None:
        """Save a step that `break` or `return` has left, so that a resume runs every line once."""
        step = self._current
        if step is None:
            return
        if self.args.checkpoint:  # otherwise wait for no rank, since one may have work of its own
            now = self._checkpoint.fingerprints(self.model, self.state)
            # While a variable holds the steps' iterator, Python doesn't tell it of a `break`.
            then = step.left_with or (now if going_to == "the end" else ("", ""))
            mine = step.is_done, then[0] != now[0], then != now, not self._health.is_finite()
            is_done, new_weights, any_news, diverged = map(any, zip(*gather(mine), strict=True))
            self._sigterm.agree()
            number = self.step if is_done else self.step - 1
            is_unsaved = number > self._checkpoint.settled_at

            if diverged:
                _warn_once(f"the loss or weights are not finite at step {number}: it is not saved.")
            elif any_news and going_to == "a test":
                return  # some of the epoch's last lines have run, so wait for the rest
            elif any_news and going_to == "the next epoch":
                self._health.check(self.step)
                self._save(self.step, self._epoch + 1)
            elif new_weights and is_unsaved:  # as for an export: swapped, merged or cast
                _warn_once(f"step {number} is not saved: the weights changed after it was left.")
            elif is_unsaved:
                self._health.check(number)
                leaves_epoch = is_done and going_to in ("a test", "the next epoch")
                self._save(number, self._epoch, after_break=leaves_epoch)
            self._checkpoint.settled_at = self.step
        self._current = None
        self._stop_if_agreed()

    def _finish(self) -> None:
        """`fit` has returned."""
        self._end_left_step(going_to="the end")
        if self._checkpoint.break_in == self._epoch:  # it left the epochs too: a rerun trains on
            self._checkpoint.forget_break()
        self._health.check_overflows(self.step, limit=min(self.step, 8))

    def _save(self, step: int, epoch: int, after_break: bool = False) -> None:
        losses = self._losses
        sums = dict(loss=float(losses.total), items=int(losses.items), steps=step - losses.after)
        place = dict(epoch=epoch, after_break=after_break, overflows=self._health.overflows)
        self._checkpoint.save(self.model, self.state, step, place | {"sums": sums})

    def _stop_if_agreed(self) -> None:
        if self._sigterm.is_agreed:
            path = self.args.checkpoint
            outcome = f"Rerun to resume from {path}" if path else "No --checkpoint was given"
            raise Stop(f"stopped by SIGTERM at step {self.step} of {self.total}. {outcome}.")

    def _step_under_way(self) -> "_Step":
        if self._current is None or self._current.left_with:
            raise Stop("a batch exists only in `for step in run.steps(epoch)`. See first_batch.")
        return self._current

    def _note_optimizer_step(self, *_: object) -> None:
        if step := self._current:
            step.is_done = True
            if step.loss is not None and not self._health.scaler:  # which skips bad steps itself
                self._health.trained_on += step.loss

    def _seed(self, *key: object) -> None:
        _seed_noise(_seed_for(self.args.seed, self.job.rank, *key), self.device)

    def _load(self, dataset: Any, work: Iterable[tuple[Any, list[int]]]) -> Iterator[Any]:
        ours = (((self.args.seed, self.job.rank, key), indices) for key, indices in work)
        return _load(dataset, ours, self.args.workers, pin=self.device.type == "cuda")

    @torch.no_grad()
    def _measure(self, model: nn.Module, dataset: Any, keep: Container, may_stop: bool) -> dict:
        """This runs the bare model: DDP would wait for ranks that are done."""
        for buffer in _saved_buffers(model).values():  # BatchNorm's differ, and rank 0's are saved
            dense = buffer.contiguous()  # NCCL takes no other
            dist.broadcast(dense, 0)
            buffer.copy_(dense)
        size = math.ceil(self.args.batch_size / self.job.world_size)
        size = min(size, *gather(self.args.micro_batch_size or size))
        samples = range(len(dataset))
        mine = samples[::size][self.job.rank :: self.job.world_size]  # no padding, no duplicates
        parts = [list(samples[first : first + size]) for first in mine]
        modes = [(part, part.training) for _, part in model.named_modules(remove_duplicate=False)]
        model.eval()

        found: list[tuple] = []
        batches = self._load(dataset, _numbered(f"test {self.step}", parts))
        with together():
            for first, batch in zip(mine, batches, strict=True):
                for key, values in _metrics_of(model, _move(batch, self.device)).items():
                    if key in keep:
                        found.append((first, key, values.to("cpu", copy=True)))
                    else:
                        total = values.sum(dtype=torch.float64).item()
                        found.append((first, key, (total, values.numel())))
                self._progress.note(self.step)
                if may_stop and self._sigterm.came_here and self._current is None:
                    break
        for module, training in modes:  # parents come first, so each child has the last word
            module.train(training)

        by_key = defaultdict(list)
        for _, key, result in sorted(itertools.chain(*gather(found)), key=lambda entry: entry[0]):
            by_key[key].append(result)
        return {key: _combine(key, results) for key, results in by_key.items()}


def _combine(key: str, results: list) -> Tensor | float:
    if not torch.is_tensor(results[0]):
        total, items = map(sum, zip(*results, strict=True))
        return total / items if items else math.nan
    try:
        return torch.cat(results)
    except RuntimeError as error:
        allowed = "a row for each item, of one shape in all batches"
        raise Stop(f"cannot keep {key!r} ({error}). `keep` takes {allowed}.") from None


@dataclass
class _Step:
    parts: list[list[int]]  # the indices of each of this rank's micro-batches
    unread: Iterator[Any]
    reads: int = 0
    is_done: bool = False  # its batch was read, or an optimizer stepped
    loss: Tensor | None = None
    left_with: tuple[str, str] | None = None  # the fingerprints at a `break` or `return`


class _ModelWithLoss(nn.Module):
    """DDP and torch.compile wrap this, so that compute_metrics gets the bare model."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.model = run.model
        self.device_type = run.device.type
        self.bf16 = run.args.bf16

    def forward(self, batch: Any) -> Tensor:
        with torch.autocast(self.device_type, torch.bfloat16) if self.bf16 else nullcontext():
            loss = _metrics_of(self.model, batch)["loss"]
        if not loss.requires_grad and loss.numel() == 0:
            return _EmptyLoss(self.model)(batch)  # the other ranks are waiting for our gradients
        return loss


class _EmptyLoss(nn.Module):
    """A loss with no items, which gives every trained parameter a gradient of zero."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, _: object) -> Tensor:
        tables = [x for x in self.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag)]
        sparse = {table.weight for table in tables if table.sparse}  # DDP takes no dense gradient
        nothing = []
        weight: Tensor
        for weight in self.parameters():
            if weight in sparse:
                weight = F.embedding(weight.new_zeros(1, dtype=torch.long), weight, sparse=True)
            if weight.requires_grad:
                # Through as_strided, the gradient gets the weight's layout, as DDP expects.
                first = weight.as_strided([min(1, weight.numel())], [1])
                nothing.append(first[:0].real.float())
        return torch.cat(nothing)


def _metrics_of(model: nn.Module, batch: Any) -> dict[str, Tensor]:
    metrics = compute_metrics(model, batch)
    for key, values in metrics.items():
        if isinstance(values, int | float) or getattr(values, "ndim", None) == 0:
            raise Stop(
                f"{key!r} is a scalar, and a mean of means is wrong. Give a value for each item:"
                ' use reduction="none", or .expand(n), where n is the number of tokens or items'
                " that were averaged, which need not be the batch's size."
            )
        if not isinstance(values, Tensor):
            raise Stop(f"{key!r} is {type(values)}. Give tensors only: for text, its ids.")
    return metrics


def _start_adding_up(*numbers: float) -> Callable[[], list]:
    """A CPU tensor waits for no GPU, and on gloo, all-to-all takes fewer rounds than all-reduce."""
    for_each_rank = torch.tensor([numbers] * dist.get_world_size(), dtype=torch.float64)
    by_rank = torch.empty_like(for_each_rank)
    exchange: Any = dist.all_to_all_single(by_rank, for_each_rank, async_op=True)

    def wait() -> list:
        exchange.wait()
        return by_rank.sum(0).tolist()

    return wait


@dataclass
class _Losses:
    """This epoch's finite losses. The sums stay on the device, since reading one waits for it."""

    after: int  # they lack the steps up to this one
    total: Any = 0
    items: Any = 0

    def add(self, total: Tensor, items: int) -> None:
        self.total += total.nan_to_num(0, 0, 0)
        self.items += total.isfinite() * items


class _Health:
    """What must hold before a checkpoint is replaced, or a run is called done."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        # A mask or a running minimum may begin as infinite.
        self.buffers = [name for name, x in _saved_buffers(model).items() if _are_finite([x])]
        self.trained_on: Any = 0  # the sum of the losses that an optimizer has used
        self.scaler: Any = None
        self.overflows = 0  # how many of the last steps it has skipped

    def watch(self, scaler: Any, step: int) -> None:
        if scaler is not self.scaler:
            self.scaler, self.scale, self.scale_at = scaler, scaler.get_scale(), step

    def is_finite(self) -> bool:
        buffers = _saved_buffers(self.model)
        tensors: list[Tensor] = [x for x in self.model.parameters() if x.requires_grad]
        tensors += [buffers[name] for name in self.buffers if name in buffers]
        trained_on, self.trained_on = self.trained_on, 0
        return _are_finite(tensors) and math.isfinite(trained_on)

    def check(self, step: int) -> None:
        trained = [x.detach().flatten() for x in _plain_weights(self.model) if x.requires_grad]
        some = [x[:: len(x) // 100 + 1].real.cpu().double().numpy() for x in trained]
        theirs = [some]
        dist.broadcast_object_list(theirs, device=torch.device("cpu"))
        # Unlike CPUs may round an optimizer's step differently, so allow for that.
        has_drifted = len(some) != len(theirs[0]) or any(
            abs(ours - first).sum() > abs(first).sum() * max(3e-4, torch.finfo(weight.dtype).eps)
            for weight, ours, first in zip(trained, some, theirs[0], strict=True)
        )
        diverged, has_drifted = _start_adding_up(not self.is_finite(), has_drifted)()
        if diverged:
            what = "the loss, weights or buffers are not finite"
            raise Stop(f"{what} at step {step}. Check --lr and the data. If fp16, try --bf16.")
        if has_drifted:
            raise Stop(
                f"the ranks' weights differ at step {step}. After unfreezing, wrap in DDP again."
                " If you add noise to the weights, draw the same on every rank."
            )
        self.check_overflows(step, limit=50)

    def check_overflows(self, step: int, limit: int) -> None:
        if self.scaler and step > self.scale_at:  # each step that it skips lowers its scale
            steps, scale = step - self.scale_at, self.scaler.get_scale()
            skipped_all = scale <= 1.01 * self.scale * self.scaler.get_backoff_factor() ** steps
            self.overflows = self.overflows + steps if skipped_all else 0
            self.scale, self.scale_at = scale, step
        if self.overflows >= limit > 0:
            what = f"the last {self.overflows} steps all overflowed, and trained nothing"
            raise Stop(f"{what}. Scale the data down, lower init_scale, or use --bf16 for fp16.")


def _are_finite(tensors: list[Tensor]) -> bool:
    """Zero times infinity is NaN, and a sum of zeros can't overflow."""
    return math.isfinite(sum((x.detach() * 0).sum().abs() for x in tensors if x.element_size() > 1))


def _plain_weights(model: nn.Module) -> list[Tensor]:
    """Quantised ones may have no values to read, and are left out."""
    return [p for p in model.parameters() if type(p) is nn.Parameter and p.element_size() > 1]


def _saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The others are caches, which may differ in size between the ranks."""
    saved = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


class _Sigterm:
    """A rank only takes note of the signal, so that all can stop at the same step."""

    came_here = False
    is_agreed = False  # it came to some rank, and all ranks know

    def catch(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "came_here", True))

    def agree(self) -> None:
        self.is_agreed = any(gather(self.came_here))

    def release(self) -> None:
        # Slurm sends SIGTERM twice, and the second must not end us before we have said why we stop.
        if not self.came_here:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


class _Progress:
    """The bar, the clock for --timeout, and the time spent on steps."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.bar: tqdm = tqdm(disable=True)
        self.noted_at = 0.0
        self.steps = 0
        self.seconds = 1e-9
        self.is_timing = False

    def open(self, step: int, total: int, job: Job) -> None:
        if self.bar.disable:
            hide = job.rank > 0 or None  # None: show the bar only in a terminal
            self.bar = tqdm(total=total, initial=step, disable=hide, leave=False)

    def close(self, step: int) -> None:
        self.bar.update(step - self.bar.n)
        self.bar.close()
        faulthandler.cancel_dump_traceback_later()

    def note(self, step: int) -> None:
        """A rank that doesn't call this for --timeout prints its stack."""
        if time.time() > self.noted_at + 0.25:  # restarting that clock takes 0.3 ms
            self.noted_at = time.time()
            faulthandler.dump_traceback_later(self.timeout, file=2)
            self.bar.update(step - self.bar.n)

    @contextmanager
    def timed(self) -> Iterator[None]:
        self.is_timing = True
        began = time.monotonic()
        try:
            yield
        finally:
            self.is_timing = False
            self.seconds += time.monotonic() - began

    @contextmanager
    def aside(self, device: torch.device) -> Iterator[None]:
        """For work that must neither count as a step's time nor change its noise."""
        began = time.monotonic()
        python_state, numpy_state = random.getstate(), np.random.get_state()
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if self.is_timing:
            self.seconds -= time.monotonic() - began


# ==== 4. Data and noise ===========================================================================


def _load_in_turn(job: Job, args: argparse.Namespace) -> tuple[Any, Any]:
    """Rank 0, then one rank of each other node, then the rest: one download for each folder."""
    # Go by host and folder, since some launchers make every local rank 0.
    places = gather((socket.gethostname(), args.data_dir.resolve()))
    first_of_its_node = places.index(places[job.rank]) == job.rank
    my_turn = min(job.rank, 1) if first_of_its_node else 2
    try:
        for turn in range(3):
            with together():
                if turn == my_turn:
                    _seed_noise(_first_seed(args.seed))  # so that random splits agree
                    train_set, test_set = load_datasets(args)
    except _Offline as error:
        _warn_once(f"{error} Training on synthetic digits instead: the accuracy is not MNIST's.")
        args.dataset = "synthetic"
        return _load_in_turn(job, args)
    if isinstance(train_set, IterableDataset) or isinstance(test_set, IterableDataset):
        raise Stop("an IterableDataset can't be split or resumed. Give a map-style Dataset.")
    return train_set, test_set


class _Offline(Stop):
    """The demo raises this to make all ranks load anew, with --dataset synthetic."""


def _split(indices: list[int], args: argparse.Namespace) -> list[list[int]]:
    """Even parts of at most --micro-batch-size."""
    parts = math.ceil(len(indices) / (args.micro_batch_size or args.batch_size))
    return [indices[part::parts] for part in range(parts)]


def _numbered(key: object, parts: list[list[int]]) -> list[tuple[Any, list[int]]]:
    return [((key, number), part) for number, part in enumerate(parts)]


def _load(dataset: Any, work: Iterable, workers: int, pin: bool = False, join: Any = None) -> Any:
    """A batch for each (key, indices). Its noise depends on the key, and not on who reads it."""
    reader = _Reader(dataset, join or collate, pin)
    loader = DataLoader(
        reader,
        batch_size=None,
        sampler=work,
        collate_fn=lambda batch: batch,
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=reader.start_worker,
        # Forked workers see the data set as it is now, and cope with lambdas in transforms.
        multiprocessing_context="fork" if workers else None,
    )
    # Without workers, a read uses this process's generators. So that this makes no difference,
    # each goes on from a seed that it drew beforehand. Saving their states takes ten times as long.
    seeds = _draw_seeds()
    for batch in loader:
        _set_seeds(*seeds)
        yield batch
        seeds = _draw_seeds()


class _Reader(Dataset):
    def __init__(self, dataset: Any, join: Callable, pin: bool) -> None:
        self.dataset = dataset
        self.join = join
        self.pin = pin
        self.seeders = _find_generators([dataset, join], seen={})
        self.has_read = False

    def __getitem__(self, task: tuple[Any, list[int]]) -> Any:
        key, indices = task
        _seed_noise(_seed_for(key))
        for number, seed in enumerate(self.seeders):
            seed(_seed_for(key, number))
        read_all = getattr(self.dataset, "__getitems__", None)
        batch = self.join(read_all(indices) if read_all else [self.dataset[i] for i in indices])
        if not self.has_read:  # a data set may have made its generator only now
            self.has_read = True
            seeders = _find_generators([self.dataset, self.join], seen={})
            if len(seeders) > len(self.seeders):
                self.seeders = seeders
                return self[task]
        return _map(_pinnable, batch) if self.pin else batch

    def start_worker(self, _: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self.dataset)  # for code that looks there
        # Slurm sends SIGTERM to workers too, and their death would abort the save. Unlike a signal
        # that is blocked or ignored, a handler doesn't pass to the programs that a worker starts.
        signal.signal(signal.SIGTERM, lambda *_: None)
        threading.Thread(target=_exit_with_parent, daemon=True).start()


def _pinnable(tensor: Tensor) -> Tensor:
    is_expanded = tensor.layout == torch.strided and 0 in tensor.stride()
    return tensor.clone() if is_expanded else tensor


def _find_generators(holder: Any, seen: dict, depth: int = 0) -> list[Callable[[int], Any]]:
    """A function that seeds each random generator which `holder`, or your code in it, can reach."""
    if id(holder) in seen or depth > 40 or isinstance(holder, types.ModuleType | Tensor | Run):
        return []
    seen[id(holder)] = holder
    if isinstance(holder, random.Random | np.random.RandomState):
        return [holder.seed]
    if isinstance(holder, torch.Generator):
        return [holder.manual_seed]
    if isinstance(holder, np.random.Generator):
        bits = holder.bit_generator
        return [lambda seed: setattr(bits, "state", type(bits)(seed).state)]
    if not isinstance(holder, type | types.FunctionType):
        parts = [type(holder), *gc.get_referents(holder)]
    elif not _is_yours(getattr(sys.modules.get(holder.__module__), "__file__", None) or ""):
        return []
    elif isinstance(holder, type):
        parts = [*vars(holder).values(), *holder.__bases__]
    else:
        named = [holder.__globals__.get(name) for name in _names_in(holder.__code__)]
        parts = [holder.__closure__, holder.__defaults__, *named]

    def search(parts: list) -> list:
        return [seed for part in parts for seed in _find_generators(part, seen, depth + 1)]

    # A million samples are searched in full only if one of a few has a generator.
    found = search(parts[:: len(parts) // 10] if len(parts) > 200 else parts)
    return found + search(parts) if found else []


def _names_in(code: types.CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if inspect.iscode(constant)]
    return [*code.co_names, *itertools.chain(*map(_names_in, inner))]


def _first_seed(seed: int) -> int:
    return np.random.SeedSequence([seed]).generate_state(1).item()


def _seed_for(*key: object) -> int:
    return int.from_bytes(hashlib.blake2s(repr(key).encode(), digest_size=4).digest())


def _seed_noise(seed: int, device: torch.device | None = None) -> None:
    _set_seeds(seed, seed, seed)
    if device and device.type == "cuda":
        torch.cuda.manual_seed(seed)


def _set_seeds(for_python: int, for_numpy: int, for_torch: int) -> None:
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_torch)  # torch.manual_seed is too slow for every step


def _draw_seeds() -> tuple[int, int, int]:
    return random.getrandbits(32), np.random.randint(2**32), int(torch.randint(2**32, ()))


def _move(batch: Any, device: torch.device) -> Any:
    def move(value: Any) -> Any:
        try:
            moved = value.to(device, non_blocking=True)
        except TypeError:  # a .to() of your own need not take non_blocking, or return anything
            moved = value.to(device)
        return value if moved is None else moved

    return _map(move, batch, _has_to)


def _has_to(value: object) -> bool:
    with suppress(Exception):  # a dict whose keys are attributes too raises KeyError
        return callable(value.to)  # type: ignore[attr-defined]
    return False


def _map(function: Callable, nest: Any, wanted: Callable = torch.is_tensor) -> Any:
    """A copy of nested tuples, lists and dicts, with `function` applied to what is wanted."""
    if wanted(nest):
        return function(nest)
    if isinstance(nest, MutableMapping):
        nest = copy.copy(nest)
        for key in list(nest):
            nest[key] = _map(function, nest[key], wanted)
    elif isinstance(nest, tuple | list):
        values = [_map(function, value, wanted) for value in nest]
        return type(nest)(*values) if hasattr(nest, "_fields") else type(nest)(values)
    return nest


def _leaves(nest: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """All that is in nested tuples, lists and dicts, each with the path to it."""
    if isinstance(nest, Mapping | tuple | list):
        for key, value in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
            yield from _leaves(value, f"{path}/{key}")
    else:
        yield path, nest


# ==== 5. Checkpoints: what may a rerun resume? ====================================================
# A run's `recipe` is a dict of all that decides its result. The ranks must agree on it, and a
# resume with its checkpoint. Only keys that both sides have are compared.

CHECKPOINT_FORMAT = 1


class _Checkpoint:
    def __init__(self, recipe: dict[str, Any], args: argparse.Namespace, held: ExitStack) -> None:
        self.recipe = recipe
        self.args = args
        self.held = held  # until the run ends
        self.given: dict[str, Any] = {}  # to run.resume. The optimizer is under ""
        self.settled_at = 0  # the last step that was saved, or that the loop has left
        self.break_in = None  # the epoch that was saved after its steps had been left

    def load(self, model: nn.Module, optimizer: Any, others: dict, state: dict, total: int) -> dict:
        """Returns the checkpoint's step and extras, if there is one."""
        if self.given:
            raise Stop("call run.resume only once, and name a second optimizer: other=other.")
        self.given = {"": optimizer} | others
        for name, other in self.given.items():
            if not (hasattr(other, "state_dict") and hasattr(other, "load_state_dict")):
                raise Stop(f"{name} needs state_dict and load_state_dict. Or put it in run.state.")
        if not (path := self.args.checkpoint):
            return {}
        self.recipe |= _recipe_of_optimizers(model, self.given)
        with together():
            if dist.get_rank() == 0:
                self.held.enter_context(_only_job_on(path))
        with together():
            saved, checksums = _read_checkpoint(path) if path.exists() else ({}, None)
        if any(theirs != checksums for theirs in gather(checksums)):
            advice = "Use a shared folder, or copy rank 0's to all."
            raise Stop(f"the ranks see different checkpoints at {path}. {advice}")
        if not saved:
            return {}

        extras = saved.setdefault("extras", {})
        by_rank = extras.get("ranks") or [extras] * dist.get_world_size()
        with together():
            changes = _differences(saved["recipe"], self.recipe, "in the checkpoint", "now")
            if len(by_rank) != dist.get_world_size():
                changes["ranks"] = f"each of {len(by_rank)} ranks saved a state of its own"
                by_rank = [extras] * dist.get_world_size()
            if saved["step"] > total:
                changes["the length"] = f"it has done {saved['step']} steps, of now {total}"
            self._refuse(changes, loaded=others.keys() & extras.get("others", {}).keys())
            mine = by_rank[dist.get_rank()]
            try:
                model.load_state_dict(saved["model"])
                for name, stored in ({"": saved["optimizer"]} | mine.get("others", {})).items():
                    if isinstance(self.given.get(name), Optimizer):
                        _load_optimizer(name, self.given[name], stored, changes)
                    elif name in self.given:
                        self.given[name].load_state_dict(stored)
            except Exception as error:
                advice = "Give another --checkpoint."
                raise Stop(f"cannot resume from {path} ({error!r}). {advice}") from None
        state.update(mine.get("state", {}))
        self.settled_at = saved["step"]
        self.break_in = extras.get("after_break") and extras["epoch"]
        if any(gather(bool(changes))):  # record them now: a finished run would never save
            self.save(model, state, saved["step"], extras)
        if dist.get_rank() == 0:
            emit("resume", step=saved["step"])
        return extras | {"step": saved["step"]}

    def _refuse(self, changes: dict[str, str], loaded: set[str]) -> None:
        path = self.args.checkpoint
        fixed = r"samples|batch_size|the length|the (class|parameters|schedule).*"
        if any(_is_scheduler(self.given[name]) for name in loaded):  # it keeps its old settings
            fixed += r"|epochs|(initial_)?lr( of .*)?"
        if stuck := [text for key, text in changes.items() if re.fullmatch(fixed, key)]:
            cause = _few([*stuck, *changes.values()])
            advice = f"Give another --checkpoint, with --init-from {path} if its weights still fit"
            raise Stop(f"cannot resume from {path}, even with --force: {cause}. {advice}.")
        if changes and not self.args.force:
            advice = "Give another --checkpoint to start anew, or --force to go on from this one"
            raise Stop(f"cannot resume from {path}: {_few(changes.values())}. {advice}.")

    def save(self, model: nn.Module, state: dict, step: int, extras: dict) -> None:
        self.settled_at = step
        self.break_in = extras.get("after_break") and extras["epoch"]
        if not (path := self.args.checkpoint):
            return
        others = {name: other.state_dict() for name, other in self.given.items()}
        optimizer = _without_numpy(others.pop(""))
        mine = _without_numpy({"state": state, "others": others})
        with together():
            if unsafe := _unloadable([optimizer, mine]):
                advice = "Give run.state and run.resume only tensors and plain values."
                raise Stop(f"not saved to {path}: a resume could not load {unsafe}. {advice}")
        extras = extras | mine | {"ranks": _gather_if_different(mine)}
        with together():  # a rank that left early would make the launcher kill rank 0 as it saves
            if dist.get_rank() == 0:
                weights = _without_numpy(model.state_dict())
                if unsafe := _unloadable(weights):
                    advice = "give that to torch.serialization.add_safe_globals in your script"
                    _warn_once(f"{path} holds {unsafe}. To resume, {advice}.")
                saved = {"format": CHECKPOINT_FORMAT, "recipe": self.recipe, "step": step}
                saved |= {"model": weights, "optimizer": optimizer, "extras": extras}
                with _replacing(path) as file:
                    torch.save(saved, file)

    def forget_break(self) -> None:
        if dist.get_rank() == 0:
            saved = torch.load(self.args.checkpoint, "cpu", weights_only=True, mmap=True)
            saved["extras"]["after_break"] = False
            with _replacing(self.args.checkpoint) as file:
                torch.save(saved, file)

    def fingerprints(self, model: nn.Module, state: dict) -> tuple[str, str]:
        """Of the weights, and of all else that is saved."""
        if not self.args.checkpoint:
            return "", ""
        rest = [state, *(other.state_dict() for other in self.given.values())]
        sums = _map(lambda x: x.detach().to_dense().sum(), [_plain_weights(model), rest])
        return _digest(sums[0]), _digest(sums[1])


def _read_checkpoint(path: Path) -> tuple[dict, list[int]]:
    try:
        with zipfile.ZipFile(path) as archive:
            if member := archive.testzip():  # torch.load doesn't check the sums
                raise ValueError(f"{member} is corrupt")
            checksums = [entry.CRC for entry in archive.infolist()]
        saved = torch.load(path, map_location="cpu", weights_only=True)
        if saved["format"] != CHECKPOINT_FORMAT:
            raise ValueError(f"it has format {saved['format']}, not {CHECKPOINT_FORMAT}")
    except Exception as error:
        advice = "Move it away, or give another --checkpoint."
        raise Stop(f"cannot resume from {path} ({error!r}). {advice}") from None
    # Older checkpoints have no recipe for the optimizer, but may have its repr.
    extras = saved.get("extras", {})
    saved["recipe"].setdefault("what run.resume is given", sorted(extras.get("others", {})))
    if settings := extras.pop("settings", None):
        kind, *groups = re.split(r" (?:\( )?Parameter Group \d+ ", settings.removesuffix(" )"))
        saved["recipe"]["the class of the optimizer"] = kind
        for number, group in enumerate(groups):
            for key, value in re.findall(r"(\w+): (.*?)(?= \w+: |$)", group):
                saved["recipe"][_setting("", number, key)] = _describe(value)
    return saved, checksums


def _load_optimizer(name: str, optimizer: Optimizer, saved: dict, changes: Container[str]) -> None:
    built = [dict(group) for group in optimizer.param_groups]
    optimizer.load_state_dict(saved)
    for number, group in enumerate(optimizer.param_groups):
        for setting in group.keys() & built[number].keys():
            if _setting(name, number, setting) in changes:  # and --force was given
                group[setting] = built[number][setting]
        # load_state_dict has cast the state to its weight's dtype, which rounds float32 moments.
        keys = saved["param_groups"][number]["params"]
        for weight, key in zip(group["params"], keys, strict=True):
            for entry, value in saved["state"].get(key, {}).items():
                if entry != "step" and _dtypes(value) - {weight.dtype}:
                    optimizer.state[weight][entry] = _move(value, weight.device)


def _dtypes(nest: Any) -> set[torch.dtype]:
    return {leaf.dtype for _, leaf in _leaves(nest) if torch.is_tensor(leaf)}


def _gather_if_different(mine: dict) -> list[dict]:
    """Every rank's, or [] if all are alike. A tensor that equals rank 0's is stored only once."""
    by_digest: dict[bytes, Tensor] = {}

    def take_out(tensor: Tensor) -> _Digest:
        by_digest[digest := _Digest(_digest(tensor).encode())] = tensor
        return digest

    if dist.get_world_size() == 1:
        return []
    outlines = gather(_map(take_out, mine))
    if len(set(map(_digest, outlines))) == 1:
        return []
    rank_0_has = {leaf for _, leaf in _leaves(outlines[0]) if isinstance(leaf, _Digest)}
    for theirs in gather({key: x.cpu() for key, x in by_digest.items() if key not in rank_0_has}):
        by_digest |= theirs
    return _map(by_digest.get, outlines, lambda leaf: isinstance(leaf, _Digest))


class _Digest(bytes):
    """Stands in for a tensor."""


def _digest(nest: Any) -> str:
    digest = hashlib.sha256()
    for path, leaf in _leaves(nest):
        if torch.is_tensor(leaf):
            values = leaf.to_dense().flatten().clone(memory_format=torch.contiguous_format)
            digest.update(values.view(torch.uint8).numpy(force=True).data)
            leaf = leaf.dtype, leaf.shape
        digest.update(f"{path} {_describe(leaf)}".encode(errors="backslashreplace"))
    return digest.hexdigest()[:16]


def _describe(value: Any) -> str:
    """Text that is the same in every process, unlike an address or the order of a set."""
    value = sorted(map(repr, value)) if isinstance(value, set | frozenset) else value
    return re.sub(r" at 0x\w+|(?<=\d)\.0$", "", f"{value}")  # and 1.0 is 1


def _without_numpy(nest: Any) -> Any:
    """A resume runs no pickled code, so it could not load NumPy's scalars."""
    return _map(np.generic.item, nest, lambda value: isinstance(value, np.generic))


def _unloadable(nest: Any) -> list[str]:
    """The classes in it that torch.load refuses with weights_only=True."""
    without_tensors = _map(lambda _: None, nest, lambda value: type(value) is Tensor)
    torch.save(without_tensors, file := io.BytesIO())
    file.seek(0)
    return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))


# ---- The recipe ----------------------------------------------------------------------------------


def _differences(one: dict, other: dict, here: str, there: str) -> dict[str, str]:
    """A phrase for each key that both recipes have, with different values."""
    found = {}
    for key in filter(other.__contains__, one):
        if key.endswith(" data"):
            places = one[key].keys() & other[key].keys()
            if not all(_are_close(one[key][place], other[key][place]) for place in places):
                found[key] = "different samples for one index"
        elif one[key] != other[key]:
            values = f"{key} is {one[key]} {here}, but {other[key]} {there}"
            found[key] = f"a change in {key}" if key.startswith("the ") else values
    return found


def _few(phrases: Iterable[str]) -> str:
    phrases = list(dict.fromkeys(phrases))
    return "; ".join(phrases[:4]) + (f"; and {len(phrases) - 4} more" if phrases[4:] else "")


def _agree_on_recipe(recipe: dict, datasets: tuple, args: argparse.Namespace) -> dict[str, Any]:
    train_set, test_set = datasets
    with together():
        if args.batch_size > len(train_set):
            samples = f"the {len(train_set)} training samples"
            raise Stop(f"--batch-size {args.batch_size} is more than {samples}.")
    recipe = {"dataset": _name_of(train_set), "samples": len(train_set)} | recipe
    recipe |= {key: vars(args)[key] for key in ("seed", "batch_size", "epochs", "lr", "bf16")}
    first = next(shards(len(train_set), range(1), Job(), args))
    size = min(8, args.batch_size // dist.get_world_size(), args.micro_batch_size or 8)
    recipe["the training data"] = _sketch(train_set, first[:8], args, join=lambda read: read)
    recipe[f"a batch of {size} of the data"] = _sketch(train_set, first[:size], args, join=collate)

    first = list(range(len(test_set))[:size])
    unsaved = {"test_samples": len(test_set), "force": args.force}
    unsaved["the test data"] = _sketch(test_set, first, args, collate) if first else {}
    unsaved["checkpoint_every"] = args.checkpoint_every if args.checkpoint else None
    rank_0s, *others = gather(recipe | unsaved)
    for rank, theirs in enumerate(others, 1):
        if found := _differences(rank_0s, theirs, "on rank 0", f"on rank {rank}"):
            advice = "Give all the same code, flags and data, and sort a set or a folder's listing"
            raise Stop(f"the ranks disagree: {_few(found.values())}. {advice}.")
    return _without_numpy(recipe)


def _name_of(dataset: Any) -> str:
    return getattr(dataset, "reported_as", type(dataset).__name__)


def _sketch(dataset: Any, indices: list[int], args: argparse.Namespace, join: Callable) -> dict:
    """A few numbers for each value of these samples, from which the samples can't be recovered.

    They are read four times under one seed. A value that varies even so has noise that we can't
    seed, and is left out. A worker reads them, if there are any: had the data set opened a file
    in this process, later workers would share their position in it.
    """

    def summarise(read: Any) -> dict[str, Any]:
        leaves = list(_leaves(join(read)))
        return {path: _summary(leaf) for path, leaf in leaves[:: len(leaves) // 100 + 1]}

    first, *again = _load(dataset, [(0, indices)] * 4, min(args.workers, 1), join=summarise)
    return {path: x for path, x in first.items() if all(x == other.get(path) for other in again)}


def _summary(value: Any) -> str | list[float]:
    if isinstance(value, str | bytes):
        return "a path" if os.path.isabs(value) else _digest(value)  # the data may have moved
    if torch.is_tensor(value):
        value = value.to_dense()
        value = (value.double() if value.is_floating_point() else value).numpy(force=True)
    elif not (isinstance(value, int | float) or hasattr(value, "__array_interface__")):
        return type(value).__name__
    array = np.asarray(value)
    if array.dtype.kind != "f" and array.dtype != np.uint8:
        return _digest(repr(array.tolist()))
    # Unlike CPUs may round pixels and floats differently, so these get a norm and projections.
    flat = np.nan_to_num(array.astype(float), posinf=0, neginf=0).ravel()
    flat = flat[:: len(flat) // 10_000 + 1]
    directions = np.random.RandomState(0).choice([-1, 1], (3, len(flat)))
    return [float(np.linalg.norm(flat)), *(directions @ flat).tolist()]


def _are_close(one: str | list[float], other: str | list[float]) -> bool:
    if isinstance(one, str) or isinstance(other, str):
        return one == other
    return np.allclose(one, other, rtol=0, atol=0.01 * one[0])


def _recipe_of_optimizers(model: nn.Module, given: dict[str, Any]) -> dict[str, Any]:
    """As they were built: a scheduler changes their settings in every step."""
    recipe: dict[str, Any] = {"what run.resume is given": sorted(filter(None, given))}
    names = {weight: name for name, weight in model.named_parameters()}
    for name, other in given.items():
        if _is_scheduler(other):
            for key, value in other.state_dict().items():
                recipe[f"the schedule's {key} in {name}"] = _digest(value)
        elif hasattr(other, "param_groups"):
            order = []
            for number, group in enumerate(other.param_groups):
                order.append([(names.get(x), *x.shape, x.dtype) for x in group["params"]])
                for key in group.keys() - {"params"}:
                    recipe[_setting(name, number, key)] = _describe(group[key])
            recipe[f"the class of {name or 'the optimizer'}"] = type(other).__name__
            recipe[f"the parameters of {name or 'the optimizer'}, or their order"] = _digest(order)
    return recipe


def _setting(optimizer: str, group: int, key: str) -> str:
    return f"{key} of group {group} of {optimizer or 'the optimizer'}"


def _is_scheduler(given: Any) -> bool:
    return hasattr(given, "optimizer") and not hasattr(given, "param_groups")


def _recipe_of_code(things: Iterable, flags: dict[str, Any]) -> dict[str, Any]:
    """Your flags, and a digest of each definition in your files that `things` lead to by name."""
    definitions = defaultdict(list)
    names = ["main", *(getattr(thing, "__qualname__", "").split(".")[0] for thing in things)]
    for file, prefix in _your_files().items():
        for statement in _statements(file):
            for name, node in _defined_by(statement):
                definitions[name].append((prefix + name, node))
    recipe = {}
    for name, (value, is_default) in flags.items():
        # A default that is computed, as from the time, may differ in every run. Its code counts.
        if is_default and f"--{name}'s default" in definitions:
            names.append(f"--{name}'s default")
            value = "its default"
        recipe["--" + name.replace("_", "-")] = value

    texts = defaultdict(set)
    for name in names:  # which grows
        for key, node in definitions.pop(name, []):
            texts[key].add(ast.unparse(node))
            for part in ast.walk(node):
                names += [getattr(part, field, "") for field in ("id", "attr", "name")]
    return recipe | {f"the code of {key}": _digest(sorted(texts[key])) for key in sorted(texts)}


def _defined_by(statement: ast.stmt) -> Iterator[tuple[str, ast.AST]]:
    """The global names that a top-level statement sets or changes, each with its code."""
    text = ast.unparse(statement)
    if re.search(r"\bmain\(\s*[^\s)]", text):
        yield "main", statement
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        yield statement.name, statement
    for node in ast.walk(statement):
        if isinstance(node, ast.Call) and "FLAGS." in ast.unparse(node.func):
            options = {getattr(word, "value", None) for word in node.args}
            dests = [action.dest for action in FLAGS._actions if options & {*action.option_strings}]
            for keyword in node.keywords:
                if not isinstance(keyword.value, ast.Constant):
                    for name in dests if keyword.arg == "default" else [keyword.arg]:
                        yield f"--{name}'s default", keyword.value
        elif isinstance(statement, ast.FunctionDef | ast.ClassDef) or "FLAGS." in text:
            continue
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:  # each by itself, so that importing one more is no change
                alone = copy.copy(node)
                alone.names = [alias]
                yield alias.asname or alias.name, alone
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, statement
        elif isinstance(node, ast.Expr) or isinstance(getattr(node, "ctx", None), ast.Store):
            for name in re.findall(r"^\w+\b(?!\()", ast.unparse(node)):  # x = 1, x.update(y)
                yield name, statement


def _your_files() -> dict[Path, str]:
    """Those that are imported, or that a function will import, each with a prefix for its names."""
    modules = filter(inspect.ismodule, list(sys.modules.values()))
    names = [vars(module).get("__file__") for module in modules]
    found: dict[Path, str] = {}
    for name in names:  # which grows
        if name and _is_yours(name) and (file := Path(name).resolve()) not in found:
            found[file] = f"{file.stem}."
            text = "\n".join(map(ast.unparse, _statements(file)))
            for module in re.findall(r"(?m)^ +(?:from|import) \.?(\w[\w.]*)", text):
                path = module.replace(".", "/") + ".py"
                names += [os.path.join(folder, path) for folder in [str(file.parent), *sys.path]]
    # A copy of the program under another name is compared with the original.
    program = Path(getattr(sys.modules["__main__"], "__file__", "")).resolve()
    return {file: "" if file == program else prefix for file, prefix in found.items()}


def _is_yours(file: str) -> bool:
    standard_library = os.__file__.removesuffix("os.py")
    is_library = re.search("/(site|dist)-packages/", file) or file.startswith(standard_library)
    return not is_library and file.endswith(".py") and os.path.isfile(file)


@cache
def _statements(file: Path) -> list[ast.stmt]:
    """A file's top level, without docstrings and without this script's machinery."""
    tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
            del node.body[0]
    body: list[ast.stmt] = []
    for node in tree.body:
        is_guard = isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
        body += node.body if is_guard else [node]  # type: ignore[attr-defined]
    if file.samefile(__file__):
        names = [getattr(node, "name", None) for node in body]
        del body[names.index("Job") : names.index("main") + 1]
    return body


# ---- Files ---------------------------------------------------------------------------------------


def write_file(path: Path, data: bytes) -> Path:
    with _replacing(path) as file:
        file.write(data)
    return path


@contextmanager
def _replacing(path: Path | str) -> Iterator[IO[bytes]]:
    """Whenever the process dies, `path` is whole."""
    path = Path(path).resolve()  # replace what a symbolic link points to, not the link
    try:
        with _locked(path.with_name(f".{path.name}.tmp"), patience=math.inf) as file:
            file.truncate(0)
            yield file
            file.flush()
            os.fsync(file)
            os.replace(file.name, path)
    except (OSError, RuntimeError) as error:  # torch.save hides an OSError behind a RuntimeError
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise Stop(f"cannot write to {path.parent} ({cause}). Choose another folder.") from None


@contextmanager
def _only_job_on(path: Path) -> Iterator[None]:
    path = path.resolve()
    with ExitStack() as held:
        try:
            held.enter_context(_locked(path.with_name(f".{path.name}.lock"), patience=5))
        except TimeoutError:
            advice = "Wait for it, or give another --checkpoint."
            raise Stop(f"another job is using {path}. {advice}") from None
        except OSError as error:
            if not path.exists():  # a finished run may be opened in a read-only folder
                advice = "Choose another folder."
                raise Stop(f"cannot write to {path.parent} ({error}). {advice}") from None
        yield


@contextmanager
def _locked(path: Path, patience: float) -> Iterator[IO[bytes]]:
    """A file that is ours alone, and is deleted afterwards. The lock ends with this process."""
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        with path.open("ab") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                time.sleep(0.05)
                continue
            except OSError:
                _warn_once(f"{path.parent} has no locks. Never run two jobs on one file there.")
            if _is_at(file, path):  # the job before us may have deleted or renamed it
                try:
                    yield file
                finally:
                    if _is_at(file, path):
                        path.unlink()
                return
    raise TimeoutError


def _is_at(file: IO, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False


# ==== 6. Ranks in step, launching and flags =======================================================


_TASK = ["build_model", "load_datasets", "collate", "compute_metrics", "build_optimizer"]
_TASK += ["lr_factor", "fit", "shards"]


def gather(value: Any) -> list[Any]:
    """Every rank's value, on every rank."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def together() -> Iterator[None]:
    """Wait for every rank to finish the block. If one raised Stop, all do."""
    stop = None
    try:
        yield
    except Stop as error:
        stop = error
    for stop_of_a_rank in filter(None, gather(stop)):
        raise stop_of_a_rank


def emit(*words: str, **fields: object) -> None:
    """One write per line, so that the lines of several processes don't interleave."""
    pairs = [f"{key}={value}" for key, value in fields.items()]
    sys.stdout.write(" ".join([*words, *pairs]) + "\n")
    sys.stdout.flush()


def _warn(text: str) -> None:
    sys.stderr.write(f"warning: {text}\n")


@cache
def _warn_once(text: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        _warn(text)


def worker(job: Job, url: str, args: argparse.Namespace) -> None:
    """One rank, however it was launched."""
    functions = vars(args).pop("_functions", {})  # those that were given to main()
    your_worker = functions.pop("worker", None)
    globals().update(functions)
    if your_worker:
        return your_worker(job, url, args)
    device = _prepare_process(job, args)
    backend, store = _connect(job, url, device, args.timeout)
    size = job.world_size
    if job.rank == 0:
        emit("start", launcher=job.launcher, backend=backend, world_size=size, device=device.type)
    faulthandler.dump_traceback_later(args.timeout, file=2)  # shows where a slow start is stuck
    try:
        report = _train(job, device, args)
    except Stop as stop:
        _exit_with(stop, job, store)
    dist.destroy_process_group()
    if job.rank == 0:
        emit("done", **report)


def _train(job: Job, device: torch.device, args: argparse.Namespace) -> dict[str, Any]:
    flags = vars(args).pop("_your_flags", {})
    _your_files()  # reads them now, since you may edit them while the data loads
    datasets = _load_in_turn(job, args)
    _seed_noise(_first_seed(args.seed), device)
    model = _prepare_model(device, args)
    task = [globals()[name] for name in _TASK]
    task += {type(part) for part in [*datasets, *model.modules()]}  # a registry may have given them
    recipe = _agree_on_recipe(_recipe_of_code(task, flags), datasets, args)
    with ExitStack() as held:
        checkpoint = _Checkpoint(recipe, args, held)
        run = Run(model, datasets, job, device, args, checkpoint)
        held.callback(run._sigterm.release)
        held.callback(lambda: run._progress.close(run.step))
        fit(run)
        run._finish()
    speed = round(run._progress.steps * args.batch_size / run._progress.seconds)
    first = dict(dataset=_name_of(datasets[0]), world_size=job.world_size, steps=run.step)
    return first | run._report | {"samples_per_s": speed}


def _prepare_model(device: torch.device, args: argparse.Namespace) -> nn.Module:
    """Load --init-from and set the modes before the loop can copy the model, as for an EMA."""
    spec = inspect.getfullargspec(inspect.unwrap(build_model))
    is_bound = "args" in getattr(build_model, "keywords", ())  # by functools.partial
    takes_flags = "args" in spec.args + spec.kwonlyargs and not is_bound
    model = (build_model(args=args) if takes_flags else build_model()).to(device)
    if not torch.backends.cudnn.benchmark:
        torch.backends.cudnn.deterministic = True
    with together():
        if args.init_from and not (args.checkpoint and args.checkpoint.exists()):
            try:
                saved = torch.load(args.init_from, map_location="cpu", weights_only=True)
                model.load_state_dict(saved["model"] if "recipe" in saved else saved)
            except Exception as error:
                raise Stop(f"cannot use --init-from {args.init_from} ({error}).") from None
    frozen = [name for name, module in model.named_modules() if not module.training]
    if len(frozen) == len(list(model.modules())):  # pretrained models often arrive so
        model.train()
    elif frozen:
        which = f"{len(frozen)} module(s), from {frozen[0] or 'the model itself'} on"
        _warn_once(f"{which}, stay in eval mode. If not on purpose, call train() in build_model.")
    return model


def _exit_with(stop: Stop, job: Job, store: dist.Store) -> None:
    """Each node says it once. Use no collective yet: the other ranks may not have stopped."""
    message = f"error: {stop}\n"
    if job.local_rank == 0:
        sys.stderr.write(message)
    try:
        store.set(f"stopped/{job.rank}", "")
        store.wait([f"stopped/{rank}" for rank in range(job.world_size)], timedelta(seconds=10))
    except RuntimeError:
        sys.exit(message.strip() if job.local_rank else 1)
    gather(None)  # torchrun kills the other ranks as soon as one exits, so let all print first
    dist.destroy_process_group()
    sys.exit(1)


def _prepare_process(job: Job, args: argparse.Namespace) -> torch.device:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # KeyboardInterrupt can't end a collective, and mp.spawn takes it for success.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # A forked helper would inherit the handler that only takes note of SIGTERM.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    # Loader workers outlive SIGTERM, so after an error, multiprocessing would wait for them.
    multiprocessing.util.Finalize(None, _kill_daemons, exitpriority=0)
    # torch.compile sets this variable while its threads start g++. Adding one then can move the
    # environment in memory, and g++ fails to start with "Bad address". So add it first.
    os.environ.setdefault("_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR", "")
    gpus = _own_gpus(job, args.device)
    device = torch.device(f"cuda:{gpus[0]}" if gpus else "cpu")
    if gpus:
        torch.cuda.set_device(device)  # first, or every rank also takes memory on GPU 0
        if args.bf16 and not torch.cuda.is_bf16_supported(including_emulation=False):
            sys.exit(f"error: {torch.cuda.get_device_name()} has no bfloat16. Leave out --bf16.")
    else:
        # With all cores busy, gloo's threads keep interrupting each other, and every exchange is
        # slow. Under this Linux policy, a thread that wakes up waits for its turn.
        with suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if len(gpus) > 1 and job.local_rank == 0:
        _warn(
            f"{torch.cuda.device_count()} GPUs are visible, and some stay idle. Start more ranks."
        )
    _share_cores(job)
    # The first optimizer imports modules that hold on to the process group, if there is one by
    # then. Its threads would outlive the interpreter, and now and then abort a finished run.
    torch.optim.SGD([torch.zeros(1)])
    gc.freeze()  # or Python spends up to a second at exit on collecting torch's modules
    return device


def _kill_daemons() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or the loader reports their death as an error
    for child in mp.active_children():
        if child.daemon:
            child.kill()


def _find_job() -> Job:
    """Read the launcher from the environment, since a mode flag can be forgotten."""
    env = os.environ
    gpus = len(env.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split())
    tasks = len(env.get("SLURM_GTIDS", "").replace(",", " ").split())  # those on this node
    # Slurm has given each task GPUs of its own if the node has enough for all that they see.
    bound = 0 < gpus * tasks <= int(env.get("SLURM_GPUS_ON_NODE", 0))
    if "RANK" in env and "WORLD_SIZE" in env:  # first, because torchrun may itself run under srun
        launcher = "srun" if "SLURM_STEP_ID" in env else "env"
        if "TORCHELASTIC_RUN_ID" in env:
            launcher = "torchrun"
        rank, world_size = int(env["RANK"]), int(env["WORLD_SIZE"])
        local_rank, local_size = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        return Job(launcher, rank, world_size, local_rank, local_size, bound and launcher == "srun")
    # Open MPI sets the first of these. Other MPIs set PMI_SIZE, but so may srun.
    by_srun = "SLURM_STEP_ID" in env and "MPI_LOCALNRANKS" not in env
    if int(env.get("OMPI_COMM_WORLD_SIZE", 1 if by_srun else env.get("PMI_SIZE", 1))) > 1:
        advice = "Use `torchrun --nproc_per_node=N SCRIPT`, or `srun python SCRIPT`."
        sys.exit(f"error: under mpirun or mpiexec, each copy would run alone. {advice}")
    if "SLURM_PTY_PORT" in env and env.get("SLURM_TASK_PID") != str(os.getpid()):
        # A command typed into `srun --pty bash` is no task. Only a real task lacks a terminal.
        with suppress(OSError), open("/dev/tty"):
            return Job()
    if "SLURM_STEP_NUM_TASKS" in env:
        rank = int(env["SLURM_PROCID"])
        world_size = int(env["SLURM_STEP_NUM_TASKS"])
        return Job("srun", rank, world_size, int(env["SLURM_LOCALID"]), tasks, bound)
    tasks = int(env.get("SLURM_NTASKS") or env.get("SLURM_JOB_NUM_NODES") or 1)
    if "SLURM_PROCID" in env and tasks > 1:  # a batch script: a salloc shell has no SLURM_PROCID
        advice = "Use `srun python ...`."
        sys.exit(f"error: this Slurm job has {tasks} tasks, but only one was started. {advice}")
    return Job()


def _own_gpus(job: Job, wanted: str) -> range:
    """The indices of this process's share of the visible GPUs; empty for the CPU."""
    count = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if count == 0:
        assigned = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        advice = f"Check nvidia-smi, and that torch {torch.__version__} suits the CUDA driver"
        if wanted == "cuda":
            sys.exit(f"error: --device cuda, but torch sees 0 GPUs. {advice}, or use --device cpu.")
        if wanted == "auto" and assigned not in ("", "-1") and job.local_rank == 0:
            _warn(f"GPUs {assigned} are set, but torch cannot use them: using the CPU. {advice}.")
        return range(0)
    if job.gpus_bound:
        return range(count)
    if job.local_rank >= count:  # wrapping around would put two ranks on a GPU, which NCCL rejects
        ranks = max(job.local_size, job.local_rank + 1)
        advice = f"Start at most {count}, or use --device cpu."
        sys.exit(f"error: {ranks} ranks on this node but {count} GPU(s). {advice}")
    return range(job.local_rank, count, job.local_size)


def _share_cores(job: Job, processes: int = 1) -> None:
    """Each process would otherwise start a thread per core, and they would fight over them."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    granted = int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) if job.launcher == "srun" else 0
    cores = min(cores, granted) or cores // job.local_size
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(cores // processes or 1)


def _exit_with_parent() -> None:
    """A launcher that gets SIGKILL cannot clean up, so its children watch it."""
    if parent := mp.parent_process():
        parent.join()
        os._exit(1)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        torchrun = os.getppid()
        while os.getppid() == torchrun:
            time.sleep(0.5)
        os._exit(1)


def _rendezvous_url(job: Job) -> str:
    """Where the ranks meet. Plain srun names neither an address nor a port."""
    env = os.environ
    if job.launcher != "srun":
        return "env://"
    address = env.get("MASTER_ADDR") or ("127.0.0.1" if job.local_size == job.world_size else "")
    if not address:
        show = partial(subprocess.run, stdout=subprocess.PIPE, text=True, timeout=30)
        try:
            names = show(["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]).stdout
            name = names.split()[0]
            node = show(["scontrol", "show", "node", name]).stdout
        except Exception as error:
            problem = f"cannot determine the first node's address ({error})"
            sys.exit(f"error: {problem}. Set MASTER_ADDR.")
        # A node's Slurm name need not resolve. Its NodeAddr does, but some sites hide it.
        address = node.split("NodeAddr=")[1].split()[0] if "NodeAddr=" in node else name
    port = env.get("MASTER_PORT")
    if not port:
        # All tasks must arrive at one port, which other jobs and steps on the node don't use. The
        # kernel gives those from 32768 on to any connection, so stay below.
        port = str(20000 + (int(env["SLURM_JOB_ID"]) * 97 + int(env["SLURM_STEP_ID"])) % 12000)
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def _connect(job: Job, url: str, device: torch.device, timeout: float) -> tuple[str, dist.Store]:
    """Join the process group and prove that it works. Returns the back end, and the store."""
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    stage = "rendezvous"
    advice = "MASTER_ADDR, GLOO_SOCKET_IFNAME, that MASTER_PORT is free, and every rank started"

    def give_up(cause: object) -> None:
        who = f"rank {job.rank} of {job.world_size}"
        sys.stderr.write(f"error: {who}: {stage} failed ({cause}). Check {advice}.\n")
        os._exit(1)

    # A timer of our own: connection retries overrun torch's, and NCCL's set-up ignores it.
    timer = threading.Timer(timeout, give_up, [f"no answer within --timeout {timeout:g} s"])
    timer.daemon = True
    timer.start()
    try:
        limit = timedelta(seconds=timeout)
        store, _, _ = next(dist.rendezvous(url, job.rank, job.world_size, timeout=limit))
        if job.launcher == "torchrun":
            store = dist.PrefixStore(_name_this_attempt(store, job), store)
        master = os.environ["MASTER_ADDR"] if url == "env://" else urlsplit(url).hostname
        store.set(f"master/{job.rank}", _resolve(master or "127.0.0.1"))
        views = store.multi_get([f"master/{rank}" for rank in range(job.world_size)])
        _choose_gloo_interface([view.decode() for view in views], job.rank)
        # CPU tensors and objects go over gloo, so ranks can agree without waiting for their GPUs.
        backends = "cpu:gloo,cuda:nccl" if backend == "nccl" else "gloo"
        dist.init_process_group(backends, None, limit, job.world_size, job.rank, store)
        stage = "first collective"
        if backend == "nccl":
            cures = "NCCL_P2P_DISABLE=1 or NCCL_NVLS_ENABLE=0"
            advice = f"the output with NCCL_DEBUG=INFO, NCCL_SOCKET_IFNAME, and if {cures} helps"
        probe = torch.ones(1, device=device)
        dist.all_reduce(probe)
        probe.item()  # NCCL only queued the work
    except Exception as error:
        give_up(error)
    timer.cancel()
    return backend, store


def _name_this_attempt(store: dist.Store, job: Job) -> str:
    """After a restart, torchrun's store still holds the addresses of the ranks that died.

    Its restart count can differ between nodes, so the ranks ask rank 0 for a new prefix instead.
    """
    unique = uuid.uuid4().hex
    if job.rank > 0:
        store.set(f"asking/{job.rank}", unique)
        prefix = store.get(unique).decode()
        store.add(prefix, 1)
        return prefix
    # A question may be left from a dead rank, so keep answering until every live one has added 1
    # to the counter. Adding 0 reads it.
    while store.add(unique, 0) < job.world_size - 1:
        for rank in range(1, job.world_size):
            store.set(store.get(f"asking/{rank}").decode(), unique)
        time.sleep(0.05)
    return unique


def _resolve(host: str) -> str:
    with suppress(OSError):
        return socket.gethostbyname(host)
    return host


def _choose_gloo_interface(master_by_rank: list[str], rank: int) -> None:
    """Use the interface that leads to the master, given what its name resolves to on each rank.

    Left alone, gloo advertises what this host's own name resolves to. On Debian and Ubuntu that is
    127.0.1.1, which no other host can reach. So the master learns its address from the others.
    """
    if "GLOO_SOCKET_IFNAME" in os.environ or sys.platform != "linux":
        return
    siocgifaddr, address_field = 0x8915, slice(20, 24)  # Linux's call for an interface's address
    views = [master_by_rank[rank], *master_by_rank]
    master = next((view for view in views if not view.startswith("127.")), "127.0.0.1")
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((master, 1))  # sends nothing, but picks our address on the route
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # an interface with no address
                reply = fcntl.ioctl(probe, siocgifaddr, name.encode().ljust(40, b"\0"))
                if socket.inet_ntoa(reply[address_field]) == probe.getsockname()[0]:
                    os.environ["GLOO_SOCKET_IFNAME"] = name


def _spawned(rank: int, world_size: int, url: str, args: argparse.Namespace) -> None:
    """mp.spawn passes the rank first, then the members of its `args`."""
    worker(Job("spawn", rank, world_size, rank, world_size), url, args)


def _launch(job: Job, args: argparse.Namespace) -> None:
    """Be the rank that a launcher started or, without one, start the ranks."""
    if job.launcher != "python":
        return worker(job, _rendezvous_url(job), args)
    gc.freeze()  # or Python spends up to a second at exit on collecting torch's modules
    with tempfile.TemporaryDirectory() as folder:
        url = f"file://{folder}/store"  # the ranks meet in a file, so no port can be taken
        ranks = mp.spawn(_spawned, (job.world_size, url, args), job.world_size, join=False)
        deadline = math.inf

        def forward(signum: int, _: object) -> None:
            nonlocal deadline
            deadline = min(deadline, time.monotonic() + args.timeout)
            for process in ranks.processes:
                if process.is_alive():
                    os.kill(process.pid, signum)

        signal.signal(signal.SIGTERM, forward)
        signal.signal(signal.SIGINT, forward)
        try:
            while not ranks.join(1, grace_period=3):
                if time.monotonic() > deadline:  # a rank that is stuck in a read ignores SIGTERM
                    forward(signal.SIGKILL, None)
        except (mp.ProcessExitedException, mp.ProcessRaisedException) as error:
            sys.exit(f"error: {error}")


def _plan_job(nprocs: int | None, wanted: str) -> Job:
    """The launcher's job or, under plain python, the one to spawn."""
    job = _find_job()
    if job.launcher != "python":
        if nprocs:
            advice = f"Leave it out: {job.launcher} sets the number of ranks."
            sys.exit(f"error: --nprocs is for plain python. {advice}")
        return job
    gpus = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    nprocs = nprocs or gpus or 2
    if gpus or wanted == "cuda":
        _own_gpus(Job(local_rank=nprocs - 1), wanted)  # refuse now if the last rank would have none
    return Job(world_size=nprocs)


def at_least(minimum: float, kind: type = int, below: float = 2**31) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not minimum <= kind(text) < below:
            limits = f"at least {minimum} and below {below}"
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")
        return kind(text)

    return number


def parse_args() -> argparse.Namespace:
    style = argparse.ArgumentDefaultsHelpFormatter
    about = __doc__.splitlines()[0]
    parser = argparse.ArgumentParser(description=about, formatter_class=style, parents=[FLAGS])
    add = parser.add_argument
    datasets = ["auto", "mnist", "synthetic"]
    add("--dataset", choices=datasets, default="auto", help="auto: MNIST, unless offline")
    add("--data-dir", type=Path, default="./data", help="where the data is; the demo: MNIST/raw")
    add("--workers", type=at_least(0), default=0, help="loader processes per rank")
    add("--batch-size", type=at_least(1), default=128, help="samples per step, over all ranks")
    add("--micro-batch-size", type=at_least(1), help="most samples in a rank's model at once")
    add("--epochs", type=at_least(1), default=1, help="passes, without a last partial batch")
    add("--lr", type=at_least(1e-12, float), default=0.01, help="peak learning rate")
    add("--checkpoint", type=Path, help="file to save to and resume from; all ranks must see it")
    add("--checkpoint-every", type=at_least(1), default=100, help="steps between saves")
    add("--init-from", type=Path, help="checkpoint or state dict whose weights to start from")
    add("--force", action="store_true", help="resume although the task or its flags have changed")
    add("--compile", action="store_true", help="use torch.compile")
    add("--bf16", action="store_true", help="train, but not test, under bfloat16 autocast")
    add("--nprocs", type=at_least(1), help="ranks under plain python; unset: one per GPU, or 2")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto: GPUs if any")
    add("--seed", type=at_least(0), default=0, help="for the weights, the order and all else")
    add("--timeout", type=at_least(1, float), default=300, help="seconds to load, step or save")
    add("--local-rank", "--local_rank", help=argparse.SUPPRESS)  # from torch.distributed.launch
    parser.set_defaults(**{name: FLAGS.get_default(name) for name in FLAGS._defaults})  # yours win
    args = parser.parse_args()
    scripts = {action.dest for action in parser._actions if action not in FLAGS._actions}
    args._your_flags = {
        name: (_describe(value), value == FLAGS.get_default(name))
        for name, value in vars(args).items()
        if name not in scripts and not any(isinstance(x, Path) for _, x in _leaves(value))
    }
    return args


def main(**functions: Callable) -> None:
    """Takes your own version of any function of parts 1 and 2, or of `worker`, by its name.

    They replace the script's. So if yours calls the one that it replaces, get that one first, with
    `from ddp_mnist import fit as scripts_fit`. Only `worker` may simply call ddp_mnist.worker.
    """
    if unknown := sorted(functions.keys() - {*_TASK, "worker"}):
        names = ", ".join(_TASK)
        raise TypeError(f"main() takes no {', '.join(unknown)}. It takes {names} and worker.")
    args = parse_args()
    job = _plan_job(args.nprocs, args.device)
    if args.batch_size < job.world_size:
        sys.exit(f"error: --batch-size is global, and must be at least the {job.world_size} ranks.")
    args._functions = functions  # a spawned rank is a new process, and gets nothing but `args`
    if job.launcher == "python":
        try:
            pickle.dumps(functions)
        except Exception as error:
            sys.exit(f"error: {error}. Give main() functions from a file's top level, no lambdas.")
    _launch(job, args)


# ==== The demo's data: delete this section once load_datasets is yours ============================


class Batch(NamedTuple):
    inputs: Tensor
    labels: Tensor


class Digits(Dataset):
    def __init__(self, name: str, images: Any, labels: Any) -> None:
        self.name = self.reported_as = name
        self.images = torch.as_tensor(images)[:, None]
        self.labels = torch.as_tensor(labels).long()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int | Tensor) -> Batch:
        return Batch(self.normalise(self.images[index]), self.labels[index])

    def __getitems__(self, indices: list[int]) -> Batch:
        """DataLoader prefers this. One indexing per batch is far cheaper than one per image."""
        return self[torch.tensor(indices)]

    def normalise(self, images: Tensor) -> Tensor:
        return (images / 255).sub_(0.1307).div_(0.3081)


def _load_digits(args: argparse.Namespace) -> tuple[Digits, Digits]:
    if args.dataset == "synthetic":
        return draw_digits(2560, seed=0), draw_digits(1000, seed=1)
    from torchvision.datasets import mnist, utils  # slow to import, so only where it is needed

    raw = args.data_dir / "MNIST/raw"
    socket.setdefaulttimeout(min(5, args.timeout / 6))  # the download has no timeout of its own
    try:
        train, test = (mnist.MNIST(args.data_dir, train, download=True) for train in (True, False))
    except Exception as error:
        for name, md5 in mnist.MNIST.resources:  # torchvision doesn't say which file is at fault
            try:
                if (path := raw / name[:-3]).exists():
                    mnist.read_sn3_pascalvincent_tensor(path)
                elif (path := raw / name).exists():
                    assert utils.check_md5(path, md5)
            except Exception:
                raise Stop(f"{path} is damaged. Delete it, and run again.") from None
        if isinstance(error, OSError) and error.filename:
            raise Stop(f"cannot use {raw} ({error}). Give another --data-dir.") from None
        problem = f"cannot download MNIST ({' '.join(str(error).split())})."
        stop = _Offline if args.dataset == "auto" else Stop
        raise stop(f"{problem} Put its archives in {raw}.") from None
    finally:
        socket.setdefaulttimeout(None)
    return Digits("mnist", train.data, train.targets), Digits("mnist", test.data, test.targets)


def draw_digits(count: int, seed: int) -> Digits:
    """Digits of a 3x5 font, enlarged, shifted and laid over noise."""
    font = "75557 26227 71747 71717 55711 74717 74757 71111 75757 75717"  # an octal digit per row
    rows = np.array([list(digit) for digit in font.split()], int)
    glyphs = (rows[..., None] >> [2, 1, 0] & 1).repeat(4, 1).repeat(4, 2)
    rng = np.random.RandomState(seed)
    labels = rng.randint(10, size=count)
    images = rng.randint(64, size=(count, 28, 28))
    corners = rng.randint((2, 6), (7, 11), (count, 2))
    for image, label, (top, left) in zip(images, labels, corners, strict=True):
        image[top : top + 20, left : left + 12] += glyphs[label] * 192
    return Digits("synthetic", images.astype(np.uint8), labels)


# ==== End of the demo's data ======================================================================

if __name__ == "__main__":
    main()
