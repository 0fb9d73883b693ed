"""A rerun redoes the inputs that have changed, stops if the task has, and otherwise resumes."""

import hashlib
import json
import os
import shutil
import time
from argparse import Namespace
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import INFER, ROOT, replaced
from PIL import Image
from released import task as released
from torch import nn

import multi_gpu_inference as infer


def numbers(count=4):
    return [(f"n{index}", torch.tensor([index + 1.0])) for index in range(count)]


def outputs(folder="out"):
    return {path.stem: torch.load(path).item() for path in Path(folder).glob("*.pt")}


def done(counts):
    return int(counts["written"]), int(counts["skipped"])


# ---- Inputs --------------------------------------------------------------------------------------


def test_only_a_changed_input_is_redone_and_its_old_output_is_kept_aside(go, capsys):
    go(inputs := numbers(), nn.Identity())
    for value in 9, 3:  # and back again: the latest stamp counts
        inputs[2][1].fill_(value)
        assert done(go(inputs, nn.Identity())) == (1, 3) and outputs() == {"n0": 1, "n1": 2, "n2": value, "n3": 4}
        assert done(go(inputs, nn.Identity())) == (0, 4)
    first, second = sorted(Path("out/.stale").iterdir())
    assert (outputs(first), outputs(second)) == ({"n2": 3}, {"n2": 9})
    told = [f"warning: 1 input(s) have changed. Their old outputs are in {path}." for path in (first, second)]
    assert capsys.readouterr().err.splitlines() == told


def test_inputs_that_differ_in_each_run_are_named_as_the_cause(go, capsys):
    for _ in range(2):
        assert done(go([(index, torch.rand(9)) for index in range(3)], nn.Identity())) == (3, 0)
    assert "must be the same in each run" in capsys.readouterr().err


def test_the_stamp_of_a_value_depends_on_all_of_it_and_on_nothing_else():
    one, grid = torch.ones(2), np.arange(4).reshape(2, 2)
    alike = [
        [one, torch.ones(2, 3)[:, 0]],
        [one.double()],
        [grid.T, grid.T.copy()],
        [grid],
        [np.ma.masked_equal(grid, 0)],
        [np.ma.masked_equal(grid, 1)],
        [{"a": 1, "b": {"x", "y"}}, {"b": {"y", "x"}, "a": 1}],
        [{"device": "phone"}],
        [{"device": "tablet"}],
        [["ab", "c"]],
        [["a", "bc"]],
        [[[one], one]],
        [[[one, one]]],
        [Image.new("L", (2, 2)), Image.new("L", (2, 2))],
        [Image.new("L", (2, 2), 1)],
        *([value] for value in (1, 1.0, True, "1", b"1", None, bytearray(b"1"), np.int8(1), Path("1"))),
    ]
    stamps = [set(map(infer.digest_of, values)) for values in alike]
    assert all(len(found) == 1 for found in stamps) and len(set.union(*stamps)) == len(alike)


def read_number(path):
    return torch.tensor([float((path / "part" if path.is_dir() else path).read_text())])


def write_numbers(folder, *values):
    Path(folder).mkdir(exist_ok=True)
    for index, value in enumerate(values):
        Path(folder, f"n{index}").write_text(str(value))
        os.utime(Path(folder, f"n{index}"), (1e9, 1e9))  # as after cp -p or tar


@pytest.fixture
def on_files(go):
    def run(folder, count=3):
        inputs = [(f"n{index}", Path(folder, f"n{index}")) for index in range(count)]
        return done(go(inputs, nn.Identity(), load=read_number))

    return run


def test_a_file_is_known_by_its_contents_and_read_again_only_if_it_was_touched(on_files, monkeypatch):
    write_numbers("in", 1, 2, 3)
    assert on_files("in") == (3, 0)
    write_numbers("in", 1, 8, 3)  # of the same size and time
    assert on_files("in") == (1, 2) and outputs()["n1"] == 8
    write_numbers("other", 1, 8, 9)
    assert on_files("other") == (1, 2) and outputs()["n2"] == 9
    shutil.copytree("other", "copy")
    shutil.copytree("out", "out_copy", copy_function=shutil.copy)
    shutil.rmtree("out")
    os.rename("out_copy", "out")
    assert on_files("copy") == (0, 3)
    monkeypatch.setattr(infer, "open", lambda *args, **_: pytest.fail(f"it read {args}"), raising=False)
    assert on_files("copy") == (0, 3)
    shutil.rmtree("copy")  # an input that is gone has not changed
    assert on_files("copy") == (0, 3)


