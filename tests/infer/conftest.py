"""Tests that use `launch` start everything anew, as a user does. The others fork their workers, which saves seconds."""

import multiprocessing
import os
import signal
import textwrap
from contextlib import suppress
from pathlib import Path

import forked
import pytest
from harness import PATIENCE, Run

import multi_gpu_inference as infer


@pytest.fixture(scope="session")
def fork_server(request):
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")  # on a GPU, transformers would download kernels
    forked.start_server(with_libraries=any("infer_recipes" in item.nodeid for item in request.session.items))


@pytest.fixture(autouse=True)
def forked_workers(fork_server, monkeypatch, tmp_path):
    monkeypatch.setattr(multiprocessing, "get_context", lambda _=None: forked.CONTEXT)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def go():
    """run() into out/, with one worker on the CPU."""

    def go(inputs, model, b=None, out_dir="out", **options):
        return infer.run(inputs, b, out_dir, model=model, **{"nprocs": 1, "device": "cpu"} | options)

    return go


class Finished(Run):
    """A forked script that has ended, with the checks of a Run."""

    def __init__(self, *argv, env=None):
        self.argv, self.logs = list(map(str, argv)), [Path(".stdout"), Path(".stderr")]
        args = forked.the_server(), env or {}, self.argv
        process = forked.CONTEXT.Process(target=forked.run_script, args=args)
        process.start()
        process.join(PATIENCE)
        self.code = process.exitcode
        if self.code is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            pytest.fail(f"it hangs: {self}")

    def ends(self, within=None):
        return self.code

    def __repr__(self):
        return f"{self.argv} -> {self.code}\n{self.out}\n{self.err[-6000:]}"


@pytest.fixture
def python():
    return Finished


@pytest.fixture
def program(python):
    """Runs a user's file, which can import the script."""

    def program(code, *args, env=None):
        Path("task.py").write_text(textwrap.dedent(code))
        return python("task.py", *args, env=env)

    return program
