# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.9", "torchvision>=0.24", "tqdm"]
# ///
"""Save model(a, b) for many inputs a and one fixed b, on every GPU, with no output lost or stale.

The usual workers-and-queue script exits 0 with outputs missing, hangs, or leaves orphans. Here the
main process watches its workers while it feeds them, and counts the files at the end. A bad input
is named, and any other fault ends the run. A rerun does only the inputs that are missing or have
changed, and stops if the task has changed.

    python multi_gpu_inference.py              # a demo: find a template in generated images
    python multi_gpu_inference.py --inputs DIR [--shared FILE] --out-dir DIR
    srun python multi_gpu_inference.py ...     # or torchrun: each copy takes a share

Part 1 is your task: edit it, or import run() and pass your own. Part 2 has run() and the two loops.
You can stop there. The rest is one batch (3), the output folder (4), noticing an edit (5), values
between processes (6) and launching (7). The demo comes last, and can be deleted.
"""

import argparse
import ast
import copyreg
import ctypes
import dis
import errno
import faulthandler
import gc
import hashlib
import importlib.util
import io
import itertools
import json
import logging
import mmap
import multiprocessing as mp
import os
import pickle
import random
import re
import shutil
import signal
import stat
import sys
import tempfile
import threading
import time
import traceback
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from inspect import signature
from multiprocessing import connection
from pathlib import Path
from queue import SimpleQueue
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps, ImageSequence
from torch import Tensor, nn
from tqdm import tqdm

# ==== 1. Yours: the model and the file formats, in plain single-device PyTorch ====================

# An input, b and an output are each a tensor, or dicts and tuples of tensors. b may also be or hold
# strings, bytes, numbers, None and lists, so a query can be given as text.
# --inputs takes the files with these suffixes, and writes <name><OUTPUT_SUFFIX> for each.
SUFFIXES = {".npy", ".pt", ".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".j2k"}
SUFFIXES |= {".avif", ".webp", ".gif", ".tif", ".tiff", ".bmp", ".tga", ".pcx", ".qoi"}
SUFFIXES |= {".pbm", ".pgm", ".ppm", ".pnm"}
OUTPUT_SUFFIX = ".pt"


def build_model() -> nn.Module:
    """Called as model(a, b), or as model(a) if there is no b. It must give one row per input.

    `a` is a batch of inputs of one shape, on the device. It may also return a list with a dict or
    a string for each input. Raise Unsuitable to reject an input; other errors end the run.

    All of it runs in eval mode, so Monte Carlo dropout must switch itself on in forward. To take
    gradients, work on a.clone() inside `with torch.inference_mode(False), torch.enable_grad()`.
    """
    return TemplateMatcher()


def load_tensor(path: Path) -> Any:
    """One input, which may hold NumPy arrays. One thread calls this, unless --readers is more.

    The dtype is kept, so you can return uint8, a quarter of the size, and convert in the model.
    """
    if path.suffix.lower() == ".pt":
        # Never run pickled code, although torch's own message advises it.
        with suppress(pickle.UnpicklingError, EOFError, TypeError):
            return map_arrays(Tensor.to_dense, torch.load(path, "cpu", weights_only=True))
        raise ValueError("it is damaged, or holds something other than tensors")
    if path.suffix.lower() == ".npy":
        return as_tensor(np.load(path, allow_pickle=False))
    return load_image(path)


def load_image(path: Path) -> Tensor:
    """Upright RGB on white, as (3, height, width) in [0, 1]. Only grey keeps 16 bits."""
    # Given a path, Pillow would map an uncompressed TIFF into memory, and turn it wrongly.
    with open(path, "rb") as stream:
        file = Image.open(stream)
        check_image(file)
        image = ImageOps.exif_transpose(file)
    if image.mode[0] in "IF":  # convert() would clip 16-bit and float images
        grey = np.array(image, np.float32)
        grey[grey == image.info.get("transparency")] = 65535
        return torch.from_numpy(grey / (1 if image.mode == "F" else 65535)).repeat(3, 1, 1)
    if image.has_transparency_data:  # what lies under a clear pixel is mostly black, like the ink
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1) / 255


def encode_output(output: Any) -> bytes:
    """The file for one input's output, which is on the CPU. An empty one is redone by a rerun.

    If the model gives NaN, NaN is saved. To prevent that, raise here: it fails only this input.
    """
    file = io.BytesIO()
    torch.save(output, file)
    return file.getvalue()


# ==== 2. The loops: the main process feeds a queue, and a worker on each GPU empties it ===========


class Stop(Exception):
    """Ends the run with a message.

    If the run got to its end, but some inputs have no output, `counts` is what run() would have
    returned, and `failures` has each such name with its cause. Otherwise both are empty.
    """

    def __init__(self, message: str = "", counts: dict | None = None, failures: dict | None = None):
        super().__init__(message)
        self.counts = counts or {}
        self.failures = failures or {}


class Unsuitable(Exception):
    """Fails one input. The others go on."""


class Task(NamedTuple):
    """All that decides an input's output. The workers get it, and the folder is tied to it."""

    model: Any
    b: Any
    load: Callable[[Path], Any]
    collate: Callable[[list], Any] | None
    encode: Callable[[Any], bytes]
    seed: int


@dataclass
class Item:
    """One input, on its way to its output."""

    name: str
    source: str | bytes  # a file's path, or a value as a pickle
    stamp: tuple[str, str] = "", ""  # digests of its contents and, for a file, of its status
    failure: str = ""
    warning: str = ""


def run(
    inputs: Iterable[tuple[str | int, Any]],
    b: Any,
    out_dir: Path | str,
    *,
    model: nn.Module | Callable[[], nn.Module] | None = None,  # default: build_model
    load: Callable[[Path], Any] | None = None,  # default: load_tensor
    collate: Callable[[list], Any] | None = None,  # default: stack inputs of one shape
    encode: Callable[[Any], bytes] | None = None,  # default: encode_output
    suffix: str | None = None,  # default: OUTPUT_SUFFIX
    nprocs: int | None = None,
    batch_size: int = 8,
    readers: int = 1,  # threads of a worker that call `load` at once
    device: str = "auto",
    seed: int = 0,
    timeout: float = 120,  # seconds without progress after which a worker prints its stack
    total: int | None = None,  # the number of inputs, for the progress bar
    already_split: bool | None = None,  # under a launcher: is `inputs` this copy's own share?
    force: bool = False,  # keep the outputs that are there, although the task has changed
) -> dict[str, float]:
    """Write out_dir/<name><suffix> for each (name, input or path). Raises Stop if any is missing.

    A rerun redoes each input whose contents have changed. A file may be moved, or deleted once it
    is done: so if `load` takes a label from the path, put that into the name too. A rerun stops if
    the task has changed: b, the seed, or the weights, settings or code that the model, load,
    collate and encode can reach. It doesn't see the files and environment variables that they read
    for themselves in a worker.

    Workers are new processes that import your file, so pass settings with functools.partial. Each
    call of the model, but not of load or collate, is seeded by `seed` and its inputs' names.

    collate(inputs) makes one batch of a list, in one thread of a worker. Row i is saved for input
    i, so keep the order: sorting the list in place is noticed, but sorting a copy is not. With
    collate, inputs may be anything that can be pickled, and only a Path goes through `load`.
    Whatever in the batch has a .to() is moved by it, and other mappings reach the model as plain
    dicts. If collate pads, outputs per token include the padding.
    """
    job = find_job()
    if job.world_size > 1 and not already_split:
        if already_split is None:
            raise Stop(f"this is one of {job.world_size} copies. {HOW_TO_SPLIT}")
        inputs = itertools.islice(inputs, job.rank, None, job.world_size)
        total = total and len(range(job.rank, total, job.world_size))
    gpus = own_gpus(job, device)
    nprocs = nprocs or len(gpus) or (2 if job.launcher == "python" else 1)
    crew = Crew(job, gpus, nprocs, readers, timeout)
    model = build_model if model is None else model
    task = Task(model, plain_b(b), load or load_tensor, collate, encode or encode_output, seed)
    folder = Folder(Path(out_dir), OUTPUT_SUFFIX if suffix is None else suffix)
    ledger = Ledger(folder, task, tqdm(total=total, disable=job.rank > 0 or None, leave=False))

    with ledger.bar, Workers(crew, task, ledger, force) as workers:
        # Nothing here waits but workers.listen(), which raises if a worker has failed or died.
        batch = []
        for name, value in inputs:
            if item := ledger.to_do(name, value):
                batch.append(item)
            if len(batch) == batch_size:
                workers.put(batch)
                batch = []
            if time.time() > workers.heard_at + 0.1:  # a slow producer must not hide a dead worker
                workers.listen(timeout=0)
        if batch:
            workers.put(batch)
        workers.finish()
    return ledger.check(job)


