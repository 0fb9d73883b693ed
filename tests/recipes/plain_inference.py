"""Run a model over batches, with a worker on each GPU or 2 on the CPU, and get results in order.

`python plain_inference.py IN.jsonl OUT.jsonl` writes {"input": row, "output": result} for each row.
Put your model into `build_model`. For other inputs and outputs, call `predict` and delete the rest.

A rerun does only the rows that have no line yet, such as those that failed. It stops if this file's
code has changed, but it can't see into other files, such as the weights. Run one copy, on one
machine: multi_gpu_inference.py spans nodes. Keep OUT.digest, which records the code, beside OUT.
"""

import argparse
import ast
import ctypes
import faulthandler
import fcntl
import gc
import hashlib
import io
import json
import mmap
import os
import pickle
import random
import shutil
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from multiprocessing import connection, get_context, parent_process
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np
import torch
from tqdm import tqdm

PATIENCE = 600  # seconds without a result, after which the workers show where they are
CODE = ast.unparse(ast.parse(Path(__file__).read_bytes()))  # without its comments and layout


def build_model(device: torch.device) -> Callable[[list], list]:
    """Returns a function from a list of rows to one result for each row."""
    torch.manual_seed(0)  # or each worker gets different random weights
    model = torch.nn.EmbeddingBag(256, 3, padding_idx=0).to(device).eval()

    def score(rows: list) -> list:
        texts = [torch.tensor(list(json.dumps(row).encode())) for row in rows]
        return model(torch.nn.utils.rnn.pad_sequence(texts, batch_first=True).to(device)).tolist()

    return score


def parse_flags() -> argparse.Namespace:
    """`build_model` can call this too, for flags that you add. A rerun compares those."""
    parser = argparse.ArgumentParser(description="Runs the model on each line of a JSONL file.")
    parser.add_argument("source", metavar="IN", type=Path, help="a JSON value on each line")
    parser.add_argument("target", metavar="OUT", type=Path, help="made, or carried on")
    parser.add_argument("--batch-size", type=int, default=64, help="in rows (default: 64)")
    parser.add_argument("--force", action="store_true", help="go on although the code has changed")
    return parser.parse_args()


# ---- Batches through workers ---------------------------------------------------------------------


class BatchError(RuntimeError):
    def __init__(self, number: int, why: str) -> None:
        super().__init__(f"batch {number}, counting from 0, failed: {why}")
        self.number, self.why = number, why


def predict(build: Callable, batches: Iterable, nprocs: int | None = None) -> Iterator:
    """Yields model(batch) for each batch, in order, where model = build(device) in each worker.

    Workers import your file: define `build` at its top level, and call this under a __main__ guard.
    With predict(functools.partial(build, b=b), batches) they share your CPU tensor b, read-only.
    Noise never repeats, even in another run, unless the model seeds it for each batch.
    """
    nprocs = nprocs or torch.cuda.device_count() or 2
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # our idle threads would spin, and take the cores from the workers
    spawn = get_context("spawn")  # a forked worker can't use CUDA
    workers: dict[Any, Any] = {}  # each has its own pipe: a shared one hangs if a writer dies
    try:
        for index in range(nprocs):
            pipe, theirs = spawn.Pipe()
            worker = spawn.Process(target=work, args=(theirs, index, nprocs), daemon=True)
            worker.start()
            workers[pipe] = worker
            theirs.close()  # or the pipe stays open when the worker dies
        for pipe in workers:  # not in `args`, where a large `build` hangs if a worker can't start
            pipe.send(build)
        busy = dict.fromkeys(workers, -1)  # the number of each pipe's batch, or -1 while it builds
        results: dict[int, Any] = {}  # those that came early. Uncapped, they would fill the memory
        todo = enumerate(map(pack, batches))
        turn = 0
        while True:
            for pipe in workers.keys() - busy.keys():
                if len(results) <= 8 * nprocs and (task := next(todo, None)):
                    busy[pipe], batch = task
                    with suppress(OSError):  # `receive` reports a dead worker
                        pipe.send_bytes(batch)
            if turn in results:
                yield results.pop(turn)
                turn += 1
            elif busy:
                number, result = receive(workers, busy)
                results[number] = result
            else:
                return
    finally:
        torch.set_num_threads(threads)
        for worker in workers.values():
            worker.kill()
            worker.join()


def receive(workers: dict[Any, Any], busy: dict[Any, int]) -> tuple[int, Any]:
    """Waits until a worker is no longer busy. Returns its batch's number and result."""
    while not (ready := connection.wait(busy, PATIENCE)):
        print(f"no result for {PATIENCE} s. Still waiting for these workers:", file=sys.stderr)
        for pipe in busy:
            os.kill(workers[pipe].pid, signal.SIGURG)
    sender: Any = ready[0]
    number = busy.pop(sender)
    try:
        failure, result = sender.recv()
    except (EOFError, OSError):
        failure = "its worker has died: killed, out of memory, or after a write to a shared tensor."
    if failure and number < 0:
        raise RuntimeError(f"the model could not be built: {failure}")
    if failure:
        raise BatchError(number, failure)
    return number, result


