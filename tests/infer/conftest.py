import json
import os
import textwrap
from pathlib import Path

import pytest
from harness import ROOT, importing_the_scripts

HEAD = '''
import argparse, dataclasses, functools, json, logging, os, random, re, signal, sys, threading, time
from functools import partial
from pathlib import Path
import numpy as np, torch
from torch import nn
from multi_gpu_inference import Stop, Unsuitable, emit, load_tensor, run

def numbers(count=int(os.getenv("COUNT", 4))):
    return ((f"n{i}", torch.tensor([i + 1.0])) for i in range(count))

def read_number(path):
    return torch.tensor([float(path.read_text())])

def as_json(row):
    return json.dumps(row, default=lambda array: array.tolist()).encode()

def meet(count, kind="met"):
    """Waits until that many processes are here."""
    Path(f"{os.getpid()}.{kind}").touch()
    while len(list(Path().glob(f"*.{kind}"))) < count:
        time.sleep(0.01)

def go(inputs, model, b=None, out="out", **options):
    options = {"encode": as_json, "suffix": ".json", "nprocs": 1, "device": os.getenv("DEVICE", "cpu")} | options
    try:
        emit("done", **run(inputs, b, out, model=model, **options))
    except Stop as stop:
        print("STOP", json.dumps([stop.counts, stop.failures]))
        sys.exit(f"error: {stop}")
'''


@pytest.fixture(autouse=True)
def in_own_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def task(quick):
    """Starts a user's task.py. `forward` and `init` make a class Model, `top` follows, and `main` is guarded."""

    def start(main="go(numbers(), Model)", forward="return a", init="", top="", by=quick, **env):
        def block(code, depth):
            return textwrap.indent(textwrap.dedent(code), "    " * depth) + "\n"

        text = HEAD + "class Model(nn.Module):\n    def __init__(self, setting=None):\n        super().__init__()\n"
        text += block(init, 2) + "    def forward(self, a, b=None):\n" + block(forward, 2) + block(top, 0)
        Path("task.tmp").write_text(text + 'if __name__ == "__main__":\n' + block(main, 1))
        os.replace("task.tmp", "task.py")
        return by.python("task.py", env=importing_the_scripts() | env)

    return start


@pytest.fixture
def rows(quick):
    """Starts a user's copy of jsonl_rows.py, whose model has the body `model`. `values` become rows {"x": x}."""

    def start(values, *flags, model="return [2 * row['x'] for row in rows]", top="", env=None):
        if values is not None:
            Path("in.jsonl").write_text("".join(json.dumps({"x": x}) + "\n" for x in values))
        own = f"def build_model(device):\n    def model(rows):\n{textwrap.indent(model, ' ' * 8)}\n    return model\n"
        body, guard, end = (ROOT / "tests/recipes/jsonl_rows.py").read_text().rpartition("\nif __name__")
        Path("job.py").write_text(f"{body}\n{HEAD}\n{own}\n{textwrap.dedent(top)}\n{guard}{end}")
        env = importing_the_scripts() | {"CUDA_VISIBLE_DEVICES": ""} | (env or {})
        return quick.python("job.py", "in.jsonl", "out.jsonl", *flags, env=env)

    return start
