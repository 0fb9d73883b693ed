"""Real processes that are forked from one that has imported torch, and so start in a tenth of a second."""

import multiprocessing
import os
import runpy
import signal
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import torch
from harness import PATIENCE, clean_env, free_port, wait_until, without_gloos_lines

FORKS = multiprocessing.get_context("forkserver")


def run_script(command, env, logs):
    os.setpgid(0, 0)
    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate(logs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    torch.set_num_threads(1)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


class Job:
    """A script on some ranks, with no launcher to end them. {rank} in a flag is filled in."""

    running = []  # noqa: RUF012

    def __init__(self, script, *flags, ranks=1, **variables):
        FORKS.set_forkserver_preload(["torch", "torch._dynamo", "torchvision", "tqdm", "pytest"])
        self.logs = [Path(f".{uuid.uuid4().hex}.{stream}").resolve() for stream in ("out", "err")]
        for path in self.logs:
            path.touch()
        env = clean_env() | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"} | variables
        group = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self.ranks = []
        for rank in map(str, range(ranks)):
            command = [os.path.abspath(script), *(flag.replace("{rank}", rank) for flag in flags)]
            place = group | {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
            self.ranks.append(FORKS.Process(target=run_script, args=(command, env | place, self.logs)))
            self.ranks[-1].start()
        Job.running.append(self)

    out = property(lambda self: without_gloos_lines(self.logs[0].read_text()))
    err = property(lambda self: self.logs[1].read_text())

    def __repr__(self):
        return f"{[rank.exitcode for rank in self.ranks]}\n{self.out}\n{self.err[-4000:]}"

    def until(self, condition):
        wait_until(lambda: condition() or not any(rank.is_alive() for rank in self.ranks), explain=self.__repr__)
        assert condition(), self
        return self

    def ends(self, within=PATIENCE):
        wait_until(lambda: not any(rank.is_alive() for rank in self.ranks), within, self.__repr__)
        return [rank.exitcode for rank in self.ranks]

    def succeeds(self):
        assert not any(self.ends()), self
        return self

    def fails(self, *phrases, within=PATIENCE):
        assert all(self.ends(within)) and all(phrase in self.err for phrase in phrases), self
        return self

    def refuses(self, *phrases):
        """A user's mistake gets a message, not a traceback."""
        assert "Traceback" not in self.fails(*phrases).err, self
        return self

    def signal_all(self, signum):
        """The ranks and their loader workers."""
        for rank in self.ranks:
            with suppress(ProcessLookupError):
                os.killpg(rank.pid, signum)

    @classmethod
    def close_all(cls):
        while cls.running:
            (job := cls.running.pop()).signal_all(signal.SIGKILL)
            for rank in job.ranks:
                rank.kill()
                rank.join(30)
