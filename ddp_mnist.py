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
your task draws noise or couples a batch's samples: see compute_metrics. SIGTERM saves and stops. A
resume is exact on deterministic kernels, but doesn't compare --bf16, --micro-batch-size or ranks.

Part 1 is your task, and part 2 the loop: edit those. Part 3 is the machinery, and opens with Run.
The demo's data comes last, and can be deleted. Or leave this file alone, and in one of your own
call ddp_mnist.main(build_model=build_model, fit=fit), under `if __name__ == "__main__"`.
"""

import argparse
import copy
import faulthandler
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
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache, partial
from io import BytesIO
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

# Your flags go here, and arrive in `args`. Unlike the script's own, they are not compared between
# ranks or on a resume, so a changed one goes unnoticed. FLAGS.set_defaults works for both kinds.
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

    Augment with torch's, NumPy's or Python's global generator. A data set's own generator is not
    seeded: the ranks would draw alike, and a resume would draw anew.
    """
    return _load_digits(args)


def collate(batch: Any) -> Any:
    """Make one batch of a list of samples: tuples, lists and dicts of anything. Pad them here."""
    return batch if hasattr(batch, "_fields") else default_collate(batch)  # Digits gives a batch


def compute_metrics(model: nn.Module, batch: Any) -> dict[str, Tensor]:
    """One value per item, where an item is a sample, a token or a pixel. "loss" is trained on.

    Whatever in the batch has a .to() is on the device. Each key is averaged for you, and printed
    as test_<key>. So divide by nothing, and leave out padding with `values[mask]`. A scalar counts
    once for each sample of its batch, even if collate dropped some, so an exact mean needs a value
    per item. For F1 or AUROC, return predictions and labels too, and give run.test `keep=`.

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
        # To unfreeze what build_model froze, do so here under `if epoch >= N and <still frozen>`,
        # and wrap in DDP again. Not `== N`: a resume skips the earlier epochs.
        # If you change the data set here, as by set_epoch, loader workers won't see it unless
        # you call run.steps(epoch, new_workers=True).
        for step in run.steps(epoch):  # seeds each step; saves and stops between steps
            loss = run.backward(ddp)  # noqa: F841
            # The gradients and `loss` are now means over all ranks' items. Clip here, and with a
            # GradScaler only after scaler.unscale_(optimizer), or you clip scaled gradients.
            # A scheduler replaces these two lines, which would overrule it.
            for group, peak in zip(optimizer.param_groups, peak_lrs, strict=True):
                group["lr"] = peak * float(lr_factor(step, run.total))
            optimizer.step()
            # Log here; only float(loss) waits for the device. Step a scheduler, update an EMA, or
            # call run.test every N steps. To stop at a cap or early, `return` here, and make the
            # same check after run.resume, or a rerun trains on.

        metrics = run.test(epoch)  # noqa: F841
        # Keep a best model here, with run.save_weights and a score in run.state, or `break`.
        # A resume may run these lines again with no step before them, so `step` and `loss` may be
        # undefined here: use run.step. It also redoes the steps since the last save, so replace
        # files whole: one that you append to would get some lines twice.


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
        recipe = _agree_on_recipe(dataset, test_set, args)
        _prepare_model(model, args)

        self.model = model
        self.args = args
        self.job = job
        self.device = device
        self.state: dict[Any, Any] = {}  # yours, and saved. A resume puts its tensors on the CPU
        self.model_with_loss = _ModelWithLoss(self)  # to wrap in DDP; it calls compute_metrics
        self._dataset = dataset
        self._test_set = test_set
        self._report = {} if report is None else report

        self.step = 0  # the step under way or last done, counting from 1
        self._resumed_at = 0
        self._per_epoch = len(dataset) // args.batch_size
        self.total = args.epochs * self._per_epoch
        self._upcoming: Iterator[_Step] | None = None
        self._current: _Step | None = None  # a step that has begun, and has not been ended

        self._checkpoint = _Checkpoint(recipe, job, args)
        self._losses = _Losses(after=0)
        self._sigterm = _Sigterm()
        self._progress = _Progress(timeout=getattr(args, "timeout", 300))
        _warn_once.cache_clear()

    def resume(self, optimizer: Optimizer, **others: Any) -> None:
        """Load --checkpoint, if it exists. From now on, save the optimizer and `others` in it.

        Those need state_dict and load_state_dict: schedulers, more optimizers, an EMA, a scaler.
        They and run.state are saved from rank 0 alone, so every rank resumes with rank 0's.
        """
        self.step, extras = self._checkpoint.load(self.model, optimizer, others)
        self._resumed_at = self.step
        self.state.update(extras.get("state", {}))
        sums = Counter[str](extras.get("sums", {}))
        self._losses = _Losses(self.step - sums["steps"], float(sums["loss"]), int(sums["items"]))

    def epochs(self) -> Iterator[int]:
        """From 1, or from the epoch of the last step done, whose end may not have run yet."""
        self._end_left_step()
        self._open()
        try:
            for epoch in range(math.ceil(self.step / self._per_epoch) or 1, self.args.epochs + 1):
                self._seed(epoch, 2)  # so that an epoch's first lines draw the same in a resume
                yield epoch
                self._end_left_step()
        finally:
            self._close(step_is_unsaved=self._current is not None)

    def steps(self, epoch: int, *, new_workers: bool = False) -> Iterator[int]:
        """The steps up to that epoch's end. Each is checked and saved when your lines have ended.

        After `break` or `return`, the step is saved by the next test or epoch, or when fit returns,
        unless you change the weights before that. The next steps() or a rerun goes on from there.
        A rerun does so in that step's own epoch, so don't shorten epochs with `break`.
        A step that you leave with no batch read and no optimizer stepped was not done, so the one
        before it is saved. A rerun runs its first lines again. Raising Stop gives up with no save.
        `break` is not seen while a variable holds this iterator, as `bar = tqdm(...)` does.

        With new_workers, loader workers see the data set as it is now. Keep its length the same.
        """
        self._end_left_step()
        upcoming = self._open() if new_workers or not self._upcoming else self._upcoming
        with register_optimizer_step_post_hook(self._note_optimizer_step):
            while self.step < min(epoch * self._per_epoch, self.total):
                if self.step % self._per_epoch == 0:
                    self._losses = _Losses(after=self.step)
                self.step += 1
                self._progress.note(self.step)
                self._progress.count_time(True)
                self._seed(self.step)  # so no random state needs saving
                step = self._current = next(upcoming)
                try:
                    yield self.step
                    if ended := self._take_step():
                        self._check_and_save(ended)
                finally:
                    self._progress.count_time(False)
                    # `break`, `return` and an exception all look alike here. So don't save: if one
                    # rank has raised, it would wait for the others for ever.
                    if self._current is step:
                        step.sums_when_left = [p.detach().sum() for p in _plain_weights(self.model)]
        self._seed(self.step, 1)  # so that an epoch's last lines draw the same in a resume

    def backward(self, ddp: DistributedDataParallel, scaler: Any = None) -> Tensor:
        """Replace the gradients by those of this step's mean loss, and return that loss.

        The first call runs one extra forward pass, and undoes only what that did to buffers.
        For fp16, use torch.autocast in compute_metrics. Give a torch.GradScaler here and to
        `resume`, and replace optimizer.step() by scaler.step(optimizer) and scaler.update(). An
        overflow goes unreported, even if it skips every step or leaves NaN in BatchNorm.
        """
        self._step_under_way().scaler = scaler
        return _accumulate_gradients(ddp, self)

    def micro_batches(self) -> Iterator[Any]:
        """This rank's part of this step's batch, on the device. A second call reads it anew.

        It is for a step of your own making, in place of `backward`. tests/recipes/gan.py has one,
        with the scaling of the loss, and the throwaway pass that an exact resume needs.
        """
        step = self._step_under_way()
        batches = step.unread
        if step.was_read:
            batches = load(self._dataset, step.parts, self.device, self.args.workers)
        step.was_read = step.is_done = True
        for batch in batches:
            yield _move(batch, self.device)

    def first_batch(self) -> Any:
        """One micro-batch on the device, for a warm-up or a compile. It uses up no step's batch."""
        with self._progress.aside(self.device):
            return _first_batch(self)

    def test(
        self, epoch: int, keep: Container[str] = (), *, model: Any = None, dataset: Any = None
    ) -> dict[str, Any]:
        """For each key of compute_metrics, its mean; or, if in `keep`, every value, in order.

        Call it anywhere in the loop. It prints a line, which at an epoch's end has backward's loss.
        By default it tests run.model on the test set. For an EMA, give model=ema.module.
        """
        model = self.model if model is None else model
        dataset = self._test_set if dataset is None else dataset
        in_a_step = self._current is not None and self._current.sums_when_left is None
        if not in_a_step:
            self._end_left_step()

        def keep_going() -> bool:
            self._progress.note(self.step)
            return in_a_step or not self._sigterm.came_here  # a resume would not redo a step's test

        with self._progress.aside(self.device) if in_a_step else nullcontext():
            self._seed(self.step)
            metrics = _test(model, dataset, self.job, self.device, self.args, keep, keep_going)
        self._sigterm.agree()
        if not in_a_step:
            self._stop_if_agreed()
        results = {
            f"test_{key}": format(mean, ".4f" if key == "accuracy" else ".7g")
            for key, mean in metrics.items()
            if key not in keep
        }
        self._report.update(results)
        if "test_samples" in self._report:
            self._report["test_samples"] = str(len(dataset))
        # After a `break`, or from a checkpoint without sums, they lack some of the epoch's steps.
        losses = self._losses
        if not in_a_step and self.step - losses.after == self._per_epoch and losses.items:
            results = {"loss": f"{losses.total / losses.items:.6f}"} | results
        if self.job.rank == 0:
            self._progress.bar.clear()
            emit(epoch=epoch, step=self.step, **results)
        return metrics

    def save_weights(self, path: Path | str) -> None:
        """Call it on every rank. Rank 0 writes the plain state dict, whole or not at all."""
        with together():
            if self.job.rank == 0:
                with _replacing(Path(path)) as file:
                    torch.save(self.model.state_dict(), file)

    def _open(self) -> Iterator["_Step"]:
        if self.args.checkpoint and self._checkpoint.optimizer is None:
            raise Stop("--checkpoint needs a call of run.resume(optimizer) before the loop.")
        self._upcoming = None  # first, or the old loader workers would take memory beside the new
        self._seed(self.step)  # get_worker_info().seed is drawn from it
        steps = range(self.step, self.total)
        self._upcoming = _load_steps(self._dataset, steps, self.job, self.device, self.args)
        self._sigterm.catch()
        self._progress.open(steps, self.job)
        return self._upcoming

    def _close(self, step_is_unsaved: bool = False) -> None:
        self._upcoming = None
        self._progress.close()
        if not step_is_unsaved:
            self._sigterm.release()

    def _step_under_way(self) -> "_Step":
        if self._current is None or self._current.sums_when_left is not None:
            raise Stop("a batch exists only in `for step in run.steps(epoch)`. See first_batch.")
        return self._current

    def _take_step(self) -> "_Step | None":
        step, self._current = self._current, None
        for _ in step.unread if step else ():  # or the next step would get this one's batch
            pass
        return step

    def _check_and_save(self, step: "_Step") -> None:
        if step.loss is None:  # otherwise the ranks have told each other in `backward`
            self._sigterm.agree()
        # Save at an epoch's end before its last lines, so that a kill in a test loses no step.
        must_save = self.step % self._per_epoch == 0 or self._sigterm.is_agreed
        is_due = must_save or (self.args.checkpoint and self.step % self.args.checkpoint_every == 0)
        if is_due or self.step % 50 == 0:  # not at every step: a check waits for the device
            _check_weights(self.model, self._losses, self.step)
            self._progress.bar.set_postfix(loss=float(step.loss or 0), refresh=False)
        if is_due:
            self._checkpoint.save(self.model, self.step, self.state, self._losses)
        self._stop_if_agreed()

    def _end_left_step(self) -> None:
        """Without --checkpoint this waits for no rank, since one may have work of its own."""
        if step := self._take_step():
            if self.args.checkpoint and step.loss is None:
                self._sigterm.agree()
            self._checkpoint.save_left_step(self.model, step, self.state, self._losses)
            self._stop_if_agreed()

    def _stop_if_agreed(self) -> None:
        if self._sigterm.is_agreed:
            path = self.args.checkpoint
            outcome = f"Rerun to resume from {path}" if path else "No --checkpoint was given"
            raise Stop(f"stopped by SIGTERM at step {self.step} of {self.total}. {outcome}.")

    def _note_optimizer_step(self, *_: object) -> None:
        if step := self._current:
            step.is_done = True
            if step.loss is not None and not step.scaler:  # a GradScaler skips bad steps itself
                self._losses.trained_on += step.loss

    def _seed(self, *key: int) -> None:
        seed_everything(self.device, self.args.seed, self.job.rank, *key)