def work(
    task: Task, folder: "Folder", device: torch.device, readers: int, queue: Any, report: Callable
) -> None:
    """A worker's loop. While the model runs on a batch, threads read the next and save the last."""
    reader, writer = threads(1, device), threads(1, device)
    map_loads: Callable = threads(readers, device).map if readers > 1 else map
    batches = iter(queue.get, [])  # it takes only one dismissal
    versions_of_b = [(tensor, tensor._version) for tensor in tensors_in(task.b)]  # no public name

    def read_next() -> tuple[list[Item], list[Group]]:
        batch: list[Item] = next(batches, [])
        return batch, read(task, batch, device, map_loads)

    def compute(groups: list[Group]) -> Iterator[Group]:
        for items, a in groups:
            if (output := infer(task, items, a, device)) is not None:
                yield items, output
            elif len(items) > 1:
                for item in items:  # each alone, and read anew: the first try may have edited it
                    yield from compute(reader.submit(read, task, [item], device, map).result())

    def save(batch: list[Item], outputs: list[Group]) -> None:
        write(task, outputs, folder)
        report([replace(item, source="") for item in batch])

    ahead, depth = [reader.submit(read_next)], 1
    writing = writer.submit(report, [])
    try:
        for index in itertools.count():
            # A second batch in hand evens out slow reads. But it takes memory, and work that
            # another worker could do, so it is only for a model that has had to wait.
            if index and not ahead[0].done():
                depth = 2
            batch, groups = ahead.pop(0).result()
            if not batch:
                return writing.result()
            ahead += [reader.submit(read_next) for _ in range(depth - len(ahead))]
            outputs = list(compute(groups))
            if any(tensor._version != version for tensor, version in versions_of_b):
                raise Stop(WROTE_TO_B)
            writing.result()  # one batch at a time, so that a slow disk can't fill the memory
            writing = writer.submit(save, batch, outputs)
    finally:
        futures.wait([writing], timeout=3)  # after an error, the batch before it is still good


# ==== 3. One batch: read, collate, call, split ====================================================

Group = tuple[list[Item], Any]  # inputs that go through the model together, and their `a` or output
WROTE_TO_B = "the model wrote to b in place. Use b.clone()."
REORDERED = "collate reorders its list, so inputs go one by one. Keeping the order is faster."


def read(task: Task, batch: list[Item], device: torch.device, map_loads: Callable) -> list[Group]:
    alike: dict[str, Group] = {}  # by shape, since padding would change the outputs
    loaded = list(map_loads(partial(read_one, task), batch))
    for item, value in zip(batch, loaded, strict=True):
        if not item.failure:
            shape = "" if task.collate else repr(map_nest(lambda x: (x.shape, x.dtype), value))
            items, values = alike.setdefault(shape, ([], []))
            items.append(item)
            values.append(value)
    return [(items, collated(task, items, values, device)) for items, values in alike.values()]


def read_one(task: Task, item: Item) -> Any:
    try:
        if isinstance(item.source, bytes):
            return pickle.loads(item.source)
        item.stamp = "", status_of(item.source)  # first, so that any later change shows
        value = task.load(Path(item.source))
        if value is None:
            raise ValueError("load returned None")
        return value if task.collate else map_arrays(as_tensor, value)
    except Exception as error:
        item.failure = f"cannot read {item.name}: {reason(error)}"
        if not task.collate and isinstance(item.source, str) and not os.path.lexists(item.source):
            item.failure += ". If it is text, give run() a collate=."
        return None


def check_image(file: Any) -> None:
    """Refuses what Pillow would misread: several pages, or signed, 12-bit or 32-bit integers."""
    pages = 1 if file.format == "MPO" else getattr(file, "n_frames", 1)  # MPO: a JPEG with previews
    if file.format == "TIFF":
        tags = file.tag_v2  # those of the current page, by their numbers in the standard
        bits = tags.get(258, [1])[0]
        signed = 2 in tags.get(339, ())
        inverted = bits > 8 and tags.get(262) == 0
        if signed or inverted or ("I" in file.mode and bits != 16):
            raise ValueError(f"its {bits}-bit samples are signed, inverted or of unknown scale")
        thumbnails = [tags.get(254, 0) & 1 for _ in ImageSequence.Iterator(file)]
        if thumbnails[0]:
            raise ValueError("its first page is a thumbnail. Load it yourself")
        pages -= sum(thumbnails)
        file.seek(0)
    if pages > 1:
        raise ValueError(f"it has {pages} pages or frames. Split it, or load it yourself")


def collated(task: Task, items: list[Item], values: list, device: torch.device) -> Any:
    """The model's `a`, or an Unsuitable for infer() to deal with."""
    try:
        if not task.collate:
            columns = zip(*map(tensors_in, values), strict=True)
            a = map_nest(lambda _: torch.stack(next(columns)).cpu(), values[0])
            return map_nest(Tensor.pin_memory, a) if device.type == "cuda" else a
        given = list(values)
        a = task.collate(given)
    except Exception as error:
        return Unsuitable(f"it cannot be collated ({type(error).__name__}: {reason(error)})")
    if is_reordered(values, given):  # then the rows would get the wrong names
        items[0].warning = REORDERED
        return Unsuitable(REORDERED)
    return a


def is_reordered(before: list, after: list) -> bool:
    ids = Counter(map(id, before))
    pairs = zip(before, after, strict=False)
    moved = [new for old, new in pairs if new is not old and id(new) in ids]
    if Counter(map(id, after)) == ids:
        return bool(moved)
    # Some were replaced. Python has one object for each small int, and for each string of under
    # two characters, so a new one can look moved.
    return not all(isinstance(x, int) or (type(x) in (str, bytes) and len(x) < 2) for x in moved)


