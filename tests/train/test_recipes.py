"""The training programs in recipes/ do their jobs, with no download."""

import os
import runpy
import shutil
from argparse import Namespace
from functools import partial
from signal import SIGKILL, SIGTERM
from unittest import mock

import numpy as np
import pytest
import torch
from edited_loops import Ranks
from harness import INFER, ROOT, TRAIN, records
from PIL import Image
from tiny_models import save_tiny
from training import SYNTHETIC, assert_same_weights, checkpoint

import ddp_mnist

pytestmark = pytest.mark.slow
RECIPES = ROOT / "tests/recipes"


@pytest.fixture(autouse=True)
def beside_the_scripts(tmp_path, outside_any_job):
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")  # on a GPU, transformers would download kernels
    for path in TRAIN, INFER, *RECIPES.glob("*.py"):
        shutil.copy(path, tmp_path)


def test_fine_tune_on_an_image_folder_then_label_new_photos(quick, tmp_path, hardware):
    from torchvision import models

    rng, classes = np.random.default_rng(0), ["ant", "bee", "cat"]
    for channel, name in enumerate(classes):
        paths = [f"photos/train/{name}/{index}.jpg" for index in range(6)] + [f"new/{name}.JPEG"]
        for path in paths + [f"photos/test/{name}/0.jpg"] * (name != "ant"):  # the test set lacks the first class
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            pixels = rng.integers(30, size=(32, 40, 3)) + 200 * np.eye(3)[channel]
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / path)
    torch.manual_seed(0)
    backbone = models.resnet18(norm_layer=partial(torch.nn.BatchNorm2d, momentum=1))
    weights = models.ResNet18_Weights.DEFAULT
    backbone(torch.stack([weights.transforms()(Image.open(path)) for path in tmp_path.glob("new/*")]))
    # With fitting statistics, it stands in for the pretrained weights, where their download would be.
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(backbone.state_dict(), tmp_path / "hub/checkpoints" / os.path.basename(weights.url))
    args = [hardware.flag, "--epochs=10", "--lr=0.01", "--batch-size=16", "--checkpoint=run.pt"]
    done = quick.spawn(hardware.up_to(2), "image_folder.py", *args, env={"TORCH_HOME": tmp_path}).succeeds().done
    assert (done["test_samples"], done["test_accuracy"]) == ("2", "1.0000")
    saved = checkpoint(tmp_path / "run.pt")
    assert saved["model"]["bn1.num_batches_tracked"] == 1 and len(saved["optimizer"]["state"]) == 2  # frozen
    assert saved["extras"]["state"] == {"classes": classes}

    (tmp_path / "photos/train/ant").rename(tmp_path / "photos/train/zebra")  # which renumbers the classes
    quick.python("label_photos.py").succeeds()
    assert [(tmp_path / f"labels/{name}.JPEG.txt").read_text() for name in classes] == classes
    os.environ["TORCH_HOME"] = str(tmp_path)
    run_recipe("image_folder.py", *args, "--force", ranks=1).refuses("classes are ['ant', 'bee', 'cat']")


def test_training_reads_a_phones_photo_upright(quick, tmp_path):
    (tmp_path / "photos/train/ant").mkdir(parents=True)
    (exif := Image.Exif())[0x0112] = 6  # lying on its side
    Image.new("RGB", (40, 20)).save("photos/train/ant/0.JPG", exif=exif)
    shutil.copytree("photos/train", "photos/test")
    code = "import image_folder as f; sets = f.load_datasets(f.Namespace(weights=''))"
    run = quick.python("-c", code + "; print([x.loader(x.samples[0][0]).size for x in sets])")
    assert run.succeeds().out == "[(20, 40), (20, 40)]\n"


def test_a_language_model_with_padding_and_micro_batches(quick, tmp_path, hardware):
    (tmp_path / "text.txt").write_text("".join("the quick brown fox jumps"[: i % 26] + "\r\n" for i in range(600)))
    args = ["language_model.py", hardware.flag, "--batch-size=32", "--micro-batch-size=8", "--epochs=2"]
    assert float(quick.spawn(hardware.up_to(2), *args).succeeds().done["test_loss"]) < 1  # guessing gives 5.5


def run_recipe(name, *flags, ranks=2, stop_at=(None, None, None)):
    """Rank 0 gets the signal of stop_at=(place, step, signal) in that "step", or in the "test" at that step."""

    def reach(place, step):
        if (place, step) == stop_at[:2] and torch.distributed.get_rank() == 0:
            os.kill(os.getpid(), stop_at[2])

    def program():
        def steps(run, epoch, real=ddp_mnist.Run.steps):
            for step in real(run, epoch):
                reach("step", step)
                yield step

        def test(run, *args, real=ddp_mnist.Run.test, **kwargs):
            reach("test", run.step)
            return real(run, *args, **kwargs)

        ddp_mnist.Run.steps, ddp_mnist.Run.test = steps, test
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        runpy.run_path(name, run_name="__main__")

    return Ranks(program, *flags, "--resume", ranks=ranks).wait()


def until_done(name, *flags, stops=(), **options):
    """Rank 0's output over all attempts."""
    out = "".join(run_recipe(name, *flags, stop_at=stop, **options).fails().out for stop in stops)
    last = run_recipe(name, *flags, **options)
    assert last.done
    return out + last.out


