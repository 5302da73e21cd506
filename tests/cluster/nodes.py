"""A Ray cluster whose nodes share nothing but a bridge and the disk. Run it under `on_loopback`.

This process is on the head node, which has no CPU for workers. Every other node has a network, a
/dev/shm and process ids of its own.
"""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

# At Ray's usual low priority, an actor can take minutes to start beside another test's processes.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_worker_niceness="0")

import ray
from support import PATIENCE, eventually

HEAD = "10.99.0.1"
ADDRESS = f"{HEAD}:6379"
_START = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block"]
_START += ["--object-store-memory", str(10**8), "--disable-usage-stats"]
_numbers = itertools.count(2)


def run(command):
    subprocess.run(command.split(), check=True, timeout=PATIENCE)


def command_of(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ").decode()
    return ""


def processes_beside(pid):
    """That share its network, with their commands."""
    network, found = os.readlink(f"/proc/{pid}/ns/net"), {}
    for other in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{other}/ns/net") == network:
                found[other] = command_of(other)
    return found


class Machine:
    def actors(self, kind):
        return [pid for pid, c in processes_beside(self.pid).items() if f"ray::{kind}" in c]

    def workers(self):
        """They lead a process group in a nursery's session."""
        found = []
        for pid, command in processes_beside(self.pid).items():
            with contextlib.suppress(OSError):
                if "spawn_main" in command and os.getpgid(pid) == pid != os.getsid(pid):
                    found.append(pid)
        return found

    def assert_clean(self):
        deadline = time.monotonic() + PATIENCE / 3
        while left := self.leftovers():
            assert time.monotonic() < deadline, left
            time.sleep(0.05)

    def leftovers(self):
        """Processes of ours, names, and segments that have none."""
        found = [
            name for name in os.listdir(f"/proc/{self.pid}/root/dev/shm") if "shmreplay" in name
        ]
        for pid, command in processes_beside(self.pid).items():
            ours = "spawn_main", "janitor", "ray::Host", "ray::Forwarder", "ray::Receiver"
            found += [command] * any(each in command for each in ours)
            with contextlib.suppress(OSError):
                found += [command] * ("/shmreplay." in Path(f"/proc/{pid}/maps").read_text())
        return found


class Node(Machine):
    def __init__(self, cpus=2, shm="1g", options=(), environment=None):
        self.number = number = next(_numbers)
        self.address, self._link = f"10.99.0.{number}", f"to{number}"
        script = (
            f"mount -t tmpfs -o size={shm} tmpfs /dev/shm && mount -t tmpfs tmpfs /tmp/ray && "
            "echo && read go && ip link set lo up && ip link set wire up && "
            f'ip address add {self.address}/24 dev wire && "$@"'
        )
        namespaces = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
        ray_start = [*_START, "--address", ADDRESS, "--node-ip-address", self.address]
        ray_start += ["--num-cpus", str(cpus), "--plasma-directory", "/tmp/ray", *options]
        self._process = subprocess.Popen(
            [*namespaces, "sh", "-c", script, "sh", *ray_start],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | (environment or {}),
        )
        self.pid = self._process.pid
        self._process.stdout.readline()
        # Kept past its death, so that Ray's health checks are refused at once and do not time out.
        self.network = os.fstat(os.open(f"/proc/{self.pid}/ns/net", os.O_RDONLY)).st_ino
        self.is_killed = False
        run(f"ip link add {self._link} type veth peer name wire netns {self.pid}")
        run(f"ip link set {self._link} master bridge up")
        self._process.stdin.write(b"\n")
        self._process.stdin.close()

    def is_alive(self):
        return any(n["Alive"] and n["NodeManagerAddress"] == self.address for n in ray.nodes())

    def await_joining(self):
        eventually(self.is_alive)
        return self

    @contextlib.contextmanager
    def cut_off(self):
        """Its packets vanish, and nobody is told."""
        run(f"ip link set {self._link} nomaster")
        try:
            yield
        finally:
            run(f"ip link set {self._link} master bridge")

    @contextlib.contextmanager
    def sending_at(self, rate):
        shape = f"nsenter -t {self.pid} -n tc qdisc {{}} dev wire root"
        run(f"{shape.format('add')} tbf rate {rate} burst 32kb latency 200ms")
        try:
            yield
        finally:
            run(shape.format("delete"))

    def bytes_sent(self):
        line = next(x for x in Path("/proc/net/dev").read_text().splitlines() if self._link in x)
        return int(line.split(":")[1].split()[0])

    def kill(self):
        self.is_killed = True
        self._process.kill()
        self._process.wait(PATIENCE)
        self._process.stdout.close()


class Cluster(Machine):
    def __init__(self):
        self.pid, self.nodes = os.getpid(), []
        run("ip link add bridge type bridge")
        run(f"ip address add {HEAD}/24 dev bridge")
        run("ip link set bridge up")
        head = ["--head", "--node-ip-address", HEAD, "--include-dashboard", "false"]
        head += ["--num-cpus", "0", "--resources", '{"head": 8}']
        self._head = subprocess.Popen([*_START, *head], stdout=subprocess.DEVNULL)
        eventually(Path("/tmp/ray/ray_current_cluster").exists)

    def add(self, **options):
        self.nodes.append(node := Node(**options))
        return node

    def close(self):
        ray.shutdown()
        for node in self.nodes:
            node.kill()
        self._head.send_signal(signal.SIGKILL)
        self._head.wait(PATIENCE)
