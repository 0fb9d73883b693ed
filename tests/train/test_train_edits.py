"""What single edits of the loop do, on three ranks. test_train_random_loops.py holds their mixtures to a resume."""

import copy
import functools
import math
import random
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from edited_loops import (
    BREAK,
    CONTINUE,
    RETURN,
    SCRIPTS,
    assert_stopped_at,
    at,
    attempt,
    interrupt,
    nothing,
    saved_step,
    sigterm,
    sigterm_at,
    train,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm
from training import assert_same_weights, checkpoint

import ddp_mnist

pytestmark = pytest.mark.slow


def test_the_loop_of_these_tests_is_the_scripts_own():
    assert train(top=nothing).lines == train(to="script").lines
    assert_same_weights("c", "script")


def test_a_test_among_the_steps_changes_no_weight_and_no_epochs_loss():
    def test(now):
        now.run.test(now.epoch)

    plain = train(to="plain")
    tested = train(step_start=at([1, 4, 6], test), step_end=at([2, 8, 10], test))
    assert [line for line in tested.lines if "loss" in line] == plain.lines and len(tested.lines) == 3 + 6
    assert_same_weights("c", "plain")


@pytest.mark.parametrize("step", [6, 10], ids=["no save is due", "a save is due"])
def test_after_a_sigterm_in_a_test_among_the_steps_the_test_and_the_step_finish_and_are_saved(step):
    def compute_metrics(model, batch):
        if not model.training and due and due.pop():
            sigterm()
        return SCRIPTS.compute_metrics(model, batch)

    def validate(now):
        if now.run.step % 2 == 0:
            now.run.state.setdefault("scores", []).append(now.run.test(now.epoch)["loss"])
        now.seen.update(now.run.state)

    whole, due = train(to="whole", step_end=validate), []
    lines = {"step_start": at([step], lambda _: due.append(True)), "step_end": validate}
    assert_stopped_at(attempt(compute_metrics=compute_metrics, **lines), step)
    assert checkpoint("c")["extras"]["state"]["scores"] == whole.seen["scores"][: step // 2]
    resumed = train(step_end=validate)
    assert resumed.seen == whole.seen and resumed.lines[-1] == whole.lines[-1]


def test_a_test_takes_another_model_and_another_data_set():
    def test_both(now):
        now.seen["ema"] = copy.deepcopy(now.run.model)
        now.seen["ema"][0].weight.data *= 3
        now.seen["metrics"] = now.run.test(now.epoch, model=now.seen["ema"], dataset=samples)

    samples = [(torch.full([6], index / 7), index % 2) for index in range(7)]
    plain, result = train(to="plain"), train(epoch_end=test_both)
    assert result.seen["ema"].training and result.lines[::2] == plain.lines
    expected = ddp_mnist.compute_metrics(result.seen["ema"].eval(), torch.utils.data.default_collate(samples))
    assert result.seen["metrics"] == pytest.approx({key: x.double().mean().item() for key, x in expected.items()})
    assert [run.done["test_samples"] for run in (plain, result)] == ["48", "7"]


def watch_batches(now):
    def note(model, inputs):
        if model.training:
            now.seen[now.run.step] = inputs[0].tolist()

    now.run.model.register_forward_pre_hook(note)


@pytest.mark.parametrize(("place", "workers"), [("step_start", 1), ("after_backward", 0)])
def test_continue_changes_no_later_batch_and_skips_no_save(place, workers):
    def skip(now):
        now.seen["saved", now.run.step] = saved_step()
        return now.run.step in (1, 4, 10) and CONTINUE

    flag, later = f"--workers={workers}", [2, 3, 5, 6, 7, 8, 9, 11, 12]
    plain = train(flag, to="plain", resumed=watch_batches)
    skipped = train(flag, resumed=watch_batches, **{place: skip})
    assert [skipped.seen[step] for step in later] == [plain.seen[step] for step in later]
    assert (skipped.seen["saved", 5], skipped.seen["saved", 11]) == (4, 10)
    assert all("loss" in line for line in skipped.lines)


def test_steps_that_never_call_backward_agree_on_sigterm():
    assert_stopped_at(attempt(step_start=sigterm_at(2), backward=lambda _: CONTINUE), 2)


def with_loss_at_step_3(change):
    def compute_metrics(model, batch):
        loss = SCRIPTS.compute_metrics(model, batch)["loss"]
        return {"loss": change(loss) if model.training and steps[-1] == 3 else loss}

    steps = []
    return {"compute_metrics": compute_metrics, "step_start": lambda now: steps.append(now.run.step)}


def unless_finite(jump):
    return lambda now: not now.loss.isfinite() and jump


def test_a_loss_that_is_not_finite_stops_the_run_only_if_it_is_trained_on():
    skipped = train(after_backward=unless_finite(CONTINUE), **with_loss_at_step_3(lambda x: x * math.nan))
    assert saved_step() == 12 and math.isfinite(float(skipped.lines[0]["loss"]))
    for change in lambda x: x * math.nan, lambda x: x + math.inf:  # the second leaves the weights finite
        attempt(to="other", **with_loss_at_step_3(change)).refuses("not finite at step 4")
        assert saved_step("other") is None


@pytest.mark.parametrize("how", ["return", "break and test", "break twice"])
def test_a_step_that_is_left_is_saved_and_a_rerun_trains_on(how):
    leave = {"step_end": at([7], RETURN if how == "return" else BREAK), "epoch_end": at([7], BREAK)}
    left = train(**leave, **{"test": nothing} if how == "break twice" else {})
    assert left.done["steps"] == "7" and saved_step() == 7
    assert left.sigterm_is_default
    whole = train(to="whole")
    assert train().lines == whole.lines[1:]
    assert_same_weights("c", "whole")


def look_on_rank_1(now):
    if now.run.job.rank == 1:
        next(now.run.micro_batches())
    return RETURN


def step_the_optimizer(now):
    now.optimizer.step()
    return RETURN


@pytest.mark.parametrize(
    ("place", "action", "saved"),
    [
        ("step_start", RETURN, 6),
        ("step_start", look_on_rank_1, 7),
        ("step_start", step_the_optimizer, 7),
        ("after_backward", RETURN, 7),
    ],
)
def test_a_step_that_is_left_early_is_saved_only_if_it_counts_as_done(place, action, saved):
    result = train(**{place: at([7], action)})
    assert result.done["steps"] == "7" and saved_step() == saved and result.err == ""


@pytest.mark.parametrize("cap", [3, 4])
def test_a_break_at_the_top_of_every_later_step_keeps_the_last_step_that_was_trained(cap):
    def count_epochs(now):
        now.run.state["epochs"] = now.run.state.get("epochs", 0) + 1

    for _ in range(2):
        train(step_start=at(range(cap + 1, 99), BREAK), epoch_end=count_epochs)
        assert saved_step() == cap and checkpoint("c")["extras"]["state"] == {}
    assert train(top=nothing).lines == train(to="whole").lines
    assert_same_weights("c", "whole")


def test_without_a_checkpoint_leaving_a_step_waits_for_no_rank():
    def leave(now):
        torch.distributed.all_gather_object = torch.distributed.all_to_all_single = None
        return RETURN

    for place in "step_start", "step_end":
        result = train(to=None, **{place: at([3], leave)})
        assert result.done["steps"] == "3"


def test_after_break_the_next_steps_go_on_from_there():
    def note(now):
        now.seen[now.epoch] = saved_step()

    assert train(step_end=at([2], BREAK), epoch_start=note, test=nothing).seen == {1: None, 2: 2, 3: 8}
    train(to="whole")
    assert_same_weights("c", "whole")


@pytest.mark.parametrize("change", ["one value", "cast"])
def test_weights_that_are_changed_after_the_loop_was_left_do_not_replace_the_checkpoint(change):
    def alter(now):
        now.run.model.half() if change == "cast" else now.run.model[0].weight.data[0, 1].add_(1)
        return BREAK

    result = train(step_end=at([6], BREAK), test=at([6], alter))
    assert "step 6 is not saved" in result.err and saved_step() == 4


def test_a_loop_that_is_left_because_it_has_diverged_ends_well_and_keeps_the_checkpoint():
    ruin = at([5], lambda now: now.run.model[0].weight.data.mul_(math.inf))
    result = train(step_start=ruin, after_backward=unless_finite(RETURN))
    assert saved_step() == 4
    assert "not finite at step 5: it is not saved" in result.err


def test_a_sigterm_after_the_loop_was_left_does_not_lose_that_step():
    def fit(run):
        run.resume(optimizer := torch.optim.SGD(run.model.parameters()))
        for epoch in run.epochs():
            for _ in run.steps(epoch):
                optimizer.step()
                break
            break
        sigterm()
        time.sleep(0.1)

    assert_stopped_at(attempt(fit=fit), 1)


def test_a_cap_on_the_steps_holds_in_a_rerun():
    cap = dict.fromkeys(["resumed", "step_end"], at(range(6, 99), RETURN))
    first, again = train(**cap), train(**cap)
    assert [result.done["steps"] for result in (first, again)] == ["6", "6"]
    assert "resume step=6" in again.out and saved_step() == 6


def freeze(now):
    now.run.model[0].requires_grad_(False)


def unfreeze(now, wrap=False):
    if now.epoch >= 2 and not now.run.model[0].weight.requires_grad:
        now.run.model.requires_grad_(True)
        now.ddp = DistributedDataParallel(now.ddp.module) if wrap else now.ddp


def test_unfreezing_without_a_new_ddp_stops_unless_there_is_one_rank():
    attempt(resumed=freeze, epoch_start=unfreeze).refuses("the ranks' weights differ at step 8", "DDP again")
    assert saved_step() == 4
    assert train(ranks=1, resumed=freeze, epoch_start=unfreeze).err == ""


def test_rounding_that_differs_between_the_ranks_is_no_drift():
    def round_differently(now):
        for weight in now.run.model.parameters():
            weight.data *= 1 + now.run.job.rank * torch.finfo(weight.dtype).eps

    assert train(step_end=round_differently).err == ""


def test_unfreezing_with_a_new_ddp_resumes_exactly():
    lines = {"resumed": freeze, "epoch_start": functools.partial(unfreeze, wrap=True)}
    whole = train(to="whole", **lines)
    for step in 4, 6, 9:
        interrupt(step, **lines)
    assert whole.err == train(**lines).err == ""
    assert_same_weights("c", "whole")


def make_state(now):
    now.others["scheduler"] = torch.optim.lr_scheduler.OneCycleLR(now.optimizer, 0.01, total_steps=now.run.total)
    now.others["ema"] = torch.optim.swa_utils.AveragedModel(now.run.model)
    now.others["scaler"] = torch.GradScaler("cpu", 2.0**22, growth_interval=3)


def update_state(now):
    now.others["scaler"].unscale_(now.optimizer)
    nn.utils.clip_grad_norm_(now.run.model.parameters(), 1)
    now.others["scaler"].step(now.optimizer)
    now.others["scaler"].update()
    now.others["scheduler"].step()
    now.others["ema"].update_parameters(now.run.model)
    now.seen.update(ema=now.others["ema"].state_dict(), scaler=now.others["scaler"].state_dict())


def in_fp16(model, batch):
    with torch.autocast("cpu", torch.float16):
        return SCRIPTS.compute_metrics(model, (batch[0] * getattr(model, "factor", 1), batch[1]))


def test_a_scheduler_an_ema_and_fp16_with_a_scaler_resume_exactly():
    lines = {"top": make_state, "update": update_state, "compute_metrics": in_fp16}
    whole = train(to="whole", **lines)
    assert whole.seen["scaler"]["scale"] < 2**22  # some steps overflowed, and were skipped
    assert float(whole.lines[-1]["test_loss"]) < float(whole.lines[0]["test_loss"])
    for step in 3, 8:
        interrupt(step, **lines)
    resumed = train(**lines)
    assert_same_weights("c", "whole")
    torch.testing.assert_close(resumed.seen, whole.seen, rtol=0, atol=0)


def overflowing_from(step):
    def top(now):
        now.others["scaler"] = torch.GradScaler("cpu", 16)

    def update(now):
        now.others["scaler"].step(now.optimizer)
        now.others["scaler"].update()

    scale_up = at(range(step, 999), lambda now: setattr(now.run.model, "factor", 1e9))
    return dict(top=top, step_start=scale_up, update=update, compute_metrics=in_fp16, ranks=2)


def test_a_run_whose_steps_all_overflow_is_never_done_and_a_long_one_stops_soon():
    for _ in range(2):
        attempt(**overflowing_from(1)).refuses("the last 12 steps all overflowed")
    attempt("--epochs=99", to="long", **overflowing_from(9)).refuses("the last 52 steps all overflowed")


def test_nan_in_batchnorm_replaces_no_checkpoint():
    def build_model():
        return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))

    attempt(build_model=build_model, **overflowing_from(6)).refuses("not finite at step 8")
    assert saved_step() == 4


