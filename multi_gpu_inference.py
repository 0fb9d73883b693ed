# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.9", "torchvision>=0.24", "tqdm"]
# ///
"""Save model(a, b) for many inputs a and one fixed b, with a worker on every GPU.

The usual try starts workers with mp.spawn, and fills a queue with a plain queue.put(). Nobody
watches the workers, so when one dies, the script hangs or exits 0 with outputs missing. feed() is
the fix. A bad input is named and the rest are done, and any other fault ends the run.

    python multi_gpu_inference.py              # a demo: find a template in generated images
    python multi_gpu_inference.py --inputs DIR [--shared FILE] --out-dir DIR
    python multi_gpu_inference.py ... --resume # keep the outputs that are there, and do the rest
    srun python multi_gpu_inference.py ...     # or torchrun: each copy takes a share

Part 1 is your task: edit it, or import run() and pass your own. Part 2 has run() and feed(), and
you can stop there. Then come a worker (3), the output folder (4), your code and its globals (5),
nested values (6), and launchers and flags (7). The demo is last, and can be deleted.
"""

import argparse
import ast
import copyreg
import errno
import faulthandler
import gc
import hashlib
import io
import itertools
import json
import os
import pickle
import random
import re
import signal
import symtable
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from operator import attrgetter, itemgetter
from os.path import dirname, getsize, isdir, isfile, normpath
from pathlib import Path
from queue import Full
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.multiprocessing as mp
from PIL import Image, ImageOps
from torch import Tensor, nn
from tqdm import tqdm

# ==== 1. Yours: the model and the file formats, in plain single-device PyTorch ====================

# An input, b and an output are each a tensor, or dicts and tuples of tensors. b may also be or hold
# strings, bytes, numbers, None and lists, so a query can be given as text.
# --inputs takes the files with these suffixes, and writes <name><OUTPUT_SUFFIX> for each.
SUFFIXES = set(
    """.npy .pt .png .apng .jpg .jpeg .jpe .jfif .jp2 .j2k .avif .webp .gif .tif .tiff .bmp .tga
    .pcx .qoi .pbm .pgm .ppm .pnm""".split()  # noqa: SIM905
)
OUTPUT_SUFFIX = ".pt"


def build_model() -> nn.Module:
    """Each worker calls this, and then model(a, b), or model(a) if b is None.

    `a` is a batch on the device: inputs of one shape, stacked, unless you give run() a `collate`.
    Return one row for each input, or a list with a dict or a string for each. Raise Unsuitable to
    reject an input; other errors end the run.

    All of it runs in eval mode, so Monte Carlo dropout must switch itself on in forward. To take
    gradients, work on a.clone() inside `with torch.inference_mode(False), torch.enable_grad()`.
    """
    return TemplateMatcher()


def load_tensor(path: Path) -> Any:
    """One input, which may hold NumPy arrays. An error fails only this input.

    The dtype is kept, so you can return uint8, a quarter of the size, and convert in the model.
    """
    if path.suffix.lower() == ".pt":
        # Never run pickled code, although torch's own message advises it.
        with suppress(pickle.UnpicklingError, EOFError):
            return torch.load(path, "cpu", weights_only=True)
        raise ValueError("it is damaged, or holds something other than tensors")
    if path.suffix.lower() == ".npy":
        return as_tensor(np.load(path))
    return load_image(path)


def load_image(path: Path) -> Tensor:
    """Upright RGB on white, as (3, height, width) in [0, 1]."""
    # Given a path, Pillow would map an uncompressed TIFF into memory, and turn it wrongly.
    with open(path, "rb") as stream:
        file = Image.open(stream)
        if getattr(file, "n_frames", 1) > 1 and file.format != "MPO":  # a JPEG with its previews
            raise ValueError("it has several pages or frames. Split it, or load it yourself")
        image = ImageOps.exif_transpose(file)
    if image.mode[0] in "IF":  # convert() would clip it to 8 bits
        raise ValueError("it is grey with over 8 bits, at an unknown scale. Load it yourself")
    if image.has_transparency_data:  # what lies under a clear pixel is mostly black, like the ink
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1) / 255


def encode_output(output: Any) -> bytes:
    """The file for one input's output, which is on the CPU. An error fails only this input."""
    file = io.BytesIO()
    torch.save(output, file)
    return file.getvalue()


# ==== 2. The main process: it feeds a queue, and watches the workers that empty it ================


class Stop(Exception):
    """Ends the run with a message.

    If the run got to its end, but some inputs have no output, `counts` is what run() would have
    returned, and `failures` has each such name with its cause. Otherwise both are empty.
    """

    def __init__(self, message: str = "", counts: Any = None, failures: Any = None):
        super().__init__(message)
        self.counts = counts or {}
        self.failures = failures or {}


class Unsuitable(Exception):
    """Fails one input. The others go on."""


@dataclass
class Task:
    """All that a worker gets. Most of it is run()'s parameters."""

    model: Any
    b: Any
    load: Callable
    collate: Any
    encode: Callable
    seed: int
    out_dir: Path
    suffix: str
    force: bool
    readers: int
    dtype: torch.dtype  # torch's default, which the caller may have set at run time
    run_id: int  # names this run's logs, and its folder of stale outputs
    # Each worker fills these in for itself.
    device: Any = None
    manifest: Any = None
    report: Any = None
    log: Any = None

    def output(self, name: str) -> str:
        return f"{self.out_dir}/{name}{self.suffix}"


class Item(NamedTuple):
    """One input, on its way to its output."""

    name: str
    source: Any  # a file's path as a string, or a value as a pickle
    status: str  # a file's, from before it is read, so that any later change shows
    logged: list  # the digest and status of the input that its output was made from, if any


