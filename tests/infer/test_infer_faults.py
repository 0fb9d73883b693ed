"""Any fault ends inference soon and non-zero, with every output whole or absent."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from harness import INFER, edited_copy

pytestmark = pytest.mark.slow
SOON = 20
ENDLESS = "--num-inputs=100000000"


def in_forward(action):
    """An edit that runs `action` in a worker's third batch."""
    return f"""
    def build_model():
        calls = itertools.count(1)

        def interfere(_, inputs):
            a, b = inputs
            if next(calls) == 3:
                {action}

        model = TemplateMatcher()
        model.register_forward_pre_hook(interfere)
        return model
    """


def assert_whole(folder):
    paths = list(folder.glob("*.pt"))
    assert all(torch.load(path).shape == (49, 49) for path in paths)
    return len(paths)


def test_a_worker_that_raises_fails_the_run_and_a_rerun_completes_it(python, tmp_path, hardware):
    script = edited_copy(INFER, tmp_path, in_forward("assert os.path.exists('cured'), 'a bug'"))
    python(script, hardware.flag, ENDLESS).fails("Traceback", "a bug", "The inputs were: image")
    before = assert_whole(tmp_path / "outputs")
    Path("cured").touch()
    done = python(script, hardware.flag).succeeds().done
    assert (int(done["skipped"]), done["found"]) == (before, "200") and before >= 16


@pytest.mark.parametrize(
    ("target", "signum"),
    [
        ("worker", signal.SIGKILL),
        ("worker", signal.SIGINT),
        ("group", signal.SIGINT),
        ("parent", signal.SIGTERM),
        ("parent", signal.SIGKILL),
    ],
)
def test_a_signal_ends_all_processes(launch, tmp_path, hardware, target, signum):
    script = edited_copy(INFER, tmp_path, in_forward("Path(f'{os.getpid()}.pid').touch()"))
    run = launch.spawn(2, script, hardware.flag, ENDLESS).until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
    os.kill({"worker": int(next(tmp_path.glob("*.pid")).stem), "group": -run.pid, "parent": run.pid}[target], signum)
    run.refuses(within=SOON)
    assert assert_whole(tmp_path / "outputs") >= 16  # each worker's second batch may still be on its way


def test_ctrl_c_at_any_instant_of_queueing_a_batch_ends_the_run(program):
    code = """
    import faulthandler, itertools, signal, sys, torch
    from multi_gpu_inference import run

    def inputs(instant):
        def profile(frame, event, _):
            if instants or frame.f_code.co_name == "put":
                instants.append(event)
            if len(instants) == instant:
                signal.raise_signal(signal.SIGINT)

        instants = []
        yield 0, torch.ones(1)
        sys.setprofile(profile)
        yield 1, torch.ones(1)
        sys.setprofile(None)

    if __name__ == "__main__":
        for instant in range(1, 21):
            faulthandler.dump_traceback_later(30, exit=True)
            try:
                run(inputs(instant), None, f"out{instant}", model=torch.nn.ReLU(), nprocs=1, batch_size=1, device="cpu")
            except KeyboardInterrupt:
                print("ended")
    """
    assert program(code).succeeds().out.count("ended") >= 6


def test_a_worker_killed_while_it_waits_for_a_slow_producer_is_noticed(python, tmp_path, hardware):
    slow = """
    def planted(template, seed, index, fast=planted):
        if index == 1000:
            while len(os.listdir("outputs")) < 1002:
                time.sleep(0.1)
            mp.active_children()[0].kill()  # by now it holds the queue's lock
        time.sleep(0.5 * (index > 1000))
        return fast(template, seed, index)
    """
    python(edited_copy(INFER, tmp_path, slow), hardware.flag, ENDLESS, "--nprocs=1", "--batch-size=1000").refuses(
        "SIGKILL"
    )


def test_sigkill_to_torchrun_leaves_no_orphans(launch, tmp_path, hardware):
    run = launch.torchrun(1, INFER, hardware.flag, ENDLESS).until(lambda: list(tmp_path.glob("outputs/*.pt")))
    os.kill(run.pid, signal.SIGKILL)
    run.fails(within=SOON)


