"""Run a model over batches, with a worker on each GPU or 2 on the CPU, and get results in order.

`python plain_inference.py IN.jsonl OUT.jsonl` writes {"input": row, "output": result} for each row.
Put your model into `build_model`. For other inputs and outputs, call `predict` and delete the rest.

A rerun does only the rows that have no line yet, such as those that failed. It stops if this file's
code has changed, but it can't see into other files, such as the weights. Run one copy, on one
machine: multi_gpu_inference.py spans nodes.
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
from itertools import count, islice
from multiprocessing import connection, get_context, parent_process
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

PATIENCE = 600  # seconds without a result, after which the workers show where they are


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


class Failure(RuntimeError):
    """The model raised an error."""


class Crash(Failure):
    """The worker can't go on."""


def predict(
    build: Callable, batches: Iterable, nprocs: int | None = None, keep_going: bool = False
) -> Iterator:
    """Yields model(batch) for each batch, in order, where model = build(device) in each worker.

    Workers import your file: define `build` at its top level, and call this under a __main__ guard.
    With predict(functools.partial(build, b=b), batches) they share your CPU tensor b, read-only.
    Each batch has noise of its own. To repeat it, call torch.manual_seed first.
    A batch that fails raises a Failure, or with `keep_going` has one for its result.
    """
    nprocs = nprocs or torch.cuda.device_count() or 2
    key = torch.randint(2**62, (), device="cpu").item()
    tasks = ((number, pack((f"{key} {number}", batch))) for number, batch in enumerate(batches))
    results: dict[int, Any] = {}  # those that came early. Uncapped, they would fill the memory
    turn = 0
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # our idle threads would spin, and take the cores from the workers
    workers: list[Worker] = []
    try:
        workers.extend(Worker(index, nprocs) for index in range(nprocs))
        for worker in workers:
            worker.give(None, build)
        while True:
            for worker in workers:
                if not worker.is_busy and len(results) < 8 * nprocs and (task := next(tasks, None)):
                    worker.give(*task)
            if turn in results:
                yield results.pop(turn)
                turn += 1
                continue
            if not (busy := [worker for worker in workers if worker.is_busy]):
                return
            worker = wait_for_one(busy)
            result = worker.take()
            if isinstance(result, Failure) and worker.number is None:
                raise Failure(f"the model could not be built: {result}")
            if isinstance(result, Failure) and not keep_going:
                raise Failure(f"batch {worker.number}, counting from 0, failed: {result}")
            if worker.number is not None:
                results[worker.number] = result
            if isinstance(result, Crash):
                worker.kill()
                workers[worker.index] = Worker(worker.index, nprocs)
                workers[worker.index].give(None, build)
    finally:
        torch.set_num_threads(threads)
        for worker in workers:
            worker.kill()


class Worker:
    """A process with a pipe of its own, since a shared queue hangs if a writer dies."""

    def __init__(self, index: int, nprocs: int) -> None:
        spawn = get_context("spawn")  # a forked worker can't use CUDA
        self.index = index
        self.pipe, theirs = spawn.Pipe()
        self.process: Any = spawn.Process(target=work, args=(theirs, index, nprocs), daemon=True)
        self.process.start()
        theirs.close()  # or the pipe stays open when the worker dies

    def give(self, number: int | None, task: Any) -> None:
        """First `build`, which has no number, and then batches."""
        self.number, self.is_busy = number, True
        with suppress(ConnectionError):  # `take` reports a dead worker
            self.pipe.send(task)

    def take(self) -> Any:
        self.is_busy = False
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.kill()
            hint = ", as after a write to a shared tensor" * (self.process.exitcode == -11)
            return Crash(f"its worker has died with exit code {self.process.exitcode}{hint}.")

    def kill(self) -> None:
        self.process.kill()
        self.process.join()


def wait_for_one(busy: list[Worker]) -> Worker:
    while not (ready := connection.wait([worker.pipe for worker in busy], PATIENCE)):
        print(f"no result for {PATIENCE} s. Still waiting for these workers:", file=sys.stderr)
        for worker in busy:
            os.kill(worker.process.pid, signal.SIGURG)
    return next(worker for worker in busy if worker.pipe in ready)


