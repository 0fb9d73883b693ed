# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.9", "torchvision>=0.24", "tqdm"]
# ///
"""Data-parallel training that counts every test sample once, and resumes exactly.

The usual loop hangs, counts test samples twice and cannot resume, because every rank (one process,
on one GPU) keeps its own idea of where it is. Here the batch, the learning rate and the noise are
functions of (seed, step), and the ranks take every other decision together.

    python ddp_mnist.py                        # one rank per GPU, or 2 on the CPU
    torchrun --nproc_per_node=2 ddp_mnist.py   # also with --nnodes
    srun python ddp_mnist.py --checkpoint run.pt

With --checkpoint, SIGTERM saves and stops, while Ctrl-C only stops. To carry on, add --resume.
RESUME=1, a Slurm requeue and torchrun's --max-restarts count as that flag.

Did mp.spawn give you "takes 3 positional arguments but 4 were given"? It passes the rank by itself,
so leave the rank out of its `args`. `spawn_ranks` shows the call.

Edit part 1, your task, and part 2, the loop. Or leave this file alone, and in one of your own call
ddp_mnist.main(build_model=build_model, fit=fit), under `if __name__ == "__main__"`. Of the rest,
you need only the docstrings of Run, in part 3. Part 4 is data and noise, 5 checkpoints, and 6
launching. The demo's data comes last, and can be deleted.
"""

import argparse
import ast
import copy
import fcntl
import gc
import inspect
import io
import math
import os
import random
import re
import signal
import socket
import sys
import tempfile
import threading
import time
import zlib
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from hashlib import sha256
from itertools import chain
from os import environ
from pathlib import Path
from signal import SIG_DFL, SIGCHLD, SIGINT, SIGTERM
from subprocess import check_output
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from zipfile import ZipFile

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.backends import cudnn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only  # private, but has no public equal
from torch.utils.data import DataLoader, default_collate, get_worker_info
from tqdm import tqdm

FLAGS = argparse.ArgumentParser(add_help=False)  # parse_args adds the script's flags to these

# ==== 1. Yours: the whole task, in plain single-device PyTorch ====================================

# Your flags go here, and arrive in `args`. A resume must be given the same ones, except for those
# with type=Path. FLAGS.set_defaults also works for the script's flags.
# FLAGS.add_argument("--hidden-size", type=int, default=128)


