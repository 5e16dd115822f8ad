"""Tables as people and other tools save them."""

import base64
import datetime
import gzip
import json

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from revise_vqatd.data import carried
from revise_vqatd.data.locations import read_image
from revise_vqatd.errors import UserError
from tests.support.files import encode, picture
from tests.support.tables import create_parquet, create_workbook

IMAGES = [encode(picture(number)) for number in range(2)]
QUESTIONS = ["Où est-il ?", "What’s this?"]
PATHS = ["0.png", "1.png"]
BASE64 = [base64.b64encode(content).decode() for content in IMAGES]


def create_tables(cells):
    """By file name: the content, and the --encoding that it needs."""
    rows = [["image", "question"], *map(list, zip(cells, QUESTIONS, strict=True))]
    records = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    text = "".join("\t".join(row) + "\r\n" for row in rows)
    lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    return {
        "t.txt": (text.encode(), None),
        "utf16.txt": (text.encode("utf-16"), None),
        "bom.csv": (text.encode("utf-8-sig"), "cp1252"),
        "windows.csv": (text.encode("cp1252"), "cp1252"),
        "t.tsv.gz": (gzip.compress(text.encode()), None),
        "t.jsonl.gz": (gzip.compress(lines.encode()), None),
        "utf16.jsonl": (lines.encode("utf-16"), None),
        "windows.jsonl": (lines.encode("cp1252"), "cp1252"),
        "t.json": (json.dumps(records).encode(), None),
        "t.xlsx": (create_workbook(notes=[["Read me"]], rows=[["A title"], [], *rows]), None),
    }


@pytest.mark.parametrize("cells", [PATHS, BASE64, [repr([path]) for path in PATHS]], ids=["path", "base64", "list"])
@pytest.mark.parametrize("name", create_tables(PATHS))
def test_every_text_format_gives_the_same_rows(read_files, name, cells):
    content, encoding = create_tables(cells)[name]
    rows = read_files({name: content, **dict(zip(PATHS, IMAGES, strict=True))}, name, encoding=encoding)
    assert [row["question"] for row in rows] == QUESTIONS
    assert [read_image(row["image"]) for row in rows] == IMAGES
    assert [row["_size"] for row in rows] == list(map(len, IMAGES))


def test_a_list_of_one_embedded_image(read_files):
    content = create_parquet(images=[[{"bytes": image, "path": None}] for image in IMAGES], question=QUESTIONS)
    records = [{"image": BASE64[0], "question": "A?"}, {"Images": [BASE64[1]], "question": "B?"}]
    for name, table in {"t.parquet": content, "t.jsonl": records}.items():
        assert [read_image(row["image"]) for row in read_files({name: table}, name)] == IMAGES


def test_workbook_cells_are_read_as_they_are_shown(read_files, caplog):
    cells = [(7, "000"), "What?", (0.5, "0%"), 3.0, (datetime.date(2024, 2, 1), "yyyy-mm-dd")]
    workbook = create_workbook(rows=[["id", "question", "answers", "count", "day"], cells], notes=[["x"]])
    [row] = read_files({"t.xlsx": workbook})
    assert (row["id"], row["answers"], row["count"], row["day"]) == ("007", ["50%"], "3", "2024-02-01")
    assert "not 'notes'" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", "question\nOù?".encode("cp1252"), "line 2: not UTF-8.*--encoding"),
        ("t.csv.gz", gzip.compress(b"question\nA?")[:-6], "not a complete gzip"),
        ("t.tar.gz", b"", "gunzip"),
        ("t.xlsx", b"question", "not a readable xlsx"),
        ("t.xlsx", create_workbook(a=[["question"], ["A?"]], b=[["question"], ["B?"]]), "several sheets"),
        ("t.jsonl", '{"question": "A?", "question": "B?"}', "line 1: the key 'question' is repeated"),
        ("t.json", '{"1": {"question": "A?"}, "1": {"question": "B?"}}', "the key '1' is repeated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_name(read_files, name, content, cause):
    with pytest.raises(UserError, match=cause):
        read_files({name: content}, name)


@pytest.mark.parametrize("encoding", ["latin-99", "base64"])
def test_an_unknown_encoding_is_refused(read_files, encoding):
    with pytest.raises(UserError, match="--encoding"):
        read_files({}, encoding=encoding)


def test_hive_partitions_are_columns(read_files, tmp_path):
    table = pa.table({"image": PATHS, "question": QUESTIONS, "shop": ["007", None]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["question", "shop"])
    assert {(row["question"], row["shop"]) for row in read_files({})} == {(QUESTIONS[0], "007"), (QUESTIONS[1], None)}


def test_a_pandas_index_is_a_column(read_files, tmp_path):
    frame = pandas.DataFrame({"question": QUESTIONS}, index=pandas.RangeIndex(10, 12, name="id"))
    frame.to_parquet(tmp_path / "t.parquet", row_group_size=1)
    assert [row["id"] for row in read_files({})] == ["10", "11"]


def test_a_class_label_used_as_gold_has_its_name(read_files, tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"question": QUESTIONS, "label": [1, -1]}, metadata=metadata), tmp_path / "t.parquet")
    assert [row["answers"] for row in read_files({}, columns={"answers": "label"})] == [["dog"], None]


def test_a_wide_column_is_repeated_in_bounded_arrays(read_files, monkeypatch):
    monkeypatch.setattr(carried, "MAX_ARRAY_BYTES", 10_000)
    monkeypatch.setattr(carried, "BLOCK_BYTES", 2_000)
    table = pa.table({"text": [str(number) * 500 for number in range(10)]})
    repeated = carried.take_rows(table, np.repeat(np.arange(10), 5))
    assert max(chunk.nbytes for chunk in repeated["text"].chunks) < 3_000
    records = [{"image": f"{number}.png", "text": str(number) * 500} for number in range(10)]
    rows = read_files({"t.jsonl": records}, questions=tuple("ABCDE"))
    assert [row["text"] for row in rows] == repeated["text"].to_pylist()


@given(st.lists(st.integers(0, 8)))
def test_taking_rows_in_blocks_equals_take(indices):
    table = pa.table({"text": pa.chunked_array([["a", None, "ccc"], [], ["d" * 40] * 2, list("wxyz")], pa.string())})
    indices = np.array(indices, np.int64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(carried, "MAX_ARRAY_BYTES", 0)
        patch.setattr(carried, "BLOCK_BYTES", 60)
        assert carried.take_rows(table, indices) == table.take(indices)


@pytest.mark.parametrize("name", ["_error", "_first", "_pixels", "_original"])
def test_a_column_named_like_a_transient_column_is_renamed(read_files, name):
    [row] = read_files({"t.jsonl": [{"question": "A?", name: "kept"}]})
    assert (row[f"input_{name}"], name in row) == ("kept", False)


@pytest.mark.parametrize(
    ("value", "data_type"),
    [
        ("a", pa.string_view()),
        (b"a", pa.binary_view()),
        (["a"], pa.large_list(pa.string_view())),
        (["a"], pa.list_(pa.string_view(), 1)),
        ({"a": ["b"]}, pa.struct({"a": pa.list_(pa.string_view())})),
        ([("a", "b")], pa.map_(pa.string_view(), pa.string_view())),
    ],
    ids=str,
)
def test_view_types_are_carried(read_files, value, data_type):
    content = create_parquet(image=["a.png"], extra=pa.array([value], data_type))
    rows = read_files({"t.parquet": content}, questions=("A?", "B?"))
    assert [row["extra"] for row in rows] == [value] * 2
