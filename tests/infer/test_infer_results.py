"""Inference writes what a plain loop would, for generated inputs and for folders as people keep them."""

import os
import re

import numpy as np
import pytest
import torch
from harness import INFER, edited_copy
from PIL import Image

import multi_gpu_inference as infer


def outputs(folder):
    return {str(path.relative_to(folder))[:-3]: torch.load(path) for path in folder.rglob("*.pt")}


def test_template_matching_equals_the_correlation_coefficient_of_each_window():
    rng = np.random.default_rng(0)
    for _ in range(20):
        (h, w), offset = rng.integers(2, 8, 2), rng.choice([0, 1000])
        image, template = rng.random((h + rng.integers(9), w + rng.integers(9))) + offset, rng.random((h, w))
        windows = np.lib.stride_tricks.sliding_window_view(image, (h, w))
        expected = [[np.corrcoef(window.ravel(), template.ravel())[0, 1] for window in row] for row in windows]
        got = infer.build_model()(torch.tensor(image)[None], torch.tensor(template))[0]
        np.testing.assert_allclose(got, expected, atol=1e-6)


def test_flat_regions_and_flat_templates_give_zero_not_nan():
    torch.manual_seed(0)
    image, template, model = torch.full((1, 300, 300), 0.7), torch.rand(7, 7), infer.build_model()
    assert model(image, template).count_nonzero() == 0
    image[0, :20] = torch.rand(20, 300)
    assert model(image, template)[0, 20:].count_nonzero() == 0
    assert model(image, template)[0, :20].count_nonzero() == 20 * 294
    assert model(image, torch.full((7, 7), 0.1)).count_nonzero() == 0


def test_the_demo_finds_every_template_and_a_rerun_does_only_what_is_missing(launch, tmp_path, hardware):
    done = launch.python(INFER, hardware.flag).succeeds().done
    assert (done["written"], done["skipped"], done["failed"], done["found"]) == ("200", "0", "0", "200")
    first, second, *rest = sorted((tmp_path / "outputs").glob("*.pt"))
    assert first.stat().st_size < 49 * 49 * 4 + 2000
    times = [path.stat().st_mtime_ns for path in rest]
    first.unlink()
    torch.save(torch.zeros(49, 49), second)  # so `found` has to be measured
    done = launch.python(INFER, hardware.flag).succeeds().done
    assert (done["written"], done["skipped"], done["found"]) == ("1", "199", "199")
    assert times == [path.stat().st_mtime_ns for path in rest]


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_that_reaches_the_end(launch):
    in_terminal = "import pty, sys; sys.exit(bool(pty.spawn([sys.executable, *sys.argv[1:]])))"
    size = {"TQDM_NCOLS": 80, "TQDM_NROWS": 24}  # this terminal has none
    env = size | {"TQDM_MININTERVAL": 0, "TQDM_MINITERS": 1}  # draw every update
    out = launch.python("-c", in_terminal, INFER, "--nprocs=1", env=env).succeeds().out
    shown = [int(count) for count in re.findall(r"(\d+)/200 \[", out)]
    assert shown == sorted(shown) and (shown[0], shown[-1]) == (0, 200)


USERS_MODEL = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.LayerNorm(4))
            self.unseeded = nn.Parameter(torch.tensor(float(os.getpid())))

        def forward(self, a, b):
            assert torch.is_inference_mode_enabled()
            return self.layers(a).mean(1) @ b + self.unseeded

    def build_model():
        return Net().double()

    def main():
        data = torch.rand(30, 3, 4, dtype=torch.float64)
        torch.manual_seed(0)
        b, model = data[0].T, build_model().eval()
        inputs = {f"{i % 2}/{i}": a[: 1 + i % 3] for i, a in enumerate(data)}
        with torch.inference_mode():
            torch.save({name: model(a[None], b)[0] for name, a in inputs.items()}, "expected")

        def reusing_one_buffer(buffer=torch.empty_like(data[0])):
            for name, a in inputs.items():
                yield name, buffer[: len(a)].copy_(a)

        run(reusing_one_buffer(), b.clone(), "out", nprocs=int(sys.argv[1]), device=sys.argv[2], batch_size=4)
