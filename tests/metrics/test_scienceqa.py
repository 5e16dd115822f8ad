import math

import pytest

from revise_vqatd.metrics.summary import evaluate


def explained(explanation, reference):
    row = {"answer": "A", "answers": ["A"], "explanation": explanation, "explanations": [reference]}
    return evaluate([row, {"answer": "A", "answers": ["A"]}], protocol="scienceqa")["unfiltered"]


def test_accuracy_comes_in_eight_groups():
    right, wrong = {"answer": "A", "answers": ["A"]}, {"answer": "B", "answers": ["A"]}
    rows = [
        {**right, "subject": "natural science", "grade": "grade6", "hint": "Look.", "image": "a.png"},
        {**wrong, "subject": "natural science", "grade": "grade7", "hint": "", "image": "b.png"},
        {**right, "subject": "social science", "grade": 12, "hint": None, "image": None},
        {**wrong, "subject": "language science", "has_hint": True, "has_image": False},
    ]
    groups = evaluate(rows, protocol="scienceqa")["groups"]
    assert {name: (group["count"], group["accuracy"]) for name, group in groups.items()} == {
        "NAT": (2, 50),
        "SOC": (1, 100),
        "LAN": (1, 0),
        "TXT": (2, 50),
        "IMG": (2, 50),
        "NO": (1, 100),
        "G1-6": (1, 100),
        "G7-12": (2, 50),
    }


def test_rows_that_say_nothing_of_their_context_are_in_no_group():
    groups = evaluate([{"answer": "A", "answers": ["A"]}], protocol="scienceqa")["groups"]
    assert [group["accuracy"] for group in groups.values()] == [None] * 8


def test_sentence_scores_are_cased_unsmoothed_and_skip_rows_with_no_solution():
    scores = explained("the cat sat down.", "The cat sat down.Then slept.")
    assert scores["count"] == 1
    assert scores["bleu1"] == pytest.approx(75 * math.exp(1 - 6 / 4))
    assert scores["bleu4"] == 0
    assert scores["rouge_l"] == pytest.approx(60)


@pytest.mark.parametrize("explanation", ["", "...", " . "])
def test_an_explanation_with_no_words_scores_zero(explanation):
    scores = explained(explanation, "The cat sat.")
    assert (scores["bleu1"], scores["rouge_l"]) == (0, 0)


def test_a_sentence_of_thousands_of_words_is_scored():
    assert explained("cat " + "loop " * 3000, "cat sat")["rouge_l"] == pytest.approx(50)
