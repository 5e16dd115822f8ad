"""The command's logging: warnings on standard error, and everything in a directory that a failed job keeps.

Modules log through `logging.getLogger(__name__)`. Importing the package configures nothing.
"""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"
PACKAGE = "revise_vqatd"
DRIVER_LOG = "driver.log"
RAY_LOGS = "ray"
"""The subdirectory that receives the logs of an embedded Ray when it ends."""

_file_handler: logging.FileHandler | None = None


@contextmanager
def log_to(handler: logging.Handler) -> Iterator[None]:
    """Sends the package's records of every level to `handler`, and not to handlers that libraries add to the root."""
    global _file_handler
    package_logger = logging.getLogger(PACKAGE)
    package_logger.setLevel(logging.DEBUG)
    package_logger.propagate = False
    package_logger.addHandler(handler)
    try:
        yield
    finally:
        package_logger.setLevel(logging.NOTSET)
        package_logger.propagate = True
        package_logger.handlers.clear()
        _file_handler = None


def open_log_directory() -> Path:
    """Creates a private temporary directory, and logs to its DRIVER_LOG until `log_to` ends."""
    global _file_handler
    directory = Path(tempfile.mkdtemp(prefix="revise-vqatd-logs-"))
    _file_handler = logging.FileHandler(directory / DRIVER_LOG, encoding="utf-8", errors="backslashreplace")
    _file_handler.setFormatter(logging.Formatter(FORMAT))
    logging.getLogger(PACKAGE).addHandler(_file_handler)
    return directory


def get_log_directory() -> Path | None:
    """The directory from `open_log_directory`, or None in a process that has not called it."""
    return Path(_file_handler.baseFilename).parent if _file_handler else None


def redirect_logger(name: str) -> None:
    """Sends a library's records to the log directory, in place of its own console handlers."""
    logger = logging.getLogger(name)
    for handler in logger.handlers:
        is_own_handler = type(handler).__module__.partition(".")[0] == name.partition(".")[0]
        if is_own_handler and isinstance(handler, logging.StreamHandler):
            handler.setLevel(logging.CRITICAL)
    if _file_handler:
        logger.addHandler(_file_handler)