def infer(task: Task, items: list[Item], a: Any, device: torch.device) -> Any:
    """The output, or None if an input is to blame or the batch is too large for the memory."""
    names = [item.name for item in items]
    # With one seed for all, each worker would repeat the noise of the others, and of the last run.
    seed = int(digest({"key": (task.seed, names)})[:15], 16)
    seed_cpu(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    try:
        if isinstance(a, Unsuitable):
            raise a
        with torch.inference_mode():
            # Moving also copies b's dicts, so a model that edits them changes no later batch.
            output = task.model(*moved([a] if task.b is None else [a, task.b], device))
        return copy_output(output, names)  # a GPU reports its errors only here
    except Exception as error:
        no_room = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not (no_room or isinstance(error, Unsuitable) or "can't allocate memory" in str(error)):
            error.add_note(f"The inputs were: {', '.join(names)}")
            raise
        if len(items) == 1:
            items[0].failure = f"{names[0]} is unsuitable: {reason(error)}"
        return None  # no retry in here, where the exception holds on to the batch's memory


def seed_cpu(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def copy_output(output: Any, names: list[str]) -> Any:
    """A copy on the CPU, since the model may reuse its buffers for the next batch."""
    if isinstance(output, list) and all(isinstance(entry, Mapping | str) for entry in output):
        buffers = np.ndarray | np.void | bytearray
        output = map_nest(copy_to_cpu, output)
        output = map_nest(lambda x: x.copy(), output, lambda x: isinstance(x, buffers))
        shapes: list[tuple[int, ...]] = [(len(output),)]
    else:
        try:
            output = map_arrays(copy_to_cpu, output)
        except TypeError as error:
            raise Stop(
                f"cannot save the model's output: {error}. Return a list with a dict or a string"
                " for each input, or a tuple of tensors that each have a row for each input."
            ) from None
        shapes = [tensor.shape for tensor in tensors_in(output)]
    if {shape[:1] for shape in shapes} != {(len(names),)}:
        got = f"shapes {shapes} for {len(names)} input(s): {first_few(names)}"
        raise Stop(f"the model must give one row per input, but gave {got}. Is there a squeeze()?")
    return output


def write(task: Task, outputs: list[Group], folder: "Folder") -> None:
    """A fault that is an input's own, such as a name that is too long, fails only that input."""
    done = [item for items, _ in outputs for item in items]
    for item in done:
        # Files are hashed here, where no device waits. One that has changed since it was loaded
        # gets no digest, so a rerun redoes it.
        with suppress(OSError, ValueError):
            if isinstance(item.source, str):
                contents = contents_of(item.source)
                if status_of(item.source) == item.stamp[1]:
                    item.stamp = contents, item.stamp[1]
    folder.log(done)  # first, so that no kill leaves an output with an earlier input's stamp
    for items, output in outputs:
        for row, item in enumerate(items):
            path = folder.output(item.name)
            try:
                data = task.encode(row_of(output, row))
            except Exception as error:
                item.failure = f"cannot encode {path}: {type(error).__name__}: {reason(error)}"
                continue
            if not isinstance(data, bytes | bytearray | memoryview):
                raise Stop(f"encode must return bytes, not {type(data).__name__}.")
            try:
                folder.write(path, data)
            except OSError as error:
                item.failure = f"cannot write {path} ({error.strerror})."
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
                    raise Stop(item.failure) from None


def row_of(output: Any, row: int) -> Any:
    """A clone: given a view, torch.save would write the whole batch."""
    return output[row] if isinstance(output, list) else map_nest(lambda x: x[row].clone(), output)


def reason(error: Exception) -> str:
    text = str(error) or type(error).__name__
    return f"{text}. {HOW_TO_PASS_SETTINGS}" if isinstance(error, NameError) else text


def first_few(names: list[str]) -> str:
    return ", ".join(names[:5]) + (", ..." if names[5:] else "")


# ==== 4. The output folder: what may a rerun keep? ================================================

OUTPUT_FORMAT = 1
MANIFEST = ".manifest.json"  # digests of the task that made the outputs
LOGS = ".inputs"  # the stamp of the input that each output was made from
STALE = ".stale"  # outputs of inputs that have changed since


def files_of(path: str) -> dict[str, os.stat_result]:
    """An input may be a folder. It may also be no file at all, but mean something to `load`."""
    try:
        status = os.stat(path)
    except OSError:
        return {}
    if stat.S_ISDIR(status.st_mode):
        return {str(file): file.stat() for file in sorted(Path(path).rglob("*")) if file.is_file()}
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is a pipe or a device, and reading it might never end")
    return {path: status}


def status_of(path: str) -> str:
    """PATH:FACTS, or PATH: alone if there is no file. While it lasts, a file need not be read."""
    # Size and mtime alone would be fooled by `cp -p`.
    facts = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in files_of(path).values()]
    return digest({"": path})[:8] + ":" + (digest({"": facts})[:16] if facts else "")


def contents_of(path: str) -> str:
    files = files_of(path)
    contents = hashlib.sha256(b"" if files else os.fsencode(path))
    for name, status in files.items():
        contents.update(os.fsencode(os.path.relpath(name, path)) if name != path else b"")
        with open(name, "rb", buffering=0) as file:
            for _ in range(0, status.st_size, 1 << 20):
                contents.update(file.read(1 << 20))
    return contents.hexdigest()[:32]


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Stop(f"cannot write {path} ({error.strerror}).") from None


class Folder:
    """The files of the output folder. Other copies of the script may be writing there too."""

    def __init__(self, path: Path, suffix: str) -> None:
        self.path = path
        self.suffix = suffix
        self.manifest: dict[str, Any] = {}
        self.made: set[str] = set()  # folders
        # Runs are numbered, since the clocks of two nodes could not say which log is the later.
        numbers = [int(log.name[:6]) for log in self.logs()]
        self.run_name = f"{max(numbers, default=0) + 1:06}-{uuid.uuid4().hex[:12]}"
        self.stale = path / STALE / self.run_name

    def output(self, name: str) -> str:
        return f"{self.path}/{name}{self.suffix}"

    def files(self) -> Iterator[str]:
        """The names of the files in it, without our own."""
        for _, folders, names in os.walk(self.path):
            folders[:] = set(folders) - {LOGS, STALE}
            yield from (name for name in names if not re.fullmatch(r"\..*\.(json|tmp)", name))

    def claim(self, manifest: dict[str, Any], force: bool) -> None:
        """Outputs are kept only if this task made them. Until it has any, the folder is free."""
        self.manifest = manifest
        path = self.path / MANIFEST
        # Look for outputs first: another copy may claim the folder and start writing at any moment.
        has_outputs = any(name.endswith(self.suffix) for name in self.files())
        if has_outputs and not path.exists():
            found = f"{self.suffix} files but no {MANIFEST}"
            raise Stop(f"{self.path} holds {found}. Give another --out-dir.")
        if any(self.files()) and path.exists() and self.check_manifest(force) == manifest:
            return
        with writing_to(path):
            self.write(str(path), json.dumps(manifest).encode())

    def check_manifest(self, force: bool = False) -> dict[str, Any]:
        path, ours = self.path / MANIFEST, self.manifest
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] != OUTPUT_FORMAT:
                raise ValueError(f"format {stored['format']} is unknown")
            changed = [key for key in ("b", "weights") if stored[key] != ours[key]]
            theirs = stored.get("task", ours["task"])  # the first releases recorded no code
            changed += differences(theirs, ours["task"])
        except Exception as error:
            raise Stop(f"cannot read {path} ({error!r}). Give another --out-dir.") from None
        if changed and not force:
            raise Stop(
                f"{self.path} was made with different {first_few(changed)}. Give another --out-dir,"
                " or --force (force=True) to keep the outputs that are there and add the rest."
            )
        return stored

    def logs(self) -> list[Path]:
        return sorted(self.path.glob(f"{LOGS}/{'[0-9]' * 6}-*.jsonl"))

    def stamps(self) -> dict[str, tuple[str, str]]:
        stamps = {}
        for path in self.logs():
            with path.open("rb") as lines:
                for line in lines:
                    with suppress(ValueError):  # a kill cut it short, so its output is not there
                        file_name, contents, status = json.loads(line)
                        stamps[file_name] = contents, status
        return stamps

    def log(self, items: list[Item]) -> None:
        """Each process has a log of its own, since appends from two nodes can mix on NFS."""
        path = self.path / LOGS / f"{self.run_name}-{os.getpid()}.jsonl"
        lines = [json.dumps([item.name + self.suffix, *item.stamp]) for item in items]
        with writing_to(path):
            if not path.exists():
                self.check_manifest()  # another task may have taken the folder while it was free
                path.parent.mkdir(exist_ok=True)
            with path.open("a") as file:
                file.writelines(f"{line}\n" for line in lines)

    def write(self, path: str, data: bytes) -> None:
        """Whenever the process dies, `path` is whole or absent. fsync would cost too much here."""
        parent = os.path.dirname(path) or "."
        if parent not in self.made:
            os.makedirs(parent, exist_ok=True)
            self.made.add(parent)
        temporary = f"{parent}/.{self.run_name}-{os.getpid()}.tmp"
        try:
            with open(temporary, "wb") as file:
                file.write(data)
            os.replace(temporary, path)
        except OSError:
            Path(temporary).unlink(missing_ok=True)
            raise


