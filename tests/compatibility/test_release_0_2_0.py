"""What release 0.2.0 stored opens, resumes and answers as it did then. `generate_fixtures.py` wrote the archives.

The stored files hold absolute paths, so every test extracts them to the same directory, under a file lock.
"""

import fcntl
import json
import os
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file

import revise_vqatd
from revise_vqatd import UserError, models
from revise_vqatd.cli.display import Bar
from revise_vqatd.cli.main import app
from revise_vqatd.data.source import Source
from revise_vqatd.pipelines.annotate import Annotation, annotate
from revise_vqatd.records import Settings
from tests.support.files import read_lines
from tests.support.weights import assert_same_weights

ROOT = Path("/tmp/revise-vqatd-0.2.0")
ARCHIVE_DIRECTORY = Path(__file__).with_name("0.2.0")
RUNS = {
    "finished": (Source(f"{ROOT}/table/rows.jsonl"), "smolvlm"),
    "finished-revise": (Source(f"{ROOT}/images", ("What is it?",)), "models/revise"),
    "finished-vqatd": (Source(f"{ROOT}/unseen/rows.jsonl"), "models/vqatd"),
    "partial": (Source(f"{ROOT}/mixed-ids/rows.jsonl"), "smolvlm"),
    "partial-embedded": (Source(f"{ROOT}/embedded/rows.parquet"), "smolvlm"),
}
FINISHED_RUNS = [name for name in RUNS if name.startswith("finished")]
PARTIAL_RUNS = [name for name in RUNS if name.startswith("partial")]
TRAINING_INPUTS = {
    "revise": [ROOT / "labelled/rows.jsonl", "--model", ROOT / "smolvlm"],
    "vqatd": [ROOT / "swatches/rows.jsonl"],
}


