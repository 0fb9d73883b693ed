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
your task draws noise (dropout, augmentation) or couples the samples of a batch (BatchNorm, a
contrastive loss, a class-weighted mean): see compute_metrics. SIGTERM saves and stops. A resume on
as many ranks is exact, unless --workers draw noise or GPU kernels are not deterministic.

Part 1 is your task. Part 2 is the loop, for you to edit. Part 3 is the machinery, and opens with
Run, which is all that the loop calls. The demo's data comes last, and can be deleted. Or leave this
file alone, and call ddp_mnist.main(build_model=build_model, fit=fit) from one of your own, under
`if __name__ == "__main__"`.
"""

import argparse
import copy
import faulthandler
import functools
import gc
import gzip
import hashlib
import inspect
import itertools
import math
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
import uuid
import zipfile
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, MutableMapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate
from tqdm import tqdm

FLAGS = argparse.ArgumentParser(add_help=False)  # for your own; parse_args has the script's

# ==== 1. Yours: the whole task, in plain single-device PyTorch ====================================

# Your flags go here, and arrive in `args`. Unlike the script's own, they are not compared between
# ranks or on a resume, so a changed one goes unnoticed.
# FLAGS.add_argument("--hidden-size", type=int, default=128)


def build_model(args: argparse.Namespace | None = None) -> nn.Module:
    """Put all that is trained in here: a loss's parameters, or several models in an nn.ModuleDict.

    `args` has the flags. Parts that you put in eval mode stay in it. If the whole model is, it is
    put in train mode.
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
    """The training set and the test set, or [] for none: map-style Datasets. This may download."""
    return _load_digits(args)


def collate(batch: Any) -> Any:
    """Make one batch of a list of samples: tuples, lists and dicts of anything. Pad them here."""
    return _stack(batch)  # as torch's default_collate does


def compute_metrics(model: nn.Module, batch: Any) -> dict[str, Tensor]:
    """One value per item, where an item is a sample, a token or a pixel. "loss" is trained on.

    Whatever in the batch has a .to() is on the device. Each key is averaged for you, and printed
    as test_<key>. So divide by nothing, and leave out padding with `values[mask]`. A scalar counts
    once for each sample of its batch, so an exact mean per token needs a value per token. For F1 or
    AUROC, return predictions and labels as keys too, and name them in the loop's `keep`.

    This sees one rank's micro-batch: a contrastive loss finds only those negatives, and
    cross_entropy(weight=w) divides by only those weights. With reduction="none" it doesn't divide,
    which cures that. In the test, ranks get unequal numbers of batches: call no collective there.
    """
    inputs, labels = batch
    logits = model(inputs)
    loss = F.cross_entropy(logits, labels, reduction="none", label_smoothing=0.2)
    if labels.is_floating_point():  # soft labels: a probability for each class
        labels = labels.argmax(1)
    return {"loss": loss, "accuracy": logits.argmax(1) == labels}


def build_optimizer(model: nn.Module, args: argparse.Namespace) -> torch.optim.Optimizer:
    """Any optimizer whose step() needs no closure. Each group's `lr` is that group's peak."""
    return torch.optim.AdamW(model.parameters(), args.lr, betas=(0.8, 0.95), fused=True)


def lr_factor(step: int, total: int) -> float:
    """The share of its peak rate that every group gets at this step, which counts from 1."""
    warm_up = step / (0.1 * total)
    decay = (total + 1 - step) / (0.9 * total)
    return min(warm_up, decay, 1)


# ==== 2. The loop =================================================================================


def fit(run: "Run") -> None:
    """Add, move and skip lines as you like. For several losses, as in a GAN, see Run.micro_batches.

    All ranks must make the same calls of `run`, and `continue`, `break` or `return` alike, or the
    job hangs. They get the same `loss` and `metrics` to decide by. Only printing and writing files
    go under `if run.job.rank == 0`.
    """
    optimizer = build_optimizer(run.model, run.args)
    peak_lrs = [float(group["lr"]) for group in optimizer.param_groups]
    # Name all else that has state, or a resume starts it anew: scheduler=scheduler, ema=ema.
    run.resume(optimizer)
    if run.args.compile:
        run.model_with_loss.compile()
    # DDP's options go here, such as find_unused_parameters=True if some parameters get no gradient.
    ddp = DistributedDataParallel(run.model_with_loss, gradient_as_bucket_view=True)

    for epoch in run.epochs():
        # To unfreeze what build_model froze, do so here under `if epoch >= N and <still frozen>`,
        # and wrap in DDP again. Not `== N`: a resume skips the earlier epochs.
        for step in run.steps(epoch):  # seeds each step; saves and stops between steps
            loss = run.backward(ddp)  # noqa: F841
            # The gradients and `loss` are now means over all ranks' items. Clip here.
            # A scheduler replaces these two lines, which would overrule it.
            for group, peak in zip(optimizer.param_groups, peak_lrs, strict=True):
                group["lr"] = peak * float(lr_factor(step, run.total))
            optimizer.step()
            # Log here; only float(loss) waits for the device. Step a scheduler, update an EMA, or
            # call run.test every N steps. To cap the steps, put `if run.step >= cap: return` here,
            # and after run.resume as well, or a rerun trains on.

        metrics = run.test(epoch)  # noqa: F841
        # Keep a best model here, with run.save_weights and a score in run.state, or `break`.
        # A resume may run these lines again with no step before them, so `step` and `loss` may be
        # undefined here: use run.step. It also redoes the steps since the last save, so replace
        # files whole: one that you append to would get some lines twice.


