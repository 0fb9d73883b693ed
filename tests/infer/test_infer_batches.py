"""Text and other values through collate=, lists as outputs, and models that draw noise."""

import functools
import json
import random
import threading
import time
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import multi_gpu_inference as infer


def tokenize(texts, busy=threading.Lock()):  # noqa: B008
    """Like the fast tokenizers, it fails if two threads use it at once."""
    assert busy.acquire(blocking=False), "already borrowed"
    time.sleep(0.05)
    busy.release()
    tokens = [torch.tensor(list(text.encode("ascii"))) for text in texts]
    return {"tokens": nn.utils.rnn.pad_sequence(tokens, batch_first=True)}


class Embedder(nn.Module):
    def forward(self, a):
        tokens = a["tokens"]
        if tokens.shape[1] > 50:
            raise torch.OutOfMemoryError("too long")
        return {"sum": tokens.sum(1), "batch": torch.full([len(tokens)], len(tokens))}


def test_lines_of_text_fill_their_batches_and_a_bad_one_is_named(tmp_path, capfd, hardware):
    texts = ["word " * (1 + index % 7) for index in range(24)]
    texts[5], texts[13] = "é", "long " * 20
    (tmp_path / "file").write_text(texts[23])
    texts[2] = texts[3] = "file"  # a string that names one is still text
    inputs = enumerate([*texts[:23], tmp_path / "file"])
    options = {"collate": tokenize, "load": Path.read_text, "nprocs": 1, "batch_size": 4, "device": hardware.device}
    with pytest.raises(infer.Stop, match=r"no output: 13, 5$"):
        infer.run(inputs, None, tmp_path / "out", model=Embedder(), **options)
    errors = capfd.readouterr().err
    assert "5 is unsuitable: it cannot be collated (UnicodeEncodeError" in errors and "13 is unsuitable: too" in errors
    assert errors.count("skips load=. Give a Path") == 1
    for index in set(range(24)) - {5, 13}:
        output = torch.load(tmp_path / f"out/{index}.pt")
        assert (output["sum"], output["batch"]) == (sum(texts[index].encode()), 1 if index // 4 in (1, 3) else 4)


class Describe(nn.Module):
    def forward(self, a):
        return [
            f"{value!r} {value.untyped_storage().nbytes()}" if torch.is_tensor(value) else repr(value) for value in a
        ]


def test_values_reach_collate_untouched_and_a_model_may_return_strings(tmp_path, capsys):
    def inputs():
        yield "function", lambda: 0
        yield "view", torch.zeros(1000)[:2]
        yield "bf16", torch.zeros(1000).bfloat16()[:1]
        buffer = []
        for index, value in enumerate(values):
            yield str(index), value
            buffer[:] = [index]
            yield f"reused{index}", buffer

    values = ["no/file", b"bytes", 3, np.arange(2), Fraction(1, 3), {"key": None}, ("x", [1])]
    options = {"collate": list, "encode": str.encode, "suffix": "", "nprocs": 1, "device": "cpu"}
    with pytest.raises(infer.Stop, match=r"no output: function$"):
        infer.run(inputs(), None, tmp_path, model=Describe(), **options)
    assert "cannot use function" in capsys.readouterr().err
    assert (tmp_path / "view").read_text() == "tensor([0., 0.]) 8"
    assert (tmp_path / "bf16").read_text() == "tensor([0.], dtype=torch.bfloat16) 2"
    for index, value in enumerate(values):
        assert [(tmp_path / f"{kind}{index}").read_text() for kind in ("", "reused")] == [repr(value), f"[{index}]"]


def longest_first(letters):
    for of_one in letters:
        of_one.append("!")  # in place, which the second try must not see
    letters.sort(key=len, reverse=True)
    return Texts(map("".join, letters))


class Texts(list):
    def to(self, device):
        """In place, and returning nothing."""
        self.device = device


class Shout(nn.Module):
    def forward(self, a):
        return [f"{text.upper()} on {a.device}" for text in a]


def test_a_collate_that_sorts_gives_each_output_its_own_name_and_one_warning(tmp_path, capfd):
    texts = {str(index): "a" * (index % 5) + "b" for index in range(40)}
    options = {"collate": longest_first, "encode": str.encode, "nprocs": 2, "batch_size": 4, "device": "cpu"}
    infer.run([(name, list(text)) for name, text in texts.items()], None, tmp_path, model=Shout(), **options)
    assert all((tmp_path / f"{name}.pt").read_text() == f"{text.upper()}! on cpu" for name, text in texts.items())
    (warning,) = capfd.readouterr().err.splitlines()
    assert "Keeping the order is faster" in warning


@pytest.mark.parametrize(
    ("values", "edit", "reordered"),
    [
        (["bb", "aaa"], "batch.reverse()", True),
        ([2, 1, 3], "batch.sort()", True),
        (["bb", "too long", "cc"], "batch[1] = batch[1][:3]; batch.sort(key=len, reverse=True)", True),
        (["aa", "bb"], "batch.sort()", False),
        (["aa", "bb"], "batch[:] = [text.upper() for text in batch]", False),
        ([3, 1, 2], "batch[:] = [number + 1 for number in batch]", False),
        (["aa", "bb"], "batch.clear()", False),
        (["hi", "", " ", "a", " a"], "batch[:] = [text.strip() for text in batch]", False),
        ([b"", b" "], "batch[:] = [text.strip() for text in batch]", False),
        (["b", "a"], "batch.sort()", True),
    ],
)
def test_replacing_entries_is_not_reordering(values, edit, reordered):
    exec(edit, {"batch": (batch := list(values))})
    assert infer.is_reordered(values, batch) == reordered


def detector():
    from torchvision.models.detection import FasterRCNN, rpn

    (backbone := nn.Conv2d(3, 4, 8, 8)).out_channels = 4
    anchors = rpn.AnchorGenerator(((16,),), ((1.0,),))
    return FasterRCNN(backbone, 3, min_size=32, max_size=32, rpn_anchor_generator=anchors).double()


def as_json(found):
    return json.dumps({key: value.tolist() for key, value in found.items()}).encode()


@pytest.mark.slow
def test_a_detectors_boxes_for_images_of_several_sizes_are_written_as_json(tmp_path, hardware):
    torch.manual_seed(0)
    model = detector().eval()  # with the weights that seed=0 gives
    images = {str(index): 4 * index * torch.rand(3, 32 + index, 32 + index).double() for index in range(4)}
    options = {"collate": list, "encode": as_json, "suffix": ".json", "nprocs": 1, "device": hardware.device}
    infer.run(images.items(), None, tmp_path, model=detector, **options)
    for name, image in list(images.items())[1:]:  # the first is blank, so its scores are tied
        (expected,) = model([image])
        boxes = json.loads((tmp_path / f"{name}.json").read_text())["boxes"]
        np.testing.assert_allclose(boxes, expected["boxes"].detach(), atol=1e-6)


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        random.seed(0)  # in every worker, as a seed at the top of the user's file is
        np.random.seed(0)
        torch.manual_seed(0)

    def forward(self, a):
        others = torch.tensor([[random.random(), np.random.rand()] for _ in a], dtype=a.dtype)
        return torch.cat([torch.randn_like(a).cpu(), others], 1)

    def __reduce__(self):
        return Sampler, ()


def test_no_two_batches_draw_the_same_noise_and_a_run_can_be_repeated(tmp_path, hardware):
    inputs = [(str(index), torch.zeros(1).double()) for index in range(64)]
    run = functools.partial(infer.run, model=Sampler(), batch_size=4, device=hardware.device)
    run(inputs, None, tmp_path / "two workers", nprocs=2)
    for part in inputs[:32], inputs:
        run(part, None, tmp_path / "resumed", nprocs=1)
    run(inputs, None, tmp_path / "other seed", nprocs=1, seed=1)
    first, resumed, other = (
        torch.stack([torch.load(tmp_path / folder / f"{name}.pt") for name, _ in inputs])
        for folder in ("two workers", "resumed", "other seed")
    )
    assert torch.equal(first, resumed) and len(torch.cat([first, other]).unique()) == 2 * 64 * 3
