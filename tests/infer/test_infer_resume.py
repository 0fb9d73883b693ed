"""Nothing stored is reused unless the user asks, a folder holds one task, and a resume does only what is needed."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from harness import ROOT, replaced
from outcomes import counts, failures, outputs, snapshot, times

ON_FILES = "go([(p.name, p) for p in map(Path, os.environ['FILES'].split())], Model, load=read_number, resume=True)"


def test_a_bare_rerun_stops_in_one_line_with_the_ways_on_and_changes_nothing(task):
    task().succeeds()
    before = snapshot()
    for env in {}, {"RESUME": 0}, {"RESUME": "yes"}, {"SLURM_RESTART_COUNT": 0, "TORCHELASTIC_MAX_RESTARTS": 0}:
        run = task(COUNT=5, **env).refuses("out/n0.json", "RESUME=1", "another folder", "delete")
        assert len(run.err.splitlines()) == 1 and snapshot() == before


@pytest.mark.parametrize("way", ["RESUME", "SLURM_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS", "resume", "force"])
def test_each_way_to_resume_starts_on_nothing_and_then_does_only_what_is_missing_or_empty(task, way):
    ask = {way: 1} if way.isupper() else {"main": f"go(numbers(), Model, {way}=True)"}
    assert counts(task(**ask)) == (4, 0)
    Path("out/n1.json").unlink()
    Path("out/n2.json").write_text("")  # as after a power cut
    assert counts(task(COUNT=5, **ask)) == (3, 2) and outputs() == times(1, 5)


def test_a_killed_run_resumes_although_its_log_is_torn(task):
    start = {"main": "go(numbers(), Model, nprocs=2)", "forward": "time.sleep(0.01); return a"}
    run = task(**start, COUNT=10**9).until(lambda: len(list(Path().glob("out/n*"))) > 20)
    run.signal_all(signal.SIGKILL)
    run.fails()
    with next(Path("out/.inputs").iterdir()).open("a") as log:
        log.write('["n4.json", "12')
    before, total = len(outputs()), len(outputs()) + 200
    assert counts(task(**start, COUNT=total, RESUME=1)) == (200, before) and outputs() == times(1, total)


def test_only_a_changed_input_is_redone_and_its_old_output_moves_aside(task):
    main = "go([*numbers(2), ('sub/n2', torch.tensor([int(os.environ['X'])]).bfloat16())], Model, resume=True)"
    for value, expected in (3, (3, 0)), (3, (0, 3)), (9, (1, 2)), (3, (1, 2)), (3, (0, 3)):
        assert counts(task(main, X=value)) == expected and outputs("out/sub") == {"n2": [value]}
    assert [outputs(path / "sub")["n2"] for path in sorted(Path("out/.stale").iterdir())] == [[3], [9]]


def write_numbers(folder, *values):
    Path(folder).mkdir(exist_ok=True)
    for index, value in enumerate(values):
        Path(folder, f"n{index}").write_text(str(value))
        os.utime(Path(folder, f"n{index}"), (1e9, 1e9))  # as after cp -p or tar
    return " ".join(f"{folder}/n{index}" for index in range(len(values)))


def test_a_file_is_known_by_its_contents_and_read_again_only_if_it_was_touched(task):
    top = (
        "sys.addaudithook(lambda event, args: event == 'open' and re.search(r'/n\\d$', str(args[0])) and emit('read'))"
    )
    assert counts(task(ON_FILES, top=top, FILES=write_numbers("in", 1, 2, 3))) == (3, 0)
    assert counts(task(ON_FILES, top=top, FILES=write_numbers("in", 1, 8, 3))) == (1, 2) and outputs()["n1"] == [8]
    files = write_numbers("copy", 1, 8, 3)
    for reads in 3, 0:
        run = task(ON_FILES, top=top, FILES=files)
        assert counts(run) == (0, 3) and run.out.count("read") == reads
    Path("copy/n0").unlink()  # an input that is gone has not changed
    Path("copy/n1").write_text("damaged")
    assert list(failures(task(ON_FILES, top=top, FILES=files))) == ["n1"] and outputs() == {"n0": [1], "n2": [3]}


def test_a_file_that_changes_while_it_is_being_done_is_redone(task):
    files, forward = write_numbers("in", 1), "if a == 1: Path('in/n0').write_text('2')\nreturn a"
    assert [counts(task(ON_FILES, forward, FILES=files)) for _ in range(3)] == [(1, 0), (1, 0), (0, 1)]
    assert outputs() == {"n0": [2]}


# ---- The task ------------------------------------------------------------------------------------

TASK = {
    "top": """
