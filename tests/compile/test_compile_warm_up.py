"""After compile_shared, the model is as it was, and behaves as it would without it."""

import copy
import logging
import random
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from compiling import in_a_rank
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

from compile_cache_share import compile_shared


@pytest.mark.parametrize(("steps_before", "raises"), [(0, False), (1, False), (1, True)])
@in_a_rank
def test_a_training_step_as_the_warm_up_leaves_no_trace(tmp_path, steps_before, raises):
    model, outside = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()), nn.Parameter(torch.ones(1))
    optimizers = [torch.optim.Adam(model.parameters()), torch.optim.SGD([outside], momentum=0.9)]
    scheduler, scaler = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5), torch.GradScaler("cpu")

    def train_step(model):
        scaler.scale((model(torch.randn(4, 2)) * outside).sum() * random.random() * np.random.rand()).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        scheduler.step()

    def warm_up(model):
        for mode in True, False:
            train_step(model.train(mode))
        assert not raises

    def state():
        saved = [part.state_dict() for part in (model, *optimizers, scheduler, scaler)]
        modes, grads = [part.training for part in model.modules()], [weight.grad for weight in model.parameters()]
        generators = [torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1:3]]
        return copy.deepcopy([saved, outside, modes, grads, generators])

    for _ in range(steps_before):
        train_step(model)
    model[2].eval()
    before = state()
    with pytest.raises(AssertionError) if raises else nullcontext():
        compile_shared(model, warm_up, disable=True)
    assert_close(state(), before, rtol=0, atol=0)
    assert outside.grad is None


@dataclass
class Statistics:
    seen: list = field(default_factory=list)


@dataclass(slots=True)
class Slotted:
    count: int = 0


class Stateful(nn.Module):
    """Keeps state in every way that we know of, and tells it all."""

    def __init__(self):
        super().__init__()
        self.calls, self.scale, self.doomed = 0, None, True
        self.nested, self.window, self.sizes = ({"rows": [[]]},), deque([0, 0], maxlen=2), Counter(a=2)
        self.statistics, self.slotted, self.settings = Statistics(), Slotted(), SimpleNamespace(rate=1)
        self.plain, self.array = torch.zeros(1), np.zeros(1)
        self.weight, self.frozen = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
        self.grown, self.resized = nn.Buffer(torch.zeros(1)), nn.Buffer(torch.zeros(1))
        self.torchs, self.pythons = torch.Generator().manual_seed(0), random.Random(0)
        self.numpys = np.random.default_rng(0), np.random.RandomState(0)

    def forward(self):
        told = repr({name: value for name, value in vars(self).items() if name not in ("torchs", "pythons", "numpys")})
        self.calls, self.scale, self.added = self.calls + 1, torch.ones(1), nn.Identity()
        del self.doomed
        for container in self.nested[0]["rows"][0], self.window, self.statistics.seen:
            container.append(1)
        self.sizes.update("ab")
        self.slotted.count += 1
        self.settings.rate /= 2
        self.plain += 1
        self.array += 1
        self.weight.data = torch.zeros(3)
        self.frozen.requires_grad_(False)
        self.grown = torch.zeros(2)
        self.resized.resize_(5).fill_(1)
        self.register_forward_pre_hook(print)
        draws = [generator.random() for generator in (self.pythons, *self.numpys)]
        return told, draws, torch.rand(1, generator=self.torchs).item()


@in_a_rank
def test_every_kind_of_attribute_is_put_back_in_place(tmp_path):
    model = Stateful()
    held = dict(vars(model))
    compile_shared(nn.Sequential(model), lambda _: model(), disable=True)
    assert all(vars(model)[name] is value for name, value in held.items())
    assert model() == Stateful()()


@in_a_rank
def test_odd_tensors_survive_and_other_libraries_objects_are_not_wound_back(tmp_path):
    model, dense = nn.Linear(2, 2), torch.eye(2)
    with torch.inference_mode():
        model.made_in_inference = torch.ones(2)
    model.expanded = torch.ones(1).expand(3)
    model.sparse, model.compressed, model.subclass = dense.to_sparse(), dense.to_sparse_csr(), TwoTensor(dense, +dense)
    model.derived, model.meta, model.itself = model.weight * 2, torch.ones(1, device="meta"), [model]
    model.packed = torch.quantize_per_tensor(dense, 0.1, 0, torch.qint8)
    model.log, model.batches = logging.getLogger("mine"), iter(torch.utils.data.DataLoader(range(3)))

    def warm_up(_):
        model.sparse.mul_(2)
        model.subclass.mul_(2)
        model.log.setLevel(7)
        next(model.batches)

    compile_shared(model, warm_up, disable=True)
    assert_close([model.sparse.to_dense(), model.subclass.b, model.derived], [torch.eye(2)] * 2 + [model.weight * 2])
    assert model.derived.grad_fn and model.log.level == 7 and next(model.batches) == 1


class ActNorm(nn.Linear):
    """Takes its scale from the first batch that it sees."""

    is_set = False

    @torch.compiler.disable
    def set_up(self, x):
        if not self.is_set:
            self.weight.data /= x.std()
            self.is_set = True

    def forward(self, x):
        self.set_up(x)
        return super().forward(x)


@pytest.mark.parametrize("lazy", [False, True])
@in_a_rank
def test_a_layer_that_sets_itself_up_from_its_first_batch_gives_what_it_gives_uncompiled(tmp_path, lazy):
    def first_output(prepare):
        torch.manual_seed(0)
        model = prepare(nn.Sequential(nn.LazyLinear(4, bias=False) if lazy else ActNorm(4, 4, bias=False)))
        return model(100 * torch.randn(8, 4))

    ours = first_output(lambda model: compile_shared(model, lambda model: model(torch.randn(8, 4))))
    assert_close(ours, first_output(lambda model: model))


@pytest.mark.parametrize("regional", [False, True])
@in_a_rank
def test_each_hook_that_is_added_afterwards_runs_until_it_is_removed(tmp_path, regional):
    layers = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    whole, x, ran = nn.Sequential(layers), torch.ones(2, 2, requires_grad=True), []

    def step(model):
        ran.clear()
        model(x).backward(x)
        return set(ran)

    model = compile_shared(whole, step, regions=list(whole) * regional, backend="aot_eager")
    first = layers[0].register_forward_hook(lambda *_: ran.append("forward"))
    assert step(model) == {"forward"}
    layers[1].register_forward_pre_hook(lambda *_: ran.append("pre"))
    assert step(model) == {"forward", "pre"}
    first.remove()
    assert step(model) == {"pre"}
    with ThreadPoolExecutor(1) as thread:  # torch's settings belong to the thread that made them
        for index, layer in enumerate(layers):
            layer.register_forward_hook(lambda *_, index=index: ran.append(index))
            assert index in thread.submit(step, model).result()
    layers[0].register_full_backward_hook(lambda *_: ran.append("backward"))
    assert "backward" in step(model)