def test_a_mistyped_folder_fails_the_rerun_and_costs_no_output(on_files):
    write_numbers("in", 1, 2, 3)
    on_files("in")
    with pytest.raises(infer.Stop, match="no output: n0, n1, n2") as stop:
        on_files("ni")
    assert "ni/n0 does not exist" in stop.value.failures["n0"]
    assert on_files("in") == (0, 3)


def read_and_edit(path):
    value = read_number(path)
    if value == 1:
        path.write_text("22")
    return value


def test_a_file_that_changes_while_it_is_being_done_is_redone(go):
    write_numbers("in", 1)
    for expected in (1, 0), (1, 0), (0, 1):
        assert done(go([("n0", "in/n0")], nn.Identity(), load=read_and_edit)) == expected
    assert outputs() == {"n0": 22}


def test_an_input_may_be_a_folder(on_files):
    Path("in/n0").mkdir(parents=True)
    for value, expected in (1, (1, 0)), (1, (0, 1)), (2, (1, 0)):
        Path("in/n0/part").write_text(str(value))
        assert on_files("in", 1) == expected and outputs() == {"n0": value}


def test_a_changed_input_that_fails_is_left_without_an_output(on_files):
    write_numbers("in", 1, 2, 3)
    on_files("in")
    write_numbers("in", 1, "damaged")
    for _ in range(2):
        with pytest.raises(infer.Stop, match="no output: n1"):
            on_files("in")
    assert outputs() == {"n0": 1, "n2": 3}


def test_a_log_that_a_kill_cut_short_costs_nothing(go):
    go(numbers(), nn.Identity())
    (log,) = Path("out/.inputs").iterdir()
    log.write_bytes(log.read_bytes() + b'["n4.pt", "12')
    assert done(go(numbers(5), nn.Identity())) == (1, 4)


@pytest.mark.slow
def test_a_rerun_over_20000_files_opens_only_the_one_that_was_touched_and_needs_little_memory(program):
    task = """
    import pathlib, sys, tracemalloc, torch
    from multi_gpu_inference import emit, run

    def load(path):
        return torch.tensor([float(path.read_text())])

    def encode(row):
        return b"x"

    def note(event, args):
        if event == "open" and str(args[0]).startswith("in/"):
            print(args[0], flush=True)

    if "rerun" in sys.argv:
        sys.addaudithook(note)
        tracemalloc.start()
    if __name__ == "__main__":
        inputs = ((index, f"in/n{index}") for index in range(int(sys.argv[1])))
        options = dict(load=load, encode=encode, nprocs=1, batch_size=500, device="cpu")
        counts = run(inputs, None, "out", model=torch.nn.Identity(), **options)
        emit("done", **counts, peak=tracemalloc.get_traced_memory()[1])
    """
    write_numbers("in", *range(20_000))
    peaks = []
    for had, count in (0, 2_000), (2_000, 20_000):
        assert done(program(task, str(count)).succeeds().done) == (count - had, had)
        Path("in/n7").touch()
        rerun = program(task, str(count), "rerun").succeeds()
        assert done(rerun.done) == (0, count) and rerun.out.splitlines()[:-1] == ["in/n7"]
        peaks.append(int(rerun.done["peak"]))
    assert peaks[1] - peaks[0] < 18_000 * 400


# ---- Folders of earlier releases -----------------------------------------------------------------


def test_a_half_done_output_folder_of_a_release_is_completed_and_guarded_from_then_on(go):
    shutil.copytree(ROOT / "tests/released/outputs-1", "out")
    counts = go(released.INPUTS, released.Model, released.B)
    assert list(counts) == ["written", "skipped", "failed", "items_per_s", "startup_s"] and done(counts) == (2, 2)
    for name, a in released.INPUTS:
        torch.testing.assert_close(torch.load(f"out/{name}.pt"), released.Model()(a, released.B))
    assert done(go([("sub/0", torch.zeros(2)), *released.INPUTS[1:]], released.Model, released.B)) == (1, 3)
    with pytest.raises(infer.Stop, match="different seed"):
        go(released.INPUTS, released.Model, released.B, seed=1)


