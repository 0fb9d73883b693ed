"""Data-parallel training that resumes bit for bit, in mid-epoch. Copy it, and edit any line.

    python plain_training.py                        # one rank: a process with one GPU, or the CPU
    torchrun --nproc_per_node=2 plain_training.py
    sbatch run_slurm.sh plain_training.py           # bare srun would start a job for each task

Run the same command again to resume, or raise --epochs to train on. SIGTERM saves and stops, and a
kill loses only the steps since the last save. Every batch and every step seeds its own noise, so no
random state is saved. An exact resume needs as many ranks and threads, and deterministic kernels.
If nodes can't connect, set GLOO_SOCKET_IFNAME to the network interface between them.
"""

import argparse
import os
import random
import signal
import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, default_collate
from torchvision import datasets, transforms
from tqdm import tqdm

SEED = 0
SAVE_EVERY = 100  # steps


def build_model() -> nn.Module:
    convolutions = nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 5, 2), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Dropout(0.1), nn.Linear(512, 10))


def load_datasets(args: argparse.Namespace) -> tuple[Any, Any]:
    """The training set and the test set, each of (input, label)."""
    shifted = transforms.Compose([transforms.RandomCrop(28, padding=2), transforms.ToTensor()])
    train_set = datasets.MNIST(args.data_dir, transform=shifted, download=True)
    return train_set, datasets.MNIST(args.data_dir, train=False, transform=transforms.ToTensor())


def seed(*key: object) -> None:
    random.seed(repr((SEED, key)))
    np.random.seed(random.getrandbits(32))
    torch.default_generator.manual_seed(random.getrandbits(32))
    if torch.cuda.is_initialized():  # which it is not in a loader worker
        torch.cuda.manual_seed(random.getrandbits(32))


def load(dataset: Any, batches: Any, epoch: int, workers: int) -> DataLoader:
    """Reads a batch for each row of indices. Call it anew, or workers keep an old data set."""

    def read(indices: Any) -> Any:
        seed("batch", epoch, indices.tolist())  # or the noise depends on which worker reads it
        # If the data set has a generator of its own, seed it here too, or every epoch repeats it.
        return default_collate([dataset[index] for index in indices.tolist()])

    def outlive_sigterm(_: int) -> None:
        # Slurm and torchrun signal the workers too, and a dead one would end the job before it has
        # saved. Yet a worker must obey its parent process, or that hangs at exit after an error.
        def obey_the_parent() -> None:
            while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
                pass
            os._exit(0)

        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=obey_the_parent, daemon=True).start()

    return DataLoader(
        batches,
        batch_size=None,
        collate_fn=read,
        num_workers=workers,
        worker_init_fn=outlive_sigterm,
        multiprocessing_context="fork" if workers else None,  # the others can't take `read` along
        pin_memory=torch.cuda.is_available(),
    )


