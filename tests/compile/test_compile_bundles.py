"""What makes a bundle usable elsewhere (one GPU index on all ranks), and what a rank does with a bad one."""

import hashlib
import os
import pickle

import pytest
import torch

import compile_cache_share as share
from compile_cache_share import Job, own_gpus, pin_gpu


@pytest.fixture
def driver(monkeypatch):
    """A pretend machine with four GPUs. Like CUDA, it reads CUDA_VISIBLE_DEVICES only at the first query."""
    started = []

    def listed():
        return [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",") if gpu not in ("", "-1")]

    def is_available():
        if not started:
            started.append(listed())
            monkeypatch.setattr(torch.cuda, "default_generators", started[0])
        return bool(started[0])

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(listed()))
    monkeypatch.setattr(torch.cuda, "init", is_available)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    return started


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("listed", "physical"),
    [
        (None, ["0", "1"]),
        ("3, 1,0", ["3", "1"]),
        ("GPU-aa,GPU-bb", ["GPU-aa", "GPU-bb"]),
        ("MIG-a,MIG-b", ["MIG-a", "MIG-b"]),
    ],
)
def test_each_rank_gets_a_distinct_gpu_as_index_0(driver, listed, physical, rank):
    if listed:
        os.environ["CUDA_VISIBLE_DEVICES"] = listed
    assert list(own_gpus(pin_gpu(Job("torchrun", 2 + rank, 4, rank, 2)), "cuda")) == [0]
    assert driver == [[physical[rank]]]


@pytest.mark.parametrize("job", [Job("srun", 3, 4, 3, 4, gpus_bound=True), Job("torchrun", 3, 4, 0, 4)])
def test_a_gpu_that_the_launcher_has_bound_is_kept(driver, job):
    os.environ["CUDA_VISIBLE_DEVICES"] = "2"
    assert list(own_gpus(pin_gpu(job), "cuda")) == [0] and driver == [["2"]]


@pytest.mark.parametrize("listed", ["", "-1"])
def test_hidden_gpus_stay_hidden(driver, listed):
    os.environ["CUDA_VISIBLE_DEVICES"] = listed
    assert not any(own_gpus(pin_gpu(Job(local_rank=rank, local_size=2)), "auto") for rank in (0, 1))
    assert driver == [[]]


def test_too_few_gpus_is_an_error(driver):
    with pytest.raises(SystemExit, match="5 ranks on this node but 4 GPU"):
        own_gpus(pin_gpu(Job(local_rank=4, local_size=5)), "auto")


def test_with_no_argument_the_pin_finds_its_rank_and_refuses_too_few_gpus(driver):
    os.environ.update(TORCHELASTIC_RUN_ID="x", RANK="7", WORLD_SIZE="10", LOCAL_RANK="2", LOCAL_WORLD_SIZE="5")
    pin_gpu()
    assert driver == [["2"]]
    os.environ.update(LOCAL_RANK="4", CUDA_VISIBLE_DEVICES="0,1,2,3")
    with pytest.raises(SystemExit, match="5 ranks on this node but 4 GPU"):
        pin_gpu()


def test_with_no_argument_under_mp_spawn_the_pin_does_not_put_every_rank_on_one_gpu(driver, monkeypatch):
    monkeypatch.setattr(share.mp, "parent_process", object)
    with pytest.raises(SystemExit, match=r"cannot tell which rank.*LOCAL_RANK"):
        pin_gpu()


def test_a_pin_that_comes_too_late_is_an_error(driver):
    torch.cuda.is_available()
    with pytest.raises(SystemExit, match="too late: CUDA started with 4 GPUs"):
        pin_gpu(Job())


@pytest.fixture
def cache(tmp_path, group_of_one, monkeypatch):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / "cache")
    monkeypatch.setattr(torch.compiler, "load_cache_artifacts", lambda artifact: "loaded")
    return tmp_path / "cache"


def bundle_of(**changes):
    files = {"ab/kernel.so": b"code"}
    payload = pickle.dumps({"fingerprint": share.fingerprint() | changes, "artifact": b"x", "files": files})
    return share.BUNDLE_MAGIC + hashlib.sha256(payload).digest() + payload


@pytest.mark.parametrize("key", ["format", "torch", "Python", "CPU", "GPU"])
def test_a_foreign_bundle_is_not_installed(cache, capsys, key):
    assert share.install(bundle_of(**{key: "other"}), "bundle") is None
    assert f"made for another {key}" in capsys.readouterr().err and not list(cache.iterdir())


def test_a_bundle_damaged_anywhere_is_not_installed(cache, capsys):
    whole = bundle_of()
    cache.mkdir(exist_ok=True)
    for index in range(len(share.BUNDLE_MAGIC), len(whole), 37):
        for damaged in whole[:index], whole[:index] + bytes([whole[index] ^ 1]) + whole[index + 1 :]:
            assert share.install(damaged, "bundle") is None and "corrupt" in capsys.readouterr().err
    assert not list(cache.iterdir())
    assert share.install(whole, "bundle") == {"ab/kernel.so"} and (cache / "ab/kernel.so").read_bytes() == b"code"


def test_installing_repairs_a_damaged_file_and_leaves_a_sound_one_in_place(cache):
    (cache / "ab").mkdir(parents=True)
    (kernel := cache / "ab/kernel.so").write_bytes(b"co")
    share.install(bundle_of(), "bundle")
    inode = kernel.stat().st_ino
    share.install(bundle_of(), "bundle")
    assert (kernel.read_bytes(), kernel.stat().st_ino) == (b"code", inode)


def test_if_inductors_insides_change_the_result_is_a_warning(cache, monkeypatch, capsys):
    monkeypatch.delattr("torch._dynamo.utils.counters")
    model, report = torch.nn.Linear(2, 2), {}
    monkeypatch.setattr(torch, "compile", lambda model, options: model)  # torch itself still needs the counters
    assert share.compile_shared(model, lambda model: model(torch.ones(2)), report=report) is model
    assert "cannot look into Inductor's cache" in capsys.readouterr().err and report["source"] == "compiled"


def test_a_bundle_that_cannot_be_saved_is_a_warning(tmp_path, capsys):
    (tmp_path / "file").touch()
    share.write_bundle(tmp_path / "file/bundle", b"")
    assert "cannot save the bundle" in capsys.readouterr().err
