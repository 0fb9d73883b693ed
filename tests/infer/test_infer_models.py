"""run(), imported by a user's program, runs the caller's model on any inputs."""

import collections
import importlib.util
import os
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import importing_the_scripts, wait_until
from PIL import Image
from torch import nn

import multi_gpu_inference as infer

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
def test_embedding_photos_writing_masks_and_scoring_text(program, tmp_path, hardware):
    (tmp_path / "photos").mkdir()
    for index in range(7):
        pixels = np.random.default_rng(index).integers(256, size=(40, 40 + index % 2, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"photos/{index}.jpg")
    program(THREE_JOBS, hardware.device).succeeds()
    assert [len(list(tmp_path.glob(f"{folder}/[!.]*"))) for folder in ("vectors", "masks", "scores")] == [7, 7, 9]


SCALE = """
import torch, multi_gpu_inference as infer

class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = torch.tensor(3 if __name__ == "__main__" else 1)  # in no state dict, and still the caller's

    def forward(self, a):
        return a * self.factor

def scripted():
    return torch.jit.script(torch.nn.Sequential(torch.nn.BatchNorm1d(1, eps=3.0)))

def attempt(folder, **options):
    try:
        infer.run([("x", torch.ones(1))], None, folder, nprocs=1, device="cpu", **options)
        print(torch.load(f"{folder}/x.pt").item())
    except infer.Stop as stop:
        print("refused" if "top level of a file" in str(stop) and "a function to build it" in str(stop) else stop)
"""


@pytest.mark.slow
def test_workers_run_the_callers_model_or_the_run_is_refused_with_the_way_out(launch, program):
    main = """
if __name__ == "__main__":
    infer.build_model = Scale
    attempt("replaced")
    attempt("out", model=lambda: Scale())
    attempt("out", model=torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(1, 1)))
    attempt("out", model=scripted)  # other weights, into the folder of the failed tries
    attempt("out", model=scripted)
"""
    assert program(SCALE + main).succeeds().out.split() == ["3.0", "refused", "refused", "0.5", "0.5"]
    notebook = launch.python("-c", SCALE + "attempt('cell', model=Scale())", env=importing_the_scripts())
    assert notebook.succeeds().out == "refused\n" and "Traceback" not in notebook.err


class Counting(nn.Module):
    """Has tied weights, and counts its calls in a buffer."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(1, 1), nn.Linear(1, 1)
        self.second.weight = self.first.weight
        self.register_buffer("calls", torch.tensor([0]))

    def forward(self, a, folder):
        assert self.second.weight is self.first.weight
        self.calls += 1
        Path(folder, f"{os.getpid()}.ready").touch()
        wait_until(lambda: len(list(Path(folder).glob("*.ready"))) == 2, 60)
        return torch.cat([self.calls, torch.tensor([os.getpid()])])[None]


@pytest.mark.parametrize("platform", ["linux", "darwin"])
@pytest.mark.parametrize("as_function", [False, True])
def test_tied_weights_stay_tied_and_a_worker_sees_only_its_own_writes(tmp_path, monkeypatch, platform, as_function):
    monkeypatch.setattr(infer, "sys", types.SimpleNamespace(**vars(sys) | {"platform": platform}))
    inputs, model, by_worker = [(str(i), torch.ones(1)) for i in range(6)], Counting(), {}
    infer.run(
        inputs, str(tmp_path), "out", model=Counting if as_function else model, nprocs=2, batch_size=1, device="cpu"
    )
    for calls, pid in (torch.load(tmp_path / f"out/{i}.pt").tolist() for i in range(6)):
        by_worker.setdefault(pid, []).append(calls)
    assert len(by_worker) == 2 and all(calls == list(range(1, len(calls) + 1)) for calls in by_worker.values())
    assert model.calls == 0


def bert():
    import transformers

    config = transformers.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    return transformers.BertModel(config)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs: pip install transformers")
def test_a_model_from_transformers_is_rebuilt_in_a_worker_and_its_output_is_a_dict(tmp_path):
    ids = torch.tensor([1, 2, 3])
    infer.run([("x", ids)], None, tmp_path, model=bert, nprocs=1, device="cpu")
    torch.manual_seed(0)
    expected = bert().eval()(ids[None])
    torch.testing.assert_close(torch.load(tmp_path / "x.pt"), {key: value[0] for key, value in expected.items()})


class Saliency(nn.Linear):
    """Takes gradients as build_model's docstring says, and has dropout that switches itself on."""

    def __init__(self):
        super().__init__(3, 1)
        self.register_buffer("edges", torch.eye(3).to_sparse())

    def forward(self, a, b):
        with pytest.raises(RuntimeError, match="does not require grad"):
            super().forward(a).sum().backward()
        with torch.inference_mode(False), torch.enable_grad():
            a = a.clone().requires_grad_()
            (gradient,) = torch.autograd.grad(super().forward(a).square().sum(), a)
        noise = nn.functional.dropout(torch.ones(len(a), 99), training=True)
        return (self.edges @ (b["sparse"] @ gradient.T)).T * b["column"], noise


def test_a_model_may_take_gradients_and_hold_sparse_tensors_and_names_may_be_numbers(tmp_path):
    b = {"sparse": 2 * torch.eye(3).to_sparse(), "column": torch.ones(1, 5)[:, 0]}
    torch.manual_seed(0)
    model, rows = Saliency(), torch.rand(2, 3)
    infer.run(zip([0, np.int64(1)], rows, strict=True), b, tmp_path, model=Saliency, nprocs=1, device="cpu")
    for index, row in enumerate(rows):
        gradient, noise = torch.load(tmp_path / f"{index}.pt")
        torch.testing.assert_close(gradient, 4 * (model.weight @ row + model.bias) * model.weight[0])
        assert noise.std() > 0


class MonteCarlo(nn.Sequential):
    def forward(self, a):
        self[0].train()
        return super().forward(a)


def test_dropout_is_never_on_by_accident_nor_off_against_the_callers_wish(go):
    inputs, switched_on = [("x", torch.ones(99))], nn.Sequential(nn.Dropout()).eval()
    switched_on[0].train()
    new_head = nn.Sequential(nn.ReLU()).eval().append(nn.Sequential(nn.Dropout()))
    for model in switched_on, nn.Sequential(switched_on), new_head:
        with pytest.raises(infer.Stop, match=r"dropout '.*0' is on.*model.eval\(\).*switch it on in forward"):
            go(inputs, model)
    go(inputs, nn.Sequential(nn.ReLU().eval(), nn.Dropout()), out_dir="new")
    go(inputs, MonteCarlo(nn.Dropout()).eval(), out_dir="as advised")
    assert torch.load("new/x.pt").std() == 0 < torch.load("as advised/x.pt").std()


class Pipeline:
    def __call__(self, texts):
        return texts


@pytest.mark.parametrize("model", [Pipeline(), Pipeline], ids=["is none", "builds none"])
def test_a_model_that_is_no_module_gets_the_advice_to_wrap_it(tmp_path, model):
    with pytest.raises((TypeError, infer.Stop), match=r"no nn\.Module.*wrap it"):
        infer.run([("x", "a cat")], None, tmp_path, model=model, collate=list, device="cpu")


def truncated(path):
    raise EOFError


Pair = collections.namedtuple("Pair", "value to")


class Tight(nn.Module):
    """Has room for a sum of 8. An input's `to` picks how it runs out."""

    def forward(self, a):
        assert sys.exception() is None  # it would hold on to the failed batch's memory
        if a.value.mul_(2).sum() > 8:  # in place, which a retry must not see
            error = [torch.OutOfMemoryError, MemoryError, None][a.to[0]]
            raise error("no room") if error else torch.empty(2**60, dtype=torch.uint8)
        return a.value


def test_a_batch_that_runs_out_of_memory_is_retried_one_by_one(tmp_path, capfd):
    values = {"x": 3, "huge": 9, "y": 4}
    inputs = [(f"{name}{i}", Pair(*torch.tensor([value, i]))) for i in range(3) for name, value in values.items()]
    with pytest.raises(infer.Stop, match="no output: huge0, huge1, huge2"):
        infer.run(inputs, None, tmp_path, model=Tight(), nprocs=1, batch_size=3, device="cpu")
    assert [torch.load(tmp_path / f"{name}{i}.pt") for name in "xy" for i in range(3)] == [6, 6, 6, 8, 8, 8]
    assert capfd.readouterr().err.count("is unsuitable") == 3


class Returns(nn.Module):
    def __init__(self, output):
        super().__init__()
        self.output = output

    def forward(self, a):
        return self.output


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        (torch.tensor(1), {}, "one row per input"),
        ({"fine": torch.ones(1, 3), "not": torch.ones(3, 1)}, {}, "one row per input"),
        (["one", "too many"], {}, "one row per input"),
        ([torch.ones(1)], {}, "found a list.*a dict or a string for each input, or a tuple"),
        (torch.ones(1), {"encode": str}, "must return bytes, not str"),
    ],
)
def test_an_output_that_is_not_one_inputs_own_is_never_written(tmp_path, output, options, message):
    with pytest.raises(infer.Stop, match=message):
        infer.run([("x", torch.ones(3))], None, tmp_path, model=Returns(output), nprocs=1, device="cpu", **options)
    assert not list(tmp_path.glob("*.pt"))


