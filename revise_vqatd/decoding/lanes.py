"""How a model uses a CPU's cores. Threads that share an operation wait on each other, so each is given its own work."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from itertools import chain

import torch

MOST_LANES = 4
"""More would queue for Python's lock."""
NARROW = 512
"""The products of a model that is no wider than this are too small for threads to share."""


def count(device: torch.device) -> int:
    return min(MOST_LANES, torch.get_num_threads()) if device.type == "cpu" else 1


def side_by_side[Item, Output](
    function: Callable[[Item], Output], items: Sequence[Item], most: int = MOST_LANES
) -> list[Output]:
    """`function` of each item, in lanes that divide this thread's cores. A lane that is free takes the next item."""
    whole = torch.get_num_threads()
    if (lanes := min(len(items), most)) <= 1:
        return [function(item) for item in items]

    def run(item: Item) -> Output:
        with threads(max(1, whole // lanes)), torch.inference_mode():
            return function(item)

    wait(running := [_pool(lanes).submit(run, item) for item in items])
    torch.set_num_threads(whole)  # The last value that any thread has set is what new threads begin with.
    return [future.result() for future in running]


def singly[Item, Output](function: Callable[[list[Item]], Sequence[Output]]) -> Callable[[list[Item]], list[Output]]:
    """A function of a batch, made to take each item by itself. Those too few to fill the lanes get wider ones."""

    def each(items: list[Item]) -> list[Output]:
        full = len(items) - len(items) % (most := count(torch.device("cpu")))
        parts = (side_by_side(lambda item: function([item])[0], part, most) for part in (items[:full], items[full:]))
        return list(chain.from_iterable(parts))

    return each


@cache
def _pool(lanes: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(lanes, "lane")


@contextmanager
def for_width(width: int) -> Iterator[None]:
    with threads(1 if width <= NARROW else torch.get_num_threads()):
        yield


@contextmanager
def threads(wanted: int) -> Iterator[None]:
    if (before := torch.get_num_threads()) != wanted:
        torch.set_num_threads(wanted)
    try:
        yield
    finally:
        if before != wanted:
            torch.set_num_threads(before)