@torch.no_grad()  # a model that takes gradients can use `with torch.enable_grad()`
def work(pipe: Any, index: int, nprocs: int) -> None:
    caller: Any = parent_process()  # after a SIGKILL it can't end us, so we watch it
    threading.Thread(target=lambda: caller.join() or os._exit(1), daemon=True).start()
    faulthandler.enable()  # a crash prints our stack
    faulthandler.register(signal.SIGURG)  # and so does this signal, which is harmless until now
    tqdm.set_lock(threading.RLock())  # or a bar's lock is reported as leaked once we are killed
    torch.set_num_threads(torch.get_num_threads() // nprocs or 1)  # a fair share of the cores
    try:
        device = torch.device("cpu")
        if gpus := torch.cuda.device_count():
            device = torch.device("cuda", index % gpus)
            torch.cuda.set_device(device)  # or a plain "cuda" means GPU 0 in every worker
        build = pipe.recv()
        protect_shared_tensors()
        model = build(device)
        generators = find_generators(model)
        pipe.send(None)
        while True:
            key, batch = pickle.loads(pipe.recv())
            seed(key, generators)
            try:
                answer = pack(model(batch.to(device) if torch.is_tensor(batch) else batch))
            except Exception:
                if gpus:
                    torch.cuda.synchronize()  # raises again if the error has left CUDA unusable
                answer = pack(Failure(traceback.format_exc()))
            pipe.send_bytes(answer)
    except BaseException:
        pipe.send(Crash(traceback.format_exc()))


def protect_shared_tensors() -> None:
    """A write to one would change other batches' results. Now it crashes, and shows its line."""
    with suppress(FileNotFoundError), open("/proc/self/maps") as regions:  # only Linux has it
        for region in [region for region in regions if "/dev/shm/torch_" in region]:
            start, end = (int(address, 16) for address in region.split()[0].split("-"))
            size = ctypes.c_size_t(end - start)
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), size, mmap.PROT_READ)


def seed(key: str, generators: list) -> None:
    random.seed(key)
    for generator in [np.random, torch.default_generator, *generators]:
        number = random.getrandbits(32)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(number).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(number)
        else:
            generator.seed(number)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(random.getrandbits(32))


def find_generators(model: Any) -> list:
    """A model's own, such as one that a pipeline is given. Left alone, all workers draw alike."""
    found, seen = [model], {id(model)}
    for item in found:
        if type(item) is dict and "__spec__" in item:  # a module's globals: search only yours
            is_installed = "-packages" in str(item.get("__file__"))
            if is_installed or item["__name__"].split(".")[0] in sys.stdlib_module_names:
                continue
        for part in gc.get_referents(item):
            if type(part) not in (str, int, float) and id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    kinds = random.Random, np.random.RandomState, np.random.Generator, torch.Generator
    return [item for item in found if issubclass(type(item), kinds)]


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


class Row(NamedTuple):
    position: int  # among the rows
    line: int  # of IN
    text: str  # as json.dumps writes it


def build_for_json(device: torch.device) -> Callable[[list[str]], list[str]]:
    model = build_model(device)

    def as_lines(texts: list[str]) -> list[str]:
        results = model([json.loads(text) for text in texts])
        outputs = [json.dumps(result, default=lambda array: array.tolist()) for result in results]
        if len(outputs) != len(texts):
            raise ValueError(f"the model gave {len(outputs)} results for {len(texts)} rows")
        return [f'{{"input": {a}, "output": {b}}}\n' for a, b in zip(texts, outputs, strict=True)]

    return as_lines


def attempt(rows: Iterator[Row], batch_size: int) -> Iterator[tuple[list[Row], Any]]:
    """Yields batches with their lines. If one fails, each row comes alone, maybe with a Failure."""
    fresh = iter(lambda: list(islice(rows, batch_size)), [])
    waiting = deque(islice(fresh, 1))  # with nothing to do, we build no model
    sent: deque[list[Row]] = deque()

    def feed() -> Iterator[list[str]]:
        while batch := (waiting.popleft() if waiting else next(fresh, None)):
            sent.append(batch)
            yield [row.text for row in batch]

    while waiting:
        for result in predict(build_for_json, feed(), keep_going=True):
            batch = sent.popleft()
            if isinstance(result, Failure) and len(batch) > 1:
                waiting.extend([row] for row in batch)
            else:
                yield batch, result


def index_lines(out: BinaryIO) -> dict[bytes, list[int]]:
    """Where the lines of OUT start, by a digest of their input. A torn last line is cut off."""
    starts: dict[bytes, list[int]] = {}
    start, line = out.seek(0), b"\n"
    for line in out:
        text = ""
        try:
            pair = json.loads(line)
            if isinstance(pair, dict) and list(pair) == ["input", "output"]:
                text = json.dumps(pair["input"])
        except ValueError:
            if not line.endswith(b"\n") and b'{"input": '.startswith(line[:10]):
                out.truncate(start)
                return starts
        if start == 0 and not line.startswith(f'{{"input": {text}, "output": '.encode()):
            sys.exit(f"{out.name} was not written by this program. Give another OUT.")
        starts.setdefault(digest(text), []).append(start)
        start += len(line)
    if not line.endswith(b"\n"):
        out.write(b"\n")
    return starts


def digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:16]


