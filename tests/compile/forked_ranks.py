"""Real ranks that start at once, since they are forked from a process that has imported torch's compiler."""

import functools
import importlib
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from compiling import NO_PROBES
from harness import PATIENCE, ROOT, clean_env, free_port

CONTEXT = multiprocessing.get_context("forkserver")
ENV = {key: str(value) for key, value in NO_PROBES.items()}
ENV |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

if scratch := os.environ.pop("FORK_SERVER_SCRATCH", None):  # this is the server, whose work every rank inherits
    tempfile.tempdir = scratch  # for precompiled headers
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = scratch
    torch.compile(lambda x: x @ x.T)(torch.ones(5, 7))  # with no backward, after which a fork could run none
    torch.compiler.reset()


@functools.cache
def start_server():
    scratch = tempfile.TemporaryDirectory()  # the cache keeps it until pytest exits
    folders = [Path(__file__).parent, ROOT / "tests/helpers", os.environ.get("PYTHONPATH", ROOT)]
    env = ENV | {"PYTHONPATH": os.pathsep.join(map(str, folders)), "FORK_SERVER_SCRATCH": scratch.name}
    CONTEXT.set_forkserver_preload([__name__, "pytest"])
    with mock.patch.dict(os.environ, env):
        multiprocessing.forkserver.ensure_running()
    return scratch


class Rank(NamedTuple):
    value: object
    err: str


def be_a_rank(module, name, args, kwargs, env, folder, files):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    torch._inductor.config.cpp.cxx = (env.get("CXX", "g++"),)  # torch has read that variable already
    os.dup2(os.open(files / "err", os.O_WRONLY | os.O_CREAT), 2)
    try:
        function = getattr(importlib.import_module(module), name)
        torch.distributed.init_process_group("gloo")
        (files / "value").write_bytes(pickle.dumps(getattr(function, "__wrapped__", function)(*args, **kwargs)))
        torch.distributed.barrier()
    except Exception:
        traceback.print_exc()
    sys.stderr.flush()
    os._exit(0)


def job(folder, function, *args, ranks=1, env=None, may_fail=False, **kwargs):
    """Call a top-level function on each rank of a new job, in `folder`. Every rank starts with an empty cache."""
    start_server()
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": ranks}
    places, processes = [Path(tempfile.mkdtemp(dir=folder)) for _ in range(ranks)], []
    try:
        for rank, files in enumerate(places):
            own = meeting | {"RANK": rank, "TORCHINDUCTOR_CACHE_DIR": files / "cache"} | (env or {})
            own = clean_env() | ENV | {key: str(value).replace("{rank}", str(rank)) for key, value in own.items()}
            call = function.__module__, function.__name__, args, kwargs
            process = CONTEXT.Process(target=be_a_rank, args=(*call, own, folder, files))
            process.start()
            processes.append(process)
        for process in reversed(processes):  # a rank 0 that hangs on purpose is not waited for
            if process is not processes[0] or not may_fail:
                process.join(PATIENCE)
    finally:
        for process in processes:
            process.kill()
            process.join(30)
    results = []
    for files in places:
        err, returned = (files / "err").read_text(), (files / "value").exists()
        assert returned or may_fail, err
        results.append(Rank(pickle.loads((files / "value").read_bytes()) if returned else None, err))
    return results


def in_a_rank(test):
    """Run a test's body in a job of one rank. It takes tmp_path, and otherwise only values that can be pickled."""

    @functools.wraps(test)
    def wrapper(**kwargs):
        job(kwargs["tmp_path"], wrapper, **kwargs)

    return wrapper
