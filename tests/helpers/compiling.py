"""Count compiler runs from outside the process: torch's hit counters show hits even while kernels are rebuilt."""

import shlex
import shutil
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

WRAPPER = """#!/bin/sh
case "$* " in *".c "* | *".cpp "* | *".h "* | *".hpp "* | *".ptx "*) echo "${{RANK:--1}}" >>{log} ;; esac
exec {compiler} "$@"
"""
# Most of a cold compile goes to the CPU's vector instructions. test_compile_sharing's first job pays that, as users do.
NO_PROBES = {"TORCHINDUCTOR_VEC_ISA_OK": 0}
# An edit for a script. A new variable moves the environment in memory, and a compile thread that is starting g++ just
# then fails with "Bad address". That is rare, so this fails on the cause instead, every time.
NO_NEW_VARIABLES_WHILE_COMPILING = """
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


class CountingCompiler:
    """A $CXX, a $CC and, if asked, Triton's ptxas, that log each run that reads a source file, by $RANK."""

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
        """By rank. mp.spawn sets no $RANK, so its ranks count as -1."""
        return Counter(map(int, self.log.read_text().split()))
