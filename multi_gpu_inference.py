# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.9", "torchvision>=0.24", "tqdm"]
# ///
"""Save model(a, b) for many inputs a and one fixed b, on every GPU, and lose no output.

The usual workers-and-queue script exits 0 with outputs missing, hangs, or leaves orphans. Here the
main process watches its workers while it feeds them, and counts the files at the end. A bad input
is named, any other fault ends the run, and a rerun does only what is missing.

    python multi_gpu_inference.py              # a demo: find a template in generated images
    python multi_gpu_inference.py --inputs DIR [--shared FILE] --out-dir DIR
    srun python multi_gpu_inference.py ...     # or torchrun: each copy takes a share

Part 1 is your task: edit it, or import run() and pass your own. Part 2 is the main process's loop
and a worker's. Part 3 is the machinery. The demo comes last, and can be deleted.
"""

import argparse
import dataclasses
import errno
import faulthandler
import gc
import hashlib
import io
import itertools
import json
import math
import os
import pickle
import queue
import random
import re
import shutil
import signal
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.multiprocessing as mp
import torch.nn.functional as F
from PIL import Image, ImageOps, ImageSequence, TiffImagePlugin
from torch import Tensor, nn
from tqdm import tqdm

# ==== 1. Yours: the model and the file formats, in plain single-device PyTorch ====================

