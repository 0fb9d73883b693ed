"""compile_shared in a user's own script: torch.compile's arguments, several models, and a warm-up without a trace."""

import copy
import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from compiling import NO_PROBES
from harness import COMPILE, edited_copy, records
from rank_pool import on_three_ranks
from torch import nn

import compile_cache_share as share


@pytest.fixture
def arguments(group_of_one, monkeypatch, tmp_path):
    """What torch.compile is called with. It compiles nothing here."""
    calls = []
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / "cache")
    monkeypatch.setattr(torch, "compile", lambda model, **kwargs: calls.append(kwargs) or model)
    return calls


@pytest.mark.parametrize("regional", [False, True])
def test_torch_compiles_arguments_are_passed_on(arguments, regional):
    model, flags = nn.Sequential(nn.Linear(1, 1)), {"dynamic": True, "fullgraph": True}
    regions = list(model) * regional
    share.compile_shared(model, id, regions=regions, mode="reduce-overhead", options={"dce": True}, **flags)
    options = {"triton.cudagraphs": True, "dce": True, "cpp_cache_precompile_headers": False}
    assert arguments == [flags | {"options": options}]


@pytest.mark.parametrize(
    ("differing", "keywords", "turned_off"),
    [
        (None, {}, False),
        (None, {"bundle_path": "bundle"}, True),
        ("TORCHINDUCTOR_CACHE_DIR", {}, True),
        ("TRITON_CACHE_DIR", {}, True),
        ("TORCHINDUCTOR_CACHE_DIR", {"share": False}, False),
    ],
)
@pytest.mark.slow
@on_three_ranks
def test_the_static_launcher_is_turned_off_only_if_the_cache_moves(differing, keywords, turned_off):
    paths = {"TORCHINDUCTOR_CACHE_DIR": "cache", "TRITON_CACHE_DIR": "triton"}
    if differing and torch.distributed.get_rank() == 2:
        paths[differing] = "elsewhere"
    with mock.patch.dict(os.environ, paths), mock.patch.object(torch, "compile") as torch_compile:
        share.compile_shared(nn.Identity(), id, **keywords)
    assert ("use_static_cuda_launcher" in torch_compile.call_args.kwargs["options"]) == turned_off


@pytest.mark.slow
@on_three_ranks
def test_share_may_differ_by_rank_and_all_ranks_take_rank_0s_options():
    with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR="cache"), mock.patch.object(torch, "compile") as compile_:
        share.compile_shared(nn.Identity(), id, share=torch.distributed.get_rank() == 0, bundle_path="bundle")
    assert compile_.call_args.kwargs["options"]["use_static_cuda_launcher"] is False


def test_a_model_of_a_list_that_holds_no_region_is_compiled_whole(arguments):
    student = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    share.compile_shared([student, nn.Linear(1, 1)], id, regions=list(student))
    assert len(arguments) == 3


@pytest.mark.parametrize("how", ["wrapped", "in place"])
def test_a_compiled_model_gets_a_warning_with_the_way_out(group_of_one, capsys, how):
    model = nn.Sequential(nn.Linear(1, 1))
    model = torch.compile(model) if how == "wrapped" else model[0].compile() or model
    share.compile_shared(model, id)
    assert "already compiled, so ranks may run the compiler. Pass the plain model" in capsys.readouterr().err


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_training_step_as_the_warm_up_leaves_no_trace(arguments, raises, steps_before):
    model, outside = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()), nn.Parameter(torch.ones(1))
    optimizers = [torch.optim.Adam(model.parameters()), torch.optim.SGD([outside], momentum=0.9)]

    def train_step(model):
        (model(torch.randn(4, 2)) * outside).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.param_groups[0]["lr"] /= 2

    def warm_up(model):
        for mode in True, False:
            train_step(model.train(mode))
        assert not raises

    def state():
        optimizer_states = [optimizer.state_dict() for optimizer in optimizers]
        modes, grads = [m.training for m in model.modules()], [weight.grad for weight in model.parameters()]
        return copy.deepcopy([model.state_dict(), outside, optimizer_states, modes, grads, torch.get_rng_state()])

    for _ in range(steps_before):
        train_step(model)
    model[2].eval()
    before = state()
    with pytest.raises(AssertionError) if raises else nullcontext():
        share.compile_shared(model, warm_up)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert outside.grad is None


