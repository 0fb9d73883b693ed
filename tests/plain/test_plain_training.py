"""plain_training.py resumes bit for bit, as it is and as users edit it, or stops and says why."""

import gzip
import os
import runpy
import shutil
import signal
import struct
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from forked_jobs import Job
from harness import PLAIN_TRAINING, ROOT, edited_copy, records, replaced, wait_until

slow = pytest.mark.slow
# Four steps an epoch, in batches that 3 doesn't divide, with all the kinds of noise.
TASK = """
import subprocess, time
SAVE_EVERY = 3

class Samples:
    shift, noise = 0, 0.1

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        noise = self.noise * (torch.rand(6) + np.random.rand() + random.random())
        return torch.arange(1.0, 7).mul(index).sin() + self.shift + noise, index % 3

def load_datasets(args):
    return Samples(int(os.environ.get("SAMPLES", 58))), Samples(23)

def build_model():
    return nn.Sequential(nn.Linear(6, 20), nn.BatchNorm1d(20), nn.Dropout(), nn.Linear(20, 3))
"""
FLAGS = ["--batch-size=14", "--epochs=3", "--checkpoint=c"]
# Places in the program at which an edit goes.
EPOCH_START, STEP_START, STEP_END = "order = np.random", "optimizer.zero_grad()", "scheduler.step()"
TEST, EPOCH_END = "accuracy = test(model,", "save(state, args.checkpoint, epoch + 1, end)"
BUILT, STATE = "optimizer = torch.optim.AdamW(", '{"model": model,'
# A run does what these variables hold, so that a fault is no edit of the code.
HOOKS = {"IN_STEP": STEP_START, "IN_TEST": 'if rank == 0:\n            print(f"epoch=', "AT_END": EPOCH_END}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    Job.close_all()


def copy(edits=None, task=""):
    """A user's copy, with TASK and then `task` in it."""
    code = replaced(PLAIN_TRAINING.read_text(), edits or {})
    for name, place in HOOKS.items():
        code = replaced(
            code, {place: f"exec(os.getenv('{name}', ''))\n{' ' * (12 if name == 'IN_STEP' else 8)}{place}"}
        )
    path = Path(f"copy_{uuid.uuid4().hex[:6]}.py").resolve()
    path.write_text(replaced(code, {"\nif __name__": f"{TASK}{task}\nif __name__"}))
    return path


def train(script, *flags, **options):
    return Job(script, *FLAGS, *flags, **options)


def at(step, action):
    """The last rank does it after that many steps, and the others must learn of it."""
    return {"IN_STEP": f"if step == {step} and rank == world_size - 1: {action}"}


def sigterm(step):
    return at(step, "os.kill(os.getpid(), signal.SIGTERM)")


def saved(path="c"):
    return torch.load(path, "cpu", weights_only=True)


def assert_same(path="c", other="whole", key="model", atol=0):
    torch.testing.assert_close(saved(path)[key], saved(other)[key], rtol=0, atol=atol)


def assert_resumes_exactly(script, *flags, stops=(3, 5), ranks=3):
    """On three ranks the order of a sum matters. The stop after 3 steps comes in an epoch's last step."""
    whole, out = train(script, *flags, "--checkpoint=whole", ranks=ranks).succeeds(), ""
    for step in stops:
        out += train(script, *flags, ranks=ranks, **sigterm(step)).refuses(f"SIGTERM at step {step + 1}.").out
        assert saved()["step"] == step + 1
    out += train(script, *flags, ranks=ranks).succeeds().out
    assert records(out, "epoch=") == records(whole.out, "epoch=")
    assert_same()


def write_mnist():
    """Files of MNIST's format, in which a digit is a bright row. Returns the test set."""
    (raw := Path("data/MNIST/raw")).mkdir(parents=True)
    for split, count in ("train", 512), ("t10k", 101):
        labels, images = torch.arange(count) % 10, torch.randint(100, (count, 28, 28))
        images[torch.arange(count), 4 + 2 * labels] = 255
        for name, array in ("images-idx3", images), ("labels-idx1", labels):
            head = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            (raw / f"{split}-{name}-ubyte").write_bytes(head + array.byte().numpy().tobytes())
    return images[:, None] / 255, labels


