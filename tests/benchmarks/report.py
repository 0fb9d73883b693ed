"""Turn measurements into the README's tables and chart."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from statistics import median

import matplotlib.pyplot as plt
import torch

HERE = Path(__file__).parent
Results = dict[str, dict[str, list[float]]]  # contender -> quantity -> one value per round


def spread(values: list[float], digits: int = 0) -> str:
    if not values:
        return ""
    low, middle, high = (f"{value:,.{digits}f}" for value in (min(values), median(values), max(values)))
    return middle if low == high else f"{middle} ({low} to {high})"


def ratio(ours: list[float], theirs: list[float]) -> str:
    """Of figures from the same round, so that drift in the machine's speed cancels."""
    return spread([one / other for one, other in zip(ours, theirs, strict=False)], 2) if ours else ""


def table(*rows: list[str]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def train(results: Results) -> str:
    speeds = {name: result["samples_per_s"] for name, result in results.items() if "samples_per_s" in result}
    ours, accuracy = speeds["ddp_mnist.py"], results["ddp_mnist.py"]["test_accuracy"]
    rows = [
        [name, spread(speed), ratio(ours, speed), spread(results[name]["wall_s"], 1)] for name, speed in speeds.items()
    ]
    memory = ", ".join(f"{spread(value)} MB after {when}" for when, value in results["memory"].items())
    chart(speeds)
    text = table(["Set-up", "Samples/s", "Ours / this", "Whole command, s"], *rows)
    text += f"\nTest accuracy, by seed from 0: {', '.join(f'{value:.2%}' for value in accuracy)}.\n"
    text += f"Peak resident memory of the larger rank: {memory}.\n"
    in_turns = results["against a bare loop"]
    text += f"Ours / the bare loop: {spread(in_turns['ours'], 2)}. "
    text += f"The bare loop / itself: {spread(in_turns['bare_again'], 2)}.\n"
    return text


def busy(results: Results) -> str:
    ours = results["multi_gpu_inference.py, readers=2"]["items_per_s"]
    device = "ResNet-50" if torch.cuda.device_count() else "simulated"
    rows = [
        [name, spread(result["items_per_s"]), spread(result["busy"], 2), ratio(ours, result["items_per_s"])]
        for name, result in results.items()
    ]
    return table(["Set-up", "Items/s", f"Device busy ({device})", "Ours / this"], *rows)


def infer(results: Results) -> str:
    rows = []
    for name, result in sorted(results.items()):
        ours = results[name.split(":")[0] + ": multi_gpu_inference.py"]["items_per_s"]
        speed = result["items_per_s"]
        rows.append([name, spread(speed), ratio(ours, speed), spread(result["startup_s"], 1)])
    return table(["Set-up", "Items/s", "Ours / this", "Start-up and exit, s"], *rows)


def large(results: Results) -> str:
    keys = {"copies": 1, "startup_s": 1, "extra_s": 1, "items_per_s": 0}
    ours = results["a module, 4 workers"]["items_per_s"]
    rows = [
        [name, *(spread(result[key], digits) for key, digits in keys.items()), ratio(ours, result["items_per_s"])]
        for name, result in sorted(results.items())
    ]
    return table(["Set-up", "Copies", "Start-up, s", "Of that, the weights", "Items/s", "A module on 4 / this"], *rows)


def plain(results: Results) -> str:
    ratios = [
        ["Training / the same loop without seeding or agreement", spread(results["training"]["ours"], 2)],
        ["That bare loop / itself", spread(results["training"]["bare_again"], 2)],
    ]
    for costs in "even", "uneven", "small":
        ours, split = (results[f"{costs}: {kind}"]["items_per_s"] for kind in ("ours", "split"))
        ratios.append(
            [f"`predict` / a static split, {costs} batches ({median(ours):.0f} a second)", ratio(ours, split)]
        )
    rows = [
        [name, spread(result["wall_s"], 1), spread(result["megabytes"])]
        for name, result in results.items()
        if "megabytes" in result
    ]
    head = ["Rows of JSONL", "Whole command, s", "Peak memory of all processes, MB"]
    return table(["Speed", "Ratio"], *ratios) + "\n" + table(head, *rows)


def compile_(results: Results) -> str:
    keys = ["rank0_s", "follower_s", "wall_s", "cpu_s", "compiler_runs"]
    rows = [
        [name, *(spread(result.get(key, []), int(key.endswith("_s"))) for key in keys)]
        for name, result in results.items()
    ]
    ratios, four = [], results["4 ranks, shared"]
    for model in "", "GPT-2: ":
        cold, shared = results[f"{model}1 rank, cold"]["rank0_s"], results[f"{model}2 ranks, shared"]
        ratios += [[f"{model}Follower / cold", ratio(shared.get("follower_s", []), cold)]]
        ratios += [[f"{model}Rank 0 / cold", ratio(shared["rank0_s"], cold)]]
    for other in "separate caches", "one common cache":
        for label, key in ("CPU", "cpu_s"), ("Wall", "wall_s"):
            ratios += [
                [f"{label} time on 4 ranks, shared / {other}", ratio(four[key], results[f"4 ranks, {other}"][key])]
            ]
    head = ["Set-up", "Rank 0, s", "Slowest other rank, s", "Wall, s", "CPU, s", "Compiler runs"]
    return table(head, *rows) + "\n" + table(["Ratio", "Measured"], *ratios)


def launcher(results: Results) -> str:
    times = results["microseconds"]
    names = {"plain": "`torch.compile`", "shared": "`compile_shared`", "moving": "`compile_shared`, `bundle_path=`"}
    rows = [[name, spread(times[key], 1), ratio(times[key], times["plain"])] for key, name in names.items()]
    device = "GPU" if torch.cuda.device_count() else "stand-in"
    return table(["Compiled by", f"µs a launch ({device})", "This / `torch.compile`"], *rows)


def chart(speeds: dict[str, list[float]]) -> None:
    names = sorted(speeds, key=lambda name: median(speeds[name]))
    figure, axes = plt.subplots(figsize=(6, 2.4), layout="constrained")
    axes.barh(names, [median(speeds[name]) for name in names], color=["C0" if ".py" in n else "silver" for n in names])
    axes.hlines(names, [min(speeds[name]) for name in names], [max(speeds[name]) for name in names], color="black")
    axes.set_xlabel("Training samples per second (median and range)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(HERE / "training.png")


def machine(rounds: int) -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if torch.cuda.is_available() else "no GPU"
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "lightning", "accelerate", "transformers"))
    hardware = f"{len(os.sched_getaffinity(0))} cores of {cpu[1] if cpu else platform.machine()}, {gpus}"
    return f"{rounds} rounds on {hardware}; Python {platform.python_version()}, {packages}.\n"


def write(name: str, results: Results) -> None:
    rounds = max(len(values) for result in results.values() for values in result.values())
    tables = {
        function.__name__.rstrip("_"): function for function in (train, busy, infer, large, plain, compile_, launcher)
    }
    text = tables[name](results) + "\n" + machine(rounds)
    before, _, after = (HERE / "README.md").read_text().split(marker := f"<!-- {name} -->\n")
    (HERE / "README.md").write_text(f"{before}{marker}{text}{marker}{after}")