import helper
parser = argparse.ArgumentParser()
parser.add_argument("--shift", default=os.getenv("FLAG"))
parser.add_argument("--resume", default=os.getenv("RESUME"))
ARGS, WORDS, HERE = parser.parse_args([]), {"ant", "bee", "cat", "dog", "eel"}, os.path.dirname(__file__)
CONFIG = {"lengths": {word: len(word) for word in WORDS}, "more": [(os.getenv("GLOBAL"),)]}
PATTERN, LOCK, LOG, START = re.compile("a+"), threading.Lock(), logging.getLogger(__name__), time.time()
@dataclasses.dataclass
class Settings:
    scale: str = None
    tags: frozenset = frozenset(WORDS)
def build(depth):
    return Model()
def encode(row, digits):
    return as_json(row)
""",
    "init": """
self.settings, self.me, self._noted = Settings(os.getenv("ATTRIBUTE")), [self], hash("text")
self.library, self.scratch = logging.LogRecord("made", 0, "now", 0, "", (), None), torch.tensor(os.getpid())
self.layer = nn.Linear(1, 1)  # with random weights
self.layer.bias.data.fill_(int(os.getenv("WEIGHT", 0)))
""",
    "forward": """
with LOCK:  # a comment
    LOG.debug("%s", [ARGS.shift, CONFIG, PATTERN, HERE, helper.LIMIT])
START = 2  # no global
return helper.scale(a) * START
""",
    "main": """
