"""A user's own flags, and their lines in the loop, get the right values wherever the run is interrupted."""

import pytest
from harness import TRAIN, edited_copy, records
from training import OWN_FIT, SYNTHETIC, assert_same_weights, at_step

import ddp_mnist

pytestmark = pytest.mark.slow

# Four steps an epoch. $FAULT names a place, a step and a signal, which rank 1 then sends to itself.
SMALL = """
    build_model = lambda: nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(784, 10))

    def fault(place, step):
        where, _, signame = os.environ.get("FAULT", "").rpartition(" ")
        if where == f"{place} {step}" and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.Signals[signame])

    def compute_metrics(model, batch, real=compute_metrics):
        if not model.training:
            fault("test", torch.load("c")["step"])
        return real(model, batch)
"""
HISTORY = """
    def in_a_step(run, loss):
        fault("step", run.step)

    def at_an_epochs_end(run, metrics):
        run.state.setdefault("losses", []).append(np.float64(metrics["loss"]))
        fault("end", run.step)
        emit("history", losses=",".join(map(str, run.state["losses"])))
"""
ARGS = [SYNTHETIC, "--device=cpu", "--batch-size=640", "--epochs=3", "--checkpoint=c", "--checkpoint-every=2"]


def test_the_lines_at_an_epochs_end_count_once_for_every_epoch_wherever_a_signal_falls(launch, tmp_path):
    script = edited_copy(TRAIN, tmp_path, SMALL, OWN_FIT, HISTORY)
    whole, _ = [run.succeeds() for run in launch.ranks(2, script, *ARGS)]
    (tmp_path / "c").rename(tmp_path / "whole")
    out = ""
    for fault in "step 3 SIGTERM", "end 4 SIGKILL", "step 7 SIGKILL", "test 8 SIGTERM", "test 12 SIGKILL":
        out += [run.fails() for run in launch.ranks(2, script, *ARGS, env={"FAULT": fault})][0].out  # noqa: RUF015
    first, second = [run.succeeds() for run in launch.ranks(2, script, *ARGS)]
    assert [line["step"] for line in records(out + first.out, "resume")] == ["4", "4", "6", "8", "12"]
    for run in first, second:
        assert records(run.out, "history") == records(whole.out, "history")[-1:]
    assert {line["epoch"]: line for line in records(out + first.out, "epoch=")} == {
        line["epoch"]: line for line in records(whole.out, "epoch=")
    }
    assert_same_weights(tmp_path / "c", tmp_path / "whole")


def test_own_flags_reach_build_model_and_break_stops_early_at_the_same_place_in_a_rerun(launch, tmp_path):
    edit = """
    FLAGS.add_argument("--width", type=int, required=True)

    def build_model(*, args):
        emit("built", width=args.width)
        return nn.Sequential(nn.Flatten(), nn.Linear(784, args.width))

    def at_an_epochs_end(run, metrics):
        run.state["epochs"] = run.state.get("epochs", 0) + 1
        return run.state["epochs"] == 2
    """
    script = edited_copy(TRAIN, tmp_path, OWN_FIT, edit)
    first, again = [launch.spawn(2, script, *ARGS, "--width=11", "--workers=1").succeeds() for _ in range(2)]
    assert records(first.out, "built") == [{"width": "11"}] * 2
    assert first.done["steps"] == "8" and again.done == first.done | {"samples_per_s": "0"}


def test_an_exception_on_one_rank_ends_the_job_at_once_and_saves_nothing(launch, tmp_path):
    script = edited_copy(TRAIN, tmp_path, at_step(3, 1, "raise ValueError('a bug')"))
    first, second = launch.ranks(2, script, SYNTHETIC, "--device=cpu", "--checkpoint=c")
    second.fails("a bug", within=60)
    first.fails(within=10)
    assert not (tmp_path / "c").exists()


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
