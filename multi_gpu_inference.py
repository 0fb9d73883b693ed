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

Part 1 is your task: edit it, or import run() and pass your own. Part 2 is the queue and the two
loops around it. Part 3 is the machinery. The demo comes last, and can be deleted.
"""

import argparse
import errno
import faulthandler
import gc
import hashlib
import io
import itertools
import json
import math
import mmap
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
from multiprocessing.connection import Connection
from multiprocessing.queues import Queue
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.multiprocessing as mp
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
            return _map_arrays(Tensor.to_dense, torch.load(path, "cpu", weights_only=True))
        raise ValueError("it is damaged, or holds something other than tensors")
    if path.suffix.lower() == ".npy":
        return _as_tensor(np.load(path, allow_pickle=False))
    return _load_image(path)


def encode_output(output: Any) -> bytes:
    """The file for one input's output, which is on the CPU. An empty one is redone by a rerun.

    Nothing checks outputs for NaN. To do so, raise an error here: that fails only this input.
    """
    file = io.BytesIO()
    torch.save(output, file)
    return file.getvalue()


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
    already_split: bool = False,  # under a launcher: `inputs` is this copy's own share
) -> dict[str, float]:
    """Write out_dir/<name><suffix> for each (name, input or path). Raises Stop if any is missing.

    A rerun knows an input by its name alone, and the model by its state_dict() alone. So it can
    miss a change to inputs, code, quantised weights, or a pipeline in the module. Use a new folder.

    Workers are new processes, and don't see globals that you set at run time: pass settings with
    functools.partial. They share one copy of a module's weights, but each calls a function anew.
    Each call of the model, but not of load or collate, is seeded by `seed` and its inputs' names.

    collate(inputs) makes one batch of a list, in a worker, and never in two threads at once. Row i
    is saved for input i, so keep the order. Sorting the list in place is noticed, but sorting a
    copy is not. With collate, inputs may be anything that can be pickled, and only a Path goes
    through `load`. Whatever in the batch has a .to() is moved by it, and other mappings reach the
    model as plain dicts. If collate pads, outputs per token include the padding.

    Under a launcher, each copy takes inputs[rank::world_size], so all need the same order. If one
    rank calls this alone, it too does only its share, unless you give already_split=True.
    """
    job = find_job()
    gpus = own_gpus(job, device)
    nprocs = nprocs or len(gpus) or (2 if job.launcher == "python" else 1)
    if not already_split:
        inputs = itertools.islice(inputs, job.rank, None, job.world_size)
        total = total and math.ceil(total / job.world_size)
    task = _Task(
        model=build_model if model is None else model,
        load=load or load_tensor,
        collate=collate,
        encode=encode or encode_output,
        suffix=OUTPUT_SUFFIX if suffix is None else suffix,
        readers=readers,
        timeout=timeout,
        seed=seed,
    )
    outputs = _Outputs(Path(out_dir), task, job, nprocs, total)
    with outputs.bar:
        _feed_workers(inputs, batch_size, _share(b), gpus, outputs)
    return outputs.check()


def _feed_workers(
    inputs: Iterable[tuple[Any, Any]], batch_size: int, b: Any, gpus: range, outputs: "_Outputs"
) -> None:
    """Nothing here blocks for long without workers.join(), which raises if a worker has failed."""
    nprocs = len(outputs.progress)
    parcel = _send_task(outputs, _digest_of_b(b), nprocs)
    if not isinstance(outputs.task.model, nn.Module):  # the model that was built here is garbage
        gc.collect()
        torch.cuda.empty_cache()
    # The queue carries bytes. Queued tensors would use up shared memory and file descriptors.
    batches = mp.get_context("spawn").Queue(2 * nprocs)  # bounded, or the inputs would fill memory
    batches.cancel_join_thread()  # or exiting would wait for ever to flush to dead workers
    job, seed = outputs.job, outputs.task.seed
    args = job, gpus, seed, parcel, batches, _PackedB(b), outputs.progress, outputs.folder
    workers = mp.spawn(worker, args, nprocs, join=False, daemon=True)
    parcel.close()  # the workers have it now

    def put(batch: list[tuple[str, Any]]) -> None:
        data = pickle.dumps(batch)
        while not workers.join(0):
            outputs.show_progress()
            with suppress(queue.Full):
                return batches.put(data, timeout=0.1)
        raise Stop("the workers exited before the work was done.")

    with outputs.guarded(b), _ending(workers):
        batch = []
        for name, item in inputs:
            if entry := outputs.to_do(name, item):
                batch.append(entry)
            if len(batch) == batch_size:
                put(batch)
                batch = []
            workers.join(0)  # a slow producer must not hide a dead worker
        if batch:
            put(batch)
        for _ in range(nprocs):
            put([])  # an empty batch dismisses one worker
        batches.close()
        while not workers.join(0.1):
            outputs.show_progress()
    outputs.show_progress()


def worker(
    index: int,
    job: Job,
    gpus: range,
    seed: int,
    weights: Connection | Queue,
    tasks: Queue,
    b: Any,
    progress: Tensor,
    out_dir: Path,
) -> None:
    """While the model runs on one batch, threads read the next and write the last."""
    parcel, batches = weights, tasks  # the parcel holds the model and your functions
    with _worker_process(index, job, gpus, len(progress)) as device:
        task = _receive_task(parcel, seed, device)
        own_b = _map(lambda tensor: tensor.to(device), b)
        versions_of_b = [(tensor, tensor._version) for tensor in _tensors(own_b)]
        manifest = task.manifest

        def write(results: list[_Result], inputs: int) -> None:
            for result in results:
                _write_output(Path(f"{out_dir}/{result.name}{task.suffix}"), result, task.encode)
            # Restarting the clock for --timeout stalls every thread, so do it once a second.
            if int(time.time()) > progress[index, _LAST_DONE_AT]:
                faulthandler.dump_traceback_later(task.timeout, file=2)
            progress[index, _INPUTS_DONE] += inputs
            progress[index, _LAST_DONE_AT] = time.time()

        progress[index, _READY_AT] = time.time()
        writer = _threads(1, device)
        writing = writer.submit(write, [], 0)
        for groups, inputs in _read_ahead(batches, task, device, progress[index]):
            results = []
            for group, a in groups:
                results += _infer(task, group, a, own_b, device)
            if any(tensor._version != version for tensor, version in versions_of_b):
                raise Stop(_WROTE_TO_B)
            if results and manifest:  # only now, so that a failed first try leaves the folder free
                claim(out_dir, manifest, None)
                manifest = None
            writing.result()  # one batch at a time, so that a slow disk can't fill the memory
            writing = writer.submit(write, results, inputs)
        writing.result()
        if gpus and _digest_of_b(own_b) != _digest_of_b(b):  # the main process can't see this copy
            raise Stop(_B_HAS_CHANGED)


# ==== 3. Machinery: the output folder, reading, writing and launching =============================

# ---- The main process ----------------------------------------------------------------------------

OUTPUT_FORMAT = 1
MANIFEST = ".manifest.json"
_INPUTS_DONE, _READY_AT, _LAST_DONE_AT, _REORDERED = range(4)  # in a worker's row of `progress`
_WROTE_TO_B = "the model wrote to b in place. Use b.clone()."
_B_HAS_CHANGED = f"{_WROTE_TO_B} Any output of this run may be wrong."
_HOW_TO_REACH_WORKERS = (
    "Define your classes and functions at the top level of a file: not as lambdas, in a notebook or"
    " under `if __name__ == ...`. Give them settings with functools.partial. For a module that"
    " torch can't pickle, as with weight norm or TorchScript, give model= a function to build it."
)


class _Task(NamedTuple):
    """What a worker needs from the caller. It is a new process, and knows only what it imports."""

    model: Any
    load: Callable[[Path], Any]
    collate: Callable[[list], Any] | None
    encode: Callable[[Any], bytes]
    suffix: str
    readers: int = 1
    timeout: float = 120
    seed: int = 0
    manifest: dict[str, Any] | None = None


def _send_task(outputs: "_Outputs", b_digest: str, workers: int) -> Connection | Queue:
    """A module travels whole. A function travels with the tensors of the model that it built."""
    model = outputs.task.model
    state = None
    other_tensors = {}
    if not isinstance(model, nn.Module):
        try:
            model = seeded_model(outputs.task.seed, model)
            state = model.state_dict()
        except Exception as error:
            error.add_note("If model= is or builds no nn.Module, like a pipeline, wrap it in one.")
            raise
        state.update(_map(Tensor.cpu, state))  # or a worker's GPU would hold two sets
        other_tensors = {
            (path, name): value.detach()
            for path, module in model.named_modules()
            for name, value in [*vars(module).items(), *module.named_buffers(recurse=False)]
            if isinstance(value, Tensor)
        }
    outputs.open({"format": OUTPUT_FORMAT, "b": b_digest, "weights": digest(model.state_dict())})
    contents = outputs.task._replace(manifest=outputs.manifest), state, other_tensors

    # A file in memory is in no folder, and goes with its last process. All workers map the same
    # pages. A Connection is how multiprocessing hands a file's descriptor to a new process.
    with suppress(Exception):  # only Linux has such files, and any other error comes again below
        file = Connection(os.memfd_create("task"))
        torch.save(contents, f"/proc/self/fd/{file.fileno()}")
        return file
    data = io.BytesIO()
    try:
        torch.save(contents, data)
    except Exception as error:
        raise Stop(f"cannot reach the workers ({error!r}). {_HOW_TO_REACH_WORKERS}") from None
    copies = mp.get_context("spawn").Queue()
    copies.cancel_join_thread()  # or exiting would wait for ever to flush to dead workers
    for _ in range(workers):
        copies.put(data.getvalue())
    return copies


def _share(b: Any) -> Any:
    def prepare(value: Any) -> Any:
        if isinstance(value, np.str_ | np.bytes_):
            return value.item()
        if type(value) in (str, bytes, bool, int, float, complex):
            return value
        if isinstance(value, _Array):
            return _as_tensor(value).cpu()  # CUDA tensors must not cross processes
        # The manifest could not tell whether it has changed.
        raise TypeError(f"a {type(value).__name__} is no tensor, string, bytes, number or None")

    try:
        b = _map(prepare, b, _is_leaf)
    except TypeError as error:
        raise Stop(f"cannot share b: {error}.") from None
    needed = 2**16 + len(_outline(b))  # the queues' locks live in /dev/shm too
    dense = [part for part in _tensors(b) if part.layout == torch.strided]  # torch shares the rest
    needed += sum(part.untyped_storage().nbytes() for part in dense if not part.is_shared())
    if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free < needed:
        raise Stop(f"/dev/shm has no room for b's {needed:,} bytes. In Docker, raise --shm-size.")
    _map(Tensor.share_memory_, dense)
    return b


class _PackedB:
    """Sends b's text through shared memory, like its tensors, and arrives in a worker as b.

    As a worker's argument, long text would hang us whenever that worker died while starting.
    """

    def __init__(self, b: Any) -> None:
        self.outline = torch.frombuffer(bytearray(_outline(b)), dtype=torch.uint8).share_memory_()
        self.tensors = _tensors(b)

    def __reduce__(self) -> tuple:
        return _fill_outline, (self.outline, self.tensors)


def _outline(b: Any) -> bytes:
    """b, with ... in the place of each tensor."""
    return pickle.dumps(_map(lambda _: ..., b))


def _fill_outline(outline: Tensor, tensors: list[Tensor]) -> Any:
    b = pickle.loads(outline.numpy().data)
    return _map(lambda _: tensors.pop(0), b, lambda value: value is ...)


class _Outputs:
    """The output folder: what is there already, and what this run must add."""

    def __init__(self, folder: Path, task: _Task, job: Job, nprocs: int, total: int | None) -> None:
        self.folder = folder
        self.task = task
        self.job = job
        self.bar = tqdm(total=total, disable=job.rank > 0 or None, leave=False)
        self.began = time.time()
        self.progress = torch.zeros(nprocs, 4, dtype=torch.float64).share_memory_()
        self.manifest: dict[str, Any] = {}
        self.is_claimed = False
        self.warned_of_order = False
        self.warned_of_string = False
        self.queued: set[str] = set()
        self.skipped: set[str] = set()
        self.outdated: list[str] = []

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}{self.task.suffix}"

    def open(self, manifest: dict[str, Any]) -> None:
        self.manifest = manifest
        with suppress(OSError):  # if there is no folder, claim() says why
            self.folder.mkdir(parents=True)
        self.claim_unless_empty(self.task.suffix)

    def claim_unless_empty(self, suffix: str | None = None) -> None:
        """An empty folder stays free until its first file: an output, or one of the producer's."""
        if not self.is_claimed and (not self.folder.is_dir() or os.listdir(self.folder)):
            claim(self.folder, self.manifest, suffix)
            self.is_claimed = True

    @contextmanager
    def guarded(self, b: Any) -> Iterator[None]:
        """Workers stop at an ordinary write to b. This also finds one through .data or NumPy."""
        try:
            yield
        finally:
            changed_on_a_gpu = str(sys.exception()) == _B_HAS_CHANGED
            with suppress(Stop):  # or a rerun would be refused for what a failed producer left
                self.claim_unless_empty()
            if changed_on_a_gpu or _digest_of_b(b) != self.manifest["b"]:
                for name in self.queued:
                    with suppress(OSError):
                        os.unlink(self.path(name))
                raise Stop(f"{_WROTE_TO_B} This run's outputs were removed.")

    def show_progress(self) -> None:
        done = len(self.skipped) + int(self.progress[:, _INPUTS_DONE].sum())
        self.bar.update(done - self.bar.n)
        if not self.warned_of_order and self.progress[:, _REORDERED].any():
            warn("collate reorders its list, so inputs go one by one. Keeping the order is faster.")
            self.warned_of_order = True

    def to_do(self, name: Any, item: Any) -> tuple[str, Any] | None:
        """The input, ready for the queue; or None, if it has its output or can't be sent."""
        self.claim_unless_empty()
        name = os.path.normpath(str(name) if isinstance(name, int | np.integer) else name)
        if name in self.queued or name in self.skipped or name.split(os.sep)[0] in ("", ".."):
            raise Stop(f"the input name {name!r} is repeated, or leads out of the output folder.")
        path = self.path(name)
        collate = self.task.collate
        is_file = isinstance(item, os.PathLike if collate else os.PathLike | str)
        skips_load = isinstance(item, str) and collate and self.task.load is not load_tensor
        if skips_load and not self.warned_of_string and os.path.isfile(item):
            warn(f"{name} is a string, so it skips load= and is collated as text. Give a Path.")
            self.warned_of_string = True
        if os.path.isfile(path):
            if os.path.getsize(path):
                self.skipped.add(name)
                self.bar.update()
                with suppress(OSError):
                    if is_file and os.path.getmtime(item) > os.path.getmtime(path):
                        self.outdated.append(name)
                return None
            os.unlink(path)  # a power cut can leave an empty file
        self.queued.add(name)
        if is_file:
            return name, item
        file = io.BytesIO()
        try:  # pickle it at once, since a producer may reuse its buffer
            _Pickler(file).dump(item if collate else _map_arrays(_as_tensor, item))
        except Exception as error:
            warn(f"cannot use {name}: {_reason(error)}")
            return None
        return name, file.getvalue()

    def check(self) -> dict[str, float]:
        """Count the files themselves: what the workers believe is no proof."""
        if self.outdated:
            warn(
                f"{len(self.outdated)} input(s) are newer than their outputs, which were kept:"
                f" {_first_few(self.outdated)}. To redo them, delete their outputs and rerun."
            )
        failed = sorted(name for name in self.queued if not os.path.isfile(self.path(name)))
        written = len(self.queued) - len(failed)
        ready_at = self.progress[:, _READY_AT].min().item()
        seconds = max(self.progress[:, _LAST_DONE_AT].max().item() - ready_at, 1e-6)
        counts = {
            "written": written,
            "skipped": len(self.skipped),
            "failed": len(failed),
            "items_per_s": round(written / seconds, 1),
            "startup_s": round(ready_at - self.began, 1),
        }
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