def run(
    inputs: Iterable,  # pairs: (name, an input or the path of one)
    b: Any,
    out_dir: Path | str,
    *,
    model: nn.Module | Callable | None = None,  # default: build_model
    load: Callable | None = None,  # default: load_tensor
    collate: Callable | None = None,  # default: stack inputs of one shape
    encode: Callable | None = None,  # an output as bytes. Default: encode_output
    suffix: str | None = None,  # default: OUTPUT_SUFFIX
    nprocs: int | None = None,  # default: a worker for each GPU, or 2 on the CPU
    batch_size: int = 8,
    readers: int = 1,  # threads of a worker that call `load` at once
    device: str = "auto",  # or "cpu" or "cuda"
    seed: int = 0,
    timeout: float = 120,  # seconds without progress after which the workers print their stacks
    total: int | None = None,  # the number of inputs, for the progress bar
    already_split: bool | None = None,  # under a launcher: is `inputs` this copy's own share?
    resume: bool = False,  # keep the outputs that are there, as RESUME=1 in the environment does
    force: bool = False,  # resume although the task has changed
) -> dict:
    """Write out_dir/<name><suffix> for each (name, input or path). Raises Stop if any is missing.

        run([(path.name, path) for path in paths], b, "outputs", model=model)

    Workers are new processes that import your file. So call this under `if __name__ == "__main__"`,
    define what you pass at the top level, and give it its settings with functools.partial. They
    share one copy of b, and of the weights if `model` is a module. If it is a function, each builds
    its own. Each call of the model is seeded by `seed` and the names of its inputs.

    An input that already has an output stops the run, unless you resume. A resume redoes inputs
    whose contents have changed, but doesn't look inside one that is a folder.

    A folder holds one task, so a run that resumes or adds to it first compares b, the seed, the
    weights, your Python files, and the numbers and strings in your partials, your globals and your
    layers' public attributes. It sees nothing else: no other array, no setting of a library's
    layer, and no file that the model reads. After changing such a thing, give a new folder.

    collate(inputs) makes one batch of a list. Row i is saved for input i, so keep the order. If it
    changes the list itself, as by sorting it, the inputs are run one by one, which is slow. With
    collate, an input may be anything that can be pickled. A string is then passed on as text, but
    if you also give `load`, it is a path for that. Whatever has a .to() is moved to the device.
    To trim the padding from each output, let the model return a list of dicts.
    """
    job = find_job()
    if job.world_size > 1 and not already_split:
        if already_split is None:
            raise Stop(f"this is one of {job.world_size} copies. {HOW_TO_SPLIT}")
        inputs = itertools.islice(inputs, job.rank, None, job.world_size)
        total = total and total // job.world_size
    if "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with(os.getppid())
    devices = own_devices(job, device)
    if nprocs:
        devices = (devices * nprocs)[:nprocs]
    task = Task(
        build_model if model is None else model,
        map_nest(lambda x: x if type(x) in SCALARS else as_tensor(x), b),
        load or load_tensor,
        collate,
        encode or encode_output,
        seed,
        Path(out_dir),
        OUTPUT_SUFFIX if suffix is None else suffix,
        force,
        readers,
        torch.get_default_dtype(),
        time.time_ns(),
    )
    (task.out_dir / LOGS).mkdir(parents=True, exist_ok=True)
    with tqdm(total=total, disable=job.rank > 0 or None, leave=False) as bar:
        tally = Tally(bar)
        items = items_of(task, inputs, tally.names, resume or force or is_told_to_resume())
        batches = iter(lambda: list(itertools.islice(items, batch_size or 1)), [])
        feed(task, batches, devices, tally, timeout)
    return tally.result(task)


def feed(task: Task, batches: Iterable, devices: list, tally: "Tally", timeout: float) -> None:
    """Start the workers, hand them the batches, and leave none behind, whatever fails."""
    nprocs = len(devices)
    context = mp.get_context("spawn")  # a forked process can't use CUDA
    queue: Any = context.Queue(nprocs)  # without a bound, the inputs would fill the memory
    queue._notempty = threading.Condition()  # its own stays locked if Ctrl-C hits put(), and hangs
    reports, relay = context.SimpleQueue(), context.SimpleQueue()
    _file, path = share(task)  # it lasts as long as we hold it
    # Python ends daemons at exit, even if it is interrupted before the `try` below.
    workers = mp.spawn(
        worker, args=(path, devices, queue, reports, relay), nprocs=nprocs, join=False, daemon=True
    ).processes

    def watch() -> None:
        """Raises if a worker has failed or died."""
        exits = [process.exitcode for process in workers if process.exitcode is not None]
        while not reports.empty():
            tally.add(*reports.get())
        if len(exits) > tally.counts["finished"]:
            # Once a worker runs our code, it reports its errors. So 1 means that it never did.
            raise Stop(HOW_TO_GUARD if 1 in exits else f"a worker died, with exit code {exits}.")
        if time.time() > tally.heard_at + timeout:
            tally.heard_at = time.time()
            for process in mp.active_children():  # a worker prints its stack, others ignore it
                os.kill(process.pid, signal.SIGURG)  # type: ignore[arg-type]

    def put(batch: Any) -> None:
        while True:
            watch()
            with suppress(Full):
                return queue.put(batch, timeout=0.1)  # a plain put() waits for the dead for ever

    try:
        for batch in batches:
            put(batch)
        for _ in workers:
            put(None)  # a sentinel for each worker, or the others never stop
        while tally.counts["finished"] < nprocs:  # the last batches can fail too
            time.sleep(0.01)
            watch()
        queue.close()
        queue.join_thread()
        for process in workers:
            process.join()
    finally:
        queue.cancel_join_thread()  # batches that nobody will take would hang our exit
        for process in workers:
            process.kill()
            process.join()


def share(task: Task) -> tuple:
    """A file in memory with the task. All workers map the same pages for b and the weights.

    Unlike share_memory_(), this needs no room in /dev/shm, and a worker's writes stay its own.
    """
    file: Any
    if hasattr(os, "memfd_create"):  # this file is in no folder, and goes with its last process
        file = os.fdopen(os.memfd_create("task"))
        path = f"{os.path.realpath('/proc/self')}/fd/{file.fileno()}"
    else:
        file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        path = file.name
    try:
        torch.save((task, globals_read_by(task)), path)
    except Exception as error:
        raise Stop(f"cannot send the task ({error!r}). {HOW_TO_REACH_WORKERS}") from None
    return file, path


