import gzip
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from typer.testing import CliRunner

from revise_vqatd.cli.evaluate import evaluate
from revise_vqatd.data.runs import Run
from revise_vqatd.errors import UserError
from revise_vqatd.metrics.results import read_results


@pytest.fixture
def command(no_java):
    app = typer.Typer()
    app.command()(evaluate)
    return lambda *arguments: CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


@pytest.fixture
def run(tmp_path, rows):
    Run(str(tmp_path / "run")).save({})
    (tmp_path / "run" / "results").mkdir()
    for name, row in zip("dcba", rows, strict=True):
        steps = [{"answer": answer, "attention": [1.0]} for answer in ("winter", row["answer"])]
        row = {**row, "error": pa.scalar(None, pa.string())}
        table = pa.Table.from_pylist([{**row, "steps": steps, "confidence": 1 / int(row["id"]), "photographer": "Li"}])
        pq.write_table(table, tmp_path / "run" / "results" / f"{name}.parquet")
    return str(tmp_path / "run")


def test_a_run_is_read_in_order_of_id_without_the_columns_that_no_score_uses(run, rows):
    read = read_results(run)
    assert [row["id"] for row in read] == ["1", "2", "3", "4"]
    assert read[0] == {
        **rows[0],
        "confidence": 1,
        "error": None,
        "steps": [{"answer": "winter"}, {"answer": "Baseball"}],
    }


def test_json_is_all_that_is_printed(command, run):
    scores = json.loads(command(run, "--json"))
    assert (scores["count"], scores["accuracy"], scores["passes"]["accuracy"]) == (4, 50, [25, 50])
    assert (scores["filtered"]["count"], scores["unfiltered"]["count"]) == (2, 4)


def test_the_summary_shows_scores_flips_and_what_is_missing(command, run):
    printed = command(run, "--metric", "cider,spice", "--metric", "meteor")
    for text in ("Accuracy: 50.00 [", "CIDEr", "2 wrong to right, 1 right to wrong", "METEOR needs", "SPICE needs"):
        assert text in printed
    assert "BLEU" not in printed


def test_a_users_text_is_not_read_as_markup(command, run):
    assert "[/bold]:cat:" in command(run, "--judge-url", "[/bold]:cat:", "--judge-model", "judge")


def test_a_comparison_shows_the_whole_set_and_the_wrong_subset(command, run, rows, write_rows):
    printed = command(write_rows([{**row, "answer": "cat"} for row in rows]), "--against", run)
    assert "All paired rows: 4; 1 wrong to right, 2 right to wrong" in printed
    assert "Rows that the base got wrong: 2; 1 wrong to right" in printed
    assert "-25.00 [" in printed


@pytest.mark.parametrize(
    ("said", "gold", "options"),
    [("predicted", "gold", ()), ("answer", "answers", ()), ("p", "g", ("--column=answer=p", "--column=answers=g"))],
)
def test_letter_answers_score_under_any_column_names(command, write_rows, said, gold, options):
    path = write_rows([{said: letter, gold: "A", "has_hint": letter == "B"} for letter in "AAAB"])
    scores = json.loads(command(path, "--protocol", "scienceqa", "--json", *options))
    assert (scores["accuracy"], scores["groups"]["NO"]["accuracy"], scores["groups"]["TXT"]["accuracy"]) == (75, 100, 0)


