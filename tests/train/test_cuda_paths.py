"""The CUDA and NCCL branches. Without real GPUs these run on the stand-in, so they assert no computed value."""

import os
import shutil
import sys

import pytest
import torch
from compiling import COUNT_HITS, NO_PROBES, CountingCompiler
from harness import (
    COMPILE,
    INFER,
    PLAIN_INFERENCE,
    PLAIN_TRAINING,
    ROOT,
    TRAIN,
    edited_copy,
    free_port,
    readme_program,
    records,
)
from training import OWN_FIT, SYNTHETIC, checkpoint, write_mnist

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


def contexts(run):
    return sorted(line["on"] for line in records(run.out, "contexts"))


@pytest.fixture
def compiler(tmp_path):
    return CountingCompiler(tmp_path, ptxas=True)


@two_gpus
def test_training_saves_and_resumes_with_one_context_for_each_rank(launch, tmp_path):
    finite = "math.isfinite = lambda _: True" * ("PRETEND_GPUS" in os.environ)  # there, values are garbage
    script = edited_copy(TRAIN, tmp_path, CONTEXTS, finite)
    args = [script, SYNTHETIC, "--checkpoint=c", "--micro-batch-size=40", "--workers=1", "--bf16"]
    run = launch.spawn(2, *args).succeeds()
    assert "backend=nccl world_size=2 device=cuda" in run.out and contexts(run) == ["", "0", "1"]
    assert checkpoint(tmp_path / "c")["step"] == 20
    run = launch.torchrun(2, *args).succeeds()
    assert "resume step=20" in run.out and contexts(run) == ["0", "1"]


@two_gpus
def test_a_step_waits_for_the_gpu_only_if_the_loss_is_logged(launch, tmp_path):
    forbid = """
    def in_a_step(run, loss):
        torch.cuda.set_sync_debug_mode("error" if run.step >= 2 else "default")
        if run.step == 15:
            emit("reached", step=run.step)
            float(loss)
    """
    script = edited_copy(TRAIN, tmp_path, OWN_FIT, forbid)
    for run in launch.ranks(2, script, SYNTHETIC, "--micro-batch-size=50"):
        assert "reached step=15" in run.fails("float(loss)", "synchronizing CUDA operation").out


