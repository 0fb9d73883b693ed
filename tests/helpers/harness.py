"""Start the scripts as a user would, watch their processes, and leave none behind. Needs Linux's /proc."""

import ast
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import sysconfig
import textwrap
import time
import uuid
from contextlib import suppress
from pathlib import Path

import forks

ROOT = Path(__file__).resolve().parents[2]
TRAIN, INFER, COMPILE = (ROOT / f"{name}.py" for name in ("ddp_mnist", "multi_gpu_inference", "compile_cache_share"))
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
LAUNCHER_VARIABLES = ("SLURM", "SBATCH_", "SALLOC_", "SRUN_", "TORCHELASTIC_", "MASTER_", "LOCAL_", "RANK", "WORLD_")
LAUNCHER_VARIABLES += ("GLOO_", "OMPI_", "PMI_", "RESUME")
# A guard against hangs, far above any honest run. No test measures speed.
PATIENCE = 300


def clean_env():
    hiding = (*LAUNCHER_VARIABLES, "PYTHONUNBUFFERED")
    env = {key: value for key, value in os.environ.items() if not key.startswith(hiding)}
    return env | {"NCCL_SOCKET_IFNAME": "lo", "no_proxy": "*"}


def importing_the_scripts():
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}


def free_port():
    """From below the range that the kernel hands out, so that no connection takes it before its server starts."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", 10000 + secrets.randbelow(10000))) as server:
            return server.getsockname()[1]


def wait_until(condition, timeout=PATIENCE, explain=str):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s\n{explain()}"
        time.sleep(0.05)
    return value


def records(text, start):
    """The key=value pairs of each line that starts with `start`."""
    lines = [line for line in text.splitlines() if line.startswith(start)]
    return [dict(word.split("=", 1) for word in line.split() if "=" in word) for line in lines]


def edited_copy(script, folder, *edits):
    """A user's copy of a script: later definitions replace its own."""
    body, guard, entry = script.read_text().rpartition('\nif __name__ == "__main__":')
    edit = "\n".join(map(textwrap.dedent, edits))
    nodes = ast.walk(ast.parse(body + guard + entry + edit))
    used = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    for node in ast.parse(edit).body:
        names = [getattr(node, "name", None), *(getattr(name, "id", None) for name in getattr(node, "targets", []))]
        assert set(names) - {None} <= used, f"the edit defines {names}, which nothing in {script.name} uses"
    path = folder / f"copy_{uuid.uuid4().hex[:6]}.py"
    path.write_text(f"{body}\n{edit}\n{guard}{entry}")
    return path


def readme_code(name, fixed=True):
    """The README's code block below <!-- name -->. Of a diff, the fixed or the mistaken side."""
    kind, code = re.search(rf"<!-- {name} -->\n```(\w+)\n(.*?)```", (ROOT / "README.md").read_text(), re.S).groups()
    if kind != "diff":
        return code
    return "".join(line[1:] + "\n" for line in code.splitlines() if not line.startswith("-" if fixed else "+"))


def replaced(code, changes):
    """Each key of `changes`, which must stand in the code once, is replaced by its value."""
    for old, new in changes.items():
        assert code.count(old) == 1, old
        code = code.replace(old, new)
    return code


def readme_program(name, folder, changes=None):
    """That block as a file, with those changes."""
    (path := folder / f"{name.replace(' ', '_')}.py").write_text(replaced(readme_code(name), changes or {}))
    return path


def stacks(pid):
    """Where each thread of a live process is, in Python and below it, or why that can't be seen."""
    command = [Path(sysconfig.get_path("scripts"), "py-spy"), "dump", "--native", f"--pid={pid}"]
    try:
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"no stacks of process {pid}: {error}"


def without_gloos_lines(text):
    """Torch 2.9 prints one for each group that it connects. Those of two ranks can run into each other."""
    return re.sub(r"^(\[Gloo\]|\d* is connected to)[^=\n]*\n", "", text, flags=re.M)


