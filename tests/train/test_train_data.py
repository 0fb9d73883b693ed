"""Getting MNIST: from a loopback mirror, from files put there by hand, or not at all."""

import gzip
import hashlib
import http.server
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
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
        if self.server.is_down:
            return self.send_error(404)
        data = ARCHIVES[self.path[1:]]
        self.send_response(200)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        with suppress(OSError):
            time.sleep(0.1)  # long enough for ranks that race to overlap
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.is_down = [], False
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"] * 2)
        monkeypatch.setattr(MNIST, "resources", [(name, hashlib.md5(ARCHIVES[name]).hexdigest()) for name in NAMES])
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def run_demo(*flags, ranks=2):
    def program(mirrors=MNIST.mirrors, resources=MNIST.resources):
        MNIST.mirrors, MNIST.resources = mirrors, resources
        ddp_mnist.main()

    return Ranks(program, *flags, ranks=ranks).wait()


def test_mnist_is_downloaded_once_and_a_damaged_file_stops_the_run(mirror):
    done = run_demo(ranks=3).done
    assert (done["dataset"], done["test_samples"]) == ("mnist", "50") and mirror.requests == NAMES
    Path("data/MNIST/raw", NAMES[2][:-3]).write_bytes(b"torn")
    run_demo().refuses("data/MNIST/raw", "damaged")


def test_offline_the_demo_says_that_it_uses_synthetic_digits_unless_told_to_use_mnist(mirror):
    mirror.is_down = True
    run = run_demo()
    assert run.done["dataset"] == "synthetic" and "synthetic" in run.err
    run_demo("--dataset=mnist").refuses("404")
