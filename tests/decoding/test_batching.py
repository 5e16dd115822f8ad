import asyncio
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from revise_vqatd.decoding import batching
from revise_vqatd.decoding.batching import Batched, Overlapped
from revise_vqatd.errors import TransientError


def call_all(batched, items):
    async def together():
        return await asyncio.gather(*map(batched, items), return_exceptions=True)

    return asyncio.run(together())


def test_calls_run_together_within_the_budget():
    batches = []
    batched = Batched(lambda items: batches.append(items) or [-item for item in items], budget=6, cost=int)
    assert call_all(batched, [1, 2, 3, 9, 4]) == [-1, -2, -3, -9, -4]
    assert batches == [[1, 2, 3], [9], [4]]


def test_the_batch_shrinks_until_it_fits_the_device():
    def fits_two(items):
        if len(items) > 2 or "huge" in items:
            raise torch.OutOfMemoryError
        return items

    *small, huge = call_all(Batched(fits_two, budget=16), [*range(7), "huge"])
    assert small == list(range(7))
    assert isinstance(huge, TransientError)


def test_the_budget_recovers_when_memory_is_free_again():
    capacity = 1

    def run_batch(items):
        if len(items) > capacity:
            raise torch.OutOfMemoryError
        return [len(items)] * len(items)

    batched = Batched(run_batch, budget=8)
    assert call_all(batched, range(8)) == [1] * 8
    capacity = 100
    batch_sizes = call_all(batched, range(20 * batching.RECOVERY_BATCHES))
    assert batch_sizes[0] == 1
    assert max(batch_sizes) == batched.budget == 8


def test_an_item_that_never_fits_leaves_the_budget_as_it_was():
    def run_batch(items):
        if "oversized" in items:
            raise torch.OutOfMemoryError
        return items

    batched = Batched(run_batch, budget=8)
    assert call_all(batched, ["oversized", *range(7)])[1:] == list(range(7))
    assert batched.budget == 8


@given(st.lists(st.integers(1, 6), min_size=1, max_size=30), st.integers(0, 29))
def test_overlapped_halves_answer_each_call_once_even_if_one_is_cancelled(lengths, cancelled):
    running, most = [], []

    def start(items):
        running.append(items)
        most.append(len(running))

        def finish():
            assert running.pop(0) is items
            yield from (item + 1 for item in items)

        return finish()

    async def count(step, value, length):
        for _ in range(length):
            value = await step(value)
        return value

    async def main():
        step = Overlapped(start, budget=100, cost=lambda _: 1)
        tasks = [asyncio.create_task(count(step, 10 * n, length)) for n, length in enumerate(lengths)]
        while not most:
            await asyncio.sleep(0)
        kept = [n for n, task in enumerate(tasks) if n != cancelled or not task.cancel()]
        return {n: await asyncio.wait_for(tasks[n], 10) for n in kept}

    with patch.object(batching, "OVERLAP_FROM", 4):
        assert all(value == 10 * n + lengths[n] for n, value in asyncio.run(main()).items())
    assert max(most) == 2 if len(lengths) > 4 else max(most) <= 2


@pytest.mark.parametrize("waves", [False, True])
def test_a_wave_gathers_calls_that_come_steps_apart(waves):
    batches = []
    prompt, step = Batched(lambda items: batches.append(items) or items, 9, waves=waves), Batched(list, 9)

    async def question(steps):
        for _ in range(steps):
            await step(0)
        await prompt(steps)

    async def main():
        await asyncio.gather(*map(question, (1, 2, 3)))

    asyncio.run(main())
    assert batches == ([[1, 2, 3]] if waves else [[1], [2], [3]])
