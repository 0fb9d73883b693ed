"""A user's own task, put into the top section alone, trains as it would in a plain loop."""

import itertools
import math
import time
from argparse import Namespace
from functools import partial
from textwrap import dedent

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from harness import TRAIN, edited_copy, records
from released import task as released
from torch import nn
from training import OWN_FIT, SYNTHETIC, at_step, checkpoint

import ddp_mnist

# Dict batches, padding, a loss per token, two learning rates, and sequences with no token to predict.
SEQUENCES = """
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
"""
ARGS = ["--batch-size=11", "--epochs=2", "--lr=0.1", "--checkpoint=c"]


@pytest.fixture(scope="module")
def plain_loop():
    """One sequence at a time, with no padding, no loader and torch's own scheduler."""
    exec(dedent(SEQUENCES), task := {"np": np, "torch": torch, "nn": nn})
    train_set, test_set = task["load_datasets"](None)
    ddp_mnist.seed_everything(torch.device("cpu"), 0)
    model = task["build_model"]()
    optimizer = task["build_optimizer"](model, Namespace(lr=0.1))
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


def numbers(record, keys):
    return {key: float(record[key]) for key in keys}


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 3])
def test_padded_sequences_give_a_plain_loops_weights_and_metrics(launch, tmp_path, hardware, plain_loop, count):
    each_size = """
    def train(model, dataset, job, device, args, *rest, real=train):
        for args.micro_batch_size in None, 1, 2:
            args.checkpoint = Path(f"c{args.micro_batch_size}")
            result = real(copy.deepcopy(model), dataset, job, device, args, *rest)
        return result
    """
    log = "in_a_step = lambda run, loss: run.job.rank or emit('logged', loss=float(loss))"
    script = edited_copy(TRAIN, tmp_path, SEQUENCES, each_size, OWN_FIT, log)
    first, *_ = [run.succeeds() for run in launch.ranks(hardware.exactly(count), script, hardware.flag, *ARGS)]
    assert not first.warnings
    assert [float(line["loss"]) for line in records(first.out, "logged")] == pytest.approx(plain_loop.curve * 3, 1e-10)
    for size in None, 1, 2:
        torch.testing.assert_close(checkpoint(tmp_path / f"c{size}")["model"], plain_loop.weights, rtol=0, atol=1e-10)
    for line, expected in zip(records(first.out, "epoch="), plain_loop.epochs * 3, strict=True):
        assert numbers(line, line) == pytest.approx(expected, abs=1e-6)
    (done,) = records(first.out, "done")
    assert (done["test_loss"], done["test_samples"]) == (line["test_loss"], "23")


@pytest.mark.slow
def test_every_rank_gets_the_kept_values_of_the_whole_test_set_in_its_order(launch, tmp_path, hardware, plain_loop):
    tokens = """
    def compute_metrics(model, batch, real=compute_metrics):
        (labels,) = batch["ids"][1]
        return real(model, batch) | {"token": labels[labels >= 0]}

    def fit(run):
        run.args.micro_batch_size = 2 + run.job.rank  # as for unlike GPUs
        metrics = run.test(0, keep=["length", "token"])
        print("kept", metrics["length"].tolist(), metrics["token"].tolist(), flush=True)
    """
    script = edited_copy(TRAIN, tmp_path, SEQUENCES, tokens)
    lengths = [len(sample) - 1 for sample in plain_loop.test_set]
    expected = f"kept {lengths} {[token for sample in plain_loop.test_set for token in sample[1:].tolist()]}"
    for run in launch.ranks(hardware.exactly(3), script, hardware.flag, *ARGS):
        assert expected in run.succeeds().out


