"""The CUDA and NCCL branches. Without real GPUs these run on the stand-in, so they assert no computed value."""

import pytest
import torch
from compiling import COUNT_HITS
from harness import ROOT, TRAIN, edited_copy, readme_program, records
from training import SYNTHETIC, checkpoint, write_mnist

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.usefixtures("gpus")]
two_gpus = pytest.mark.gpu(2)

# Each process says at its exit on which of the machine's GPUs it has a context.
CONTEXTS = """
import atexit, os, torch

def _show_contexts(listed=os.environ.get("CUDA_VISIBLE_DEVICES")):
    now = os.environ.get("CUDA_VISIBLE_DEVICES")
    first = 0 if now == listed else listed.split(",").index(now) if listed else int(now)
    used = [first + index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
    os.write(1, f"contexts on={','.join(map(str, used))}\\n".encode())

atexit.register(_show_contexts)
"""


# The stand-in's values are garbage, so let them pass for finite and alike.
UNCHECKED = """
import math, os
if "PRETEND_GPUS" in os.environ:
    math.isfinite, math.dist = lambda _: True, lambda *_: 0
"""


def contexts(run):
    return sorted(line["on"] for line in records(run.out, "contexts"))


@two_gpus
def test_training_saves_and_resumes_with_one_context_for_each_rank(quick, tmp_path):
    script = edited_copy(TRAIN, tmp_path, CONTEXTS, UNCHECKED)
    args = [script, SYNTHETIC, "--checkpoint=c", "--micro-batch-size=40", "--workers=1", "--bf16"]
    run = quick.spawn(2, *args).succeeds()
    assert "backend=nccl world_size=2 device=cuda" in run.out and contexts(run) == ["", "0", "1"]
    assert checkpoint(tmp_path / "c")["step"] == 20
    run = quick.torchrun(2, *args, "--resume").succeeds()
    assert "resume step=20" in run.out and contexts(run) == ["0", "1"]


@two_gpus
def test_a_step_waits_for_the_gpu_only_if_the_loss_is_logged(quick, tmp_path):
    forbid = """
    def backward(run, ddp, real=Run.backward):
        loss = real(run, ddp)
        torch.cuda.set_sync_debug_mode("error" if run.step >= 2 else "default")
        if run.step == 15:
            emit("reached", step=run.step)
            float(loss)

    Run.backward = backward
    """
    script = edited_copy(TRAIN, tmp_path, forbid)
    for run in quick.ranks(2, script, SYNTHETIC, "--micro-batch-size=50"):
        assert "reached step=15" in run.fails("float(loss)", "synchronizing CUDA operation").out


@two_gpus
def test_training_moves_pins_and_broadcasts_whatever_a_task_holds(quick, tmp_path):
    task = """
    class Graph:
        def __init__(self, samples):
            self.x = torch.stack(samples)

        def to(self, device, non_blocking=False):
            assert non_blocking
            self.x = self.x.to(device, non_blocking=True)
            return self

    def load_datasets(args):
        return [[torch.tensor([[value]]) for value in (-5.0, -1.0, 2.0, 4.0)]] * 2

    def collate(batch):
        packed = nn.utils.rnn.pack_sequence(batch)
        return {"graph": Graph(batch), "packed": packed, "expanded": batch[0].expand(4, 1), "skip": batch[0].item() < 0}

    def build_model():
        (model := nn.Linear(1, 1)).register_buffer("transposed", torch.rand(3, 5).T)
        return model

    def compute_metrics(model, batch):
        if batch["skip"]:  # as it is for each rank's first test batch
            return {"loss": torch.empty(0)}
        return {"loss": model(batch["graph"].x) + model(batch["packed"].data) + model(batch["expanded"])}
    """
    runs = quick.ranks(2, edited_copy(TRAIN, tmp_path, UNCHECKED, task), "--batch-size=4", "--micro-batch-size=1")
    assert "test_loss" in [run.succeeds() for run in runs][0].done  # noqa: RUF015


