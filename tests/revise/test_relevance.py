"""Confidence is reduced only if a question presupposes an object that the model does not see."""

import asyncio
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import revise_vqatd
from revise_vqatd.revise import presuppositions, relevance
from revise_vqatd.revise.presuppositions import find_presupposed_phrases
from tests.support import reference
from tests.support.files import COLOURS, picture

CAT_IMAGE = Path(__file__).parents[2] / "examples" / "cat.jpg"


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Is the dog asleep?", ["dog"]),
        ("Do you think the dog is asleep?", ["dog"]),
        ("Does this microwave work?", ["microwave"]),
        ("Is the man at the beach?", ["man"]),
        ("What brand is the shoe?", ["brand", "shoe"]),
        ("What kind of fruit is on the white plate?", ["fruit", "white plate"]),
        ("What is the woman’s job?", ["woman"]),
        ("What is she holding?", ["person"]),
        ("Is the main color red or blue?", ["main color"]),
        ("Was this photo taken indoors or outdoors?", []),
        ("Was this taken in the city or the countryside?", []),
        ("Is this blurry at all?", []),
        ("Is this laptop on?", ["laptop"]),
        ("Is this black and white?", []),
        ("What is in the background of the picture?", []),
        ("Is there a dog on the couch?", []),
        ("Count the people.", []),
        ('Does this match? "The dog is asleep."', []),
        ("这是室内还是室外", []),
    ],
)
def test_presupposed_phrases(question, expected):
    assert [" ".join(phrase) for phrase in find_presupposed_phrases(question)] == expected


@given(st.lists(st.sampled_from(["the", "is", "what", "of", "this", "or", "?", ",", "dog", "cat", "x" * 30])))
def test_the_words_to_score_are_bounded(words):
    phrases = find_presupposed_phrases(" ".join(words))
    assert len(phrases) <= presuppositions.MAX_PHRASES
    assert all(0 < len("".join(phrase)) <= presuppositions.MAX_PHRASE_CHARACTERS for phrase in phrases)


def test_the_target_is_the_first_concrete_phrase_and_each_word_is_scored_once():
    scored = []

    async def score_word(prefix, word):
        scored.append((prefix, word))
        return -1 if (prefix in relevance.OBJECT_PREFIXES) == (word in {"white", "plate"}) else -9

    selector = relevance.TargetSelector(score_word)
    questions = ["What color is the white plate?", "Is the white balance correct?", "What color is it?"]
    assert [asyncio.run(selector.select_target(question)) for question in questions] == ["plate", None, None]
    assert len(scored) == len(set(scored))


def test_the_penalty_follows_the_yes_minus_no_score_of_transformers(smolvlm, monkeypatch):
    monkeypatch.setattr(relevance, "MIN_CONCRETENESS", -math.inf)
    monkeypatch.setattr(relevance, "MIN_PRESENCE_LOGIT", 30)
    with revise_vqatd.load(smolvlm, precision="fp32", max_steps=1) as model:
        specific = model.explain(picture(0), "Where is the dog?", COLOURS)
        general = model.explain(picture(0), "Where was this photo taken?", COLOURS)
    yes, no = reference.SmolVLM(smolvlm).score_replies(picture(0), "Is there a dog in the image?", [" Yes", " No"])
    assert specific.confidence / specific.steps[0].probability == pytest.approx(math.exp((yes - no - 30) / 4), 1e-3, 0)
    assert general.confidence == general.steps[0].probability


@pytest.mark.slow
def test_the_default_model_penalizes_only_absent_objects():
    fitting = ["Was this photo taken indoors or outdoors?", "What is the dominant color?", "Is the cat awake?"]
    mismatched = ["Is the train moving?", "What color is the bus?"]
    with revise_vqatd.load(max_steps=1) as model:
        results = model.explain_batch([(CAT_IMAGE, question) for question in fitting + mismatched])
    factors = [result.confidence / result.steps[0].probability for result in results]
    assert factors[: len(fitting)] == [1] * len(fitting)
    assert max(factors[len(fitting) :]) < 0.85