@torch.no_grad()  # a model that takes gradients can use `with torch.enable_grad()`
def work(pipe: Any, index: int, nprocs: int) -> None:
    caller: Any = parent_process()  # after a SIGKILL it can't end us, so we watch it
    threading.Thread(target=lambda: caller.join() or os._exit(1), daemon=True).start()
    faulthandler.enable()  # a crash prints our stack
    faulthandler.register(signal.SIGURG)  # and so does this signal, which is harmless until now
    tqdm.set_lock(threading.RLock())  # or a bar's lock is reported as leaked once we are killed
    torch.set_num_threads(torch.get_num_threads() // nprocs or 1)  # a fair share of the cores
    device = torch.device("cpu")
    if gpus := torch.cuda.device_count():
        device = torch.device("cuda", index % gpus)
        torch.cuda.set_device(device)  # or a plain "cuda" means GPU 0 in every worker
    try:
        build = pipe.recv()
        protect_shared_tensors()
        model = build(device)
        reseed()
        pipe.send((None, "built"))
        while True:
            batch = pickle.loads(pipe.recv_bytes())
            result = model(batch.to(device) if torch.is_tensor(batch) else batch)
            pipe.send_bytes(pack((None, result)))
    except Exception:
        pipe.send((traceback.format_exc(), None))


def protect_shared_tensors() -> None:
    """A write to one would change other batches' results. Now it crashes, and shows its line."""
    with suppress(FileNotFoundError), open("/proc/self/maps") as regions:  # only Linux has it
        for region in [region for region in regions if "/dev/shm/torch_" in region]:
            start, end = (int(address, 16) for address in region.split()[0].split("-"))
            size = ctypes.c_size_t(end - start)
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), size, mmap.PROT_READ)


def reseed() -> None:
    """Every generator in this process: a seed in your code gives all workers the same noise."""
    torch.seed()
    objects = gc.get_objects()  # all but the untracked ones, such as a torch.Generator
    while objects:
        for item in objects:
            if type(item) in (random.Random, np.random.RandomState, torch.Generator):
                item.seed()
            elif type(item) is np.random.Generator:
                item.bit_generator.state = type(item.bit_generator)().state
        objects = [part for part in gc.get_referents(*objects) if not gc.is_tracked(part)]


class Packer(pickle.Pickler):
    """Sends copies of tensors, on the CPU. With pipe.send, each would keep a file open."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        copy = value.detach().to("cpu", copy=True)  # a view would take all of its base along
        vars(copy).update(vars(value))
        return copy.__reduce_ex__(4)


def pack(value: Any) -> bytes:
    file = io.BytesIO()
    Packer(file).dump(value)
    return file.getvalue()


# ---- From one JSONL file to another --------------------------------------------------------------
# A row goes by its line number in IN, and a line of OUT by the offset at which it starts.


def build_for_json(code: str, device: torch.device) -> Callable[[list[bytes]], list]:
    """As `build_model`, from lines of IN to lines of OUT. A row that fails gets its traceback."""
    if code != CODE:  # a worker that starts late reads this file anew
        raise RuntimeError(f"{__file__} was edited during the run.")
    model = build_model(device)

    def as_line(text: bytes, result: Any) -> bytes:
        pair = {"input": parse(text), "output": result}  # parsed anew: a model may change its rows
        return json.dumps(pair, default=lambda array: array.tolist()).encode() + b"\n"

    def as_lines(texts: list[bytes]) -> list:
        try:
            results = model([parse(text) for text in texts])
            return [as_line(text, result) for text, result in zip(texts, results, strict=True)]
        except Exception:
            if device.type == "cuda":
                torch.cuda.synchronize()  # raises again if the error has left CUDA unusable
            if len(texts) == 1:
                return [traceback.format_exc()]
        return [as_lines([text])[0] for text in texts]

    return as_lines


def parse(text: bytes) -> Any:
    return json.loads(text.decode())


def attempt(rows: dict[int, bytes], todo: list[int], size: int) -> Iterator[dict[int, Any]]:
    """Yields each batch's outcomes by row. If one ends its worker, new ones try each row alone."""
    waiting = deque(todo[first : first + size] for first in range(0, len(todo), size))
    while batches := list(waiting):
        texts = ([rows[row] for row in batch] for batch in batches)
        try:
            for outcomes in predict(partial(build_for_json, CODE), texts):
                yield dict(zip(waiting.popleft(), outcomes, strict=True))
        except BatchError as error:
            batch = batches[error.number]
            waiting.remove(batch)
            if len(batch) > 1:
                waiting.extendleft([row] for row in reversed(batch))
            else:
                yield {batch[0]: error}


