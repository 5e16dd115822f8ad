"""A Ray cluster of several nodes on loopback, with its Jobs API. Run as a module, it is the process that owns them."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from revise_vqatd.pipelines.cluster import KEEP_WORKERS, LOOPBACK, QUIET, private_home
from revise_vqatd.pipelines.head import end_session

STORE_BYTES = 200 << 20


class Cluster:
    def __init__(self, owner, environment):
        self.owner, self.environment = owner, environment
        self.address, self.dashboard = json.loads(owner.stdout.readline())

    def add_node(self):
        self._tell("add")

    def kill_node(self):
        """The oldest worker node, with no warning."""
        self._tell("kill")

    def _tell(self, command):
        print(command, file=self.owner.stdin, flush=True)
        assert self.owner.stdout.readline()


@contextmanager
def local_cluster(workers):
    """A head with no CPUs, and `workers` nodes with one each. Give its `environment` to whatever connects."""
    folder = Path(tempfile.mkdtemp(prefix="rv", dir="/tmp"))
    environment = {**os.environ, **QUIET, **LOOPBACK, **KEEP_WORKERS, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    owner = psutil.Popen(
        [sys.executable, "-m", __name__, str(workers)],
        env={**environment, "HOME": str(private_home(folder)), "RAY_TMPDIR": str(folder)},
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        yield Cluster(owner, environment)
    finally:
        owner.communicate()
        shutil.rmtree(folder, ignore_errors=True)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _node(cpus):
    """By default the nodes race for one port, and jobs cannot be submitted unless the head wins."""
    return {"num_cpus": cpus, "object_store_memory": STORE_BYTES, "dashboard_agent_listen_port": free_port()}


def _own(workers, replies):
    import ray.cluster_utils

    port = free_port()
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 3}
    head = {**_node(0), "include_dashboard": True, "dashboard_port": port, "_system_config": quick}
    cluster = ray.cluster_utils.Cluster(initialize_head=True, head_node_args=head)
    nodes = [cluster.add_node(**_node(1)) for _ in range(workers)]
    print(json.dumps([cluster.address, f"http://127.0.0.1:{port}"]), file=replies, flush=True)
    for command in sys.stdin:
        if command.strip() == "add":
            nodes.append(cluster.add_node(**_node(1)))
        else:
            cluster.remove_node(nodes.pop(0), allow_graceful=False)
        print("done", file=replies, flush=True)


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        try:
            _own(int(sys.argv[1]), replies)
        finally:
            end_session()
