"""A benchmark is only fair if its peer does the same work."""

import subprocess
import sys
from pathlib import Path

import pytest

import revise_vqatd
from benchmarks.peers.batches import Row
from benchmarks.peers.recursion import Recursion
from revise_vqatd import Question, models
from revise_vqatd.data.pictures import prepare
from tests.support.files import COLOURS, THINGS, encode, picture

WITHOUT_RAY = "import runpy, sys; sys.modules['ray'] = None; runpy.run_module('benchmarks.gpu', run_name='__main__')"


def test_the_plain_loop_is_the_same_algorithm(smolvlm):
    asked = [Question(f"What is the {thing}?", tuple(COLOURS[: n % 2 * 3])) for n, thing in enumerate(THINGS[:7])]
    pairs = [(encode(picture(n // 2)), question) for n, question in enumerate([*asked, Question("Is it red?")])]
    reference = models.find(smolvlm)
    rows = [Row(prepare(image, reference.framing), question) for image, question in pairs]
    confidences = Recursion(reference.fetch(paper=False), batch=3)(rows)
    with revise_vqatd.load(smolvlm, precision="fp32") as model:
        results = model.explain_batch(pairs)
    for row, sure, result in zip(rows, confidences, results, strict=True):
        assert [(s.answer, s.explanation) for s in row.steps] == [(s.answer, s.explanation) for s in result.steps]
        assert sure == pytest.approx(result.confidence, rel=1e-3)
    assert max(len(row.steps) for row in rows) > 2


def test_the_gpu_benchmark_runs_without_ray_or_downloads(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    words = [sys.executable, "-c", WITHOUT_RAY, "--small", "--rows", "8", "--batch", "2", "--precision", "fp32"]
    printed = subprocess.check_output(words, cwd=Path(__file__).parents[1], text=True)
    assert printed.count("agrees with the plain path") == 3
    assert printed.count("× a careful transformers loop") == 2
