"""A user's own task, put into the top section alone, trains as it would in a plain loop."""

import math
import os
import random
import time
from argparse import Namespace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from edited_loops import SAMPLES, SCRIPTS, Noisy, attempt, interrupt, nothing, saved_step, see, start, train
from harness import records
from torch import nn
from training import checkpoint, seed_as_the_script_does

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


@pytest.mark.parametrize(("ranks", "size"), [(1, 2), (3, 11), (3, 2)])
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


@pytest.mark.parametrize(("key", "make"), [("loss", torch.mean), ("mine", lambda loss: 0.5)])
def test_a_scalar_under_any_key_is_refused_at_the_first_step(key, make):
    def compute_metrics(model, batch):
        see("calls", 1)
        metrics = SCRIPTS.compute_metrics(model, batch)
        return metrics | {key: make(metrics["loss"])}

    assert attempt(ranks=2, compute_metrics=compute_metrics).refuses(repr(key), "expand(n)").seen == {"calls": [1]}


def with_ddp(**options):
    return {"top": lambda now: now.ddp_options.update(options)}


def with_an_unused_parameter():
    (model := nn.Sequential(nn.Linear(6, 300), nn.Linear(300, 2))).unused = nn.Parameter(torch.ones(1))
    return model


def normalised():
    return nn.Sequential(nn.BatchNorm1d(6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 2))


def batches_tracked(path):
    return [checkpoint(path)["model"][f"{layer}.num_batches_tracked"] for layer in (0, 1)]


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


class ByRank(Noisy):
    def __init__(self, change):
        super().__init__(SAMPLES)
        self.change = change

    def __getitem__(self, index):
        return self.change(*super().__getitem__(index), torch.distributed.get_rank())


@pytest.mark.parametrize("which", ["data", "test_set"])
def test_ranks_that_read_different_samples_stop(which):
    as_from_a_set = ByRank(lambda inputs, label, rank: (inputs + os.urandom(1)[0], label ^ rank))
    attempt("--workers=1", ranks=2, **{which: as_from_a_set}).refuses("ranks disagree", "samples")


@pytest.mark.parametrize(
    "change",
    [lambda x, y, rank: (x * (1 + rank * 1e-6), y), lambda x, y, _: (x + random.SystemRandom().random(), y)],
    ids=["rounding", "noise that can't be seeded"],
)
def test_what_is_no_other_sample_stops_neither_the_ranks_nor_a_resume(change):
    interrupt(2, ranks=2, data=ByRank(change))
    assert records(train(ranks=2, data=ByRank(change)).out, "resume") == [{"step": "2"}]


def test_frozen_parameters_and_buffers_may_hold_anything():
    def build_model():
        model = nn.Linear(6, 2)
        model.codes = nn.Parameter(torch.ones(4, dtype=torch.uint8), requires_grad=False)
        model.mask = nn.Parameter(torch.full([4], -math.inf), requires_grad=False)
        model.register_buffer("minimum", torch.tensor(math.inf))
        return model

    assert train(ranks=2, build_model=build_model).err == ""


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


def test_a_model_that_arrives_in_eval_mode_is_trained_and_a_part_that_is_frozen_in_it_stays_so():
    def partly():
        (model := normalised())[1].eval()
        return model

    train(ranks=1, to="whole", build_model=lambda: normalised().eval())
    done = train(ranks=2, data=SAMPLES, build_model=partly).done
    assert [batches_tracked(path) for path in ("whole", "c")] == [[48, 48], [24, 0]]
    (model := normalised().eval()).load_state_dict(checkpoint("c")["model"])  # the score is the saved model's
    loss = SCRIPTS.compute_metrics(model, SCRIPTS.collate(SAMPLES))["loss"].mean().item()
    assert float(done["test_loss"]) == pytest.approx(loss, abs=1e-6)


@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])
def test_ddps_options_cope_with_unused_parameters(option):
    train("--micro-batch-size=6", ranks=2, build_model=with_an_unused_parameter, **with_ddp(**{option: True}))
    assert checkpoint("c")["model"]["unused"] == 1


def test_sparse_gradients_train():
    run = train(
        data=[(torch.tensor([index % 9, index % 5]), index % 2) for index in range(48)],
        build_model=lambda: nn.Sequential(nn.EmbeddingBag(9, 4, sparse=True), nn.Linear(4, 2)),
        build_optimizer=lambda model, args: torch.optim.SGD(model.parameters(), args.lr),
    )
    assert len({line["test_loss"] for line in run.lines}) == 3


def test_with_loader_workers_the_rank_reads_no_sample():
    class Opening(list):
        def __getitem__(self, index):
            assert torch.utils.data.get_worker_info()  # a file that the rank opened would be shared by its workers
            return super().__getitem__(index)

    train("--workers=2", ranks=1, data=Opening(SAMPLES), resumed=lambda now: now.run.first_batch())


def test_generators_that_the_loop_uses_resume_and_differ_by_rank_only_in_the_steps():
    def load_datasets(_):
        (data := Noisy(SAMPLES)).generator = random.Random(0)
        return data, []

    lines = {"ranks": 2, "load_datasets": load_datasets, "step_end": lambda _: see("step", from_the_module())}
    lines["epoch_start"] = lambda now: see("epoch", now.run.train_set.generator.random())
    one, other = train(to="whole", **lines).by_rank
    assert len({*one["step"], *other["step"]}) == 24 and one["epoch"] == other["epoch"]
    before, after = interrupt(6, "--workers=1", **lines).seen, train("--workers=1", **lines).seen
    assert before["step"] + after["step"] == one["step"] and after["epoch"] == one["epoch"][1:]


def test_rank_0_may_prepare_data_for_longer_than_the_timeout_but_its_death_ends_the_wait():
    def preparing(then):
        def load_datasets(_):
            if os.environ["RANK"] == "0":
                time.sleep(7)
                then()
            return SAMPLES, []

        return load_datasets

    dying = start("--timeout=5", ranks=2, to=None, load_datasets=preparing(lambda: os._exit(1)))
    train("--timeout=5", ranks=2, load_datasets=preparing(str))
    dying.wait().fails()


@pytest.mark.parametrize("flag", ["--seed={rank}", "--checkpoint-every=1{rank}", "--cut={rank}"])
def test_ranks_that_differ_in_a_setting_are_refused(flag):
    attempt(flag, ranks=2, setup=lambda: ddp_mnist.FLAGS.add_argument("--cut")).refuses("the ranks disagree")
    assert saved_step() is None


def test_micro_batches_cap_what_the_model_sees():
    def watch(now):
        now.run.model.register_forward_pre_hook(lambda _, inputs: see("sizes", len(inputs[0])))

    run = train("--epochs=1", "--batch-size=8", ranks=1, data=SAMPLES[:16], test_set=SAMPLES[:9], epoch_start=watch)
    assert run.seen["sizes"] == [*[3, 3, 2] * 3, 1]
