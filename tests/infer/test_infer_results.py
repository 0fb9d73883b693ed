"""Each input gets the output that a plain loop would give it, or is named."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import INFER
from outcomes import counts, failures, outputs, times
from PIL import Image

import multi_gpu_inference as infer


def test_the_demo_finds_every_template_and_can_be_run_twice(launch, quick, hardware):
    first = launch.python(INFER, hardware.flag)
    assert counts(first) == (200, 0) and (first.done["found"], first.err) == ("200", "")
    assert list(first.done) == ["written", "skipped", "failed", "items_per_s", "startup_s", "found"]
    assert Path("outputs/image000000.pt").stat().st_size < 49 * 49 * 4 + 2000  # and not the whole batch
    Path("outputs/image000000.pt").unlink()
    torch.save(torch.zeros(49, 49), "outputs/image000001.pt")  # so `found` has to be measured
    again = quick.python(INFER, hardware.flag)
    assert counts(again) == (1, 199) and again.done["found"] == "199"


def test_the_demos_model_gives_each_windows_correlation_and_zero_for_a_flat_one():
    rng, model = np.random.default_rng(0), infer.build_model()
    image, template = rng.random((12, 9)) + 1000, rng.random((3, 4))
    windows = np.lib.stride_tricks.sliding_window_view(image, template.shape)
    expected = [[np.corrcoef(window.ravel(), template.ravel())[0, 1] for window in row] for row in windows]
    np.testing.assert_allclose(model(torch.tensor(image)[None], torch.tensor(template))[0], expected, atol=1e-6)
    image[3:] = 0.7
    assert model(torch.tensor(image)[None], torch.tensor(template))[0, 3:].count_nonzero() == 0


@pytest.mark.parametrize(("model", "nprocs"), [("Model", 3), ("model", 1)], ids=["built by workers", "given"])
def test_nested_inputs_of_several_shapes_from_a_reused_buffer_give_a_plain_loops_outputs(task, hardware, model, nprocs):
    init = "self.net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.LayerNorm(4)).double()"
    forward = """
    assert b.pop("text") == ["é", None, 3]  # which no later batch must miss
    return {"score": self.net(a["x"]).mean(1) @ b["matrix"], "both": (a["id"][0], a["half"])}
    """
    main = f"""
    data = torch.rand(30, 3, 4).double()
    b = {{"matrix": data[0].T, "text": ["é", None, 3]}}
    torch.manual_seed(0)
    model, buffer = Model(), torch.empty_like(data[0])
    def inputs():
        for i, a in enumerate(data):
            x = buffer[: 1 + i % 3].copy_(a[: 1 + i % 3])
            yield f"{{i % 2}}/{{i}}", {{"x": x, "id": (np.array([i], ">i4"),), "half": a[0].bfloat16()}}
    go(inputs(), {model}, b, nprocs={nprocs}, batch_size=4, encode=None, suffix=None)
    for i, (name, a) in enumerate(inputs()):
        score = model.eval().net(a["x"]).mean(0) @ b["matrix"]
        expected = {{"score": score, "both": (torch.tensor([i]).int(), a["half"])}}
        torch.testing.assert_close(torch.load(f"out/{{name}}.pt"), expected, rtol=0, atol=1e-9)
    """
    assert counts(task(main, forward, init, DEVICE=hardware.device)) == (30, 0)


GREY = np.random.default_rng(0).integers(256, size=(40, 50), dtype=np.uint8)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("pickled code ran",)


def test_in_a_folder_as_people_keep_it_each_file_loads_right_or_is_named(quick):
    image, turned, folder = Image.fromarray(GREY), Image.Exif(), Path("in")
    turned[0x0112], sideways = 6, image.rotate(90, expand=True)

    def with_two_pages(path, **options):
        image.copy().save(path, **options, save_all=True, append_images=[image.rotate(180)])

    image.crop((9, 5, 21, 15)).save("b.png")
    good = {
        "x.png": image.save,
        "x.bmp": image.convert("RGB").save,
        "sub/été [1]/X.PNG": image.crop((0, 0, 30, 20)).save,
        "palette.png": lambda path: image.convert("P").save(path, transparency=bytes([254] * 256)),
        "cmyk.jpeg": lambda path: image.convert("CMYK").save(path, quality=100),
        "phone.JPG": lambda path: sideways.save(path, exif=turned, quality=100),
        "scan.tif": lambda path: sideways.save(path, tiffinfo={274: 6}),
        "with a preview.jpg": lambda path: with_two_pages(path, format="MPO", quality=100),
        "big-endian.npy": lambda path: np.save(path, np.asfortranarray(GREY.astype(">f8"))),
        "tensor.pt": lambda path: torch.save(torch.tensor(GREY).float().requires_grad_(), path),
    }
    bad = {
        "cut.png": lambda path: path.write_bytes((folder / "x.png").read_bytes()[:500]),
        "dangling.png": lambda path: path.symlink_to("nowhere"),
        "camera.png": os.mkfifo,
        "pages.tif": with_two_pages,
        "frames.gif": with_two_pages,
        "deep.tif": Image.fromarray(GREY.astype(np.uint16) * 16).save,
        "float.tif": Image.fromarray(GREY.astype(np.float32)).save,
        "small.png": image.crop((0, 0, 5, 5)).save,
        "x" * 250 + ".png": image.save,  # its output's name is too long
        "nan.pt": lambda path: torch.save(torch.full((40, 50), torch.nan), path),
        "dict.pt": lambda path: torch.save({"a": torch.ones(1)}, path),
        "code.pt": lambda path: torch.save(Payload(), path),
        "code.npy": lambda path: np.save(path, np.array([Payload()])),
    }
    ignored = dict.fromkeys([".hidden.png", ".cache/x.png", "iphone.HEIC"], Path.touch)
    for name, save in (good | bad | ignored | {"../elsewhere/y.png": image.save}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        save(folder / name)
    (folder / "link").symlink_to("../elsewhere")
    (folder / "sub/loop").symlink_to("..")

    args = [INFER, "--device=cpu", "--inputs=in", "--shared=b.png", "--out-dir=in/out", "--batch-size=32"]
    run = quick.python(*args).refuses(*(f"{name} failed" for name in bad), ".heic")
    assert (run.done["written"], run.done["failed"]) == ("11", "13") and not Path("pickled code ran").exists()
    for name in *good, "link/y.png":
        scores = torch.load(f"in/out/{name}.pt")
        assert divmod(int(scores.argmax()), scores.shape[1]) == (5, 9) and scores.max() > 0.999, name
    for name in bad:
        (folder / name).unlink()
    quick.python(*args).refuses("--resume")
    assert counts(quick.python(*args, "--resume")) == (0, 11)


def test_what_is_transparent_is_laid_on_white():
    Image.new("RGBA", (1, 1), (255, 0, 0, 102)).save("pink.png")
    np.testing.assert_allclose(infer.load_tensor(Path("pink.png")).flatten(), [1, 0.6, 0.6], atol=0.01)
    for mode, clear in {"LA": None, "P": 0, "L": 0, "RGB": (0, 0, 0)}.items():
        Image.new(mode, (1, 1)).save("clear.png", transparency=clear)
        assert infer.load_tensor(Path("clear.png")).flatten().tolist() == [1, 1, 1], mode


def test_an_input_that_fails_at_any_stage_is_named_and_its_batch_is_done_without_it(task):
    top = """
    def collate(texts):
        return torch.tensor([float(text) for text in texts])
    def encode(row):
        return as_json(60 // int(row))
    """
    forward = """
    assert sys.exception() is None  # it would hold on to the failed batch's memory
    if a.mul_(2).sum() > 20:  # in place, which a retry must not see
        raise torch.OutOfMemoryError("no room")
    if (a < 0).any():
        raise Unsuitable("negative")
    return a
    """
    main = """
    texts = ["1", "word", "2", "99", "6", "5", "3", "-1", "0", "1", Path("absent")]
    go(enumerate(texts), Model, collate=collate, encode=encode, batch_size=2)
    """
    causes = failures(task(main, forward, top=top))
    expected = {"1": "word", "3": "no room", "7": "negative", "8": "ZeroDivisionError", "10": "absent"}
    assert causes.keys() == expected.keys() and all(expected[name] in causes[name] for name in causes)
    assert outputs() == {"0": 30, "2": 15, "4": 5, "5": 6, "6": 10, "9": 30}


def test_an_input_that_load_gives_nothing_for_is_no_success(task):
    assert list(failures(task("go([('x', 'path')], Model, load=nothing)", top="def nothing(_): pass"))) == ["x"]


def test_with_collate_a_string_is_text_unless_there_is_a_load_for_it(task):
    Path("letter").write_text("hello")
    task("go([('x', 'letter')], Model, collate=list)").succeeds()
    task("go([('y', 'letter')], Model, collate=list, load=Path.read_text, out='read')").succeeds()
    assert (outputs(), outputs("read")) == ({"x": "letter"}, {"y": "hello"})


def test_a_collate_that_sorts_in_place_gives_each_output_its_own_name(task):
    top = """
    class Texts(list):
        def to(self, device):  # in place, and returning nothing
            self.device = device
    def longest_first(texts):
        texts.sort(key=len, reverse=True)
        return Texts(texts)
    """
    main = "go(((i, 'a' * i) for i in range(9)), Model, collate=longest_first)"
    task(main, "return [f'{text} on {a.device}' for text in a]", top=top).succeeds()
    assert outputs() == {str(i): "a" * i + " on cpu" for i in range(9)}


@pytest.mark.parametrize(
    ("options", "forward"),
    [
        ("load=into_buffer", "return a"),
        ("load=into_buffer, collate=torch.stack", "return a"),
        ("load=read_number, collate=partial(torch.stack, out=BATCH)", "time.sleep(0.05); return a"),
        ("load=read_number, encode=slowly", "return BATCH.copy_(a)"),
        ("load=read_number, encode=slowly", "return [{'x': row} for row in BATCH.copy_(a).numpy()]"),
    ],
)
def test_a_buffer_that_load_collate_or_the_model_reuses_spoils_no_output(task, options, forward):
    top = """
    ONE, BATCH = torch.zeros(1), torch.zeros(2, 1)
    def into_buffer(path):
        return ONE.copy_(read_number(path))
    def slowly(row):
        time.sleep(0.05)
        return as_json(row["x"] if type(row) is dict else row)
    """
    for i in range(6):
        Path(f"n{i}").write_text(str(i + 1))
    task(
        f"go([(f'n{{i}}', Path(f'n{{i}}')) for i in range(6)], Model, batch_size=2, {options})", forward, top=top
    ).succeeds()
    assert outputs() == times(1, 6)


@pytest.mark.parametrize("output", ["a.sum()", "a.T", "{'fine': a, 'not': a[:1]}", "['one']", "list(a)"])
def test_an_output_that_is_not_one_row_for_each_input_is_never_written(task, output):
    task(forward=f"return {output}").refuses("input")
    assert not outputs()


@pytest.mark.parametrize("names", [["a", "./a"], ["sub/../../a"], ["/a"]])
def test_names_that_would_lose_or_misplace_an_output_are_refused(task, names):
    task(f"go([(name, torch.ones(1)) for name in {names}], Model)").refuses("repeated, or leads out")


def test_no_two_batches_draw_the_same_noise_and_a_run_can_be_repeated(task, hardware):
    top = "random.seed(0), np.random.seed(0), torch.manual_seed(0)"
    forward = (
        "return torch.cat([torch.randn_like(a).cpu(), torch.tensor([[random.random(), np.random.rand()]] * 1)], 1)"
    )
    main = """
    go(numbers(16), Model, out="two", nprocs=2, batch_size=1)
    go(numbers(8), Model, out="resumed", batch_size=1)
    go(numbers(16), Model, out="resumed", batch_size=1, resume=True)
    go(numbers(16), Model, out="other", batch_size=1, seed=1)
    """
    task(main, forward, top=top, DEVICE=hardware.device).succeeds()
    assert outputs("two") == outputs("resumed")
    assert len(np.unique([*outputs("two").values(), *outputs("other").values()])) == 2 * 16 * 3


def test_generators_that_the_task_has_seeded_give_each_worker_other_noise(task):
    top = """
    import gc; gc.unfreeze()  # a quick fork hides torch's own generator
    OWN = random.Random(0), np.random.RandomState(0), np.random.default_rng(0)
    def load(path, generator):
        return torch.cat([torch.rand(1), torch.rand(1, generator=generator)])
    """
    forward = "meet(2); return torch.cat([a, torch.tensor([[own.random() for own in OWN]])], 1)"
    main = "go(enumerate('x' * 8), Model, load=partial(load, generator=torch.Generator()), nprocs=2, batch_size=1)"
    task(main, forward, top=top).succeeds()
    assert len(np.unique([*outputs().values()])) == 8 * 5


def test_dropout_is_never_on_by_accident_nor_off_against_the_callers_wish(task):
    go = "go([('x', torch.ones(99))], model, out=os.environ['OUT'])"
    task(f"model = nn.Sequential(nn.Dropout()).eval(); model[0].train(); {go}", OUT="a").refuses("Monte Carlo")
    task(f"model = nn.Sequential(nn.ReLU().eval(), nn.Dropout()); {go}", OUT="new").succeeds()
    task(
        f"model = Model().eval(); {go}", "return self.drop.train()(a)", "self.drop = nn.Dropout()", OUT="mc"
    ).succeeds()
    assert set(outputs("new")["x"]) == {1} and set(outputs("mc")["x"]) == {0, 2}


@pytest.mark.parametrize(("write", "most"), [("b['x'].mul_(2)", 2), ("b['x'].numpy()[0] = 2", 4)])
def test_a_model_that_writes_to_b_fails_the_run(task, write, most):
    main = "go(numbers(), Model, {'x': torch.ones(1)}, batch_size=1)"
    task(main, f"if a == 3: {write}\nreturn a * b['x']").refuses("wrote to b")
    assert len(outputs()) <= most
    task(main, f"if a == 3: {write}\nreturn a * b['x']", RESUME=1).refuses()


@pytest.mark.parametrize("b", ["torch.eye(2).to_sparse()", "torch.tensor([1j]).conj()", "{'x': {1}}"])
def test_a_b_that_cannot_be_compared_is_refused(task, b):
    run = task(f"go(numbers(), Model, {b})").fails()
    assert any(word in run.err.lower().splitlines()[-1] for word in ("sparse", "conjugate", "found a set"))


def test_workers_that_build_different_weights_stop_the_run(task):
    task("go(numbers(), Model, nprocs=2)", init="self.w = nn.Buffer(torch.tensor(os.getpid()))").refuses("weights")


def test_a_model_may_use_a_data_loader_with_workers_and_take_gradients(task):
    forward = """
    (a,) = torch.utils.data.DataLoader(a, len(a), num_workers=1)
    with torch.inference_mode(False), torch.enable_grad():
        a = a.clone().requires_grad_()
        return torch.autograd.grad(a.square().sum(), a)[0]
    """
    task(forward=forward).succeeds()
    assert outputs() == times(2)


def test_reading_in_several_threads_and_writing_both_overlap_the_model(task):
    top = """
    from collections import defaultdict
    EVENTS, READERS = defaultdict(threading.Event), {}
    def load(path):
        READERS.setdefault(0, threading.Barrier(2)).wait(30)
        EVENTS["read", int(path.name) // 2].set()
        return torch.tensor(int(path.name))
    def encode(row):
        assert row // 2 == 4 or EVENTS["running", int(row) // 2 + 1].wait(30)
        return b"0"
    """
    forward = """
    EVENTS["running", batch := int(a[0]) // 2].set()
    assert batch == 4 or EVENTS["read", batch + 1].wait(30)
    assert not EVENTS["read", batch + 3].wait(0.05)  # memory is bounded
    return a
    """
    main = "go([(i, str(i)) for i in range(10)], Model, load=load, encode=encode, batch_size=2, readers=2)"
    assert counts(task(main, forward, top=top)) == (10, 0)


@pytest.mark.parametrize("has_memfd", [True, False])
def test_workers_share_one_copy_of_b_and_of_the_weights_and_keep_their_writes_to_themselves(task, has_memfd):
    init = "self.weight, self.calls = nn.Parameter(torch.ones(25_000_000)), nn.Buffer(torch.zeros(1))"
    forward = """
    self.calls += b.max() * self.weight.max()
    meet(3)
    sizes = re.findall(r"^(?:Pss_Anon|Private_Dirty): +(\\d+)", Path("/proc/self/smaps_rollup").read_text(), re.M)
    meet(3, "measured")
    return [{"pid": os.getpid(), "calls": self.calls.item(), "own_mb": int(sizes[-1]) / 1024}]
    """
    main = f"""
    if not {has_memfd}:  # as on conda's Python, and on macOS
        vars(os).pop("memfd_create", None)
    go(numbers(12), Model(), torch.ones(25_000_000), nprocs=3, batch_size=1)
    """
    task(main, forward, init).succeeds()
    assert max(row["own_mb"] for row in outputs().values()) < 90  # each of the two has 100 MB
    assert len({row["pid"] for row in outputs().values() if row["calls"] == 1}) == 3
