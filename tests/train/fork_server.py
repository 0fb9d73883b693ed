"""Real processes that start at once: they are forked from a server that has imported torch and done nothing else."""

import atexit
import functools
import gc
import multiprocessing.util
import os
import pickle
import signal
import subprocess
import sys
import traceback
from contextlib import suppress

import cloudpickle
from harness import clean_env

running = set()


def serve():
    import pytest  # noqa: F401
    import torch._dynamo  # noqa: F401
    import torchvision  # noqa: F401

    import ddp_mnist

    ddp_mnist._your_files()  # parses the script once for all
    gc.freeze()
    while True:
        try:
            request = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        if isinstance(request, int):
            ended, status = os.waitpid(request, os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        else:
            answer = os.fork() or run(*request)
        os.write(1, pickle.dumps(answer))


def run(function, folder, log, env, path):
    code = 1
    try:
        os.setsid()
        os.chdir(folder)
        for number, suffix in (1, ".out"), (2, ".err"):
            os.dup2(os.open(log + suffix, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
        os.environ.clear()
        os.environ.update(env)
        sys.path[:] = path
        pickle.loads(function)()
        code = 0
    except SystemExit as stop:
        code = int(bool(stop.code))
        sys.stderr.write(f"{stop.code}\n" if isinstance(stop.code, str) else "")
    except BaseException:
        traceback.print_exc()
    finally:
        multiprocessing.util._exit_function()  # as Python does, or a lock of tqdm's is reported as leaked
        sys.stdout.flush()
        os._exit(code)


@functools.cache
def server():
    env = clean_env() | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    process = subprocess.Popen([sys.executable, __file__], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(process.kill)
    return process


def ask(request):
    pickle.dump(request, server().stdin)
    server().stdin.flush()
    return pickle.load(server().stdout)


def start(function, log, env):
    """Returns the pid. It runs in the present folder, and writes to LOG.out and LOG.err."""
    running.add(pid := ask((cloudpickle.dumps(function), os.getcwd(), log, clean_env() | env, sys.path)))
    return pid


def exit_code(pid):
    """None while it runs."""
    return ask(pid)


def kill_all():
    while running:
        with suppress(ProcessLookupError):
            os.killpg(running.pop(), signal.SIGKILL)


if __name__ == "__main__":
    serve()
