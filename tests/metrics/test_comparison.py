import pytest

from revise_vqatd.errors import UserError
from revise_vqatd.metrics.comparison import compare
from revise_vqatd.metrics.options import QUICK


def answered(**answers):
    return [{"id": key, "answer": answer, "answers": ["yes"]} for key, answer in answers.items()]


def test_rows_pair_by_id_and_the_wrong_subset_comes_beside_the_whole():
    scores = compare(
        answered(a="yes", b="no", c="no", d="yes", e="no"), answered(d="yes", c="no", b="yes", a="no", f="no", g="no")
    )
    whole, wrong = scores["all"], scores["base_wrong"]
    assert scores["unpaired"] == {"base": 1, "new": 2}
    assert (whole["count"], whole["wrong_to_right"], whole["right_to_wrong"]) == (4, 1, 1)
    assert (whole["difference"]["accuracy"], wrong["count"], wrong["difference"]["accuracy"]) == (0, 2, 50)


def test_a_run_differs_from_itself_by_exactly_nothing(rows, no_java):
    difference = compare(rows, rows[::-1], metrics=QUICK)["all"]["difference"]
    for subset in ("filtered", "unfiltered"):
        for interval in difference[subset]["intervals"].values():
            assert interval == pytest.approx([0, 0], abs=1e-9)


def test_better_explanations_give_a_positive_interval(rows, no_java):
    base = [{**row, "explanation": "nothing"} for row in rows]
    new = [{**row, "explanation": row["explanations"][0]} for row in rows]
    difference = compare(base, new, metrics=QUICK)["all"]["difference"]["unfiltered"]
    assert difference["rouge_l"] == 100
    assert difference["intervals"]["cider"][0] > 0


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (answered(b="yes"), "no `id` in common"),
        (answered(a="yes") * 2, "'a' twice"),
        ([{"answer": "yes", "answers": ["yes"]}], "has none"),
        ([{"id": "a", "answer": "yes", "answers": ["no"]}], "different gold `answers`"),
    ],
)
def test_runs_that_do_not_pair_are_refused(new, message):
    with pytest.raises(UserError, match=message):
        compare(answered(a="yes"), new)


def test_gold_in_either_run_scores_both():
    graded, ungraded = answered(a="yes", b="no"), [{"id": key, "answer": "yes"} for key in "ab"]
    assert compare(graded, ungraded)["all"]["difference"]["accuracy"] == 50
    assert compare(ungraded, graded)["all"]["difference"]["accuracy"] == -50
    assert "answers" not in ungraded[0]


def test_gold_letters_are_mapped_to_the_other_runs_choices():
    base = [{"id": "a", "answer": "blue", "choices": ["red", "blue"]}]
    assert compare(base, [{"id": "a", "answer": "red", "answers": ["B"]}])["all"]["right_to_wrong"] == 1


def test_changes_leave_out_failed_rows():
    base = [{"id": key, "answer": "cat", "explanation": "fur", "confidence": 0.5} for key in "abc"]
    new = [{**base[0], "answer": "dog", "confidence": 1}, {**base[1], "answer": "A cat."}, {**base[2], "error": "e"}]
    scores = compare(base, new)
    changes = scores["changes"]
    assert (changes["count"], changes["answers"], changes["explanations"]) == (2, 50, 0)
    assert (changes["base_confidence"], changes["new_confidence"]) == (0.5, 0.75)
    assert scores["all"]["new"]["accuracy"] is None


def test_the_scienceqa_protocol_compares_groups():
    base = [{**row, "subject": "natural science"} for row in answered(a="yes", b="no")]
    group = compare(base, answered(a="yes", b="yes"), protocol="scienceqa")["groups"]["NAT"]
    assert (group["count"], group["base"], group["new"], group["difference"]) == (2, 50, 100, 50)
