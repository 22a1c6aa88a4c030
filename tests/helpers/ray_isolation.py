"""Ray contacts outside addresses by default, so tests run it only in a network namespace with no route out.

Never start Ray in the test's own process. Import the `sandbox` fixture in a conftest.py, and run commands through it:

    def test_it(sandbox):
        sandbox.zoo("train sac-dist Pendulum-v1 --ray local")       # waits; checks the exit status
        sandbox.python("print(1)").stdout                           # the same, for source text
        address = sandbox.start_cluster(workers=1)                  # a head and a worker node
        process = sandbox.start_zoo(f"train ... --ray {address}")   # in the background, in a group of its own
        sandbox.kill_node(sandbox.nodes[1])
        assert not sandbox.find_remaining_processes()

Outside pytest: `with Sandbox() as sandbox`, or `python tests/helpers/ray_isolation.py COMMAND...`.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

TIMEOUT_SECONDS = 600
AS_ROOT = [] if os.name != "posix" or os.geteuid() == 0 else ["--user", "--map-root-user"]

CLUSTER = """
import signal, sys
from ray.cluster_utils import Cluster

count, cpus = map(int, sys.argv[1:])
sizes = {"num_cpus": cpus, "resources": {"TPU": 0}, "include_dashboard": False}
# A lost node is noticed in about 5 seconds, not 30.
checks = {"health_check_period_ms": 1000, "health_check_failure_threshold": 5}
cluster = Cluster(enable_token_auth=False)
nodes = [cluster.add_node(**sizes, _system_config=checks), *(cluster.add_node(**sizes) for _ in range(count - 1))]
print(cluster.address, *(node.all_processes["raylet"][0].process.pid for node in nodes), flush=True)
signal.pause()
"""


class Sandbox:
    """A namespace that holds only loopback. Every process in it is killed at the end."""

    def __enter__(self):
        self._holder = subprocess.Popen(
            ["unshare", *AS_ROOT, "--net", "sh", "-c", "ip link set lo up && echo up && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if self._holder.stdout.readline() != b"up\n":
            raise OSError("no network namespace can be made here")
        self._namespace = _get_namespace(self._holder.pid)
        assert self._namespace not in (None, _get_namespace(os.getpid()))
        self._directory = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")  # Paths of sockets must be short.
        self.home = Path(self._directory.name)
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = {
            "HOME": str(self.home),
            "RAY_TMPDIR": str(self.home),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
            "RAY_AUTH_MODE": "disabled",
            "RAY_worker_niceness": "0",
        }
        self.nodes, self._started = [], []
        return self

    def __exit__(self, *_):
        while remaining := self.list_processes():
            _kill_processes(remaining)
            time.sleep(0.05)
        for process in (*self._started, self._holder):
            process.communicate()
        self._directory.cleanup()

    def start(self, command, **options):
        """`subprocess.Popen` inside the namespace, with text pipes."""
        as_root = ["--user", "--preserve-credentials"] if AS_ROOT else []
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        inside = ["nsenter", "--target", str(self._holder.pid), *as_root, "--net", *map(str, command)]
        self._started.append(subprocess.Popen(inside, env=os.environ | self.environment, **pipes | options))
        return self._started[-1]

    def run(self, command, status=0):
        process = self.start(command)
        stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        self._started.remove(process)
        assert process.returncode == status, f"exit status {process.returncode}\n{stdout}\n{stderr}"
        return subprocess.CompletedProcess(command, status, stdout, stderr)

    def zoo(self, line, status=0):
        return self.run([sys.executable, "-m", "zoo", *shlex.split(line)], status)

    def start_zoo(self, line):
        return self.start([sys.executable, "-m", "zoo", *shlex.split(line)])

    def python(self, source, status=0):
        return self.run([sys.executable, "-c", source], status)

    def start_cluster(self, workers=0, cpus=1):
        """Start a head node and `workers` more, and return the address. No node sees the current directory's files."""
        hide_directory = [
            "unshare",
            "--mount",
            "sh",
            "-c",
            'mount -t tmpfs none "$0" && cd / && exec "$@"',
            Path.cwd(),
        ]
        log = self.home / "cluster.log"
        with log.open("w") as file:
            cluster = self.start([*hide_directory, sys.executable, "-c", CLUSTER, 1 + workers, cpus], stderr=file)
        line = cluster.stdout.readline()
        assert line, log.read_text()
        address, *raylets = line.split()
        self.nodes = [psutil.Process(int(pid)) for pid in raylets]
        return address

    def kill_node(self, node):
        """Send SIGKILL to the node's raylet and workers."""
        _kill_processes([node, *node.children(recursive=True)])

    def list_processes(self):
        """Return the processes in the namespace."""
        inside = (process for process in psutil.process_iter() if _get_namespace(process.pid) == self._namespace)
        return [process for process in inside if process.pid != self._holder.pid]

    def find_remaining_processes(self, pattern="", timeout=20):
        """Return the command lines that contain `pattern`, of processes that don't exit within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while True:
            lines = [line for line in map(_get_command_line, self.list_processes()) if line and pattern in line]
            if not lines or time.monotonic() > deadline:
                return lines
            time.sleep(0.1)


def _get_namespace(pid):
    with suppress(OSError):  # It has ended, or is another user's.
        return Path(f"/proc/{pid}/ns/net").readlink()


def _get_command_line(process):
    with suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline()).strip()


def _kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def sandbox():
    try:
        instance = Sandbox().__enter__()
    except OSError as error:
        pytest.skip(f"Ray is tested only inside a network namespace, which needs Linux, unshare and ip: {error}")
    yield instance
    instance.__exit__()


if __name__ == "__main__":
    with Sandbox() as instance:
        status = instance.start(sys.argv[1:], stdout=None, stderr=None, start_new_session=False).wait()
    sys.exit(status)
