# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.9", "torchvision>=0.24", "tqdm"]
# ///
"""Rank 0 runs torch.compile, and no other rank compiles anything.

Broadcasting torch.compiler.save_cache_artifacts() is not enough, for two reasons. The GPU's index is in the cache
key, so each rank makes its own GPU its cuda:0 (pin_gpu). And the artifact lacks the CPU kernels' binaries, so the
bundle carries them (compile_shared). A bundle is executable code: load one only from a source that you trust.

    python compile_cache_share.py              # one rank per GPU, or 2 on the CPU
    torchrun --nproc_per_node=8 compile_cache_share.py --bundle model.bundle
    srun python compile_cache_share.py
"""

import argparse
import copy
import hashlib
import os
import pickle
import platform
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

BUNDLE_MAGIC, BUNDLE_FORMAT = b"compile-cache-share bundle\n", 1

# ---- Replace these with your model and one of its steps -----------------------------------------------------------


class Block(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 4 * size), nn.GELU(), nn.Linear(4 * size, size))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)


def build_model(args: argparse.Namespace) -> nn.Module:
    """--regional compiles each child of this module."""
    return nn.Sequential(*(Block(args.hidden_size) for _ in range(args.num_layers)))


def step(model: nn.Module, seed: int, device: torch.device, args: argparse.Namespace) -> Tensor:
    """Forward and, for training, backward: it compiles only when first run, so a warm-up must include it."""
    inputs = torch.randn(32, args.hidden_size, generator=torch.Generator().manual_seed(seed)).to(device)
    with torch.set_grad_enabled(not args.inference):
        outputs = model(inputs)
        if not args.inference:
            outputs.square().mean().backward()
    return outputs.detach()


# ---- The function to copy, with its helpers -----------------------------------------------------------------------


def compile_shared(
    model: nn.Module,
    warm_up: Callable[[nn.Module], object],
    *,
    regions: Sequence[nn.Module] = (),
    bundle_path: Path | str | None = None,
    share: bool = True,
    timeout: float = 3600,
    report: dict[str, Any] | None = None,
) -> nn.Module:
    """Return the compiled model. Call this on every rank, after pin_gpu and before wrapping the model in DDP.

    warm_up(model) must run what real steps will, with the same shapes and no collectives. `regions` are compiled in
    place instead of the whole model. `report` is filled with what this rank measured.
    """
    rank = dist.get_rank()
    # With precompiled headers, torch runs the compiler even when every kernel is cached.
    options: dict[str, Any] = {"cpp_cache_precompile_headers": False}
    for region in regions:
        region.compile(options=options)
    compiled: Any = model if regions else torch.compile(model, options=options)
    # A group of its own: the wait outlasts the default group's timeout, and gloo notices a death at once.
    group: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))

    def warm_up_from(bundle: bytes | None, source: str) -> bool:
        """Returns whether the bundle held everything."""
        began, before = time.monotonic(), cache_state()
        shipped = install(bundle, source) if bundle else None
        with state_kept(model):
            warm_up(compiled)
        after = cache_state()
        hits, misses = after.hits - before.hits, after.misses - before.misses
        built = after.binaries - before.binaries - (shipped or set())
        served = shipped is not None and hits > 0 and not misses and not built
        if shipped is not None and not served:
            cause = f"{hits} cache hits, {misses} misses, {len(built)} kernels built"
            warn(f"rank {rank} compiled: what came from {source} is stale: model, shape or settings differ ({cause}).")
        if report is not None:
            report.update(source=source if served else "compiled", compile_s=round(time.monotonic() - began, 1))
            report.update(cache_hits=hits, cache_misses=misses)
        return served

    message: list[Any] = [None]
    if rank == 0 and share:
        try:
            saved = read_bundle(Path(bundle_path)) if bundle_path else None
            message[0] = saved if warm_up_from(saved, "bundle") else pack()
        except Exception as error:
            dist.broadcast_object_list([RuntimeError(f"rank 0 failed to compile: {error}")], 0, group)
            raise
        if bundle_path and saved is not None and message[0] is not saved:
            write_bundle(Path(bundle_path), message[0])
    elif share:
        cache_state()  # slow the first time, so do it while rank 0 compiles
    dist.broadcast_object_list(message, 0, group)
    if isinstance(message[0], Exception):
        raise message[0]
    if rank > 0 or not share:
        warm_up_from(message[0], "rank0")
    dist.barrier(group)  # a rank that missed needs the long wait too
    dist.destroy_process_group(group)
    return compiled