class _Pickler(pickle.Pickler):
    """Copies tensors: a view would take all of its base along, and a CUDA tensor its GPU."""

    def reducer_override(self, value: Any) -> Any:
        return _copy_to_cpu(value).__reduce_ex__(4) if torch.is_tensor(value) else NotImplemented


@contextmanager
def _ending(workers: mp.ProcessContext) -> Iterator[None]:
    """Leaves no worker behind, and turns a worker's failure into a Stop."""
    if find_job().launcher == "torchrun":  # which can't end us if it gets SIGKILL
        threading.Thread(target=exit_with_parent, daemon=True).start()
    try:
        yield
    except (mp.ProcessExitedException, mp.ProcessRaisedException) as error:
        # A worker's Stop arrives inside a traceback. Show its message alone.
        stop = re.search(r"^[\w.]*\bStop: (.*)", str(error), re.MULTILINE)
        failure = f"a worker failed. Once that is cured, a rerun does what is missing. {error}"
        raise Stop(stop[1] if stop else failure) from None
    finally:
        for process in workers.processes:
            process.kill()
            process.join()


def claim(out_dir: Path, manifest: dict[str, Any], suffix: str | None = ".pt") -> None:
    """A rerun trusts the outputs that exist, so they must come from the same b and weights.

    Files with that suffix and no manifest are refused. Give None if the run began with no files.
    """
    path = out_dir / MANIFEST
    advice = "Delete that folder, or give another --out-dir."
    # Look for outputs first: another node may claim the folder and start writing at any moment.
    files = out_dir.rglob("[!.]*")
    has_outputs = suffix is not None and any(file.name.endswith(suffix) for file in files)
    if not path.exists():
        if has_outputs:
            raise Stop(f"{out_dir} holds {suffix} files but no {MANIFEST}. Give another --out-dir.")
        write_file(path, json.dumps(manifest).encode())
    try:
        found = json.loads(path.read_bytes())
        changed = [key for key in manifest if found[key] != manifest[key]]
    except Exception as error:
        raise Stop(f"cannot read {path} ({error!r}). {advice}") from None
    if changed:
        raise Stop(f"{out_dir} was made with different {' and '.join(changed)}. {advice}")


