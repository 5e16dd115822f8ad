"""The link between the driver, which holds the output directory's lock, and the workers, which write there."""

import math
import time
from typing import Any

import ray

MAX_POLL_AGE_SECONDS = 5.0
"""A checked lease is valid for at least 6 more seconds."""
WAIT_SECONDS = 0.2


@ray.remote(num_cpus=0)
class Supervisor:
    """An actor that relays the workers' progress to the driver, and ends them when the driver stops."""

    def __init__(self) -> None:
        self._workers: list[Any] = []
        self._record: dict[str, Any] = {}
        self._polled_at = -math.inf
        self._stopped = False

    def register_worker(self, worker: Any) -> None:
        self._require_running()
        self._workers.append(worker)

    def report_record(self, record: dict[str, Any]) -> None:
        self._record = record

    def poll_record(self) -> dict[str, Any]:
        """The driver calls this after each successful check of its lock."""
        self._polled_at = time.monotonic()
        return self._record

    def is_lock_held(self) -> bool:
        self._require_running()
        return time.monotonic() - self._polled_at < MAX_POLL_AGE_SECONDS

    def stop_workers(self) -> int:
        """Kills the registered workers and returns their count. One that starts later fails to register."""
        self._stopped = True
        for worker in self._workers:
            ray.kill(worker)
        return len(self._workers)

    def _require_running(self) -> None:
        if self._stopped:
            raise RuntimeError("the driver has stopped this training")


def wait_until_lock_held(supervisor: Any) -> None:
    """A worker calls this before it writes. It blocks while the driver is suspended, as the lease may have expired."""
    while not ray.get(supervisor.is_lock_held.remote()):
        time.sleep(WAIT_SECONDS)
