"""The README's mistakes fail as it says, its fixes work, and its recipes run. The code is taken from the README."""

import importlib.util
import os
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from compiling import NO_NEW_VARIABLES_WHILE_COMPILING, NO_PROBES
from harness import ROOT, TRAIN, edited_copy, free_port, readme_code, records
from PIL import Image
from torchvision import models
from training import NO_MIRRORS, SYNTHETIC, checkpoint

pytestmark = pytest.mark.slow


def test_mistake_spawn_passes_the_rank_first(launch):
    setting = "import torch.multiprocessing as mp\nworld_size, seed = 1, 0\n"
    mistaken = readme_code("spawn", fixed=False)
    launch.program(setting + mistaken).fails(re.search("TypeError: .*", mistaken)[0])
    assert launch.program(setting + readme_code("spawn")).succeeds().out == "0 of 1\n"


def test_mistake_unwatched_workers_lose_outputs_and_exit_0(launch, tmp_path):
    setting = """
import multiprocessing
mp = multiprocessing.get_context("fork")
queue = mp.SimpleQueue()
for item in [*range(10), None, None]:
    queue.put(item)

def work(queue):
    for item in iter(queue.get, None):
        assert item != 4
        open(f"{item}.output", "w").close()
"""
    launch.program(setting + readme_code("queue", fixed=False)).succeeds()
    assert len(list(tmp_path.glob("*.output"))) == 9
    launch.program(setting + readme_code("queue")).fails("worker.exitcode == 0")


