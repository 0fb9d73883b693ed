"""What worked with a release still does. released/ holds their interfaces, and files that they wrote."""

import inspect
import pickle
import re
import shutil
from argparse import Namespace
from operator import attrgetter

import pytest
import torch
from harness import COMPILE, INFER, PATIENCE, PLAIN_INFERENCE, PLAIN_TRAINING, ROOT, TRAIN, edited_copy
from released import task
from training import checkpoint

import compile_cache_share
import ddp_mnist
import multi_gpu_inference

RELEASED = ROOT / "tests/released"
MODULES = [ddp_mnist, multi_gpu_inference, compile_cache_share]
each_module = pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
each_release = pytest.mark.parametrize("release", ["fea4712", "2763375", "f72c489", "cf8390b"])


def released_lines(module, release):
    text = (RELEASED / f"interface-{release}.txt").read_text()
    return text.split(f"[{module.__name__}]\n")[1].split("\n\n")[0].splitlines()


@each_release
@each_module
def test_released_names_take_their_parameters_and_need_no_new_ones(module, release, group_of_one):
    args = Namespace(**task.TRAINING, checkpoint=None)
    run = ddp_mnist.Run(task.Model(), task.SAMPLES, ddp_mnist.Job(), torch.device("cpu"), args)
    names_of = Namespace(**{"run": run} | vars(module))  # lines that start with "run." are a Run's attributes
    for name, listed in re.findall(r"(?m)^([\w.]+)(?:\((.*)\))?$", "\n".join(released_lines(module, release))):
        value = attrgetter(name)(names_of)
        if not inspect.isfunction(value) and not listed:
            continue
        now = {key: p.replace(annotation=p.empty) for key, p in inspect.signature(value).parameters.items()}
        by_position, _, by_keyword = listed.partition(", *, ")
        old = [text for text in f"{by_position}, {by_keyword}".split(", ") if text]
        names = [text.split("=")[0].lstrip("*") for text in old]
        count = len([text for text in by_position.split(", ") if text])
        assert list(now)[:count] == names[:count], name
        assert all(now[key].kind != now[key].KEYWORD_ONLY for key in names[:count]), name
        assert all(text in (key, str(now[key])) for key, text in zip(names, old, strict=True)), name
        assert all("=" in str(now[key]) or "*" in str(now[key]) for key in set(now) - set(names)), name


@each_release
@each_module
def test_released_flags_keep_their_defaults(module, release, monkeypatch):
    monkeypatch.setattr("sys.argv", ["script"])
    now = {f"--{key.replace('_', '-')}={value}" for key, value in vars(module.parse_args()).items()}
    assert set() < {line for line in released_lines(module, release) if line.startswith("--")} <= now


@pytest.mark.parametrize(
    ("path", "ceiling"), [(TRAIN, 1694), (INFER, 1220), (COMPILE, 924), (PLAIN_TRAINING, 220), (PLAIN_INFERENCE, 150)]
)
def test_no_script_has_more_lines_than_in_release_cf8390b_and_the_plain_programs_stay_short(path, ceiling):
    assert len(path.read_text().splitlines()) <= ceiling


FINAL_WEIGHT = torch.tensor(
    [[1.0449429210301813, 2.029044579102405], [2.9531019273807617, 3.9680226935140084]], dtype=torch.float64
)


def test_a_half_done_checkpoint_of_format_1_ends_at_the_releases_weights(group_of_one, tmp_path, capsys):
    shutil.copy(RELEASED / "checkpoint-1.pt", tmp_path / "c")
    args, model = Namespace(**task.TRAINING, checkpoint=tmp_path / "c", checkpoint_every=3), task.Model()
    place = ddp_mnist.Job(), torch.device("cpu")
    steps, speed = ddp_mnist.train(model, task.SAMPLES, *place, args)
    assert steps == 8 and speed > 0 and ddp_mnist.evaluate(model, task.SAMPLES, *place, args) == (8, 16)
    torch.testing.assert_close(model.weight, FINAL_WEIGHT, rtol=0, atol=1e-13)
    lines = capsys.readouterr().out.splitlines()
    assert lines == ["resume step=3", "epoch=1 step=4", "epoch=2 step=8 loss=1.539551"]  # it lacks epoch 1's losses
    assert checkpoint(tmp_path / "c").keys() >= checkpoint(RELEASED / "checkpoint-1.pt").keys()


