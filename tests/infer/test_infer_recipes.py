"""The recipes for inference do their jobs, with no download."""

import json
import re
import shutil
import textwrap
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import INFER, ROOT, TRAIN, Launcher, edited_copy, records
from PIL import Image
from tiny_models import save_tiny

pytestmark = pytest.mark.slow
LIBRARIES = "from transformers import AutoModel, AutoTokenizer, BertModel, GPT2LMHeadModel, pipeline"


@pytest.fixture
def python(tmp_path):
    """Runs a recipe that stands beside the scripts."""
    pytest.importorskip("transformers")
    for path in TRAIN, INFER, *(ROOT / "tests/recipes").glob("*.py"):
        shutil.copy(path, tmp_path)
    # On a GPU, transformers would download kernels.
    offline = "import os; os.environ.update(HF_HUB_OFFLINE='1', USE_HUB_KERNELS='0')"
    with closing(Launcher(tmp_path, preload=f"{offline}\n{LIBRARIES}")) as launcher:
        yield launcher.python


def test_embedding_is_shared_between_copies_and_a_resume_redoes_only_the_shard_of_an_edited_line(python, tmp_path):
    model, tokenizer = save_tiny(tmp_path / "tiny", "bert")
    texts = [" ".join("abcdefgh"[index % 8 :]) + " a" * (index // 8) for index in range(21)]
    texts[20] = "b " * 256 + "c " * 99  # is cut
    texts[10:15] = texts[:5]  # two shards are alike

    def embed(*flags, env=None):
        lines = [json.dumps({"text": text}) + "\r\n" for text in texts]
        Path("texts.jsonl").write_text("".join([*lines, "\r\n"]), encoding="utf-8-sig")
        return python("embed_jsonl.py", "texts.jsonl", "vectors.npy", "--model=tiny", "--shard-size=5", *flags, env=env)

    def shards(run):
        return run.succeeds().done["shards_written"], run.done["shards_skipped"], run.done["joined"]

    assert shards(embed("--batch-size=3", env={"RANK": 0, "WORLD_SIZE": 2})) == ("2", "0", "False")
    assert shards(embed("--batch-size=3", env={"RANK": 1, "WORLD_SIZE": 2})) == ("2", "0", "True")
    texts[7] = "h g f"
    assert shards(embed("--batch-size=2", "--resume")) == ("1", "3", "True")
    alone = [model(tokenizer(text, return_tensors="pt").input_ids[:, :256]).last_hidden_state.mean(1) for text in texts]
    expected = torch.nn.functional.normalize(torch.cat(alone)).detach()
    np.testing.assert_allclose(np.load("vectors.npy"), expected, atol=1e-4)


def test_reranking_gives_each_pairs_score_and_reuses_another_querys_only_by_force(python, tmp_path):
    model, tokenizer = save_tiny(tmp_path / "tiny", "bert", "AutoModelForSequenceClassification")
    texts = {f"{index}.txt": " ".join("abcdefgh"[index:]) for index in range(7)}
    Path("documents").mkdir()
    for name, text in texts.items():
        Path("documents", name).write_text(text + "\r\n", encoding="utf-8-sig")
    args = "documents", "scores", "--model=tiny"
    run = python("rerank.py", "a b", *args).succeeds()
    scores = {name: model(**tokenizer("a b", text, return_tensors="pt")).logits.item() for name, text in texts.items()}
    ranking = {line["document"]: float(line["score"]) for line in records(run.out, "score=")}
    assert ranking == pytest.approx(scores, abs=1e-3) and list(ranking) == sorted(scores, key=scores.get)[::-1]
    python("rerank.py", "a c", *args, "--resume").refuses("different b.")
    assert python("rerank.py", "a c", *args, "--force").succeeds().done["skipped"] == "7"


def test_every_photo_that_image_folder_would_take_is_labelled_with_the_checkpoints_classes(python):
    from torchvision.models import resnet18

    for folder in "new/trip", "photos/train/ant", "photos/train/bee", "photos/train/eel":
        Path(folder).mkdir(parents=True)
    for name in (names := ["x.jpg", "y.JPG", "z.jpeg", "trip/x.png"]):
        Image.new("RGB", (32, 40)).save(f"new/{name}")
    model = resnet18(num_classes=2)
    model.fc.bias.data[1] = 1e6
    torch.save({"model": model.state_dict(), "extras": {"state": {"classes": ["cat", "dog"]}}}, "run.pt")
    assert python("label_photos.py", env={"RANK": 0, "WORLD_SIZE": 2}).succeeds().done["written"] == "2"
    assert python("label_photos.py", "--resume").succeeds().done["written"] == "2"
    assert [Path(f"labels/{name}.txt").read_text() for name in names] == ["dog"] * 4


def test_the_docstring_of_jsonl_rows_samples_from_a_language_model(python, tmp_path):
    save_tiny(tmp_path / "tiny", "gpt2")
    example = re.search(r"(?s)    def build_model.*?rows\]\n", Path("jsonl_rows.py").read_text())[0]
    job = edited_copy(
        Path("jsonl_rows.py"), tmp_path, textwrap.dedent(example).replace("distilbert/distilgpt2", "tiny")
    )
    Path("in.jsonl").write_text('{"prompt": "a b"}\n' * 12)
    python(job, "in.jsonl", "out.jsonl", "--batch-size=2").succeeds()
    assert len(set(Path("out.jsonl").read_text().splitlines())) > 6
