"""The CUDA branches. Without real GPUs these run on the stand-in, so they assert no computed value."""

import os
from pathlib import Path

import pytest
from harness import records
from outcomes import outputs

pytestmark = [pytest.mark.gpu(2), pytest.mark.slow, pytest.mark.usefixtures("gpus")]

CONTEXTS = """
import atexit
@atexit.register
def show_contexts():
    used = [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
    emit("contexts", on=",".join(map(str, used)))
def load(path):
    return torch.ones(3, device="cuda")
"""
ON_OWN_GPU = """
assert a.is_cuda and a.device == b.device == self.layer.weight.device == self.mean.device and self.sizes.is_cpu
meet(2)
return self.layer(a - self.mean)
"""
INIT = """
self.layer, self.norm = nn.Linear(3, 3, device="cuda"), nn.LayerNorm(3)
self.mean, self.sizes = torch.ones(3, device="cuda"), torch.ones(1)
"""
MAIN = "go([(i, 'x') for i in range(32)], {}, torch.ones(3), load=load, batch_size=2, readers=2, device='auto', {})"


def contexts(*runs):
    return sorted(line["on"] for run in runs for line in records(run.succeeds().out, "contexts"))


def test_no_process_or_thread_touches_a_gpu_that_is_not_its_own(task):
    os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
    assert contexts(task(MAIN.format("Model", "nprocs=None"), ON_OWN_GPU, INIT, CONTEXTS)) == ["", "0", "1"]
    assert len(outputs()) == 32


def test_copies_on_one_node_take_their_gpus_by_their_local_rank(task):
    main, job = MAIN.format("Model", "already_split=False"), {"WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}
    copies = [task(main, ON_OWN_GPU, INIT, CONTEXTS, **job, RANK=3 - i, LOCAL_RANK=i) for i in range(2)]
    assert [contexts(copy) for copy in copies] == [["", "0"], ["", "1"]]


def test_a_module_on_the_callers_gpu_reaches_each_workers_own_with_its_plain_tensors(task):
    assert contexts(task(MAIN.format("Model()", "nprocs=2"), ON_OWN_GPU, INIT, CONTEXTS)) == ["0", "0", "1"]


def test_nothing_goes_to_a_gpu_straight_from_mapped_memory(task):
    top = """
    def is_mapped(address):
        regions = re.findall(r"(\\w+)-(\\w+) .*(?:memfd:|/tmp/tmp)", Path("/proc/self/maps").read_text())
        return any(int(first, 16) <= address < int(last, 16) for first, last in regions)
    def watching(real):
        def to(source, *args, **options):
            moved = real(source, *args, **options)
            if source.device.type == "cpu" and moved.device.type == "cuda":
                emit("moved", mapped=is_mapped(source.data_ptr()))
            return moved
        return to
    torch.Tensor.to, torch.UntypedStorage.to = watching(torch.Tensor.to), watching(torch.UntypedStorage.to)
    """
    run = task("go([], Model(), torch.ones(3), device='cuda')", init=INIT, top=top).succeeds()
    assert [line["mapped"] for line in records(run.out, "moved")] == ["False"] * 6


def test_a_write_to_b_on_the_gpu_fails_the_run(task):
    task("go(numbers(), Model, torch.ones(1), device='cuda')", "b.copy_(a[0]); return a").refuses("wrote to b")
    assert not outputs()


def test_an_error_that_the_gpu_reports_late_names_its_own_inputs(task):
    forward = """
    import ctypes
    output = a[:, torch.full([1], 9, device=a.device)]  # out of range, which the next wait reports
    if "PRETEND_GPUS" in os.environ:
        ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "pretend_fail_sync").value = 710
    return output
    """
    task("go(numbers(), Model, device='cuda', batch_size=1)", forward).fails("device-side assert", "were: n0\n")


def test_rows_get_each_workers_gpu(rows):
    model = "assert device == torch.ones(1).cuda().device\nmeet(2)\nreturn [str(device)] * len(rows)"
    rows(range(16), "--batch-size=1", model=model, env={"CUDA_VISIBLE_DEVICES": "0,1"}).succeeds()
    assert all(f"cuda:{index}" in Path("out.jsonl").read_text() for index in range(2))
