"""run(), imported by a user's program, runs the caller's model on any inputs, and no other model."""

import collections
import importlib.util
import os
import sys
import threading
from argparse import Namespace

import numpy as np
import pytest
import torch
from harness import INFER, ROOT
from PIL import Image
from torch import nn

import multi_gpu_inference as infer

CPU = torch.device("cpu")
THREE_JOBS = """
    import functools, io, pathlib, sys
    import numpy as np, torch, torchvision
    from PIL import Image
    from multi_gpu_inference import run

    class Embedder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = torchvision.models.squeezenet1_1(num_classes=5).double()

        def forward(self, a):
            assert a.dtype == torch.uint8 and a.device == next(self.parameters()).device
            return self.net(a.double() / 255)

    class Masker(torch.nn.Module):
        def __init__(self, threshold=0):
            super().__init__()
            self.threshold = threshold

        def forward(self, a):
            return a[..., 0] > self.threshold

    def as_png(mask):
        Image.fromarray(mask.numpy()).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    class Scorer(torch.nn.Embedding):
        def forward(self, a, b):
            assert b["ids"].is_cuda or b["ids"].is_shared()
            text = (super().forward(a["ids"]) * a["mask"][0][..., None]).sum(1)
            return {"score": text @ super().forward(b.pop("ids")).sum(0), "both": (text, a["ids"])}

    if __name__ == "__main__":
        options = {"nprocs": 1, "device": sys.argv[1], "batch_size": 3}
        paths, read = sorted(pathlib.Path("photos").iterdir()), torchvision.io.decode_image
        run([(path.name, path) for path in paths], None, "vectors", model=(model := Embedder()), load=read, **options)
        assert model.training
        for path in paths:
            torch.testing.assert_close(torch.load(f"vectors/{path.name}.pt"), model.eval()(read(path)[None])[0])

        arrays = {path.stem: np.array(Image.open(path))[::-1] for path in paths}
        masker = functools.partial(Masker, threshold=128)
        for written in 7, 0:
            counts = run(arrays.items(), None, "masks", model=masker, encode=as_png, suffix=".png", **options)
            assert counts["written"] == written
        for name, array in arrays.items():
            assert (np.array(Image.open(f"masks/{name}.png")) == (array[..., 0] > 128)).all()

        texts = {str(i): {"ids": np.arange(i, i + 2 + i % 2), "mask": (torch.ones(2 + i % 2),)} for i in range(9)}
        run(texts.items(), {"ids": torch.tensor([1, 2])}, "scores", model=(model := Scorer(20, 4)), **options)
        for name, text in texts.items():
            vector = model.weight[text["ids"]].sum(0)
            expected = {"score": vector @ model.weight[1:3].sum(0), "both": (vector, torch.tensor(text["ids"]))}
            torch.testing.assert_close(torch.load(f"scores/{name}.pt"), expected)
"""


@pytest.mark.slow
def test_embedding_photos_writing_masks_and_scoring_text(launch, tmp_path, hardware):
    (tmp_path / "photos").mkdir()
    for index in range(7):
        pixels = np.random.default_rng(index).integers(256, size=(40, 40 + index % 2, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"photos/{index}.jpg")
    launch.program(THREE_JOBS, hardware.device).succeeds()
    assert [len(list(tmp_path.glob(f"{folder}/[!.]*"))) for folder in ("vectors", "masks", "scores")] == [7, 7, 9]


SCALE = """
import torch, multi_gpu_inference as infer
FACTOR = 1

class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = FACTOR

    def forward(self, a):
        return a * self.factor

def attempt(folder, **options):
    try:
        infer.run([("x", torch.ones(1))], None, folder, nprocs=1, device="cpu", **options)
        print(torch.load(f"{folder}/x.pt").item())
    except infer.Stop as stop:
        print("refused" if "at the top level of a file" in str(stop) else stop)
"""


@pytest.mark.slow
def test_workers_run_the_callers_model_or_the_run_is_refused_with_the_way_out(launch):
    main = """
if __name__ == "__main__":
    infer.build_model = Scale
    attempt("replaced")
    FACTOR = 3
    attempt("out")  # a flag that the workers never see
    attempt("out", model=lambda: Scale())
    attempt("out", model=Scale())  # the way out, into the folder of the failed tries
"""
    assert launch.program(SCALE + main).succeeds().out.split() == ["1.0", "refused", "refused", "3.0"]
    notebook = launch.python("-c", SCALE + "attempt('cell', model=Scale())", env={"PYTHONPATH": ROOT}).succeeds()
    assert notebook.out == "refused\n" and "Traceback" not in notebook.err


SETTING = None


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        self.setting = SETTING


def through_the_queue(monkeypatch, in_main, in_worker, build=Configured):
    monkeypatch.setattr(sys.modules[__name__], "SETTING", in_main)
    message = infer.encode_output(infer._make_task(build, None, None, None, 0, 1))
    monkeypatch.setattr(sys.modules[__name__], "SETTING", in_worker)
    monkeypatch.setattr("faulthandler.dump_traceback_later", lambda *_, **__: None)
    return infer._receive_task(message, 0)[1]


@pytest.mark.parametrize(
    ("in_main", "in_worker"),
    [
        (nn.ReLU(), nn.GELU()),
        (torch.sin, torch.cos),
        (Namespace(sizes=[1, 2]), Namespace(sizes=[2, 1])),
        ({"mode": "max"}, {"mode": "mean"}),
        (np.zeros(2), np.ones(2)),
    ],
)
def test_a_model_that_a_worker_builds_differently_is_refused(monkeypatch, in_main, in_worker):
    with pytest.raises(infer.Stop, match="built another model"):
        through_the_queue(monkeypatch, in_main, in_worker)


def test_tensors_outside_the_state_dict_are_the_callers(monkeypatch):
    assert through_the_queue(monkeypatch, torch.ones(2), torch.zeros(2)).setting.tolist() == [1, 1]


def bert():
    import transformers

    config = transformers.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    return transformers.BertModel(config)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs: pip install transformers")
def test_a_model_from_transformers_is_rebuilt_in_a_worker_and_its_output_is_a_dict(tmp_path):
    ids = torch.tensor([1, 2, 3])
    infer.run([("x", ids)], None, tmp_path, model=bert, nprocs=1, device="cpu")
    expected = infer.seeded_model(0, bert).eval()(ids[None])
    torch.testing.assert_close(torch.load(tmp_path / "x.pt"), {key: value[0] for key, value in expected.items()})


def rows(model, inputs, b=None):
    return dict(infer._infer(model, infer._stack(inputs, CPU), b, CPU))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError, "the allocator's own"])
