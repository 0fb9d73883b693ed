"""run_slurm.sh through real sbatch."""

import importlib.util
import json
import shutil
import socket
import sys
import textwrap

import pytest
from harness import ROOT, TRAIN, records

pytestmark = pytest.mark.slurm
LAUNCHER = ROOT / "run_slurm.sh"
TWO_NODES = ["--nodes=2", LAUNCHER]
TWO_BY_TWO = ["--nodes=2", "--gres=gpu:2", "--ntasks-per-node=2", LAUNCHER]


@pytest.fixture
def script(tmp_path):
    def write(code, name="my script.py"):
        (tmp_path / name).write_text("import json, os, signal, sys, time\n" + textwrap.dedent(code))
        return name

    return write


@pytest.fixture
def stoppable(script):
    """Runs until SIGTERM, and then takes a moment to save."""
    return script("""
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), os.write(1, b"saved\\n"), os._exit(1)))
        print("running")
        time.sleep(300)
    """)


def telling(*keys):
    """Code that prints a task's rank, those variables and its arguments, in one write."""
    return f"os.write(1, json.dumps([*map(os.getenv, {['RANK', *keys]}), *sys.argv[1:]]).encode() + b'\\n')"


def told(job):
    """By rank. A warning from srun in the log fails this too."""
    return [values for _, *values in sorted(map(json.loads, job.ends("COMPLETED").log.splitlines()))]


