"""The job that release ea6c75f left after the `break` in its second epoch, with a state for each rank."""

import os

import torch
from released.task import SAMPLES, Model
from torch.nn.parallel import DistributedDataParallel

import ddp_mnist

ddp_mnist.FLAGS.add_argument("--gamma", type=float, default=float("0.5"))
ddp_mnist.FLAGS.add_argument("--every", type=int, default=1)
ddp_mnist.FLAGS.set_defaults(batch_size=4, epochs=3, checkpoint="c", device="cpu")


def fit(run):
    optimizer = ddp_mnist.build_optimizer(run.model, run.args)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, run.args.gamma)
    bank = torch.nn.BatchNorm1d(1)
    run.resume(optimizer, scheduler=scheduler, bank=bank)
    ddp = DistributedDataParallel(run.model_with_loss)
    for epoch in run.epochs():
        for step in run.steps(epoch):
            run.backward(ddp)
            optimizer.step()
            run.state["sum"] = run.state.get("sum", 0) + run.job.rank + 1
            bank.running_mean += run.job.rank + 1
            if step % run.args.every == 0:
                break
        run.test(epoch)
        if epoch == int(os.environ.get("DIE_IN_EPOCH", 0)):
            os._exit(1)
        scheduler.step()
    ddp_mnist.emit("own", sum=run.state["sum"], mean=bank.running_mean.item())


if __name__ == "__main__":
    ddp_mnist.main(load_datasets=lambda _: (SAMPLES, SAMPLES), build_model=Model, fit=fit)