def items_of(task: Task, inputs: Iterable, names: set, resume: bool) -> Iterator:
    log = read_log(task.out_dir) if resume else {}
    for name, value in inputs:
        name = normpath(str(name))
        if name in names or name.split(os.sep)[0] in ("", ".."):
            raise Stop(f"the input name {name!r} is repeated, or leads out of the output folder.")
        names.add(name)
        if not resume and isfile(task.output(name)):
            raise Stop(
                f"{task.output(name)} exists. To keep the outputs and do the rest, set RESUME=1"
                f" (or resume=True in run(), or the script's --resume). {HOW_TO_START_ANEW}"
            )
        is_text = task.collate and task.load is load_tensor
        is_path = isinstance(value, os.PathLike if is_text else os.PathLike | str)
        source = os.fsdecode(value) if is_path else pickled(value)  # now: it may be a reused buffer
        yield Item(name, source, status_of(source), log.pop(name + task.suffix, ["", ""]))


class Tally:
    """What the workers have reported, of inputs and of themselves."""

    def __init__(self, bar: tqdm) -> None:
        self.bar = bar
        self.names: set = set()
        self.counts: Counter = Counter()
        self.failures: dict = {}
        self.began = self.ready_at = self.heard_at = time.time()

    def add(self, event: str, name: str, message: str, count: int) -> None:
        self.counts[event] += count
        self.heard_at = time.time()
        if event in ("written", "skipped", "failed"):
            self.bar.update(count)
        if event == "stop":
            raise Stop(message)
        if self.counts.total() == 1:  # the first worker is ready
            self.ready_at = self.heard_at
        if event == "failed":
            self.failures[name] = message
            warn(f"{name} failed: {message}")

    def result(self, task: Task) -> dict:
        for name in self.names:  # count the files themselves: what workers believe is no proof
            if not isfile(task.output(name)):
                self.failures.setdefault(name, "its output is missing")
        counts = {
            "written": self.counts["written"],
            "skipped": self.counts["skipped"],
            "failed": len(self.failures),
            "items_per_s": round(self.counts["written"] / (self.heard_at - self.ready_at), 1),
            "startup_s": round(self.ready_at - self.began, 1),
        }
        if self.failures:
            message = f"{len(self.failures)} input(s) have no output, such as {min(self.failures)}."
            raise Stop(message, counts, self.failures)
        return counts


HOW_TO_SPLIT = (
    "Give run() already_split=True if this copy must do all of `inputs`: they are its own share, or"
    " no other copy calls run(). Give False if every copy calls it with the same inputs in the same"
    " order: each then does inputs[rank::world_size]."
)
HOW_TO_GUARD = (
    "a worker failed to start, as shown above. Workers import your file, so call run() only under"
    ' the guard `if __name__ == "__main__":`.'
)
HOW_TO_REACH_WORKERS = (
    "Define your classes and functions at the top level of a file: not as lambdas, in a notebook or"
    " under `if __name__ == ...`. For a module that torch can't pickle, as with weight norm or"
    " TorchScript, give model= a function that builds it."
)
HOW_TO_PASS_SETTINGS = (
    "Workers import your file anew, so they miss what you set at run time, and get a time or a"
    " random value of their own. Pass it with functools.partial, or set it at the top of the file."
)
HOW_TO_START_ANEW = "To redo all, give another folder or delete this one."


# ==== 3. A worker: read, collate, call, split, write ==============================================

WROTE_TO_B = "the model wrote to b in place. Use b.clone(), and delete the output folder."


