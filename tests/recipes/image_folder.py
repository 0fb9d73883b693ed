"""Fine-tune a ResNet's last layer on photos/train/CLASS/*, and test it on photos/test/CLASS/*.

python image_folder.py --epochs 10 --lr 0.001 --batch-size 16 --checkpoint run.pt

The checkpoint holds the names of the classes, for label_photos.py.
"""

from argparse import Namespace
from pathlib import Path

from PIL import Image, ImageOps
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchvision import datasets, models

import ddp_mnist
from ddp_mnist import FLAGS, Run, Stop, build_optimizer, lr_factor

CLASSES = sorted(path.name for path in Path("photos/train").iterdir() if path.is_dir())
prepare = models.ResNet18_Weights.DEFAULT.transforms()

FLAGS.add_argument("--weights", default="DEFAULT", help="torchvision's; '' for none")


def read_photo(path: Path | str) -> Image.Image:
    """Upright: a phone stores its pixels as the sensor lay, with a note to turn them."""
    return ImageOps.exif_transpose(Image.open(path)).convert("RGB")


class Folder(datasets.ImageFolder):
    def find_classes(self, folder: str) -> tuple[list[str], dict[str, int]]:
        """ImageFolder would renumber a split that lacks a class."""
        present, _ = super().find_classes(folder)
        return CLASSES, {name: CLASSES.index(name) for name in present}


def load_datasets(args: Namespace) -> tuple[Folder, Folder]:
    if args.weights:  # ranks take turns in here, so only one downloads
        models.ResNet18_Weights[args.weights].get_state_dict()
    train, test = (Folder(f"photos/{x}", prepare, loader=read_photo) for x in ("train", "test"))
    return train, test


def build_model(args: Namespace | None = None, classes: list[str] = CLASSES) -> nn.Module:
    model = models.resnet18(weights=args.weights if args and args.weights else None)
    model.requires_grad_(False).eval()  # frozen, with BatchNorm's statistics
    model.fc = nn.Linear(512, len(classes))
    return model


def fit(run: Run) -> None:
    optimizer = build_optimizer(run.model, run.args)
    run.resume(optimizer)
    if (saved := run.state.setdefault("classes", CLASSES)) != CLASSES:
        advice = "Put the folders back, or give another --checkpoint."
        raise Stop(f"the checkpoint's classes are {saved}, but now they are {CLASSES}. {advice}")
    if run.args.compile:
        run.model_with_loss.compile()
    ddp = DistributedDataParallel(run.model_with_loss, gradient_as_bucket_view=True)

    for epoch in run.epochs():
        for step in run.steps(epoch):
            run.backward(ddp)
            optimizer.param_groups[0]["lr"] = run.args.lr * lr_factor(step, run.total)
            optimizer.step()
        run.test(epoch)


if __name__ == "__main__":
    ddp_mnist.main(load_datasets=load_datasets, build_model=build_model, fit=fit)
