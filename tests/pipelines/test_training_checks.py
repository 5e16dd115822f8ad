"""What `train` checks before it starts Ray: the images, the recipe, and that a resumed training is the same one."""

import json
import shutil
from dataclasses import replace

import pytest

from revise_vqatd import UserError
from revise_vqatd.cli.display import Bar
from revise_vqatd.cli.main import app
from revise_vqatd.data.inputs import read_input
from revise_vqatd.data.rows import digest
from revise_vqatd.data.source import Source
from revise_vqatd.pipelines.progress import Progress
from revise_vqatd.pipelines.training import lessons
from revise_vqatd.pipelines.training.image_check import check_images
from revise_vqatd.pipelines.training.job import Training, train
from revise_vqatd.pipelines.training.recipe import Recipe
from tests.support.files import encode, picture, questions, read_lines, write_lines


class ChecksPassed(Exception):
    pass


class StopBeforeRay(Progress):
    def stage(self, name):
        if name == "Starting Ray":
            raise ChecksPassed


def assert_accepted(job):
    with pytest.raises(ChecksPassed):
        train(job, StopBeforeRay())


def assert_refused(job, message):
    with pytest.raises(UserError, match=message):
        train(job, StopBeforeRay())


@pytest.fixture
def job(smolvlm, tmp_path):
    """Its rows have derived ids, which depend on the images' paths."""
    rows = [row | {"id": None} for row in questions(tmp_path / "data", 8)]
    base = shutil.copytree(smolvlm, tmp_path / "base")
    return Training(Source(write_lines(tmp_path / "data/rows.jsonl", rows)), str(tmp_path / "model"), str(base))


@pytest.fixture
def started_job(job, tmp_path):
    assert_accepted(job)
    (tmp_path / "model/training/progress.json").write_text("{}")
    return job


def test_broken_images_are_counted_before_training_and_their_rows_can_be_removed(job, tmp_path):
    (tmp_path / "data/1.png").write_bytes(encode(picture(0, (400, 400)), "JPEG")[:2000])
    (tmp_path / "data/2.png").unlink()
    assert_refused(job, r"cannot train on 4 rows .* such as row .*\.png\): (broken|missing) image")
    write_lines(job.source.path, [row for row in read_lines(job.source.path) if row["image"] in ("0.png", "3.png")])
    assert_accepted(job)


def test_a_broken_validation_image_is_found_before_training(job, tmp_path):
    validation = Source(write_lines(tmp_path / "rows.jsonl", questions(tmp_path, 1)))
    (tmp_path / "0.png").write_text("text")
    assert_refused(replace(job, validation=validation), r"row q000000 .*: not an image")


def test_a_mined_row_whose_image_has_changed_is_refused(job, tmp_path):
    rows = read_lines(job.source.path)
    rows[0] |= {"id": "mined", "image_digest": digest((tmp_path / "data/0.png").read_bytes())}
    rows[1] |= {"image_digest": "the user's own checksum"}
    write_lines(job.source.path, rows)
    assert_accepted(job)
    picture(99).save(tmp_path / "data/0.png")
    assert_refused(job, r"row mined .*: changed image")


def test_copied_data_and_a_copied_model_resume(started_job, tmp_path):
    for name in ("data", "base"):
        shutil.copytree(tmp_path / name, tmp_path / f"{name}-copy", copy_function=shutil.copyfile)
        shutil.rmtree(tmp_path / name)
    source = Source(str(tmp_path / "data-copy/rows.jsonl"))
    assert_accepted(replace(started_job, source=source, model=str(tmp_path / "base-copy")))


def test_resuming_with_other_rows_names_the_difference(started_job, tmp_path):
    path = started_job.source.path
    rows = read_lines(path)
    write_lines(path, rows[1:])
    assert_refused(started_job, "has 7 rows to learn from, expected 8")
    write_lines(path, [rows[0] | {"explanations": ["corrected"]}, *rows[1:]])
    assert_refused(started_job, "explanations differ")
    write_lines(path, rows)
    picture(99).save(tmp_path / "data/0.png")
    assert_refused(started_job, "images differ in content")


def test_resuming_with_another_seed_or_replaced_weights_is_refused(started_job, tmp_path):
    assert_refused(replace(started_job, seed=3), "seed 0, not 3")
    (tmp_path / "base/model.safetensors").write_bytes(b"other weights")
    assert_refused(started_job, "changed in content")


def test_a_training_that_stored_nothing_restarts_with_the_given_seed(job, tmp_path):
    assert_accepted(job)
    assert_accepted(replace(job, recipe=Recipe(seed=7), seed=3))
    assert json.loads((tmp_path / "model/training/job.json").read_text())["recipe"]["seed"] == 3


def test_the_command_passes_on_seed_and_encoding(job, tmp_path, monkeypatch):
    table = tmp_path / "data/rows.csv"
    table.write_text("image,question,answers,explanations\n0.png,Which?,café,it is one\n", encoding="cp1252")
    monkeypatch.setattr(Bar, "stage", StopBeforeRay.stage)
    options = ["--output", job.output, "--model", job.model, "--seed", "3", "--encoding", "cp1252"]
    with pytest.raises(ChecksPassed):
        app(["train", "revise", str(table), *options], standalone_mode=False)
    assert json.loads((tmp_path / "model/training/job.json").read_text())["recipe"]["seed"] == 3


def test_second_looks_is_refused_for_a_model_without_crops(job, blip2):
    assert_refused(replace(job, model=blip2, recipe=Recipe(second_looks=0.5)), "second_looks does not apply")
    assert_accepted(replace(job, model=blip2))


def test_crops_depend_on_the_row_and_the_seed_and_not_on_the_file_name(tmp_path):
    rows = []
    for index in range(40):
        (tmp_path / str(index)).mkdir()
        picture(index).save(tmp_path / f"{index}/image.png")
        rows.append({"image": f"{index}/image.png", "question": "Which?", "answers": ["a"], "explanations": ["b"]})
    path = write_lines(tmp_path / "rows.jsonl", rows)
    table = check_images(lessons.from_input(read_input(Source(path)), path), path)

    def draw_crops(seed):
        return [tuple(lessons.boxes(row, 0.5)[1:]) for row in lessons.assign_row_keys(table, seed).to_pylist()]

    assert 10 < sum(map(bool, draw_crops(0))) < 30
    assert len(set(draw_crops(0))) > 5
    assert draw_crops(0) == draw_crops(0) != draw_crops(1)
