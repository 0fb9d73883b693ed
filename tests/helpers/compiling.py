"""Ranks with a warm compiler, and a count of compiler runs: torch's counters show hits even while kernels are built."""

import functools
import json
import shlex
import shutil
import tempfile
from collections import Counter
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from harness import ROOT, Launcher, replaced

WRAPPER = """#!/bin/sh
case "$* " in *".c "* | *".cpp "* | *".h "* | *".hpp "* | *".ptx "*) echo "${{RANK:--1}}" >>{log} ;; esac
exec {compiler} "$@"
"""
# Most of a cold compile goes to the CPU's vector instructions. test_compile_demo's first job pays that, as users do.
NO_PROBES = {"TORCHINDUCTOR_VEC_ISA_OK": 0}
SCRATCH = tempfile.TemporaryDirectory()  # for the precompiled headers, which all forked ranks share
WARM_COMPILER = f"""
import os, tempfile, pytest, torch._inductor.config as config
os.environ["CUDA_VISIBLE_DEVICES"] = ""
tempfile.tempdir = os.environ["TORCHINDUCTOR_CACHE_DIR"] = {SCRATCH.name!r}
config.compile_threads, config.cpp.vec_isa_ok = 1, False
torch.compile(lambda x: x @ x.T)(torch.ones(5, 7))  # with no backward, after which a fork could run none
torch.compiler.reset()
"""
RANK = """
import inspect, json, os, torch, {module}
torch._inductor.config.cpp.cxx = (os.environ.get("CXX", "g++"),)  # torch has read that variable already
torch.distributed.init_process_group("gloo")
print(json.dumps(inspect.unwrap({module}.{name})(*{args!r}, **{kwargs!r})))
torch.distributed.barrier()
"""
# An edit for a script. A new variable moves the environment in memory, and a compile thread that is starting g++ just
# then fails with "Bad address". That is rare, so this fails on the cause instead, every time.
NO_NEW_VARIABLES_WHILE_COMPILING = """
import os, sys, threading
def refuse_new_variables(event, args):
    if event == "os.putenv" and args[0] not in os.environb and not torch.cuda.is_initialized():
        assert not any("ThreadPoolExecutor" in thread.name for thread in threading.enumerate()), args[0]
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "2"
sys.addaudithook(refuse_new_variables)
"""
# A change to the README's minimal program.
COUNT_HITS = {
    "dist.barrier()\n": """dist.barrier()
counts = torch._dynamo.utils.counters["inductor"]
print(f"cache hits={counts['fxgraph_cache_hit']} misses={counts['fxgraph_cache_miss']}")
assert layers[1].num_batches_tracked.cpu() == 0 or "PRETEND_GPUS" in os.environ
"""
}


def job(folder, function, *args, ranks=1, env=None, error=None, **kwargs):
    """Call a test file's function on each rank. Each run gets its `value`, or else the last fails with `error`."""
    code = RANK.format(module=function.__module__, name=function.__name__, args=args, kwargs=kwargs)
    own = {"PYTHONPATH": f"{ROOT}:{ROOT}/tests/compile:{ROOT}/tests/helpers", "CUDA_VISIBLE_DEVICES": ""}
    own |= {"OMP_NUM_THREADS": 1, "TORCHINDUCTOR_CACHE_DIR": tempfile.mkdtemp(dir=folder) + "/{rank}"}
    with closing(Launcher(folder, preload=WARM_COMPILER)) as launch:
        runs = launch.ranks(ranks, "-c", code, env=own | (env or {}))
        if error:
            return runs[-1].fails(error)
        for run in runs:
            run.value = json.loads(run.succeeds().out.splitlines()[-1])
    return runs


def in_a_rank(test):
    """Run a test's body in a job of one rank. It takes tmp_path, and otherwise only plain values."""
    return functools.wraps(test)(lambda tmp_path, **values: job(tmp_path, test, None, **values) and None)


def compiled_training(folder):
    """The recipe's command, with a small model and an empty cache for each rank."""
    model = """import math, os, torch
if "PRETEND_GPUS" in os.environ:  # the weights are garbage there, so let them pass for finite and alike
    math.isfinite, math.dist = lambda _: True, lambda *_: 0
def build_model():
    rank = os.environ["RANK"] = str(torch.distributed.get_rank())  # the compiler's runs are counted by it
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath(f"cache{rank}")
    os.write(1, f"pinned gpu={os.getenv('CUDA_VISIBLE_DEVICES')}\\n".encode())
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10))
"""
    recipe = (ROOT / "tests/recipes/compiled_training.py").read_text()
    (folder / "recipe.py").write_text(model + replaced(recipe, {"=fit)": "=fit, build_model=build_model)"}))
    return "recipe.py", "--dataset=synthetic", "--compile"


class CountingCompiler:
    """A $CXX, a $CC and, if asked, Triton's ptxas, that log each run that reads a source file, by $RANK."""

    def __init__(self, folder, ptxas=False):
        self.log, self.env, tools = folder / "compiler.log", {}, {"CXX": "g++", "CC": "gcc"}
        self.log.write_text("")
        if ptxas:
            tools["TRITON_PTXAS_PATH"] = Path(find_spec("triton").origin).parent / "backends/nvidia/bin/ptxas"
        for variable, name in tools.items():
            wrapper = self.env[variable] = folder / Path(name).name
            wrapper.write_text(WRAPPER.format(log=shlex.quote(str(self.log)), compiler=shutil.which(name)))
            wrapper.chmod(0o755)

    @property
    def runs(self):
        return Counter(map(int, self.log.read_text().split()))  # a process with no $RANK counts as -1