def test_a_half_done_checkpoint_with_extras_gives_back_its_state_and_the_epochs_loss(
    train, tmp_path, monkeypatch, capsys
):
    def fit(run, real=ddp_mnist.fit):
        real(run)
        assert run.state["steps"] == [1, 2, 3, 4, 5, 6] and run.state["last"].item() == pytest.approx(2.0422, abs=1e-4)

    shutil.copy(RELEASED / "checkpoint-1-f72c489.pt", tmp_path / "c")
    monkeypatch.setattr(ddp_mnist, "fit", fit)
    train(model := task.Model(), task.SAMPLES, **task.TRAINING)
    torch.testing.assert_close(model.weight, FINAL_WEIGHT, rtol=0, atol=1e-13)
    assert capsys.readouterr() == ("resume step=6\nepoch=2 step=8 loss=1.539551\n", "")


def test_a_half_done_checkpoint_with_a_scheduler_ends_at_the_releases_weights(train, tmp_path, monkeypatch, capsys):
    def fit(run):
        optimizer = ddp_mnist.build_optimizer(run.model, run.args)
        run.resume(optimizer, scheduler=(scheduler := torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)))
        ddp = torch.nn.parallel.DistributedDataParallel(run.model_with_loss)
        for epoch in run.epochs():
            for _ in run.steps(epoch):
                run.backward(ddp)
                optimizer.step()
                scheduler.step()
            run.test(epoch)

    shutil.copy(RELEASED / "checkpoint-1-cf8390b.pt", tmp_path / "c")
    monkeypatch.setattr(ddp_mnist, "fit", fit)
    train(model := task.Model(), task.SAMPLES, **task.TRAINING)
    expected = [1.0542437813201802, 2.034627688630518, 2.9433568385898274, 3.961773241234494]
    assert model.weight.flatten().tolist() == pytest.approx(expected, abs=1e-13)
    assert capsys.readouterr() == ("resume step=3\nepoch=1 step=4 loss=1.569543\nepoch=2 step=8 loss=1.532002\n", "")


def test_the_scripts_loop_calls_a_replaced_accumulate_gradients(train, monkeypatch):
    def counted(ddp, run, real=ddp_mnist._accumulate_gradients):
        steps.append(run.step)
        return real(ddp, run)

    steps = []
    monkeypatch.setattr(ddp_mnist, "_accumulate_gradients", counted)
    train()
    assert steps == [1, 2]


@pytest.mark.slow
def test_a_rank_with_loader_workers_runs_under_cprofile(launch, tmp_path):
    script = edited_copy(TRAIN, tmp_path, "load_datasets = lambda args: [[(torch.ones(1, 28, 28), 0)] * 128] * 2")
    (run,) = launch.ranks(1, "-m", "cProfile", "-o", "profile", script, "--device=cpu", "--workers=1")
    assert run.succeeds(60).done["test_samples"] == "128"


def test_a_half_done_output_folder_of_format_1_is_completed(tmp_path, monkeypatch):
    shutil.copytree(RELEASED / "outputs-1", tmp_path / "out")
    monkeypatch.setattr(multi_gpu_inference, "build_model", task.Model)
    counts = multi_gpu_inference.run(task.INPUTS, task.B, tmp_path / "out", nprocs=1, device="cpu")
    assert list(counts) == ["written", "skipped", "failed", "items_per_s", "startup_s"]
    assert (counts["written"], counts["skipped"]) == (2, 2)
    for name, a in task.INPUTS:
        torch.testing.assert_close(torch.load(tmp_path / f"out/{name}.pt"), task.Model()(a, task.B))