def _reason(error: Exception) -> str:
    return str(error) or type(error).__name__


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:5]) + (", ..." if names[5:] else "")


# ---- A worker ------------------------------------------------------------------------------------


@contextmanager
def _worker_process(index: int, job: Job, gpus: range, workers: int) -> Iterator[torch.device]:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # mp.spawn takes a KeyboardInterrupt for success
    threading.Thread(target=exit_with_parent, daemon=True).start()
    device = torch.device(f"cuda:{gpus[index % len(gpus)]}" if gpus else "cpu")
    _set_up_thread(device)
    share_cores(job, workers)
    # Once glibc has freed a block this large, it keeps freed memory for reuse. Otherwise it gives
    # each batch's memory back to the system, and the page faults take a tenth of a CPU's time.
    bytearray(30 << 20)
    gc.freeze()  # or Python spends up to a second at exit on collecting torch's modules
    try:
        yield device
    except BaseException:  # Python waits for its threads at exit, and a reader may be stuck
        timer = threading.Timer(3, os._exit, [1])
        timer.daemon = True
        timer.start()
        raise


def _set_up_thread(device: torch.device) -> None:
    torch.set_grad_enabled(False)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # each thread starts on GPU 0, and would take memory there


def _threads(count: int, device: torch.device) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, initializer=partial(_set_up_thread, device))