def build_model(args: Namespace | None = None) -> nn.Module:
    """Put all that is trained in here: a loss's parameters, or several models in an nn.ModuleDict.

    `args` has the flags. A model that is wholly in eval mode, as pretrained ones often are, is put
    in train mode. If only some of its layers are in eval mode, they stay so.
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


def load_datasets(args: Namespace) -> tuple:
    """The training set and the test set, or [] for none: map-style Datasets, and no streams.

    This may download, and take as long as it needs. Augment as you like: for each batch, the
    generators of torch, NumPy and Python are seeded, and so are those that the data set holds.
    """
    return load_digits(args)


def collate(batch: Any) -> Any:
    """Make one batch of a list of samples: tuples, lists and dicts of anything. Pad them here.

    It serves the test set too. So Mixup goes into compute_metrics, under `if model.training`.
    """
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


def build_optimizer(model: nn.Module, args: Namespace) -> Optimizer:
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
    # Set up. The peaks are read first, since a resume brings back the rates of the last step done.
    optimizer = build_optimizer(run.model, run.args)
    peak_lrs = [float(group["lr"]) for group in optimizer.param_groups]
    run.resume(optimizer)  # name all else that has a state_dict: scheduler=scheduler, ema=ema
    if run.args.compile:
        run.model_with_loss.compile()
    # DDP's options go here, such as find_unused_parameters=True if some parameters get no gradient.
    ddp = DistributedDataParallel(run.model_with_loss, gradient_as_bucket_view=True)

    for epoch in run.epochs():
        # An epoch's first lines, which a resume runs again: call your data set's set_epoch here.
        for step in run.steps(epoch):
            # Leave the gradients of the mean loss over all ranks. Clip them after this line.
            loss = run.backward(ddp)  # noqa: F841
            # Set this step's rate. If you use a scheduler, delete these two lines.
            for group, peak in zip(optimizer.param_groups, peak_lrs, strict=True):
                group["lr"] = peak * float(lr_factor(step, run.total))
            optimizer.step()
            # Log float(loss), step a scheduler, update an EMA, or call run.test every N steps.

        metrics = run.test(epoch)  # noqa: F841
        # The epoch's last lines. Keep a best model, with run.save_weights(path) and its score in
        # run.state, or stop early with `break`.


def shards(size: int, steps: range, job: "Job", args: Namespace) -> Iterator[list[int]]:
    """This rank's part of each step's batch, in place of DistributedSampler and its set_epoch.

    That sampler repeats samples to even out the ranks, repeats its order if you forget set_epoch,
    and can't start in mid-epoch. Here a batch depends only on args.seed and on the number of steps
    done before it, which is what `steps` holds. Keep to that in a sampler of your own.
    """
    for done in steps:
        epoch, batch = divmod(done, size // args.batch_size)
        if batch == 0 or done == steps.start:
            # Unlike default_rng, RandomState gives the same order in every version of NumPy.
            order = np.random.RandomState([args.seed, epoch]).permutation(size)
        first = batch * args.batch_size
        yield order[first + job.rank : first + args.batch_size : job.world_size].tolist()


# ==== 3. The step and the test ====================================================================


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


@dataclass(eq=False)
class Run:
    """All that a run does besides learning. Every rank must make the same calls."""

    model: nn.Module
    train_set: Any
    test_set: Any
    job: Job
    device: torch.device
    args: Namespace
    record: dict  # what the ranks, and a resume, must have in common

    step = 0  # the step under way or last done, counting from 1
    epoch = 1
    broken_epoch = 0  # a checkpoint may say that `break` had ended this epoch's steps
    in_step = False  # stays true if the loop leaves the step by `break` or `return`
    last_read = 0  # the last step whose batch the loop has taken
    sigterm = False  # one came to this rank
    steps_timed = 0
    seconds = 1e-9

    def __post_init__(self) -> None:
        self.per_epoch = len(self.train_set) // self.args.batch_size
        self.total = self.args.epochs * self.per_epoch
        self.state: dict = {}  # yours, and saved for each rank. It resumes on the CPU
        self.model_with_loss = ModelWithLoss(self)  # to wrap in DDP; it calls compute_metrics
        self.given: dict = {}  # to `resume`, by name
        self.sums: Any = Counter()  # of this epoch's loss and items
        self.report: dict = {"test_samples": len(self.test_set)}
        self.generators = find_generators(self.model, self.train_set)

    def resume(self, optimizer: Optimizer, **others: Any) -> None:
        """Load --checkpoint, if it exists. From now on, save the optimizer and `others` in it.

        Those need state_dict and load_state_dict: schedulers, more optimizers, an EMA, a scaler.
        """
        if self.given:
            raise Stop("call run.resume only once, and name a second optimizer: other=other.")
        self.given = {"the optimizer": optimizer} | others
        if self.args.checkpoint:
            self.record["what run.resume is given"] = sorted(others)
            record_optimizers(self)
            load_checkpoint(self, self.args.checkpoint)

    def epochs(self) -> Iterator[int]:
        """From 1, or from the checkpoint's epoch.

        That epoch may have no step left, so after the loop of steps, use run.step and not `step`.
        And to do a thing once, such as unfreezing layers and wrapping in DDP again, write
        `if epoch >= N and <still frozen>`: a resume may skip epoch N.
        """
        while self.epoch <= self.args.epochs:
            self.seed("first lines", self.epoch)  # alike on all ranks, so their data sets stay so
            yield self.epoch
            self.epoch += 1
            if self.in_step:  # `break` has skipped the epoch's save
                self.end_step(save=True)

    def steps(self, epoch: int) -> Iterator[int]:
        """The steps up to that epoch's end. Each is seeded, and saves come between them.

        `break` ends the epoch, and the next goes on from that step. If you `return` in a step, it
        is saved and a resume trains on: to stop for good, make that check after run.resume too.
        A resume redoes the steps since the last save, so a log that you append to gets them twice.
        """
        if self.args.checkpoint and not self.given:
            raise Stop("--checkpoint needs a call of run.resume(optimizer) before the loop.")
        # Only take note of SIGTERM. A rank that stopped by itself would leave the others waiting.
        signal.signal(SIGTERM, lambda *_: setattr(self, "sigterm", True))
        last = self.step if epoch == self.broken_epoch else min(epoch * self.per_epoch, self.total)
        plan = shards(len(self.train_set), range(self.step, last), self.job, self.args)
        loader = self.load(self.train_set, self.job.rank, enumerate(plan, self.step))
        hide = self.job.rank > 0 or None  # None: show the bar only in a terminal
        clock = time.monotonic()
        for _, batches in tqdm(loader, total=self.total, initial=self.step, disable=hide):
            if self.step % self.per_epoch == 0:
                self.sums.clear()
            self.step += 1
            self.batches = batches
            self.in_step = True
            self.stopping: Any = None  # whether SIGTERM came to any rank, once they have agreed
            self.left_with = None
            try:
                yield self.step
            except GeneratorExit:
                # `break`, `return` and an exception all look alike here. So don't save yet: a rank
                # that has raised would wait for the others for ever.
                self.left_with = digest_of(measure_weights(self.model))
                raise
            self.end_step(save=self.step % self.per_epoch == 0)
            self.steps_timed += 1
            self.seconds += time.monotonic() - clock
            clock = time.monotonic()
        self.seed("last lines", self.step, self.job.rank)

    def backward(self, ddp: DistributedDataParallel, scaler: Any = None) -> Tensor:
        """Replace the gradients by those of this step's mean loss, and return that loss.

        For fp16, use torch.autocast in compute_metrics. Give a torch.GradScaler here and to
        `resume`, and replace optimizer.step() by scaler.step(optimizer) and scaler.update().
        Clip only after scaler.unscale_(optimizer).
        """
        self.warm_up(ddp)
        ddp.zero_grad()
        ranks, batch_size = self.job.world_size, self.args.batch_size
        loss_sum: Any = 0
        items = 0
        for number, batch in enumerate(self.micro_batches(), 1):
            is_last = number == len(self.batches)
            with nullcontext() if is_last else ddp.no_sync():  # exchange gradients once a step
                losses = ddp(batch)
                loss = losses.sum(dtype=torch.float64)
                loss_sum += loss.detach()
                items += losses.numel()
                if is_last:
                    # The ranks swap three numbers while the backward pass runs. A CPU tensor waits
                    # for no GPU, and on gloo, all-to-all takes fewer rounds than all-reduce.
                    ours = [items, self.sigterm, loss_sum if loss_sum.is_cpu else 0]
                    sent = torch.tensor([ours] * ranks, dtype=torch.float64)
                    received = torch.empty_like(sent)
                    exchange: Any = dist.all_to_all_single(received, sent, async_op=True)
                # A mean of means would give unequal shares equal weight. So scale the sum, and undo
                # DDP's division by the ranks.
                loss = loss * (ranks / batch_size)
                (scaler.scale(loss) if scaler else loss).backward()

        exchange.wait()
        items, self.stopping, on_cpu = received.sum(0).tolist()
        if loss_sum.is_cpu:
            loss_sum.fill_(on_cpu)
        else:
            dist.all_reduce(loss_sum)  # only queued, so this waits for no GPU
        if items not in (0, batch_size):  # tokens or pixels: divide by their number
            for weight in ddp.parameters():
                if weight.grad is not None:
                    weight.grad *= batch_size / items
        self.sums.update(loss=loss_sum, items=items)
        return loss_sum / max(items, 1)

    def warm_up(self, ddp: Any) -> None:
        """Spend DDP's first pass, which rounds differently, or a resume is not exact.

        It runs none of your code. `backward` calls it; a step of your own calls it for each DDP.
        """
        if hasattr(ddp, "is_warm"):
            return
        ddp.is_warm = True
        if ddp.static_graph or any(getattr(part, "sparse", False) for part in ddp.modules()):
            return  # these can't take an empty pass
        module = ddp.module
        ddp.module = nn.Sequential(module)
        ddp.module.forward = empty_loss
        with torch.compiler.set_stance("force_eager"):
            ddp(module).sum().backward()
        ddp.module = module
        ddp.zero_grad()

    def micro_batches(self) -> Iterator:
        """This rank's part of this step's batch, on the device.

        It is for a step of your own making, in place of `backward`, as a GAN needs: scale each
        summed loss by world_size / batch_size, and run all but the last under ddp.no_sync().
        """
        self.last_read = self.step
        return map(self.to_device, self.batches)

    def first_batch(self) -> Any:
        """A sample micro-batch on the device, the same on all ranks: to warm up a compile, say."""
        plan = shards(len(self.train_set), range(1), self.job._replace(rank=0), self.args)
        ((_, batches),) = self.load(self.train_set, "first", enumerate(plan))
        return self.to_device(batches[0])

    @torch.no_grad()
    def test(
        self, epoch: int, keep: Iterable = (), *, model: Any = None, dataset: Any = None
    ) -> dict:
        """For each key of compute_metrics, its mean; or, if in `keep`, every value, in order.

        Call it anywhere in the loop. It prints a line, which at an epoch's end has backward's loss.
        By default it tests run.model on the test set. For an EMA, give model=ema.module.
        """
        model = self.model if model is None else model  # not DDP, which waits for finished ranks
        dataset = self.test_set if dataset is None else dataset
        saved = model.state_dict()
        for name, buffer in model.named_buffers():
            if name in saved:  # BatchNorm's differ by rank, so test with rank 0's, which are saved
                dist.broadcast(dense := buffer.contiguous(), 0)  # NCCL takes no other
                buffer.copy_(dense)
        modes = {part: part.training for part in model.modules()}
        model.eval()

        # The ranks take turns at the batches. No sample is repeated to even out their shares.
        samples = range(len(dataset))
        size = math.ceil(self.args.batch_size / self.job.world_size)
        mine = samples[::size][self.job.rank :: self.job.world_size]
        plan = ((first, samples[first : first + size]) for first in mine)
        found = []
        for first, batches in self.load(dataset, f"test {self.step}", plan):
            for batch in map(self.to_device, batches):
                for key, values in checked_metrics(model, batch).items():
                    if key in keep:
                        found.append((first, key, values.to("cpu", copy=True)))
                    else:
                        total = values.sum(dtype=torch.float64).item()
                        found.append((first, key, (total, values.numel())))
            if self.sigterm and not self.in_step:  # all is saved, and a resume tests again
                break
        for part, training in modes.items():  # parents come first, so a child has the last word
            part.train(training)
        self.stopping = any(gather(self.sigterm))
        if self.stopping and not self.in_step:  # a step under way must first end, and be saved
            raise Stop(f"stopped by SIGTERM at step {self.step}. To carry on, add --resume.")

        metrics: dict = {}
        for _, key, result in sorted(chain(*gather(found)), key=lambda entry: entry[0]):
            metrics.setdefault(key, []).append(result)
        shown = {}
        for key, results in metrics.items():
            if key in keep:
                metrics[key] = torch.cat(results)
            else:
                total, items = np.sum(results, 0)
                metrics[key] = float(total / items)
                shown[f"test_{key}"] = format(metrics[key], ".4f" if key == "accuracy" else ".7g")
        self.report.update(shown, test_samples=len(dataset))
        if self.sums["items"] and not self.in_step:
            shown = {"loss": f"{self.sums['loss'] / self.sums['items']:.6f}"} | shown
        if self.job.rank == 0:
            emit(epoch=epoch, step=self.step, **shown)
        return metrics

    def save_weights(self, path: Path | str, *, model: Any = None) -> None:
        """Call it on every rank. Rank 0 writes the plain state dict, whole or not at all."""
        with together():
            if self.job.rank == 0:
                with replacing(path) as file:
                    torch.save((self.model if model is None else model).state_dict(), file)

    # Your loop needs none of the methods below.

    def load(self, dataset: Any, name: object, plan: Iterable, split: bool = True) -> Iterator:
        """For each (number, indices) of the plan, gives (number, the micro-batches).

        Their noise depends on the name and the number, and not on which process reads them.
        """
        workers, on_gpu = self.args.workers, self.device.type == "cuda"
        most = split and self.args.micro_batch_size

        @cache
        def generators() -> list:
            read_batch(dataset, [0])  # a data set may make its generator only now
            return find_generators(dataset, collate)

        def read(task: tuple) -> tuple:
            number, indices = task
            seed_generators(digest_of([self.args.seed, name, number]), generators())
            parts = np.array_split(indices, math.ceil(len(indices) / most) if most else 1)
            batches = [read_batch(dataset, part.tolist()) for part in parts]
            return number, tree_map_only(Tensor, pinned, batches) if on_gpu else batches

        for number, batches in DataLoader(
            SimpleNamespace(__getitems__=read),  # type: ignore[arg-type]
            batch_sampler=plan,
            collate_fn=tuple,
            num_workers=workers,
            pin_memory=on_gpu and workers,
            worker_init_fn=start_loader_worker,
            # Forked workers see the data set as it is now, and cope with lambdas in transforms.
            multiprocessing_context="fork" if workers else None,
        ):
            self.seed(name, number, self.step, self.job.rank)  # for what the model draws
            yield number, batches

    def seed(self, *key: object) -> None:
        """Noise is a function of the place in the run, so no random state needs saving."""
        seed_generators(digest_of([self.args.seed, key]), self.generators)

    def to_device(self, value: Any) -> Any:
        if callable(getattr(type(value), "to", None)):
            try:
                moved = value.to(self.device, non_blocking=True)
            except TypeError:  # a .to() of your own need not take non_blocking, or return anything
                moved = value.to(self.device)
            return value if moved is None else moved
        if isinstance(value, MutableMapping):
            value = copy.copy(value)
            value.update({key: self.to_device(part) for key, part in value.items()})
        elif isinstance(value, tuple | list):
            parts = map(self.to_device, value)
            return getattr(value, "_make", type(value))(parts)  # a namedtuple has _make
        return value

    def end_step(self, save: bool) -> None:
        self.in_step = False
        if self.stopping is None:  # the step has not called `backward`
            self.stopping = any(gather(self.sigterm))
        if save or self.stopping or self.step % self.args.checkpoint_every == 0:
            check_and_save(self)
        if self.stopping:  # with a non-zero exit code, or Slurm takes the job for finished
            raise Stop(f"stopped by SIGTERM at step {self.step}. To carry on, add --resume.")

    def finish(self) -> None:
        """If `fit` returned in a step, save it, unless an export has since altered the weights."""
        if self.in_step and self.args.checkpoint:
            now = digest_of(measure_weights(self.model))
            if all(gather(self.left_with in (None, now))):
                if self.last_read < self.step:  # it was left at its top, so it is not done
                    self.step -= 1
                check_and_save(self)


class ModelWithLoss(nn.Module):
    """DDP and torch.compile wrap this, so that compute_metrics gets the bare model."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.model = run.model
        self.device_type = run.device.type
        self.bf16 = run.args.bf16

    def forward(self, batch: Any) -> Tensor:
        with torch.autocast(self.device_type, torch.bfloat16) if self.bf16 else nullcontext():
            loss = checked_metrics(self.model, batch)["loss"]
        # Even if it has nothing to learn from, the other ranks wait for this one's gradients.
        return loss if loss.requires_grad or loss.numel() else empty_loss(self.model)


