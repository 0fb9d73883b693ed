"""What single edits of the loop do, on three ranks. test_train_random_loops.py holds their mixtures to a resume."""

import copy
import functools
import os
import random
from pathlib import Path
from signal import SIGKILL, SIGTERM

import numpy as np
import pytest
import torch
from edited_loops import BREAK, CONTINUE, RETURN, SCRIPTS, at, attempt, interrupt, nothing, saved_step, train
from harness import records
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm
from training import assert_same_weights

import ddp_mnist

pytestmark = pytest.mark.slow


def test_a_test_takes_another_model_and_another_data_set():
    def test_both(now):
        now.seen["ema"] = copy.deepcopy(now.run.model)
        now.seen["ema"][0].weight.data *= 3
        now.seen["metrics"] = now.run.test(now.epoch, model=now.seen["ema"], dataset=samples)

    samples = [(torch.full([6], index / 7), index % 2) for index in range(7)]
    result = train(epoch_end=test_both)
    assert result.seen["ema"].training and result.done["test_samples"] == "7"
    expected = ddp_mnist.compute_metrics(result.seen["ema"].eval(), torch.utils.data.default_collate(samples))
    assert result.seen["metrics"] == pytest.approx({key: x.double().mean().item() for key, x in expected.items()})


def test_weights_that_are_changed_after_the_loop_was_left_do_not_replace_the_checkpoint():
    def alter(now):
        now.run.model[0].weight.data[0, 1].add_(1)
        return BREAK

    result = train(step_end=at([6], BREAK), test=at([6], alter))
    assert result.done["steps"] == "6" and saved_step() == 4


def freeze(now):
    now.run.model[0].requires_grad_(False)


def unfreeze(now, wrap=False):
    if now.epoch >= 2 and not now.run.model[0].weight.requires_grad:
        now.run.model.requires_grad_(True)
        now.ddp = DistributedDataParallel(now.ddp.module) if wrap else now.ddp


def test_unfreezing_without_a_new_ddp_stops_unless_there_is_one_rank():
    attempt(resumed=freeze, epoch_start=unfreeze).refuses("ranks differ", "step 8", "DDP again")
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
    for step in 4, 9:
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


def naming(**others):
    return {"top": lambda now: now.others.update(others)}


def test_a_resume_names_what_the_checkpoint_lacks_has_to_spare_or_holds_in_another_shape():
    train(**naming(ema=nn.Linear(1, 1)))
    attempt(**naming(ema=nn.Linear(2, 2))).refuses("cannot resume from c", "size mismatch")
    attempt(**naming(teacher=nn.Linear(1, 1))).refuses("'ema'", "'teacher'", "--force")


@pytest.mark.parametrize("variant", ["plain", "held by tqdm", "no test"])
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
    attempt(ranks=2, **lines).refuses("number of ranks", "--force")
    assert train(**lines).by_rank == [{"sum": total, "mean": total} for total in (12, 24, 36)]
    Path("c").write_bytes(before)
    assert [seen["sum"] for seen in train("--force", ranks=2, **lines).by_rank] == [6 + 6, 6 + 12]


def test_stop_on_one_rank_alone_is_still_printed():
    def give_up(now):
        if now.run.job.rank == 1:
            raise ddp_mnist.Stop("rank 1 has had enough")

    attempt(ranks=2, step_end=at([2], give_up)).fails("error: rank 1 has had enough")


@pytest.mark.parametrize(("place", "saved"), [("step_start", 6), ("step_end", 7)])
def test_the_step_that_return_leaves_is_saved_if_its_batch_was_read_and_a_resume_trains_on(place, saved):
    train(**{place: at([7], RETURN)})
    assert saved_step() == saved and train().lines == train(to="whole").lines[1:]
    assert_same_weights("c", "whole")


def test_the_lines_at_an_epochs_end_count_once_for_every_epoch_wherever_a_signal_falls():
    def run(fault=(), to="c"):
        def reach(place, step):
            if fault[:2] == (place, step) and torch.distributed.get_rank() == 1:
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

    faults = [("step", 3, SIGTERM), ("end", 4, SIGKILL), ("step", 7, SIGKILL), ("test", 8, SIGTERM)]
    whole, runs = run(to="whole"), [*(run(fault).fails() for fault in faults), run()]
    assert [records(run.out, "resume")[0]["step"] for run in runs[1:]] == ["4", "4", "6", "8"]
    assert runs[-1].by_rank == whole.by_rank and len(whole.seen["losses"]) == 3
    assert runs[3].lines == []  # no score of half a test
    assert list({line["epoch"]: line for run in runs for line in run.lines}.values()) == whole.lines


def test_a_frozen_weight_that_forward_moves_stops_the_ranks():
    def move(now):
        now.run.model[0].bias.data += now.run.job.rank

    attempt(ranks=2, resumed=freeze, step_end=move).refuses("ranks differ", "0.bias")
    assert saved_step() is None


@pytest.mark.parametrize("lines", [{"resume": nothing}, {"resumed": lambda now: now.run.resume(now.optimizer)}])
def test_a_loop_whose_state_would_not_be_saved_stops(lines):
    attempt(ranks=2, **lines).refuses("run.resume")


def test_an_exception_on_one_rank_ends_the_job_at_once_and_saves_nothing():
    attempt("--timeout=1000", ranks=2, step_end=at([3], lambda now: 1 / (now.run.job.rank - 1))).fails("by zero")
    assert not Path("c").exists()


def test_continue_skips_no_save_and_no_stop():
    assert interrupt(2, backward=lambda _: CONTINUE).lines == []