# An input, b and an output are each a tensor, or dicts and tuples of tensors.
# --inputs takes the files with these suffixes, and writes <name><OUTPUT_SUFFIX> for each.
SUFFIXES = {".npy", ".pt", ".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".j2k"}
SUFFIXES |= {".avif", ".webp", ".gif", ".tif", ".tiff", ".bmp", ".tga", ".pcx", ".qoi"}
SUFFIXES |= {".pbm", ".pgm", ".ppm", ".pnm"}
OUTPUT_SUFFIX = ".pt"


def build_model() -> nn.Module:
    """Called as model(a, b), or as model(a) if there is no b. It must give one row per input.

    `a` is a batch of inputs of one shape, on the device. Raise Unsuitable to reject an input.
    """
    return TemplateMatcher()


def load_tensor(path: Path) -> Any:
    """One input. Several threads call this at once. It may return NumPy arrays.

    The dtype is kept, so you can return uint8, a quarter of the size, and convert in the model.
    """
    if path.suffix.lower() == ".pt":
        # Never run pickled code, although torch's own message advises it.
        with suppress(pickle.UnpicklingError, EOFError, TypeError):
            return _map(Tensor.to_dense, torch.load(path, map_location="cpu", weights_only=True))
        raise ValueError("it is damaged, or holds something other than tensors")
    if path.suffix.lower() == ".npy":
        return _as_tensor(np.load(path, allow_pickle=False))
    return _load_image(path)


def encode_output(output: Any) -> bytes:
    """The file for one input's output, which is on the CPU."""
    file = io.BytesIO()
    torch.save(output, file)
    return file.getvalue()


def _load_image(path: Path) -> Tensor:
    """Upright, as (3, height, width) in [0, 1]. Refuses what Pillow would read wrongly."""
    with Image.open(path) as file:
        if isinstance(file, TiffImagePlugin.TiffImageFile):
            bits, sample_format = file.tag_v2.get(258, (1,))[0], file.tag_v2.get(339, (1,))[0]
            white_is_zero = file.tag_v2.get(262) == 0
            deep = file.mode[0] == "I"
            if sample_format == 2 or (deep and bits != 16) or (bits > 8 and white_is_zero):
                raise ValueError(f"its {bits}-bit samples are signed, inverted or of unknown scale")
            # Tag 254 marks a thumbnail, which is no page.
            pages = sum(not file.tag_v2.get(254, 0) & 1 for _ in ImageSequence.Iterator(file))
            file.seek(0)
        else:  # a camera's JPEG ("MPO") may carry previews too
            pages = 1 if file.format == "MPO" else getattr(file, "n_frames", 1)
        if pages > 1:
            raise ValueError(f"it has {pages} pages or frames. Split it, or load it yourself")
        image = ImageOps.exif_transpose(file)
    if image.mode[0] in "IF":  # convert() would clip 16-bit and float images
        grey = np.array(image, np.float32) / (1 if image.mode == "F" else 65535)
        return torch.from_numpy(grey).expand(3, -1, -1)
    return torch.from_numpy(np.array(image.convert("RGBA"))).permute(2, 0, 1)[:3] / 255


# ==== 2. The loops: the main process feeds a queue, and a worker on each GPU empties it ===========


class Job(NamedTuple):
    """This process's place among the copies of the script that were launched."""

    launcher: str = "python"
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    gpus_bound: bool = False  # the GPUs that this process sees are its alone


class Stop(Exception):
    """Ends the run with a message."""


class Unsuitable(Exception):
    """Fails one input. The others go on."""


def run(
    inputs: Iterable[tuple[str, Any]],
    b: Any,
    out_dir: Path | str,
    *,
    model: nn.Module | Callable[[], nn.Module] | None = None,  # default: build_model
    load: Callable[[Path], Any] | None = None,  # default: load_tensor
    encode: Callable[[Any], bytes] | None = None,  # default: encode_output
    suffix: str | None = None,  # default: OUTPUT_SUFFIX
    nprocs: int | None = None,
    batch_size: int = 8,
    device: str = "auto",
    seed: int = 0,
    timeout: float = 120,  # seconds without progress after which a worker prints its stack
    total: int | None = None,  # the number of inputs, for the progress bar
    already_split: bool = False,  # under a launcher: `inputs` is this copy's own share
) -> dict[str, float]:
    """Write out_dir/<name><suffix> for each (name, input or path). Raises Stop if any is missing.

    Under a launcher, each copy takes inputs[rank::world_size], so all need the same order.
    """
    began = time.time()
    job = find_job()
    gpus = own_gpus(job, device)
    nprocs = nprocs or len(gpus) or (2 if job.launcher == "python" else 1)
    if not already_split:
        inputs = itertools.islice(inputs, job.rank, None, job.world_size)
        total = total and math.ceil(total / job.world_size)
    task = _make_task(model, load, encode, suffix, seed, timeout)
    b = _share(b)  # every worker maps this one copy
    outputs = _Outputs(Path(out_dir), task.suffix, job)
    workers = _Workers(nprocs, job, gpus, outputs, total)

    with outputs.claimed(b, task.weights), workers.started(task, seed, b):
        del task  # the workers have the weights now
        batch = []
        for name, item in inputs:
            batch += outputs.to_do(name, item)
            if len(batch) == batch_size:
                workers.put(batch)
                batch = []
            workers.watch()  # a slow producer must not hide a dead worker
        if batch:
            workers.put(batch)
        workers.finish()
    return outputs.check(workers.progress, began)


def worker(
    index: int,
    job: Job,
    gpus: range,
    seed: int,
    weights: Any,  # a queue with one copy of the task for each worker
    tasks: Any,  # the queue of batches
    b: Any,
    progress: Tensor,
    out_dir: Path,
) -> None:
    """While the model runs on one batch, threads read the next and write the last."""
    with _worker_process(index, job, gpus, len(progress)) as device:
        task, model = _receive_task(weights.get(), seed)
        model.to(device).eval()
        own_b = _map(lambda tensor: tensor.to(device), b)
        batches = _read_ahead(tasks, task.load, device, _own_cores(job, len(progress)))
        writer = ThreadPoolExecutor(1)

        def write(rows: list[tuple[str, Any]], inputs: int) -> None:
            for name, row in rows:
                _write_output(Path(f"{out_dir}/{name}{task.suffix}"), row, task.encode)
            progress[index, _INPUTS_DONE] += inputs
            progress[index, _LAST_DONE_AT] = time.time()

        progress[index, [_READY_AT, _LAST_DONE_AT]] = time.time()
        restarted_at = 0.0
        writing = writer.submit(write, [], 0)
        for groups, inputs in batches:
            if time.time() > restarted_at + 1:  # restarting the clock for every batch would be slow
                restarted_at = time.time()
                faulthandler.dump_traceback_later(task.timeout + 1, file=2)
            rows = [row for group in groups for row in _infer(model, group, own_b, device)]
            writing.result()  # one batch at a time, so that a slow disk can't fill the memory
            writing = writer.submit(write, rows, inputs)
        writing.result()
        if gpus and _digest_of_b(own_b) != _digest_of_b(b):  # the model wrote to this GPU's copy
            _map(Tensor.copy_, b, own_b)  # the main process checks the shared one, and fails


# ==== 3. Machinery: nothing from here on knows your task ==========================================

# ---- The main process ----------------------------------------------------------------------------

OUTPUT_FORMAT = 1
MANIFEST = ".manifest.json"
_INPUTS_DONE, _READY_AT, _LAST_DONE_AT = range(3)  # the columns of `progress`; a row is a worker
_HOW_TO_REACH_WORKERS = (
    "Define the model's classes, and the functions given as model=, load= and encode=, at the top"
    " level of a file: not as lambdas, in a notebook or under `if __name__ == ...`. Give them"
    " settings with functools.partial, or pass the built module as model=."
)


class _Task(NamedTuple):
    """What a worker needs from the caller. It is a new process, and knows only what it imports."""

    model: nn.Module | Callable[[], nn.Module]
    load: Callable[[Path], Any]
    encode: Callable[[Any], bytes]
    suffix: str
    timeout: float
    weights: dict[str, Any]
    other_tensors: dict[tuple[str, str], Tensor]  # what state_dict() omits, by module and name
    description: list[Any] | None = None  # of the model that the caller's function built


def _make_task(
    model: Any, load: Any, encode: Any, suffix: str | None, seed: int, timeout: float
) -> _Task:
    model = build_model if model is None else model
    suffix = OUTPUT_SUFFIX if suffix is None else suffix
    common = model, load or load_tensor, encode or encode_output, suffix, timeout
    if isinstance(model, nn.Module):
        return _Task(*common, model.state_dict(), {})
    built = seeded_model(seed, model)
    other_tensors = {
        (path, name): value.detach()
        for path, module in built.named_modules()
        for name, value in [*vars(module).items(), *module.named_buffers(recurse=False)]
        if isinstance(value, Tensor)
    }
    return _Task(*common, built.state_dict(), other_tensors, _describe_model(built))


def _share(b: Any) -> Any:
    try:
        b = _map(lambda value: _as_tensor(value).cpu(), b)  # CUDA tensors must not cross processes
    except TypeError as error:
        raise Stop(f"cannot share b: {error}.") from None
    needed = 2**16  # the queues' locks live in /dev/shm too
    needed += sum(part.untyped_storage().nbytes() for part in _tensors(b) if not part.is_shared())
    if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free < needed:
        size = f"{needed / 2**20:.1f} MB"
        raise Stop(f"/dev/shm has no room for b ({size}). In Docker, raise --shm-size.")
    return _map(Tensor.share_memory_, b)


class _Outputs:
    """The output folder: what is there already, and what this run must add."""

    def __init__(self, folder: Path, suffix: str, job: Job) -> None:
        self.folder = folder
        self.suffix = suffix
        self.job = job
        self.queued: set[str] = set()
        self.skipped: set[str] = set()
        self.outdated: list[str] = []

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}{self.suffix}"

    @contextmanager
    def claimed(self, b: Any, weights: dict[str, Any]) -> Iterator[None]:
        manifest = {"format": OUTPUT_FORMAT, "b": _digest_of_b(b), "weights": digest(weights)}
        del weights
        claim(self.folder, manifest, self.suffix)
        try:
            yield
        finally:
            # A worker can't notice another's write to b, or one through .data or NumPy.
            if _digest_of_b(b) != manifest["b"]:
                for name in self.queued:
                    with suppress(OSError):
                        os.unlink(self.path(name))
                raise Stop("the model wrote to b in place, so its outputs are gone. Use b.clone().")
            if self.job.world_size == 1 and os.listdir(self.folder) == [MANIFEST]:
                os.unlink(self.folder / MANIFEST)  # a failed first try must not bind the folder

    def to_do(self, name: str, item: Any) -> list[tuple[str, Any]]:
        """The input, ready for the queue; or nothing, if it has its output or can't be sent."""
        name = os.path.normpath(name)
        if name in self.queued or name in self.skipped or name.split(os.sep)[0] in ("", ".."):
            raise Stop(f"the input name {name!r} is repeated, or leads out of the output folder.")
        path, is_file = self.path(name), isinstance(item, str | os.PathLike)
        if os.path.isfile(path):
            if os.path.getsize(path):
                self.skipped.add(name)
                with suppress(OSError):
                    if is_file and os.path.getmtime(item) > os.path.getmtime(path):
                        self.outdated.append(name)
                return []
            os.unlink(path)  # a power cut can leave an empty file
        self.queued.add(name)
        try:  # copy it: a view would pickle all of its base, and a producer may reuse its buffer
            return [(name, item if is_file else _map(_copy_to_cpu, item))]
        except TypeError as error:
            warn(f"cannot use {name}: {error}")
            return []

    def check(self, progress: Tensor, began: float) -> dict[str, float]:
        """Count the files themselves: what the workers believe is no proof."""
        if self.outdated:
            warn(
                f"{len(self.outdated)} input(s) are newer than their outputs, which were kept:"
                f" {_first_few(self.outdated)}. To redo them, delete their outputs and rerun."
            )
        failed = sorted(name for name in self.queued if not os.path.isfile(self.path(name)))
        written = len(self.queued) - len(failed)
        ready_at = progress[:, _READY_AT].min().item()
        seconds = max(progress[:, _LAST_DONE_AT].max().item() - ready_at, 1e-6)
        counts: dict[str, float] = {"written": written, "skipped": len(self.skipped)}
        counts |= {"failed": len(failed), "items_per_s": round(written / seconds, 1)}
        counts |= {"startup_s": round(ready_at - began, 1)}
        if not failed:
            return counts
        emit("done", **counts)
        message = f"{len(failed)} input(s) have no output: {_first_few(failed)}"
        if self.job.world_size > 1:
            message += (
                ". torchrun and run_slurm.sh now end the other copies. To finish their shares,"
                " remove the named inputs, or rerun under plain srun or plain python."
            )
        raise Stop(message)


