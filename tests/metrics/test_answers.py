from itertools import combinations
from statistics import mean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from revise_vqatd.metrics.answers import credit, is_right, normalise


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (" The Two\tDogs.\n", "2 dogs"),
        ("None", "0"),
        ("1,000", "1000"),
        ("3.5", "3.5"),
        ("red, white/blue", "red white blue"),
        ("T-shirt", "t shirt"),
        ("dont", "don't"),
        ("don’t", "don't"),
        ("A.", "a"),
        ("?", "?"),
        ("猫。", "猫"),
        ("Кошка", "кошка"),
        ("  ", ""),
    ],
)
def test_answers_are_normalised_as_in_vqa(answer, expected):
    assert normalise(answer) == expected


@settings(derandomize=True, database=None)
@given(st.text().filter(str.strip))
def test_an_answer_with_any_text_matches_itself(answer):
    assert normalise(answer)
    assert credit(answer, [answer], None) == 1


@pytest.mark.parametrize(
    "answers",
    [
        ("5", "-5"),
        (".5", "-.5"),
        ("$5", "-$5"),
        ("x", "-x"),
        ("(3, 4)", "(3, -4)", "(-3, 4)"),
        ("x > 3", "x < 3", "x = 3", "x >= 3", "x != 3", "x > -3", "x + 3", "x - 3", "x / 3", "x * 3"),
        ("red > blue", "red < blue"),
        ("1/2", "1-2", "1+2"),
        ("A", "A+", "A-"),
        ("C", "C++"),
        ("102", "10²", "10⁻²"),
    ],
)
def test_signs_and_operators_distinguish_answers(answers):
    assert len(set(map(normalise, answers))) == len(answers)


@pytest.mark.parametrize(
    "spellings",
    [
        ("-5", "\N{MINUS SIGN}5", "- 5", "-5."),
        ("5", "+5", "five"),
        ("x>3", "X > 3."),
        ("x ≥ -3", "x>=-3", "x >= - 3"),
        ("2x+1", "2x + 1"),
        ("1/2", "1 / 2", "½"),
        ("5-10", "5 - 10", "5 10"),
        ("black/white", "black + white", "black-white", "black white"),
        ("x-ray", "x ray"),
        ("B-52", "b 52"),
        ("cat", "- cat"),
    ],
)
def test_spellings_of_one_answer_are_equal(spellings):
    assert len(set(map(normalise, spellings))) == 1


@pytest.mark.parametrize(("match_count", "expected"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_ten_gold_answers_give_the_official_accuracy(match_count, expected):
    answers = ["2"] * match_count + ["3"] * (10 - match_count)
    assert credit("Two.", answers, None) == expected
    assert is_right("Two.", answers, None) == (match_count > 0)


@settings(derandomize=True, database=None)
@given(st.lists(st.sampled_from(["cat", "dog", "bird"]), min_size=4, max_size=12))
def test_accuracy_is_the_mean_over_leave_one_out_subsets(answers):
    scores = [min(1, subset.count("cat") / 3) for subset in combinations(answers, len(answers) - 1)]
    assert credit("cat", answers) == pytest.approx(mean(scores))


def test_fewer_than_four_gold_answers_can_earn_full_credit():
    assert credit("a cat", ["Cat"], None) == 1
    assert credit("cat", ["cat", "cat"], None) == 1
    assert credit("cat", ["cat", "kitten"], None) == 0.5
    assert credit("cat", ["cat", "cat", "cat"], None) == 1


def test_choices_match_exactly():
    choices = ["Dear Sue,", "dear Sue,"]
    assert [credit(choice, ["Dear Sue,"], choices) for choice in choices] == [1, 0]


@pytest.mark.parametrize("answer", ["", " ", None])
def test_an_empty_answer_is_wrong_even_beside_an_empty_gold_one(answer):
    assert credit(answer, ["", "a"], None) == 0
