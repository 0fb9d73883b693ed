"""A user's own task, put into the top section alone, trains as it would in a plain loop."""

import itertools
import math
import os
import random
import subprocess
import sys
import time
from argparse import Namespace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from edited_loops import SAMPLES, SCRIPTS, Noisy, at, attempt, interrupt, nothing, saved_step, see, train
from harness import records
from torch import nn
from training import assert_same_weights, checkpoint, seed_as_the_script_does

import ddp_mnist

pytestmark = pytest.mark.slow


# Dict batches, padding, a loss per token, two learning rates, and sequences with no token to predict.
def load_datasets(args):
    rng = np.random.RandomState(1)
    samples = [torch.tensor(rng.randint(7, size=rng.choice([1, 1, 2, 5, 9]))) for _ in range(70)]
    return samples[:47], samples[47:]


def collate(batch):
    padded = nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-1)
    return {"ids": (padded[:, :-1].clamp(min=0), [padded[:, 1:]]), "note": "no tensor"}


def build_model():
    return nn.ModuleDict({"embed": nn.Embedding(7, 5), "head": nn.Linear(5, 7)}).double()


def compute_metrics(model, batch):
    tokens, (labels,) = batch["ids"]
    assert batch["note"] == "no tensor"
    logits, labels = model.head(model.embed(tokens).cumsum(1).tanh())[labels >= 0], labels[labels >= 0]
    loss = F.cross_entropy(logits, labels, reduction="none")
    return {"loss": loss, "length": (batch["ids"][1][0] >= 0).sum(1)}


def build_optimizer(model, args):
    groups = [{"params": model.embed.parameters(), "lr": 1.0}, {"params": model.head.parameters()}]
    return torch.optim.SGD(groups, args.lr, momentum=0.9)  # unlike Adam, it feels the gradient's scale


def lr_factor(step, total):
    return np.cos(step / total)


SEQUENCES = {f.__name__: f for f in (load_datasets, collate, build_model, compute_metrics, build_optimizer, lr_factor)}
ARGS = ["--batch-size=11", "--epochs=2", "--lr=0.1"]


@pytest.fixture(scope="module")
def plain_loop():
    """One sequence at a time, with no padding, no loader and torch's own scheduler."""
    train_set, test_set = load_datasets(None)
    seed_as_the_script_does()
    model = build_model()
    optimizer = build_optimizer(model, Namespace(lr=0.1))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: math.cos((done + 1) / 8))

    def losses(samples):
        logits = torch.cat([model.head(model.embed(sample[:-1]).cumsum(0).tanh()) for sample in samples])
        return F.cross_entropy(logits, torch.cat([sample[1:] for sample in samples]), reduction="none")

    epochs, curve = [], []
    for epoch in range(2):
        seen = []
        for batch in np.random.RandomState([0, epoch]).permutation(47)[:44].reshape(4, 11):
            optimizer.zero_grad()
            seen.append(losses([train_set[index] for index in batch]))
            curve.append(seen[-1].mean().item())
            seen[-1].mean().backward()
            optimizer.step()
            schedule.step()
        tested = {"test_loss": losses(test_set).mean().item(), "test_length": len(losses(test_set)) / 23}
        epochs.append({"epoch": epoch + 1, "step": 4 * epoch + 4, "loss": torch.cat(seen).mean().item()} | tested)
    return Namespace(weights=model.state_dict(), epochs=epochs, curve=curve, test_set=test_set)


def numbers(record):
    return {key: float(value) for key, value in record.items()}


def update(now):
    for group, peak in zip(now.optimizer.param_groups, [1.0, 0.1], strict=True):
        group["lr"] = peak * lr_factor(now.run.step, now.run.total)
    now.optimizer.step()
    see("loss", float(now.loss))


