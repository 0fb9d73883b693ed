"""plain_training.py resumes bit for bit, as it is and as users edit it."""

import io
import os
import signal
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import PLAIN_TRAINING, ROOT, edited_copy, records, replaced
from rank_pool import on_three_ranks, sigterm
from training import assert_same_weights, checkpoint, write_mnist

slow = pytest.mark.slow
# Four steps an epoch, in batches that 3 doesn't divide, with all the kinds of noise.
TASK = """
SAVE_EVERY = 3

class Samples:
    shift, noise = 0, 0.1

    def __len__(self):
        return self.size

    def __init__(self, size):
        self.size = size

    def __getitem__(self, index):
        noise = self.noise * (torch.rand(6) + np.random.rand() + random.random())
        return torch.arange(1.0, 7).mul(index).sin() + self.shift + noise, index % 3

def load_datasets(args):
    return Samples(58), Samples(23)

def build_model():
    return nn.Sequential(nn.Linear(6, 300), nn.BatchNorm1d(300), nn.Dropout(), nn.Linear(300, 3))
"""
FLAGS = ["--batch-size=14", "--epochs=3"]
# Lines of the program that an edit replaces, or adds its own to.
EPOCH_START, STEP_START, STEP_END = 'seed("start", epoch)', 'seed("step", step, rank)', "scheduler.step()"
EPOCH_END, STATE = "save(state, args.checkpoint, epoch + 1, end)", 'state = {"model": model,'
TEST = "accuracy = test(model, test_set, device, args)"


def train(edits=None, task="", to="c", samples=58, stop_at=None, **flags):
    """Run an edited copy as a rank of the present group. SIGTERM comes in the step after `stop_at` steps."""
    code = replaced(PLAIN_TRAINING.read_text(), edits or {})
    code = replaced(code, {STEP_START: f"{STEP_START}; sigterm(step == {stop_at})"})
    exec(code + TASK + task, program := {"__name__": "copy", "sigterm": sigterm})
    args = Namespace(**{"batch_size": 14, "epochs": 3, "lr": 0.01, "workers": 0} | flags, checkpoint=Path(to))
    result = Namespace(program=program, exit=None)
    with redirect_stdout(io.StringIO()) as out:
        try:
            program["train"](program["Samples"](samples), program["Samples"](23), torch.device("cpu"), args)
        except SystemExit as stop:
            result.exit = stop.code
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    dist.barrier()
    result.lines = records(out.getvalue(), "epoch=")
    return result


def assert_resumes_exactly(edits=None, task="", stops=(1, 3, 5), keys=("model",), **flags):
    """The stop after 3 steps comes in an epoch's last step. Returns the whole run."""
    whole, lines = train(edits, task, to="whole", **flags), []
    for step in stops:
        lines += (stopped := train(edits, task, stop_at=step, **flags)).lines
        assert f"SIGTERM at step {step + 1}." in stopped.exit and checkpoint("c")["step"] == step + 1
    assert lines + train(edits, task, **flags).lines == whole.lines
    for key in keys:
        torch.testing.assert_close(checkpoint("c")[key], checkpoint("whole")[key], rtol=0, atol=0)
    return whole