def empty_loss(model: nn.Module) -> Tensor:
    """A loss with no items, which gives every trained parameter a gradient of zero."""
    # Through as_strided, a gradient gets its weight's layout, as DDP expects.
    firsts = [weight.as_strided([], []) for weight in model.parameters() if weight.requires_grad]
    return torch.stack(firsts).real[:0]


def checked_metrics(model: nn.Module, batch: Any) -> dict:
    metrics = compute_metrics(model, batch)
    for key, values in metrics.items():
        if not torch.is_tensor(values) or values.ndim == 0:
            raise Stop(
                f"{key!r} must be a tensor with a value for each item, since a mean of scalar means"
                ' is wrong. Use reduction="none", or .expand(n), where n is the number of tokens or'
                " items that were averaged."
            )
    return metrics


def prepare_model(args: Namespace) -> nn.Module:
    """Load --init-from and set the mode before the loop can copy the model, as for an EMA."""
    spec = inspect.getfullargspec(inspect.unwrap(build_model))
    is_bound = "args" in getattr(build_model, "keywords", ())  # by functools.partial
    takes_flags = "args" in spec.args + spec.kwonlyargs and not is_bound
    model = build_model(args=args) if takes_flags else build_model()
    if args.init_from and not (args.checkpoint and args.checkpoint.exists()):
        with stop_on_error(f"cannot use --init-from {args.init_from}"):
            saved = torch.load(args.init_from, "cpu")
            model.load_state_dict(saved.get("model", saved))
    if not any(part.training for part in model.modules()):  # pretrained models often arrive so
        model.train()
    if not cudnn.benchmark:
        cudnn.deterministic = True  # or it may sum in another order in each run
    return model


