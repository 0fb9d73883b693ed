"""Run ddp_mnist.main in real ranks, with a test's own functions, and with its lines in the loop."""

import os
import pickle
import random
import signal
import sys
import uuid
from argparse import Namespace
from functools import partial
from pathlib import Path

import cloudpickle
import numpy as np
import torch
from harness import records
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from training import checkpoint

import ddp_mnist

# A test's lines are functions of `now`, which holds the loop's variables. They may return one of these.
CONTINUE, BREAK, RETURN = JUMPS = "continue", "break", "return"
TASK = "build_model load_datasets collate compute_metrics build_optimizer lr_factor fit shards".split()  # noqa: SIM905
SCRIPTS = Namespace(**{name: getattr(ddp_mnist, name) for name in TASK})  # main() replaces them in ddp_mnist
now = Namespace(seen={}, others={}, ddp_options={})  # each rank has its own. A run's result has what it has `seen`


def at(steps, action):
    """Lines that run in those steps only. The action is a jump or a function."""
    return lambda now: now.run.step in steps and (action if action in JUMPS else action(now))


def nothing(now):
    pass


def see(key, value):
    """For a task's functions, which are not given `now`."""
    now.seen.setdefault(key, []).append(value)


def sigterm(*_):
    """One rank gets it, and the others must learn of it."""
    if torch.distributed.get_rank() == min(1, torch.distributed.get_world_size() - 1):
        os.kill(os.getpid(), signal.SIGTERM)


def sigterm_at(step):
    return at([step], sigterm)


def update(now):
    now.optimizer.param_groups[0]["lr"] = now.run.args.lr * ddp_mnist.lr_factor(now.run.step, now.run.total)
    now.optimizer.step()


LINES = dict.fromkeys(["top", "resumed", "epoch_start", "step_start", "after_backward"], nothing) | {
    "resume": lambda now: now.run.resume(now.optimizer, **now.others),
    "steps": lambda now: now.run.steps(now.epoch),
    "backward": lambda now: setattr(now, "loss", now.run.backward(now.ddp, now.others.get("scaler"))),
    "update": update,
    "step_end": nothing,
    "test": lambda now: now.run.test(now.epoch, keep=[]),
    "epoch_end": nothing,
}


def loop(lines, run):
    def run_lines(*places):
        results = (lines[place](now) for place in places)
        return next((result for result in results if isinstance(result, str)), None)

    now.run, now.optimizer = run, ddp_mnist.build_optimizer(run.model, run.args)
    if run_lines("top", "resume", "resumed") == RETURN:
        return
    now.ddp = DistributedDataParallel(run.model_with_loss, gradient_as_bucket_view=True, **now.ddp_options)
    for now.epoch in run.epochs():
        run_lines("epoch_start")
        for _ in lines["steps"](now):
            jump = run_lines("step_start", "backward", "after_backward", "update", "step_end")
            if jump == RETURN:
                return
            if jump == BREAK:
                break
        if run_lines("test", "epoch_end") == BREAK:
            break


class Noisy(list):
    shift = 0  # for the loop to set, as it would call set_epoch

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + self.shift + 0.01 * (torch.rand(1) + random.random() + np.random.rand()), label


SAMPLES = [(row, int(row[0] > 0)) for row in torch.randn(48, 6, generator=torch.Generator().manual_seed(0))]


def build_model():
    return nn.Sequential(nn.Linear(6, 300), nn.Dropout(), nn.Linear(300, 2))


def be_a_rank():
    program = pickle.loads((path := Path(sys.argv.pop(1))).read_bytes())
    try:
        program()
    finally:
        path.with_suffix(f".seen{os.environ['RANK']}").write_bytes(pickle.dumps(now.seen))


class Ranks:
    """They have no launcher to end them, so each must end by itself. {rank} in a flag is filled in."""

    def __init__(self, program, *flags, ranks=3, env=None):
        self.path = Path(f".{uuid.uuid4().hex}")
        self.path.write_bytes(cloudpickle.dumps(program))
        command = ["-c", "import edited_loops; edited_loops.be_a_rank()", self.path, "--device=cpu", "--timeout=60"]
        env = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": 1} | (env or {})
        self.runs = self.launcher.ranks(ranks, *command, *flags, env=env)

    out = property(lambda self: self.runs[0].out)
    err = property(lambda self: "".join(run.err for run in self.runs))
    lines = property(lambda self: records(self.out, "epoch="))
    seen = property(lambda self: self.by_rank[0])

    def __repr__(self):
        return f"{self.out}\n{self.err[-5000:]}"

    def wait(self):
        self.codes = [run.ends(120) for run in self.runs]
        self.by_rank = [pickle.loads(path.read_bytes()) for path in sorted(Path().glob(f"{self.path}.seen*"))]
        return self

    @property
    def done(self):
        assert not any(self.codes), self
        return records(self.out, "done")[0]

    def fails(self, *phrases):
        assert all(self.codes) and all(phrase in self.err for phrase in phrases), self
        return self

    def refuses(self, *phrases):
        """A user's mistake gets one message, and no traceback."""
        assert "Traceback" not in self.fails(*phrases).err and self.err.count("error:") == 1, self
        return self


RESUME = {"RESUME": 1}


def start(*flags, ranks=3, to="c", data=None, test_set=None, setup=None, env=RESUME, **given):
    """Three epochs of four steps, with a save at step 10 and at each epoch's end. It resumes, unless given `env`.

    A keyword is a function for main(), or else a place in the loop. Without places, the script's own `fit` runs.
    """
    lines = {place: given.pop(place) for place in LINES if place in given}

    def load_datasets(_):
        samples = sys.modules[__name__].now.samples = Noisy(SAMPLES) if data is None else data
        return samples, samples if test_set is None else test_set

    def program():
        if setup:
            setup()
        ours = {"build_model": build_model, "load_datasets": load_datasets}
        ddp_mnist.main(**ours | ({"fit": partial(loop, LINES | lines)} if lines else {}) | given)

    sizes = ["--batch-size=12", "--micro-batch-size=3", "--epochs=3", "--checkpoint-every=10"]
    return Ranks(program, *sizes, *[f"--checkpoint={to}"] * bool(to), *flags, ranks=ranks, env=env)


def attempt(*flags, **options):
    return start(*flags, **options).wait()


def train(*flags, **options):
    """A run that must end well."""
    result = attempt(*flags, **options)
    assert result.done
    return result


def saved_step(path="c"):
    return checkpoint(path)["step"] if os.path.exists(path) else None


def assert_stopped_at(result, step):
    assert result.refuses(f"stopped by SIGTERM at step {step}.") and saved_step() == step, result


def interrupt(step, *flags, **options):
    assert_stopped_at(result := attempt(*flags, step_start=sigterm_at(step), **options), step)
    return result
