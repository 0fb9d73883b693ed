"""Any fault ends the run soon and non-zero, with no process left, and every output whole or absent."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from harness import INFER, importing_the_scripts
from outcomes import counts, outputs, times

SOON = 30
ENDLESS = "go(numbers(10**9), Model, nprocs=2)"


def test_a_worker_that_raises_names_its_inputs_and_a_resume_completes_the_run(task):
    forward = "assert a[0] < 80 or os.path.exists('cured'), 'a bug'\nreturn a"
    task(forward=forward, COUNT=10**9).fails("Traceback", "a bug", "n80, n81", within=SOON)
    before = len(outputs())
    Path("cured").touch()
    assert counts(task(forward=forward, COUNT=100, RESUME=1)) == (100 - before, before) and before >= 72
    assert outputs() == times(1, 100)


def test_a_failure_in_the_last_batch_fails_the_run(task):
    task(forward="time.sleep(0.5); 1 / 0").fails("ZeroDivisionError", within=SOON)


@pytest.mark.parametrize(
    ("target", "signum"),
    [("worker", "SIGKILL"), ("worker", "SIGINT"), ("group", "SIGINT"), ("main", "SIGTERM"), ("main", "SIGKILL")],
)
def test_a_signal_to_any_process_ends_them_all(task, target, signum):
    # On Linux, mp.spawn has the kernel send SIGINT when the parent dies. Without that, a worker must still notice.
    init = "signal.signal(signal.SIGINT, signal.SIG_IGN)" * (target == "main")
    run = task(ENDLESS, "meet(2); return a", init).until(lambda: len(list(Path().glob("out/n*"))) > 50)
    pids = {"worker": int(next(Path().glob("*.met")).stem), "group": -run.pid, "main": run.pid}
    os.kill(pids[target], signal.Signals[signum])
    run.fails(within=SOON)
    assert outputs().items() <= times(1, 10**5).items()


def test_ctrl_c_at_any_instant_of_queueing_a_batch_ends_the_run(task):
    main = """
    def inputs(instant):
        def profile(frame, event, _):
            if instants or frame.f_code.co_name == "put" and "queues" in frame.f_code.co_filename:
                instants.append(event)
            if len(instants) == instant:
                signal.raise_signal(signal.SIGINT)
        instants = []
        yield 0, torch.ones(1)
        sys.setprofile(profile)
        yield 1, torch.ones(1)
        sys.setprofile(None)
    for instant in range(1, 13):
        try:
            go(inputs(instant), Model, out=f"out{instant}", nprocs=2, batch_size=1)
        except KeyboardInterrupt:
            print("ended")
    """
    assert task(main).succeeds(within=2 * SOON).out.count("ended") == 12


@pytest.mark.parametrize("action", ["sys.exit(0)", "os._exit(0)"])
def test_a_worker_that_quits_with_exit_0_fails_the_run(task, action):
    task(ENDLESS, f"if a[0] == 17: {action}\nreturn a").fails("a worker", within=SOON)


@pytest.mark.slow
def test_a_worker_that_is_done_but_cannot_exit_hides_no_death_of_another(task):
    init = "threading.Thread(target=time.sleep, args=[1000]).start()"
    forward = "meet(2)\nif a == 1: time.sleep(2); os._exit(9)\nreturn a"
    task("go(numbers(8), Model, nprocs=2, batch_size=1)", forward, init).refuses("died", within=SOON)


def test_a_failing_producer_ends_the_workers_although_large_batches_wait(task):
    main = "go(((i, torch.ones(10**6) * (1 // (4 - i))) for i in range(9)), Model, batch_size=1)"
    task(main, "time.sleep(1000)").fails("ZeroDivisionError", within=SOON)


def test_a_worker_that_is_killed_while_writing_leaves_no_partial_output(task):
    # Past the size limit, the kernel kills the process in the middle of the write.
    init = """
    import resource
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
    """
    task("go(numbers(), Model, batch_size=1)", "return a.repeat(1, 9999 if a == 3 else 1)", init).refuses("died")
    assert outputs() == times(1, 2)


def test_a_stuck_read_shows_its_stack_and_does_not_hide_the_models_error(task):
    top = "def load(path):\n    time.sleep(1000 * (path.name == 'y'))\n    return torch.ones(1)"
    forward = "while not os.path.exists('seen'): time.sleep(0.05)\n1 / 0"
    run = task("go(zip('xy', 'xy'), Model, load=load, batch_size=1, timeout=1)", forward, top=top)
    run.until(lambda: "in load" in run.err)
    Path("seen").touch()
    run.fails("ZeroDivisionError", within=SOON)


def test_without_a_main_guard_the_last_line_names_it_however_large_b_is(quick):
    code = """
    import torch, multi_gpu_inference as infer
    infer.run([("x", torch.ones(1))], "long " * 100_000, "out", model=torch.nn.Identity(), nprocs=1, device="cpu")
    """
    assert '__name__ == "__main__"' in quick.program(code).fails(within=SOON).err.splitlines()[-1]


@pytest.mark.parametrize("main", ["go(numbers(), lambda: Model())", "class Inner(Model): pass\ngo(numbers(), Inner())"])
def test_code_that_workers_cannot_import_is_refused_with_the_way_out(task, main):
    task(main).refuses("top level of a file")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("--inputs=absent", "absent"),
        ("--inputs=in --shared=absent.npy", "absent.npy"),
        ("--inputs=in", "--shared"),
        ("--inputs=in --out-dir=in", "--out-dir"),
        ("--inputs=in --out-dir=in/a.pt/out", "in/a.pt/out"),
        ("--batch-size=0 --local_rank=0", "at least 1"),
        ("--device=cuda", "0 GPUs"),
    ],
)
def test_a_mistake_on_the_command_line_gets_its_cause(quick, args, cause):
    os.mkdir("in")
    torch.save(torch.eye(3), "in/a.pt")
    quick.python(INFER, *args.split(), env={"CUDA_VISIBLE_DEVICES": ""}).refuses(cause)


@pytest.fixture
def with_tmpfs(launch, unshare):
    """Starts Python with a small file system that only this run sees, and with few descriptors."""

    class Mounted:
        def __init__(self, where, size, after=":"):
            self.shell = f'mount -t tmpfs -o size={size} none {where} && ulimit -n 256 && "$@"; code=$?; {after}'

        def python(self, *args, env=None):
            return launch.start(*unshare, "sh", "-c", f"{self.shell}; exit $code", "sh", sys.executable, *args, env=env)

    return Mounted


@pytest.mark.slow
def test_a_full_disk_ends_the_run_and_leaves_whole_files(task, with_tmpfs):
    os.mkdir("out")
    task(by=with_tmpfs("out", "200k", after="cp -r out kept"), COUNT=10**9).refuses("No space left", within=120)
    assert outputs("kept") and outputs("kept").items() <= times(1, 100).items()


@pytest.mark.slow
def test_many_inputs_need_little_memory_few_descriptors_and_no_room_in_dev_shm(task, with_tmpfs):
    main = """
    import multiprocessing
    def inputs():  # 640 MB in all
        for i in range(20_000):
            if i in (2_000, 19_999):
                pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
                print(sum(int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) for pid in pids))
            yield i, torch.full((8000,), i, dtype=torch.int32)
    go(inputs(), Model, [torch.ones(1000) for _ in range(500)], batch_size=64)
    """
    del os.environ["PYTHONPATH"]  # quick_imports would let garbage pile up
    run = task(main, "return a[:, 0]", by=with_tmpfs("/dev/shm", "1m")).succeeds()
    early_kb, late_kb = map(int, run.out.split()[:2])
    assert late_kb - early_kb < 30_000 and outputs() == {str(i): i for i in range(20_000)}


@pytest.mark.slow
def test_sigkill_to_torchrun_leaves_no_orphans(quick):
    run = quick.torchrun(1, INFER, "--device=cpu", f"--num-inputs={10**9}", env=importing_the_scripts())
    os.kill(run.until(lambda: list(Path().glob("outputs/*.pt"))).pid, signal.SIGKILL)
    run.fails(within=SOON)
