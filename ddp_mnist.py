# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.9", "torchvision>=0.24", "tqdm"]
# ///
"""Data-parallel training whose result depends on neither the launcher nor the number of ranks.

The usual loop hangs, counts test samples twice and cannot resume, because every rank (one process,
on one GPU) keeps its own idea of where it is. Here the batch, the learning rate and the random
state are functions of (seed, step), and the ranks take every other decision together.

    python ddp_mnist.py                        # one rank per GPU, or 2 on the CPU
    torchrun --nproc_per_node=2 ddp_mnist.py   # also with --nnodes
    srun python ddp_mnist.py --checkpoint run.pt

Part 1 is your task, and all that you need to edit. Part 2 is the loop. Part 3 is the machinery:
stopping, saving and launching. The demo's data comes last, and can be deleted.
"""

import argparse
import copy
import faulthandler
import gc
import gzip
import hashlib
import http.client
import itertools
import math
import os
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
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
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
from torch.utils.data import DataLoader, Dataset, default_collate
from tqdm import tqdm

# ==== 1. Yours: the whole task, in plain single-device PyTorch ====================================


def build_model() -> nn.Module:
    """Whatever is learned belongs in here.

    A model that is partly in eval mode stays so. One that is wholly in it is put in train mode.
    """
    model = nn.Sequential(
        nn.Conv2d(1, 8, 5),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Conv2d(8, 32, 5),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(512, 128),
        nn.ReLU(inplace=True),
        nn.Linear(128, 10),
    )
    return model.to(memory_format=torch.channels_last)  # much faster pooling


def load_datasets(args: argparse.Namespace) -> tuple[Any, Any]:
    """The training set and the test set: any map-style Datasets, or lists. This may download."""
    return _load_digits(args)


def collate(batch: Any) -> Any:
    """Join a list of samples into any nesting of tuples, lists and dicts. Pad them here."""
    if hasattr(batch, "_fields"):  # a named tuple: the demo's data set has joined them already
        return batch
    return default_collate(batch)


def compute_metrics(model: nn.Module, batch: Any) -> dict[str, Tensor]:
    """One value per item, where an item is a sample, a token or a pixel. "loss" is trained on.

    The batch's tensors are on the device. Each key is averaged for you, so divide by nothing, and
    leave out padding with `values[mask]`. A scalar counts once for each sample of its batch, so an
    exact mean per token needs a value per token.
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


class Job(NamedTuple):
    """This process's place among the copies of the script that were launched."""

    launcher: str = "python"
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    gpus_bound: bool = False  # the GPUs that this process sees are its alone


class _MicroBatch(NamedTuple):
    data: Any  # what collate returned, on the device
    samples: int
    is_last: bool  # of its step


class _Tally(NamedTuple):
    loss_sum: Tensor  # of this rank
    items: int  # of all ranks
    stop: bool  # some rank has had SIGTERM


def train(
    model: nn.Module,
    dataset: Any,
    job: Job,
    device: torch.device,
    args: argparse.Namespace,
    test_set: Any = (),
    report: dict[str, str] | None = None,  # is filled with the last test's results
) -> tuple[int, float]:
    """Returns the steps done in all, and this run's samples per second."""
    optimizer = build_optimizer(model, args)
    peak_lrs = [float(group["lr"]) for group in optimizer.param_groups]
    supervisor = _Supervisor(model, optimizer, dataset, test_set, job, device, args, report)
    start, total = supervisor.restore(), supervisor.total
    if start == total:  # a finished checkpoint is only tested
        with supervisor.watching(start):
            supervisor.test(total)
        return total, 0

    first_batch = _first_batch(dataset, job, device, args)
    task = _ModelWithLoss(model, device, args.bf16)
    if args.compile:
        task.compile()
    # DDP's options go here, such as find_unused_parameters=True if some parameters get no gradient.
    ddp = DistributedDataParallel(task, gradient_as_bucket_view=True)
    _warm_up(ddp, first_batch)

    seed_everything(device, args.seed, job.rank, start)  # loader workers derive their seeds from it
    indices = shards(len(dataset), range(start, total), job, args)
    batches = _micro_batches(dataset, indices, device, args)
    with supervisor.watching(start) as watchdog:
        for step in range(start + 1, total + 1):
            seed_everything(device, args.seed, job.rank, step)  # so no random state needs saving
            model.zero_grad()
            tally = _forward_and_backward(ddp, batches, args.batch_size, watchdog)
            # The gradients are now the mean over all ranks. Clip them here if you need to.
            for group, peak in zip(optimizer.param_groups, peak_lrs, strict=True):
                group["lr"] = peak * float(lr_factor(step, total))
            optimizer.step()
            supervisor.after_step(step, tally)  # progress bar, NaN check, checkpoints, SIGTERM
            if step % supervisor.per_epoch == 0:
                supervisor.after_epoch(step)  # tests the model, and prints the epoch's line
                # To keep a best model, compare supervisor.metrics["loss"] here, and let rank 0
                # save. Put the score in that file too: a resumed run forgets your variables.
    return total, (total - start) * args.batch_size / supervisor.training_seconds


