"""Recovery from out-of-memory errors, on a model whose device holds a set number of requests."""

import asyncio

import pytest
import torch

from revise_vqatd.decoding.cache import KeyValueCache
from revise_vqatd.decoding.engine import RECOVERY_REQUESTS, Engine
from revise_vqatd.errors import DeviceFull, RowError
from revise_vqatd.records import Question

OVERSIZED = "oversized"


class LimitedModel:
    places = 16

    def __init__(self):
        self.capacity, self.running_count, self.peak_count = self.places, 0, 0

    async def warm_up(self):
        pass

    async def see(self, image):
        pass

    async def explain(self, scene, question, on_step):
        self.running_count += 1
        self.peak_count = max(self.peak_count, self.running_count)
        try:
            await asyncio.sleep(0.005)
            if self.running_count > self.capacity or question.text == OVERSIZED:
                raise DeviceFull
            return question.text
        finally:
            self.running_count -= 1


@pytest.fixture
def engine():
    engine = Engine(LimitedModel)
    yield engine
    engine.close()


def run_requests(engine, request_count):
    texts = [str(index) for index in range(request_count)]
    assert [future.result(30) for future in engine.submit(None, [*map(Question, texts)])] == texts


def test_concurrency_recovers_when_memory_is_free_again(engine):
    engine.model.capacity = 1
    run_requests(engine, 20)
    assert engine.places == 1
    engine.model.capacity = 16
    run_requests(engine, RECOVERY_REQUESTS + 16)
    assert engine.places == 16


@pytest.mark.parametrize("other_count", [0, 40])
def test_a_request_that_never_fits_fails_alone(engine, other_count):
    [oversized] = engine.submit(None, [Question(OVERSIZED)])
    run_requests(engine, other_count)
    with pytest.raises(RowError, match="does not fit"):
        oversized.result(30)
    assert engine.places == 16


def test_a_device_that_fits_no_request_is_not_blamed_on_the_row(engine):
    engine.model.capacity = 0
    for future in engine.submit(None, [Question("Which?")] * 3):
        with pytest.raises(DeviceFull):
            future.result(30)


def test_a_cache_that_cannot_grow_returns_the_memory_that_it_took(monkeypatch):
    cache = KeyValueCache(3, 1, 2, torch.float32, torch.device("cpu"))
    cache.layers[0].fill_(7)
    allocate = torch.Tensor.new_empty

    def allocate_two_layers(tensor, *shape):
        if tensor is cache.layers[2]:
            raise torch.OutOfMemoryError
        return allocate(tensor, *shape)

    monkeypatch.setattr(torch.Tensor, "new_empty", allocate_two_layers)
    with pytest.raises(torch.OutOfMemoryError):
        cache.take(10)
    assert [len(layer) for layer in cache.layers] == [1, 1, 1]
    assert (cache.layers[0] == 7).all()