@pytest.mark.slow
def test_a_resume_keeps_each_groups_peak_and_the_whole_epochs_loss(launch, tmp_path, hardware, plain_loop):
    dies = edited_copy(TRAIN, tmp_path, SEQUENCES, "lr_factor = lambda s, t, f=lr_factor: f(s, t) + 0 // (s - 6)")
    launch.ranks(1, dies, hardware.flag, *ARGS, "--checkpoint-every=1")[0].fails("ZeroDivisionError")
    script = edited_copy(TRAIN, tmp_path, SEQUENCES)
    out = launch.ranks(1, script, hardware.flag, *ARGS, "--micro-batch-size=3")[0].succeeds().out
    (line,) = records(out, "epoch=")
    assert "resume step=5" in out and numbers(line, line) == pytest.approx(plain_loop.epochs[1], abs=1e-6)
    torch.testing.assert_close(checkpoint(tmp_path / "c")["model"], plain_loop.weights, rtol=0, atol=1e-10)


def test_micro_batches_cap_the_model_and_gradients_are_exchanged_once_a_step(train, monkeypatch):
    sizes, exchanges = [], []

    def count(_, bucket):
        exchanges.append(bucket)
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    def counting_ddp(*args, real=ddp_mnist.DistributedDataParallel, **kwargs):
        (ddp := real(*args, **kwargs)).register_comm_hook(None, count)
        return ddp

    monkeypatch.setattr(ddp_mnist, "DistributedDataParallel", counting_ddp)
    (model := ddp_mnist.build_model()).register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    train(model, test_set=ddp_mnist.draw_digits(9, 1), micro_batch_size=3)
    assert sizes == [3, *[3, 3, 2] * 2, 3, 3, 3] and len(exchanges) == 1 + 2  # the warm-up comes first


@pytest.mark.parametrize("form", ["scalar", "skips"])
def test_a_regression_with_a_scalar_loss_or_with_no_items(train, monkeypatch, form):
    def compute_metrics(model, batch):
        inputs, targets = batch
        if form == "scalar":
            return {"loss": F.mse_loss(model(inputs), targets)}
        return {"loss": (model(inputs) - targets) ** 2 if targets.sum() > 0 else torch.empty(0)}

    monkeypatch.setattr(ddp_mnist, "compute_metrics", compute_metrics)
    monkeypatch.setattr(ddp_mnist, "build_optimizer", lambda model, _: torch.optim.SGD(model.parameters(), 0.5))
    monkeypatch.setattr(ddp_mnist, "lr_factor", lambda *_: 1)
    targets = [1.0, 2.0, 4.0, 8.0, -5.0]
    data, report = [(torch.ones(1), torch.tensor([target])) for target in targets], {}
    model = nn.Linear(1, 1, bias=False)  # one such step lands on the mean target
    train(model, data, data, report, batch_size=5, micro_batch_size=2 if form == "scalar" else 1)
    counted = targets if form == "scalar" else targets[:4]
    assert model.weight.item() == pytest.approx(np.mean(counted))
    assert float(report["test_loss"]) == pytest.approx(np.var(counted))


def test_unused_parameters_fail_as_the_readme_says_and_ddps_option_cures_it(train, monkeypatch):
    def model():
        (model := nn.Linear(28, 10)).unused = nn.Parameter(torch.ones(1))
        return nn.Sequential(nn.AvgPool2d((28, 1)), nn.Flatten(), model)

    with pytest.raises(RuntimeError, match="Expected to have finished reduction in the prior iteration"):
        train(model())
    with_option = partial(ddp_mnist.DistributedDataParallel, find_unused_parameters=True)
    monkeypatch.setattr(ddp_mnist, "DistributedDataParallel", with_option)
    assert train(model(), micro_batch_size=3)[0] == 2


def test_the_default_metrics_are_right_for_a_label_per_pixel(train):
    torch.manual_seed(0)
    images, labels, report = torch.randn(16, 1, 5, 6), torch.randint(3, (16, 5, 6)), {}
    data = list(zip(images, labels, strict=True))
    train(model := nn.Conv2d(1, 3, 1), data, data, report)
    assert report["test_accuracy"] == f"{(model(images).argmax(1) == labels).double().mean():.4f}"
    expected = F.cross_entropy(model(images), labels, label_smoothing=0.2).item()
    assert float(report["test_loss"]) == pytest.approx(expected)


