"""One replica of a model: the engine that `annotate` uses, with requests for its input."""

import asyncio
import logging
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager

import ray
from ray.serve._private import replica as serve_replica

from revise_vqatd import models
from revise_vqatd.errors import TransientError, UserError
from revise_vqatd.interfaces import ModelRef
from revise_vqatd.pipelines.pool import use_threads
from revise_vqatd.records import Picture, Question, Result, Settings, Step

logger = logging.getLogger(__name__)

PROBE_QUESTION = Question("Is snow white?", ("yes", "no"))


def listen_on_this_node_only() -> None:
    """Each Serve replica opens a port on every interface. This keeps it to Ray's own address: loopback, if embedded."""
    listen, address = serve_replica.add_port_to_grpc_server, ray.util.get_node_ip_address()
    serve_replica.add_port_to_grpc_server = lambda server, _: listen(
        server, f"[{address}]:0" if ":" in address else f"{address}:0"
    )


class Replica:
    """Serve cancels a call whose client has hung up, and that frees its place in the batch."""

    def __init__(self, model: ModelRef, settings: Settings, threads: int) -> None:
        listen_on_this_node_only()
        use_threads(threads)
        from revise_vqatd.decoding.engine import RECENT_PICTURES, Engine

        self.engine = Engine(lambda: models.load_explainer(model, settings), RECENT_PICTURES)
        self._probe: Future[Result] | None = None

    async def check_health(self) -> None:
        """Serve calls this periodically, and replaces the replica if it raises."""
        if error := self._get_probe_error():
            raise RuntimeError(f"the model fails on every question: {error!r}") from error

    async def explain(self, picture: Picture | None, question: Question) -> Result:
        async with self._probe_on_error():
            return await asyncio.wrap_future(self.engine.submit(picture, [question])[0])

    async def stream(self, picture: Picture | None, question: Question) -> AsyncIterator[Step | Result]:
        """Each step as it comes, and then the result."""
        loop, steps = asyncio.get_running_loop(), asyncio.Queue[Step | None]()

        def tell(step: Step | None) -> None:
            loop.call_soon_threadsafe(steps.put_nowait, step)

        [running] = self.engine.submit(picture, [question], tell)
        running.add_done_callback(lambda _: tell(None))
        try:
            while step := await steps.get():
                yield step
            async with self._probe_on_error():
                result = running.result()
            yield result
        finally:
            running.cancel()

    @asynccontextmanager
    async def _probe_on_error(self) -> AsyncIterator[None]:
        """After an unexpected error, runs `PROBE_QUESTION`. If that fails too, the error is sticky, as CUDA's can be.

        The probe goes through the engine, because a CUDA call from another thread would break a graph capture.
        """
        try:
            yield
        except UserError, TransientError:
            raise
        except Exception as error:
            if self._probe is None or (self._probe.done() and not self._get_probe_error()):
                logger.warning("A question failed with %r; probing the model", error)
                [self._probe] = self.engine.submit(None, [PROBE_QUESTION])
            await asyncio.shield(asyncio.gather(asyncio.wrap_future(self._probe), return_exceptions=True))
            if self._get_probe_error():
                raise TransientError(f"the replica is unhealthy and will be replaced: {error!r}") from error
            raise

    def _get_probe_error(self) -> BaseException | None:
        error = self._probe.exception() if self._probe and self._probe.done() else None
        return None if isinstance(error, UserError | TransientError) else error