def _forward_and_backward(
    ddp: DistributedDataParallel, batches: Iterator[_MicroBatch], batch_size: int, watchdog: Any
) -> _Tally:
    """Take one step's micro-batches, and leave the gradient of the mean loss over all items."""
    ranks = dist.get_world_size()
    loss_sum: Any = 0
    items = 0
    for batch in batches:
        with nullcontext() if batch.is_last else ddp.no_sync():  # exchange gradients only once
            loss, count = _sum_and_count(ddp(batch.data), batch.samples)
            items += count
            if batch.is_last:
                # Tell all ranks our count and any SIGTERM. A CPU tensor need not wait for the GPU.
                # On gloo, all-to-all takes one round of messages, and other collectives take more.
                for_each_rank = torch.tensor([[items, watchdog.stop_asked]] * ranks)
                by_rank = torch.empty_like(for_each_rank)
                counting: Any = dist.all_to_all_single(by_rank, for_each_rank, async_op=True)
            # Every item must weigh the same, so scale the sum. `ranks` undoes DDP's averaging.
            (loss * (ranks / batch_size)).backward()
        loss_sum += loss.detach()
        if batch.is_last:
            break
    counting.wait()
    all_items, stops = by_rank.sum(0).tolist()
    if all_items not in (0, batch_size):  # items are tokens or pixels: divide by their number
        for parameter in ddp.parameters():
            if parameter.grad is not None:
                parameter.grad *= batch_size / all_items
    return _Tally(loss_sum, all_items, stops > 0)