@pytest.mark.slow
def test_two_models_their_eval_graphs_and_a_second_call_are_shared(launch, compiler, tmp_path, hardware):
    program = """
    import os, sys, torch, torch.distributed as dist
    from torch import nn
    from torch.nn.parallel import DistributedDataParallel as DDP
    from compile_cache_share import compile_shared, pin_gpu

    device = sys.argv[1]
    if device == "cuda":
        pin_gpu()
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())
    g = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).to(device)
    d = nn.Sequential(nn.Linear(4, 1), nn.Tanh()).to(device)
    optimizers = [torch.optim.Adam(model.parameters(), 0.1) for model in (g, d)]

    def step(models):
        g, d = models
        d(g.train()(torch.randn(8, 4, device=device))).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            g.eval()(torch.randn(8, 4, device=device))

    def teach(teacher):
        teacher(torch.randn(8, 4, device=device))

    reports = [{}, {}]
    models = compile_shared([g, d], step, fullgraph=True, dynamic=False, report=reports[0])
    teacher = compile_shared(nn.Sequential(nn.GELU()), teach, dynamic=False, report=reports[1])
    models = [DDP(model) for model in models]
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(3):
            step(models)
            teach(teacher)
    print(*(report["source"] for report in reports), flush=True)
    print([weight.tolist() for model in models for weight in model.parameters()], flush=True)

    wrapped = DDP(nn.BatchNorm1d(4).to(device))  # its forward is a collective
    compile_shared(wrapped, lambda model: model(torch.rand(2, 4, device=device)), disable=True, timeout=30)
    os._exit(0)
    """
    env = compiler.env | NO_PROBES | {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache{rank}"}
    first, second = [
        run.succeeds() for run in launch.program(program, hardware.device, ranks=hardware.exactly(2), env=env)
    ]
    (sources, weights), (their_sources, their_weights) = first.out.splitlines(), second.out.splitlines()
    assert (sources, their_sources) == ("compiled compiled", "rank0 rank0") and weights == their_weights
    assert set(compiler.runs) == {0} and "already in DDP, so every rank compiles. Wrap it after" in first.err


def test_the_demo_shares_a_model_with_dropout_and_accepts_it(launch, tmp_path, hardware):
    edit = "build_model = lambda args: nn.Sequential(nn.Linear(args.hidden_size, 4), nn.Dropout())"
    count = hardware.up_to(2)
    run = launch.spawn(count, edited_copy(COMPILE, tmp_path, edit), hardware.flag, env=NO_PROBES).succeeds()
    assert [line["source"] for line in records(run.out, "rank=")] == ["compiled", "rank0"][:count]
    assert all(float(line["max_error"]) < 1e-4 for line in records(run.out, "rank="))


@pytest.mark.slow
def test_a_model_that_dynamo_leaves_alone_is_reported_as_that(launch, tmp_path):
    lstm = """
    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0]

    build_model = lambda args: Recurrent(args.hidden_size, 4)
    """
    ranks = launch.ranks(2, edited_copy(COMPILE, tmp_path, lstm), "--device=cpu", "--bundle=bundle", env=NO_PROBES)
    first, second = [run.succeeds() for run in ranks]
    assert [line["source"] for line in records(first.out, "rank=")] == ["nothing"] * 2
    assert (first.err + second.err).count("warning: ") == 1 and "regions=[model]" in first.err
    assert not (tmp_path / "bundle").exists()


@pytest.mark.slow
def test_a_bundle_runs_a_custom_ops_old_backward_as_the_readme_says_until_the_tag_changes(launch, tmp_path):
    program = """
    import os, sys, torch
    from compile_cache_share import compile_shared

    @torch.library.custom_op("mine::copy", mutates_args=())
    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    copy.register_fake(torch.empty_like)
    copy.register_autograd(lambda _, grad: grad @ grad if sys.argv[1] == "edited" else copy(grad))

    class Model(torch.nn.Module):
        def forward(self, x):
            return copy(x)

    torch.distributed.init_process_group("gloo")
    x = torch.ones(3, 3, requires_grad=True)
    gradient = lambda model: torch.autograd.grad(model(x), x, torch.ones(3, 3))[0]
    print(gradient(compile_shared(Model(), gradient, bundle_path="bundle")).mean().item(), flush=True)
    os._exit(0)
    """
    tag = {"TORCH_COMPILE_CACHE_KEY_TAG": "2"}
    for job, (code, env, gradient) in enumerate([("old", {}, 1), ("edited", {}, 1), ("edited", tag, 3)]):
        env = env | NO_PROBES | {"TORCHINDUCTOR_CACHE_DIR": tmp_path / f"cache{job}"}
        assert float(launch.program(program, code, ranks=1, env=env)[0].succeeds().out) == gradient
