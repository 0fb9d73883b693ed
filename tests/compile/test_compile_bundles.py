"""Followers and later jobs use what rank 0 compiled, and never what is stale, corrupt or foreign."""

import hashlib
import os
import pickle
import signal
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from compiling import in_a_rank, job
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from compile_cache_share import compile_shared


def product(*shapes, path="bundle"):
    """Compiles a matrix product, which needs no C++ kernel, for each number of rows. Returns the report."""
    layer, report = nn.Linear(2, 2, bias=False), {}

    def outputs(model):
        return [model(torch.ones(rows, 2)) for rows in shapes]

    with torch.no_grad():
        model = compile_shared(layer, outputs, bundle_path=path, report=report, dynamic=False)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_close(outputs(model), outputs(layer))
    return report


def sources(ranks):
    return [rank.value["source"] for rank in ranks]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    assert sources(job(folder, product, 3, ranks=2)) == ["compiled", "rank0"]
    return (folder / "bundle").read_bytes()


def test_a_bundle_that_lacks_a_graph_is_rebuilt_with_the_old_graph_and_the_new(tmp_path, saved):
    (tmp_path / "bundle").write_bytes(saved)
    first, second = job(tmp_path, product, 3, 4, ranks=2)
    assert sources([first, second]) == ["compiled", "rank0"] and "stale" in first.err and not second.err
    assert (first.value["cache_hits"], first.value["cache_misses"], second.value["cache_hits"]) == (1, 1, 2)
    assert sources(job(tmp_path, product, 3, 4, ranks=2)) == ["bundle", "rank0"]


def test_a_stale_bundle_is_rebuilt_although_the_nodes_own_cache_has_the_graph(tmp_path, saved):
    (tmp_path / "bundle").write_bytes(saved)
    warm = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache{rank}"}
    job(tmp_path, product, 4, path="other", env=warm)
    assert sources(job(tmp_path, product, 4, ranks=2, env=warm)) == ["compiled", "rank0"]


@pytest.mark.parametrize("kind", ["empty", "cut short", "altered, yet loadable", "an earlier release's"])
def test_a_damaged_or_old_bundle_is_rebuilt(tmp_path, saved, kind):
    mark, old = b"compile-cache-share bundle\n", pickle.dumps({"fingerprint": {"format": 1}, "files": {}})
    bundles = {"empty": b"", "cut short": saved[:-1], "altered, yet loadable": saved + b"\0"}
    (tmp_path / "bundle").write_bytes(bundles.get(kind, mark + hashlib.sha256(old).digest() + old))
    assert sources(job(tmp_path, product, 3) + job(tmp_path, product, 3)) == ["compiled", "bundle"]


def with_another_cpu(read=Path.read_bytes):
    Path.read_bytes = lambda path: b"flags : mmx" if path.name == "cpuinfo" and dist.get_rank() else read(path)
    return product(3)


def test_a_rank_with_another_cpu_warns_and_compiles_for_itself(tmp_path):
    ranks = job(tmp_path, with_another_cpu, ranks=2)
    assert sources(ranks) == ["compiled"] * 2 and "CPU" in ranks[1].warnings[0]


@pytest.mark.parametrize(("path", "warning"), [("notes", "not a readable bundle"), ("notes/bundle", "cannot save")])
def test_a_path_that_cannot_hold_a_bundle_costs_a_warning_and_no_file(tmp_path, path, warning):
    (tmp_path / "notes").write_text("my notes")
    ranks = job(tmp_path, product, 3, path=path, ranks=2)
    assert sources(ranks) == ["compiled", "rank0"] and warning in ranks[0].err
    assert (tmp_path / "notes").read_text() == "my notes"


def custom_op(kind, edited):
    """Returns the source, once the compiled results have been found equal to eager's."""

    @torch.library.custom_op("mine::copy", mutates_args=())
    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    copy.register_fake(torch.empty_like)
    copy.register_autograd(lambda _, grad: grad @ grad if edited else copy(grad))
    torch.library.define("mine::power", "(Tensor x) -> Tensor")
    torch.library.impl("mine::power", "CompositeImplicitAutograd", lambda x: x @ x @ x if edited else x @ x)

    class Model(nn.Module):
        def forward(self, x):
            if kind == "in a checkpoint":
                return torch.utils.checkpoint.checkpoint(copy, x, use_reentrant=False)
            return copy(x) if kind == "backward" else torch.ops.mine.power(x.detach())

    def results(model):
        output = model(x := torch.ones(3, 3, requires_grad=True))
        return torch.autograd.grad(output, x, torch.ones(3, 3)) if output.requires_grad else output

    model = compile_shared(Model(), results, bundle_path="bundle", report=(report := {}))
    assert_close(results(model), results(Model()))
    return report


