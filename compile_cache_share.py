# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.9", "torchvision>=0.24", "tqdm"]
# ///
"""Rank 0 runs torch.compile, and the other ranks reuse its work instead of compiling.

Broadcasting torch.compiler.save_cache_artifacts() is not enough, for two reasons. The GPU's index
is in the cache key, so each rank makes its own GPU its cuda:0 (pin_gpu). And the artifact lacks the
CPU kernels' binaries, so compile_shared sends a bundle of both. A bundle is executable code: load
one only from a source that you trust.

In your own torchrun script:

    from compile_cache_share import compile_shared, pin_gpu

    pin_gpu()                     # first, and in place of torch.cuda.set_device(local_rank)
    dist.init_process_group()
    model = compile_shared(build().to("cuda"), train_step, dynamic=False)
    model = DistributedDataParallel(model)      # afterwards, and without device_ids=[local_rank]

As a demo, which checks the compiled model against an eager one:

    python compile_cache_share.py              # one rank per GPU, or 2 on the CPU
    torchrun --nproc_per_node=8 compile_cache_share.py --bundle model.bundle
    srun python compile_cache_share.py

Part 1 is the model that the demo tries. Part 2 is compile_shared and pin_gpu. Part 3 is the
machinery. The demo's own layers come last, and can be deleted.
"""

import argparse
import copy
import gc
import hashlib
import math
import os
import pickle
import platform
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

# ==== 1. Yours: a model and one of its steps, in plain single-device PyTorch ======================


def build_model(args: argparse.Namespace) -> nn.Module:
    """--regional compiles each child of this module."""
    return nn.Sequential(*(Block(args.hidden_size) for _ in range(args.num_layers)))


def step(model: nn.Module, seed: int, device: torch.device, args: argparse.Namespace) -> Tensor:
    """Forward and, for training, backward, which compiles only when it is first run."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(32, args.hidden_size, generator=generator).to(device)
    with torch.set_grad_enabled(not args.inference):
        outputs = model(inputs)
        if not args.inference:
            outputs.square().mean().backward()
    return outputs.detach()


# ==== 2. Compiling once ===========================================================================


class Job(NamedTuple):
    """This process's place among the copies of the script that were launched."""

    launcher: str = "python"
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    gpus_bound: bool = False  # the GPUs that this process sees are its alone


def compile_shared(
    model: nn.Module | Sequence[nn.Module],
    warm_up: Callable[[Any], object],
    *,
    regions: Sequence[nn.Module] = (),  # submodules to compile in place, instead of the whole
    bundle_path: Path | str | None = None,  # keeps the bundle for the next job; one for each call
    share: bool = True,
    timeout: float = 3600,  # seconds that the other ranks wait for rank 0
    report: dict[str, Any] | None = None,  # is filled with what this rank measured
    **kwargs: Any,  # torch.compile's: mode, dynamic, fullgraph, options
) -> Any:
    """Like torch.compile. Call it on every rank, after pin_gpu and before wrapping in DDP.

    warm_up(compiled) must run every graph that the job will (forward, backward, eval mode, each
    shape), and must not wait for other ranks. Your training step will do: weights, buffers,
    gradients, modes, random state and optimizers are put back. Schedulers, GradScalers, data
    iterators and your own counters are not. For several models, give a list: warm_up gets one, and
    one is returned. Add hooks before this call: one that is added to a layer afterwards never runs.

    Ranks need Linux, and the same torch, Python, compiler, CPU features, GPU model and thread
    count, or they compile. In the max-autotune modes they reuse rank 0's tuning, yet run ptxas on
    the few kernels that it finds last, and still report source=rank0.

    Kernels launch as fast as torch.compile's if all ranks have their cache at one path, as they do
    by default, and there is no bundle_path. Otherwise each launch takes more CPU time.

    torch's keys miss an edit to a custom op's decomposition or backward formula, so a bundle, like
    torch's own cache, then runs the old code. Set TORCH_COMPILE_CACHE_KEY_TAG to a new value.
    """
    rank = dist.get_rank()
    is_list = isinstance(model, list | tuple)
    models = nn.ModuleList(model if is_list else [model])  # type: ignore[arg-type, list-item]
    share = _can_share(models) and share
    cache_moves = _cache_moves(share, bundle_path)
    compiled_models = _compile(models, regions, cache_moves, **kwargs)
    compiled = compiled_models if is_list else compiled_models[0]

    def run_warm_up() -> None:
        with state_kept(models):
            warm_up(compiled)

    with _patient_group(timeout) as group:
        _prepare_to_compile()
        bundle = None
        if share and rank == 0:
            try:
                bundle = _warm_up_and_pack(run_warm_up, bundle_path, report)
            except Exception as error:
                _broadcast(group, failure=f"rank 0 failed to compile: {error}")
                raise
        bundle = _broadcast(group, bundle)
        if rank > 0 or not share:
            _install_and_warm_up(bundle, "rank0", run_warm_up, report)
    return compiled


