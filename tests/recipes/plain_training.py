"""Data-parallel training that resumes bit for bit, in mid-epoch. Copy it, and edit any line.

    python plain_training.py                        # one rank: a process with one GPU, or the CPU
    torchrun --nproc_per_node=2 plain_training.py
    sbatch run_slurm.sh plain_training.py

Your task goes into the first two functions, its loss into `train`, and its metric into `test`. The
flags are in `main`, at the bottom.

Run the same command again to resume, or raise --epochs to train on. SIGTERM saves and stops, and a
kill loses only the steps since the last save. A rerun stops if this file's code or a flag has
changed, but it can't see into other files. Every batch and every step seeds its own noise, so no
random state is saved. An exact resume needs as many ranks and threads, and deterministic kernels.
If nodes can't connect, set GLOO_SOCKET_IFNAME to the network interface between them.
"""

import argparse
import ast
import ctypes
import fcntl
import gc
import hashlib
import inspect
import multiprocessing
import os
import random
import signal
import sys
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FunctionType, ModuleType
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
CODE = ast.unparse(ast.parse(Path(__file__).read_bytes()))  # without its comments and layout


def build_model() -> nn.Module:
    convolutions = nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 5, 2), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Dropout(0.1), nn.Linear(512, 10))


def load_datasets(args: argparse.Namespace) -> tuple[Any, Any]:
    """The training set and the test set, each of (input, label)."""
    shifted = transforms.Compose([transforms.RandomCrop(28, padding=2), transforms.ToTensor()])
    train_set = datasets.MNIST(args.data_dir, transform=shifted, download=True)
    test_set = datasets.MNIST(args.data_dir, train=False, transform=transforms.ToTensor())
    return train_set, test_set


def train(train_set: Any, test_set: Any, device: torch.device, args: argparse.Namespace) -> None:
    """All ranks must `break`, `continue` and `return` alike, or they wait for each other.

    The model sees one rank's share of a batch, and so do BatchNorm and a contrastive loss.
    """
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if not world_size <= args.batch_size <= len(train_set):
        sys.exit(f"--batch-size must be from {world_size} (ranks) to {len(train_set)} (samples).")
    per_epoch = len(train_set) // args.batch_size  # a last, smaller batch is left out
    seed("model")
    model = build_model().to(device).train()
    ddp = RepeatableDDP(model)
    optimizer = torch.optim.AdamW(model.named_parameters(), args.lr)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.7 ** (1 / per_epoch))
    # All that is saved. Add what has a state_dict, or a plain value that is alike on all ranks.
    state: dict[str, Any] = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    state["settings"] = describe(state, args, len(train_set))
    epochs_done, steps_done = resume(state, args)
    sigterms = []
    signal.signal(signal.SIGTERM, lambda number, _: sigterms.append(number))

    for epoch in range(epochs_done, args.epochs):
        generators = find_generators(train_set, model)
        seed("start", epoch, also=generators)
        # Change the data set here, but not its length. A resume runs these lines again.
        order = np.random.RandomState([SEED, epoch]).permutation(len(train_set))
        batches = torch.from_numpy(order[: per_epoch * args.batch_size]).view(per_epoch, -1)
        first, end = max(steps_done, epoch * per_epoch), (epoch + 1) * per_epoch
        mine = batches[first - epoch * per_epoch :, rank::world_size]
        loader = load(train_set, mine, epoch, args.workers)
        for step, (inputs, labels) in enumerate(tqdm(loader, disable=rank > 0 or None), first):
            stop = torch.tensor(len(sigterms))  # on the CPU, so as to wait for no GPU
            dist.all_reduce(stop)  # ranks that stopped at different steps would hang
            if stop or step % SAVE_EVERY == 0:
                save(state, args.checkpoint, epoch, step)
            if stop:  # with a non-zero exit code, or Slurm takes the job for finished
                sys.exit(f"stopped by SIGTERM at step {step}. Run it again to resume.")

            seed("step", step, rank, also=generators)
            optimizer.zero_grad()  # gradients are not saved, so accumulate only within a step
            logits = ddp(inputs.to(device, non_blocking=True))
            loss = F.cross_entropy(logits, labels.to(device, non_blocking=True), reduction="sum")
            # Sum every term of the loss: DDP averages over ranks, whose shares may be unequal.
            (loss * world_size / args.batch_size).backward()
            optimizer.step()
            scheduler.step()
            # Log, validate or update an EMA here, where step + 1 steps are done.

        save(state, args.checkpoint, epoch, end)  # so that a kill during a long test loses no step
        seed("end", epoch, also=generators)
        accuracy = test(model, test_set, device, args)
        if rank == 0:
            print(f"epoch={epoch + 1} test_accuracy={accuracy:.4f}", flush=True)
        # Keep a best model here. To stop early, `break` above the save, or a rerun trains on.
        save(state, args.checkpoint, epoch + 1, end)

    if rank == 0:
        print(f"done checkpoint={args.checkpoint} is finished. Raise --epochs to train on.")