PART_1 = """
class Points:
    '''The second release left it alone, so compute_metrics moves it.'''

    def __init__(self, samples):
        self.x = torch.stack(samples)

    def to(self, device):
        self.x = self.x.to(device)

Letter = NamedTuple("Letter", [("to", str)])
BUILT = []

def build_model(*args):
    assert not args and not BUILT
    BUILT.append(nn.Linear(1, 1, bias=False))
    return BUILT[0]

def load_datasets(args):
    return [list(torch.ones(8, 1))] * 2

def collate(batch):
    return Points(batch), Letter("you"), nn.utils.rnn.pack_sequence(batch)

def compute_metrics(model, batch):
    points, letter, packed = batch
    assert model is BUILT[0] and letter.to == "you" and len(packed.data) == len(points.x)
    points.to(model.weight.device)
    return {"loss": (model(points.x) - 2) ** 2}

def build_optimizer(model, args):
    return torch.optim.SGD(model.parameters(), 0.2)

def lr_factor(step, total):
    return 1

"""


def released_part_1(tmp_path):
    """Today's script, with all of its part 1 replaced by one as the releases have it."""
    text, count = re.subn(r"(?s)# ==== 1\..*?(?=# ==== 2\.)", lambda _: PART_1, TRAIN.read_text())
    assert count == 1
    (tmp_path / "mine.py").write_text(text)
    return tmp_path / "mine.py"


@pytest.mark.slow
def test_a_replaced_part_1_with_state_and_objects_of_its_own_trains(launch, tmp_path):
    done = launch.spawn(2, released_part_1(tmp_path), "--device=cpu", "--batch-size=4", "--epochs=20").succeeds().done
    assert list(done)[:4] == ["dataset", "world_size", "steps", "test_samples"] and float(done["test_loss"]) < 1e-3


@pytest.mark.parametrize("method", ["__getitem__", "normalise"])
def test_a_subclass_of_digits_changes_what_the_model_sees(train, method):
    class Blank(ddp_mnist.Digits):
        def __getitem__(self, index):
            inputs, labels = super().__getitem__(index)
            return ddp_mnist.Batch(inputs * (method != "__getitem__"), labels)

        def normalise(self, images):
            return super().normalise(images) * (method != "normalise")

    drawn, model, seen = ddp_mnist.draw_digits(16, 0), ddp_mnist.build_model(), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    blank = Blank("blank", drawn.images[:, 0].numpy(), drawn.labels.numpy())
    train(model, blank, blank)
    assert len(seen) == 5 and not torch.cat(seen).any()


@pytest.mark.slow
def test_inference_with_a_load_that_keeps_an_archive_open_and_a_subclass_of_the_matcher(launch, tmp_path):
    edit = """
    import functools

    @functools.cache
    def archive():
        return open("archive", "rb", buffering=0)

    def load_tensor(path):
        archive().seek(4 * int(path.stem))
        time.sleep(0.002)
        return torch.tensor(list(archive().read(4))).view(2, 2)

    class Peak(TemplateMatcher):
        def __init__(self):
            super().__init__()
            self.built_at = time.time()

        def forward(self, images, template):
            return super().forward(images, template).amax((1, 2)) * images[:, 0, 0]

    build_model = Peak
    """
    (tmp_path / "archive").write_bytes(bytes(range(200)))
    for index in range(50):
        (tmp_path / f"{index}.png").touch()
    launch.spawn(1, edited_copy(INFER, tmp_path, edit), "--device=cpu", "--inputs=.", "--shared=0.png").succeeds()
    assert [round(torch.load(tmp_path / f"outputs/{i}.png.pt").item()) for i in range(50)] == list(range(0, 200, 4))


@pytest.mark.slow
def test_a_program_may_start_an_inference_worker_itself(tmp_path):
    weights, tasks = (torch.multiprocessing.get_context("spawn").Queue() for _ in range(2))
    weights.put(multi_gpu_inference.encode_output({}))
    for batch in [("x", torch.eye(3))], []:
        tasks.put(pickle.dumps(batch))
    progress = torch.zeros(1, 3, dtype=torch.float64).share_memory_()
    args = multi_gpu_inference.Job(), range(0), 0, weights, tasks, torch.eye(3), progress, tmp_path
    workers = torch.multiprocessing.spawn(multi_gpu_inference.worker, args, join=False, daemon=True)
    assert workers.join(PATIENCE) and torch.load(tmp_path / "x.pt").item() == pytest.approx(1)
