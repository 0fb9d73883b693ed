# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.9", "torchvision>=0.24", "tqdm"]
# ///
"""Data-parallel training whose result depends on neither the launcher nor the number of ranks.

The usual loop hangs, counts test images twice and cannot resume, because every rank keeps its own idea of where it
is. Here the batch, the learning rate and the random state are functions of (seed, step), and the ranks take every
other decision together.

    python ddp_mnist.py                        # one rank per GPU, or 2 on the CPU
    torchrun --nproc_per_node=2 ddp_mnist.py   # also with --nnodes
    srun python ddp_mnist.py --checkpoint run.pt
"""

import argparse
import gzip
import hashlib
import http.client
import io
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
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, default_collate
from tqdm import tqdm

CHECKPOINT_FORMAT = 1

# ---- Replace these two functions ----------------------------------------------------------------------------------


def build_model() -> nn.Module:
    # Dropout and BatchNorm work, and resume exactly at one world size. But each rank draws its own masks and
    # normalises its own shard, so the weights then depend on the number of ranks. Neither exactness is promised
    # with random augmentation in loader workers, or with GPU kernels that are not deterministic.
    features = [nn.Conv2d(1, 8, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(8, 32, 5), nn.MaxPool2d(2), nn.ReLU()]
    model = nn.Sequential(*features, nn.Flatten(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10))
    return model.to(memory_format=torch.channels_last)  # much faster pooling


def load_datasets(args: argparse.Namespace) -> tuple[Any, Any]:
    """Train and test sets: any map-style Datasets of (input, label). Ranks call this in turn, so it may download."""
    if args.dataset == "synthetic":
        return draw_digits(2560, seed=0), draw_digits(1000, seed=1)
    from torchvision.datasets import MNIST  # slow to import, and a parent that only spawns has no use for it

    deadline = time.monotonic() + min(args.timeout / 2, 20 if args.dataset == "auto" else math.inf)  # ranks are waiting
    folder = args.data_dir / "MNIST" / "raw"
    arrays = [read_mnist(folder / name, md5, MNIST.mirrors, deadline) for name, md5 in MNIST.resources]
    return Digits("mnist", *arrays[:2]), Digits("mnist", *arrays[2:])


# ---- Training -----------------------------------------------------------------------------------------------------


def train(
    model: nn.Module, dataset: Any, job: "Job", device: torch.device, args: argparse.Namespace
) -> tuple[int, float]:
    """Returns the steps done in all, and this run's samples per second."""
    per_epoch = len(dataset) // args.batch_size
    if per_epoch == 0:
        raise Stop(f"--batch-size {args.batch_size} is more than the {len(dataset)} training samples.")
    total = args.epochs * per_epoch
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, betas=(0.8, 0.95), fused=True)
    recipe = {"dataset": name_of(dataset), "samples": len(dataset)}
    recipe |= {key: getattr(args, key) for key in ("seed", "batch_size", "epochs", "lr")}
    start = resume(model, optimizer, recipe, job, args.checkpoint) if args.checkpoint else 0
    if start == total:
        return total, 0

    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    forward = torch.compile(ddp) if args.compile else ddp

    def backward(inputs: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=args.bf16):
            logits = forward(inputs.to(device, non_blocking=True))
            loss = F.cross_entropy(logits, labels.to(device, non_blocking=True), reduction="sum", label_smoothing=0.2)
        # DDP averages over ranks. A mean per rank would give the samples of a shorter shard more weight.
        (loss * (job.world_size / args.batch_size)).backward()
        return loss.detach()

    # DDP regroups its gradients after its first step, which changes the order of the sums. Spending that step here
    # keeps a resumed run bit-identical.
    buffers = [buffer.clone() for buffer in model.buffers()]
    backward(*next(load(dataset, shards(len(dataset), range(start, total), job, args), device, workers=0)))
    for buffer, before in zip(model.buffers(), buffers, strict=True):
        buffer.copy_(before)

    stop_asked: list[int] = []
    signal.signal(signal.SIGTERM, lambda signum, _: stop_asked.append(signum))
    batches = load(dataset, shards(len(dataset), range(start, total), job, args), device, args.workers)
    loss_sum, steps_summed, next_meeting = torch.zeros((), device=device), 0, start + 1
    began = time.monotonic()
    with tqdm(total=total, initial=start, disable=True if job.rank else None, leave=False) as bar:
        for step in range(start + 1, total + 1):
            seed_everything(device, args.seed, job.rank, step)  # so there is no random state to save
            loss_sum += backward(*next(batches))
            steps_summed += 1
            rising, falling = step / (0.1 * total), (total + 1 - step) / (0.9 * total)
            optimizer.param_groups[0]["lr"] = args.lr * min(rising, falling, 1)
            optimizer.step()

            epoch_ends = step % per_epoch == 0
            save_due = args.checkpoint and (step % args.checkpoint_every == 0 or step == total)
            if not (step == next_meeting or epoch_ends or save_due):
                continue
            # The ranks meet about twice a second. Only here does the loop wait for the device.
            norm = nn.utils.get_total_norm([parameter.detach() for parameter in model.parameters()])
            pace = (time.monotonic() - began) / (step - start) / job.world_size
            sums = torch.tensor([loss_sum.item(), norm.item(), len(stop_asked), pace], dtype=torch.float64)
            dist.all_reduce(sums)
            loss, norm, stop, pace = sums.tolist()
            next_meeting = step + min(50, math.ceil(0.5 / pace))
            loss /= steps_summed * args.batch_size
            if not math.isfinite(loss + norm):
                raise Stop(f"the loss or the weights are not finite at step {step}. Lower --lr, or check the data.")
            if save_due or (stop and args.checkpoint):
                save(model, optimizer, recipe, step, job, args.checkpoint)
            if stop:
                outcome = f"Rerun to resume from {args.checkpoint}" if args.checkpoint else "No --checkpoint was given"
                raise Stop(f"stopped by SIGTERM at step {step} of {total}. {outcome}.")
            bar.set_postfix(loss=loss, refresh=False)
            bar.update(step - bar.n)
            if epoch_ends:
                if job.rank == 0:
                    bar.clear()
                    emit(epoch=step // per_epoch, step=step, loss=f"{loss:.6f}")
                loss_sum, steps_summed = torch.zeros_like(loss_sum), 0
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # nothing is left to save
    return total, (total - start) * args.batch_size / (time.monotonic() - began)


@torch.no_grad()
def evaluate(
    model: nn.Module, dataset: Any, job: "Job", device: torch.device, args: argparse.Namespace
) -> tuple[int, int]:
    """Returns how many samples were classified correctly, and how many were seen."""
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)  # BatchNorm's statistics differ by rank, and rank 0's are the saved ones
    # Evaluate the bare module: shards differ in length, and DDP's forward may wait for the other ranks.
    model.eval()
    mine = range(job.rank, len(dataset), job.world_size)  # DistributedSampler would pad with duplicates
    size = math.ceil(args.batch_size / job.world_size)
    counts = torch.zeros(2, dtype=torch.int64, device=device)
    indices = (list(mine[first : first + size]) for first in range(0, len(mine), size))
    for inputs, labels in load(dataset, indices, device, args.workers):
        counts[0] += (model(inputs.to(device)).argmax(1) == labels.to(device)).sum()
        counts[1] += len(labels)
    dist.all_reduce(counts)
    return int(counts[0]), int(counts[1])


