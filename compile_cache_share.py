# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.9", "torchvision>=0.24", "tqdm"]
# ///
"""Rank 0 runs torch.compile, and the other ranks reuse its work instead of compiling.

Broadcasting torch.compiler.save_cache_artifacts() is not enough, for two reasons. The GPU's index
is in the cache key, so pin_gpu makes each rank's GPU its cuda:0. And the artifact lacks the CPU
kernels' binaries, so compile_shared sends a bundle of both. In your own torchrun script:

    pin_gpu()                     # first, and in place of torch.cuda.set_device(local_rank)
    dist.init_process_group()
    model = compile_shared(build().to("cuda"), train_step, dynamic=False)
    model = DistributedDataParallel(model)      # afterwards, and without device_ids=[local_rank]

As a demo, which checks the compiled model against an eager one:

    python compile_cache_share.py              # one rank per GPU, or 2 on the CPU
    torchrun --nproc_per_node=8 compile_cache_share.py --bundle model.bundle
    srun python compile_cache_share.py

Import the two functions, or copy everything above the demo. They are part 1. Part 2 undoes a
warm-up, part 3 is the bundle, part 4 reaches into torch's caches, and part 5 connects the ranks.
"""

import argparse
import copy
import fcntl
import functools
import gc
import hashlib
import itertools
import os
import pickle
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

# ==== 1. Compiling once ===========================================================================


def compile_shared(
    model: nn.Module | Sequence[nn.Module],
    warm_up: Callable[[Any], object],
    *,
    regions: Sequence[nn.Module] = (),  # submodules to compile in place, instead of the whole
    bundle_path: Path | str | None = None,  # keeps the bundle for the next job; one for each call
    share: bool = True,
    timeout: float = 3600,  # seconds that the other ranks wait for rank 0
    report: dict[str, Any] | None = None,  # gets source, compile_s, cache_hits and cache_misses
    **kwargs: Any,  # torch.compile's: mode, dynamic, fullgraph, options
) -> Any:
    """Like torch.compile. Call it on every rank, after pin_gpu and before wrapping in DDP.

    warm_up(compiled) must run every graph that the job will (forward, backward, eval mode, each
    shape). Your training step will do: the model, optimizers, schedulers, GradScalers and random
    state are put back. What else it changes, such as a global or a data iterator, stays changed.
    For several models, give a list: warm_up gets one, and one is returned.

    Rank 0 warms up alone, so warm_up must not wait for other ranks. If it has to, pass share=False,
    and every rank compiles. A model that holds DDP or SyncBatchNorm gets that without asking.

    A rank whose torch, Python, compiler, CPU features, GPU model or thread count differs from rank
    0's warns and compiles for itself. A bundle is executable code: load only one that you trust.
    """
    is_list = isinstance(model, list | tuple)
    models = nn.ModuleList(model if is_list else [model])  # type: ignore[arg-type, list-item]
    waiting_kinds = DistributedDataParallel, nn.SyncBatchNorm
    if share and any(isinstance(layer, waiting_kinds) for layer in models.modules()):
        share = False  # rank 0's warm-up would wait for ranks that are waiting for rank 0
        warn_once(
            "the model is already in DDP or has a SyncBatchNorm, and both wait for the other ranks."
            " So every rank compiles. To share the work, wrap it in DDP only afterwards."
        )

    prepare_torch()
    for region in regions:
        # On torch 2.9, one of torch's own layers compiles only inside a wrapper.
        is_torchs = str(region.forward.__module__).startswith("torch.nn.")
        with torch._dynamo.config.patch({"wrap_top_frame": True} if is_torchs else {}):
            region.compile(**kwargs)
    compiled = [
        whole if set(regions) & set(whole.modules()) else torch.compile(whole, **kwargs)
        for whole in models
    ]
    result = compiled if is_list else compiled[0]

    # A compile can outlast the timeout of the caller's group, and trip NCCL's watchdog. So wait in
    # a group of our own, on gloo, which also notices a dead rank at once.
    choose_gloo_interface()
    group: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
    share, is_saved = gather((share, bool(bundle_path)), group)[0]  # rank 0 decides for all
    leads = share and dist.get_rank() == 0

    # With Inductor's static launcher, which is quicker, a kernel holds the path of its cache. From
    # another folder it would be tuned again, or crash.
    folders = gather((cache_folder(), os.environ["TRITON_CACHE_DIR"]), group)
    cache_moves = share and (is_saved or len(set(folders)) > 1)
    settings = {"use_static_cuda_launcher": False} if cache_moves else {}

    def run_warm_up() -> None:
        with state_kept(models), torch._inductor.config.patch(settings):
            warm_up(result)

    report = {} if report is None else report
    message: list[Any] = [None]  # rank 0's bundle, or its failure
    if leads:
        try:
            message = [compile_for_all(run_warm_up, bundle_path, report)]
        except Exception as error:
            dist.broadcast_object_list([f"rank 0 failed to compile: {error}"], 0, group)
            raise
    dist.broadcast_object_list(message, 0, group)
    if isinstance(message[0], str):
        raise RuntimeError(message[0])
    if not leads:
        warm_up_from(message[0], "rank0", run_warm_up, report)
    dist.barrier(group)  # a rank that has to compile after all needs the long wait too
    dist.destroy_process_group(group)
    return result