def shards(size: int, steps: range, job: "Job", args: argparse.Namespace) -> Iterator[list[int]]:
    """This rank's part of each step's batch. All ranks take every step, so none waits in vain.

    A sampler of your own goes here. Let each batch depend only on args.seed and its step, which
    counts from 0 here, or a resume is not exact.
    """
    for step in steps:
        epoch, batch = divmod(step, size // args.batch_size)
        if batch == 0 or step == steps.start:
            # Unlike default_rng, RandomState gives the same order in every version of NumPy.
            order = np.random.RandomState([args.seed, epoch]).permutation(size)
        first = batch * args.batch_size
        yield order[first + job.rank : first + args.batch_size : job.world_size].tolist()


# ==== 3. Machinery: the run, testing, loading, saving and launching ===============================


class Job(NamedTuple):
    """This process's place among the copies of the script that were launched."""

    launcher: str = "python"
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    gpus_bound: bool = False  # the GPUs that this process sees are its alone


class Run:
    """All that a run does besides learning. Every rank must make the same calls."""

    def __init__(
        self,
        model: nn.Module,
        dataset: Any,
        job: Job,
        device: torch.device,
        args: argparse.Namespace,
        test_set: Any = (),
        report: dict[str, str] | None = None,
    ) -> None:
        self._recipe = _agree_on_recipe(dataset, test_set, args)
        self._per_epoch = len(dataset) // args.batch_size
        _prepare_model(model, job, args)

        self.model = model
        self.args = args
        self.job = job
        self.device = device
        self.state: dict[Any, Any] = {}  # yours, and saved. A resume puts its tensors on the CPU
        self.step = 0  # the step under way or last done, counting from 1
        self.total = args.epochs * self._per_epoch
        self.model_with_loss = _ModelWithLoss(self)  # to wrap in DDP; it calls compute_metrics

        self._dataset = dataset
        self._test_set = test_set
        self._report = {} if report is None else report
        self._optimizer: torch.optim.Optimizer | None = None
        self._settings = ""  # the optimizer's, when the first run began
        self._others: dict[str, Any] = {}  # what `resume` was given by name
        self._resumed_at = 0
        self._upcoming: Iterator[_Step] | None = None
        self._current: _Step | None = None  # a step that has begun, and has not been ended
        self._among_steps = False  # False once the loop has left the current step, as by `break`
        self._losses: list[_Loss] = []  # those that are not in _sums yet
        self._sums: dict[str, Any] = Counter()  # this epoch's loss, items and steps
        self._got_sigterm = False  # this rank got one, which the others may not know yet
        self._stopping = False  # some rank got one, and all ranks know
        self._bar = tqdm(disable=True)
        self._progress_at = 0.0
        self._seconds = 1e-9  # spent on steps

    def resume(self, optimizer: torch.optim.Optimizer, **others: Any) -> None:
        """Load --checkpoint, if it exists. From now on, save the optimizer and `others` in it.

        Those need state_dict and load_state_dict: schedulers, more optimizers, an EMA, a scaler.
        """
        path = self.args.checkpoint
        if self._optimizer is not None:
            raise Stop("call run.resume only once, and name a second optimizer: other=other.")
        for name, other in others.items():
            if not (hasattr(other, "state_dict") and hasattr(other, "load_state_dict")):
                raise Stop(f"{name} needs state_dict and load_state_dict. Or put it in run.state.")
        self._optimizer = optimizer
        self._others = others
        settings = " ".join(repr(optimizer).split())
        saved: dict[str, Any] = {}
        if path:
            self.step = resume(self.model, optimizer, self._recipe, self.job, path, saved)
        self._resumed_at = self.step
        self.state.update(saved.get("state", {}))
        self._sums = saved.get("sums", self._sums)
        self._settings = saved.get("settings", settings)
        if self._settings != settings and self.job.rank == 0:
            warn(f"{path} was made with {self._settings}. Of {settings}, only lr takes effect.")
        if self.step:
            _load_others(others, saved.get("others", {}), self.job, path)

    def epochs(self) -> Iterator[int]:
        """From 1, or from the epoch of the last step done, whose end may not have run yet."""
        self._end_step(left=True)
        self._open()
        try:
            for epoch in range(math.ceil(self.step / self._per_epoch) or 1, self.args.epochs + 1):
                yield epoch
                self._end_step(left=True)
        finally:
            self._close(step_is_unsaved=self._current is not None)

    def steps(self, epoch: int) -> Iterator[int]:
        """The steps up to that epoch's end. Each is checked and saved when your lines have ended.

        A step that you leave by `break` or `return` is saved by the next test, epoch or step, or
        else when fit returns, unless you change the weights before that. The next steps() goes on
        from there, and so does a rerun. So to test every N steps, don't `break`: just call `test`.
        """
        self._end_step(left=True)
        upcoming = self._upcoming or self._open()
        with register_optimizer_step_post_hook(self._note_optimizer_step):
            while self.step < min(epoch * self._per_epoch, self.total):
                began = time.monotonic()
                step = self._begin_step(upcoming)
                try:
                    yield self.step
                    self._end_step(left=False)
                finally:
                    self._seconds += time.monotonic() - began
                    # `break`, `return` and an exception all look alike here. So don't save: if one
                    # rank has raised, it would wait for the others for ever.
                    if self._current is step:
                        self._among_steps = False
                        step.sums_when_left = _sum_each_weight(self.model)
        self._seed(self.step, 1)  # so that the lines at an epoch's end draw the same in a resume

    def backward(self, ddp: DistributedDataParallel, scaler: Any = None) -> Tensor:
        """Replace the gradients by those of this step's mean loss, and return that loss.

        For fp16, use torch.autocast in compute_metrics. Give a torch.GradScaler here and to
        `resume`, and replace optimizer.step() by scaler.step(optimizer) and scaler.update().
        """
        step = self._step_under_way()
        if ddp not in _weights_of:
            with self._aside():
                _warm_up(ddp, _first_batch(self))
        weights = _weights_of[ddp]  # ddp.zero_grad() would walk the model at every step
        for weight in weights:
            weight.grad = None
        batch_size = self.args.batch_size
        loss_sum: Any = 0
        items = 0
        for part, batch in zip(step.parts, self.micro_batches(), strict=True):
            is_last = part is step.parts[-1]
            with nullcontext() if is_last else ddp.no_sync():  # exchange gradients only once
                loss, count = _sum_and_count(ddp(batch), len(part))
                loss_sum += loss.detach()
                items += count
                if is_last:
                    cpu_loss = loss_sum.item() if loss_sum.is_cpu else 0
                    wait = _begin_summing(loss=cpu_loss, items=items, sigterms=self._got_sigterm)
                # Every item must weigh the same, so scale the sum, and undo DDP's averaging.
                loss = loss * (self.job.world_size / batch_size)
                (loss if scaler is None else scaler.scale(loss)).backward()
        sums = wait()
        if loss_sum.is_cpu:
            loss_sum.fill_(sums["loss"])
        else:
            dist.all_reduce(loss_sum)  # only queued, so this waits for no GPU
        if sums["items"] not in (0, batch_size):  # tokens or pixels: divide by their number
            for weight in weights:
                if weight.grad is not None:
                    weight.grad *= batch_size / sums["items"]
        self._stopping = sums["sigterms"] > 0
        step.loss = _Loss(loss_sum, sums["items"], is_scaled=scaler is not None)
        self._losses.append(step.loss)
        return loss_sum / max(sums["items"], 1)

    def micro_batches(self) -> Iterator[Any]:
        """This rank's part of this step's batch, on the device, for a step of your own making.

        Wrap each model that has an optimizer in a DDP of its own, and for each loss:

            ddp.zero_grad()
            for batch in batches:  # list(run.micro_batches()), since a second call reads them anew
                # Ranks may get unequal numbers of micro-batches, so each must exchange just once.
                with nullcontext() if batch is batches[-1] else ddp.no_sync():
                    (losses(batch).sum() * run.job.world_size / run.args.batch_size).backward()

        DDP rounds its first backward pass differently, so for an exact resume do that once on
        [run.first_batch()]. Do so before run.resume, or in a resume BatchNorm counts it twice.
        """
        step = self._step_under_way()
        batches = step.unread
        if step.was_read:
            batches = load(self._dataset, step.parts, self.device, self.args.workers)
        step.was_read = True
        for batch in batches:
            yield _move(batch, self.device)

    def first_batch(self) -> Any:
        """One micro-batch on the device, for a warm-up or a compile. It uses up no step's batch."""
        with self._aside():
            return _first_batch(self)

    def test(self, epoch: int, keep: Container[str] = ()) -> dict[str, Any]:
        """For each key of compute_metrics, its mean; or, if in `keep`, every value, in order.

        Call it anywhere in the loop. It prints a line, which at an epoch's end has backward's loss.
        """
        in_a_step = self._among_steps
        if not in_a_step:
            self._end_step(left=True)

        def keep_going() -> bool:
            self._note_progress()
            return in_a_step or not self._got_sigterm  # a resume would not redo a step's test

        with self._aside() if in_a_step else nullcontext():
            self._seed(self.step)
            metrics = _test(
                self.model, self._test_set, self.job, self.device, self.args, keep, keep_going
            )
        self._stopping = any(gather(self._got_sigterm))
        if self._stopping and not in_a_step:
            raise self._stopped()
        results = {
            f"test_{key}": format(mean, ".4f" if key == "accuracy" else ".7g")
            for key, mean in metrics.items()
            if key not in keep
        }
        self._report.update(results)
        # After a `break`, or from a checkpoint without sums, they lack some of the epoch's steps.
        if not in_a_step and self._sums["steps"] == self._per_epoch and self._sums["items"]:
            results = {"loss": f"{self._sums['loss'] / self._sums['items']:.6f}"} | results
        if self.job.rank == 0:
            self._bar.clear()
            emit(epoch=epoch, step=self.step, **results)
        return metrics

    def save_weights(self, path: Path | str) -> None:
        """Call it on every rank. Rank 0 writes the plain state dict, whole or not at all."""
        with together():
            if self.job.rank == 0:
                with _replacing(Path(path)) as file:
                    torch.save(self.model.state_dict(), file)

    def _open(self) -> Iterator["_Step"]:
        """Start the loader, the bar, and the handling of SIGTERM."""
        if self.args.checkpoint and self._optimizer is None:
            raise Stop("--checkpoint needs a call of run.resume(optimizer) before the loop.")
        self._seed(self.step)  # loader workers derive their seeds from it
        plan = shards(len(self._dataset), range(self.step, self.total), self.job, self.args)
        for_loader, for_steps = itertools.tee(_split(shard, self.args) for shard in plan)
        indices = itertools.chain.from_iterable(for_loader)
        batches = load(self._dataset, indices, self.device, self.args.workers)
        self._upcoming = (
            _Step(parts, itertools.islice(batches, len(parts))) for parts in for_steps
        )
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_got_sigterm", True))
        with suppress(AttributeError):  # a forked helper would inherit that handler
            os.register_at_fork(after_in_child=_die_of_sigterm)
        hide = self.job.rank > 0 or None  # None: show the bar only in a terminal
        self._bar = tqdm(total=self.total, initial=self.step, disable=hide, leave=False)
        return self._upcoming

    def _close(self, step_is_unsaved: bool = False) -> None:
        self._upcoming = None
        self._bar.close()
        faulthandler.cancel_dump_traceback_later()
        # Slurm sends SIGTERM twice, and the second must not end us before we have said why we stop.
        if not self._got_sigterm and not step_is_unsaved:
            _die_of_sigterm()

    def _begin_step(self, upcoming: Iterator["_Step"]) -> "_Step":
        if self.step % self._per_epoch == 0:
            self._sums = Counter()
        self._sums["steps"] += 1
        self.step += 1
        self._note_progress()
        self._seed(self.step)  # so no random state needs saving
        self._current = next(upcoming)
        self._among_steps = True
        return self._current

    def _step_under_way(self) -> "_Step":
        if self._current is None or not self._among_steps:
            raise Stop("a batch exists only in `for step in run.steps(epoch)`. See first_batch.")
        return self._current

    def _end_step(self, left: bool) -> None:
        """End the current step, if there is one. `left` means by `break` or `return`."""
        step = self._current
        if step is None:
            return
        self._current = None
        self._among_steps = False
        for _ in step.unread:  # or after a `continue`, the next step would get this one's batch
            pass
        if left or self._stopping or not step.is_checked:
            self._check_and_save(step, left)

    def _check_and_save(self, step: "_Step", left: bool) -> None:
        path = self.args.checkpoint
        step.is_checked = True
        self._bar.update(self.step - self._bar.n)
        if step.loss is None:  # otherwise the ranks have told each other in `backward`
            self._stopping = any(gather(self._got_sigterm))
        epoch_ends = self.step % self._per_epoch == 0  # save first, so that a test can lose no step
        must_save = left or epoch_ends or self._stopping
        save_due = path and (must_save or self.step % self.args.checkpoint_every == 0)
        check_due = must_save or save_due or self.step % 50 == 0  # a check waits for the device
        if left:
            save_due = self._is_fit_to_save(step) and save_due
        elif check_due and not all(gather(self._add_up_losses())):
            problem = f"the loss or the weights are not finite at step {self.step}."
            raise Stop(f"{problem} Lower --lr, or check the data.")
        if save_due and self._optimizer is not None:
            others = {name: other.state_dict() for name, other in self._others.items()}
            extras = dict(state=self.state, sums=self._sums, settings=self._settings, others=others)
            save(self.model, self._optimizer, self._recipe, self.step, self.job, path, extras)
        if self._stopping:
            raise self._stopped()

    def _is_fit_to_save(self, step: "_Step") -> bool:
        """The loop may have been left because it diverged, or to swap, merge or cast weights."""
        now = _sum_each_weight(self.model)
        then = step.sums_when_left or now
        is_unchanged = all(gather([x.item() for x in then] == [x.item() for x in now]))
        is_finite = all(gather(self._add_up_losses()))
        if self.job.rank == 0 and not is_finite:
            warn(f"the loss or the weights are not finite at step {self.step}, which is not saved.")
        elif self.job.rank == 0 and self.args.checkpoint and not is_unchanged:
            warn(f"step {self.step} is not saved: the weights changed after the loop was left.")
        return is_finite and is_unchanged

    def _add_up_losses(self) -> bool:
        """Returns whether the weights, and each loss that they were trained on, are finite."""
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        is_finite = math.isfinite(nn.utils.get_total_norm(trained))
        for loss in self._losses:
            total = float(loss.total)
            if math.isfinite(total):
                self._sums.update(loss=total, items=loss.items)
                self._bar.set_postfix(loss=total / max(loss.items, 1), refresh=False)
            elif loss.was_applied and not loss.is_scaled:  # a GradScaler skips such a step itself
                is_finite = False
        self._losses.clear()
        return is_finite

    def _note_optimizer_step(self, *_: object) -> None:
        if self._current and self._current.loss:
            self._current.loss.was_applied = True

    def _note_progress(self) -> None:
        """A rank that doesn't call this for --timeout prints its stack."""
        if time.time() > self._progress_at + 0.25:  # restarting the clock takes 0.3 ms
            self._progress_at = time.time()
            faulthandler.dump_traceback_later(getattr(self.args, "timeout", 300), file=2)

    def _seed(self, *key: int) -> None:
        seed_everything(self.device, self.args.seed, self.job.rank, *key)

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """For work that must neither change a step's noise nor count as its time."""
        began = time.monotonic()
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            yield
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if self._among_steps:
            self._seconds -= time.monotonic() - began

    def _stopped(self) -> "Stop":
        path = self.args.checkpoint
        outcome = f"Rerun to resume from {path}" if path else "No --checkpoint was given"
        return Stop(f"stopped by SIGTERM at step {self.step} of {self.total}. {outcome}.")


@dataclass
class _Loss:
    total: Tensor  # over the items of all ranks
    items: float
    is_scaled: bool
    was_applied: bool = False  # an optimizer took a step after it


@dataclass
class _Step:
    parts: list[list[int]]  # the indices of each of this rank's micro-batches
    unread: Iterator[Any]  # read only when needed, so that they draw their noise in one order
    was_read: bool = False
    loss: _Loss | None = None
    is_checked: bool = False  # _Run.after_step does that before the step's end
    sums_when_left: list[Tensor] | None = None  # of the weights, at a `break` or `return`


def _sum_each_weight(model: nn.Module) -> list[Tensor]:
    """Enough to tell whether they change. Quantised ones may have no sum, and are left out."""
    weights = [p for p in model.parameters() if type(p) is nn.Parameter and p.element_size() > 1]
    return [weight.detach().sum() for weight in weights]


def train(
    model: nn.Module,
    dataset: Any,
    job: Job,
    device: torch.device,
    args: argparse.Namespace,
    test_set: Any = (),
    report: dict[str, str] | None = None,  # is filled with the last test's results
) -> tuple[int, float]:
    """Run `fit`. Returns the steps done in all, and this run's samples per second."""
    run = Run(model, dataset, job, device, args, test_set, report)
    try:
        fit(run)
        run._end_step(left=True)
    finally:
        run._close()
    return run.step, (run.step - run._resumed_at) * args.batch_size / run._seconds


class Stop(Exception):
    """Ends the run with a message. Raise it on every rank, or inside `together`."""


@contextmanager
def together() -> Iterator[None]:
    """Wait for every rank to finish the block. If one raised Stop, all do."""
    stop = None
    try:
        yield
    except Stop as error:
        stop = error
    for stop_of_rank in gather(stop):
        if stop_of_rank:
            raise stop_of_rank


def _die_of_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _agree_on_recipe(dataset: Any, test_set: Any, args: argparse.Namespace) -> dict[str, Any]:
    """What a resume must have in common with the run that it goes on from."""
    if isinstance(dataset, IterableDataset) or isinstance(test_set, IterableDataset):
        raise Stop("an IterableDataset can't be split or resumed. Give a map-style Dataset.")
    samples = len(dataset)
    recipe = {"dataset": name_of(dataset), "samples": samples}
    recipe |= {key: getattr(args, key) for key in ("seed", "batch_size", "epochs", "lr")}
    saving = args.checkpoint_every if args.checkpoint else None
    first, *others = gather({"test_samples": len(test_set), "checkpoint_every": saving} | recipe)
    for rank, theirs in enumerate(others, 1):
        for key in first:
            if theirs[key] != first[key]:
                both = f"{key}={first[key]} on rank 0, but {key}={theirs[key]} on rank {rank}"
                raise Stop(f"the ranks disagree: {both}. Give all the same flags and data.")
    if args.batch_size > samples:
        raise Stop(f"--batch-size {args.batch_size} is more than the {samples} training samples.")
    return recipe


def _prepare_model(model: nn.Module, job: Job, args: argparse.Namespace) -> None:
    """Load --init-from and set the modes before the loop can copy the model, as for an EMA."""
    will_resume = args.checkpoint and os.path.exists(args.checkpoint)
    with together():
        if getattr(args, "init_from", None) and not will_resume:
            _load_weights(model, args.init_from)
    frozen = [name for name, module in model.named_modules() if not module.training]
    if len(frozen) == len(list(model.modules())):  # pretrained models often arrive so
        model.train()
    elif frozen and job.rank == 0:
        warn(
            f"{len(frozen)} module(s), from {frozen[0] or 'the model itself'} on, stay in eval"
            " mode. If they are not frozen on purpose, call model.train() in build_model."
        )
    _watch_for_unfreezing()
    # torch.compile sets this variable while its threads start g++. Adding one then can move the
    # environment in memory, and g++ fails to start with "Bad address". So add it first.
    os.environ.setdefault("_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR", "")


# ---- Gradients -----------------------------------------------------------------------------------


class _ModelWithLoss(nn.Module):
    """DDP and torch.compile wrap this, so that compute_metrics gets the bare model."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.model = run.model
        self.device_type = run.device.type
        self.bf16 = run.args.bf16

    def forward(self, batch: Any) -> Tensor:
        with torch.autocast(self.device_type, torch.bfloat16, enabled=self.bf16):
            loss = compute_metrics(self.model, batch)["loss"]
        if not loss.requires_grad and loss.numel() == 0:
            # A batch with no items. The other ranks would wait for ever for our gradients, so
            # return an empty loss that depends on every trained parameter.
            return torch.cat([p.flatten()[:0] for p in self.parameters() if p.requires_grad])
        return loss


def _sum_and_count(values: Tensor, samples: int) -> tuple[Tensor, int]:
    if values.ndim == 0:
        values = values.expand(samples)
    return values.sum(dtype=torch.float64), values.numel()


def _begin_summing(**mine: float) -> Callable[[], dict[str, float]]:
    """Add up each value over the ranks, in the background. Call the result to wait for the sums."""
    # A CPU tensor waits for no GPU. On gloo, all-to-all takes fewer rounds than all-reduce.
    for_each_rank = torch.tensor([list(mine.values())] * dist.get_world_size(), dtype=torch.float64)
    by_rank = torch.empty_like(for_each_rank)
    exchange: Any = dist.all_to_all_single(by_rank, for_each_rank, async_op=True)

    def wait() -> dict[str, float]:
        exchange.wait()
        return dict(zip(mine, by_rank.sum(0).tolist(), strict=True))

    return wait


_weights_of: MutableMapping[nn.Module, list[Tensor]] = WeakKeyDictionary()  # each warmed-up DDP


def _warm_up(ddp: DistributedDataParallel, batch: Any) -> None:
    """DDP regroups its gradients after its first backward pass, which changes their rounding.

    Spending that pass here keeps a resumed run bit-identical to one that was never stopped.
    """
    before = {(name, buffer.shape): buffer.clone() for name, buffer in ddp.named_buffers()}
    ddp(batch).sum().backward()
    for name, buffer in ddp.named_buffers():  # one that has grown is a cache, and stays as it is
        buffer.copy_(before.get((name, buffer.shape), buffer))
    _weights_of[ddp] = list(ddp.parameters())


@functools.cache  # once for each process
def _watch_for_unfreezing() -> None:
    """DDP exchanges the gradients of only those parameters that needed one when it was made."""

    def note_frozen(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
        if isinstance(parent, nn.parallel.DistributedDataParallel) and child is not None:
            frozen = {name: p for name, p in child.named_parameters() if not p.requires_grad}
            if frozen and dist.get_rank() == 0:
                parent.register_forward_pre_hook(partial(_warn_if_unfrozen, frozen))

    nn.modules.module.register_module_module_registration_hook(note_frozen)


def _warn_if_unfrozen(frozen: dict[str, nn.Parameter], *_: object) -> None:
    if names := [name for name, weight in frozen.items() if weight.requires_grad]:
        frozen.clear()  # once is enough
        warn(
            f"DDP doesn't know of {len(names)} unfrozen parameter(s), from {names[0]} on, so each"
            " rank trains them on its own. Unfreeze them and wrap in DDP again, under"
            " `if epoch >= N` while they are still frozen: a resume skips the earlier epochs."
        )


# ---- Testing -------------------------------------------------------------------------------------


class _Measurement(NamedTuple):
    """What compute_metrics gave for one key and one batch."""

    first_sample: int
    key: str
    total: float
    items: int
    values: Tensor | None  # only if the key is kept


@torch.no_grad()
def _test(
    model: nn.Module,
    dataset: Any,
    job: Job,
    device: torch.device,
    args: argparse.Namespace,
    keep: Container[str] = (),
    keep_going: Callable[[], bool] = lambda: True,
) -> dict[str, Any]:
    """This runs the bare model: DDP would wait for ranks that are done."""
    saved = model.state_dict()
    for name, buffer in model.named_buffers():
        if name in saved:  # BatchNorm's statistics differ by rank, and rank 0's are saved
            dense = buffer.contiguous()  # NCCL takes no other
            dist.broadcast(dense, 0)
            buffer.copy_(dense)
    size = math.ceil(args.batch_size / job.world_size)
    size = min(size, *gather(getattr(args, "micro_batch_size", None) or size))
    samples = range(len(dataset))
    mine = samples[::size][job.rank :: job.world_size]  # DistributedSampler would add duplicates
    parts = [list(samples[first : first + size]) for first in mine]
    modes = [(module, module.training) for _, module in model.named_modules(remove_duplicate=False)]
    model.eval()
    found = []
    with together():
        for part, batch in zip(parts, load(dataset, parts, device, args.workers), strict=True):
            for key, values in compute_metrics(model, _move(batch, device)).items():
                if not isinstance(values, Tensor):
                    kind = type(values).__name__
                    raise Stop(f"the metric {key!r} is a {kind}. Give tensors only: for text, ids.")
                total, items = _sum_and_count(values, len(part))
                kept = values.to("cpu", copy=True) if key in keep else None
                found.append(_Measurement(part[0], key, total.item(), items, kept))
            if not keep_going():
                break
    for module, training in modes:  # parents come first, so each child has the last word
        module.train(training)

    by_key: dict[str, list[_Measurement]] = {}
    for measurement in sorted(itertools.chain(*gather(found)), key=lambda m: m.first_sample):
        by_key.setdefault(measurement.key, []).append(measurement)
    return {key: _combine(key, measurements) for key, measurements in by_key.items()}


def _combine(key: str, measurements: list[_Measurement]) -> Tensor | float:
    kept = [m.values for m in measurements if m.values is not None]
    if not kept:
        items = sum(m.items for m in measurements)
        return sum(m.total for m in measurements) / items if items else math.nan
    try:
        return torch.cat(kept)
    except RuntimeError as error:
        raise Stop(
            f"cannot keep {key!r} ({error}). `keep` takes tensors with a row for each item, and no"
            " scalars. Rows must have one shape in all batches, so pad or flatten them."
        ) from None


def evaluate(
    model: nn.Module, dataset: Any, job: Job, device: torch.device, args: argparse.Namespace
) -> tuple[int, int]:
    """For programs that import this script: the samples that were right, and those seen."""
    accuracy = _test(model, dataset, job, device, args).get("accuracy", 0)
    return round(accuracy * len(dataset)), len(dataset)


# ---- Loading data --------------------------------------------------------------------------------


class _NoMnist(Stop):
    """The demo raises this to make all ranks load anew, with --dataset synthetic."""


def load_in_turn(job: Job, args: argparse.Namespace) -> tuple[Any, Any]:
    """Rank 0, then one rank of each other node, then the rest: one download for each folder."""
    # Go by host and folder, since some launchers make every local rank 0.
    places = gather((socket.gethostname(), args.data_dir.resolve()))
    first_of_its_node = places.index(places[job.rank]) == job.rank
    my_turn = min(job.rank, 1) if first_of_its_node else 2
    try:
        for turn in range(3):
            with together():
                if turn == my_turn:
                    seed_everything(torch.device("cpu"), args.seed)  # so random splits agree
                    datasets = load_datasets(args)
        return datasets
    except _NoMnist as error:
        if job.rank == 0:
            warn(f"{error} Training on synthetic digits instead: the accuracy is not MNIST's.")
        args.dataset = "synthetic"
        return load_in_turn(job, args)


def name_of(dataset: Any) -> str:
    return getattr(dataset, "reported_as", type(dataset).__name__)


def _first_batch(run: Run) -> Any:
    """One micro-batch, which every rank reads under the same seed. Warns if their copies differ."""
    args = run.args
    digest = hashlib.sha256()

    def add_to_digest(tensor: Tensor) -> Tensor:
        values = tensor.to_dense().flatten().clone(memory_format=torch.contiguous_format)
        digest.update(values.view(torch.uint8).numpy(force=True).data)
        return tensor

    seed_everything(run.device, args.seed)
    shard = next(shards(len(run._dataset), range(1), run.job._replace(rank=0), args))
    part = _split(shard, args)[0]
    # Let --workers read it. If the data set opened a file in this process, the loader workers that
    # are forked later would share its position in that file, and read each other's samples.
    (batch,) = load(run._dataset, [part], run.device, args.workers)
    _map(add_to_digest, batch)
    digests = {theirs for read, theirs in gather((part, digest.digest())) if read == part}
    if len(digests) > 1 and run.job.rank == 0:
        warn(
            "the ranks read different samples for the same index. The likely cause is a set or a"
            " folder listing that load_datasets has not sorted."
        )
    return _move(batch, run.device)


def _split(indices: list[int], args: argparse.Namespace) -> list[list[int]]:
    """Even parts of at most --micro-batch-size."""
    parts = math.ceil(len(indices) / (getattr(args, "micro_batch_size", None) or args.batch_size))
    return [indices[part::parts] for part in range(parts)]


def _move(batch: Any, device: torch.device) -> Any:
    def move(value: Any) -> Any:
        try:
            moved = value.to(device, non_blocking=True)
        except TypeError:  # a .to() of your own need not take non_blocking, or return anything
            moved = value.to(device)
        return value if moved is None else moved

    return _map(move, batch, _has_to)


def _has_to(value: object) -> bool:
    try:
        return callable(value.to)  # type: ignore[attr-defined]
    except Exception:  # a dict whose keys are attributes too raises KeyError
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


def load(
    dataset: Any, indices: Iterable[list[int]], device: torch.device, workers: int
) -> Iterator[Any]:
    linux = sys.platform == "linux"
    pin = device.type == "cuda"
    loader = DataLoader(
        dataset,
        batch_sampler=indices,
        num_workers=workers,
        pin_memory=pin,
        collate_fn=_collate_for_pinning if pin else collate,
        worker_init_fn=shield_loader if linux else None,
        # Forked workers cope with lambdas in transforms, and loaders don't touch CUDA.
        multiprocessing_context="fork" if workers and linux else None,
    )
    return iter(loader)


def _stack(samples: Any) -> Any:
    """A data set's __getitems__ may give a whole batch at once, as a named tuple."""
    return samples if hasattr(samples, "_fields") else default_collate(samples)


def _collate_for_pinning(samples: Any) -> Any:
    """An expanded tensor, which has a stride of 0, can't be pinned."""
    return _map(
        lambda x: x.contiguous() if x.layout == torch.strided and 0 in x.stride() else x,
        collate(samples),
    )


def shield_loader(_: int) -> None:
    """Slurm sends SIGTERM to loader workers too, and their death would abort the save.

    So a worker ends only when its own rank sends the signal, or has died.
    """
    rank_pid = os.getppid()

    def watch() -> None:
        while os.getppid() == rank_pid:
            received = signal.sigtimedwait([signal.SIGTERM], 1)
            if received and received.si_pid == rank_pid:
                break
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=watch, daemon=True).start()


