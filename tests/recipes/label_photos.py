"""Write a label for each photo in new/ into labels/, with the run.pt that image_folder.py saved.

python label_photos.py    # or under srun or torchrun: each copy takes a share
"""

import argparse
import functools
import sys
from pathlib import Path

import torch
from image_folder import CLASSES, build_model, prepare, read_photo
from torchvision.datasets.folder import is_image_file

from multi_gpu_inference import Stop, emit, run


def load(path: Path) -> torch.Tensor:  # workers import this file, so keep these out of main()
    return prepare(read_photo(path))


def encode(classes: list[str], logits: torch.Tensor) -> bytes:
    return classes[logits.argmax()].encode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--resume", action="store_true", help="keep the labels that are there")
    parser.add_argument("--force", action="store_true", help="resume although the task has changed")
    options = vars(parser.parse_args()) | {"load": load, "suffix": ".txt", "already_split": False}
    checkpoint = torch.load("run.pt", map_location="cpu")
    # The folders may have changed since the training. Only an old checkpoint lacks their names.
    classes = checkpoint.get("extras", {}).get("state", {}).get("classes", CLASSES)
    model = build_model(classes=classes)
    model.load_state_dict(checkpoint["model"])
    names = sorted(str(path.relative_to("new")) for path in Path("new").rglob("[!.]*"))
    if not (inputs := [(name, Path("new", name)) for name in names if is_image_file(name)]):
        raise Stop("there are no photos in new/.")
    name_class = functools.partial(encode, classes)
    emit("done", **run(inputs, None, "labels", model=model, encode=name_class, **options))


if __name__ == "__main__":
    try:
        main()
    except (Stop, FileNotFoundError) as error:
        sys.exit(f"error: {error}")
