"""multi_gpu_inference.py against a static split, a DataLoader and its own last release."""

import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import INFER, ROOT, Launcher, Run
from measuring import ENV, GPUS, PROGRAMS, Results, Round, in_turn, on_one_clock, ranks, ratio, seconds, spread, table
from PIL import Image

RELEASE = "8d8bfaa"
OURS, RELEASED = "multi_gpu_inference.py", "the last release"


def released(launch: Launcher) -> Path:
    """A folder that holds the release's script."""
    (folder := launch.folder / "release").mkdir(exist_ok=True)
    text = subprocess.check_output(["git", "show", f"{RELEASE}:{INFER.name}"], cwd=ROOT, timeout=60)
    (folder / INFER.name).write_bytes(text)
    return folder


TIMED_MODEL = """
class TemplateMatcher(TemplateMatcher):
    def forward(self, images, template):
        began = time.thread_time()
        scores = super().forward(images, template)
        scores[:, 0, 0] = (time.thread_time() - began) / len(scores)
        return scores

"""


def timed_copy(script: Path, folder: Path) -> Path:
    """The first value of each of its outputs is the CPU time that the model took for it."""
    before, guard, after = script.read_text().rpartition('if __name__ == "__main__":')
    folder.mkdir()
    (folder / script.name).write_text(before + TIMED_MODEL + guard + after)
    return folder / script.name


def models_share(outputs: list[Path]) -> float:
    """Of two cores' time, from the first output to the last."""
    times = [path.stat().st_mtime for path in outputs]
    return sum(torch.load(path)[0, 0].item() for path in outputs) / (max(times) - min(times)) / 2