# ==== 4. Data and noise ===========================================================================


def load_in_turn(job: Job, seed: int, args: Namespace) -> tuple:
    """Rank 0, then one rank of each other node, then the rest: overlapping downloads corrupt."""
    hosts = gather(socket.gethostname())  # and not the local rank, which some launchers make 0
    my_turn = min(job.rank, 1) if hosts.index(hosts[job.rank]) == job.rank else 2
    # Preparing data may take hours. A rank that dies still ends this wait, as its sockets close.
    patient = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    for turn in range(3):
        with together(patient):
            if turn == my_turn:
                seed_generators(seed)  # so that random splits agree
                datasets = load_datasets(args)
    return datasets


def read_batch(dataset: Any, indices: list) -> Any:
    read_all = getattr(dataset, "__getitems__", None)
    return collate(read_all(indices) if read_all else [dataset[index] for index in indices])


def pinned(tensor: Tensor) -> Tensor:
    """Only pinned memory reaches a GPU without a wait. For workers, the loader pins it later."""
    with suppress(RuntimeError):  # it is on the GPU already
        if 0 in tensor.stride():  # an expanded tensor can't be pinned
            tensor = tensor.clone()
        if not get_worker_info():
            return tensor.pin_memory()
    return tensor


def start_loader_worker(_: int) -> None:
    # Slurm sends SIGTERM to workers too, and their death would abort the save. Unlike SIG_IGN, a
    # handler doesn't pass to the programs that a worker starts.
    signal.signal(SIGTERM, lambda *_: None)
    end_with_parent()


def seed_generators(seed: int, others: Iterable = ()) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is too slow for every step
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    for generator in others:
        seed = digest_of(seed)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        else:
            generator.seed(seed)


def find_generators(*holders: Any) -> list:
    """Those in them, and at the top of your files. Unseeded, each repeats on every rank."""
    reached = [*holders, *map(vars, your_modules().values())]
    seen = set(map(id, reached))
    for item in reached:  # which grows
        is_code = isinstance(item, ModuleType | FunctionType | type)
        if not is_code or is_yours(inspect.getmodule(item)):  # a library's may name temporary files
            for part in gc.get_referents(item)[:1000]:  # and not each of a million samples
                if type(part) is not int and id(part) not in seen:
                    seen.add(id(part))
                    reached.append(part)
    kinds = random.Random, np.random.RandomState, np.random.Generator, torch.Generator
    return [item for item in reached if isinstance(item, kinds)]


# ==== 5. Checkpoints ==============================================================================
# No program can tell whether a task is the same as last time, so a checkpoint is used only when you
# ask. A resume then compares what is cheap to compare: the run's `record`, a flat dict.