def shards(size: int, steps: range, job: "Job", args: argparse.Namespace) -> Iterator[list[int]]:
    """This rank's part of each step's global batch. Every rank takes every step, so none is left waiting."""
    for step in steps:
        epoch, batch = divmod(step, size // args.batch_size)
        if batch == 0 or step == steps.start:
            order = np.random.RandomState([args.seed, epoch]).permutation(size)  # stable across NumPy versions
        yield order[batch * args.batch_size : (batch + 1) * args.batch_size][job.rank :: job.world_size].tolist()


def load(dataset: Any, indices: Iterable[list[int]], device: torch.device, workers: int) -> Iterator[Any]:
    loader = DataLoader(
        dataset,
        batch_sampler=indices,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        collate_fn=collate,
        worker_init_fn=shield_loader if sys.platform == "linux" else None,
        # The same under every launcher. Forking copes with lambdas in transforms, and loaders don't touch CUDA.
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
    )
    return iter(loader)


def collate(batch: Any) -> Any:
    return batch if isinstance(batch, Batch) else default_collate(batch)


def shield_loader(_: int) -> None:
    """Slurm sends SIGTERM to loader workers too, and their death aborts the save. Only their rank may end them."""

    def watch() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=watch, daemon=True).start()


def seed_everything(device: torch.device, *key: int) -> None:
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is too slow to call at every step
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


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