@dataclass
class _Step:
    number: int
    parts: list[list[int]]  # the indices of each of this rank's micro-batches
    unread: Iterator[Any]  # read only when needed, so that they draw their noise in one order
    was_read: bool = False
    is_done: bool = False  # its batch was read, or an optimizer stepped
    scaler: Any = None
    loss: Tensor | None = None
    sums_when_left: list[Tensor] | None = None  # of each weight, at a `break` or `return`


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
        run._end_left_step()
    finally:
        run._close()
    return run.step, (run.step - run._resumed_at) * args.batch_size / run._progress.seconds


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
    for stop_of_a_rank in filter(None, gather(stop)):
        raise stop_of_a_rank


def _agree_on_recipe(dataset: Any, test_set: Any, args: argparse.Namespace) -> dict[str, Any]:
    """A checkpoint's `recipe` is what a resume must have in common with the run that saved it."""
    if isinstance(dataset, IterableDataset) or isinstance(test_set, IterableDataset):
        raise Stop("an IterableDataset can't be split or resumed. Give a map-style Dataset.")
    samples = len(dataset)
    recipe = {"dataset": name_of(dataset), "samples": samples}
    recipe |= {key: getattr(args, key) for key in ("seed", "batch_size", "epochs", "lr")}
    saving = args.checkpoint_every if args.checkpoint else None
    first, *others = gather({"test_samples": len(test_set), "checkpoint_every": saving} | recipe)
    for (rank, theirs), key in itertools.product(enumerate(others, 1), first):
        if theirs[key] != first[key]:
            both = f"{key}={first[key]} on rank 0, but {key}={theirs[key]} on rank {rank}"
            raise Stop(f"the ranks disagree: {both}. Give all the same flags and data.")
    if args.batch_size > samples:
        raise Stop(f"--batch-size {args.batch_size} is more than the {samples} training samples.")
    return recipe