env = os.getenv
model, b = partial(build, env("BUILDER")), {"text": env("B")}
go(numbers(), model, b, encode=partial(encode, digits=np.float32(env("PARTIAL", 0))), seed=int(env("SEED", 0)))
""",
}
HELPER = "import os, time\nLIMIT, LOADED = os.getenv('HELPERS'), time.time()\ndef scale(a):\n    return a\n"


@pytest.fixture
def begun(task):
    Path("helper.py").write_text(HELPER)
    task(**TASK).succeeds()


def test_a_resume_stops_on_any_change_to_the_task_and_force_goes_on(task, begun):
    before = snapshot()
    settings = dict.fromkeys(["ATTRIBUTE", "BUILDER", "PARTIAL"], "settings")
    changes = {"WEIGHT": "weights", "B": "different b", "SEED": "seed", "GLOBAL": "CONFIG", "FLAG": "ARGS"}
    for variable, name in (changes | settings | {"HELPERS": "LIMIT"}).items():
        run = task(**TASK, COUNT=5, RESUME=1, **{variable: 1}).refuses(name, "--force", "another folder", "delete")
        assert len(run.err.splitlines()) == 1 and snapshot() == before
    task(**TASK | {"forward": TASK["forward"].replace("= 2", "= 3")}, RESUME=1).refuses("code in __main__")
    Path("helper.py").write_text(HELPER.replace("return a", "return -a"))
    task(**TASK, RESUME=1).refuses("code in helper")

    forced = task(**TASK | {"main": TASK["main"].replace("seed=", "force=True, nprocs=2, seed=")}, COUNT=5, SEED=1)
    assert counts(forced) == (1, 4) and outputs() == times(2) | {"n4": [-10]}
    assert len(forced.warnings) == 1 and "code in helper, weights, seed" in forced.warnings[0]
    assert counts(task(**TASK, COUNT=5, SEED=1, RESUME=1)) == (0, 5)  # the folder is now that task's


def test_a_file_counts_as_it_was_imported_also_if_the_builder_imports_it(task):
    Path("late.py").write_text("SCALE = 1")
    init = "import late\nPath('task.py').write_text('an edit during the build')"
    task(init=init).succeeds()
    Path("late.py").write_text("SCALE = 2")
    task(init=init, RESUME=1).refuses("different code in late.")


def test_the_same_task_resumes_in_new_processes_whatever_its_comments_and_how_the_work_is_done(task, begun, launch):
    main = replaced(TASK["main"], {"seed=": "nprocs=2, batch_size=1, readers=2, resume=True, seed="})
    edited = TASK | {"main": main, "forward": replaced(TASK["forward"], {"a comment": "another\n"})}

    class FromHere:  # a worker's __file__ lacks the ./
        def python(self, name, env):
            return launch.python(f"./{name}", env=env)

    assert counts(task(**edited, by=FromHere(), COUNT=6, RESUME=1, PYTHONHASHSEED=7)) == (2, 4)


def test_new_inputs_need_no_resume_but_only_the_same_task_may_add_them(task):
    top = "SHARD = int(os.environ['SHARD'])  # as in a job array"
    start = {"main": "go(list(numbers(6))[SHARD::3], Model, os.getenv('B'))", "top": top}
    assert [counts(task(**start, SHARD=shard)) for shard in (0, 1)] == [(2, 0), (2, 0)]
    task(**start, SHARD=2, B="other").refuses("different b")
    assert len(outputs()) == 4


def test_a_folder_is_free_until_it_has_an_output(task):
    task(forward="1 / 0").fails()
    assert counts(task()) == (4, 0)


def test_of_two_tasks_that_both_find_the_folder_empty_only_one_writes_there(task):
    start = {"main": "go(numbers(16), Model, nprocs=2, batch_size=1)", "init": "self.scale = int(os.environ['SCALE'])"}
    first = task(**start, forward="meet(4); return a * self.scale", SCALE=2)
    first.until(lambda: len(list(Path().glob("*.met"))) == 2)
    task(**start, forward="meet(4); return a * self.scale", SCALE=3).succeeds()
    first.refuses("different settings")
    assert outputs() == times(3, 16)


def test_a_layer_may_note_something_that_differs_between_the_workers(task):
    assert counts(task("go(numbers(), Model, nprocs=2)", init="self.process = os.getpid()")) == (4, 0)


# ---- Globals that the workers don't see ----------------------------------------------------------

GLOBALS = """
import helper
from torchvision import transforms
FACTOR, CONFIG, MEAN, NET, LAZY, PATH = 1, {"total": 0}, torch.zeros(1), nn.BatchNorm1d(1), None, "weights"
class Options:
    gain = 1
    def __init__(self):
        self._values = {}
OPTIONS, RESIZE = Options(), transforms.Resize(1)
@torch.no_grad()
def scale(a):
    return a * FACTOR
STEPS = transforms.Compose([scale])
def build():
    assert PATH
    return Model()
