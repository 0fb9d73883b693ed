# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.9", "torchvision>=0.24", "tqdm"]
# ///
"""Save model(a, b) for many inputs a and one fixed b, on every GPU, and lose no output.

The usual workers-and-queue script exits 0 with outputs missing, hangs, or leaves orphans. Here the main process
watches its workers while it feeds them, any fault ends the run, and a rerun does only what is missing.

    python multi_gpu_inference.py              # a demo: find a template in generated images
    python multi_gpu_inference.py --inputs DIR --shared FILE --out-dir DIR
    srun python multi_gpu_inference.py ...     # or torchrun: each copy takes inputs[rank::world_size]
"""

import argparse
import hashlib
import io
import itertools
import json
import math
import os
import pickle
import queue
import random
import shutil
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.multiprocessing as mp
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn
from tqdm import tqdm

OUTPUT_FORMAT = 1
MANIFEST = ".manifest.json"

# ---- Replace build_model, and perhaps load_tensor and SUFFIXES ----------------------------------------------------


def build_model() -> nn.Module:
    """Called as model(a_batch, b), to give one row per input. Raise Unsuitable to reject an input and carry on."""
    return TemplateMatcher()


SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".npy", ".pt"}


def load_tensor(path: Path) -> Tensor:
    """Arrays and tensors as they are; images upright, as (3, height, width) in [0, 1]. Never runs pickled code."""
    if path.suffix.lower() == ".pt":
        with suppress(pickle.UnpicklingError, EOFError):  # torch's own message advises running the pickled code
            if isinstance(tensor := torch.load(path, map_location="cpu", weights_only=True), Tensor):
                return tensor.to_dense()
        raise ValueError("it is damaged, or holds something other than one tensor")
    if path.suffix.lower() == ".npy":
        array = np.load(path, allow_pickle=False)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode[0] in "IF":  # convert() would clip 16-bit and float images
        return torch.from_numpy(np.array(image, np.float32) / (1 if image.mode == "F" else 65535)).expand(3, -1, -1)
    return torch.from_numpy(np.array(image.convert("RGBA"))).permute(2, 0, 1)[:3] / 255


# ---- The main process ---------------------------------------------------------------------------------------------


class Stop(Exception):
    """Ends the run with a message."""


class Unsuitable(Exception):
    """Fails one input. The others go on."""