def test_in_a_folder_of_a_release_only_a_file_that_is_newer_than_its_output_is_redone(on_files):
    write_numbers("in", 1, 2, 3)
    Path("out").mkdir()
    empty = {"b": hashlib.sha256(b"None").hexdigest(), "weights": hashlib.sha256().hexdigest()}
    Path("out/.manifest.json").write_text(json.dumps({"format": 1} | empty))
    for index in range(3):
        torch.save(torch.zeros(1), f"out/n{index}.pt")
    os.utime("in/n1", (time.time() + 9,) * 2)
    assert on_files("in") == (1, 2) and outputs() == {"n0": 0, "n1": 2, "n2": 0}


@pytest.mark.parametrize(
    ("manifest", "message"), [("{", "cannot read"), ('{"format": 2}', "format 2"), (None, "no .manifest.json")]
)
def test_a_folder_that_is_not_ours_is_refused_even_with_force(go, manifest, message):
    Path("out").mkdir()
    Path("out/old.pt").touch()
    if manifest:
        Path("out/.manifest.json").write_text(manifest)
    with pytest.raises(infer.Stop, match=f"{message}.*another --out-dir"):
        go([], nn.Identity(), force=True)


# ---- The task ------------------------------------------------------------------------------------

TASK = '''
import argparse, dataclasses, enum, functools, json, logging, os, random, re, sys, threading, time, warnings
from pathlib import Path
import numpy as np, torch
from torch import nn
import helper
from helper import COLUMNS
from multi_gpu_inference import Stop, emit, run

warnings.simplefilter("ignore")
SCALE, BATCH_SIZE = 2, 3
WORDS = {"ant", "bee", "cat", "dog", "eel"}
LENGTHS = {word: len(word) for word in WORDS}
PATTERN, LOCK, LOG = re.compile("a+"), threading.Lock(), logging.getLogger(__name__)
SEED = 13
SEEDED = np.random.default_rng(SEED)
UNSEEDED, HERE, CACHE, LAZY = random.Random(), Path(__file__).parent, {}, None
exec("def generated(): return 4")

class Mode(enum.Enum):
    FAST, EXACT = 1, 2

@dataclasses.dataclass
class Settings:
    mode: Mode = Mode.FAST
    tags: frozenset = frozenset(WORDS)

class Pipeline:  # no module, so its weights are in no state_dict()
    def __init__(self):
        self.net = nn.Linear(1, 1)
        self.net.weight.data.fill_(float(os.environ.get("WEIGHT", 1)))

@functools.cache
def cached():
    return 5

def times(factor):
    return lambda a: a * factor

halve = times(0.5)
nn.Tanh.extra_repr = lambda _: "patched"

class Model(nn.Module):
    """A docstring."""
    offset, rows = 6, [{1: 1, 2: 2}]

    def __init__(self, size=7):
        super().__init__()
        self.size, self.settings, self.me, self.pipeline = size, Settings(), [self], Pipeline()
        self.layers = nn.Sequential(nn.LeakyReLU(0.1), nn.Tanh())
        self.layers.register_forward_hook(lambda _, __, output: output + 8)
        self.register_buffer("mean", torch.zeros(1), persistent=False)
        wide = nn.Sequential(nn.Linear(50, 50))
        wide[0].weight.data[25, 25] = float(os.environ.get("QUANTISED", 0))  # which its repr leaves out
        self.quantised = torch.ao.quantization.quantize_dynamic(wide)

    @property
    def shift(self):
        return 9

    @functools.cached_property
    def gain(self):
        """It is computed once."""
        return 14

    @torch.no_grad()
    def forward(self, a, b):
        """Another."""
        from late import late
        with LOCK:  # a comment
            LOG.debug("%s", [PATTERN, LENGTHS, COLUMNS, SEEDED, UNSEEDED, HERE, BATCH_SIZE])
            LOG.debug("%s", [cached(), generated(), late()])
        return halve(helper.scale(a)) * SCALE

def load(path):
    global LAZY
    LAZY = LAZY or time.time()
    CACHE[path] = time.time()
    return torch.tensor([float(path.name)])

def collate(values):
    return torch.stack(values)

def encode(row, args, digits=3):
    return str(round(row.item(), digits)).encode()

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("count", type=int)
    parser.add_argument("--force", action="store_true")
    args = parser.parse_args()
    inputs = [(index, Path(str(index))) for index in range(vars(args).pop("count"))]
    args.style = "plain"
    cached()
    options = dict(load=load, collate=collate, encode=functools.partial(encode, args=args), suffix=".txt", seed=0)
    try:
        emit("done", **run(inputs, "b", "out", model=Model, nprocs=1, device="cpu", force=args.force, **options))
    except Stop as stop:
        sys.exit(f"error: {stop}")
'''
FILES = {
    "task.py": TASK,
    "helper.py": """
COLUMNS, FACTOR = dict(x=1, y=2), 10

def scale(a):
    return a * FACTOR

def unused():
    return 11
""",
    "late.py": "def late():\n    return 12\n",
}
EDITS = {
    "* SCALE": ("/ SCALE", "Model.forward"),
    "float(path.name)": ("-float(path.name)", "load"),
    "stack(values)": ("stack(values) + 1", "collate"),
    "digits=3": ("digits=4", "encode"),
    "args=args)": ("args=args, digits=3)", "encode.digits"),
    '"plain"': ('"bold"', "encode.args.style"),
    "seed=0": ("seed=1", "seed"),
    '"b", "out"': ('"c", "out"', "b"),
    "= 2, 3": ("= 3, 3", "SCALE"),
    '"eel"': ('"fox"', "LENGTHS"),
    '"a+"': ('"b+"', "PATTERN"),
    "SEED = 13": ("SEED = 0", "SEEDED"),
    "x=1, y=2": ("y=2, x=1", "COLUMNS"),
    "1: 1, 2: 2": ("2: 2, 1: 1", "Model.rows"),
    '"patched"': ('"again"', "Tanh.extra_repr"),
    "return 4": ("return 0", "generated"),
    "return 5": ("return 0", "cached"),
    "times(0.5)": ("times(0.25)", "halve"),
    "a * factor": ("a / factor", "halve"),
    "rows = 6": ("rows = 0", "Model.offset"),
    "model=Model": ("model=functools.partial(Model, size=1)", "model.size"),
    "output + 8": ("output", "model.layers"),
    "return 9": ("return 0", "Model.shift"),
    "return 14": ("return 0", "Model.gain"),
    "= Mode.FAST": ("= Mode.EXACT", "model.settings.mode"),
    "LeakyReLU(0.1)": ("LeakyReLU(0.2)", "model.layers.0.negative_slope"),
    "2), 10": ("2), 1", "FACTOR"),
    "a * FACTOR": ("a + FACTOR", "scale"),
    "return 12": ("return 0", "late"),
}


