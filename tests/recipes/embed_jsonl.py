"""Embed the "text" of each line of a JSONL file on every GPU, as one .npy matrix.

pip install transformers
python embed_jsonl.py texts.jsonl vectors.npy
sbatch --nodes=2 run_slurm.sh embed_jsonl.py texts.jsonl vectors.npy    # or under torchrun

Row i belongs to the i-th line that is not blank. It is the mean over that text's tokens, at unit
length, as the default model expects: edit Embedder for one that pools otherwise.

The work is kept in vectors.shards/, in files that are named by a hash of their texts. So --resume
does only the shards that are missing, or whose lines have changed or moved. After a change to the
model or to this file's code, it stops. Delete that folder once you need no resume.
"""

import argparse
import functools
import hashlib
import itertools
import json
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from multi_gpu_inference import Stop, at_least, emit, run

MAX_TOKENS = 256  # the default model's limit; longer texts are cut


def read_texts(path: Path) -> Iterator[str]:
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if text := line.decode("utf-8-sig").strip():
                    yield str.strip(json.loads(text)["text"])  # a TypeError for null or a number
            except (ValueError, LookupError, TypeError) as error:
                advice = 'It must be UTF-8, and like {"text": "..."}.'
                raise Stop(f"cannot read line {number} of {path} ({error!r}). {advice}") from None


def shards(path: Path, size: int, order: list[tuple[str, int]]) -> Iterator[tuple[str, list[str]]]:
    """Each distinct shard, with its name. Notes the names and lengths of all in `order`."""
    texts, seen = read_texts(path), set()
    while shard := list(itertools.islice(texts, size)):
        name = hashlib.sha256(json.dumps(shard).encode()).hexdigest()
        order.append((name, len(shard)))
        if name not in seen:
            seen.add(name)
            yield name, shard


def tokenize(tokenizer: Any, inputs: list[list[str]], batch_size: int) -> list[Any]:
    """Cuts run()'s one shard into padded batches. A resume may change what is named batch_size."""
    (texts,) = inputs
    batches = (texts[first : first + batch_size] for first in range(0, len(texts), batch_size))
    options = {"padding": True, "truncation": True, "max_length": MAX_TOKENS}
    return [tokenizer(batch, return_tensors="pt", **options) for batch in batches]


class Embedder(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(name)

    def forward(self, batches: list[Any]) -> Tensor:
        vectors = []
        for batch in batches:
            states = self.encoder(**batch).last_hidden_state
            vectors.append((states * batch["attention_mask"][..., None]).sum(1))  # without padding
        return F.normalize(torch.cat(vectors).float())[None]  # one row, for the one shard


def join(folder: Path, order: list[tuple[str, int]], target: Path) -> None:
    """One shard at a time, so the matrix need not fit in memory."""
    width = torch.load(folder / f"{order[0][0]}.pt").shape[1]
    shape = sum(length for _, length in order), width
    temporary = folder / f".matrix-{uuid.uuid4().hex}"  # two copies may join at the same time
    matrix = np.lib.format.open_memmap(temporary, "w+", np.float32, shape)
    first = 0
    for name, length in order:
        matrix[first : first + length] = torch.load(folder / f"{name}.pt").numpy()
        first += length
    matrix.flush()
    temporary.replace(target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", type=Path)
    parser.add_argument("matrix", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--shard-size", type=at_least(1), default=4096, help="lines in a shard")
    parser.add_argument("--batch-size", type=at_least(1), default=64, help="lines per model call")
    parser.add_argument("--resume", action="store_true", help="keep the shards that are there")
    parser.add_argument("--force", action="store_true", help="resume although the task has changed")
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    folder = args.matrix.with_suffix(".shards")
    order: list[tuple[str, int]] = []
    inputs = shards(args.texts, args.shard_size, order)
    model = functools.partial(Embedder, args.model)
    collate = functools.partial(tokenize, tokenizer, batch_size=args.batch_size)
    options = {"batch_size": 1, "already_split": False, "resume": args.resume, "force": args.force}
    counts = run(inputs, None, folder, model=model, collate=collate, **options)
    if not order:
        raise Stop(f"{args.texts} has no lines.")
    # Under a launcher, this copy has done only its share. The last to finish finds every shard.
    paths = [folder / f"{name}.pt" for name, _ in order]
    is_complete = all(path.exists() and path.stat().st_size for path in paths)
    if is_complete:
        join(folder, order, args.matrix)
    done = {"shards_written": counts["written"], "shards_skipped": counts["skipped"]}
    emit("done", rows=sum(length for _, length in order), **done, joined=is_complete)


if __name__ == "__main__":
    try:
        main()
    except (Stop, FileNotFoundError) as error:
        sys.exit(f"error: {error}")