"""


@pytest.mark.parametrize(
    "line",
    [
        "FACTOR = 2",
        "CONFIG['total'] = 1",
        "MEAN += 1",
        "NET.running_mean += 1",
        "NET.eval()",
        "LAZY = re.compile('a')",
        "PATH = 'other'",
        "Options.gain = 2",
        "OPTIONS._values['gain'] = 2",
        "RESIZE = transforms.Resize(2)",
        "helper.LIMIT = 2",
    ],
)
def test_a_global_that_was_set_at_run_time_is_named_with_the_cure(task, line):
    Path("helper.py").write_text(HELPER)
    forward = "return STEPS(a), [CONFIG, MEAN, NET, LAZY, OPTIONS, RESIZE, helper.LIMIT] and None"
    run = task(f"{line}\ngo(numbers(), build)", forward, top=GLOBALS).refuses("functools.partial")
    name = run.err.partition("another ")[2].partition(".")[0]
    assert name.lower() in line.lower() and name and not outputs()


def test_workers_get_the_callers_default_dtype(task):
    task("torch.set_default_dtype(torch.float64); go(numbers(1), Model)", "return torch.tensor([0.1])").succeeds()
    assert outputs() == {"n0": 0.1}


def test_a_global_under_the_guard_is_no_obstacle_until_a_worker_uses_it(task):
    forward = "return a if a < 3 else a * scale"
    task("scale = 2\ngo(numbers(), Model, batch_size=1)", forward).fails("'scale'", "functools.partial")
    assert "n0" in outputs()


# ---- Folders of earlier releases -----------------------------------------------------------------


def test_a_half_done_folder_of_the_first_format_resumes_and_its_b_and_weights_are_compared(task):
    shutil.copytree(ROOT / "tests/released/outputs-1", "out")
    top = f"sys.path.append({str(ROOT / 'tests')!r})\nfrom released.task import B, INPUTS, Model as Old"
    main = "go(INPUTS, {}, {}, encode=None, suffix=None, resume=True)"
    task(main.format("Old", "B + 1"), top=top).refuses("different b.")
    task(main.format("Model", "B"), top=top).refuses("different weights.")
    assert counts(task(main.format("Old", "B"), top=top)) == (2, 2)
    rows = [torch.load(f"out/sub/{i}.pt").tolist() for i in range(4)]
    assert rows == [[2 * (i + 2), 3 * (3 * i + 5)] for i in range(4)]


def test_a_half_done_folder_of_release_ea6c75f_resumes_and_its_files_are_compared(task):
    shutil.copytree(ROOT / "tests/released/outputs-ea6c75f", "out")
    Path("f0").write_text("1")
    Path("f1").write_text("7")  # it was 2
    main = """
    inputs = [("f0", "f0"), ("f1", "f1"), *((f"v{i}", torch.tensor([float(os.environ["V"])])) for i in range(2))]
    go(inputs, Model, {"scale": torch.tensor(3.0), "text": ["é", None]}, load=read_number)
    """
    start = {"main": main, "init": "self.weight = nn.Parameter(torch.tensor([[2.0]]))"}
    start["forward"] = "return a @ self.weight * b['scale']"
    task(**start, V=5).refuses("RESUME=1")
    assert counts(task(**start, V=5, RESUME=1)) == (2, 2)
    assert outputs() == {"f0": [6], "f1": [42], "v0": [30], "v1": [30]}
    assert counts(task(**start, V=6, RESUME=1)) == (2, 2)  # from then on, inputs in memory are compared too


@pytest.mark.parametrize(
    ("b", "layer", "key", "expected"),
    [
        ("{'x': (torch.ones(1), None), 'y': np.arange(2)}", "nn.Linear(1, 1)", "b", "a79cb18fcad9703a"),
        ("np.float64(2)", "nn.Linear(1, 1)", "b", "2d6cae42706f6fa4"),
        ("None", "nn.Linear(4, 4)", "weights", "a2396815591a5f08"),
        ("None", "nn.LSTM(40, 40)", "weights", "29ec05345565a147"),
    ],
)
def test_the_digests_of_other_kinds_of_b_and_of_quantised_weights_are_those_of_the_releases(
    task, b, layer, key, expected
):
    top = f"""
    def build():
        for weight in (layer := {layer}).parameters():
            weight.data = torch.linspace(-1, 1, weight.numel()).view(weight.shape)
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer))
    """
    task(f"go([], build, {b})", top=top).succeeds()
    assert json.loads(Path("out/.manifest.json").read_text())[key][:16] == expected
