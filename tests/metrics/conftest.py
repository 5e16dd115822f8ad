import json

import pytest


@pytest.fixture
def rows():
    """Four rows, of which the first and third are right."""
    return [
        {
            "id": "1",
            "answer": "Baseball",
            "answers": ["baseball"] * 10,
            "explanation": "A man is swinging his bat at the ball.",
            "explanations": ["the man is swinging a bat", "There's a batter (in red) at home plate, isn't there?"],
        },
        {
            "id": "2",
            "answer": "dog",
            "answers": ["cat"],
            "explanation": "The animal is lying on a couch, as in answer a.",
            "explanations": ["A small animal lies on the sofa.", "It has whiskers and pointed ears"],
        },
        {
            "id": "3",
            "answer": "thirty",
            "choices": ["ten", "thirty"],
            "answers": ["thirty"],
            "explanation": "The cake says 30.",
            "explanations": ["The cake says 30.", "The number is written in icing on a café's cake"],
        },
        {
            "id": "4",
            "answer": "summer",
            "answers": ["winter"],
            "explanation": "people are outside in the well-lit snow",
            "explanations": ["people are outside in the snow, wearing coats"],
        },
    ]


@pytest.fixture
def no_java(monkeypatch, tmp_path):
    """A PATH that holds only `tmp_path`."""
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture
def write_rows(tmp_path):
    def write(rows, name="results.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / name)

    return write