def naming(**others):
    return {"top": lambda now: now.others.update(others)}


def test_a_resume_names_what_the_checkpoint_lacks_has_to_spare_or_holds_in_another_shape():
    train(**naming(ema=nn.Linear(1, 1)))
    attempt(**naming(ema=nn.Linear(2, 2))).refuses("cannot resume from c", "size mismatch")
    attempt(**naming(teacher=nn.Linear(1, 1))).refuses("['ema'] in the checkpoint, but ['teacher'] now", "--force")
    train("--force", **naming(teacher=nn.Linear(1, 1)))
    assert list(checkpoint("c")["extras"]["others"]) == ["teacher"]


def test_a_copy_that_is_made_before_the_resume_has_the_weights_of_init_from():
    train(to="first")
    ema = train("--init-from=first", top=lambda now: now.seen.update(copy.deepcopy(now.run.model).state_dict())).seen
    torch.testing.assert_close(ema, checkpoint("first")["model"], rtol=0, atol=0)


MISTAKES = {
    "needs a call of run.resume": {"resume": nothing},
    "only once": {"resumed": lambda now: now.run.resume(now.optimizer)},
    "best needs state_dict and load_state_dict": naming(best=0.5),
    "only in `for step in": {"epoch_end": lambda now: now.run.backward(now.ddp)},
    "cannot write": {"epoch_end": lambda now: now.run.save_weights("c/weights")},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_call_that_cannot_work_stops_all_ranks_with_the_cause(message):
    attempt(**MISTAKES[message]).refuses(message)


def test_first_batch_changes_no_step():
    train(to="plain")
    train(**dict.fromkeys(["resumed", "step_start", "after_backward"], lambda now: now.run.first_batch()))
    assert_same_weights("c", "plain")


def test_a_second_call_of_micro_batches_gives_the_same_samples_and_none_is_held():
    def look(now):
        first, again = ([(x[:, 0] - x[:, 1]).tolist() for x, _ in now.run.micro_batches()] for _ in range(2))
        assert np.allclose(first, again, atol=1e-5) and np.shape(first) == (2, 2)

    def note(_, inputs):
        assert sum(ref() is not None for ref in refs) <= 1
        refs.append(weakref.ref(inputs[0]))

    refs = []
    train(step_start=look)
    watch = dict(resumed=lambda now: now.run.model.register_forward_pre_hook(note))
    count = dict(epoch_end=lambda now: now.seen.update(batches=len(refs)))
    assert train("--micro-batch-size=1", to=None, **watch, **count).seen["batches"] > 48


def test_an_epochs_first_and_last_lines_draw_the_same_in_a_resume_and_differ_by_rank():
    def draw(place):
        return lambda now: now.seen.update({(place, now.epoch): (torch.rand(1).item(), random.random())})

    lines = {"epoch_start": draw("first"), "test": draw("last")}
    whole = train(to="whole", **lines)
    assert len({noise for seen in whole.by_rank for noise in seen.values()}) == 3 * 6
    interrupt(8, **lines)
    assert train(**lines).seen == {key: noise for key, noise in whole.seen.items() if key[1] >= 2}


def test_loader_workers_draw_new_noise_for_every_batch_and_the_same_on_any_number_of_them():
    def read_twice(now):
        batches = [*now.run.micro_batches(), *now.run.micro_batches()]
        now.seen[now.run.step] = [inputs[0, 0].item() for inputs, _ in batches]

    def zeros(now):
        now.samples[:] = [(torch.zeros(6), 0)] * 48

    one, two = (train(f"--workers={n}", to=None, top=zeros, step_start=at([1, 5], read_twice)) for n in (0, 2))
    assert (one.seen, one.lines) == (two.seen, two.lines)
    assert len({noise for seen in one.by_rank for step in seen.values() for noise in step}) == 3 * 2 * 4


def test_save_weights_writes_the_plain_state_dict():
    train(epoch_end=lambda now: now.run.save_weights("new folder/weights"))
    torch.testing.assert_close(checkpoint("new folder/weights"), checkpoint("c")["model"], rtol=0, atol=0)
    assert [path.name for path in Path("new folder").iterdir()] == ["weights"]


def test_save_weights_takes_another_model_as_a_test_does():
    train(ranks=2, epoch_end=lambda now: now.run.save_weights("weights", model=nn.Linear(1, 1)))
    assert list(checkpoint("weights")) == ["weight", "bias"]


def test_a_sampler_of_ones_own_goes_through_shards_and_resumes_exactly():
    def shards(size, steps, job, args):
        for step in steps:
            batch = np.random.RandomState([args.seed, step]).choice([0, 1], args.batch_size, p=[0.2, 0.8])
            yield batch[job.rank :: job.world_size].tolist()

    lines = {"shards": shards, "resumed": watch_batches}
    whole = train(to="whole", **lines)
    assert len({round(row[0] - row[1], 3) for batch in whole.seen.values() for row in batch}) == 2
    interrupt(5, **lines)
    train(**lines)
    assert_same_weights("c", "whole")


@pytest.mark.parametrize("variant", ["plain", "held by tqdm", "scheduled before the test", "no test"])
def test_epochs_that_break_shortens_resume_exactly(variant):
    def step_end(now):
        now.run.state["taken"] = now.run.state.get("taken", 0) + 1
        return now.run.state["taken"] % 3 == 0 and BREAK

    def end(now):
        now.run.state["ends"] = now.seen["ends"] = [*now.run.state.get("ends", []), now.run.step]
        now.optimizer.param_groups[0]["weight_decay"] += 0.1
        now.run.state["noise"] = now.seen["noise"] = now.run.state.get("noise", 0) + random.random()

    def held(now):
        now.bar = tqdm(now.run.steps(now.epoch), disable=True)
        return now.bar

    lines = {"ranks": 2, "step_end": step_end, "epoch_end": end} | {
        "plain": {},
        "held by tqdm": {"steps": held},
        "scheduled before the test": {"test": end, "epoch_end": lambda now: now.run.test(now.epoch)},
        "no test": {"test": nothing},
    }[variant]
    whole = train(to="whole", **lines)
    for step in 3, 5, 6:
        interrupt(step, **lines)
    assert train(**lines).seen == whole.seen and whole.seen["ends"] == [3, 6, 9]
    assert train(**lines).done["steps"] == "9"
    assert_same_weights("c", "whole")


def test_each_rank_gets_its_own_state_back_and_what_is_alike_is_stored_once():
    def top(now):
        now.others["bank"] = nn.Sequential(nn.Linear(1000, 1000), nn.BatchNorm1d(1))

    def step_end(now):
        now.run.state["sum"] = now.run.state.get("sum", 0) + now.run.job.rank + 1
        now.others["bank"][1].running_mean += now.run.job.rank + 1
        now.seen.update(now.run.state, mean=now.others["bank"][1].running_mean.item())

    lines = {"top": top, "step_end": step_end}
    interrupt(6, **lines)
    before = Path("c").read_bytes()
    assert 4e6 < len(before) < 5e6
    attempt(ranks=2, **lines).refuses("each of 3 ranks saved a state of its own", "--force")
    assert train(**lines).by_rank == [{"sum": total, "mean": total} for total in (12, 24, 36)]
    Path("c").write_bytes(before)
    assert [seen["sum"] for seen in train("--force", ranks=2, **lines).by_rank] == [6 + 6, 6 + 12]


def test_stop_on_one_rank_alone_is_still_printed():
    def give_up(now):
        if now.run.job.rank == 1:
            raise ddp_mnist.Stop("rank 1 has had enough")

    attempt(ranks=2, step_end=at([2], give_up)).fails("error: rank 1 has had enough")