# ---- Checkpoints --------------------------------------------------------------------------------------------------


def resume(model: nn.Module, optimizer: torch.optim.Optimizer, recipe: dict, job: "Job", path: Path) -> int:
    """Load the checkpoint if there is one, and return the steps done."""
    step, digest, way_out = 0, None, "Move it away, or give another --checkpoint."
    with together():
        if os.path.exists(path):
            try:
                with zipfile.ZipFile(path) as archive:
                    if member := archive.testzip():  # torch.load doesn't check the sums
                        raise ValueError(f"{member} is corrupt")
                    digest = [(entry.filename, entry.CRC) for entry in archive.infolist()]
                saved = torch.load(path, map_location="cpu", weights_only=True)
                if saved["format"] != CHECKPOINT_FORMAT:
                    raise ValueError(f"it has format {saved['format']}, and this script reads {CHECKPOINT_FORMAT}")
                for key, value in recipe.items():
                    if saved["recipe"][key] != value:
                        raise ValueError(f"it was made with {key}={saved['recipe'][key]}, not {value}")
                model.load_state_dict(saved["model"])
                optimizer.load_state_dict(saved["optimizer"])
                step = saved["step"]
            except Exception as error:
                raise Stop(f"cannot resume from {path} ({type(error).__name__}: {error}). {way_out}") from None
    if any(other != digest for other in gather(digest)):
        raise Stop(f"the ranks see different checkpoints at {path}. Use a shared folder, or copy rank 0's to all.")
    if step < recipe["samples"] // recipe["batch_size"] * recipe["epochs"]:
        with together():
            if job.rank == 0:  # find out now, and not after hours, whether saving will work
                write_file(path.with_name(path.name + ".probe"), b"").unlink()
    if step and job.rank == 0:
        emit("resume", step=step)
    return step


def save(model: nn.Module, optimizer: torch.optim.Optimizer, recipe: dict, step: int, job: "Job", path: Path) -> None:
    with together():  # a rank that left early would make the launcher kill rank 0 while it saves
        if job.rank == 0:
            state = {"format": CHECKPOINT_FORMAT, "recipe": recipe, "step": step, "model": model.state_dict()}
            torch.save(state | {"optimizer": optimizer.state_dict()}, data := io.BytesIO())
            write_file(path, data.getvalue())


def write_file(path: Path, data: bytes, tag: str = "") -> Path:
    """Whenever the process dies, `path` is whole. Writers that may overlap need different tags."""
    partial = path.with_name(f".{path.name}{tag}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        return partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise Stop(f"cannot write to {path.parent} ({error}). Choose a writable folder with free space.") from None


# ---- The demo's data: MNIST, or generated digits ------------------------------------------------------------------


class Batch(NamedTuple):
    inputs: Tensor
    labels: Tensor


class Digits(Dataset):
    def __init__(self, name: str, images: np.ndarray, labels: np.ndarray) -> None:
        self.name, self.images, self.labels = name, torch.tensor(images)[:, None], torch.tensor(labels).long()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int | Tensor) -> Batch:
        return Batch((self.images[index] / 255 - 0.1307) / 0.3081, self.labels[index])

    def __getitems__(self, indices: list[int]) -> Batch:
        """DataLoader prefers this method. One indexing per batch is far cheaper than a transform per image."""
        return self[torch.tensor(indices)]


def name_of(dataset: Any) -> str:
    return dataset.name if isinstance(dataset, Digits) else type(dataset).__name__


def draw_digits(count: int, seed: int) -> Digits:
    """Digits of a 3x5 font, enlarged, shifted and laid over noise."""
    font = [0o75557, 0o26227, 0o71747, 0o71717, 0o55711, 0o74717, 0o74757, 0o71111, 0o75757, 0o75717]
    glyphs = (np.array(font)[:, None] >> np.arange(14, -1, -1) & 1).reshape(10, 5, 3).repeat(4, 1).repeat(4, 2)
    rng = np.random.RandomState(seed)
    labels, images = rng.randint(10, size=count), rng.randint(64, size=(count, 28, 28))
    for image, label, (top, left) in zip(images, labels, rng.randint((2, 6), (7, 11), (count, 2)), strict=True):
        image[top : top + 20, left : left + 12] += glyphs[label] * 192
    return Digits("synthetic", images.astype(np.uint8), labels)


