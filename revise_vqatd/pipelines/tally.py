"""Counts a running job's rows for the driver, and tells its writers when to stop."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import ray
from ray.actor import ActorHandle

from revise_vqatd.errors import UserError
from revise_vqatd.pipelines.plan import HOPELESS, describe_failures
from revise_vqatd.pipelines.pool import on_this_node

RECENT_ROWS = 1000
POLL_SECONDS = 0.5


class Tally:
    def __init__(self) -> None:
        self._answered = 0
        self._began: float | None = None
        self._recent: deque[str | None] = deque(maxlen=RECENT_ROWS)
        self._refusal: str | None = None
        self._written, self._last_write = 0, 0.0

    def begin(self) -> None:
        self._began = self._began or time.monotonic()

    def advance(self, rows: int) -> None:
        self._answered += rows

    def stop(self, why: str) -> None:
        self._refusal = why

    def refusal(self) -> str | None:
        return self._refusal

    def wrote(self, errors: list[str | None]) -> None:
        self._written, self._last_write = self._written + len(errors), time.monotonic()
        self._recent.extend(errors)
        if len(failed := [error for error in self._recent if error]) > HOPELESS * RECENT_ROWS:
            self.stop(f"stopped early: {describe_failures(failed, f'the last {len(self._recent):,} rows')}")

    def answered(self) -> int | None:
        return self._answered if self._began else None

    def written(self) -> tuple[int, float]:
        """Rows, and the seconds from the first image read to the last of them."""
        return self._written, self._last_write - self._began if self._began and self._written else 0.0


@contextmanager
def watching(show: Callable[[int], None], check: Callable[[], None]) -> Iterator[ActorHandle]:
    """A tally on the driver's node. Its count goes to `show`, and a `UserError` from `check` stops the writers."""
    tally = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1, **on_this_node())(Tally).remote()
    done = threading.Event()

    def poll() -> None:
        while not done.wait(POLL_SECONDS):
            try:
                check()
                if (rows := ray.get(tally.answered.remote(), timeout=POLL_SECONDS)) is not None:
                    show(rows)
            except UserError as error:
                tally.stop.remote(str(error))
            except ray.exceptions.RayError:
                continue

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield tally
    finally:
        done.set()
        thread.join()
        ray.kill(tally)  # Idle workers keep its handle, so it would last as long as the driver.
