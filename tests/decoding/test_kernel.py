"""The GPU's attention kernel against gathered attention. Without a GPU, it runs in Triton's interpreter."""

import random

import pytest
import torch

import revise_vqatd
from revise_vqatd.decoding import attention
from revise_vqatd.decoding.attention import Family, PackedAttention
from revise_vqatd.decoding.cache import Context, KeyValueCache
from revise_vqatd.decoding.precision import best_device
from tests.support.files import COLOURS, picture

DEVICE = best_device()
pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("heads", "key_heads", "width", "longest", "biased", "static", "watch"),
    [
        (2, 2, 64, 70, True, None, None),
        (6, 2, 8, 30, False, None, slice(3, 80)),
        (3, 1, 80, 1, False, (4, 3), slice(1, 5)),
    ],
)
@torch.inference_mode()
def test_the_kernel_gives_what_gathering_does(monkeypatch, heads, key_heads, width, longest, biased, static, watch):
    draw, cache = random.Random(0), KeyValueCache(1, key_heads, width, torch.float32, DEVICE)
    families, kept = [], []
    for beams in (1, 3, 2):
        shared, lengths = Context(cache, draw.randrange(1, 150)), [draw.randint(1, longest) for _ in range(beams)]
        kept.append([Context(cache, length + draw.randrange(3), shared) for length in lengths])
        families.append(Family.causal(kept[-1], lengths))
    torch.manual_seed(0)
    layer, count = cache.layers[0].normal_(), sum(len(family.hidden) for family in families)
    queries = torch.randn(heads, count + 12, width, device=DEVICE).transpose(0, 1)[: 12 if static else count]
    bias = (lambda distance: (distance[..., None] + torch.arange(heads, device=DEVICE)).sin()) if biased else None

    def attend(by_kernel):
        monkeypatch.setattr(attention, "uses_kernel", lambda _: by_kernel)
        found = PackedAttention(families, layer, heads, bias, static)(queries, layer, 0.3, watch)
        return [tensor[:count] for tensor in found if tensor is not None]

    torch.testing.assert_close(attend(True), attend(False), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("kind", "beams"), [("smolvlm", 1), ("blip2", 2)])
def test_a_model_answers_alike_through_the_kernel(request, monkeypatch, kind, beams):
    monkeypatch.setattr("revise_vqatd.revise.blip2.MAX_TOKENS", 3)
    monkeypatch.setattr("revise_vqatd.revise.smolvlm.EXPLANATION_TOKENS", 3)

    def answer(by_kernel):
        monkeypatch.setattr(attention, "uses_kernel", lambda _: by_kernel)
        with revise_vqatd.load(request.getfixturevalue(kind), precision="fp32", beams=beams, max_steps=1) as model:
            return model.explain(picture(0), "Which?", COLOURS).steps[0]

    found, expected = answer(True), answer(False)
    assert found.explanation == expected.explanation
    assert found.probability == pytest.approx(expected.probability, abs=1e-4)
    assert found.attention == pytest.approx(expected.attention, abs=1e-5)
