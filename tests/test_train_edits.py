"""The loop stays right when lines are added to it: today's `fit`, and the `train` of release f72c489."""

import functools
import math
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from edited_loops import train
from harness import records
from rank_pool import on_three_ranks, sigterm
from training import assert_same_weights, checkpoint

import ddp_mnist

pytestmark = pytest.mark.slow
both_spellings = pytest.mark.parametrize("spelling", ["fit", "train"])


def saved_step(path="c"):
    return checkpoint(path)["step"] if os.path.exists(path) else None


def assert_stopped_at(result, step):
    assert result.failed and f"stopped by SIGTERM at step {step} " in result.err and saved_step() == step, result


def assert_ranks_agree(model):
    first, *others = ddp_mnist.gather(model.state_dict())
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@both_spellings
@pytest.mark.parametrize("place", ["step_start", "step_end"])
@on_three_ranks
def test_a_test_among_the_steps_changes_no_weight_and_no_epochs_loss(spelling, place):
    plain = train(spelling, to="plain")
    tested = train(spelling, **{place: "if step % 2 == 0: run.test(epoch, keep=[])"})
    assert [line for line in tested.lines if "loss" in line] == plain.lines and len(tested.lines) == 3 + 6
    assert_same_weights("c", "plain")


@both_spellings
@pytest.mark.parametrize("step", [6, 10], ids=["no save is due", "a save is due"])
@on_three_ranks
def test_after_a_sigterm_in_a_test_among_the_steps_the_test_and_the_step_finish_and_are_saved(spelling, step):
    def compute_metrics(model, batch, real=ddp_mnist.compute_metrics):
        sigterm(not model.training and os.environ.pop("NOW", None))
        return real(model, batch)

    validate = """
    if step % 2 == 0:
        run.state.setdefault("scores", []).append(run.test(epoch, keep=[])["loss"])
    seen.update(run.state)
    """
    whole = train(spelling, to="whole", step_end=validate)
    edit = {"step_start": f"if step == {step}: os.environ['NOW'] = '1'", "step_end": validate}
    assert_stopped_at(train(spelling, functions={"compute_metrics": compute_metrics}, **edit), step)
    os.environ.pop("NOW", None)
    assert checkpoint("c")["extras"]["state"]["scores"] == whole.seen["scores"][: step // 2]
    resumed = train(spelling, step_end=validate)
    assert resumed.seen == whole.seen and resumed.lines[-1] == whole.lines[-1]


WATCH_BATCHES = """
def note(model, inputs):
    if model.training:
        seen[run.step] = inputs[0].tolist()
run.model.register_forward_pre_hook(note)
"""


@both_spellings
@pytest.mark.parametrize(("place", "workers"), [("step_start", 0), ("step_start", 1), ("after_backward", 0)])
@on_three_ranks
def test_continue_changes_no_later_batch_and_skips_no_save(spelling, place, workers):
    flag, later = f"--workers={workers}", [2, 3, 5, 6, 7, 8, 9, 11, 12]
    plain = train(spelling, flag, to="plain", resumed=WATCH_BATCHES)
    saves = "seen['saved', step] = os.path.exists('c') and torch.load('c')['step']\n"
    skipped = train(spelling, flag, resumed=WATCH_BATCHES, **{place: saves + "if step in (1, 4, 10): continue"})
    assert [skipped.seen[step] for step in later] == [plain.seen[step] for step in later]
    assert (skipped.seen["saved", 5], skipped.seen["saved", 11]) == (4, 10)
    assert all("loss" in line for line in skipped.lines)


@both_spellings
@on_three_ranks
def test_steps_that_never_call_backward_agree_on_sigterm(spelling):
    assert_stopped_at(train(spelling, step_start="sigterm(step == 2)\ncontinue"), 2)


def with_loss(change):
    def compute_metrics(model, batch, real=ddp_mnist.compute_metrics):
        loss = real(model, batch)["loss"]
        return {"loss": change(loss) if model.training and os.environ.get("STEP") == "3" else loss}

    return {"functions": {"compute_metrics": compute_metrics}, "step_start": "os.environ['STEP'] = str(step)"}


@both_spellings
@on_three_ranks
def test_a_loss_that_is_not_finite_stops_the_run_only_if_it_is_trained_on(spelling):
    skipped = train(spelling, after_backward="if not loss.isfinite(): continue", **with_loss(lambda x: x * math.nan))
    assert not skipped.failed and saved_step() == 12 and math.isfinite(float(skipped.lines[0]["loss"]))
    for change in lambda x: x * math.nan, lambda x: x + math.inf:  # the second leaves the weights finite
        assert "not finite at step 4" in train(spelling, to="other", **with_loss(change)).err
        assert saved_step("other") is None


@both_spellings
@pytest.mark.parametrize("how", ["return", "break and test", "break twice"])
@on_three_ranks
def test_a_step_that_is_left_is_saved_and_a_rerun_trains_on(spelling, how):
    leave = {"step_end": "if step == 7: break", "epoch_end": "if run.step == 7: break"}
    if how == "return":
        leave = {"step_end": "if step == 7: return" + " run.step, 1" * (spelling == "train")}
    if how == "break twice":
        leave["replace"] = {"run.test(epoch": "dict(epoch=epoch"}
    left = train(spelling, **leave)
    assert records(left.out, "done")[0]["steps"] == "7" and saved_step() == 7
    assert left.sigterm_handler == signal.SIG_DFL
    whole = train(spelling, to="whole")
    assert train(spelling).lines == whole.lines[1:]
    assert_same_weights("c", "whole")


@both_spellings
@on_three_ranks
def test_after_break_the_next_steps_go_on_from_there(spelling):
    edit = {"step_end": "if step == 2: break", "epoch_start": "seen[epoch] = run.step and torch.load('c')['step']"}
    result = train(spelling, replace={"run.test(epoch": "dict(epoch=epoch"}, **edit)
    assert result.seen == {1: 0, 2: 2, 3: 8}
    train(spelling, to="whole")
    assert_same_weights("c", "whole")


@both_spellings
@pytest.mark.parametrize("change", ["run.model[0].weight.data *= 2", "run.model.half()"])
@on_three_ranks
def test_weights_that_are_changed_after_the_loop_was_left_do_not_replace_the_checkpoint(spelling, change):
    leave = {"step_end": "if step == 6: break", "epoch_end": f"if epoch == 2: {change}; break"}
    result = train(spelling, replace={"run.test(epoch": "dict(epoch=epoch"}, **leave)
    assert not result.failed and "step 6 is not saved" in result.err and saved_step() == 4


@both_spellings
@on_three_ranks
def test_a_loop_that_is_left_because_it_has_diverged_ends_well_and_keeps_the_checkpoint(spelling):
    ruin = "if step == 5: run.model[0].weight.data *= math.inf"
    leave = "if not loss.isfinite(): return" + " run.step, 1" * (spelling == "train")
    result = train(spelling, step_start=ruin, after_backward=leave)
    assert not result.failed and "not finite at step 5, which is not saved" in result.err and saved_step() == 4


@on_three_ranks
def test_a_sigterm_after_the_loop_was_left_does_not_lose_that_step():
    after_the_loop = {"run.test(epoch)": "None\n        break\n    sigterm(True)\n    time.sleep(0.1)"}
    train(step_end="if step == 3: break", replace=after_the_loop)
    assert saved_step() == 3


@on_three_ranks
def test_a_cap_on_the_steps_holds_in_a_rerun():
    cap = dict.fromkeys(["resumed", "step_end"], "if run.step >= 6: return")
    first, again = train(**cap), train(**cap)
    assert [records(result.out, "done")[0]["steps"] for result in (first, again)] == ["6", "6"]
    assert "resume step=6" in again.out and saved_step() == 6


FROZEN = "run.model[0].requires_grad_(False)"
UNFREEZE = """
if epoch >= 2 and not run.model[0].weight.requires_grad:
    run.model.requires_grad_(True)
"""


@both_spellings
@pytest.mark.parametrize("stop_at", [None, 4], ids=["at once", "in a resume"])
@on_three_ranks
def test_unfreezing_is_warned_of_once(spelling, stop_at):
    if stop_at:
        assert "warning" not in train(spelling, resumed=FROZEN, step_start=f"sigterm(step == {stop_at})").err
    (warning,) = train(spelling, resumed=FROZEN, epoch_start=UNFREEZE).err.splitlines()
    assert "DDP doesn't know of 2 unfrozen parameter(s), from model.0.weight" in warning and "DDP again" in warning


@both_spellings
@pytest.mark.parametrize("stop_at", [4, 6, 9])
@on_three_ranks
def test_unfreezing_with_a_new_ddp_gets_no_warning_and_resumes_exactly(spelling, stop_at):
    edit = {"resumed": FROZEN, "epoch_start": UNFREEZE + "    ddp = DistributedDataParallel(ddp.module)"}
    whole = train(spelling, to="whole", **edit)
    assert_ranks_agree(whole.model)
    assert_stopped_at(train(spelling, step_start=f"sigterm(step == {stop_at})", **edit), stop_at)
    assert whole.err == train(spelling, **edit).err == ""
    assert_same_weights("c", "whole")


SCHEDULE = "group['lr'] = peak * float(lr_factor(step, run.total))"
WITH_STATE = {
    "top": """
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=run.total)
    ema = seen["ema"] = torch.optim.swa_utils.AveragedModel(run.model)
    scaler = seen["scaler"] = torch.GradScaler("cpu", 2.0**22, growth_interval=3)
    """,
    "step_end": "scheduler.step(); ema.update_parameters(run.model); scaler.update()",
    "replace": {
        "run.resume(optimizer)": "run.resume(optimizer, scheduler=scheduler, ema=ema, scaler=scaler)",
        "run.backward(ddp)": "run.backward(ddp, scaler)",
        SCHEDULE: "pass",
        "optimizer.step()": "scaler.step(optimizer)",
    },
    "functions": {"compute_metrics": torch.autocast("cpu", torch.float16)(ddp_mnist.compute_metrics)},
}


@on_three_ranks
def test_a_scheduler_an_ema_and_fp16_with_a_scaler_resume_exactly():
    whole = train(to="whole", **WITH_STATE)
    assert not whole.failed and whole.seen["scaler"].get_scale() < 2**22  # some steps overflowed, and were skipped
    assert float(whole.lines[-1]["test_loss"]) < float(whole.lines[0]["test_loss"])
    for step in 3, 8:
        assert_stopped_at(train(step_start=f"sigterm(step == {step})", **WITH_STATE), step)
    resumed = train(**WITH_STATE)
    assert_same_weights("c", "whole")
    for name in "ema", "scaler":
        torch.testing.assert_close(resumed.seen[name].state_dict(), whole.seen[name].state_dict(), rtol=0, atol=0)


@on_three_ranks
def test_a_resume_names_what_the_checkpoint_lacks_has_to_spare_or_holds_in_another_shape():
    def naming(others):
        return {"replace": {"run.resume(optimizer)": f"run.resume(optimizer, {others})"}}

    assert "warning" not in train(**naming("ema=nn.Linear(1, 1)")).err
    lacking, dropped = train(**naming("teacher=nn.Linear(1, 1)")).err.splitlines()
    assert "c has no teacher, which therefore starts anew" in lacking and "not given the ema of c" in dropped
    assert "error: cannot resume ema from c" in train(**naming("ema=nn.Linear(2, 2)")).err


@on_three_ranks
def test_a_copy_that_is_made_before_the_resume_has_the_weights_of_init_from():
    first = train(to="first")
    ema = train("fit", "--init-from=first", top="seen['ema'] = copy.deepcopy(run.model)").seen["ema"]
    torch.testing.assert_close(ema.state_dict(), first.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"replace": {"run.resume(optimizer)": "pass"}}, "needs a call of run.resume"),
        ({"resumed": "run.resume(optimizer)"}, "only once"),
        ({"top": "run.resume(optimizer, best=0.5)"}, "best needs state_dict and load_state_dict"),
        ({"epoch_end": "run.backward(ddp)"}, "only in `for step in"),
        ({"epoch_end": "run.save_weights('c/weights')"}, "cannot write"),
    ],
)
@on_three_ranks
def test_a_call_that_cannot_work_stops_all_ranks_with_the_cause(edit, message):
    result = train(**edit)
    assert result.failed and message in result.err


