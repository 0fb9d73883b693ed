"""A Triton kernel's launch in CPU time, under torch.compile and compile_shared. Needs a GPU or the stand-in."""

import time
from statistics import median

import torch
from torch import Tensor, nn

from compile_cache_share import compile_shared

KERNELS, CALLS, TURNS = 32, 100, 20


# One launch for each tensor, of a kernel that is too small to hold the CPU up. The contenders share no code, since
# Inductor would reuse a kernel along with its launcher, and Dynamo would try one contender's guards for another.
class Sines(nn.Module):
    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return [tensor.sin() for tensor in tensors]


class Cosines(nn.Module):
    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return [tensor.cos() for tensor in tensors]


class Tangents(nn.Module):
    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return [tensor.tan() for tensor in tensors]


def main() -> None:
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    tensors = [torch.ones(256, device="cuda") for _ in range(KERNELS)]
    contenders = {
        "plain": torch.compile(Sines()),
        "shared": compile_shared(Cosines(), lambda model: model(tensors)),
        "moving": compile_shared(Tangents(), lambda model: model(tensors), bundle_path="bundle"),
    }
    microseconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(TURNS):
        for name, function in contenders.items():
            function(tensors)
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(CALLS):
                function(tensors)
            microseconds[name].append((time.perf_counter() - began) / (CALLS * KERNELS) * 1e6)
    print("done", *(f"{name}={median(values)}" for name, values in microseconds.items()))


if __name__ == "__main__":
    main()