def fill(out: BinaryIO, rows: dict[int, bytes], starts: dict[int, int], batch_size: int) -> None:
    """Appends a line for each row that is not in `starts`, and enters it there."""
    todo = [row for row in rows if row not in starts]
    kept, last_kept = len(starts), max(starts, default=0)
    failed: list[int] = []
    for outcomes in tqdm(attempt(rows, todo, batch_size), unit=" batches", disable=None):
        for row, outcome in outcomes.items():
            if isinstance(outcome, bytes):
                starts[row] = out.tell()
                out.write(outcome)
                continue
            why = getattr(outcome, "why", outcome).strip()
            shown = why.splitlines()[-1] if failed else why  # one traceback is enough
            tqdm.write(f"line {row} of IN failed: {shown}", sys.stderr)
            failed.append(row)
            # Rows before the last kept one have failed before, and must not hold up the others.
            enough = 3 if isinstance(outcome, BatchError) else 100  # new workers take long
            if len(starts) == kept and len(failed) >= enough and failed[-enough] > last_kept:
                sys.exit(f"{why}\nstopped, since {len(failed)} rows failed and none worked.")
        out.flush()


def match(out: BinaryIO, rows: dict[int, bytes]) -> tuple[dict[int, int], list[int]]:
    """Returns the line of each row that has one, and the lines that belong to no row."""
    alike: dict[str, list[int]] = {}
    for row, text in reversed(rows.items()):  # so that pop() gives the first
        with suppress(ValueError):
            alike.setdefault(json.dumps(parse(text)), []).append(row)
    starts, strays = {}, []
    start = out.seek(0)
    for line in out:
        try:
            pair = json.loads(line)
            if list(pair) != ["input", "output"]:
                sys.exit(f"{out.name} holds lines of another program. Give another OUT.")
            starts[alike[json.dumps(pair["input"])].pop()] = start
        except (ValueError, LookupError, TypeError):
            strays.append(start)
        start += len(line)
    return starts, strays


def tidy(out: BinaryIO, starts: dict[int, int], strays: list[int]) -> None:
    """Puts OUT into the order of IN, and its stray lines into a new file beside it."""

    def copy(lines: list[int], path: str) -> None:
        with open(path, "wb") as file:
            shutil.copymode(out.name, path)
            for start in lines:
                out.seek(start)
                file.write(out.readline())
            file.flush()
            os.fsync(file)

    if strays:
        aside = next(name for n in count(1) if not os.path.exists(name := f"{out.name}.old{n}"))
        copy(strays, aside)
        print(f"{len(strays)} line(s) match no row of IN, and move to {aside}.", file=sys.stderr)
    in_order = [starts[row] for row in sorted(starts)]
    if strays or in_order != sorted(in_order):
        copy(in_order, f"{out.name}.tmp")
        os.replace(f"{out.name}.tmp", out.name)


def claim(path: Path) -> TextIO:
    """Opens the file for OUT's digest, and keeps other jobs away until it is closed."""
    record = open(f"{path}.digest", "a+")  # noqa: SIM115
    try:
        fcntl.lockf(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(f"another job is writing {path}. Give each job an OUT of its own.")
    except OSError as error:
        print(f"warning: can't lock {path}, so run only one job on it: {error}", file=sys.stderr)
    record.seek(0)
    return record


def main() -> None:
    args = parse_flags()
    target = args.target.resolve()  # `tidy` would replace a link
    if args.batch_size < 1:
        sys.exit("--batch-size must be at least 1.")
    if not args.source.exists():
        sys.exit(f"there is no {args.source}.")
    with open(args.source, "rb") as source:
        lines = (line.removeprefix(b"\xef\xbb\xbf") for line in source)  # Windows adds a BOM
        rows = {row: text for row, text in enumerate(lines, 1) if text.strip()}
    harmless = "source", "target", "batch_size", "force"
    flags = {name: value for name, value in vars(args).items() if name not in harmless}
    digest = hashlib.sha256(repr((CODE, flags)).encode()).hexdigest()

    if target.exists() and target.samefile(args.source):
        sys.exit(f"{target} is the input. Give another OUT.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with claim(target) as record, open(target, "a+b") as out:
        old_digest = record.read().strip()
        starts, strays = match(out, rows) if out.tell() else ({}, [])
        if strays and not starts and not old_digest:
            sys.exit(f"{target} holds no result for IN, so it may not be ours. Give another OUT.")
        if (starts or strays) and old_digest not in ("", digest) and not args.force:
            ways = "Give another OUT to start anew, or --force to keep its lines and go on."
            sys.exit(f"the code or your flags have changed since {target} was begun. {ways}")
        record.truncate(0)
        print(digest, file=record, flush=True)
        if out.tell() and os.pread(out.fileno(), 1, out.tell() - 1) != b"\n":
            out.write(b"\n")  # after a line that a kill has torn
        kept = len(starts)
        fill(out, rows, starts, args.batch_size)
        tidy(out, starts, strays)
    failed = len(rows) - len(starts)
    print("incomplete" if failed else "done", f"{kept=} written={len(starts) - kept} {failed=}")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
