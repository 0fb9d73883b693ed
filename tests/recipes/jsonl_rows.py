"""Run a model on each line of a JSONL file, on every GPU of one machine.

python jsonl_rows.py IN.jsonl OUT.jsonl             # writes {"input": row, "output": result} lines
python jsonl_rows.py IN.jsonl OUT.jsonl --resume    # does only the rows that have no line yet

Put your model into `build_model`. To sample text from a language model:

    def build_model(device):
        from transformers import pipeline

        write = pipeline("text-generation", "distilbert/distilgpt2", device=device)
        options = {"do_sample": True, "max_new_tokens": 20, "return_full_text": False}
        return lambda rows: [write(row["prompt"], **options)[0]["generated_text"] for row in rows]

Finished batches wait in the folder OUT.parts, and go into OUT at the end, in the order of IN. Keep
that folder: it records the code and your flags, and a resume stops if those have changed. That the
weights and other files are unchanged is your word.
"""

import argparse
import fcntl
import itertools
import json
import os
import shutil
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from multi_gpu_inference import HOW_TO_START_ANEW, Stop, at_least, emit, is_told_to_resume, run

Place = tuple[Path, int]  # a finished line's file and offset. The lines might not fit in memory.


def build_model(device: torch.device) -> Callable[[list], list]:
    """Returns a function from a list of rows to one result for each. Every worker calls this."""
    model = torch.nn.EmbeddingBag(256, 3, padding_idx=0).to(device).eval()

    def score(rows: list) -> list:
        texts = [torch.tensor(list(json.dumps(row).encode())) for row in rows]
        return model(torch.nn.utils.rnn.pad_sequence(texts, batch_first=True).to(device)).tolist()

    return score


def parse_flags() -> argparse.Namespace:
    """`build_model` can call this too, for flags that you add. A resume compares those."""
    parser = argparse.ArgumentParser(description="Runs the model on each line of a JSONL file.")
    parser.add_argument("source", metavar="IN", type=Path, help="a JSON value on each line")
    parser.add_argument("target", metavar="OUT", type=Path, help="gets a line for each")
    parser.add_argument("--batch-size", type=at_least(1), default=64, help="rows (default: 64)")
    parser.add_argument("--resume", action="store_true", help="keep the lines that OUT has")
    parser.add_argument("--force", action="store_true", help="resume although the task has changed")
    return parser.parse_args()


class Rows(torch.nn.Module):
    """One input of run() is a batch of rows by their line numbers, and its output is one part."""

    def __init__(self, flags: dict[str, Any]) -> None:
        super().__init__()
        self.flags = flags  # so that a resume compares them
        self.device = torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device
        self.model = build_model(self.device)

    @torch.inference_mode(False)  # so that a model can take gradients, with torch.enable_grad()
    @torch.no_grad()
    def forward(self, batches: list[dict[int, bytes]]) -> list[str]:
        return [self.lines_for(rows) for rows in batches]

    def lines_for(self, rows: dict[int, bytes]) -> str:
        """A row that fails gets a blank line."""
        try:
            results = self.model([json.loads(text.decode()) for text in rows.values()])
            inputs = map(json.loads, rows.values())  # parsed anew: a model may change its rows
            pairs = ({"input": x, "output": y} for x, y in zip(inputs, results, strict=True))
            return "".join(json.dumps(pair, default=lambda x: x.tolist()) + "\n" for pair in pairs)
        except Exception:
            if self.device.type == "cuda":
                torch.cuda.synchronize()  # raises again if the error has left CUDA unusable
            if len(rows) == 1:
                sys.stderr.write(f"line {min(rows)} of IN failed: {traceback.format_exc(-3)}")
                return "\n"
        return "".join(self.lines_for({number: text}) for number, text in rows.items())


def read_rows(path: Path) -> dict[int, bytes]:
    """By line number. One bad line is a row that fails, but a file of another kind is refused."""
    lines = (line.removeprefix(b"\xef\xbb\xbf") for line in path.read_bytes().splitlines())
    rows = {number: text for number, text in enumerate(lines, 1) if text.strip()}
    texts = list(rows.values())
    if texts and not key_of(texts[0]) and not key_of(texts[-1]):
        cause = "it is UTF-16" if b"\0" in texts[0] else "its first and last lines are no JSON"
        raise Stop(f"{path} is no JSONL: {cause}. It needs one JSON value on each line, in UTF-8.")
    if len(texts) == 1 and key_of(texts[0]).startswith("["):
        raise Stop(f"{path} is no JSONL: it is one JSON array. `jq -c '.[]'` gives its rows.")
    return rows


def key_of(text: bytes) -> str:
    """The same however a row is spaced or escaped, and empty if it is no JSON."""
    with suppress(ValueError, RecursionError):
        return json.dumps(json.loads(text.decode()))
    return ""


