import csv
import gzip
import io
import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from revise_vqatd import cells
from revise_vqatd.data import storage
from revise_vqatd.data.inputs import read_input, sample
from revise_vqatd.data.locations import Location, read_image
from revise_vqatd.data.source import Source
from revise_vqatd.errors import UserError
from tests.support.files import encode, picture, write_lines
from tests.support.tables import create_parquet, create_tar

PICTURES = [encode(picture(number)) for number in range(3)]
QUESTIONS = ["What is it?", 'Is it "red", or blue?', "Où est-il ?"]


@pytest.fixture(params=["disk", "s3"])
def home(request, tmp_path):
    folder = request.getfixturevalue("bucket") if request.param == "s3" else str(tmp_path)
    for number, content in enumerate(PICTURES):
        storage.write_bytes(f"{folder}/photos/{number}.png", content)
    return folder


def read(path, **options):
    return read_input(Source(str(path), **options)).to_pylist()


def shard(numbers):
    members = {}
    for number in numbers:
        members |= {f"{number}.png": PICTURES[number], f"{number}.json": json.dumps({"question": QUESTIONS[number]})}
    return create_tar(members)


def spreadsheet(header, delimiter=",", above=""):
    writer = csv.writer(file := io.StringIO(), delimiter=delimiter)
    writer.writerows([header, *zip(PATHS, QUESTIONS, strict=True), ["", ""]])
    return (above + file.getvalue()).encode()


PATHS = [f"photos/{number}.png" for number in range(3)]
LINES = "".join(json.dumps({"image": p, "question": q}) + "\r\n\n" for p, q in zip(PATHS, QUESTIONS, strict=True))
TABLES = {
    "rows.jsonl": LINES.encode("utf-8-sig"),
    "rows.csv": spreadsheet(["image", "question"]),
    "excel.CSV": spreadsheet(["Image", " QUESTION"], ";", above="\ufeffOur photos;\r\n;\r\n"),
    "paths.parquet": create_parquet(image=PATHS, question=QUESTIONS),
    "bytes.parquet": create_parquet(image=PICTURES, question=QUESTIONS),
    "hub.parquet": create_parquet(
        image=[{"bytes": content, "path": "x.png"} for content in PICTURES], question=QUESTIONS
    ),
    "shard.tar": shard(range(3)),
}


@pytest.mark.parametrize("name", TABLES)
def test_every_format_gives_the_same_questions_and_pictures(home, name):
    storage.write_bytes(f"{home}/{name}", TABLES[name])
    rows = read(f"{home}/{name}")
    assert [row["question"] for row in rows] == QUESTIONS
    assert [read_image(row["image"]) for row in rows] == PICTURES
    assert [(row["_size"], row["_derived_id"]) for row in rows] == [(len(content), True) for content in PICTURES]


@pytest.mark.parametrize("pattern", ["part-*.tar", "part-{0..1}.tar", "**/*.tar"])
def test_patterns_name_several_shards(home, pattern):
    storage.write_bytes(f"{home}/part-0.tar", shard([0, 1]))
    storage.write_bytes(f"{home}/part-1.tar", shard([2]))
    assert [row["question"] for row in read(f"{home}/{pattern}")] == QUESTIONS


def test_a_folder_is_read_deeply_without_hidden_or_other_files(home):
    for name in ("deep/er/a #1 [é].JPG", ".hidden.png", ".cache/b.png", "notes.txt"):
        storage.write_bytes(f"{home}/photos/{name}", PICTURES[0])
    rows = read(f"{home}/photos", questions=("Who?", "Where?"))
    assert [row["question"] for row in rows] == ["Who?", "Where?"] * 4
    assert read_image(rows[-1]["image"]) == PICTURES[0]


def test_ids_sidecars_and_outputs_are_found_in_every_store(home):
    storage.write_bytes(f"{home}/ids.csv.gz", gzip.compress(b"image_id,question\n1,Who?"))
    assert [read_image(row["image"]) for row in read(f"{home}/ids.csv.gz", images=f"{home}/photos")] == PICTURES[1:2]
    for name, content in {"2.question.txt": b"Who?", "run/state/.lock": b"", "run/state/3.png": PICTURES[0]}.items():
        storage.write_bytes(f"{home}/photos/{name}", content)
    assert [row["question"] for row in read(f"{home}/photos", questions=("What?",))] == ["Who?", *["What?"] * 3]


