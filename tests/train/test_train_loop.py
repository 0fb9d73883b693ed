"""A user's own flags, and their lines in the loop, get the right values wherever the run is interrupted."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from edited_loops import BREAK, SCRIPTS, at, attempt, saved_step, see, train
from harness import records
from training import SYNTHETIC, assert_same_weights

import ddp_mnist


def test_the_lines_at_an_epochs_end_count_once_for_every_epoch_wherever_a_signal_falls():
    def run(fault=None, to="c"):
        def reach(place, step):
            if fault and fault[:2] == (place, step) and torch.distributed.get_rank() == 1:
                os.kill(os.getpid(), fault[2])

        def compute_metrics(model, batch):
            if not model.training:
                reach("test", saved_step())
            return SCRIPTS.compute_metrics(model, batch)

        def test(now):
            now.run.state.setdefault("losses", []).append(np.float64(now.run.test(now.epoch)["loss"]))
            reach("end", now.run.step)
            now.seen.update(now.run.state)

        lines = {"test": test, "step_end": lambda now: reach("step", now.run.step)}
        return attempt("--checkpoint-every=2", ranks=2, to=to, compute_metrics=compute_metrics, **lines)

    term, kill = signal.SIGTERM, signal.SIGKILL
    faults = [("step", 3, term), ("end", 4, kill), ("step", 7, kill), ("test", 8, term), ("test", 12, kill)]
    whole, runs = run(to="whole"), [*(run(fault).fails() for fault in faults), run()]
    assert [records(run.out, "resume")[0]["step"] for run in runs[1:]] == ["4", "4", "6", "8", "12"]
    assert runs[-1].by_rank == whole.by_rank and len(whole.seen["losses"]) == 3
    assert list({line["epoch"]: line for run in runs for line in run.lines}.values()) == whole.lines
    assert_same_weights("c", "whole")


def test_own_flags_reach_build_model_and_break_stops_early_at_the_same_place_in_a_rerun():
    def epoch_end(now):
        now.run.state["epochs"] = now.run.state.get("epochs", 0) + 1
        return now.run.state["epochs"] == 2 and BREAK

    task = dict(
        setup=lambda: ddp_mnist.FLAGS.add_argument("--width", type=int, required=True),
        build_model=lambda args: see("width", args.width) or torch.nn.Linear(6, args.width),
    )
    first, again = (train("--width=11", "--workers=1", ranks=2, epoch_end=epoch_end, **task) for _ in range(2))
    assert first.by_rank == [{"width": [11]}] * 2
    assert first.done["steps"] == "8" and again.done == first.done | {"samples_per_s": "0"}


def test_an_exception_on_one_rank_ends_the_job_at_once_and_saves_nothing():
    attempt("--timeout=1000", ranks=2, step_end=at([3], lambda now: 1 / (now.run.job.rank - 1))).fails("by zero")
    assert not Path("c").exists()


@pytest.mark.slow
def test_spawned_ranks_use_every_function_that_main_is_given(launch):
    program = """
    import functools, ddp_mnist

    NAMES = "build_model load_datasets collate compute_metrics build_optimizer lr_factor fit shards worker".split()
    THE_SCRIPTS = {name: getattr(ddp_mnist, name) for name in NAMES}

    def noted(name, *arguments):
        ddp_mnist.emit("called", name=name)
        return THE_SCRIPTS[name](*arguments)

    if __name__ == "__main__":
        ddp_mnist.main(**{name: functools.partial(noted, name) for name in NAMES})
    """
    run = launch.program(program, SYNTHETIC, "--device=cpu", "--nprocs=1").succeeds()
    assert len({line["name"] for line in records(run.out, "called")}) == 9 and run.done["steps"] == "20"


def test_main_refuses_a_misspelt_name_and_a_function_that_cannot_reach_the_ranks(monkeypatch):
    monkeypatch.setattr("sys.argv", ["program", "--device=cpu"])
    with pytest.raises(TypeError, match=r"no load_dataset\. It takes.*load_datasets"):
        ddp_mnist.main(load_dataset=print)
    with pytest.raises(SystemExit, match="top level, no lambdas"):
        ddp_mnist.main(collate=lambda batch: batch)