@torch.no_grad()
def test(model: nn.Module, dataset: Any, device: torch.device, args: argparse.Namespace) -> float:
    """Call it on every rank, with `model` and not `ddp`, which waits for ranks that are done."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    saved = model.state_dict()
    for name, buffer in model.named_buffers():
        if name in saved:  # test what the checkpoint holds: rank 0's BatchNorm statistics
            copy = buffer.contiguous()  # NCCL takes no other
            dist.broadcast(copy, 0)
            buffer.copy_(copy)
    batches = torch.arange(len(dataset)).split(args.batch_size // world_size)
    mine = batches[rank::world_size]  # DistributedSampler would add duplicates
    key = random.getrandbits(32)
    correct = torch.tensor(0, device=device)
    model.eval()
    for number, (inputs, labels) in enumerate(load(dataset, mine, 0, args.workers)):
        seed("test", key, rank, number)
        correct += (model(inputs.to(device)).argmax(1) == labels.to(device)).sum()
    model.train()
    dist.all_reduce(correct)
    return correct.item() / len(dataset)


# ---- Batches and noise ---------------------------------------------------------------------------


def load(dataset: Any, batches: Any, epoch: int, workers: int) -> DataLoader:
    """Reads a batch for each row of indices. Call it anew, or workers keep an old data set."""
    generators = find_generators(dataset)

    def read(indices: Any) -> Any:
        seed("batch", epoch, indices.tolist(), also=generators)  # alike in whichever worker
        return default_collate([dataset[index] for index in indices.tolist()])

    def outlive_sigterm(_: int) -> None:
        # Slurm and torchrun signal the workers too, and a dead one ends the job before it saves.
        signal.signal(signal.SIGTERM, lambda *_: None)  # SIG_IGN would pass to programs they start

    return DataLoader(
        batches,
        batch_size=None,
        collate_fn=read,
        num_workers=workers,
        worker_init_fn=outlive_sigterm,
        multiprocessing_context="fork" if workers else None,  # the others can't take `read` along
        pin_memory=torch.cuda.is_available(),
    )


def seed(*key: object, also: Sequence = ()) -> None:
    for index, generator in enumerate(also):
        number = random.Random(repr((SEED, key, index))).getrandbits(32)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(number).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(number)
        else:
            generator.seed(number)
    random.seed(repr((SEED, key)))
    np.random.seed(random.getrandbits(32))
    torch.default_generator.manual_seed(random.getrandbits(32))
    if torch.cuda.is_initialized():  # which it is not in a loader worker, so draw nothing here
        torch.cuda.manual_seed(torch.initial_seed())


def find_generators(*owners: Any) -> list:
    """Those that your objects and code hold. Left alone, they repeat in every worker and epoch."""
    found = list(owners)
    seen = set(map(id, found))
    for item in found:
        if issubclass(type(item), type | FunctionType | ModuleType):
            module = inspect.getmodule(item) or sys
            package = module.__name__.split(".")[0]
            if package in sys.stdlib_module_names or "-packages" in repr(module):
                continue  # a library's code, whose generators may make temporary names
        for part in gc.get_referents(item):
            if type(part) not in (str, int, float) and id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    kinds = random.Random, np.random.RandomState, np.random.Generator, torch.Generator
    return [item for item in found if issubclass(type(item), kinds)]


# ---- Checkpoints ---------------------------------------------------------------------------------


def save(state: dict[str, Any], path: Path, epoch: int, step: int) -> None:
    """Call it on every rank, with the epochs and steps done. Only rank 0's state is kept."""

    def write() -> None:
        if ruined := sorted(not_finite(state) - state["settings"]["not_finite"]):
            sys.exit(f"{ruined[0]} has NaN or inf at step {step}, so {path} stays as it was.")
        values = {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{path}.tmp", "wb") as file:  # or a kill leaves half a checkpoint
            torch.save(values | {"epoch": epoch, "step": step}, file)
            file.flush()
            os.fsync(file)
        if kinds := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
            cure = "Use tensors and plain values, such as float(x), in `state` and the schedule."
            sys.exit(f"{path} is not saved, since torch.load would refuse its {kinds}. {cure}")
        os.replace(file.name, path)

    on_rank_0(write)


def resume(state: dict[str, Any], args: argparse.Namespace) -> tuple[int, int]:
    """Loads the checkpoint into `state`, if there is one. Returns the epochs and steps done."""
    path, anew = args.checkpoint, "Give another --checkpoint to start anew"

    def read() -> Any:
        if not path.exists():
            return None
        try:
            if part := zipfile.ZipFile(path).testzip():  # torch.load checks no checksum
                raise ValueError(f"{part} is damaged")
            saved = torch.load(path, "cpu")
            old = saved.pop("settings")
        except Exception as error:
            sys.exit(f"{path} is no whole checkpoint of this program ({error!r}). {anew}.")
        if saved["step"] == 0:  # nothing is lost, so you can mend a bug in the first step
            return None
        new = state["settings"]
        changed = [name for name in new if name in old and old[name] != new[name]]
        what = "; ".join(f"{name}={old[name]}, not {new[name]}" for name in changed)
        # The steps done would mean other samples, or loading would put the old value back.
        fixed = "format", "batch_size", "samples", "lr"
        if any(name in fixed or "." in name for name in changed):  # such as optimizer.class
            sys.exit(f"{path} was made with {what}. {anew}: even --force can't apply that.")
        if changed and not args.force:
            sys.exit(f"{path} was made with {what}. {anew}, or --force to go on from its weights.")
        print(f"resume step={saved['step']}", flush=True)
        return saved

    if (saved := on_rank_0(read)) is None:  # the other nodes may not see rank 0's folder
        return 0, 0
    for name, value in saved.items():
        if hasattr(state.get(name), "state_dict"):
            state[name].load_state_dict(value)
        else:
            state[name] = value
    return state.pop("epoch"), state.pop("step")


def describe(state: dict[str, Any], args: argparse.Namespace, samples: int) -> dict[str, Any]:
    """The settings, which all ranks must share, and a resume too."""
    code = hashlib.sha256(CODE.encode()).hexdigest()[:12]
    settings = {"format": 1, "code": code, "samples": samples, "not_finite": not_finite(state)}
    for name, value in vars(args).items():
        if name not in ("data_dir", "workers", "checkpoint"):  # add your flags that may differ
            settings[name] = value if type(value) in (int, float) else str(value)
    for name, weight in state["model"].named_parameters():
        settings[f"model.{name}.shape"] = list(weight.shape)
    for name, value in state.items():
        if isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
            settings[f"{name}.class"] = type(value).__name__
            settings |= {key: str(leaf) for key, leaf in leaves(name, value.state_dict())}
    everyones: list = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, settings)
    for rank, theirs in enumerate(everyones):
        if names := [name for name in theirs if theirs[name] != everyones[0].get(name)]:
            sys.exit(f"ranks 0 and {rank} differ in {names}. Give all one file, command and data.")
    del settings["epochs"], settings["force"]
    return settings