@pytest.mark.parametrize(("ranks", "size"), [(1, 11), (1, 2), (3, 11), (3, 1), (3, 2)])
def test_padded_sequences_give_a_plain_loops_weights_and_metrics(hardware, plain_loop, ranks, size):
    flags = [*ARGS, hardware.flag, f"--micro-batch-size={size}"]
    run = train(*flags, ranks=hardware.exactly(ranks), update=update, **SEQUENCES)
    assert run.seen["loss"] == pytest.approx(plain_loop.curve, 1e-10)
    torch.testing.assert_close(checkpoint("c")["model"], plain_loop.weights, rtol=0, atol=1e-10)
    assert list(map(numbers, run.lines)) == [pytest.approx(epoch, abs=1e-6) for epoch in plain_loop.epochs]
    assert (run.done["test_loss"], run.done["test_samples"]) == (run.lines[-1]["test_loss"], "23")


def test_every_rank_gets_the_kept_values_of_the_whole_test_set_in_its_order(hardware, plain_loop):
    def with_tokens(model, batch):
        (labels,) = batch["ids"][1]
        return compute_metrics(model, batch) | {"token": labels[labels >= 0]}

    def fit(run):
        run.args.micro_batch_size = 2 + run.job.rank  # as for unlike GPUs
        metrics = run.test(0, keep=["length", "token"])
        see("kept", (metrics["length"].tolist(), metrics["token"].tolist()))

    lengths = [len(sample) - 1 for sample in plain_loop.test_set]
    tokens = [token for sample in plain_loop.test_set for token in sample[1:].tolist()]
    task = SEQUENCES | {"compute_metrics": with_tokens, "fit": fit}
    assert train(*ARGS, hardware.flag, ranks=hardware.exactly(3), **task).by_rank == [{"kept": [(lengths, tokens)]}] * 3


