"""Which files of a directory or shard are read, and the columns that lie beside images."""

import gzip
import json
from pathlib import Path

import pytest

from revise_vqatd.data.locations import read_image
from revise_vqatd.errors import UserError
from tests.support.files import encode, picture, write_run
from tests.support.tables import create_parquet, create_tar

IMAGE = encode(picture(0))
IMAGES = {"a.png": IMAGE, "b.png": IMAGE}
ASK = {"questions": ("What?",)}


def list_pairs(rows):
    return [(Path(row["image"]).name, row["question"]) for row in rows]


@pytest.mark.parametrize(
    ("train", "test", "neither"),
    [
        (["train/bus/1", "train/bus/test_drive"], ["test/bus/2", "test/train/3"], ["unlabeled/test_4"]),
        (["training/test_1"], ["Testing/train/2"], []),
        (["train2014/test_1"], ["test2014/train/2"], []),
        (["dev_data/train/1"], ["dev_data/test/2"], []),
        (["train_test_split/train/1"], ["train_test_split/test/2"], []),
        (["all/train_1"], ["all/test-2"], ["all/test_train", "all/contest"]),
    ],
)
def test_a_file_is_in_one_split(read_files, tmp_path, train, test, neither):
    files = {f"{name}.png": IMAGE for name in train + test + neither}
    for split, expected in (("train", train), ("test", test)):
        actual = [row["image"] for row in read_files(files, split=split, **ASK)]
        assert actual == [str(tmp_path / f"{name}.png") for name in expected]


def test_a_file_whose_split_is_unclear_is_named(read_files, caplog):
    assert len(read_files({"train/1.png": IMAGE, "extra/train/2.png": IMAGE}, split="train", **ASK)) == 1
    assert "extra/train/2.png" in caplog.text


def test_metadata_of_another_split_is_not_read(read_files):
    files = {"train/a.png": IMAGE, "test/a.png": IMAGE, "test/metadata.csv": "file_name,question\na.png,A?\nx.png,X?"}
    assert list_pairs(read_files(files, split="train", **ASK)) == [("a.png", "What?")]
    assert list_pairs(read_files({}, split="test")) == [("a.png", "A?"), ("x.png", "X?")]


def test_a_split_column_also_applies_to_a_file_named_after_the_split(read_files):
    [row] = read_files({"train.csv": "question,Split\nA?,train\nB?,dev"}, split="train")
    assert row["question"] == "A?"


@pytest.mark.parametrize(
    "sidecars",
    [
        {"0.question": "What?", "0.answers": "cat"},
        {"0.question.txt": "What?\n", "0.answers.json": '["cat"]'},
        {"0.json.gz": gzip.compress(b'{"question": "What?"}'), "0.answers.cls": "cat"},
        {"0.png.json": '{"question": "What?", "answers": ["cat"]}'},
    ],
)
@pytest.mark.parametrize("in_shard", [True, False])
def test_sidecars_supply_columns(read_files, sidecars, in_shard):
    files = {"0.png": IMAGE, **sidecars}
    [row] = read_files({"0.tar": create_tar(files)} if in_shard else files)
    assert (row["question"], row["answers"], read_image(row["image"])) == ("What?", ["cat"], IMAGE)


def test_no_member_of_a_shard_is_dropped_silently(read_files, caplog):
    members = {"0.png": IMAGE, "0.npy": b"\x93NUMPY\0", "0.note": "fine", "1.json": "{}"}
    [row] = read_files({"0.tar": create_tar(members)}, **ASK)
    assert (row["note"], read_image(row["npy"])) == ("fine", members["0.npy"])
    assert "1.json" in caplog.text


def test_questions_in_an_unnamed_sidecar_are_refused(read_files):
    with pytest.raises(UserError, match="question=txt"):
        read_files({"a.png": IMAGE, "a.txt": "What?"})
    assert list_pairs(read_files({}, columns={"question": "txt"})) == [("a.png", "What?")]


