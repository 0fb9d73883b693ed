"""multi_gpu_inference.py against a static split, and against a DataLoader."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
from harness import INFER, Launcher, Run
from measuring import ENV, GPUS, PROGRAMS, Results, Round, in_turn, on_one_clock, ranks, ratio, spread, table
from PIL import Image

OURS = "multi_gpu_inference.py"


def infer(launch: Launcher, seed: int, _: Path) -> Round:
    rng, few, many = np.random.default_rng(seed), 16, 4800
    np.save(launch.folder / "b.npy", rng.random((16, 16)))

    def start(name: str, count: int) -> Run:
        inputs, outputs = f"inputs{count}", f"outputs/{count}"
        if name == OURS:
            return launch.spawn(2, INFER, f"--inputs={inputs}", "--shared=b.npy", f"--out-dir={outputs}")
        return launch.torchrun(ranks(2), PROGRAMS / "infer_peers.py", inputs, "b.npy", outputs, env=ENV)

    for costs, heights in {"even": [192], "uneven": [48, 96, 288, 336]}.items():
        for count in few, many:
            (inputs := launch.folder / f"inputs{count}").mkdir(exist_ok=True)
            for index, height in enumerate(np.repeat(heights, count // len(heights))):
                np.save(inputs / f"{index:05}.npy", rng.integers(256, size=(height, 192), dtype=np.uint8))
        for name in in_turn([OURS, "static split, tuned"], seed):
            (launch.folder / "outputs").mkdir()
            yield f"{costs}: {name}", on_one_clock(partial(start, name), few, many)
            assert len(list(launch.folder.glob("outputs/*/*.pt"))) == few + many
            shutil.rmtree(launch.folder / "outputs")


def infer_table(results: Results) -> str:
    rows = []
    for name, result in sorted(results.items()):
        speed, ours = result["items_per_s"], results[f"{name.split(':')[0]}: {OURS}"]["items_per_s"]
        rows.append([name, spread(speed), ratio(ours, speed), spread(result["startup_s"], 1)])
    return table(["Set-up", "Items/s", "Ours / this", "Start-up and exit, s"], *rows)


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
    contenders = {OURS: "1", f"{OURS}, readers=2": "2", "DataLoader(num_workers=2)": "loader"}
    for name in in_turn(list(contenders), seed):
        done = launch.python(*program, contenders[name], batch_seconds, env=ENV).succeeds().done
        yield name, {key: float(value) for key, value in done.items()}
        assert len(list((launch.folder / "outputs").glob("*.pt"))) == count
        shutil.rmtree(launch.folder / "outputs")


def busy_table(results: Results) -> str:
    rows = [
        [name, spread(result["items_per_s"]), spread(result["busy"], 2), ratio(results[OURS]["busy"], result["busy"])]
        for name, result in results.items()
    ]
    return table(["Set-up", "Items/s", f"Device busy ({'ResNet-50' if GPUS else 'simulated'})", "Ours / this"], *rows)


BENCHMARKS = {"infer": (infer, infer_table, 4), "busy": (busy, busy_table, 3)}
