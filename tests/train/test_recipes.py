"""The programs in recipes/ do their jobs, with no download."""

import ast
import json
import os
import re
import runpy
import shutil
from functools import partial
from textwrap import dedent
from unittest import mock

import numpy as np
import pytest
import torch
from compiling import NO_NEW_VARIABLES_WHILE_COMPILING
from harness import COMPILE, INFER, ROOT, TRAIN, records
from PIL import Image
from tiny_models import save_tiny
from training import DETERMINISTIC, SYNTHETIC, assert_same_weights, checkpoint

pytestmark = pytest.mark.slow
RECIPES = ROOT / "tests/recipes"


@pytest.fixture(autouse=True)
def beside_the_scripts(tmp_path, outside_any_job):
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")  # on a GPU, transformers would download kernels
    for path in TRAIN, INFER, COMPILE, *RECIPES.glob("*.py"):
        shutil.copy(path, tmp_path)


def test_fine_tune_on_an_image_folder_then_label_new_photos(launch, tmp_path, hardware):
    from torchvision import models

    rng, classes = np.random.default_rng(0), ["ant", "bee", "cat"]
    for channel, name in enumerate(classes):
        paths = [f"photos/train/{name}/{index}.jpg" for index in range(6)] + [f"new/{name}.jpg"]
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
    done = launch.spawn(hardware.up_to(2), "image_folder.py", *args, env={"TORCH_HOME": tmp_path}).succeeds().done
    assert (done["test_samples"], done["test_accuracy"]) == ("2", "1.0000")
    saved = checkpoint(tmp_path / "run.pt")
    assert saved["model"]["bn1.num_batches_tracked"] == 1 and len(saved["optimizer"]["state"]) == 2  # frozen
    launch.python("label_photos.py").succeeds()
    assert [(tmp_path / f"labels/{name}.jpg.txt").read_text() for name in classes] == classes


def test_a_language_model_with_padding_and_micro_batches(launch, tmp_path, hardware):
    (tmp_path / "text.txt").write_text("".join("the quick brown fox jumps"[: i % 26] + "\r\n" for i in range(600)))
    args = ["language_model.py", hardware.flag, "--batch-size=32", "--micro-batch-size=8", "--epochs=4"]
    assert float(launch.torchrun(hardware.up_to(2), *args).succeeds().done["test_loss"]) < 1  # guessing gives 5.5


def test_compiled_training_learns_and_only_rank_0_compiles(launch, compiler, cold, tmp_path, hardware):
    recipe = tmp_path / "compiled_training.py"
    few_kernels = "Sequential(Flatten(), Linear(784, 256), ReLU(), Linear(256, 10))"
    code = recipe.read_text().replace("fit=fit)", f"fit=fit, build_model=lambda: {few_kernels})")
    imports = "import os, sys, threading, torch\nfrom torch.nn import *"
    recipe.write_text(imports + NO_NEW_VARIABLES_WHILE_COMPILING + code)
    runs = launch.ranks(hardware.exactly(2), recipe, hardware.flag, SYNTHETIC, "--compile", "--epochs=10", env=cold)
    first, _ = [run.succeeds() for run in runs]
    assert float(first.done["test_accuracy"]) > 0.9 and set(compiler.runs) == {0}


INTERRUPTIONS = """
def interrupt(place):
    if torch.distributed.get_rank() == 0 and place in SIGNALS and not os.path.exists(place):
        open(place, "w").close()
        os.kill(os.getpid(), signal.Signals[SIGNALS[place]])

def interrupted_steps(run, epoch, real=ddp_mnist.Run.steps):
    for step in real(run, epoch):
        interrupt(f"step{step}")
        yield step

def interrupted_test(run, *args, real=ddp_mnist.Run.test, **kwargs):
    interrupt(f"test{run.step}")
    return real(run, *args, **kwargs)

ddp_mnist.Run.steps, ddp_mnist.Run.test = interrupted_steps, interrupted_test
"""


def interrupted(recipe, folder, **signals):
    """A copy of the recipe, whose rank 0 gets each of these signals once, in the step or in the test at that step."""
    prelude = f"import os, signal, torch, ddp_mnist\nSIGNALS = {signals}{dedent(DETERMINISTIC)}{INTERRUPTIONS}"
    (path := folder / f"interrupted_{recipe}").write_text(prelude + (RECIPES / recipe).read_text())
    return path


def until_done(launch, count, failures, *args):
    """Rank 0's output over all attempts."""
    out = ""
    for _ in range(failures):
        out += (runs := launch.ranks(count, *args))[0].fails().out
        for run in runs:  # as a launcher would: under NCCL, the others may wait for minutes
            run.close()
    return out + [run.succeeds() for run in launch.ranks(count, *args)][0].out  # noqa: RUF015


def test_lora_gives_the_same_curve_and_best_adapter_however_it_is_interrupted(launch, tmp_path, hardware):
    peft = pytest.importorskip("peft")
    base, _ = save_tiny(tmp_path / "tiny", "gpt2")
    (tmp_path / "text.txt").write_text("".join("a b c d e f g h"[: 1 + i % 15] + "\n" for i in range(90)))
    count, args = hardware.up_to(2), [hardware.flag, "--model=tiny", "--lora-rank=3", "--batch-size=8", "--epochs=2"]
    args += ["--test-every=3"]
    whole = until_done(launch, count, 0, "lora.py", *args, "--checkpoint=whole", "--out=first")
    script = interrupted("lora.py", tmp_path, test6="SIGTERM", step14="SIGKILL")
    out = until_done(launch, count, 2, script, *args, "--checkpoint=c", "--checkpoint-every=4")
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