def shards(size: int, steps: range, job: Job, args: argparse.Namespace) -> Iterator[list[int]]:
    """This rank's part of each step's batch. All ranks take every step, so none waits in vain."""
    for step in steps:
        epoch, batch = divmod(step, size // args.batch_size)
        if batch == 0 or step == steps.start:
            # Unlike default_rng, RandomState gives the same order in every version of NumPy.
            order = np.random.RandomState([args.seed, epoch]).permutation(size)
        whole_batch = order[batch * args.batch_size : (batch + 1) * args.batch_size]
        yield whole_batch[job.rank :: job.world_size].tolist()


# ==== 3. Machinery: nothing from here on knows your task ==========================================

# ---- Loss and metrics ----------------------------------------------------------------------------


class _ModelWithLoss(nn.Module):
    """DDP and torch.compile wrap this, so that compute_metrics gets the bare model."""

    def __init__(self, model: nn.Module, device: torch.device, bf16: bool) -> None:
        super().__init__()
        self.model = model
        self.device_type = device.type
        self.bf16 = bf16

    def forward(self, batch: Any) -> Tensor:
        with torch.autocast(self.device_type, torch.bfloat16, enabled=self.bf16):
            loss = compute_metrics(self.model, batch)["loss"]
        if not loss.requires_grad and loss.numel() == 0:  # the others still wait for our gradients
            return torch.cat([parameter.flatten()[:0] for parameter in self.parameters()])
        return loss


def _sum_and_count(values: Tensor, samples: int) -> tuple[Tensor, int]:
    if values.ndim == 0:
        return values.double() * samples, samples
    return values.sum(dtype=torch.float64), values.numel()


def _warm_up(ddp: DistributedDataParallel, batch: Any) -> None:
    """DDP regroups its gradients after its first backward pass, which changes their rounding.

    Spending that pass here keeps a resumed run bit-identical to one that was never stopped.
    """
    # torch.compile would add this while its threads start g++, which can fail with "Bad address".
    os.environ.setdefault("_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR", "")
    buffers = [buffer.clone() for buffer in ddp.buffers()]
    ddp(batch).sum().backward()
    for buffer, before in zip(ddp.buffers(), buffers, strict=True):
        buffer.copy_(before)


@torch.no_grad()
def _test(
    model: nn.Module,
    dataset: Any,
    job: Job,
    device: torch.device,
    args: argparse.Namespace,
    keep_going: Callable[[], bool] = lambda: True,
) -> dict[str, float]:
    """The mean of each metric. This runs the bare model: DDP would wait for ranks that are done."""
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)  # BatchNorm's statistics differ by rank, and rank 0's are saved
    mine = range(job.rank, len(dataset), job.world_size)  # DistributedSampler would add duplicates
    size = math.ceil(args.batch_size / job.world_size)
    indices = (list(mine[first : first + size]) for first in range(0, len(mine), size))
    sums: Any = Counter()
    counts: Counter[str] = Counter()
    modes = [(module, module.training) for _, module in model.named_modules(remove_duplicate=False)]
    model.eval()
    for batch in _micro_batches(dataset, indices, device, args):
        for key, values in compute_metrics(model, batch.data).items():
            total, count = _sum_and_count(values, batch.samples)
            sums[key] += total
            counts[key] += count
        if not keep_going():
            break
    for module, training in modes:  # parents come first, so each child has the last word
        module.train(training)

    all_sums: Any = Counter()
    all_counts: Counter[str] = Counter()
    for their_sums, their_counts in gather(({key: sums[key].item() for key in sums}, counts)):
        all_sums.update(their_sums)
        all_counts.update(their_counts)
    return {key: all_sums[key] / items if items else math.nan for key, items in all_counts.items()}


def evaluate(
    model: nn.Module, dataset: Any, job: Job, device: torch.device, args: argparse.Namespace
) -> tuple[int, int]:
    """For programs that import this script: the samples that were right, and those seen."""
    accuracy = _test(model, dataset, job, device, args)["accuracy"] if len(dataset) else 0
    return round(accuracy * len(dataset)), len(dataset)


# ---- Supervising the run -------------------------------------------------------------------------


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


