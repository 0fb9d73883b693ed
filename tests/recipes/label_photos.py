"""Write a label for each of new/*.jpg into labels/, with the run.pt that image_folder.py saved.

python label_photos.py    # or under srun or torchrun: each copy takes a share
"""

import argparse
import functools
import sys
from pathlib import Path

import torch
from image_folder import CLASSES, build_model, prepare
from torch import Tensor

from multi_gpu_inference import Stop, emit, load_tensor, run


def load(path: Path) -> Tensor:  # workers import this file, so keep these out of main()
    return prepare(load_tensor(path))


def encode(classes: list[str], logits: Tensor) -> bytes:
    return classes[logits.argmax()].encode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--force", action="store_true", help="keep the labels of another model")
    args = parser.parse_args()
    checkpoint = torch.load("run.pt", map_location="cpu")
    # The folders may have changed since the training. Only an old checkpoint lacks their names.
    classes = checkpoint.get("extras", {}).get("state", {}).get("classes", CLASSES)
    model = build_model(classes=classes)
    model.load_state_dict(checkpoint["model"])
    inputs = [(path.name, path) for path in sorted(Path("new").glob("*.jpg"))]
    counts = run(
        inputs,
        None,
        "labels",
        model=model,
        load=load,
        encode=functools.partial(encode, classes),
        suffix=".txt",
        already_split=False,
        force=args.force,
    )
    emit("done", **counts)


if __name__ == "__main__":
    try:
        main()
    except (Stop, FileNotFoundError) as error:
        sys.exit(f"error: {error}")