def run(
    inputs: Iterable[tuple[str, Tensor | Path]],
    b: Tensor,
    out_dir: Path | str,
    *,
    nprocs: int | None = None,
    batch_size: int = 8,
    device: str = "auto",
    seed: int = 0,
    total: int | None = None,  # the number of inputs, for the progress bar
) -> dict[str, float]:
    """Write out_dir/<name>.pt for each (name, tensor or path), and return counts. Raises Stop if any is missing."""
    began, job, out_dir = time.time(), find_job(), Path(out_dir)
    gpus = own_gpus(job, device)
    nprocs = nprocs or len(gpus) or (2 if job.launcher == "python" else 1)
    b = b.detach().cpu()  # CUDA tensors must not cross processes
    needed = 2**16 + (0 if b.is_shared() else b.untyped_storage().nbytes())  # the queues' locks live there too
    if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free < needed:  # older torch dies of a bus error
        raise Stop(f"/dev/shm has no room for b ({needed / 2**20:.1f} MB). In Docker, raise --shm-size.")
    b.share_memory_()  # every worker maps this one copy
    progress = torch.zeros(nprocs, 3, dtype=torch.float64).share_memory_()  # per worker: inputs, ready at, done at
    state, b_before = seeded_model(seed).state_dict(), digest({"b": b})
    claim(out_dir, {"format": OUTPUT_FORMAT, "b": b_before, "weights": digest(state)})

    # Both queues carry plain bytes. A queued tensor would take shared memory and a descriptor, and both run out.
    weights, tasks = mp.get_context("spawn").Queue(), mp.get_context("spawn").Queue(2 * nprocs)
    weights.cancel_join_thread()  # or exiting would wait for ever to flush to dead workers
    tasks.cancel_join_thread()
    torch.save(state, saved := io.BytesIO())
    shared = (job, gpus, seed, weights, tasks, b, progress, out_dir)
    workers = mp.spawn(worker, shared, nprocs, join=False, daemon=True)
    bar = tqdm(total=total and math.ceil(total / job.world_size), disable=True if job.rank else None, leave=False)
    queued: dict[str, bool] = {}  # False for an input whose output is already there
    skipped = 0

    def finished(wait: float) -> bool:
        """Raises if a worker has failed. Nothing here blocks for long without asking."""
        bar.update(skipped + int(progress[:, 0].sum()) - bar.n)
        return workers.join(wait)

    def put(batch: list) -> None:
        data = pickle.dumps(batch)
        while not finished(0):
            with suppress(queue.Full):
                return tasks.put(data, timeout=0.1)
        raise Stop("the workers exited before the work was done.")

    batch: list[tuple[str, Tensor | Path]] = []
    try:
        for _ in range(nprocs):
            weights.put(saved.getvalue())
        weights.close()  # now, since a queue's thread that ends during exit leaks a semaphore
        del state, saved
        for name, item in itertools.islice(inputs, job.rank, None, job.world_size):
            name = os.path.normpath(name)
            if name in queued or os.path.isabs(name) or name.split(os.sep)[0] == "..":
                raise Stop(f"the input name {name!r} is repeated, or leads out of the output folder.")
            queued[name] = not os.path.isfile(f"{out_dir}/{name}.pt")
            skipped += not queued[name]
            if queued[name]:  # copied, since a view pickles all of its base, and a producer may reuse its buffer
                batch.append((name, item.detach().to("cpu", copy=True) if isinstance(item, Tensor) else item))
            if len(batch) == batch_size:
                put(batch)
                batch = []
            else:
                workers.join(0)  # a slow producer must not hide a dead worker
        if batch:
            put(batch)
        for _ in range(nprocs):
            put([])  # dismisses one worker
        tasks.close()
        while not finished(0.1):
            pass
    except (mp.ProcessExitedException, mp.ProcessRaisedException) as error:
        raise Stop(f"a worker failed; a rerun does what is missing. {error}") from None
    finally:
        bar.close()
        for process in workers.processes:
            process.kill()
            process.join()
        if digest({"b": b}) != b_before:  # workers can't notice a write by another worker, or through .data or NumPy
            for name in filter(queued.get, queued):
                Path(f"{out_dir}/{name}.pt").unlink(missing_ok=True)
            raise Stop("the model wrote to b in place, so this run's outputs were removed. Use b.clone().")

    # Count the files themselves: what the workers believe is no proof.
    failed = [name for name in queued if not os.path.isfile(f"{out_dir}/{name}.pt")]
    written, ready = len(queued) - skipped - len(failed), progress[:, 1].min().item()
    speed = round(written / max(progress[:, 2].max().item() - ready, 1e-6), 1)
    counts = {"written": written, "skipped": skipped, "failed": len(failed), "items_per_s": speed}
    counts["startup_s"] = round(ready - began, 1)
    if failed:
        emit("done", **counts)
        raise Stop(f"{len(failed)} input(s) have no output: {', '.join(failed[:5])}{', ...' * (len(failed) > 5)}")
    return counts


def claim(out_dir: Path, manifest: dict[str, Any]) -> None:
    """A rerun trusts the outputs that exist, so they must come from the same b and weights."""
    path, way_out = out_dir / MANIFEST, "Delete that folder, or give another --out-dir."
    has_outputs = any(out_dir.rglob("*.pt"))  # look first: another node may claim the folder and start writing
    if not path.exists():
        if has_outputs:
            raise Stop(f"{out_dir} holds .pt files but no {MANIFEST}. Give another --out-dir.")
        write_file(path, json.dumps(manifest).encode())
    try:
        found = json.loads(path.read_bytes())
        changed = [key for key in manifest if found[key] != manifest[key]]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise Stop(f"cannot read {path} ({error!r}). {way_out}") from None
    if changed:
        raise Stop(f"{out_dir} was made with different {' and '.join(changed)}. {way_out}")


def digest(tensors: dict[str, Any]) -> str:
    """Hashes the values, since equal tensors can pickle differently."""
    total = hashlib.sha256()
    for name, value in tensors.items():
        total.update(repr((name, value.dtype, list(value.shape)) if isinstance(value, Tensor) else value).encode())
        if isinstance(value, Tensor):
            total.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()