@pytest.fixture
def alone(group_of_one, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_under_plain_python_it_trains_on_mnists_files_and_saves_the_plain_model(launch, tmp_path):
    images, labels = write_mnist(tmp_path)
    run = launch.python(PLAIN_TRAINING, "--epochs=2", "--batch-size=32", "--checkpoint=new/c").succeeds()
    exec(PLAIN_TRAINING.read_text(), program := {"__name__": "copy"})
    (model := program["build_model"]().eval()).load_state_dict((saved := checkpoint(tmp_path / "new/c"))["model"])
    correct = (model(images / 255).argmax(1) == labels).sum().item()
    assert [line["epoch"] for line in records(run.out, "epoch=")] == ["1", "2"] and saved["step"] == 32
    assert f"test_accuracy={correct / 101:.4f}\n" in run.out and run.err == ""


def test_it_resumes_exactly_on_any_number_of_workers(alone):
    train(to="whole")
    for step, workers in (2, 1), (6, 2):
        assert train(stop_at=step, workers=workers).exit
    train()
    assert_same_weights("c", "whole")


def test_a_finished_run_goes_on_when_the_epochs_are_raised(alone):
    train(to="whole")
    train(epochs=1)
    assert [line["epoch"] for line in train().lines] == ["2", "3"] and train().lines == []
    assert_same_weights("c", "whole")


@pytest.mark.parametrize(("name", "old", "new"), [("batch_size", 14, 7), ("lr", 0.01, 0.1), ("samples", 58, 59)])
def test_another_setting_is_refused_by_name_and_the_checkpoint_is_untouched(alone, name, old, new):
    train(epochs=1)
    before = Path("c").read_bytes()
    assert f"{name}={old}, not {new}" in train(**{name: new}).exit and Path("c").read_bytes() == before


def test_what_the_loop_sets_on_the_data_set_reaches_the_workers(alone):
    edit = {EPOCH_START: f"{EPOCH_START}; train_set.shift = epoch"}
    train(edit, to="none")
    train(edit, workers=1)
    train(to="unshifted")
    assert_same_weights("c", "none")
    assert not torch.equal(*(checkpoint(path)["model"]["0.weight"] for path in ("c", "unshifted")))


def test_a_data_sets_own_generator_repeats_itself_unless_it_is_seeded_where_the_comment_says(alone):
    task = """
Samples.own = np.random.default_rng(0)
def logged(self, index, real=Samples.__getitem__):
    with open("draws", "a") as log:
        print(*[self.own.random()] * (self.size == 58), file=log)
    return real(self, index)
Samples.__getitem__ = logged
"""
    read = "return default_collate("
    for edit, distinct in (
        ({}, 56),
        ({read: f"dataset.own = np.random.default_rng(random.getrandbits(32)); {read}"}, 182),
    ):
        train(edit, task, to=f"c{distinct}", workers=1)
        assert len(set(Path("draws").read_text().split())) == distinct
        Path("draws").unlink()


@slow
@on_three_ranks
def test_three_ranks_give_a_plain_loops_weights_and_count_each_test_sample_once():
    quiet = """
Samples.noise = 0
def build_model():
    return nn.Sequential(nn.Linear(6, 30), nn.Tanh(), nn.Linear(30, 3))
"""
    torch.set_default_dtype(torch.float64)
    try:
        result = train({"torch.optim.AdamW(": "torch.optim.SGD("}, quiet, lr=0.5)  # it feels the gradient's scale
        result.program["seed"]("model")
        model, samples = result.program["build_model"](), result.program["Samples"](58)
        inputs, labels = torch.utils.data.default_collate([samples[index] for index in range(58)])
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(12):
            batch = np.random.RandomState([0, step // 4]).permutation(58)[step % 4 * 14 :][:14]
            optimizer.zero_grad()
            F.cross_entropy(model(inputs[batch]), labels[batch]).backward()
            optimizer.param_groups[0]["lr"] = 0.5 * 0.7 ** (step / 4)
            optimizer.step()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(checkpoint("c")["model"], model.state_dict(), rtol=0, atol=1e-10)
    correct = (model(inputs[:23]).argmax(1) == labels[:23]).sum().item()
    assert dist.get_rank() > 0 or result.lines[-1]["test_accuracy"] == f"{correct / 23:.4f}"


@slow
@on_three_ranks
def test_the_test_uses_the_statistics_that_are_saved_on_every_rank():
    differ = {TEST: f"model[1].running_mean += 5 * rank; {TEST}"}
    assert train(differ, to="other").lines == train().lines


@slow
@on_three_ranks
def test_control_without_its_throwaway_pass_three_ranks_do_not_resume_exactly():
    with pytest.raises(AssertionError, match="not equal"):
        assert_resumes_exactly({"ddp(inputs.to(device)).sum().backward()": "pass"}, stops=[1])


@slow
@on_three_ranks
def test_the_lines_at_an_epochs_end_count_once_wherever_the_run_is_ended():
    edit = {
        STATE: f'{STATE} "history": [],',
        TEST: f"noise = random.random(); {TEST}",
        EPOCH_END: f'state["history"] += [accuracy + noise]; {EPOCH_END}',
    }
    train(edit, to="whole")
    for place, action in (TEST, "sigterm(epoch == 0)"), (TEST, "assert epoch < 1"), (EPOCH_END, "assert epoch < 2"):
        line = edit.get(place, place).replace(place, f"{action}; {place}")
        with pytest.raises(AssertionError):  # which, like a kill, saves nothing
            assert not train(edit | {place: line}).exit
    train(edit)
    assert checkpoint("c")["history"] == checkpoint("whole")["history"] and len(checkpoint("c")["history"]) == 3
    assert_same_weights("c", "whole")


@slow
@on_three_ranks
def test_continue_and_break_resume_exactly():
    skips = {
        "optimizer.step()": "if step in (0, 5): continue\n            if step == 6: break\n            optimizer.step()"
    }
    assert_resumes_exactly(skips | {TEST: f"if epoch == 0: continue\n        {TEST}"}, stops=(0, 3, 5))


@slow
@on_three_ranks
def test_an_ema_that_is_tested_in_place_of_the_model_resumes_exactly():
    ema = "ema = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)"
    edits = {STATE: f'{ema}; {STATE} "ema": ema,', STEP_END: f"{STEP_END}; ema.update_parameters(model)"}
    assert_resumes_exactly(edits | {TEST: TEST.replace("model", "ema")}, keys=["model", "ema"])
    assert checkpoint("c")["ema"]["n_averaged"] == 12


@slow
@on_three_ranks
def test_fp16_with_unscaling_and_clipping_resumes_exactly():
    clip = "scaler.unscale_(optimizer); nn.utils.clip_grad_norm_(model.parameters(), 1)"
    edits = {
        STATE: f'scaler = torch.GradScaler("cpu", 2.0**20, growth_interval=3); {STATE} "scaler": scaler,',
        "logits = ddp(": 'logits = torch.autocast("cpu", torch.float16)(ddp)(',
        "(loss * world_size": "scaler.scale(loss.float() * world_size",
        "optimizer.step()": f"{clip}; scaler.step(optimizer); scaler.update()",
    }
    assert_resumes_exactly(edits, keys=["model", "scaler"])
    saved = checkpoint("c")
    assert saved["scaler"]["scale"] < 2**20 and 0 < saved["optimizer"]["state"][0]["step"] < 12  # some overflowed


@slow
@on_three_ranks
def test_a_contrastive_loss_over_all_ranks_negatives_resumes_exactly():
    gather = "everyone = torch.cat(__import__('torch.distributed.nn').distributed.nn.all_gather(logits))"
    own = "labels = rank * len(logits) + torch.arange(len(logits))"
    edit = {"loss = F.cross_entropy(logits,": f"{gather}; {own}; loss = F.cross_entropy(logits @ everyone.T,"}
    assert_resumes_exactly(edit, batch_size=12)  # all_gather needs equal shares


@slow
@on_three_ranks
def test_a_forward_that_moves_frozen_parameters_resumes_exactly():
    moco = """
class Moco(nn.Module):
    def __init__(self, build=build_model):
        super().__init__()
        self.query, self.key = build(), build().requires_grad_(False)

    def forward(self, x):
        if self.training:
            for key, query in zip(self.key.parameters(), self.query.parameters()):
                key.data.lerp_(query.data, 0.1)
        return self.query(x) + self.key(x)

build_model = Moco
"""
    assert_resumes_exactly(task=moco)


@slow
@on_three_ranks
def test_nodes_with_no_folder_in_common_resume_alike():
    train(to="whole")
    own = f"node{dist.get_rank()}/c"
    assert train(to=own, stop_at=5).exit
    train(to=own)
    assert_same_weights("node0/c", "whole")
    assert not os.path.exists("node1")


def with_fault(folder, fault=None):
    """A copy with TASK, whose last rank runs `fault` in its sixth step."""
    path = edited_copy(PLAIN_TRAINING, folder, TASK)
    once = f"{STEP_START}\n            if step == 5 and rank == world_size - 1: {fault}"
    path.write_text("import time\n" + replaced(path.read_text(), {STEP_START: once}))
    return path


@slow
def test_three_ranks_resume_exactly_after_sigterm_to_all_and_after_sigkill(launch, tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": 1}  # as torchrun sets it
    pauses = with_fault(tmp_path, "open('paused', 'w'); time.sleep(2)")
    ranks = launch.ranks(3, pauses, *FLAGS, "--checkpoint=c", "--workers=1", env=env)
    ranks[0].until((tmp_path / "paused").exists)
    for run in ranks:
        assert len(run.family()) == 2
        run.signal_all(signal.SIGTERM)
    for run in ranks:
        run.refuses("stopped by SIGTERM at step 6", within=25)
    dies = edited_copy(PLAIN_TRAINING, tmp_path, TASK, KILLED_IN_THE_LAST_SAVE)
    for run in launch.ranks(3, dies, *FLAGS, "--checkpoint=c", "--workers=2", env=env):
        run.fails(within=60)
    assert checkpoint(tmp_path / "c")["step"] == 9
    plain = with_fault(tmp_path)
    assert "resume step=9" in launch.torchrun(3, plain, *FLAGS, "--checkpoint=c", "--workers=2", env=env).succeeds().out
    launch.torchrun(3, plain, *FLAGS, "--checkpoint=whole", "--workers=1", env=env).succeeds()
    assert_same_weights(tmp_path / "c", tmp_path / "whole")


KILLED_IN_THE_LAST_SAVE = """
def dying_save(values, file, real=torch.save, **options):
    if isinstance(values, dict) and values["step"] == 12:
        file.write(b"the first half")
        os.kill(os.getpid(), signal.SIGKILL)
    real(values, file, **options)

torch.save = dying_save
"""


@slow
@pytest.mark.parametrize("where", ["rank", "loader worker"])
def test_a_bug_ends_every_rank_promptly_with_its_traceback(launch, tmp_path, where):
    later = "Samples.__getitem__ = lambda *_: 1 / 0"  # in the next epoch's workers
    script = with_fault(tmp_path, "1 / 0" if where == "rank" else later.replace("Samples", "type(train_set)"))
    first, second = launch.ranks(2, script, *FLAGS, "--workers=1", env={"CUDA_VISIBLE_DEVICES": ""})
    second.until(lambda: "ZeroDivisionError" in second.err).fails(within=15)
    first.fails(within=15)


@slow
def test_a_terminal_gets_a_bar_and_a_task_without_torchvision_leaves_no_thread_to_crash_the_exit(launch, tmp_path):
    threads = (
        "__import__('atexit').register(lambda: print(*map(Path.read_text, Path('/proc/self/task').glob('*/comm'))))"
    )
    path = edited_copy(PLAIN_TRAINING, tmp_path, TASK, threads)
    path.write_text(replaced(path.read_text(), {"from torchvision import datasets, transforms": ""}))
    in_a_terminal = (
        "import pty, sys; pty.spawn(['sh', '-c', 'stty rows 24 cols 80; \"$@\"', 'sh', sys.executable, *sys.argv[1:]])"
    )
    out = launch.python("-c", in_a_terminal, path, *FLAGS, env={"CUDA_VISIBLE_DEVICES": ""}).succeeds().out
    assert "0/4" in out and "epoch=3" in out and "python" in out and "gloo" not in out


@slow
@pytest.mark.skipif("MNIST_DIR" not in os.environ, reason="set MNIST_DIR to a folder that holds MNIST/raw")
@pytest.mark.slurm
def test_mnist_outlives_slurms_time_limit_with_the_weights_of_a_whole_run_and_passes_95_percent(sbatch, tmp_path):
    write_mnist(tmp_path, real=Path(os.environ["MNIST_DIR"]))
    job, env = ["--nodes=2", ROOT / "run_slurm.sh", PLAIN_TRAINING, "--workers=1"], {"CUDA_VISIBLE_DEVICES": ""}
    whole = sbatch(*job, "--checkpoint=whole", env=env).ends("COMPLETED")
    assert float(records(whole.log, "epoch=")[0]["test_accuracy"]) > 0.95
    stopped = sbatch(*job, "--checkpoint=c", env=env)
    stopped.until((tmp_path / "c").exists).warn()
    stopped.restarts(1).ends("COMPLETED")
    assert 0 < int(records(stopped.log, "resume")[0]["step"]) < 468 and "Traceback" not in stopped.log
    assert_same_weights(tmp_path / "c", tmp_path / "whole")
