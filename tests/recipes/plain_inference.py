"""Run a model over batches, with a worker on each GPU or 2 on the CPU, and get results in order.

`python plain_inference.py IN.jsonl OUT.jsonl` writes {"input": row, "output": result} for each row.
A rerun keeps OUT up to the first line that is torn or no longer matches IN, and replaces the rest.
It can't see a changed model. Run one copy, on one machine: multi_gpu_inference.py spans nodes.
"""

import copyreg
import io
import json
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, tee
from multiprocessing import connection, get_context, parent_process
from typing import Any

import torch
from tqdm import tqdm


def build_model(device: torch.device) -> Callable[[list], list]:
    """Returns a function from a list of rows to one result for each row."""
    torch.manual_seed(0)  # or each worker gets different random weights
    model = torch.nn.EmbeddingBag(256, 3, padding_idx=0).to(device).eval()

    def score(rows: list) -> list:
        texts = [torch.tensor(list(json.dumps(row).encode())) for row in rows]
        return model(torch.nn.utils.rnn.pad_sequence(texts, batch_first=True).to(device)).tolist()

    return score


def predict(build: Callable, batches: Iterable, nprocs: int | None = None) -> Iterator:
    """Yields model(batch) for each batch, in order, where model = build(device) in each worker.

    Workers import your file: define `build` at its top level, and call this under a __main__ guard.
    With predict(functools.partial(build, b=b), batches) they share your tensor b: only read it.
    """
    nprocs = nprocs or torch.cuda.device_count() or 2
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # or our idle threads spin, and take the cores from the workers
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
        busy: dict[Any, int] = {}  # the number of each pipe's batch
        results: dict[int, Any] = {}  # finished early. Uncapped, they would fill the memory
        todo, turn = enumerate(map(pack, batches)), 0
        while True:
            for pipe in workers.keys() - busy.keys():
                if len(results) < 8 * nprocs and (task := next(todo, None)):
                    busy[pipe], batch = task
                    with suppress(OSError):  # a dead worker is reported below
                        pipe.send_bytes(batch)
            if turn in results:
                yield results.pop(turn)
                turn += 1
            elif busy:
                ready: Any = connection.wait(busy)[0]
                number = busy.pop(ready)
                try:
                    failure, results[number] = ready.recv()
                except (EOFError, OSError):
                    failure = "its worker has died."
                if failure:
                    raise RuntimeError(f"batch {number}, counting from 0, failed: {failure}")
            else:
                return
    finally:
        torch.set_num_threads(threads)
        for worker in workers.values():
            worker.kill()
            worker.join()


@torch.no_grad()  # a model that takes gradients can use `with torch.enable_grad()`
def work(pipe: Any, index: int, nprocs: int) -> None:
    caller: Any = parent_process()  # after a SIGKILL it can't end us, so we watch it
    threading.Thread(target=lambda: caller.join() or os._exit(1), daemon=True).start()
    torch.set_num_threads(torch.get_num_threads() // nprocs or 1)  # or workers fight over the cores
    device = torch.device("cpu")
    if gpus := torch.cuda.device_count():
        device = torch.device("cuda", index % gpus)
        torch.cuda.set_device(device)  # or a plain "cuda" means GPU 0 in every worker
    tqdm.set_lock(threading.RLock())  # or a bar's lock is reported as leaked once we are killed
    try:
        model = pipe.recv()(device)  # `build` comes first, and then the batches
        for batch in map(pickle.loads, iter(pipe.recv_bytes, None)):
            result = model(batch.to(device) if torch.is_tensor(batch) else batch)
            pipe.send_bytes(pack((None, result)))
    except Exception:
        pipe.send((traceback.format_exc(), None))


def pack(value: Any) -> bytes:
    """Sends copies of tensors, on the CPU. With pipe.send, each would keep a file open."""
    copying = {torch.Tensor: lambda x: x.detach().to("cpu", copy=True).__reduce_ex__(4)}
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.dispatch_table = copyreg.dispatch_table | copying
    pickler.dump(value)
    return file.getvalue()


def read_rows(path: str) -> Iterator[Any]:
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if text := line.decode("utf-8-sig").strip():
                    yield json.loads(text)
            except ValueError as error:
                sys.exit(f"line {number} of {path} is not JSON in UTF-8 ({error}).")


def as_line(row: Any, result: Any) -> str:
    return json.dumps({"input": row, "output": result}, default=lambda array: array.tolist()) + "\n"


def main(source: str, target: str) -> None:
    if os.path.exists(target) and os.path.samefile(source, target):
        sys.exit(f"{target} is the input. Give another file for the output.")
    rows, kept = read_rows(source), 0
    with open(target, "r+b" if os.path.exists(target) else "w+b") as out:
        for row in rows:  # pass over those that are done
            with suppress(ValueError):  # a torn line. A line with no "output" is not ours to erase
                if (line := out.readline().decode()) == as_line(row, json.loads(line)["output"]):
                    kept = out.tell()
                    continue
            rows = chain([row], rows)  # put back the first that is not
            break
        out.truncate(out.seek(kept))
        batches, again = tee(iter(lambda: list(islice(rows, 64)), []))  # of 64 rows
        for results in tqdm(predict(build_model, batches), unit=" batches", disable=None):
            out.writelines([as_line(*x).encode() for x in zip(next(again), results, strict=True)])
            out.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
