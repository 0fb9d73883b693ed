"""The recipes for inference do their jobs, with no download."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import INFER, ROOT, TRAIN, records
from PIL import Image
from tiny_models import save_tiny

from multi_gpu_inference import Stop

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def beside_the_scripts(tmp_path):
    for path in TRAIN, INFER, *(ROOT / "tests/recipes").glob("*.py"):
        shutil.copy(path, tmp_path)


def as_copy(rank):
    return {"RANK": str(rank), "WORLD_SIZE": "2"}


def test_embedding_a_jsonl_file_redoes_only_the_shard_of_an_edited_line(python, tmp_path):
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

    assert shards(embed("--batch-size=3", env=as_copy(0))) == ("2", "0", "False")
    assert shards(embed("--batch-size=3", env=as_copy(1))) == ("2", "0", "True")
    texts[7] = "h g f"
    assert shards(embed("--batch-size=2")) == ("1", "3", "True")
    alone = [model(tokenizer(text, return_tensors="pt").input_ids[:, :256]).last_hidden_state.mean(1) for text in texts]
    expected = torch.nn.functional.normalize(torch.cat(alone)).detach()
    np.testing.assert_allclose(np.load("vectors.npy"), expected, atol=1e-4)

    Path("embed_jsonl.py").write_text(Path("embed_jsonl.py").read_text().replace("TOKENS = 256", "TOKENS = 99"))
    embed().refuses("different MAX_TOKENS")
    assert shards(embed("--force")) == ("0", "4", "True")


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
    python("rerank.py", "a c", *args).refuses("made with different b.")
    assert python("rerank.py", "a c", *args, "--force").succeeds().done["skipped"] == "7"


def test_using_a_tokenizer_changes_no_setting_but_its_vocabulary_does(go, tmp_path):
    model, tokenizer = save_tiny(tmp_path / "tiny", "bert")
    model.tokenizer = tokenizer
    Path("out").mkdir()
    go([], model)
    Path("out/x.pt").touch()
    tokenizer(["a b", "c"], padding=True, truncation=True, max_length=1)
    go([], model)
    tokenizer.add_tokens("new")
    with pytest.raises(Stop, match=r"different model\.tokenizer"):
        go([], model)


def test_photos_are_labelled_with_the_checkpoints_classes_or_else_with_the_folders(python):
    from torchvision.models import resnet18

    for folder in "new", "photos/train/ant", "photos/train/bee":
        Path(folder).mkdir(parents=True)
    for name in "xy":
        Image.new("RGB", (32, 40)).save(f"new/{name}.jpg")
    model = resnet18(num_classes=2)
    model.fc.bias.data[1] = 1e6
    torch.save({"model": model.state_dict()}, "run.pt")  # as the first releases saved it
    assert python("label_photos.py", env=as_copy(0)).succeeds().done["written"] == "1"

    torch.save({"model": model.state_dict(), "extras": {"state": {"classes": ["cat", "dog"]}}}, "run.pt")
    Path("photos/train/eel").mkdir()
    python("label_photos.py").refuses("different encode")
    python("label_photos.py", "--force").succeeds()
    assert [Path(f"labels/{name}.jpg.txt").read_text() for name in "xy"] == ["bee", "dog"]


@pytest.mark.slurm
def test_under_srun_two_nodes_share_the_embedding_and_the_labels_and_one_ranks(sbatch, tmp_path):
    from torchvision.models import resnet18

    save_tiny(tmp_path / "tiny", "bert", "AutoModelForSequenceClassification")
    for folder in "new", "documents", "photos/train/ant", "photos/train/bee":
        Path(folder).mkdir(parents=True)
    for name in "abcd":
        Image.new("RGB", (32, 40)).save(f"new/{name}.jpg")
        Path(f"documents/{name}.txt").write_text(name)
    Path("texts.jsonl").write_text("".join(json.dumps({"text": name}) + "\n" for name in "abcd"))
    torch.save({"model": resnet18(num_classes=2).state_dict()}, "run.pt")

    def srun(nodes, command):
        return records(sbatch(f"--nodes={nodes}", f"--wrap=srun $PYTHON {command}").ends("COMPLETED").log, "done")

    copies = srun(2, "embed_jsonl.py texts.jsonl vectors.npy --model=tiny --shard-size=1")
    assert [done["shards_written"] for done in copies] == ["2", "2"] and len(np.load("vectors.npy")) == 4
    assert [done["written"] for done in srun(2, "label_photos.py")] == ["2", "2"]
    assert len(list(Path("labels").glob("*.txt"))) == 4
    assert [done["written"] for done in srun(1, "rerank.py a documents scores --model=tiny")] == ["4"]
