"""plain_training.py against itself without its seeding and its agreement to stop, in turns within the same processes.

Run under torchrun: plain_against_bare_loop.py DATA_DIR ours=PROGRAM [NAME=PROGRAM ...].
"""

import os
import sys
import time
from argparse import Namespace
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import Subset

TURNS, STEPS = 24, 50


def program(path: str, bare: bool = False) -> dict[str, Any]:
    lines = Path(path).read_text().splitlines()
    kept = [line for line in lines if not (bare and line.strip().startswith(("seed(", "dist.all_reduce(stop")))]
    assert len(lines) - len(kept) == (8 if bare else 0)
    exec("\n".join(kept), names := {"__name__": "plain_training", "__file__": path})
    return names


def main(data_dir: str, *contenders: str) -> None:
    gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if gpu else "cpu")
    if gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if gpu else "gloo", device_id=device if gpu else None)
    paths = dict(contender.split("=", 1) for contender in contenders)
    programs = {name: program(path) for name, path in paths.items()}
    programs |= {name: program(paths["ours"], bare=True) for name in ("bare", "bare_again")}
    args = Namespace(data_dir=data_dir, batch_size=128, epochs=1, lr=0.005, workers=0, force=False)
    train_set, test_set = programs["ours"]["load_datasets"](args)
    datasets = Subset(train_set, range(STEPS * args.batch_size)), Subset(test_set, [0])
    stepped_at: list[float] = []
    register_optimizer_step_post_hook(lambda *_: stepped_at.append(time.monotonic()))
    names, seconds = list(programs), {name: [] for name in programs}
    for turn in range(TURNS):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            args.checkpoint = Path(f"turns/{name}{turn}.pt")
            programs[name]["train"](*datasets, device, args)
            seconds[name].append(stepped_at[-1] - stepped_at[-STEPS])
    ratios = {name: median((torch.tensor(seconds["bare"]) / torch.tensor(seconds[name])).tolist()) for name in names}
    if dist.get_rank() == 0:
        print("done", *(f"{name}={ratio}" for name, ratio in ratios.items()), flush=True)
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
