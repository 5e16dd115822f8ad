"""What a CPU can check of the CUDA path: graphs, the reserved cache, and backing off when the device is full."""

import asyncio

import pytest
import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx

import revise_vqatd
from revise_vqatd import Question, Step
from revise_vqatd.decoding import batching
from revise_vqatd.decoding.cache import KeyValueCache
from revise_vqatd.decoding.decoder import Decoder
from revise_vqatd.decoding.engine import Engine
from revise_vqatd.decoding.fusing import fuse_norms
from revise_vqatd.errors import DeviceFull
from tests.support.files import COLOURS, THINGS, picture


@pytest.mark.parametrize(("kind", "beams"), [("smolvlm", 1), ("blip2", 3), ("vqatd", 1)])
def test_replayed_graphs_give_what_eager_code_does(request, monkeypatch, kind, beams):
    """Like a CUDA graph, a trace keeps only the tensor operations, on the same memory, and may not read a value."""
    pairs = [(picture(n), Question(" ".join(THINGS[: 2 * n + 1]), tuple(COLOURS[: n % 2 * 3]))) for n in range(5)]
    graphs, folder, begin = [], request.getfixturevalue(kind), Decoder.__init__

    def capture(run):
        graphs.append(make_fx(run)())
        return graphs[-1]

    def answer():
        with revise_vqatd.load(folder, precision="fp32", beams=beams, max_steps=2) as model:
            return model.explain_batch(pairs)

    eager = answer()
    monkeypatch.setattr(batching, "OVERLAP_FROM", 4)
    monkeypatch.setattr(Decoder, "__init__", lambda self, *given: begin(self, *given) or self.use_graphs(capture))
    for replayed, expected in zip(answer(), eager, strict=True):
        assert (replayed.answer, replayed.explanation) == (expected.answer, expected.explanation)
        assert replayed.steps[0].attention == pytest.approx(expected.steps[0].attention, abs=1e-5)
    assert 0 < len(graphs) < 12


@pytest.mark.parametrize("kind", ["smolvlm", "blip2", "vqatd"])
def test_bf16_runs_and_is_near_fp32(request, kind):
    sure = []
    for precision in ("fp32", "bf16"):
        with revise_vqatd.load(request.getfixturevalue(kind), precision=precision, max_steps=1) as model:
            sure.append(model.explain(picture(0), "Which?", COLOURS).steps[0].probability)
    assert sure[1] == pytest.approx(sure[0], abs=0.1)


@pytest.mark.parametrize("kind", ["smolvlm", "blip2"])
def test_fused_norms_give_what_transformers_own_do(request, kind):
    model = transformers.AutoModelForImageTextToText.from_pretrained(request.getfixturevalue(kind), use_kernels=False)
    plain, states = dict(model.named_modules()), torch.randn(3, 32, generator=torch.Generator().manual_seed(0)) / 300
    fuse_norms(model)
    fused = {name: module for name, module in model.named_modules() if module is not plain[name]}
    assert fused
    for name, norm in fused.items():
        plain[name].weight.data.copy_(torch.arange(32))
        torch.testing.assert_close(norm(states), plain[name](states))


def test_a_reserved_cache_fits_its_memory_and_moves_only_when_it_is_outgrown():
    cache, moves = KeyValueCache(2, 4, 8, torch.bfloat16, torch.device("cpu")), []
    assert cache.reserve(tokens=100, most=512, memory=256 * 100 * 7 + 5) == 7
    cache.on_move = lambda: moves.append(1)
    cache.take(700)
    assert not moves
    cache.take(1)
    assert moves


class Cramped:
    """Holds `room` questions. One more fails, after its first step."""

    places, running = 16, 0

    def __init__(self, room):
        self.room = room

    async def warm_up(self):
        pass

    async def see(self, picture):
        pass

    async def explain(self, scene, question, on_step):
        self.running += 1
        try:
            on_step(Step(question.text, "first", 1))
            await asyncio.sleep(0.01)
            if self.running > self.room:
                raise DeviceFull
            on_step(Step(question.text, "second", 1))
            return question.text
        finally:
            self.running -= 1


def test_a_full_device_makes_the_engine_run_fewer_questions_and_lose_none():
    engine, steps, texts = Engine(lambda: Cramped(room=3)), [], [str(n) for n in range(40)]
    assert [future.result(10) for future in engine.submit(None, [*map(Question, texts)], steps.append)] == texts
    assert len(steps) == len(set(steps)) == 80
    assert engine.places == 3
    engine.model.room = 0
    with pytest.raises(DeviceFull):
        engine.submit(None, [Question("?")])[0].result(10)
    engine.close()
