import gzip

import pytest

from revise_vqatd.errors import UserError
from tests.support.tables import create_workbook

EXPECTED = ["Who is player #7?", "Où?"]
FILES = {
    "lines.yaml": "# A comment\nWho is player #7?\n",
    "list.yaml": "- 'Who is player #7?'  # A comment\n- Où?  # or where?",
    "lines.txt": "# A comment\n\nWho is player #7?\nOù?".encode("utf-16"),
    "lines.txt.gz": gzip.compress("\n".join(EXPECTED).encode()),
    "table.txt": "name\tquestion\na\tWho is player #7?\nb\tOù?",
    "table.xlsx": create_workbook(rows=[["Question"], *([text] for text in EXPECTED)]),
}


@pytest.fixture
def read_questions(read_files):
    def read(name, content):
        rows = read_files({"t.csv": "image\na.png", name: content}, "t.csv", questions_file=name)
        return [row["question"] for row in rows]

    return read


@pytest.mark.parametrize("name", FILES)
def test_text_is_kept(read_questions, name):
    assert read_questions(name, FILES[name]) == (EXPECTED[:1] if name == "lines.yaml" else EXPECTED)


def test_plain_lines_in_yaml_are_separate_questions(read_questions):
    assert read_questions("q.yaml", "Where?\nWho is player #7?") == ["Where?", "Who is player #7?"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("q.yaml", "a: A?\nb: B?\na: C?", "line 3: the key 'a' is repeated"),
        ("q.yaml", "question: A?\nquestion: B?", "line 2: the key 'question' is repeated"),
        ("q.yaml", "a: A?\nb: Who is player #7?", "line 2: YAML drops '#7"),
        ("q.yaml", "- What is the # on the shirt?", "line 1: YAML drops"),
        ("q.yaml", "question: Which?\nchoices:\n- gate #1\n- gate #2", "line 3: YAML drops"),
        ("q.txt", "A?\n# of people", "line 2"),
        ("q.json", '{"a": "A?", "a": "B?"}', "the key 'a' is repeated"),
        ("q.jsonl", '{"question": "A?", "Question": "B?"}', "line 1: one field is given twice"),
    ],
)
def test_text_that_would_be_lost_is_refused(read_questions, name, content, cause):
    with pytest.raises(UserError, match=cause):
        read_questions(name, content)