def test_a_batch_that_runs_out_of_memory_is_retried_one_by_one(capsys, error):
    def model(a):
        assert sys.exception() is None  # it would hold on to the failed batch's memory
        if a.mul_(2).sum() > 8:  # in place, which a retry must not see
            raise error("no room") if callable(error) else torch.empty(2**60, dtype=torch.uint8)
        return a

    inputs = {name: torch.tensor([value]) for name, value in [("x", 3), ("huge", 9), ("y", 4)]}
    assert {name: row.item() for name, row in rows(model, inputs).items()} == {"x": 6, "y": 8}
    assert capsys.readouterr().err.startswith("warning: huge is unsuitable")


@pytest.mark.parametrize(
    "model",
    [lambda a: a[:, 0].squeeze(), lambda a: a.squeeze(), lambda a: {"fine": a, "not": a.T}, list, lambda a: None],
)
def test_an_output_without_one_row_per_input_is_never_written(model):
    with pytest.raises(infer.Stop, match=r"one row per input|found a list"):
        rows(model, {"x": torch.ones(3)})


def test_rows_outlive_a_buffer_that_the_model_reuses():
    buffer = torch.zeros(1, 1)
    first = rows(buffer.copy_, {"x": torch.ones(1)})
    rows(buffer.copy_, {"y": torch.zeros(1)})
    assert first["x"] == 1


def test_a_write_to_any_tensor_of_b_is_noticed():
    with pytest.raises(infer.Stop, match="wrote to b"):
        rows(lambda a, b: a * b["x"][1].add_(1), {"x": torch.ones(1)}, {"x": (torch.ones(1), torch.ones(1))})
    assert infer._digest_of_b({"x": (torch.ones(9999),)}) != infer._digest_of_b(
        {"x": (torch.ones(9999).index_fill(0, torch.tensor(5000), 2),)}
    )


def test_an_encode_that_fails_costs_one_output_and_one_that_gives_text_ends_the_run(tmp_path, capsys):
    infer._write_output(tmp_path / "x", 0, lambda output: bytes(1 // output))
    assert f"cannot encode {tmp_path / 'x'}: ZeroDivisionError" in capsys.readouterr().err
    with pytest.raises(infer.Stop, match="must return bytes, not str"):
        infer._write_output(tmp_path / "x", 0, str)
    assert os.listdir(tmp_path) == []


def test_named_tuples_keep_their_fields():
    pair = collections.namedtuple("pair", "x y")
    assert rows(lambda a: a.x + a.y, {"p": pair(torch.ones(1), torch.ones(1))})["p"] == 2


class Meeting(nn.Module):
    """Batch n waits until batch n + 1 has been read, and the write of batch n until the model has begun n + 1."""

    events = collections.defaultdict(threading.Event)  # noqa: RUF012
    readers = threading.Barrier(min(2, len(os.sched_getaffinity(0))))

    def forward(self, a):
        batch = int(a[0]) // 2
        self.events["running", batch].set()
        assert batch == 4 or self.events["read", batch + 1].wait(30)
        assert not self.events["read", batch + 2].wait(0.05)  # memory is bounded
        return a

    @classmethod
    def load(cls, path):
        cls.readers.wait(30)
        cls.events["read", int(path.name) // 2].set()
        return torch.tensor(int(path.name))

    @classmethod
    def encode(cls, row):
        assert row // 2 == 4 or cls.events["running", int(row) // 2 + 1].wait(30)
        return b"x"


def test_a_worker_reads_ahead_in_several_threads_and_writes_behind(tmp_path, hardware):
    os.environ["OMP_NUM_THREADS"] = "1"  # as torchrun sets it
    options = {"model": Meeting, "load": Meeting.load, "encode": Meeting.encode, "device": hardware.device}
    counts = infer.run([(str(i), str(i)) for i in range(10)], None, tmp_path, nprocs=1, batch_size=2, **options)
    assert counts["written"] == 10


@pytest.mark.gpu
def test_batches_for_a_gpu_are_pinned():
    assert infer._stack({"x": {"ids": torch.ones(2)}}, torch.device("cuda", 0)).stacked["ids"].is_pinned()


@pytest.mark.slow
def test_the_demos_model_says_that_it_needs_a_template(launch, tmp_path):
    np.save(tmp_path / "x.npy", np.eye(9))
    launch.spawn(1, INFER, "--inputs=.").refuses("needs a template", "--shared")
    assert os.listdir(tmp_path / "outputs") == []