def pin_gpu(job: Any = None) -> Any:
    """Make this rank's GPU the only one that it sees. Call it before any CUDA query at all.

    The GPU's index is in torch's cache keys, even with torch 2.14's compile_on_one_rank, so what
    was compiled for cuda:0 is a miss on cuda:1.

    The device is now plain "cuda" on every rank. Remove torch.cuda.set_device(local_rank),
    f"cuda:{local_rank}" and DDP's device_ids=[local_rank]: they name GPUs that are now hidden.
    Given ddp_mnist's Job, it returns the one to go on with.
    """
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:  # device_count() then asks NVML, which doesn't start CUDA
        listed = ",".join(map(str, range(torch.cuda.device_count())))
    names = listed.replace(" ", "").split(",")
    gpus = list(itertools.takewhile(lambda name: name not in ("", "-1"), names))  # as CUDA reads it
    index = own_gpu_index(len(gpus)) if job is None else 0 if job.gpus_bound else job.local_rank
    if index < len(gpus):
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[index]
    if not gpus or not torch.cuda.is_available():
        return job
    if index >= len(gpus):
        sys.exit(
            f"error: at least {index + 1} ranks on this node but {len(gpus)} GPU(s). Start fewer."
        )
    torch.cuda.init()
    count = len(torch.cuda.default_generators)  # device_count() may just reread the variable
    if count != 1:
        sys.exit(
            f"error: the pin came too late: CUDA started with {count} GPUs."
            " Call pin_gpu before any query, even torch.cuda.is_available()."
        )
    return job and job._replace(gpus_bound=True)


# ==== 2. Keeping the model's state over a warm-up =================================================