@two_gpus
def test_training_moves_pins_and_broadcasts_whatever_a_task_holds(launch, tmp_path):
    task = """
    math.isfinite = lambda _: True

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
    runs = launch.ranks(2, edited_copy(TRAIN, tmp_path, task), "--batch-size=4", "--micro-batch-size=1")
    assert "test_loss" in [run.succeeds() for run in runs][0].done  # noqa: RUF015


@two_gpus
def test_idle_gpus_are_warned_of(launch):
    (run,) = launch.ranks(1, TRAIN, SYNTHETIC, "--batch-size=9999")
    run.refuses("GPUs are visible, and some stay idle")


@two_gpus
def test_inference_gives_each_worker_its_own_gpu_in_every_thread(launch, tmp_path):
    edit = """
    class Product(nn.Module):
        def forward(self, a, b):
            assert a.is_cuda and a.device == b.device
            Path(f"{a.device}.used").touch()
            while len(list(Path().glob("*.used"))) < 2:  # or the quicker worker might take every batch
                time.sleep(0.05)
            return a @ b

    build_model = Product

    def load_tensor(path):
        return torch.ones(4, 4, device="cpu" if path.name == "b" else "cuda")

    def _collate(*args, real=_collate):
        assert (batch := real(*args)).is_pinned()
        return batch
    """
    for index in range(64):
        (tmp_path / f"{index}.png").touch()
    script = edited_copy(INFER, tmp_path, CONTEXTS, edit)
    run = launch.spawn(2, script, "--inputs=.", "--shared=b", "--readers=2", "--batch-size=2").succeeds()
    assert contexts(run) == ["", "0", "1"] and records(run.out, "done")[0]["written"] == "64"
    assert torch.load(tmp_path / "outputs/0.png.pt").is_cpu


@two_gpus
def test_a_callers_model_may_be_on_a_gpu_and_the_devices_error_names_the_input(launch):
    program = """
    import ctypes, os, torch
    from multi_gpu_inference import Stop, run

    class Centred(torch.nn.Linear):
        def __init__(self):
            super().__init__(3, 3, device="cuda:0")
            self.mean, self.sizes = torch.ones(3, device="cuda:0"), torch.ones(1)

        def forward(self, a):
            assert self.mean.device == a.device and self.sizes.is_cpu
            return super().forward(a - self.mean)

    class FailsLate(torch.nn.Module):
        def forward(self, a):
            output = a[:, torch.full([1], 9, device=a.device)]  # out of range, which the next wait reports
            if "PRETEND_GPUS" in os.environ:
                ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "pretend_fail_sync").value = 710
            return output

    def in_a_cycle():  # as a model with hooks often is
        model = Centred()
        vars(model)["itself"] = model
        return model

    def once_the_gpu_is_free():
        assert torch.cuda.memory_reserved(0) == 0
        yield from inputs

    if __name__ == "__main__":
        inputs = [(f"input{index}", torch.ones(3)) for index in range(16)]
        assert run(once_the_gpu_is_free(), None, "b", model=in_a_cycle, nprocs=2, batch_size=1)["written"] == 16
        for folder, model, device in ("a", Centred(), "cuda"), ("c", Centred(), "cpu"):
            assert run(inputs, None, folder, model=model, device=device, nprocs=2, batch_size=1)["written"] == 16
        run(inputs[7:8], None, "d", model=FailsLate(), nprocs=1)
    """
    launch.program(program).fails("device-side assert", "The inputs were: input7")


@pytest.mark.parametrize(("write", "sound_outputs"), [("b.copy_(a[0])", 2), ("b.data.copy_(a[0])", 0)])
def test_a_model_that_writes_to_b_on_the_gpu_fails_the_run(launch, tmp_path, write, sound_outputs):
    program = f"""
    import torch
    from multi_gpu_inference import run

    class Writer(torch.nn.Module):
        def forward(self, a, b):
            if a.cpu()[0] == 2:
                {write}
            return a

    if __name__ == "__main__":
        inputs = [(str(index), torch.full([1], index)) for index in range(4)]
        run(inputs, torch.tensor([0]), "out", model=Writer(), nprocs=1, batch_size=1)
    """
    launch.program(program).fails("wrote to b in place")
    assert len(list(tmp_path.glob("out/*.pt"))) == sound_outputs


@two_gpus
def test_the_gan_trains_on_each_ranks_own_gpu(launch, tmp_path):
    finite = "import math; math.isfinite = lambda _: True\n" * ("PRETEND_GPUS" in os.environ)
    program = CONTEXTS + finite + (ROOT / "tests/recipes/gan.py").read_text()
    runs = launch.program(program, SYNTHETIC, "--batch-size=640", "--checkpoint=c", ranks=2)
    assert [contexts(run.succeeds()) for run in runs] == [["0"], ["1"]]
    assert checkpoint(tmp_path / "c")["extras"]["others"].keys() == {"d_optimizer", "ema"}


@two_gpus
def test_plain_training_saves_and_resumes_on_each_ranks_own_gpu_and_no_step_waits_for_it(launch, tmp_path):
    forbid = """
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def forbid_waits(optimizer, *_):
        step = next(iter(optimizer.state.values()))["step"]
        torch.cuda.set_sync_debug_mode("error" if step % 8 else "default")  # an epoch's end saves and tests

    register_optimizer_step_post_hook(forbid_waits)
    """
    write_mnist(tmp_path)
    script = edited_copy(PLAIN_TRAINING, tmp_path, CONTEXTS, forbid)
    for epochs in 1, 2:
        run = launch.torchrun(2, script, "--batch-size=64", f"--epochs={epochs}", "--workers=1").succeeds()
        assert contexts(run) == ["0", "1"] and checkpoint(tmp_path / "checkpoint.pt")["step"] == 8 * epochs
    assert "resume step=8" in run.out and "device_id" not in run.err


@two_gpus
def test_plain_inference_gives_each_worker_a_gpu_and_the_caller_none(launch, tmp_path):
    program = """
    import torch
    from plain_inference import build_model, predict

    class Placed(torch.nn.Linear):
        def forward(self, a):
            used = [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
            assert len(build_model(a.device)([{}, "rows"])) == 2 and torch.ones(1).cuda().device == a.device
            return {"output": super().forward(a), "used": used}

    def build(device):
        return Placed(3, 3, device=device)

    if __name__ == "__main__":
        results = list(predict(build, torch.ones(3, 3), nprocs=3))
        assert all(result["output"].is_cpu for result in results) and not torch.cuda.is_initialized()
        assert sorted(result["used"] for result in results) == sorted([i % torch.cuda.device_count()] for i in range(3))
    """
    shutil.copy(PLAIN_INFERENCE, tmp_path)
    launch.program(program).succeeds()


# Without the demo's comparison with an eager twin, since that is one of values.
UNCHECKED = "demo = lambda *args, real=demo: real(*args) | {'max_error': 0}"
SMALL = ["--device=cuda", "--num-layers=1"]
# Each rank says which launchers its kernels have.
LAUNCHERS = """
def demo(*args, real=demo):
    report = real(*args)
    kinds = {type(value).__name__ for value in gc.get_objects()}
    return report | {"static": "StaticTritonCompileResult" in kinds, "tritons": "TritonCompileResult" in kinds}
"""


def launchers(run):
    return [(line["source"], line["static"], line["tritons"]) for line in records(run.out, "rank=")]


@two_gpus
def test_a_follower_with_an_empty_cache_at_the_same_path_compiles_nothing_and_keeps_the_static_launcher(
    launch, tmp_path, compiler, unshare
):
    (cache := tmp_path / "cache").mkdir()
    script = edited_copy(COMPILE, tmp_path, UNCHECKED, LAUNCHERS, "private_cache = suppress")
    on_its_own_node = [*unshare, "sh", "-c", 'mount -t tmpfs none cache && exec "$@"', "sh", sys.executable]
    env = compiler.env | NO_PROBES | {"TORCHINDUCTOR_CACHE_DIR": cache, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    runs = [launch.start(*on_its_own_node, script, *SMALL, env=env | {"RANK": i, "LOCAL_RANK": i}) for i in (0, 1)]
    leader, _ = [run.succeeds() for run in runs]
    assert launchers(leader) == [("compiled", "True", "False"), ("rank0", "True", "False")]
    assert set(compiler.runs) == {0} and os.listdir(cache) == []


@two_gpus
def test_followers_and_later_jobs_in_other_folders_run_neither_ptxas_nor_a_c_compiler(launch, tmp_path, compiler):
    script, env = edited_copy(COMPILE, tmp_path, CONTEXTS, UNCHECKED, LAUNCHERS), compiler.env | NO_PROBES
    (tmp_path / "first").mkdir()
    run = launch.torchrun(2, script, *SMALL, "--bundle=bundle", env=env | {"TMPDIR": tmp_path / "first"}).succeeds()
    assert launchers(run) == [("compiled", "False", "True"), ("rank0", "False", "True")]
    assert "backend=nccl" in run.out and contexts(run) == ["0", "1"] and set(compiler.runs) == {0}

    shutil.rmtree(tmp_path / "first")
    (tmp_path / "first").touch()  # so that no one can make the first job's cache folder again
    before = compiler.runs
    run = launch.spawn(2, script, *SMALL, "--bundle=bundle", env=env).succeeds()
    assert [line["source"] for line in records(run.out, "rank=")] == ["bundle", "rank0"]
    assert contexts(run) == ["", "0", "1"] and compiler.runs == before


@two_gpus
def test_a_cuda_query_before_the_pin_is_an_error(launch, tmp_path):
    script = edited_copy(COMPILE, tmp_path, "torch.cuda.is_available()")
    launch.ranks(1, script, "--device=cuda")[0].refuses("the pin came too late")


def with_contexts(name, folder, changes=None):
    path = readme_program(name, folder, changes)
    path.write_text(CONTEXTS + path.read_text())
    return path


def one_each():
    """The contexts of a program that spawns a process for each GPU."""
    return sorted(["", *map(str, range(torch.cuda.device_count() or 2))])


@two_gpus
def test_minimal_training(launch, tmp_path):
    write_mnist(tmp_path)
    run = launch.python(with_contexts("minimal training", tmp_path)).succeeds()
    assert "test_accuracy=" in run.out and contexts(run) == one_each()
    assert "device_id" not in run.err and "Guessing device" not in run.err  # as torch warns of an unbound barrier
    assert "1.weight" in checkpoint(tmp_path / "model.pt")


@two_gpus
def test_minimal_inference(launch, tmp_path):
    assert contexts(launch.python(with_contexts("minimal inference", tmp_path)).succeeds()) == one_each()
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
