"""Algorithm 1, on a backbone that follows a script."""

import asyncio
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from revise_vqatd.records import Question, Settings, Step
from revise_vqatd.revise import curiosity, polar
from revise_vqatd.revise.backbone import Reply
from revise_vqatd.revise.crops import attended_box
from revise_vqatd.revise.recursion import confidence, revise


class Script:
    def __init__(self, answers, probability):
        self.answers, self.probability, self.clues = answers, probability, []

    async def answer(self, scene, question, number=0):
        async def explain():
            return Step(self.answers[number], f"reason {number}", self.probability)

        async def again(step):
            self.clues.append(step.explanation)
            return await self.answer(scene, question, number + 1)

        return Reply(Step(self.answers[number], "", self.probability), explain, again)


def run(answers, probability=0.5, max_steps=5, paper=False, choices=()):
    script = Script(answers, probability)
    told = []
    question, settings = Question("?", choices), Settings(max_steps, paper=paper)
    steps, why = asyncio.run(revise(script, None, question, settings, told.append))
    assert told == steps
    return steps, why, script.clues


@pytest.mark.parametrize(
    ("answers", "options", "passes", "stopped", "explanation"),
    [
        (["dog"], {"probability": 0.99}, 1, "confident", "reason 0"),
        (["dog"], {"max_steps": 1}, 1, "limit", "reason 0"),
        (["Two dogs", "2 dogs."], {}, 2, "repeated", "reason 0"),
        (["dog", "cat", "a cat"], {}, 3, "repeated", "reason 1"),
        (["dog", "cat", "dog"], {}, 3, "cycle", "reason 0"),
        (list("vwxyz"), {}, 5, "limit", "reason 4"),
        (["dog", "dog"], {"paper": True, "probability": 0.99}, 2, "repeated", "reason 1"),
        (["dog", "cat"] * 3, {"paper": True}, 5, "limit", "reason 4"),
    ],
)
def test_how_it_ends(answers, options, passes, stopped, explanation):
    steps, why, _ = run(answers, **options)
    assert (len(steps), why, steps[-1].explanation) == (passes, stopped, explanation)


@pytest.mark.parametrize(
    ("first", "second", "has_choices"),
    [
        ("x > 3", "x < 3", True),
        ("CO", "Co", True),
        ("two", "2", True),
        ("x > 3", "x < 3", False),
        ("5", "-5", False),
    ],
)
def test_a_later_pass_can_change_to_a_similar_answer(first, second, has_choices):
    steps, _, _ = run([first, second, second], choices=(first, second) if has_choices else ())
    assert [step.answer for step in steps] == [first, second, second]
    assert confidence(steps, exact=has_choices) == pytest.approx(1 / 3)


@given(st.lists(st.sampled_from("wxyz"), min_size=8, max_size=8), st.integers(1, 8), st.booleans())
def test_each_pass_is_steered_by_the_last_and_none_follows_a_repeat(answers, max_steps, paper):
    steps, _, clues = run(answers, max_steps=max_steps, paper=paper)
    assert len(steps) <= max_steps
    assert clues == [step.explanation for step in steps[:-1]]
    assert all(one.answer != other.answer for one, other in pairwise(steps[:-1]))
    assert 0 <= confidence(steps) <= 0.5


def test_the_crop_is_the_window_with_most_attention():
    attention = [0.0] * 64
    attention[7], attention[4 * 8 + 3] = 0.6, 0.4
    assert attended_box(attention) == (3 / 8, 0, 1, 5 / 8)


def test_own_questions_are_ranked_by_confidence_unless_they_tell_nothing_new():
    drafts = [
        ("What food is it?", "None", 0.99),
        ("Where is the kitchen?", "Kitchen", 0.9),
        ("What activity is it?", "tennis", 0.7),
        ("What sport is it?", "Tennis", 0.8),
        ("What animal is it?", "Dog", 0.6),
    ]
    ranked = curiosity.best_first(curiosity.Draft(Question(text), *rest) for text, *rest in drafts)
    assert [question.text for question in ranked[:2]] == ["What sport is it?", "What animal is it?"]
    assert len(ranked) == 5


def test_which_questions_want_yes_or_no():
    assert all(map(polar.is_polar, ["Is this a park?", " does it fly", "Can you see a dog?"]))
    others = ["Is it red or blue?", "Can you name it?", "Is it a dog? Of which breed?", "Island name?", "Who is it?"]
    assert not any(map(polar.is_polar, others))
