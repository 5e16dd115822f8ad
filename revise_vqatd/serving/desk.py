"""Between the routes and the models: picks a model, prepares its picture, and counts what comes of each request."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.exceptions import HTTPException

from revise_vqatd.data.pictures import prepare
from revise_vqatd.records import Picture, Question, Result, Step
from revise_vqatd.serving import refusals
from revise_vqatd.serving.config import Offer

TIMEOUT_SECONDS = 600
"""Allows for a replica that must first download its model."""
HUNG_UP = 499
DECODERS = 4
SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)


@dataclass(frozen=True)
class Asked:
    offer: Offer
    image: bytes | None
    question: Question


class Desk:
    def __init__(self, offers: list[Offer], handles: list[DeploymentHandle]) -> None:
        self.offers, self._handles = offers, {offer.name: handle for offer, handle in zip(offers, handles, strict=True)}
        self._decoders, self._prepare = asyncio.Semaphore(DECODERS), lru_cache(maxsize=DECODERS)(prepare)
        self.registry = CollectorRegistry()
        own = {"namespace": "revise_vqatd", "registry": self.registry}
        self._ended = Counter("questions", "Questions that reached a model's queue.", ["model", "status"], **own)  # type: ignore[arg-type]
        self._seconds = Histogram("question_seconds", "Time to answer.", ["model"], buckets=SECONDS, **own)  # type: ignore[arg-type]
        self._running = Gauge("questions_running", "Questions waiting or being answered.", ["model"], **own)  # type: ignore[arg-type]
        self._replicas = Gauge("replicas", "Replicas that are ready.", ["model"], **own)  # type: ignore[arg-type]

    def find(self, name: str | None) -> Offer:
        """By its name, by what the operator gave as its model, or by its kind."""
        for key in (lambda own: own.name, lambda own: own.served.model, lambda own: own.reference.kind):
            for offer in self.offers:
                if not name or key(offer) == name:
                    return offer
        raise HTTPException(404, f"no model {name!r:.100}; the models are {', '.join(self._handles)}")

    async def explain(self, asked: Asked) -> Result:
        with self._counted(asked.offer.name):
            async with asyncio.timeout(TIMEOUT_SECONDS):
                return await self._handles[asked.offer.name].explain.remote(await self._picture(asked), asked.question)

    async def stream(self, asked: Asked) -> AsyncIterator[Step | Result]:
        with self._counted(asked.offer.name):
            handle = self._handles[asked.offer.name].options(stream=True)
            replies = handle.stream.remote(await self._picture(asked), asked.question)
            reply = None
            try:
                while not isinstance(reply, Result):
                    yield (reply := await asyncio.wait_for(anext(replies), TIMEOUT_SECONDS))
            finally:
                if not isinstance(reply, Result):
                    replies.cancel()

    async def replicas(self) -> dict[str, int]:
        status = await asyncio.to_thread(serve.status)
        deployments = status.applications[serve.get_replica_context().app_name].deployments
        counts = {own.name: deployments[own.deployment].replica_states.get("RUNNING", 0) for own in self.offers}
        for name, count in counts.items():
            self._replicas.labels(name).set(count)
        return counts

    async def _picture(self, asked: Asked) -> Picture | None:
        """Decoded here, so that a broken one is refused without waiting for a replica."""
        if asked.image is None:
            return None
        async with self._decoders:
            return await asyncio.to_thread(self._prepare, asked.image, asked.offer.reference.framing)

    @contextmanager
    def _counted(self, name: str) -> Iterator[None]:
        status, began = HUNG_UP, time.monotonic()
        try:
            with self._running.labels(name).track_inprogress():
                yield
            status = 200
            self._seconds.labels(name).observe(time.monotonic() - began)
        except Exception as error:
            status, message = refusals.cause(error)
            if status == 500:
                raise
            raise HTTPException(status, message) from None  # Serve would answer some of Ray's errors in its own way.
        finally:
            self._ended.labels(name, status).inc()
