"""BLIP-2 with OPT, against plain transformers."""

import pytest

import revise_vqatd
from revise_vqatd import Question, RowError, models
from revise_vqatd.data.pictures import frame
from revise_vqatd.records import Example, Tuning
from revise_vqatd.revise.blip2 import BECAUSE
from tests.support import reference, tiny
from tests.support.files import COLOURS, THINGS, encode, picture


@pytest.fixture(scope="module")
def opt(tmp_path_factory):
    return tiny.blip2(tmp_path_factory.mktemp("opt"), opt=True)


@pytest.mark.parametrize("beams", [1, 5])
def test_its_first_pass_equals_generate(opt, beams):
    plain = reference.Blip2(opt)
    pairs = [(picture(n), Question(f"What is the {' and '.join(THINGS[: n + 1])}?")) for n in range(3)]
    with revise_vqatd.load(opt, max_steps=1, beams=beams) as model:
        results = model.explain_batch(pairs)
    for (image, question), result in zip(pairs, results, strict=True):
        text, truncated = plain.first_pass(image, question, beams)
        assert (result.answer, result.truncated) == (BECAUSE.split(text)[0], truncated)


def test_it_scores_choices_looks_again_and_shows_where(opt):
    with revise_vqatd.load(opt, paper=True, beams=1, heat_maps=True) as model:
        result = model.explain(picture(0), "Which?", COLOURS)
    expected, first = reference.Blip2(opt).score_choices(picture(0), Question("Which?", COLOURS)), result.steps[0]
    assert first.answer == max(expected, key=expected.get)
    assert first.probability == pytest.approx(expected[first.answer], abs=1e-4)
    assert len(result.steps) > 1
    assert all(sum(step.attention) == pytest.approx(1, abs=1e-4) for step in result.steps)


@pytest.mark.parametrize("question", [Question("~" * 2100), Question("Which?", ("red", "~" * 1100))])
def test_a_question_past_its_positions_fails_alone(opt, question):
    with revise_vqatd.load(opt, max_steps=1) as model:
        error, result = model.explain_batch([(picture(0), question), (picture(0), "Which?")], return_exceptions=True)
        assert result == model.explain(picture(0), "Which?")
    assert isinstance(error, RowError)
    assert str(error).startswith("question too long")


def test_its_loss_equals_that_of_transformers(opt):
    plain, model = reference.Blip2(opt), models.find(opt)
    views = (frame(encode(picture(0)), model.framing),)
    examples = [Example(Question(text), "red", "it has stripes", views) for text in ("What?", "What is the color?")]
    losses = model.learner(False, Tuning("fp32", False, False, False)).eval()(examples)
    expected = plain.compute_loss(
        picture(0), Question("What?"), [*plain.tokens(" red because it has stripes"), tiny.EOS]
    )
    assert losses[0].item() == pytest.approx(expected.item(), rel=1e-4)
