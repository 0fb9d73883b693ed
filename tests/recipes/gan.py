"""Train a small GAN on the demo's digits, with two optimizers and an EMA of the generator.

python gan.py --epochs 20 --lr 0.0002 --checkpoint run.pt

After each epoch, the EMA's weights go to --out, as a state dict for build_generator(). A step with
two losses doesn't fit run.backward, so this one takes run.micro_batches() and needs no test.
"""

import io
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import ddp_mnist
from ddp_mnist import FLAGS, Run, emit, together, write_file

FLAGS.add_argument("--out", type=Path, default="generator.pt", help="the file for the EMA")
NOISE = 32


def build_generator() -> nn.Module:
    return nn.Sequential(nn.Linear(NOISE, 256), nn.ReLU(), nn.Linear(256, 784))


def build_model() -> nn.Module:
    discriminator = nn.Sequential(nn.Linear(784, 512), nn.LeakyReLU(0.2), nn.Linear(512, 1))
    return nn.ModuleDict({"generator": build_generator(), "discriminator": discriminator})


def backward(
    run: Run, ddp: DistributedDataParallel, losses: Callable[[Tensor], Tensor], batches: list
) -> Tensor:
    """Leave in `ddp` the gradients of the mean loss over all ranks. Returns this rank's last."""
    ddp.zero_grad()
    for batch in batches:
        images, _ = batch
        # Ranks may have unequal numbers of micro-batches, so each must exchange just once.
        with nullcontext() if batch is batches[-1] else ddp.no_sync():
            loss = losses(images.flatten(1))
            (loss.sum() * run.job.world_size / run.args.batch_size).backward()
    return loss.detach().mean()


def fit(run: Run) -> None:
    generator = DistributedDataParallel(run.model.generator)
    discriminator = DistributedDataParallel(run.model.discriminator)
    g_optimizer = torch.optim.Adam(generator.parameters(), run.args.lr, betas=(0.5, 0.999))
    d_optimizer = torch.optim.Adam(discriminator.parameters(), run.args.lr, betas=(0.5, 0.999))
    ema = AveragedModel(generator.module, multi_avg_fn=get_ema_multi_avg_fn(0.99), use_buffers=True)

    # Each loss calls the model that it trains through DDP, and the other one bare.
    def d_losses(real: Tensor) -> Tensor:
        with torch.no_grad():
            fake = generator.module(torch.randn(len(real), NOISE, device=run.device))
        real_scores, fake_scores = discriminator(torch.cat([real, fake])).chunk(2)
        return F.softplus(-real_scores) + F.softplus(fake_scores)

    def g_losses(real: Tensor) -> Tensor:
        fake = generator(torch.randn(len(real), NOISE, device=run.device))
        return F.softplus(-discriminator.module(fake))

    run.resume(g_optimizer, d_optimizer=d_optimizer, ema=ema)
    # DDP's first pass rounds differently from the later ones, so a resume is exact only with these.
    run.warm_up(generator)
    run.warm_up(discriminator)

    for epoch in run.epochs():
        for step in run.steps(epoch):
            batches = list(run.micro_batches())
            d_loss = backward(run, discriminator, d_losses, batches)
            d_optimizer.step()
            g_loss = backward(run, generator, g_losses, batches)
            g_optimizer.step()
            ema.update_parameters(generator.module)
            if run.job.rank == 0 and step % 10 == 0:
                emit(step=step, d_loss=f"{d_loss:.4f}", g_loss=f"{g_loss:.4f}")

        with together():  # if the file can't be written, all ranks stop
            if run.job.rank == 0:
                file = io.BytesIO()
                torch.save(ema.module.state_dict(), file)
                write_file(run.args.out, file.getvalue())


if __name__ == "__main__":
    ddp_mnist.main(build_model=build_model, fit=fit)
