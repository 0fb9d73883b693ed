"""plain_inference.py gives every result, in order, or ends promptly and leaves no worker behind."""

import functools
import importlib
import itertools
import json
import multiprocessing
import os
import re
import resource
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import PLAIN_INFERENCE, edited_copy, wait_until
from recipes import plain_inference
from recipes.plain_inference import predict
from tiny_models import save_tiny

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def on_the_cpu(outside_any_job, tmp_path, monkeypatch):
    """test_cuda_paths.py runs the program on GPUs."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    monkeypatch.chdir(tmp_path)
    yield
    assert not multiprocessing.active_children()


def obeying(device, b=None):
    """A model whose batches are (function, argument)."""
    return lambda batch: batch[0](batch[1], b)


def waits_for(name, _):
    wait_until(Path(name).exists)
    return "waited", os.getpid()


def touches(name, _):
    Path(name).touch()
    return name, os.getpid()


def describes(row, b):
    x = row.clone().requires_grad_()
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad((x @ b).sum(), x)
    return gradient * x, row.untyped_storage().nbytes(), b.is_shared(), re.compile("needs copyreg")


def test_results_come_in_order_while_a_free_worker_takes_the_next_batch_and_few_are_read_ahead():
    def endless():
        yield waits_for, "9"
        for index in itertools.count(1):
            read.append(index)
            yield touches, str(index)

    read, threads = [], torch.get_num_threads()
    results = predict(obeying, endless(), nprocs=2)
    names, pids = zip(*itertools.islice(results, 40), strict=True)
    assert names == ("waited", *map(str, range(1, 40))) and pids[0] not in pids[1:10] and len(read) < 40 + 20
    assert torch.get_num_threads() == 1
    results.close()
    assert torch.get_num_threads() == threads


@slow
def test_a_stuck_batch_stops_the_reading_ahead():
    def endless():
        yield waits_for, "go"
        for index in itertools.count(1):
            yield touches, str(index)

    def release():
        wait_until(Path("16").exists)
        time.sleep(1)
        seen.extend(os.listdir())
        Path("go").touch()

    seen = []
    (thread := threading.Thread(target=release)).start()
    assert next(predict(obeying, endless(), nprocs=2))[0] == "waited"
    thread.join()
    assert len(seen) == 16


@slow
def test_b_is_shared_views_travel_alone_gradients_work_and_thousands_of_results_hold_no_file():
    rows, b = torch.rand(3000, 4), torch.rand(4, 2)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        results = list(predict(functools.partial(obeying, b=b), ((describes, row) for row in rows)))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    torch.testing.assert_close(torch.stack([result[0] for result in results]), rows * b.sum(1))
    assert {result[1:3] for result in results} == {(16, True)}


def raises(*_):
    threading.Thread(target=time.sleep, args=[1000]).start()  # which would keep its process from ending
    raise ValueError("a bug")


def dies_while_sending(*_):
    threading.Timer(1, os.kill, [os.getpid(), signal.SIGKILL]).start()
    Path("sending").write_text(str(os.getpid()))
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
def test_a_worker_that_cannot_start_ends_it_however_large_b_is(launch):
    program = """
    assert __name__ == "__main__", "no worker can import this"
    import functools, numpy
    from plain_inference import predict
    print(list(predict(functools.partial(print, b=numpy.ones(10**6)), [1])))
    """
    launch.program(program, env={"PYTHONPATH": PLAIN_INFERENCE.parent}).fails("no worker can import", within=60)


def write_rows(count, path="in"):
    rows = [{"id": index, "text": "é" * (index % 7)} for index in range(count)]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def expected(rows):
    with torch.no_grad():
        model = plain_inference.build_model(torch.device("cpu"))
        results = [result for first in range(0, len(rows), 100) for result in model(rows[first : first + 100])]
    return [{"input": row, "output": result} for row, result in zip(rows, results, strict=True)]


def output():
    return list(map(json.loads, Path("out").read_bytes().splitlines()))


def with_fault(folder, action):
    edit = f"""
    import signal

    signal.signal(signal.SIGINT, signal.default_int_handler)  # as in a terminal: a background job would ignore it

    def build_model(device, real=build_model):
        model = real(device)

        def faulty(rows):
            if rows[0]["id"] == 25_600:
                {action}
            return model(rows)

        return faulty
    """
    return edited_copy(PLAIN_INFERENCE, folder, edit)


def test_50000_lines_become_one_file_in_order_although_a_worker_is_killed(launch, tmp_path):
    rows = write_rows(50_000)
    launch.python(with_fault(tmp_path, "os.kill(os.getpid(), 9)"), "in", "out").fails("batch 400,", within=60)
    assert 24_000 < len(output()) <= 25_600
    run = launch.python(PLAIN_INFERENCE, "in", "out").succeeds()
    assert output() == expected(rows) and run.err == ""


@slow
@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_the_caller_leaves_no_worker_even_in_a_long_batch(launch, tmp_path, signum):
    write_rows(30_000)
    run = launch.python(with_fault(tmp_path, "open('stuck', 'w'); threading.Event().wait()"), "in", "out")
    run.until(Path("stuck").exists)
    os.kill(run.pid, signum)
    run.fails(within=20)


@pytest.fixture
def rerun(monkeypatch):
    """The demo with its model in this process. Returns the rows that it did."""

    def predict(build, batches):
        model = torch.no_grad()(build(torch.device("cpu")))
        return (done.extend(batch) or model(batch) for batch in batches)

    def rerun(source="in", target="out"):
        done.clear()
        plain_inference.main(source, target)
        return done

    done = []
    monkeypatch.setattr(plain_inference, "predict", predict)
    return rerun


def test_a_rerun_keeps_what_is_right_wherever_the_file_was_torn(rerun):
    rows = write_rows(3)
    rerun()
    whole = Path("out").read_bytes()
    for length, ending in itertools.product(range(len(whole) + 1), [b"", b"\0\xff\n"]):
        Path("out").write_bytes(whole[:length] + ending)
        assert rerun() == rows[whole[:length].count(b"\n") :] and Path("out").read_bytes() == whole


@pytest.mark.parametrize(
    ("edit", "kept"),
    [("rows[70]['id'] = 70.0", 70), ("del rows[3]", 3), ("del rows[90:]", 90), ("rows.append(None)", 100)],
)
def test_an_edited_input_is_never_stale(rerun, edit, kept):
    rows = write_rows(100)
    rerun()
    exec(edit)
    Path("in").write_text("\n".join(map(json.dumps, rows)))
    assert rerun() == rows[kept:] and output() == expected(rows)


def test_jsonl_as_people_save_it_gives_the_same_output_and_is_kept_by_a_rerun(rerun):
    rows = [{"text": "日本語 😀 \u2028 \x85 \ud83d"}, "only text", [1, float("inf")], {}, 0]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    Path("in").write_bytes(("\r\n" + "\r\n \r\n".join(lines)).encode("utf-8-sig", "backslashreplace"))
    assert rerun() == rows and output() == expected(rows) and rerun() == []


@pytest.mark.parametrize("bad", [b"{'id': 1}", '"é"'.encode("latin-1")])
@pytest.mark.parametrize("done_before", [False, True])
def test_a_bad_line_is_named_and_what_was_done_is_kept(rerun, bad, done_before):
    rows = write_rows(200)
    if done_before:
        rerun()
    lines = Path("in").read_bytes().splitlines()
    Path("in").write_bytes(b"\n".join([b"", *lines[:150], bad, *lines[150:]]))
    with pytest.raises(SystemExit, match="line 152 of in is not JSON"):
        rerun()
    assert output() == expected(rows)[: 200 if done_before else 128]


def test_an_output_that_is_the_input_or_another_file_of_rows_is_untouched(rerun):
    write_rows(3)
    write_rows(3, "other")
    os.symlink("in", "link")
    before = Path("in").read_bytes()
    with pytest.raises(SystemExit, match="link is the input"):
        rerun(target="link")
    with pytest.raises(KeyError, match="output"):
        rerun("other", "in")
    assert Path("in").read_bytes() == before


def test_too_few_results_write_no_line(rerun, monkeypatch):
    write_rows(3)
    monkeypatch.setattr(plain_inference, "build_model", lambda _: lambda rows: [np.float32(1)] * 2)
    with pytest.raises(ValueError, match="shorter"):
        rerun()
    assert output() == []


def tagger_and_writer(device):
    transformers = importlib.import_module("transformers")
    tag = transformers.pipeline("token-classification", "tagger", device=device, ignore_labels=[])
    write = transformers.pipeline("text-generation", "writer", device=device, max_new_tokens=3, do_sample=False)
    return lambda rows: [[tag(row), write(row)] for row in rows]


@slow
def test_pipelines_of_transformers_give_what_a_plain_loop_does(monkeypatch, capfd):
    os.environ["HF_HUB_OFFLINE"] = "1"
    save_tiny("tagger", "bert", "AutoModelForTokenClassification")
    save_tiny("writer", "gpt2")
    rows = ["a b", "c", "h g f"]
    Path("in").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setattr(plain_inference, "build_model", tagger_and_writer)
    plain_inference.main("in", "out")
    looped = json.loads(json.dumps(tagger_and_writer(torch.device("cpu"))(rows), default=float))
    assert [line["output"] for line in output()] == looped and len(looped[2][0]) == 3