def pin_gpu(job: Job | None = None) -> Job:
    """Make this rank's GPU the only one that it sees. Call it before any CUDA query at all.

    The device is then plain "cuda" on every rank. Remove torch.cuda.set_device(local_rank),
    f"cuda:{local_rank}" and DDP's device_ids=[local_rank]: they name GPUs that are now hidden.
    """
    if job:
        return _narrow_visible_gpus(job)
    job = find_job()
    if job.launcher == "python" and mp.parent_process():
        advice = "Set RANK, WORLD_SIZE and LOCAL_RANK in os.environ first, or use torchrun."
        sys.exit(f"error: pin_gpu cannot tell which rank this spawned process is. {advice}")
    job = _narrow_visible_gpus(job)
    own_gpus(job, "auto")  # refuses more ranks than GPUs
    return job


def _narrow_visible_gpus(job: Job) -> Job:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:  # device_count() then asks NVML, which doesn't start CUDA
        listed = ",".join(map(str, range(torch.cuda.device_count())))
    gpus = [gpu.strip() for gpu in listed.split(",")]
    index = 0 if job.gpus_bound else job.local_rank
    if index >= len(gpus) or {"", "-1"} & set(gpus[: index + 1]):  # CUDA stops reading at those
        return job  # with no GPU or too few, own_gpus says what follows
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[index]
    if torch.cuda.is_available():
        torch.cuda.init()
        count = len(torch.cuda.default_generators)  # device_count() may just reread the variable
        if count != 1:
            advice = "Call pin_gpu before any query, even torch.cuda.is_available()."
            sys.exit(f"error: the pin came too late: CUDA started with {count} GPUs. {advice}")
    return job._replace(gpus_bound=True)


# ==== 3. Machinery: warming up, bundles, the demo's check and launching ===========================

# ---- Compiling and warming up --------------------------------------------------------------------


def _can_share(models: nn.Module) -> bool:
    """Warns of a model that has been prepared already."""
    in_ddp = any(isinstance(module, DistributedDataParallel) for module in models.modules())
    if in_ddp and dist.get_rank() == 0:  # rank 0's warm-up would wait for the others for ever
        warn("the model is already in DDP, so every rank compiles. Wrap it after compile_shared.")
    if any(map(_is_compiled, models.modules())) and dist.get_rank() == 0:
        warn(
            "the model is already compiled, so ranks may run the compiler. Pass the plain model,"
            " with torch.compile's arguments and one warm-up that runs all of its graphs."
        )
    return not in_ddp


def _cache_moves(share: bool, bundle_path: Path | str | None) -> bool:
    """Whether rank 0's work may be used at another path: by another rank, or by a later job."""
    shares, paths = zip(*gather((share, None if bundle_path else _cache_paths())), strict=True)
    return shares[0] and (None in paths or len(set(paths)) > 1)


def _compile(
    models: nn.ModuleList,
    regions: Sequence[nn.Module],
    cache_moves: bool,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    **kwargs: Any,
) -> list[Any]:
    # With these headers, torch runs the compiler even when every kernel is cached.
    ours = {"cpp_cache_precompile_headers": False}
    if cache_moves:
        # With Inductor's static launcher, kernels look for their tuning at rank 0's cache path.
        ours["use_static_cuda_launcher"] = False
    # torch refuses a mode beside options, so the mode is spelled out.
    kwargs["options"] = _options_of(mode or "default") | ours | (options or {})
    for region in regions:
        region.compile(**kwargs)
    return [
        model if set(regions) & set(model.modules()) else torch.compile(model, **kwargs)
        for model in models
    ]


@contextmanager
def _patient_group(timeout: float) -> Iterator[Any]:
    """A compile can outlast the default group's timeout. And gloo notices a dead rank at once."""
    master_by_rank = gather(_resolve(os.environ.get("MASTER_ADDR", "")))
    if "MASTER_ADDR" in os.environ:  # the caller's own group may be NCCL's alone
        _choose_gloo_interface(master_by_rank, dist.get_rank())
    group: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
    yield group
    dist.barrier(group)  # a rank that has to compile after all needs the long wait too
    dist.destroy_process_group(group)


