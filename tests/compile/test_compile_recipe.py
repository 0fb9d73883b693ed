"""recipes/compiled_training.py, which joins ddp_mnist.py and compile_shared."""

import pytest
from compiling import NO_NEW_VARIABLES_WHILE_COMPILING
from harness import ROOT, replaced

pytestmark = pytest.mark.slow


def program():
    few_kernels = "Sequential(Flatten(), Linear(784, 256), ReLU(), Linear(256, 10))"
    code = (ROOT / "tests/recipes/compiled_training.py").read_text()
    code = replaced(code, {"fit=fit)": f"fit=fit, build_model=lambda: {few_kernels})"})
    return "import os, sys, threading, torch\nfrom torch.nn import *" + NO_NEW_VARIABLES_WHILE_COMPILING + code


def test_compiled_training_learns_and_only_rank_0_compiles(launch, compiler, cold, hardware):
    flags = [hardware.flag, "--dataset=synthetic", "--compile", "--epochs=10"]
    first, second = [run.succeeds() for run in launch.program(program(), *flags, ranks=hardware.exactly(2), env=cold)]
    assert float(first.done["test_accuracy"]) > 0.9 and set(compiler.runs) == {0}
    assert not first.warnings + second.warnings