def _prepare_model(model: nn.Module, args: argparse.Namespace) -> None:
    """Load --init-from and set the modes before the loop can copy the model, as for an EMA."""
    will_resume = args.checkpoint and os.path.exists(args.checkpoint)
    with together():
        if (path := getattr(args, "init_from", None)) and not will_resume:
            try:
                saved = torch.load(path, map_location="cpu", weights_only=True)
                model.load_state_dict(saved["model"] if "recipe" in saved else saved)
            except Exception as error:
                raise Stop(f"cannot use --init-from {path} ({error}).") from None
    frozen = [name for name, module in model.named_modules() if not module.training]
    if len(frozen) == len(list(model.modules())):  # pretrained models often arrive so
        model.train()
    elif frozen:
        which = f"{len(frozen)} module(s), from {frozen[0] or 'the model itself'} on"
        _warn_once(f"{which}, stay in eval mode. If not on purpose, call train() in build_model.")
    # torch.compile sets this variable while its threads start g++. Adding one then can move the
    # environment in memory, and g++ fails to start with "Bad address". So add it first.
    os.environ.setdefault("_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR", "")


@cache
def _warn_once(text: str) -> None:
    if dist.get_rank() == 0:
        warn(text)


class _Sigterm:
    """A rank only takes note of the signal, so that all can stop at the same step."""

    came_here = False
    is_agreed = False  # it came to some rank, and all ranks know

    def catch(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "came_here", True))
        with suppress(AttributeError):  # a forked helper would inherit that handler
            os.register_at_fork(
                after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL)
            )

    def agree(self) -> None:
        self.is_agreed = any(gather(self.came_here))

    def release(self) -> None:
        # Slurm sends SIGTERM twice, and the second must not end us before we have said why we stop.
        if not self.came_here:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


