"""Three real ranks that stay connected from one test to the next, since starting a rank takes seconds."""

import functools
import importlib
import inspect
import io
import multiprocessing
import os
import signal
import traceback
from argparse import Namespace
from contextlib import redirect_stderr, redirect_stdout
from multiprocessing.connection import wait
from unittest import mock

import torch
import torch.distributed as dist
from harness import PATIENCE

import ddp_mnist

COUNT = 3  # with three, the order of a sum matters


def serve(rank, url, pipe):
    job = ddp_mnist.Job("spawn", rank, COUNT, rank, COUNT)
    ddp_mnist.connect(job, url, ddp_mnist._prepare_device(job, Namespace(device="cpu")), 120)
    while True:
        folder, module, name, parameters = pipe.recv()
        os.chdir(folder)
        try:
            getattr(importlib.import_module(module), name).body(**parameters)
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


class RankPool:
    def __init__(self):
        self.processes, self.pipes = [], []

    def start(self, folder):
        context = multiprocessing.get_context("spawn")
        for rank in range(COUNT):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=serve, args=(rank, f"file://{folder}/.store", theirs)))
            self.processes[-1].start()
            theirs.close()

    def run(self, folder, test, parameters):
        if not self.processes:
            self.start(folder)
        try:
            for pipe in self.pipes:
                pipe.send((folder, test.__module__, test.__name__, parameters))
            waiting = set(self.pipes)
            while waiting:
                ready = wait(waiting, PATIENCE)
                assert ready, "the ranks hang"
                for pipe in ready:
                    failure = pipe.recv()
                    assert not failure, failure
                    waiting.remove(pipe)
        except BaseException:  # the others may be waiting for the rank that failed
            self.close()
            raise

    def close(self):
        for process in self.processes:
            process.kill()
            process.join(30)
        self.processes, self.pipes = [], []


def on_three_ranks(body):
    """Run a test's body on every rank, in its tmp_path. It may take parameters, but no fixtures."""

    @functools.wraps(body)
    def test(rank_pool, tmp_path, **parameters):
        rank_pool.run(tmp_path, body, parameters)

    names = ["rank_pool", "tmp_path", *inspect.signature(body).parameters]
    test.__signature__ = inspect.Signature([inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names])
    test.body = body
    return test


def run_main(script, main, *flags):
    """In a test's body: call the `main` of a program that imports `script`, as a rank of the present group."""
    place = {"RANK": dist.get_rank(), "LOCAL_RANK": dist.get_rank(), "WORLD_SIZE": dist.get_world_size()}
    with (
        mock.patch.dict(os.environ, {key: str(value) for key, value in place.items()}),
        mock.patch("sys.argv", ["program", "--device=cpu", *flags]),
        mock.patch.multiple(script, connect=lambda *_: "gloo", _prepare_device=lambda *_: torch.device("cpu")),
        mock.patch.object(dist, "destroy_process_group"),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
    ):
        try:
            main()
            failed = False
        except SystemExit:
            failed = True
    handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    texts = [out.getvalue(), err.getvalue()]
    dist.broadcast_object_list(texts, 0)
    out, err = texts
    return Namespace(out=out, err=err, failed=failed, sigterm_handler=handler)


def sigterm(now):
    """One rank gets it, and the others must learn of it."""
    if now and dist.get_rank() == min(1, dist.get_world_size() - 1):
        os.kill(os.getpid(), signal.SIGTERM)