class _Workers:
    """The worker processes. Nothing here blocks for long without checking that they are alive."""

    def __init__(
        self, count: int, job: Job, gpus: range, outputs: _Outputs, total: int | None
    ) -> None:
        self.job = job
        self.gpus = gpus
        self.outputs = outputs
        self.total = total
        self.progress = torch.zeros(count, 3, dtype=torch.float64).share_memory_()
        self.watched_at = 0.0

    @contextmanager
    def started(self, task: _Task, seed: int, b: Any) -> Iterator[None]:
        count, folder = len(self.progress), self.outputs.folder
        try:
            torch.save(task, file := io.BytesIO())
        except Exception as error:
            raise Stop(f"cannot reach the workers ({error}). {_HOW_TO_REACH_WORKERS}") from None
        if self.job.launcher == "torchrun":
            threading.Thread(target=exit_with_parent, daemon=True).start()
        # Both queues carry bytes. Queued tensors would use up shared memory and file descriptors.
        weights = mp.get_context("spawn").Queue()
        self.tasks = mp.get_context("spawn").Queue(2 * count)
        weights.cancel_join_thread()  # or exiting would wait for ever to flush to dead workers
        self.tasks.cancel_join_thread()
        args = (self.job, self.gpus, seed, weights, self.tasks, b, self.progress, folder)
        self.processes = mp.spawn(worker, args, count, join=False, daemon=True)
        self.bar = tqdm(total=self.total, disable=True if self.job.rank else None, leave=False)
        try:
            for _ in range(count):
                weights.put(file.getvalue())
            weights.close()  # now, since a queue's thread that ends during exit leaks a semaphore
            del task, file
            yield
        except (mp.ProcessExitedException, mp.ProcessRaisedException) as error:
            # A worker's Stop arrives inside a traceback. Show its message alone.
            stop = re.search(r"^[\w.]*\bStop: (.*)", str(error), re.MULTILINE)
            failure = f"a worker failed. Once that is cured, a rerun does what is missing. {error}"
            raise Stop(stop[1] if stop else failure) from None
        finally:
            self.bar.close()
            for process in self.processes.processes:
                process.kill()
                process.join()

    def watch(self) -> None:
        """Raises if a worker has failed, or if all have left."""
        if time.monotonic() - self.watched_at > 0.05:
            self.watched_at = time.monotonic()
            if self.have_exited(0):
                raise Stop("the workers exited before the work was done.")

    def have_exited(self, wait: float) -> bool:
        done = len(self.outputs.skipped) + int(self.progress[:, _INPUTS_DONE].sum())
        self.bar.update(done - self.bar.n)
        return self.processes.join(wait)

    def put(self, batch: list[tuple[str, Any]]) -> None:
        data = pickle.dumps(batch)
        while True:
            self.watch()
            with suppress(queue.Full):
                return self.tasks.put(data, timeout=0.1)

    def finish(self) -> None:
        for _ in self.progress:
            self.put([])  # dismisses one worker
        self.tasks.close()
        while not self.have_exited(0.1):
            pass