class _Watchdog:
    """Turns SIGTERM into a request to stop, and prints the stack if this rank gets stuck."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.stop_asked = False
        self.progressed = True

    def keep_going(self) -> bool:
        self.progressed = True
        return not self.stop_asked

    @contextmanager
    def running(self) -> Iterator[None]:
        # Python runs no signal handler while a read is stuck, but it does write to this socket.
        signals, wakeup = socket.socketpair()
        signals.settimeout(0.25)
        wakeup.setblocking(False)
        old_wakeup = signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "stop_asked", True))
        thread = threading.Thread(target=self.watch, args=[signals], daemon=True)
        thread.start()
        with signals, wakeup:
            try:
                yield
            finally:
                signal.set_wakeup_fd(old_wakeup)
                wakeup.shutdown(socket.SHUT_WR)
                thread.join()
                faulthandler.cancel_dump_traceback_later()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # nothing is left to save

    def watch(self, signals: socket.socket) -> None:
        while True:
            if self.progressed:
                self.progressed = False
                faulthandler.dump_traceback_later(self.timeout, file=2)
            with suppress(TimeoutError):
                signum = signals.recv(1)
                if signum == bytes([signal.SIGTERM]):
                    return faulthandler.dump_traceback_later(self.timeout, file=2, exit=True)
                if not signum:
                    return


@dataclass
class _Supervisor:
    """All that a run does besides learning. Every rank makes the same calls in the same order."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    dataset: Any
    test_set: Any
    job: Job
    device: torch.device
    args: argparse.Namespace
    report: dict[str, str] | None

    def __post_init__(self) -> None:
        args, samples = self.args, len(self.dataset)
        self.recipe = {"dataset": name_of(self.dataset), "samples": samples}
        self.recipe |= {key: getattr(args, key) for key in ("seed", "batch_size", "epochs", "lr")}
        saving = args.checkpoint_every if args.checkpoint else None
        _refuse_differences(test_samples=len(self.test_set), checkpoint_every=saving, **self.recipe)
        if args.batch_size > samples:
            raise Stop(
                f"--batch-size {args.batch_size} is more than the {samples} training samples."
            )
        self.per_epoch = samples // args.batch_size
        self.total = args.epochs * self.per_epoch
        self.watchdog = _Watchdog(getattr(args, "timeout", 300))
        self.loss_sum: Any = 0  # of this rank, in this epoch
        self.items = 0
        self.training_seconds = 0.0

    def restore(self) -> int:
        """Load --checkpoint or else --init-from, and set the modes. Returns the steps done."""
        path, init_from = self.args.checkpoint, getattr(self.args, "init_from", None)
        step = resume(self.model, self.optimizer, self.recipe, self.job, path) if path else 0
        with together():
            if init_from and not step:
                _load_weights(self.model, init_from)
        frozen = [name for name, module in self.model.named_modules() if not module.training]
        if len(frozen) == len(list(self.model.modules())):  # pretrained models often arrive so
            self.model.train()
        elif frozen and self.job.rank == 0:
            warn(
                f"{len(frozen)} module(s), from {frozen[0] or 'the model itself'} on, stay in eval"
                " mode. If they are not frozen on purpose, call model.train() in build_model."
            )
        return step

    @contextmanager
    def watching(self, start: int) -> Iterator[_Watchdog]:
        hide = True if self.job.rank else None  # None: show the bar only in a terminal
        self.bar = tqdm(total=self.total, initial=start, disable=hide, leave=False)
        began = time.monotonic()
        with self.bar, self.watchdog.running():
            yield self.watchdog
            self.training_seconds += time.monotonic() - began

    def after_step(self, step: int, tally: _Tally) -> None:
        self.loss_sum += tally.loss_sum
        self.items += tally.items
        self.watchdog.progressed = True
        self.bar.update()
        epoch_ends = step % self.per_epoch == 0  # save then too, so that no test can lose a step
        path = self.args.checkpoint
        save_due = path and (tally.stop or epoch_ends or step % self.args.checkpoint_every == 0)
        if save_due or epoch_ends or step % 50 == 0:  # not at every step: it waits for the device
            self.check_finite(step)
        if save_due:
            save(self.model, self.optimizer, self.recipe, step, self.job, path)
        if tally.stop:
            self.stop(step)

    def check_finite(self, step: int) -> None:
        norm = nn.utils.get_total_norm([weight.detach() for weight in self.model.parameters()])
        sums = torch.tensor([self.loss_sum.item(), norm.item()], dtype=torch.float64)
        dist.all_reduce(sums)
        if not sums.isfinite().all():
            advice = "Lower --lr, or check the data."
            raise Stop(f"the loss or the weights are not finite at step {step}. {advice}")
        loss_sum, _ = sums.tolist()
        self.mean_loss = loss_sum / max(self.items, 1)
        self.bar.set_postfix(loss=self.mean_loss, refresh=False)

    def after_epoch(self, step: int) -> None:
        results = self.test(step)
        if self.job.rank == 0:
            self.bar.clear()
            emit(epoch=step // self.per_epoch, step=step, loss=f"{self.mean_loss:.6f}", **results)
        self.loss_sum = self.items = 0

    def test(self, step: int) -> dict[str, str]:
        began = time.monotonic()
        seed_everything(self.device, self.args.seed, self.job.rank, step)
        keep_going = self.watchdog.keep_going
        self.metrics = _test(
            self.model, self.test_set, self.job, self.device, self.args, keep_going
        )
        if any(gather(self.watchdog.stop_asked)):
            self.stop(step)
        self.training_seconds -= time.monotonic() - began
        results = {
            f"test_{key}": format(mean, ".4f" if key == "accuracy" else ".7g")
            for key, mean in self.metrics.items()
        }
        if self.report is not None:
            self.report.update(results)
        return results

    def stop(self, step: int) -> None:
        path = self.args.checkpoint
        outcome = f"Rerun to resume from {path}" if path else "No --checkpoint was given"
        raise Stop(f"stopped by SIGTERM at step {step} of {self.total}. {outcome}.")


def _refuse_differences(**settings: object) -> None:
    first, *others = gather(settings)
    for rank, theirs in enumerate(others, 1):
        for key in first:
            if theirs[key] != first[key]:
                both = f"{key}={first[key]} on rank 0, but {key}={theirs[key]} on rank {rank}"
                raise Stop(f"the ranks disagree: {both}. Give all the same flags and data.")


# ---- Loading data --------------------------------------------------------------------------------


class _TryAgain(Stop):
    """_TryAgain(warning, changes) makes all ranks load anew, with those `args` changed."""


def load_in_turn(job: Job, args: argparse.Namespace) -> tuple[Any, Any]:
    """Rank 0, then one rank of each other node, then the rest: one download for each folder."""
    # Go by host and folder, since some launchers make every local rank 0.
    places = gather((socket.gethostname(), args.data_dir.resolve()))
    first_of_its_node = places.index(places[job.rank]) == job.rank
    my_turn = 0 if job.rank == 0 else 1 if first_of_its_node else 2
    try:
        for turn in range(3):
            with together():
                if turn == my_turn:
                    seed_everything(torch.device("cpu"), args.seed)  # so random splits agree
                    datasets = load_datasets(args)
        return datasets
    except _TryAgain as error:
        warning, changes = error.args
        if job.rank == 0:
            warn(warning)
        vars(args).update(changes)
        return load_in_turn(job, args)


def name_of(dataset: Any) -> str:
    return getattr(dataset, "reported_as", type(dataset).__name__)


def _first_batch(dataset: Any, job: Job, device: torch.device, args: argparse.Namespace) -> Any:
    """One micro-batch, which every rank reads under the same seed. Warns if their copies differ."""
    digest = hashlib.sha256()

    def hash_and_move(tensor: Tensor) -> Tensor:
        values = tensor.detach().to_dense().clone(memory_format=torch.contiguous_format)
        digest.update(values.view(-1).view(torch.uint8).numpy().data)
        return tensor.to(device)

    seed_everything(device, args.seed)
    indices = shards(len(dataset), range(1), job._replace(rank=0), args)
    # Let --workers read it. If the data set opened a file in this process, the loader workers that
    # are forked later would share its position in that file, and read each other's samples.
    batch = next(_micro_batches(dataset, indices, torch.device("cpu"), args))
    data = _map_tensors(hash_and_move, batch.data)
    for rank, (samples, theirs) in enumerate(gather((batch.samples, digest.digest()))):
        if job.rank == 0 and samples == batch.samples and theirs != digest.digest():
            warn(
                f"ranks 0 and {rank} read different samples for the same index. The likely cause"
                " is a set or a folder listing that load_datasets has not sorted."
            )
            break
    return data


def _micro_batches(
    dataset: Any, indices: Iterable[list[int]], device: torch.device, args: argparse.Namespace
) -> Iterator[_MicroBatch]:
    """Load each list of indices, in even parts of at most --micro-batch-size."""

    def split() -> Iterator[tuple[list[int], bool]]:
        for whole in indices:
            parts = math.ceil(len(whole) / (getattr(args, "micro_batch_size", None) or len(whole)))
            for part in range(parts):
                yield whole[part::parts], part == parts - 1

    to_load, loaded = itertools.tee(split())
    batches = load(dataset, (part for part, _ in to_load), device, args.workers)
    move = partial(Tensor.to, device=device, non_blocking=True)
    return (
        _MicroBatch(_map_tensors(move, batch), len(part), is_last)
        for batch, (part, is_last) in zip(batches, loaded, strict=True)
    )


def _map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, MutableMapping):
        batch = copy.copy(batch)
        batch.update({key: _map_tensors(function, value) for key, value in batch.items()})
    elif isinstance(batch, tuple | list):
        values = [_map_tensors(function, value) for value in batch]
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    return batch


