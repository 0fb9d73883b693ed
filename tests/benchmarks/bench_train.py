"""ddp_mnist.py against a bare, tuned DDP loop, a tuned Accelerate and an untuned loop."""

import shutil
from pathlib import Path

from harness import TRAIN, Launcher, records
from measuring import ENV, PROGRAMS, Results, Round, ranks, spread, table

PEERS = {"bare": "a bare, tuned loop", "accelerate": "Accelerate, tuned", "untuned": "an untuned loop"}


def one_round(launch: Launcher, seed: int, mnist: Path) -> Round:
    shutil.copytree(mnist / "MNIST/raw", launch.folder / "data/MNIST/raw")
    done = launch.torchrun(ranks(2), TRAIN, "--dataset=mnist", f"--seed={seed}").succeeds().done
    yield "whole", {key: float(done[key]) for key in ("samples_per_s", "test_accuracy")}
    run = launch.torchrun(ranks(2), PROGRAMS / "train_against_bare_loop.py", env=ENV)
    yield "in turns", {key: float(value) for key, value in records(run.succeeds().out, "ratios")[0].items()}


def make_tables(results: Results) -> str:
    return table(
        ["Figure", "Measured"],
        ["Samples a second", spread(results["whole"]["samples_per_s"])],
        ["Test accuracy, with a new seed in each round", spread(results["whole"]["test_accuracy"], 4)],
        *([f"Ours / {name}", spread(results["in turns"][key], 2)] for key, name in PEERS.items()),
        ["The bare loop / itself", spread(results["in turns"]["noise"], 2)],
    )


BENCHMARKS = {"train": (one_round, make_tables, 3)}
