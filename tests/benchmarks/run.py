"""Run the benchmarks in interleaved rounds, and rewrite the tables and the chart of the README beside this file."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))  # the benchmarks start processes with the tests' harness

import report
import scenarios
from harness import Launcher

BENCHMARKS = {  # with their rounds
    "busy": (scenarios.busy, 5),
    "train": (scenarios.train, 5),
    "infer": (scenarios.infer, 5),
    "large": (scenarios.large, 3),
    "plain": (scenarios.plain, 3),
    "compile": (scenarios.compile_, 3),
    "launcher": (scenarios.launcher, 3),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=BENCHMARKS, help="run just this one")
    parser.add_argument("--rounds", type=int, help="default: 5 for busy, train and infer, 3 for the others")
    args = parser.parse_args()
    mnist = Path(os.environ.get("MNIST_DIR", "data")).resolve()
    if args.only in (None, "train", "plain") and not (mnist / "MNIST/raw").is_dir():
        parser.error(f"no MNIST/raw in {mnist}. Run ddp_mnist.py once, or set MNIST_DIR.")
    for name in [args.only] if args.only else BENCHMARKS:
        scenario, rounds = BENCHMARKS[name]
        results: report.Results = {}
        for seed in range(args.rounds or rounds):
            with tempfile.TemporaryDirectory() as folder:
                launch = Launcher(Path(folder))
                try:
                    for contender, measured in scenario(launch, seed, mnist):
                        print(
                            name, seed, contender, {key: round(value, 4) for key, value in measured.items()}, flush=True
                        )
                        for key, value in measured.items():
                            results.setdefault(contender, {}).setdefault(key, []).append(value)
                finally:
                    launch.close()
        report.write(name, results)
    print("the figures are in tests/benchmarks/README.md")


if __name__ == "__main__":
    main()
