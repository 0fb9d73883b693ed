"""What single edits of the loop do, on three ranks. test_train_random_loops.py holds their mixtures to a resume."""

import argparse
import copy
import dataclasses
import functools
import math
import os
import random
import signal
import time
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from edited_loops import BREAK, CONTINUE, RETURN, at, nothing, train
from harness import records
from rank_pool import on_three_ranks, sigterm
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from training import assert_same_weights, checkpoint

import ddp_mnist

pytestmark = pytest.mark.slow
both_spellings = pytest.mark.parametrize("spelling", ["fit", "train"])


def saved_step(path="c"):
    return checkpoint(path)["step"] if os.path.exists(path) else None


def sigterm_at(step):
    return lambda now: sigterm(now.run.step == step)


def assert_stopped_at(result, step):
    assert result.failed and f"stopped by SIGTERM at step {step} " in result.err and saved_step() == step, result


def assert_ranks_agree(model):
    first, *others = ddp_mnist.gather(model.state_dict())
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@on_three_ranks
def test_the_loop_of_these_tests_is_the_scripts_own():
    script = train(to="script", functions={"fit": ddp_mnist.fit})
    for spelling in "fit", "train":
        assert train(spelling, to=spelling).lines == script.lines
        assert_same_weights(spelling, "script")


@both_spellings
@on_three_ranks
def test_a_test_among_the_steps_changes_no_weight_and_no_epochs_loss(spelling):
    def test(now):
        now.run.test(now.epoch)

    plain = train(spelling, to="plain")
    tested = train(spelling, step_start=at([1, 4, 6], test), step_end=at([2, 8, 10], test))
    assert [line for line in tested.lines if "loss" in line] == plain.lines and len(tested.lines) == 3 + 6
    assert_same_weights("c", "plain")


