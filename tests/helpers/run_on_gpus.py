"""Run the GPU tests, the most telling first, then the benchmarks. Prints the rows for "What has run where"."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import torch

TESTS = Path(__file__).resolve().parents[1]
# Right results come first, then recovery, then faults.
FIRST = ["*cuda*", "*_results", "*_tasks", "*_models", "*recipe*", "*_checkpoints", "*"]


def run(*args: object) -> str:
    """Passes the output on, and returns the outcome with its last line."""
    last = ""
    command = [sys.executable, *map(str, args)]
    with subprocess.Popen(command, cwd=TESTS.parent, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            last = line.strip("= \n") or last
    return f"{'Run' if process.returncode == 0 else '**Failed**'}: {last}"


def main() -> None:
    if not torch.cuda.device_count() or "PRETEND_GPUS" in os.environ:
        sys.exit("error: torch sees no real GPU here.")
    files = dict.fromkeys(path for name in FIRST for path in sorted(TESTS.glob(f"*/test_{name}.py")))
    tests = run("-m", "pytest", "-n0", "-v", "-m", "gpu", *files)  # one at a time, since they share the GPUs
    benchmarks = run(TESTS / "benchmarks/run.py")
    gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    where = f"{gpus}, torch {torch.__version__}, Python {platform.python_version()}"
    print(f"\n| GPU tests on {where} | {tests} |\n| Benchmarks on {where} | {benchmarks} |")
    sys.exit("Failed" in tests + benchmarks)


if __name__ == "__main__":
    main()
