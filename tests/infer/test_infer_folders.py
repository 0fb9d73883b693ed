"""No file of a folder is misread, lost between copies or passed over in silence."""

import json
import os
import struct
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import INFER, edited_copy
from PIL import Image

import multi_gpu_inference as infer

GREY = np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.uint8)
PICTURE = Image.fromarray(GREY)
MORE = {"save_all": True, "append_images": [PICTURE.rotate(90)]}


def tiff(*pages):
    """8 x 8 grey pages of (bits, further tags), written by hand, since Pillow writes few of these."""
    data = b"II*\0" + struct.pack("<I", 264) + GREY.tobytes() * 4
    for index, (bits, more) in enumerate(pages, 1):
        tags = {256: 8, 257: 8, 258: bits, 259: 1, 262: 1, 273: 8, 278: 8, 279: 8 * bits} | more
        data += struct.pack("<H", len(tags))
        data += b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in sorted(tags.items()))
        data += struct.pack("<I", 0 if index == len(pages) else len(data) + 4)
    return lambda path: path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "save", "cause"),
    [
        *((f"x.{kind}", lambda path: PICTURE.save(path, **MORE), "2 pages") for kind in ("tif", "gif", "png", "webp")),
        ("signed8.tif", tiff((8, {339: 2})), "8-bit"),
        ("signed16.tif", tiff((16, {339: 2})), "16-bit"),
        ("inverted.tif", tiff((16, {262: 0})), "16-bit"),
        ("12.tif", tiff((12, {})), "12-bit"),
        ("32.tif", tiff((32, {})), "32-bit"),
        ("thumbnail first.tif", tiff((8, {254: 1, 256: 4}), (8, {})), "thumbnail"),
    ],
)
def test_an_image_that_pillow_would_misread_is_refused(tmp_path, name, save, cause):
    save(tmp_path / name)
    with pytest.raises(ValueError, match=cause):
        infer.load_tensor(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("with a preview.jpg", lambda path: PICTURE.save(path, "MPO", quality=100, **MORE)),
        ("with a thumbnail.tif", tiff((8, {}), (8, {254: 1, 256: 4}))),
        ("deep.pgm", lambda path: path.write_bytes(b"P5 8 8 4080 " + (GREY.astype(int) * 16).astype(">u2").tobytes())),
        ("browser.jfif", lambda path: PICTURE.save(path, quality=100)),
        *((f"x.{kind}", PICTURE.save) for kind in ("jp2", "tga", "pcx", "pnm", "gif")),
    ],
)
def test_an_image_that_pillow_reads_rightly_is_taken(tmp_path, share, name, save):
    save(tmp_path / name)
    assert share() == [name]
    np.testing.assert_allclose(infer.load_tensor(tmp_path / name), np.stack([GREY / 255] * 3), atol=0.01)


@pytest.mark.parametrize(
    "pixels", [GREY, np.dstack([GREY] * 3 + [GREY | 255]), GREY.astype(np.uint16) * 257], ids=["L", "RGBA", "16"]
)
def test_an_uncompressed_tiff_is_turned_as_its_tag_says(tmp_path, pixels):
    Image.fromarray(pixels[:5]).save(tmp_path / "x.tif", tiffinfo={274: 6})
    np.testing.assert_allclose(infer.load_tensor(tmp_path / "x.tif")[0], np.rot90(GREY[:5], -1) / 255, atol=1e-6)


@pytest.fixture
def share(monkeypatch, tmp_path):
    """The names that the command line gives to run()."""
    monkeypatch.setattr(infer, "run", lambda inputs, *_, already_split, **__: already_split and list(dict(inputs)))
    return lambda: infer.run_files(Namespace(inputs=tmp_path, shared=None, out_dir=tmp_path / "out"))


def test_what_is_transparent_is_laid_on_white():
    Image.new("RGBA", (1, 1), (255, 0, 0, 102)).save("pink.png")
    np.testing.assert_allclose(infer.load_tensor(Path("pink.png")).flatten(), [1, 0.6, 0.6], atol=0.01)
    for mode, clear in {"RGBA": None, "LA": None, "P": 0, "L": 0, "I;16": 0, "RGB": (0, 0, 0)}.items():
        Image.new(mode, (1, 1)).save("clear.png", transparency=clear)
        assert infer.load_tensor(Path("clear.png")).flatten().tolist() == [1, 1, 1], mode


