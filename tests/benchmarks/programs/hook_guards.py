"""What it costs in each call that compile_shared has every layer checked for new hooks."""

import time
from statistics import median

import torch
from torch import Tensor, nn

from compile_cache_share import compile_shared

LAYERS, CALLS, TURNS = 200, 100, 30


# The contenders share no code, or Dynamo would try one's guards for the other.
class Plain(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)


class Shared(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)


@torch.no_grad()
def main() -> None:
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    torch.set_num_threads(1)
    x = torch.ones(1, 8)
    plain, shared = (kind(*(nn.Linear(8, 8, bias=False) for _ in range(LAYERS))) for kind in (Plain, Shared))
    plain = torch.compile(plain)
    plain(x)  # first, since compile_shared turns the guards on for all that is compiled after it
    contenders = {"plain": plain, "shared": compile_shared(shared, lambda model: model(x))}
    microseconds: dict[str, list[float]] = {name: [] for name in contenders}
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(TURNS):
            for name, model in contenders.items():
                began = time.perf_counter()
                for _ in range(CALLS):
                    model(x)
                microseconds[name].append((time.perf_counter() - began) / CALLS * 1e6)
    print("done", *(f"{name}={median(values)}" for name, values in microseconds.items()))


if __name__ == "__main__":
    main()
