import pytest
from hypothesis import given
from hypothesis import strategies as st

from revise_vqatd import cells
from revise_vqatd.data.gold import resolve_gold_column
from revise_vqatd.data.inputs import read_input
from revise_vqatd.data.source import Source
from revise_vqatd.errors import UserError
from tests.support.files import write_lines

COLORS = ["red", "blue", "green"]


def resolve_cells(values, choices):
    return [row[0] for row in resolve_gold_column([cells.answers(value) for value in values], choices)]


@pytest.mark.parametrize("value", ["blue", "Blue", " BLUE ", "blue.", "B", "b", "(B)", "B.", "B. blue", "(b) Blue"])
def test_a_choice_is_matched_by_text_or_letter(value):
    assert resolve_gold_column([[value]], [COLORS]) == [["blue"]]


@given(st.lists(st.integers(0, 2)), st.sampled_from([0, 1]))
def test_the_index_base_is_decided_over_the_column(indices, base):
    indices = [*indices, 0, 2]
    actual = resolve_cells([index + base for index in indices], [COLORS] * len(indices))
    assert actual == [COLORS[index] for index in indices]


@pytest.mark.parametrize(
    ("values", "choices", "expected"),
    [
        ([1, "2.0"], [["2", "1", "0"]] * 2, ["1", "2"]),
        ([0, 2, 1], [COLORS, COLORS, ["1", "5", "9"]], ["red", "green", "5"]),
        (["A", "B"], [["B", "A"]] * 2, ["A", "B"]),
        (["A", "C", "A"], [COLORS, COLORS, ["B", "A"]], ["red", "green", "B"]),
        (["A", "blue"], [COLORS] * 2, ["red", "blue"]),
        (["[0, 1]", "a|b"], [["[1, 2]", "[0, 1]"], ["a|b", "c"]], ["[0, 1]", "a|b"]),
        (["-5", "x < 3"], [["5", "-5"], ["x > 3", "x < 3"]], ["-5", "x < 3"]),
    ],
)
def test_choices_that_look_like_labels(values, choices, expected):
    assert resolve_cells(values, choices) == expected


@pytest.mark.parametrize(
    ("values", "choices", "cause"),
    [
        ([1, 2], COLORS, "start at 0 or at 1"),
        ([0, 3], COLORS, "counts from 1"),
        (["purple"], COLORS, "not the text"),
        ([-1], COLORS, "not the text"),
        (["A. blue"], COLORS, "not the text"),
        (["A"], ["b", "a"], "fits several"),
        ([1, 2, 0], ["1", "2", "3"], "not one of these numbers"),
        ([3], ["1", "2", "4"], "not one of these numbers"),
        (["A", "B", "C"], ["B", "A", "x"], "also a choice's text"),
    ],
)
def test_ambiguous_gold_is_refused(values, choices, cause):
    with pytest.raises(ValueError, match=cause):
        resolve_cells(values, [choices] * len(values))


def test_free_answers_beside_a_choice_are_kept():
    assert resolve_gold_column([["Red", "crimson", "1"]], [COLORS]) == [["red", "crimson", "1"]]


@pytest.mark.parametrize(
    "value", ["cat|dog", "cat | dog", "[cat, dog]", "['cat' 'dog']", "('cat', 'dog')", "[cat|dog]"]
)
def test_a_list_of_answers_in_one_cell(value):
    assert cells.answers(value) == ["cat", "dog"]


@pytest.mark.parametrize("value", ["|x| = 3", "P(A|B)", "a || b", "red, white", "[0, 1)", "(1, 2)", "[sic] it is"])
def test_other_text_is_one_answer(value):
    assert cells.answers(value) == cells.answers([value]) == [value]


@pytest.mark.parametrize("value", ['["cat", "dog"', "[“cat”, “dog”]", "[cat, [dog]]", "[1 2]"])
def test_a_malformed_list_is_refused(value):
    with pytest.raises(ValueError, match="list"):
        cells.answers(value)


def test_read_input_resolves_gold(tmp_path):
    rows = [{"id": n, "question": "Which?", "choices": COLORS, "answers": gold} for n, gold in enumerate([0, 2, "B"])]
    rows.append({"id": 3, "question": "What?", "answers": "cat|dog"})
    table = read_input(Source(write_lines(tmp_path / "t.jsonl", rows)))
    assert table["answers"].to_pylist() == [["red"], ["green"], ["blue"], ["cat", "dog"]]
    with pytest.raises(UserError, match=r"row '1': `answers` has '2'.*--column answers="):
        read_input(Source(write_lines(tmp_path / "t.jsonl", rows[1:])))
