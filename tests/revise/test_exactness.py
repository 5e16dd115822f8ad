"""The engine against plain transformers in fp32, with many other questions in its batch."""

from dataclasses import replace

import pytest
import torch

import revise_vqatd
from revise_vqatd import Question, RowError, models
from revise_vqatd.data.pictures import prepare
from revise_vqatd.decoding.decoder import Decoder
from revise_vqatd.decoding.engine import Engine
from revise_vqatd.records import Settings, Step
from revise_vqatd.revise.blip2 import BECAUSE
from revise_vqatd.revise.chat import Chat
from tests.support import reference
from tests.support.files import COLOURS, THINGS, encode, picture

FREE = [(picture(n // 2), Question(f"What is the {' and '.join(THINGS[: 1 + 2 * n])}?")) for n in range(6)]
CHOICES = [(picture(n), Question(f"What color is the {THINGS[n]}?", (*COLOURS, "red and blue"))) for n in range(4)]


def run(folder, pairs, **settings):
    with revise_vqatd.load(folder, **settings) as model:
        return model.explain_batch(pairs)


def parts(text):
    answer, *reason = BECAUSE.split(text, maxsplit=1)
    return answer, "".join(reason)


@pytest.mark.parametrize("beams", [1, 5])
def test_smolvlm_equals_two_calls_of_generate_and_a_choice_equals_teacher_forcing(smolvlm, beams):
    plain, pairs = reference.SmolVLM(smolvlm), [*FREE, *CHOICES, (picture(9), Question("Is it red?"))]
    results = run(smolvlm, pairs, precision="fp32", max_steps=1, beams=beams)
    found = [(result.answer, result.explanation, result.truncated) for result in results]
    assert found == [plain.first_pass(image, question, beams) for image, question in pairs]
    assert len(set(found)) == len(pairs)
    assert {result.truncated for result in results} == {False, True}


def test_a_truncated_answer_stays_marked_in_later_passes(smolvlm, monkeypatch):
    monkeypatch.setattr("revise_vqatd.revise.smolvlm.ANSWER_TOKENS", 1)
    monkeypatch.setattr("revise_vqatd.revise.smolvlm.EXPLANATION_TOKENS", 300)
    results = run(smolvlm, FREE[:3], precision="fp32")
    assert all(len(result.steps) > 1 and result.truncated for result in results)


def test_bf16_equals_transformers_in_bf16_on_a_long_prompt(smolvlm):
    """Rounding the rotary frequencies to bf16 gives an error that grows with the position."""
    plain, question = reference.SmolVLM(smolvlm, torch.bfloat16), Question("Which?", COLOURS, hint="~#" * 1500)
    with revise_vqatd.load(smolvlm, precision="bf16", max_steps=1) as model:
        [step] = model.explain_batch([(picture(0), question)])[0].steps
        frequencies = model._engine.model.backbone.model.text_model.rotary_emb.inv_freq
    torch.testing.assert_close(frequencies, plain.model.model.text_model.rotary_emb.inv_freq, atol=0, rtol=0)
    expected = plain.score_choices(picture(0), question)
    assert step.answer == max(expected, key=expected.get)
    assert step.probability == pytest.approx(expected[step.answer], abs=0.03)


def test_questions_that_begin_alike_share_that_reading_and_get_what_they_would_without_it(smolvlm, monkeypatch):
    hints = [f"The {thing} is {colour}." for thing in THINGS[:2] for colour in COLOURS[:2]]
    pairs = [(picture(0), Question(f"What is the {thing}?", hint=hint)) for hint in hints for thing in THINGS[:3]]
    counted, read = [], Decoder.read
    monkeypatch.setattr(Decoder, "read", lambda self, feeds: counted.append(len(feeds[0].tokens)) or read(self, feeds))
    shared, fewer = run(smolvlm, pairs, precision="fp32"), sum(counted)
    counted.clear()
    monkeypatch.setattr(Chat, "preamble", lambda *_: [])
    for one, other in zip(shared, run(smolvlm, pairs, precision="fp32"), strict=True):
        assert [(s.answer, s.explanation) for s in one.steps] == [(s.answer, s.explanation) for s in other.steps]
        assert one.steps[0].attention == pytest.approx(other.steps[0].attention, abs=1e-5)
    assert fewer < sum(counted)


@pytest.mark.parametrize("beams", [1, 5])
def test_blip2_equals_one_call_of_generate(blip2, beams):
    plain, results = reference.Blip2(blip2), run(blip2, FREE + CHOICES, max_steps=1, beams=beams)
    found = [(result.answer, result.explanation) for result in results[: len(FREE)]]
    expected = [plain.first_pass(image, question, beams) for image, question in FREE]
    assert found == [parts(text) for text, _ in expected]
    assert [result.truncated for result in results[: len(FREE)]] == [truncated for _, truncated in expected]
    assert len(set(found)) > 1
    for pair, result in zip(CHOICES, results[len(FREE) :], strict=True):
        probabilities = plain.score_choices(*pair)
        assert result.answer == max(probabilities, key=probabilities.get)
        assert result.confidence == pytest.approx(probabilities[result.answer], abs=1e-4)


def test_choices_that_the_tokenizer_cannot_distinguish_are_refused(blip2):
    with pytest.raises(RowError, match="ambiguous choices"):
        run(blip2, [(picture(0), Question("Which?", ("猫", "犬")))], max_steps=1)


@pytest.mark.parametrize("look", ["explicit", "implicit"])
def test_later_passes_of_blip2_follow_equations_5_to_7(blip2, look):
    """The earlier explanation is supplied, because a random model seldom says "because"."""
    plain, model = reference.Blip2(blip2), models.find(blip2)
    engine = Engine(lambda: models.load_explainer(model, Settings(look=look, paper=True)))
    backbone = engine.model.backbone

    async def second_pass(scene, question, _):
        return await (await backbone.answer(scene, question, Step("", question.text[:-1], 1))).explain()

    engine.model.explain = second_pass
    futures = [engine.submit(prepare(encode(image), model.framing), [question])[0] for image, question in FREE]
    found = [(future.result().answer, future.result().explanation) for future in futures]
    engine.close()
    assert found == [parts(plain.later_pass(image, q, q.text[:-1], 5, look == "explicit")) for image, q in FREE]


def test_grad_cam_equals_a_plain_rendering_and_changes_nothing_else(blip2):
    image, question = CHOICES[0]
    [bare], [mapped] = (run(blip2, [(image, question)], max_steps=1, heat_maps=maps) for maps in (False, True))
    [step] = mapped.steps
    assert bare.steps == (replace(step, attention=None),)
    expected = reference.Blip2(blip2).grad_cam(image, question, f"{step.answer} because {step.explanation}")
    assert step.attention == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("kind", "precision"), [("smolvlm", "fp32"), ("smolvlm", "auto"), ("blip2", "fp32")])
def test_a_result_does_not_depend_on_its_batch(request, kind, precision):
    pairs = [(picture(0), "Which dog?"), (picture(1), " ".join((THINGS * 4)[:40])), *CHOICES, (None, "How many?")]
    with revise_vqatd.load(request.getfixturevalue(kind), precision=precision) as model:
        together, alone = model.explain_batch(pairs), [model.explain_batch([pair])[0] for pair in pairs]
    for one, other in zip(together, alone, strict=True):
        assert [(s.answer, s.explanation) for s in one.steps] == [(s.answer, s.explanation) for s in other.steps]
        assert one.confidence == pytest.approx(other.confidence, rel=1e-3, abs=1e-9)
    assert max(len(result.steps) for result in together) > 1
