"""Runs many questions through one model at once. A question that ends gives its place to the next."""

import asyncio
import atexit
import gc
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import lru_cache
from itertools import count
from typing import Any

import torch

from revise_vqatd.decoding.memory import collect_rarely, keep_freed_memory
from revise_vqatd.errors import DeviceFull, RowError, UserError
from revise_vqatd.interfaces import Explainer, OnStep
from revise_vqatd.records import Picture, Question, Result, Step

RECENT_PICTURES = 16
TEXT_BYTES_PER_PLACE = 500
"""A long question takes several places, so that the cache stays bounded."""
MAX_SHARED_ATTEMPTS = 3
"""Out-of-memory errors after which a request runs with no other, to find out whether it can fit at all."""
RECOVERY_REQUESTS = 64
"""Requests that must finish after an out-of-memory error before each further one raises the concurrency limit by 1."""
PROBE_QUESTION = Question("?")
"""The smallest request. If the device cannot run it either, a request that failed alone is not at fault."""

type SceneLoader = Callable[[], Awaitable[Any]]


class Engine:
    """Loads a model and runs it on a thread of its own. `submit` may be called from any thread."""

    def __init__(self, load: Callable[[], Explainer[Any]], remember: int = 0) -> None:
        """The work on the last `remember` pictures is kept, for callers whose questions come one at a time."""
        self._recent = lru_cache(maxsize=remember)(self._scene)
        self._loop = asyncio.new_event_loop()
        self._is_closed, self._state_lock = False, threading.RLock()
        self._thread = threading.Thread(target=self._run_loop, name="engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)

        async def start() -> Explainer[Any]:
            # On this thread, because a second team of OpenMP threads would slow down the first.
            torch.set_grad_enabled(False)
            collect_rarely()
            model = load()
            keep_freed_memory()
            await model.warm_up()
            return model

        try:
            self.model = asyncio.run_coroutine_threadsafe(start(), self._loop).result()
        except BaseException:
            self.close()
            raise
        self.max_concurrency = self.model.places
        self.places, self._taken, self._success_count = self.max_concurrency, 0, 0
        self._door, self._freed = asyncio.Lock(), asyncio.Event()

    def submit(
        self, picture: Picture | None, questions: Sequence[Question | int], on_step: OnStep = lambda _: None
    ) -> list[Future[Result]]:
        """Queues questions about one picture, which is encoded once. For a number, the model asks its own question.

        Cancelling a future frees its place. `on_step` is called on the engine's thread.
        """
        with self._state_lock:
            if self._is_closed:
                raise UserError("the model is closed; load it again")
            scene = self._recent(picture)
            requests = (self._answer(scene, question, on_step) for question in questions)
            return [asyncio.run_coroutine_threadsafe(request, self._loop) for request in requests]

    def _scene(self, picture: Picture | None) -> SceneLoader:
        """Begun by the first question to get a place, and again by the next if that failed."""
        seeing: asyncio.Future[Any] | None = None

        def scene() -> Awaitable[Any]:
            nonlocal seeing
            if seeing is None or (seeing.done() and seeing.exception()):
                seeing = asyncio.ensure_future(self.model.see(picture))
            return asyncio.shield(seeing)

        return scene

    async def _answer(self, scene: SceneLoader, question: Question | int, on_step: OnStep) -> Result:
        """A request that runs out of device memory lowers the concurrency limit and is queued again."""
        text = "" if isinstance(question, int) else question.all_text
        slot_count = 1 + len(text.encode()) // TEXT_BYTES_PER_PLACE
        reported_steps: list[Step] = []

        async def run_attempt() -> Result:
            step_indices = count()

            def report_step(step: Step) -> None:
                if next(step_indices) == len(reported_steps):  # An earlier attempt has reported the others.
                    reported_steps.append(step)
                    on_step(step)

            encoded = await scene()
            asked = await self.model.propose(encoded, question) if isinstance(question, int) else question
            return await self.model.explain(encoded, asked, report_step)

        for _ in range(MAX_SHARED_ATTEMPTS):
            async with self._admit(slot_count):
                try:
                    result = await run_attempt()
                except DeviceFull, torch.OutOfMemoryError:
                    self._success_count = 0
                    if self._taken == slot_count:
                        break
                    self.places = max(1, min(self.places, self._taken) - slot_count)
                else:
                    self._record_success()
                    return result
        return await self._run_exclusively(scene, run_attempt)

    async def _run_exclusively(self, scene: SceneLoader, run_attempt: Callable[[], Awaitable[Result]]) -> Result:
        """Raises a RowError if this request can never fit, and DeviceFull if no request fits at present."""
        async with self._door:
            await self._wait_for_slots(self.max_concurrency)
            gc.collect()  # The tracebacks of failed attempts are reference cycles that hold KV cache slots.
            try:
                return await run_attempt()
            except DeviceFull, torch.OutOfMemoryError:
                self.places = self.max_concurrency  # Concurrency was not the cause.
            gc.collect()
            await self.model.explain(await scene(), PROBE_QUESTION, lambda _: None)
        raise RowError("question too long: it does not fit in the device's memory even with no other request running")

    @asynccontextmanager
    async def _admit(self, slot_count: int) -> AsyncIterator[None]:
        async with self._door:
            await self._wait_for_slots(slot_count)
            self._taken += slot_count
        try:
            yield
        finally:
            self._taken -= slot_count
            self._freed.set()

    async def _wait_for_slots(self, slot_count: int) -> None:
        """Returns when `slot_count` slots are free, or no request is running."""
        while self._taken and self._taken + slot_count > self.places:
            self._freed.clear()
            await self._freed.wait()

    def _record_success(self) -> None:
        self._success_count += 1
        if self._success_count > RECOVERY_REQUESTS:
            self.places = min(self.max_concurrency, self.places + 1)

    def _run_loop(self) -> None:
        self._loop.run_forever()
        self._loop.close()
        self._recent.cache_clear()
        vars(self).pop("model", None)  # Absent if loading failed.

    def close(self, timeout: float | None = None) -> None:
        """Cancels unfinished requests, and waits up to `timeout` seconds for the thread to end and drop the model."""

        async def stop() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._loop.stop()

        with self._state_lock:
            if not self._is_closed:
                self._is_closed = True
                asyncio.run_coroutine_threadsafe(stop(), self._loop)
                atexit.unregister(self.close)
        if threading.current_thread() is not self._thread:  # A finalizer can run on any thread.
            self._thread.join(timeout)