def test_one_warning_counts_what_is_left_out(share, tmp_path, capsys):
    ours = json.dumps({"format": 1, "b": "", "weights": ""})
    files = {".manifest.json": ours, "app/.manifest.json": '{"name": 1}', "old/.manifest.json": ours}
    for name, text in (
        files | dict.fromkeys(["x.pt", "app/y.png", "old/z.pt", "a.npz", "b.NPZ", "c", ".d.png"], "")
    ).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "unmounted").symlink_to("nowhere")
    assert share() == ["app/y.png", "x.pt"]
    kinds = "2 .npz, 1 hidden, 1 without a suffix, 1 output folder, 1 broken link"
    assert capsys.readouterr().err == f"warning: left out 6 file(s) in {tmp_path}: {kinds}.\n"


def test_a_file_that_arrives_between_two_listings_costs_no_other_its_output(share, tmp_path):
    names = [f"{index:03}.png" for index in range(200)]
    for name in names[1:]:
        (tmp_path / name).touch()
    os.environ.update(RANK="0", WORLD_SIZE="2")
    first = share()
    (tmp_path / names[0]).touch()
    os.environ.update(RANK="1")
    assert sorted({*first, *share()} - {names[0]}) == names[1:] and 70 < len(first) < 130
    assert not set(first) & set(share())


HUNGRY = """
    class Hungry(nn.Module):
        def forward(self, a):
            if not isinstance(a, dict) and a.numel() > 2000:
                raise torch.OutOfMemoryError("out of memory")
            return {"twice": 2 * (a["twice"] if isinstance(a, dict) else a)}

    build_model = Hungry
"""


def test_bad_inputs_block_no_others_and_the_outputs_feed_the_next_run(python, tmp_path, hardware):
    (folder := tmp_path / "in").joinpath("blocked").mkdir(parents=True)
    for name, size in {"huge": 50, "a" * 250: 2, "blocked/x": 2, **{f"ok{i}": 30 for i in range(9)}}.items():
        np.save(folder / f"{name}.npy", np.ones((size, size)))
    os.mkfifo(folder / "camera.png")
    (tmp_path / "outputs").mkdir()
    (tmp_path / "outputs/blocked").touch()
    command = [edited_copy(INFER, tmp_path, HUNGRY), hardware.flag, "--nprocs=1"]
    run = python(*command, "--inputs=in")
    run.refuses("huge.npy is unsuitable", "name too long", "camera.png: it is a pipe", "File exists")
    assert (run.done["written"], run.done["failed"]) == ("9", "4")

    (tmp_path / "outputs/ok0.npy.pt").write_bytes(b"")  # as after a power cut
    run = python(*command, "--inputs=in").refuses("4 input(s) have no output")
    assert (run.done["written"], run.done["skipped"]) == ("1", "8")

    run = python(*command, "--inputs=outputs", "--out-dir=next").succeeds()
    assert [torch.load(path)["twice"].mean() for path in tmp_path.glob("next/*.pt")] == [4] * 9
    assert run.warnings == ["left out 1 file(s) in outputs: 1 without a suffix."]


def test_stop_carries_the_counts_and_the_cause_of_each_failure(go):
    PICTURE.save("good.png")
    Path("bad.png").touch()
    with pytest.raises(infer.Stop) as stop:
        go([("good", "good.png"), ("bad", "bad.png"), ("list", [1])], torch.nn.Identity())
    counts, failures = stop.value.counts, stop.value.failures
    assert (counts["written"], counts["skipped"], counts["failed"]) == (1, 0, 2) and len(failures) == 2
    assert "cannot identify image" in failures["bad"] and "found a list" in failures["list"]


def test_under_a_launcher_a_failed_copy_says_how_to_finish(tmp_path, capfd):
    os.environ.update(RANK="0", WORLD_SIZE="2")
    inputs = [("list", [1, 2]), ("text", "Some words.")]
    with pytest.raises(infer.Stop, match=r"no output: list, text.*remove the named inputs.*plain srun or plain python"):
        infer.run(inputs, None, tmp_path, device="cpu", already_split=True)
    assert "collate=" in capfd.readouterr().err