@dataclass
class _Progress:
    """The bar, the clock for --timeout, and the time spent on steps."""

    timeout: float
    bar: tqdm = field(default_factory=lambda: tqdm(disable=True))
    noted_at: float = 0
    seconds: float = 1e-9
    counting_since: float | None = None

    def open(self, steps: range, job: Job) -> None:
        self.bar.close()
        hide = job.rank > 0 or None  # None: show the bar only in a terminal
        self.bar = tqdm(total=steps.stop, initial=steps.start, disable=hide, leave=False)

    def close(self) -> None:
        self.bar.close()
        faulthandler.cancel_dump_traceback_later()

    def note(self, step: int) -> None:
        """A rank that doesn't call this for --timeout prints its stack."""
        if time.time() > self.noted_at + 0.25:  # restarting that clock takes 0.3 ms
            self.noted_at = time.time()
            faulthandler.dump_traceback_later(self.timeout, file=2)
            self.bar.update(step - self.bar.n)

    def count_time(self, from_now_on: bool) -> None:
        now = time.monotonic()
        if self.counting_since is not None:
            self.seconds += now - self.counting_since
        self.counting_since = now if from_now_on else None

    @contextmanager
    def aside(self, device: torch.device) -> Iterator[None]:
        """For work that must neither count as a step's time nor change its noise."""
        was_counting = self.counting_since is not None
        self.count_time(False)
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        self.count_time(was_counting)


# ---- Gradients and losses ------------------------------------------------------------------------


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


def _accumulate_gradients(ddp: DistributedDataParallel, run: Run) -> Tensor:
    step = run._step_under_way()
    if "warm_weights" not in vars(ddp):
        with run._progress.aside(run.device):
            _warm_up(ddp, _first_batch(run))
    weights = vars(ddp)["warm_weights"]  # ddp.zero_grad() would walk the model at every step
    for weight in weights:
        weight.grad = None
    batch_size, ranks = run.args.batch_size, run.job.world_size
    loss_sum: Any = 0
    items = 0
    for part, batch in zip(step.parts, run.micro_batches(), strict=True):
        is_last = part is step.parts[-1]
        with nullcontext() if is_last else ddp.no_sync():  # exchange gradients only once
            loss, count = _sum_and_count(ddp(batch), len(part))
            loss_sum += loss.detach()
            items += count
            if is_last:
                # Tell every rank our sums, in the background. A CPU tensor waits for no GPU, and on
                # gloo, all-to-all takes fewer rounds than all-reduce.
                mine = [items, run._sigterm.came_here, loss_sum.item() if loss_sum.is_cpu else 0]
                for_each_rank = torch.tensor([mine] * ranks, dtype=torch.float64)
                by_rank = torch.empty_like(for_each_rank)
                exchange: Any = dist.all_to_all_single(by_rank, for_each_rank, async_op=True)
            # Every item must weigh the same, so scale the sum, and undo DDP's averaging.
            loss = loss * (ranks / batch_size)
            (loss if step.scaler is None else step.scaler.scale(loss)).backward()
    exchange.wait()
    items, sigterms, cpu_loss = by_rank.sum(0).tolist()
    if loss_sum.is_cpu:
        loss_sum.fill_(cpu_loss)
    else:
        dist.all_reduce(loss_sum)  # only queued, so this waits for no GPU
    if items not in (0, batch_size):  # tokens or pixels: divide by their number
        for weight in weights:
            if weight.grad is not None:
                weight.grad *= batch_size / items
    run._sigterm.is_agreed = sigterms > 0
    step.loss = loss_sum / max(items, 1)
    run._losses.add(loss_sum, int(items))
    return step.loss.clone()