def _broadcast(group: Any, bundle: bytes | None = None, failure: str = "") -> bytes | None:
    """Returns rank 0's bundle. If it has a failure instead, the other ranks raise that."""
    message: list[Any] = [bundle, failure]
    dist.broadcast_object_list(message, 0, group)
    bundle, failure = message
    if failure and dist.get_rank() > 0:
        raise RuntimeError(failure)
    return bundle


def _warm_up_and_pack(
    warm_up: Callable[[], None], path: Path | str | None, report: dict[str, Any] | None
) -> bytes | None:
    """Rank 0's part. Returns the bundle for the others, or None if they need none."""
    saved = read_bundle(Path(path)) if path else b""  # empty if there is none
    is_another_file = saved is None  # which must not be overwritten
    source = _install_and_warm_up(saved, "bundle", warm_up, report)
    if source != "compiled":
        return saved if source == "bundle" else None
    bundle = pack()
    if path and not is_another_file:
        write_bundle(Path(path), bundle)
    return bundle


def _install_and_warm_up(
    bundle: bytes | None, source: str, warm_up: Callable[[], None], report: dict[str, Any] | None
) -> str:
    """Returns where the code came from: `source`, or else "compiled" or "nothing"."""
    began = time.monotonic()
    before, graphs_before = cache_state(), _graphs_traced()
    shipped = install(bundle, source) if bundle else None
    warm_up()
    after = cache_state()
    hits = after.hits - before.hits
    misses = after.misses - before.misses
    built = after.binaries - before.binaries - (shipped or set())
    if graphs_before is not None and graphs_before == _graphs_traced():
        source = "nothing"
        if dist.get_rank() == 0:
            warn(
                "nothing was compiled, so there is nothing to share. Either Dynamo runs this model"
                " eagerly, as it does an LSTM; or an earlier call compiled the same graphs; or the"
                " warm-up did not call the model that it was given. Methods such as generate()"
                " bypass the compiled wrapper: for those, pass regions=[model]."
            )
    elif shipped is None:
        source = "compiled"
    elif misses or built or not hits:
        cause = f"{hits} cache hits, {misses} misses, {len(built)} kernels built"
        stale = f"what came from {source} is stale: model, shape or settings differ"
        warn(f"rank {dist.get_rank()} compiled: {stale} ({cause}).")
        source = "compiled"
    if report is not None:
        report.update(source=source, compile_s=round(time.monotonic() - began, 1))
        report.update(cache_hits=hits, cache_misses=misses)
    return source


@contextmanager
def state_kept(model: nn.Module) -> Iterator[None]:
    """Undo what a warm-up does to the model, optimizers and random state, even if it raises."""
    kept: set[Any] = set()  # the tensors and optimizers whose state is in `undo`

    def keep_values(tensors: Iterable[Tensor]) -> None:
        for tensor in set(tensors) - kept:
            kept.add(tensor)
            undo.callback(tensor.detach().copy_, tensor.detach().to("cpu", copy=True))

    def keep_optimizer(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if optimizer not in kept:
            kept.add(optimizer)
            states = {weight: copy.deepcopy(state) for weight, state in optimizer.state.items()}
            undo.callback(optimizer.state.update, states)
            undo.callback(optimizer.state.clear)
            undo.callback(optimizer.zero_grad)
            for group in optimizer.param_groups:
                undo.callback(group.update, dict(group))
                keep_values(group["params"])  # some may lie outside the model

    with ExitStack() as undo:  # runs its callbacks last to first
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        undo.enter_context(torch.random.fork_rng(devices=gpus))
        keep_values([*model.parameters(), *model.buffers()])
        for parameter in model.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        # Children are added before their parents, so that they have the last word on their modes.
        for _, module in reversed(list(model.named_modules(remove_duplicate=False))):
            undo.callback(module.train, module.training)
            for name, buffer in module.named_buffers(recurse=False):  # forward may assign new ones
                undo.callback(setattr, module, name, buffer)
        undo.callback(register_optimizer_step_pre_hook(keep_optimizer).remove)
        yield


# ---- PRIVATE torch APIs, all of them. If the caches' insides change, ranks warn and compile ------


class CacheState(NamedTuple):
    folder: Path
    binaries: set[str]  # relative to the folder
    hits: int
    misses: int


def _prepare_to_compile() -> None:
    # torch.compile sets this variable while its threads start g++. Adding one then can move the
    # environment in memory, and g++ fails to start with "Bad address". So add it first.
    os.environ.setdefault("_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR", "")
    with suppress(Exception):
        from torch._inductor.codecache import CacheBase, cache_dir, torch_key

        # Left alone, Triton builds its helpers in ~/.triton, where a bundle would miss them.
        os.environ.setdefault("TRITON_CACHE_DIR", f"{cache_dir()}/triton")
        # Every cache key holds hashes of torch and Triton, which take seconds the first time. The
        # other ranks get that done while rank 0 compiles.
        torch_key()
        CacheBase.get_system()


def cache_state() -> CacheState:
    try:
        from torch._dynamo.utils import counters
        from torch._inductor.runtime.cache_dir_utils import cache_dir

        folder = Path(cache_dir()).resolve()
        # Only the kernels that this process has loaded: a cache may hold gigabytes of others.
        maps = Path("/proc/self/maps").read_text()
        loaded = re.findall(rf" {re.escape(str(folder))}/(.*\.so)$", maps, re.MULTILINE)
        # Inductor also builds probes of the CPU's vector instructions, but loads them in a child.
        probes = [path for path in folder.glob("??/*.so*") if ".main." not in path.name]
        binaries = {*loaded, *(str(path.relative_to(folder)) for path in probes)}
        inductor = counters["inductor"]
        misses = inductor["fxgraph_cache_miss"] + inductor["fxgraph_cache_bypass"]
        return CacheState(folder, binaries, inductor["fxgraph_cache_hit"], misses)
    except Exception as error:
        warn(f"cannot look into Inductor's cache ({error!r}), so ranks may compile for themselves.")
        return CacheState(Path(os.devnull), set(), 0, 0)


def _cache_paths() -> tuple[str, str] | None:
    with suppress(Exception):
        from torch._inductor.runtime.cache_dir_utils import cache_dir

        return cache_dir(), os.environ.get("TRITON_CACHE_DIR", f"{cache_dir()}/triton")
    return None


def _graphs_traced() -> int | None:
    with suppress(Exception):
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return None


def _is_compiled(module: nn.Module) -> bool:
    return hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None) is not None


