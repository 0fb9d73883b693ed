"""Rank the .txt files of a folder by how well each answers a query, with a cross-encoder.

pip install transformers
python rerank.py "how do tides work?" documents scores

The query is `b`, so the folder of scores is tied to it: --resume scores only new and edited
documents, and another query needs a folder of its own. Documents are UTF-8, and are cut at the
model's limit. The model must give one score for a pair.
"""

import argparse
import functools
import sys
from pathlib import Path

import transformers
from torch import Tensor, nn

from multi_gpu_inference import Stop, at_least, emit, find_job, run


class CrossEncoder(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.scorer = transformers.AutoModelForSequenceClassification.from_pretrained(name)

    def forward(self, texts: list[str], query: str) -> Tensor:
        queries = [query] * len(texts)
        pairs = self.tokenizer(queries, texts, padding=True, truncation=True, return_tensors="pt")
        return self.scorer(**pairs.to(self.scorer.device)).logits


def load(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")


def encode(score: Tensor) -> bytes:
    if not score.isfinite():  # as in fp16: this names the document, and the others go on
        raise ValueError("its score is not finite")
    return str(score.item()).encode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("query")
    parser.add_argument("documents", type=Path)
    parser.add_argument("scores", type=Path)
    parser.add_argument("--model", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--top", type=at_least(1), default=10, help="documents to print")
    parser.add_argument("--resume", action="store_true", help="keep the scores that are there")
    parser.add_argument("--force", action="store_true", help="resume although the task has changed")
    args = parser.parse_args()
    if find_job().world_size > 1:
        raise Stop("a ranking needs all scores. Start one copy: it uses every GPU of its machine.")
    inputs = [(path.name, path) for path in sorted(args.documents.glob("[!.]*.[tT][xX][tT]"))]
    if not inputs:
        raise Stop(f"there are no .txt files in {args.documents}.")
    model = functools.partial(CrossEncoder, args.model)
    options = {"load": load, "collate": list, "encode": encode, "suffix": ".score"}
    options |= {"total": len(inputs), "resume": args.resume, "force": args.force}
    counts = run(inputs, args.query, args.scores, model=model, **options)
    scores = {name: float((args.scores / f"{name}.score").read_text()) for name, _ in inputs}
    for name in sorted(scores, key=scores.__getitem__, reverse=True)[: args.top]:
        emit(score=f"{scores[name]:.4f}", document=name)
    emit("done", **counts)


if __name__ == "__main__":
    try:
        main()
    except Stop as error:
        sys.exit(f"error: {error}")
