"""int8 layers, their conversion on disk, and the threads that run them."""

import os
import platform
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP

import revise_vqatd
from revise_vqatd.decoding import conversions, decoder, int8, lanes, products
from revise_vqatd.decoding.attention import Family, PackedAttention
from tests.support import tiny
from tests.support.files import THINGS, picture

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="int8 runs on x86")
PAIRS = [(picture(n // 2), f"What is the {' and '.join(THINGS[: 1 + n])}?") for n in range(6)]


def answers(folder):
    with revise_vqatd.load(folder, max_steps=2) as model:
        return [(result.answer, result.explanation, result.confidence) for result in model.explain_batch(PAIRS)]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "revise-vqatd/int8"


@pytest.mark.parametrize("smooth", [False, True])
@torch.no_grad()
def test_it_is_close_to_fp32_and_a_row_ignores_its_neighbours(smooth):
    torch.manual_seed(0)
    layers = LlamaMLP(LlamaConfig(hidden_size=64, intermediate_size=2560, mlp_bias=True))
    rows = torch.randn(101, 64) * torch.logspace(-1, 1, 101)[:, None]
    exact = layers(rows)
    int8.quantise(layers, converted := {}, smooth=smooth)
    with lanes.threads(3):
        together = layers(rows)
    assert torch.cosine_similarity(together, exact).min() > 0.995
    assert torch.equal(together, torch.cat([layers(row) for row in rows.split(1)]))
    assert converted["LlamaMLP.gate_proj"].shape == (2 * 2560, 64)


@torch.no_grad()
def test_rotating_takes_most_of_the_error_out_of_stray_large_numbers(monkeypatch):
    torch.manual_seed(0)
    linear, rows, errors = torch.nn.Linear(96, 48), torch.randn(200, 96), {}
    rows[range(200), torch.randint(96, (200,))] = 300
    for size in (1, int8.ROTATED):
        monkeypatch.setattr(int8, "ROTATED", size)
        int8.quantise(layers := torch.nn.Sequential(linear), {})
        errors[size] = (layers(rows) - linear(rows)).norm()
    assert errors[16] < 0.6 * errors[1]


@given(st.integers(1, 70), st.sampled_from([1, 7, 64, 965, 3072]), st.sampled_from([1, 13, 96]))
def test_both_kernels_are_exact_on_the_largest_inputs(count, inputs, outputs):
    torch.manual_seed(count)
    weights = torch.randn(outputs, inputs)
    integers = (weights * 127 / products.peaks(weights)[:, None]).round().to(torch.int8)
    rows = torch.cat([torch.full((1, inputs), 255), 255 * torch.randint(2, (count, inputs))])
    exact = ((rows - products.ZERO) @ integers.long().T).float()
    for kernel in (products.as_matrix, products.as_convolution):
        assert torch.equal(kernel(integers, torch.ones(outputs))(rows.byte()), exact)


def test_they_are_exact_too_when_held_to_avx2():
    test = f"{__file__}::{test_both_kernels_are_exact_on_the_largest_inputs.__name__}"
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    done = subprocess.run([sys.executable, "-m", "pytest", test], env=environment, capture_output=True, check=False)
    assert b"1 passed" in done.stdout, done.stdout


@given(st.integers(1, 200), st.sampled_from([7, 792, 2560]), st.integers(1, 7))
def test_an_activation_gives_the_same_bits_in_any_batch_on_any_threads(count, width, threads):
    rows = 3 * torch.randn(count, width, generator=torch.Generator().manual_seed(count))
    with lanes.threads(threads):
        together = int8.steadily(torch.ops.aten.silu_, rows)
    assert torch.equal(together, torch.stack([int8.steadily(torch.ops.aten.silu_, row) for row in rows]))
    assert torch.allclose(together, torch.nn.functional.silu(rows))


@given(st.sampled_from([1, 2, 5, 6, 17]), st.integers(20, 160), st.integers(2, 4))
def test_attention_gives_the_same_bits_on_any_threads(queries, keys, threads):
    torch.manual_seed(keys)
    layer, asked = torch.randn(keys, 2, 5, 64), torch.randn(queries, 15, 64)
    attend, outputs = PackedAttention([Family.cross(range(keys), queries)], layer, 15), []
    for count in (1, threads):
        with lanes.threads(count):
            outputs.append(attend(asked, layer, 0.125)[0])
    assert torch.equal(*outputs)


def test_lanes_change_no_result(smolvlm, monkeypatch):
    monkeypatch.setattr(lanes, "MOST_LANES", 1)
    alone, widths, run = answers(smolvlm), [], lanes.side_by_side
    monkeypatch.setattr(lanes, "count", lambda _: 3)
    monkeypatch.setattr(lanes, "side_by_side", lambda *given: widths.append(len(given[1])) or run(*given))
    monkeypatch.setattr(decoder, "LANE_WORK", 1)
    assert answers(smolvlm) == alone
    assert widths.count(3) > 10


def test_a_conversion_is_made_once_and_again_when_it_is_damaged_or_the_weights_change(cache, tmp_path, monkeypatch):
    first = answers(folder := tiny.smolvlm(tmp_path / "model"))
    [file] = cache.iterdir()
    with monkeypatch.context() as without:
        without.delattr(int8.Int8Linear, "_convert")
        assert answers(folder) == first
    file.write_bytes(file.read_bytes()[:-9])
    assert answers(folder) == first
    monkeypatch.setattr(conversions, "MOST_BYTES", 1)
    other = answers(tiny.smolvlm(tmp_path / "other", seed=1))
    shutil.copy2(tmp_path / "other/model.safetensors", folder)
    assert answers(folder) == other != first
    assert len(list(cache.iterdir())) == 1


def test_a_cache_that_cannot_be_written_is_done_without(cache, smolvlm):
    cache.parent.touch()
    assert len(set(answers(smolvlm))) == len(PAIRS)
