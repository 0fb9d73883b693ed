"""How busy one worker keeps its device on JPEGs: busy_device.py FOLDER calibrate|loader|READERS [SECONDS].

With a GPU, the model is a ResNet-50. Without one, the device is simulated: it sleeps for SECONDS a batch.
`calibrate` prints what the device takes for a batch: for the simulated one, as long as one thread takes to decode it.
"""

import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from multi_gpu_inference import emit, run

BATCH = 16
DEVICE = torch.device("cuda" if torch.cuda.device_count() else "cpu")


def load(path: Path) -> Tensor:
    with Image.open(path) as image:
        return torch.from_numpy(np.array(image.resize((224, 224)))).permute(2, 0, 1)


class Model(nn.Module):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds
        if DEVICE.type == "cuda":
            from torchvision.models import resnet50

            self.resnet = resnet50()

    def forward(self, images: Tensor) -> Tensor:
        if DEVICE.type == "cuda":
            return self.resnet(images / 255)
        time.sleep(self.seconds)
        return torch.zeros(len(images), 1000)


class Photos(Dataset):
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[str, Tensor]:
        return self.paths[index].name, load(self.paths[index])


@torch.inference_mode()
def calibrate(paths: list[Path]) -> float:
    model, batch = Model(0).to(DEVICE).eval(), torch.stack([load(path) for path in paths[:BATCH]]).to(DEVICE)
    model(batch).cpu()
    began = time.time()
    for first in range(0, 20 * BATCH, BATCH):
        model(batch).cpu() if DEVICE.type == "cuda" else [load(path) for path in paths[first : first + BATCH]]
    return (time.time() - began) / 20


@torch.inference_mode()
def loader(paths: list[Path], seconds: float) -> float:
    model = Model(seconds).to(DEVICE).eval()
    Path("outputs").mkdir()
    began = time.time()
    for names, images in DataLoader(Photos(paths), BATCH, num_workers=2, pin_memory=DEVICE.type == "cuda"):
        for name, row in zip(names, model(images.to(DEVICE, non_blocking=True)).cpu(), strict=True):
            torch.save(row.clone(), f"outputs/{name}.pt")
    return len(paths) / (time.time() - began)


def ours(paths: list[Path], seconds: float, readers: int) -> float:
    inputs, model = [(path.name, path) for path in paths], partial(Model, seconds)
    counts = run(inputs, None, "outputs", model=model, load=load, nprocs=1, batch_size=BATCH, readers=readers)
    return counts["items_per_s"]


if __name__ == "__main__":
    paths = sorted(Path(sys.argv[1]).iterdir())
    if sys.argv[2] == "calibrate":
        emit("done", seconds=calibrate(paths))
    else:
        seconds = float(sys.argv[3])
        speed = loader(paths, seconds) if sys.argv[2] == "loader" else ours(paths, seconds, int(sys.argv[2]))
        emit("done", items_per_s=speed, busy=speed * seconds / BATCH)
