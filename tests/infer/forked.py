"""Real processes that start in a moment, since they are forked from one that has imported torch and nothing of ours."""

import multiprocessing
import os
import sys
import types
from multiprocessing import forkserver
from pathlib import Path

from harness import ROOT

CONTEXT = multiprocessing.get_context("forkserver")


def start_server(with_libraries):
    libraries = ["torchvision", "transformers.models.bert.modeling_bert", "transformers.models.auto.tokenization_auto"]
    CONTEXT.set_forkserver_preload(["torch", "PIL.Image", "tqdm", "pytest", *libraries * with_libraries])
    forkserver.ensure_running()


def the_server():
    """What another process needs to use it. Only Python 3.14 and later have the key."""
    state = vars(forkserver._forkserver)
    return {name: state.get(name) for name in ("_forkserver_address", "_forkserver_authkey")}


def run_script(server, env, argv):
    """In a forked process, what `python *argv` does. Its workers come from the same server."""
    os.setpgid(0, 0)
    for descriptor, name in (1, ".stdout"), (2, ".stderr"):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    os.environ.update(env)
    sys.dont_write_bytecode = True  # an edit within the same second would go unseen
    vars(forkserver._forkserver).update(server, ensure_running=lambda: None)
    multiprocessing.get_context = lambda _=None: CONTEXT
    sys.argv, sys.path[:0] = argv, [os.getcwd(), str(ROOT)]
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    main.__file__ = os.path.abspath(argv[0])
    exec(compile(Path(main.__file__).read_bytes(), main.__file__, "exec"), vars(main))
