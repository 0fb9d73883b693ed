"""Getting MNIST: from a loopback mirror, from files put there by hand, or not at all."""

import gzip
import hashlib
import http.server
import os
import sys
import threading
import time
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from edited_loops import Ranks
from torchvision.datasets import MNIST
from training import idx_file

import ddp_mnist

NAMES = [name for name, _ in MNIST.resources]
DIGITS = [ddp_mnist.draw_digits(256, 0), ddp_mnist.draw_digits(50, 1)]
ARRAYS = [array for digits in DIGITS for array in (digits.images[:, 0], digits.labels.byte())]
ARCHIVES = {name: gzip.compress(idx_file(array)) for name, array in zip(NAMES, ARRAYS, strict=True)}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Method"] != "HEAD":  # with which torchvision looks for redirects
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
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def raw(tmp_path):
    (folder := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    return folder


def assert_loads(folder):
    loaded = ddp_mnist.load_datasets(Namespace(dataset="auto", data_dir=folder, timeout=30))
    for got, wanted in zip(loaded, DIGITS, strict=True):
        assert torch.equal(got.images, wanted.images) and torch.equal(got.labels, wanted.labels)


def run_demo(*flags, ranks=2, setup=lambda: None):
    def program(mirrors=MNIST.mirrors, resources=MNIST.resources):
        MNIST.mirrors, MNIST.resources = mirrors, resources
        setup()
        ddp_mnist.main()

    return Ranks(program, *flags, ranks=ranks).wait()


@pytest.mark.parametrize("form", ["archives", "unpacked"])
def test_files_put_there_by_hand_work_offline(mirror, raw, tmp_path, form):
    for name, data in ARCHIVES.items():
        (raw / name).write_bytes(data) if form == "archives" else (raw / name[:-3]).write_bytes(gzip.decompress(data))
    assert_loads(tmp_path)
    assert mirror.requests == []


@pytest.mark.parametrize("name", [NAMES[2], NAMES[2][:-3]])
@pytest.mark.parametrize("length", [0, 6, 1000])
def test_a_damaged_file_is_an_error_that_names_it(mirror, raw, tmp_path, name, length):
    assert_loads(tmp_path)
    whole = (raw / name).read_bytes()
    (raw / NAMES[2][:-3]).unlink()
    (raw / name).write_bytes(whole[:length])
    mirror.fault = "missing"
    with pytest.raises(ddp_mnist.Stop, match=f"{raw / name} is damaged"):
        assert_loads(tmp_path)


def test_a_folder_that_cannot_be_written_is_an_error_that_names_it(mirror):
    Path("file").touch()
    run_demo("--data-dir=file").refuses("cannot use file/MNIST/raw")


def test_an_interrupted_download_does_not_poison_the_next_run(mirror, tmp_path):
    mirror.fault = "cut"
    with pytest.raises(ddp_mnist.Stop):
        assert_loads(tmp_path)
    mirror.fault = None
    assert_loads(tmp_path)


@pytest.mark.parametrize("shared", [True, False])
def test_mnist_is_downloaded_once_per_folder(mirror, shared):
    def two_nodes():
        sys.argv.append(f"--data-dir=data{0 if shared else min(int(os.environ['RANK']), 1)}")
        os.environ["LOCAL_RANK"] = "0"  # as with --virtual-local-rank

    done = run_demo(ranks=3, setup=two_nodes).done
    assert (done["dataset"], done["test_samples"]) == ("mnist", "50")
    assert mirror.requests == NAMES * (1 if shared else 2)


def test_auto_falls_back_on_all_ranks_when_one_cannot_get_mnist(mirror, tmp_path):
    assert_loads(tmp_path / "data0")
    mirror.fault = "silent"
    run = run_demo("--data-dir=data{rank}")
    assert (run.done["dataset"], run.done["test_samples"]) == ("synthetic", "1000")
    assert "Training on synthetic digits instead" in run.err


def test_dataset_mnist_never_falls_back(mirror):
    mirror.fault = "missing"
    run_demo("--dataset=mnist").refuses("cannot download MNIST", "404")