def write_task(changes=None):
    for name, text in FILES.items():
        Path(name).write_text(replaced(text, {old: new for old, new in (changes or {}).items() if old in text}))


def snapshot():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


def test_an_edited_task_is_named_and_nothing_is_written_until_it_is_forced(python):
    write_task()
    python("task.py", 2).succeeds()
    before = snapshot()
    cases = [({old: new}, {}, label) for old, (new, label) in EDITS.items()]
    cases += [({}, {"WEIGHT": "2"}, "model.pipeline.net.weight"), ({}, {"QUANTISED": "0.01"}, "model.quantised")]
    for changes, env, label in cases:
        write_task(changes)
        run = python("task.py", 3, env=env).refuses("out was made with different", "--out-dir", "--force (force=True)")
        assert label in run.err.partition("different")[2].partition(". Give")[0] and snapshot() == before, changes

    write_task({"* SCALE": "* 0"})
    assert done(python("task.py", 3, "--force").succeeds().done) == (1, 2)
    assert done(python("task.py", 4).succeeds().done) == (1, 3)  # the folder is now that task's
    assert [Path(f"out/{index}.txt").read_text() for index in range(4)] == ["0.0", "10.0", "0.0", "0.0"]


def test_the_same_task_resumes_in_a_new_process_whatever_its_comments_and_its_workers(launch):
    write_task()
    launch.python("task.py", 2, env={"PYTHONPATH": ROOT, "PYTHONHASHSEED": 1}).succeeds()
    harmless = {"a comment": "two\n            # lines", "A docstring": "New", '"""Another."""': "", "= 2, 3": "= 2, 4"}
    harmless |= {"nprocs=1": "nprocs=2, batch_size=1", "return 11": "return 0", "helper.scale(a)": "helper.scale(\na,)"}
    write_task(harmless | {"class Mode(": "def unrelated():\n    pass\n\nclass Mode(", "computed once": "kept"})
    Path("renamed.py").write_bytes(Path("task.py").read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    run = launch.python("out/../renamed.py", 5, env={"PYTHONPATH": ROOT, "PYTHONHASHSEED": 2})
    assert done(run.succeeds().done) == (3, 2)


def test_part_1_of_a_copy_is_the_users_code_and_the_machinery_is_not(python):
    def rerun(changes):
        Path("mine.py").write_text(replaced(INFER.read_text(), changes))
        return python("mine.py", "--num-inputs=2", "--nprocs=1", "--device=cpu")

    rerun({}).succeeds()
    assert done(rerun({"Tensor):\n        return value.detach()": "Tensor):\n        return value.data"}).done) == (
        0,
        2,
    )
    rerun({"torch.save(output, file)": "torch.save(-output, file)"}).refuses("different encode.")
    rerun({'"white"': '"black"'}).refuses("different load_image.")
    rerun({"clamp(-1, 1)": "clamp(0, 1)"}).refuses("different TemplateMatcher.forward.")
    assert python("mine.py", "--num-inputs=3", "--device=cpu", "--force").succeeds().done["found"] == "3"


class Holds(nn.Identity):
    def __init__(self, **settings):
        super().__init__()
        for name, value in settings.items():
            setattr(self, name, value)


@pytest.mark.parametrize(
    ("name", "first", "second", "counts"),
    [
        ("batch_size", 8, None, False),
        ("DEVICE", "cuda:1", torch.device("cpu"), False),
        ("readers", 1, 4, False),
        ("readers", nn.LeakyReLU(0.1), nn.LeakyReLU(0.2), True),
        ("device", "phone", "tablet", True),
        ("labels", {"cat": "c", "dog": "d"}, {"dog": "d", "cat": "c"}, True),
    ],
)
def test_a_setting_counts_unless_it_only_tells_how_the_work_is_done(go, name, first, second, counts):
    ways = {
        "attribute": lambda value: {"model": nn.Sequential(Holds(**{name: value}))},
        "keyword": lambda value: {"model": nn.Identity(), "load": partial(read_number, **{name: value})},
    }
    for folder, options in ways.items():
        go(numbers(1), out_dir=folder, **options(first))
        with pytest.raises(infer.Stop, match=f"different .*{name}") if counts else nullcontext():
            assert done(go(numbers(1), out_dir=folder, **options(second))) == (0, 1)


def test_a_refusal_names_the_flag_of_a_namespace_that_a_partial_holds(go):
    go(numbers(1), partial(nn.Identity, Namespace(limit=1)))
    with pytest.raises(infer.Stop, match=r"different build_model\.arg0\.limit\. "):
        go(numbers(1), partial(nn.Identity, Namespace(limit=2)))


def test_what_scikit_learn_leaves_to_chance_is_no_setting():
    def record(padding, field=1):  # its trees are arrays of padded records, and its vectorizers note an id()
        nodes = np.full(16, padding, np.uint8).view(np.dtype([("flag", "u1"), ("value", "f8")], align=True))
        nodes["flag"], nodes["value"] = field, 2
        model = Holds(nodes=nodes, _stop_words_id=padding)
        return infer.describe(infer.Task(model, None, None, None, None, 0), model)[0]

    assert record(0) == record(9) != record(9, field=0)


class Dated(nn.Identity):
    def __init__(self):
        super().__init__()
        self.built_at = time.time()


def test_a_value_that_differs_in_each_run_is_named(go):
    go(numbers(), Dated)
    with pytest.raises(infer.Stop, match=r"different model\.built_at\. "):
        go(numbers(), Dated)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [torch.compile, torch.jit.script])
