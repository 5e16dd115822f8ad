"""The three ways in which work fails. Each has its own remedy."""

from collections.abc import Sequence
from typing import Any


class UserError(Exception):
    """The command cannot go on until the user changes something. The message is one line that says what."""


class RowError(UserError):
    """One question or image is at fault. In bulk, the message becomes that row's `error` and the rest go on."""


class BatchError(RowError):
    """Some pairs of `explain_batch` failed. `results` holds each pair's `Result` or `RowError`, in input order."""

    def __init__(self, message: str, results: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.results = list(results)


class TransientError(Exception):
    """Storage or hardware failed in a way that may pass. It is retried, and never stored as a result."""


class DeviceFull(TransientError):
    """Not even a batch of one fits beside what the running questions hold."""
