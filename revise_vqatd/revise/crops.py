"""Where a backbone with no Q-Former looks again: the window of the picture that its explanation attended to."""

import math
import random
from collections.abc import Sequence

import numpy as np

from revise_vqatd.records import Box

WINDOW = 5 / 8
"""Of each side of the picture."""


def attended_box(attention: Sequence[float]) -> Box:
    """The window that holds most of a square grid of weights."""
    side, size = _grid(len(attention))
    sums = np.lib.stride_tricks.sliding_window_view(np.reshape(attention, (side, side)), (size, size)).sum((2, 3))
    return _box(*divmod(int(sums.argmax()), len(sums)), side, size)


def random_box(cells: int, seed: str) -> Box:
    """The control: a window of the same size, anywhere."""
    side, size = _grid(cells)
    draw = random.Random(seed)
    return _box(draw.randint(0, side - size), draw.randint(0, side - size), side, size)


def _grid(cells: int) -> tuple[int, int]:
    side = math.isqrt(cells)
    return side, max(1, round(side * WINDOW))


def _box(row: int, column: int, side: int, size: int) -> Box:
    return column / side, row / side, (column + size) / side, (row + size) / side
