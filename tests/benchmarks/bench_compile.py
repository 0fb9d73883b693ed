"""compile_shared against torch.compile: the time to compile, and the CPU time of each call afterwards."""

import resource
import sys
import tempfile
import time
from pathlib import Path

from compiling import CountingCompiler
from harness import COMPILE, ROOT, Launcher, edited_copy, records
from measuring import ENV, GPUS, PROGRAMS, Results, Round, in_turn, ranks, ratio, spread, table

GPT2 = """
    import transformers

    class GPT2(transformers.GPT2Model):
        def forward(self, x):
            return super().forward(inputs_embeds=x.view(2, 16, -1), use_cache=False).last_hidden_state[..., :8]

    def build_model(args):
        sizes = {"n_embd": args.hidden_size, "n_layer": args.num_layers, "n_head": 4, "vocab_size": 8}
        model = GPT2(transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
        model.wte.requires_grad_(False)  # unused, since the demo's inputs are vectors
        return model
"""
# Edits that turn the demo into what people run without it.
TORCH_COMPILE = """
    def compile_shared(model, warm_up, report, options, **_):
        compiled, began = torch.compile(model, options=options), time.monotonic()
        warm_up(compiled)
        report.update(source="compiled", compile_s=time.monotonic() - began)
        return compiled
"""
ONE_CACHE = """
    import contextlib

    def scratch_folder():
        os.makedirs("common", exist_ok=True)
        return contextlib.nullcontext(os.path.abspath("common"))
"""
SET_UPS = {  # ranks, edits and flags
    "1 rank, cold": (1, [TORCH_COMPILE], []),
    "2 ranks, shared": (2, [], ["--bundle=bundle"]),
    "2 ranks, one common cache": (2, [TORCH_COMPILE, ONE_CACHE], []),
    "GPT-2: 1 rank, cold": (1, [GPT2, TORCH_COMPILE], []),
    "GPT-2: 2 ranks, shared": (2, [GPT2], []),
}


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(launch: Launcher, count: int, edits: list[str], flags: list[str], demo: Path = COMPILE) -> dict[str, float]:
    compiler, script = CountingCompiler(launch.folder), edited_copy(demo, launch.folder, *edits)
    # Precompiled headers go to TMPDIR, where no run may find those of the run before.
    env = compiler.env | {"OMP_NUM_THREADS": 1, "TMPDIR": tempfile.mkdtemp(dir=launch.folder)}
    began, cpu = time.monotonic(), cpu_seconds()
    runs = launch.ranks(ranks(count), script, *flags, env=env)
    leader, *_ = [run.succeeds(900) for run in runs]
    first, *others = (float(line["compile_s"]) for line in records(leader.out, "rank="))
    result = {"rank0_s": first, "wall_s": time.monotonic() - began, "cpu_s": cpu_seconds() - cpu}
    return result | {"compiler_runs": compiler.runs.total()} | ({"follower_s": max(others)} if others else {})


def compiling(launch: Launcher, seed: int, _: Path) -> Round:
    for name in in_turn(list(SET_UPS), seed):
        yield name, measure(launch, *SET_UPS[name])
    yield "2 ranks, restart from a bundle", measure(launch, *SET_UPS["2 ranks, shared"])


def compiling_tables(results: Results) -> str:
    keys = ["rank0_s", "follower_s", "wall_s", "cpu_s", "compiler_runs"]
    rows = [
        [name, *(spread(result.get(key, []), int(key.endswith("_s"))) for key in keys)]
        for name, result in results.items()
    ]
    ratios = []
    for model in "", "GPT-2: ":
        cold, shared = results[f"{model}1 rank, cold"]["rank0_s"], results[f"{model}2 ranks, shared"]
        ratios += [[f"{model}Follower / cold", ratio(shared.get("follower_s", []), cold)]]
        ratios += [[f"{model}Rank 0 / cold", ratio(shared["rank0_s"], cold)]]
    shared, common = results["2 ranks, shared"], results["2 ranks, one common cache"]
    for label, key in ("CPU", "cpu_s"), ("Wall", "wall_s"):
        ratios += [[f"{label} time, shared / one common cache", ratio(shared[key], common[key])]]
    head = ["Set-up", "Rank 0, s", "Other rank, s", "Wall, s", "CPU, s", "Compiler runs"]
    return table(head, *rows) + "\n" + table(["Ratio", "Measured"], *ratios)


def calling(launch: Launcher, _: int, __: Path) -> Round:
    stand_in = [] if GPUS else [ROOT / "tests/pretend_gpus/run", 1]
    env = ENV | {"PYTHON": sys.executable, "TORCHINDUCTOR_CACHE_DIR": launch.folder / "cache"}
    for prefix, program in (stand_in, "static_launcher.py"), ([], "hook_guards.py"):
        done = launch.start(*prefix, sys.executable, PROGRAMS / program, env=env).succeeds().done
        yield program, {key: float(value) for key, value in done.items()}


def calling_table(results: Results) -> str:
    launches, calls = results["static_launcher.py"], results["hook_guards.py"]
    launch = f"A kernel's launch ({'GPU' if GPUS else 'stand-in'})"
    cases = {
        launch: (launches["plain"], launches["shared"]),
        f"{launch}, with `bundle_path=`": (launches["plain"], launches["moving"]),
        "A call of 200 tiny layers (CPU)": (calls["plain"], calls["shared"]),
    }
    rows = [[name, spread(plain, 1), spread(ours, 1), ratio(ours, plain)] for name, (plain, ours) in cases.items()]
    return table(["", "`torch.compile`, µs", "`compile_shared`, µs", "Ratio"], *rows)


BENCHMARKS = {"compile": (compiling, compiling_tables, 2), "launcher": (calling, calling_table, 2)}
