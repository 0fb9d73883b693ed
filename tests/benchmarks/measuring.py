"""What the benchmarks share: clocks, and the cells of their tables."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import torch
from harness import ROOT, Run

PROGRAMS = Path(__file__).parent / "programs"
ENV = {"PYTHONPATH": ROOT}
GPUS = torch.cuda.device_count()
Round = Iterator[tuple[str, dict[str, float]]]  # every contender once, each with its measurements
Results = dict[str, dict[str, list[float]]]  # contender -> quantity -> one value per round


def ranks(wanted: int) -> int:
    return min(wanted, GPUS or wanted)


def in_turn(names: list[str], seed: int) -> list[str]:
    """A different contender goes first in each round, and none pays for flushing the files that were just made."""
    os.sync()
    return names[seed % len(names) :] + names[: seed % len(names)]


def seconds(start: Callable[[], Run]) -> float:
    os.sync()  # or it pays for flushing the files of the command before it
    began = time.monotonic()
    start().succeeds()
    return time.monotonic() - began


def on_one_clock(start: Callable[[int], Run], few: int, many: int) -> dict[str, float]:
    """The whole command for many inputs, less the whole command for next to none."""
    startup, whole = (seconds(partial(start, count)) for count in (few, many))
    return {"items_per_s": (many - few) / (whole - startup), "startup_s": startup}


def spread(values: list[float], digits: int = 0) -> str:
    if not values:
        return ""
    low, middle, high = (f"{value:,.{digits}f}" for value in (min(values), median(values), max(values)))
    return middle if low == high else f"{middle} ({low} to {high})"


def ratio(ours: list[float], theirs: list[float]) -> str:
    """Of figures from the same round, so that drift in the machine's speed cancels."""
    return spread([one / other for one, other in zip(ours, theirs, strict=False)], 2) if ours else ""


def table(*rows: list[str]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])