def read_mnist(archive: Path, md5: str, mirrors: list[str], deadline: float) -> np.ndarray:
    """One of the four files, from the first source that has it whole: unpacked, packed, or a mirror."""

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
    for url in (mirror + archive.name for mirror in mirrors):  # torchvision's downloader has no timeout
        try:
            data = b""
            with urllib.request.urlopen(url, timeout=min(10, max(1, deadline - time.monotonic()))) as response:
                while time.monotonic() < deadline and (chunk := response.read1(1 << 20)):
                    data += chunk
            if hashlib.md5(data, usedforsecurity=False).hexdigest() == md5:
                write_file(archive, data, tag=uuid.uuid4().hex)
                return parse(gzip.decompress(data))
            problems.append(f"{url}: incomplete or too slow")
        except (OSError, http.client.HTTPException) as error:
            problems.append(f"{url}: {error}")
    raise Stop(f"cannot get {archive.name} ({'; '.join(problems)}). Put MNIST's four archives in {archive.parent}.")


def load_in_turn(job: "Job", args: argparse.Namespace) -> tuple[Any, Any]:
    """Rank 0, then the first rank of each other node, then the rest: one download per folder, shared or not."""
    places = gather((socket.gethostname(), args.data_dir.resolve()))  # some launchers make every local rank 0
    my_turn = 0 if job.rank == 0 else 1 if places.index(places[job.rank]) == job.rank else 2
    try:
        for turn in range(3):
            with together():
                if turn == my_turn:
                    seed_everything(torch.device("cpu"), args.seed)  # a random split must be the same on all ranks
                    datasets = load_datasets(args)
        return datasets
    except Stop as stop:
        if args.dataset != "auto":
            raise
        if job.rank == 0:
            warn(f"{stop} Training on synthetic digits instead: the accuracy below is not MNIST's.")
        args.dataset = "synthetic"
        return load_in_turn(job, args)


# ---- Launch plumbing ----------------------------------------------------------------------------------------------


def worker(job: "Job", url: str, args: argparse.Namespace) -> None:
    """One rank, however it was launched."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # KeyboardInterrupt can't end a collective, and mp.spawn hides it
    gpus = own_gpus(job, args.device)
    device = torch.device("cuda", gpus[0]) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)  # first, or every rank also takes memory on GPU 0
        if args.bf16 and not torch.cuda.is_bf16_supported(including_emulation=False):
            sys.exit(f"error: {torch.cuda.get_device_name()} has no bfloat16. Leave out --bf16.")
    if len(gpus) > 1 and job.local_rank == 0:
        warn(f"{torch.cuda.device_count()} GPUs are visible, and some stay idle. Start one rank per GPU.")
    share_cores(job)
    if not gpus:
        with suppress(AttributeError, OSError):  # on busy cores, gloo's threads preempt each other and spin on a lock
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # Made after connecting, the first optimizer would import modules that hold on to the process group. Its threads
    # then outlive the interpreter, and now and then abort a run that has succeeded.
    torch.optim.SGD([torch.zeros(1)])
    backend = connect(job, url, device, args.timeout)
    if job.rank == 0:
        emit("start", launcher=job.launcher, backend=backend, world_size=job.world_size, device=device.type)
    try:
        train_set, test_set = load_in_turn(job, args)
        seed_everything(device, args.seed)
        model = build_model().to(device)
        seed_everything(device, args.seed, job.rank + 1)  # loader workers derive their seeds from this
        steps, speed = train(model, train_set, job, device, args)
        correct, seen = evaluate(model, test_set, job, device, args)
    except Stop as stop:
        if job.local_rank == 0:
            sys.stderr.write(f"error: {stop}\n")
        gather(None)  # the launcher must not kill a rank before it has spoken
        dist.destroy_process_group()
        sys.exit(1)
    dist.destroy_process_group()
    if job.rank == 0:
        run = {"dataset": name_of(train_set), "world_size": job.world_size, "steps": steps, "test_samples": seen}
        emit("done", **run, test_accuracy=f"{correct / max(seen, 1):.4f}", samples_per_s=round(speed))


class Job(NamedTuple):
    """This process's place among the copies of the script that were launched."""

    launcher: str = "python"
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    gpus_bound: bool = False  # the GPUs that this process sees are its alone