def infer(launch: Launcher, seed: int, _: Path) -> Round:
    rng, few, many = np.random.default_rng(seed), 16, 6400
    np.save(launch.folder / "b.npy", rng.random((16, 16)))
    scripts = {
        OURS: timed_copy(INFER, launch.folder / "timed"),
        RELEASED: timed_copy(released(launch) / INFER.name, launch.folder / "timed_release"),
    }

    def start(name: str, count: int) -> Run:
        inputs, outputs = f"inputs{count}", f"outputs/{count}"
        if name in scripts:
            return launch.spawn(2, scripts[name], f"--inputs={inputs}", "--shared=b.npy", f"--out-dir={outputs}")
        env = {"PYTHONPATH": scripts[OURS].parent}
        return launch.torchrun(ranks(2), PROGRAMS / "infer_peers.py", inputs, "b.npy", outputs, env=env)

    for costs, heights in {"even": [192], "uneven": [48, 96, 288, 336]}.items():
        for count in few, many:
            (inputs := launch.folder / f"inputs{count}").mkdir(exist_ok=True)
            for index, height in enumerate(np.repeat(heights, count // len(heights))):
                np.save(inputs / f"{index:05}.npy", rng.integers(256, size=(height, 192), dtype=np.uint8))
        for name in in_turn([*scripts, "static split, tuned"], seed):
            (launch.folder / "outputs").mkdir()
            measured = on_one_clock(partial(start, name), few, many)
            share = models_share(list(launch.folder.glob(f"outputs/{many}/*.pt")))
            yield f"{costs}: {name}", measured | {"share": share}
            assert len(list(launch.folder.glob("outputs/*/*.pt"))) == few + many
            shutil.rmtree(launch.folder / "outputs")


def infer_table(results: Results) -> str:
    rows = []
    for name, result in sorted(results.items()):
        ours = results[f"{name.split(':')[0]}: {OURS}"]
        speed, share = result["items_per_s"], [] if GPUS else result["share"]  # a GPU's work is not in the CPU time
        cells = spread(speed), ratio(ours["items_per_s"], speed), spread(share, 2), ratio(ours["share"], share)
        rows.append([name, *cells, spread(result["startup_s"], 1)])
    return table(["Set-up", "Items/s", "Ours / this", "Model's share", "Ours / this", "Start-up and exit, s"], *rows)


def busy(launch: Launcher, seed: int, _: Path) -> Round:
    rng, count = np.random.default_rng(seed), 1600
    (folder := launch.folder / "photos").mkdir()
    for index in range(count):
        if index < 32:  # blurred noise, which compresses about as a photo does
            coarse = Image.fromarray(rng.integers(256, size=(120, 160, 3), dtype=np.uint8))
            coarse.resize((640, 480)).save(folder / f"{index}.jpg", quality=90)
        else:
            shutil.copy(folder / f"{index % 32}.jpg", folder / f"{index}.jpg")
    program = [PROGRAMS / "busy_device.py", folder]
    batch_seconds = launch.python(*program, "calibrate", env=ENV).succeeds().done["seconds"]
    release = {"PYTHONPATH": released(launch)}
    contenders = {
        OURS: ("one_reader", batch_seconds, ENV),
        RELEASED: ("one_reader", batch_seconds, release),
        f"{OURS}, readers=2": ("ours", batch_seconds, ENV),
        "DataLoader(num_workers=2)": ("loader", batch_seconds, ENV),
    }
    if not GPUS:
        contenders |= {f"paced: {OURS}": ("one_reader", 0, ENV), f"paced: {RELEASED}": ("one_reader", 0, release)}
    for name in in_turn(list(contenders), seed):
        *args, env = contenders[name]
        done = launch.python(*program, *args, env=env).succeeds().done
        yield name, {key: float(value) for key, value in done.items()}
        assert len(list((launch.folder / "outputs").glob("*.pt"))) == count
        shutil.rmtree(launch.folder / "outputs")


def busy_table(results: Results) -> str:
    rows = []
    for name, result in results.items():
        ours = results[f"paced: {OURS}" if name.startswith("paced") else OURS]["busy"]
        rows.append([name, spread(result["items_per_s"]), spread(result["busy"], 2), ratio(ours, result["busy"])])
    return table(["Set-up", "Items/s", f"Device busy ({'ResNet-50' if GPUS else 'simulated'})", "Ours / this"], *rows)


def bytes_in_use() -> int:
    """The machine's memory that can't be dropped. Unlike a process's own figures, it has files in memory too."""
    return 1024 * sum(map(int, re.findall(r"^(?:AnonPages|Shmem): +(\d+)", Path("/proc/meminfo").read_text(), re.M)))


def large(launch: Launcher, seed: int, _: Path) -> Round:
    program, layers, few, many = PROGRAMS / "large_model.py", 18, 32, 544  # `few` is a batch for each of four workers
    for count in 0, layers:
        launch.python(program, "save", count, env=ENV).succeeds()
    size = (launch.folder / f"weights{layers}.pt").stat().st_size
    peaks: dict[int, int] = {}

    def start(kind: str, env: dict, count: int, inputs: int) -> Run:
        shutil.rmtree(launch.folder / "outputs", ignore_errors=True)
        readings = [bytes_in_use()]
        if kind == "split":
            run = launch.torchrun(4, program, kind, count, inputs, env=env)
        else:
            run = launch.python(program, kind, count, inputs, 4, env=env)
        run.until(lambda: readings.append(bytes_in_use()) or run.process.poll() is not None)
        peaks[count] = max(readings) - readings[0]
        return run

    contenders = {
        "a module": ("module", ENV),
        "a function": ("function", ENV),
        f"a function, {RELEASED}": ("function", {"PYTHONPATH": released(launch)}),
        "static split, tuned": ("split", ENV),
    }
    for name in in_turn(list(contenders), seed):
        contender = partial(start, *contenders[name])
        without_weights = seconds(partial(contender, 0, few))
        measured = on_one_clock(partial(contender, layers), few, many)
        extra = {"copies": (peaks[layers] - peaks[0]) / size, "extra_s": measured["startup_s"] - without_weights}
        yield name, measured | extra


def large_table(results: Results) -> str:
    keys = {"copies": 1, "startup_s": 1, "extra_s": 1, "items_per_s": 0}
    ours = results["a module"]["items_per_s"]
    rows = [
        [name, *(spread(result[key], digits) for key, digits in keys.items()), ratio(ours, result["items_per_s"])]
        for name, result in sorted(results.items())
    ]
    return table(
        ["On 4 processes", "Copies", "Start-up, s", "Of that, the weights", "Items/s", "A module / this"], *rows
    )


BENCHMARKS = {"infer": (infer, infer_table, 6), "busy": (busy, busy_table, 8), "large": (large, large_table, 3)}