def _sum_and_count(values: Tensor, samples: int) -> tuple[Tensor, int]:
    if values.ndim == 0:
        values = values.expand(samples)
    return values.sum(dtype=torch.float64), values.numel()


def _warm_up(ddp: DistributedDataParallel, batch: Any) -> None:
    """DDP's first backward pass has other rounding errors. Spend it, or a resume is not exact."""
    before = {(name, buffer.shape): buffer.clone() for name, buffer in ddp.named_buffers()}
    ddp(batch).sum().backward()
    for name, buffer in ddp.named_buffers():  # one that has grown is a cache, and stays as it is
        buffer.copy_(before.get((name, buffer.shape), buffer))
    vars(ddp)["warm_weights"] = list(ddp.parameters())


@dataclass
class _Losses:
    """This epoch's sums. They stay on the device, since reading one waits for it."""

    after: int  # they lack the steps up to this one
    total: Any = 0  # of the losses that are finite
    items: Any = 0
    trained_on: Any = 0  # of the losses that an optimizer has used since the last check

    def add(self, total: Tensor, items: int) -> None:
        self.total += total.nan_to_num(0, 0, 0)
        self.items += total.isfinite() * items

    def are_finite_with(self, model: nn.Module) -> bool:
        norm = nn.utils.get_total_norm([p for p in model.parameters() if p.requires_grad])
        trained_on, self.trained_on = self.trained_on, 0
        return math.isfinite(trained_on) and math.isfinite(norm)


