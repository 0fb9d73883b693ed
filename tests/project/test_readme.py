"""The README's programs work, and show their mistake once its fix is undone. The code is taken from the README."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest
import torch
from compiling import COUNT_HITS
from harness import ROOT, TRAIN, edited_copy, importing_the_scripts, readme_code, readme_program, records
from PIL import Image
from training import write_mnist

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def on_the_cpu(outside_any_job):
    """test_cuda_paths.py runs the same programs on GPUs."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


# Logs each download, which finds the files in place, and each epoch's first indices.
WATCHED = {
    'datasets.MNIST("data", download=True)': 'os.write(1, b"download\\n")',
    "DataLoader(train_set, 64, sampler=sampler)": "DataLoader(train_set, 64, sampler=logged(sampler))",
    "def train(": """def logged(sampler):
    os.write(1, f"order {list(sampler)[:9]}\\n".encode())
    return sampler

def train(""",
}


def accuracy(run):
    (line,) = records(run.succeeds().out, "test_accuracy=")
    return float(line["test_accuracy"])


def orders(run):
    return len(set(re.findall("order .*", run.out)))


@pytest.mark.parametrize("launcher", ["python", "torchrun on two nodes"])
def test_minimal_training_reshuffles_counts_each_image_once_and_saves_the_plain_model(quick, tmp_path, launcher):
    images, labels = write_mnist(tmp_path)
    program = readme_program("minimal training", tmp_path, WATCHED)
    runs = [quick.python(program)] if launcher == "python" else quick.nodes(1, [[program]] * 2)
    assert [run.succeeds().out.count("download") for run in runs] == [2, 1][: len(runs)]  # rank 0's second is a no-op
    assert sum(map(orders, runs)) == 4
    layers = torch.nn.Flatten(), torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
    (model := torch.nn.Sequential(*layers)).load_state_dict(torch.load(tmp_path / "model.pt"))
    correct = (model(images / 255).argmax(1) == labels).sum().item()
    assert accuracy(runs[0]) == pytest.approx(correct / len(labels), abs=1e-4)


def test_control_minimal_training_without_its_fixes(quick, tmp_path):
    write_mnist(tmp_path)
    error = re.search(r"`(TypeError: train.*?)`", (ROOT / "README.md").read_text(), re.S)[1].replace("\n", " ")
    quick.python(readme_program("minimal training", tmp_path, {"args=(count,": "args=(0, count,"})).fails(error)
    mistakes = {
        "sampler.set_epoch(epoch)": "pass",
        "range(rank, len(test_set), world_size)": "list(DistributedSampler(test_set))",
        "(model(images.to(device)).argmax(1) == labels.to(device)).sum()": "len(labels)",  # to show what is counted
    }
    run = quick.python(readme_program("minimal training", tmp_path, WATCHED | mistakes))
    assert accuracy(run) > 1 and orders(run) == 2


# Each worker takes an input before any goes on, and all inputs are alike. Their names have a folder.
ALIKE = {
    'f"input{index:03}"': 'f"cats/{index}.jpg"',
    "torch.rand(8, 64)": "torch.ones(8, 64)",
    "        torch.save(model(": """        open(f"{index}.ready", "w").close()
        while not (os.path.exists("0.ready") and os.path.exists("1.ready")): pass
        torch.save(model(""",
}


@pytest.mark.parametrize(("mistake", "distinct"), [({}, 1), ({"torch.manual_seed(0)": "pass"}, 2)])
def test_minimal_inference_saves_every_output_and_with_its_seed_from_one_set_of_weights(
    quick, tmp_path, mistake, distinct
):
    quick.python(readme_program("minimal inference", tmp_path, ALIKE | mistake)).succeeds()
    sums = [torch.load(path).sum().item() for path in tmp_path.glob("outputs/cats/*.jpg.pt")]
    assert len(sums) == 100 and len(set(sums)) == distinct


def faulty(action, index):
    return {"        torch.save(": f"        if name == 'input{index:03}': {action}\n        torch.save("}