def test_a_file_of_questions_has_names_and_choices(tmp_path):
    (tmp_path / "a.png").write_bytes(PICTURES[0])
    (tmp_path / "ask.yaml").write_text("indoors: {question: 'Is it indoors?', choices: [yes, no]}\nwhat: What is it?")
    rows = read(tmp_path, questions_file=str(tmp_path / "ask.yaml"))
    assert [(row["question_name"], row["choices"]) for row in rows] == [("indoors", ["yes", "no"]), ("what", None)]


def test_rows_with_the_same_bytes_and_other_questions_keep_their_ids_in_any_order(tmp_path):
    def ids(questions):
        (tmp_path / "t.parquet").write_bytes(create_parquet(image=PICTURES[:1] * 3, question=questions))
        return {row["question"]: row["id"] for row in read(tmp_path / "t.parquet")}

    assert ids(QUESTIONS) == ids(QUESTIONS[::-1])


def test_other_names_are_mapped_and_other_columns_carried(tmp_path):
    path = write_lines(tmp_path / "t.jsonl", [{"file": "a.png", "prompt": "Who?", "shop": 7, "answer": "mine"}])
    [row] = read(path, columns={"image": "file", "question": "prompt"})
    assert (row["image"], row["question"]) == (str(tmp_path / "a.png"), "Who?")
    assert (row["shop"], row["input_answer"]) == (7, "mine")


def test_internal_column_names_are_reserved(tmp_path):
    record = {"id": "a", "question": "Who?", "_size": "large", "_derived_id": "x", "truncated": "no"}
    [row] = read(write_lines(tmp_path / "t.jsonl", [record]))
    assert (row["_size"], row["_derived_id"]) == (0, False)
    assert (row["input__size"], row["input__derived_id"], row["input_truncated"]) == ("large", "x", "no")


def test_derived_ids_do_not_depend_on_the_order_and_an_images_rows_come_together(tmp_path):
    rows = [{"image": f"{number % 2}.png", "question": f"Is it {number}?"} for number in range(4)]
    one, other = read(write_lines(tmp_path / "a.jsonl", rows)), read(write_lines(tmp_path / "b.jsonl", rows[::-1]))
    assert {row["id"]: row["question"] for row in one} == {row["id"]: row["question"] for row in other}
    assert [row["image"][-5] for row in one] == list("0011")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.jsonl", b'{"id": 1, "question": "A?"}\n{"id": "1", "question": "B?"}', "duplicate ids: '1'"),
        ("t.jsonl", b'{"image": "a.png", "prompt": "A?"}', "no `question` column.*question=prompt"),
        ("t.jsonl", b'{"photo": "a.png", "question": "A?"}', "no `image` column.*image=photo"),
        ("t.jsonl", b'{"question": "A?"}\n{"question": ', "line 2: not JSON"),
        ("t.jsonl", b"", "no rows"),
        ("t.csv", b'question,choices\nA?,"yes, no"', "line 2: `choices` must be a list"),
        ("t.csv", b"image,question\na.png,Red, or blue?", "line 2: 3 cells under 2 names"),
        ("t.csv", "question\nOù?".encode("cp1252"), "not UTF-8"),
        ("t.parquet", TABLES["paths.parquet"][:-9], "not a readable Parquet"),
        ("t.tar", TABLES["shard.tar"][:2000], "not a whole"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_table_is_refused_by_name(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read(tmp_path / name)


@given(st.integers(0, 60), st.integers(0, 60), st.integers(0, 9))
def test_a_larger_sample_holds_every_smaller_one(few, more, seed):
    table = pa.table({"id": list(map(str, range(100)))})
    small, large = (set(sample(table, size, seed)["id"].to_pylist()) for size in (few, few + more))
    assert len(small) == few
    assert small <= large


@given(st.lists(st.text(min_size=1), min_size=1), st.sampled_from([json.dumps, repr]))
def test_a_list_survives_being_saved_as_text(items, save):
    assert cells.texts(save(items)) == items


@given(st.text(min_size=1), st.text(min_size=1), st.integers(0, 10**12))
def test_a_location_survives_any_name(file, name, number):
    for place in (Location(f"/{file}", member=name, offset=number), Location(f"/{file}", column=name, row=number)):
        assert Location.parse(str(place)) == place