def seed_everything(device: torch.device, *key: int) -> None:
    seed = np.random.SeedSequence(key).generate_state(1).item()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is too slow for every step
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


# ---- Checkpoints ---------------------------------------------------------------------------------

CHECKPOINT_FORMAT = 1


def resume(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    recipe: dict,
    job: Job,
    path: Path,
    extras: dict | None = None,  # is updated with those that were saved
) -> int:
    """Load the checkpoint if there is one, and return the steps done."""
    step = 0
    checksums = None
    advice = "Move it away, or give another --checkpoint."
    with together():
        if os.path.exists(path):
            try:
                with zipfile.ZipFile(path) as archive:
                    if member := archive.testzip():  # torch.load doesn't check the sums
                        raise ValueError(f"{member} is corrupt")
                    checksums = [entry.CRC for entry in archive.infolist()]
                saved = torch.load(path, map_location="cpu", weights_only=True)
                if saved["format"] != CHECKPOINT_FORMAT:
                    raise ValueError(f"it has format {saved['format']}, not {CHECKPOINT_FORMAT}")
                for key, value in recipe.items():
                    if saved["recipe"][key] != value:
                        advice = f"To train on, give --init-from {path} and another --checkpoint."
                        raise ValueError(
                            f"it was made with {key}={saved['recipe'][key]}, not {value}"
                        )
                model.load_state_dict(saved["model"])
                optimizer.load_state_dict(saved["optimizer"])
                step = saved["step"]
                if extras is not None:
                    extras.update(saved.get("extras", {}))
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise Stop(f"cannot resume from {path} ({cause}). {advice}") from None
        elif job.rank == 0:  # find out now, and not after hours, whether saving will work
            write_file(Path(f"{os.path.realpath(path)}.probe"), b"").unlink()
    if any(theirs != checksums for theirs in gather(checksums)):
        advice = "Use a shared folder, or copy rank 0's to all."
        raise Stop(f"the ranks see different checkpoints at {path}. {advice}")
    if step and job.rank == 0:
        emit("resume", step=step)
    return step