def claim(out_dir: Path, manifest: dict[str, Any], suffix: str = ".pt") -> None:
    """A rerun trusts the outputs that exist, so they must come from the same b and weights."""
    path, advice = out_dir / MANIFEST, "Delete that folder, or give another --out-dir."
    # Look for outputs first: another node may claim the folder and start writing at any moment.
    has_outputs = any(file.name.endswith(suffix) for file in out_dir.rglob("*"))
    if not path.exists():
        if has_outputs:
            raise Stop(f"{out_dir} holds {suffix} files but no {MANIFEST}. Give another --out-dir.")
        write_file(path, json.dumps(manifest).encode())
    try:
        found = json.loads(path.read_bytes())
        changed = [key for key in manifest if found[key] != manifest[key]]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise Stop(f"cannot read {path} ({error!r}). {advice}") from None
    if changed:
        raise Stop(f"{out_dir} was made with different {' and '.join(changed)}. {advice}")


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")


# ---- A worker ------------------------------------------------------------------------------------


@contextmanager
def _worker_process(index: int, job: Job, gpus: range, workers: int) -> Iterator[torch.device]:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # mp.spawn takes a KeyboardInterrupt for success
    threading.Thread(target=exit_with_parent, daemon=True).start()
    device = torch.device("cuda", gpus[index % len(gpus)]) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)  # first, or every worker also takes memory on GPU 0
    share_cores(job, workers)
    # Once glibc has freed a block this large, it keeps freed memory for reuse. Otherwise it gives
    # each batch's memory back to the system, and the page faults take a tenth of a CPU's time.
    bytearray(30 << 20)
    gc.freeze()  # or Python spends up to a second at exit on collecting torch's modules
    try:
        with torch.no_grad():
            yield device
    except BaseException:  # Python waits for its threads at exit, and a reader may be stuck
        timer = threading.Timer(3, os._exit, [1])
        timer.daemon = True
        timer.start()
        raise


