"""The scripts run alone, install with pip, and have no side effects on import."""

import ast
import re
import shutil
import site
import sys
import tomllib

import numpy as np
import pytest
from harness import COMPILE, INFER, ROOT, TRAIN, edited_copy
from training import SYNTHETIC

SCRIPTS = [TRAIN, INFER, COMPILE]
REQUIREMENTS = (ROOT / "requirements.txt").read_text().split()


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_a_script_declares_the_requirements_and_imports_nothing_else(script):
    text = script.read_text()
    metadata = tomllib.loads(re.sub(r"(?m)^# ", "", re.search(r"# /// script\n(.*?)# ///", text, re.S)[1]))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert metadata == {"requires-python": project["requires-python"], "dependencies": REQUIREMENTS}
    nodes = list(ast.walk(ast.parse(text)))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    allowed = {*sys.stdlib_module_names, "torch", "torchvision", "tqdm", "numpy", "PIL"}
    assert {module.split(".")[0] for module in modules} <= allowed


def test_importing_the_scripts_has_no_side_effects(launch, tmp_path):
    check = """
import os, signal, threading, torch
def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), handlers, threading.active_count(), torch.get_rng_state().tolist(), os.listdir()
before = state()
import ddp_mnist, multi_gpu_inference, compile_cache_share
assert state() == before and not torch.cuda.is_initialized()
"""
    assert launch.python("-c", check, env={"PYTHONPATH": ROOT}).succeeds().out == ""


@pytest.mark.parametrize(
    ("script", "edit", "args"),
    [
        (TRAIN, "def load_datasets(args):\n    return [[(torch.rand(1, 28, 28), 0)] * 128] * 2", []),
        (INFER, "def build_model():\n    return nn.Identity()", ["--inputs=."]),
    ],
    ids=["training", "inference"],
)
@pytest.mark.slow
def test_the_demos_section_can_be_deleted_whole(quick, tmp_path, script, edit, args):
    text, sections = re.subn(r"(?s)# ==== The demo.*# ==== End of the demo[^\n]*", "", script.read_text())
    name = re.match(r"def (\w+)", edit)[1]
    text, functions = re.subn(rf"(?s)\ndef {name}\(.*?\n\n\n", "\n", text)
    assert sections == functions == 1
    text = text.replace(" if args.inputs else run_demo", "")  # as the comment on that line says
    (tmp_path / "bare.py").write_text(text)
    script = edited_copy(tmp_path / "bare.py", tmp_path, edit)
    np.save(tmp_path / "x.npy", np.ones(2))
    assert quick.ranks(1, script, *args)[0].succeeds().done
    pytest.importorskip("ruff")
    quick.python("-m", "ruff", "check", "--isolated", "--select=F821", script).succeeds()


@pytest.mark.slow
def test_a_wheel_gives_three_commands_that_spawn_without_deprecation_warnings(launch, tmp_path):
    """The new environment borrows this one's torch, so nothing is downloaded."""
    (source := tmp_path / "source").mkdir()
    for path in [*SCRIPTS, *(ROOT / name for name in ("pyproject.toml", "requirements.txt", "README.md"))]:
        shutil.copy(path, source)
    launch.python("-m", "venv", "--without-pip", "venv").succeeds()
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    launch.start("venv/bin/python", "-m", "pip", "install", *offline, source).succeeds()
    shutil.rmtree(source)
    (metadata,) = packages.glob("*.dist-info/METADATA")
    assert re.findall(r"Requires-Dist: (.*)", metadata.read_text()) == REQUIREMENTS

    modules = ["__main__", "__mp_main__", *(script.stem for script in SCRIPTS)]
    kinds = ["DeprecationWarning", "FutureWarning", "UserWarning"]
    env = {"PYTHONWARNINGS": ",".join(f"error::{kind}:{module}" for kind in kinds for module in modules)}
    assert launch.start("venv/bin/ddp-mnist", SYNTHETIC, "--checkpoint=c", env=env).succeeds().done["steps"] == "20"
    assert launch.start("venv/bin/multi-gpu-inference", env=env).succeeds().done["found"] == "200"
    assert "--num-layers" in launch.start("venv/bin/compile-cache-share", "--help", env=env).succeeds().out
