"""The plain programs against a bare loop and a static split, and against those in the folder $PLAIN_BEFORE."""

import json
import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

from harness import PLAIN_INFERENCE, Launcher, Run
from measuring import PROGRAMS, Results, Round, in_turn, on_one_clock, ranks, ratio, spread, table, unpack_mnist

FOLDERS = {"ours": PLAIN_INFERENCE.parent}
if "PLAIN_BEFORE" in os.environ:
    FOLDERS["before"] = Path(os.environ["PLAIN_BEFORE"]).resolve()
BATCHES = {"even": 604, "uneven": 604, "small": 2404}
ROWS = 1, 500_000


def training(launch: Launcher, mnist: Path) -> Round:
    unpack_mnist(launch, mnist)
    programs = [f"{name}={folder / 'plain_training.py'}" for name, folder in FOLDERS.items()]
    done = launch.torchrun(ranks(2), PROGRAMS / "plain_against_bare_loop.py", "data", *programs).succeeds().done
    yield "training", {key: float(value) for key, value in done.items()}


def batches(launch: Launcher, seed: int, costs: str) -> Round:
    for name in in_turn([*FOLDERS, "split"], seed):
        env = {"PYTHONPATH": FOLDERS.get(name, FOLDERS["ours"])}
        start = partial(launch.python, PROGRAMS / "plain_against_split.py", name, costs, env=env)
        yield f"{costs}: {name}", on_one_clock(start, 4, BATCHES[costs])


def jsonl(launch: Launcher, seed: int) -> Round:
    for count in ROWS:
        rows = (json.dumps({"id": index, "text": f"the text of row {index}"}) + "\n" for index in range(count))
        (launch.folder / "in").write_text("".join(rows))
        for name in in_turn(list(FOLDERS), seed):
            began, peaks = time.monotonic(), {}
            run = launch.python(FOLDERS[name] / "plain_inference.py", "in", f"{name}{count}")
            run.until(partial(note_peaks, run, peaks)).succeeds()
            yield f"{count:,}: {name}", {"wall_s": time.monotonic() - began, "megabytes": sum(peaks.values()) / 1024}


def note_peaks(run: Run, peaks: dict[int, int]) -> bool:
    """Keeps each process's peak memory in kB. Returns whether the run has ended."""
    for pid in run.family():
        with suppress(OSError, IndexError):
            peaks[pid] = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
    return run.process.poll() is not None


def one_round(launch: Launcher, seed: int, mnist: Path) -> Round:
    yield from training(launch, mnist)
    for costs in BATCHES:
        yield from batches(launch, seed, costs)
    yield from jsonl(launch, seed)


def make_tables(results: Results) -> str:
    names = [name.capitalize() for name in FOLDERS]
    trained = [spread(results["training"][name], 2) for name in FOLDERS]
    speeds = [
        ["Training / the same loop without seeding or agreement", *trained],
        ["That bare loop / itself", spread(results["training"]["bare_again"], 2), *[""] * (len(FOLDERS) - 1)],
    ]
    for costs in BATCHES:
        *ours, split = (results[f"{costs}: {name}"]["items_per_s"] for name in [*FOLDERS, "split"])
        title = f"`predict` / a static split, {costs} batches ({median(ours[0]):.0f} a second)"
        speeds.append([title, *(ratio(speed, split) for speed in ours)])
    files = [
        [name, spread(results[name]["wall_s"], 1), spread(results[name]["megabytes"])]
        for name in (f"{count:,}: {name}" for count in ROWS for name in FOLDERS)
    ]
    head = ["Rows of JSONL", "Whole command, s", "Peak memory of all processes, MB"]
    return table(["Speed", *names], *speeds) + "\n" + table(head, *files)


BENCHMARKS = {"plain": (one_round, make_tables, 3)}