def test_class_weights_without_a_reduction_do_not_depend_on_the_micro_batches(train, monkeypatch):
    def compute_metrics(model, batch):
        return {"loss": F.cross_entropy(model(batch[0]), batch[1], torch.tensor([1.0, 9]).double(), reduction="none")}

    monkeypatch.setattr(ddp_mnist, "compute_metrics", compute_metrics)
    models = [released.Model(), released.Model()]
    for model, size in zip(models, [None, 1], strict=True):
        train(model, released.SAMPLES, micro_batch_size=size, checkpoint=None)
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=1e-12)


@pytest.mark.parametrize("which", ["dataset", "test_set"])
def test_an_iterable_data_set_is_refused(train, which):
    with pytest.raises(ddp_mnist.Stop, match=r"IterableDataset.*map-style"):
        train(**{which: torch.utils.data.ChainDataset([])})


GROWING = """
    class Positions(nn.Linear):
        '''Keeps a table of positions, and extends it when a longer sequence comes.'''

        def __init__(self):
            super().__init__(1, 1)
            self.length = 2
            self.register_buffer("table", torch.zeros(2), persistent=False)
            self.register_buffer("calls", torch.tensor(0))

        def forward(self, x):
            self.calls = self.calls + self.training
            if x.shape[1] > self.length:
                self.length, self.table = x.shape[1], torch.arange(x.shape[1]) / 10
            return super().forward(x + self.table[torch.arange(x.shape[1]), None]).mean((1, 2))

    build_model = Positions
    load_datasets = lambda args: [[torch.ones(3 + i, 1) for i in range(8)]] * 2
    collate = lambda batch: nn.utils.rnn.pad_sequence(batch, batch_first=True)
    compute_metrics = lambda model, batch: {"loss": model(batch) ** 2}
"""


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_a_buffer_may_grow_alone_or_with_the_readmes_option_for_ddp(launch, tmp_path, count):
    option = "DistributedDataParallel = partial(DistributedDataParallel, broadcast_buffers=False)" * (count > 1)
    script = edited_copy(TRAIN, tmp_path, GROWING, option)
    for run in launch.ranks(count, script, "--device=cpu", "--batch-size=2", "--epochs=2", "--checkpoint=c"):
        run.succeeds()
    assert checkpoint(tmp_path / "c")["model"]["calls"] == 8  # the warm-up is not counted


def test_checkpointing_beside_unused_parameters_fails_as_the_readme_says_unless_not_reentrant(train, monkeypatch):
    class Checkpointed(nn.Linear):
        def forward(self, x):
            x = x.flatten(1).requires_grad_()
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=reentrant)

    with_option = partial(ddp_mnist.DistributedDataParallel, find_unused_parameters=True)
    monkeypatch.setattr(ddp_mnist, "DistributedDataParallel", with_option)
    reentrant = True
    with pytest.raises(RuntimeError, match="Expected to mark a variable ready only once"):
        train(Checkpointed(784, 10))
    reentrant = False
    assert train(Checkpointed(784, 10))[0] == 2


def normalised():
    return nn.Sequential(nn.BatchNorm2d(1), nn.BatchNorm2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(784, 10))


def test_a_model_that_arrives_in_eval_mode_is_trained_in_train_mode(train, capsys):
    train(model := normalised().eval(), test_set=ddp_mnist.draw_digits(4, 1), epochs=2)
    assert model[0].num_batches_tracked == 4 and capsys.readouterr().err == ""


def test_a_frozen_part_stays_in_eval_mode_through_evaluations_with_a_note(train, capsys):
    (model := normalised())[1].eval()
    train(model, test_set=ddp_mnist.draw_digits(4, 1), epochs=2)
    assert (model[0].num_batches_tracked, model[1].num_batches_tracked) == (4, 0)
    assert "1 module(s), from 1 on, stay in eval mode" in capsys.readouterr().err