def _load_others(others: dict[str, Any], saved: dict[str, Any], job: Job, path: Path) -> None:
    if job.rank == 0:
        for name in sorted(others.keys() - saved.keys()):
            warn(f"{path} has no {name}, which therefore starts anew.")
        for name in sorted(saved.keys() - others.keys()):
            warn(f"run.resume was not given the {name} of {path}, so the next save drops it.")
    for name in sorted(others.keys() & saved.keys()):
        try:
            others[name].load_state_dict(saved[name])
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise Stop(f"cannot resume {name} from {path} ({cause}). Build it as before.") from None


def _load_weights(model: nn.Module, path: Path) -> None:
    """From one of our checkpoints, or from a plain state dict."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        model.load_state_dict(saved["model"] if "recipe" in saved else saved)
    except Exception as error:
        raise Stop(f"cannot use --init-from {path} ({type(error).__name__}: {error}).") from None


def save(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    recipe: dict,
    step: int,
    job: Job,
    path: Path,
    extras: dict | None = None,
) -> None:
    with together():  # a rank that left early would make the launcher kill rank 0 while it saves
        if job.rank == 0:
            state = {
                "format": CHECKPOINT_FORMAT,
                "recipe": recipe,
                "step": step,
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "extras": extras or {},
            }
            # A resume runs no pickled code, so it could not load NumPy's scalars.
            state = _map(np.generic.item, state, lambda value: isinstance(value, np.generic))
            if unsafe := _unloadable([state["optimizer"], state["extras"]]):
                raise Stop(
                    f"not saved to {path}: a resume could not load {unsafe}. Keep to tensors and"
                    " plain values in run.state, and in the state of all that run.resume is given."
                )
            if unsafe := _unloadable([state["model"], recipe]):
                _warn_once(
                    f"{path} holds {unsafe}. A resume can load it only if you give that to"
                    " torch.serialization.add_safe_globals, at the top of your script."
                )
            with _replacing(path) as file:
                torch.save(state, file)


def _unloadable(nest: Any) -> list[str]:
    """The classes in it that torch.load refuses with weights_only=True."""
    without_tensors = _map(lambda _: None, nest, lambda value: type(value) is Tensor)
    file = BytesIO()
    torch.save(without_tensors, file)
    file.seek(0)
    return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))


@functools.cache
def _warn_once(text: str) -> None:
    warn(text)


def write_file(path: Path, data: bytes, tag: str = "") -> Path:
    with _replacing(path, tag) as file:
        file.write(data)
    return path


@contextmanager
def _replacing(path: Path, tag: str = "") -> Iterator[IO[bytes]]:
    """Whenever the process dies, `path` is whole. Writers that may overlap need different tags."""
    path = Path(path).resolve()  # replace what a symbolic link points to, not the link
    temporary = path.with_name(f".{path.name}{tag}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file)
        temporary.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save hides an OSError behind a RuntimeError
        advice = "Choose a writable folder with free space."
        cause = error.__context__ or error
        raise Stop(f"cannot write to {path.parent} ({cause}). {advice}") from None
    finally:
        with suppress(OSError):
            temporary.unlink()


# ---- One rank ------------------------------------------------------------------------------------


def worker(job: Job, url: str, args: argparse.Namespace) -> None:
    """One rank, however it was launched."""
    functions = vars(args).pop("_functions", {})  # those that were given to main()
    your_worker = functions.pop("worker", None)
    globals().update(functions)
    if your_worker:
        return your_worker(job, url, args)
    device = _prepare_device(job, args)
    backend = connect(job, url, device, args.timeout)
    size = job.world_size
    if job.rank == 0:
        emit("start", launcher=job.launcher, backend=backend, world_size=size, device=device.type)
    faulthandler.dump_traceback_later(args.timeout, file=2)  # shows where a slow start is stuck
    report: dict = {"test_samples": None}  # so that it comes before the metrics
    try:
        train_set, test_set = load_in_turn(job, args)
        seed_everything(device, args.seed)
        model = build_model(args=args) if _takes_flags(build_model, args) else build_model()
        steps, speed = train(model.to(device), train_set, job, device, args, test_set, report)
        _Run.end_latest()
    except Stop as stop:
        if job.local_rank == 0:
            sys.stderr.write(f"error: {stop}\n")
        gather(None)  # torchrun kills the other ranks once one exits, so let all print first
        dist.destroy_process_group()
        sys.exit(1)
    dist.destroy_process_group()
    if job.rank == 0:
        report |= {"test_samples": len(test_set), "samples_per_s": round(speed)}
        emit("done", dataset=name_of(train_set), world_size=size, steps=steps, **report)


def _takes_flags(build: Callable, args: argparse.Namespace) -> bool:
    """Not if it has *args, or an `args` with a value of its own, as partial(make, args=config)."""
    named = inspect.signature(build).parameters.get("args")
    if not named or named.kind not in (named.POSITIONAL_OR_KEYWORD, named.KEYWORD_ONLY):
        return False
    if isinstance(build, partial) and "args" in build.keywords:
        return False
    # A default may only stand in for the flags: None, a Namespace with some, or nothing but flags.
    names = {name for name in dir(named.default) if not name.startswith("_")}
    if isinstance(named.default, argparse.Namespace) and names & vars(args).keys():
        return True
    return names <= vars(args).keys()


def _prepare_device(job: Job, args: argparse.Namespace) -> torch.device:
    threading.Thread(target=exit_with_parent, daemon=True).start()
    # KeyboardInterrupt can't end a collective, and mp.spawn takes it for success.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gpus = own_gpus(job, args.device)
    device = torch.device(f"cuda:{gpus[0]}" if gpus else "cpu")
    if gpus:
        torch.cuda.set_device(device)  # first, or every rank also takes memory on GPU 0
        if args.bf16 and not torch.cuda.is_bf16_supported(including_emulation=False):
            sys.exit(f"error: {torch.cuda.get_device_name()} has no bfloat16. Leave out --bf16.")
    else:
        # With no core to spare, a gloo thread that wakes up pushes aside the one whose lock it
        # needs, and every exchange is slow. Under this Linux policy, it waits for its turn.
        with suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if len(gpus) > 1 and job.local_rank == 0:
        warn(
            f"{torch.cuda.device_count()} GPUs are visible, and some stay idle."
            " Start one rank per GPU."
        )
    share_cores(job)
    # The first optimizer imports modules that hold on to the process group, if there is one by
    # then. Its threads would outlive the interpreter, and now and then abort a finished run.
    torch.optim.SGD([torch.zeros(1)])
    gc.freeze()  # or Python spends up to a second at exit on collecting torch's modules
    return device


# ---- Launching: the same in every script that has it ---------------------------------------------


def find_job() -> Job:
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
        return Job(
            launcher,
            rank=int(env["RANK"]),
            world_size=int(env["WORLD_SIZE"]),
            local_rank=int(env.get("LOCAL_RANK", 0)),
            local_size=int(env.get("LOCAL_WORLD_SIZE", 1)),
            gpus_bound=bound and launcher == "srun",
        )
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


def own_gpus(job: Job, wanted: str) -> range:
    """The indices of this process's share of the visible GPUs; empty for the CPU."""
    count = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if count == 0:
        assigned = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        advice = f"Check nvidia-smi, and that torch {torch.__version__} suits the CUDA driver"
        if wanted == "cuda":
            sys.exit(f"error: --device cuda, but torch sees 0 GPUs. {advice}, or use --device cpu.")
        if wanted == "auto" and assigned not in ("", "-1") and job.local_rank == 0:
            warn(
                f"GPUs {assigned} are assigned, but torch cannot use them: using the CPU. {advice}."
            )
        return range(0)
    if job.gpus_bound:
        return range(count)
    if job.local_rank >= count:  # wrapping around would put two ranks on a GPU, which NCCL rejects
        ranks = max(job.local_size, job.local_rank + 1)
        advice = f"Start at most {count}, or use --device cpu."
        sys.exit(f"error: {ranks} ranks on this node but {count} GPU(s). {advice}")
    return range(job.local_rank, count, job.local_size)