def _receive_task(parcel: Connection | Queue, seed: int, device: torch.device) -> _Task:
    """The task, with its model ready to run."""

    def place(storage: Any, location: str) -> Any:
        """What was on the caller's GPU goes to ours. model.to() would miss plain tensors."""
        return storage if location == "cpu" else storage.to(device=device)

    load = partial(torch.load, map_location=place, weights_only=False)
    try:
        if isinstance(parcel, Connection):
            # Private: a page is shared until this worker writes to it, and then only it sees that.
            with parcel, torch.serialization.set_default_mmap_options(mmap.MAP_PRIVATE):
                sent = load(f"/proc/self/fd/{parcel.fileno()}", mmap=True)
        else:
            sent = load(io.BytesIO(parcel.get()))
    except (AttributeError, ImportError) as error:
        raise Stop(f"cannot reach the workers ({error}). {_HOW_TO_REACH_WORKERS}") from None
    if isinstance(sent, dict):  # a program that starts worker() itself sends just the weights
        sent = _Task(build_model, load_tensor, None, encode_output, OUTPUT_SUFFIX), sent, {}
    task, state, other_tensors = sent
    faulthandler.dump_traceback_later(task.timeout, file=2)
    model = task.model
    if state is not None:
        model = seeded_model(seed, model)
        model.load_state_dict(state)
        modules = dict(model.named_modules())
        for (path, name), tensor in other_tensors.items():
            getattr(modules[path], name).data = tensor
    model.to(device).eval()
    return task._replace(model=model, seed=seed)


