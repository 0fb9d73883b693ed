"""Put lines into today's `fit`, or into the `train` of release f72c489, and run it on the pool's ranks."""

import ast
import random
import re
import textwrap
from unittest import mock

import numpy as np
import torch
from harness import ROOT, TRAIN, records
from rank_pool import run_main, sigterm
from torch import nn

import ddp_mnist

LOOPS = {"fit": TRAIN, "train": ROOT / "tests/released/recipes-f72c489/compiled_training.py"}
# Where an edit goes: below the last line that matches.
PLACES = {
    "top": r"optimizer = build_optimizer",
    "resumed": r"run\.resume\(|run = _Run\(",
    "epoch_start": r"for epoch in",
    "step_start": r"for step in",
    "after_backward": r"loss = ",
    "step_end": r"optimizer\.step\(\)|run\.after_step",
    "epoch_end": r"run\.test\(",
}


def edited_loop(spelling, replace, edits):
    (function,) = [node for node in ast.parse(LOOPS[spelling].read_text()).body if getattr(node, "name", 0) == spelling]
    function.body = function.body[1:]
    lines = ast.unparse(function).splitlines()
    rows = {place: max(i for i, line in enumerate(lines) if re.search(PLACES[place], line)) for place in edits}
    for place, row in rows.items():
        indent = re.match(" *", lines[row])[0] + "    " * lines[row].endswith(":")
        lines[row] += "\n" + textwrap.indent(textwrap.dedent(edits[place]), indent)
    code = "\n".join(lines)
    for old, new in replace.items():
        assert code.count(old) == 1, old
        code = code.replace(old, new)
    return code


class Noisy(list):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + 0.01 * (torch.rand(1) + random.random() + np.random.rand()), label


def train(spelling="fit", *flags, to="c", replace=None, functions=None, **edits):
    """Three epochs of four steps, with a save at step 10 and at each epoch's end."""
    data = torch.randn(48, 6, generator=torch.Generator().manual_seed(0))
    samples = Noisy((row, int(row[0] > 0)) for row in data)
    model, seen = [], {}

    def build_model():
        model.append(nn.Sequential(nn.Linear(6, 300), nn.Dropout(), nn.Linear(300, 2)))
        return model[0]

    names = vars(ddp_mnist) | {"sigterm": sigterm, "seen": seen}
    exec(edited_loop(spelling, replace or {}, edits), names)
    patches = {spelling: names[spelling], "build_model": build_model, "load_datasets": lambda _: (samples, samples)}
    sizes = ["--batch-size=12", "--micro-batch-size=3", "--epochs=3", "--checkpoint-every=10"]
    with mock.patch.multiple(ddp_mnist, **patches | (functions or {})):
        result = run_main(ddp_mnist, ddp_mnist.main, *sizes, f"--checkpoint={to}", *flags)
    vars(result).update(seen=seen, model=model[0] if model else None, lines=records(result.out, "epoch="))
    return result