def pin_gpu(job: "Job") -> "Job":
    """Make this rank's GPU its cuda:0. Call it before any other CUDA query, even torch.cuda.is_available()."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    # With no list, device_count() asks NVML, which doesn't start CUDA. With a list of MIG ids, it would.
    gpus = [str(index) for index in range(torch.cuda.device_count())] if listed is None else listed.split(",")
    index = 0 if job.gpus_bound else job.local_rank
    if index >= len(gpus) or any(gpu.strip() in ("", "-1") for gpu in gpus[: index + 1]):  # CUDA stops reading there
        return job  # with no GPU or too few, own_gpus says what follows
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[index].strip()
    if torch.cuda.is_available():
        torch.cuda.init()
        if (count := len(torch.cuda.default_generators)) != 1:  # device_count() may just read the variable again
            sys.exit(f"error: the pin came too late: CUDA started with {count} GPUs. Call pin_gpu before any query.")
    return job._replace(gpus_bound=True)


@contextmanager
def state_kept(model: nn.Module) -> Iterator[None]:
    """Undo what a warm-up does to parameters, buffers, gradients and random state."""
    buffers = [(module, *named) for module in model.modules() for named in module.named_buffers(recurse=False)]
    values = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in (*model.parameters(), *model.buffers())]
    grads = [(parameter, parameter.grad) for parameter in model.parameters()]
    python, numpy = random.getstate(), np.random.get_state()
    model.zero_grad()
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        yield
    random.setstate(python)
    np.random.set_state(numpy)
    for module, name, buffer in buffers:  # forward may have assigned new ones
        setattr(module, name, buffer)
    for tensor, value in values:
        tensor.detach().copy_(value)
    for parameter, grad in grads:
        parameter.grad = grad


class CacheState(NamedTuple):
    folder: Path
    binaries: set[str]  # relative to the folder
    hits: int
    misses: int


def cache_state() -> CacheState:
    """PRIVATE: all that this script knows of Inductor's insides. If they change, ranks warn and compile."""
    with suppress(Exception):  # every key needs the hashes of torch's and Triton's files, which take seconds, once
        from torch._inductor.codecache import CacheBase, torch_key

        torch_key()
        CacheBase.get_system()
    try:
        from torch._dynamo.utils import counters
        from torch._inductor.runtime.cache_dir_utils import cache_dir

        folder, inductor = Path(cache_dir()).resolve(), counters["inductor"]
        os.environ.setdefault("TRITON_CACHE_DIR", f"{folder}/triton")  # or Triton's helpers are built in ~/.triton
        # Only the kernels that this process has loaded: a user's cache may hold gigabytes of others.
        loaded = re.findall(rf" {re.escape(str(folder))}/(.*\.so)$", Path("/proc/self/maps").read_text(), re.MULTILINE)
        # Inductor also builds probes of the CPU's vector instructions, and loads them in a child process.
        probes = [str(path.relative_to(folder)) for path in folder.glob("??/*.so*") if ".main." not in path.name]
        misses = inductor["fxgraph_cache_miss"] + inductor["fxgraph_cache_bypass"]
        return CacheState(folder, {*loaded, *probes}, inductor["fxgraph_cache_hit"], misses)
    except Exception as error:
        warn(f"cannot look into Inductor's cache ({error!r}), so ranks may compile their own kernels.")
        return CacheState(Path(os.devnull), set(), 0, 0)


def fingerprint() -> dict[str, object]:
    """Kernels are built with -march=native, yet the CPU's features are not in torch's key."""
    cpuinfo = Path("/proc/cpuinfo").read_text() if os.path.exists("/proc/cpuinfo") else ""
    features = sorted(set(" ".join(re.findall(r"^(?:flags|Features)\s*:(.*)", cpuinfo, re.MULTILINE)).split()))
    gpu = (torch.cuda.get_device_name(), torch.cuda.get_device_capability()) if torch.cuda.is_initialized() else None
    cpu = (platform.machine(), features)
    return {
        "format": BUNDLE_FORMAT,
        "torch": str(torch.__version__),
        "Python": sys.version_info[:2],
        "CPU": cpu,
        "GPU": gpu,
    }


