"""Train a classifier with class weights, keep the model with the best macro-F1, and stop early.

pip install scikit-learn
python imbalanced_classifier.py --epochs 50 --checkpoint run.pt

The data is generated: put yours in load_datasets. The learning rate is halved when the score
stalls. The best weights go to --best. With --balance, a sampler draws all classes equally often, in
place of the weights.
"""

import argparse
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import make_classification
from sklearn.metrics import f1_score
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import TensorDataset

import ddp_mnist
from ddp_mnist import FLAGS, Job, Run, build_optimizer, emit
from ddp_mnist import shards as shuffled_shards

FLAGS.add_argument("--patience", type=int, default=3, help="epochs to wait for a better score")
FLAGS.add_argument("--best", type=Path, default="best.pt", help="the file for the best weights")
FLAGS.add_argument("--balance", action="store_true", help="sample by class, and don't weight")
FLAGS.add_argument("--max-steps", type=int, default=10**9, help="stop for good after so many")
TRAIN, TEST = slice(1500), slice(1500, None)


@cache
def read_data() -> tuple[Tensor, Tensor, Tensor]:
    """Features, labels and weights. Each sample has the weight of its class."""
    shares = [0.85, 0.1, 0.05]
    x, y = make_classification(2000, n_informative=5, n_classes=3, weights=shares, random_state=0)
    features, labels = torch.tensor(x).float(), torch.tensor(y)
    counts = labels[TRAIN].bincount()
    return features, labels, (counts.float().mean() / counts)[labels]


def load_datasets(args: argparse.Namespace) -> tuple[TensorDataset, TensorDataset]:
    features, labels, weights = read_data()
    if args.balance:  # or the rare classes would be favoured twice
        weights = torch.ones_like(weights)
    return (
        TensorDataset(features[TRAIN], labels[TRAIN], weights[TRAIN]),
        TensorDataset(features[TEST], labels[TEST], weights[TEST]),
    )


def shards(size: int, steps: range, job: Job, args: argparse.Namespace) -> Iterator[list[int]]:
    """All ranks draw one batch from (seed, step) and take their parts, so a resume is exact."""
    if not args.balance:
        yield from shuffled_shards(size, steps, job, args)
        return
    _, _, weights = read_data()
    ends = weights[TRAIN].double().cumsum(0).numpy()  # each sample gets a stretch of this line
    for done in steps:
        points = np.random.RandomState([args.seed, done]).uniform(0, ends[-1], args.batch_size)
        yield ends.searchsorted(points)[job.rank :: job.world_size].tolist()


def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 3))


def compute_metrics(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    features, labels, weights = batch
    logits = model(features)
    # Not a weighted mean: that divides by this micro-batch's weights, and so cancels them.
    loss = weights * F.cross_entropy(logits, labels, reduction="none")
    return {"loss": loss, "label": labels, "prediction": logits.argmax(1)}


def fit(run: Run) -> None:
    optimizer = build_optimizer(run.model, run.args)
    scheduler = ReduceLROnPlateau(optimizer, mode="max", factor=0.5, patience=1)
    run.resume(optimizer, scheduler=scheduler)
    if run.step >= run.args.max_steps:  # a rerun would otherwise train on after the `return` below
        return
    if run.args.compile:
        run.model_with_loss.compile()
    ddp = DistributedDataParallel(run.model_with_loss, gradient_as_bucket_view=True)

    for epoch in run.epochs():
        for step in run.steps(epoch):
            run.backward(ddp)
            optimizer.step()
            if step >= run.args.max_steps:
                return

        # F1 is no mean over samples, so it needs all of them. Every rank gets the same score.
        metrics = run.test(epoch, keep=["label", "prediction"])
        score = f1_score(metrics["label"], metrics["prediction"], average="macro")
        scheduler.step(score)
        if score > run.state.get("best_f1", -1):
            run.state.update(best_f1=score, best_epoch=epoch)
            run.save_weights(run.args.best)
        if run.job.rank == 0:
            lr = optimizer.param_groups[0]["lr"]
            emit("score", epoch=epoch, macro_f1=score, lr=lr, **run.state)
        if epoch - run.state["best_epoch"] >= run.args.patience:
            break


if __name__ == "__main__":
    ddp_mnist.main(
        load_datasets=load_datasets,
        build_model=build_model,
        compute_metrics=compute_metrics,
        fit=fit,
        shards=shards,
    )
