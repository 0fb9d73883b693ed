"""Train as ddp_mnist.py does, but let only rank 0 compile.

python compiled_training.py --compile

The ranks must divide --batch-size evenly, or some meet a shape that rank 0 has not compiled.
"""

import argparse
from typing import Any

from torch.nn.parallel import DistributedDataParallel

import ddp_mnist
from compile_cache_share import compile_shared, pin_gpu
from ddp_mnist import Run, build_optimizer, lr_factor


def worker(job: Any, url: str, args: argparse.Namespace) -> None:
    """The GPU's index is in torch's cache key, so every rank needs its own as cuda:0."""
    ddp_mnist.worker(job if args.device == "cpu" else pin_gpu(job), url, args)


def fit(run: Run) -> None:
    optimizer = build_optimizer(run.model, run.args)
    run.resume(optimizer)
    task = run.model_with_loss
    if run.args.compile:  # before DDP, whose backward would wait for the other ranks
        batch = run.first_batch()  # out here, since all ranks must call it together
        task = compile_shared(task, lambda task: task(batch).sum().backward())
    ddp = DistributedDataParallel(task, gradient_as_bucket_view=True)

    for epoch in run.epochs():
        for step in run.steps(epoch):
            run.backward(ddp)
            optimizer.param_groups[0]["lr"] = run.args.lr * lr_factor(step, run.total)
            optimizer.step()
        run.test(epoch)


if __name__ == "__main__":
    ddp_mnist.main(worker=worker, fit=fit)
