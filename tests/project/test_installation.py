"""The scripts run alone, install with pip, and have no side effects on import."""

import ast
import re
import shutil
import site
import sys
import tomllib

import numpy as np
import pytest
from compiling import NO_PROBES
from harness import COMPILE, INFER, ROOT, TRAIN, edited_copy, free_port, records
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
def test_the_demos_section_can_be_deleted_whole(launch, tmp_path, script, edit, args):
    text, sections = re.subn(r"(?s)# ==== The demo.*# ==== End of the demo[^\n]*", "", script.read_text())
    name = re.match(r"def (\w+)", edit)[1]
    text, functions = re.subn(rf"(?s)\ndef {name}\(.*?\n\n\n", "\n", text)
    assert sections == functions == 1
    text = text.replace(" if args.inputs else run_demo", "")  # as the comment on that line says
    (tmp_path / "bare.py").write_text(text)
    script = edited_copy(tmp_path / "bare.py", tmp_path, edit)
    np.save(tmp_path / "x.npy", np.ones(2))
    assert launch.ranks(1, script, *args)[0].succeeds().done
    pytest.importorskip("ruff")
    launch.python("-m", "ruff", "check", "--isolated", "--select=F821", script).succeeds()


@pytest.fixture
def install(launch, tmp_path):
    """Install into a new environment that borrows this one's torch, so nothing is downloaded."""
    source, offline = tmp_path / "source", ["--no-deps", "--no-index", "--no-build-isolation"]
    source.mkdir()
    for path in [*SCRIPTS, *(ROOT / name for name in ("pyproject.toml", "requirements.txt", "README.md"))]:
        shutil.copy(path, source)

    def install(origin):
        if origin == "wheel":
            launch.python("-m", "pip", "wheel", *offline, source).succeeds()
            (target,) = tmp_path.glob("*.whl")
        else:
            commit = "git init && git add . && git -c user.name=test -c user.email=test@localhost commit -m test"
            launch.start("sh", "-c", f"cd source && {commit}").succeeds()
            target = f"git+{source.as_uri()}"
        launch.python("-m", "venv", "--without-pip", "venv").succeeds()
        (packages,) = tmp_path.glob("venv/lib/*/site-packages")
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        launch.start("venv/bin/python", "-m", "pip", "install", "--ignore-installed", *offline, target).succeeds()
        shutil.rmtree(source)
        (metadata,) = packages.glob("*.dist-info/METADATA")
        assert re.findall(r"Requires-Dist: (.*)", metadata.read_text()) == REQUIREMENTS

    return install


@pytest.mark.slow
def test_a_wheel_gives_three_commands_that_spawn_without_deprecation_warnings(launch, install):
    install("wheel")
    modules = ["__main__", "__mp_main__", *(script.stem for script in SCRIPTS)]
    kinds = ["DeprecationWarning", "FutureWarning", "UserWarning"]
    env = {"PYTHONWARNINGS": ",".join(f"error::{kind}:{module}" for kind in kinds for module in modules)}
    assert launch.start("venv/bin/ddp-mnist", SYNTHETIC, "--checkpoint=c", env=env).succeeds().done["steps"] == "20"
    assert launch.start("venv/bin/multi-gpu-inference", env=env).succeeds().done["found"] == "200"
    small = ["--inference", "--num-layers=1", "--hidden-size=1"]
    run = launch.start("venv/bin/compile-cache-share", *small, env=env | NO_PROBES).succeeds()
    assert run.done["followers_missed"] == "0" and records(run.out, "rank=0")


@pytest.mark.slow
def test_a_git_url_gives_the_commands_and_a_module_for_torchrun(launch, install, tmp_path):
    install("git")
    assert {"ddp-mnist", "multi-gpu-inference", "compile-cache-share"} <= {p.name for p in tmp_path.glob("venv/bin/*")}
    torchrun = ["venv/bin/python", "-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={free_port()}"]
    assert launch.start(*torchrun, "-m", "ddp_mnist", SYNTHETIC, "--device=cpu").succeeds().done["world_size"] == "2"