def _options_of(mode: str) -> dict[str, Any]:
    from torch._inductor import list_mode_options

    return list_mode_options(mode)


# ---- Bundles -------------------------------------------------------------------------------------

BUNDLE_MAGIC = b"compile-cache-share bundle\n"  # then the SHA-256 of a pickle, and that pickle
BUNDLE_FORMAT = 1


def fingerprint() -> dict[str, object]:
    """Kernels are built with -march=native, yet the CPU's features are not in torch's key."""
    cpuinfo = Path("/proc/cpuinfo").read_text() if os.path.exists("/proc/cpuinfo") else ""
    features = " ".join(re.findall(r"^(?:flags|Features)\s*:(.*)", cpuinfo, re.MULTILINE))
    gpu = None
    if torch.cuda.is_initialized():
        gpu = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
    return {
        "format": BUNDLE_FORMAT,
        "torch": str(torch.__version__),
        "Python": sys.version_info[:2],
        "CPU": (platform.machine(), sorted(set(features.split()))),
        "GPU": gpu,
    }


def pack() -> bytes:
    """Bundle what this process has compiled.

    torch hands over each graph only once, so a second bundle lacks those that were in the first.
    To use it at another cache path, compile with options={"use_static_cuda_launcher": False}.
    """
    cache = cache_state()
    artifact, _ = torch.compiler.save_cache_artifacts() or (None, None)
    files = {name: (cache.folder / name).read_bytes() for name in cache.binaries}
    payload = pickle.dumps({"fingerprint": fingerprint(), "artifact": artifact, "files": files})
    return BUNDLE_MAGIC + hashlib.sha256(payload).digest() + payload


def install(bundle: bytes, source: str) -> set[str] | None:
    """Put a bundle into this rank's cache and return its files' names, or warn and return None."""
    checksum = bundle[len(BUNDLE_MAGIC) :][:32]
    payload = bundle[len(BUNDLE_MAGIC) + 32 :]
    try:
        if hashlib.sha256(payload).digest() != checksum:  # torch would load a truncated binary
            raise ValueError("it is corrupt")
        contents = pickle.loads(payload)
        theirs, artifact, files = contents["fingerprint"], contents["artifact"], contents["files"]
        folder = cache_state().folder
        if foreign := [key for key, ours in fingerprint().items() if theirs.get(key) != ours]:
            raise ValueError(f"it was made for another {' and '.join(foreign)}")
        if not artifact or torch.compiler.load_cache_artifacts(artifact) is None:
            raise ValueError("it has no artifact that torch can load; are torch's caches disabled?")
        for name, data in files.items():
            path = folder / name
            if not path.exists() or path.read_bytes() != data:  # another rank may have it open
                write_file(path, data)
        return set(files)
    except Exception as error:  # a cache that fails may cost time, never the run
        warn(f"rank {dist.get_rank()} compiles, and ignores what came from {source}: {error}.")
        return None