def worker(index: int, path: str, devices: list, queue: Any, reports: Any, relay: Any) -> None:
    """mp.spawn passes the index first, and then its `args`."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # mp.spawn takes a KeyboardInterrupt for success
    faulthandler.register(signal.SIGURG)
    exit_with(mp.parent_process().pid)  # type: ignore[union-attr]
    mp.current_process().daemon = False  # a daemon may not start processes, as a DataLoader does

    def report(event: str, name: str = "", message: str = "", count: int = 1) -> None:
        reports.put((event, name, message[:1000], count))  # a kill can't tear a short message

    try:
        use_own_cores(index, devices)
        task = prepare(path, devices[index])
        task.report = report
        # One worker claims the folder. The others wait, and adopt its digest of the settings,
        # or a layer that notes its own GPU would make them look like another task.
        if index == 0:
            claim_folder(task)
        else:
            task.manifest[SETTINGS] = relay.get()
        relay.put(task.manifest[SETTINGS])
        # Each process has a log of its own, since appends from two nodes can mix on NFS.
        with open(f"{task.out_dir}/{LOGS}/{task.run_id}-{os.getpid()}.jsonl", "ab", 0) as task.log:
            report("ready")
            work(task, queue)
        report("finished")
        signal.alarm(10)  # a thread that the task has left running could hold up our exit for ever
        return
    except Stop as stop:
        message = str(stop)
    except BaseException as error:
        sys.stderr.write(traceback.format_exc())
        message = f"a worker failed: {reason(error)}"
    sys.stdout.flush()
    report("stop", message=message)
    signal.pause()  # until we are killed. An exit would wait for threads that may be stuck.


def work(task: Task, queue: Any) -> None:
    """While the model runs on a batch, one thread reads the next and another writes the last."""
    reader, writer, loaders = (threads(count, task.device) for count in (1, 1, task.readers))
    map_loads = loaders.map if task.readers > 1 else map
    batches = iter(queue.get, None)  # queue.empty() is true whenever the producer lags
    versions_of_b = [(tensor, tensor._version) for tensor in tensors_in(task.b)]  # no public name

    def read_next() -> Any:
        batch = next(batches, None)
        return batch and read(task, batch, map_loads)

    def compute(groups: list) -> Iterator:
        for items, a in groups:
            if rows := infer(task, items, a):
                yield from zip(items, rows, strict=True)
            elif len(items) > 1:
                for item in items:  # each alone, and read anew: the first try may have edited it
                    yield from compute(reader.submit(read, task, [item], map).result())

    ahead = [reader.submit(read_next) for _ in range(2)]  # the second evens out slow reads
    writing = writer.submit(write, task, [])
    while (groups := ahead.pop(0).result()) is not None:
        ahead.append(reader.submit(read_next))
        outputs = list(compute(groups))
        if any(tensor._version != version for tensor, version in versions_of_b):
            raise Stop(WROTE_TO_B)
        writing.result()  # one batch at a time, so that a slow disk can't fill the memory
        writing = writer.submit(write, task, outputs)
    writing.result()
    if digest_of_b(task.b) != task.manifest["b"]:  # a write through .data or NumPy has no version
        # Some outputs are wrong already, so let no resume take them for done.
        write_file(task, f"{task.out_dir}/{MANIFEST}", b'{"b": "overwritten"}')
        raise Stop(WROTE_TO_B)


def prepare(path: str, device: torch.device) -> Task:
    """The task with its manifest, and with the model built and on the device."""

    def place(storage: Any, location: str) -> Any:
        """What was on the caller's GPU goes to ours. model.to() would miss plain tensors."""
        return storage if location == "cpu" else storage.clone().to(device=device)

    def to_device(value: Any) -> Any:
        """Straight from mapped memory, the move is reported to crawl or hang on Grace machines."""
        is_there = getattr(value, "device", device) == device
        return value if is_there else value.clone().to(device)

    use_device(device)
    try:
        task, callers_globals = torch.load(path, place, weights_only=False, mmap=True)
    except AttributeError as error:
        raise Stop(f"the workers lack your code ({error}). {HOW_TO_REACH_WORKERS}") from None
    torch.set_default_dtype(task.dtype)
    task.device = device
    task.b = map_nest(to_device, task.b)
    # Your files are read now, since you may edit them during a slow build.
    task.manifest = code_digests() | check_globals(callers_globals)
    settings = [task.model, task.load, task.collate, task.encode]
    if not isinstance(task.model, nn.Module):
        seed_all(task.seed)  # or each worker draws other initial weights
        task.model = task.model()
    check_dropout(task.model)
    weights = digest(task.model.state_dict())
    task.model._apply(to_device)  # as .to() does, but nothing public takes a function
    settings.append(task.model.to(device).eval())
    task.manifest |= code_digests() | {  # the build may have imported more files
        "format": 1,
        "b": digest_of_b(task.b),
        "weights": weights,
        "seed": task.seed,
        SETTINGS: settings_digest(settings),
    }
    reseed_generators()
    gc.freeze()  # or Python spends up to a second at exit on collecting torch's modules
    return task


def check_dropout(model: nn.Module) -> None:
    """Dropout that is on inside a part in eval mode may be meant, or may be a new head's."""
    for part in model.modules():
        for layer in () if part.training else part.modules():
            if layer.training and "Dropout" in type(layer).__name__ and getattr(layer, "p", True):
                raise Stop(
                    f"the model is in eval mode, but its {layer} is on. To run without dropout,"
                    " call model.eval() last. For Monte Carlo dropout, do that too, and switch"
                    " it on in forward: self.dropout.train(), or F.dropout(x, training=True)."
                )


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed() would take 5% of a fast batch
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def reseed_generators() -> None:
    """A generator that your code has seeded would give the same noise in every worker."""
    objects = gc.get_objects()  # all but the untracked ones, such as a torch.Generator
    while objects:
        for value in objects:
            if type(value) in (random.Random, np.random.RandomState, torch.Generator):
                value.seed()
            if type(value) is np.random.Generator:
                value.bit_generator.state = type(value.bit_generator)().state
        objects = list(itertools.filterfalse(gc.is_tracked, gc.get_referents(*objects)))


def read(task: Task, batch: list, map_loads: Callable) -> list:
    """The batch as groups. Each is some items, and the `a` that takes them through the model."""
    alike = defaultdict(list)  # by shape, since padding would change the outputs
    for item, value in map_loads(lambda item: (item, read_one(task, item)), batch):
        if value is not None:
            shape = "" if task.collate else repr(map_nest(attrgetter("shape", "dtype"), value))
            alike[shape].append((item, value))
    groups = (zip(*pairs, strict=True) for pairs in alike.values())
    return [(items, collated(task, values)) for items, values in groups]


def read_one(task: Task, item: Item) -> Any:
    """The input's value, or None if its output is kept or it has failed."""
    try:
        if isfile(task.output(item.name)) and record(task, item):
            return task.report("skipped")
        if isinstance(item.source, bytes):
            value = pickle.loads(item.source)
        elif (path := Path(item.source)).is_fifo():
            raise ValueError("it is a pipe, and reading it might never end")
        else:
            value = copied(task.load(path))
        return value if task.collate else map_nest(as_tensor, value)
    except Exception as error:
        return task.report("failed", item.name, f"cannot read it: {reason(error)}")


def collated(task: Task, values: tuple) -> Any:
    """The model's `a`, or an Unsuitable for infer() to deal with."""
    if not task.collate:
        columns = zip(*map(tensors_in, values), strict=True)
        return map_nest(lambda _: torch.stack(next(columns)), values[0])
    try:
        a = copied(task.collate(given := list(values)))
    except Exception as error:
        return Unsuitable(f"collate failed: {reason(error)}")
    if len(values) > 1 and list(map(id, given)) != list(map(id, values)):
        return Unsuitable()  # if it has sorted the list, the rows would get the wrong names
    return a


