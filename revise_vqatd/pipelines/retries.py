"""Carries a job through passing faults: a lost node, an S3 outage, a device out of memory."""

import logging
import time
from collections.abc import Callable

from ray.data.exceptions import ExecutionTimeoutError
from ray.exceptions import RayError

from revise_vqatd.errors import TransientError, UserError
from revise_vqatd.pipelines.pool import cause_of
from revise_vqatd.pipelines.progress import Progress

logger = logging.getLogger(__name__)

PASSING = (TransientError, OSError, RayError, ExecutionTimeoutError)
FRUITLESS_ATTEMPTS = 5
"""A job gives up after this many attempts in a row that save no work."""


def persist[Output](attempt: Callable[[], Output], saved: Callable[[], int], progress: Progress) -> Output:
    """Calls `attempt` until it returns. `saved` is any count that grows as work is kept."""
    fruitless = 0
    while True:
        before = saved()
        try:
            return attempt()
        except (UserError, *PASSING) as error:
            cause = cause_of(error)
            if not isinstance(cause, PASSING):
                raise cause from None
            logger.debug("The attempt failed", exc_info=error)
            fruitless, why = (0 if saved() > before else fruitless + 1), (str(cause).strip() or repr(cause))
            if fruitless == FRUITLESS_ATTEMPTS:
                raise TransientError(why.splitlines()[0]) from error
            progress.note(f"Trying again after: {why.splitlines()[0]}")
            time.sleep(2**fruitless)