@two_gpus
def test_the_gan_trains_on_each_ranks_own_gpu(quick, tmp_path):
    program = CONTEXTS + UNCHECKED + (ROOT / "tests/recipes/gan.py").read_text()
    runs = quick.program(program, SYNTHETIC, "--batch-size=640", "--checkpoint=c", ranks=2)
    assert [contexts(run.succeeds()) for run in runs] == [["0"], ["1"]]
    assert checkpoint(tmp_path / "c")["extras"]["others"].keys() == {"d_optimizer", "ema"}


@pytest.mark.parametrize("where", ["on the GPU", "in garbage that a worker collects"])
def test_neither_a_data_set_on_the_gpu_nor_pinned_garbage_ends_a_run(quick, tmp_path, where):
    on_the_gpu = "def load_datasets(args):\n    return [[(torch.ones(1, 28, 28).cuda(), 0)] * 128] * 2"
    garbage = """
    def build_model(build=build_model):
        gc.disable()
        (cycle := [torch.ones(9).pin_memory()]).append(cycle)
        cycle[0].to("cuda", non_blocking=True)
        return build()

    def collate(batch):
        get_worker_info() and gc.collect()
        return batch
    """
    edit, workers = (on_the_gpu, 0) if where == "on the GPU" else (garbage, 1)
    (run,) = quick.ranks(1, edited_copy(TRAIN, tmp_path, UNCHECKED, edit), SYNTHETIC, f"--workers={workers}")
    assert "test_loss" in run.succeeds().done


@two_gpus
def test_the_gpu_follows_the_local_rank_and_more_ranks_than_gpus_are_refused(quick, tmp_path):
    (run,) = quick.ranks(1, edited_copy(TRAIN, tmp_path, CONTEXTS, UNCHECKED), SYNTHETIC, env={"LOCAL_RANK": 1})
    assert contexts(run.succeeds()) == ["1"]
    gpus = torch.cuda.device_count() or 2
    quick.spawn(gpus + 1, TRAIN, SYNTHETIC).refuses(f"{gpus + 1} ranks", f"at most {gpus}")


def with_contexts(name, folder, changes=None):
    path = readme_program(name, folder, changes)
    path.write_text(CONTEXTS + path.read_text())
    return path


def one_each():
    """The contexts of a program that spawns a process for each GPU."""
    return sorted(["", *map(str, range(torch.cuda.device_count() or 2))])


@two_gpus
def test_minimal_training(quick, tmp_path):
    write_mnist(tmp_path)
    run = quick.python(with_contexts("minimal training", tmp_path)).succeeds()
    assert "test_accuracy=" in run.out and contexts(run) == one_each()
    assert "device_id" not in run.err and "Guessing device" not in run.err  # as torch warns of an unbound barrier
    assert "1.weight" in checkpoint(tmp_path / "model.pt")


@two_gpus
def test_minimal_inference(quick, tmp_path):
    assert contexts(quick.python(with_contexts("minimal inference", tmp_path)).succeeds()) == one_each()
    assert [torch.load(path).is_cpu for path in tmp_path.glob("outputs/*")] == [True] * 100


NO_PIN = {
    'if "CUDA_VISIBLE_DEVICES" not in os.environ:': "if torch.cuda.set_device(local_rank):",
    "elif visible :=": "elif visible := False and",
}


@two_gpus
@pytest.mark.parametrize("pinned", [True, False], ids=["as it is", "control"])
def test_minimal_compiling_hits_the_cache_only_with_the_pin(launch, tmp_path, cold, pinned):
    program = with_contexts("minimal compiling", tmp_path, COUNT_HITS | ({} if pinned else NO_PIN))
    one_folder = {} if pinned else {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache"}  # even that doesn't help
    runs = launch.ranks(2, program, env=cold | one_folder | {"TORCH_LOGS": "+torch._inductor.codecache"})
    leader, follower = [run.succeeds() for run in runs]
    assert records(follower.out, "cache") == [{"hits": "2", "misses": "0"} if pinned else {"hits": "0", "misses": "2"}]
    assert ("fx graph cache miss" in follower.err) != pinned and contexts(leader) + contexts(follower) == ["0", "1"]
