import base64
import json

import pytest

from revise_vqatd.data.locations import read_image
from revise_vqatd.errors import UserError
from tests.support.files import encode, picture
from tests.support.tables import create_parquet, create_tar

IMAGE = encode(picture(0))
DATA_URI = f"data:image/png;base64,{base64.b64encode(IMAGE).decode()}"


def create_llava(*texts):
    return [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(texts)]


def create_messages(image_part):
    question = {"role": "user", "content": [image_part, {"type": "text", "text": "What?"}]}
    return [question, {"role": "assistant", "content": [{"type": "text", "text": "a|b"}]}]


LLAVA = create_llava("<image>\nWhat?", "a|b")
FILES = {
    "llava.json": json.dumps([{"image": "a.png", "conversations": LLAVA}]),
    "sharegpt.jsonl": [{"images": ["a.png"], "Conversation": LLAVA}],
    "openai.jsonl": [{"messages": create_messages({"type": "image_url", "image_url": {"url": DATA_URI}})}],
    "qwen.jsonl": [{"messages": create_messages({"type": "image", "image": "a.png"})}],
    "qwen-vl.jsonl": [{"conversations": create_llava("Picture 1: <img>a.png</img>\nWhat?", "a|b")}],
    "trl.parquet": create_parquet(images=[[{"bytes": IMAGE}]], messages=[create_messages({"type": "image"})]),
    "cauldron.parquet": create_parquet(images=[[IMAGE]], texts=[[{"user": "What?", "assistant": "a|b"}]]),
    "serialized.tsv": f"image\tconversations\na.png\t{json.dumps(LLAVA)}",
    "shard.tar": create_tar({"0.png": IMAGE, "0.json": json.dumps({"conversations": LLAVA})}),
}


@pytest.mark.parametrize("name", FILES)
def test_a_conversation_gives_its_question_and_gold(read_files, name):
    [row] = read_files({name: FILES[name], "a.png": IMAGE}, name)
    assert (row["question"], row["answers"], read_image(row["image"])) == ("What?", ["a|b"], IMAGE)


def test_each_turn_is_a_row(read_files):
    system = {"from": "system", "value": "Be brief."}
    records = [
        {"id": "a", "image": "a.png", "shop": 1, "chat": [system, *create_llava("A? <image>", "x", "B?")]},
        {"id": "b", "shop": 2, "chat": create_llava("C?", "z")},
    ]
    rows = read_files({"t.jsonl": records}, columns={"question": "chat"})
    assert [(row["id"], row["question"], row["answers"], row["shop"], row["system_prompt"]) for row in rows] == [
        ("a/turn-1", "A?", ["x"], 1, "Be brief."),
        ("a/turn-2", "B?", None, 1, "Be brief."),
        ("b", "C?", ["z"], 2, None),
    ]


def test_a_question_column_takes_precedence(read_files):
    [row] = read_files({"t.jsonl": [{"question": "Who?", "conversations": LLAVA}]})
    assert (row["question"], row["conversations"]) == ("Who?", LLAVA)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"conversations": LLAVA}, "image placeholder"),
        ({"image": "b.png", "messages": create_messages({"type": "image", "image": "a.png"})}, "not the one in"),
        ({"messages": create_messages({"type": "video", "video": "a.mp4"})}, "neither text nor an image"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "role 'tool'"),
        ({"image": "a.png", "conversations": ["Describe it.", "A cat."]}, "question=conversations"),
        ({"image": "a.png", "qa": [{"question": "Describe it."}]}, "question=qa"),
    ],
)
def test_what_would_be_dropped_is_refused(read_files, record, cause):
    with pytest.raises(UserError, match=cause):
        read_files({"t.jsonl": [record]})


@pytest.mark.parametrize(("name", "value"), [("conversations", create_llava("B?")), ("prompt", "Describe it")])
def test_a_question_in_another_column_is_refused(read_files, name, value):
    with pytest.raises(UserError, match=f"no `question` whose `{name}`"):
        read_files({"t.jsonl": [{"question": "A?"}, {name: value}]})


def test_a_blank_question_beside_a_shared_column_stays_a_row(read_files):
    rows = read_files({"t.csv": "question,instruction\nA?,Be brief\n,Be brief"})
    assert [row["question"] for row in rows] == ["A?", ""]
