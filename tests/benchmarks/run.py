"""Run the benchmarks in interleaved rounds, and rewrite the tables of the README beside this file."""

import argparse
import importlib
import os
import platform
import re
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "helpers"))  # the benchmarks start processes with the tests' harness

import torch  # noqa: E402
from harness import Launcher  # noqa: E402
from measuring import GPUS, Results  # noqa: E402

# Each bench_*.py has BENCHMARKS = {name: (a function that runs one round, one that makes the tables, rounds)}.
BENCHMARKS = {}
for path in sorted(HERE.glob("bench_*.py")):
    BENCHMARKS |= importlib.import_module(path.stem).BENCHMARKS


def measure(name: str, rounds: int, mnist: Path) -> Results:
    one_round = BENCHMARKS[name][0]
    results: Results = {}
    for seed in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            launch = Launcher(Path(folder))
            try:
                for contender, measured in one_round(launch, seed, mnist):
                    print(name, seed, contender, {key: round(value, 4) for key, value in measured.items()}, flush=True)
                    for key, value in measured.items():
                        results.setdefault(contender, {}).setdefault(key, []).append(value)
            finally:
                launch.close()
    return results


def machine() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gpus = f"{GPUS} x {torch.cuda.get_device_name()}" if GPUS else "no GPU"
    hardware = f"{len(os.sched_getaffinity(0))} cores of {cpu[1] if cpu else platform.machine()}, {gpus}"
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "accelerate", "transformers"))
    return f"{hardware}; Python {platform.python_version()}, {packages}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=BENCHMARKS, help="run just this one")
    parser.add_argument("--rounds", type=int, help="default: as many as the README's figures have")
    args = parser.parse_args()
    mnist = Path(os.environ.get("MNIST_DIR", "data")).resolve()
    if args.only in (None, "train") and not (mnist / "MNIST/raw").is_dir():
        parser.error(f"no MNIST/raw in {mnist}. Run ddp_mnist.py once, or set MNIST_DIR.")
    for name in [args.only] if args.only else BENCHMARKS:
        _, make_tables, rounds = BENCHMARKS[name]
        rounds = args.rounds or rounds
        text = f"{make_tables(measure(name, rounds, mnist))}\n{rounds} round{'s' * (rounds > 1)} on {machine()}.\n"
        print(text)
        before, _, after = (HERE / "README.md").read_text().split(marker := f"<!-- {name} -->\n")
        (HERE / "README.md").write_text(f"{before}{marker}{text}{marker}{after}")


if __name__ == "__main__":
    main()
