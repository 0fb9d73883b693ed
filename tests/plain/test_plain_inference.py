"""plain_inference.py gives every result, in order, loses no finished line, and leaves no worker behind."""

import functools
import importlib
import inspect
import itertools
import json
import multiprocessing
import os
import random
import re
import resource
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from forked_jobs import Job
from harness import PLAIN_INFERENCE, ROOT, edited_copy, wait_until
from recipes import plain_inference
from recipes.plain_inference import predict
from tiny_models import save_tiny

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def on_the_cpu(outside_any_job, tmp_path, monkeypatch, request):
    if "gpus" not in request.fixturenames:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    monkeypatch.chdir(tmp_path)
    yield
    Job.close_all()
    assert not multiprocessing.active_children()


# ---- predict -------------------------------------------------------------------------------------


def obeying(device, b=None):
    """A model whose batches are (function, argument)."""
    return lambda batch: batch[0](batch[1], b)


def waits_for(name, _):
    wait_until(Path(name).exists)
    return "waited", os.getpid()


def touches(name, _):
    Path(name).touch()
    return name, os.getpid()


def test_results_come_in_order_a_stuck_batch_holds_up_no_other_limits_the_reading_ahead_and_shows_its_stack(
    monkeypatch, capfd
):
    def endless():
        yield waits_for, "go"
        for index in itertools.count(1):
            yield touches, str(index)

    def release():
        try:
            wait_until(lambda: Path("16").exists() and "in waits_for" in capfd.readouterr().err, 60)
            seen.extend(os.listdir())
        finally:
            Path("go").touch()

    monkeypatch.setattr(plain_inference, "PATIENCE", 1, raising=False)
    seen, threads = [], torch.get_num_threads()
    (thread := threading.Thread(target=release)).start()
    results = predict(obeying, endless(), nprocs=2)
    names, pids = zip(*itertools.islice(results, 40), strict=True)
    thread.join()
    assert names == ("waited", *map(str, range(1, 40))) and pids[0] not in pids[1:17] and len(seen) == 16
    assert torch.get_num_threads() == 1
    results.close()
    assert torch.get_num_threads() == threads


class Image(torch.Tensor):
    pass


def describes(row, b):
    x = row.clone().requires_grad_()
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad((x @ b).sum(), x)
    return gradient * x, type(row), row.untyped_storage().nbytes(), b.is_shared(), re.compile("needs copyreg")


def writes(_, b):
    b.numpy()[0] = 0  # which torch itself doesn't notice


def test_b_is_shared_and_read_only_views_and_subclasses_travel_alone_and_results_hold_no_file(capfd):
    rows, b = torch.rand(1000, 4), torch.rand(4, 2)
    batches = [(describes, row) for row in [*rows[:500], *rows[500:].as_subclass(Image)]]
    results, before = predict(functools.partial(obeying, b=b), [*batches, (writes, None)], nprocs=1), b.clone()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        kept = list(itertools.islice(results, 1000))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    torch.testing.assert_close(torch.stack([result[0] for result in kept]), rows * b.sum(1))
    assert {result[1:4] for result in kept} == {(torch.Tensor, 16, True), (Image, 16, True)}
    with pytest.raises(RuntimeError, match=r"batch 1000,.*write to a shared tensor"):
        next(results)
    assert torch.equal(b, before) and "in writes" in capfd.readouterr().err


def sampler(device):
    for seed in torch.manual_seed, np.random.seed, random.seed:
        seed(0)
    own = [random, np.random, random.Random(0), np.random.RandomState(0), np.random.default_rng(0)]
    options = {"generator": torch.Generator().manual_seed(0)}
    rand = functools.partial(torch.rand, (), dtype=torch.float64)
    return lambda _: [rand().item(), rand(**options).item(), *(source.random() for source in own)]


def test_no_noise_repeats_in_another_worker_or_run_although_the_code_seeds_every_generator():
    draws = []
    for nprocs in 2, 1:
        torch.manual_seed(0)
        draws += itertools.chain(*predict(sampler, range(50), nprocs))
    assert len(set(draws)) == 2 * 50 * 7


def raises(*_):
    threading.Thread(target=time.sleep, args=[1000]).start()  # which would keep its process from ending
    raise ValueError("a bug")


def dies_while_sending(*_):
    threading.Timer(1, os.kill, [os.getpid(), signal.SIGKILL]).start()
    Path("sending").touch()
    return bytes(50_000_000)