def infer(task: Task, items: list, a: Any) -> list:
    """A row for each input, or none if an input is to blame or the batch is too large for a GPU."""
    names = [item.name for item in items]
    # With one seed for all, each worker would repeat the noise of the others, and of the last run.
    seed_all(int(digest({"": (task.seed, names)})[:15], 16))
    try:
        if isinstance(a, Unsuitable):
            raise a
        with torch.inference_mode():
            # Moving also copies b's dicts, so a model that edits them changes no later batch.
            output = task.model(*moved([a] if task.b is None else [a, task.b], task.device))
        return rows_of(output, len(items))  # a GPU reports its errors only here
    except Exception as error:
        if not isinstance(error, Unsuitable | torch.OutOfMemoryError):
            error.add_note(f"The inputs were: {', '.join(names)}")
            raise
        if len(items) == 1:
            task.report("failed", *names, reason(error))
        return []  # no retry in here, where the exception holds on to the batch's memory


def rows_of(output: Any, count: int) -> list:
    """Copies on the CPU: the model may reuse its buffers, and a view would save the whole batch."""
    if isinstance(output, list) and all(isinstance(entry, Mapping | str) for entry in output):
        lengths = {len(output)}
    else:  # a list of tensors is refused, since they might be rows or whole batches
        batch = map_nest(as_tensor, output, is_leaf=lambda x: isinstance(x, list))
        lengths = {tensor.ndim and len(tensor) for tensor in tensors_in(batch)}
        output = (map_nest(itemgetter(row), batch) for row in range(count))
    if lengths != {count}:
        raise Stop(f"the model must give one row per input, but gave {lengths} for {count}.")
    return map_nest(copy_to_cpu, list(output))


def write(task: Task, outputs: list) -> None:
    check_manifest(task)  # two tasks may both have found the folder empty
    written = 0
    for item, row in outputs:
        try:
            # Hashing is done here, where no device waits for it. The log comes first, or a kill
            # could leave an output with the digest of an earlier input.
            record(task, item)
            write_file(task, task.output(item.name), task.encode(row))
            written += 1
        except Exception as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):  # all would fail
                raise Stop(f"cannot write to {task.out_dir}: {error}") from None
            task.report("failed", item.name, f"cannot save it: {reason(error)}")
    task.report("written", count=written)


def use_device(device: torch.device) -> None:
    torch.set_grad_enabled(False)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # each thread starts on GPU 0, and would take memory there


def threads(count: int, device: torch.device) -> ThreadPoolExecutor:
    def set_up() -> None:
        use_device(device)
        torch.set_num_threads(1)  # or each gets helpers that spin on the model's cores

    return ThreadPoolExecutor(count, initializer=set_up)


def use_own_cores(index: int, devices: list) -> None:
    """Each worker would otherwise start a thread per core, and they would fight over them."""
    cores = torch.get_num_threads()  # once asked, this thread keeps its number if others set theirs
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(cores // len(devices) // find_job().local_size or 1)
        if devices[0].type == "cpu":  # or our reader and writer interrupt the other workers
            with suppress(AttributeError, OSError):  # only Linux has it, and a sandbox may refuse
                os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[index :: len(devices)])
    # Once glibc has freed a block this large, it keeps freed memory for reuse. Otherwise it gives
    # each batch's memory back, and the page faults take a tenth of a CPU's time.
    bytearray(30 << 20)


def exit_with(parent: Any) -> None:
    """A process that gets SIGKILL cannot clean up, so its children watch it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def reason(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}"
    return f"{text}. {HOW_TO_PASS_SETTINGS}" if isinstance(error, NameError) else text


# ==== 4. The output folder: it holds one task, and knows the input of each output =================

MANIFEST = ".manifest.json"  # digests of the task that made the outputs
SETTINGS = "settings of layers or partials"  # one of its keys
LOGS = ".inputs"  # the stamp of the input that each output was made from


def is_told_to_resume() -> bool:
    """After a requeue or a restart, nobody is there to add a flag."""
    restarts = os.getenv("SLURM_RESTART_COUNT", "0"), os.getenv("TORCHELASTIC_MAX_RESTARTS", "0")
    return os.getenv("RESUME") == "1" or restarts != ("0", "0")


def claim_folder(task: Task) -> None:
    if any(task.out_dir.glob("[!.]*")):  # until it has an output, any task may take it
        with suppress(FileNotFoundError):
            check_manifest(task, task.force)
    write_file(task, f"{task.out_dir}/{MANIFEST}", json.dumps(task.manifest).encode())


def check_manifest(task: Task, force: bool = False) -> None:
    """Only the keys that both have are compared, so folders of earlier releases carry on."""
    theirs = json.loads((task.out_dir / MANIFEST).read_bytes())
    if changed := [key for key, ours in task.manifest.items() if theirs.get(key, ours) != ours]:
        message = f"{task.out_dir} was made with different {', '.join(changed)}."
        if not force:
            raise Stop(f"{message} --force (force=True) keeps its outputs. {HOW_TO_START_ANEW}")
        warn(f"{message} Its outputs are kept, as forced.")


def record(task: Task, item: Item) -> bool:
    """Logs the input's digest, and says if it has a current output. A stale one moves aside."""
    name, source, status, (old_contents, old_status) = item
    output = task.output(name)
    is_done = isfile(output) and getsize(output) > 0  # a power cut can empty a file
    if is_done and ":" in old_status and old_status.endswith(status):
        return True  # the file is untouched, or was deleted once it was done
    contents = ""  # for a file that has changed under us, so that the next resume redoes it
    if status == status_of(source):
        with open(source, "rb", 0) if ":" in status else io.BytesIO(os.fsencode(source)) as file:
            contents = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    if is_done and old_status and old_contents != contents:  # with no status, we can't compare
        stale = f"{task.out_dir}/.stale/{task.run_id}/{name}{task.suffix}"
        os.makedirs(dirname(stale), exist_ok=True)
        os.replace(output, stale)
        warn(f"{name} has changed. Its old output is now {stale}.")
        is_done = False
    line = json.dumps([name + task.suffix, contents, status or "value"])
    task.log.write(f"{line}\n".encode())
    return is_done