def find_inputs(folder: Path, out_dir: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """In an order that every node agrees on. Follows links, and leaves out hidden files and output folders."""
    here = folder.resolve()
    if here == out_dir.resolve() or here in above or (folder / MANIFEST).exists():
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from find_inputs(path, out_dir, (*above, here))
        elif path.suffix.lower() in SUFFIXES:
            yield path


# ---- The workers --------------------------------------------------------------------------------------------------


@torch.no_grad()
def worker(
    index: int, job: "Job", gpus: range, seed: int, weights: Any, tasks: Any, b: Tensor, progress: Tensor, out_dir: Path
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # mp.spawn takes a KeyboardInterrupt for success
    threading.Thread(target=exit_with_parent, daemon=True).start()
    device = torch.device("cuda", gpus[index % len(gpus)]) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)  # first, or every worker also takes memory on GPU 0
    share_cores(job, len(progress))
    model = seeded_model(seed)
    model.load_state_dict(torch.load(io.BytesIO(weights.get()), map_location="cpu", weights_only=True))
    model.to(device).eval()
    shared_b, b = b, b.to(device)  # outside inference mode, whose tensors don't count writes
    version = b._version

    def infer(items: list[tuple[str, Tensor]]) -> None:
        try:
            with torch.inference_mode():
                rows = model(torch.stack([tensor for _, tensor in items]).to(device), b).cpu()
        except Unsuitable as error:
            if len(items) == 1:
                return warn(f"{items[0][0]} is unsuitable: {error}")
            for item in items:  # find out which
                infer([item])
            return
        except Exception as error:
            error.add_note(f"The inputs were: {', '.join(name for name, _ in items)}")
            raise
        if b._version != version:
            raise Stop("the model wrote to b in place. Use b.clone().")
        for (name, _), row in zip(items, rows, strict=True):
            torch.save(row.clone(), data := io.BytesIO())  # a row that isn't cloned saves its whole batch
            write_file(Path(f"{out_dir}/{name}.pt"), data.getvalue())

    progress[index, 1:] = time.time()
    try:
        while batch := pickle.loads(tasks.get()):
            alike: dict[tuple, list[tuple[str, Tensor]]] = {}  # padding would change the outputs
            for name, item in batch:
                try:
                    tensor = item if isinstance(item, Tensor) else load_tensor(Path(item))
                    alike.setdefault((tensor.shape, tensor.dtype), []).append((name, tensor))
                except Exception as error:
                    warn(f"cannot read {item}: {error}")
            for items in alike.values():
                infer(items)
            progress[index, 0] += len(batch)
            progress[index, 2] = time.time()
    except Stop as stop:
        sys.exit(f"error: {stop}")
    if gpus and digest({"b": b}) != digest({"b": shared_b}):
        shared_b.copy_(b)  # let the main process see a write to the GPU's copy that _version missed


def seeded_model(seed: int) -> nn.Module:
    """Seeded, so that a rerun builds the same weights. The caller's random state stays as it was."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        model = build_model()
    random.setstate(python)
    np.random.set_state(numpy)
    return model


def write_file(path: Path, data: bytes) -> None:
    """Whenever the process dies, `path` is whole or absent. Not so after power loss: fsync costs too much here."""
    partial = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        if not path.parent.is_dir():  # much cheaper than a mkdir that finds the folder there
            path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise Stop(f"cannot write {path} ({error}).") from None


# ---- The demo: template matching ----------------------------------------------------------------------------------


class TemplateMatcher(nn.Module):
    """output[y, x] is the normalised cross-correlation of the template b with the window whose top left is (y, x)."""

    def forward(self, images: Tensor, template: Tensor) -> Tensor:
        images, template = self.centred_grey(images), self.centred_grey(template[None])
        size, (h, w) = images.shape[1:], template.shape[1:]
        if size[0] < h or size[1] < w:
            raise Unsuitable(f"at {size[0]}x{size[1]}, it is smaller than the {h}x{w} template")

        def window_sums(values: Tensor) -> Tensor:
            table = F.pad(values.cumsum(1).cumsum(2), (1, 0, 1, 0))
            return table[:, h:, w:] - table[:, h:, :-w] - table[:, :-h, w:] + table[:, :-h, :-w]

        spectrum = torch.fft.rfft2(images) * torch.fft.rfft2(template, size).conj()
        products = torch.fft.irfft2(spectrum, size)[:, : size[0] - h + 1, : size[1] - w + 1]
        spread = window_sums(images**2) - window_sums(images) ** 2 / (h * w)
        # In a flat window, only rounding error is left, and dividing by it would give NaN or a false peak.
        flat = (spread <= 1e-12 * (images**2).sum((1, 2), keepdim=True)) | (template.max() == template.min())
        return (products / (spread * (template**2).sum()).sqrt()).masked_fill(flat, 0).clamp(-1, 1).float()

    def centred_grey(self, batch: Tensor) -> Tensor:
        channels = batch[:, None] if batch.ndim == 3 else batch
        if channels.ndim != 4 or channels.shape[1] not in (1, 3) or batch.numel() == 0 or batch.is_complex():
            raise Unsuitable(f"expected real (H, W), (1, H, W) or (3, H, W), not {batch.dtype} {list(batch.shape[1:])}")
        grey = channels.double().mean(1)  # in float32, the running sums would drown faint detail
        if not grey.isfinite().all():
            raise Unsuitable("it, or the template, holds NaN or infinity")
        return grey - grey.mean((1, 2), keepdim=True)


def planted(template: Tensor, seed: int, index: int) -> tuple[Tensor, int]:
    """Noise with a fainter, noisy copy of the template in it, and that copy's flat index in the output."""
    rng = np.random.RandomState([seed, index])
    top, left = rng.randint(49, size=2)
    image = torch.from_numpy(rng.rand(64, 64)).float()
    image[top : top + 16, left : left + 16].lerp_(template, 0.7)
    return image, top * 49 + left


# ---- Launch plumbing ----------------------------------------------------------------------------------------------


class Job(NamedTuple):
    """This process's place among the copies of the script that were launched."""

    launcher: str = "python"
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    gpus_bound: bool = False  # the GPUs that this process sees are its alone


def find_job() -> Job:
    """Read the launcher from the environment, since a mode flag can be forgotten."""
    env = os.environ
    gpus, tasks = (len(env.get(name, "").replace(",", " ").split()) for name in ("CUDA_VISIBLE_DEVICES", "SLURM_GTIDS"))
    bound = gpus > 0 and ("SLURM_GPUS_PER_TASK" in env or gpus * tasks <= int(env.get("SLURM_GPUS_ON_NODE", 0)))
    if "RANK" in env and "WORLD_SIZE" in env:  # first, because torchrun may itself run under srun
        launcher = "torchrun" if "TORCHELASTIC_RUN_ID" in env else "srun" if "SLURM_STEP_ID" in env else "env"
        local = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        return Job(launcher, int(env["RANK"]), int(env["WORLD_SIZE"]), *local, bound and launcher == "srun")
    if "SLURM_PTY_PORT" in env and env.get("SLURM_TASK_PID") != str(os.getpid()):
        with suppress(OSError), open("/dev/tty"):  # typed into `srun --pty bash`: a nested srun's task has no terminal
            return Job()
    if "SLURM_STEP_NUM_TASKS" in env:
        local = int(env["SLURM_LOCALID"]), tasks
        return Job("srun", int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), *local, bound)
    tasks = int(env.get("SLURM_NTASKS") or env.get("SLURM_JOB_NUM_NODES") or 1)
    if "SLURM_PROCID" in env and tasks > 1:  # a batch script: unlike a salloc shell, it has SLURM_PROCID
        sys.exit(f"error: this Slurm job has {tasks} tasks, but only one was started. Use `srun python ...`.")
    return Job()


