"""What multi_gpu_inference.py is measured against: infer_peers.py INPUTS SHARED OUT_DIR.

Alone, it is a plain loop. Under torchrun, Accelerate splits the inputs between the processes.
"""

import itertools
import os
import sys
from pathlib import Path

import torch
from accelerate import PartialState

from multi_gpu_inference import build_model, load_tensor


def main(inputs: Path, shared: Path, out_dir: Path) -> None:
    bytearray(30 << 20)  # as our workers do: glibc then keeps freed memory for reuse
    state = PartialState(cpu=not torch.cuda.is_available())
    assert state.num_processes == int(os.environ.get("WORLD_SIZE", 1))
    paths, model, b = sorted(inputs.iterdir()), build_model().to(state.device), load_tensor(shared).to(state.device)
    out_dir.mkdir(exist_ok=True)
    with state.split_between_processes(paths) as mine, torch.inference_mode():
        for first in range(0, len(mine), 8):
            loaded = [(path, load_tensor(path)) for path in mine[first : first + 8]]
            for _, alike in itertools.groupby(loaded, lambda item: item[1].shape):
                names, tensors = zip(*alike, strict=True)
                for path, row in zip(names, model(torch.stack(tensors).to(state.device), b).cpu(), strict=True):
                    torch.save(row.clone(), out_dir / f"{path.name}.pt")
    state.wait_for_everyone()
    os._exit(0)  # the peer's way of shutting down is not under test


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
