"""Sidecars and metadata tables that are malformed, repeat an image, or are outside the input."""

import pytest

from revise_vqatd.errors import UserError
from tests.support.files import encode, picture

IMAGES = dict.fromkeys(("0.png", "1.png", "2.png"), encode(picture(0)))
ASK = {"questions": ("What?",)}
MALFORMED = [
    ("0.json", b""),
    ("0.txt", b"caf\xe9"),
    ("0.json", b'{"a": 1}\n{"a": 2}\n'),
    ("0.json", b'{"id": {"a": 1}}'),
    ("0.json", b'{"choices": {"a": {}}, "hint": {}}'),
    ("metadata.csv", b"file_name,caption\n0.png,caf\xe9\n"),
    ("metadata.parquet", b"PAR1"),
]


def list_identities(rows):
    return [(row["id"], row["image"], row["_version"]) for row in rows]


@pytest.mark.parametrize(("name", "content"), MALFORMED)
@pytest.mark.parametrize("options", [ASK, {}])
def test_a_malformed_companion_is_skipped_with_a_warning(read_files, caplog, name, content, options):
    expected = list_identities(read_files(IMAGES, **options))
    rows = read_files({name: content, "0.cls": "cat", "2.json": '{"owner": "me"}'}, **options)
    assert list_identities(rows) == expected
    assert (rows[0]["cls"], rows[-1]["owner"]) == ("cat", "me")
    [warning] = caplog.messages
    assert name in warning


def test_malformed_companions_are_counted_once(read_files, caplog):
    read_files(IMAGES | {"0.json": '{"id": {}}', "0.txt": b"\xe9", "1.json": ""}, **ASK)
    [warning] = caplog.messages
    assert "3 sidecar or metadata files" in warning


@pytest.mark.parametrize(
    "files",
    [
        {"0.json": "", "1.json": '{"question": "Who?"}'},
        {"0.json": '{"question": "Who?", "id": {"a": 1}}'},
        {"0.question.txt": b"Caf\xe9?"},
        {"metadata.csv": b"file_name,question\n0.png,Caf\xe9?\n"},
    ],
)
def test_a_malformed_companion_is_refused_if_its_questions_are_required(read_files, files):
    with pytest.raises(UserError, match=next(iter(files))):
        read_files(IMAGES | files)
    assert [row["question"] for row in read_files({}, **ASK) if row["question"] != "Who?"] == ["What?"] * 3


def test_a_malformed_sidecar_is_refused_if_a_column_maps_it(read_files):
    with pytest.raises(UserError, match=r"0\.txt.*--encoding"):
        read_files(IMAGES | {"0.txt": b"caf\xe9", "1.txt": "tea"}, columns={"hint": "txt"}, **ASK)


def test_repeated_metadata_rows_are_merged(read_files):
    expected = list_identities(read_files(IMAGES, **ASK))
    metadata = "id,file_name,caption,owner,answers\n1,1.png,a,me,x\n2,0.png,b,you,y\n3,1.png,c,me,z"
    rows = read_files({"metadata.csv": metadata}, **ASK)
    assert list_identities(rows) == expected
    assert [(row["input_id"], row["caption"], row["owner"], row["answers"]) for row in rows] == [
        (["2"], ["b"], "you", ["y"]),
        (["1", "3"], ["a", "c"], "me", ["x", "z"]),
        (None, None, None, None),
    ]


def test_repeated_metadata_rows_keep_values_of_different_types(read_files):
    metadata = [{"file_name": "0.png", "label": label} for label in (1, "a")]
    assert read_files(IMAGES | {"metadata.jsonl": metadata}, **ASK)[0]["label"] == '[1, "a"]'


@pytest.mark.parametrize("path", ["*.png", "0.png"])
@pytest.mark.parametrize(
    ("name", "content"),
    [("0.json", '{"question": "Who?"}'), ("0.question", "Who?"), ("metadata.csv", "file_name,question\n0.png,Who?")],
)
def test_questions_outside_the_input_are_named(read_files, caplog, path, name, content):
    read_files(IMAGES | {name: content, "1.json": '{"caption": "a question"}'}, path, **ASK)
    read_files({}, "1.png" if name.startswith("0") else "*")
    assert "not reading the questions" not in caplog.text
    read_files({}, path)
    assert name in caplog.messages[-1]
