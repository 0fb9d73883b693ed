"""A throwaway Slurm cluster: two nodes on loopback, two pretend GPUs each, and all state in one folder."""

import copy
import getpass
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import suppress

from harness import Launcher, clean_env, free_port, wait_until

PATH = os.environ["PATH"] + ":/usr/sbin"
INSTALLED = all(shutil.which(name, path=PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch"))


class Cluster:
    def __init__(self, folder):
        self.folder, self.daemons, self.prefix = folder, Launcher(folder), []
        # SLURM_CONF is what keeps every command away from a site's real cluster.
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": PATH, "PYTHON": sys.executable}
        self.env["OMP_NUM_THREADS"] = "1"  # the nodes claim more CPUs than the machine has
        address = None
        with suppress(OSError):
            address = socket.gethostbyname(socket.gethostname())
        if address != "127.0.0.1":  # Slurm listens on the host name's address, so give it a name that is loopback
            as_user = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
            rename = "import os, socket, sys; socket.sethostname('localhost'); os.execvp(sys.argv[1], sys.argv[1:])"
            self.prefix = ["unshare", "--uts", *as_user, sys.executable, "-c", rename]

    def start(self):
        folder, user = self.folder, getpass.getuser()
        settings = {
            "ClusterName": "throwaway",
            "SlurmctldHost": "localhost(127.0.0.1)",
            "SlurmctldPort": free_port(),
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "SlurmUser": user,
            "SlurmdUser": user,
            "AuthInfo": f"socket={folder}/munge,cred_expire=5",  # the expiry is also the delay before a requeue
            "StateSaveLocation": folder,
            "SlurmctldPidFile": folder / "controller.pid",
            "SlurmdPidFile": folder / "%n.pid",
            "SlurmdSpoolDir": folder / "%n",
            "SlurmdParameters": "config_overrides",
            "ProctrackType": "proctrack/linuxproc",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "REQUEUE",
            "KillWait": 5,
            "GresTypes": "gpu",
            "MailProg": "/bin/true",
        }
        lines = [f"{key}={value}" for key, value in settings.items()]
        for index, node in enumerate(["n1", "n2"]):  # these names don't resolve, as on many real clusters
            (folder / node).mkdir()
            (folder / f"gpu{index}").symlink_to("/dev/null")  # Slurm only hands out character devices
            place = f"NodeHostname=localhost NodeAddr=127.0.0.1 Port={free_port()}"
            lines.append(f"NodeName={node} {place} CPUs=8 RealMemory=64000 Gres=gpu:2")
        lines += ["PartitionName=main Nodes=ALL Default=YES", "PartitionName=urgent Nodes=ALL PriorityTier=9"]
        lines += ["PartitionName=grace Nodes=ALL GraceTime=60"]
        (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        year = int(re.search(r"\d+", self.ask("slurmd", "-V"))[0])
        (folder / "cgroup.conf").write_text(f"CgroupPlugin={'disabled' if year >= 24 else 'cgroup/v1'}\n")
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)

        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        self.daemons.start("munged", "--foreground", "--force", f"--socket={folder}/munge", *files, env=self.env)
        self.wait((folder / "munge").exists)
        for daemon in ["slurmctld"], ["slurmd", "-N", "n1"], ["slurmd", "-N", "n2"]:
            self.daemons.start(*self.prefix, *daemon, "-D", env=self.env)
        self.wait(lambda: self.ask("sinfo", "--noheader", "--partition=main", "--states=idle", "--format=%D") == "2")

    def wait(self, condition):
        wait_until(condition, 60, lambda: self.daemons.runs)

    def ask(self, *command, cwd=None, env=None):
        env = clean_env() | self.env | (env or {})
        result = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=60)
        assert result.returncode == 0, result
        return result.stdout.strip()

    def cancel_all(self):
        self.ask("scancel", f"--user={getpass.getuser()}")
        self.wait(lambda: not self.ask("squeue", "--noheader"))

    def stop(self):
        self.daemons.close()


class Job:
    def __init__(self, cluster, folder, *args, env=None):
        self.cluster, self.folder = cluster, folder
        self.id = cluster.ask("sbatch", "--parsable", *args, cwd=folder, env=env)

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S+)", self.cluster.ask("scontrol", "show", "job", self.id))[1]

    def task(self, index):
        """One task of this job array."""
        task = copy.copy(self)
        task.id = f"{self.id}_{index}"
        return task

    def child(self):
        """The job that this one has submitted."""
        child = copy.copy(self)
        child.id = re.search(r"Submitted batch job (\d+)", self.ends("COMPLETED").log)[1]
        return child

    @property
    def log(self):
        path = self.folder / f"slurm-{self.id}.out"
        return path.read_text() if path.exists() else ""

    def until(self, condition, within=300):
        def check():
            over = self["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
            assert condition() or not over, f"{self['JobState']}\n{self.log}"
            return condition()

        wait_until(check, within, lambda: f"{self['JobState']}\n{self.log}")
        return self

    def ends(self, state, within=300):
        return self.until(lambda: self["JobState"] == state, within)

    def warn(self):
        """What Slurm's timer does shortly before the limit."""
        self.cluster.ask("scancel", "--batch", "--signal=USR1", self.id)

    def restarts(self, count):
        # Don't skip the delay with StartTime=now: slurmd refuses a job within the second in which it was requeued.
        return self.until(lambda: self["Restarts"] == str(count))