def seeded_model(seed: int, build: Callable[[], nn.Module] | None = None) -> nn.Module:
    """Seeded, so that a rerun builds the same weights. The caller's random state is kept."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        _seed_cpu(seed)
        model = (build or build_model)()
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    return model


def _seed_cpu(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def _read_ahead(
    batches: Queue, task: _Task, device: torch.device, progress: Tensor
) -> Iterator[tuple[list, int]]:
    """Each batch of the queue as groups of (inputs by name, collated), and its size."""
    prefetcher = _threads(1, device)
    map_in_threads: Callable = _threads(task.readers, device).map if task.readers > 1 else map

    def read(batch: dict[str, Any]) -> Iterator[tuple[dict[str, Any], Any]]:
        alike: dict[str, dict[str, Any]] = {}  # padding unequal shapes would change their outputs
        loaded = map_in_threads(partial(_read, task), batch, batch.values())
        for name, a in zip(batch, loaded, strict=True):
            if a is not None:
                shape = "" if task.collate else repr(_map_arrays(lambda x: (x.shape, x.dtype), a))
                alike.setdefault(shape, {})[name] = a
        for inputs in alike.values():
            a = _collate(task, inputs, device)
            if isinstance(a, _Reordered):
                progress[_REORDERED] += 1
                for name in inputs:  # read anew, since collate may have edited them too
                    yield from read({name: batch[name]})
            else:
                yield inputs, a

    def read_batch() -> tuple[list, int]:
        batch = dict(pickle.loads(batches.get()))
        return list(read(batch)), len(batch)

    groups, count = prefetcher.submit(read_batch).result()
    while count:
        reading = prefetcher.submit(read_batch)
        yield groups, count
        groups, count = reading.result()


def _read(task: _Task, name: str, item: Any) -> Any:
    """The input, or None after a warning."""
    try:
        if not isinstance(item, str | os.PathLike):
            return item if torch.is_tensor(item) else pickle.loads(item)
        if os.path.exists(item) and not (os.path.isfile(item) or os.path.isdir(item)):
            raise ValueError("it is a pipe or a device, and reading it might never end")
        loaded = task.load(Path(item))
        return loaded if task.collate else _map_arrays(_as_tensor, loaded)
    except Exception as error:
        is_text = isinstance(item, str) and not os.path.exists(item)
        hint = ". If it is text, give run() a collate=." if is_text else ""
        warn(f"cannot read {name}: {_reason(error)}{hint}")
        return None


def _load_image(path: Path) -> Tensor:
    """Upright RGB, as (3, height, width) in [0, 1]. Only grey keeps 16 bits; alpha is dropped.

    Several pages or frames, and signed, 12-bit or 32-bit integer samples, are refused by name.
    """
    # Given a path, Pillow would map an uncompressed TIFF into memory, and turn it wrongly.
    with open(path, "rb") as stream:
        file: Any = Image.open(stream)
        pages = 1 if file.format == "MPO" else getattr(file, "n_frames", 1)  # MPO: with previews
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
        image = ImageOps.exif_transpose(file)
    if image.mode[0] in "IF":  # convert() would clip 16-bit and float images
        grey = np.array(image, np.float32) / (1 if image.mode == "F" else 65535)
        return torch.from_numpy(grey).repeat(3, 1, 1)
    return torch.from_numpy(np.array(image.convert("RGBA"))).permute(2, 0, 1)[:3] / 255


_collating = threading.Lock()  # the model's thread collates retries, and tokenizers can't be shared


class _Reordered:
    """collate has changed the order of its list, so the rows would get the wrong names."""


def _collate(task: _Task, inputs: dict[str, Any], device: torch.device) -> Any:
    """The batch; or _Reordered; or the error for _infer to deal with."""
    try:
        if task.collate:
            given = list(inputs.values())
            with _collating:
                batch = task.collate(given)
            return _Reordered() if _is_reordered(list(inputs.values()), given) else batch
        columns = zip(*map(_tensors, inputs.values()), strict=True)
        batch = _map(lambda _: torch.stack(next(columns)).cpu(), next(iter(inputs.values())))
        return _map(Tensor.pin_memory, batch) if device.type == "cuda" else batch
    except Exception as error:
        return Unsuitable(f"it cannot be collated ({error!r})")


def _is_reordered(before: list[Any], after: list[Any]) -> bool:
    ids = Counter(map(id, before))
    moved = [
        new for old, new in zip(before, after, strict=False) if new is not old and id(new) in ids
    ]
    if Counter(map(id, after)) == ids:
        return bool(moved)
    # Some were replaced. Python has one object for each small int, and for each string of under
    # two characters, so a new one can look moved.
    return not all(isinstance(x, int) or (type(x) in (str, bytes) and len(x) < 2) for x in moved)


class _Result(NamedTuple):
    name: str
    output: Any  # of its whole batch
    row: int


def _infer(
    task: _Task, inputs: dict[str, Any], a: Any, b: Any, device: torch.device
) -> list[_Result]:
    """An input that fails even alone gets a warning instead of a result."""
    names = list(inputs)
    try:
        if isinstance(a, Unsuitable):
            raise a
        seed = int(digest({"key": (task.seed, names)})[:15], 16)
        _seed_cpu(seed)  # or each worker would repeat the noise of the others, and of the last run
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        with torch.inference_mode():
            # Moving also copies b's dicts, so a model that edits them changes no later batch.
            arguments = [a] if b is None else [a, b]
            output = task.model(*_map(partial(_move, device), arguments, _has_to))
        output = _copy_output(output, names)  # a GPU reports its errors only here
        return [_Result(name, output, row) for row, name in enumerate(names)]
    except Exception as error:
        no_room = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not (no_room or isinstance(error, Unsuitable) or "can't allocate memory" in str(error)):
            error.add_note(f"The inputs were: {', '.join(names)}")
            raise
        if len(names) == 1:
            warn(f"{names[0]} is unsuitable: {_reason(error)}")
            return []
    # Retry only out here: the exception holds on to the failed batch's memory.
    results = []
    for name in names:
        alone = {name: inputs[name]}
        results += _infer(task, alone, _collate(task, alone, device), b, device)
    return results


def _has_to(value: object) -> bool:
    with suppress(Exception):  # a dict whose keys are attributes too raises KeyError
        return callable(value.to)  # type: ignore[attr-defined]
    return False


def _move(device: torch.device, value: Any) -> Any:
    moved = value.to(device)
    return value if moved is None else moved  # a .to() of your own may work in place


def _copy_output(output: Any, names: list[str]) -> Any:
    """A copy on the CPU, since the model may reuse its buffers for the next batch."""
    if isinstance(output, list) and all(isinstance(entry, Mapping | str) for entry in output):
        output = _map(_copy_to_cpu, output)
        buffers = np.ndarray | np.void | bytearray
        output = _map(lambda x: x.copy(), output, lambda x: isinstance(x, buffers))
        shapes: list[tuple[int, ...]] = [(len(output),)]
    else:
        try:
            output = _map_arrays(_copy_to_cpu, output)
        except TypeError as error:
            raise Stop(
                f"cannot save the model's output: {error}. Return a list with a dict or a string"
                " for each input, or a tuple of tensors that each have a row for each input."
            ) from None
        shapes = [tensor.shape for tensor in _tensors(output)]
    if {shape[:1] for shape in shapes} != {(len(names),)}:
        got = f"shapes {shapes} for {len(names)} input(s): {_first_few(names)}"
        raise Stop(f"the model must give one row per input, but gave {got}. Is there a squeeze()?")
    return output


def _write_output(path: Path, result: _Result, encode: Callable[[Any], bytes]) -> None:
    """A fault that is this input's own, such as a name that is too long, is only a warning."""
    try:
        if isinstance(result.output, list):
            data = encode(result.output[result.row])
        else:  # clone the row, or torch.save would write the whole batch
            data = encode(_map_arrays(lambda rows: rows[result.row].clone(), result.output))
    except Exception as error:
        warn(f"cannot encode {path}: {error!r}")
        return
    if not isinstance(data, bytes | bytearray | memoryview):
        raise Stop(f"encode must return bytes, not {type(data).__name__}.")
    try:
        _write_whole(path, data)
    except OSError as error:
        problem = f"cannot write {path} ({error.strerror})."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            raise Stop(problem) from None
        warn(problem)