class Reusing(nn.Module):
    """Overwrites its last output, while encode still has it."""

    buffer = torch.zeros(2)

    def forward(self, a):
        self.buffer.copy_(a)
        if a[0] == 4:
            return [{"rows": value} for value in self.buffer.numpy()[:, None]]
        return [{"rows": [value]} for value in self.buffer] if a[0] % 4 else {"rows": (self.buffer,)}

    @staticmethod
    def encode(output):
        time.sleep(0.2)
        return str(60 // int(output["rows"][0])).encode()


def test_rows_outlive_a_buffer_that_the_model_reuses_and_a_failing_encode_costs_one(tmp_path, capfd):
    inputs = [(str(i), torch.tensor(float(i))) for i in range(8)]
    with pytest.raises(infer.Stop, match=r"no output: 0$"):
        infer.run(inputs, None, tmp_path, model=Reusing(), encode=Reusing.encode, nprocs=1, batch_size=2, device="cpu")
    assert [(tmp_path / f"{i}.pt").read_text() for i in range(1, 8)] == ["60", "30", "20", "15", "12", "10", "8"]
    assert f"cannot encode {tmp_path / '0.pt'}: ZeroDivisionError" in capfd.readouterr().err


class WritesDeep(nn.Module):
    def forward(self, a, b):
        b["x"][1].numpy()[5000] = 2
        return a


def test_a_hidden_write_to_any_tensor_of_b_is_noticed(tmp_path):
    b = {"x": (torch.ones(1), torch.ones(9999))}
    with pytest.raises(infer.Stop, match="wrote to b"):
        infer.run([("x", torch.ones(1))], b, tmp_path, model=WritesDeep(), nprocs=1, device="cpu")
    assert not list(tmp_path.glob("*.pt"))


def thread_of(path):
    time.sleep(0.01)
    return torch.tensor([threading.get_native_id(), torch.is_grad_enabled()])


def test_by_default_one_and_the_same_thread_calls_load(tmp_path):
    inputs = [(str(i), str(i)) for i in range(24)]
    infer.run(inputs, None, tmp_path, model=nn.Identity(), load=thread_of, nprocs=1, device="cpu")
    ((_, with_gradients),) = {tuple(torch.load(tmp_path / f"{i}.pt").tolist()) for i in range(24)}
    assert not with_gradients


class CountsThreads(nn.Module):
    def forward(self, a):
        with ThreadPoolExecutor() as own:
            return torch.tensor([[a, torch.get_num_threads(), own.submit(torch.get_num_threads).result()]])

    @staticmethod
    def load(_):
        return torch.tensor(torch.get_num_threads())


@pytest.mark.parametrize(("readers", "each"), [(1, 6), (3, 2), (9, 1)])
def test_the_readers_divide_the_cores_and_the_model_keeps_them_all(program, readers, each):
    task = f"""
    import os, torch
    from multi_gpu_inference import run
    from test_infer_models import CountsThreads

    os.environ.pop("OMP_NUM_THREADS", None)
    os.sched_getaffinity = lambda _: range(7)
    if __name__ == "__main__":
        options = dict(load=CountsThreads.load, readers={readers}, nprocs=1, batch_size=1, device="cpu")
        run([(index, "x") for index in range(20)], None, "out", model=CountsThreads, **options)
    """
    program(task).succeeds()
    assert [torch.load(f"out/{index}.pt").tolist() for index in range(20)] == [[each, 7, 7]] * 20


def test_a_run_leaves_no_thread_behind(go):
    """One that outlives the program can make Python warn of a leaked semaphore."""
    go([("x", torch.ones(1))], nn.Identity(), out_dir="first")  # tqdm starts one of its own
    before = set(threading.enumerate())
    threading.setprofile(lambda *_: time.sleep(0.01))  # new threads are slow, as on a busy machine
    try:
        go([("x", torch.ones(1))], nn.Identity())
    finally:
        threading.setprofile(None)
    assert set(threading.enumerate()) <= before


class Meeting(nn.Module):
    """Batch n waits until batch n + 1 has been read, and the write of batch n until the model has begun n + 1."""

    events = collections.defaultdict(threading.Event)  # noqa: RUF012
    readers = threading.Barrier(2)

    def forward(self, a):
        batch = int(a[0]) // 2
        self.events["running", batch].set()
        assert batch == 4 or self.events["read", batch + 1].wait(30)
        assert not self.events["read", batch + 2].wait(0.3)  # memory is bounded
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
    options = {"model": Meeting, "load": Meeting.load, "encode": Meeting.encode, "device": hardware.device}
    counts = infer.run(
        [(str(i), str(i)) for i in range(10)], None, tmp_path, nprocs=1, batch_size=2, readers=2, **options
    )
    assert counts["written"] == 10


class Starved(nn.Module):
    """Has to wait for batch 1."""

    read = collections.defaultdict(threading.Event)  # noqa: RUF012

    def forward(self, a):
        if 1 <= (batch := int(a)) <= 3:
            assert self.read[batch + 2].wait(30) and not self.read[batch + 3].wait(0.2)
        return a

    @classmethod
    def load(cls, path):
        time.sleep(path.name == "1")
        cls.read[int(path.name)].set()
        return torch.tensor(int(path.name))


def test_a_model_that_has_had_to_wait_gets_two_batches_read_ahead_and_no_more(go):
    assert go([(i, str(i)) for i in range(8)], Starved, load=Starved.load, batch_size=1)["written"] == 8


def into_one_buffer(path, buffer):
    return buffer.fill_(int(path.name))


def test_with_batches_of_one_load_may_reuse_its_buffer(go):
    load, largest = partial(into_one_buffer, buffer=torch.zeros(1, 4_000_000)), nn.AdaptiveMaxPool1d(1)
    go([(i, str(i)) for i in range(24)], largest, load=load, batch_size=1)
    assert [torch.load(f"out/{i}.pt").item() for i in range(24)] == list(range(24))


def test_an_error_with_no_text_is_named_by_its_class(tmp_path, capfd):
    with pytest.raises(infer.Stop, match="no output: x"):
        infer.run([("x", tmp_path)], None, tmp_path, model=nn.Identity(), load=truncated, nprocs=1, device="cpu")
    assert "cannot read x: EOFError" in capfd.readouterr().err
