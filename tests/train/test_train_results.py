"""Training gives the right answer, whatever launches it and on however many ranks."""

import os
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compiling import NO_NEW_VARIABLES_WHILE_COMPILING, NO_PROBES
from harness import TRAIN, edited_copy, records
from training import NO_MIRRORS, SYNTHETIC, at_step, checkpoint, seed_as_the_script_does, write_mnist

import ddp_mnist

FLOAT64 = "torch.set_default_dtype(torch.float64)"

RELEASED_KEYS = ["dataset", "world_size", "steps", "test_samples", "test_accuracy", "samples_per_s"]
BATCH = 127  # 20 steps, and no rank count from 2 to 4 divides it


@pytest.fixture(scope="module")
def plain_loop():
    """The same training with no DDP, no loader and torch's own scheduler."""
    torch.set_default_dtype(torch.float64)
    try:
        train_set, test_set = ddp_mnist.load_datasets(Namespace(dataset="synthetic"))
        seed_as_the_script_does()
        model = ddp_mnist.build_model()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, betas=(0.8, 0.95))
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min((done + 1) / 2, (20 - done) / 18, 1))
        losses = []
        for batch in np.random.RandomState([0, 0]).permutation(2560)[: 20 * BATCH].reshape(20, BATCH):
            inputs, labels = map(torch.stack, zip(*(train_set[int(index)] for index in batch), strict=True))
            loss = F.cross_entropy(model(inputs), labels, label_smoothing=0.2)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        correct = sum(int(model(image[None]).argmax() == label) for image, label in test_set)
        return Namespace(weights=model.state_dict(), loss=np.mean(losses), accuracy=correct / 1000)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("launcher", "count"),
    [
        ("torchrun", 2),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("spawn", 3), ("nodes", 4)]),
    ],
)
def test_weights_loss_and_accuracy_are_those_of_a_plain_loop(quick, tmp_path, hardware, plain_loop, launcher, count):
    hardware.exactly(count)
    args = [edited_copy(TRAIN, tmp_path, FLOAT64), SYNTHETIC, hardware.flag, f"--batch-size={BATCH}", "--checkpoint=c"]
    if launcher == "nodes":
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")
        run, other = quick.nodes(2, [args, args], [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[i::2])} for i in (0, 1)])
        assert "=" not in other.succeeds().out  # results come from rank 0 alone
    else:
        run = getattr(quick, launcher)(count, *args)
    run.succeeds()
    name = launcher.replace("nodes", "torchrun")
    assert f"start launcher={name} backend={hardware.backend} world_size={count} " in run.out
    assert set(run.done) == {*RELEASED_KEYS, "test_loss"}
    assert f" device={hardware.device}\n" in run.out and checkpoint(tmp_path / "c")["step"] == 20
    torch.testing.assert_close(checkpoint(tmp_path / "c")["model"], plain_loop.weights, rtol=0, atol=1e-10)
    assert float(records(run.out, "epoch=")[0]["loss"]) == pytest.approx(plain_loop.loss, abs=1e-6)
    assert (run.done["dataset"], run.done["steps"], run.done["test_samples"]) == ("synthetic", "20", "1000")
    assert float(run.done["test_accuracy"]) == plain_loop.accuracy > 0.9
    # cuDNN ignores channels_last in float64, and DDP remarks on the strides.
    assert "\r" not in run.err and "Warning" not in run.err.replace("Warning: Grad strides", "")


@pytest.mark.slow
def test_resuming_at_another_world_size_gives_the_same_weights(quick, tmp_path, hardware, plain_loop):
    args = [SYNTHETIC, hardware.flag, f"--batch-size={BATCH}", "--checkpoint=c", "--checkpoint-every=7"]
    dies = edited_copy(TRAIN, tmp_path, FLOAT64, at_step(9, 0, "os._exit(1)"))
    quick.ranks(hardware.up_to(2), dies, *args)[0].fails()
    quick.close()  # as a launcher would: under NCCL, the other rank may wait for minutes
    assert "resume step=7" in quick.ranks(1, dies, *args, "--resume")[0].succeeds().out
    torch.testing.assert_close(checkpoint(tmp_path / "c")["model"], plain_loop.weights, rtol=0, atol=1e-10)


@pytest.mark.slow
def test_compile_and_bf16_work_under_a_bare_torchrun(quick, tmp_path, hardware):
    if hardware.device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bfloat16")
    probe = """
    def build_model():  # of torch's own layers, which torch.compile(ddp) would leave alone
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))

    def compute_metrics(model, batch, real=compute_metrics):
        assert torch.compiler.is_compiling() == model.training
        assert (model(batch.inputs).dtype == torch.bfloat16) == model.training
        return real(model, batch)
    """
    script = edited_copy(TRAIN, tmp_path, probe, "import sys, threading", NO_NEW_VARIABLES_WHILE_COMPILING)
    args = [SYNTHETIC, hardware.flag, "--compile", "--bf16", "--epochs=5", "--checkpoint=c"]
    env = NO_PROBES | {"TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": 0, "TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache"}
    run = quick.torchrun(hardware.up_to(2), script, *args, env=env).succeeds()
    assert [*tmp_path.glob("cache/**/*.main.so"), *tmp_path.glob("cache/**/*.cubin")]
    assert [start["launcher"] for start in records(run.out, "start")] == ["torchrun"]
    assert float(run.done["test_accuracy"]) > 0.8
    assert list(checkpoint(tmp_path / "c")["model"]) == ["1.weight", "1.bias", "3.weight", "3.bias"]


@pytest.mark.slow
@pytest.mark.skipif("MNIST_DIR" not in os.environ, reason="set MNIST_DIR to a folder that holds MNIST/raw")
def test_default_settings_reach_99_percent_on_mnist(quick, hardware):
    write_mnist(quick.folder, real=Path(os.environ["MNIST_DIR"]))
    run = quick.torchrun(hardware.up_to(2), edited_copy(TRAIN, quick.folder, NO_MIRRORS), hardware.flag).succeeds()
    assert (run.done["dataset"], run.done["steps"], run.done["test_samples"]) == ("mnist", "468", "10000")
    assert float(run.done["test_accuracy"]) >= 0.99


def test_one_sample_per_rank_and_an_empty_test_shard_work(quick, tmp_path, hardware):
    tiny = """
    def load_datasets(args):
        return torch.utils.data.random_split(draw_digits(12, seed=0), [10, 2])

    def build_model():  # a buffer makes DDP's forward a collective
        return nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(784, 10))

    import atexit
    atexit.register(lambda: print("threads:", *(path.read_text() for path in Path("/proc/self/task").glob("*/comm"))))
    """
    script = edited_copy(TRAIN, tmp_path, tiny)
    ranks = [run.succeeds(90) for run in quick.ranks(hardware.exactly(3), script, hardware.flag, "--batch-size=3")]
    (done,) = records(ranks[0].out, "done")
    assert (done["dataset"], done["steps"], done["test_samples"]) == ("Subset", "3", "2")
    # gloo's threads can abort the process if they outlive the interpreter.
    assert not any("gloo" in run.out.split("threads:")[1] for run in ranks)
