import shutil

import psutil
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer import ptbtokenizer

from revise_vqatd.metrics import java
from revise_vqatd.metrics.corpus import plain_tokens, stanford_tokens
from revise_vqatd.metrics.options import QUICK
from revise_vqatd.metrics.summary import evaluate

needs_java = pytest.mark.skipif(not shutil.which("java"), reason="needs Java")


@pytest.fixture
def tokenizer(monkeypatch, tmp_path):
    """pycocoevalcap's tokenizer, moved to a folder where it may write."""
    jar = ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR
    (tmp_path / jar).symlink_to(java.JARS / "tokenizer" / jar)
    monkeypatch.setattr(ptbtokenizer, "__file__", str(tmp_path / "ptbtokenizer.py"))
    return ptbtokenizer.PTBTokenizer()


@needs_java
def test_scores_equal_pycocoevalcaps_and_leave_no_process_or_file(rows, tokenizer):
    rows += [
        {**rows[1], "explanation": ""},
        {**rows[0], "explanation": "a man ||| is\nswinging", "explanations": ["a ||| man\nswings", "he bats"]},
    ]
    files, children = set(java.JARS.glob("*/*")), psutil.Process().children()
    scores = evaluate(rows)
    assert set(psutil.Process().children()) <= set(children)
    assert set(java.JARS.glob("*/*")) == files
    assert scores["notes"] == []

    meteor = Meteor()
    for subset, chosen in (("unfiltered", rows), ("filtered", [rows[0], rows[2], rows[5]])):
        gold = tokenizer.tokenize({n: [{"caption": t} for t in row["explanations"]] for n, row in enumerate(chosen)})
        said = tokenizer.tokenize({n: [{"caption": row["explanation"]}] for n, row in enumerate(chosen)})
        expected = dict(zip(("bleu1", "bleu2", "bleu3", "bleu4"), Bleu().compute_score(gold, said)[0], strict=True))
        for key, scorer in (("meteor", meteor), ("rouge_l", Rouge()), ("cider", Cider())):
            expected[key] = scorer.compute_score(gold, said)[0]
        assert scores[subset]["count"] == len(chosen)
        assert {key: scores[subset][key] / 100 for key in expected} == pytest.approx(expected, rel=1e-9)


@needs_java
def test_no_character_shifts_the_lines_of_the_tokenizer():
    texts = [text for code in (*range(0x2100), 0xD800, 0xFEFF, 0x1F408) for text in (f"a{chr(code)}b", "cat")]
    assert set(stanford_tokens(texts)[1::2]) == {"cat"}


@needs_java
def test_the_tokenizer_without_java_agrees_on_ordinary_english():
    texts = ["There's a man (Mr. Li) who can't ski, and cannot swim!", 'The dogs\' "well-lit" U.S. home: $1,000.50']
    assert plain_tokens(texts) == stanford_tokens(texts)


def test_without_java_the_other_scores_come_with_what_meteor_needs(rows, no_java):
    scores = evaluate([{**row, "explanations": [row["explanation"]]} for row in rows])
    assert [scores["unfiltered"][key] for key in ("bleu4", "rouge_l", "cider")] == pytest.approx([100, 100, 1000])
    assert scores["unfiltered"]["meteor"] is None
    assert any(note.startswith("METEOR needs Java") for note in scores["notes"])


def test_a_broken_java_costs_only_meteor(rows, no_java, tmp_path):
    (tmp_path / "java").write_text("#!/bin/sh\necho 'Could not reserve enough space' >&2\nexit 1\n")
    (tmp_path / "java").chmod(0o755)
    scores = evaluate(rows)
    assert scores["unfiltered"]["cider"] > 0
    assert "METEOR needs a working Java, which ended with status 1: Could not reserve enough space" in scores["notes"]


def test_spice_names_the_jars_that_it_needs(rows, no_java, tmp_path):
    scores = evaluate(rows, metrics=["spice", "bleu"], corenlp=tmp_path)
    assert scores["unfiltered"]["spice"] is None
    assert scores["unfiltered"]["bleu1"] > 0
    assert "stanford-corenlp-3.6.0-models.jar" in scores["notes"][-1]


@pytest.mark.parametrize("copies", [1, 3])
def test_one_set_of_references_has_no_cider(rows, no_java, copies):
    scores = evaluate([rows[2]] * copies, metrics=QUICK)
    assert scores["filtered"]["cider"] is None
    assert scores["filtered"]["bleu4"] == pytest.approx(100)
    assert scores["notes"][-1].startswith("CIDEr needs at least two rows")


def test_with_no_right_answer_the_filtered_scores_are_null(rows, no_java):
    scores = evaluate([rows[1], rows[3]], metrics=QUICK)
    assert (scores["accuracy"], scores["filtered"]["count"], scores["unfiltered"]["count"]) == (0, 0, 2)
    assert [scores["filtered"][key] for key in ("bleu1", "rouge_l", "cider")] == [None] * 3