@torch.no_grad()
def test(model: nn.Module, dataset: Any, device: torch.device, args: argparse.Namespace) -> float:
    """Call it on every rank, with `model` and not `ddp`, which waits for ranks that are done."""
    for buffer in model.buffers():  # or each rank tests with BatchNorm statistics of its own
        dist.broadcast(buffer, 0)
    batches = torch.arange(len(dataset)).split(args.batch_size // dist.get_world_size())
    mine = batches[dist.get_rank() :: dist.get_world_size()]  # DistributedSampler adds duplicates
    correct = torch.tensor(0, device=device)
    model.eval()
    for inputs, labels in load(dataset, mine, 0, args.workers):
        correct += (model(inputs.to(device)).argmax(1) == labels.to(device)).sum()
    model.train()
    dist.all_reduce(correct)
    return correct.item() / len(dataset)


def save(state: dict[str, Any], path: Path, epoch: int, step: int) -> None:
    """Call it on every rank, with the epochs and steps done. Only rank 0's state is kept."""
    if dist.get_rank() == 0:
        values = {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{path}.tmp", "wb") as file:  # or a kill leaves half a checkpoint
            torch.save(values | {"epoch": epoch, "step": step}, file)
            file.flush()
            os.fsync(file)
        os.replace(file.name, path)
    dist.barrier()  # or a rank may exit, and the launcher then kills rank 0 while it writes


def resume(state: dict[str, Any], path: Path) -> tuple[int, int]:
    """Load the checkpoint into `state`, if there is one. Returns the epochs and steps done."""
    found = [torch.load(path, "cpu") if dist.get_rank() == 0 and path.exists() else None]
    dist.broadcast_object_list(found, 0)  # the other nodes may not see rank 0's folder
    if (saved := found[0]) is None:
        return 0, 0
    for name, value in state["settings"].items():
        if saved["settings"][name] != value:
            raise SystemExit(f"{path} was made with {name}={saved['settings'][name]}, not {value}.")
    for name, value in state.items():
        if hasattr(value, "state_dict"):
            value.load_state_dict(saved[name])
        else:
            state[name] = saved[name]
    if dist.get_rank() == 0:
        print(f"resume step={saved['step']}", flush=True)
    return saved["epoch"], saved["step"]


def train(train_set: Any, test_set: Any, device: torch.device, args: argparse.Namespace) -> None:
    """All ranks must `break`, `continue` and `return` alike, or they wait for each other."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    per_epoch = len(train_set) // args.batch_size  # a last, smaller batch is left out
    seed("model")
    model = build_model().to(device).train()
    ddp = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    # A schedule that depends on --epochs would go wrong once you raise that flag to train on.
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.7 ** (1 / per_epoch))
    settings = dict(format=1, batch_size=args.batch_size, lr=args.lr, samples=len(train_set))
    # All that is saved. Add what has a state_dict, or a Python (not NumPy) value that ranks share.
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "settings": settings}

    # DDP's first backward pass has other rounding errors than later ones. So spend it here, on all
    # of the model's outputs, and before the resume, which replaces whatever it did to the model.
    [(inputs, *_)] = load(train_set, [torch.arange(args.batch_size // world_size)], 0, args.workers)
    ddp(inputs.to(device)).sum().backward()
    epochs_done, steps_done = resume(state, args.checkpoint)
    sigterms = []
    signal.signal(signal.SIGTERM, lambda number, _: sigterms.append(number))

    for epoch in range(epochs_done, args.epochs):
        seed("start", epoch)
        # Change the data set here, but not its length. A resume runs these lines again.
        order = np.random.RandomState([SEED, epoch]).permutation(len(train_set))
        batches = torch.from_numpy(order[: per_epoch * args.batch_size]).view(per_epoch, -1)
        first, end = max(steps_done, epoch * per_epoch), (epoch + 1) * per_epoch
        mine = batches[first - epoch * per_epoch :, rank::world_size]
        loader = load(train_set, mine, epoch, args.workers)
        for step, (inputs, labels) in enumerate(tqdm(loader, disable=rank > 0 or None), first):
            stop = torch.tensor(len(sigterms))  # on the CPU, so as to wait for no GPU
            dist.all_reduce(stop)  # or the ranks stop at different steps, and hang
            if stop or step % SAVE_EVERY == 0:
                save(state, args.checkpoint, epoch, step)
            if stop:  # non-zero, or Slurm takes the job for finished
                raise SystemExit(f"stopped by SIGTERM at step {step}. Run it again to resume.")

            seed("step", step, rank)
            optimizer.zero_grad()  # gradients are not saved, so accumulate only within a step
            logits = ddp(inputs.to(device, non_blocking=True))
            loss = F.cross_entropy(logits, labels.to(device, non_blocking=True), reduction="sum")
            # Sum every term of the loss: DDP averages over ranks, whose shares may be unequal.
            (loss * world_size / args.batch_size).backward()
            optimizer.step()
            scheduler.step()
            # Log, validate or update an EMA here, where step + 1 steps are done.

        save(state, args.checkpoint, epoch, end)  # or a kill during a long test loses steps
        seed("end", epoch)
        accuracy = test(model, test_set, device, args)
        if rank == 0:
            print(f"epoch={epoch + 1} test_accuracy={accuracy:.4f}", flush=True)
        # Keep a best model here. To stop early, `break` above the save, or a rerun trains on.
        save(state, args.checkpoint, epoch + 1, end)  # or the last epoch's end is never saved


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--data-dir", type=Path, default="data")
    parser.add_argument("--batch-size", type=int, default=128, help="over all ranks together")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--lr", type=float, default=0.005)
    parser.add_argument("--workers", type=int, default=0, help="loader processes for each rank")
    parser.add_argument("--checkpoint", type=Path, default="checkpoint.pt", help="one for each job")
    args = parser.parse_args()

    if "RANK" not in os.environ:  # plain python. Port 0 is any free one
        os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.optim.SGD([torch.zeros(1)])  # imports now what would keep gloo alive, and crash the exit
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    device = torch.device(f"cuda:{local_rank}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)  # or every rank also takes memory on GPU 0
        dist.init_process_group("cpu:gloo,cuda:nccl", device_id=device)
    else:
        dist.init_process_group("gloo")
    # Rank 0, then one rank of each other node, then the rest: downloads that overlap get corrupted.
    for my_turn in (dist.get_rank() == 0, dist.get_rank() > 0 and local_rank == 0, local_rank > 0):
        if my_turn:
            seed("data")  # or a random split differs between ranks
            train_set, test_set = load_datasets(args)
        dist.barrier()
    train(train_set, test_set, device, args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