@slow
def test_a_worker_that_raises_names_its_batch_although_the_other_is_stuck():
    with pytest.raises(RuntimeError, match=r"(?s)batch 3,.*in raises.*a bug"):
        list(predict(obeying, [(waits_for, "never"), (touches, "1"), (touches, "2"), (raises, None)], nprocs=2))


@slow
def test_a_worker_that_is_killed_in_the_middle_of_sending_names_its_batch():
    results = predict(obeying, [(touches, "0"), (dies_while_sending, None)], nprocs=1)
    next(results)  # we now read nothing, so the worker is held up with its pipe full
    wait_until(lambda: Path("sending").exists() and not multiprocessing.active_children())
    with pytest.raises(RuntimeError, match=r"batch 1,.*has died"):
        next(results)


@slow
def test_a_worker_that_cannot_start_ends_it_however_large_b_is():
    Path("program.py").write_text(f"""
assert __name__ == "__main__", "no worker can import this"
import functools, numpy, sys
sys.path.append({str(PLAIN_INFERENCE.parent)!r})
from plain_inference import predict
print(list(predict(functools.partial(print, b=numpy.ones(10**6)), [1])))
""")
    Job("program.py").fails("no worker can import", within=60)


@slow
@pytest.mark.gpu(2)
def test_on_gpus_each_worker_has_its_own_and_the_caller_none(gpus, launch, tmp_path):
    """Without real GPUs this runs on the stand-in, so it asserts no computed value."""
    program = """
    import os, time, torch
    from plain_inference import build_for_json, CODE, predict

    class Image(torch.Tensor):
        pass

    class Placed(torch.nn.Linear):
        def forward(self, a):
            open(f"busy{os.getpid()}", "w").close()
            while sum(name.startswith("busy") for name in os.listdir()) < 2:  # so that each gets one batch
                time.sleep(0.1)
            good, bad = build_for_json(CODE, a.device)([b"{}", b"no JSON"])
            assert b"output" in good and "JSONDecodeError" in bad and torch.ones(1).cuda().device == a.device
            used = [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
            return super().forward(a), a.as_subclass(Image), used

    def build(device):
        return Placed(3, 3, device=device)

    if __name__ == "__main__":
        outputs, images, used = zip(*predict(build, torch.ones(2, 3), nprocs=2))
        assert all(x.is_cpu for x in outputs + images) and not torch.cuda.is_initialized()
        assert sorted(used) == [[0], [1]] and type(images[0]) is Image
    """
    shutil.copy(PLAIN_INFERENCE, tmp_path)
    launch.program(program).succeeds()


# ---- The whole command ---------------------------------------------------------------------------


def write_rows(rows, path="in"):
    if isinstance(rows, int):
        rows = [{"id": index, "text": "é" * (index % 7)} for index in range(rows)]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def expected(rows):
    with torch.no_grad():
        model = plain_inference.build_model(torch.device("cpu"))
        results = [result for first in range(0, len(rows), 100) for result in model(rows[first : first + 100])]
    return [{"input": row, "output": result} for row, result in zip(rows, results, strict=True)]


def output(path="out"):
    return list(map(json.loads, Path(path).read_bytes().splitlines()))


@pytest.fixture
def faulty(tmp_path):
    """A copy whose model runs the variable FAULT for each row."""
    edit = """
    signal = __import__("signal")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # as in a terminal: a background job would ignore it

    def build_model(device, real=build_model):
        model = real(device)
        fault = compile(os.getenv("FAULT", ""), "fault", "exec")
        return lambda rows: [exec(fault, globals(), row) for row in map(dict, rows)] and model(rows)
    """
    return edited_copy(PLAIN_INFERENCE, tmp_path, edit)


def test_rows_that_raise_or_kill_their_worker_are_named_the_others_done_and_a_rerun_tries_them_again(faulty):
    rows = write_rows(5000)
    run = Job(faulty, "in", "out", FAULT="1 / (id - 136); id != 2560 or os.kill(os.getpid(), 9)")
    run.fails("line 137 of IN failed: Traceback", "ZeroDivisionError", "line 2561 of IN failed: its worker has died")
    assert run.out == "incomplete kept=0 written=4998 failed=2\n"
    assert output() == expected([row for row in rows if row["id"] not in (136, 2560)])
    run = Job(faulty, "in", "out").succeeds()
    assert output() == expected(rows) and (run.out, run.err) == ("done kept=4998 written=2 failed=0\n", "")


@slow
def test_a_crash_in_every_row_ends_the_run_after_three(faulty):
    write_rows(1000)
    Job(faulty, "in", "out", FAULT="os.kill(os.getpid(), 9)").refuses("stopped, since 3 rows failed")


