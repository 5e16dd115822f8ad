"""Continuous batching: code written for one question awaits a call, and the calls of all questions run as one."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from revise_vqatd.decoding import lanes
from revise_vqatd.errors import DeviceFull

type Call[Item, Output] = tuple[Item, asyncio.Future[Output]]

QUIET_TURNS = 4
"""Turns of the event loop without a new call, after which every running question is taken to be waiting."""
WAVE_TURNS = 48
"""A GPU takes as long to launch a small batch as a large one, so the work between replies waits this many turns for
company. That is several steps of a busy decoder, and under a millisecond of an idle one."""
OVERLAP_FROM = 128
"""Half of fewer calls would take a GPU as long as all of them."""
RECOVERY_BATCHES = 16
"""Consecutive successful batches after which a budget that an out-of-memory error reduced is doubled."""


class Batched[Item, Output]:
    """Turns a function of many items into an awaitable call on one.

    A batch holds items whose `cost` adds up to at most `budget`. The budget halves when the device runs out of memory,
    and doubles back to its initial value as batches succeed. With `waves`, calls wait `WAVE_TURNS` first.
    """

    def __init__(
        self,
        function: Callable[[list[Item]], Iterable[Output]],
        budget: int,
        cost: Callable[[Item], int] = lambda _: 1,
        waves: bool = False,
    ) -> None:
        self.function, self.budget, self.cost, self.waves = function, budget, cost, waves
        self._waiting: list[Call[Item, Output]] = []
        self._due = False
        self._max_budget, self._success_count = budget, 0

    @classmethod
    def on(
        cls,
        device: torch.device,
        function: Callable[[list[Item]], Sequence[Output]],
        budget: int,
        cost: Callable[[Item], int] = lambda _: 1,
    ) -> Batched[Item, Output]:
        """For work in floating point, whose sums depend on the batch. On a CPU, each item takes a lane by itself."""
        if device.type == "cpu":
            return cls(lanes.singly(function), budget, cost)
        return cls(function, budget, cost, waves=True)

    def __call__(self, item: Item) -> asyncio.Future[Output]:
        self._waiting.append((item, future := asyncio.get_running_loop().create_future()))
        self._schedule()
        return future

    def _schedule(self) -> None:
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self._wait, len(self._waiting), QUIET_TURNS + self.waves * WAVE_TURNS)

    def _wait(self, seen: int, turns: int) -> None:
        if turns:
            turns = max(turns - 1, 0 if len(self._waiting) == seen else QUIET_TURNS)
            asyncio.get_running_loop().call_soon(self._wait, len(self._waiting), turns)
        else:
            calls, self._waiting, self._due = self._waiting, [], False
            self._take([call for call in calls if not call[1].cancelled()])

    def _take(self, calls: list[Call[Item, Output]]) -> None:
        self._run(calls)

    def _ran(self, batch: list[Call[Item, Output]], outputs: Iterable[Output]) -> None:
        _answer(batch, outputs)

    def _run(self, calls: list[Call[Item, Output]]) -> None:
        for batch in self._within_budget(calls):
            try:
                with torch.inference_mode():
                    outputs = self.function([item for item, _ in batch])
            except torch.OutOfMemoryError:
                pass  # Handled below, once the traceback has let go of the batch's tensors.
            except Exception as error:
                _fail(batch, error)
                continue
            else:
                self._record_success()
                self._ran(batch, outputs)
                continue
            self._max_budget, self._success_count = max(self._max_budget, self.budget), 0
            if len(batch) == 1:
                self.budget = self._max_budget  # No batch size would have fitted this item.
                _fail(batch, DeviceFull("the device ran out of memory on a single question"))
            else:
                self.budget = sum(self.cost(item) for item, _ in batch) // 2
                self._run(batch)

    def _record_success(self) -> None:
        self._success_count += 1
        if self._success_count >= RECOVERY_BATCHES and self.budget < self._max_budget:
            self.budget, self._success_count = min(self._max_budget, max(1, 2 * self.budget)), 0

    def _within_budget(self, calls: list[Call[Item, Output]]) -> Iterator[list[Call[Item, Output]]]:
        start = spent = 0
        for index, (item, _) in enumerate(calls):
            if index > start and spent + self.cost(item) > self.budget:
                yield calls[start:index]
                start, spent = index, 0
            spent += self.cost(item)
        if calls:
            yield calls[start:]


class Overlapped[Item, Output](Batched[Item, Output]):
    """For a function that only starts the device, and whose outputs wait for it when they are iterated.

    The calls form two halves. Python takes up the outputs of one, and prepares its next batch, while the other runs.
    """

    def __init__(
        self, function: Callable[[list[Item]], Iterable[Output]], budget: int, cost: Callable[[Item], int]
    ) -> None:
        super().__init__(function, budget, cost)
        self._started: deque[tuple[list[Call[Item, Output]], Iterable[Output]]] = deque()

    def _take(self, calls: list[Call[Item, Output]]) -> None:
        total = len(calls) + sum(len(batch) for batch, _ in self._started)
        overlap = bool(calls) and total >= OVERLAP_FROM
        now = (total + 1) // 2 if overlap else total
        self._waiting = calls[now:]
        self._run(calls[:now])
        while len(self._started) > overlap:
            _answer(*self._started.popleft())
        if self._started or self._waiting:
            self._schedule()

    def _ran(self, batch: list[Call[Item, Output]], outputs: Iterable[Output]) -> None:
        self._started.append((batch, outputs))


def _answer[Item, Output](batch: list[Call[Item, Output]], outputs: Iterable[Output]) -> None:
    try:
        for (_, future), output in zip(batch, outputs, strict=True):
            if not future.done():
                future.set_result(output)
    except Exception as error:
        _fail(batch, error)


def _fail[Item, Output](batch: list[Call[Item, Output]], error: Exception) -> None:
    for _, future in batch:
        if not future.done():
            future.set_exception(error)
