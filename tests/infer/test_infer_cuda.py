"""The CUDA branches. Without real GPUs these run on the stand-in, so they assert no computed value."""

import pytest
import torch
from harness import INFER, edited_copy, records

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.usefixtures("gpus")]

CONTEXTS = """
import atexit

def show_contexts():
    used = [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
    emit("contexts", on=",".join(map(str, used)))

atexit.register(show_contexts)
"""


@pytest.mark.gpu(2)
def test_inference_gives_each_worker_its_own_gpu_in_every_thread(launch, tmp_path):
    edit = """
    class Product(nn.Module):
        def forward(self, a, b):
            assert a.is_cuda and a.device == b.device
            Path(f"{a.device}.used").touch()
            while len(list(Path().glob("*.used"))) < 2:  # or the quicker worker might take every batch
                time.sleep(0.05)
            return a @ b

    build_model = Product

    def load_tensor(path):
        return torch.ones(4, 4, device="cpu" if path.name == "b" else "cuda")

    def collated(*args, real=collated):
        assert (batch := real(*args)).is_pinned()
        return batch
    """
    for index in range(64):
        (tmp_path / f"{index}.png").touch()
    script = edited_copy(INFER, tmp_path, CONTEXTS, edit)
    run = launch.spawn(2, script, "--inputs=.", "--shared=b", "--readers=2", "--batch-size=2").succeeds()
    assert sorted(line["on"] for line in records(run.out, "contexts")) == ["", "0", "1"]
    assert records(run.out, "done")[0]["written"] == "64"
    assert torch.load(tmp_path / "outputs/0.png.pt").is_cpu


@pytest.mark.gpu(2)
def test_a_callers_model_may_be_on_a_gpu_and_the_devices_error_names_the_input(launch):
    program = """
    import ctypes, os, torch
    from multi_gpu_inference import Stop, run

    class Centred(torch.nn.Linear):
        def __init__(self):
            super().__init__(3, 3, device="cuda:0")
            self.mean, self.sizes = torch.ones(3, device="cuda:0"), torch.ones(1)

        def forward(self, a):
            assert self.mean.device == a.device and self.sizes.is_cpu
            return super().forward(a - self.mean)

    class FailsLate(torch.nn.Module):
        def forward(self, a):
            output = a[:, torch.full([1], 9, device=a.device)]  # out of range, which the next wait reports
            if "PRETEND_GPUS" in os.environ:
                ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "pretend_fail_sync").value = 710
            return output

    def in_a_cycle():  # as a model with hooks often is
        model = Centred()
        vars(model)["itself"] = model
        return model

    def once_the_gpu_is_free():
        assert torch.cuda.memory_reserved(0) == 0
        yield from inputs

    if __name__ == "__main__":
        inputs = [(f"input{index}", torch.ones(3)) for index in range(16)]
        assert run(once_the_gpu_is_free(), None, "b", model=in_a_cycle, nprocs=2, batch_size=1)["written"] == 16
        for folder, model, device in ("a", Centred(), "cuda"), ("c", Centred(), "cpu"):
            assert run(inputs, None, folder, model=model, device=device, nprocs=2, batch_size=1)["written"] == 16
        run(inputs[7:8], None, "d", model=FailsLate(), nprocs=1)
    """
    launch.program(program).fails("device-side assert", "The inputs were: input7")


@pytest.mark.parametrize(("write", "sound_outputs"), [("b.copy_(a[0])", 2), ("b.data.copy_(a[0])", 0)])
def test_a_model_that_writes_to_b_on_the_gpu_fails_the_run(launch, tmp_path, write, sound_outputs):
    program = f"""
    import torch
    from multi_gpu_inference import run

    class Writer(torch.nn.Module):
        def forward(self, a, b):
            if a.cpu()[0] == 2:
                {write}
            return a

    if __name__ == "__main__":
        inputs = [(str(index), torch.full([1], index)) for index in range(4)]
        run(inputs, torch.tensor([0]), "out", model=Writer(), nprocs=1, batch_size=1)
    """
    launch.program(program).fails("wrote to b in place")
    assert len(list(tmp_path.glob("out/*.pt"))) == sound_outputs