def share_cores(job: Job, processes: int = 1) -> None:
    """Each process would otherwise start a thread per core, and they would fight over them."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    granted = int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) if job.launcher == "srun" else 0
    cores = min(cores, granted) or cores // job.local_size
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(cores // processes or 1)


def exit_with_parent() -> None:
    """A launcher that gets SIGKILL cannot clean up, so its children watch it."""
    if parent := mp.parent_process():
        parent.join()
        os._exit(1)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        torchrun = os.getppid()
        while os.getppid() == torchrun:
            time.sleep(0.5)
        os._exit(1)


def warn(text: str) -> None:
    sys.stderr.write(f"warning: {text}\n")


def emit(*words: str, **fields: object) -> None:
    """One write per line, so that the lines of several processes don't interleave."""
    pairs = [f"{key}={value}" for key, value in fields.items()]
    sys.stdout.write(" ".join([*words, *pairs]) + "\n")
    sys.stdout.flush()


def rendezvous_url(job: Job) -> str:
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
            sys.exit(
                f"error: cannot determine the first node's address ({error}). Set MASTER_ADDR."
            )
        # A node's Slurm name need not resolve. Its NodeAddr does, but some sites hide it.
        address = node.split("NodeAddr=")[1].split()[0] if "NodeAddr=" in node else name
    port = env.get("MASTER_PORT")
    if not port:
        # All tasks must arrive at one port, which other jobs and steps on the node don't use. The
        # kernel gives those from 32768 on to any connection, so stay below.
        port = str(20000 + (int(env["SLURM_JOB_ID"]) * 97 + int(env["SLURM_STEP_ID"])) % 12000)
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def connect(job: Job, url: str, device: torch.device, timeout: float) -> str:
    """Join the process group and prove that it works. Returns the device's back end."""
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    stage = "rendezvous"
    advice = (
        "that every rank started, that MASTER_ADDR is reachable, that MASTER_PORT is free,"
        " and GLOO_SOCKET_IFNAME"
    )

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
            advice = (
                "the output with NCCL_DEBUG=INFO, whether NCCL_P2P_DISABLE=1 or"
                " NCCL_NVLS_ENABLE=0 helps, and NCCL_SOCKET_IFNAME"
            )
        probe = torch.ones(1, device=device)
        dist.all_reduce(probe)
        probe.item()  # NCCL only queued the work
    except Exception as error:
        give_up(error)
    timer.cancel()
    return backend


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
    import fcntl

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


def gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def spawned(rank: int, world_size: int, url: str, args: argparse.Namespace) -> None:
    """mp.spawn passes the rank first, then the members of its `args`."""
    worker(Job("spawn", rank, world_size, rank, world_size), url, args)


def launch(job: Job, args: argparse.Namespace) -> None:
    """Be the rank that a launcher started or, without one, start the ranks."""
    if job.launcher != "python":
        return worker(job, rendezvous_url(job), args)
    gc.freeze()  # or Python spends up to a second at exit on collecting torch's modules
    with tempfile.TemporaryDirectory() as folder:
        url = f"file://{folder}/store"  # the ranks meet in a file, so no port can be taken
        ranks = mp.spawn(spawned, (job.world_size, url, args), job.world_size, join=False)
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


def plan_job(nprocs: int | None, wanted: str) -> Job:
    """The launcher's job or, under plain python, the one to spawn."""
    job = find_job()
    if job.launcher != "python":
        if nprocs:
            advice = f"Leave it out: {job.launcher} sets the number of ranks."
            sys.exit(f"error: --nprocs is for plain python. {advice}")
        return job
    gpus = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    nprocs = nprocs or gpus or 2
    if gpus or wanted == "cuda":
        own_gpus(Job(local_rank=nprocs - 1), wanted)  # refuse now if the last rank would have none
    return Job(world_size=nprocs)


