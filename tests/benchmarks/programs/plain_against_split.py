"""plain_inference.py's predict against a static split: plain_against_split.py ours|split even|uneven|small BATCHES.

Both end with every result in the main process, in order. PYTHONPATH must hold plain_inference.py's folder.
"""

import sys
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.multiprocessing as mp
from plain_inference import predict
from torch import Tensor, nn

WORKERS, WIDTH = 2, 256
# The rows of a batch in each quarter of the job. Uneven ones are sorted, as texts by length often are.
ROWS = {"even": [192] * 4, "uneven": [48, 96, 288, 336], "small": [12] * 4}


def build(device: torch.device) -> Callable[[Tensor], Tensor]:
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(128))).to(device)
    return lambda batch: model(batch.to(device))[:, :8].cpu().clone()


def batches(costs: str, count: int, indices: Iterable[int]) -> Iterator[Tensor]:
    return (torch.ones(ROWS[costs][4 * index // count], WIDTH) for index in indices)


@torch.no_grad()
def share(index: int, costs: str, count: int) -> None:
    torch.set_num_threads(torch.get_num_threads() // WORKERS or 1)
    gpus = torch.cuda.device_count()
    model = build(torch.device(f"cuda:{index % gpus}" if gpus else "cpu"))
    mine = range(index * count // WORKERS, (index + 1) * count // WORKERS)
    torch.save(list(map(model, batches(costs, count, mine))), f"share{index}.pt")


def main(kind: str, costs: str, count: int) -> None:
    if kind != "split":
        results = list(predict(build, batches(costs, count, range(count)), WORKERS))
    else:
        mp.spawn(share, (costs, count), WORKERS)
        results = [result for index in range(WORKERS) for result in torch.load(f"share{index}.pt")]
    assert len(results) == count


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