def _check_weights(model: nn.Module, losses: _Losses, step: int) -> None:
    trained = [p.detach().flatten() for p in _plain_weights(model) if p.requires_grad]
    some = [
        x[:: len(x) // 100 + 1] for x in trained
    ]  # not a sum, whose rounding depends on the GPU
    by_rank = gather((losses.are_finite_with(model), _digest(some)))
    if not all(is_finite for is_finite, _ in by_rank):
        raise Stop(f"the loss or weights are not finite at step {step}. Check --lr and the data.")
    if len(set(by_rank)) > 1:
        advice = "wrap in DDP again, under `if epoch >= N` while they are still frozen"
        _warn_once(f"the ranks' weights differ. If you unfreeze some, {advice}.")


def _plain_weights(model: nn.Module) -> list[Tensor]:
    """Quantised ones may have no values to read, and are left out."""
    return [p for p in model.parameters() if type(p) is nn.Parameter and p.element_size() > 1]


def _digest(tensors: Any) -> bytes:
    digest = hashlib.sha256()

    def add(tensor: Tensor) -> Tensor:
        values = tensor.to_dense().flatten().clone(memory_format=torch.contiguous_format)
        digest.update(values.view(torch.uint8).numpy(force=True).data)
        return tensor

    _map(add, tensors)
    return digest.digest()


# ---- Testing -------------------------------------------------------------------------------------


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
    found = []  # of plain tuples: under cProfile, a class of this file can't be pickled
    with together():
        for part, batch in zip(parts, load(dataset, parts, device, args.workers), strict=True):
            for key, values in compute_metrics(model, _move(batch, device)).items():
                if not isinstance(values, Tensor):
                    raise Stop(f"{key!r} is {type(values)}. Give tensors only: for text, its ids.")
                total, items = _sum_and_count(values, len(part))
                result = values.to("cpu", copy=True) if key in keep else (total.item(), items)
                found.append((part[0], key, result))
            if not keep_going():
                break
    for module, training in modes:  # parents come first, so each child has the last word
        module.train(training)

    by_key: dict[str, list] = {}
    for _, key, result in sorted(itertools.chain(*gather(found)), key=lambda entry: entry[0]):
        by_key.setdefault(key, []).append(result)
    return {key: _combine(key, results) for key, results in by_key.items()}


def _combine(key: str, results: list) -> Tensor | float:
    if not torch.is_tensor(results[0]):
        total, items = map(sum, zip(*results, strict=True))
        return total / items if items else math.nan
    try:
        return torch.cat(results)
    except RuntimeError as error:
        allowed = "a row for each item, of one shape in all batches, and no scalars"
        raise Stop(f"cannot keep {key!r} ({error}). `keep` takes {allowed}.") from None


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
        _warn_once(f"{error} Training on synthetic digits instead: the accuracy is not MNIST's.")
        args.dataset = "synthetic"
        return load_in_turn(job, args)


def name_of(dataset: Any) -> str:
    return getattr(dataset, "reported_as", type(dataset).__name__)


def _load_steps(
    dataset: Any, steps: range, job: Job, device: torch.device, args: argparse.Namespace
) -> Iterator[_Step]:
    splits = (_split(shard, args) for shard in shards(len(dataset), steps, job, args))
    for_loader, for_steps = itertools.tee(enumerate(splits, steps.start + 1))
    indices: Iterable = (part for _, parts in for_loader for part in parts)
    if args.workers:  # without them, a batch draws from its step's noise
        dataset = _Seeding(dataset, key=(args.seed, job.rank))
        indices = ((step, i, part) for step, parts in for_loader for i, part in enumerate(parts))
    batches = load(dataset, indices, device, args.workers)
    return (_Step(step, parts, itertools.islice(batches, len(parts))) for step, parts in for_steps)


@dataclass
class _Seeding:
    """In a loader worker, this seeds each batch, so that it is alike whichever worker reads it."""

    dataset: Any
    key: Iterable[int]

    def __getitems__(self, batch: tuple) -> Any:
        *position, indices = batch
        seed_everything(torch.device("cpu"), *self.key, *position, 3)  # 3: unlike a step's noise
        object.__setattr__(get_worker_info(), "dataset", self.dataset)  # for code that looks there
        read_all = getattr(self.dataset, "__getitems__", None)
        return read_all(indices) if read_all else [self.dataset[index] for index in indices]


def _first_batch(run: Run) -> Any:
    """One micro-batch, which every rank reads under the same seed. Warns if their copies differ."""
    args = run.args
    seed_everything(run.device, args.seed)
    shard = next(shards(len(run._dataset), range(1), run.job._replace(rank=0), args))
    part = _split(shard, args)[0]
    # Let --workers read it. If the data set opened a file in this process, the loader workers that
    # are forked later would share its position in that file, and read each other's samples.
    (batch,) = load(run._dataset, [part], run.device, args.workers)
    digests = {theirs for read, theirs in gather((part, _digest(batch))) if read == part}
    if len(digests) > 1:
        cause = "a set or a folder listing that load_datasets has not sorted"
        _warn_once(f"the ranks read different samples for one index. Look for {cause}.")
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


def load(dataset: Any, indices: Iterable, device: torch.device, workers: int) -> Iterator[Any]:
    if workers and isinstance(indices, list):  # as for run.test. The steps bring keys of their own
        dataset = _Seeding(dataset, key=torch.randint(2**31, [1]).tolist())
        indices = list(enumerate(indices))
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


def _collate_for_pinning(samples: Any) -> Any:
    """An expanded tensor, which has a stride of 0, can't be pinned."""
    batch = collate(samples)
    return _map(lambda x: x.clone() if x.layout == torch.strided and 0 in x.stride() else x, batch)


def shield_loader(_: int) -> None:
    """A loader worker obeys only its parent's SIGTERM. Dying of Slurm's would abort the save."""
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


@dataclass
class _Checkpoint:
    """What goes into --checkpoint, and when."""

    recipe: dict[str, Any]
    job: Job
    args: argparse.Namespace
    optimizer: torch.optim.Optimizer | None = None
    others: dict[str, Any] = field(default_factory=dict)  # what run.resume was given by name
    settings: str = ""  # the optimizer's, when the first run began
    settled_at: int = 0  # the last step that was saved, or that the loop has left

    def load(self, model: nn.Module, optimizer: Optimizer, others: dict) -> tuple[int, dict]:
        """Returns the steps done, and the checkpoint's extras."""
        if self.optimizer is not None:
            raise Stop("call run.resume only once, and name a second optimizer: other=other.")
        for name, other in others.items():
            if not (hasattr(other, "state_dict") and hasattr(other, "load_state_dict")):
                raise Stop(f"{name} needs state_dict and load_state_dict. Or put it in run.state.")
        self.optimizer = optimizer
        self.others = others
        settings = " ".join(repr(optimizer).split())
        extras: dict[str, Any] = {}
        if path := self.args.checkpoint:
            self.settled_at = resume(model, optimizer, self.recipe, self.job, path, extras)
        self.settings = extras.get("settings", settings)
        if (old := self.settings) != settings:
            _warn_once(f"{path} was made with {old}. Of {settings}, only lr takes effect.")
        saved = extras.get("others", {})
        for name, other in others.items():
            try:
                if name in saved:
                    other.load_state_dict(saved[name])
                elif self.settled_at:
                    _warn_once(f"{path} has no {name}, which therefore starts anew.")
            except Exception as error:
                raise Stop(f"cannot resume {name} from {path} ({error!r}).") from None
        for name in saved.keys() - others.keys():
            _warn_once(f"run.resume was not given the {name} of {path}, so the next save drops it.")
        return self.settled_at, extras

    def save(self, model: nn.Module, step: int, state: dict, losses: _Losses) -> None:
        if self.args.checkpoint and self.optimizer is not None:
            others = {name: other.state_dict() for name, other in self.others.items()}
            sums = {"loss": losses.total, "items": losses.items, "steps": step - losses.after}
            extras = dict(state=state, sums=sums, settings=self.settings, others=others)
            save(model, self.optimizer, self.recipe, step, self.job, self.args.checkpoint, extras)
        self.settled_at = step

    def save_left_step(self, model: nn.Module, left: _Step, state: dict, losses: _Losses) -> None:
        """The loop may have been left because it diverged, or to swap, merge or cast weights."""
        now = [weight.detach().sum() for weight in _plain_weights(model)]
        has_changed = _digest(left.sums_when_left or now) != _digest(now)
        mine = left.is_done, has_changed, not losses.are_finite_with(model)
        by_rank = gather(mine) if self.args.checkpoint else [mine]
        is_done, has_changed, has_diverged = map(any, zip(*by_rank, strict=True))
        step = left.number if is_done else left.number - 1
        is_new = step > self.settled_at  # saved again, it could hold an epoch's last lines too
        if has_diverged:
            _warn_once(f"the loss or weights are not finite at step {step}, which is not saved.")
        elif has_changed and is_new and self.args.checkpoint:
            _warn_once(f"step {step} is not saved: the weights changed after the loop was left.")
        elif not has_changed and (is_done or is_new):
            self.save(model, step, state, losses)
        self.settled_at = left.number


def resume(
    model: nn.Module, optimizer: Optimizer, recipe: dict, job: Job, path: Path, extras: Any = None
) -> int:
    """Load the checkpoint if there is one, and return the steps done. Fills the dict `extras`."""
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
                    if (old := saved["recipe"][key]) != value:
                        advice = "Giving the old value resumes it. To train on with the new one,"
                        advice += f" give --init-from {path} and another --checkpoint."
                        raise ValueError(f"it was made with {key}={old}, not {value}")
                model.load_state_dict(saved["model"])
                optimizer.load_state_dict(saved["optimizer"])
                step = saved["step"]
                if extras is not None:
                    extras.update(saved.get("extras", {}))
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise Stop(f"cannot resume from {path} ({cause}). {advice}") from None
        elif job.rank == 0:  # find out now, and not after hours, whether saving will work
            write_file(Path(f"{os.path.realpath(path)}.probe"), b"").unlink(missing_ok=True)
    if any(theirs != checksums for theirs in gather(checksums)):
        advice = "Use a shared folder, or copy rank 0's to all."
        raise Stop(f"the ranks see different checkpoints at {path}. {advice}")
    if step and job.rank == 0:
        emit("resume", step=step)
    return step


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
            header = {"format": CHECKPOINT_FORMAT, "recipe": recipe, "step": step}
            state = header | {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            state["extras"] = extras or {}
            # A resume runs no pickled code, so it could not load NumPy's scalars.
            state = _map(np.generic.item, state, lambda value: isinstance(value, np.generic))
            if unsafe := _unloadable([state["optimizer"], state["extras"]]):
                advice = "Give run.state and run.resume only tensors and plain values."
                raise Stop(f"not saved to {path}: a resume could not load {unsafe}. {advice}")
            if unsafe := _unloadable([state["model"], recipe]):
                advice = "give that to torch.serialization.add_safe_globals at your script's top"
                _warn_once(f"{path} holds {unsafe}. To resume, {advice}.")
            with _replacing(path) as file:
                torch.save(state, file)


def _unloadable(nest: Any) -> list[str]:
    """The classes in it that torch.load refuses with weights_only=True."""
    without_tensors = _map(lambda _: None, nest, lambda value: type(value) is Tensor)
    torch.save(without_tensors, file := BytesIO())
    file.seek(0)
    return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))