@pytest.mark.parametrize(
    ("action", "index", "message"),
    [
        ("1 / 0", 99, "ZeroDivisionError"),
        (f"os.kill(os.getpid(), {signal.SIGINT})", 9, "SIGINT"),
        ("torch.save = lambda _, path: (open(path, 'w'), os.kill(os.getpid(), 9))", 9, "SIGKILL"),
    ],
)
def test_minimal_inference_fails_with_a_worker_and_leaves_whole_files(quick, tmp_path, action, index, message):
    quick.python(readme_program("minimal inference", tmp_path, faulty(action, index))).fails(message, within=60)
    assert {torch.load(path).shape for path in tmp_path.glob("outputs/*.pt")} == {(8, 64)}


def test_minimal_inference_ends_on_ctrl_c_while_the_queue_is_locked(quick, tmp_path):
    ctrl_c = """
    def profile(frame, event, _):
        if event == "c_return" and frame.f_code is __import__("threading").Condition.__enter__.__code__:
            os.killpg(0, signal.SIGINT)

    put(("first", torch.rand(8, 64)))
    __import__("sys").setprofile(profile)
    for index in range(100):"""
    run = quick.python(readme_program("minimal inference", tmp_path, {"\n    for index in range(100):": ctrl_c}))
    assert run.ends(within=60) == -signal.SIGINT


def test_control_minimal_inference_unwatched_loses_an_output_and_exits_0(quick, tmp_path):
    unwatched = {"not workers.join(timeout=0)": "True", "not workers.join()": "mp.active_children()"}
    quick.python(readme_program("minimal inference", tmp_path, faulty("1 / 0", 9) | unwatched)).succeeds()
    assert len(list(tmp_path.glob("outputs/*.pt"))) == 99


def test_minimal_compiling_hits_the_cache_and_leaves_followers_running_the_compiler(launch, compiler, cold, tmp_path):
    env = cold | {"TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": 0}  # so that only kernels count
    runs = launch.ranks(2, readme_program("minimal compiling", tmp_path, COUNT_HITS), env=env)
    assert [records(run.succeeds().out, "cache") for run in runs] == [
        [{"hits": "0", "misses": "2"}],
        [{"hits": "2", "misses": "0"}],
    ]
    assert compiler.runs[1] > 0 and list(tmp_path.glob("cache1/??/*.main.so"))  # it built the kernel for itself


def test_the_call_of_run_tints_each_photo_and_carries_on_only_when_asked(quick, tmp_path):
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (4, 3), "white").save(tmp_path / "photos/x.jpg")
    (tmp_path / "tint.py").write_text(readme_code("run"))
    quick.python("tint.py", env=importing_the_scripts()).succeeds()
    assert torch.load(tmp_path / "tinted/x.jpg.pt").mean((1, 2)).tolist() == [1, 0.5, 0.25]
    quick.python("tint.py", env=importing_the_scripts()).fails("RESUME=1")
    quick.python("tint.py", env=importing_the_scripts() | {"RESUME": 1}).succeeds()


def test_the_lines_for_compile_shared_keep_the_ranks_alike_and_only_rank_0_compiles(launch, compiler, cold):
    setting = """
import torch
from torch.nn.parallel import DistributedDataParallel
build_model = lambda: torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU())
train_step = lambda model: model(torch.randn(8, 4)).sum().backward()
"""
    report = """
with torch.compiler.set_stance("fail_on_recompile"):
    train_step(model)
print([weight.grad.tolist() for weight in model.parameters()], flush=True)
torch.distributed.barrier()
__import__("os")._exit(0)
"""
    first, second = launch.program(setting + readme_code("compile_shared") + report, ranks=2, env=cold)
    assert first.succeeds().out == second.succeeds().out != "" and set(compiler.runs) == {0}
    assert not first.warnings + second.warnings


@pytest.mark.slurm
def test_the_slurm_diff_turns_an_error_into_one_job_of_two_ranks(sbatch, cluster, tmp_path):
    edited_copy(TRAIN, tmp_path, "load_datasets = lambda args: [draw_digits(128, 0)] * 2").rename(tmp_path / TRAIN.name)
    env = {"PATH": f"{Path(sys.executable).parent}:{cluster.env['PATH']}"}
    (tmp_path / "job.sh").write_text(readme_code("srun", fixed=False))
    assert "srun" in sbatch("job.sh", env=env).ends("FAILED", within=60).log
    (tmp_path / "job.sh").write_text(readme_code("srun"))
    (done,) = records(sbatch("job.sh", env=env).ends("COMPLETED").log, "done")
    assert done["world_size"] == "2"
