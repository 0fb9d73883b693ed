"""The set-ups that ddp_mnist.py is measured against. Under torchrun: train_peers.py NAME DATA_DIR [tensors|tuned]."""

import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchvision import datasets, transforms

import ddp_mnist

BATCH, STEPS = 128, 468
NAME, DATA_DIR, TUNED = sys.argv[1], Path(sys.argv[2]), sys.argv[3:] == ["tuned"]
RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.device_count() else torch.device("cpu")
BACKEND = "nccl" if DEVICE.type == "cuda" else "gloo"
ticks: list[float] = []


def tick() -> None:
    """Leave the first step, in which DDP sets itself up, out of the time."""
    if DEVICE.type == "cuda" and len(ticks) in (0, STEPS - 1):
        torch.cuda.synchronize()
    ticks.append(time.monotonic())


def make_model() -> nn.Module:
    model = ddp_mnist.build_model()
    if not TUNED:
        for parameter in model.parameters():  # back to the default memory layout
            parameter.data = torch.empty(parameter.shape).copy_(parameter.data)
    return model.to(DEVICE)


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 0.003, betas=(0.8, 0.95), fused=TUNED or None)


def make_loader(sharded: bool = False) -> DataLoader:
    if TUNED:
        dataset = ddp_mnist.load_datasets(Namespace(dataset="mnist", data_dir=DATA_DIR, timeout=30))[0]
    elif sys.argv[3:] == ["tensors"]:
        mnist = datasets.MNIST(DATA_DIR)
        dataset = TensorDataset((mnist.data[:, None] / 255 - 0.1307) / 0.3081, mnist.targets)
    else:
        per_sample = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.1307, 0.3081)])
        dataset = datasets.MNIST(DATA_DIR, transform=per_sample)
    order: dict[str, Any] = {"sampler": DistributedSampler(dataset)} if sharded else {"shuffle": True}
    pin = DEVICE.type == "cuda"
    return DataLoader(
        dataset, BATCH // WORLD_SIZE, drop_last=True, collate_fn=ddp_mnist.collate, pin_memory=pin, **order
    )


def loss_of(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    logits = model(inputs.to(DEVICE, non_blocking=True))
    return F.cross_entropy(logits, labels.to(DEVICE, non_blocking=True), label_smoothing=0.2)


def loop(model: nn.Module, optimizer: Any, batches: Iterable[Any]) -> None:
    for batch in batches:
        optimizer.zero_grad()
        loss_of(model, *batch).backward()
        optimizer.step()
        tick()


def tutorial() -> None:
    dist.init_process_group(BACKEND)
    model = DistributedDataParallel(make_model())
    loop(model, make_optimizer(model), make_loader(sharded=True))


def lightning() -> None:
    from lightning import LightningModule, Trainer
    from lightning.pytorch.strategies import DDPStrategy

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = make_model()

        def training_step(self, batch: Any) -> Tensor:
            return loss_of(self.model, *batch)

        def on_train_batch_end(self, *_: Any) -> None:
            tick()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return make_optimizer(self)

    strategy = DDPStrategy(gradient_as_bucket_view=TUNED)
    trainer = Trainer(accelerator=DEVICE.type, devices=WORLD_SIZE, strategy=strategy, max_epochs=1, barebones=TUNED)
    trainer.fit(Module(), make_loader())


if __name__ == "__main__":
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    elif TUNED:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    {"tutorial": tutorial, "lightning": lightning}[NAME]()
    assert len(ticks) == STEPS and dist.get_world_size() == WORLD_SIZE
    if RANK == 0:
        print(f"\ndone samples_per_s={(STEPS - 1) * BATCH / (ticks[-1] - ticks[0]):.0f}", flush=True)
    dist.barrier()
    os._exit(0)  # the peers' ways of shutting down are not under test