@pytest.mark.parametrize("kind", ["backward", "decomposition", "in a checkpoint"])
def test_after_an_edit_to_a_custom_op_the_new_code_runs_and_is_shared(tmp_path, kind):
    assert sources(job(tmp_path, custom_op, kind, edited=False)) == ["compiled"]
    assert sources(job(tmp_path, custom_op, kind, edited=True)) == ["compiled"]
    assert sources(job(tmp_path, custom_op, kind, edited=True, ranks=2)) == ["bundle", "rank0"]


def two_models_and_a_second_call():
    torch.manual_seed(dist.get_rank())
    student, critic = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), nn.Linear(4, 1, bias=False)
    optimizer, reports = torch.optim.Adam([*student.parameters(), *critic.parameters()], 0.1), [{}, {}]

    def step(models):
        student, critic = models
        critic(student.train()(torch.randn(8, 4))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            student.eval()(torch.randn(8, 4))

    def teach(teacher):
        teacher(torch.randn(8, 4))

    models = compile_shared([student, critic], step, fullgraph=True, dynamic=False, report=reports[0])
    teacher = compile_shared(nn.Sequential(nn.ReLU()), teach, dynamic=False, report=reports[1])
    models = [DistributedDataParallel(model) for model in models]
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(3):
            step(models)
            teach(teacher)
    return [report["source"] for report in reports], [weight.tolist() for weight in optimizer.param_groups[0]["params"]]


@pytest.mark.slow
def test_two_models_their_eval_graphs_and_a_second_call_are_shared_from_a_users_cache(tmp_path, compiler):
    (tmp_path / "real/ab").mkdir(parents=True)
    (tmp_path / "real/ab/unrelated.main.so").touch()
    (tmp_path / "cache0").symlink_to("real")
    env = compiler.env | {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache{rank}"}
    first, second = job(tmp_path, two_models_and_a_second_call, ranks=2, env=env)
    assert (first.value[0], second.value[0]) == (["compiled"] * 2, ["rank0"] * 2) and first.value[1] == second.value[1]
    assert set(compiler.runs) == {0} and not (tmp_path / "cache1/ab/unrelated.main.so").exists()

    for kernel in tmp_path.glob("cache1/??/*.main.so"):
        kernel.write_bytes(b"torn")  # the bundle mends it
    assert job(tmp_path, two_models_and_a_second_call, ranks=2, env=env)[1].value == second.value


def in_ddp():
    model = DistributedDataParallel(nn.BatchNorm1d(4))  # its forward is a collective
    compile_shared(model, lambda model: model(torch.rand(2, 4)), disable=True, timeout=10)


def test_a_model_that_is_in_ddp_already_does_not_hang(tmp_path):
    assert "every rank compiles" in job(tmp_path, in_ddp, ranks=2)[0].err


def recurrent():
    compile_shared(nn.LSTM(2, 2), lambda model: model(torch.ones(1, 2)), bundle_path="bundle", report=(report := {}))
    return report


def test_a_model_that_dynamo_leaves_alone_is_reported_as_that(tmp_path):
    first, second = ranks = job(tmp_path, recurrent, ranks=2)
    assert sources(ranks) == ["nothing"] * 2 and not (tmp_path / "bundle").exists()
    assert (first.err + second.err).count("warning: ") == 1 and "regions=[model]" in first.err


@in_a_rank
def test_torch_compiles_arguments_reach_each_region_and_each_model_that_holds_none(tmp_path):
    student, teacher = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)), nn.Linear(1, 1)
    flags = {"mode": "reduce-overhead", "dynamic": True, "fullgraph": True}
    with mock.patch.object(torch, "compile") as torch_compile:
        models = compile_shared([student, teacher], id, regions=list(student), **flags)
    assert [call.kwargs for call in torch_compile.call_args_list] == [flags] * 3
    assert models == [student, torch_compile.return_value]


def slow_on_one_rank(slow_rank):
    dist.barrier()  # the other rank may still be connecting
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
    compile_shared(nn.Identity(), lambda _: time.sleep(3 * (dist.get_rank() == slow_rank)))


@pytest.mark.slow
@pytest.mark.parametrize("slow_rank", [0, 1])
def test_a_compile_may_outlast_the_timeout_of_the_callers_group(tmp_path, slow_rank):
    job(tmp_path, slow_on_one_rank, slow_rank, ranks=2)  # which ends with a barrier in that group


def failing(fault):
    faults = {"raises": lambda _: 1 / 0, "dies": lambda _: os.kill(os.getpid(), signal.SIGKILL)}
    compile_shared(nn.Identity(), faults.get(fault, lambda _: time.sleep(1000)), timeout=2 if fault == "hangs" else 900)


@pytest.mark.parametrize(("fault", "cause"), [("raises", "by zero"), ("dies", "by peer"), ("hangs", "Timed out")])
def test_a_follower_does_not_wait_for_a_rank_0_that_failed(tmp_path, fault, cause):
    job(tmp_path, failing, fault, ranks=2, error=cause)