def pack() -> bytes:
    cache, artifact = cache_state(), torch.compiler.save_cache_artifacts()
    files = {name: (cache.folder / name).read_bytes() for name in cache.binaries}
    payload = pickle.dumps({"fingerprint": fingerprint(), "artifact": artifact and artifact[0], "files": files})
    return BUNDLE_MAGIC + hashlib.sha256(payload).digest() + payload


def install(bundle: bytes, source: str) -> set[str] | None:
    """Put a bundle into this rank's cache and return its files' names, or say why not and return None."""
    checksum, payload = bundle[len(BUNDLE_MAGIC) :][:32], bundle[len(BUNDLE_MAGIC) + 32 :]
    try:
        if hashlib.sha256(payload).digest() != checksum:  # torch would load a truncated binary unnoticed
            raise ValueError("it is corrupt")
        contents, folder = pickle.loads(payload), cache_state().folder
        if foreign := [key for key, value in fingerprint().items() if contents["fingerprint"].get(key) != value]:
            raise ValueError(f"it was made for another {' and '.join(foreign)}")
        if not all((folder / name).resolve().parent.is_relative_to(folder) for name in contents["files"]):
            raise ValueError("it names files outside the cache folder")
        if not contents["artifact"] or torch.compiler.load_cache_artifacts(contents["artifact"]) is None:
            raise ValueError("it has no artifact that torch can load; are torch's caches disabled?")
        for name, data in contents["files"].items():
            if not (folder / name).exists() or (folder / name).read_bytes() != data:  # another rank may have it open
                write_file(folder / name, data)
        return set(contents["files"])
    except Exception as error:  # a cache that fails may cost time, never the run
        warn(f"rank {dist.get_rank()} compiles, and ignores what came from {source}: {error}.")
        return None


def read_bundle(path: Path) -> bytes | None:
    """The bundle, empty if there is none yet, or None if something else is there that must not be overwritten."""
    if not os.path.lexists(path):
        return b""
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(BUNDLE_MAGIC)) == BUNDLE_MAGIC:
            return BUNDLE_MAGIC + file.read()
    warn(f"{path} is not a readable bundle, so it is left alone and rank 0 compiles. Give another --bundle.")
    return None


def write_bundle(path: Path, bundle: bytes) -> None:
    try:
        write_file(path, bundle)
    except OSError as error:
        warn(f"cannot save the bundle to {path} ({error}), so the next job will compile again.")


def write_file(path: Path, data: bytes) -> None:
    """Ranks may share a cache folder, and must never load half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


# ---- The demo -----------------------------------------------------------------------------------------------------


def demo(job: "Job", device: torch.device, args: argparse.Namespace) -> dict[str, Any]:
    """Compile, then take real steps beside an eager twin. Returns this rank's line."""
    torch.manual_seed(args.seed)
    model = build_model(args).to(device).train(not args.inference)
    eager, report = copy.deepcopy(model), {"rank": job.rank, "device": device}
    compiled = compile_shared(
        model,
        lambda module: step(module, args.seed, device, args),
        regions=list(model.children()) if args.regional else [],
        bundle_path=args.bundle,
        share=not args.no_share,
        timeout=args.compile_timeout,
        report=report,
    )
    # Wrap only now. Inside DDP, a warm-up would wait for the other ranks, and would compile different graphs.
    twins = [DistributedDataParallel(module) for module in (compiled, eager)]
    optimizer = torch.optim.SGD([*model.parameters(), *eager.parameters()], lr=0.01)
    errors = []
    with torch.compiler.set_stance("fail_on_recompile"):
        for index in range(3):
            optimizer.zero_grad()
            outputs = [step(twin, args.seed + index * job.world_size + job.rank, device, args) for twin in twins]
            grads = [
                [parameter.grad for parameter in twin.parameters() if parameter.grad is not None] for twin in twins
            ]
            for ours, theirs in [outputs, *zip(*grads, strict=True)]:
                errors.append((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1e-3))
            optimizer.step()
    return report | {"max_error": f"{torch.stack(errors).max().item():.1e}"}


