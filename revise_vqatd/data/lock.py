"""One writer for each folder. A holder that was killed never blocks the next."""

import fcntl
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Protocol

from revise_vqatd.data import storage
from revise_vqatd.data.stores import local
from revise_vqatd.errors import TransientError, UserError

LOCK_FILE = ".lock"
LEASE_SECONDS = 12.0
BEATS_PER_LEASE = 6
RELEASED = b"released"
PROBE_TIMEOUT_SECONDS = 0.5
"""How long a writer retries a local lock, which `is_locked` holds for an instant."""


class Lock(Protocol):
    def check(self) -> None:
        """Raise a UserError if the folder is no longer ours."""


def exclusive(folder_uri: storage.Name, lease_seconds: float = LEASE_SECONDS) -> AbstractContextManager[Lock]:
    """Hold a folder, or raise a UserError if a live process does. On S3, a killed holder costs `lease_seconds`."""
    folder = storage.resolve(folder_uri)
    return _Lease(folder, lease_seconds).held() if storage.is_remote(folder) else _FileLock(folder).held()


def is_locked(directory: str, lease_seconds: float = LEASE_SECONDS) -> bool:
    """Whether a live process holds `directory`. On S3, a killed holder takes `lease_seconds / 2` to detect."""
    if storage.is_remote(directory):
        return _Lease(directory, lease_seconds).is_renewed(lease_seconds / 2)
    try:
        with Path(directory, LOCK_FILE).open("rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def _busy(folder: str) -> UserError:
    return UserError(f"another process is writing to {folder}: wait for it to end, or choose another output")


class _FileLock:
    """The system frees it when its process ends."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    @contextmanager
    def held(self) -> Iterator[Lock]:
        with local.faults(self.folder, writing=True):
            Path(self.folder).mkdir(parents=True, exist_ok=True)
            stream = Path(self.folder, LOCK_FILE).open("ab")  # noqa: SIM115 (entered below)
        with stream:
            with local.faults(self.folder, writing=True):
                self._acquire(stream)
            yield self

    def _acquire(self, stream: BinaryIO) -> None:
        deadline = time.monotonic() + PROBE_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                return fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(PROBE_TIMEOUT_SECONDS / 10)
        raise _busy(self.folder)

    def check(self) -> None:
        """It cannot be lost."""


class _Lease:
    """An object that its holder keeps rewriting, by conditional writes. No two clocks are ever compared."""

    def __init__(self, folder: str, seconds: float) -> None:
        from revise_vqatd.data.stores import s3

        self.s3, self.folder, self.uri = s3, folder, storage.join(folder, LOCK_FILE)
        self.seconds, self.beat_seconds = seconds, seconds / BEATS_PER_LEASE
        self.token = uuid.uuid4().hex.encode()
        self.etag: str | None = None
        self.renewed = 0.0
        self.lost = False
        self.renewing = threading.Lock()
        self.ended = threading.Event()

    @contextmanager
    def held(self) -> Iterator[Lock]:
        if self.is_renewed(self.seconds) or not self._write(self._beat()):
            raise _busy(self.folder)
        heart = threading.Thread(target=self._keep_alive, name="lease", daemon=True)
        heart.start()
        try:
            yield self
        finally:
            self.ended.set()
            heart.join()
            with suppress(TransientError, UserError):
                self._write(RELEASED)

    def check(self) -> None:
        if time.monotonic() - self.renewed > self.seconds / 2:
            self._renew()
        if self.lost:
            raise UserError(f"lost the lock on {self.folder}: another process has taken it over")

    def _read(self) -> tuple[bytes, str | None]:
        try:
            return self.s3.read_versioned(self.uri)
        except FileNotFoundError:
            return RELEASED, None

    def is_renewed(self, timeout: float) -> bool:
        """Whether another holder renews the lease within `timeout` seconds. If not, `etag` is the one to write over."""
        body, first_etag = self._read()
        self.etag, deadline = first_etag, time.monotonic() + timeout
        while body != RELEASED:
            if self.etag != first_etag:
                return True
            if time.monotonic() > deadline:
                break
            time.sleep(self.beat_seconds / 2)
            body, self.etag = self._read()
        return False

    def _beat(self) -> bytes:
        return b"%b %d" % (self.token, time.monotonic_ns())

    def _write(self, body: bytes) -> bool:
        """False if someone else wrote last. A write of ours whose reply was lost is known by its token."""
        started = time.monotonic()
        try:
            self.etag = self.s3.write_if(self.uri, body, self.etag)
        except self.s3.Conflict, FileNotFoundError:
            found, etag = self._read()
            if not found.startswith(self.token):
                return False
            self.etag = etag
            return self._write(body)
        self.renewed = started
        return True

    def _renew(self) -> None:
        with self.renewing, suppress(TransientError):
            self.lost = self.lost or not self._write(self._beat())

    def _keep_alive(self) -> None:
        while not self.ended.wait(self.beat_seconds) and not self.lost:
            with suppress(UserError):  # `check` meets the same refusal, in the thread that can report it.
                self._renew()