def read_bundle(path: Path) -> bytes | None:
    """The bundle; empty if there is none yet; None for another file, which must be left alone."""
    if not os.path.lexists(path):
        return b""
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(BUNDLE_MAGIC)) == BUNDLE_MAGIC:
            return BUNDLE_MAGIC + file.read()
    warn(f"{path} is not a readable bundle, so it is left alone and rank 0 compiles.")
    return None


def write_bundle(path: Path, bundle: bytes) -> None:
    try:
        write_file(path, bundle)
    except OSError as error:
        warn(f"cannot save the bundle to {path} ({error}), so the next job will compile again.")


def write_file(path: Path, data: bytes) -> None:
    """Ranks may share a cache folder, and must never load half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


# ---- Trying part 1's model: one rank -------------------------------------------------------------


def demo(job: Job, device: torch.device, args: argparse.Namespace) -> dict[str, Any]:
    """Compile, then take real steps beside an eager twin. Returns this rank's line."""
    torch.manual_seed(args.seed)
    model = build_model(args).to(device).train(not args.inference)
    eager = copy.deepcopy(model)
    report = {"rank": job.rank, "device": device}
    compiled = compile_shared(
        model,
        lambda module: step(module, args.seed, device, args),
        regions=list(model.children()) if args.regional else [],
        bundle_path=args.bundle,
        share=not args.no_share,
        timeout=args.compile_timeout,
        report=report,
        options={"fallback_random": True},  # only for the check: draw eager's dropout masks
    )

    def outputs_and_gradients(twin: nn.Module, seed: int) -> list[Tensor]:
        torch.manual_seed(seed)
        outputs = step(twin, seed, device, args)
        return [outputs, *(weight.grad for weight in twin.parameters() if weight.grad is not None)]

    twins = [DistributedDataParallel(module) for module in (compiled, eager)]
    optimizer = torch.optim.SGD([*model.parameters(), *eager.parameters()], lr=0.01)
    errors = []
    with torch.compiler.set_stance("fail_on_recompile"):
        for index in range(3):
            optimizer.zero_grad()
            seed = args.seed + index * job.world_size + job.rank
            results = [outputs_and_gradients(twin, seed) for twin in twins]
            for ours, theirs in zip(*results, strict=True):
                errors.append((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1e-3))
            optimizer.step()
    return report | {"max_error": f"{torch.stack(errors).max().item():.1e}"}


def worker(job: Job, url: str, args: argparse.Namespace) -> None:
    """One rank, however it was launched."""
    threading.Thread(target=exit_with_parent, daemon=True).start()
    # KeyboardInterrupt can't end a collective, and mp.spawn takes it for success.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gpus = own_gpus(job if args.device == "cpu" else pin_gpu(job), args.device)
    device = torch.device("cuda", gpus[0]) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    elif not shutil.which(compiler := os.environ.get("CXX", "g++")):
        sys.exit(f"error: the C++ compiler {compiler} was not found. Install g++, or set CXX.")
    share_cores(job)
    # torch's cache keys depend on the order of sys.modules, and mp.spawn puts this script early in
    # it. Move it to the end, or a bundle made under plain python would miss under torchrun.
    sys.modules["__mp_main__"] = sys.modules.pop("__mp_main__")
    with private_cache():
        # The first optimizer imports modules that would keep an existing group's threads alive.
        torch.optim.SGD([torch.zeros(1)])
        gc.freeze()  # or Python spends up to a second at exit on collecting torch's modules
        backend = connect(job, url, device, args.timeout)
        if job.rank == 0:
            setup = {"launcher": job.launcher, "backend": backend, "world_size": job.world_size}
            emit("start", **setup, device=device.type)
        reports = gather(demo(job, device, args))
        wrong = [line["rank"] for line in reports if not float(line["max_error"]) < 1e-3]
        followers = [] if args.no_share else reports[1:]
        missed = [line["rank"] for line in followers if line["source"] == "compiled"]
        if job.rank == 0:
            for line in reports:
                emit(**line)
            if missed:
                warn(f"rank(s) {missed} missed the shared cache and compiled.")
        gather(None)  # torchrun kills the other ranks once one exits, so let rank 0 print first
        dist.destroy_process_group()
    if wrong:
        sys.exit(f"error: on rank(s) {wrong}, the compiled outputs or gradients differ from eager.")
    if job.rank == 0:
        emit("done", world_size=job.world_size, followers_missed=len(missed))