def status_of(source: Any) -> str:
    """While a file's status lasts, it need not be read. A folder or a key for `load` has none."""
    if isinstance(source, bytes):
        return "value"
    if isfile(source):
        s = os.stat(source)  # size and mtime alone would be fooled by `cp -p`
        return ":" + digest({"": [(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino)]})[:16]
    return ""


def read_log(folder: Path) -> dict:
    stamps = {}
    for path in sorted(folder.glob(f"{LOGS}/*.jsonl")):  # by run, so the latest line holds
        for line in path.read_bytes().splitlines():
            with suppress(ValueError):  # a kill cut it short, so its output is not there
                file_name, *stamp = json.loads(line)
                stamps[file_name] = stamp
    return stamps


def write_file(task: Task, path: str, data: bytes) -> None:
    """Whenever the process dies, `path` is whole or absent. fsync would cost too much here."""
    if not isdir(folder := dirname(path)):
        os.makedirs(folder, exist_ok=True)
    temporary = f"{folder}/.{task.run_id}-{os.getpid()}.tmp"
    Path(temporary).write_bytes(data)
    os.replace(temporary, path)


def digest(values: dict) -> str:
    """Folders hold these, so they must never change. Equal tensors can pickle differently."""
    total = hashlib.sha256()
    for name, value in values.items():
        if isinstance(value, Tensor):
            total.update(repr((name, value.dtype, list(value.shape))).encode())
            flat = value.detach().cpu().reshape(-1).contiguous()
            total.update(np.from_dlpack(flat[:, None].view(torch.uint8)))  # type: ignore[arg-type]
        elif isinstance(value, torch.ScriptObject):  # a quantised LSTM's, whose repr is an address
            total.update(digest_of_b(value.__getstate__()).encode())
        else:
            total.update(repr(value).encode())
    return total.hexdigest()


def digest_of_b(b: Any) -> str:
    return digest({"b": map_nest(digest_of_b, b) if isinstance(b, dict | list | tuple) else b})


# ==== 5. Your code and its globals: the same in each worker, and in each run ======================

# Keywords, flags and attributes that say how the work is done. A resume may change them.
HOW = {"resume", "force", "batch_size", "nprocs", "readers", "device", "timeout", "local_rank"}
SCALARS = str, bytes, bool, int, float, complex


@cache
def source_of(module: str) -> bytes:
    """Empty unless the module is yours: outside the standard library and any site-packages."""
    with suppress(KeyError, TypeError, OSError):  # it may have no file
        file = vars(sys.modules[module])["__file__"]
        is_library = re.search(r"/(site-packages|dist-packages|lib(64)?/python3[.\dt]+)/", file)
        if file.endswith(".py") and not is_library:
            return Path(file).read_bytes()
    return b""


def code_digests() -> dict:
    """Of each of your files that has been imported, without its comments and layout."""
    digests = {}
    for module in filter(source_of, set(sys.modules) - {"__mp_main__"}):  # that is __main__ again
        tree = ast.parse(source_of(module))
        for node in ast.walk(tree):
            if isinstance(node, ast.Call):
                node.keywords = [keyword for keyword in node.keywords if keyword.arg not in HOW]
        digests[f"code in {module}"] = digest({"": ast.unparse(tree)})
    return digests


def settings_digest(root: Any, exact: bool = False) -> str:
    """Of the numbers and strings in a value, in its containers, and in objects of your own.

    Libraries keep hashes and ids in their objects, which differ in each process. `exact` compares
    the processes of one run, and also takes in arrays, HOW, and what a library's object prints.
    """
    seen = set()

    def plain(value: Any) -> Any:
        if isinstance(value, (*SCALARS, np.generic, Path, Enum)):
            return normpath(str(value))  # in a worker, __file__ has been through this
        if isinstance(value, Tensor | np.ndarray):
            return exact and hashlib.sha256(pickled(value)).digest()
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if isinstance(value, set | frozenset):  # whose order differs in each process
            return sorted(str(plain(part)) for part in value)
        if isinstance(value, dict):
            keys = sorted(value, key=str)
            return [
                plain((key, value[key])) for key in keys if exact or str(key).lower() not in HOW
            ]
        if id(value) in seen:
            return "again"
        seen.add(id(value))
        return plain(parts_of(value, exact))

    return digest({"": plain(root)})


def parts_of(value: Any, exact: bool) -> Any:
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    kind = value if isinstance(value, FunctionType | type) else type(value)
    parts: list = [kind.__qualname__]
    if isinstance(value, nn.Module):
        parts += [
            value.training,
            *value.children(),
            *value.parameters(False),
            *value.buffers(False),
        ]
    is_yours = source_of(kind.__module__) or kind in (argparse.Namespace, SimpleNamespace)
    if is_yours and hasattr(value, "__dict__"):
        # Libraries leave notes to themselves on your layers and classes, under private names.
        takes_all = exact and not isinstance(value, nn.Module | type)
        parts += [
            type(value),
            {key: x for key, x in vars(value).items() if takes_all or key[0] != "_"},
        ]
    elif exact and "Logger" not in parts[0]:  # a logger prints its level and its module's name
        parts += [re.sub(r"0x\w+", "", repr(value))]
    return parts


def globals_read_by(task: Task) -> dict:
    """An exact digest of each global that the model, load, collate and encode can reach by name."""
    found, seen = {}, set()
    reached = [task.model, task.load, task.collate, task.encode]  # it grows as we follow names
    for value in reached:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType | type):
            reached += getattr(value, "__bases__", ())
            for module, name, part in globals_named_in(value):
                found[module, name] = settings_digest(part, exact=True)
                reached.append(part)
        elif not isinstance(value, ModuleType):
            reached += gc.get_referents(value)
    return found


