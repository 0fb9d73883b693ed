"""One forward pass for each input, through 1.2 GB of weights that are in a file.

large_model.py module|function LAYERS INPUTS WORKERS, or under torchrun: large_model.py split LAYERS INPUTS. Each
process of the static split loads the model for itself. "save LAYERS" writes the weights.
"""

import os
import sys
from functools import partial

import torch
from torch import nn

from multi_gpu_inference import run

WIDTH = 4096


def layers(count: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(count)), nn.ReLU())


def build(count: int) -> nn.Module:
    """As frugally as torch can: no random weights are made only to be replaced."""
    with torch.device("meta"):
        model = layers(count)
    model.load_state_dict(torch.load(f"weights{count}.pt"), assign=True)
    return model


def ours(kind: str, count: int, inputs: int, workers: int) -> None:
    model = build(count) if kind == "module" else partial(build, count)
    run(((index, torch.ones(WIDTH)) for index in range(inputs)), None, "outputs", model=model, nprocs=workers)


def split(count: int, inputs: int) -> None:
    bytearray(30 << 20)  # as our workers do: glibc then keeps freed memory for reuse
    torch.distributed.init_process_group("gloo")
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    device = f"cuda:{rank % torch.cuda.device_count()}" if torch.cuda.is_available() else "cpu"
    model = build(count).to(device)
    os.makedirs("outputs", exist_ok=True)
    with torch.inference_mode():
        for indices in torch.arange(inputs)[rank::ranks].split(8):
            for index, row in zip(indices, model(torch.ones(len(indices), WIDTH).to(device)).cpu(), strict=True):
                torch.save(row.clone(), f"outputs/{index}.pt")
    torch.distributed.barrier()
    os._exit(0)  # the peer's way of shutting down is not under test


def main(kind: str, *numbers: int) -> None:
    if kind == "save":
        torch.save(layers(*numbers).state_dict(), f"weights{numbers[0]}.pt")
    elif kind == "split":
        split(*numbers)
    else:
        ours(kind, *numbers)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