@pytest.mark.parametrize("good", [0, 20])
def test_a_worker_stuck_in_a_read_says_where(launch, tmp_path, hardware, good):
    for name in (*range(good), "stuck"):
        (tmp_path / f"{name}.png").touch()
    edit = """
    build_model = nn.Identity

    def load_tensor(path):
        time.sleep(1000 if path.stem == "stuck" else 0.3)
        return torch.ones(1)
    """
    script = edited_copy(INFER, tmp_path, edit)
    run = launch.spawn(1, script, hardware.flag, "--inputs=.", "--batch-size=1", "--timeout=3")
    run.until(lambda: "in load_tensor" in run.err)
    assert len(list(tmp_path.glob("outputs/*.pt"))) == good  # together they outlast --timeout, but each is progress
    assert run.process.poll() is None


def test_a_stuck_read_does_not_hide_the_models_error(python, tmp_path, hardware):
    for name in "xy":
        (tmp_path / f"{name}.png").touch()
    edit = """
    build_model = nn.Module  # has no forward

    def load_tensor(path):
        time.sleep(1000 * (path.name == "y.png"))
        return torch.ones(1)
    """
    script = edited_copy(INFER, tmp_path, edit)
    python(script, hardware.flag, "--nprocs=1", "--inputs=.", "--batch-size=1").fails("NotImplementedError")


@pytest.mark.parametrize("action", ["sys.exit(0)", "os._exit(0)"])
def test_workers_that_quit_with_exit_0_fail_the_run(python, tmp_path, hardware, action):
    python(edited_copy(INFER, tmp_path, in_forward(action)), hardware.flag).refuses("exited before the work was done")


def test_a_failing_producer_ends_the_workers(launch, tmp_path, hardware):
    script = edited_copy(INFER, tmp_path, "planted = lambda b, seed, i: (torch.rand(64, 64), 1 // (100 - i))")
    launch.spawn(1, script, hardware.flag).fails("ZeroDivisionError", within=60)  # many workers' queue would hold all
    assert 0 < assert_whole(tmp_path / "outputs") < 100


def test_a_worker_killed_while_writing_leaves_no_partial_output(python, tmp_path, hardware):
    # Past the size limit, the kernel kills the process in the middle of the write.
    limit = "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))"
    script = edited_copy(
        INFER, tmp_path, "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))", in_forward(limit)
    )
    python(script, hardware.flag, "--nprocs=1").refuses("SIGXFSZ")
    assert 8 <= assert_whole(tmp_path / "outputs") <= 16  # the second batch is written during the third


@pytest.mark.parametrize("write", ["b.mul_(2)", "b.data.mul_(2)"])
def test_a_model_that_writes_to_b_fails_the_run_and_leaves_no_wrong_output(python, tmp_path, write):
    script = edited_copy(INFER, tmp_path, in_forward(write))
    size = ENDLESS if write == "b.mul_(2)" else "--num-inputs=200"  # only the first can be seen as it happens
    python(script, "--device=cpu", size).refuses("wrote to b in place")
    assert assert_whole(tmp_path / "outputs") == 0


def test_a_write_is_noticed_in_a_b_that_was_loaded_and_so_is_copied(python, tmp_path):
    torch.save(torch.rand(2, 2), tmp_path / "b.pt")
    (tmp_path / "in").mkdir()
    for index in range(24):
        torch.save(torch.rand(4, 4), tmp_path / f"in/{index}.pt")
    script = edited_copy(INFER, tmp_path, in_forward("b.data.mul_(2)"))
    python(script, "--device=cpu", "--nprocs=1", "--inputs=in", "--shared=b.pt").refuses("wrote to b in place")
    assert assert_whole(tmp_path / "outputs") == 0


@pytest.fixture
def with_tmpfs(launch, unshare):
    """Run Python with a small file system mounted where only this run sees it, and with 1,024 descriptors."""

    def start(where, size, *args, after=":"):
        shell = f'mount -t tmpfs -o size={size} none {where} && ulimit -n 1024 && "$@"; code=$?; {after}; exit $code'
        return launch.start(*unshare, "sh", "-c", shell, "sh", sys.executable, *args)

    return start