def find_job() -> Job:
    """Read the launcher from the environment, since a mode flag can be forgotten."""
    env = os.environ
    gpus, tasks = (len(env.get(name, "").replace(",", " ").split()) for name in ("CUDA_VISIBLE_DEVICES", "SLURM_GTIDS"))
    bound = gpus > 0 and ("SLURM_GPUS_PER_TASK" in env or gpus * tasks <= int(env.get("SLURM_GPUS_ON_NODE", 0)))
    if "RANK" in env and "WORLD_SIZE" in env:  # first, because torchrun may itself run under srun
        launcher = "torchrun" if "TORCHELASTIC_RUN_ID" in env else "srun" if "SLURM_STEP_ID" in env else "env"
        local = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        return Job(launcher, int(env["RANK"]), int(env["WORLD_SIZE"]), *local, bound and launcher == "srun")
    if "SLURM_PTY_PORT" in env and env.get("SLURM_TASK_PID") != str(os.getpid()):
        with suppress(OSError), open("/dev/tty"):  # typed into `srun --pty bash`: a nested srun's task has no terminal
            return Job()
    if "SLURM_STEP_NUM_TASKS" in env:
        local = int(env["SLURM_LOCALID"]), tasks
        return Job("srun", int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), *local, bound)
    tasks = int(env.get("SLURM_NTASKS") or env.get("SLURM_JOB_NUM_NODES") or 1)
    if "SLURM_PROCID" in env and tasks > 1:  # a batch script: unlike a salloc shell, it has SLURM_PROCID
        sys.exit(f"error: this Slurm job has {tasks} tasks, but only one was started. Use `srun python ...`.")
    return Job()


def own_gpus(job: Job, wanted: str) -> range:
    """The indices of this process's share of the visible GPUs; empty for the CPU."""
    count = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if count == 0:
        assigned = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        advice = f"Check nvidia-smi, and that torch ({torch.__version__}) is a CUDA build that suits the driver"
        if wanted == "cuda":
            sys.exit(f"error: --device cuda, but torch sees 0 GPUs. {advice}, or use --device cpu.")
        if wanted == "auto" and assigned not in ("", "-1") and job.local_rank == 0:
            warn(f"GPUs were assigned ({assigned}) but torch cannot use them, so this runs on the CPU. {advice}.")
        return range(0)
    if job.gpus_bound:
        return range(count)
    if job.local_rank >= count:  # wrapping around would put two ranks on one GPU, which NCCL rejects
        ranks = max(job.local_size, job.local_rank + 1)
        sys.exit(f"error: {ranks} ranks on this node but {count} GPU(s). Start at most {count}, or use --device cpu.")
    return range(job.local_rank, count, job.local_size)