def _receive_task(message: bytes, seed: int) -> tuple[_Task, nn.Module]:
    """The task, and a model that is the caller's."""
    try:
        task = torch.load(io.BytesIO(message), map_location="cpu", weights_only=False)
    except (AttributeError, ImportError) as error:
        raise Stop(f"cannot reach the workers ({error}). {_HOW_TO_REACH_WORKERS}") from None
    if not isinstance(task, _Task):  # a program that starts worker() itself sends just weights
        task = _Task(build_model, load_tensor, encode_output, OUTPUT_SUFFIX, 120, task, {})
    faulthandler.dump_traceback_later(task.timeout, file=2)
    model = task.model
    if not isinstance(model, nn.Module):
        model = seeded_model(seed, model)
        if task.description not in (None, _describe_model(model)):
            cause = "perhaps from a flag or a global that only the main process has set"
            raise Stop(f"a worker built another model than yours, {cause}. {_HOW_TO_REACH_WORKERS}")
        model.load_state_dict(task.weights)
        for (path, name), tensor in task.other_tensors.items():
            getattr(model.get_submodule(path), name).data = tensor
    return task._replace(weights={}, other_tensors={}), model


def seeded_model(seed: int, build: Callable[[], nn.Module] | None = None) -> nn.Module:
    """Seeded, so that a rerun builds the same weights. The caller's random state is kept."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        model = (build or build_model)()
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    return model


def _describe_model(model: nn.Module) -> list[Any]:
    """Its classes, functions and plain settings, in a form that two processes can compare."""

    def describe(value: Any) -> Any:
        if isinstance(value, argparse.Namespace) or dataclasses.is_dataclass(type(value)):
            value = getattr(value, "__dict__", value)
        if isinstance(value, dict):
            value = list(value.values())
        if isinstance(value, list | tuple):
            return [describe(part) for part in value]
        if isinstance(value, int | float | str | np.ndarray | np.generic):
            return repr(value)
        return getattr(value, "__qualname__", type(value).__qualname__)

    return [describe([module, vars(module)]) for module in model.modules()]


class _Group(NamedTuple):
    """Inputs of one shape. Padding unequal ones would change their outputs."""

    inputs: dict[str, Any]  # by name
    stacked: Any


def _stack(inputs: dict[str, Any], device: torch.device) -> _Group:
    stacked = _map(lambda *tensors: torch.stack(tensors), *inputs.values())
    if device.type == "cuda":
        with torch.cuda.device(device):  # a new thread would otherwise take memory on GPU 0
            stacked = _map(Tensor.pin_memory, stacked)
    return _Group(inputs, stacked)


def _read_ahead(
    tasks: Any, load: Callable[[Path], Any], device: torch.device, threads: int
) -> Iterator[tuple[list[_Group], int]]:
    """Each batch of the queue as groups, with its number of inputs. Reads one batch ahead."""
    prefetcher = ThreadPoolExecutor(1)
    map_in_threads: Any = ThreadPoolExecutor(threads).map if threads > 1 else map

    def read_batch() -> tuple[list[_Group], int]:
        batch = dict(pickle.loads(tasks.get()))
        by_shape: dict[str, dict[str, Any]] = {}
        loaded = map_in_threads(partial(_read, load), batch.values())
        for name, a in zip(batch, loaded, strict=True):
            if a is not None:
                shape = repr(_map(lambda tensor: (tensor.shape, tensor.dtype), a))
                by_shape.setdefault(shape, {})[name] = a
        return [_stack(inputs, device) for inputs in by_shape.values()], len(batch)

    groups, count = read_batch()
    while count:
        reading = prefetcher.submit(read_batch)
        yield groups, count
        groups, count = reading.result()


def _read(load: Callable[[Path], Any], item: Any) -> Any:
    """The input, or None after a warning."""
    if not isinstance(item, str | os.PathLike):
        return item
    try:
        if os.path.exists(item) and not (os.path.isfile(item) or os.path.isdir(item)):
            raise ValueError("it is a pipe or a device, and reading it might never end")
        return _map(_as_tensor, load(Path(item)))
    except Exception as error:
        return warn(f"cannot read {item}: {error}")


def _infer(model: nn.Module, group: _Group, b: Any, device: torch.device) -> list[tuple[str, Any]]:
    """Each name with its output. An input that fails even alone gets a warning instead."""
    names = list(group.inputs)
    versions = [tensor._version for tensor in _tensors(b)]
    try:
        with torch.inference_mode():
            a = _map(lambda tensor: tensor.to(device, non_blocking=True), group.stacked)
            # b's dicts are copied, so that a model that edits them changes no later batch.
            output = model(a) if b is None else model(a, _map(lambda tensor: tensor, b))
    except Exception as error:
        no_room = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not (no_room or isinstance(error, Unsuitable) or "can't allocate memory" in str(error)):
            error.add_note(f"The inputs were: {', '.join(names)}")
            raise
        cause = str(error)
    else:
        if versions != [tensor._version for tensor in _tensors(b)]:
            raise Stop("the model wrote to b in place. Use b.clone().")
        return list(zip(names, _split_rows(output, names), strict=True))
    # Retry only out here: the exception holds on to the failed batch's memory.
    a = None
    if len(names) == 1:
        warn(f"{names[0]} is unsuitable: {cause}")
        return []
    alone = (_stack({name: group.inputs[name]}, device) for name in names)
    return [row for single in alone for row in _infer(model, single, b, device)]


def _split_rows(output: Any, names: list[str]) -> list[Any]:
    try:
        output = _map(lambda value: _as_tensor(value).cpu(), output)
    except TypeError as error:
        raise Stop(f"cannot save the model's output: {error}.") from None
    shapes = [list(tensor.shape) for tensor in _tensors(output)]
    if {tuple(shape[:1]) for shape in shapes} != {(len(names),)}:
        got = f"shapes {shapes} for {len(names)} input(s): {_first_few(names)}"
        raise Stop(f"the model must give one row per input, but gave {got}. Is there a squeeze()?")

    def row(index: int) -> Any:  # cloned, or torch.save would write the whole batch
        return _map(lambda tensor: tensor[index].clone(), output)

    return [row(index) for index in range(len(names))]


def _write_output(path: Path, output: Any, encode: Callable[[Any], bytes]) -> None:
    """A fault that is this input's own, such as a name that is too long, is only a warning."""
    try:
        data = encode(output)
    except Exception as error:
        return warn(f"cannot encode {path}: {error!r}")
    if not isinstance(data, bytes | bytearray | memoryview):
        raise Stop(f"encode must return bytes, not {type(data).__name__}.")
    try:
        write_file(path, data)
    except Stop as stop:
        if getattr(stop.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            raise
        warn(str(stop))


def write_file(path: Path, data: bytes) -> None:
    """Whenever the process dies, `path` is whole or absent. fsync would cost too much here."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        if not path.parent.is_dir():  # much cheaper than a mkdir that finds the folder there
            path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(data)
        temporary.replace(path)
    except OSError as error:
        with suppress(OSError):
            temporary.unlink()
        raise Stop(f"cannot write {path} ({error.strerror}).") from error


# ---- Dicts and tuples of tensors -----------------------------------------------------------------


def _map(function: Callable[..., Any], *nests: Any) -> Any:
    """Call `function` on the tensors at each place in nests of one structure."""
    first = nests[0]
    if isinstance(first, Tensor | np.ndarray | np.generic):
        return function(*nests)
    if isinstance(first, Mapping):
        return {key: _map(function, *(nest[key] for nest in nests)) for key in first}
    if isinstance(first, tuple):
        values = [_map(function, *parts) for parts in zip(*nests, strict=True)]
        return type(first)(*values) if hasattr(first, "_fields") else tuple(values)
    if first is not None:  # a list is ambiguous: an entry might be one input's, or a whole batch's
        raise TypeError(f"expected tensors in dicts and tuples, but found a {type(first).__name__}")
    return None


def _tensors(nest: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _map(found.append, nest)
    return found


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    # A copy, since torch takes no array that is big-endian, flipped or read-only.
    return torch.from_numpy(np.array(value, value.dtype.newbyteorder("=")))


def _copy_to_cpu(value: Any) -> Tensor:
    return _as_tensor(value).to("cpu", copy=True)


def digest(tensors: dict[str, Any]) -> str:
    """Hashes the values, since equal tensors can pickle differently."""
    total = hashlib.sha256()
    for name, value in tensors.items():
        if isinstance(value, Tensor):
            total.update(repr((name, value.dtype, list(value.shape))).encode())
            total.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            total.update(repr(value).encode())
    return total.hexdigest()


def _digest_of_b(b: Any) -> str:
    return digest({"b": b if isinstance(b, Tensor) else _map(_digest_of_b, b)})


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


# ---- Arguments, and a folder of inputs -----------------------------------------------------------


def find_inputs(
    folder: Path, out_dir: Path, above: tuple[Path, ...] = (), left_out: Counter[str] | None = None
) -> Iterator[Path]:
    """The files to do, sorted. Follows links, and counts what it passes over in `left_out`."""
    left_out = Counter() if left_out is None else left_out
    here = folder.resolve()
    if here == out_dir.resolve() or here in above:  # a link can lead back to a folder above
        return
    with suppress(OSError, ValueError, TypeError):
        keys = set(json.loads((folder / MANIFEST).read_bytes()))
        if above and keys >= {"format", "b", "weights"}:  # ours, and not another program's
            left_out["output folder"] += 1
            return
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            left_out["hidden"] += path.name != MANIFEST
        elif path.is_dir():
            yield from find_inputs(path, out_dir, (*above, here), left_out)
        elif path.suffix.lower() in SUFFIXES:
            yield path
        elif not path.exists():
            left_out["broken link"] += 1
        else:
            left_out[path.suffix.lower() or "without a suffix"] += 1


def run_files(args: argparse.Namespace, **options: Any) -> dict[str, float]:
    job = find_job()
    left_out: Counter[str] = Counter()
    try:
        paths = find_inputs(args.inputs, args.out_dir, left_out=left_out)
        names = [os.path.relpath(path, args.inputs) for path in paths]
    except OSError as error:
        raise Stop(f"cannot list --inputs ({error}).") from None
    if left_out.total() and job.rank == 0:
        kinds = ", ".join(f"{count} {kind}" for kind, count in (+left_out).most_common())
        warn(f"left out {left_out.total()} file(s) in {args.inputs}: {kinds}.")
    if not names:
        needs = f"It needs {' '.join(sorted(SUFFIXES))} files, and can't be --out-dir."
        raise Stop(f"no inputs in {args.inputs}. {needs}")
    try:
        b = (options.get("load") or load_tensor)(args.shared) if args.shared else None
    except Exception as error:
        raise Stop(f"cannot read --shared {args.shared}: {error}") from None

    def rank_of(name: str) -> int:  # by the name alone: a file may arrive while the nodes list
        return int(hashlib.sha256(os.fsencode(name)).hexdigest(), 16) % job.world_size

    mine = [name for name in names if rank_of(name) == job.rank]
    inputs = ((name, args.inputs / name) for name in mine)
    return run(inputs, b, args.out_dir, total=len(mine), already_split=True, **options)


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
    add("--inputs", type=Path, help="folder of images, .npy or .pt files; unset: run the demo")
    add("--shared", type=Path, help="the file that holds b, if the model takes one")
    add("--out-dir", type=Path, default="./outputs", help="gets a file for each input")
    add("--num-inputs", type=at_least(1), default=200, help="images that the demo generates")
    add("--batch-size", type=at_least(1), default=8, help="inputs that a worker takes at a time")
    add("--nprocs", type=at_least(1), help="workers; unset: one per GPU, or 2 (1 under a launcher)")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto: GPUs if any")
    add("--seed", type=at_least(0), default=0, help="for initial weights and the demo's images")
    add("--timeout", type=at_least(1, float), default=120, help="seconds until it counts as stuck")
    add("--local-rank", "--local_rank", help=argparse.SUPPRESS)  # from torch.distributed.launch
    args = parser.parse_args()
    if not args.inputs and (args.shared or "run_demo" not in globals()):
        parser.error("give --inputs; --shared is optional")
    return args


def main() -> None:
    args = parse_args()
    gc.freeze()  # or Python spends up to a second at exit on collecting torch's modules
    signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))  # so run() cleans up
    keys = "nprocs", "batch_size", "device", "seed", "timeout"
    run_job = run_files if args.inputs else globals()["run_demo"]  # the demo can be deleted
    try:
        emit("done", **run_job(args, **{key: getattr(args, key) for key in keys}))
    except Stop as stop:
        sys.exit(f"error: {stop}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


# ==== The demo, template matching: delete this section once build_model is yours ==================


class TemplateMatcher(nn.Module):
    """output[y, x] is the correlation of the template with the window whose top left is (y, x)."""

    def forward(self, images: Tensor, template: Tensor | None = None) -> Tensor:
        if not isinstance(template, Tensor):
            raise Stop("the demo's model needs a template. Give --shared, or your own model.")
        images = self.centred_grey(images)
        template = self.centred_grey(template[None])
        size = images.shape[1:]
        h, w = template.shape[1:]
        if size[0] < h or size[1] < w:
            raise Unsuitable(f"at {size[0]}x{size[1]}, it is smaller than the {h}x{w} template")

        def window_sums(values: Tensor) -> Tensor:
            table = F.pad(values.cumsum(1).cumsum(2), (1, 0, 1, 0))
            return table[:, h:, w:] - table[:, h:, :-w] - table[:, :-h, w:] + table[:, :-h, :-w]

        spectrum = torch.fft.rfft2(images) * torch.fft.rfft2(template, size).conj()
        products = torch.fft.irfft2(spectrum, size)[:, : size[0] - h + 1, : size[1] - w + 1]
        spread = window_sums(images**2) - window_sums(images) ** 2 / (h * w)
        # A flat window holds only rounding error. Dividing by that would give NaN or a false peak.
        flat = spread <= 1e-12 * (images**2).sum((1, 2), keepdim=True)
        flat |= template.max() == template.min()
        scores = products / (spread * (template**2).sum()).sqrt()
        return scores.masked_fill(flat, 0).clamp(-1, 1).float()

    def centred_grey(self, batch: Tensor) -> Tensor:
        if not isinstance(batch, Tensor):
            raise Unsuitable(f"expected one image, not a {type(batch).__name__}")
        channels = batch[:, None] if batch.ndim == 3 else batch
        is_image = channels.ndim == 4 and channels.shape[1] in (1, 3)
        if not is_image or batch.numel() == 0 or batch.is_complex():
            got = f"{batch.dtype} {list(batch.shape[1:])}"
            raise Unsuitable(f"expected real (H, W), (1, H, W) or (3, H, W), not {got}")
        grey = channels.double().mean(1)  # in float32, the running sums would drown faint detail
        if not grey.isfinite().all():
            raise Unsuitable("it, or the template, holds NaN or infinity")
        return grey - grey.mean((1, 2), keepdim=True)


def planted(template: Tensor, seed: int, index: int) -> tuple[Tensor, int]:
    """Noise with a faint copy of the template in it, and that copy's flat index in the output."""
    rng = np.random.RandomState([seed, index])
    top, left = rng.randint(49, size=2)
    image = torch.from_numpy(rng.rand(64, 64)).float()
    image[top : top + 16, left : left + 16].lerp_(template, 0.7)
    return image, top * 49 + left


def run_demo(args: argparse.Namespace, **options: Any) -> dict[str, float]:
    job = find_job()
    indices = range(args.num_inputs)
    b = torch.rand(16, 16, generator=torch.Generator().manual_seed(args.seed))
    inputs = ((f"image{i:06}", planted(b, args.seed, i)[0]) for i in indices)
    counts = run(inputs, b, args.out_dir, total=len(indices), **options)
    counts["found"] = 0
    for i in indices[job.rank :: job.world_size]:
        scores = torch.load(args.out_dir / f"image{i:06}.pt", weights_only=True)
        _, place = planted(b, args.seed, i)
        counts["found"] += int(scores.argmax() == place)
    return counts


# ==== End of the demo =============================================================================

if __name__ == "__main__":
    main()