@slow
def test_a_worker_that_starts_after_an_edit_computes_nothing(faulty):
    write_rows(10)
    edits = "Path(__file__).write_text(Path(__file__).read_text().replace('seed(0)', 'seed(1)')); os._exit(1)"
    Job(faulty, "in", "out", FAULT=edits).fails("the model could not be built", "was edited during the run")
    assert output() == []


@slow
@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_a_second_job_is_refused_and_a_signal_to_the_first_leaves_no_worker_even_in_a_long_batch(
    launch, faulty, signum
):
    write_rows(200)
    stuck = {"FAULT": "if id == 130: open('stuck', 'w'); threading.Event().wait()"}
    run = launch.python(faulty, "in", "out", env=stuck).until(Path("stuck").exists)
    os.symlink("out", "link")
    Job(faulty, "in", "link").refuses("another job is writing")
    os.kill(run.pid, signum)
    run.fails(within=20)


# ---- The files, with the model in this process ---------------------------------------------------


@pytest.fixture
def rerun(monkeypatch):
    """Runs `main`, and returns the rows that it gave to the model. If it fails, so does this."""

    def build_model(device, real=plain_inference.build_model):
        model = real(device)
        return lambda rows: done.extend(rows) or rerun.spoil(rows, model(rows))

    def rerun(*flags, source="in", target="out"):
        done.clear()
        monkeypatch.setattr(sys, "argv", ["program", source, target, *flags])
        with pytest.raises(SystemExit) as stop:
            plain_inference.main()
        if stop.value.code:
            raise stop.value
        return list(done)

    done, rerun.spoil = [], lambda rows, results: results
    monkeypatch.setattr(plain_inference, "predict", lambda build, batches: map(build(torch.device("cpu")), batches))
    monkeypatch.setattr(plain_inference, "build_model", build_model)
    return rerun


def test_a_rerun_keeps_what_is_right_wherever_the_file_was_torn(rerun):
    rows = write_rows(2)
    rerun()
    whole = Path("out").read_bytes()
    for length, ending in itertools.product(range(len(whole) + 1), [b"", b"\0\xff\n"]):
        Path("out").write_bytes(whole[:length] + ending)
        finished = whole[: length + (not ending)].count(b"\n")  # a line is whole without its end, too
        assert rerun() == rows[finished:] and Path("out").read_bytes() == whole


@pytest.mark.parametrize(
    ("edit", "new"),
    [
        ("rows[70]['id'] = 70.0", [70]),
        ("rows[:] = rows[8:6:-1]", []),
        ("rows.clear()", []),
        ("rows += rows[:1]", [100]),
    ],
)
def test_after_an_edit_to_the_input_only_new_rows_are_done_and_no_finished_line_is_lost(rerun, capsys, edit, new):
    rows = write_rows(100)
    rerun()
    os.chmod("out", 0o600)
    Path("out.old1").write_text("from an earlier run")
    before = Path("out").read_text().splitlines()
    exec(edit)
    write_rows(rows)
    assert rerun() == [rows[index] for index in new] and output() == expected(rows)
    moved = [line for line in before if line not in Path("out").read_text().splitlines()]
    if moved:
        assert Path("out.old2").read_text().splitlines() == moved and "out.old2" in capsys.readouterr().err
    assert Path("out.old1").read_text() == "from an earlier run" and os.stat("out").st_mode & 0o777 == 0o600


def test_jsonl_as_people_save_it_gives_the_same_output_and_is_kept_by_a_rerun(rerun):
    rows = [{"text": "日本語 😀 \u2028 \x85 \ud83d"}, "only text", [1, float("inf")], {}, 0]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    Path("in").write_bytes(("\r\n" + "\r\n \r\n".join(lines)).encode("utf-8-sig", "backslashreplace"))
    assert rerun() == rows and rerun() == [] and output() == expected(rows)
    Path("out").write_text(Path("out").read_text().strip(), "utf-8-sig", newline="\r\n")
    assert rerun() == []


@pytest.mark.parametrize("bad", [b"{'id': 1}", '"é"'.encode("latin-1")])
def test_a_line_that_is_no_json_is_named_and_the_others_are_done(rerun, capsys, bad):
    rows = write_rows(200)
    lines = Path("in").read_bytes().splitlines()
    Path("in").write_bytes(b"\n".join([b"", *lines[:150], bad, *lines[150:]]))
    with pytest.raises(SystemExit):
        rerun()
    assert re.search("(?s)line 152 of IN failed.*DecodeError", capsys.readouterr().err) and output() == expected(rows)