def test_each_epoch_is_evaluated_once_and_changes_neither_weights_nor_speed(train, monkeypatch):
    ticks, reads, results = itertools.count(), [], []

    class Slow(list):
        def __getitem__(self, index):
            reads.append(torch.rand(1))
            return super().__getitem__(index)

    # A clock on which a read of the test set takes an hour, and all else next to nothing.
    monkeypatch.setattr(time, "monotonic", lambda: 3600 * len(reads) + next(ticks) / 1000)
    for test_set in [], Slow([ddp_mnist.draw_digits(1, 1)[0]]):
        torch.manual_seed(0)
        _, speed = train(model := normalised(), test_set=test_set, epochs=3, checkpoint=None)
        results.append(model.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert len(reads) == 3 and speed > 48


def test_a_data_set_that_opens_its_file_on_first_use_is_read_only_in_loader_workers(train):
    class Lazy(list):
        def __getitem__(self, index):
            assert torch.utils.data.get_worker_info(), "the rank's file handle would be shared by its workers"
            return super().__getitem__(index)

    data = Lazy(ddp_mnist.draw_digits(16, 0))
    assert train(dataset=data, test_set=data, workers=2, epochs=2)[0] == 4


def test_loader_workers_show_the_users_data_set_and_use_its_getitems(train):
    class Batched(list):
        def __getitems__(self, indices):
            assert torch.utils.data.get_worker_info().dataset is self and type(indices) is list
            return [list.__getitem__(self, index) for index in indices]

        __getitem__ = None

    data = Batched(ddp_mnist.draw_digits(16, 0))
    assert train(dataset=data, test_set=data, workers=1)[0] == 2
    assert len(ddp_mnist.load(data, [[0, 1], [2]], torch.device("cpu"), 1)) == 2


@pytest.mark.parametrize(("new_workers", "epochs_seen"), [(False, [0, 0]), (True, [1, 2])])
def test_what_the_loop_sets_on_the_data_set_reaches_only_new_workers(train, monkeypatch, new_workers, epochs_seen):
    def fit(run):
        for epoch in run.epochs():
            data[:] = [epoch] * 8
            for _ in run.steps(epoch, new_workers=new_workers):
                seen.append(next(run.micro_batches())[0])

    data, seen = [0] * 8, []
    monkeypatch.setattr(ddp_mnist, "fit", fit)
    train(dataset=data, workers=1, epochs=2, checkpoint=None)
    assert seen == epochs_seen


def test_one_rank_may_unfreeze_without_a_warning(train, monkeypatch, capsys):
    (model := ddp_mnist.build_model())[0].requires_grad_(False)
    monkeypatch.setattr(ddp_mnist, "lr_factor", lambda *_: model.requires_grad_(True) and 1)
    train(model)
    assert model[0].weight.grad is not None and capsys.readouterr().err == ""


@pytest.mark.slow
def test_ranks_that_disagree_are_refused_with_both_values(launch, tmp_path, hardware):
    each_difference = """
    def train(model, dataset, job, device, args, *_, real=train):
        for key in "seed", "lr", "epochs", "batch_size", "samples", "test_samples":
            mine = argparse.Namespace(**vars(args), samples=256, test_samples=9)
            vars(mine)[key] += job.rank
            try:
                real(model, draw_digits(mine.samples, 0), job, device, mine, draw_digits(mine.test_samples, 1))
            except Stop as stop:
                print(stop, flush=True)
        return real(model, dataset, job, device, argparse.Namespace(**vars(args) | {"seed": job.rank}))
    """
    script = edited_copy(TRAIN, tmp_path, each_difference, at_step(1, 0, "print('stepped')"))
    first, second = launch.ranks(hardware.exactly(2), script, SYNTHETIC, hardware.flag)
    first.refuses("disagree: seed=0 on rank 0, but seed=1 on rank 1")
    second.refuses()
    for key, value in {"lr": 0.01, "epochs": 1, "batch_size": 128, "samples": 256, "test_samples": 9}.items():
        assert f" {key}={value} on rank 0, but {key}={value + 1} on rank 1" in first.out
    assert "stepped" not in first.out


@pytest.mark.slow
def test_labels_from_a_set_are_warned_of_and_random_augmentation_is_not(launch, tmp_path):
    labels = """
    class Noisy(list):
        def __getitem__(self, index):
            return torch.rand(1, 28, 28) + random.random() + np.random.rand(), super().__getitem__(index)

    def train(model, dataset, job, device, args, *_, real=train):
        for order in sorted, list:
            sys.stderr.write(f"<{order.__name__}>")
            classes = order({f"class{index}" for index in range(10)})
            result = real(model, Noisy(classes.index(f"class{i % 10}") for i in range(128)), job, device, args)
        return result
    """
    script, env = edited_copy(TRAIN, tmp_path, labels), {"PYTHONHASHSEED": "{rank}"}
    first, _ = [run.succeeds() for run in launch.ranks(2, script, SYNTHETIC, "--device=cpu", "--workers=1", env=env)]
    assert first.err.startswith("<sorted><list>warning:") and "different samples" in first.err and "a set" in first.err


def test_a_batch_whose_keys_are_attributes_too_is_moved(train, monkeypatch):
    class Attributes(dict):
        __getattr__ = dict.__getitem__

        def __copy__(self):
            return Attributes(self)

    def compute_metrics(model, batch, real=ddp_mnist.compute_metrics):
        return real(model, (batch.inputs, batch.labels))

    monkeypatch.setattr(ddp_mnist, "collate", lambda batch: Attributes(batch._asdict()))
    monkeypatch.setattr(ddp_mnist, "compute_metrics", compute_metrics)
    assert train(test_set=ddp_mnist.draw_digits(4, 1))[0] == 2


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=["integers", "a mask of -inf"])
def test_frozen_parameters_may_hold_anything(train, dtype):
    codes = torch.ones(4, dtype=dtype) if dtype == torch.uint8 else torch.full([4], -math.inf)
    (model := ddp_mnist.build_model()).codes = nn.Parameter(codes, requires_grad=False)
    assert train(model)[0] == 2