# ---- Launch plumbing ----------------------------------------------------------------------------------------------


def worker(job: "Job", url: str, args: argparse.Namespace) -> None:
    """One rank, however it was launched."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # KeyboardInterrupt can't end a collective, and mp.spawn hides it
    gpus = own_gpus(job if args.device == "cpu" else pin_gpu(job), args.device)
    device = torch.device("cuda", gpus[0]) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    if not gpus and not shutil.which(compiler := os.environ.get("CXX", "g++")):
        sys.exit(f"error: torch.compile needs a C++ compiler, and {compiler} was not found. Install g++, or set CXX.")
    share_cores(job)
    # torch's keys pickle a name that is looked up in the first module to have imported torch. Under mp.spawn that
    # would be this one, and a bundle would miss under other launchers.
    sys.modules["__mp_main__"] = sys.modules.pop("__mp_main__")
    with private_cache():
        torch.optim.SGD([torch.zeros(1)])  # imports modules that, after connecting, would keep gloo's threads alive
        backend = connect(job, url, device, args.timeout)
        if job.rank == 0:
            emit("start", launcher=job.launcher, backend=backend, world_size=job.world_size, device=device.type)
        reports = gather(demo(job, device, args))
        wrong = [report["rank"] for report in reports if not float(report["max_error"]) < 1e-3]
        missed = [report["rank"] for report in reports[1:] if report["source"] == "compiled" and not args.no_share]
        if job.rank == 0:
            for report in reports:
                emit(**report)
            if missed:
                warn(f"rank(s) {missed} missed the shared cache and compiled.")
        gather(None)  # the launcher must not kill a rank before it has spoken
        dist.destroy_process_group()
    if wrong:
        sys.exit(f"error: on rank(s) {wrong}, the compiled model's outputs or gradients differ from eager.")
    if job.rank == 0:
        emit("done", world_size=job.world_size, followers_missed=len(missed))


@contextmanager
def private_cache() -> Iterator[None]:
    """For the demo only: an empty cache per rank, so that no rank can pass by finding another's files."""
    folder = tempfile.mkdtemp(prefix="compile-cache-")
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TMPDIR=folder)
    os.environ.pop("TRITON_CACHE_DIR", None)
    tempfile.tempdir = None  # read TMPDIR again: precompiled headers go there
    # A process that outlives this one removes the folder, so that even a signal or os._exit leaves nothing.
    sweep = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"
    with subprocess.Popen([sys.executable, "-c", sweep, folder], stdin=subprocess.PIPE, start_new_session=True):
        yield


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


def rendezvous_url(job: Job) -> str:
    """Where the ranks meet. Plain srun names neither an address nor a port."""
    env = os.environ
    if job.launcher != "srun":
        return "env://"
    address = env.get("MASTER_ADDR") or ("127.0.0.1" if job.local_size == job.world_size else None)
    if not address:
        try:  # a node's Slurm name need not resolve, so ask for its NodeAddr
            show = ["scontrol", "show"]
            names = subprocess.check_output([*show, "hostnames", env["SLURM_STEP_NODELIST"]], text=True, timeout=30)
            node = subprocess.check_output([*show, "node", names.split()[0]], text=True, timeout=30)
            address = node.split("NodeAddr=")[1].split()[0]
        except (OSError, LookupError, subprocess.SubprocessError) as error:
            sys.exit(f"error: cannot determine the first node's address ({error}). Set MASTER_ADDR.")
    # Jobs and steps that share a node get different ports, below the range that the kernel hands out.
    port = env.get("MASTER_PORT") or 20000 + (int(env["SLURM_JOB_ID"]) * 97 + int(env["SLURM_STEP_ID"])) % 12000
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def connect(job: Job, url: str, device: torch.device, timeout: float) -> str:
    """Join the process group and prove that it works. Returns the back end that carries the device's tensors."""
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    stage = "rendezvous"
    advice = "that every rank started, that MASTER_ADDR is reachable, that MASTER_PORT is free, and GLOO_SOCKET_IFNAME"

    def give_up(cause: object) -> None:
        sys.stderr.write(f"error: rank {job.rank} of {job.world_size}: {stage} failed ({cause}). Check {advice}.\n")
        os._exit(1)

    # A timer of our own: torch's timeout is overrun by connection retries, and doesn't cover NCCL's set-up.
    timer = threading.Timer(timeout, give_up, [f"no answer within --timeout {timeout:g} s"])
    timer.daemon = True
    timer.start()
    try:
        # CPU tensors and objects go over gloo even on GPUs, so ranks can agree without waiting for the device.
        backends = "cpu:gloo,cuda:nccl" if backend == "nccl" else "gloo"
        dist.init_process_group(backends, url, timedelta(seconds=timeout), job.world_size, job.rank)
        stage = "first collective"
        if backend == "nccl":
            advice = "the output with NCCL_DEBUG=INFO, whether NCCL_P2P_DISABLE=1 helps, and NCCL_SOCKET_IFNAME"
        probe = torch.ones(1, device=device)
        dist.all_reduce(probe)
        probe.item()  # NCCL only queued the work
    except (RuntimeError, ValueError) as error:
        give_up(error)
    timer.cancel()
    return backend


def gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def spawned(rank: int, world_size: int, url: str, args: argparse.Namespace) -> None:
    """mp.spawn passes the rank first, then the members of its `args`."""
    threading.Thread(target=exit_with_parent, daemon=True).start()
    worker(Job("spawn", rank, world_size, rank, world_size), url, args)


def launch(job: Job, args: argparse.Namespace) -> None:
    """Be the rank that a launcher started or, without one, start the ranks."""
    if job.launcher != "python":
        return worker(job, rendezvous_url(job), args)
    with tempfile.TemporaryDirectory() as folder:  # the ranks meet in a file, so no port can be taken
        ranks = mp.spawn(spawned, (job.world_size, f"file://{folder}/store", args), job.world_size, join=False)

        def forward(signum: int, _: object) -> None:
            for process in ranks.processes:
                if process.is_alive():
                    os.kill(process.pid, signum)

        signal.signal(signal.SIGTERM, forward)
        signal.signal(signal.SIGINT, forward)
        try:
            while not ranks.join(grace_period=3):
                pass
        except (mp.ProcessExitedException, mp.ProcessRaisedException) as error:
            sys.exit(f"error: {error}")


def plan_job(nprocs: int | None, wanted: str) -> Job:
    """The launcher's job or, under plain python, the one to spawn."""
    job = find_job()
    if job.launcher != "python":
        if nprocs:
            sys.exit(f"error: --nprocs is for plain python. Leave it out: {job.launcher} sets the number of ranks.")
        return job
    gpus = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    nprocs = nprocs or gpus or 2
    if gpus or wanted == "cuda":
        own_gpus(Job(local_rank=nprocs - 1), wanted)  # refuse now if the last rank would have none
    return Job(world_size=nprocs)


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
    add("--hidden-size", type=at_least(1), default=128, help="width of the demo model")
    add("--num-layers", type=at_least(1), default=2, help="blocks in the demo model")
    add("--regional", action="store_true", help="compile block by block")
    add("--inference", action="store_true", help="forward only")
    add("--bundle", type=Path, help="file to save the bundle to, and to start from if it exists")
    add("--no-share", action="store_true", help="let every rank compile, for comparison")
    add("--compile-timeout", type=at_least(1, float), default=3600, help="seconds that a rank waits for a compile")
    add("--nprocs", type=at_least(1), help="ranks under plain python; if unset, one per GPU, or 2 on the CPU")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto: GPUs if there are any")
    add("--seed", type=at_least(0), default=0, help="for the weights and the inputs")
    add("--timeout", type=at_least(1, float), default=300, help="seconds that a rank waits for the others")
    args = parser.parse_args()
    if args.no_share and args.bundle:
        parser.error("--no-share makes every rank compile, so it has no use for --bundle")
    return args


def main() -> None:
    args = parse_args()
    launch(plan_job(args.nprocs, args.device), args)


if __name__ == "__main__":
    main()
