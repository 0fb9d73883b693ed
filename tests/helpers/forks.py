"""`python ARGS` without the seconds that importing torch takes: a fork of a server that has imported it.

The fork is a true child of whoever asked for it, so signals, exit codes and watching one's parent all work. What it
spawns with multiprocessing starts in the same way. But all forks share one hash seed and one memory layout, so a test
of what differs between processes must start them anew.
"""

import atexit
import ctypes
import fcntl
import functools
import gc
import multiprocessing.util
import os
import pickle
import runpy
import socket
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

PRELOAD = "import torch, torch._dynamo, torchvision, tqdm, numpy.random"
PR_SET_CHILD_SUBREAPER = 36


@functools.cache
def server(preload, stand_in):
    """One for each piece of code to run first. The stand-in for CUDA, which is an LD_PRELOAD, needs its own."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, __file__, str(theirs.fileno()), f"{PRELOAD}\n{preload}"]
        subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)  # it ends with its socket
    ours.settimeout(300)
    return ours


def fork(channel, args, folder, env, files, new_session):
    """Returns the pid. `files` maps each descriptor of the new process to one of ours."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # adopt it when the process between us exits
    try:
        socket.send_fds(channel, [pickle.dumps((args, folder, env, list(files), new_session))], list(files.values()))
        return int(channel.recv(32))
    finally:
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 0)


class Process:
    """What the tests use of subprocess.Popen."""

    def __init__(self, args, folder, env, files, preload):
        self.args, self.returncode = args, None
        self.pid = fork(server(preload, env.get("LD_PRELOAD")), args[1:], folder, env, files, new_session=True)

    def poll(self):
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def send_signal(self, signum):
        os.kill(self.pid, signum)


def serve(channel):
    """Returns only in a new process, with its arguments."""
    while True:
        message, received, *_ = socket.recv_fds(channel, 1 << 20, 200)
        if not message:
            os._exit(0)
        reader, writer = os.pipe()
        if not (between := os.fork()):
            between = os.getpid()
            if pid := os.fork():
                os.write(writer, b"%d" % pid)
                os._exit(0)
            break
        os.waitpid(between, 0)
        channel.send(os.read(reader, 32))
        for descriptor in reader, writer, *received:
            os.close(descriptor)

    args, folder, env, numbers, new_session = pickle.loads(message)
    if new_session:
        os.setsid()
    parked = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers) + 1) for descriptor in received]
    for descriptor in channel.detach(), reader, writer, *received:
        os.close(descriptor)
    for number, descriptor in zip(numbers, parked, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    while os.getppid() == between:
        time.sleep(0.001)
    return args


def serve_own_spawns():
    """Leave a server behind, from before the script runs, for the processes that it spawns. Returns their arguments."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if not os.fork():
        ours.close()
        return serve(theirs)
    theirs.close()
    start_anew = multiprocessing.util.spawnv_passfds

    def spawn(path, args, descriptors):
        if "--multiprocessing-fork" not in args:
            return start_anew(path, args, descriptors)
        files = {number: number for number in (0, 1, 2, *descriptors)}
        return fork(ours, args[args.index("-c") :], os.getcwd(), dict(os.environ), files, new_session=False)

    multiprocessing.util.spawnv_passfds = spawn
    return None


def be_python(args):
    """Do what a new `python *args` does, with what torch and NumPy would have done on being imported."""
    sys.modules["torch"].default_generator.seed()
    sys.modules["numpy"].random.seed()
    if "OMP_NUM_THREADS" in os.environ:
        sys.modules["torch"].set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    folder = os.getcwd() if args[0].startswith("-") else os.path.dirname(os.path.realpath(args[0]))
    sys.path[:1] = [folder, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    sys.dont_write_bytecode = True  # or an edit within the same second goes unseen
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    if args[0] == "-c":
        sys.argv = ["-c", *args[2:]]
        exec(args[1], vars(main))
    elif args[0] == "-m":
        sys.argv = args[1:]
        runpy.run_module(args[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, main.__file__ = args, os.path.abspath(args[0])
        exec(compile(Path(main.__file__).read_bytes(), main.__file__, "exec"), vars(main))


if __name__ == "__main__":
    this_module = sys.modules["__main__"]  # keeps these globals alive
    exec(sys.argv[2], {})
    gc.freeze()
    arguments, code = serve(socket.socket(fileno=int(sys.argv[1]))), 0
    try:
        be_python(serve_own_spawns() or arguments)
    except SystemExit as stop:
        code = stop.code or 0
        if not isinstance(code, int):
            print(code, file=sys.stderr)
            code = 1
    except BaseException:
        sys.excepthook(*sys.exc_info())
        code = 1
    threading._shutdown()  # as Python ends, short of taking torch apart
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
