"""Two hosts in private namespaces, joined by a cable and by nothing else. Each resolves its own name to 127.0.1.1."""

import os
import shutil
import subprocess

IP = shutil.which("ip", path=os.environ["PATH"] + ":/usr/sbin")
NAMESPACES = ["--net", "--uts", "--mount"]


def unavailable():
    if os.geteuid() or not IP:
        return "two hosts need root and iproute2"
    if subprocess.run(["unshare", *NAMESPACES, "true"], timeout=30).returncode:
        return "two hosts need network namespaces"
    return None


class Hosts:
    """A host lives as long as the process that holds its namespaces, which `launch` ends."""

    def __init__(self, launch):
        self.launch, self.pids = launch, []
        for node in 0, 1:
            names = f"127.0.0.1 localhost\n127.0.1.1 host{node}\n192.0.2.{2 - node} host{1 - node}\n"
            (launch.folder / f"hosts{node}").write_text(names)
            (launch.folder / f"nsswitch{node}").write_text("hosts: files\n")
            mounts = f"mount --bind hosts{node} /etc/hosts && mount --bind nsswitch{node} /etc/nsswitch.conf"
            boot = f"hostname host{node} && {mounts} && echo up && exec sleep 900"
            holder = launch.start("unshare", *NAMESPACES, "sh", "-c", boot)
            self.pids.append(holder.until(lambda holder=holder: "up" in holder.out).pid)
        self.start(0, IP, "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", self.pids[1]).succeeds()
        for node in 0, 1:
            for command in f"address add 192.0.2.{1 + node}/24 dev eth0", "link set eth0 up", "link set lo up":
                self.start(node, IP, *command.split()).succeeds()

    def start(self, node, *command, env=None):
        enter = ["nsenter", f"--target={self.pids[node]}", *NAMESPACES, "--wd"]
        return self.launch.start(*enter, *command, env=env)
