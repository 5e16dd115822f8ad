import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from revise_vqatd.errors import UserError
from revise_vqatd.metrics.options import TITLES
from revise_vqatd.metrics.published import TABLES
from revise_vqatd.metrics.summary import evaluate
from revise_vqatd.metrics.tally import Tally


def passes(*answers, stopped="repeated"):
    steps = [{"answer": answer} for answer in answers]
    return {"answers": ["yes"], "answer": answers[-1], "steps": steps, "stopped": stopped}


def test_a_failed_row_is_counted_and_wrong(rows, no_java):
    scores = evaluate([rows[2], {**rows[2], "error": "broken image"}], metrics=["rouge_l"])
    assert (scores["count"], scores["errors"], scores["accuracy"]) == (2, 1, 50)
    assert (scores["filtered"]["rouge_l"], scores["unfiltered"]["rouge_l"]) == (100, 50)


def test_a_row_takes_part_only_where_it_has_gold(rows):
    scores = evaluate([rows[0], {**rows[1], "answers": None}, {**rows[3], "explanations": [" "]}], metrics=())
    assert (scores["count"], scores["graded"], scores["accuracy"]) == (3, 2, 50)
    assert (scores["filtered"]["count"], scores["unfiltered"]["count"]) == (1, 2)


def test_rows_with_no_gold_at_all_are_refused():
    with pytest.raises(UserError, match="no row has gold"):
        evaluate([{"answer": "cat"}])


def test_passes_give_accuracy_flips_and_convergence():
    scores = evaluate(
        [
            passes("yes", stopped="confident"),
            passes("no", "yes", "yes"),
            passes("no", "yes", "yes"),
            passes("yes", "maybe", "no", stopped="limit"),
            {"answers": ["yes"], "error": "broken image"},
        ]
    )
    assert scores["passes"]["accuracy"] == [40, 60, 60]
    assert [scores["passes"][key] for key in ("gain", "wrong_to_right", "right_to_wrong")] == [20, 2, 1]
    assert scores["convergence"] == {
        "count": 4,
        "steps": {"1": 1, "2": 0, "3": 2},
        "unsettled": 1,
        "stopped": {"repeated": 2, "confident": 1, "limit": 1},
    }


def test_reasoning_steps_are_not_scored_as_passes():
    assert evaluate([passes("", "yes", stopped="answered")])["passes"] is None


def test_the_surest_rows_are_the_three_in_ten_with_most_confidence():
    rows = [{"answers": ["yes"], "answer": "yes" if n > 6 else "no", "confidence": n / 10} for n in range(9)]
    surest = evaluate([{"answers": ["yes"], "error": "broken image"}, *rows])["surest"]
    assert (surest["count"], surest["accuracy"]) == (3, pytest.approx(200 / 3))


@pytest.mark.parametrize("count", [400, 250_000])
def test_an_interval_is_seeded_and_as_wide_as_theory_says(count):
    tally = Tally.mean(np.arange(count) < count / 2)
    margin = 196 * 0.5 / count**0.5
    assert tally.interval(0) == pytest.approx([50 - margin, 50 + margin], abs=margin / 6)
    assert tally.interval(0) == tally.interval(0) != tally.interval(1)


def test_a_single_row_has_no_interval():
    assert Tally.mean([1, np.nan]).interval(0) is None


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(st.lists(st.floats(0, 1), min_size=2, max_size=30))
def test_an_interval_lies_within_the_values(values):
    low, high = Tally.mean(values, scale=1).interval(0)
    assert min(values) - 1e-9 <= low <= high <= max(values) + 1e-9


def test_published_tables_use_the_keys_of_evaluate():
    assert list(TABLES) == [1, 2, 3, 4, 5, 6, 7]
    assert list(TABLES[2].scores["vqax"]["with ReVisE"]) == list(TITLES)
    assert TABLES[1].scores["esnlive"]["ReVisE"]["cider"] == TABLES[7].scores["esnlive"]["5%"]["cider"] == 126.7