@on_three_ranks
def test_first_batch_changes_no_step():
    train(to="plain")
    train(resumed="run.first_batch()", step_start="run.first_batch()", after_backward="run.first_batch()")
    assert_same_weights("c", "plain")


@on_three_ranks
def test_a_second_call_of_micro_batches_gives_the_same_samples_and_none_is_held():
    look = """
    first, again = ([(x[:, 0] - x[:, 1]).tolist() for x, _ in run.micro_batches()] for _ in range(2))
    assert np.allclose(first, again, atol=1e-5) and np.shape(first) == (2, 2)
    """
    watch = """
    def note(_, inputs):
        assert sum(ref() is not None for ref in seen.values()) <= 1
        seen[len(seen)] = __import__("weakref").ref(inputs[0])
    run.model.register_forward_pre_hook(note)
    """
    assert not train(step_start=look).failed
    assert len(train("fit", "--micro-batch-size=1", "--epochs=1", to="other", resumed=watch).seen) > 16


@on_three_ranks
def test_lines_before_the_epochs_test_draw_the_same_noise_in_a_resume():
    draw = {"metrics = run.test(epoch)": "seen[epoch] = torch.rand(1).item(), random.random()"}
    whole = train(to="whole", replace=draw)
    assert_stopped_at(train(step_start="sigterm(step == 8)", replace=draw), 8)
    assert train(replace=draw).seen[2] == whole.seen[2]