def claim_checkpoint(path: Path, resume: bool) -> None:
    """Keep other jobs off it for as long as this process lives, and refuse one that is there."""
    with stop_on_error(f"cannot write {path}"):
        lock = os.open(beside(path, "lock"), os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise Stop(f"another job is using {path}. Wait, or give another --checkpoint.") from None
    except OSError:
        print_warning(f"{path} can't be locked. Never run two jobs on one checkpoint there.")
    if path.exists() and not resume:
        raise Stop(
            f"{path} exists. Carry on with --resume or RESUME=1, or give another --checkpoint."
        )


def check_and_save(run: Run) -> None:
    """Ruined weights must neither replace a checkpoint nor train on. This waits for the device."""
    ours = measure_weights(run.model)
    for measures in gather(ours):
        for name, theirs in measures.items():
            if run.model.get_parameter(name).requires_grad and not math.isfinite(sum(theirs)):
                raise Stop(f"{name} is not finite at step {run.step}. Check --lr and the data.")
            if math.dist(ours[name], theirs) > 1e-4 * math.hypot(*theirs):  # CPUs round differently
                raise Stop(
                    f"the ranks differ in {name} at step {run.step}. After unfreezing, wrap in DDP"
                    " again. What forward itself updates must be a buffer, or alike on all ranks."
                )
    if run.args.checkpoint:
        save_checkpoint(run, run.args.checkpoint)


def measure_weights(model: nn.Module) -> dict:
    """The sum and the norm of each parameter. Quantised ones may have no values to read."""
    return {
        name: (weight.float().sum().item(), weight.float().square().sum().sqrt().item())
        for name, weight in model.named_parameters()
        if type(weight) is nn.Parameter
    }


def save_checkpoint(run: Run, path: Path) -> None:
    others = {name: other.state_dict() for name, other in run.given.items()}
    saved = dict(format=1, recipe=run.record, step=run.step, optimizer=others.pop("the optimizer"))
    mine = dict(state=run.state, others=others)
    saved["extras"] = dict(mine, ranks=gather_if_different(mine), epoch=run.epoch, sums=run.sums)
    # A resume runs no pickled code, so it could not even load NumPy's scalars.
    saved = tree_map_only(np.generic, np.generic.item, saved)
    with together():  # if a rank left early, the launcher would kill rank 0 as it saves
        if run.job.rank == 0:
            with replacing(path, "tmp") as file:  # one name, so that kills leave no pile
                torch.save(saved | {"model": run.model.state_dict()}, file)
                file.flush()
                if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
                    raise Stop(
                        f"a resume could not load {unsafe}. Keep to tensors and plain values, or"
                        " call torch.serialization.add_safe_globals"
                    )


def gather_if_different(mine: dict) -> list:
    """Every rank's, or [] if all are alike. Only tensors that rank 0 lacks are sent and stored."""
    tensors = {}

    def take_out(tensor: Tensor) -> bytes:
        torch.save(tensor.to("cpu", copy=True), file := io.BytesIO())
        tensors[digest := sha256(file.getbuffer()).digest()] = tensor
        return digest

    outlines = gather(tree_map_only(Tensor, take_out, mine))
    if len(set(map(repr, outlines))) == 1:
        return []
    news = tensors.keys() - gather(set(tensors))[0]
    for theirs in gather({digest: tensors[digest].cpu() for digest in news}):
        tensors |= theirs
    return tree_map_only(bytes, lambda digest: tensors.get(digest, digest), outlines)


def load_checkpoint(run: Run, path: Path) -> None:
    """Each rank reads the file: broadcasting it would take four times its size in memory."""
    with together(), stop_on_error(f"cannot resume from {path}"):
        saved, checksum = read_checkpoint(path, run.given) if path.exists() else ({}, "missing")
    require_agreement({"the checkpoint": checksum})
    if not saved:
        return
    changes = accept_changes(run, saved)
    mine = saved["ranks"][run.job.rank] if saved["ranks"] and "ranks" not in changes else saved
    with stop_on_error(f"cannot resume from {path}"):
        run.model.load_state_dict(saved["model"])
        stored = {"the optimizer": saved["optimizer"]} | mine["others"]
        for name, other in run.given.items():
            if name in stored:
                for number, group in enumerate(getattr(other, "param_groups", [])):
                    if f"lr of group {number} of {name}" in changes or "lr" in changes:
                        stored[name]["param_groups"][number]["lr"] = group["lr"]
                other.load_state_dict(stored[name])
    run.state.update(mine["state"])
    run.step = saved["step"]
    run.epoch = saved.get("epoch") or math.ceil(run.step / run.per_epoch)
    run.broken_epoch = saved.get("after_break") and run.epoch
    run.sums.update(saved.get("sums"))
    if run.job.rank == 0:
        emit("resume", step=run.step)


def read_checkpoint(path: Path, given: dict) -> tuple:
    """Returns the contents, with the same keys whichever release wrote them, and a checksum."""
    with ZipFile(path) as archive:
        if member := archive.testzip():  # torch.load doesn't check the sums
            raise ValueError(f"{member} is corrupt")
        checksum = digest_of([entry.CRC for entry in archive.infolist()])
    saved: dict = dict(state={}, others={}, ranks=[])
    stored = torch.load(path, "cpu")
    if settings := stored.pop("settings", None):  # the layout of the former plain_training.py
        saved |= {key: stored.pop(key) for key in ("model", "optimizer", "step", "epoch")}
        saved["epoch"] += 1
        saved["recipe"] = {key: settings[key] for key in ("samples", "batch_size", "lr")}
        saved["others"] = {key: stored.pop(key) for key in stored.keys() & {*given, "scheduler"}}
        saved["state"] = stored
    elif stored["format"] == 1:
        saved |= stored | stored.get("extras", {})
    else:
        raise ValueError("it has a later format")
    saved["recipe"]["what run.resume is given"] = sorted(saved["others"])
    return saved, checksum


def accept_changes(run: Run, saved: dict) -> dict:
    """How the run differs from its checkpoint. Stops, unless --force is given and can apply all."""
    before = saved["recipe"]
    if not run.args.init_from:  # once its weights are in the checkpoint, it may be left out
        run.record["init_from"] = before.get("init_from", "None")
    changes = compare_records(before, run.record, "in the checkpoint", "now")
    if len(saved["ranks"]) not in (0, run.job.world_size):
        changes["ranks"] = "the number of ranks has changed, so rank 0's state replaces each rank's"
    if saved["step"] > run.total:
        changes["steps"] = f"it has done {saved['step']} steps, of now {run.total}"

    # With these, the steps done would mean other samples, or loading would undo the change.
    fixed = (
        "steps|samples|batch_size|the (class|layout) of .*|.* scheduler .*|(?!lr ).* of group .*"
    )
    if any(" scheduler " in key for key in run.record.keys() - before):
        fixed += "|epochs|lr"  # an old checkpoint can't tell whether its scheduler depends on them
    problem = f"cannot resume from {run.args.checkpoint}: {'; '.join(changes.values())}"
    if any(re.fullmatch(fixed, key) for key in changes):
        raise Stop(
            f"{problem}. Even --force can't undo steps, or change the batch size, the number of"
            " samples, the parameters, a scheduler, or an optimizer beyond its rate. Give another"
            f" --checkpoint, with --init-from {run.args.checkpoint} if its weights still fit."
        )
    if changes and not run.args.force:
        raise Stop(f"{problem}. Give another --checkpoint, or --force to go on from this one.")
    for text in changes.values():
        print_warning(f"--force lets this pass: {text}.")
    return changes


@contextmanager
def replacing(path: Path | str, suffix: str = "") -> Iterator:
    """Write beside `path` and rename, so that it is whole whenever the process dies."""
    with stop_on_error(f"cannot write {path}"):
        temporary = beside(path, suffix or f"{os.urandom(8).hex()}.tmp")
        try:
            with temporary.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file)
            temporary.replace(os.path.realpath(path))  # a symbolic link stays one
        finally:
            temporary.unlink(missing_ok=True)


def beside(path: Path | str, suffix: str) -> Path:
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{suffix}")


def write_file(path: Path, data: bytes) -> Path:
    with replacing(path) as file:
        file.write(data)
    return path


@contextmanager
def stop_on_error(problem: str) -> Iterator:
    try:
        yield
    except Exception as error:  # torch.save hides a full disk behind an error of its own
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise Stop(f"{problem} ({cause!r}).") from None


# ---- The record ----------------------------------------------------------------------------------


