"""Decides whether a failed attempt at training is worth repeating."""

import logging
import re

import torch
import torch.distributed as dist
from ray.train.v2._internal.exceptions import RayTrainError

from revise_vqatd.errors import TransientError, UserError
from revise_vqatd.pipelines.pool import cause_of
from revise_vqatd.pipelines.retries import PASSING

logger = logging.getLogger(__name__)

COMMUNICATION_ERROR = re.compile(r"gloo|nccl|connection (closed|reset)", re.IGNORECASE)
"""A worker whose peer was lost fails with a plain RuntimeError."""
ALLOCATION_ERROR = re.compile(r"out of memory|can't allocate memory", re.IGNORECASE)


def classify_failure(error: BaseException) -> Exception:
    """When one worker fails, its peers fail with communication errors, so all failures are searched for the cause."""
    logger.info("Training failed: %s", error)
    failures = getattr(error, "worker_failures", {}).values() or [error]
    causes = [cause_of(failure) for failure in failures]
    for cause in causes:
        if isinstance(cause, UserError):
            return cause
        if _is_out_of_memory(cause):
            return UserError(
                "a training worker ran out of memory; lower micro_batch_size or, for ReVisE, set "
                f"activation_checkpointing: true. {_describe_error(cause)}"
            )
    for cause in causes:
        if not _is_transient(cause):
            return UserError(f"a training worker failed with {_describe_error(cause)} (--verbose has the traceback)")
    return TransientError(f"a training worker failed with {_describe_error(causes[0])}")


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(ALLOCATION_ERROR.search(str(error)))


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, (*PASSING, RayTrainError, dist.DistError)):
        return True
    return isinstance(error, RuntimeError) and bool(COMMUNICATION_ERROR.search(str(error)))


def _describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