# ---- Arguments -----------------------------------------------------------------------------------


def at_least(minimum: float, kind: type = int, below: float = 2**31) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not minimum <= kind(text) < below:
            limits = f"at least {minimum} and below {below}"
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")
        return kind(text)

    return number


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        parents=[FLAGS],
    )
    add = parser.add_argument
    add(
        "--dataset",
        choices=["auto", "mnist", "synthetic"],
        default="auto",
        help="auto: MNIST if it comes within 20 s",
    )
    add("--data-dir", type=Path, default="./data", help="where the data is; the demo: MNIST/raw")
    add("--workers", type=at_least(0), default=0, help="loader processes per rank")
    add("--batch-size", type=at_least(1), default=128, help="samples per step, over all ranks")
    add("--micro-batch-size", type=at_least(1), help="most samples in a rank's model at once")
    add("--epochs", type=at_least(1), default=1, help="passes, without a last partial batch")
    add("--lr", type=at_least(1e-12, float), default=0.01, help="peak learning rate")
    add(
        "--checkpoint",
        type=Path,
        help="file to save to and resume from; all ranks must see it, and no other job may use it",
    )
    add("--checkpoint-every", type=at_least(1), default=100, help="steps between saves")
    add("--init-from", type=Path, help="checkpoint or state dict whose weights to start from")
    add("--compile", action="store_true", help="use torch.compile")
    add("--bf16", action="store_true", help="train, but not test, under bfloat16 autocast")
    add("--nprocs", type=at_least(1), help="ranks under plain python; unset: one per GPU, or 2")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto: GPUs if any")
    add("--seed", type=at_least(0), default=0, help="for the weights, the order and all else")
    add(
        "--timeout",
        type=at_least(1, float),
        default=300,
        help="seconds that loading, a step or a save may take before a rank counts as stuck",
    )
    add("--local-rank", "--local_rank", help=argparse.SUPPRESS)  # from torch.distributed.launch
    return parser.parse_args()