def test_lora_gives_the_same_curve_and_best_adapter_however_it_is_interrupted(tmp_path, hardware):
    peft = pytest.importorskip("peft")
    base, _ = save_tiny(tmp_path / "tiny", "gpt2")
    (tmp_path / "text.txt").write_text("".join("a b c d e f g h"[: 1 + i % 15] + "\n" for i in range(90)))
    count, args = hardware.up_to(2), [hardware.flag, "--model=tiny", "--lora-rank=3", "--batch-size=8", "--epochs=2"]
    args += ["--test-every=3"]
    whole = until_done("lora.py", *args, "--checkpoint=whole", "--out=first", ranks=count)
    stops = [("test", 6, SIGTERM), ("step", 14, SIGKILL)]
    out = until_done("lora.py", *args, "--checkpoint=c", "--checkpoint-every=4", stops=stops, ranks=count)
    assert [line["step"] for line in records(out, "resume")] == ["6", "12"]
    assert_same_weights(tmp_path / "c", tmp_path / "whole")
    for name in "loss.csv", "adapter_model.safetensors":
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "adapter" / name).read_bytes()
    steps, losses = np.loadtxt(tmp_path / "adapter/loss.csv", delimiter=",", skiprows=1).T
    assert steps.tolist() == list(range(1, 21)) and losses[-5:].mean() < losses[:5].mean()
    tests = {int(line["step"]): line for line in records(whole, "epoch=")}
    assert list(tests) == [3, 6, 9, 10, 12, 15, 18, 20]
    assert losses[:10].mean() == pytest.approx(float(tests[10]["loss"]), rel=0.05)
    best = min(tests, key=lambda step: float(tests[step]["test_loss"]))
    assert records(out, "best")[-1]["step"] == str(best) == "20"
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", torch_device="cpu")
    torch.testing.assert_close(adapted.state_dict(), checkpoint(tmp_path / "c")["model"])
    assert adapted.peft_config["default"].r == 3
    assert checkpoint(tmp_path / "c")["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0)  # the cosine's end


def test_the_classifier_keeps_its_best_model_and_stops_early_however_it_is_interrupted(tmp_path, hardware):
    f1_score = pytest.importorskip("sklearn.metrics").f1_score
    count, args = hardware.up_to(2), [hardware.flag, "--epochs=50"]
    whole = until_done("imbalanced_classifier.py", *args, "--checkpoint=whole", "--best=first", ranks=count)
    scores = records(whole, "score")
    best, last = int(scores[-1]["best_epoch"]), len(scores)
    assert last == best + 3 < 50 and records(whole, "done")[0]["steps"] == str(11 * last)
    assert float(scores[-1]["lr"]) < float(scores[best - 1]["lr"])
    stops = [("test", 11 * best, SIGTERM), ("test", 11 * (best + 2), SIGKILL)]  # while the scheduler counts
    out = until_done("imbalanced_classifier.py", *args, "--checkpoint=c", stops=stops, ranks=count)
    assert records(out, "score") == scores
    assert_same_weights(tmp_path / "c", tmp_path / "whole")
    assert (tmp_path / "best.pt").read_bytes() == (tmp_path / "first").read_bytes()

    with mock.patch("ddp_mnist.FLAGS"):
        copy = runpy.run_path(RECIPES / "imbalanced_classifier.py")
    (model := copy["build_model"]()).load_state_dict(checkpoint(tmp_path / "best.pt"))
    features, labels, _ = copy["load_datasets"](Namespace(balance=False))[1].tensors
    expected = f1_score(labels, model(features).argmax(1), average="macro")
    assert max(float(line["macro_f1"]) for line in scores) == pytest.approx(expected)


def test_the_balanced_sampler_draws_the_classes_equally_often_and_resumes_exactly_up_to_a_cap():
    pytest.importorskip("sklearn")
    with mock.patch("ddp_mnist.FLAGS"):
        copy = runpy.run_path(RECIPES / "imbalanced_classifier.py")
    args = Namespace(balance=True, seed=0, batch_size=100)
    drawn = [index for shard in copy["shards"](1500, range(30), ddp_mnist.Job(), args) for index in shard]
    assert copy["read_data"]()[1][drawn].bincount().tolist() == pytest.approx([1000] * 3, rel=0.1)

    flags = ["imbalanced_classifier.py", "--balance", "--epochs=3", "--max-steps=15"]
    until_done(*flags, "--checkpoint=whole", ranks=1)
    until_done(*flags, "--checkpoint=c", ranks=1, stops=[("step", 4, SIGTERM)])
    assert run_recipe(*flags, "--checkpoint=c", ranks=1).done["steps"] == "15"
    assert_same_weights("c", "whole")


# Rank 0 has a micro-batch more than the others. With three ranks, the order of a sum matters.
GAN = ["gan.py", SYNTHETIC, "--batch-size=256", "--micro-batch-size=85", "--lr=0.0005"]


def test_the_gan_ends_with_the_same_weights_and_ema_however_it_is_interrupted():
    whole = until_done(*GAN, "--epochs=2", "--checkpoint=whole", "--out=first", ranks=3)
    until_done(*GAN, "--epochs=2", "--checkpoint=c", ranks=3, stops=[("step", step, SIGTERM) for step in (3, 10, 14)])
    assert_same_weights("c", "whole")
    ema, generator = checkpoint("generator.pt"), checkpoint("c")["model"]["generator.2.bias"]
    torch.testing.assert_close(ema, checkpoint("first"), rtol=0, atol=0)
    assert not torch.equal(ema["2.bias"], generator)
    assert float(records(whole, "step=")[0]["d_loss"]) < 1.3  # a discriminator that guesses has 1.39
