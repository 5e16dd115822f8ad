import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from revise_vqatd import UserError
from revise_vqatd.data import storage
from revise_vqatd.data.inputs import read_input
from revise_vqatd.data.locations import read_image
from revise_vqatd.data.runs import Run
from revise_vqatd.data.source import Source
from revise_vqatd.pipelines.mine import Mining, mine
from revise_vqatd.pipelines.self_training import SelfTraining, self_train
from tests.support.command import run as run_command
from tests.support.files import COLOURS, THINGS, encode, picture, questions, read_lines, results, write_lines, write_run

REASONS = [*(f"it has a {thing}" for thing in THINGS[6:]), *["It has spots."] * 5, "it is in the picture"]
PICTURES = [encode(picture(number)) for number in range(len(REASONS))]


@pytest.fixture
def run(tmp_path, bucket):
    """On S3, about pictures that sit inside a Parquet file."""
    pq.write_table(pa.table({"image": PICTURES, "question": ["Which?"] * len(PICTURES)}), tmp_path / "rows.parquet")
    rows = read_input(Source(str(tmp_path / "rows.parquet"))).to_pylist()
    write_run(f"{bucket}/run", [{**row, "explanation": reason} for row, reason in zip(rows, REASONS, strict=True)], 5)
    return f"{bucket}/run"


def test_kept_rows_keep_their_pictures_and_the_rest_are_counted_by_reason(run, tmp_path):
    counts = mine(Mining(run, output := str(tmp_path / "mined.jsonl")))
    assert counts == {
        "rows": 12,
        "kept": 9,
        "dropped": {"explanation is too common": 2, "explanation restates the question or answer": 1},
    }
    rows = read_input(Source(output)).to_pylist()
    assert [read_image(row["image"]) for row in rows] == PICTURES[:9]
    assert [row["explanations"] for row in rows] == [[reason] for reason in REASONS[:9]]
    assert mine(Mining(run, output, shots=4))["kept"] == len(read_lines(output)) == 4


def test_a_picture_that_no_longer_opens_is_an_error_and_nothing_is_written(run, tmp_path):
    (tmp_path / "rows.parquet").unlink()
    with pytest.raises(UserError, match=r"cannot mine 11 rows, such as row .*: missing image"):
        mine(Mining(run, str(tmp_path / "mined.jsonl")))
    assert not (tmp_path / "mined.jsonl").exists()


def test_reordered_images_are_dropped_if_few_and_refused_if_most(run, tmp_path):
    table, mining = pq.read_table(tmp_path / "rows.parquet"), Mining(run, str(tmp_path / "mined.jsonl"))
    pq.write_table(table.take([1, 0, *range(2, 12)]), tmp_path / "rows.parquet")
    assert mine(mining)["dropped"]["image is missing or has changed"] == 2
    assert [read_image(row["image"]) for row in read_lines(mining.output)] == PICTURES[2:9]
    pq.write_table(table.take(list(reversed(range(12)))), tmp_path / "rows.parquet")
    with pytest.raises(UserError, match=r"changed image: .*row=0"):
        mine(mining)


def test_a_large_run_is_mined_on_ray_to_the_same_rows(ray, run, tmp_path, monkeypatch):
    expected_counts = mine(Mining(run, str(tmp_path / "local.jsonl")))
    monkeypatch.setattr("revise_vqatd.pipelines.mine.MAX_LOCAL_ROWS", 0)
    assert mine(Mining(run, str(tmp_path / "ray.jsonl"))) == expected_counts
    assert read_lines(tmp_path / "ray.jsonl") == read_lines(tmp_path / "local.jsonl")


@pytest.mark.parametrize("command", ["mine", "evaluate", "report", "status"])
def test_a_command_on_a_small_run_does_not_import_ray(tmp_path, command):
    write_run(
        str(tmp_path / "run"), [{"id": "0", "question": "Which?", "answers": ["dog"], "explanation": "it barks"}], 1
    )
    options = ["--output", tmp_path / "mined.jsonl"] if command == "mine" else []
    imports = run_command(command, tmp_path / "run", *options, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "pyarrow" in modules
    assert "ray" not in modules


def test_someones_labels_are_never_overwritten(run, tmp_path):
    with pytest.raises(UserError, match="mine did not write it"):
        mine(Mining(run, write_lines(tmp_path / "labels.jsonl", [{"question": "Mine?"}])))


@pytest.mark.slow
def test_self_training_with_the_control_compares_on_other_pictures_and_resumes(ray, smolvlm, tmp_path):
    rows = [{**row, "choices": COLOURS} for row in questions(tmp_path, 120)]
    output = tmp_path / "model"
    job = SelfTraining(Source(write_lines(tmp_path / "rows.jsonl", rows)), str(output), smolvlm, shots=3, control=True)
    outcome = self_train(job)
    mined, searched = read_lines(output / "training/mined.jsonl"), results(output / "training/annotated")
    assert len(mined) == outcome["training"]["rows"] > 0
    for row in (searched[kept["id"]] for kept in mined):
        assert row["steps"][0]["answer"] != row["answers"][0] == row["answer"]
    held_out = {row["image"] for row in results(output / "training/after").values()}
    assert len(held_out) == 6
    assert held_out.isdisjoint(row["image"] for row in searched.values())
    assert outcome["verdict"].startswith("On 12 validation rows")
    files = storage.list_files(Run(str(output / "training/after")).results)
    assert self_train(job) == outcome
    assert storage.list_files(Run(str(output / "training/after")).results) == files