def test_numbers_are_read_as_text(write_rows):
    assert read_results(write_rows([{"answer": 2.0, "answers": [2, None, 2.5]}])) == [
        {"answer": "2", "answers": ["2", "2.5"]}
    ]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", (), "no rows"),
        ('{"answer": "a"}\n{"answer": ', (), "line 2"),
        ('["a"]', (), "line 1"),
        ('{"answer": ["a"]}', (), "`answer` must be text"),
        ('{"answer": "a", "confidence": "high"}', (), "`confidence` must be a number"),
        ('{"answer": "a", "confidence": Infinity}', (), "`confidence` must be a finite number"),
        ('{"answer": "a", "steps": 3}', (), "`steps` must be a list"),
        ('{"question": "Why?", "answers": ["a"]}', (), "no column 'answer'"),
        ('{"answer": "a"}', ("--column", "answers=label"), "no column 'label'"),
        ('{"answer": "a"}', ("--column", "label=answers"), "no column 'label' is scored"),
        ('{"answer": "a"}', ("--column", "label"), "OURS=THEIRS"),
        ('{"answer": "a"}', ("--metric", "blue"), "unknown metric 'blue'"),
        ('{"answer": "a"}', ("--metric", "bleu", "--judge-url", "u"), "--judge-url has no effect unless .* g_eval"),
        ('{"answer": "a"}', ("--metric", "bleu", "--bertscore-layer", "0"), "--bertscore-layer has no effect"),
        ('{"answer": "a"}', ("--encoding", "ansi-x"), "--encoding 'ansi-x' is unknown"),
        ('{"answer": "a"}', (), "nothing to score against"),
        ('{"answer": "red", "choices": "red|blue", "answers": "pink"}', (), "line 1: `answers` has 'pink'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(command, tmp_path, content, options, message):
    (tmp_path / "results.jsonl").write_text(content)
    with pytest.raises(UserError, match=message):
        command(str(tmp_path / "results.jsonl"), *options)


@pytest.mark.parametrize("name", ["", "missing.jsonl"])
def test_a_path_with_no_results_is_refused(command, tmp_path, name):
    with pytest.raises(UserError, match="neither a run nor a file"):
        command(str(tmp_path / name))


COLORS = ["red", "blue", "green"]


def write_run(directory, rows, record):
    """A run without a `truncated` column, as 0.2.0 wrote them."""
    Run(str(directory)).save(record)
    (directory / "results").mkdir()
    table = pa.Table.from_pylist([{"id": str(index), **row} for index, row in enumerate(rows)])
    pq.write_table(table.append_column("error", pa.nulls(len(rows), pa.string())), directory / "results" / "a.parquet")
    return str(directory)


@pytest.mark.parametrize("gold", ["012", "123", "ABC", ["Red", "BLUE", "green"]])
def test_gold_labels_are_mapped_in_files_and_stored_runs(command, write_rows, tmp_path, gold):
    rows = [{"choices": COLORS, "answer": COLORS[index], "answers": [label]} for index, label in enumerate(gold)]
    rows.append({**rows[0], "answer": "blue"})
    for path in (write_rows(rows), write_run(tmp_path / "old", rows, {})):
        assert json.loads(command(path, "--json"))["accuracy"] == 75


@pytest.mark.parametrize("labels", ["012", "ABC"])
def test_predictions_that_are_labels_are_mapped_with_the_gold(command, write_rows, labels):
    pairs = [(0, 0), (1, 1), (2, 2), (0, 1)]
    rows = [{"choices": COLORS, "answer": labels[answer], "answers": [labels[gold]]} for answer, gold in pairs]
    scores = json.loads(command(write_rows(rows), "--json"))
    assert (scores["accuracy"], scores["notes"]) == (75, [])


def test_empty_predictions_are_counted(command, write_rows):
    assert "empty, and so count as wrong: 1" in command(write_rows([{"answer": None, "answers": ["red"]}]))


def test_predictions_outside_their_choices_are_counted_and_can_be_scored_as_free_text(command, write_rows):
    path = write_rows([{"choices": COLORS, "answer": "Red.", "answers": ["red"]}])
    assert "not among their row's `choices`, and so count as wrong: 1" in command(path)
    assert json.loads(command(path, "--json", "--column", "choices="))["accuracy"] == 100


@pytest.mark.parametrize("cell", ["cat|kitten", "[cat, kitten]"])
def test_several_gold_answers_in_one_cell_are_split(write_rows, tmp_path, cell):
    stored = write_run(tmp_path / "old", [{"answer": "cat", "answers": [cell]}], {})
    for path in (write_rows([{"answer": "cat", "answers": cell}]), stored):
        assert read_results(path)[0]["answers"] == ["cat", "kitten"]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "Answer;Answers\ncafé;café\n".encode("cp1252"), ("--encoding", "cp1252")),
        ("a.txt", "answer\tanswers\ncafé\tcafé\n".encode("utf-16"), ()),
        ("a.jsonl.gz", gzip.compress(b'{"answer": "a", "answers": "a"}'), ()),
        ("a.json", b'[{"answer": "a", "answers": "a"}]', ()),
        ("a.json", b'{"1": {"answer": "a", "answers": "a"}}', ()),
        ("a.json", b'{"answer": "a", "answers": "a"}\n' * 2, ()),
        ("a.out", b'{"answer": "a", "answers": "a"}\n', ()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_table_format_is_scored(command, tmp_path, name, content, options):
    (tmp_path / name).write_bytes(content)
    assert json.loads(command(str(tmp_path / name), "--json", *options))["accuracy"] == 100


def test_a_parquet_file_is_scored_and_takes_no_encoding(command, run):
    assert json.loads(command(f"{run}/results/d.parquet", "--json"))["accuracy"] == 100
    for path in (run, f"{run}/results/d.parquet"):
        with pytest.raises(UserError, match="--encoding applies only to text files"):
            command(path, "--encoding", "cp1252")


def test_remaining_rows_are_reported_for_both_runs(command, tmp_path):
    rows = [{"answer": "a", "answers": ["a"]}] * 2
    base = write_run(tmp_path / "base", rows, {"counts": {"rows": 2, "remaining": 7}})
    new = write_run(tmp_path / "new", rows, {"counts": {"rows": 0, "remaining": 5}})
    assert json.loads(command(base, "--json"))["remaining"] == 7
    assert "unfinished: 7 rows remain" in command(base)
    assert json.loads(command(new, "--against", base, "--json"))["remaining"] == {"base": 7, "new": 3}
    printed = command(new, "--against", base)
    assert "base run is unfinished: 7 rows" in printed
    assert "new run is unfinished: 3 rows" in printed


def test_a_run_killed_before_its_first_result_reports_its_remaining_rows(command, tmp_path):
    Run(str(tmp_path)).save({"counts": {"rows": 0, "remaining": 5}})
    with pytest.raises(UserError, match="rows that remain: 5"):
        command(str(tmp_path))


def test_truncated_rows_are_counted_where_they_are_recorded(command, run, write_rows):
    path = write_rows([{"answer": "a", "answers": ["a"], "truncated": flag} for flag in (True, False, None)])
    assert "truncated at a token limit: 1" in command(path)
    assert [json.loads(command(source, "--json"))["truncated"] for source in (path, run)] == [1, None]


def test_a_column_of_a_run_can_be_the_gold(command, run):
    assert json.loads(command(run, "--json", "--column=answers=photographer", "--column=choices="))["accuracy"] == 0


def test_a_column_mapping_applies_to_the_side_that_has_its_columns(command, run, rows, write_rows):
    path = write_rows([{"id": row["id"], "prediction": row["answers"][0]} for row in rows])
    scores = json.loads(command(path, "--against", run, "--column", "answer=prediction", "--json"))
    assert (scores["all"]["base"]["accuracy"], scores["all"]["new"]["accuracy"]) == (50, 100)
    with pytest.raises(UserError, match="no column 'label'"):
        command(run, "--against", run, "--column", "answers=label")


def test_runs_without_gold_are_compared_by_what_changed(command, write_rows):
    base = write_rows([{"id": 1, "answer": "two"}, {"id": 2, "answer": "5"}], "base.jsonl")
    printed = command(write_rows([{"id": 1, "answer": "2"}, {"id": 2, "answer": "-5"}]), "--against", base)
    assert "Changed answers, %: 50.00" in printed
    assert "Accuracy" not in printed


def test_an_option_whose_metric_cannot_run_gets_a_note(command, run, write_rows):
    assert "G-Eval needs --judge-url" in command(run, "--judge-model", "judge")
    path = write_rows([{"answer": "a", "answers": ["a"]}])
    assert "no row has gold `explanations`: cider" in command(path, "--metric", "cider")


def test_evaluate_does_not_import_ray(run):
    arguments = ["-X", "importtime", "-m", "revise_vqatd.cli.main", "evaluate", run, "--metric", "accuracy"]
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "revise_vqatd.metrics.results" in modules
    assert "ray" not in modules