@contextmanager
def private_cache() -> Iterator[None]:
    """An empty cache for each rank of the demo, so that none passes by finding another's files."""
    folder = tempfile.mkdtemp(prefix="compile-cache-")
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TMPDIR=folder)
    os.environ.pop("TRITON_CACHE_DIR", None)
    tempfile.tempdir = None  # read TMPDIR again: precompiled headers go there
    # A process that outlives this one removes the folder, so that even a signal leaves nothing.
    sweep = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"
    command = [sys.executable, "-c", sweep, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


# ---- Launching: the same in every script that has it ---------------------------------------------


def find_job() -> Job:
    """Read the launcher from the environment, since a mode flag can be forgotten."""
    env = os.environ
    gpus = len(env.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split())
    tasks = len(env.get("SLURM_GTIDS", "").replace(",", " ").split())  # those on this node
    # Slurm has given each task GPUs of its own if the node has enough for all that they see.
    bound = 0 < gpus * tasks <= int(env.get("SLURM_GPUS_ON_NODE", 0))
    if "RANK" in env and "WORLD_SIZE" in env:  # first, because torchrun may itself run under srun
        launcher = "srun" if "SLURM_STEP_ID" in env else "env"
        if "TORCHELASTIC_RUN_ID" in env:
            launcher = "torchrun"
        rank, world_size = int(env["RANK"]), int(env["WORLD_SIZE"])
        local_rank, local_size = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        return Job(launcher, rank, world_size, local_rank, local_size, bound and launcher == "srun")
    # Open MPI sets the first of these. Other MPIs set PMI_SIZE, but so may srun.
    by_srun = "SLURM_STEP_ID" in env and "MPI_LOCALNRANKS" not in env
    if int(env.get("OMPI_COMM_WORLD_SIZE", 1 if by_srun else env.get("PMI_SIZE", 1))) > 1:
        advice = "Use `torchrun --nproc_per_node=N SCRIPT`, or `srun python SCRIPT`."
        sys.exit(f"error: under mpirun or mpiexec, each copy would run alone. {advice}")
    if "SLURM_PTY_PORT" in env and env.get("SLURM_TASK_PID") != str(os.getpid()):
        # A command typed into `srun --pty bash` is no task. Only a real task lacks a terminal.
        with suppress(OSError), open("/dev/tty"):
            return Job()
    if "SLURM_STEP_NUM_TASKS" in env:
        rank = int(env["SLURM_PROCID"])
        world_size = int(env["SLURM_STEP_NUM_TASKS"])
        return Job("srun", rank, world_size, int(env["SLURM_LOCALID"]), tasks, bound)
    tasks = int(env.get("SLURM_NTASKS") or env.get("SLURM_JOB_NUM_NODES") or 1)
    if "SLURM_PROCID" in env and tasks > 1:  # a batch script: a salloc shell has no SLURM_PROCID
        advice = "Use `srun python ...`."
        sys.exit(f"error: this Slurm job has {tasks} tasks, but only one was started. {advice}")
    return Job()


def own_gpus(job: Job, wanted: str) -> range:
    """The indices of this process's share of the visible GPUs; empty for the CPU."""
    count = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if count == 0:
        assigned = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        advice = f"Check nvidia-smi, and that torch {torch.__version__} suits the CUDA driver"
        if wanted == "cuda":
            sys.exit(f"error: --device cuda, but torch sees 0 GPUs. {advice}, or use --device cpu.")
        if wanted == "auto" and assigned not in ("", "-1") and job.local_rank == 0:
            warn(f"GPUs {assigned} are set, but torch cannot use them: using the CPU. {advice}.")
        return range(0)
    if job.gpus_bound:
        return range(count)
    if job.local_rank >= count:  # wrapping around would put two ranks on a GPU, which NCCL rejects
        ranks = max(job.local_size, job.local_rank + 1)
        advice = f"Start at most {count}, or use --device cpu."
        sys.exit(f"error: {ranks} ranks on this node but {count} GPU(s). {advice}")
    return range(job.local_rank, count, job.local_size)


def share_cores(job: Job, processes: int = 1) -> None:
    """Each process would otherwise start a thread per core, and they would fight over them."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    granted = int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) if job.launcher == "srun" else 0
    cores = min(cores, granted) or cores // job.local_size
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(cores // processes or 1)


def exit_with_parent() -> None:
    """A launcher that gets SIGKILL cannot clean up, so its children watch it."""
    if parent := mp.parent_process():
        parent.join()
        os._exit(1)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        torchrun = os.getppid()
        while os.getppid() == torchrun:
            time.sleep(0.5)
        os._exit(1)


def warn(text: str) -> None:
    sys.stderr.write(f"warning: {text}\n")


def emit(*words: str, **fields: object) -> None:
    """One write per line, so that the lines of several processes don't interleave."""
    pairs = [f"{key}={value}" for key, value in fields.items()]
    sys.stdout.write(" ".join([*words, *pairs]) + "\n")
    sys.stdout.flush()


def rendezvous_url(job: Job) -> str:
    """Where the ranks meet. Plain srun names neither an address nor a port."""
    env = os.environ
    if job.launcher != "srun":
        return "env://"
    address = env.get("MASTER_ADDR") or ("127.0.0.1" if job.local_size == job.world_size else "")
    if not address:
        show = partial(subprocess.run, stdout=subprocess.PIPE, text=True, timeout=30)
        try:
            names = show(["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]).stdout
            name = names.split()[0]
            node = show(["scontrol", "show", "node", name]).stdout
        except Exception as error:
            problem = f"cannot determine the first node's address ({error})"
            sys.exit(f"error: {problem}. Set MASTER_ADDR.")
        # A node's Slurm name need not resolve. Its NodeAddr does, but some sites hide it.
        address = node.split("NodeAddr=")[1].split()[0] if "NodeAddr=" in node else name
    port = env.get("MASTER_PORT")
    if not port:
        # All tasks must arrive at one port, which other jobs and steps on the node don't use. The
        # kernel gives those from 32768 on to any connection, so stay below.
        port = str(20000 + (int(env["SLURM_JOB_ID"]) * 97 + int(env["SLURM_STEP_ID"])) % 12000)
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def connect(job: Job, url: str, device: torch.device, timeout: float) -> str:
    """Join the process group and prove that it works. Returns the device's back end."""
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    stage = "rendezvous"
    advice = "MASTER_ADDR, GLOO_SOCKET_IFNAME, that MASTER_PORT is free, and every rank started"

    def give_up(cause: object) -> None:
        who = f"rank {job.rank} of {job.world_size}"
        sys.stderr.write(f"error: {who}: {stage} failed ({cause}). Check {advice}.\n")
        os._exit(1)

    # A timer of our own: connection retries overrun torch's, and NCCL's set-up ignores it.
    timer = threading.Timer(timeout, give_up, [f"no answer within --timeout {timeout:g} s"])
    timer.daemon = True
    timer.start()
    try:
        limit = timedelta(seconds=timeout)
        store, _, _ = next(dist.rendezvous(url, job.rank, job.world_size, timeout=limit))
        if job.launcher == "torchrun":
            store = dist.PrefixStore(_name_this_attempt(store, job), store)
        master = os.environ["MASTER_ADDR"] if url == "env://" else urlsplit(url).hostname
        store.set(f"master/{job.rank}", _resolve(master or "127.0.0.1"))
        views = store.multi_get([f"master/{rank}" for rank in range(job.world_size)])
        _choose_gloo_interface([view.decode() for view in views], job.rank)
        # CPU tensors and objects go over gloo, so ranks can agree without waiting for their GPUs.
        backends = "cpu:gloo,cuda:nccl" if backend == "nccl" else "gloo"
        dist.init_process_group(backends, None, limit, job.world_size, job.rank, store)
        stage = "first collective"
        if backend == "nccl":
            cures = "NCCL_P2P_DISABLE=1 or NCCL_NVLS_ENABLE=0"
            advice = f"the output with NCCL_DEBUG=INFO, NCCL_SOCKET_IFNAME, and if {cures} helps"
        probe = torch.ones(1, device=device)
        dist.all_reduce(probe)
        probe.item()  # NCCL only queued the work
    except Exception as error:
        give_up(error)
    timer.cancel()
    return backend


def _name_this_attempt(store: dist.Store, job: Job) -> str:
    """After a restart, torchrun's store still holds the addresses of the ranks that died.

    Its restart count can differ between nodes, so the ranks ask rank 0 for a new prefix instead.
    """
    unique = uuid.uuid4().hex
    if job.rank > 0:
        store.set(f"asking/{job.rank}", unique)
        prefix = store.get(unique).decode()
        store.add(prefix, 1)
        return prefix
    # A question may be left from a dead rank, so keep answering until every live one has added 1
    # to the counter. Adding 0 reads it.
    while store.add(unique, 0) < job.world_size - 1:
        for rank in range(1, job.world_size):
            store.set(store.get(f"asking/{rank}").decode(), unique)
        time.sleep(0.05)
    return unique


def _resolve(host: str) -> str:
    with suppress(OSError):
        return socket.gethostbyname(host)
    return host


def _choose_gloo_interface(master_by_rank: list[str], rank: int) -> None:
    """Use the interface that leads to the master, given what its name resolves to on each rank.

    Left alone, gloo advertises what this host's own name resolves to. On Debian and Ubuntu that is
    127.0.1.1, which no other host can reach. So the master learns its address from the others.
    """
    if "GLOO_SOCKET_IFNAME" in os.environ or sys.platform != "linux":
        return
    import fcntl

    siocgifaddr, address_field = 0x8915, slice(20, 24)  # Linux's call for an interface's address
    views = [master_by_rank[rank], *master_by_rank]
    master = next((view for view in views if not view.startswith("127.")), "127.0.0.1")
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((master, 1))  # sends nothing, but picks our address on the route
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # an interface with no address
                reply = fcntl.ioctl(probe, siocgifaddr, name.encode().ljust(40, b"\0"))
                if socket.inet_ntoa(reply[address_field]) == probe.getsockname()[0]:
                    os.environ["GLOO_SOCKET_IFNAME"] = name


def gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def spawned(rank: int, world_size: int, url: str, args: argparse.Namespace) -> None:
    """mp.spawn passes the rank first, then the members of its `args`."""
    worker(Job("spawn", rank, world_size, rank, world_size), url, args)


def launch(job: Job, args: argparse.Namespace) -> None:
    """Be the rank that a launcher started or, without one, start the ranks."""
    if job.launcher != "python":
        return worker(job, rendezvous_url(job), args)
    gc.freeze()  # or Python spends up to a second at exit on collecting torch's modules
    with tempfile.TemporaryDirectory() as folder:
        url = f"file://{folder}/store"  # the ranks meet in a file, so no port can be taken
        ranks = mp.spawn(spawned, (job.world_size, url, args), job.world_size, join=False)
        deadline = math.inf

        def forward(signum: int, _: object) -> None:
            nonlocal deadline
            deadline = min(deadline, time.monotonic() + args.timeout)
            for process in ranks.processes:
                if process.is_alive():
                    os.kill(process.pid, signum)

        signal.signal(signal.SIGTERM, forward)
        signal.signal(signal.SIGINT, forward)
        try:
            while not ranks.join(1, grace_period=3):
                if time.monotonic() > deadline:  # a rank that is stuck in a read ignores SIGTERM
                    forward(signal.SIGKILL, None)
        except (mp.ProcessExitedException, mp.ProcessRaisedException) as error:
            sys.exit(f"error: {error}")


def plan_job(nprocs: int | None, wanted: str) -> Job:
    """The launcher's job or, under plain python, the one to spawn."""
    job = find_job()
    if job.launcher != "python":
        if nprocs:
            advice = f"Leave it out: {job.launcher} sets the number of ranks."
            sys.exit(f"error: --nprocs is for plain python. {advice}")
        return job
    gpus = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    nprocs = nprocs or gpus or 2
    if gpus or wanted == "cuda":
        own_gpus(Job(local_rank=nprocs - 1), wanted)  # refuse now if the last rank would have none
    return Job(world_size=nprocs)


# ---- Arguments -----------------------------------------------------------------------------------


def at_least(minimum: float, kind: type = int, below: float = 2**31) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not minimum <= kind(text) < below:
            limits = f"at least {minimum} and below {below}"
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")
        return kind(text)

    return number


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    seconds = at_least(1, float)
    add("--hidden-size", type=at_least(1), default=128, help="width of the demo model")
    add("--num-layers", type=at_least(1), default=2, help="blocks in the demo model")
    add("--regional", action="store_true", help="compile block by block")
    add("--inference", action="store_true", help="forward only")
    add("--bundle", type=Path, help="file to save the bundle to, and to start from if it exists")
    add("--no-share", action="store_true", help="let every rank compile, for comparison")
    add("--compile-timeout", type=seconds, default=3600, help="seconds to wait for a compile")
    add("--nprocs", type=at_least(1), help="ranks under plain python; unset: one per GPU, or 2")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto: GPUs if any")
    add("--seed", type=at_least(0), default=0, help="for the weights and the inputs")
    add("--timeout", type=seconds, default=300, help="seconds that a rank waits for the others")
    add("--local-rank", "--local_rank", help=argparse.SUPPRESS)  # from torch.distributed.launch
    args = parser.parse_args()
    if args.no_share and args.bundle:
        parser.error("--no-share makes every rank compile, so it has no use for --bundle")
    return args


def main() -> None:
    args = parse_args()
    launch(plan_job(args.nprocs, args.device), args)


# ==== The demo's layers: delete this section once build_model is yours ============================


class Block(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.LayerNorm(size), nn.Linear(size, 4 * size), nn.GELU(), nn.Linear(4 * size, size)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)


# ==== End of the demo's layers ====================================================================

if __name__ == "__main__":
    main()
