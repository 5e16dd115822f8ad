"""The process that owns an embedded Ray. It prints the address, and ends Ray when its standard input closes.

Input closes however the parent ends, by SIGKILL too. Every Ray process is in this process's session, orphans
included, which is how they are all found. The arguments are Ray's temporary directory and, optionally, a directory
that receives its logs at the end.
"""

import contextlib
import os
import shutil
import socket
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

import psutil

HEAD_LOG = "head.log"
AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port", "runtime_env_agent_port")
"""The raylet aborts unless its agents have written these to files within 15 seconds, which a loaded machine misses. So
the ports are chosen, and the files written, before it starts."""
OBJECT_STORE_SHARE = 0.05
"""Of the machine's memory. Blocks are small and short-lived, and the models need the rest."""


def start(folder: Path, ports: dict[str, int]) -> Any:
    """Starts a head node. `ray.init` cannot, as it takes no agent ports."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.utils import get_num_cpus
    from ray._raylet import persist_port  # type: ignore[attr-defined]

    class HeadNode(Node):
        def start_raylet(self, *args: Any, **kwargs: Any) -> None:
            for name, port in ports.items():
                persist_port(self.get_session_dir_path(), self.node_id, name, port)
            super().start_raylet(*args, **kwargs)

    store = max(int(psutil.virtual_memory().total * OBJECT_STORE_SHARE), 256 << 20)
    cores = get_num_cpus()
    if sys.platform == "linux":  # Ray counts every core, even under taskset or Slurm.
        cores = min(cores, len(os.sched_getaffinity(0)))
    parameters = RayParams(
        num_cpus=cores,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        object_store_memory=store,
        temp_dir=str(folder),
        **ports,
    )
    return HeadNode(parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True)


def reserve_port(stack: contextlib.ExitStack) -> int:
    """A free loopback port. On Linux it stays bound, so that only a server that names it can take it."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    if sys.platform != "linux":
        holder.close()
    return port


def end_session() -> None:
    while members := [process for process in psutil.process_iter() if _is_member(process)]:
        for process in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _is_member(process: psutil.Process) -> bool:
    try:
        ours = process.pid != os.getpid() and os.getsid(process.pid) == os.getpid()
        return ours and process.status() != psutil.STATUS_ZOMBIE
    except OSError, psutil.Error:
        return False


def move_logs(ray_directory: Path, log_directory: Path) -> None:
    with contextlib.suppress(OSError):  # Ray's directory must be removed even if the disk is full.
        log_directory.mkdir(parents=True)
        for path in [ray_directory / HEAD_LOG, *ray_directory.glob("session_2*/logs/*")]:
            shutil.move(path, log_directory)


def main() -> None:
    folder = Path(sys.argv[1])
    to_parent = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def outlive_parent() -> None:
        sys.stdin.read()
        end_session()
        if sys.argv[2:]:
            move_logs(folder, Path(sys.argv[2]))
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    watcher = threading.Thread(target=outlive_parent)
    watcher.start()
    with contextlib.ExitStack() as stack, to_parent:
        try:
            node = start(folder, {name: reserve_port(stack) for name in AGENT_PORTS})
        except Exception:
            traceback.print_exc()  # Before the pipe closes, which is when the parent reads the log.
            return
        print(node.gcs_address, file=to_parent, flush=True)
        watcher.join()


if __name__ == "__main__":
    main()