def load(
    dataset: Any, indices: Iterable[list[int]], device: torch.device, workers: int
) -> Iterator[Any]:
    linux = sys.platform == "linux"
    loader = DataLoader(
        dataset,
        batch_sampler=indices,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        collate_fn=collate,
        worker_init_fn=shield_loader if linux else None,
        # Forked workers cope with lambdas in transforms, and loaders don't touch CUDA.
        multiprocessing_context="fork" if workers and linux else None,
    )
    return iter(loader)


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
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is too slow for every step
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


# ---- Checkpoints ---------------------------------------------------------------------------------

CHECKPOINT_FORMAT = 1


def resume(
    model: nn.Module, optimizer: torch.optim.Optimizer, recipe: dict, job: Job, path: Path
) -> int:
    """Load the checkpoint if there is one, and return the steps done."""
    step, checksums = 0, None
    advice = "Move it away, or give another --checkpoint."
    with together():
        if os.path.exists(path):
            try:
                with zipfile.ZipFile(path) as archive:
                    if member := archive.testzip():  # torch.load doesn't check the sums
                        raise ValueError(f"{member} is corrupt")
                    checksums = [(entry.filename, entry.CRC) for entry in archive.infolist()]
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
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise Stop(f"cannot resume from {path} ({cause}). {advice}") from None
    if any(theirs != checksums for theirs in gather(checksums)):
        advice = "Use a shared folder, or copy rank 0's to all."
        raise Stop(f"the ranks see different checkpoints at {path}. {advice}")
    if step < recipe["samples"] // recipe["batch_size"] * recipe["epochs"]:
        with together():
            if job.rank == 0:  # find out now, and not after hours, whether saving will work
                write_file(Path(os.path.realpath(path) + ".probe"), b"").unlink()
    if step and job.rank == 0:
        emit("resume", step=step)
    return step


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
) -> None:
    with together():  # a rank that left early would make the launcher kill rank 0 while it saves
        if job.rank == 0:
            state = {"format": CHECKPOINT_FORMAT, "recipe": recipe, "step": step}
            state |= {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            with _replacing(path) as file:
                torch.save(state, file)


def write_file(path: Path, data: bytes, tag: str = "") -> Path:
    with _replacing(path, tag) as file:
        file.write(data)
    return path


@contextmanager
def _replacing(path: Path, tag: str = "") -> Iterator[IO[bytes]]:
    """Whenever the process dies, `path` is whole. Writers that may overlap need different tags."""
    path = Path(os.path.realpath(path))  # replace what a symbolic link points to, not the link
    temporary = path.with_name(f".{path.name}{tag}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save hides an OSError behind a RuntimeError
        with suppress(OSError):
            temporary.unlink()
        advice = "Choose a writable folder with free space."
        cause = error.__context__ or error
        raise Stop(f"cannot write to {path.parent} ({cause}). {advice}") from None


# ---- One rank ------------------------------------------------------------------------------------


def worker(job: Job, url: str, args: argparse.Namespace) -> None:
    """One rank, however it was launched."""
    device = _prepare_device(job, args)
    backend = connect(job, url, device, args.timeout)
    size = job.world_size
    if job.rank == 0:
        emit("start", launcher=job.launcher, backend=backend, world_size=size, device=device.type)
    faulthandler.dump_traceback_later(args.timeout, file=2)  # until the watchdog takes over
    report: dict[str, str] = {}
    try:
        train_set, test_set = load_in_turn(job, args)
        seed_everything(device, args.seed)
        model = build_model().to(device)
        steps, speed = train(model, train_set, job, device, args, test_set, report)
    except Stop as stop:
        if job.local_rank == 0:
            sys.stderr.write(f"error: {stop}\n")
        gather(None)  # torchrun kills the other ranks once one exits, so let all print first
        dist.destroy_process_group()
        sys.exit(1)
    except RuntimeError as error:
        if "Timed out" in str(error) or "Application timeout" in str(error):  # gloo's words
            advice = "If another rank is only slow, raise it."
            error.add_note(f"error: rank {job.rank} waited --timeout {args.timeout:g} s. {advice}")
        raise
    dist.destroy_process_group()
    if job.rank == 0:
        run = {"dataset": name_of(train_set), "world_size": size, "steps": steps}
        report.pop("test_samples", None)  # a metric named "samples" must not take this key
        emit("done", **run, test_samples=len(test_set), **report, samples_per_s=round(speed))


def _prepare_device(job: Job, args: argparse.Namespace) -> torch.device:
    # KeyboardInterrupt can't end a collective, and mp.spawn takes it for success.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gpus = own_gpus(job, args.device)
    device = torch.device("cuda", gpus[0]) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)  # first, or every rank also takes memory on GPU 0
        if args.bf16 and not torch.cuda.is_bf16_supported(including_emulation=False):
            sys.exit(f"error: {torch.cuda.get_device_name()} has no bfloat16. Leave out --bf16.")
    else:
        with suppress(AttributeError, OSError):  # or on busy cores, gloo's threads spin on a lock
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if len(gpus) > 1 and job.local_rank == 0:
        count = torch.cuda.device_count()
        warn(f"{count} GPUs are visible, and some stay idle. Start one rank per GPU.")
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
    bound = 0 < gpus * tasks <= int(env.get("SLURM_GPUS_ON_NODE", 0))
    if "RANK" in env and "WORLD_SIZE" in env:  # first, because torchrun may itself run under srun
        launcher = "srun" if "SLURM_STEP_ID" in env else "env"
        if "TORCHELASTIC_RUN_ID" in env:
            launcher = "torchrun"
        place = int(env["RANK"]), int(env["WORLD_SIZE"])
        local = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        return Job(launcher, *place, *local, bound and launcher == "srun")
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
        place = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
        return Job("srun", *place, int(env["SLURM_LOCALID"]), tasks, bound)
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
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(_own_cores(job, processes))


def _own_cores(job: Job, processes: int) -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    granted = int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) if job.launcher == "srun" else 0
    return max(1, (min(cores, granted) or cores // job.local_size) // processes)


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
        except (OSError, LookupError, subprocess.SubprocessError) as error:
            sys.exit(
                f"error: cannot determine the first node's address ({error}). Set MASTER_ADDR."
            )
        # A node's Slurm name need not resolve. Its NodeAddr does, but some sites hide it.
        address = node.split("NodeAddr=")[1].split()[0] if "NodeAddr=" in node else name
    port = env.get("MASTER_PORT")
    if not port:  # one for each job and step, below the range that the kernel hands out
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
    except (RuntimeError, ValueError, KeyError) as error:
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
    while store.add(unique, 0) < job.world_size - 1:  # until all have counted themselves in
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

    views = [master_by_rank[rank], *master_by_rank]
    master = next((view for view in views if not view.startswith("127.")), "127.0.0.1")
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((master, 1))  # sends nothing, but picks our address on the route
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # an interface with no address
                reply = fcntl.ioctl(probe, 0x8915, name.encode().ljust(40, b"\0"))  # SIOCGIFADDR
                if socket.inet_ntoa(reply[20:24]) == probe.getsockname()[0]:
                    os.environ["GLOO_SOCKET_IFNAME"] = name


def gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def spawned(rank: int, world_size: int, url: str, args: argparse.Namespace) -> None:
    """mp.spawn passes the rank first, then the members of its `args`."""
    threading.Thread(target=exit_with_parent, daemon=True).start()
    worker(Job("spawn", rank, world_size, rank, world_size), url, args)


def launch(job: Job, args: argparse.Namespace) -> None:
    """Be the rank that a launcher started or, without one, start the ranks."""
    if job.launcher != "python":
        threading.Thread(target=exit_with_parent, daemon=True).start()
        return worker(job, rendezvous_url(job), args)
    gc.freeze()  # or Python spends up to a second at exit on collecting torch's modules
    with tempfile.TemporaryDirectory() as folder:
        url = f"file://{folder}/store"  # the ranks meet in a file, so no port can be taken
        ranks = mp.spawn(spawned, (job.world_size, url, args), job.world_size, join=False)

        def forward(signum: int, _: object) -> None:
            for process in ranks.processes:
                if process.is_alive():
                    os.kill(process.pid, signum)

        signal.signal(signal.SIGTERM, forward)
        signal.signal(signal.SIGINT, forward)
        try:
            while not ranks.join(grace_period=3):
                pass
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
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    sources = ["auto", "mnist", "synthetic"]
    add("--dataset", choices=sources, default="auto", help="the demo's; auto: MNIST if it can")
    add("--data-dir", type=Path, default="./data", help="where the data is; the demo: MNIST/raw")
    add("--workers", type=at_least(0), default=0, help="loader processes per rank")
    add("--batch-size", type=at_least(1), default=128, help="samples per step, over all ranks")
    add("--micro-batch-size", type=at_least(1), help="most samples in a rank's model at once")
    add("--epochs", type=at_least(1), default=1, help="passes over the training set")
    add("--lr", type=at_least(1e-12, float), default=0.01, help="peak learning rate")
    add("--checkpoint", type=Path, help="file to save to, and to resume from if it exists")
    add("--checkpoint-every", type=at_least(1), default=100, help="steps between saves")
    add("--init-from", type=Path, help="checkpoint or state dict whose weights to start from")
    add("--compile", action="store_true", help="use torch.compile")
    add("--bf16", action="store_true", help="train under bfloat16 autocast")
    add("--nprocs", type=at_least(1), help="ranks under plain python; unset: one per GPU, or 2")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto: GPUs if any")
    add("--seed", type=at_least(0), default=0, help="for the weights, the order and all else")
    add("--timeout", type=at_least(1, float), default=300, help="seconds until it counts as stuck")
    add("--local-rank", "--local_rank", help=argparse.SUPPRESS)  # from torch.distributed.launch
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    job = plan_job(args.nprocs, args.device)
    if args.batch_size < job.world_size:
        ranks = f"the {job.world_size} ranks"
        sys.exit(f"error: --batch-size {args.batch_size} is global, and must be at least {ranks}.")
    launch(job, args)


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
        index = torch.from_numpy(np.array(indices))
        return Batch(self.normalise(self.images.index_select(0, index)), self.labels[index])

    def normalise(self, images: Tensor) -> Tensor:
        return (images / 255).sub_(0.1307).div_(0.3081)


def _load_digits(args: argparse.Namespace) -> tuple[Digits, Digits]:
    if args.dataset == "synthetic":
        return draw_digits(2560, seed=0), draw_digits(1000, seed=1)
    from torchvision.datasets import MNIST  # slow to import, so only where it is needed

    # The other ranks are waiting, so give up on a download well before they give up on us.
    patience = min(args.timeout / 2, 20 if args.dataset == "auto" else math.inf)
    deadline = time.monotonic() + patience
    folder = args.data_dir / "MNIST" / "raw"
    try:
        arrays = [
            read_mnist(folder / name, md5, MNIST.mirrors, deadline) for name, md5 in MNIST.resources
        ]
    except Stop as stop:
        if args.dataset != "auto":
            raise
        warning = f"{stop} Training on synthetic digits instead: the accuracy is not MNIST's."
        raise _TryAgain(warning, {"dataset": "synthetic"}) from None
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
        except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
            warn(f"ignoring {path}, which is truncated or unreadable ({error}).")
    problems = []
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
            problems.append(f"{url}: incomplete or too slow")
        except (OSError, http.client.HTTPException) as error:
            problems.append(f"{url}: {error}")
    advice = f"Put MNIST's four archives in {archive.parent}."
    raise Stop(f"cannot get {archive.name} ({'; '.join(problems)}). {advice}")


# ==== End of the demo's data ======================================================================

if __name__ == "__main__":
    main()