def test_the_classifier_keeps_its_best_model_and_stops_early_however_it_is_interrupted(launch, tmp_path, hardware):
    f1_score = pytest.importorskip("sklearn.metrics").f1_score
    count, args = hardware.up_to(2), [hardware.flag, "--epochs=50"]
    whole = until_done(launch, count, 0, "imbalanced_classifier.py", *args, "--checkpoint=whole", "--best=first")
    scores = records(whole, "score")
    best, last = int(scores[-1]["best_epoch"]), len(scores)
    assert last == best + 3 < 50 and records(whole, "done")[0]["steps"] == str(11 * last)
    assert float(scores[-1]["lr"]) < float(scores[best - 1]["lr"])
    signals = {f"test{11 * best}": "SIGTERM", f"test{11 * (best + 2)}": "SIGKILL"}  # while the scheduler counts
    script = interrupted("imbalanced_classifier.py", tmp_path, **signals)
    assert records(until_done(launch, count, 2, script, *args, "--checkpoint=c"), "score") == scores
    assert_same_weights(tmp_path / "c", tmp_path / "whole")
    assert (tmp_path / "best.pt").read_bytes() == (tmp_path / "first").read_bytes()

    with mock.patch("ddp_mnist.FLAGS"):
        copy = runpy.run_path(RECIPES / "imbalanced_classifier.py")
    (model := copy["build_model"]()).load_state_dict(checkpoint(tmp_path / "best.pt"))
    features, labels, _ = copy["load_datasets"](None)[1].tensors
    expected = f1_score(labels, model(features).argmax(1), average="macro")
    assert max(float(line["macro_f1"]) for line in scores) == pytest.approx(expected)


def test_embedding_a_jsonl_file_redoes_only_the_shard_of_an_edited_line(launch, tmp_path):
    model, tokenizer = save_tiny(tmp_path / "tiny", "bert")
    texts = [" ".join("abcdefgh"[index % 8 :]) + " a" * (index // 8) for index in range(21)]
    texts[20] = "b " * 256 + "c " * 99  # is cut
    texts[10:15] = texts[:5]  # two shards are alike

    def embed(start):
        lines = [json.dumps({"text": text}) + "\r\n" for text in texts]
        (tmp_path / "texts.jsonl").write_text("".join([*lines, "\r\n"]), encoding="utf-8-sig")
        args = ["texts.jsonl", "vectors.npy", "--model=tiny", "--shard-size=5", "--batch-size=3"]
        done = start("embed_jsonl.py", *args)
        ids = [tokenizer(text, return_tensors="pt").input_ids[:, :256] for text in texts]
        alone = [model(tokens).last_hidden_state.mean(1) for tokens in ids]
        expected = torch.nn.functional.normalize(torch.cat(alone)).detach()
        np.testing.assert_allclose(np.load(tmp_path / "vectors.npy"), expected, atol=1e-4)
        return [(line["shards_written"], line["shards_skipped"], line["joined"]) for line in done]

    def two_copies(*command):
        """As under torchrun or run_slurm.sh, if the second is slower."""
        runs = [launch.ranks(2, *command, only=[rank], env={"LOCAL_RANK": 0})[0].succeeds() for rank in (0, 1)]
        return [run.done for run in runs]

    assert embed(two_copies) == [("2", "0", "False"), ("2", "0", "True")]
    texts[7] = "h g f"
    assert embed(lambda *command: [launch.python(*command).succeeds().done]) == [("1", "3", "True")]


def test_reranking_gives_each_pairs_score_and_never_reuses_another_querys(launch, tmp_path):
    model, tokenizer = save_tiny(tmp_path / "tiny", "bert", "AutoModelForSequenceClassification")
    texts = {f"{index}.txt": " ".join("abcdefgh"[index:]) for index in range(7)}
    (tmp_path / "documents").mkdir()
    for name, text in texts.items():
        (tmp_path / "documents" / name).write_text(text + "\r\n", encoding="utf-8-sig")
    run = launch.python("rerank.py", "a b", "documents", "scores", "--model=tiny").succeeds()
    scores = {name: model(**tokenizer("a b", text, return_tensors="pt")).logits.item() for name, text in texts.items()}
    ranking = {line["document"]: float(line["score"]) for line in records(run.out, "score=")}
    assert ranking == pytest.approx(scores, abs=1e-3) and list(ranking) == sorted(scores, key=scores.get)[::-1]
    launch.python("rerank.py", "a c", "documents", "scores", "--model=tiny").refuses("made with different b")


def test_no_recipe_uses_a_private_name_or_patches_a_script():
    for path in RECIPES.glob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        names = [getattr(node, "attr", "") for node in nodes] + [n.name for n in nodes if isinstance(n, ast.alias)]
        assert not [name for name in names if re.match("_[^_]", name) and name != "_exit"], path  # os._exit is public
        assert not re.search(r"vars\(|ddp_mnist\.\w+ =", path.read_text()), path