def digest_task(args: argparse.Namespace) -> str:
    """Of your own flags, and of this file without its comments, docstrings and layout."""
    tree = ast.parse(Path(__file__).read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    code = [line for line in ast.unparse(tree).splitlines() if line.strip(" \"'")]
    harmless = "source", "target", "batch_size", "force"
    flags = {name: value for name, value in vars(args).items() if name not in harmless}
    return digest(repr((code, flags))).hex()


def copy_lines(out: BinaryIO, starts: list[int], path: str) -> None:
    with open(path, "wb") as file:
        shutil.copymode(out.name, path)
        for start in starts:
            out.seek(start)
            file.write(out.readline())
        file.flush()
        os.fsync(file)


def tidy(out: BinaryIO, starts: list[int], stale: list[int]) -> None:
    """Puts OUT into the order of IN. The lines that match no row move to a new file beside it."""
    if stale:
        aside = next(name for n in count(1) if not os.path.exists(name := f"{out.name}.old{n}"))
        copy_lines(out, sorted(stale), aside)
        print(f"{len(stale)} line(s) match no row of IN, and move to {aside}.", file=sys.stderr)
    if stale or starts != sorted(starts):
        copy_lines(out, starts, f"{out.name}.tmp")
        os.replace(f"{out.name}.tmp", out.name)


def fill(source: BinaryIO, out: BinaryIO, old: dict[bytes, list[int]], batch_size: int) -> int:
    """Appends a line for each row that has none among the `old`. Returns how many rows failed."""
    starts: list[Any] = []  # for each row, where its line starts in OUT, or its Failure's class
    old_lines = sum(map(len, old.values()))
    kept = written = failed = 0
    for same_input in old.values():
        same_input.reverse()  # so that pop() gives the first

    def to_do() -> Iterator[Row]:
        nonlocal kept
        for number, line in enumerate(source, 1):
            if not line.removeprefix(b"\xef\xbb\xbf").strip():
                continue
            starts.append(None)
            try:
                text = json.dumps(json.loads(line.decode("utf-8-sig")))
            except ValueError as error:
                report(Row(len(starts) - 1, number, ""), Failure(f"not JSON in UTF-8 ({error})"))
                continue
            if same_input := old and old.get(digest(text)):
                starts[-1] = same_input.pop()
                kept += 1
            else:
                yield Row(len(starts) - 1, number, text)

    def report(row: Row, failure: Failure) -> None:
        nonlocal failed
        why = str(failure).strip()
        brief = why.splitlines()[-1] if failed else why  # one traceback is enough
        tqdm.write(f"line {row.line} of {source.name} failed: {brief}", sys.stderr)
        failed += 1
        starts[row.position] = Failure
        enough = 3 if isinstance(failure, Crash) else 100  # a crash costs a new worker
        latest = starts[max(row.position + 1 - enough, 0) : row.position + 1]
        if not written and row.position >= old_lines and latest == [Failure] * enough:
            sys.exit(f"{why}\nstopped, since {enough} rows on end have failed and none has worked.")

    torch.manual_seed(out.seek(0, os.SEEK_END))  # a resume must not draw the first run's noise
    for batch, lines in tqdm(attempt(to_do(), batch_size), unit=" batches", disable=None):
        if isinstance(lines, Failure):
            report(batch[0], lines)
            continue
        for row, line in zip(batch, lines, strict=True):
            starts[row.position] = out.tell()
            out.write(line.encode())
        out.flush()
        written += len(batch)
    stale = [start for same_input in old.values() for start in same_input]
    tidy(out, [start for start in starts if start is not Failure], stale)
    print("incomplete" if failed else "done", f"kept={kept} written={written} failed={failed}")
    return failed


def main() -> None:
    args = parse_flags()
    task = digest_task(args)
    target = args.target.resolve()
    if args.batch_size < 1:
        sys.exit("--batch-size must be at least 1.")
    if not args.source.exists():
        sys.exit(f"there is no {args.source}.")
    if target.exists() and target.samefile(args.source):
        sys.exit(f"{args.target} is the input. Give another OUT.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{target}.digest", "a+") as record:
        try:
            fcntl.lockf(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit(f"another job is writing {args.target}. Give each job an OUT of its own.")
        except OSError as error:
            print(f"warning: can't lock {args.target}, so run one job: {error}", file=sys.stderr)
        with open(args.source, "rb") as source, open(target, "a+b") as out:
            old = index_lines(out)
            record.seek(0)
            if old and record.read().split()[-1:] not in ([], [task]) and not args.force:
                ways = "Give another OUT to start anew, or --force to keep its lines and go on."
                sys.exit(f"the code or your flags have changed since {args.target} began. {ways}")
            record.truncate(0)
            print(task, file=record, flush=True)
            sys.exit(1 if fill(source, out, old, args.batch_size) else 0)


if __name__ == "__main__":
    main()
