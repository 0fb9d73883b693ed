import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pytest
import slurm_cluster
import torch
from compiling import NO_PROBES, CountingCompiler
from harness import LAUNCHER_VARIABLES, ROOT, Launcher, stacks

# Both only shorten the start of a process. NumPy's idle threads spin while torch is imported.
QUICK_IMPORTS = str(ROOT / "tests/helpers/quick_imports")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [QUICK_IMPORTS, os.getenv("PYTHONPATH")]))
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if (marker := item.get_closest_marker("gpu")) and "gpus" not in item.fixturenames:
        need_gpus(*marker.args)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A hang may never come again, and the process that a test waited for is often not the one that is stuck."""
    report = yield
    if report.failed and call.when == "call":
        for run in (run for value in item.funcargs.values() if isinstance(value, Launcher) for run in value.runs):
            if pids := run.family():
                text = "\n".join([run.out[-500:], run.err[-2000:], *map(stacks, pids)])
                report.sections.append((f"still running: process {run.pid} and its children", text))
    return report


def need_gpus(count=1):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPU(s), and this machine has {torch.cuda.device_count()}")


@pytest.fixture
def gpus(request, outside_any_job):
    """For a `gpu` test that asserts no computed value. Without real GPUs, its processes get the stand-in."""
    (count,) = request.node.get_closest_marker("gpu").args or [1]
    if torch.cuda.device_count():
        return need_gpus(count)
    if not torch.__version__.startswith("2.14.") or not (torch.version.cuda or "").startswith("13."):
        pytest.skip(f"needs GPUs, or torch 2.14 for CUDA 13, which the stand-in fits; this is {torch.__version__}")
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    command = [ROOT / "tests/pretend_gpus/run", str(count), "env", "--null"]
    variables = subprocess.check_output(command, env=os.environ | {"PYTHON": sys.executable}, text=True, timeout=120)
    os.environ.update(variable.split("=", 1) for variable in variables.split("\0") if variable)


class Hardware(NamedTuple):
    device: str

    @property
    def flag(self):
        return f"--device={self.device}"

    @property
    def backend(self):
        return "nccl" if self.device == "cuda" else "gloo"

    def exactly(self, ranks):
        if self.device == "cuda":
            need_gpus(ranks)
        return ranks

    def up_to(self, ranks):
        """With one GPU, the NCCL path still runs, at world size 1."""
        return min(ranks, torch.cuda.device_count()) if self.device == "cuda" else ranks


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def hardware(request):
    return Hardware(request.param)


@pytest.fixture
def launch(tmp_path):
    """Starts each process anew, as a user does."""
    with closing(Launcher(tmp_path)) as launcher:
        yield launcher


@pytest.fixture
def quick(tmp_path):
    """The same, but forks Python from a process that has imported torch."""
    with closing(Launcher(tmp_path, preload="")) as launcher:
        yield launcher


@pytest.fixture
def unshare(tmp_path):
    """The start of a command whose mounts no other process sees."""
    command = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*command, "mount", "-t", "tmpfs", "none", tmp_path], timeout=30).returncode:
        pytest.skip("needs mount namespaces")
    return command


@pytest.fixture
def compiler(tmp_path):
    return CountingCompiler(tmp_path)


@pytest.fixture
def cold(compiler, tmp_path):
    """An environment in which each rank has an empty cache, as on nodes of its own."""
    return compiler.env | NO_PROBES | {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache{rank}"}


@pytest.fixture(autouse=True)
def outside_any_job():
    """The suite may itself run under Slurm, and some code under test writes to the environment."""
    before = dict(os.environ)
    for key in before:
        if key.startswith(LAUNCHER_VARIABLES):
            del os.environ[key]
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="session")
def cluster():
    if not slurm_cluster.INSTALLED:
        (pytest.fail if os.environ.get("REQUIRE_SLURM") else pytest.skip)("needs: apt-get install slurm-wlm munge")
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder:  # short, since it holds Unix sockets
        cluster = slurm_cluster.Cluster(Path(folder))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture
def sbatch(cluster, tmp_path):
    yield lambda *args, env=None: slurm_cluster.Job(cluster, tmp_path, *args, env=env)
    cluster.cancel_all()
