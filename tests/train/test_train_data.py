"""Getting MNIST: from a loopback mirror, from files put there by hand, or not at all."""

import gzip
import hashlib
import http.server
import threading
import time
from argparse import Namespace
from contextlib import suppress

import pytest
import torch
from harness import TRAIN, edited_copy, free_port
from torchvision.datasets import MNIST
from training import idx_file

import ddp_mnist

NAMES = [name for name, _ in MNIST.resources]
DIGITS = [ddp_mnist.draw_digits(256, 0), ddp_mnist.draw_digits(50, 1)]
ARRAYS = [array for digits in DIGITS for array in (digits.images[:, 0], digits.labels.byte())]
ARCHIVES = {name: gzip.compress(idx_file(array)) for name, array in zip(NAMES, ARRAYS, strict=True)}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path[1:])
        data, fault = ARCHIVES[self.path[1:]], self.server.fault
        if fault == "missing":
            return self.send_error(404)
        if fault == "silent":
            return self.server.closing.wait()
        self.send_response(200)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        with suppress(OSError):
            while fault == "trickle" and not self.server.closing.wait(0.1):
                self.wfile.write(b"0")
            time.sleep(0.1)  # long enough for ranks that race to overlap
            self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.fault, server.closing = [], None, threading.Event()
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"] * 2)
        monkeypatch.setattr(MNIST, "resources", [(name, hashlib.md5(ARCHIVES[name]).hexdigest()) for name in NAMES])
        server.edit = f"from torchvision.datasets import MNIST as M; M.mirrors, M.resources = {MNIST.mirrors}, "
        server.edit += str(MNIST.resources)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def raw(tmp_path):
    (folder := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    return folder


def assert_loads(folder, timeout=30):
    loaded = ddp_mnist.load_datasets(Namespace(dataset="mnist", data_dir=folder, timeout=timeout))
    for got, wanted in zip(loaded, DIGITS, strict=True):
        assert torch.equal(got.images, wanted.images) and torch.equal(got.labels, wanted.labels)


@pytest.mark.parametrize("form", ["archives", "unpacked"])
def test_files_put_there_by_hand_work_offline_and_read_only(mirror, raw, tmp_path, form):
    for name, data in ARCHIVES.items():
        (raw / name).write_bytes(data) if form == "archives" else (raw / name[:-3]).write_bytes(gzip.decompress(data))
    raw.chmod(0o555)
    before = raw.stat().st_mtime_ns  # root ignores the mode, so check too that nothing was written
    assert_loads(tmp_path)
    assert mirror.requests == [] and raw.stat().st_mtime_ns == before


def test_torchvision_reads_the_same_images_from_our_download(mirror, tmp_path):
    assert_loads(tmp_path)
    assert torch.equal(MNIST(tmp_path, download=True).data, ARRAYS[0])
    assert mirror.requests == NAMES


@pytest.mark.parametrize("name", [NAMES[0], NAMES[0][:-3]])
@pytest.mark.parametrize("length", [0, 6, 1000])
def test_a_truncated_file_is_named_and_fetched_again(mirror, raw, tmp_path, capsys, name, length):
    (raw / name).write_bytes((ARCHIVES.get(name) or gzip.decompress(ARCHIVES[NAMES[0]]))[:length])
    assert_loads(tmp_path)
    assert f"{raw / name}, which is truncated" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["cut", "missing", "silent", "trickle"])
def test_an_interrupted_download_does_not_poison_the_next_run(mirror, raw, tmp_path, fault):
    mirror.fault = fault
    with pytest.raises(ddp_mnist.Stop, match=f"cannot get {NAMES[0]}.*{raw}"):
        assert_loads(tmp_path, timeout=1)
    assert list(raw.iterdir()) == []
    mirror.fault = None
    assert_loads(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("shared", [True, False])
def test_mnist_is_downloaded_once_per_folder(launch, mirror, tmp_path, shared):
    script = edited_copy(TRAIN, tmp_path, mirror.edit)
    job = {"MASTER_PORT": free_port(), "LOCAL_RANK": 0}  # as with --virtual-local-rank
    ranks = []
    for rank, node in enumerate([0, 1, 1]):
        args = [script, "--device=cpu", f"--data-dir=data{0 if shared else node}"]
        ranks += launch.ranks(3, *args, only=[rank], env=job)
    for run in ranks:
        run.succeeds()
    assert (ranks[0].done["dataset"], ranks[0].done["test_samples"]) == ("mnist", "50")
    assert mirror.requests == NAMES * (1 if shared else 2)


@pytest.mark.slow
def test_auto_falls_back_on_all_ranks_when_one_cannot_get_mnist(launch, mirror, tmp_path):
    assert_loads(tmp_path / "data0")
    mirror.fault = "silent"
    ranks = launch.ranks(2, edited_copy(TRAIN, tmp_path, mirror.edit), "--device=cpu", "--data-dir=data{rank}")
    ranks[0].until(lambda: "start" in ranks[0].out)
    for run in ranks:
        run.succeeds(within=50)
    assert (ranks[0].done["dataset"], ranks[0].done["test_samples"]) == ("synthetic", "1000")
    assert "Training on synthetic digits instead" in ranks[0].err


@pytest.mark.slow
def test_dataset_mnist_never_falls_back(launch, mirror, tmp_path):
    mirror.fault = "missing"
    first, second = launch.ranks(2, edited_copy(TRAIN, tmp_path, mirror.edit), "--device=cpu", "--dataset=mnist")
    first.refuses("cannot get", "404")
    second.refuses()
    assert len(mirror.requests) == 2  # rank 0 tried both mirrors, and rank 1 learnt of it
