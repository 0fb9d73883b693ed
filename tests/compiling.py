"""Count compiler runs from outside the process: torch's hit counters show hits even while kernels are rebuilt."""

import shlex
import shutil
from collections import Counter

WRAPPER = """#!/bin/sh
case "$* " in *".c "* | *".cpp "* | *".h "* | *".hpp "*) echo "${{RANK:--1}}" >>{log} ;; esac
exec {compiler} "$@"
"""
# Inductor spends half of a cold compile on probing the CPU. test_compile_sharing's first job pays that, as users do.
NO_PROBES = {"TORCHINDUCTOR_VEC_ISA_OK": 1}
# An edit for a script. A new variable moves the environment in memory, and a compile thread that is starting g++ just
# then fails with "Bad address". That is rare, so this fails on the cause instead, every time.
NO_NEW_VARIABLES_WHILE_COMPILING = """
def refuse_new_variables(event, args):
    if event == "os.putenv" and args[0] not in os.environb and not torch.cuda.is_initialized():
        assert not any("ThreadPoolExecutor" in thread.name for thread in threading.enumerate()), args[0]

os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "2"
sys.addaudithook(refuse_new_variables)
"""


class CountingCompiler:
    """A $CXX and $CC that log each run that reads a source file, by $RANK."""

    def __init__(self, folder):
        self.log, self.env = folder / "compiler.log", {}
        self.log.write_text("")
        for variable, name in ("CXX", "g++"), ("CC", "gcc"):
            wrapper = self.env[variable] = folder / name
            wrapper.write_text(WRAPPER.format(log=shlex.quote(str(self.log)), compiler=shutil.which(name)))
            wrapper.chmod(0o755)

    @property
    def runs(self):
        """By rank. mp.spawn sets no $RANK, so its ranks count as -1."""
        return Counter(map(int, self.log.read_text().split()))
