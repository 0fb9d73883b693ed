"""ddp_mnist.py against the loops that people write, Accelerate, Lightning and its own last release."""

import subprocess
import time
from pathlib import Path

from harness import ROOT, TRAIN, Launcher, records
from measuring import ENV, PROGRAMS, Results, Round, in_turn, ranks, ratio, spread, table, unpack_mnist

RELEASE = "8d8bfaa"
OURS, RELEASED = "ddp_mnist.py", "the last release"
PEERS = {
    "a tutorial's loop, with per-image transforms": ["tutorial", "data"],
    "that loop, with its images in a tensor": ["tutorial", "data", "tensors"],
    "Lightning, tuned": ["lightning", "data", "tuned"],
}


def one_round(launch: Launcher, seed: int, mnist: Path) -> Round:
    unpack_mnist(launch, mnist)
    (release := launch.folder / "release").mkdir()
    text = subprocess.check_output(["git", "show", f"{RELEASE}:{TRAIN.name}"], cwd=ROOT, timeout=60)
    (release / TRAIN.name).write_bytes(text)
    folders = {OURS: ROOT, RELEASED: release}
    for name in in_turn([*folders, *PEERS], seed):
        if name in PEERS:
            command = [PROGRAMS / "train_peers.py", *PEERS[name]]
        else:
            command = [folders[name] / TRAIN.name, "--dataset=mnist", f"--seed={seed}"]
        began = time.monotonic()
        (done,) = records(launch.torchrun(ranks(2), *command, env=ENV).succeeds().out, "done")
        measured = {key: float(done[key]) for key in ("samples_per_s", "test_accuracy") if key in done}
        yield name, measured | {"wall_s": time.monotonic() - began}
    for name in in_turn(list(folders), seed):
        run = launch.torchrun(ranks(2), PROGRAMS / "train_against_bare_loop.py", env={"PYTHONPATH": folders[name]})
        yield name, {key: float(value) for key, value in records(run.succeeds().out, "ratios")[0].items()}
        if seed == 0:
            runs = launch.ranks(ranks(2), folders[name] / TRAIN.name, "--dataset=mnist", "--epochs=3")
            runs[0].until(lambda runs=runs: "epoch=2 " in runs[0].out)
            statuses = [Path(f"/proc/{run.pid}/status").read_text() for run in runs]
            yield name, {"megabytes": max(int(text.split("VmHWM:")[1].split()[0]) for text in statuses) / 1024}
            runs[0].succeeds()


def make_tables(results: Results) -> str:
    ours = results[OURS]
    whole_runs = [
        [
            name,
            spread(theirs["samples_per_s"]),
            ratio(ours["samples_per_s"], theirs["samples_per_s"]),
            spread(theirs["wall_s"], 1),
        ]
        for name, theirs in results.items()
    ]
    in_turns = [
        [
            name,
            *(spread(results[name][key], 2) for key in ("bare", "accelerate", "noise")),
            spread(results[name]["megabytes"]),
        ]
        for name in (OURS, RELEASED)
    ]
    accuracies = ", ".join(f"{value:.2%}" for value in ours["test_accuracy"])
    return (
        table(["Whole runs", "Samples/s", "Ours / this", "Whole command, s"], *whole_runs)
        + "\n"
        + table(["In turns", "/ the bare loop", "/ Accelerate, tuned", "The bare loop / itself", "Peak MB"], *in_turns)
        + f"\nTest accuracy, by seed from 0: {accuracies}.\n"
    )


BENCHMARKS = {"train": (one_round, make_tables, 3)}