def test_a_full_disk_fails_the_run_and_leaves_whole_files(with_tmpfs, tmp_path, hardware):
    (tmp_path / "outputs").mkdir()
    with_tmpfs("outputs", "200k", INFER, hardware.flag, after="cp -r outputs kept").refuses("No space left", within=60)
    assert 0 < assert_whole(tmp_path / "kept") < 200


def test_many_inputs_need_few_descriptors_and_little_memory(with_tmpfs, tmp_path, hardware):
    many = """
    class First(nn.Module):
        def forward(self, a, b):
            return a[:, 0]

    build_model = First

    def main():
        def inputs():  # 640 MB in all
            for index in range(20_000):
                if index in (2_000, 19_999):
                    pids = [os.getpid(), *(child.pid for child in mp.active_children())]
                    status = [Path(f"/proc/{pid}/status").read_text() for pid in pids]
                    print(sum(int(text.split("RssAnon:")[1].split()[0]) for text in status))
                yield str(index), torch.full((8000,), index, dtype=torch.int32)

        b = [torch.ones(1) for _ in range(1500)]
        run(inputs(), b, "out", batch_size=32, device=sys.argv[1], nprocs=1)  # none starts late
    """
    del os.environ["PYTHONPATH"]  # quick_imports would let garbage pile up
    run = with_tmpfs("/dev/shm", "64m", edited_copy(INFER, tmp_path, many), hardware.device).succeeds()
    early_kb, late_kb = map(int, run.out.split())
    assert late_kb - early_kb < 30_000
    assert len(list((tmp_path / "out").glob("*.pt"))) == 20_000
    assert all(torch.load(tmp_path / f"out/{index}.pt") == index for index in range(0, 20_000, 119))


@pytest.mark.parametrize(("model", "copies"), [("Waits(size)", 3), ("partial(Waits, size)", 2)])
def test_four_workers_share_one_copy_of_b_and_one_of_the_weights(launch, tmp_path, model, copies):
    reads_all_of_both = """
    class Waits(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(size))

        def forward(self, a, b):
            Path(f"{len(b)}-{os.getpid()}.ready").write_text(str(b.sum() + self.weight.sum()))
            time.sleep(1000)

    def main():
        mp.set_forkserver_preload(["torch"])  # only to start sooner
        mp.get_context = lambda _=None, forked=mp.get_context("forkserver"): forked
        size, options = int(sys.argv[1]), {"nprocs": 4, "batch_size": 1, "device": "cpu"}
        run(((str(i), torch.ones(1)) for i in range(8)), torch.ones(size), f"out{size}", model=MODEL, **options)
    """.replace("MODEL", model)

    def megabytes(size):
        run = launch.python(edited_copy(INFER, tmp_path, reads_all_of_both), size)
        run.until(lambda: len(list(tmp_path.glob(f"{size}-*.ready"))) == 4)
        lines = [line for pid in run.family() for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()]
        os.kill(run.pid, signal.SIGTERM)
        run.ends()
        return sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem"))) / 1024

    # 200 MB each for b, for the workers' weights, and for the caller's if it holds a module.
    assert megabytes(50 * 2**20) - megabytes(1) == pytest.approx(200 * copies, abs=60)


def test_b_and_the_weights_need_no_room_in_any_folder_and_sigkill_leaves_nothing(with_tmpfs, tmp_path):
    killed = """
    class Kills(nn.Linear):
        def forward(self, a, b):
            os.write(1, b"running\\n")
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(1000)

    def main():
        os.environ["TMPDIR"] = "/dev/shm"
        run([("x", torch.ones(1))], torch.ones(10**6), "out", model=Kills(2000, 2000), nprocs=1, device="cpu")
    """
    # Python's resource tracker removes the queue's locks, once the worker has ended too.
    once_empty = "for i in $(seq 100); do test -z $(ls -A /dev/shm | head -1) && echo empty && break; sleep 0.2; done"
    run = with_tmpfs("/dev/shm", "1m", edited_copy(INFER, tmp_path, killed), after=once_empty).fails()
    assert run.out.split() == ["running", "empty"] and os.listdir(tmp_path / "out") == [".manifest.json"]
