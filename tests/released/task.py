"""The tiny jobs that release fea4712 left half done in this folder. They use only what that release has."""

import torch

TRAINING = {"batch_size": 4, "epochs": 2, "lr": 0.01, "seed": 0, "workers": 0, "compile": False, "bf16": False}
SAMPLES = [(torch.tensor([i / 8, i % 3 - 1], dtype=torch.float64), i % 2) for i in range(16)]
INPUTS = [(f"sub/{i}", torch.tensor([i, 1.0])) for i in range(4)]
B = torch.tensor([2.0, 3.0])


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2, dtype=torch.float64)
        self.load_state_dict({"weight": torch.tensor([[1, 2], [3, 4]]), "bias": torch.tensor([0, 1])})

    def forward(self, a, b=1):
        return super().forward(a.double()) * b
