"""A row never loses its image silently."""

import pytest

from revise_vqatd.data.locations import read_image
from revise_vqatd.errors import UserError
from tests.support.files import encode, picture
from tests.support.tables import create_parquet, create_workbook

IMAGE = encode(picture(0))
QUESTION = {"question": "What?"}


@pytest.mark.parametrize("column", ["image_id", "imageId", "name", "url", "file_name", "img"])
@pytest.mark.parametrize(("directory", "options"), [("", {}), ("photos/", {"images": "photos"})])
def test_a_column_of_ids_is_resolved(read_files, tmp_path, column, directory, options):
    [row] = read_files({"t.jsonl": [{column: 7, **QUESTION}], f"{directory}7.png": IMAGE}, "t.jsonl", **options)
    assert (row["image"], row["_size"], row[column]) == (str(tmp_path / f"{directory}7.png"), len(IMAGE), 7)


@pytest.mark.parametrize("name", ["7.JPG", "000000000007.jpg", "COCO_val2014_000000000007.jpg"])
def test_a_name_without_extension_is_completed(read_files, tmp_path, name):
    files = {"t.csv": "key,question\n7,What?\n8,Who?", name: IMAGE, "cat_8.jpg": IMAGE}
    found, missing = read_files(files, "t.csv", columns={"image": "key"})
    assert (found["image"], missing["_version"]) == (str(tmp_path / name), "missing")


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"imageId": "9"}], "no `image` column.*image=imageId.*--images"),
        ([{"url": "https://example.com/9"}], "image=url"),
        ([{"asset": "https://example.com/9.jpg?w=2"}], "image=asset"),
        ([{"sku": "a"}], "image=sku"),
        ([{"id": "9.jpg"}], "image=id"),
        ([{"name": "a", "image_id": "b.png"}], "no `image` column"),
        ([{"image": "b"}], "could be .*b.jpg or .*b.png"),
        ([{"image": "a.png"}, {"image": " "}], "line 2: `image` is blank"),
        ([{"image": "a.png"}, {"image_id": 9}], "no `image` whose `image_id` is 9"),
        ([{"image": "a.png", "source": "a.png"}, {"image": None, "source": "9.png"}], "`source` is '9.png'"),
        ([{"images": ["a.png", "b.png"]}], "`images` holds 2 images"),
    ],
)
def test_an_uncertain_image_is_refused(read_files, rows, cause):
    files = {"t.jsonl": [row | QUESTION for row in rows], "a.png": IMAGE, "b.png": IMAGE, "b.jpg": IMAGE}
    with pytest.raises(UserError, match=cause):
        read_files(files, "t.jsonl")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "image,question\n,What?"),
        ("t.xlsx", create_workbook(rows=[["image", "question"], [None, "What?"]])),
        ("t.parquet", create_parquet(image=[""], question=["What?"])),
    ],
    ids=["csv", "xlsx", "parquet"],
)
def test_a_blank_cell_is_refused(read_files, name, content):
    with pytest.raises(UserError, match=r"`image` is blank.*write none"):
        read_files({name: content}, name)


def test_text_only_rows_are_explicit(read_files):
    cells = [{"image": "a.png"}, {"image": None}, {}, {"images": []}, {"image": "None"}]
    rows = read_files({"t.jsonl": [{"id": n, "name": "x", **QUESTION, **cell} for n, cell in enumerate(cells)]})
    assert [row["image"] is None for row in rows] == [False, True, True, True, True]
    [row] = read_files({"t.csv": "name,question\nx,What?"}, "t.csv", columns={"image": ""})
    assert row["image"] is None


def test_a_row_with_neither_image_nor_question_is_refused(read_files):
    with pytest.raises(UserError, match="neither an image nor a question"):
        read_files({"t.jsonl": [{"image": "a.png"}, {"image": None}]}, questions=("What?",))


def test_records_may_spell_a_column_differently(read_files):
    records = [
        {"image": "a.png", "question": "A?", "hint": "x"},
        {"Image": "a.png", "QUESTION": "B?", "Hint ": "y"},
        {"images": ["a.png"], "Question": "C?", "hint": "z"},
    ]
    rows = read_files({"t.jsonl": records, "a.png": IMAGE}, "t.jsonl")
    assert [(row["question"], row["hint"]) for row in rows] == [("A?", "x"), ("B?", "y"), ("C?", "z")]
    assert {read_image(row["image"]) for row in rows} == {IMAGE}
    assert not [name for name in rows[0] if name.startswith("input_")]


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ("filename,question\nb.png,B?", "b.csv has no `image` column.*image=filename"),
        ("question\nB?", "b.csv has no `image` column, but .*a.csv"),
        ("image,prompt\nb.png,B?", "b.csv has no `question` column, but .*a.csv"),
    ],
)
def test_one_table_of_several_may_not_lack_a_column(read_files, other, cause):
    with pytest.raises(UserError, match=cause):
        read_files({"a.csv": "image,question\na.png,A?", "b.csv": other})


@pytest.mark.parametrize(
    ("path", "options", "cause"),
    [
        ("text.jsonl", {"images": "photos"}, "--images .* has no effect"),
        ("absolute.jsonl", {"images": "photos"}, "--images .* has no effect"),
        ("photos", {"images": "photos"}, "--images .* has no effect"),
        ("photos", {"columns": {"image": "file"}}, "--column image=file has no effect"),
        ("photos", {"columns": {"hint": "note"}}, "no column 'note'"),
        ("photos", {"split": "train"}, "--split train"),
        ("null.jsonl", {"questions": ("Who?",)}, "--question .* no row"),
    ],
)
def test_an_option_without_effect_is_refused(read_files, path, options, cause):
    files = {"text.jsonl": [QUESTION], "photos/a.png": IMAGE}
    files |= {"absolute.jsonl": [{"image": "/a.png", **QUESTION}], "null.jsonl": [{"image": None, **QUESTION}]}
    with pytest.raises(UserError, match=cause):
        read_files(files, path, **options)


@pytest.mark.parametrize(
    ("name", "canonical_name"), [("answer", "answers"), ("Explanation", "explanations"), ("options", "choices")]
)
def test_a_column_that_is_only_carried_is_named(read_files, caplog, name, canonical_name):
    read_files({"t.jsonl": [{name: "x", **QUESTION}]})
    assert f"`{name}` is only copied" in caplog.text
    assert f"--column {canonical_name}=" in caplog.text