@on_three_ranks
def test_save_weights_writes_the_plain_state_dict():
    result = train(epoch_end="run.save_weights('new folder/weights')")
    torch.testing.assert_close(checkpoint("new folder/weights"), result.model.state_dict(), rtol=0, atol=0)
    assert [path.name for path in Path("new folder").iterdir()] == ["weights"]


@on_three_ranks
def test_a_sampler_of_ones_own_goes_through_shards_and_resumes_exactly():
    def shards(size, steps, job, args):
        for step in steps:
            batch = np.random.RandomState([args.seed, step]).choice([0, 1], args.batch_size, p=[0.2, 0.8])
            yield batch[job.rank :: job.world_size].tolist()

    edit = {"functions": {"shards": shards}, "resumed": WATCH_BATCHES}
    whole = train(to="whole", **edit)
    assert len({round(row[0] - row[1], 3) for batch in whole.seen.values() for row in batch}) == 2
    assert_stopped_at(train(step_start="sigterm(step == 5)", **edit), 5)
    train(**edit)
    assert_same_weights("c", "whole")


@pytest.mark.parametrize(
    ("signature", "gets"),
    [
        ("lambda args: args", "flags"),
        ("lambda args=None: args", "flags"),
        ("lambda args=argparse.Namespace(lr=1, classes=2): args", "flags"),
        ("lambda args=type('Config', (), {'classes': 2, 'lr': 1})(): args.classes", 2),
        ("lambda args=argparse.Namespace(classes=2): vars(args)", {"classes": 2}),
        ("lambda args={'classes': 2}: args", {"classes": 2}),
        ("partial(lambda args: args, args={'classes': 2})", {"classes": 2}),
        ("partial(lambda args: vars(args), args=argparse.Namespace(lr=2))", {"lr": 2}),
        ("lambda **args: args", {}),
    ],
)
@on_three_ranks
def test_build_model_gets_the_flags_unless_its_args_has_a_value_of_its_own(signature, gets):
    take_args, got = eval(signature, vars(ddp_mnist)), []

    @functools.wraps(take_args)
    def build_model(**keywords):
        got.append(take_args(**keywords))
        return torch.nn.Linear(6, 2)

    if isinstance(take_args, functools.partial):
        build_model = functools.partial(build_model, **take_args.keywords)
    assert not train("fit", "--epochs=1", functions={"build_model": build_model}).failed
    assert got[0].batch_size == 12 if gets == "flags" else got == [gets]