def record_data(run: Run, name: str, dataset: Any) -> None:
    """Its length, and a number for each tensor of one batch, which also depends on their order."""
    run.record[name] = size = len(dataset)
    plan = [(0, range(0, size, size // 8 + 1))] * 4 if size else []
    reads = []
    # Through the loader: if the data set opened a file in this process, its workers would share it.
    for _, batches in run.load(dataset, name, plan, split=False):
        tensors = filter(torch.is_tensor, tree_leaves(tree_map_only(MutableMapping, dict, batches)))
        positive = (tensor.to_dense().double().nan_to_num(0, 0, 0).abs() for tensor in tensors)
        reads.append([values.flatten().cumsum(0).norm().item() for values in positive])
    for number, values in enumerate(zip(*reads, strict=False)):
        if len(set(values)) == 1:  # otherwise it has noise that we can't seed
            run.record[f"the fingerprint of tensor {number} of a few {name}"] = values[0]


def record_optimizers(run: Run) -> None:
    """And schedulers, all as they were built: their settings may change in every step."""
    names = {weight: name for name, weight in run.model.named_parameters()}
    for name, other in run.given.items():
        for number, group in enumerate(getattr(other, "param_groups", [])):
            run.record[f"the class of {name}"] = type(other).__name__
            layout = [(names.get(weight), *weight.shape) for weight in group["params"]]
            run.record[f"the layout of group {number} of {name}"] = digest_of(layout)
            for key in group.keys() - {"params"}:
                run.record[f"{key} of group {number} of {name}"] = describe_value(group[key])
        if hasattr(other, "optimizer") and not hasattr(other, "param_groups"):
            for key, value in other.state_dict().items():
                run.record[f"{key} of the scheduler {name!r}"] = describe_value(value)


def code_digests() -> dict:
    """Going through the syntax tree leaves out comments and layout."""
    return {
        f"{name}'s code": digest_of(ast.unparse(ast.parse(Path(module.__file__).read_bytes())))
        for name, module in your_modules().items()
    }


def your_modules() -> dict:
    """In a spawned rank, __mp_main__ is a second name for your program."""
    modules = sorted(sys.modules.items())
    return {name: module for name, module in modules if is_yours(module) and name != "__mp_main__"}


def is_yours(module: Any) -> bool:
    """Whether it comes from a Python file that is neither installed nor of the standard library."""
    file = str(getattr(module, "__file__", ""))
    if re.search("/(site|dist)-packages/", file) or file.startswith(os.path.dirname(os.__file__)):
        return False
    return file.endswith(".py") and os.path.isfile(file)


def compare_records(one: dict, other: dict, here: str, there: str) -> dict:
    """A phrase for each difference. Only keys that both have count, so old records stay valid."""
    return {
        key: f"{key} is {value} {here}, but {other[key]} {there}"
        for key, value in one.items()
        if other.get(key, value) != value
        and not (
            key.startswith("the fingerprint") and math.isclose(value, other[key], rel_tol=1e-3)
        )
    }


def require_agreement(record: dict) -> None:
    by_rank = gather(record)
    for rank, theirs in enumerate(by_rank):
        if found := compare_records(by_rank[0], theirs, "on rank 0", f"on rank {rank}"):
            raise Stop(
                f"the ranks disagree: {'; '.join(found.values())}. Give all the same code, flags,"
                " data and folder for the checkpoint, and sort any set or folder's listing."
            )


def describe_value(value: Any) -> str:
    """Text that is the same in every process, unlike an address or the order of a set."""
    value = sorted(value) if isinstance(value, set) else value
    return re.sub(r" at 0x\w+|(?<=\d)\.0$", "", f"{value}")  # and 1.0 is 1


def digest_of(value: Any) -> int:
    return zlib.crc32(repr(value).encode())


# ==== 6. Ranks and launching ======================================================================


def gather(value: Any, group: Any = None) -> list:
    """Every rank's value, on every rank."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group)
    return values


@contextmanager
def together(group: Any = None) -> Iterator:
    """Wait for every rank to finish the block. If one raised Stop, all do."""
    stop = None
    try:
        yield
    except Stop as error:
        stop = error
    for stop_of_a_rank in filter(None, gather(stop, group)):
        raise stop_of_a_rank


def emit(*words: str, **fields: object) -> None:
    """One write per line, so that the lines of several processes don't interleave."""
    pairs = [f"{key}={value}" for key, value in fields.items()]
    print(" ".join([*words, *pairs]) + "\n", end="", flush=True)


def print_warning(text: str) -> None:
    if dist.get_rank() == 0:
        print(f"warning: {text}", file=sys.stderr)


def worker(job: Job, url: str, args: Namespace) -> None:
    """One rank, however it was launched."""
    functions = vars(args).pop("_functions", {})  # those that were given to main()
    your_worker = functions.pop("worker", None)
    globals().update(functions)
    if your_worker:
        return your_worker(job, url, args)
    device = prepare_process(job, args)
    store = connect_ranks(job, url, device, args.timeout)
    try:
        run_task(job, device, args)
    except Stop as stop:
        if store.add(f"{socket.gethostname()} said {stop}", 1) == 1:  # each node says it once
            print(f"error: {stop}", file=sys.stderr)
        time.sleep(0.5)  # a launcher kills the other ranks as soon as one exits, so let them print
        sys.exit(1)
    finally:
        # Loader workers outlive SIGTERM, so after an error Python would wait for them for ever.
        signal.signal(SIGCHLD, SIG_DFL)  # or torch reports their end as a crash
        for child in mp.active_children():
            if child.daemon:
                child.kill()
    signal.signal(SIGTERM, SIG_DFL)
    dist.destroy_process_group()


def run_task(job: Job, device: torch.device, args: Namespace) -> None:
    """From the flags to the `done` line."""
    record = vars(args).pop("_record") | code_digests()  # now, as you may edit while the data loads
    with together():
        if args.checkpoint and job.rank == 0:
            claim_checkpoint(args.checkpoint, args.resume)

    seed = np.random.SeedSequence([args.seed]).generate_state(1).item()
    train_set, test_set = load_in_turn(job, seed, args)
    if not job.world_size <= args.batch_size <= len(train_set):
        raise Stop(
            f"--batch-size is for all ranks together, and must be from {job.world_size}, the ranks,"
            f" to {len(train_set)}, the training samples."
        )
    seed_generators(seed)
    model = prepare_model(args).to(device)  # which may import more of your files
    run = Run(model, train_set, test_set, job, device, args, code_digests() | record)
    record_data(run, "samples", train_set)
    record_data(run, "test_samples", test_set)
    saving = f"every {args.checkpoint_every} steps to {'a' if args.checkpoint else 'no'} file"
    require_agreement(run.record | {"saving": saving})

    run.seed("fit")
    fit(run)
    run.finish()
    if job.rank == 0:
        emit(
            "done",
            dataset=getattr(train_set, "reported_as", type(train_set).__name__),
            world_size=job.world_size,
            steps=run.step,
            **run.report,
            samples_per_s=round(run.steps_timed * args.batch_size / run.seconds),
        )


def prepare_process(job: Job, args: Namespace) -> torch.device:
    if job.launcher in ("spawn", "torchrun"):
        end_with_parent()
    # KeyboardInterrupt can't end a collective, and mp.spawn takes it for success.
    signal.signal(SIGINT, SIG_DFL)
    # A forked process would inherit the handler that only takes note of SIGTERM. It would also
    # abort if it collected its parent's pinned memory, so freeze all that it inherits.
    os.register_at_fork(after_in_child=lambda: signal.signal(SIGTERM, SIG_DFL))
    os.register_at_fork(after_in_child=gc.freeze)
    # torch.compile sets this variable while its threads start g++. Adding one then can move the
    # environment in memory, and g++ fails to start with "Bad address". So add it first.
    environ.setdefault("_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR", "")
    if "OMP_NUM_THREADS" not in environ:  # or each rank starts a thread per core, and they fight
        torch.set_num_threads(torch.get_num_threads() // job.local_size or 1)
    # The first optimizer imports modules that hold on to the process group, if there is one by
    # then. Its threads would outlive the interpreter, and now and then abort a finished run.
    torch.optim.SGD([torch.zeros(1)])
    gc.freeze()  # or Python spends up to a second at exit on collecting torch's modules

    if gpus := count_gpus(args.device):
        index = 0 if job.gpus_bound else job.local_rank  # the global rank is wrong on a second node
        if index >= gpus:  # wrapping around would put two ranks on a GPU, which NCCL rejects
            sys.exit(
                f"error: {job.local_size} ranks on this node but {gpus} GPU(s). Start at most"
                f" {gpus}, or use --device cpu."
            )
        torch.cuda.set_device(index)  # first, or every rank also takes memory on GPU 0
        return torch.device("cuda", index)
    # With all cores busy, gloo's threads keep interrupting each other, and every exchange is slow.
    # Under this Linux policy, a thread that wakes up waits for its turn.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    return torch.device("cpu")


def count_gpus(wanted: str) -> int:
    if wanted != "cpu" and torch.cuda.is_available():  # device_count() counts unusable GPUs too
        return torch.cuda.device_count()
    if wanted == "cuda":
        sys.exit("error: --device cuda, but torch can use no GPU. Check nvidia-smi and the driver.")
    return 0


def end_with_parent() -> None:
    """A process that gets SIGKILL cannot end its children, so they watch it."""
    parent = getattr(mp.parent_process(), "pid", os.getppid())

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def connect_ranks(job: Job, url: str, device: torch.device, timeout: float) -> dist.Store:
    """Join the process group, and prove that it works."""
    advice = "rendezvous failed. Check MASTER_ADDR, that the port is free and every rank started"

    def give_up(cause: object = f"no answer within --timeout {timeout:g} s") -> None:
        print(f"error: rank {job.rank}: {advice} ({cause}).", file=sys.stderr)
        os._exit(1)

    # A timer of our own: connection retries overrun torch's, and NCCL's set-up ignores it.
    timer = threading.Timer(timeout, give_up)
    timer.start()
    backend = "nccl" if device.type == "cuda" else "gloo"
    try:
        if environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            # If torchrun was killed while we imported torch, don't wait for the next on its port.
            socket.create_connection((environ["MASTER_ADDR"], env_number("MASTER_PORT")))
        limit = timedelta(seconds=timeout)
        store, *_ = next(dist.rendezvous(url, job.rank, job.world_size, timeout=limit))
        store = dist.PrefixStore(name_this_attempt(store, job), store)
        choose_gloo_interface(store, job)
        # CPU tensors and objects go over gloo, so ranks can agree without waiting for their GPUs.
        backends = "cpu:gloo,cuda:nccl" if backend == "nccl" else backend
        dist.init_process_group(backends, None, limit, job.world_size, job.rank, store)
        advice = "first collective failed. Try NCCL_DEBUG=INFO, and then NCCL_P2P_DISABLE=1"
        dist.all_reduce(probe := torch.ones(1, device=device))
        probe.item()  # NCCL only queued the work
    except Exception as error:
        give_up(error)
    timer.cancel()
    if job.rank == 0:
        emit(
            "start",
            launcher=job.launcher,
            backend=backend,
            world_size=job.world_size,
            device=device.type,
        )
    return store


def name_this_attempt(store: dist.Store, job: Job) -> str:
    """After a restart, torchrun's store still holds the addresses of the ranks that died.

    Its restart count can differ between nodes, so the ranks ask rank 0 for a new prefix instead.
    """
    unique = os.urandom(8).hex()
    if job.rank:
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


def choose_gloo_interface(store: dist.Store, job: Job) -> None:
    """Use the interface that leads to the master.

    Left alone, gloo advertises what this host's own name resolves to. On Debian and Ubuntu that is
    127.0.1.1, which no other host can reach. So the master learns its address from the last rank.
    """
    if job.rank == job.world_size - 1:
        master = environ.get("MASTER_ADDR", "localhost")
        with suppress(OSError):  # for IPv6, gloo is left to choose
            master = socket.gethostbyname(master)
        store.set("master", master)
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((store.get("master"), 1))  # sends nothing, but picks our address
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # an interface with no address, or a system other than Linux
                reply = fcntl.ioctl(probe, 0x8915, name.encode().ljust(40, b"\0"))  # SIOCGIFADDR
                if socket.inet_ntoa(reply[20:24]) == probe.getsockname()[0]:
                    environ.setdefault("GLOO_SOCKET_IFNAME", name)


def find_job() -> Job:
    """Read the launcher from the environment, since a mode flag can be forgotten."""
    if (
        "RANK" in environ and "WORLD_SIZE" in environ
    ):  # first, because torchrun may itself run under srun
        launcher = "srun" if "SLURM_STEP_ID" in environ else "env"
        if "TORCHELASTIC_RUN_ID" in environ:
            launcher = "torchrun"
        local = env_number("LOCAL_RANK"), env_number("LOCAL_WORLD_SIZE") or 1
        return Job(launcher, env_number("RANK"), env_number("WORLD_SIZE"), *local)
    if env_number("OMPI_COMM_WORLD_SIZE") > 1 or env_number("MPI_LOCALNRANKS"):
        sys.exit(
            "error: under mpirun or mpiexec, each copy would run alone. Use"
            " `torchrun --nproc_per_node=N SCRIPT`, or `srun python SCRIPT`."
        )
    if "SLURM_PTY_PORT" in environ and env_number("SLURM_TASK_PID") != os.getpid():
        # A command typed into `srun --pty bash` is no task. Only a real task lacks a terminal.
        with suppress(OSError), open("/dev/tty"):
            return Job()
    if tasks := env_number("SLURM_STEP_NUM_TASKS"):
        return srun_job(tasks)
    tasks = env_number("SLURM_NTASKS") or env_number("SLURM_JOB_NUM_NODES")
    if (
        "SLURM_PROCID" in environ and tasks > 1
    ):  # a batch script: a salloc shell has no SLURM_PROCID
        sys.exit(f"error: this job has {tasks} tasks, but only one was started. Use `srun python`.")
    return Job()


def srun_job(tasks: int) -> Job:
    """Unlike torchrun and run_slurm.sh, bare srun doesn't say where the ranks meet."""
    here = len(environ["SLURM_GTIDS"].split(","))
    if here < tasks and "MASTER_ADDR" not in environ:  # a node's Slurm name need not resolve
        with stop_on_error("cannot find the first node. Set MASTER_ADDR, or use run_slurm.sh"):
            nodes = check_output(
                ["scontrol", "show", "node", environ["SLURM_STEP_NODELIST"]], text=True
            )
            environ["MASTER_ADDR"] = re.findall(r"NodeAddr=(\S+)", nodes)[0]
    environ.setdefault("MASTER_ADDR", "127.0.0.1")
    # All tasks must arrive at one port, which other jobs and steps on the node don't use. The
    # kernel gives those from 32768 on to any connection, so stay below.
    port = 20000 + (env_number("SLURM_JOB_ID") * 97 + env_number("SLURM_STEP_ID")) % 12000
    environ.setdefault("MASTER_PORT", str(port))
    # Slurm has given each task GPUs of its own if the node has enough for all that they see.
    bound = here * torch.cuda.device_count() <= env_number("SLURM_GPUS_ON_NODE")
    return Job("srun", env_number("SLURM_PROCID"), tasks, env_number("SLURM_LOCALID"), here, bound)


def env_number(name: str) -> int:
    return int(environ.get(name, 0))


def spawn_ranks(world_size: int, args: Namespace) -> None:
    gc.freeze()  # for a quick exit
    with tempfile.TemporaryDirectory() as folder:
        url = f"file://{folder}/store"  # the ranks meet in a file, so no port can be taken
        # spawn calls spawned_rank(rank, *args), so the rank is not among the `args`.
        ranks = mp.spawn(spawned_rank, args=(world_size, url, args), nprocs=world_size, join=False)

        def forward(signum: int, _: object) -> None:
            for process in ranks.processes:
                if process.is_alive():
                    os.kill(process.pid, signum)

        signal.signal(SIGTERM, forward)
        signal.signal(SIGINT, forward)
        try:
            while not ranks.join(grace_period=3):
                pass
        except mp.ProcessExitedException as error:
            sys.exit(f"the run has stopped: {error}")


def spawned_rank(rank: int, world_size: int, url: str, args: Namespace) -> None:
    worker(Job("spawn", rank, world_size, rank, world_size), url, args)


def at_least(minimum: float, kind: type = int) -> Callable:
    def number(text: str) -> Any:
        if not minimum <= kind(text) < 2**31:
            raise argparse.ArgumentTypeError(f"must be at least {minimum} and below 2**31")
        return kind(text)

    return number


def parse_args() -> Namespace:
    parser = argparse.ArgumentParser(
        formatter_class=argparse.ArgumentDefaultsHelpFormatter, parents=[FLAGS]
    )
    add = parser.add_argument
    add("--dataset", choices=["auto", "mnist", "synthetic"], default="auto", help="for the demo")
    add("--data-dir", type=Path, default="./data", help="where the data is; the demo: MNIST/raw")
    add("--workers", type=at_least(0), default=0, help="loader processes per rank")
    add("--batch-size", type=at_least(1), default=128, help="samples per step, over all ranks")
    add("--micro-batch-size", type=at_least(1), help="most samples in a rank's model at once")
    add("--epochs", type=at_least(1), default=1, help="passes, without a last partial batch")
    add("--lr", type=at_least(1e-12, float), default=0.01, help="peak learning rate")
    add("--checkpoint", type=Path, help="file to save to; all ranks must see it")
    add("--checkpoint-every", type=at_least(1), default=100, help="steps between checks and saves")
    add("--resume", action="store_true", help="carry on from --checkpoint, if it exists")
    add("--force", action="store_true", help="resume although the task or its flags have changed")
    add("--init-from", type=Path, help="checkpoint or state dict whose weights to start from")
    add("--compile", action="store_true", help="use torch.compile")
    add("--bf16", action="store_true", help="train, but not test, under bfloat16 autocast")
    add("--nprocs", type=at_least(1), help="ranks under plain python; unset: one per GPU, or 2")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto: GPUs if any")
    add("--seed", type=at_least(0), default=0, help="for the weights, the order and all else")
    add("--timeout", type=at_least(1, float), default=300, help="seconds to wait for other ranks")
    add("--local-rank", "--local_rank", help=argparse.SUPPRESS)  # from torch.distributed.launch
    # argparse has no public list of a parser's flags or defaults.
    parser.set_defaults(**FLAGS._defaults)  # yours win
    args = parser.parse_args()

    # After a requeue or a restart, nobody is there to add the flag.
    restarts = env_number("SLURM_RESTART_COUNT") + env_number("TORCHELASTIC_MAX_RESTARTS")
    args.resume |= args.force or environ.get("RESUME") == "1" or restarts > 0

    # Of your own flags, only those that were typed count, since a default may come from the clock.
    typed = vars(parser.parse_args(namespace=Namespace(**dict.fromkeys(vars(args)))))
    args._record = {key: vars(args)[key] for key in ("seed", "batch_size", "epochs", "lr", "bf16")}
    args._record["init_from"] = str(args.init_from)
    args._record["what was typed for your own flags"] = {
        flag.dest: describe_value(value)
        for flag in FLAGS._actions
        if (value := typed.get(flag.dest)) is not None and "Path(" not in repr(value)
    }
    return args


def main(**functions: Callable) -> None:
    """Takes your own version of any function of parts 1 and 2, or of `worker`, by its name.

    They replace the script's. So if yours calls the one that it replaces, get that one first, with
    `from ddp_mnist import fit as scripts_fit`. Only `worker` may simply call ddp_mnist.worker.
    """
    if unknown := functions.keys() - globals():
        raise TypeError(f"main() takes no {unknown}. It takes the functions of parts 1 and 2.")
    args = parse_args()
    args._functions = functions  # a spawned rank is a new process, and gets nothing but `args`
    job = find_job()
    if job.launcher == "python":
        spawn_ranks(args.nprocs or count_gpus(args.device) or 2, args)
    else:
        worker(job, "env://", args)


# ==== The demo's data: delete this section once load_datasets is yours ============================


class Batch(NamedTuple):
    inputs: Tensor
    labels: Tensor


class Digits:
    def __init__(self, name: str, images: Any, labels: Any) -> None:
        self.reported_as = name
        self.images = torch.as_tensor(images)[:, None]
        self.labels = torch.as_tensor(labels)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> Batch:
        return Batch((self.images[index] / 255 - 0.1307) / 0.3081, self.labels[index])

    def __getitems__(self, indices: list[int]) -> Batch:
        """The loader prefers this. One indexing per batch is far cheaper than one per image."""
        return self[torch.tensor(indices)]


def load_digits(args: Namespace) -> Any:
    if args.dataset != "synthetic":
        from torchvision.datasets import MNIST  # slow to import, so only where it is needed

        socket.setdefaulttimeout(5)  # the download has no timeout of its own
        try:
            both = [MNIST(args.data_dir, train, download=True) for train in (True, False)]
            return [Digits("mnist", mnist.data, mnist.targets) for mnist in both]
        except Exception as error:
            raw = args.data_dir / "MNIST/raw"
            problem = f"cannot get MNIST ({error!r}). Put its four archives in {raw}"
            if args.dataset == "mnist" or not raw.is_dir() or any(raw.iterdir()):
                raise Stop(f"{problem}, in place of any that is damaged.") from None
            print_warning(f"{problem}. Training on synthetic digits: the accuracy is not MNIST's.")
        finally:
            socket.setdefaulttimeout(None)
    return draw_digits(2560, seed=0), draw_digits(1000, seed=1)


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