def globals_named_in(code: Any) -> Iterator:
    """The module, name and value of each global that a function or class of yours mentions."""
    source = source_of(code.__module__)
    scopes = symtable.symtable(source, "", "exec").get_children()  # type: ignore[arg-type]
    scopes = [scope for scope in scopes if scope.get_name() in re.split(r"\W", code.__qualname__)]
    named = []
    for scope in scopes:
        scopes += scope.get_children()
        named += [(code.__module__, x.get_name()) for x in scope.get_symbols() if x.is_global()]
    for module, name in named:
        if (value := vars(sys.modules[module]).get(name, ...)) is not ... and name != "__name__":
            yield module, name, value
            if isinstance(value, ModuleType) and source_of(value.__name__):  # as in config.SCALE
                named += [(value.__name__, x) for x in re.findall(rf"{name}\.(\w+)", str(source))]


def check_globals(callers: dict) -> dict:
    """Stops if a global differs in this worker. Returns their settings, for the manifest."""
    settings = {}
    for (module, name), theirs in callers.items():
        # One that stands under `if __name__ == ...` is missing here: using it gives a NameError.
        space = getattr(sys.modules.get(module), "__dict__", {})
        if name in space:
            if settings_digest(space[name], exact=True) != theirs:
                raise Stop(f"the workers get another {name}. {HOW_TO_PASS_SETTINGS}")
            settings[f"{name} in {module}"] = settings_digest({name: space[name]})
    return settings


# ==== 6. Tensors in dicts, tuples and lists =======================================================


def map_nest(function: Callable, nest: Any, is_leaf: Callable = torch.is_tensor) -> Any:
    """A copy of any dicts, tuples and lists, with `function` applied to all else but None."""
    if is_leaf(nest) or not isinstance(nest, Mapping | list | tuple):
        return None if nest is None else function(nest)
    if isinstance(nest, Mapping):
        return {key: map_nest(function, nest[key], is_leaf) for key in nest}
    values = [map_nest(function, value, is_leaf) for value in nest]
    if isinstance(nest, list):
        return values
    return type(nest)(*values) if hasattr(nest, "_fields") else tuple(values)


def tensors_in(nest: Any) -> list:
    found: list = []
    map_nest(found.append, nest)
    return list(filter(torch.is_tensor, found))


def as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, np.ndarray | np.generic):
        # A copy, since torch takes no array that is big-endian, flipped or read-only.
        return torch.from_numpy(np.array(value, value.dtype.newbyteorder("=")))
    raise Stop(
        f"found a {type(value).__name__} in place of a tensor. Such an input needs collate=, and b"
        " may also hold strings and numbers. A model must return tensors in dicts and tuples, or a"
        " list with a dict or a string for each input."
    )