def test_a_resume_keeps_each_groups_peak_and_the_whole_epochs_loss(hardware, plain_loop):
    dying = SEQUENCES | {"lr_factor": lambda step, total: lr_factor(step, total) + 0 // (step - 6)}
    attempt(*ARGS, hardware.flag, "--checkpoint-every=1", ranks=1, **dying).fails("ZeroDivisionError")
    run = train(*ARGS, hardware.flag, "--micro-batch-size=2", "--force", ranks=1, **SEQUENCES)
    assert "resume step=5" in run.out and numbers(*run.lines) == pytest.approx(plain_loop.epochs[1], abs=1e-6)
    torch.testing.assert_close(checkpoint("c")["model"], plain_loop.weights, rtol=0, atol=1e-10)


def test_micro_batches_cap_the_model_and_gradients_are_exchanged_once_a_step():
    def count(_, bucket):
        see("exchanges", 1)
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    def watch(now):
        now.ddp.register_comm_hook(None, count)
        now.run.model.register_forward_pre_hook(lambda _, inputs: see("sizes", len(inputs[0])))

    run = train("--epochs=1", "--batch-size=8", ranks=1, data=SAMPLES[:16], test_set=SAMPLES[:9], epoch_start=watch)
    assert run.seen == {"sizes": [*[3, 3, 2] * 2, 3, 3, 3], "exchanges": [1] * (1 + 2)}  # the warm-up comes first


@pytest.mark.parametrize("form", ["expanded mean", "skips"])
def test_a_regression_with_an_expanded_mean_or_with_no_items(form):
    def compute_metrics(model, batch):
        inputs, targets = batch
        if form == "expanded mean":
            return {"loss": F.mse_loss(model(inputs), targets).expand(len(targets))}
        return {"loss": (model(inputs) - targets) ** 2 if targets.sum() > 0 else torch.empty(0)}

    targets = [1.0, 2.0, 4.0, 8.0, -5.0]
    run = train(
        *["--batch-size=5", "--epochs=1", f"--micro-batch-size={1 if form == 'skips' else 2}"],
        ranks=2,
        data=[(torch.ones(1), torch.tensor([target])) for target in targets],
        build_model=lambda: nn.Linear(1, 1, bias=False),
        compute_metrics=compute_metrics,
        build_optimizer=lambda model, _: torch.optim.SGD(model.parameters(), 0.5),  # one step lands on the mean target
        lr_factor=lambda *_: 1,
    )
    counted = targets[:4] if form == "skips" else targets
    assert checkpoint("c")["model"]["weight"].item() == pytest.approx(np.mean(counted))
    assert float(run.done["test_loss"]) == pytest.approx(np.var(counted))


@pytest.mark.parametrize(
    ("key", "make", "cure"),
    [
        ("loss", torch.mean, "expand(n), where n is the number of tokens or items"),
        ("mine", torch.mean, 'reduction="none"'),
        ("mine", lambda loss: 0.5, "scalar"),
        ("mine", lambda loss: list(map(str, loss)), "tensors only"),
    ],
)
def test_a_scalar_or_text_under_any_key_is_refused_at_the_first_step(key, make, cure):
    def compute_metrics(model, batch):
        see("calls", 1)
        metrics = SCRIPTS.compute_metrics(model, batch)
        return metrics | {key: make(metrics["loss"])}

    assert attempt(ranks=2, compute_metrics=compute_metrics).refuses(repr(key), cure).seen == {"calls": [1]}


def test_values_of_unequal_shapes_cannot_be_kept():
    ragged = {"compute_metrics": lambda _, batch: {"mine": batch[1].expand(len(batch[1]), -1)}}
    run = attempt(ranks=1, test_set=SAMPLES[:11], fit=lambda run: run.test(0, keep=["mine"]), **ragged)
    run.refuses("'mine'", "one shape in all batches")


def with_ddp(**options):
    return {"top": lambda now: now.ddp_options.update(options)}


def with_an_unused_parameter():
    (model := nn.Sequential(nn.Linear(6, 300), nn.Linear(300, 2))).unused = nn.Parameter(torch.ones(1))
    return model


def test_unused_parameters_fail_as_the_docs_say_and_ddps_options_cure_it():
    task = {"build_model": with_an_unused_parameter}
    attempt(ranks=1, **task).fails("Expected to have finished reduction in the prior iteration")
    train(to="whole", **task, **with_ddp(find_unused_parameters=True))
    interrupt(6, **task, **with_ddp(static_graph=True))
    train(**task, **with_ddp(static_graph=True))
    assert_same_weights("c", "whole", atol=1e-5)
    assert checkpoint("c")["model"]["unused"] == 1
    attempt("--batch-size=10", to=None, **task, **with_ddp(static_graph=True)).refuses("a multiple of the ranks")


def test_checkpointing_beside_unused_parameters_fails_as_the_docs_say_unless_not_reentrant():
    def task(reentrant):
        class Checkpointed(nn.Linear):
            def forward(self, x):
                return torch.utils.checkpoint.checkpoint(super().forward, x.requires_grad_(), use_reentrant=reentrant)

        return dict(ranks=1, build_model=lambda: Checkpointed(6, 2), **with_ddp(find_unused_parameters=True))

    attempt(**task(True)).fails("Expected to mark a variable ready only once")
    train(**task(False))


def test_sparse_gradients_resume_exactly():
    task = dict(
        data=[(torch.tensor([index % 9, index % 5]), index % 2) for index in range(48)],
        build_model=lambda: nn.Sequential(nn.EmbeddingBag(9, 4, sparse=True), nn.Linear(4, 2)),
        build_optimizer=lambda model, args: torch.optim.SGD(model.parameters(), args.lr),
    )
    assert len({line["test_loss"] for line in train(to="whole", **task).lines}) == 3
    interrupt(6, **task)
    train(**task)
    assert_same_weights("c", "whole")


def test_the_warm_up_runs_none_of_the_models_code():
    class Counting(nn.Sequential):
        def forward(self, x):
            see(self.training, 1)
            return super().forward(x)

    run = train("--micro-batch-size=6", ranks=2, build_model=lambda: Counting(nn.BatchNorm1d(6), nn.Linear(6, 2)))
    assert len(run.seen[True]) == checkpoint("c")["model"]["0.num_batches_tracked"] == 12


def test_cudnn_is_deterministic_unless_benchmark_is_on():
    def fit(_):
        see("on", sys.modules["torch.backends.cudnn"].deterministic)

    def benchmark():
        sys.modules["torch.backends.cudnn"].benchmark = True

    assert [train(ranks=1, setup=setup, fit=fit).seen["on"] for setup in (None, benchmark)] == [[True], [False]]


def test_the_default_metrics_are_right_for_a_label_per_pixel():
    torch.manual_seed(0)
    images, labels = torch.randn(16, 1, 5, 6), torch.randint(3, (16, 5, 6))
    data = [(image.clone(), label.clone()) for image, label in zip(images, labels, strict=True)]
    done = train(ranks=2, data=data, build_model=lambda: nn.Conv2d(1, 3, 1)).done
    logits = F.conv2d(images, **checkpoint("c")["model"])
    assert done["test_accuracy"] == f"{(logits.argmax(1) == labels).double().mean():.4f}"
    assert float(done["test_loss"]) == pytest.approx(F.cross_entropy(logits, labels, label_smoothing=0.2).item())


def test_class_weights_without_a_reduction_do_not_depend_on_the_micro_batches():
    def compute_metrics(model, batch):
        weights = torch.tensor([1.0, 9]).double()
        return {"loss": F.cross_entropy(model(batch[0].double()), batch[1], weights, reduction="none")}

    for size in 1, 12:
        task = dict(data=SAMPLES, build_model=lambda: nn.Linear(6, 2).double(), compute_metrics=compute_metrics)
        train(f"--micro-batch-size={size}", ranks=1, to=size, **task)
    assert_same_weights("1", "12", atol=1e-12)


@pytest.mark.parametrize("which", ["data", "test_set"])
def test_an_iterable_data_set_is_refused(which):
    attempt(ranks=1, **{which: torch.utils.data.ChainDataset([])}).refuses("IterableDataset", "map-style")


class Positions(nn.Linear):
    """Keeps a table of positions, and extends it when a longer sequence comes."""

    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("table", torch.zeros(2), persistent=False)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls = self.calls + self.training
        if x.shape[1] > len(self.table):
            self.table = torch.arange(x.shape[1]) / 10
        return super().forward(x + self.table[torch.arange(x.shape[1]), None]).mean((1, 2))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_buffer_may_grow_alone_or_with_the_docs_option_for_ddp(ranks):
    train(
        *["--batch-size=2", "--epochs=2"],
        ranks=ranks,
        data=[torch.ones(3 + index, 1) for index in range(8)],
        collate=partial(nn.utils.rnn.pad_sequence, batch_first=True),
        build_model=Positions,
        compute_metrics=lambda model, batch: {"loss": model(batch) ** 2},
        **with_ddp(broadcast_buffers=ranks == 1),
    )
    assert checkpoint("c")["model"]["calls"] == 8


def normalised():
    return nn.Sequential(nn.BatchNorm1d(6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 2))


def batches_tracked():
    return [checkpoint("c")["model"][f"{layer}.num_batches_tracked"] for layer in (0, 1)]


def test_a_model_that_arrives_in_eval_mode_is_trained_in_train_mode():
    assert train(ranks=1, build_model=lambda: normalised().eval()).err == "" and batches_tracked() == [48, 48]


def test_a_frozen_part_stays_in_eval_mode_through_tests_with_a_note():
    def build_model():
        (model := normalised())[1].eval()
        return model

    assert "1 module(s), from 1 on, stay in eval mode" in train(ranks=1, build_model=build_model).err
    assert batches_tracked() == [48, 0]


def test_each_epoch_is_tested_once_and_a_test_changes_neither_weights_nor_speed():
    def compute_metrics(model, batch):
        if not model.training:
            tests.append(torch.rand(1))
        return SCRIPTS.compute_metrics(model, batch)

    def use_a_clock_on_which_a_test_takes_an_hour():
        ticks = itertools.count()
        time.monotonic = lambda: 3600 * len(tests) + next(ticks) / 1000

    tests = []
    task = dict(ranks=1, setup=use_a_clock_on_which_a_test_takes_an_hour, compute_metrics=compute_metrics)
    train(to="untested", test_set=[], **task)
    test_in_a_step = at([2], lambda now: now.run.test(0) and None)
    run = train(test_set=SAMPLES[:1], step_end=test_in_a_step, epoch_end=lambda _: see("tests", len(tests)), **task)
    assert run.seen["tests"] == [2, 3, 4] and int(run.done["samples_per_s"]) > 144
    assert_same_weights("c", "untested")


def test_only_loader_workers_read_and_they_show_the_users_data_set_and_use_its_getitems():
    class Batched(list):
        def __getitems__(self, indices):
            # A file that the rank had opened in here would be shared by its workers.
            assert torch.utils.data.get_worker_info().dataset is self and type(indices) is list
            return [list.__getitem__(self, index) for index in indices]

        __getitem__ = None

    train("--workers=2", ranks=1, data=Batched(SAMPLES), resumed=lambda now: now.run.first_batch())


def test_loader_workers_see_what_the_loop_sets_and_change_no_weight():
    set_epoch = {"ranks": 2, "epoch_start": lambda now: setattr(now.samples, "shift", now.epoch)}
    for workers in 0, 2:
        train(f"--workers={workers}", to=f"with {workers}", **set_epoch)
    assert_same_weights("with 0", "with 2")
    assert train("--workers=2", ranks=2).lines != train(to="with 0", **set_epoch).lines


MODULES_OWN = np.random.RandomState(0)


def test_a_data_sets_own_generators_differ_by_rank_and_batch_and_resume():
    class Augmented(list):
        def __getitem__(self, index):
            self.lazy = getattr(self, "lazy", None) or random.Random(0)
            draws = self.numpy.random(), self.deep.parts[0]["python"].random(), self.in_a_closure(), from_the_module()
            return torch.tensor([*draws, torch.rand((), generator=self.deep.parts[1][0]), self.lazy.random()]), 0

    data, rng = Augmented(SAMPLES), np.random.default_rng(0)
    data.numpy, data.in_a_closure = np.random.default_rng(0), lambda: rng.random()
    data.deep = Namespace(parts=[{"python": random.Random(0)}, (torch.Generator(),)])

    def watch(now):
        now.run.model.register_forward_pre_hook(lambda model, x: see(model.training, x[0][0].tolist()))

    task = dict(ranks=2, data=torch.utils.data.Subset(data, range(48)), resumed=watch, test=nothing)
    whole = train(to="whole", **task).by_rank
    assert len({draw for seen in whole for row in seen[True] for draw in row}) == 2 * 24 * 6
    before, after = interrupt(6, "--workers=2", **task), train("--workers=1", **task)
    assert before.seen[True] + after.seen[True] == whole[0][True]


def from_the_module():
    return MODULES_OWN.rand()


def test_a_million_samples_are_not_searched_one_by_one_unless_they_hold_generators():
    assert ddp_mnist._find_generators([(f"{index}.jpg", index) for index in range(10**6)], seen := {}) == []
    assert len(seen) < 100
    assert len(ddp_mnist._find_generators([Namespace(rng=random.Random()) for _ in range(1000)], {})) == 1000


def test_a_program_that_a_loader_worker_starts_can_be_terminated():
    def collate(batch):
        with subprocess.Popen(["sleep", "20"]) as program:
            program.terminate()
        assert program.returncode == -15
        return SCRIPTS.collate(batch)

    train("--workers=1", "--epochs=1", ranks=1, collate=collate)


@pytest.mark.parametrize(
    ("flag", "both"),
    [
        ("--seed={rank}", "seed is 0 on rank 0, but 1 on rank 1"),
        ("--lr=0.{rank}1", "lr is 0.01 on rank 0, but 0.11 on rank 1"),
        ("--epochs=1{rank}", "epochs is 10 on rank 0, but 11"),
        ("--batch-size=1{rank}", "batch_size is 10 on rank 0, but 11"),
        ("--checkpoint-every=1{rank}", "checkpoint_every is 10 on rank 0, but 11"),
        ("--cut={rank}", "samples is 48 on rank 0, but 47"),
        ("--cut={rank}", "test_samples is 48 on rank 0, but 47"),
        ("--cut={rank}", "--cut is 0 on rank 0, but 1"),
    ],
)
def test_ranks_that_disagree_are_refused_with_both_values(flag, both):
    def load_datasets(args):
        return [SAMPLES[args.cut * both.startswith(name) :] for name in ("samples", "test_samples")]

    add_flag = lambda: ddp_mnist.FLAGS.add_argument("--cut", type=int, default=0)  # noqa: E731
    attempt(flag, ranks=2, setup=add_flag, load_datasets=load_datasets).refuses("the ranks disagree", both)
    assert saved_step() is None


class ByRank(Noisy):
    def __init__(self, change):
        super().__init__(SAMPLES)
        self.change = change

    def __getitem__(self, index):
        return self.change(*super().__getitem__(index), torch.distributed.get_rank())


@pytest.mark.parametrize("which", ["data", "test_set"])
def test_ranks_that_read_different_samples_stop(which):
    as_from_a_set = ByRank(lambda inputs, label, rank: (inputs + os.urandom(1)[0], label ^ rank))
    attempt("--workers=1", ranks=2, **{which: as_from_a_set}).refuses("different samples for one index", "sort a set")


@pytest.mark.parametrize(
    "change",
    [lambda x, y, rank: (x * (1 + rank * 1e-6), y), lambda x, y, _: (x + random.SystemRandom().random(), y)],
    ids=["rounding", "noise that can't be seeded"],
)
def test_what_is_no_other_sample_stops_neither_the_ranks_nor_a_resume(change):
    interrupt(2, ranks=2, data=ByRank(change))
    assert records(train(ranks=2, data=ByRank(change)).out, "resume") == [{"step": "2"}]


def test_a_batch_whose_keys_are_attributes_too_is_moved():
    class Attributes(dict):
        __getattr__ = dict.__getitem__

        def __copy__(self):
            return Attributes(self)

    train(
        ranks=1,
        collate=lambda batch: Attributes(pair=SCRIPTS.collate(batch)),
        compute_metrics=lambda model, batch: SCRIPTS.compute_metrics(model, batch.pair),
    )


def test_frozen_parameters_and_buffers_may_hold_anything():
    def build_model():
        model = nn.Linear(6, 2)
        model.codes = nn.Parameter(torch.ones(4, dtype=torch.uint8), requires_grad=False)
        model.mask = nn.Parameter(torch.full([4], -math.inf), requires_grad=False)
        model.register_buffer("minimum", torch.tensor(math.inf))
        return model

    assert train(ranks=2, build_model=build_model).err == ""


def test_a_bfloat16_part_fails_in_the_test_as_the_docs_say_and_autocast_cures_it():
    def build_model():
        return nn.Sequential(nn.Linear(6, 16, dtype=torch.bfloat16).requires_grad_(False), nn.Linear(16, 2))

    def compute_metrics(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return SCRIPTS.compute_metrics(model, batch)

    attempt("--bf16", ranks=1, to=None, build_model=build_model).fails("must have the same dtype")
    assert float(train("--bf16", ranks=1, build_model=build_model, compute_metrics=compute_metrics).done["test_loss"])


@pytest.mark.parametrize(
    ("wrap", "gets"),
    [
        (lambda make: lambda args: make(args.batch_size), 12),
        (lambda make: lambda *, args=None: make(args.batch_size), 12),
        (lambda make: partial(lambda args: make(args), args="its own"), "its own"),
        (lambda make: lambda *args: make(args), ()),
    ],
)
def test_build_model_gets_the_flags_if_it_asks_for_them(wrap, gets):
    build_model = wrap(lambda value: see("got", value) or nn.Linear(6, 2))
    assert train(ranks=1, build_model=build_model, fit=nothing).seen["got"] == [gets]