def test_a_fault_in_every_row_ends_the_run_early_but_many_bad_rows_hold_up_no_rerun(rerun, capsys):
    rerun.spoil = lambda rows, results: [result for row, result in zip(rows, results, strict=True) if row["id"] % 2]
    for count in 400, 600:
        rows = write_rows(count)
        with pytest.raises(SystemExit, match=r"^1$"):
            rerun()
    assert output() == expected(rows[1::2]) and "kept=200 written=100 failed=300" in capsys.readouterr().out
    write_rows(5000)
    rerun.spoil = lambda *_: 1 / 0
    with pytest.raises(SystemExit, match=r"(?s)Traceback.*ZeroDivisionError.*stopped, since 400 rows failed"):
        rerun()


FOREIGN = [
    b'{"id": 1, "output": 2}\n',
    b'{"input": "theirs", "output": 2}\n',
    b"a,b\n1,2\n",
    b"no end",
    b"\x80PK",
    b"7\n",
]


@pytest.mark.parametrize("theirs", FOREIGN)
def test_another_programs_file_is_refused_and_untouched(rerun, theirs):
    write_rows(3)
    Path("out").write_bytes(theirs)
    for flags in [], ["--force"]:
        with pytest.raises(SystemExit, match="Give another OUT"):
            rerun(*flags)
    assert Path("out").read_bytes() == theirs


def test_the_input_is_refused_as_the_output(rerun):
    write_rows(3)
    os.symlink("in", "link")
    with pytest.raises(SystemExit, match="is the input"):
        rerun(target="link")
    assert len(output("in")) == 3


def test_a_file_system_may_lack_locks(rerun, monkeypatch, capsys):
    monkeypatch.setattr("fcntl.lockf", lambda *_: exec("raise OSError(37, 'No locks available')"))
    assert write_rows(3) == rerun() and "can't lock" in capsys.readouterr().err


def test_an_edit_or_another_flag_of_your_own_is_refused_with_both_ways_on_but_a_comment_is_not(tmp_path):
    def run(*flags, edit="", **options):
        return Job(edited_copy(PLAIN_INFERENCE, tmp_path, in_this_process, edit), "in", "out", *flags, **options)

    in_this_process = """
    def predict(build, batches):
        return map(build(torch.device("cpu")), batches)

    def parse_flags(real=parse_flags):
        return argparse.Namespace(**vars(real()), temperature=os.getenv("TEMPERATURE"))
    """
    write_rows(3)
    run().succeeds()
    write_rows(5)
    assert run("--batch-size=1", edit="# a comment").succeeds().out == "done kept=3 written=2 failed=0\n"
    write_rows(6)
    edit = "build_model = lambda device: lambda rows: [0] * len(rows)"
    run(edit=edit).refuses("another OUT", "--force")
    run(TEMPERATURE="2").refuses("another OUT", "--force")
    assert "kept=5 written=1" in run("--force", edit=edit).succeeds().out and "kept=6" in run(edit=edit).succeeds().out


def test_an_output_of_release_8d8bfaa_carries_on(rerun):
    shutil.copy(released := ROOT / "tests/released/plain-8d8bfaa/out.jsonl", "out")
    assert write_rows(6)[4:] == rerun() and output()[:4] == output(released) and len(output()) == 6


def tagger_and_writer(device):
    transformers = importlib.import_module("transformers")
    tag = transformers.pipeline("token-classification", "tagger", device=device, ignore_labels=[])
    write = transformers.pipeline("text-generation", "writer", device=device, max_new_tokens=3, do_sample=False)
    return lambda rows: [[tag(row), write(row)] for row in rows]


@slow
def test_pipelines_of_transformers_give_what_a_plain_loop_does(tmp_path):
    os.environ["HF_HUB_OFFLINE"] = "1"
    save_tiny("tagger", "bert", "AutoModelForTokenClassification")
    save_tiny("writer", "gpt2")
    rows = write_rows(["a b", "c", "h g f"])
    edit = "import importlib\n" + inspect.getsource(tagger_and_writer)
    Job(edited_copy(PLAIN_INFERENCE, tmp_path, edit, "build_model = tagger_and_writer"), "in", "out").succeeds()
    looped = json.loads(json.dumps(tagger_and_writer(torch.device("cpu"))(rows), default=float))
    assert [line["output"] for line in output()] == looped and len(looped[2][0]) == 3
