"""Three real ranks that stay connected from one test to the next, since starting a rank takes seconds."""

import functools
import importlib
import inspect
import multiprocessing
import os
import traceback
from multiprocessing.connection import wait

import torch
from harness import PATIENCE

import ddp_mnist

COUNT = 3  # with three, the order of a sum matters


def serve(rank, url, pipe):
    torch.set_num_threads(1)
    ddp_mnist.connect(ddp_mnist.Job(rank=rank, world_size=COUNT), url, torch.device("cpu"), 120)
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