@pytest.fixture(autouse=True)
def extracted_archives(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with os.fdopen(os.open(f"{ROOT}.lock", os.O_CREAT | os.O_RDONLY, 0o666)) as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        shutil.rmtree(ROOT, ignore_errors=True)
        ROOT.mkdir()
        for path in ARCHIVE_DIRECTORY.glob("*.tar.xz"):
            with tarfile.open(path) as archive:
                archive.extractall(ROOT)
        yield
        shutil.rmtree(ROOT)


@pytest.fixture
def run_command(capsys):
    """Runs the command line in this process, so that it shares the tests' Ray. Returns its standard output."""

    def run(*arguments):
        capsys.readouterr()
        assert not app([str(argument) for argument in arguments], standalone_mode=False)
        return capsys.readouterr().out

    return run


def read_expected_rows(name):
    return json.loads((ROOT / f"expected/{name}.json").read_text())


def read_result_rows(name):
    rows = pq.read_table(ROOT / "runs" / name / "results").to_pylist()
    rows_by_id = {row["id"]: row for row in rows}
    assert len(rows_by_id) == len(rows)
    return rows_by_id


def resume_run(name):
    source, model = RUNS[name]
    return annotate(Annotation(source, str(ROOT / "runs" / name), str(ROOT / model), Settings(precision="fp32")))


def build_train_arguments(kind, output_directory):
    return ["train", kind, *TRAINING_INPUTS[kind], "--recipe", ROOT / f"{kind}.yaml", "--output", output_directory]


def assert_same_prediction(actual, expected):
    """`confidence` is left out: it is no longer computed as in 0.2.0."""
    for column in ("question", "answer", "explanation", "stopped"):
        assert actual[column] == expected[column]
    for actual_step, expected_step in zip(actual["steps"], expected["steps"], strict=True):
        for field in ("answer", "explanation"):
            assert actual_step[field] == expected_step[field]
        for field in ("probability", "box", "attention"):
            expected_value = expected_step[field]
            assert actual_step[field] == (expected_value and pytest.approx(expected_value, rel=1e-3))


def assert_rows_are_kept(actual_rows, stored_rows):
    """Every public column of every stored row has its stored value."""
    for row_id, stored in stored_rows.items():
        actual = actual_rows[row_id]
        for column in stored.keys() - {"steps"}:
            assert column.startswith("_") or actual[column] == stored[column]
        for actual_step, stored_step in zip(actual["steps"] or (), stored["steps"] or (), strict=True):
            assert stored_step.items() <= actual_step.items()


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_finished_run_has_nothing_to_redo(name):
    expected = read_expected_rows(name)
    outcome = resume_run(name)
    assert outcome.added == 0
    assert (outcome.record["counts"]["rows"], outcome.record["counts"]["remaining"]) == (len(expected), 0)
    actual = read_result_rows(name)
    assert actual.keys() == expected.keys()
    assert_rows_are_kept(actual, expected)


@pytest.mark.parametrize("is_copy", [False, True])
def test_finished_run_recognizes_its_moved_or_copied_images(is_copy):
    source, model = RUNS["finished-revise"]
    job = Annotation(source, str(ROOT / "runs/finished-revise"), str(ROOT / model), Settings(precision="fp32"))
    if is_copy:
        shutil.copytree(source.path, ROOT / "moved", copy_function=shutil.copyfile)
    else:
        shutil.move(source.path, ROOT / "moved")
    assert annotate(replace(job, source=replace(source, path=f"{ROOT}/moved"))).added == 0
    rows = read_result_rows("finished-revise").values()
    assert sorted(row["answer"] for row in rows) == sorted(
        row["answer"] for row in read_expected_rows("finished-revise").values()
    )
    assert all(row["image"].startswith(f"{ROOT}/moved/") and row["_image_digest"] for row in rows)


@pytest.mark.usefixtures("ray")
@pytest.mark.parametrize("name", PARTIAL_RUNS)
def test_killed_run_resumes_to_the_results_of_an_unbroken_run(name):
    stored, expected = read_result_rows(name), read_expected_rows(name)
    assert 0 < len(stored) < len(expected)
    assert resume_run(name).added == len(expected) - len(stored)
    actual = read_result_rows(name)
    assert actual.keys() == expected.keys()
    assert_rows_are_kept(actual, stored)
    for row_id, row in expected.items():
        assert_same_prediction(actual[row_id], row)
    assert resume_run(name).added == 0


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_model_answers_as_before(name):
    rows = [row for row in read_expected_rows(name).values() if not row["error"]]
    assert rows
    with revise_vqatd.load(ROOT / RUNS[name][1], precision="fp32") as model:
        for row in rows:
            assert_same_prediction(model.explain(row["image"], row["question"], row["choices"] or ()).as_row(), row)


@pytest.mark.usefixtures("ray")
@pytest.mark.parametrize("name", RUNS)
def test_report_and_mine_open_the_run(name, run_command, tmp_path):
    run_directory, rows = ROOT / "runs" / name, read_result_rows(name)
    run_command("report", run_directory, "--output", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(row["question"] in page for row in rows.values())

    options = ["--ignore-gold", "--min-confidence", 0, "--output", tmp_path / "mined.jsonl", "--json"]
    counts = json.loads(run_command("mine", run_directory, *options))
    mined = read_lines(tmp_path / "mined.jsonl")
    assert (counts["rows"], counts["kept"]) == (len(rows), len(mined))
    assert mined or name != "finished-vqatd"  # The other models' explanations are random tokens.
    assert all(row["explanations"] == [rows[row["id"]]["explanation"]] for row in mined)


@pytest.mark.parametrize("name", ["finished", "finished-vqatd", *PARTIAL_RUNS])
def test_evaluate_opens_the_run(name, run_command):
    rows = read_result_rows(name).values()
    correct_count = sum((row["answer"] or "").lower() in row["answers"] for row in rows)
    scores = json.loads(run_command("evaluate", ROOT / "runs" / name, "--metric", "rouge_l", "--json"))
    assert correct_count
    assert scores["accuracy"] == pytest.approx(100 * correct_count / len(rows))


@pytest.mark.parametrize(("kind", "base"), [("revise", "smolvlm"), ("vqatd", "swatches/detr")])
def test_touched_base_opens_with_a_warning_if_its_content_was_never_seen(kind, base, caplog):
    (ROOT / base / "model.safetensors").touch()
    assert models.find(str(ROOT / "models" / kind)).trained
    assert "Cannot verify the base" in caplog.text


@pytest.mark.parametrize(("kind", "base"), [("revise", "smolvlm"), ("vqatd", "swatches/detr")])
def test_base_is_verified_by_content_after_the_first_load(kind, base, caplog):
    model_directory = str(ROOT / "models" / kind)
    models.find(model_directory)
    (ROOT / base / "model.safetensors").touch()
    models.find(model_directory)
    assert not caplog.text
    (ROOT / base / "model.safetensors").write_bytes(b"other weights")
    with pytest.raises(UserError, match="is not the one"):
        models.find(model_directory)


@pytest.mark.parametrize("kind", TRAINING_INPUTS)
def test_finished_training_has_nothing_to_redo(kind, run_command):
    assert "Nothing to do" in run_command(*build_train_arguments(kind, ROOT / "models" / kind))


@pytest.mark.slow
@pytest.mark.usefixtures("ray")
@pytest.mark.parametrize("kind", TRAINING_INPUTS)
def test_killed_training_resumes_to_the_weights_of_an_unbroken_run(kind, run_command, monkeypatch):
    output_directory = ROOT / "checkpoints" / kind
    [progress_file] = output_directory.rglob("progress.json")
    stored_step = json.loads(progress_file.read_text())["step"]
    reported_steps = []
    monkeypatch.setattr(Bar, "advance", lambda _bar, _name, done, *_: reported_steps.append(done))
    # 0.2.0's training ignored --seed, so a checkpoint that began with it must resume with it.
    arguments = [*build_train_arguments(kind, output_directory), "--seed", 5]
    run_command(*arguments, "--workers", 1)
    assert min(reported_steps) > stored_step
    assert_same_weights(output_directory, load_file(ROOT / "models" / kind / "trained.safetensors"))
    assert "Nothing to do" in run_command(*arguments)
