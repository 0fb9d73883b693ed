"""Ranks that start with a warm compiler and an empty cache, and a count of the compiler's runs."""

import functools
import json
import shlex
import shutil
import tempfile
from collections import Counter
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from harness import ROOT, Launcher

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


def start_ranks(launch, function, *args, ranks=1, env=None, **kwargs):
    """Call a test file's function on each rank of a new job. `launch` must have WARM_COMPILER."""
    code = RANK.format(module=function.__module__, name=function.__name__, args=args, kwargs=kwargs)
    own = {"PYTHONPATH": f"{ROOT}:{ROOT}/tests/compile:{ROOT}/tests/helpers", "CUDA_VISIBLE_DEVICES": ""}
    own |= {"OMP_NUM_THREADS": 1, "TORCHINDUCTOR_CACHE_DIR": tempfile.mkdtemp(dir=launch.folder) + "/{rank}"}
    return launch.ranks(ranks, "-c", code, env=own | (env or {}))


def job(folder, function, *args, **kwargs):
    """The same, to its end. Each run has the `value` that the function returned."""
    with closing(Launcher(folder, preload=WARM_COMPILER)) as launch:
        runs = start_ranks(launch, function, *args, **kwargs)
        for run in runs:
            run.value = json.loads(run.succeeds().out.splitlines()[-1])
    return runs


def in_a_rank(test):
    """Run a test's body in a job of one rank. It takes tmp_path, and otherwise only plain values."""

    @functools.wraps(test)
    def wrapper(tmp_path, **kwargs):
        job(tmp_path, test, tmp_path=None, **kwargs)

    return wrapper


class CountingCompiler:
    """A $CXX, a $CC and, if asked, Triton's ptxas, that log each run that reads a source file, by $RANK.

    torch's own counters show hits even while kernels are rebuilt.
    """

    def __init__(self, folder, ptxas=False):
        self.log, self.env = folder / "compiler.log", {}
        self.log.write_text("")
        tools = {"CXX": "g++", "CC": "gcc"}
        if ptxas:
            tools["TRITON_PTXAS_PATH"] = Path(find_spec("triton").origin).parent / "backends/nvidia/bin/ptxas"
        for variable, name in tools.items():
            wrapper = self.env[variable] = folder / Path(name).name
            wrapper.write_text(WRAPPER.format(log=shlex.quote(str(self.log)), compiler=shutil.which(name)))
            wrapper.chmod(0o755)

    @property
    def runs(self):
        """By rank. A process with no $RANK counts as -1."""
        return Counter(map(int, self.log.read_text().split()))
