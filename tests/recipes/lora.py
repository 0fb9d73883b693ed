"""Fine-tune a model from transformers on the lines of a text file with LoRA, and log the loss.

pip install transformers peft
python lora.py --text text.txt --batch-size 16 --lr 0.001 --checkpoint run.pt

Lines are cut at 255 tokens, and a tenth of them are the test set. The adapter with the lowest test
loss, and loss.csv, go to --out. The checkpoint holds the frozen weights too.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import CosineAnnealingLR

import ddp_mnist
from ddp_mnist import FLAGS, Run, at_least, build_optimizer, emit

FLAGS.add_argument(
    "--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder"
)
FLAGS.add_argument(
    "--text", type=Path, default="text.txt", help="UTF-8, with a sample on each line"
)
FLAGS.add_argument("--lora-rank", type=int, default=8, help="of the adapter's matrices")
FLAGS.add_argument("--clip", type=float, default=1.0, help="the gradients' largest norm")
FLAGS.add_argument("--test-every", type=at_least(1), default=200, help="steps between validations")
FLAGS.add_argument("--out", type=Path, default="adapter", help="the folder to save to")


def load_datasets(args: argparse.Namespace) -> list[Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    lines = args.text.read_text(encoding="utf-8-sig").splitlines()
    tokens = tokenizer([line for line in lines if line.strip()], truncation=True)["input_ids"]
    samples: Any = [torch.tensor([*ids[:255], tokenizer.eos_token_id]) for ids in tokens]
    return torch.utils.data.random_split(samples, [0.9, 0.1])


def collate(batch: list[Tensor]) -> dict[str, Tensor]:
    """The padding comes last, where a causal model can't see it, so it needs no mask."""
    padded = nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-100)
    return {"tokens": padded[:, :-1].clamp(min=0), "labels": padded[:, 1:]}


def build_model(args: argparse.Namespace) -> nn.Module:
    base = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=args.lora_rank)
    return peft.get_peft_model(base, config).train()  # the base arrives in eval mode


def compute_metrics(model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    logits = model(batch["tokens"]).logits
    real = batch["labels"] != -100
    logits = logits[real].float()  # in a model's own bfloat16, a loss has only three digits
    return {"loss": F.cross_entropy(logits, batch["labels"][real], reduction="none")}


def validate(run: Run, epoch: int) -> None:
    """Every rank takes part in the test, and one writes the files."""
    test_loss = run.test(epoch)["loss"]
    if test_loss < run.state.get("best_loss", math.inf):
        run.state["best_loss"] = test_loss
        if run.job.rank == 0:
            run.model.save_pretrained(run.args.out)  # after a kill in here, a resume does it again
            emit("best", step=run.step, test_loss=test_loss)


def fit(run: Run) -> None:
    optimizer = build_optimizer(run.model, run.args)
    scheduler = CosineAnnealingLR(optimizer, run.total)
    run.resume(optimizer, scheduler=scheduler)
    if run.args.compile:
        run.model_with_loss.compile()
    ddp = DistributedDataParallel(run.model_with_loss, gradient_as_bucket_view=True)

    for epoch in run.epochs():
        for step in run.steps(epoch):
            loss = run.backward(ddp)
            nn.utils.clip_grad_norm_(run.model.parameters(), run.args.clip)  # of the whole batch
            optimizer.step()
            scheduler.step()
            # Keep the curve in the checkpoint. A file that is appended to would repeat the steps
            # that a resume does again.
            run.state.setdefault("curve", []).append(f"{step},{float(loss)}\n")
            if run.job.rank == 0 and step % 10 == 0:
                emit(step=step, loss=f"{float(loss):.4f}")
            if step % run.args.test_every == 0:
                validate(run, epoch)
        validate(run, epoch)
        if run.job.rank == 0:
            (run.args.out / "loss.csv").write_text("step,loss\n" + "".join(run.state["curve"]))


if __name__ == "__main__":
    ddp_mnist.main(
        load_datasets=load_datasets,
        collate=collate,
        build_model=build_model,
        compute_metrics=compute_metrics,
        fit=fit,
    )