@pytest.mark.parametrize(
    ("make", "allowed"),
    [
        (lambda labels: list(map(str, labels)), "tensors only"),
        (lambda labels: labels.sum(), "no scalars"),
        (lambda labels: labels.expand(len(labels), -1), "one shape in all batches"),
    ],
    ids=["strings", "scalar", "ragged"],
)
def test_a_value_that_cannot_be_kept_is_named_with_what_is_allowed(train, monkeypatch, make, allowed):
    monkeypatch.setattr(ddp_mnist, "compute_metrics", lambda _, batch: {"mine": make(batch.labels)})
    monkeypatch.setattr(ddp_mnist, "fit", lambda run: run.test(0, keep=["mine"]))
    with pytest.raises(ddp_mnist.Stop, match=f"'mine'.*{allowed}"):
        train(test_set=ddp_mnist.draw_digits(11, 1))


def test_a_bfloat16_part_fails_in_the_test_as_the_readme_says_and_autocast_cures_it(train, monkeypatch):
    def partly_bf16():
        frozen = nn.Linear(784, 16, dtype=torch.bfloat16).requires_grad_(False)
        return nn.Sequential(nn.Flatten(), frozen, nn.Linear(16, 10))

    def compute_metrics(model, batch, real=ddp_mnist.compute_metrics):
        with torch.autocast(batch.inputs.device.type, torch.bfloat16):
            return real(model, batch)

    options = {"test_set": ddp_mnist.draw_digits(4, 1), "bf16": True, "checkpoint": None, "report": {}}
    with pytest.raises(RuntimeError, match="must have the same dtype"):
        train(partly_bf16(), **options)
    monkeypatch.setattr(ddp_mnist, "compute_metrics", compute_metrics)
    assert train(partly_bf16(), **options)[0] == 2 and float(options["report"]["test_loss"]) > 0