@pytest.mark.parametrize(
    "metadata",
    [
        {"metadata.csv": "file_name,question\nb.png,B?\na.png,A?\na.png,C?"},
        {
            "metadata.jsonl": [
                {"file_name": f"{n}.png", "question": q} for n, q in zip("baa", ["B?", "A?", "C?"], strict=True)
            ]
        },
        {"metadata.parquet": create_parquet(file_name=["b.png", "a.png", "a.png"], question=["B?", "A?", "C?"])},
    ],
    ids=["csv", "jsonl", "parquet"],
)
def test_imagefolder_metadata_supplies_questions(read_files, caplog, metadata):
    files = {f"{split}/{name}": content for split in ("train", "test") for name, content in (IMAGES | metadata).items()}
    rows = read_files(files | {"train/c.png": IMAGE}, split="train")
    assert list_pairs(rows) == [("a.png", "A?"), ("a.png", "C?"), ("b.png", "B?")]
    assert "no question, such as" in caplog.text
    assert ("c.png", "What?") in list_pairs(read_files({}, split="train", **ASK))


def test_a_question_about_a_missing_image_stays_a_row(read_files):
    rows = read_files(IMAGES | {"metadata.csv": "file_name,question\nx.png,X?\ny.png,Y?\na.png,A?"})
    assert [row["_version"] == "missing" for row in rows] == [False, True, True]


def test_metadata_without_questions_changes_no_id(read_files):
    expected = [(row["id"], row["_version"]) for row in read_files(IMAGES | {"c.png": IMAGE}, **ASK)]
    rows = read_files({"metadata.csv": "id,file_name,caption\n7,b.png,a cat", "c.txt": "a dog"}, **ASK)
    assert [(row["id"], row["_version"]) for row in rows] == expected
    assert [(row["caption"], row["txt"]) for row in rows] == [(None, None), ("a cat", None), (None, "a dog")]


def test_a_skipped_table_is_named(read_files, caplog):
    read_files(IMAGES | {"labels.csv": "x", "more.xlsx": "x", "metadata.csv": "owner\nme"}, **ASK)
    assert all(name in caplog.text for name in ("labels.csv", "more.xlsx", "metadata.csv"))


def test_compressed_tables_are_read_unless_they_are_copies(read_files):
    files = {"a.csv": "question\nA?", "a.csv.gz": gzip.compress(b"question\nA?")}
    rows = read_files(files | {"b.csv.gz": gzip.compress(b"question\nB?")})
    assert [row["question"] for row in rows] == ["A?", "B?"]


@pytest.mark.parametrize("path", ["", "**/*.parquet"])
def test_an_output_inside_the_input_is_not_read(read_files, tmp_path, path):
    write_run(str(tmp_path / "run"), [{"id": "r", "question": "Run?"}], 1)
    output = create_parquet(question=["Output?"])
    files = {"new/state/.lock": "", "new/state/manifest/0.parquet": output}
    files |= {"model/training/job.json": "{}", "model/training/0.parquet": output}
    files |= {"mine/run.json": json.dumps({"format": "x"}), "mine/results/0.parquet": create_parquet(question=["A?"])}
    assert [row["question"] for row in read_files(files, path)] == ["A?"]
    assert [row["question"] for row in read_files({}, "ru*/results/*.parquet")] == ["Run?"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.parquet", create_parquet(question=["A?"])),
        ("t.jsonl", [{"question": "A?"}]),
        ("t.json", '[{"question": "A?"}]'),
    ],
    ids=["parquet", "jsonl", "json"],
)
def test_a_run_in_the_input_directory_itself_is_not_read(read_files, tmp_path, name, content):
    write_run(str(tmp_path), [{"id": "r", "question": "Run?"}], 1)
    outputs = {"state/manifest/0.parquet": create_parquet(question=["State?"]), "report.html": "<p>"}
    outputs |= {"mined.jsonl": [{"question": "Mined?", "mined": True}]}
    assert [row["question"] for row in read_files(outputs)] == ["Run?"]
    assert [row["question"] for row in read_files({name: content})] == ["A?"]
    assert [row["question"] for row in read_files({}, "results")] == ["Run?"]
    assert [row["question"] for row in read_files({}, "mined.jsonl")] == ["Mined?"]