def own_gpus(job: Job, wanted: str) -> range:
    """The indices of this process's share of the visible GPUs; empty for the CPU."""
    count = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if count == 0:
        assigned = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        advice = f"Check nvidia-smi, and that torch ({torch.__version__}) is a CUDA build that suits the driver"
        if wanted == "cuda":
            sys.exit(f"error: --device cuda, but torch sees 0 GPUs. {advice}, or use --device cpu.")
        if wanted == "auto" and assigned not in ("", "-1") and job.local_rank == 0:
            warn(f"GPUs were assigned ({assigned}) but torch cannot use them, so this runs on the CPU. {advice}.")
        return range(0)
    if job.gpus_bound:
        return range(count)
    if job.local_rank >= count:  # wrapping around would put two ranks on one GPU, which NCCL rejects
        ranks = max(job.local_size, job.local_rank + 1)
        sys.exit(f"error: {ranks} ranks on this node but {count} GPU(s). Start at most {count}, or use --device cpu.")
    return range(job.local_rank, count, job.local_size)


def share_cores(job: Job, processes: int = 1) -> None:
    """Each process would otherwise start a thread per core, and they would fight over them."""
    if "OMP_NUM_THREADS" not in os.environ:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        granted = int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) if job.launcher == "srun" else 0
        torch.set_num_threads(max(1, (min(cores, granted) or cores // job.local_size) // processes))


def exit_with_parent() -> None:
    """A parent that gets SIGKILL cannot clean up, so its children watch it."""
    if parent := mp.parent_process():
        parent.join()
        os._exit(1)


def warn(text: str) -> None:
    sys.stderr.write(f"warning: {text}\n")


def emit(*words: str, **fields: object) -> None:
    """One write per line, so that the lines of several processes don't interleave."""
    sys.stdout.write(" ".join([*words, *(f"{key}={value}" for key, value in fields.items())]) + "\n")
    sys.stdout.flush()


# ---- Arguments ----------------------------------------------------------------------------------------------------


def at_least(minimum: float, kind: type = int, below: float = 2**31) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not minimum <= kind(text) < below:
            raise argparse.ArgumentTypeError(f"must be at least {minimum} and below {below}, not {text}")
        return kind(text)

    return number


def parse_args() -> argparse.Namespace:
    summary = __doc__.splitlines()[0]
    parser = argparse.ArgumentParser(description=summary, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--inputs", type=Path, help="folder of images, .npy or .pt files; if unset, run the demo")
    add("--shared", type=Path, help="the file that holds b")
    add("--out-dir", type=Path, default="./outputs", help="gets <name>.pt for each input")
    add("--num-inputs", type=at_least(1), default=200, help="images that the demo generates")
    add("--batch-size", type=at_least(1), default=8, help="inputs that a worker takes at a time")
    add("--nprocs", type=at_least(1), help="workers; if unset, one per GPU, or 2 on the CPU (1 under a launcher)")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto: GPUs if there are any")
    add("--seed", type=at_least(0), default=0, help="for the model's initial weights and the demo's images")
    args = parser.parse_args()
    if bool(args.inputs) != bool(args.shared):
        parser.error("--inputs and --shared go together")
    return args


def run_files(args: argparse.Namespace, **options: Any) -> dict[str, float]:
    try:
        names = [os.path.relpath(path, args.inputs) for path in find_inputs(args.inputs, args.out_dir)]
    except OSError as error:
        raise Stop(f"cannot list --inputs ({error}).") from None
    if not names:
        raise Stop(f"no inputs in {args.inputs}. It needs {' '.join(sorted(SUFFIXES))} files, and can't be --out-dir.")
    try:
        b = load_tensor(args.shared)
    except Exception as error:
        raise Stop(f"cannot read --shared {args.shared}: {error}") from None
    return run(((name, args.inputs / name) for name in names), b, args.out_dir, total=len(names), **options)


def run_demo(args: argparse.Namespace, **options: Any) -> dict[str, float]:
    job, indices = find_job(), range(args.num_inputs)
    b = torch.rand(16, 16, generator=torch.Generator().manual_seed(args.seed))
    inputs = ((f"image{i:06}", planted(b, args.seed, i)[0]) for i in indices)
    counts = run(inputs, b, args.out_dir, total=len(indices), **options)
    mine = indices[job.rank :: job.world_size]
    peaks = (torch.load(args.out_dir / f"image{i:06}.pt", weights_only=True).argmax().item() for i in mine)
    return counts | {"found": sum(peak == planted(b, args.seed, i)[1] for i, peak in zip(mine, peaks, strict=True))}


def main() -> None:
    args = parse_args()
    signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))  # so that run() cleans up
    options = {key: getattr(args, key) for key in ("nprocs", "batch_size", "device", "seed")}
    try:
        emit("done", **(run_files if args.inputs else run_demo)(args, **options))
    except Stop as stop:
        sys.exit(f"error: {stop}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