def write_file(path: Path, data: bytes) -> None:
    try:
        _write_whole(path, data)
    except OSError as error:
        raise Stop(f"cannot write {path} ({error.strerror}).") from error


def _write_whole(path: Path, data: bytes) -> None:
    """Whenever the process dies, `path` is whole or absent. fsync would cost too much here."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise


# ---- Nested values -------------------------------------------------------------------------------

_Array = Tensor | np.ndarray | np.generic


def _map(function: Callable, nest: Any, wanted: Callable = torch.is_tensor) -> Any:
    """A copy of any dicts, tuples and lists, with `function` applied to what is wanted in them."""
    if wanted(nest):
        return function(nest)
    if isinstance(nest, Mapping):
        return {key: _map(function, nest[key], wanted) for key in nest}
    if isinstance(nest, list):
        return [_map(function, value, wanted) for value in nest]
    if isinstance(nest, tuple):
        values = [_map(function, value, wanted) for value in nest]
        return type(nest)(*values) if hasattr(nest, "_fields") else tuple(values)
    return nest


def _map_arrays(function: Callable, nest: Any) -> Any:
    """For inputs and outputs. They hold no list, whose entries might be rows or whole batches."""

    def checked(x: Any) -> Any:
        if not isinstance(x, _Array):
            raise TypeError(f"expected tensors in dicts and tuples, but found a {type(x).__name__}")
        return function(x)

    return _map(checked, nest, lambda x: not isinstance(x, Mapping | tuple | None))


def _is_leaf(value: object) -> bool:
    return not isinstance(value, Mapping | tuple | list | None)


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
            total.update(_bytes_of(value.detach().cpu()))
        elif isinstance(value, torch.ScriptObject):  # a quantised LSTM's, whose repr is an address
            total.update(_digest_of_b(value.__getstate__()).encode())
        else:
            total.update(repr(value).encode())
    return total.hexdigest()


def _bytes_of(tensor: Tensor) -> Any:
    if tensor.layout != torch.strided:  # a dense copy might not fit into memory
        sparse = tensor.to_sparse_coo().coalesce()
        return _digest_of_b((sparse.indices(), sparse.values())).encode()
    values = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    if len(values) < 2:  # then any stride counts as contiguous, and view() would refuse it
        values = values.clone(memory_format=torch.contiguous_format)
    return values.view(torch.uint8).numpy().data


def _digest_of_b(b: Any) -> str:
    return digest({"b": b if _is_leaf(b) else _map(_digest_of_b, b, _is_leaf)})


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
        raise Stop(f"cannot read --shared {args.shared}: {_reason(error)}") from None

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
    keys = "nprocs", "batch_size", "readers", "device", "seed", "timeout"
    options = {key: getattr(args, key) for key in keys}
    run_job = run_files if args.inputs else run_demo  # without the demo, just run_files
    try:
        emit("done", **run_job(args, **options))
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
