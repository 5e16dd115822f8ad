"""Answers questions about images, with reasons. Names are imported on first use, so that the command starts fast."""

import os
from importlib import import_module
from typing import Any

# Read when torch is imported. By default an idle thread spins for so long that, on a busy machine, work takes ten times
# as long.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")

_HOMES = {
    "load": "api",
    "Model": "api",
    "explain_dataset": "pipelines.explain_dataset",
    "Question": "records",
    "Result": "records",
    "Step": "records",
    "RowError": "errors",
    "UserError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
