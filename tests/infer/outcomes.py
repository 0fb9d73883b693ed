"""What a run of the `task` fixture has left."""

import json
from pathlib import Path


def outputs(folder="out"):
    return {path.stem: json.loads(path.read_text()) for path in Path(folder).glob("[!.]*.json")}


def times(factor, count=4):
    """The outputs of a model that multiplies `numbers()`."""
    return {f"n{i}": [(i + 1.0) * factor] for i in range(count)}


def counts(run):
    return int(run.succeeds().done["written"]), int(run.done["skipped"])


def failures(run):
    """Those of the Stop that ended it, each name with its cause."""
    stop_counts, causes = json.loads(run.refuses("have no output").out.rpartition("STOP")[2])
    assert stop_counts["failed"] == len(causes)
    return causes


def snapshot(folder="out"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