def test_a_compiled_model_is_known_by_what_it_was_made_from(wrap):
    def record(slope):
        model = wrap(nn.LeakyReLU(slope))
        return infer.describe(infer.Task(model, None, None, None, None, 0), model)[0]

    assert record(0.1) == record(0.1) != record(0.2)


def test_a_folder_is_free_until_it_has_an_output(go):
    with pytest.raises(infer.Stop, match="NotImplementedError"):
        go(numbers(), nn.Module())
    assert done(go(numbers(), nn.Identity())) == (4, 0)


def test_two_runs_that_start_on_an_empty_folder_share_it_only_if_they_have_one_task(go):
    def after_another_run(folder, model):
        go([("theirs", torch.ones(1))], model, out_dir=folder)
        yield "ours", torch.ones(1)

    go(after_another_run("same", nn.Identity()), nn.Identity(), out_dir="same")
    with pytest.raises(infer.Stop, match="different weights"):
        go(after_another_run("other", nn.Linear(1, 1)), nn.Identity(), out_dir="other")
    assert (outputs("same").keys(), outputs("other").keys()) == ({"theirs", "ours"}, {"theirs"})


def test_a_producer_may_write_a_file_into_the_fresh_folder_even_if_it_then_fails(go):
    def with_notes(fails):
        torch.save(["a"], "out/names.pt")
        assert not fails
        yield "a", torch.ones(1)

    with pytest.raises(AssertionError):
        go(with_notes(True), nn.Identity())
    assert go(with_notes(False), nn.Identity())["written"] == 1