class Ledger:
    """The main process's account of each input: skipped, queued or failed."""

    def __init__(self, folder: Folder, task: Task, bar: tqdm) -> None:
        self.folder = folder
        self.task = task
        self.bar = bar
        self.stamps = folder.stamps()
        self.skipped: set[str] = set()
        self.queued: set[str] = set()
        self.failures: dict[str, str] = {}
        self.warnings = {""}
        self.compared: Counter[tuple[str, bool]] = Counter()  # ("file" or "value", is it current)
        self.began = time.time()
        self.ready_at = self.saved_at = 0.0

    def to_do(self, name: Any, value: Any) -> Item | None:
        """The input, ready for the queue; or None, if its output is current or it can't be sent."""
        name = os.path.normpath(str(name) if isinstance(name, int | np.integer) else name)
        is_known = name in self.skipped or name in self.queued or name in self.failures
        if is_known or name.split(os.sep)[0] in ("", ".."):
            raise Stop(f"the input name {name!r} is repeated, or leads out of the output folder.")
        collate = self.task.collate
        skips_load = isinstance(value, str) and collate and self.task.load is not load_tensor
        if skips_load and os.path.isfile(value):
            self.warn_once("an input names a file, but as a string it skips load=. Give a Path.")
        try:
            if isinstance(value, os.PathLike if collate else os.PathLike | str):
                item = Item(name, os.fsdecode(value))
            else:  # pickled at once, since a producer may reuse its buffer
                value = value if collate else map_arrays(as_tensor, value)
                item = Item(name, pickled(value), (digest_of(value), ""))
            is_kept = self.keeps_output(item)
        except Stop:
            raise
        except Exception as error:
            self.settle([Item(name, "", failure=f"cannot use {name}: {reason(error)}")])
            return None
        (self.skipped if is_kept else self.queued).add(name)
        self.bar.update(is_kept)
        return None if is_kept else item

    def keeps_output(self, item: Item) -> bool:
        """Any other output is out of the way afterwards, so that a kill can't make it look new."""
        path = self.folder.output(item.name)
        if not os.path.isfile(path):
            return False
        if not os.path.getsize(path):  # a power cut can leave an empty file
            os.unlink(path)
            return False
        is_current = self.is_current(item, path)
        self.compared["file" if isinstance(item.source, str) else "value", is_current] += 1
        if not is_current:
            target = self.folder.stale / f"{item.name}{self.folder.suffix}"
            with writing_to(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                os.replace(path, target)
        return is_current

    def is_current(self, item: Item, output: str) -> bool:
        old = self.stamps.pop(item.name + self.folder.suffix, None)  # the first releases kept none
        if isinstance(item.source, str):
            status = status_of(item.source)
            if old and old[1].startswith(status):  # it is untouched, or was deleted once done
                return True
            if old and old[1].partition(":")[2] and status.endswith(":"):
                raise FileNotFoundError(f"{item.source} does not exist. The old output stays.")
            times = [facts.st_mtime for facts in files_of(item.source).values()]
            if not old and max(times, default=0) > os.path.getmtime(output):
                return False
            item.stamp = contents_of(item.source), status
        if old and old[0] != item.stamp[0]:
            return False
        if old != item.stamp:
            self.folder.log([item])  # so that the next run need not read this copy again
        return True

    def settle(self, batch: list[Item]) -> None:
        """A worker's report. Its first is empty, and says that it is ready."""
        self.saved_at = time.time()
        self.ready_at = self.ready_at or (0 if batch else self.saved_at)
        for item in batch:
            self.warn_once(item.warning)
            if item.failure:
                self.failures[item.name] = item.failure
                warn(item.failure)
        self.bar.update(len(batch))

    def warn_once(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.add(text)
            warn(text)

    def report_stale(self) -> None:
        if count := self.compared["file", False] + self.compared["value", False]:
            warn(f"{count} input(s) have changed. Their old outputs are in {self.folder.stale}.")
        if self.compared["value", False] > 1 and not self.compared["value", True]:
            warn("all inputs in memory have changed. To resume, they must be the same in each run.")

    def check(self, job: "Job") -> dict[str, float]:
        """Count the files themselves: what the workers believe is no proof."""
        self.folder.check_manifest()
        for name in self.queued:
            if not os.path.isfile(self.folder.output(name)):
                self.failures.setdefault(name, f"the output of {name} has disappeared")
        written = sum(name not in self.failures for name in self.queued)
        counts = {
            "written": written,
            "skipped": len(self.skipped),
            "failed": len(self.failures),
            "items_per_s": round(written / max(self.saved_at - self.ready_at, 1e-6), 1),
            "startup_s": round((self.ready_at or time.time()) - self.began, 1),
        }
        if not self.failures:
            return counts
        names = sorted(self.failures)
        message = f"{len(names)} input(s) have no output: {first_few(names)}"
        if job.world_size > 1:
            message += (
                ". torchrun and run_slurm.sh now end the other copies. To finish their shares,"
                " remove the named inputs, or rerun under plain srun or plain python."
            )
        raise Stop(message, counts, self.failures)


# ==== 5. Noticing an edit: digests of the task's weights, settings and code =======================

SCALARS = {type(None), bool, int, float, complex, str, bytes}
GENERATORS = random.Random | np.random.RandomState | np.random.Generator | torch.Generator
PLAIN = dict | list | tuple | SimpleNamespace | argparse.Namespace
Global = tuple[str, str]  # a module's name, and a dotted name in that module, perhaps with a ()


def describe(task: Task, model: nn.Module) -> tuple[dict[str, Any], dict[Global, dict[str, str]]]:
    """The task's manifest, and the digests of the globals that the workers must agree with."""
    weights = model.state_dict(keep_vars=True)
    hashed = {id(w) for w in weights.values() if torch.is_tensor(w) and not w.is_quantized}
    builder = None if model is task.model else task.model
    roots = task._asdict() | {"model": model, "build_model": builder, "b": None}
    reached: list[Any] = []
    found = [
        digests(*root, reached, lambda x: None if id(x) in hashed else x) for root in roots.items()
    ]
    key = __name__, "torch_settings()"
    globals_ = {key: digests_of_global(key, reached)}
    followed = set()
    for value in reached:  # which grows, until every name has been followed
        code = id(value) if isinstance(value, FunctionType | ModuleType | type) else type(value)
        for key in () if code in followed else globals_of(value):
            if key not in globals_:
                globals_[key] = digests_of_global(key, reached)
        followed.add(code)
    globals_ = {key: labels for key, labels in globals_.items() if labels}
    modules = [name for name in list(sys.modules) if is_users_file(file_of(name))]
    found += [origin_of(key, modules) for key in globals_]

    by_label = defaultdict(list)  # and not by module, so that a file may be renamed
    for labels in *found, *globals_.values():
        for label, text in labels.items():
            by_label[label.removesuffix("[]")].append(text)
    record = {label: digest({"": sorted(texts)})[:16] for label, texts in by_label.items()}
    manifest = {"format": OUTPUT_FORMAT, "b": digest_of_b(task.b), "weights": digest(weights)}
    return manifest | {"task": record}, globals_


def torch_settings() -> dict[str, Any]:
    """Torch's own globals that decide the precision of the outputs."""
    return {
        "default_dtype": torch.get_default_dtype(),
        "matmul_tf32": torch.backends.cuda.matmul.fp32_precision == "tf32",
        "cudnn_tf32": torch.backends.cudnn.conv.fp32_precision == "tf32",  # type: ignore
        "autocast": torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"),
    }


def is_setting(name: str, value: Any) -> bool:
    """A rerun may change how the work is done, and libraries change their notes to themselves."""
    if name.lower() in ("batch_size", "nprocs", "readers", "device", "local_rank"):
        is_scalar = isinstance(value, int | str | torch.device | None)
        return not (is_scalar and re.fullmatch(r"None|-?\d+|auto|cpu|cuda(:\d+)?", str(value)))
    notes = "deprecation_warnings", "dynamo_ctx", "_torchdynamo_wrapper_id", "_stop_words_id"
    pythons_notes = "__doc__", "__module__", "__annotate_func__"  # the last holds type hints
    return name not in notes + pythons_notes


def origin_of(key: Global, modules: list[str]) -> dict[str, str]:
    """What a global's digest leaves out: a dict's order as written, and a generator's seed."""
    value, places = look_up(key), {key}
    if isinstance(value, dict | list | GENERATORS):  # it may have been imported by name
        for module in modules:
            names = vars(sys.modules[module])
            places |= {(module, name) for name in names if names[name] is value}
    source = "".join(sorted({source_of(file_of(module), name) for module, name in places}))
    is_unseeded = source.endswith(("default_rng()", "Random()", "RandomState()"))
    state = digest_of(value) if isinstance(value, GENERATORS) and not is_unseeded else ""
    return {key[1]: source + state}


def differences(one: dict[str, str], other: dict[str, str]) -> list[str]:
    """A label that only one has is mostly the result of an edit, so those come last."""
    labels = {label for label, _ in one.items() ^ other.items()}
    ordered = sorted(labels, key=lambda label: (label not in one or label not in other, label))
    return list(dict.fromkeys(label.removesuffix("[]") for label in ordered))


def digests(
    label: str, value: Any, reached: list | None = None, stand_in: Callable = lambda x: x
) -> dict[str, str]:
    """Digests of all that a value holds, under labels such as model.head.p for a refusal to name.

    A part of the task, unlike an input, comes with `reached`, which gets the objects that are met.
    """
    hashes: dict[str, Any] = defaultdict(hashlib.sha256)
    seen: dict[int, tuple[bytes, Any]] = {}  # it holds each object, so that no id is used again
    todo = [(label, "", value, False)]
    while todo:
        label, name, value, is_own = todo.pop()
        value = stand_in(value)
        if id(value) in seen:
            hashes[label].update(seen[id(value)][0])
            continue
        own, parts = take_apart(value)
        kind: type = type(value)
        hashes[label].update(ascii((name, kind_of(kind), own)).encode())
        if parts and kind is not tuple:  # equal tuples may or may not be one object
            seen[id(value)] = hashes[label].digest(), value
        if reached is not None and kind not in SCALARS:
            reached.append(value)
        # A dict's order may decide a label. It counts where the user's own object holds the dict:
        # a library's can differ in each run.
        if is_own and kind is dict and len(parts) > 1:
            hashes[f"order of {label}"].update(ascii(list(parts)).encode())
        if not isinstance(value, PLAIN):
            is_own = reached is not None and (kind is partial or is_all_users(kind))
        # To keep the manifest small, all that is deep, numerous or nameless shares one label.
        rest = label.removesuffix("[]") + "[]"
        has_room = label != rest and label.count(".") < 4 and len(parts) < 100
        for name, part in sorted(parts.items()):
            if reached is None or is_setting(name, part):
                is_named = has_room and not name.startswith("#")
                todo.append((f"{label}.{name}" if is_named else rest, name, part, is_own))
    return {label: found.hexdigest() for label, found in hashes.items()}


def digest_of(value: Any) -> str:
    return digests("[]", value)["[]"][:32]


def digests_of_global(key: Global, reached: list) -> dict[str, str]:
    def in_any_process(value: Any) -> Any:
        if isinstance(value, GENERATORS | logging.Logger) or value is os.environ:
            return None
        is_path = isinstance(value, str | Path) and os.path.isabs(value)
        return os.path.normpath(value) if is_path else value  # as a worker's __file__ is

    try:
        value = look_up(key)
    except (ImportError, KeyError):  # a worker lacks what was defined under `if __name__ == ...`
        return {}
    is_wanted = is_setting(key[1].split(".")[-1], value)
    return digests(key[1], value, reached, in_any_process) if is_wanted else {}


def take_apart(value: Any) -> tuple[Any, dict[str, Any]]:
    """What a value is in itself, the same in every process, and the values that it holds."""
    kind = type(value)
    if kind in SCALARS or (kind in (list, tuple) and SCALARS.issuperset(map(type, value))):
        return hashlib.sha256(value).digest() if kind is bytes else value, {}
    if kind in (list, tuple):
        return len(value), {f"#{index}": part for index, part in enumerate(value)}
    if kind in (set, frozenset):  # whose order differs in each process, as may that of a dict
        return sorted(map(digest_of, value)), {}
    if kind is dict:
        return "", {key if type(key) is str else f"#{digest_of(key)}": value[key] for key in value}
    if isinstance(value, Tensor) and not value.is_meta:
        return digest({"": value.dequantize() if value.is_quantized else value}), {}
    if isinstance(value, np.ndarray) and value.dtype.names:  # between the fields lies garbage
        return value.dtype.names, {name: value[name] for name in value.dtype.names}
    if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        return (value.dtype, value.shape, hashlib.sha256(data).digest()), {}
    if isinstance(value, type | ModuleType):
        return kind_of(value) if isinstance(value, type) else value.__name__, {}
    if kind is FunctionType and (is_users(value) or not hasattr(value, "__wrapped__")):
        code = value.__code__
        cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
        parts = {n: c.cell_contents for n, c in cells if c != CellType() and n != "__class__"}
        if not is_users(value):
            return code.co_name, parts
        source = source_of(code.co_filename, (code.co_firstlineno, code.co_name))
        compiled = None if source else (code.co_code, code.co_consts)  # it came from exec()
        defaults = value.__defaults__, value.__kwdefaults__
        return source, vars(value) | parts | {"#": (*defaults, compiled)}
    return "", parts_of(value)


def parts_of(value: Any) -> dict[str, Any]:
    """Of any other object. One that shows nothing, such as a lock, counts by its class alone."""
    attributes = dict(getattr(value, "__dict__", {}))
    for wrapper in "__func__", "__wrapped__", "fget":  # a method, a decorator or a property
        if wrapper in attributes or hasattr(type(value), wrapper):
            return {"#": getattr(value, wrapper), "#self": getattr(value, "__self__", None)}
    if isinstance(value, partial):
        args = {f"arg{index}": arg for index, arg in enumerate(value.args)}
        return {"#": value.func, **args, **value.keywords}
    if isinstance(value, argparse.Namespace):
        return attributes | {"force": None, "timeout": None}
    if isinstance(value, nn.Module):
        tensors = *value.named_parameters(recurse=False), *value.named_buffers(recurse=False)
        parts = {name: attributes[name] for name in attributes.keys() - vars(nn.Module()).keys()}
        # Nothing public lists the hooks, or a layer that is there twice.
        layers = dict(value._modules.items())
        hooks = [*value._forward_pre_hooks.values(), *value._forward_hooks.values()]
        return parts | dict(tensors) | layers | {"#": (list(layers), hooks)}
    if hasattr(attributes.get("_tokenizer"), "to_str"):  # it remembers how its last call padded
        state = json.loads(value._tokenizer.to_str()) | {"padding": None, "truncation": None}
        return attributes | {"_tokenizer": json.dumps(state)}
    try:  # as pickle would
        if isinstance(value, torch.ScriptObject):  # quantised weights
            return {"#": value.__getstate__()}
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:
        return attributes
    if isinstance(reduced, str):
        return {"#": reduced}
    _, given, state, entries, pairs = [*reduced, (), (), ()][:5]
    given = [arg for arg in given if arg is not type(value)]
    parts = state if type(state) is dict and attributes else {"#state": state}
    return parts | {"#": (given, list(entries or ()), dict(pairs or ()))}


@cache
def kind_of(kind: type) -> list[str]:
    return [base.__qualname__ for base in (kind.__mro__ if is_users(kind) else [kind])]


def is_users(code: FunctionType | type | ModuleType) -> bool:
    """Libraries, and parts 2 to 7 of this file, count by name alone: an upgrade is no edit."""
    if isinstance(code, FunctionType):
        first, last = (f.__code__.co_firstlineno for f in (Stop.__init__, run_files))
        if code.__globals__ is globals() and first <= code.__code__.co_firstlineno <= last:
            return False
        return is_users_file(code.__globals__.get("__file__"))
    return is_users_file(file_of(code.__module__ if isinstance(code, type) else code.__name__))


@cache
def is_all_users(kind: type) -> bool:
    """It builds on no library but torch."""
    libraries = {base.__module__.split(".")[0] for base in kind.__mro__ if not is_users(base)}
    return is_users(kind) and libraries <= {"builtins", "abc", "torch"}


def file_of(module: str) -> str:
    return getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or ""


@cache
def is_users_file(file: str | None) -> bool:
    if not file or not file.endswith(".py"):
        return False
    is_installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    is_standard = Path(file).is_relative_to(Path(os.__file__).parent)
    return file == __file__ or not (is_installed or is_standard)


def globals_of(value: Any) -> Iterator[Global]:
    """What the user's function, module, class or instance can reach by name."""
    if isinstance(value, FunctionType) and is_users(value):
        module, steps = value.__globals__["__name__"], list(instructions(value.__code__))
        words = {step.argval for step in steps if step.opcode in dis.hasname}
        for step in steps:
            if step.opname == "LOAD_GLOBAL":
                yield from spelt_out(module, step.argval, words)
            if step.opname == "IMPORT_NAME":  # an import inside the function, perhaps relative
                relative = f"{module.rpartition('.')[0]}.{step.argval}".strip(".")
                for name in filter(is_users_import, {step.argval, relative}):
                    yield from (key for word in words for key in spelt_out(name, word, words))
    if isinstance(value, ModuleType) and is_users(value):
        yield from ((value.__name__, name) for name in list(vars(value)) if name[:2] != "__")
    is_class = isinstance(value, type)
    for base in (value if is_class else type(value)).__mro__:
        for name, part in list(vars(base).items()):
            has_run = name == "__init__" and not is_class  # and the attributes tell the result
            is_method = isinstance(part, FunctionType)
            is_patch = is_method and is_users(part)  # as after `ResNet.forward = features`
            if not has_run and (is_patch or (is_users(base) and (is_method or name[:2] != "__"))):
                yield base.__module__, f"{base.__qualname__}.{name}"


def spelt_out(module: str, name: str, words: set[str]) -> Iterator[Global]:
    """Of a module of the user's, a function reaches only the names that it mentions."""
    with suppress(ImportError, KeyError):
        value = look_up((module, name))
        if isinstance(value, ModuleType) and is_users(value) and words & vars(value).keys():
            for word in words & vars(value).keys():
                yield from spelt_out(value.__name__, word, words - {word})
        elif name[:2] != "__":
            yield module, name
            # What a cached function without parameters gave may have been changed since.
            is_cached = hasattr(type(value), "cache_info") and is_users(value.__wrapped__)
            if is_cached and value.cache_info().currsize and not signature(value).parameters:
                yield module, f"{name}()"


def look_up(key: Global) -> Any:
    value: Any = importlib.import_module(key[0])
    for name in key[1].removesuffix("()").split("."):
        value = vars(value)[name]
    return value() if key[1].endswith("()") else value


def is_users_import(name: str) -> bool:
    spec = importlib.util.find_spec(name.split(".")[0]) if name else None
    return spec is not None and (spec.origin is None or is_users_file(spec.origin))


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Unlike the source, these tell a global from a local of the same name."""
    for step in dis.get_instructions(code):
        yield from instructions(step.argval) if isinstance(step.argval, CodeType) else [step]


def source_of(file: str, key: str | tuple[int, str]) -> str:
    return index_source(Path(file).read_bytes())[key] if os.path.isfile(file) else ""


@cache
def index_source(source: bytes) -> dict[str | tuple[int, str], str]:
    """Assignments by name, and functions by line and name, without comments or docstrings."""
    tree = ast.parse(source)
    index: dict[str | tuple[int, str], str] = defaultdict(str)
    for node in reversed(list(ast.walk(tree))):  # inner functions first, for their docstrings
        if isinstance(node, ast.Module | ast.ClassDef):
            prefix = f"{node.name}." if isinstance(node, ast.ClassDef) else ""
            for name, value in itertools.chain(*map(assignments_in, node.body)):
                index[prefix + ast.unparse(name)] += ast.unparse(value)
        if isinstance(node, ast.Lambda):
            index[node.lineno, "<lambda>"] += ast.unparse(node)
        if isinstance(node, ast.FunctionDef):
            node.body = node.body[ast.get_docstring(node) is not None :]
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            index[first_line, node.name] = ast.unparse(node)
    return index


def assignments_in(statement: ast.stmt) -> Iterable[tuple[ast.expr, ast.expr]]:
    match statement:
        case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
            return zip(names, values, strict=False)
        case ast.Assign(targets=[name, *_]) | ast.AnnAssign(target=name) if statement.value:
            return [(name, statement.value)]
    return []


# ---- Digests that output folders hold, so these must never change --------------------------------


def digest(values: dict[str, Any]) -> str:
    """Hashes a tensor's values, since equal tensors can pickle differently."""
    total = hashlib.sha256()
    for name, value in values.items():
        if isinstance(value, Tensor):
            total.update(repr((name, value.dtype, list(value.shape))).encode())
            total.update(bytes_of(value.detach().cpu()))
        elif isinstance(value, torch.ScriptObject):  # a quantised LSTM's, whose repr is an address
            total.update(digest_of_b(value.__getstate__()).encode())
        else:
            total.update(repr(value).encode())
    return total.hexdigest()


def digest_of_b(b: Any) -> str:
    return digest({"b": b if is_leaf(b) else map_nest(digest_of_b, b, is_leaf)})


def bytes_of(tensor: Tensor) -> Any:
    if tensor.layout != torch.strided:  # a dense copy might not fit into memory
        sparse = tensor.to_sparse_coo().coalesce()
        return digest_of_b((sparse.indices(), sparse.values())).encode()
    values = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    if len(values) < 2:  # then any stride counts as contiguous, and view() would refuse it
        values = values.clone(memory_format=torch.contiguous_format)
    return np.from_dlpack(values.view(torch.uint8)).data  # .numpy() would make it immovable


# ==== 6. Values between processes =================================================================

HOW_TO_PASS_SETTINGS = (
    "Workers import your file anew, so they miss what you set at run time, and repeat what differs"
    " in each import. Pass it to your function or class with functools.partial, or set it at the"
    " top of the file. For a cache, use functools.cache. Autocast belongs in forward."
)
HOW_TO_REACH_WORKERS = (
    "Define your classes and functions at the top level of a file: not as lambdas, in a notebook or"
    " under `if __name__ == ...`. Give them settings with functools.partial. For a module that"
    " torch can't pickle, as with weight norm or TorchScript, give model= a function to build it."
)
Array = Tensor | np.ndarray | np.generic


class Parcel:
    """A value in a file in memory, of which all workers map the same pages.

    Unlike a tensor that torch shares, it takes no room in /dev/shm, and one file descriptor in all.
    """

    def __init__(self, value: Any) -> None:
        self.file: Any
        if sys.platform == "linux":  # this file is in no folder, and goes with its last process
            libc = ctypes.CDLL(None)  # conda's Python has no os.memfd_create
            self.file = os.fdopen(libc.memfd_create(b"parcel", 1))  # MFD_CLOEXEC
            self.path = f"{os.path.realpath('/proc/self')}/fd/{self.file.fileno()}"
        else:
            self.file = tempfile.NamedTemporaryFile()  # noqa: SIM115
            self.path = self.file.name
        try:
            torch.save(value, self.path)
        except Exception as error:
            raise Stop(f"cannot reach the workers ({error!r}). {HOW_TO_REACH_WORKERS}") from None


def unwrap(parcel: str, device: torch.device, sharing: int) -> Any:
    """With MAP_PRIVATE, a worker's writes are its own. With MAP_SHARED, all processes see them."""

    def place(storage: Any, location: str) -> Any:
        """What was on the caller's GPU goes to ours. model.to() would miss plain tensors."""
        return storage if location == "cpu" else storage.to(device=device)

    try:
        with torch.serialization.set_default_mmap_options(sharing):
            return torch.load(parcel, place, weights_only=False, mmap=True)
    except (AttributeError, ImportError) as error:
        raise Stop(f"cannot reach the workers ({error}). {HOW_TO_REACH_WORKERS}") from None


def pack(task: Task, folder: Folder, force: bool) -> Parcel:
    """Claims the folder too. A function travels with the tensors of the model that it builds."""
    model = built(task)
    check_dropout(model)
    manifest, globals_ = describe(task, model)
    folder.claim(manifest, force)
    tensors = {} if model is task.model else tensors_of(model)
    tensors = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
    return Parcel((task._replace(b=None), tensors, globals_, folder))


def unpack(parcel: str, device: torch.device, turn: Any) -> tuple[Task, Folder]:
    task, tensors, globals_, folder = unwrap(parcel, device, mmap.MAP_PRIVATE)
    try:
        with turn:  # each build has weights of its own until they are swapped for the shared ones
            model = built(task)
            for name, own in tensors_of(model).items():
                if name in tensors:
                    own.data = tensors[name].to("cpu" if own.is_cpu else device)
    finally:  # a wrong global may be why the build failed
        check_globals(globals_)
    model.to(device).eval()
    return task._replace(model=model), folder


def pack_b(b: Any) -> tuple[Parcel, list[Tensor]]:
    """A parcel is a second copy. So the largest tensors are shared in place, where that is safe."""
    shared = {}
    for tensor in sorted(tensors_in(b), key=Tensor.numel)[-64:]:  # each takes a file descriptor
        if is_movable(tensor):
            shared[id(tensor)] = tensor.share_memory_()
    rest = map_nest(lambda x: ... if id(x) in shared else x, b)
    return Parcel(rest), [x for x in tensors_in(b) if id(x) in shared]


def unpack_b(parcel: str, shared: list[Tensor]) -> Any:
    rest, tensors = unwrap(parcel, torch.device("cpu"), mmap.MAP_SHARED), iter(shared)
    return map_nest(lambda _: next(tensors), rest, lambda x: x is ...)


def is_movable(tensor: Tensor) -> bool:
    """What torch may not resize can be NumPy's too, whose view would point at freed memory."""
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
    if not is_plain or tensor.is_conj() or tensor.is_neg():  # torch would garble these on the way
        return False
    room = shutil.disk_usage("/dev/shm").free if sys.platform == "linux" else 0
    return tensor.untyped_storage().resizable() and tensor.untyped_storage().nbytes() < room / 2


def check_globals(globals_: dict[Global, dict[str, str]]) -> None:
    for (module, name), theirs in globals_.items():
        ours = digests_of_global((module, name), [])
        # Two kinds may be missing here: what a library has added in private, and what stands under
        # `if __name__ == ...`, which gives a NameError if the task does use it.
        is_private = name.split(".")[-1].startswith(("_", "@"))
        is_guarded = module == "__main__" and not hasattr(sys.modules[module], name.split(".")[0])
        if not ours and (is_private or is_guarded):
            continue
        if names := [x for x in differences(ours, theirs) if not x.startswith("order of ")]:
            raise Stop(f"the workers get another {first_few(names)}. {HOW_TO_PASS_SETTINGS}")


def built(task: Task) -> nn.Module:
    """Seeded, so that a rerun builds the same weights. The caller's random state is kept."""
    if isinstance(task.model, nn.Module):
        return task.model
    advice = "If model= is or builds no nn.Module, like a pipeline, wrap it in one."
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            seed_cpu(task.seed)
            model = task.model()
    except TypeError as error:
        error.add_note(advice)
        raise
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
    if not isinstance(model, nn.Module):
        raise Stop(f"model= built a {type(model).__name__}. {advice}")
    return model


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    tensors = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
    for path, module in model.named_modules():
        tensors |= {f"{path}:{name}": x for name, x in vars(module).items() if torch.is_tensor(x)}
    return tensors


def check_dropout(model: nn.Module) -> None:
    """Dropout that is on inside a part in eval mode may be meant, or may be a new head's."""
    for path, part in model.named_modules():
        for name, layer in () if part.training else part.named_modules(prefix=path):
            if layer.training and "Dropout" in type(layer).__name__ and getattr(layer, "p", 1):
                raise Stop(
                    f"the model is in eval mode, but its dropout {name!r} is on. To run without"
                    " it, call model.eval() last. For Monte Carlo dropout, do that too, and switch"
                    " it on in forward: self.dropout.train(), or F.dropout(x, training=True)."
                )


def plain_b(b: Any) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, np.str_ | np.bytes_):
            return value.item()
        if type(value) in SCALARS:
            return value
        if isinstance(value, Array):
            return as_tensor(value).cpu()
        raise TypeError(f"a {type(value).__name__} is no tensor, string, bytes, number or None")

    try:
        return map_nest(plain, b, is_leaf)
    except TypeError as error:
        raise Stop(f"cannot share b: {error}.") from None


def pickled(value: Any) -> bytes:
    class Pickler(pickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if not torch.is_tensor(part):
                return NotImplemented
            part = copy_to_cpu(part)  # a view would take all its base along, and CUDA its GPU
            with suppress(TypeError, RuntimeError):  # much quicker, for what NumPy can hold
                if type(part) is Tensor:
                    return torch.from_numpy, (part.numpy(),)
            return part.__reduce_ex__(4)

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def moved(nest: Any, device: torch.device) -> Any:
    def has_to(value: Any) -> bool:
        with suppress(Exception):  # a dict whose keys are attributes too raises KeyError
            return callable(value.to)
        return False

    def move(value: Any) -> Any:
        result = value.to(device)
        return value if result is None else result  # a .to() of your own may work in place

    return map_nest(move, nest, has_to)


def map_nest(function: Callable, nest: Any, wanted: Callable = torch.is_tensor) -> Any:
    """A copy of any dicts, tuples and lists, with `function` applied to what is wanted in them."""
    if wanted(nest):
        return function(nest)
    if isinstance(nest, Mapping):
        return {key: map_nest(function, nest[key], wanted) for key in nest}
    if isinstance(nest, list):
        return [map_nest(function, value, wanted) for value in nest]
    if isinstance(nest, tuple):
        values = [map_nest(function, value, wanted) for value in nest]
        return type(nest)(*values) if hasattr(nest, "_fields") else tuple(values)
    return nest


def map_arrays(function: Callable, nest: Any) -> Any:
    """For inputs and outputs. They hold no list, whose entries might be rows or whole batches."""

    def checked(x: Any) -> Any:
        if not isinstance(x, Array):
            raise TypeError(f"expected tensors in dicts and tuples, but found a {type(x).__name__}")
        return function(x)

    return map_nest(checked, nest, lambda x: isinstance(x, list) or is_leaf(x))


def is_leaf(value: object) -> bool:
    return isinstance(value, Tensor) or not isinstance(value, Mapping | tuple | list | None)


def tensors_in(nest: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_nest(found.append, nest)
    return found


def as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    # A copy, since torch takes no array that is big-endian, flipped or read-only.
    return torch.from_numpy(np.array(value, value.dtype.newbyteorder("=")))


def copy_to_cpu(value: Any) -> Tensor:
    return as_tensor(value).to("cpu", copy=True)


# ==== 7. Launching: the workers, the copies of this script, and the flags =========================

WORKER_FAILED = "a worker failed. Once that is cured, a rerun does what is missing."
B_HAS_CHANGED = f"{WROTE_TO_B} This run's outputs were removed."
HOW_TO_SPLIT = (
    "Give run() already_split=True if this copy must do all of `inputs`: they are its own share, or"
    " no other copy calls run(). Give False if every copy calls it with the same inputs in the same"
    " order: each then does inputs[rank::world_size]."
)


class Crew(NamedTuple):
    """How the work is done, which a rerun is free to change."""

    job: "Job"
    gpus: range
    nprocs: int
    readers: int
    timeout: float


class Workers:
    """They share a queue, and each reports through a pipe of its own, which ends if it dies."""

    def __init__(self, crew: Crew, task: Task, ledger: Ledger, force: bool) -> None:
        self.crew = crew
        self.ledger = ledger
        self.task = pack(task, ledger.folder, force)
        self.b, self.shared = pack_b(task.b)
        if not isinstance(task.model, nn.Module):  # the model that was built here is garbage
            gc.collect()
            torch.cuda.empty_cache()
        # A thread feeds the workers from this. multiprocessing's Queue does the same, but a signal
        # during its put() can leave it locked, and then the program never ends.
        self.outbox: SimpleQueue[list[Item] | None] = SimpleQueue()
        self.feeder = threading.Thread(target=self.feed, daemon=True)
        self.processes: list[Any] = []
        self.running: dict[Any, Any] = {}  # by their pipes
        self.starting = crew.nprocs
        self.unsaved = 0  # batches
        self.heard_at = 0.0

    def __enter__(self) -> "Workers":
        if self.crew.job.launcher == "torchrun":
            threading.Thread(target=exit_with_parent, daemon=True).start()
        return self

    def start(self) -> None:
        context = mp.get_context("spawn")  # a forked process can't use CUDA
        self.queue = context.SimpleQueue()  # of no tensors: each would take shared memory
        self.turn = context.Lock()
        for index in range(self.crew.nprocs):
            ours, theirs = context.Pipe(duplex=False)
            # Keep these small, or start() hangs whenever a worker dies before it has read them.
            b = self.b.path, self.shared
            args = index, self.crew, self.task.path, b, self.turn, self.queue, theirs
            process = context.Process(target=worker, args=args, daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.running[ours] = process
        self.feeder.start()

    def feed(self) -> None:
        for batch in iter(self.outbox.get, None):
            self.queue.put(batch)  # if the workers are dead, this waits for ever

    def put(self, batch: list[Item]) -> None:
        if not self.processes:  # only now, since a rerun may have nothing to do
            self.start()
        # A worker has up to four batches in hand. With no bound, the inputs would fill the memory.
        while self.unsaved >= 5 * self.crew.nprocs:
            self.listen()
        self.unsaved += 1
        self.outbox.put(batch)

    def finish(self) -> None:
        for _ in self.processes:
            self.outbox.put([])  # an empty batch dismisses one worker
        while self.running:
            self.listen()
        for process in self.processes:
            process.join(10)  # a thread that the task has left running could hold it for ever

    def listen(self, timeout: float | None = None) -> None:
        pipe: Any
        for pipe in connection.wait(list(self.running), timeout):
            try:
                report = pipe.recv()
            except (EOFError, OSError):
                raise Stop(f"{WORKER_FAILED} {fate_of(self.running[pipe])}") from None
            if isinstance(report, str):
                raise Stop(report)
            if report is None:
                del self.running[pipe]
                continue
            self.ledger.settle(report)
            self.unsaved -= bool(report)
            self.starting -= not report
            if not self.starting:
                self.task.file.close()  # on GPUs, that frees the host's copy of the weights
        self.heard_at = time.time()

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        """Leaves no worker behind, and no output that was computed with a changed b."""
        self.outbox.put(None)
        if self.processes and not error:
            self.feeder.join()  # if it ends with the program, Python warns of a leaked lock
        for process in self.processes:
            process.kill()
            process.join()
        self.ledger.report_stale()
        folder = self.ledger.folder
        self.task.file.close()
        with self.b.file:
            now = digest_of_b(unpack_b(self.b.path, self.shared))
        # A worker stops at an ordinary write to b. This finds one through .data or NumPy too.
        if now != folder.manifest["b"] or str(error) == B_HAS_CHANGED:
            for name in self.ledger.queued:
                with suppress(OSError):
                    os.unlink(folder.output(name))
            raise Stop(B_HAS_CHANGED) from None


def fate_of(process: Any) -> str:
    process.join(10)
    if process.exitcode is not None and process.exitcode < 0:
        return f"It was ended by {signal.Signals(-process.exitcode).name}."
    return f"It exited before the work was done, with code {process.exitcode}."


def worker(index: int, crew: Crew, parcel: str, b: Any, turn: Any, queue: Any, pipe: Any) -> None:
    """Reports each saved batch, and last an error's text or None."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches all, and needs no tracebacks
    threading.Thread(target=exit_with_parent, daemon=True).start()
    faulthandler.dump_traceback_later(crew.timeout, file=2)
    sending, restarted_at = threading.Lock(), 0.0

    def report(content: list[Item] | str | None) -> None:
        nonlocal restarted_at
        with sending:
            if time.monotonic() > restarted_at + 1:  # restarting the clock stalls every thread
                faulthandler.dump_traceback_later(crew.timeout + 1, file=2)
                restarted_at = time.monotonic()
            pipe.send(content)

    try:
        device = torch.device(f"cuda:{crew.gpus[index % len(crew.gpus)]}" if crew.gpus else "cpu")
        set_up_thread(device)
        share_cores(crew.job, crew.nprocs)
        if not crew.gpus:
            keep_to_own_cores(index, crew.nprocs)
        task, folder = unpack(parcel, device, turn)
        task = task._replace(b=moved(unpack_b(*b), device))
        # Once glibc has freed a block this large, it keeps freed memory for reuse. Otherwise it
        # gives each batch's memory back, and the page faults take a tenth of a CPU's time.
        bytearray(30 << 20)
        gc.freeze()  # or Python spends up to a second at exit on collecting torch's modules
        work(task, folder, device, crew.readers, queue, report)
        if crew.gpus and digest_of_b(task.b) != folder.manifest["b"]:  # only we can see this copy
            raise Stop(B_HAS_CHANGED)
        return report(None)
    except Stop as stop:
        message = str(stop)
    except SystemExit as error:
        message = f"a worker exited before the work was done, with {error!r}."
    except BaseException as error:
        hint = HOW_TO_PASS_SETTINGS if isinstance(error, NameError) else ""
        message = f"{WORKER_FAILED}\n{traceback.format_exc()}{hint}".rstrip()
    sys.stdout.flush()
    report(message)
    os._exit(1)  # Python would wait for its threads, and a reader may be stuck


def set_up_thread(device: torch.device) -> None:
    torch.set_grad_enabled(False)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # each thread starts on GPU 0, and would take memory there


def threads(count: int, device: torch.device) -> futures.ThreadPoolExecutor:
    """They share the worker's cores, less one for the thread that feeds the device.

    Otherwise torch starts a thread per core for each of them, and those spin between operations.
    """
    cores, all_started = torch.get_num_threads(), threading.Barrier(count)

    def set_up(_: int) -> None:
        all_started.wait()  # so that each call gets a thread of its own
        set_up_thread(device)
        torch.get_num_threads()  # a thread's first use of torch resets its number
        torch.set_num_threads((cores - 1) // count or 1)

    pool = futures.ThreadPoolExecutor(count)
    list(pool.map(set_up, range(count)))
    torch.set_num_threads(cores)  # it is also the default for threads that the task starts
    return pool


def exit_with_parent() -> None:
    """A process that gets SIGKILL cannot clean up, so its children watch it."""
    if main_process := mp.parent_process():
        main_process.join()
    else:
        torchrun = os.getppid()
        while os.getppid() == torchrun:
            time.sleep(0.5)
    os._exit(1)


# ---- Copies of this script -----------------------------------------------------------------------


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
        raise Stop(f"under mpirun or mpiexec, each copy would run alone. {advice}")
    if "SLURM_PTY_PORT" in env and env.get("SLURM_TASK_PID") != str(os.getpid()):
        # A command typed into `srun --pty bash` is no task. Only a real task lacks a terminal.
        with suppress(OSError), open("/dev/tty"):
            return Job()
    if "SLURM_STEP_NUM_TASKS" in env:
        rank, world_size = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
        return Job("srun", rank, world_size, int(env["SLURM_LOCALID"]), tasks, bound)
    tasks = int(env.get("SLURM_NTASKS") or env.get("SLURM_JOB_NUM_NODES") or 1)
    if "SLURM_PROCID" in env and tasks > 1:  # a batch script: a salloc shell has no SLURM_PROCID
        advice = "Use `srun python ...`."
        raise Stop(f"this Slurm job has {tasks} tasks, but only one was started. {advice}")
    return Job()


def own_gpus(job: Job, wanted: str) -> range:
    """The indices of this process's share of the visible GPUs; empty for the CPU."""
    count = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if count == 0:
        assigned = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        advice = f"Check nvidia-smi, and that torch {torch.__version__} suits the CUDA driver"
        if wanted == "cuda":
            raise Stop(f"--device cuda, but torch sees 0 GPUs. {advice}, or use --device cpu.")
        if wanted == "auto" and assigned not in ("", "-1") and job.local_rank == 0:
            warn(f"GPUs {assigned} are set, but torch cannot use them: using the CPU. {advice}.")
        return range(0)
    if job.gpus_bound:
        return range(count)
    if job.local_rank >= count:
        ranks = max(job.local_size, job.local_rank + 1)
        advice = f"Start at most {count}, or use --device cpu."
        raise Stop(f"{ranks} ranks on this node but {count} GPU(s). {advice}")
    return range(job.local_rank, count, job.local_size)


def share_cores(job: Job, processes: int) -> None:
    """Each process would otherwise start a thread per core, and they would fight over them."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    granted = int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) if job.launcher == "srun" else 0
    cores = min(cores, granted) or cores // job.local_size
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(cores // processes or 1)


def keep_to_own_cores(index: int, workers: int) -> None:
    """Otherwise the threads that read and write interrupt other workers, which costs a tenth."""
    if sys.platform == "linux" and "OMP_NUM_THREADS" not in os.environ:
        cores = sorted(os.sched_getaffinity(0))
        if 1 < workers <= len(cores):
            with suppress(OSError):  # a sandbox may forbid it
                os.sched_setaffinity(0, cores[index::workers])
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def warn(text: str) -> None:
    sys.stderr.write(f"warning: {text}\n")


def emit(*words: str, **fields: object) -> None:
    """One write per line, so that the lines of several processes don't interleave."""
    pairs = [f"{key}={value}" for key, value in fields.items()]
    sys.stdout.write(" ".join([*words, *pairs]) + "\n")
    sys.stdout.flush()


# ---- The command line, and a folder of inputs ----------------------------------------------------


def find_inputs(folder: Path, passed: set[Path], left_out: Counter[str]) -> Iterator[str]:
    """The names of the files to do, sorted. Follows links, except to the folders in `passed`."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        suffix = os.path.splitext(entry.name)[1].lower()
        if entry.name.startswith("."):
            left_out["hidden"] += entry.name not in (MANIFEST, LOGS, STALE)
        elif entry.is_dir():
            target = Path(entry).resolve()
            if target in passed:  # --out-dir, or a folder above that a link leads back to
                continue
            if is_output_folder(target):
                left_out["output folder"] += 1
                continue
            for name in find_inputs(Path(entry), passed | {target}, left_out):
                yield os.path.join(entry.name, name)
        elif suffix in SUFFIXES:
            yield entry.name
        elif not os.path.exists(entry):
            left_out["broken link"] += 1
        else:
            left_out[suffix or "without a suffix"] += 1


def is_output_folder(path: Path) -> bool:
    with suppress(OSError, ValueError, TypeError):  # another program may use that name too
        return set(json.loads((path / MANIFEST).read_bytes())) >= {"format", "b", "weights"}
    return False


def run_files(args: argparse.Namespace, **options: Any) -> dict[str, float]:
    job = find_job()
    left_out: Counter[str] = Counter()
    passed = {args.inputs.resolve(), args.out_dir.resolve()}
    try:
        names = list(find_inputs(args.inputs, passed, left_out)) if len(passed) == 2 else []
    except OSError as error:
        raise Stop(f"cannot list --inputs ({error}).") from None
    if left_out.total() and job.rank == 0:
        kinds = ", ".join(f"{count} {kind}" for kind, count in (+left_out).most_common())
        warn(f"left out {left_out.total()} file(s) in {args.inputs}: {kinds}.")
    if not names:
        needs = f"It needs {' '.join(sorted(SUFFIXES))} files, and can't be --out-dir."
        raise Stop(f"no inputs in {args.inputs}. {needs}")
    try:
        b = load_tensor(args.shared) if args.shared else None
    except Exception as error:
        raise Stop(f"cannot read --shared {args.shared}: {reason(error)}") from None

    def rank_of(name: str) -> int:  # by the name alone: a file may arrive while the nodes list
        return int(hashlib.sha256(os.fsencode(name)).hexdigest(), 16) % job.world_size

    mine = [name for name in names if rank_of(name) == job.rank]
    inputs = ((name, f"{args.inputs}/{name}") for name in mine)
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
    add("--force", action="store_true", help="keep the outputs there, although the task changed")
    add("--num-inputs", type=at_least(1), default=200, help="images that the demo generates")
    add("--batch-size", type=at_least(1), default=8, help="inputs that a worker takes at a time")
    add("--readers", type=at_least(1), default=1, help="threads of a worker that load at once")
    add("--nprocs", type=at_least(1), help="workers; unset: one per GPU, or 2 (1 under a launcher)")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto: GPUs if any")
    add("--seed", type=at_least(0), default=0, help="for initial weights, noise and the demo")
    add("--timeout", type=at_least(1, float), default=120, help="idle seconds before a stack dump")
    add("--local-rank", "--local_rank", help=argparse.SUPPRESS)  # from torch.distributed.launch
    args = parser.parse_args()
    if args.shared and not args.inputs:
        parser.error("--shared needs --inputs")
    return args


def main() -> None:
    args = parse_args()
    gc.freeze()  # or Python spends up to a second at exit on collecting torch's modules
    signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))  # so run() cleans up
    keys = "nprocs", "batch_size", "readers", "device", "seed", "timeout", "force"
    options = {key: getattr(args, key) for key in keys}
    run_job = run_files if args.inputs else run_demo  # without the demo, just run_files
    try:
        emit("done", **run_job(args, **options))
    except Stop as stop:
        if stop.counts:
            emit("done", **stop.counts)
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
    counts = run(inputs, b, args.out_dir, total=len(indices), already_split=False, **options)
    counts["found"] = 0
    for i in indices[job.rank :: job.world_size]:
        scores = torch.load(args.out_dir / f"image{i:06}.pt", weights_only=True)
        _, place = planted(b, args.seed, i)
        counts["found"] += int(scores.argmax() == place)
    return counts


# ==== End of the demo =============================================================================

if __name__ == "__main__":
    main()
