"""Edits and checks that the training tests share."""

import gzip
import struct

import numpy as np
import torch

import ddp_mnist

SYNTHETIC = "--dataset=synthetic"
ENDLESS = "--epochs=100000"
NO_MIRRORS = "import torchvision; torchvision.datasets.MNIST.mirrors = []"


def at_step(step, rank, action):
    """An edit that runs `action` on one rank before the optimizer's step number `step`, but not in a rerun."""
    return f"""
    def lr_factor(step, total, real=lr_factor):
        if step == {step} and dist.get_rank() == {rank} and not os.path.exists("happened"):
            Path("happened").touch()
            {action}
        return real(step, total)
    """


def seed_as_the_script_does():
    """For the first weights under --seed 0, which no release may change."""
    torch.manual_seed(np.random.SeedSequence([0]).generate_state(1).item())


def checkpoint(path):
    return torch.load(path, weights_only=True, map_location="cpu")


def assert_same_weights(path, other, atol=0):
    torch.testing.assert_close(checkpoint(path)["model"], checkpoint(other)["model"], rtol=0, atol=atol)


def idx_file(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.byte().numpy().tobytes()


def write_mnist(folder, real=None):
    """Fill data/ as a download would, with a real MNIST or else drawn digits, whose test set is returned."""
    (raw := folder / "data/MNIST/raw").mkdir(parents=True)
    if real:
        for path in (real / "MNIST/raw").iterdir():
            (raw / path.stem).write_bytes((gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()))
        return None
    for seed, (split, count) in enumerate({"train": 512, "t10k": 101}.items()):
        digits = ddp_mnist.draw_digits(count, seed)
        (raw / f"{split}-images-idx3-ubyte").write_bytes(idx_file(digits.images[:, 0]))
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(idx_file(digits.labels))
    return digits.images, digits.labels
