"""The training loop against an earlier copy's. Run under torchrun: train_against_release.py OLD_SCRIPT DATA_DIR.

Whole runs differ by more than the two loops do, so this takes many short turns in the same processes.
"""

import importlib.util
import os
import sys
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

import ddp_mnist

TURNS, STEPS = 24, 50


def main(old_script: str, data_dir: str) -> None:
    spec = importlib.util.spec_from_file_location("release", old_script)
    assert spec and spec.loader
    spec.loader.exec_module(release := importlib.util.module_from_spec(spec))
    sys.argv[1:] = ["--dataset=mnist"]
    args, job = ddp_mnist.parse_args(), ddp_mnist.find_job()
    args.data_dir = Path(data_dir)
    device = ddp_mnist._prepare_device(job, args)
    ddp_mnist.connect(job, "env://", device, args.timeout)
    mnist, size = ddp_mnist.load_datasets(args)[0], STEPS * args.batch_size
    scripts = {"ours": ddp_mnist, "release": release, "release_again": release}
    speeds: dict[str, list[float]] = {name: [] for name in scripts}
    for turn in range(TURNS):
        for name in [*scripts][turn % 3 :] + [*scripts][: turn % 3]:
            script = scripts[name]
            digits = script.Digits("mnist", mnist.images[:size, 0].numpy(), mnist.labels[:size].numpy())
            speeds[name].append(script.train(script.build_model().to(device), digits, job, device, args)[1])
    ratios = {name: median((torch.tensor(speeds[name]) / torch.tensor(speeds["release"])).tolist()) for name in scripts}
    if job.rank == 0:
        ddp_mnist.emit("done", **ratios)
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
