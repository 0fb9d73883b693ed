"""One round of each benchmark. A round runs every contender once, and yields (contender, measurements)."""

import gzip
import json
import os
import re
import resource
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from compiling import CountingCompiler
from harness import COMPILE, INFER, PLAIN_INFERENCE, ROOT, TRAIN, Launcher, Run, edited_copy, records
from PIL import Image

HERE = Path(__file__).parent
ENV = {"PYTHONPATH": ROOT}
GPUS = torch.cuda.device_count()
Round = Iterator[tuple[str, dict[str, float]]]


def ranks(wanted: int) -> int:
    return min(wanted, GPUS or wanted)


def in_turn(names: list[str], seed: int) -> list[str]:
    """A different contender goes first in each round, and none pays for flushing the files that were just made."""
    os.sync()
    return names[seed % len(names) :] + names[: seed % len(names)]


def unpack_mnist(launch: Launcher, mnist: Path) -> None:
    (raw := launch.folder / "data/MNIST/raw").mkdir(parents=True)
    for path in (mnist / "MNIST/raw").iterdir():  # torchvision, which the peers use, wants them unpacked
        (raw / path.stem).write_bytes((gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()))


def train(launch: Launcher, seed: int, mnist: Path) -> Round:
    unpack_mnist(launch, mnist)
    tuned = ["accelerate tuned", "limit", "lightning tuned"]
    untuned = in_turn(["tutorial", "lightning", "accelerate"], seed) if seed < 3 else []  # slow, and far behind
    for name in in_turn(["ddp_mnist.py", *tuned], seed) + untuned:
        peer = [HERE / "train_peers.py", name.split()[0], "data", *["tuned"] * (name in tuned)]
        command = [TRAIN, "--dataset=mnist", f"--seed={seed}"] if name == "ddp_mnist.py" else peer
        began = time.monotonic()
        (done,) = records(launch.torchrun(ranks(2), *command, env=ENV).succeeds().out, "done")
        measured = {key: float(done[key]) for key in ("samples_per_s", "test_accuracy") if key in done}
        yield name, measured | {"wall_s": time.monotonic() - began}
    done = launch.torchrun(ranks(2), HERE / "train_against_bare_loop.py", "data", env=ENV).succeeds().done
    yield "against a bare loop", {key: float(value) for key, value in done.items()}
    if seed == 0:
        runs, megabytes = launch.ranks(ranks(2), TRAIN, "--dataset=mnist", "--epochs=6"), {}
        for epoch in 1, 5:
            runs[0].until(lambda epoch=epoch: f"epoch={epoch} " in runs[0].out)
            statuses = [Path(f"/proc/{run.pid}/status").read_text() for run in runs]
            megabytes[f"epoch {epoch}"] = max(int(text.split("VmHWM:")[1].split()[0]) for text in statuses) / 1024
        runs[0].succeeds()
        yield "memory", megabytes


def seconds(start: Callable[[], Run]) -> float:
    os.sync()  # or it pays for flushing the files of the command before it
    began = time.monotonic()
    start().succeeds()
    return time.monotonic() - began


def on_one_clock(start: Callable[[int], Run], few: int, many: int) -> dict[str, float]:
    """The whole command for many inputs, less the whole command for next to none."""
    startup, whole = (seconds(partial(start, count)) for count in (few, many))
    return {"items_per_s": (many - few) / (whole - startup), "startup_s": startup}


