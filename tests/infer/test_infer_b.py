"""b may hold text and other plain values, and a folder of outputs is tied to their values."""

import collections
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn

import multi_gpu_inference as infer

Query = collections.namedtuple("Query", "text limit")


def digest_of(b):
    return infer.digest_of_b(infer.plain_b(b))


def test_the_digests_of_b_are_those_that_released_folders_hold():
    kinds = None, torch.eye(2), np.float64(2), {"x": (torch.ones(1), None), "y": np.arange(2)}, ()
    assert [digest_of(b)[:16] for b in kinds] == [
        "dc937b59892604f5",
        "97ab08040398ad88",
        "2d6cae42706f6fa4",
        "a79cb18fcad9703a",
        "2e38e77b22c314a4",
    ]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_and_strided_tensors_are_hashed_by_value():
    eye, huge = torch.eye(3), torch.sparse_coo_tensor([[0], [0]], [1.0], [10**7] * 2, check_invariants=True)
    unsorted = torch.sparse_coo_tensor([[2, 0, 1], [2, 0, 1]], torch.ones(3), check_invariants=True)
    alike = [
        [eye.to_sparse(), eye.to_sparse_csr(), unsorted],
        [eye.flip(0).to_sparse()],
        [(2 * eye).to_sparse()],
        [huge],
        [torch.ones(1), torch.ones(1, 5)[:, 0], torch.tensor(1.0).expand(1), torch.tensor([-1j]).conj().imag],
        [torch.tensor([1 + 1j, 1 + 2j]), torch.tensor([1 - 1j, 1 - 2j]).conj()],
    ]
    digests = [{digest_of(tensor) for tensor in tensors} for tensors in alike]
    assert [len(found) for found in digests] == [1] * 6 and len(set.union(*digests)) == 6


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_lstm_is_hashed_by_value_and_other_quantised_layers_as_in_released_folders():
    def quantised(layer, value=1, kinds=None):
        for weight in layer.parameters():
            weight.data = value * torch.linspace(-1, 1, weight.numel()).view(weight.shape)
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer), kinds).state_dict()

    first, again, other = (quantised(nn.LSTM(40, 40), value) for value in (1, 1, 2))
    assert infer.digest(first) == infer.digest(again) != infer.digest(other)
    embeddings = {nn.Embedding: torch.ao.quantization.float_qparams_weight_only_qconfig}
    stable = quantised(nn.Linear(4, 4)), quantised(nn.Embedding(4, 4), kinds=embeddings)
    assert [infer.digest(state)[:16] for state in stable] == ["a2396815591a5f08", "b99a57637e324f69"]


def test_values_that_a_model_could_tell_apart_have_different_digests():
    one = torch.ones(1)
    values = ["1", b"1", 1, 1.0, True, 1j, one, None, "None", "", [], (), {}, ["a", "b"], ["b", "a"], ["ab"], ("ab",)]
    values += [[one], [one * 2], {"x": one}, {"x": digest_of(one)}, {"y": one}, "x" * 9999 + "a", "x" * 9999 + "b"]
    assert len(set(map(digest_of, values))) == len(values)
    assert digest_of([np.str_("é"), torch.ones(1)]) == digest_of(["é", one])


@pytest.mark.parametrize(("b", "kind"), [({"a"}, "set"), ({"x": [Fraction(1)]}, "Fraction"), (object(), "object")])
def test_a_b_that_the_manifest_cannot_cover_is_refused(tmp_path, b, kind):
    with pytest.raises(infer.Stop, match=f"cannot share b: a {kind} is no tensor"):
        infer.run([], b, tmp_path)


def test_a_b_whose_memory_is_numpys_too_stays_where_it_is(tmp_path):
    array, viewed = np.ones(9999), torch.ones(9999)
    view = viewed.numpy()  # after share_memory_(), this would point at freed memory
    b = viewed, torch.from_numpy(array)
    infer.run([], b, tmp_path)
    assert [tensor.data_ptr() for tensor in b] == [view.ctypes.data, array.ctypes.data]


class Describes(nn.Module):
    def forward(self, a, b):
        return [f"{b[0].is_shared()} {b}"]


@pytest.mark.filterwarnings("ignore")
def test_shared_and_copied_tensors_arrive_in_their_places_also_in_a_second_run(tmp_path):
    base, z = torch.arange(6.0), torch.tensor([1 + 2j])
    odd = [
        z.conj(),
        z.clone().conj().imag,
        torch.eye(2).to_sparse(),
        torch.quantize_per_tensor(base, 0.5, 0, torch.qint8),
    ]
    b = [base[2:], torch.from_numpy(np.arange(3)), {"x": base[:1], "odd": odd}, base, base, torch.ones(0)]
    for folder in tmp_path / "first", tmp_path / "second":
        infer.run([("x", torch.ones(1))], b, folder, model=Describes(), encode=str.encode, nprocs=1, device="cpu")
        assert (folder / "x.pt").read_text() == f"True {b}"


class Echo(nn.Module):
    def forward(self, a, b):
        described = repr(b)
        b["words"].clear()  # which no later batch must see
        return [described] * len(a)


def test_plain_values_reach_the_model_beside_tensors_and_a_changed_one_is_refused(tmp_path):
    b = {"query": Query("é?", 3), "words": ["a", b"b", 0.5, None, [torch.tensor(7)]], "scale": torch.ones(1)}
    inputs = [(name, torch.ones(1)) for name in "xy"]
    options = {"model": Echo(), "encode": str.encode, "nprocs": 1, "batch_size": 1, "device": "cpu"}
    infer.run(inputs, b, tmp_path, **options)
    assert [(tmp_path / f"{name}.pt").read_text() for name in "xy"] == [repr(b)] * 2
    with pytest.raises(infer.Stop, match="different b"):
        infer.run(inputs, b | {"query": Query("e?", 3)}, tmp_path, **options)


@pytest.mark.slow
def test_a_worker_that_dies_while_starting_fails_the_run_however_long_the_text(launch):
    program = """
    assert __name__ == "__main__", "no worker can import this"
    import torch, multi_gpu_inference as infer
    infer.run([("x", torch.ones(1))], "long " * 100_000, "out", model=torch.nn.Identity(), nprocs=1)
    """
    launch.program(program).fails("a worker failed", within=60)