def main(**functions: Callable) -> None:
    """Takes your own version of any function of parts 1 and 2, or of `worker`, by its name.

    They replace the script's. So if yours calls the one that it replaces, get that one first, with
    `from ddp_mnist import fit as scripts_fit`. Only `worker` may simply call ddp_mnist.worker.
    """
    task = ["build_model", "load_datasets", "collate", "compute_metrics", "build_optimizer"]
    names = [*task, "lr_factor", "fit", "shards", "worker"]
    if unknown := sorted(functions.keys() - names):
        raise TypeError(f"main() takes no {', '.join(unknown)}. It takes {', '.join(names)}.")
    args = parse_args()
    job = plan_job(args.nprocs, args.device)
    if args.batch_size < job.world_size:
        sys.exit(f"error: --batch-size is global, and must be at least the {job.world_size} ranks.")
    if functions:
        args._functions = functions  # a spawned rank is a new process, and gets nothing but `args`
    if job.launcher == "python":
        try:
            pickle.dumps(functions)
        except Exception as error:
            sys.exit(f"error: {error}. Give main() functions from a file's top level, no lambdas.")
    launch(job, args)


# ---- For programs whose own `train` has the loop of release f72c489 ------------------------------

# They also import _ModelWithLoss, _warm_up and _first_batch, so keep those as they are.


class _Run(Run):
    latest: "_Run | None" = None
    start = property(lambda run: run._resumed_at)
    training_seconds = property(lambda run: run._seconds)

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        dataset: Any,
        test_set: Any,
        job: Job,
        device: torch.device,
        args: argparse.Namespace,
        report: dict[str, str] | None,
    ) -> None:
        super().__init__(model, dataset, job, device, args, test_set, report)
        self.resume(optimizer)
        _Run.latest = self

    def after_step(self, loss: Tensor) -> None:
        """Later lines of the step may count on its checkpoint, so this doesn't wait for its end."""
        if self._current:
            self._check_and_save(self._current, left=False)

    @classmethod
    def end_latest(cls) -> None:
        """What our `train` does after `fit`, for a `train` that has replaced it."""
        run, cls.latest = cls.latest, None
        if run:
            run._end_step(left=True)
            run._close()


def _accumulate_gradients(ddp: DistributedDataParallel, run: Run) -> Tensor:
    return run.backward(ddp)


# ==== The demo's data: delete this section once load_datasets is yours ============================


class Batch(NamedTuple):
    inputs: Tensor
    labels: Tensor


class Digits(Dataset):
    def __init__(self, name: str, images: np.ndarray, labels: np.ndarray) -> None:
        self.name = self.reported_as = name
        self.images = torch.tensor(images)[:, None]
        self.labels = torch.tensor(labels).long()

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
    from torchvision.datasets import MNIST  # slow to import, so only where it is needed

    # The other ranks are waiting, so give up on a download well before they give up on us.
    patience = min(args.timeout / 2, 20 if args.dataset == "auto" else math.inf)
    deadline = time.monotonic() + patience
    folder = args.data_dir / "MNIST/raw"
    try:
        arrays = [
            read_mnist(folder / name, md5, MNIST.mirrors, deadline) for name, md5 in MNIST.resources
        ]
    except Stop as stop:
        if args.dataset == "auto":
            raise _NoMnist(str(stop)) from None
        raise
    return Digits("mnist", *arrays[:2]), Digits("mnist", *arrays[2:])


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


def read_mnist(archive: Path, md5: str, mirrors: list[str], deadline: float) -> np.ndarray:
    """One of the four files, from the first source that has it whole: unpacked, packed, online."""

    def parse(raw: bytes) -> np.ndarray:
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes).reshape(shape)

    for path, unpack in (archive.with_suffix(""), bytes), (archive, gzip.decompress):
        try:
            return parse(unpack(path.read_bytes()))
        except FileNotFoundError:
            pass
        except Exception as error:
            warn(f"ignoring {path}, which is truncated or unreadable ({error}).")
    problem = "there is no mirror"
    for mirror in mirrors:  # torchvision's own downloader has no timeout
        url, data = mirror + archive.name, b""
        try:
            timeout = min(10, max(1, deadline - time.monotonic()))
            with urllib.request.urlopen(url, timeout=timeout) as response:
                while time.monotonic() < deadline and (chunk := response.read1(1 << 20)):
                    data += chunk
            if hashlib.md5(data, usedforsecurity=False).hexdigest() == md5:
                write_file(archive, data, tag=uuid.uuid4().hex)
                return parse(gzip.decompress(data))
            problem = f"{url}: incomplete or too slow"
        except Exception as error:
            problem = f"{url}: {error}"
    advice = f"Put MNIST's four archives in {archive.parent}."
    raise Stop(f"cannot get {archive.name} ({problem}). {advice}")


# ==== End of the demo's data ======================================================================

if __name__ == "__main__":
    main()
