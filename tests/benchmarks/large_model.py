"""One forward pass for each of 256 inputs, through 1.2 GB of weights that are in a file.

large_model.py module|function LAYERS WORKERS, or under torchrun: large_model.py split LAYERS. Each process of
the static split loads the model for itself. "save LAYERS" writes the weights.
"""

import os
import sys
import time
from functools import partial

import torch
from torch import nn

from multi_gpu_inference import emit, run

WIDTH, INPUTS = 4096, 256


def layers(count: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(count)), nn.ReLU())


def build(count: int) -> nn.Module:
    """As frugally as torch can: no random weights are made only to be replaced."""
    with torch.device("meta"):
        model = layers(count)
    model.load_state_dict(torch.load(f"weights{count}.pt"), assign=True)
    return model


def ours(kind: str, count: int, workers: int) -> float:
    model = build(count) if kind == "module" else partial(build, count)
    inputs = [(str(index), torch.ones(WIDTH)) for index in range(INPUTS)]
    return run(inputs, None, "outputs", model=model, nprocs=workers)["items_per_s"]


def split(count: int) -> float:
    torch.distributed.init_process_group("gloo")
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    device = f"cuda:{rank % torch.cuda.device_count()}" if torch.cuda.is_available() else "cpu"
    model = build(count).to(device)
    os.makedirs("outputs", exist_ok=True)
    torch.distributed.barrier()
    began = time.time()
    with torch.inference_mode():
        for indices in torch.arange(INPUTS)[rank::ranks].split(8):
            for index, row in zip(indices, model(torch.ones(len(indices), WIDTH).to(device)).cpu(), strict=True):
                torch.save(row.clone(), f"outputs/{index}.pt")
    torch.distributed.barrier()
    return INPUTS / (time.time() - began)


def main(kind: str, count: str, workers: str = "1") -> None:
    if kind == "save":
        return torch.save(layers(int(count)).state_dict(), f"weights{count}.pt")
    speed = split(int(count)) if kind == "split" else ours(kind, int(count), int(workers))
    if os.environ.get("RANK", "0") == "0":
        emit("done", items_per_s=speed, work_s=INPUTS / speed, ended_at=time.time())
    if kind == "split":
        os._exit(0)  # the peer's way of shutting down is not under test


if __name__ == "__main__":
    main(*sys.argv[1:])