@both_spellings
@pytest.mark.parametrize("step", [6, 10], ids=["no save is due", "a save is due"])
@on_three_ranks
def test_after_a_sigterm_in_a_test_among_the_steps_the_test_and_the_step_finish_and_are_saved(spelling, step):
    def compute_metrics(model, batch, real=ddp_mnist.compute_metrics):
        sigterm(not model.training and due and due.pop())
        return real(model, batch)

    def validate(now):
        if now.run.step % 2 == 0:
            now.run.state.setdefault("scores", []).append(now.run.test(now.epoch)["loss"])
        now.seen.update(now.run.state)

    whole, due = train(spelling, to="whole", step_end=validate), []
    lines = {"step_start": at([step], lambda _: due.append(True)), "step_end": validate}
    assert_stopped_at(train(spelling, functions={"compute_metrics": compute_metrics}, **lines), step)
    assert checkpoint("c")["extras"]["state"]["scores"] == whole.seen["scores"][: step // 2]
    resumed = train(spelling, step_end=validate)
    assert resumed.seen == whole.seen and resumed.lines[-1] == whole.lines[-1]


@on_three_ranks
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
    assert [records(run.out, "done")[0]["test_samples"] for run in (plain, result)] == ["48", "7"]


def watch_batches(now):
    def note(model, inputs):
        if model.training:
            now.seen[now.run.step] = inputs[0].tolist()

    now.run.model.register_forward_pre_hook(note)


@both_spellings
@pytest.mark.parametrize(("place", "workers"), [("step_start", 1), ("after_backward", 0)])
@on_three_ranks
def test_continue_changes_no_later_batch_and_skips_no_save(spelling, place, workers):
    def skip(now):
        now.seen["saved", now.run.step] = saved_step()
        return now.run.step in (1, 4, 10) and CONTINUE

    flag, later = f"--workers={workers}", [2, 3, 5, 6, 7, 8, 9, 11, 12]
    plain = train(spelling, flag, to="plain", resumed=watch_batches)
    skipped = train(spelling, flag, resumed=watch_batches, **{place: skip})
    assert [skipped.seen[step] for step in later] == [plain.seen[step] for step in later]
    assert (skipped.seen["saved", 5], skipped.seen["saved", 11]) == (4, 10)
    assert all("loss" in line for line in skipped.lines)


@both_spellings
@on_three_ranks
def test_steps_that_never_call_backward_agree_on_sigterm(spelling):
    assert_stopped_at(train(spelling, step_start=sigterm_at(2), backward=lambda _: CONTINUE), 2)


def with_loss_at_step_3(change):
    def compute_metrics(model, batch, real=ddp_mnist.compute_metrics):
        loss = real(model, batch)["loss"]
        return {"loss": change(loss) if model.training and steps[-1] == 3 else loss}

    steps = []
    return {"functions": {"compute_metrics": compute_metrics}, "step_start": lambda now: steps.append(now.run.step)}


def unless_finite(jump):
    return lambda now: not now.loss.isfinite() and jump


@both_spellings
@on_three_ranks
def test_a_loss_that_is_not_finite_stops_the_run_only_if_it_is_trained_on(spelling):
    skipped = train(spelling, after_backward=unless_finite(CONTINUE), **with_loss_at_step_3(lambda x: x * math.nan))
    assert not skipped.failed and saved_step() == 12 and math.isfinite(float(skipped.lines[0]["loss"]))
    for change in lambda x: x * math.nan, lambda x: x + math.inf:  # the second leaves the weights finite
        assert "not finite at step 4" in train(spelling, to="other", **with_loss_at_step_3(change)).err
        assert saved_step("other") is None


@both_spellings
@pytest.mark.parametrize("how", ["return", "break and test", "break twice"])
@on_three_ranks
def test_a_step_that_is_left_is_saved_and_a_rerun_trains_on(spelling, how):
    leave = {"step_end": at([7], RETURN if how == "return" else BREAK), "epoch_end": at([7], BREAK)}
    left = train(spelling, **leave, **{"test": nothing} if how == "break twice" else {})
    assert records(left.out, "done")[0]["steps"] == "7" and saved_step() == 7
    assert left.sigterm_handler == signal.SIG_DFL
    whole = train(spelling, to="whole")
    assert train(spelling).lines == whole.lines[1:]
    assert_same_weights("c", "whole")


def look_on_rank_1(now):
    if now.run.job.rank == 1:
        next(now.run.micro_batches())
    return RETURN


def step_the_optimizer(now):
    now.optimizer.step()
    return RETURN


@pytest.mark.parametrize(
    ("spelling", "place", "action", "saved"),
    [
        ("fit", "step_start", RETURN, 6),
        ("fit", "step_start", look_on_rank_1, 7),
        ("fit", "step_start", step_the_optimizer, 7),
        ("fit", "after_backward", RETURN, 7),
        ("train", "step_start", RETURN, 4),
        ("train", "after_backward", step_the_optimizer, 4),
    ],
)
@on_three_ranks
def test_a_step_that_is_left_early_is_saved_only_if_it_counts_as_done(spelling, place, action, saved):
    result = train(spelling, **{place: at([7], action)})
    assert records(result.out, "done")[0]["steps"] == "7" and saved_step() == saved and result.err == ""


@pytest.mark.parametrize("cap", [3, 4])
@on_three_ranks
def test_a_break_at_the_top_of_every_later_step_keeps_the_last_step_that_was_trained(cap):
    def count_epochs(now):
        now.run.state["epochs"] = now.run.state.get("epochs", 0) + 1

    for _ in range(2):
        train(step_start=at(range(cap + 1, 99), BREAK), epoch_end=count_epochs)
        assert saved_step() == cap and checkpoint("c")["extras"]["state"] == {}
    assert train().lines == train(to="whole").lines
    assert_same_weights("c", "whole")


@both_spellings
@on_three_ranks
def test_without_a_checkpoint_leaving_a_step_waits_for_no_rank(spelling):
    def leave(now):
        ddp_mnist.gather = lambda _: pytest.fail("a collective")  # `train` puts the real one back
        return RETURN

    for place in "step_start", "step_end":
        result = train(spelling, to=None, **{place: at([3], leave)})
        assert records(result.out, "done")[0]["steps"] == "3"


@both_spellings
@on_three_ranks
def test_after_break_the_next_steps_go_on_from_there(spelling):
    def note(now):
        now.seen[now.epoch] = saved_step()

    assert train(spelling, step_end=at([2], BREAK), epoch_start=note, test=nothing).seen == {1: None, 2: 2, 3: 8}
    train(spelling, to="whole")
    assert_same_weights("c", "whole")


@both_spellings
@pytest.mark.parametrize("change", ["one value", "cast"])
@on_three_ranks
def test_weights_that_are_changed_after_the_loop_was_left_do_not_replace_the_checkpoint(spelling, change):
    def alter(now):
        now.run.model.half() if change == "cast" else now.run.model[0].weight.data[0, 1].add_(1)
        return BREAK

    result = train(spelling, step_end=at([6], BREAK), test=at([6], alter))
    assert not result.failed and "step 6 is not saved" in result.err and saved_step() == 4
    if spelling == "train":  # after_step has saved this one
        assert train(spelling, step_end=at([10], BREAK), test=at([10], alter)).err == "" and saved_step() == 10


@both_spellings
@on_three_ranks
def test_a_loop_that_is_left_because_it_has_diverged_ends_well_and_keeps_the_checkpoint(spelling):
    ruin = at([5], lambda now: now.run.model[0].weight.data.mul_(math.inf))
    result = train(spelling, step_start=ruin, after_backward=unless_finite(RETURN))
    assert not result.failed and saved_step() == 4
    assert ("not finite at step 5, which is not saved" in result.err) == (spelling == "fit")


@on_three_ranks
def test_a_sigterm_after_the_loop_was_left_does_not_lose_that_step():
    def fit(run):
        run.resume(optimizer := torch.optim.SGD(run.model.parameters()))
        for epoch in run.epochs():
            for _ in run.steps(epoch):
                optimizer.step()
                break
            break
        sigterm(True)
        time.sleep(0.1)

    train(functions={"fit": fit})
    assert saved_step() == 1


@on_three_ranks
def test_a_cap_on_the_steps_holds_in_a_rerun():
    cap = dict.fromkeys(["resumed", "step_end"], at(range(6, 99), RETURN))
    first, again = train(**cap), train(**cap)
    assert [records(result.out, "done")[0]["steps"] for result in (first, again)] == ["6", "6"]
    assert "resume step=6" in again.out and saved_step() == 6


def freeze(now):
    now.run.model[0].requires_grad_(False)


def unfreeze(now, wrap=False):
    if now.epoch >= 2 and not now.run.model[0].weight.requires_grad:
        now.run.model.requires_grad_(True)
        now.ddp = DistributedDataParallel(now.ddp.module) if wrap else now.ddp


@both_spellings
@on_three_ranks
def test_unfreezing_is_warned_of_once(spelling):
    assert "warning" not in train(spelling, resumed=freeze, step_start=sigterm_at(4)).err
    result = train(spelling, resumed=freeze, epoch_start=unfreeze)
    (warning,) = result.err.splitlines()
    assert "the ranks' weights differ" in warning and "DDP again" in warning
    assert not result.failed and saved_step() == 12


@both_spellings
@on_three_ranks
def test_unfreezing_with_a_new_ddp_gets_no_warning_and_resumes_exactly(spelling):
    lines = {"resumed": freeze, "epoch_start": functools.partial(unfreeze, wrap=True)}
    whole = train(spelling, to="whole", **lines)
    assert_ranks_agree(whole.model)
    for step in 4, 6, 9:
        assert_stopped_at(train(spelling, step_start=sigterm_at(step), **lines), step)
    assert whole.err == train(spelling, **lines).err == ""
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


@on_three_ranks
def test_a_scheduler_an_ema_and_fp16_with_a_scaler_resume_exactly():
    in_fp16 = {"compute_metrics": torch.autocast("cpu", torch.float16)(ddp_mnist.compute_metrics)}
    lines = {"top": make_state, "update": update_state, "functions": in_fp16}
    whole = train(to="whole", **lines)
    assert not whole.failed and whole.others["scaler"].get_scale() < 2**22  # some steps overflowed, and were skipped
    assert float(whole.lines[-1]["test_loss"]) < float(whole.lines[0]["test_loss"])
    for step in 3, 8:
        assert_stopped_at(train(step_start=sigterm_at(step), **lines), step)
    resumed = train(**lines)
    assert_same_weights("c", "whole")
    for name in "ema", "scaler":
        torch.testing.assert_close(resumed.others[name].state_dict(), whole.others[name].state_dict(), rtol=0, atol=0)


def naming(**others):
    return {"top": lambda now: now.others.update(others)}


@on_three_ranks
def test_a_resume_names_what_the_checkpoint_lacks_has_to_spare_or_holds_in_another_shape():
    assert "warning" not in train(**naming(ema=nn.Linear(1, 1))).err
    lacking, dropped = train(**naming(teacher=nn.Linear(1, 1))).err.splitlines()
    assert "c has no teacher, which therefore starts anew" in lacking and "not given the ema of c" in dropped
    assert "error: cannot resume ema from c" in train(**naming(ema=nn.Linear(2, 2))).err


@on_three_ranks
def test_a_copy_that_is_made_before_the_resume_has_the_weights_of_init_from():
    first = train(to="first")
    ema = train("fit", "--init-from=first", top=lambda now: now.seen.update(ema=copy.deepcopy(now.run.model))).seen
    torch.testing.assert_close(ema["ema"].state_dict(), first.model.state_dict(), rtol=0, atol=0)


MISTAKES = {
    "needs a call of run.resume": {"resume": nothing},
    "only once": {"resumed": lambda now: now.run.resume(now.optimizer)},
    "best needs state_dict and load_state_dict": naming(best=0.5),
    "only in `for step in": {"epoch_end": lambda now: now.run.backward(now.ddp)},
    "cannot write": {"epoch_end": lambda now: now.run.save_weights("c/weights")},
}


@pytest.mark.parametrize("message", MISTAKES)
@on_three_ranks
def test_a_call_that_cannot_work_stops_all_ranks_with_the_cause(message):
    result = train(**MISTAKES[message])
    assert result.failed and message in result.err


@on_three_ranks
def test_first_batch_changes_no_step():
    train(to="plain")
    train(**dict.fromkeys(["resumed", "step_start", "after_backward"], lambda now: now.run.first_batch()))
    assert_same_weights("c", "plain")


@on_three_ranks
def test_a_second_call_of_micro_batches_gives_the_same_samples_and_none_is_held():
    def look(now):
        first, again = ([(x[:, 0] - x[:, 1]).tolist() for x, _ in now.run.micro_batches()] for _ in range(2))
        assert np.allclose(first, again, atol=1e-5) and np.shape(first) == (2, 2)

    def note(_, inputs):
        assert sum(ref() is not None for ref in refs) <= 1
        refs.append(weakref.ref(inputs[0]))

    refs = []
    assert not train(step_start=look).failed
    train("fit", "--micro-batch-size=1", to=None, resumed=lambda now: now.run.model.register_forward_pre_hook(note))
    assert len(refs) > 48


@on_three_ranks
def test_an_epochs_first_and_last_lines_draw_the_same_in_a_resume_and_differ_by_rank():
    def draw(place):
        return lambda now: now.seen.update({(place, now.epoch): (torch.rand(1).item(), random.random())})

    lines = {"epoch_start": draw("first"), "test": draw("last")}
    whole = train(to="whole", **lines).seen
    assert len({noise for seen in ddp_mnist.gather(whole) for noise in seen.values()}) == 3 * 6
    assert_stopped_at(train(step_start=sigterm_at(8), **lines), 8)
    assert train(**lines).seen == {key: noise for key, noise in whole.items() if key[1] >= 2}


@on_three_ranks
def test_loader_workers_draw_new_noise_for_every_batch_and_the_same_on_any_number_of_them():
    def read_twice(now):
        batches = [*now.run.micro_batches(), *now.run.micro_batches()]
        now.seen[now.run.step] = [inputs[0, 0].item() for inputs, _ in batches]

    def zeros(now):
        now.samples[:] = [(torch.zeros(6), 0)] * 48

    one, two = (train("fit", f"--workers={n}", to=None, top=zeros, step_start=at([1, 5], read_twice)) for n in (1, 2))
    assert (one.seen, one.lines) == (two.seen, two.lines)
    assert len({noise for seen in ddp_mnist.gather(one.seen) for step in seen.values() for noise in step}) == 3 * 2 * 4


@on_three_ranks
def test_save_weights_writes_the_plain_state_dict():
    result = train(epoch_end=lambda now: now.run.save_weights("new folder/weights"))
    torch.testing.assert_close(checkpoint("new folder/weights"), result.model.state_dict(), rtol=0, atol=0)
    assert [path.name for path in Path("new folder").iterdir()] == ["weights"]


@on_three_ranks
def test_a_sampler_of_ones_own_goes_through_shards_and_resumes_exactly():
    def shards(size, steps, job, args):
        for step in steps:
            batch = np.random.RandomState([args.seed, step]).choice([0, 1], args.batch_size, p=[0.2, 0.8])
            yield batch[job.rank :: job.world_size].tolist()

    lines = {"functions": {"shards": shards}, "resumed": watch_batches}
    whole = train(to="whole", **lines)
    assert len({round(row[0] - row[1], 3) for batch in whole.seen.values() for row in batch}) == 2
    assert_stopped_at(train(step_start=sigterm_at(5), **lines), 5)
    train(**lines)
    assert_same_weights("c", "whole")


class Defaults(NamedTuple):
    lr: float = 1


@dataclasses.dataclass
class Config:
    lr: float = 1
    activation: object = torch.nn.functional.relu


@pytest.mark.parametrize(
    ("signature", "gets"),
    [
        ("lambda args: args", "flags"),
        ("lambda args=None: args", "flags"),
        ("lambda args=Namespace(lr=1, classes=2): args", "flags"),
        ("lambda args=Defaults(): args", "flags"),
        ("lambda args=type('Config', (), {'classes': 2, 'lr': 1})(): args.classes", 2),
        ("lambda args=Namespace(classes=2): vars(args)", {"classes": 2}),
        ("lambda args={'classes': 2}: args", {"classes": 2}),
        ("lambda args=(): args", ()),
        ("lambda args=Config(): args", Config()),
        ("partial(lambda args: args, args={'classes': 2})", {"classes": 2}),
        ("partial(lambda args: vars(args), args=Namespace(lr=2))", {"lr": 2}),
        ("lambda **args: args", {}),
    ],
)
def test_build_model_gets_the_flags_unless_its_args_has_a_value_of_its_own(group_of_one, signature, gets):
    names = {"Namespace": argparse.Namespace, "partial": functools.partial, "Defaults": Defaults, "Config": Config}
    take_args, got = eval(signature, names), []

    @functools.wraps(take_args)
    def build_model(**keywords):
        got.append(take_args(**keywords))
        return nn.Linear(6, 2)

    if isinstance(take_args, functools.partial):
        build_model = functools.partial(build_model, **take_args.keywords)
    assert not train("fit", "--epochs=1", to=None, functions={"build_model": build_model}).failed
    assert got[0].batch_size == 12 if gets == "flags" else got == [gets]