def share_cores(job: Job, processes: int = 1) -> None:
    """Each process would otherwise start a thread per core, and they would fight over them."""
    if "OMP_NUM_THREADS" not in os.environ:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        granted = int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) if job.launcher == "srun" else 0
        torch.set_num_threads(max(1, (min(cores, granted) or cores // job.local_size) // processes))


def exit_with_parent() -> None:
    """A parent that gets SIGKILL cannot clean up, so its children watch it."""
    if parent := mp.parent_process():
        parent.join()
        os._exit(1)


def warn(text: str) -> None:
    sys.stderr.write(f"warning: {text}\n")


def emit(*words: str, **fields: object) -> None:
    """One write per line, so that the lines of several processes don't interleave."""
    sys.stdout.write(" ".join([*words, *(f"{key}={value}" for key, value in fields.items())]) + "\n")
    sys.stdout.flush()


def rendezvous_url(job: Job) -> str:
    """Where the ranks meet. Plain srun names neither an address nor a port."""
    env = os.environ
    if job.launcher != "srun":
        return "env://"
    address = env.get("MASTER_ADDR") or ("127.0.0.1" if job.local_size == job.world_size else None)
    if not address:
        try:  # a node's Slurm name need not resolve, so ask for its NodeAddr
            show = ["scontrol", "show"]
            names = subprocess.check_output([*show, "hostnames", env["SLURM_STEP_NODELIST"]], text=True, timeout=30)
            node = subprocess.check_output([*show, "node", names.split()[0]], text=True, timeout=30)
            address = node.split("NodeAddr=")[1].split()[0]
        except (OSError, LookupError, subprocess.SubprocessError) as error:
            sys.exit(f"error: cannot determine the first node's address ({error}). Set MASTER_ADDR.")
    # Jobs and steps that share a node get different ports, below the range that the kernel hands out.
    port = env.get("MASTER_PORT") or 20000 + (int(env["SLURM_JOB_ID"]) * 97 + int(env["SLURM_STEP_ID"])) % 12000
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def connect(job: Job, url: str, device: torch.device, timeout: float) -> str:
    """Join the process group and prove that it works. Returns the back end that carries the device's tensors."""
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    stage = "rendezvous"
    advice = "that every rank started, that MASTER_ADDR is reachable, that MASTER_PORT is free, and GLOO_SOCKET_IFNAME"

    def give_up(cause: object) -> None:
        sys.stderr.write(f"error: rank {job.rank} of {job.world_size}: {stage} failed ({cause}). Check {advice}.\n")
        os._exit(1)

    # A timer of our own: torch's timeout is overrun by connection retries, and doesn't cover NCCL's set-up.
    timer = threading.Timer(timeout, give_up, [f"no answer within --timeout {timeout:g} s"])
    timer.daemon = True
    timer.start()
    try:
        # CPU tensors and objects go over gloo even on GPUs, so ranks can agree without waiting for the device.
        backends = "cpu:gloo,cuda:nccl" if backend == "nccl" else "gloo"
        dist.init_process_group(backends, url, timedelta(seconds=timeout), job.world_size, job.rank)
        stage = "first collective"
        if backend == "nccl":
            advice = "the output with NCCL_DEBUG=INFO, whether NCCL_P2P_DISABLE=1 helps, and NCCL_SOCKET_IFNAME"
        probe = torch.ones(1, device=device)
        dist.all_reduce(probe)
        probe.item()  # NCCL only queued the work
    except (RuntimeError, ValueError) as error:
        give_up(error)
    timer.cancel()
    return backend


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
        return worker(job, rendezvous_url(job), args)
    with tempfile.TemporaryDirectory() as folder:  # the ranks meet in a file, so no port can be taken
        ranks = mp.spawn(spawned, (job.world_size, f"file://{folder}/store", args), job.world_size, join=False)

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
            sys.exit(f"error: --nprocs is for plain python. Leave it out: {job.launcher} sets the number of ranks.")
        return job
    gpus = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    nprocs = nprocs or gpus or 2
    if gpus or wanted == "cuda":
        own_gpus(Job(local_rank=nprocs - 1), wanted)  # refuse now if the last rank would have none
    return Job(world_size=nprocs)


# ---- Arguments ----------------------------------------------------------------------------------------------------


def at_least(minimum: float, kind: type = int, below: float = 2**31) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not minimum <= kind(text) < below:
            raise argparse.ArgumentTypeError(f"must be at least {minimum} and below {below}, not {text}")
        return kind(text)

    return number


def parse_args() -> argparse.Namespace:
    summary = __doc__.splitlines()[0]
    parser = argparse.ArgumentParser(description=summary, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--dataset", choices=["auto", "mnist", "synthetic"], default="auto", help="auto: MNIST if it can be had")
    add("--data-dir", type=Path, default="./data", help="holds MNIST/raw")
    add("--workers", type=at_least(0), default=0, help="loader processes per rank")
    add("--batch-size", type=at_least(1), default=128, help="samples per step, over all ranks")
    add("--epochs", type=at_least(1), default=1, help="passes over the training set")
    add("--lr", type=at_least(1e-12, float), default=0.01, help="peak learning rate")
    add("--checkpoint", type=Path, help="file to save to, and to resume from if it exists")
    add("--checkpoint-every", type=at_least(1), default=100, help="steps between saves")
    add("--compile", action="store_true", help="use torch.compile")
    add("--bf16", action="store_true", help="train under bfloat16 autocast")
    add("--nprocs", type=at_least(1), help="ranks under plain python; if unset, one per GPU, or 2 on the CPU")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto: GPUs if there are any")
    add("--seed", type=at_least(0), default=0, help="for the weights, the order and all other randomness")
    add("--timeout", type=at_least(1, float), default=300, help="seconds that a rank waits for the others")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    job = plan_job(args.nprocs, args.device)
    if args.batch_size < job.world_size:
        sys.exit(f"error: --batch-size {args.batch_size} is global, and must be at least the {job.world_size} ranks.")
    launch(job, args)


if __name__ == "__main__":
    main()
