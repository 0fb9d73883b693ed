"""The training loop against a bare, hand-tuned DDP loop, a tuned Accelerate and an untuned loop.

Whole runs differ by more than the loops do, so this takes many short turns in the same processes.
Run it under torchrun, with MNIST in data/.
"""

import time
from argparse import Namespace
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ddp_mnist
from ddp_mnist import Digits, Run, build_model, build_optimizer, collate, load_datasets, lr_factor

TURNS, STEPS = 20, 50
digits: Any = None


def load_some(args: Namespace) -> tuple[Digits, list]:
    global digits
    mnist, size = load_datasets(args)[0], STEPS * args.batch_size
    digits = Digits("mnist", mnist.images[:size, 0].numpy(), mnist.labels[:size].numpy())
    return digits, []


def ours(run: Run) -> Callable[[int], None]:
    optimizer = build_optimizer(run.model, run.args)
    ddp = DistributedDataParallel(run.model_with_loss, gradient_as_bucket_view=True)

    def turn(epoch: int) -> None:
        for step in run.steps(epoch):
            run.backward(ddp)
            optimizer.param_groups[0]["lr"] = run.args.lr * lr_factor(step, run.total)
            optimizer.step()

    return turn


def peer(run: Run, accelerated: bool = False, tuned: bool = True) -> Callable[[int], None]:
    """Our model, data set and optimizer, with no seeding, counting, checks or schedule."""
    model = build_model().to(run.device)
    optimizer, backward, samples = build_optimizer(model, run.args), torch.Tensor.backward, digits
    if not tuned:  # torch's default layout and optimizer, and one read for each image
        for weight in model.parameters():
            weight.data = weight.new_empty(weight.shape).copy_(weight.data)
        optimizer, samples = torch.optim.AdamW(model.parameters(), run.args.lr), TensorDataset(*digits[:])
    order = {"shuffle": True} if accelerated else {"sampler": DistributedSampler(digits)}
    size, pin = run.args.batch_size // run.job.world_size, run.device.type == "cuda"
    loader = DataLoader(samples, size, collate_fn=collate, pin_memory=pin, **order)
    if accelerated:
        options = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
        accelerator = Accelerator(cpu=run.device.type == "cpu", kwargs_handlers=[options])
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        backward = accelerator.backward
    else:
        model = DistributedDataParallel(model, gradient_as_bucket_view=tuned)
    assert len(loader) == STEPS and isinstance(model, DistributedDataParallel)

    def turn(_: int) -> None:
        for inputs, labels in loader:
            optimizer.zero_grad()
            logits = model(inputs.to(run.device, non_blocking=True))
            backward(loss := F.cross_entropy(logits, labels.to(run.device, non_blocking=True), label_smoothing=0.2))
            optimizer.step()
        loss.item()

    return turn


def fit(run: Run) -> None:
    loops = {"ours": ours(run), "bare": peer(run), "bare_again": peer(run), "accelerate": peer(run, accelerated=True)}
    loops["untuned"] = peer(run, tuned=False)
    names, seconds = list(loops), {name: [] for name in loops}
    for epoch in run.epochs():
        first = epoch % len(names)
        for name in names[first:] + names[:first]:
            began = time.monotonic()
            loops[name](epoch)
            seconds[name].append(time.monotonic() - began)

    def speed(name: str, against: str) -> float:
        return median(theirs / own for own, theirs in zip(seconds[name], seconds[against], strict=True))

    if run.job.rank == 0:
        ratios = {name: speed("ours", name) for name in ("bare", "accelerate", "untuned")}
        ddp_mnist.emit("ratios", **ratios, noise=speed("bare_again", "bare"))


if __name__ == "__main__":
    ddp_mnist.FLAGS.set_defaults(dataset="mnist", epochs=TURNS, lr=0.003)
    ddp_mnist.main(load_datasets=load_some, fit=fit)