def copy_to_cpu(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    return value.copy() if isinstance(value, np.ndarray | bytearray) else value


def copied(nest: Any) -> Any:
    """We read ahead, so a buffer that load or collate reuses would change under the model."""
    return map_nest(copy_to_cpu, nest, is_leaf=lambda x: type(x) not in (dict, list, tuple))


def moved(nest: Any, device: torch.device) -> Any:
    def has_to(value: Any) -> bool:
        return callable(getattr(type(value), "to", None))

    def move(value: Any) -> Any:
        result = value.to(device) if has_to(value) else None
        return value if result is None else result  # a .to() of your own may work in place

    return map_nest(move, nest, has_to)


def pickled(value: Any) -> bytes:
    """Tensors go as arrays, so that a view leaves its base behind, and equal ones pickle alike."""

    def as_array(tensor: Tensor) -> tuple:
        array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
        return partial(torch.as_tensor, dtype=tensor.dtype), (array,)

    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.dispatch_table = copyreg.dispatch_table | {Tensor: as_array}
    pickler.dump(value)
    return file.getvalue()


# ==== 7. Launchers and flags ======================================================================


class Job(NamedTuple):
    """This process's place among the copies of the script that were launched."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1


def find_job() -> Job:
    """Read the launcher from the environment, since a mode flag can be forgotten."""
    env: Any = os.getenv
    if env("RANK") and env("WORLD_SIZE"):  # first, because torchrun may itself run under srun
        place = env("RANK"), env("WORLD_SIZE"), env("LOCAL_RANK", 0), env("LOCAL_WORLD_SIZE", 1)
        return Job(*map(int, place))
    if env("SLURM_PTY_PORT"):
        # A command typed into `srun --pty bash` is no task. Only a real task lacks a terminal.
        with suppress(OSError), open("/dev/tty"):
            return Job()
    if tasks := env("SLURM_STEP_NUM_TASKS"):
        place = env("SLURM_PROCID"), tasks, env("SLURM_LOCALID"), env("SLURM_GTIDS").count(",") + 1
        return Job(*map(int, place))
    return Job()


def own_devices(job: Job, wanted: str) -> list:
    """This copy's share of the visible GPUs. With --gpus-per-task=1, it sees only its own."""
    if wanted != "cpu" and torch.cuda.is_available():
        count = torch.cuda.device_count()
        return [
            torch.device("cuda", i) for i in range(job.local_rank % count, count, job.local_size)
        ]
    if wanted == "cuda":
        raise Stop("--device cuda, but torch sees 0 GPUs. Check nvidia-smi, or use --device cpu.")
    return [torch.device("cpu")] * (1 if job.world_size > 1 else 2)


def warn(text: str) -> None:
    sys.stderr.write(f"warning: {text}\n")


def emit(*words: str, **fields: object) -> None:
    """One write per line, so that the lines of several processes don't interleave."""
    words += tuple(f"{key}={value}" for key, value in fields.items())
    sys.stdout.write(" ".join(words) + "\n")
    sys.stdout.flush()


def find_inputs(folder: Path, passed: set) -> Iterator:
    """All its files, sorted. Follows links, but not back to a folder above, nor into outputs."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in passed and not (path / LOGS).exists():
            yield from find_inputs(path, passed | {path.resolve()})


def run_files(args: Any, **options: Any) -> dict:
    job = find_job()
    passed = {args.inputs.resolve(), args.out_dir.resolve()}
    paths = list(find_inputs(args.inputs, passed)) if len(passed) == 2 else []
    names = [str(x.relative_to(args.inputs)) for x in paths if x.suffix.lower() in SUFFIXES]
    if not names:
        raise Stop(
            f"no inputs in {args.inputs}. It can't be --out-dir, and needs {SUFFIXES} files."
        )
    if others := {path.suffix.lower() for path in paths} - SUFFIXES:
        warn(f"left out {len(paths) - len(names)} file(s) with other suffixes: {others}")
    # A share depends on the name alone, since a file may arrive while the nodes list the folder.
    mine = [name for name in names if int(digest({"": name}), 16) % job.world_size == job.rank]
    inputs = ((name, f"{args.inputs}/{name}") for name in mine)
    b = args.shared and load_tensor(args.shared)
    return run(inputs, b, args.out_dir, total=len(mine), already_split=True, **options)


def at_least(minimum: int) -> Callable:
    def number(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, not {text}")
        return int(text)

    return number


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--inputs", type=Path, help="folder of images, .npy or .pt files; unset: run the demo")
    add("--shared", type=Path, help="the file that holds b, if the model takes one")
    add("--out-dir", type=Path, default="./outputs", help="gets a file for each input")
    add("--resume", action="store_true", help="keep the outputs that are there, and do the rest")
    add("--force", action="store_true", help="resume although the task has changed")
    add("--num-inputs", type=at_least(1), default=200, help="images that the demo generates")
    add("--batch-size", type=at_least(1), default=8, help="inputs that a worker takes at a time")
    add("--readers", type=at_least(1), default=1, help="threads of a worker that load at once")
    add("--nprocs", type=at_least(1), help="workers; unset: one per GPU, or 2 (1 under a launcher)")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto: GPUs if any")
    add("--seed", type=int, default=0, help="for initial weights, noise and the demo")
    add("--timeout", type=float, default=120, help="idle seconds before a stack dump")
    add("--local-rank", "--local_rank", help=argparse.SUPPRESS)  # from torch.distributed.launch
    args = parser.parse_args()

    gc.freeze()  # or Python spends up to a second at exit on collecting torch's modules
    signal.signal(
        signal.SIGTERM, lambda *_: sys.exit(143)
    )  # a container's first process has no default
    keys = "nprocs", "batch_size", "readers", "device", "seed", "timeout", "resume", "force"
    options = {key: getattr(args, key) for key in keys}
    run_job = run_files if args.inputs else run_demo  # without the demo, just run_files
    try:
        emit("done", **run_job(args, **options))
    except Stop as stop:
        if stop.counts:
            emit("done", **stop.counts)
        sys.exit(f"error: {stop}")
    except (OSError, KeyboardInterrupt) as error:
        sys.exit(f"error: {reason(error)}")


# ==== The demo, template matching: delete this section once build_model is yours ==================


class TemplateMatcher(nn.Module):
    """output[y, x] is the correlation of the template with the window whose top left is (y, x)."""

    def forward(self, images: Tensor, template: Any = None) -> Tensor:
        if template is None:
            raise Stop("the demo's model needs a template. Give --shared, or your own model.")
        images = centred_grey(images)
        template = centred_grey(template[None])
        height, width = size = images.shape[1:]
        h, w = template.shape[1:]
        if height < h or width < w:
            raise Unsuitable(f"at {height}x{width}, it is smaller than the {h}x{w} template")

        def window_sums(values: Tensor) -> Tensor:
            table = nn.functional.pad(values.cumsum(1).cumsum(2), (1, 0, 1, 0))
            strips = table[:, h:] - table[:, :-h]
            return strips[..., w:] - strips[..., :-w]

        spectrum = torch.fft.rfft2(images) * torch.fft.rfft2(template, size).conj()
        products = torch.fft.irfft2(spectrum, size)[:, : height - h + 1, : width - w + 1]
        spread = window_sums(images**2) - window_sums(images) ** 2 / (h * w)
        # A flat window holds only rounding error. Dividing by that would give NaN or a false peak.
        flat = spread <= 1e-12 * (images**2).sum((1, 2), keepdim=True)
        flat |= template.max() == template.min()
        scores = products / (spread * (template**2).sum()).sqrt()
        return scores.masked_fill(flat, 0).float()


def centred_grey(batch: Any) -> Tensor:
    if getattr(batch, "ndim", 0) not in (3, 4) or not batch.isfinite().all():
        raise Unsuitable("it, or the template, is no image of finite numbers")
    grey = batch.double()  # in float32, the running sums would drown faint detail
    if grey.ndim == 4:
        grey = grey.mean(1)
    return grey - grey.mean((1, 2), keepdim=True)


def planted(template: Tensor, seed: int, index: int) -> tuple:
    """Noise with a faint copy of the template in it, and that copy's flat index in the output."""
    rng = np.random.RandomState([seed, index])
    top, left = rng.randint(49, size=2)
    image = torch.from_numpy(rng.rand(64, 64)).float()
    image[top : top + 16, left : left + 16].lerp_(template, 0.7)
    return image, top * 49 + left


def run_demo(args: Any, **options: Any) -> dict:
    job = find_job()
    indices = range(args.num_inputs)
    b = torch.rand(16, 16, generator=torch.Generator().manual_seed(args.seed))
    inputs = ((f"image{i:06}", planted(b, args.seed, i)[0]) for i in indices)
    options["resume"] = True  # these inputs are generated, so the demo can always be run again
    counts = run(inputs, b, args.out_dir, total=args.num_inputs, already_split=False, **options)
    counts["found"] = sum(
        int(torch.load(f"{args.out_dir}/image{i:06}.pt").argmax() == planted(b, args.seed, i)[1])
        for i in indices[job.rank :: job.world_size]
    )
    return counts


# ==== End of the demo =============================================================================

if __name__ == "__main__":
    main()