def write_file(path: Path, data: bytes, tag: str = "") -> Path:
    with _replacing(path, tag) as file:
        file.write(data)
    return path


@contextmanager
def _replacing(path: Path, tag: str = "") -> Iterator[IO[bytes]]:
    """Whenever the process dies, `path` is whole. Threads of one process need their own tags."""
    path = Path(path).resolve()  # replace what a symbolic link points to, not the link
    temporary, lock = (path.with_name(f".{path.name}{tag}.{end}") for end in ("tmp", "lck"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _locked(lock):  # or two jobs with one checkpoint would mix their saves
            try:
                with temporary.open("wb") as file:
                    yield file
                    file.flush()
                    os.fsync(file)
                temporary.replace(path)
            finally:
                with suppress(OSError):
                    temporary.unlink(missing_ok=True)
                    lock.unlink()
    except (OSError, RuntimeError) as error:  # torch.save hides an OSError behind a RuntimeError
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise Stop(f"cannot write to {path.parent} ({cause}). Choose another folder.") from None


def _locked(path: Path) -> IO:
    while True:
        file = path.open("a")
        with suppress(AttributeError, OSError):  # not every file system has locks
            os.lockf(file.fileno(), os.F_LOCK, 0)
        with suppress(OSError):  # the job that we waited for may have deleted it
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        file.close()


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
        if _Run.latest:  # it was made by a `train` that has replaced ours
            _Run.latest._finish()
    except Stop as stop:
        if job.local_rank == 0:
            sys.stderr.write(f"error: {stop}\n")
        gather(None)  # torchrun kills the other ranks once one exits, so let all print first
        dist.destroy_process_group()
        sys.exit(1)
    dist.destroy_process_group()
    if job.rank == 0:
        report["test_samples"] = report.get("test_samples") or len(test_set)
        report["samples_per_s"] = round(speed)
        emit("done", dataset=name_of(train_set), world_size=size, steps=steps, **report)


def _takes_flags(build: Callable, args: argparse.Namespace) -> bool:
    """Not if it has *args, or an `args` with a value of its own, as partial(make, args=config)."""
    named = inspect.signature(build).parameters.get("args")
    is_bound = isinstance(build, partial) and "args" in build.keywords
    if is_bound or not named or named.kind not in (named.POSITIONAL_OR_KEYWORD, named.KEYWORD_ONLY):
        return False
    # A default is replaced only if it looks like the flags, and not like a config of your own.
    default, flags = named.default, vars(args).keys()
    names = {name for name in dir(default) if not name.startswith("_")}
    methods = {name for name in names if inspect.isroutine(getattr(type(default), name, None))}
    values = names - (methods - set(getattr(default, "__dict__", ())))
    if values & flags:
        return isinstance(default, argparse.Namespace) or values <= flags
    return not names  # None has no names at all, whereas a dict has its methods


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
        # With all cores busy, gloo's threads keep interrupting each other, and every exchange is
        # slow. Under this Linux policy, a thread that wakes up waits for its turn.
        with suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if len(gpus) > 1 and job.local_rank == 0:
        warn(f"{torch.cuda.device_count()} GPUs are visible, and some stay idle. Start more ranks.")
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


def own_gpus(job: Job, wanted: str) -> range:
    """The indices of this process's share of the visible GPUs; empty for the CPU."""
    count = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if count == 0:
        assigned = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        advice = f"Check nvidia-smi, and that torch {torch.__version__} suits the CUDA driver"
        if wanted == "cuda":
            sys.exit(f"error: --device cuda, but torch sees 0 GPUs. {advice}, or use --device cpu.")
        if wanted == "auto" and assigned not in ("", "-1") and job.local_rank == 0:
            warn(f"GPUs {assigned} are set, but torch cannot use them: using the CPU. {advice}.")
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


def connect(job: Job, url: str, device: torch.device, timeout: float) -> str:
    """Join the process group and prove that it works. Returns the device's back end."""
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
    style = argparse.ArgumentDefaultsHelpFormatter
    about = __doc__.splitlines()[0]
    parser = argparse.ArgumentParser(description=about, formatter_class=style, parents=[FLAGS])
    add = parser.add_argument
    datasets = ["auto", "mnist", "synthetic"]
    add("--dataset", choices=datasets, default="auto", help="auto: MNIST if it comes within 20 s")
    add("--data-dir", type=Path, default="./data", help="where the data is; the demo: MNIST/raw")
    add("--workers", type=at_least(0), default=0, help="loader processes per rank")
    add("--batch-size", type=at_least(1), default=128, help="samples per step, over all ranks")
    add("--micro-batch-size", type=at_least(1), help="most samples in a rank's model at once")
    add("--epochs", type=at_least(1), default=1, help="passes, without a last partial batch")
    add("--lr", type=at_least(1e-12, float), default=0.01, help="peak learning rate")
    add("--checkpoint", type=Path, help="file to save to and resume from; all ranks must see it")
    add("--checkpoint-every", type=at_least(1), default=100, help="steps between saves")
    add("--init-from", type=Path, help="checkpoint or state dict whose weights to start from")
    add("--compile", action="store_true", help="use torch.compile")
    add("--bf16", action="store_true", help="train, but not test, under bfloat16 autocast")
    add("--nprocs", type=at_least(1), help="ranks under plain python; unset: one per GPU, or 2")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto: GPUs if any")
    add("--seed", type=at_least(0), default=0, help="for the weights, the order and all else")
    add("--timeout", type=at_least(1, float), default=300, help="seconds to load, step or save")
    add("--local-rank", "--local_rank", help=argparse.SUPPRESS)  # from torch.distributed.launch
    parser.set_defaults(**{name: FLAGS.get_default(name) for name in FLAGS._defaults})  # yours win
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


class _Run(Run):
    """Such programs also use _ModelWithLoss, _warm_up, _first_batch and _accumulate_gradients."""

    latest: "_Run | None" = None
    start = property(lambda run: run._resumed_at)
    training_seconds = property(lambda run: run._progress.seconds)
    _finished: _Step | None = None  # the last step that reached after_step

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
            self._current.is_done = True
            super()._check_and_save(self._current)
            self._finished = self._current

    def _check_and_save(self, step: _Step) -> None:
        if step is not self._finished or self._sigterm.is_agreed:
            super()._check_and_save(step)

    def _end_left_step(self) -> None:
        if self._current is not self._finished:  # it was left before after_step, and is not saved
            self._take_step()
        super()._end_left_step()

    def _finish(self) -> None:
        _Run.latest = None
        self._end_left_step()
        self._close()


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
    raw = args.data_dir / "MNIST/raw"
    try:
        arrays = [read_mnist(raw / gz, md5, MNIST.mirrors, deadline) for gz, md5 in MNIST.resources]
    except Stop as stop:
        raise _NoMnist(str(stop)) if args.dataset == "auto" else stop from None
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
            with suppress(FileNotFoundError):
                return parse(unpack(path.read_bytes()))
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
    raise Stop(f"cannot get {archive.name} ({problem}). Put MNIST's archives in {archive.parent}.")


# ==== End of the demo's data ======================================================================

if __name__ == "__main__":
    main()
