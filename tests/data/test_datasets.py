"""Each data set's own layout, on records made up for the purpose."""

import json

import pytest
from PIL import Image

from revise_vqatd.data.images import decode
from revise_vqatd.data.inputs import read_input
from revise_vqatd.data.locations import read_image
from revise_vqatd.data.source import Source
from revise_vqatd.errors import UserError
from tests.support.files import write_lines


def read(folder, files, **options):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return read_input(Source(str(folder), **options)).to_pylist()


def vqax(count):
    record = {"question": "What is it?", "answers": [{"answer": "dog"}] * 10, "explanation": ["it barks"]}
    return {str(number): {**record, "image_id": "1", "image_name": "COCO_val2014_1.jpg"} for number in range(count)}


def test_vqax(tmp_path):
    [row] = read(tmp_path, {"vqaX_val.json": vqax(1), "vqaX_train.json": vqax(2), "val2014/x": ""}, split="val")
    assert row["image"] == str(tmp_path / "val2014/COCO_val2014_1.jpg")
    assert (row["id"], row["answers"], row["explanations"]) == ("0", ["dog"] * 10, ["it barks"])
    with pytest.raises(UserError, match="several splits"):
        read(tmp_path, {})


def test_the_papers_fractions_are_seeded_and_nested(tmp_path):
    files = {"vqaX_train.json": vqax(200)}
    one, three, five = ({row["id"] for row in read(tmp_path, files, fraction=f)} for f in (0.01, 0.03, 0.05))
    assert (len(one), len(three), len(five)) == (2, 6, 10)
    assert one < three < five != {row["id"] for row in read(tmp_path, files, fraction=0.05, seed=1)}


def test_aokvqa(tmp_path):
    record = {"split": "val", "image_id": 7, "question_id": "a", "question": "What?", "choices": ["cat", "dog"]}
    record |= {"correct_choice_idx": 1, "rationales": ["It barks."], "difficult_direct_answer": False}
    [row] = read(tmp_path, {"aokvqa_v1p0_val.json": [record], "val2017/x": ""})
    assert row["image"] == str(tmp_path / "val2017/000000000007.jpg")
    assert (row["choices"], row["answers"], row["explanations"]) == (["cat", "dog"], ["dog"], ["It barks."])


def test_a_gold_index_is_checked_and_added_fields_are_kept(tmp_path):
    record = {"split": "val", "image_id": 7, "question_id": "a", "question": "What?", "choices": ["cat", "dog"]}
    record |= {"difficult_direct_answer": False, "remark": "checked"}
    for index in (1.0, "1"):
        [row] = read(tmp_path, {"aokvqa_v1p0_val.json": [record | {"correct_choice_idx": index}]})
        assert (row["answers"], row["remark"]) == (["dog"], "checked")
    with pytest.raises(UserError, match="`correct_choice_idx` is -1"):
        read(tmp_path, {"aokvqa_v1p0_val.json": [record | {"correct_choice_idx": -1}]})


def test_esnlive(tmp_path):
    table = ",pairID,Flickr30kID,hypothesis,gold_label,explanation\n0,p,1.jpg,A dog naps.,neutral,It may be awake.\n"
    [row] = read(tmp_path, {"esnlive_dev.csv": table}, split="val")
    assert row["question"] == 'Is this true of the image? "A dog naps."'
    assert (row["choices"], row["answers"]) == (["yes", "maybe", "no"], ["maybe"])


def test_scienceqa(tmp_path):
    record = {"question": "Which?", "choices": ["a", "b"], "answer": 0, "hint": "", "lecture": "", "solution": "So."}
    problems = {
        "1": {**record, "image": "image.png", "split": "test", "subject": "natural science", "grade": "grade2"},
        "2": {**record, "image": None, "split": "test"},
        "3": {**record, "image": None, "split": "train"},
    }
    pictured, plain = read(tmp_path, {"problems.json": problems, "images/test/1/image.png": ""}, split="test")
    assert (pictured["image"], pictured["grade"]) == (str(tmp_path / "images/test/1/image.png"), "grade2")
    assert (plain["image"], plain["hint"], plain["answers"], plain["explanations"]) == (None, None, ["a"], ["So."])


def test_vcr_names_people_by_the_colour_of_their_box(tmp_path):
    record = {"annot_id": "val-0", "img_fn": "f.jpg", "objects": ["person", "person"], "answer_label": 1}
    record |= {"question": ["Why", "is", [1], "here", "?"], "answer_choices": [["No", "."], ["To", "eat", "."]]}
    record |= {"rationale_choices": [[[0], "cooks", "."]], "rationale_label": 0}
    write_lines(tmp_path / "val.jsonl", [record])
    boxes = {"width": 100, "height": 100, "boxes": [[5, 5, 30, 30, 1], [50, 50, 90, 90, 1]]}
    [row] = read(tmp_path, {"vcr1images/f.json": boxes})
    Image.new("RGB", (100, 100), "white").save(tmp_path / "vcr1images/f.jpg")
    assert (row["question"], row["answers"]) == ("Why is person2 in red region here?", ["To eat."])
    seen = decode(read_image(row["image"]))
    assert seen.getpixel((70, 50)) == pytest.approx((255, 0, 0), abs=20)
    assert seen.getpixel((20, 5)) == pytest.approx((255, 255, 255), abs=20)