def test_tasks_get_torchruns_variables_their_cpus_and_their_arguments_intact(sbatch, script):
    args = ["two words", "$HOME", "it's", '"quoted"', "", "*", "--nodes=9"]
    exact = {"SLURM_EXACT": "1"}  # this cluster binds no cores, so make the step hold only the CPUs that srun asks for
    code = script(telling("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "SLURM_CPUS_ON_NODE"))
    tasks = told(sbatch("--cpus-per-task=3", *TWO_BY_TWO, code, *args, env=exact))
    assert tasks == [[str(rank), str(rank % 2), "4", "2", "127.0.0.1", "6", *args] for rank in range(4)]


@pytest.mark.parametrize(
    ("options", "expected"),  # each task's LOCAL_RANK, GPUs and threads
    [
        ("--tasks-per-node=2 --gres=gpu:2 --cpus-per-task=2 --mem=10G --time=12:00:00", "0 0,1 2; 1 0,1 2"),
        ("--gres=none --ntasks=2 --mem-per-cpu=1G", "0 - 1; 1 - 1"),
        ("--gres=none --ntasks=2 --nodes=1 --overcommit", "0 - 1; 1 - 1"),
        ("--gres=none --gpus-per-node=2 --ntasks-per-node=2 --mem-per-gpu=1G", "0 0,1 1; 1 0,1 1"),
        ("--gres=none --gpus-per-task=1 --nodes=1 --ntasks=2", "0 0 1; 0 1 1"),
        ("--gres=gpu:2 --ntasks-per-node=2 --gpu-bind=single:1", "0 0 1; 0 1 1"),
        ("--gres=gpu:2 --ntasks-per-node=2 --cpus-per-gpu=3", "0 0,1 3; 1 0,1 3"),
        ("--exclusive --mem=0", "0 0 1"),
    ],
)
def test_options_from_sites_guides_give_each_task_a_valid_gpu_index_and_its_threads(sbatch, script, options, expected):
    code = script(telling("LOCAL_RANK", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"))
    tasks = told(sbatch(*options.split(), LAUNCHER, code, env={"OMP_NUM_THREADS": "", "CUDA_VISIBLE_DEVICES": ""}))
    assert "; ".join(" ".join(value or "-" for value in task) for task in tasks) == expected


@pytest.mark.parametrize(
    ("parent", "child"),
    [
        ("--gres=none --ntasks=2 --mem=1G", "--mem-per-cpu=1G"),
        ("--gres=gpu:2 --ntasks-per-node=2 --cpus-per-gpu=2 --mem-per-gpu=1G", "--gres=none --nodes=2 --ntasks=3 -c3"),
        ("--gres=none --gpus-per-task=1 --ntasks=1 --cpus-per-task=2 --array=3", "--exclusive --mem=1G"),
    ],
)
def test_a_job_that_a_rank_submits_gets_what_it_gets_from_a_login_node(sbatch, script, parent, child):
    keys = ["WORLD_SIZE", "LOCAL_RANK", "OMP_NUM_THREADS", "SLURM_CPUS_ON_NODE", "SLURM_GPUS_ON_NODE"]
    code, env = script(telling(*keys, "SLURM_ARRAY_TASK_ID")), {"OMP_NUM_THREADS": ""}
    direct = told(sbatch(*(args := [*child.split(), LAUNCHER, code]), env=env))
    submit = script("os.environ['RANK'] == '0' and os.execvp('sbatch', sys.argv[1:])", "submit.py")
    job = sbatch("--output=slurm-%A.out", *parent.split(), LAUNCHER, submit, "sbatch", *args, env=env)
    assert told(job.child()) == direct


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--gres=gpu:2", LAUNCHER, TRAIN], "--ntasks-per-node=N"),
        (["--ntasks-per-node=2", LAUNCHER, TRAIN], "2 task(s) for 1 GPU(s)"),
        (["--gpus-per-node=2", "--ntasks-per-node=2", LAUNCHER, TRAIN], "--gres=none"),
        ([LAUNCHER, "absent.py"], "there is no absent.py"),
        (["--export=ALL,PYTHON=no-python", LAUNCHER, TRAIN], "no-python was not found"),
    ],
)
def test_a_mistake_is_refused_at_once(sbatch, args, message):
    assert message in sbatch(*args).ends("FAILED", within=30).log


def test_export_with_a_name_keeps_the_tasks_environment(sbatch, cluster, script):
    needed = f"SLURM_CONF={cluster.env['SLURM_CONF']},PYTHON={sys.executable}"
    code = script("print(*(os.environ[key] for key in ('NAME', 'MASTER_ADDR')))")
    assert sbatch(f"--export=NAME=value,{needed}", LAUNCHER, code).ends("COMPLETED").log == "value 127.0.0.1\n"


def test_a_cpu_binding_that_is_inherited_from_a_step_is_dropped_and_the_users_own_is_kept(sbatch, script):
    code = script("print(os.environ.get('SLURM_CPU_BIND'), os.environ.get('SLURM_CPU_BIND_LIST'))")
    parts = {"SLURM_CPU_BIND_VERBOSE": "quiet", "SLURM_CPU_BIND_TYPE": "mask_cpu:", "SLURM_CPU_BIND_LIST": "0xF000"}
    inherited, own = parts | {"SLURM_CPU_BIND": "quiet,mask_cpu:0xF000"}, {"SLURM_CPU_BIND": "mask_cpu:1"}
    jobs = [sbatch(LAUNCHER, code, env=env) for env in ({}, inherited, own, inherited | own)]
    unbound, from_a_step, asked_for, asked_for_in_a_step = [job.ends("COMPLETED").log for job in jobs]
    assert from_a_step == unbound and "mask_cpu:1" in asked_for and asked_for_in_a_step == asked_for


def activating(folder, line):
    text, marker = LAUNCHER.read_text(), "or set PYTHON ----\n"
    assert marker in text
    (folder / "job.sh").write_text(text.replace(marker, f"{marker}{line}\n"))
    return "job.sh"


@pytest.mark.parametrize("line", ["source absent/activate", "conda_absent activate x\ntrue", "false && true"])
def test_an_environment_that_fails_to_activate_stops_the_job(sbatch, script, tmp_path, line):
    job = sbatch(activating(tmp_path, line), script("print('the script ran')")).ends("FAILED")
    assert "failed to activate" in job.log and "the script ran" not in job.log


def test_an_activation_with_harmless_failures_inside_goes_on(sbatch, script, tmp_path):
    (tmp_path / "activate").write_text("false\nexport CHOSEN=yes\n")
    job = sbatch(activating(tmp_path, "source ./activate"), script("print(os.environ['CHOSEN'])"))
    assert job.ends("COMPLETED").log == "yes\n"


def test_the_master_is_the_node_of_rank_0_or_what_the_user_gives(sbatch, script, tmp_path):
    def master(*args, **env):
        code = script("os.environ['RANK'] == '0' and print(os.environ['SLURMD_NODENAME'], os.environ['MASTER_ADDR'])")
        return sbatch("--nodes=2", *args, code, env=env).ends("COMPLETED").log.splitlines()[-1]

    assert master(LAUNCHER, MASTER_ADDR="given") == "n1 given"
    assert master(LAUNCHER, MASTER_ADDR="of the job that submitted this one", RANK="0") == "n1 127.0.0.1"
    # Root always sees `scontrol show node`, and both nodes have one address, so scontrol's answer is replaced.
    hidden = f'scontrol() {{ [[ $2 != node ]] && {shutil.which("scontrol")} "$@"; }}'
    assert master(activating(tmp_path, hidden)) in (f"n1 {socket.gethostname()}", "n1 localhost")
    (tmp_path / "order").write_text("n2\nn1\n")
    reordered = "export SLURM_HOSTFILE=order SLURM_DISTRIBUTION=arbitrary\nscontrol() { echo NodeAddr=of-$3; }"
    assert master("--ntasks=2", activating(tmp_path, reordered)) == "n2 of-n2"


def test_a_warned_job_that_exits_0_says_so_and_is_not_requeued(sbatch, script):
    job = sbatch(LAUNCHER, script("signal.signal(15, lambda *_: sys.exit()); print('running'); time.sleep(300)"))
    job.until(lambda: "running" in job.log).warn()
    assert job.ends("COMPLETED")["Restarts"] == "0" and "exited 0" in job.log


@pytest.mark.slow
def test_only_the_task_of_an_array_that_nears_its_limit_is_stopped_and_requeued(sbatch, stoppable):
    array = sbatch("--array=0-1", "--output=slurm-%A_%a.out", LAUNCHER, stoppable)
    other, last = array.task(0), array.task(1)
    last.until(lambda: "running" in last.log and "running" in other.log)
    assert last["JobId"] == array.id
    last.warn()
    last.restarts(1).until(lambda: last.log.count("running") == 2)
    assert (other["Restarts"], other.log) == ("0", "running\n")


def test_without_slurm_it_says_what_to_do(launch):
    launch.start("bash", LAUNCHER).refuses("sbatch run_slurm.sh")


def test_one_failed_task_fails_the_job_and_is_not_requeued_whatever_its_comment_says(sbatch, script):
    code = script("sys.exit(3) if os.environ['RANK'] == '3' else time.sleep(300)")
    job = sbatch("--comment=PreemptTime=1", *TWO_BY_TWO, code, env={"SQUEUE_STATES": "PENDING"})
    assert job.ends("FAILED", within=30)["Restarts"] == "0"


@pytest.mark.parametrize("warned", [False, True])
def test_scancel_stays_cancelled_and_the_log_has_what_was_printed(sbatch, cluster, stoppable, warned):
    job = sbatch(LAUNCHER, stoppable)
    job.until(lambda: "running" in job.log, within=30)
    if warned:
        job.warn()
    cluster.ask("scancel", job.id)
    assert job.ends("CANCELLED")["Restarts"] == "0" and "saved" in job.log


@pytest.mark.slow
def test_slurms_own_timer_requeues_until_the_cap_and_the_log_is_appended_to(sbatch, cluster, stoppable):
    job = sbatch(LAUNCHER, stoppable, env={"MAX_RESTARTS": "1"})
    job.until(lambda: "running" in job.log)
    cluster.ask("scontrol", "update", f"job={job.id}", "TimeLimit=2")
    job.restarts(1)
    cluster.ask("scontrol", "update", f"job={job.id}", "TimeLimit=60")  # or the timer might beat the script's start
    job.until(lambda: job.log.count("running") == 2).warn()
    assert job.ends("FAILED")["Restarts"] == "1"
    assert job.log.count("saved") == 2 and "reached MAX_RESTARTS=1" in job.log


@pytest.mark.slow
@pytest.mark.parametrize("partition", ["main", "grace"])
def test_a_preempted_job_saves_and_comes_back(sbatch, stoppable, partition):
    job = sbatch(f"--partition={partition}", "--nodelist=n1", LAUNCHER, stoppable)
    job.until(lambda: "running" in job.log)
    sbatch("--partition=urgent", "--nodelist=n1", "--cpus-per-task=8", "--wrap=true")
    job.restarts(1).until(lambda: job.log.count("running") == 2)
    assert "saved" in job.log and job["PreemptTime"] == "None"  # or a later crash would be requeued


@pytest.mark.slow
def test_two_jobs_of_a_plain_torchrun_script_share_their_nodes(sbatch, script):
    plain = script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        open(sys.argv[1], "a").close()
        while not os.path.exists(sys.argv[2]):  # both jobs hold their ports at the same time
            time.sleep(0.1)
        dist.all_reduce(total := torch.tensor(int(sys.argv[1])))
        os.write(1, f"total={total}\\n".encode())
        os._exit(0)
    """)
    for job, total in (sbatch(*TWO_NODES, plain, 1, 2), 2), (sbatch(*TWO_NODES, plain, 2, 1), 4):
        assert job.ends("COMPLETED").log.count(f"total={total}") == 2


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs: pip install lightning")
def test_a_lightning_trainer_runs_unchanged_and_outlives_the_time_limit(sbatch, script):
    trainer = script("""
        import lightning, torch

        class Module(lightning.LightningModule):
            def training_step(self, batch):
                run = os.environ.get("SLURM_RESTART_COUNT", 0)
                os.write(1, f"run={run} epoch={self.current_epoch} size={self.trainer.world_size}\\n".encode())
                time.sleep(0 if run else 0.5)
                return self.layer(batch).square().mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        (module := Module()).layer = torch.nn.Linear(2, 1)
        options = {"accelerator": "cpu", "max_epochs": 60, "enable_progress_bar": False}
        trainer = lightning.Trainer(strategy="ddp", devices=2, **options)
        trainer.fit(module, torch.utils.data.DataLoader(torch.rand(2, 2)))
        os._exit(0)
    """)
    job = sbatch("--nodes=1", "--ntasks=2", "--gres=gpu:2", LAUNCHER, trainer, env={"STOP_SIGNAL": "USR1"})
    job.until(lambda: job.log.count("epoch=2 size=2") == 2).warn()
    epochs = [int(line["epoch"]) for line in records(job.ends("COMPLETED").log, "run=1")]
    assert job["Restarts"] == "1" and min(epochs) >= 2 and max(epochs) == 59