class Run:
    """One command, and every process that descends from it."""

    def __init__(self, command, folder, env=None, preload=None):
        self.tag = uuid.uuid4().hex
        self.logs = [folder / f".{self.tag}.{stream}" for stream in ("out", "err")]
        env = clean_env() | {"TEST_RUN_TAG": self.tag} | {key: str(value) for key, value in (env or {}).items()}
        command = list(map(str, command))
        with open(os.devnull) as nothing, self.logs[0].open("w") as out, self.logs[1].open("w") as err:
            if preload is not None and command[0] == sys.executable:
                files = {0: nothing.fileno(), 1: out.fileno(), 2: err.fileno()}
                self.process = forks.Process(command, folder, env, files, preload)
            else:
                streams = {"stdin": nothing, "stdout": out, "stderr": err}
                self.process = subprocess.Popen(command, cwd=folder, env=env, process_group=0, **streams)
        self.pid = self.process.pid

    @property
    def out(self):
        return without_gloos_lines(self.logs[0].read_text())

    @property
    def err(self):
        return self.logs[1].read_text()

    @property
    def warnings(self):
        """Ours, without the one that a test gets whenever it leaves some of the machine's GPUs idle."""
        return [line for line in re.findall("warning: (.*)", self.err) if "stay idle" not in line]

    @property
    def done(self):
        last = self.out.splitlines()[-1]
        assert last.startswith("done"), self
        return records(last, "done")[0]

    def __repr__(self):
        return f"{self.process.args} -> {self.process.poll()}\n{self.out}\n{self.err[-6000:]}"

    def family(self):
        """The live processes of this run. Its tag and its session find orphans too, and nothing of another's."""
        pids = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                state, _, _, session, *_ = (process / "stat").read_text().rpartition(")")[2].split()
                ours = int(session) == self.pid or self.tag.encode() in (process / "environ").read_bytes()
                if ours and state != "Z":
                    pids.append(int(process.name))
        return pids

    def signal_all(self, signum):
        for pid in self.family():
            with suppress(ProcessLookupError):
                os.kill(pid, signum)

    def until(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None, explain=self.__repr__)
        assert condition(), self
        return self

    def ends(self, within=PATIENCE):
        """The exit code, once every process is gone."""
        wait_until(lambda: self.process.poll() is not None, within, self.__repr__)
        wait_until(lambda: not self.family(), 15, lambda: f"orphans: {self.family()}\n{self}")
        return self.process.returncode

    def succeeds(self, within=PATIENCE):
        assert self.ends(within) == 0, self
        return self

    def fails(self, *phrases, within=PATIENCE):
        assert self.ends(within) != 0, self
        assert all(phrase in self.err for phrase in phrases), self
        return self

    def refuses(self, *phrases, within=PATIENCE):
        """A user's mistake gets a message, not a traceback."""
        assert "Traceback" not in self.fails(*phrases, within=within).err, self
        return self

    def close(self):
        wait_until(lambda: self.signal_all(signal.SIGKILL) or not self.family(), 30)
        self.ends(30)


class Launcher:
    """With `preload`, Python is forked from a server that has imported torch and run that code: see forks.py."""

    def __init__(self, folder, preload=None):
        self.folder, self.preload, self.runs = folder, preload, []

    def start(self, *command, env=None):
        self.runs.append(Run(command, self.folder, env, self.preload))
        return self.runs[-1]

    def python(self, *args, env=None):
        return self.start(sys.executable, *args, env=env)

    def spawn(self, count, *args, env=None):
        return self.python(*args, "--nprocs", count, env=env)

    def torchrun(self, count, *args, env=None):
        return self.start(*TORCHRUN, f"--nproc_per_node={count}", f"--master_port={free_port()}", *args, env=env)

    def program(self, code, *args, ranks=None, env=None):
        """A user's own file, which can import the scripts."""
        (path := self.folder / f"program_{uuid.uuid4().hex[:6]}.py").write_text(textwrap.dedent(code))
        env = importing_the_scripts() | (env or {})
        return self.ranks(ranks, path, *args, env=env) if ranks else self.python(path, *args, env=env)

    def nodes(self, per_node, args_by_node, envs=(None, None)):
        """One torchrun agent for each node."""
        meet = ["--master_addr=127.0.0.1", f"--master_port={free_port()}", f"--nnodes={len(args_by_node)}"]
        return [
            self.start(*TORCHRUN, *meet, f"--node_rank={node}", f"--nproc_per_node={per_node}", *args, env=envs[node])
            for node, args in enumerate(args_by_node)
        ]

    def ranks(self, count, *args, only=None, env=None):
        """Ranks with no launcher to end them, so each must end by itself. {rank} in a value is filled in."""
        job = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        return [
            self.python(
                *(str(arg).replace("{rank}", str(rank)) for arg in args),
                env=job
                | {"RANK": rank, "LOCAL_RANK": rank}
                | {key: str(value).replace("{rank}", str(rank)) for key, value in (env or {}).items()},
            )
            for rank in only or range(count)
        ]

    def close(self):
        for run in self.runs:
            run.close()