def lines_in(path: Path) -> Iterator[tuple[Place, bytes]]:
    with path.open("rb") as file:
        while line := file.readline():
            yield (path, file.tell() - len(line)), line


def finished_lines(files: list[Path]) -> dict[str, list[Place]]:
    """By the key of their row. One that a kill has torn has the empty key."""
    places = defaultdict(list)
    for path in files:
        kinds = set()
        for place, line in filter(lambda pair: pair[1].strip(), lines_in(path)):
            try:
                pair = json.loads(line)
            except (ValueError, RecursionError):
                kind = "torn"
            else:
                kind = "ours" if type(pair) is dict and [*pair] == ["input", "output"] else "other"
            kinds.add(kind)
            places[json.dumps(pair["input"]) if kind == "ours" else ""].append(place)
        if "other" in kinds or kinds == {"torn"}:
            raise Stop(f"{path} holds lines of another program. Give another OUT.")
    return places


def write_lines(places: Iterable[Place], target: Path, folder: Path) -> None:
    """Whenever we are killed, `target` is either as it was, or whole."""
    with open(temporary := folder / ".merging.tmp", "wb") as out:
        if target.exists():
            shutil.copymode(target, temporary)
        for path, group in itertools.groupby(places, lambda place: place[0]):
            with path.open("rb") as file:
                for _, offset in group:
                    file.seek(offset)
                    out.write(file.readline().rstrip() + b"\n")
        out.flush()
        os.fsync(out)
    temporary.replace(target)


def complete(args: argparse.Namespace, rows: dict[int, bytes], target: Path, folder: Path) -> None:
    parts = sorted(folder.glob("*.part"))
    earlier = finished_lines([target, *parts] if target.exists() else parts)
    anew = f"To redo all, give another OUT, or delete both {target} and {folder}."
    if earlier and not (args.resume or args.force or is_told_to_resume()):
        raise Stop(f"{target} has been begun. To carry on, give --resume or RESUME=1. {anew}")
    if not earlier:  # run() lets any task take a folder that has no file
        for path in *parts, folder / "taken":
            path.unlink(missing_ok=True)

    places: dict[int, Place] = {}
    for lines in earlier.values():
        lines.reverse()  # so that pop() gives the first
    for number, text in rows.items() if earlier else ():
        if (key := key_of(text)) and earlier.get(key):
            places[number] = earlier[key].pop()
    kept, todo = len(places), [number for number in rows if number not in places]
    # A batch's noise comes from its name, so no name may be that of a batch in an earlier run.
    starts = range(0, len(todo), args.batch_size)
    batches = {f"{kept}-{len(parts)}-{todo[i]}": todo[i : i + args.batch_size] for i in starts}
    inputs = ((name, {number: rows[number] for number in batch}) for name, batch in batches.items())
    model = partial(Rows, vars(args) | {"source": None, "target": None})
    options: dict = {"collate": list, "encode": str.encode, "suffix": ".part", "batch_size": 1}
    options |= {"total": len(batches), "already_split": True, "resume": True, "force": args.force}
    try:
        run(inputs, None, folder, model=model, **options)
    except Stop as stop:
        raise Stop(str(stop).replace(HOW_TO_START_ANEW, anew)) from None

    for name, batch in batches.items():
        part = zip(batch, lines_in(folder / f"{name}.part"), strict=True)
        places |= {number: place for number, (place, line) in part if line.strip()}
    if strays := sorted(itertools.chain(*earlier.values())):
        names = (Path(f"{target}.old{count}") for count in itertools.count(1))
        write_lines(strays, aside := next(name for name in names if not name.exists()), folder)
        print(f"{len(strays)} line(s) match no row of IN, and move to {aside}.", file=sys.stderr)
    (folder / "taken").touch()
    write_lines((places[number] for number in sorted(places)), target, folder)
    for path in folder.glob("*.part"):
        path.unlink()
    failed = len(rows) - len(places)
    emit("incomplete" if failed else "done", kept=kept, written=len(places) - kept, failed=failed)
    sys.exit(1 if failed else 0)


def main() -> None:
    args = parse_flags()
    rows, target = read_rows(args.source), args.target.resolve()  # or we would replace a link
    if target.exists() and (target.samefile(args.source) or not target.is_file()):
        raise Stop(f"{target} is the input, or is no file. Give another OUT.")
    (folder := Path(f"{target}.parts")).mkdir(parents=True, exist_ok=True)
    with open(folder / ".lock", "a") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise Stop(f"another job is writing {target}. Give each an OUT of its own.") from None
        except OSError as error:
            print(f"warning: no lock, so run only one job on {target}: {error}", file=sys.stderr)
        complete(args, rows, target, folder)


if __name__ == "__main__":
    try:
        main()
    except (Stop, OSError) as error:
        sys.exit(f"error: {error}")