def not_finite(state: dict[str, Any]) -> set[str]:
    """The names of such tensors. Those that are so from the start, such as a mask, may stay so."""
    return {
        key
        for name, value in state.items()
        if hasattr(value, "state_dict")
        for key, leaf in leaves(name, value.state_dict())
        if torch.is_tensor(leaf) and not leaf.is_quantized and not leaf.to_dense().isfinite().all()
    }


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(f"{name}.{key}", part)
    else:
        yield name, value


def lock(path: Path) -> None:
    """Keeps other jobs off the checkpoint for as long as this process lives."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = os.open(f"{path.resolve()}.lock", os.O_WRONLY | os.O_CREAT, 0o666)
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(f"another job is using {path}. Give each job a --checkpoint of its own.")
    except OSError as error:
        print(f"warning: can't lock {path}, so run only one job on it: {error}", file=sys.stderr)


# ---- Ranks ---------------------------------------------------------------------------------------


class RepeatableDDP(nn.parallel.DistributedDataParallel):
    """DDP with two changes, for which torch has no public API. It takes DDP's own arguments."""

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(model, **options)
        # DDP regroups the gradients after its first step, which changes how their sums are rounded.
        # Regroup them now, or a resumed run on 3 or more ranks differs from a whole one.
        self.reducer._push_all_rebuilt_params()
        self.reducer._rebuild_buckets()

    def _build_params_for_reducer(self) -> tuple[list, list]:
        parameters, are_sparse = super()._build_params_for_reducer()
        return parameters[::-1], are_sparse[::-1]  # the last layer's gradients can be sent first

    def _assign_modules_buffers(self) -> None:
        # Each step copies rank 0's buffers. One that is not saved is a cache, of any rank's size.
        self.saved: set[str] = getattr(self, "saved", None) or set(self.module.state_dict())
        super()._assign_modules_buffers()
        self.modules_buffers = [v for k, v in self.named_module_buffers.items() if k in self.saved]