@pytest.fixture
def cold(compiler, tmp_path):
    """An environment in which each rank has an empty cache, as on nodes of its own."""
    return compiler.env | NO_PROBES | {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache{rank}"}


def test_mistake_torchs_artifact_leaves_followers_running_the_compiler(launch, compiler, cold, tmp_path):
    setting = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, model, warm_up = dist.get_rank(), torch.nn.GELU(), lambda model: model(torch.ones(64))
"""
    hits = (
        "print(torch._dynamo.utils.counters['inductor']['fxgraph_cache_hit'], flush=True); dist.barrier(); os._exit(0)"
    )
    env = cold | {"TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": 0}  # so that only kernels count
    runs = launch.program(setting + readme_code("artifact", fixed=False) + hits, ranks=2, env=env)
    assert [run.succeeds().out for run in runs] == ["0\n", "1\n"]
    assert compiler.runs[1] > 0 and list(tmp_path.glob("cache1/??/*.main.so"))  # it built the kernel for itself


@pytest.mark.slurm
def test_mistake_sbatch_without_srun_waits_for_ranks_that_never_start(sbatch, cluster, tmp_path):
    (tmp_path / "train.py").write_text("""
import datetime, os, torch.distributed as dist
rank, size, seconds = (int(os.environ[name]) for name in ("SLURM_PROCID", "SLURM_NTASKS", "PATIENCE"))
dist.init_process_group("gloo", rank=rank, world_size=size, timeout=datetime.timedelta(seconds=seconds))
dist.barrier()
os._exit(0)
""")
    env = {"PATH": f"{Path(sys.executable).parent}:{cluster.env['PATH']}", "MASTER_ADDR": "127.0.0.1"}
    for fixed in False, True:
        (tmp_path / "job.sh").write_text(readme_code("srun", fixed))
        job = sbatch("job.sh", env=env | {"MASTER_PORT": str(free_port()), "PATIENCE": "60" if fixed else "2"})
        assert ("1/2 clients joined" in job.ends("COMPLETED" if fixed else "FAILED").log) != fixed


def test_recipes_fine_tune_on_an_image_folder_then_label_new_photos(launch, tmp_path, hardware):
    rng, classes = np.random.default_rng(0), ["ant", "bee", "cat"]
    for channel, name in enumerate(classes):
        paths = [f"photos/train/{name}/{index}.jpg" for index in range(6)] + [f"new/{name}.jpg"]
        for path in paths + [f"photos/test/{name}/0.jpg"] * (name != "ant"):  # the test set lacks the first class
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            pixels = rng.integers(30, size=(32, 40, 3)) + 200 * np.eye(3)[channel]
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / path)
    script = edited_copy(TRAIN, tmp_path, readme_code("finetune")).rename(tmp_path / "finetune.py")
    torch.manual_seed(0)
    backbone = models.resnet18(num_classes=3, norm_layer=partial(torch.nn.BatchNorm2d, momentum=1))
    prepare = models.ResNet18_Weights.DEFAULT.transforms()
    backbone(torch.stack([prepare(Image.open(path)) for path in tmp_path.glob("new/*")]))
    torch.save(backbone.state_dict(), tmp_path / "start")  # with fitting statistics, it stands in for pretraining
    args = [hardware.flag, "--epochs=10", "--lr=0.001", "--batch-size=16", "--checkpoint=run.pt", "--init-from=start"]
    done = launch.spawn(hardware.up_to(2), script, *args).succeeds().done
    assert (done["test_samples"], done["test_accuracy"]) == ("2", "1.0000")
    saved = checkpoint(tmp_path / "run.pt")
    assert saved["model"]["bn1.num_batches_tracked"] == 1 and len(saved["optimizer"]["state"]) == 2  # frozen
    launch.program(readme_code("predict")).succeeds()
    assert [(tmp_path / f"labels/{name}.jpg.txt").read_text() for name in classes] == classes


GPT2 = """
    import transformers

    def build_model():
        config = transformers.GPT2Config(vocab_size=256, n_embd=32, n_layer=1, n_head=2, n_positions=256)
        return transformers.GPT2LMHeadModel(config).eval()  # as from_pretrained leaves it
"""
needs_transformers = pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")


@pytest.mark.parametrize("model", ["own", pytest.param("transformers", marks=needs_transformers)])
def test_recipe_a_language_model_with_padding_and_micro_batches(launch, tmp_path, hardware, model):
    (tmp_path / "text.txt").write_text("".join("the quick brown fox jumps"[: i % 26] + "\r\n" for i in range(600)))
    edits = [readme_code("language model")]
    if model == "transformers":
        edits = [edits[0].replace('model(batch["tokens"])', 'model(batch["tokens"]).logits'), GPT2]
    args = [edited_copy(TRAIN, tmp_path, *edits), hardware.flag, "--batch-size", 32, "--micro-batch-size", 8]
    first, *_ = [run.succeeds() for run in launch.ranks(hardware.up_to(2), *args, "--epochs=4")]
    assert float(records(first.out, "done")[0]["test_loss"]) < 1  # guessing gives 5.5


def test_recipe_importing_compile_shared(launch, compiler, cold, hardware):
    report = "print(hash(tuple(x for weight in model.parameters() for x in weight.flatten().tolist())))"
    env = cold | ({"CUDA_VISIBLE_DEVICES": ""} if hardware.device == "cpu" else {})
    runs = launch.program(readme_code("compile_shared") + report, ranks=hardware.exactly(2), env=env)
    assert runs[0].succeeds().out == runs[1].succeeds().out != "" and set(compiler.runs) == {0}
    assert "warning:" not in runs[0].err + runs[1].err


def test_recipe_sharing_the_compile_in_a_copy_of_ddp_mnist(launch, compiler, cold, tmp_path, hardware):
    text = edited_copy(TRAIN, tmp_path, NO_MIRRORS, NO_NEW_VARIABLES_WHILE_COMPILING).read_text()
    for old, new in zip(
        *(readme_code("compiled training", fixed).split("\n\n") for fixed in (False, True)), strict=True
    ):
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    (tmp_path / "train.py").write_text(text)
    shutil.copy(ROOT / "compile_cache_share.py", tmp_path)
    data = ["--data-dir", os.path.abspath(os.environ["MNIST_DIR"])] if "MNIST_DIR" in os.environ else [SYNTHETIC]

    def accuracy(*args):
        runs = launch.ranks(hardware.exactly(2), "train.py", hardware.flag, *data, *args, env=cold)
        first, _ = [run.succeeds() for run in runs]
        return float(first.done["test_accuracy"])

    assert accuracy("--compile") == pytest.approx(accuracy(), abs=0.005) and set(compiler.runs) == {0}
