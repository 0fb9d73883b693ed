"""recipes/jsonl_rows.py gives each row one line, in order, and never loses a finished one."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from harness import ROOT

TWICE = "return [2 * row['x'] for row in rows]"
TRIPLE = TWICE.replace("2", "3")


def results(path="out.jsonl"):
    return [json.loads(line)["output"] for line in Path(path).read_text().splitlines()]


def test_rows_are_done_in_order_and_a_second_run_needs_a_resume_and_the_same_task(rows):
    assert (
        rows(range(150), model="rows[0]['more'] = 1\n" + TWICE).succeeds().out == "done kept=0 written=150 failed=0\n"
    )
    lines = [json.dumps({"input": {"x": x}, "output": 2 * x}) for x in range(150)]
    assert Path("out.jsonl").read_text().splitlines() == lines
    rows(range(160)).refuses("--resume")
    rows(None, "--resume", model=TRIPLE).refuses("different code", "--force", "out.jsonl and ", "out.jsonl.parts")
    assert len(results()) == 150
    assert rows(None, "--force", model=TRIPLE).succeeds().done["written"] == "10"
    assert rows(None, "--batch-size=3", model=TRIPLE, env={"RESUME": 1}).succeeds().done["kept"] == "160"
    Path("out.jsonl").unlink()  # with no OUT and no finished part, any task may start
    assert rows(range(3)).succeeds() and results() == [0, 2, 4]


def test_a_resume_compares_the_users_own_flags(rows):
    top = "def parse_flags(real=parse_flags):\n    return argparse.Namespace(**vars(real()), top_k=os.getenv('K'))"
    rows(range(3), top=top, env={"K": 1}).succeeds()
    rows(None, "--resume", top=top, env={"K": 2}).refuses("different settings")


def test_a_kill_loses_only_the_batches_under_way_and_a_second_job_is_refused(rows):
    model = "while rows[0]['x'] >= 40 and os.getenv('STUCK'): time.sleep(1)\n" + TWICE
    first = rows(range(90), "--batch-size=10", model=model, env={"STUCK": 1})
    first.until(lambda: len(list(Path().glob("out.jsonl.parts/*.part"))) == 4)
    rows(None, "--resume", model=model).refuses("another job")
    first.signal_all(signal.SIGKILL)
    first.fails()
    rows(None, model=model).refuses("out.jsonl and ", "out.jsonl.parts", "--resume")
    assert rows(None, "--resume", "--batch-size=7", model=model).succeeds().done["kept"] == "40"
    assert results() == list(range(0, 180, 2))


def test_a_row_that_fails_is_named_by_its_line_holds_up_no_other_and_is_tried_again(rows):
    Path("in.jsonl").write_text("[" * 5000 + '\n{"x": 1}\n\n{"x": null}\n{"x": 2\n{"x": 3}\n')
    for kept, written in (0, 2), (2, 0):
        run = rows(None, "--resume").fails("line 1 ", "line 4 ", "line 5 ", "TypeError")
        assert run.out == f"incomplete {kept=} {written=} failed=3\n" and results() == [2, 6]
    assert rows(range(4), "--resume").succeeds() and results() == [0, 2, 4, 6]


def test_after_every_row_has_failed_a_mended_model_may_start(rows):
    rows(range(3), model="return rows[1:] + rows[1:]").fails("line 3 ")
    assert rows(None).succeeds() and results() == [0, 2, 4]


def test_samples_of_one_prompt_never_repeat_also_after_a_resume(rows):
    for count in 100, 200:
        rows([1] * count, "--resume", "--batch-size=10", model="return torch.rand(len(rows), 2)").succeeds()
    assert len(set(map(tuple, results()))) == 200


def test_lines_whose_rows_are_gone_move_to_a_new_file(rows):
    rows(range(5)).succeeds()
    Path("out.jsonl.old1").write_text("another program's")
    assert rows([4, 9, 1], "--resume").succeeds().done["written"] == "1"
    assert (results(), results("out.jsonl.old2")) == ([8, 18, 2], [0, 4, 6])
    assert Path("out.jsonl.old1").read_text() == "another program's"


@pytest.mark.parametrize("theirs", ['{"id": 1, "output": "approved"}\n', "id,output\n"])
def test_another_programs_file_is_refused_and_untouched_even_with_force(rows, theirs):
    Path("out.jsonl").write_text(theirs)
    rows(range(3), "--force").refuses("another program")
    assert Path("out.jsonl").read_text() == theirs


def test_the_input_is_refused_as_the_output(rows):
    Path("in.jsonl").write_text('{"input": 1, "output": 2}\n')
    Path("out.jsonl").symlink_to("in.jsonl")
    rows(None, "--force").refuses("is the input")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ('{"x": 1}\r\n{"x": 2}\r\n'.encode("utf-16"), "UTF-16"),
        (json.dumps([{"x": 1}] * 3).encode(), "array"),
        (json.dumps([{"x": ["y"]}] * 3, indent=2).encode(), "no JSON"),
    ],
)
def test_a_file_that_is_no_jsonl_is_refused_as_a_whole(rows, data, cause):
    Path("in.jsonl").write_bytes(data)
    rows(None).refuses(cause)
    assert not Path("out.jsonl").exists()


def test_jsonl_as_people_save_it_gives_the_same_lines_and_is_kept_by_a_resume(rows):
    Path("in.jsonl").write_bytes('\ufeff{"x":"é\u2028"}\r\n\r\n\ufeff  {"x": 1}  '.encode())
    assert rows(None).succeeds() and results() == ["é\u2028" * 2, 2]
    assert rows(["é\u2028", 1], "--resume").succeeds().done["kept"] == "2"


def test_a_torn_output_of_an_earlier_release_carries_on(rows):
    shutil.copy(released := ROOT / "tests/released/plain-8d8bfaa/out.jsonl", "out.jsonl")
    Path("out.jsonl").write_text(released.read_text() + '{"input": {"id": 4}')
    Path("out.jsonl.digest").write_text("0" * 64)
    Path("in.jsonl").write_text("".join(json.dumps({"id": i, "text": "é" * i}) + "\n" for i in range(6)))
    rows(None).refuses("--resume")
    assert rows(None, "--resume", model="return [0] * len(rows)").succeeds().done["kept"] == "4"
    assert results() == [*results(released), 0, 0]
