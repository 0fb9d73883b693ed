"""The GAN, and the recipes of earlier releases, resume exactly where the order of a sum matters."""

import importlib.util
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
from harness import ROOT, TRAIN, records
from rank_pool import on_three_ranks, run_main, sigterm
from tiny_models import save_tiny
from training import SYNTHETIC, assert_same_weights, checkpoint

import ddp_mnist

pytestmark = pytest.mark.slow
GAN = ROOT / "tests/recipes/gan.py"
RELEASED, RELEASED_LATER = (ROOT / f"tests/released/recipes-{release}" for release in ("f72c489", "cf8390b"))


def run_recipe(path, *flags, stop_at=None):
    """With a ddp_mnist of its own, since a recipe adds flags and replaces functions."""
    spec = importlib.util.spec_from_file_location("ddp_mnist", TRAIN)
    sys.modules["ddp_mnist"] = script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)

    def steps(run, epoch, real=script.Run.steps):
        for step in real(run, epoch):
            sigterm(step == stop_at)
            yield step

    script.Run.steps = steps
    main = script.main if path == TRAIN else lambda: runpy.run_path(str(path), run_name="__main__")
    result = run_main(script, main, *flags)
    assert result.failed == bool(stop_at), result
    return result


def run_whole_and_interrupted(path, *flags, stops, whole=()):
    first = run_recipe(path, *flags, "--checkpoint=whole", *whole)
    for step in stops:
        assert f"stopped by SIGTERM at step {step} " in run_recipe(path, *flags, "--checkpoint=c", stop_at=step).err
    run_recipe(path, *flags, "--checkpoint=c")
    assert_same_weights("c", "whole")
    return first


# Rank 0 has a micro-batch more than the others.
GAN_FLAGS = [SYNTHETIC, "--batch-size=256", "--micro-batch-size=85", "--epochs=2", "--lr=0.0005"]


@on_three_ranks
def test_the_gan_ends_with_the_same_weights_and_ema_however_it_is_interrupted():
    whole = run_whole_and_interrupted(GAN, *GAN_FLAGS, stops=[3, 10, 14], whole=["--out=first"])
    ema, generator = checkpoint("generator.pt"), checkpoint("c")["model"]["generator.2.bias"]
    torch.testing.assert_close(ema, checkpoint("first"), rtol=0, atol=0)
    assert not torch.equal(ema["2.bias"], generator) and whole.err == ""
    assert float(records(whole.out, "step=")[0]["d_loss"]) < 1.3  # a discriminator that guesses has 1.39


@on_three_ranks
def test_the_released_gan_resumes_exactly():
    run_whole_and_interrupted(RELEASED_LATER / "gan.py", *GAN_FLAGS, "--epochs=1", stops=[3])


@on_three_ranks
def test_control_without_its_throwaway_passes_the_gan_does_not_resume_exactly():
    lines = GAN.read_text().splitlines(keepends=True)
    (path := Path(f"gan{torch.distributed.get_rank()}.py")).write_text("".join(x for x in lines if ", first)" not in x))
    with pytest.raises(AssertionError, match="Tensor-likes are not equal"):
        run_whole_and_interrupted(path, *GAN_FLAGS, "--epochs=1", stops=[3])


@on_three_ranks
def test_the_released_compiled_training_gives_the_weights_of_the_script():
    flags = [SYNTHETIC, "--batch-size=510"]
    with torch.compiler.set_stance("force_eager"):  # today's recipe has the test of what is compiled
        run_whole_and_interrupted(RELEASED / "compiled_training.py", *flags, "--compile", stops=[2])
    run_recipe(TRAIN, *flags, "--checkpoint=script")
    assert_same_weights("c", "script")


@pytest.mark.skipif(not importlib.util.find_spec("sklearn"), reason="needs: pip install scikit-learn")
@pytest.mark.parametrize("folder", [RELEASED, RELEASED_LATER], ids=lambda folder: folder.name)
@on_three_ranks
def test_the_released_classifier_keeps_its_best_model_and_stops_early(folder):
    recipe = folder / "imbalanced_classifier.py"
    whole = run_whole_and_interrupted(recipe, "--epochs=50", stops=[15], whole=["--best=first"])
    (done,), last = records(whole.out, "done"), records(whole.out, "score")[-1]
    assert int(done["steps"]) == 11 * (int(last["best_epoch"]) + 3) and int(done["samples_per_s"]) > 0
    assert Path("best.pt").read_bytes() == Path("first").read_bytes() and float(last["best_f1"]) > 0.6


@pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="needs: pip install transformers peft")
@on_three_ranks
def test_the_released_lora_gives_the_same_curve_and_adapter():
    os.environ["HF_HUB_OFFLINE"] = "1"
    with ddp_mnist.together():
        if torch.distributed.get_rank() == 0:
            save_tiny("tiny", "gpt2")
            Path("text.txt").write_text("".join("a b c d e f g h"[: 1 + i % 15] + "\n" for i in range(90)))
    run_whole_and_interrupted(RELEASED / "lora.py", "--model=tiny", "--batch-size=8", stops=[4], whole=["--out=first"])
    for name in "loss.csv", "adapter_model.safetensors":
        assert Path("first", name).read_bytes() == Path("adapter", name).read_bytes()
    assert len(Path("adapter/loss.csv").read_text().splitlines()) == 1 + 10