@contextmanager
def state_kept(model: nn.Module) -> Iterator[None]:
    """Undo what a warm-up does, even if it raises.

    Otherwise a stepped optimizer or scheduler makes the replicas drift apart, and a layer that sets
    itself up from its first batch takes the warm-up's for that.

    Everything is put back in place, since optimizers and compiled graphs hold the same objects.
    """
    seen: dict[int, object] = {}  # holding each value keeps its id from being used again
    packages = {package_of(module) for module in model.modules()}

    def keep_all(*roots: object) -> None:
        pending = list(roots)
        while pending:
            value = pending.pop()
            if id(value) not in seen:
                seen[id(value)] = value
                pending += keep(value, undo, packages)

    def keep_optimizer(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if id(optimizer.state) not in seen:  # its weights may lie outside the model
            keep_all(optimizer.state, optimizer.param_groups)
            undo.callback(optimizer.zero_grad)

    with ExitStack() as undo:  # runs its callbacks last to first
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        undo.enter_context(torch.random.fork_rng(devices=gpus))
        for parameter in model.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        parts = [*model.modules(), *model.parameters(), *model.buffers()]
        for part in parts:  # a lazy layer and its weights change their classes
            undo.callback(object.__setattr__, part, "__class__", type(part))
        keep_all(*parts)
        undo.callback(register_optimizer_step_pre_hook(keep_optimizer).remove)
        # Schedulers and scalers have no such hook, so look for them among all objects.
        kinds = LRScheduler, torch.GradScaler
        keep_all(*(vars(value) for value in gc.get_objects() if issubclass(type(value), kinds)))
        yield


def keep(value: Any, undo: ExitStack, packages: set[str]) -> Iterable[object]:
    """Have `undo` put one value back as it is now. Returns the values that it holds."""
    if isinstance(value, Tensor) and not value.is_meta:
        values = value.data.to("cpu", copy=True)
        undo.callback(restore_tensor, value, value.requires_grad, value.data, values)
    elif type(value) is np.ndarray and value.flags.writeable:
        undo.callback(np.copyto, value, value.copy())
    elif isinstance(value, torch.Generator | np.random.RandomState):
        undo.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
    elif isinstance(value, np.random.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif type(value) is random.Random:
        undo.callback(value.setstate, value.getstate())
    elif isinstance(value, dict | list | set | deque):
        contents = dict(value) if isinstance(value, dict) else list(value)
        undo.callback(refill, value, contents)
        return members(contents)
    elif isinstance(value, tuple):
        return value
    elif is_part_of_the_model(value, packages):
        slots = [name for name in getattr(type(value), "__slots__", ()) if name[:2] != "__"]
        held = {name: getattr(value, name) for name in slots if hasattr(value, name)}
        for name, member in held.items():
            undo.callback(object.__setattr__, value, name, member)
        return [getattr(value, "__dict__", None), *held.values()]
    return ()


def is_part_of_the_model(value: object, packages: set[str]) -> bool:
    """A layer, or an object of your own code or of a package that the layers come from.

    Other libraries' objects are left alone: a logger or a data loader breaks if it is wound back.
    """
    if isinstance(value, nn.Module | SimpleNamespace | argparse.Namespace):
        return not isinstance(value, DistributedDataParallel)  # half of its state is in C++
    package = package_of(value)
    if package == "torch" or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in packages or not re.search("(site|dist)-packages", file)


def package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def restore_tensor(tensor: Tensor, requires_grad: bool, memory: Tensor, values: Tensor) -> None:
    """`memory` is where its values were, since a layer may have assigned to `.data` or resized."""
    is_plain = type(memory) is Tensor and memory.layout == torch.strided
    if not (is_plain and torch.equal(memory.cpu(), values)):  # an expanded one can't be written to
        memory.copy_(values)
    tensor.data = memory
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad = requires_grad


def refill(container: Any, contents: dict[Any, Any] | list[Any]) -> None:
    if list(map(id, members(container))) != list(map(id, members(contents))):  # it may be frozen
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(contents)


def members(container: Any) -> Iterable[object]:
    return [*container, *container.values()] if isinstance(container, dict) else container


# ==== 3. The bundle: pack, check, install =========================================================

BUNDLE_MAGIC = b"compile-cache-share bundle\n"  # then the checksum of a pickle, and that pickle


def compile_for_all(
    warm_up: Callable[[], None], path: Path | str | None, report: dict[str, Any]
) -> bytes | None:
    """Rank 0's part: start from the saved bundle, and replace it if that was not enough."""
    saved = read_bundle(Path(path)) if path else None
    if path and saved is None:
        warn(f"{path} is not a readable bundle, so it is left alone and rank 0 compiles.")
        path = None
    artifact = warm_up_from(saved, "bundle", warm_up, report)
    if report["source"] != "compiled":
        return saved if report["source"] == "bundle" else None
    # With torch's artifact alone, a rank would count only hits, and still build every CPU kernel.
    files = {name: (cache_folder() / name).read_bytes() for name in binaries()}
    payload = pickle.dumps((artifact, files))
    bundle = BUNDLE_MAGIC + checksum(payload) + payload
    if path:
        try:
            write_file(Path(path), bundle)
        except OSError as error:
            warn(f"cannot save the bundle to {path} ({error}), so the next job will compile again.")
    return bundle


def warm_up_from(
    bundle: bytes | None, source: str, warm_up: Callable[[], None], report: dict[str, Any]
) -> bytes | None:
    """Install the bundle, warm up and fill in the report. Returns torch's artifact."""
    began = time.monotonic()
    shipped = install(bundle, source) if bundle else set()
    artifact, used, counts = run_watched(warm_up, expect_hits=bool(shipped))
    hits = counts["fxgraph_cache_hit"]
    misses = counts["fxgraph_cache_miss"] + counts["fxgraph_cache_bypass"]
    if not counts["unique_graphs"]:
        source = "nothing"
        warn_once(
            "nothing was compiled, so there is nothing to share. Either Dynamo runs this model"
            " eagerly, as it does an LSTM; or an earlier call compiled the same graphs; or the"
            " warm-up did not call the model that it was given. Methods such as generate()"
            " bypass the compiled wrapper: for those, pass regions=[model]."
        )
    elif not shipped:
        source = "compiled"
    elif misses or not hits or used - shipped:
        # Hits alone prove nothing: they may come from this node's cache, or lack their binaries.
        warn(
            f"rank {dist.get_rank()} compiled: what came from {source} is stale. The model, shapes,"
            f" settings or GPU index differ ({hits} hits, {misses} misses)."
        )
        source = "compiled"
    seconds = round(time.monotonic() - began, 1)
    report.update(source=source, compile_s=seconds, cache_hits=hits, cache_misses=misses)
    return artifact


def checksum(payload: bytes) -> bytes:
    """It covers this machine too, so a bundle from another kind fails as a corrupt one does.

    torch would load a truncated binary unnoticed. It also builds kernels with -march=native, and
    yet leaves the CPU's features out of its keys.
    """
    cpu = re.findall(r"^(?:flags|Features)\s*:.*", read_proc("cpuinfo"), re.MULTILINE)[:1]
    gpu = torch.cuda.is_initialized() and torch.cuda.get_device_name()
    machine = f"torch {torch.__version__}, Python {sys.version_info[:2]}, {cpu}, {gpu}"
    return hashlib.sha256(machine.encode() + payload).digest()


def install(bundle: bytes, source: str) -> set[str]:
    """Put a bundle into this rank's cache. Returns its graphs' and files' names, or none."""
    body = bundle.removeprefix(BUNDLE_MAGIC)
    stored_checksum, payload = body[:32], body[32:]
    try:
        if stored_checksum != checksum(payload):
            raise ValueError("it is corrupt, or from another release, torch, Python, CPU or GPU")
        artifact, files = pickle.loads(payload)
        loaded = artifact and torch.compiler.load_cache_artifacts(artifact)
        if not loaded:
            raise ValueError("it has no artifact that torch can load; are torch's caches disabled?")
        for name, data in files.items():
            path = cache_folder() / name
            if not path.exists() or path.read_bytes() != data:  # another rank may have it open
                write_file(path, data)
        return {*loaded.inductor_artifacts, *files}
    except Exception as error:  # a cache that fails may cost time, never the run
        warn(f"rank {dist.get_rank()} compiles, and ignores what came from {source}: {error}.")
        return set()


def read_bundle(path: Path) -> bytes | None:
    """Empty if there is none yet. None for a file that is no bundle, nor what is left of one."""
    if not os.path.lexists(path):
        return b""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(len(BUNDLE_MAGIC))
        if BUNDLE_MAGIC.startswith(start) and path.is_file():  # /dev/null reads as empty too
            return start + file.read()
    return None


def write_file(path: Path, data: bytes) -> None:
    """Ranks and jobs may share a folder, and must never load half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


# ==== 4. Inside torch's caches. No public API does any of this, so tests hold each piece ==========


@functools.cache
def prepare_torch() -> None:
    """Once, and for the whole process: a recompile can come at any time, and in any thread."""
    from torch._dynamo import config
    from torch._functorch._aot_autograd import autograd_cache
    from torch._inductor import codecache, compile_fx  # noqa: F401

    # By default a graph doesn't check for new hooks, so one that is added later would never run.
    config._config["skip_nnmodule_hook_guards"].default = False  # type: ignore[attr-defined]

    # AOTAutograd's cache knows a custom op by its name alone, and would keep serving an old
    # backward formula or decomposition. So trace such graphs anew. Inductor's cache comes next,
    # knows what was traced, and still saves the compile.
    def check_cacheable(gm: Any, torchs_check: Any = autograd_cache.check_cacheable) -> None:
        graphs = [part.graph for part in gm.modules() if isinstance(part, torch.fx.GraphModule)]
        if any(is_custom(node) for graph in graphs for node in graph.nodes):
            raise autograd_cache.BypassAOTAutogradCache("it runs code that is not in its key")
        torchs_check(gm)

    autograd_cache.check_cacheable = check_cacheable

    # torch.compile sets this variable while its threads start g++. Adding one then can move the
    # environment in memory, and g++ fails to start with "Bad address". So add it first.
    os.environ.setdefault("_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR", "")
    # Left alone, Triton builds its helpers in ~/.triton, where a bundle would miss them.
    os.environ.setdefault("TRITON_CACHE_DIR", f"{codecache.cache_dir()}/triton")
    # Importing the compiler, and hashing torch and Triton for the keys, take seconds. Get that done
    # now, so that the other ranks don't begin it only when rank 0 has finished.
    codecache.torch_key()
    codecache.CacheBase.get_system()


def is_custom(node: torch.fx.Node) -> bool:
    """A call of an op that isn't ATen's, or a tensor subclass, which can redefine any op."""
    home = getattr(node.target, "__module__", None) or ""
    is_custom_op = home.startswith("torch._ops.") and home != "torch._ops.aten"
    return is_custom_op or hasattr(node.meta.get("example_value"), "__tensor_flatten__")


def run_watched(
    warm_up: Callable[[], None], expect_hits: bool
) -> tuple[bytes | None, set[str], Counter[str]]:
    """Returns its artifact, the names of the graphs and files that it used, and torch's counts."""
    from torch._dynamo.utils import counters
    from torch.compiler._cache import CacheArtifactManager

    counts_before, binaries_before = counters["stats"] + counters["inductor"], binaries()
    # torch runs the compiler on a header for its kernels even when it has all of them. Its setting
    # for that is part of the keys, and would slow rank 0's compile.
    no_header = mock.patch("torch._inductor.codecache._precompile_header", return_value="")
    with CacheArtifactManager.with_fresh_cache(), no_header if expect_hits else nullcontext():
        warm_up()
        artifact, listing = torch.compiler.save_cache_artifacts() or (None, None)
    used = {*(listing.inductor_artifacts if listing else ()), *binaries() - binaries_before}
    return artifact, used, counters["stats"] + counters["inductor"] - counts_before


def cache_folder() -> Path:
    return Path(torch._inductor.codecache.cache_dir())


def binaries() -> set[str]:
    """Those in Inductor's cache that this process uses. It may hold gigabytes of others."""
    folder = cache_folder().resolve()
    loaded = re.findall(rf" {re.escape(str(folder))}/(.*\.so)$", read_proc("self/maps"), re.M)
    # Inductor also builds probes of the CPU's vector instructions, but loads them in a child.
    probes = [path for path in folder.glob("??/*.so*") if ".main." not in path.name]
    return {*loaded, *(str(path.relative_to(folder)) for path in probes)}


def read_proc(name: str) -> str:
    return os.fsdecode(Path("/proc", name).read_bytes()) if sys.platform == "linux" else ""


# ==== 5. The ranks ================================================================================


def own_gpu_index(visible: int) -> int:
    env = os.environ
    under_mpi = int(env.get("OMPI_COMM_WORLD_SIZE") or env.get("MPI_LOCALNRANKS") or 1) > 1
    if "LOCAL_RANK" not in env and (under_mpi or mp.parent_process()):  # all would take GPU 0
        sys.exit("error: pin_gpu cannot tell which rank this is. Set LOCAL_RANK, or use torchrun.")
    index = int(env.get("LOCAL_RANK") or env.get("SLURM_LOCALID") or 0)
    tasks = len(env.get("SLURM_GTIDS", "").split(","))  # those on this node
    # Slurm has given each task GPUs of its own if the node has enough for all that they see.
    is_bound = tasks > 1 and 0 < visible * tasks <= int(env.get("SLURM_GPUS_ON_NODE", 0))
    return index % visible if is_bound else index


def choose_gloo_interface() -> None:
    """Use the interface that leads to the master. A caller on NCCL has had no reason to set one.

    Left alone, gloo advertises what this host's own name resolves to. On Debian and Ubuntu that is
    127.0.1.1, which no other host can reach. So the master learns its address from the others.
    """
    ours = os.environ.get("MASTER_ADDR", "")
    with suppress(OSError):
        ours = ours and socket.gethostbyname(ours)
    remote = [address for address in (ours, *gather(ours)) if not address.startswith("127.")]
    if not ours or "GLOO_SOCKET_IFNAME" in os.environ:
        return
    siocgifaddr, address_field = 0x8915, slice(20, 24)  # Linux's call for an interface's address
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((remote[0] if remote else ours, 1))  # sends nothing, but picks the route
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # an interface with no address
                reply = fcntl.ioctl(probe, siocgifaddr, name.encode().ljust(40, b"\0"))
                if socket.inet_ntoa(reply[address_field]) == probe.getsockname()[0]:
                    os.environ["GLOO_SOCKET_IFNAME"] = name


def gather(value: Any, group: Any = None) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group)
    return values


def warn(text: str) -> None:
    sys.stderr.write(f"warning: {text}\n")


def warn_once(text: str) -> None:
    if dist.get_rank() == 0:
        warn(text)


# ==== The demo, to the end of the file. Nothing above needs it ====================================


class Block(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.LayerNorm(size), nn.Linear(size, 4 * size), nn.GELU(), nn.Linear(4 * size, size)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)


def build_model(args: argparse.Namespace) -> nn.Module:
    """Put your model here to try it. --regional compiles each of its children."""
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


def demo(device: torch.device, args: argparse.Namespace) -> dict[str, Any]:
    """Compile, then take a step in DDP beside an eager twin. Returns this rank's line."""
    torch.manual_seed(args.seed)
    model = build_model(args).to(device).train(not args.inference)
    eager = copy.deepcopy(model)
    report = {"rank": dist.get_rank(), "device": device}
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

    def outputs_and_gradients(twin: nn.Module) -> list[Tensor]:
        seed = args.seed + dist.get_rank()
        torch.manual_seed(seed)
        twin.zero_grad()
        outputs = step(DistributedDataParallel(twin), seed, device, args)
        return [outputs, *(weight.grad for weight in twin.parameters() if weight.grad is not None)]

    with torch.compiler.set_stance("fail_on_recompile"):
        pairs = zip(outputs_and_gradients(compiled), outputs_and_gradients(eager), strict=True)
    errors = [(ours - true).abs().max() / true.abs().max().clamp(min=1e-3) for ours, true in pairs]
    return report | {"max_error": f"{torch.stack(errors).max():.1e}"}


def worker(rank: int, launcher: str, scratch: str, args: argparse.Namespace) -> None:
    """One rank, however it was launched."""
    # KeyboardInterrupt can't end a collective. mp.spawn also sends SIGINT if its parent dies.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if launcher == "spawn":
        os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    if args.device != "cpu":
        pin_gpu()
    on_gpu = torch.cuda.is_available() if args.device == "auto" else args.device == "cuda"
    device, backend = (torch.device("cuda:0"), "nccl") if on_gpu else (torch.device("cpu"), "gloo")
    if "OMP_NUM_THREADS" not in os.environ:  # as torchrun does: the count is in torch's cache keys
        torch.set_num_threads(1)
    # torch's cache keys depend on the order of sys.modules, and mp.spawn puts this script early in
    # it. Move it to the end, or a bundle made under plain python would miss under torchrun.
    sys.modules["__mp_main__"] = sys.modules.pop("__mp_main__")
    # An empty cache, so that no rank passes by finding another's files or precompiled headers.
    cache = tempfile.tempdir = tempfile.mkdtemp(dir=scratch)
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
    prepare_torch()  # before the group, whose threads these imports would keep alive
    gc.freeze()  # or Python spends up to a second at exit on collecting torch's modules

    def emit(line: str) -> None:
        if rank == 0:  # in one write, which no other rank's warning can split
            print(f"{line}\n", end="", flush=True)

    size = int(os.environ["WORLD_SIZE"])
    url = f"file://{scratch}/store" if launcher == "spawn" else "env://"  # a port may be taken
    dist.init_process_group(backend, url, timedelta(seconds=args.timeout), size, rank)
    emit(f"start launcher={launcher} backend={backend} world_size={size} device={device.type}")
    ours = demo(device, args)
    reports = gather(ours, dist.new_group(backend="gloo"))  # NCCL would send them through the GPUs
    for report in reports:
        emit(" ".join(f"{key}={value}" for key, value in report.items()))
    gather(None)  # torchrun kills the other ranks once one exits, so let rank 0 print first
    dist.destroy_process_group()
    if not all(float(report["max_error"]) < 1e-3 for report in reports):
        sys.exit("error: the compiled outputs or gradients differ from eager: see max_error.")
    missed = sum(report["source"] == "compiled" for report in reports[1:] if not args.no_share)
    emit(f"done world_size={size} followers_missed={missed}")


def find_launcher() -> str:
    """Under plain srun, this also sets the variables that torchrun would."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:  # first, because torchrun may itself run under srun
        return "torchrun"
    if "RANK" in env:
        return "srun" if "SLURM_STEP_ID" in env else "env"
    # A command typed into `srun --pty bash` inherits a task's variables, but has a terminal.
    if "SLURM_STEP_NUM_TASKS" not in env or os.isatty(0):
        return "spawn"
    env.update(RANK=env["SLURM_PROCID"], WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"])
    # All tasks must arrive at one port, which other jobs and steps on the node don't use. The
    # kernel gives those from 32768 on to any connection, so stay below.
    port = 20000 + (int(env["SLURM_JOB_ID"]) * 97 + int(env["SLURM_STEP_ID"])) % 12000
    env.setdefault("MASTER_PORT", str(port))
    if "MASTER_ADDR" not in env:  # on one node, don't ask scontrol: a container lacks it
        env["MASTER_ADDR"] = "127.0.0.1" if env["SLURM_STEP_NUM_NODES"] == "1" else first_node()
    return "srun"


def first_node() -> str:
    def show(*what: str) -> str:
        return subprocess.run(["scontrol", "show", *what], stdout=subprocess.PIPE, text=True).stdout

    name = show("hostnames", os.environ["SLURM_STEP_NODELIST"]).split()[0]
    address = re.search(r"NodeAddr=(\S+)", show("node", name))
    return address[1] if address else name  # a name need not resolve, but some sites hide NodeAddr


def positive(text: str) -> int:
    if int(text) < 1:  # mp.spawn would start nothing, and report success
        raise ValueError
    return int(text)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--hidden-size", type=positive, default=128, help="width of the demo model")
    add("--num-layers", type=positive, default=2, help="blocks in the demo model")
    add("--regional", action="store_true", help="compile block by block")
    add("--inference", action="store_true", help="forward only")
    add("--bundle", help="file to save the bundle to, and to start from if it exists")
    add("--no-share", action="store_true", help="let every rank compile, and ignore --bundle")
    add("--compile-timeout", type=float, default=3600, help="seconds to wait for a compile")
    add("--nprocs", type=positive, help="ranks, under plain python only; unset: one per GPU, or 2")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto: GPUs if any")
    add("--seed", type=int, default=0, help="for the weights and the inputs")
    add("--timeout", type=float, default=300, help="seconds that a rank waits for the others")
    add("--local-rank", "--local_rank", help=argparse.SUPPRESS)  # from torch.distributed.launch
    return parser.parse_args()


def main() -> None:
    args, launcher = parse_args(), find_launcher()
    with tempfile.TemporaryDirectory(prefix="compile-cache-") as scratch:
        if launcher != "spawn":
            return worker(int(os.environ["RANK"]), launcher, scratch, args)
        gpus = 0 if args.device == "cpu" else torch.cuda.device_count()
        count = args.nprocs or gpus or 2
        os.environ.update(WORLD_SIZE=str(count), MASTER_ADDR="127.0.0.1")
        mp.spawn(worker, (launcher, scratch, args), count)


if __name__ == "__main__":
    main()