# ---- Results -------------------------------------------------------------------------------------


def test_as_it_is_it_trains_on_mnists_files_and_saves_the_plain_model():
    images, labels = write_mnist()
    run = Job(PLAIN_TRAINING, "--epochs=2", "--batch-size=32", "--checkpoint=new/c").succeeds()
    model = runpy.run_path(str(PLAIN_TRAINING))["build_model"]().eval()
    model.load_state_dict(saved("new/c")["model"])
    correct = (model(images).argmax(1) == labels).sum().item()
    assert f"epoch=2 test_accuracy={correct / 101:.4f}\ndone " in run.out and run.err == ""
    assert saved("new/c")["step"] == 32


def test_three_ranks_give_a_plain_loops_weights_and_count_each_test_sample_once():
    quiet = """
Samples.noise = 0
def build_model():
    return nn.Sequential(nn.Linear(6, 30), nn.Tanh(), nn.Linear(30, 3)).double()
"""
    edits = {"AdamW(": "SGD(", "logits = ddp(inputs": "logits = ddp(inputs.double()"}  # SGD feels a gradient's scale
    script = copy(edits | {"(model(inputs": "(model(inputs.double()"}, quiet)
    run = train(script, "--lr=0.5", ranks=3).succeeds()
    program = runpy.run_path(str(script))
    program["seed"]("model")
    model, samples = program["build_model"](), program["Samples"](58)
    inputs, labels = torch.utils.data.default_collate([samples[index] for index in range(58)])
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(12):
        batch = np.random.RandomState([0, step // 4]).permutation(58)[step % 4 * 14 :][:14]
        optimizer.zero_grad()
        F.cross_entropy(model(inputs[batch].double()), labels[batch]).backward()
        optimizer.param_groups[0]["lr"] = 0.5 * 0.7 ** (step / 4)
        optimizer.step()
    torch.testing.assert_close(saved()["model"], model.state_dict(), rtol=0, atol=1e-10)
    correct = (model(inputs[:23].double()).argmax(1) == labels[:23]).sum().item()
    assert f"epoch=3 test_accuracy={correct / 23:.4f}" in run.out


def test_the_test_uses_the_saved_statistics_and_each_rank_keeps_its_own_cache():
    cache = """
def build_model(real=build_model):
    (model := real()).register_buffer("cache", torch.zeros(1), persistent=False)
    return model
"""
    script = copy(task=cache)
    grow = "model.cache = torch.full([step + 60 - 50 * rank], 1.0 * rank)"
    shift = "; optimizer.register_step_post_hook(lambda *_, m=model, r=rank: m[1].running_mean.add_(r).sum().item())"
    one = train(script, ranks=2, IN_STEP=grow + shift, IN_TEST="assert (model.cache == rank).all()").succeeds()
    assert records(one.out, "epoch=") == records(train(script, "--checkpoint=d", ranks=2).succeeds().out, "epoch=")


def test_the_model_is_called_on_the_steps_batches_and_on_nothing_else():
    count = "model.register_forward_pre_hook(lambda m, x: print(f'call training={m.training}')); "
    run = train(copy({"ddp = ": count + "ddp = "}), "--epochs=1").succeeds()
    assert [call["training"] for call in records(run.out, "call")] == ["True"] * 4 + ["False"] * 2


def test_own_generators_never_repeat_and_workers_change_no_noise_and_see_the_loops_changes():
    task = """
AT_THE_TOP = random.Random(0)
class Samples(Samples):
    def __init__(self, size):
        self.size, self.own = size, [np.random.default_rng(0), {"x": torch.Generator()}, np.random.RandomState(0)]

    def __getitem__(self, index):
        torchs = torch.rand((), generator=self.own[1]["x"], dtype=torch.float64).item()
        draws = self.own[0].random(), torchs, self.own[2].rand(), AT_THE_TOP.random()
        if self.size == 58:
            os.write(1, f"drew shift={self.shift} values={','.join(map(str, draws))}\\n".encode())
        inputs, label = super().__getitem__(index)
        return inputs + sum(draws), label
"""
    noise = f"inputs += AT_THE_TOP.random(); {STEP_START}"
    script = copy({EPOCH_START: f"train_set.shift = epoch; {EPOCH_START}", STEP_START: noise}, task)
    draws = records(train(script, "--checkpoint=whole", "--workers=2", ranks=2).succeeds().out, "drew")
    assert len({value for line in draws for value in line["values"].split(",")}) == 4 * len(draws) == 4 * 3 * 56
    assert {line["shift"] for line in draws} == {"0", "1", "2"}
    train(script, "--workers=1", ranks=2, **sigterm(5)).refuses("SIGTERM")
    train(script, ranks=2).succeeds()
    assert_same()


# ---- Resuming ------------------------------------------------------------------------------------

EMA = "ema = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)"
SCALER = 'scaler = torch.GradScaler("cpu", 2.0**20, growth_interval=3)'
CLIP = "scaler.unscale_(optimizer); nn.utils.clip_grad_norm_(model.parameters(), 1)"
GATHER = "everyone = torch.cat(__import__('torch.distributed.nn').distributed.nn.all_gather(logits))"
OWN_LABELS = "labels = rank * len(logits) + torch.arange(len(logits))"
SKIPS = "if step in (0, 5): continue", "if step == 6: break", "optimizer.step()"
MOCO = """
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
SPARSE = """
class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(9, 20, sparse=True), nn.Linear(20, 3)

    def forward(self, x):
        return self.head(self.words((x + 2).long()).mean(1))

build_model = Bag
"""
UNUSED = """
def build_model(real=build_model):
    (model := real()).register_parameter("unused", nn.Parameter(torch.ones(3)))
    return model
"""
EDITS = {
    "none": ({}, ""),
    "continue and break": (
        {
            "optimizer.step()": "\n            ".join(SKIPS),
        },
        "",
    ),
    "an EMA that is tested": (
        {
            BUILT: f"{EMA}; {BUILT}",
            STATE: f'{STATE} "ema": ema,',
            STEP_END: f"{STEP_END}; ema.update_parameters(model)",
            TEST: "accuracy = test(ema,",
        },
        "",
    ),
    "fp16 with clipping": (
        {
            BUILT: f"{SCALER}; {BUILT}",
            STATE: f'{STATE} "scaler": scaler,',
            "logits = ddp(": 'logits = torch.autocast("cpu", torch.float16)(ddp)(',
            "(loss * world_size": "scaler.scale(loss.float() * world_size",
            "optimizer.step()": f"{CLIP}; scaler.step(optimizer); scaler.update()",
        },
        "",
    ),
    "negatives from all ranks": (
        {
            "loss = F.cross_entropy(logits,": f"{GATHER}; {OWN_LABELS}; loss = F.cross_entropy(logits @ everyone.T,",
            "    args = parser.parse_args()": "    args = parser.parse_args(); args.batch_size = 12",  # equal shares
        },
        "",
    ),
    "frozen parameters that move": ({}, MOCO),
    "sparse gradients": ({"AdamW(": "SGD("}, SPARSE),
    "a static graph": ({"DDP(model)": "DDP(model, static_graph=True)"}, UNUSED),
    "unused parameters": ({"DDP(model)": "DDP(model, find_unused_parameters=True)"}, UNUSED),
}


@pytest.mark.parametrize("edit", [name if name == "none" else pytest.param(name, marks=slow) for name in EDITS])
def test_three_ranks_resume_exactly_with_this_edit(edit):
    assert_resumes_exactly(copy(*EDITS[edit]))
    if "ema" in saved():
        assert_same(key="ema")
        assert saved()["ema"]["n_averaged"] == 12
    if "scaler" in saved():
        assert saved()["scaler"] == saved("whole")["scaler"] and 0 < saved()["optimizer"]["state"][0]["step"] < 12


@slow
def test_control_with_torchs_own_ddp_three_ranks_do_not_resume_exactly():
    with pytest.raises(AssertionError, match="not equal"):
        assert_resumes_exactly(copy({"= RepeatableDDP(": "= nn.parallel.DistributedDataParallel("}), stops=[1])


@slow
def test_the_lines_at_an_epochs_end_count_once_wherever_the_run_is_ended():
    note = f'state["history"] += [accuracy + before + random.random()]; {EPOCH_END}'
    script = copy({STATE: f'{STATE} "history": [],', TEST: f"before = random.random(); {TEST}", EPOCH_END: note})
    train(script, "--checkpoint=whole", ranks=2).succeeds()
    train(script, ranks=2, IN_TEST="os.kill(os.getpid(), signal.SIGTERM)").refuses("SIGTERM at step 4")
    train(script, ranks=2, IN_TEST="os._exit(1)").fails()
    train(script, ranks=2, AT_END="if epoch == 2: os._exit(1)").fails()
    train(script, ranks=2).succeeds()
    assert saved()["history"] == saved("whole")["history"] and len(set(saved()["history"])) == 3
    assert_same()


def test_a_run_resumes_exactly_after_sigterm_to_all_and_a_kill_in_a_save_on_nodes_with_no_common_folder():
    script, flags = copy(), ["--checkpoint=node{rank}/c", "--workers=1"]
    train(script, "--checkpoint=whole", ranks=3).succeeds()
    run = train(script, *flags, ranks=3, **at(5, "open('paused', 'w'); exec('while not sigterms: time.sleep(0.1)')"))
    run.until(Path("paused").exists).signal_all(signal.SIGTERM)
    run.refuses("stopped by SIGTERM at step 6")
    dies = "if step == 10: torch.save = lambda _, file: (file.write(b'half'), file.flush(), os.kill(os.getpid(), 9))"
    train(script, *flags, ranks=3, IN_STEP=dies).fails(within=60)
    assert "resume step=9" in train(script, *flags, ranks=3).succeeds().out and not Path("node1").exists()
    assert_same("node0/c")


def test_a_finished_run_says_so_and_goes_on_when_the_epochs_are_raised_and_a_comment_is_added():
    train(script := copy(), "--checkpoint=whole").succeeds()
    train(script, "--epochs=1").succeeds()
    assert train(script, "--epochs=1").succeeds().out.startswith("resume step=4\ndone checkpoint=c is finished")
    run = train(copy({STEP_END: f"{STEP_END}  # a comment\n"})).succeeds()
    assert [line["epoch"] for line in records(run.out, "epoch=")] == ["2", "3"]
    assert_same()


def test_a_checkpoint_of_release_8d8bfaa_ends_at_that_releases_weights():
    """Both files are from its program with TASK in it: one stopped at step 6, and one finished."""
    shutil.copy(ROOT / "tests/released/plain-8d8bfaa/halfway.pt", "c")
    assert "resume step=6" in train(copy(), ranks=2).succeeds().out
    # The bias before BatchNorm has a gradient of rounding errors, which Adam blows up, so CPUs differ in it.
    ours, theirs = (saved(path)["model"] for path in ("c", ROOT / "tests/released/plain-8d8bfaa/finished.pt"))
    for name in ours.keys() - {"0.bias", "1.running_mean"}:
        torch.testing.assert_close(ours[name], theirs[name], rtol=0, atol=1e-5)


# ---- Stopping ------------------------------------------------------------------------------------


def test_an_edit_is_refused_with_both_ways_on_unless_no_step_was_done():
    train(copy({STEP_END: "1 / 0"})).fails("ZeroDivisionError")
    train(copy(), "--epochs=1").succeeds()
    edited, before = copy({"(loss *": "(2 * loss *"}), Path("c").read_bytes()
    train(edited, ranks=2).refuses("code=", "another --checkpoint", "or --force")
    assert Path("c").read_bytes() == before
    assert "resume step=4" in train(edited, "--force", "--epochs=2").succeeds().out
    assert "resume step=8" in train(edited).succeeds().out


def test_a_change_that_a_resume_would_undo_is_refused_by_name_even_with_force():
    train(script := copy(), "--epochs=1").succeeds()
    before = Path("c").read_bytes()
    train(script, "--force", "--batch-size=7").refuses("batch_size=14, not 7")
    train(script, "--force", "--lr=0.1").refuses("lr=0.005, not 0.1")
    train(script, "--force", SAMPLES="59").refuses("samples=58, not 59")
    train(copy({"args.lr)": "args.lr, weight_decay=0.5)"}), "--force").refuses("weight_decay=0.01, not 0.5")
    train(copy({"model.named_parameters()": "[*model.named_parameters()][::-1]"}), "--force").refuses("param_names")
    wider = "[*model.parameters()][0].data = torch.ones(1, 1); ddp = "
    train(copy({"ddp = ": wider}), "--force").refuses("model.0.weight.shape", "even --force")
    assert Path("c").read_bytes() == before


def test_nan_never_replaces_a_checkpoint_but_a_mask_may_hold_inf():
    mask = "model.register_buffer('mask', torch.tensor(-torch.inf)); ddp = "
    train(copy({"ddp = ": mask}), ranks=2, **at(4, "inputs /= 0")).refuses("NaN or inf at step 6, so c stays")
    assert saved()["step"] == 4 and saved()["model"]["0.weight"].isfinite().all()


def test_a_damaged_or_foreign_checkpoint_is_named_and_kept():
    train(script := copy(), "--epochs=1").succeeds()
    whole = Path("c").read_bytes()
    place = whole.index(saved()["model"]["0.weight"].numpy().tobytes())
    torch.save({"weight": torch.ones(1)}, "theirs")
    flipped = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
    for data in flipped, whole[:-100], b"", Path("theirs").read_bytes():
        Path("run.pt").write_bytes(data)
        train(script, "--checkpoint=run.pt").refuses("run.pt is no whole checkpoint")
        assert Path("run.pt").read_bytes() == data


def test_the_first_save_says_why_numpy_numbers_could_not_be_loaded():
    schedule = "scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 9))  # "
    train(copy({"scheduler = torch": schedule})).refuses("c is not saved", "numpy", "float(x)")
    assert not Path("c").exists()


def test_a_second_job_is_refused_while_the_first_lives_and_a_file_system_may_lack_locks():
    script = copy(task="if os.getenv('NO_LOCKS'): fcntl.lockf = lambda *_: exec('raise OSError(37, \"No locks\")')")
    first = train(script, "--workers=1", **at(4, "open('paused', 'w'); time.sleep(600)")).until(Path("paused").exists)
    train(script, ranks=2).refuses("another job is using c")
    first.ranks[0].kill()  # its loader worker lives on for a while
    first.fails()
    train(script, "--epochs=2").succeeds()
    assert "can't lock c" in train(script, NO_LOCKS="1").succeeds().err and saved()["step"] == 12


def test_ranks_with_different_flags_stop():
    train(copy(), "--lr=0.1{rank}", ranks=2).refuses("ranks 0 and 1 differ in ['lr'")
    train(copy(), "--epochs=1{rank}", ranks=2).refuses("ranks 0 and 1 differ in ['epochs']")


# ---- Processes -----------------------------------------------------------------------------------


@pytest.mark.parametrize("bug", ["1 / 0", "type(train_set).__getitem__ = lambda *_: 1 / 0"], ids=["rank", "worker"])
def test_a_bug_ends_every_rank_promptly_with_its_traceback(bug):
    train(copy(), "--workers=1", ranks=2, **at(5, bug)).fails("ZeroDivisionError", within=60)


def test_a_program_that_a_loader_worker_starts_can_be_terminated():
    task = """
def decodes(self, index, real=Samples.__getitem__):
    (program := subprocess.Popen(["sleep", "20"])).terminate()
    assert program.wait(10) == -signal.SIGTERM
    return real(self, index)
Samples.__getitem__ = decodes
"""
    train(copy(task=task), "--epochs=1", "--workers=1").succeeds()


@slow
def test_ranks_and_their_workers_end_when_torchrun_is_killed(launch):
    env = {"CUDA_VISIBLE_DEVICES": ""} | at(1, "open('paused', 'w'); time.sleep(600)")
    run = launch.torchrun(2, copy(), *FLAGS, "--workers=1", env=env).until(Path("paused").exists)
    os.kill(run.pid, signal.SIGKILL)
    wait_until(lambda: not run.family(), 30)


@slow
def test_a_terminal_gets_a_bar_even_in_sruns_shell_and_no_thread_is_left_to_crash_the_exit(launch):
    threads = (
        "import atexit; atexit.register(lambda: print(*map(Path.read_text, Path('/proc/self/task').glob('*/comm'))))"
    )
    script = copy({"from torchvision import datasets, transforms": ""}, threads)
    shell = "import pty, sys; pty.spawn(['sh', '-c', 'stty rows 24 cols 80; \"$@\"', 'sh', *sys.argv[1:]])"
    env = {"CUDA_VISIBLE_DEVICES": "", "SLURM_STEP_NUM_TASKS": 2}
    out = launch.python("-c", shell, sys.executable, script, *FLAGS, env=env).succeeds().out
    assert "0/4" in out and "epoch=3" in out and "python" in out and "gloo" not in out


@slow
@pytest.mark.slurm
def test_bare_srun_is_refused(sbatch):
    Path("job.sh").write_text('#!/bin/sh\nexec srun "$@"\n')
    job = sbatch("--nodes=2", "job.sh", sys.executable, copy(), *FLAGS).ends("FAILED")
    assert "each task would train alone" in job.log and not Path("c").exists()


@slow
@pytest.mark.slurm
@pytest.mark.skipif("MNIST_DIR" not in os.environ, reason="set MNIST_DIR to a folder that holds MNIST/raw")
def test_mnist_outlives_slurms_time_limit_with_the_weights_of_a_whole_run_and_passes_95_percent(sbatch):
    (raw := Path("data/MNIST/raw")).mkdir(parents=True)
    for path in Path(os.environ["MNIST_DIR"], "MNIST/raw").glob("*.gz"):
        (raw / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    whole = Job(PLAIN_TRAINING, "--checkpoint=whole", ranks=2).succeeds()
    assert float(records(whole.out, "epoch=")[0]["test_accuracy"]) > 0.95
    command = ["--nodes=2", ROOT / "run_slurm.sh", PLAIN_TRAINING, "--workers=1", "--checkpoint=c"]
    job = sbatch(*command, env={"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"})
    job.until(lambda: Path("c").exists() and saved()["step"] > 0).warn()
    job.restarts(1).ends("COMPLETED")
    assert 0 < int(records(job.log, "resume")[0]["step"]) < 468 and "Traceback" not in job.log
    assert_same()


@slow
@pytest.mark.gpu(2)
def test_on_gpus_each_rank_uses_its_own_no_step_waits_and_workers_change_no_noise(gpus, launch, tmp_path):
    """Without real GPUs this runs on the stand-in, so it asserts no computed value."""
    checks = """
    import atexit
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def forbid_waits(optimizer, *_):
        step = next(iter(optimizer.state.values()))["step"]
        torch.cuda.set_sync_debug_mode("error" if step % 8 else "default")  # an epoch's end saves and tests

    def show():
        used = [str(index) for index in range(2) if torch._C._cuda_hasPrimaryContext(index)]
        os.write(1, f"contexts on={','.join(used)} exact={torch.backends.cudnn.deterministic}\\n".encode())

    def load_datasets(args, real=load_datasets):
        train_set, test_set = real(args)
        train_set.target_transform = lambda label: os.write(1, f"drew x={random.random()}\\n".encode()) * 0 + label
        return train_set, test_set

    def build_model(real=build_model):
        (model := real()).register_buffer("strided", torch.ones(3, 4).T)
        return model

    def not_finite(state, real=not_finite):
        return real(state) & set()  # the stand-in's values are garbage

    register_optimizer_step_post_hook(forbid_waits)
    atexit.register(show)
    """
    write_mnist()
    script, draws = edited_copy(PLAIN_TRAINING, tmp_path, checks), []
    for flags in ["--workers=1"], ["--workers=1", "--epochs=2"], ["--checkpoint=other"]:
        ranks = [run.succeeds() for run in launch.ranks(2, script, "--batch-size=64", *flags)]
        assert [records(run.out, "contexts") for run in ranks] == [[{"on": on, "exact": "True"}] for on in "01"]
        assert ("resume step=8" in ranks[0].out) == ("--epochs=2" in flags) and "device_id" not in ranks[0].err
        draws.append(records(ranks[1].out, "drew"))
    assert draws[0] == draws[2] != draws[1] and saved("checkpoint.pt")["step"] == 16