"""


@pytest.mark.parametrize("count", [1, 3])
def test_a_users_model_and_generator_give_the_outputs_of_a_plain_loop(python, tmp_path, hardware, count):
    python(edited_copy(INFER, tmp_path, USERS_MODEL), count, hardware.device).succeeds()
    torch.testing.assert_close(outputs(tmp_path / "out"), torch.load(tmp_path / "expected"), rtol=0, atol=1e-9)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("pickled code ran",)


def test_a_folder_as_people_keep_it(python, tmp_path, hardware):
    rng, folder = np.random.default_rng(0), tmp_path / "in"
    grey = rng.integers(256, size=(40, 50), dtype=np.uint8)
    image, turned = Image.fromarray(grey), Image.Exif()
    turned[0x0112] = 6
    image.crop((9, 5, 21, 15)).save(tmp_path / "b.png")
    good = {
        "x.png": image.save,
        "x.bmp": image.convert("RGB").save,
        "sub/été 1/X.PNG": image.crop((0, 0, 30, 20)).save,
        "palette.png": lambda path: image.convert("P").save(path, transparency=bytes([254] * 256)),
        "alpha.png": image.convert("LA").save,
        "deep.png": Image.fromarray(grey.astype(np.uint16) * 200 + 300).save,
        "deep.tif": Image.fromarray((grey.astype(np.uint16) * 200 + 300).astype(">u2")).save,
        "float.tiff": Image.fromarray(grey / np.float32(255)).save,
        "cmyk.jpeg": lambda path: image.convert("CMYK").save(path, quality=100),
        "phone.JPG": lambda path: image.rotate(90, expand=True).save(path, exif=turned, quality=100),
        "big-endian.npy": lambda path: np.save(path, np.asfortranarray(grey.astype(">f8"))),
        "tensor.pt": lambda path: torch.save(torch.tensor(grey).float().requires_grad_(), path),
    }
    bad = {
        "empty.png": lambda path: path.touch(),
        "cut.png": lambda path: path.write_bytes((folder / "x.png").read_bytes()[:500]),
        "dangling.png": lambda path: path.symlink_to("nowhere"),
        "small.png": image.crop((0, 0, 5, 5)).save,
        "nan.pt": lambda path: torch.save(torch.full((40, 50), torch.nan), path),
        "vector.npy": lambda path: np.save(path, np.zeros(9)),
        "dict.pt": lambda path: torch.save({"a": torch.ones(1)}, path),
        "code.pt": lambda path: torch.save(Payload(), path),
        "code.npy": lambda path: np.save(path, np.array([Payload()])),
    }
    ignored = dict.fromkeys([".hidden.png", ".cache/x.png", "notes.txt"], lambda path: path.touch())
    for name, save in (good | bad | ignored | {"../elsewhere/y.png": image.save}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        save(folder / name)
    (folder / "link").symlink_to("../elsewhere")
    (folder / "sub/loop").symlink_to("..")

    args = [INFER, hardware.flag, "--inputs=in", "--shared=b.png", "--out-dir=in/out", "--batch-size=32"]
    run = python(*args).refuses(*bad, "9 input(s) have no output")
    assert (run.done["written"], run.done["failed"]) == ("13", "9")
    assert "Warning" not in run.err and not (tmp_path / "pickled code ran").exists()
    maps = outputs(folder / "out")
    assert set(maps) == {*good, "link/y.png"}
    for name, scores in maps.items():
        assert divmod(int(scores.argmax()), scores.shape[1]) == (5, 9) and scores.max() > 0.999, name
    for name in bad:
        (folder / name).unlink()
    done = python(*args).succeeds().done
    assert (done["written"], done["skipped"]) == ("0", "13")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--inputs=empty --shared=in/a.npy", "no inputs in empty"),
        ("--inputs=absent --shared=in/a.npy", "cannot list --inputs"),
        ("--inputs=in --shared=absent.npy", "cannot read --shared absent.npy"),
        ("--inputs=in", "needs a template. Give --shared"),
        ("--inputs=in --shared=in/a.npy --out-dir=in", "can't be --out-dir"),
        ("--inputs=in --shared=in/a.npy --out-dir=in/a.npy/out", "cannot write"),
    ],
)
def test_unusable_paths_are_refused(python, args, message):
    os.mkdir("empty")
    os.mkdir("in")
    np.save("in/a.npy", np.eye(3))
    python(INFER, *args.split()).refuses(message)


@pytest.mark.parametrize("names", [["a", "./a"], ["../a"], ["sub/../../a"], ["/a"]])
def test_names_that_would_lose_or_misplace_an_output_are_refused(tmp_path, names):
    with pytest.raises(infer.Stop, match="repeated, or leads out"):
        infer.run([(name, torch.eye(4)) for name in names], torch.eye(3), tmp_path, nprocs=1)
