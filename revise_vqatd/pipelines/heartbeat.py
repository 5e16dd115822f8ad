"""Publishes a running job's stage and rate in its run, where `status` reads them."""

import json
import logging
import threading
import time
from typing import Any, Self

from revise_vqatd import logs
from revise_vqatd.data import storage
from revise_vqatd.data.runs import Run
from revise_vqatd.errors import TransientError, UserError
from revise_vqatd.pipelines.progress import Progress

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 2


class Heartbeat(Progress):
    """Forwards to `progress`, and writes the heartbeat file from a thread. A job that succeeds removes the file."""

    def __init__(self, run: Run, progress: Progress) -> None:
        self._uri, self._progress = run.heartbeat_file, progress
        self._state: dict[str, Any] = {"logs": logs.get_log_directory() and str(logs.get_log_directory())}
        self._first_sample: tuple[float, int] | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._publish, name="heartbeat", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._stopped.set()
        self._thread.join()
        if error_type is None:
            storage.delete(self._uri)

    def stage(self, name: str) -> None:
        self._state = {**self._state, "stage": name}
        self._progress.stage(name)

    def advance(self, name: str, done: int, total: int, detail: str = "") -> None:
        now = time.monotonic()
        start_time, start_count = self._first_sample = self._first_sample or (now, done)
        rate = (done - start_count) / (now - start_time) if done > start_count else None
        self._state = {**self._state, "stage": name, "questions_per_s": rate}
        self._progress.advance(name, done, total, detail)

    def note(self, text: str) -> None:
        self._progress.note(text)

    def _publish(self) -> None:
        while True:
            try:
                storage.write_bytes(self._uri, json.dumps(self._state).encode())
            except (TransientError, UserError) as error:  # The job's own writes meet and report the same fault.
                logger.debug("Cannot write %s: %s", self._uri, error)
            if self._stopped.wait(INTERVAL_SECONDS):
                return