def infer(launch: Launcher, seed: int, _: Path) -> Round:
    rng, few, many = np.random.default_rng(seed), 16, 6400
    np.save(launch.folder / "b.npy", rng.random((16, 16)))

    def start(name: str, count: int) -> Run:
        inputs, outputs = f"inputs{count}", f"outputs/{count}"
        if name == "multi_gpu_inference.py":
            return launch.spawn(2, INFER, f"--inputs={inputs}", "--shared=b.npy", f"--out-dir={outputs}")
        peer = [HERE / "infer_peers.py", inputs, "b.npy", outputs, *["tuned"] * ("tuned" in name)]
        if "split" in name:
            return launch.torchrun(ranks(2), *peer, env=ENV)
        return launch.python(*peer, env=ENV | ({} if "all cores" in name else {"OMP_NUM_THREADS": 1}))

    for costs, heights in {"even": [192], "uneven": [48, 96, 288, 336]}.items():
        for count in few, many:
            (inputs := launch.folder / f"inputs{count}").mkdir(exist_ok=True)
            for index, height in enumerate(np.repeat(heights, count // len(heights))):
                np.save(inputs / f"{index:05}.npy", rng.integers(256, size=(height, 192), dtype=np.uint8))
        alone = ["one process", "one process, all cores"] if costs == "even" and seed < 2 else []  # far behind
        for name in in_turn(["multi_gpu_inference.py", "static split", "static split, tuned"], seed) + alone:
            (launch.folder / "outputs").mkdir()
            yield f"{costs}: {name}", on_one_clock(partial(start, name), few, many)
            assert len(list(launch.folder.glob("outputs/*/*.pt"))) == few + many
            shutil.rmtree(launch.folder / "outputs")


def large(launch: Launcher, seed: int, _: Path) -> Round:
    program, layers, few, many = HERE / "large_model.py", 18, 32, 544  # `few` is a batch for each of four workers
    for count in 0, layers:
        launch.python(program, "save", count, env=ENV).succeeds()
    size = (launch.folder / f"weights{layers}.pt").stat().st_size
    peaks: dict[int, int] = {}

    def start(kind: str, workers: int, count: int, inputs: int) -> Run:
        shutil.rmtree(launch.folder / "outputs", ignore_errors=True)
        readings = [bytes_in_use()]
        if kind in ("split", "tuned"):
            run = launch.torchrun(workers, program, kind, count, inputs, env=ENV)
        else:
            run = launch.python(program, kind, count, inputs, workers, env=ENV)
        run.until(lambda: readings.append(bytes_in_use()) or run.process.poll() is not None)
        peaks[count] = max(readings) - readings[0]
        return run

    contenders = {
        "a module, 4 workers": ("module", 4),
        "static split, 4 processes": ("split", 4),
        "static split, tuned": ("tuned", 4),
    }
    others = {"a module, 1 worker": ("module", 1), "a function, 4 workers": ("function", 4)} if seed == 0 else {}
    for name in [*in_turn(list(contenders), seed), *others]:
        contender = partial(start, *(contenders | others)[name])
        without_weights = seconds(partial(contender, 0, few))
        measured = on_one_clock(partial(contender, layers), few, many)
        extra = {"copies": (peaks[layers] - peaks[0]) / size, "extra_s": measured["startup_s"] - without_weights}
        yield name, measured | extra


def plain(launch: Launcher, seed: int, mnist: Path) -> Round:
    unpack_mnist(launch, mnist)
    done = launch.torchrun(ranks(2), HERE / "plain_against_bare_loop.py", "data").succeeds().done
    yield "training", {key: float(value) for key, value in done.items()}
    for costs, many in {"even": 604, "uneven": 604, "small": 2404}.items():
        for kind in in_turn(["ours", "split"], seed):
            start = partial(launch.python, HERE / "plain_against_split.py", kind, costs)
            yield f"{costs}: {kind}", on_one_clock(start, 4, many)
    for count in 1, 50_000, 500_000:
        rows = (json.dumps({"id": index, "text": f"the text of row {index}"}) + "\n" for index in range(count))
        (launch.folder / "in").write_text("".join(rows))
        began, peaks = time.monotonic(), {}
        run = launch.python(PLAIN_INFERENCE, "in", f"out{count}")
        run.until(partial(note_peaks, run, peaks)).succeeds()
        yield f"{count:,}", {"wall_s": time.monotonic() - began, "megabytes": sum(peaks.values()) / 1024}


def note_peaks(run: Run, peaks: dict[int, int]) -> bool:
    """Keeps each process's peak memory in kB. Returns whether the run has ended."""
    for pid in run.family():
        with suppress(OSError, IndexError):
            peaks[pid] = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
    return run.process.poll() is not None


def bytes_in_use() -> int:
    """The machine's memory that can't be dropped. Unlike a process's own figures, it has files in memory too."""
    return 1024 * sum(map(int, re.findall(r"^(?:AnonPages|Shmem): +(\d+)", Path("/proc/meminfo").read_text(), re.M)))


def busy(launch: Launcher, seed: int, _: Path) -> Round:
    rng, count = np.random.default_rng(seed), 1600
    (folder := launch.folder / "photos").mkdir()
    for index in range(count):
        if index < 32:  # blurred noise, which compresses about as a photo does
            coarse = Image.fromarray(rng.integers(256, size=(120, 160, 3), dtype=np.uint8))
            coarse.resize((640, 480)).save(folder / f"{index}.jpg", quality=90)
        else:
            shutil.copy(folder / f"{index % 32}.jpg", folder / f"{index}.jpg")
    program = [HERE / "busy_device.py", folder]
    batch_seconds = launch.python(*program, "calibrate", env=ENV).succeeds().done["seconds"]
    contenders = {
        "multi_gpu_inference.py, readers=2": "ours",
        "multi_gpu_inference.py, one reader": "one_reader",
        "DataLoader(num_workers=2)": "loader",
    }
    for name in in_turn(list(contenders), seed):
        done = launch.python(*program, contenders[name], batch_seconds, env=ENV).succeeds().done
        yield name, {key: float(value) for key, value in done.items()}
        assert len(list((launch.folder / "outputs").glob("*.pt"))) == count
        shutil.rmtree(launch.folder / "outputs")


TRANSFORMER = """
    import transformers

    class GPT2(transformers.GPT2Model):
        def forward(self, x):
            return super().forward(inputs_embeds=x.view(2, 16, -1), use_cache=False).last_hidden_state[..., :8]

    def build_model(args):
        sizes = {"n_embd": args.hidden_size, "n_layer": args.num_layers, "n_head": 4, "vocab_size": 8}
        model = GPT2(transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
        model.wte.requires_grad_(False)  # unused, since the demo's inputs are vectors
        return model
"""
# Edits that turn the demo into what people run without it.
DEFAULT_SETTINGS = "torch.compile = lambda model, real=torch.compile, **_: real(model)"
ONE_CACHE = """
    def private_cache():
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=os.path.abspath("common"), TMPDIR=os.path.abspath("common"))
        os.makedirs("common", exist_ok=True)
        tempfile.tempdir = None
        return suppress()
"""
ARTIFACT_ALONE = """
    def pack():
        return torch.compiler.save_cache_artifacts()[0]

    def install(bundle, source):
        torch.compiler.load_cache_artifacts(bundle)
        return set()
"""


def compile_(launch: Launcher, _: int, __: Path) -> Round:
    compiler = CountingCompiler(launch.folder)

    def measure(count: int, edits: list[str], *args: str) -> dict[str, float]:
        before, began, cpu = compiler.runs, time.monotonic(), cpu_seconds()
        script = edited_copy(COMPILE, launch.folder, *edits)
        runs: list[Run] = launch.ranks(ranks(count), script, *args, env=compiler.env | {"OMP_NUM_THREADS": 1})
        for run in runs:
            run.succeeds(900)
        first, *others = (float(line["compile_s"]) for line in records(runs[0].out, "rank="))
        result = {"wall_s": time.monotonic() - began, "cpu_s": cpu_seconds() - cpu, "rank0_s": first}
        result["compiler_runs"] = (compiler.runs - before).total()
        return result | ({"follower_s": max(others)} if others else {})

    yield "1 rank, cold", measure(1, [DEFAULT_SETTINGS], "--no-share")
    yield "2 ranks, shared", measure(2, [], "--bundle=bundle")
    yield "GPT-2: 1 rank, cold", measure(1, [TRANSFORMER, DEFAULT_SETTINGS], "--no-share")
    yield "GPT-2: 2 ranks, shared", measure(2, [TRANSFORMER])
    yield "2 ranks, torch's artifact alone", measure(2, [DEFAULT_SETTINGS, ARTIFACT_ALONE])
    yield "4 ranks, separate caches", measure(4, [DEFAULT_SETTINGS], "--no-share")
    yield "4 ranks, one common cache", measure(4, [DEFAULT_SETTINGS, ONE_CACHE], "--no-share")
    yield "4 ranks, shared", measure(4, [])
    yield "4 ranks, restart from a bundle", measure(4, [], "--bundle=bundle")


def launcher(launch: Launcher, _: int, __: Path) -> Round:
    stand_in = [] if GPUS else [ROOT / "tests/pretend_gpus/run", 1]
    env = ENV | {"PYTHON": sys.executable, "TORCHINDUCTOR_CACHE_DIR": launch.folder / "cache"}
    done = launch.start(*stand_in, sys.executable, HERE / "static_launcher.py", env=env).succeeds().done
    yield "microseconds", {key: float(value) for key, value in done.items()}


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