# ---- Globals that the workers don't see ----------------------------------------------------------

GLOBALS = """
import functools, sys, torch, helper
from multi_gpu_inference import Stop, run
FACTOR, START, PATH = 1, 1, "weights"
CONFIG = {{"shift": 0}}
FLOOR = 0
CEILING: int = 99
CACHE: dict = {{}}
LAZY = None

class Options:
    def __init__(self):
        self.keys = dict(a=1, b=2)

OPTIONS = Options()

def lazy():
    global LAZY
    LAZY = LAZY or {{"gain": 1}}
    return LAZY

@functools.cache
def cached():
    return {{"gain": 1}}

def clip(a):
    a[a < FLOOR] = 0
    CONFIG["last"] = CACHE[0] = clip.gain * lazy()["gain"] * cached()["gain"] * getattr(OPTIONS, "gain", 1)
    return a.clamp(max=CEILING)

clip.gain = 1

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.start = START

    def set_ceiling(self, value):
        global CEILING
        CEILING = value

    def forward(self, a):
        return helper.scale(clip(a)) * FACTOR + CONFIG["shift"] + self.start if a.item() else a * only_in_main

def build():
    assert PATH != "weights"
    return Model()

if __name__ == "__main__":
    a, model, only_in_main = 1, None, 1
    {}
    try:
        run([("x", torch.tensor([a]))], None, "out", model=model or Model(), nprocs=1, device="cpu")
    except Stop as stop:
        sys.exit(f"error: {{stop}}")
"""


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("FACTOR = 2", "another FACTOR"),
        ("CONFIG['shift'] = 1", "another CONFIG.shift"),
        ("FLOOR = 2", "another FLOOR"),
        ("Model().set_ceiling(0)", "another CEILING"),
        ("clip.gain = 2", "another clip.gain"),
        ("lazy()['gain'] = 2", "another LAZY"),
        ("cached()['gain'] = 2", "another cached().gain"),
        ("Options.gain = 2", "another Options.gain"),
        ("torch.set_default_dtype(torch.float64)", "another torch_settings().default_dtype"),
        ("torch.set_float32_matmul_precision('high')", "another torch_settings().matmul_tf32"),
        ("torch.backends.cudnn.allow_tf32 = False", "another torch_settings().cudnn_tf32"),
        ("torch.autocast('cpu').__enter__()", "another torch_settings().autocast"),
        ("helper.FACTOR = 2", "another FACTOR"),
        ("START, model = 2, Model", "another START"),
        ("PATH, model = 'other', build", "another PATH"),
        ("a = 0", "'only_in_main' is not defined"),
    ],
)
def test_a_global_that_was_set_at_run_time_is_named_with_the_cure(program, line, name):
    Path("helper.py").write_text(FILES["helper.py"])
    program(GLOBALS.format(line)).fails(name, "functools.partial")
    assert outputs() == {}


def test_a_setting_of_torch_at_the_top_of_the_file_is_part_of_the_task(program):
    Path("helper.py").write_text(FILES["helper.py"])
    plain = GLOBALS.format("pass")
    program(plain.replace("clip.gain = 1", "clip.gain = 1; torch.set_float32_matmul_precision('high')")).succeeds()
    program(plain).fails("made with different torch_settings().matmul_tf32")


@pytest.mark.parametrize(
    ("line", "output"),
    [
        pytest.param("START = 5", 15, id="it only went into building the given module"),
        pytest.param("cached()", 11, id="a cached result"),
        pytest.param("Model._checked = True", 11, id="a note such as transformers leaves on a subclass"),
        pytest.param("OPTIONS.keys['a'] = OPTIONS.keys.pop('a')", 11, id="another order, as from a set"),
    ],
)
def test_a_global_that_workers_need_not_see_is_no_obstacle(program, line, output):
    Path("helper.py").write_text(FILES["helper.py"])
    program(GLOBALS.format(line)).succeeds()
    assert outputs() == {"x": output}
