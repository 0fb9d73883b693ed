"""Train a small language model on the lines of text.txt, with padding and an exact loss per token.

python language_model.py --batch-size 32 --micro-batch-size 8 --checkpoint run.pt
"""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ddp_mnist


def load_datasets(args: Namespace) -> list[Any]:
    lines = Path("text.txt").read_text(encoding="utf-8-sig").splitlines()
    samples = [torch.tensor([0, *line.encode()[:255]]) for line in lines if line]  # of bytes
    return torch.utils.data.random_split(samples, [0.9, 0.1])  # type: ignore[arg-type]


def collate(batch: list[Tensor]) -> dict[str, Tensor]:
    padded = nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-100)
    return {"tokens": padded[:, :-1].clamp(min=0), "labels": padded[:, 1:]}


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, 64)
        self.gru = nn.GRU(64, 64, batch_first=True)
        self.head = nn.Linear(64, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        states, _ = self.gru(self.embed(tokens))
        return self.head(states)


def compute_metrics(model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    logits = model(batch["tokens"])
    real = batch["labels"] != -100
    return {"loss": F.cross_entropy(logits[real], batch["labels"][real], reduction="none")}


if __name__ == "__main__":
    ddp_mnist.main(
        load_datasets=load_datasets,
        collate=collate,
        build_model=Model,
        compute_metrics=compute_metrics,
    )
