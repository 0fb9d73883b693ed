"""The time to compile: compile_shared against torch.compile."""

import time

from compiling import CountingCompiler
from harness import COMPILE, Launcher, edited_copy, records
from measuring import Results, Round, in_turn, ranks, ratio, spread, table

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
    def prepare_torch(real=prepare_torch):
        os.makedirs(cache := os.path.abspath("common"), exist_ok=True)
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
        tempfile.tempdir = cache
        real()
"""
SET_UPS = {  # ranks, edits and flags
    "1 rank, cold": (1, [TORCH_COMPILE], []),
    "2 ranks, shared": (2, [], ["--bundle=bundle"]),
    "2 ranks, one common cache": (2, [TORCH_COMPILE, ONE_CACHE], []),
    "GPT-2: 1 rank, cold": (1, [GPT2, TORCH_COMPILE], []),
    "GPT-2: 2 ranks, shared": (2, [GPT2], []),
}


def measure(launch: Launcher, count: int, edits: list[str], flags: list[str]) -> dict[str, float]:
    compiler, script = CountingCompiler(launch.folder), edited_copy(COMPILE, launch.folder, *edits)
    began = time.monotonic()
    leader, *_ = [run.succeeds(900) for run in launch.ranks(ranks(count), script, *flags, env=compiler.env)]
    first, *others = (float(line["compile_s"]) for line in records(leader.out, "rank="))
    result = {"rank0_s": first, "wall_s": time.monotonic() - began, "compiler_runs": compiler.runs.total()}
    return result | ({"follower_s": max(others)} if others else {})


def compiling(launch: Launcher, seed: int, *_: object) -> Round:
    for name in in_turn(list(SET_UPS), seed):
        yield name, measure(launch, *SET_UPS[name])
    yield "2 ranks, restart from a bundle", measure(launch, *SET_UPS["2 ranks, shared"])


def compiling_tables(results: Results) -> str:
    keys = ["rank0_s", "follower_s", "wall_s", "compiler_runs"]
    rows = [
        [name, *(spread(result.get(key, []), int(key.endswith("_s"))) for key in keys)]
        for name, result in results.items()
    ]
    ratios = []
    for model in "", "GPT-2: ":
        cold, shared = results[f"{model}1 rank, cold"]["rank0_s"], results[f"{model}2 ranks, shared"]
        ratios += [[f"{model}Other rank / cold", ratio(shared.get("follower_s", []), cold)]]
        ratios += [[f"{model}Rank 0 / cold", ratio(shared["rank0_s"], cold)]]
    shared, common = results["2 ranks, shared"], results["2 ranks, one common cache"]
    ratios += [["Wall time, shared / one common cache", ratio(shared["wall_s"], common["wall_s"])]]
    head = ["Set-up", "Rank 0, s", "Other rank, s", "Wall, s", "Compiler runs"]
    return table(head, *rows) + "\n" + table(["Ratio", "Measured"], *ratios)


BENCHMARKS = {"compile": (compiling, compiling_tables, 2)}