def on_rank_0(function: Callable[[], Any]) -> Any:
    """Every rank waits for its result, or exits with its message."""
    outcome: list = [None, None]
    if dist.get_rank() == 0:
        try:
            outcome = [function(), None]
        except (SystemExit, OSError) as error:
            outcome = [None, str(error)]
    dist.broadcast_object_list(outcome, 0)
    result, message = outcome
    return sys.exit(message) if message else result


def connect() -> torch.device:
    if "RANK" not in os.environ:  # plain python
        is_typed = os.isatty(0)  # the shell of `srun --pty` has srun's variables too
        if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not is_typed:
            sys.exit("each task would train alone. Start this with run_slurm.sh or torchrun.")
        os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    if "TORCHELASTIC_RUN_ID" in os.environ and sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: end if torchrun is killed
    torch.optim.SGD([torch.zeros(1)])  # made later, its imports keep gloo alive and crash the exit
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)  # or every rank also takes memory on GPU 0
    dist.init_process_group("cpu:gloo,cuda:nccl", device_id=device)
    return device


def main() -> None:
    parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--data-dir", type=Path, default="data", help="where MNIST is kept")
    parser.add_argument("--batch-size", type=int, default=128, help="over all ranks together")
    parser.add_argument("--epochs", type=int, default=1, help="in all, with those that are done")
    parser.add_argument("--lr", type=float, default=0.005, help="the first learning rate")
    parser.add_argument("--workers", type=int, default=0, help="loader processes for each rank")
    parser.add_argument("--checkpoint", type=Path, default="checkpoint.pt", help="one for each job")
    parser.add_argument("--force", action="store_true", help="resume although the task has changed")
    args = parser.parse_args()

    device = connect()
    on_rank_0(lambda: lock(args.checkpoint))
    torch.backends.cudnn.deterministic = True  # or it may sum in another order in each run
    # Rank 0, then one rank of each other node, then the rest: downloads that overlap get corrupted.
    rank, local_rank = dist.get_rank(), int(os.environ.get("LOCAL_RANK", 0))
    for my_turn in (rank == 0, rank > 0 and local_rank == 0, local_rank > 0):
        if my_turn:
            seed("data")  # a random split must be the same on all ranks
            train_set, test_set = load_datasets(args)
        dist.barrier()
    try:
        train(train_set, test_set, device, args)
    finally:  # after an error, Python would wait for ever for the workers, which ignore SIGTERM
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch would report their end as a crash
        for worker in multiprocessing.active_children():
            if worker.daemon:
                worker.kill()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
