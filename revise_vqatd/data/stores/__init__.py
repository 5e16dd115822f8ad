"""Where files live. `local` and `s3` offer the same functions, and `storage` picks between them."""

import random
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import wraps
from typing import Concatenate

from revise_vqatd.errors import TransientError, UserError

MISSING = "missing"
"""The version of a file that is not there."""
RETRY_SECONDS = (0.2, 0.6, 1.8)


@dataclass(frozen=True, slots=True)
class File:
    uri: str
    size: int
    version: str
    """Changes when the bytes do."""


class FileError(UserError):
    """One file cannot be used, though its store works."""


class TooLarge(FileError):
    """A file is past the limit that its reader set."""

    def __init__(self, uri: str, size: int) -> None:
        super().__init__(uri, size)
        self.uri, self.size = uri, size

    def __str__(self) -> str:
        return f"{self.uri} is too large: {self.size:,} bytes"


def retried[**P, T](
    faults: Callable[[str], AbstractContextManager[None]],
) -> Callable[[Callable[Concatenate[str, P], T]], Callable[Concatenate[str, P], T]]:
    """Decorate a function of a URI: `faults` turns the store's errors into ours, and passing ones are retried."""

    def decorate(function: Callable[Concatenate[str, P], T]) -> Callable[Concatenate[str, P], T]:
        @wraps(function)
        def call(uri: str, /, *args: P.args, **kwargs: P.kwargs) -> T:
            for seconds in RETRY_SECONDS:
                try:
                    with faults(uri):
                        return function(uri, *args, **kwargs)
                except TransientError:
                    time.sleep(seconds * random.uniform(0.5, 1))
            with faults(uri):
                return function(uri, *args, **kwargs)

        return call

    return decorate
