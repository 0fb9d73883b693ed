"""The training loop against a bare, hand-tuned DDP loop. Run under torchrun: train_against_bare_loop.py DATA_DIR.

Whole runs differ by more than the two loops do, so this takes many short turns in the same processes.
"""

import os
import sys
import time
from argparse import Namespace
from statistics import median

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import ddp_mnist
from ddp_mnist import Job

TURNS, STEPS = 24, 50


def ours(model: nn.Module, digits: Dataset, job: Job, device: torch.device, args: Namespace) -> float:
    return ddp_mnist.train(model, digits, job, device, args)[1]


def bare(model: nn.Module, digits: Dataset, job: Job, device: torch.device, args: Namespace) -> float:
    """Our model, data set and optimizer, with no seeding, counting, checks or schedule."""
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = ddp_mnist.build_optimizer(model, args)
    options = {"sampler": DistributedSampler(digits), "collate_fn": ddp_mnist.collate}
    loader = DataLoader(digits, args.batch_size // job.world_size, pin_memory=device.type == "cuda", **options)
    ddp(next(iter(loader)).inputs.to(device)).sum().backward()  # ours leaves its warm-up out of the time too
    began = time.monotonic()
    for inputs, labels in loader:
        optimizer.zero_grad()
        logits = ddp(inputs.to(device, non_blocking=True))
        loss = F.cross_entropy(logits, labels.to(device, non_blocking=True), label_smoothing=0.2)
        loss.backward()
        optimizer.step()
    loss.item()
    return STEPS * args.batch_size / (time.monotonic() - began)


LOOPS = {"ours": ours, "bare": bare, "bare_again": bare}


def main(data_dir: str) -> None:
    sys.argv[1:] = ["--dataset=mnist", f"--data-dir={data_dir}", "--lr=0.003"]
    args, job = ddp_mnist.parse_args(), ddp_mnist.find_job()
    device = ddp_mnist._prepare_device(job, args)
    ddp_mnist.connect(job, "env://", device, args.timeout)
    mnist, size = ddp_mnist.load_datasets(args)[0], STEPS * args.batch_size
    digits = ddp_mnist.Digits("mnist", mnist.images[:size, 0].numpy(), mnist.labels[:size].numpy())
    names, speeds = list(LOOPS), {name: [] for name in LOOPS}
    for turn in range(TURNS):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            speeds[name].append(LOOPS[name](ddp_mnist.build_model().to(device), digits, job, device, args))
    ratios = {name: median((torch.tensor(speeds[name]) / torch.tensor(speeds["bare"])).tolist()) for name in names}
    if job.rank == 0:
        ddp_mnist.emit("done", **ratios)
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
