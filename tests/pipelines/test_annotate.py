import json
import shutil
import threading
from dataclasses import replace

import psutil
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import revise_vqatd
from revise_vqatd import Question, UserError
from revise_vqatd.data import storage
from revise_vqatd.data.runs import Run
from revise_vqatd.data.source import Source
from revise_vqatd.pipelines.annotate import Annotation, annotate
from revise_vqatd.pipelines.progress import Progress
from revise_vqatd.records import Placement, Settings
from tests.support.command import family, wait_until
from tests.support.files import encode, picture, questions, results, write_lines

pytestmark = pytest.mark.usefixtures("ray")


@pytest.fixture(scope="module")
def finished(ray, smolvlm, tmp_path_factory):
    """Ten good pictures with two questions each, half a JPEG, an empty file and a question that is too long."""
    folder = tmp_path_factory.mktemp("finished")
    rows = questions(folder, 20)
    (folder / "half.jpg").write_bytes(encode(picture(0, (400, 400)), "JPEG")[:3000])
    (folder / "empty.jpg").touch()
    rows += [{"id": name, "image": f"{name}.jpg", "question": "What?"} for name in ("half", "empty")]
    rows.append({"id": "long", "image": "0.png", "question": "Why? " * 1000})
    job = Annotation(Source(write_lines(folder / "rows.jsonl", rows)), str(folder / "run"), smolvlm)
    annotate(job)
    return job, folder, rows


def test_results_equal_those_of_the_python_api_which_sees_no_gold(finished):
    job, folder, rows = finished
    stored = results(job.output)
    with revise_vqatd.load(job.model) as model:
        for row in rows[:20]:
            result, found = model.explain_batch([(folder / row["image"], Question.from_row(row))])[0], stored[row["id"]]
            assert (found["answer"], found["explanation"]) == (result.answer, result.explanation)
            assert (len(found["steps"]), found["stopped"]) == (len(result.steps), result.stopped)
            assert (found["image"], found["answers"]) == (str(folder / row["image"]), row["answers"])


def test_a_bad_row_gets_a_named_error_and_costs_no_other(finished):
    job, folder, _ = finished
    errors = {key: row["error"].partition(":")[0] for key, row in results(job.output).items() if row["error"]}
    assert errors == {"half": "broken image", "empty": "empty image", "long": "question too long"}
    record = json.loads((folder / "run/run.json").read_text())
    assert (record["format"], record["counts"]) == (2, {"rows": 23, "errors": 3, "remaining": 0})
    assert record["questions_per_s"] > 0


def test_a_job_leaves_no_actor_of_ours_on_the_cluster(finished):
    assert wait_until(lambda: not family(psutil.Process(), "ray::Tally"), seconds=20)


def test_a_finished_run_is_left_alone(finished):
    job, folder, _ = finished
    before = storage.list_files(folder / "run")
    assert annotate(job).added == 0
    assert storage.list_files(folder / "run") == before


def test_other_settings_or_another_model_are_refused(finished, blip2):
    job, *_ = finished
    with pytest.raises(UserError, match="made with beams 1, not 2"):
        annotate(replace(job, settings=Settings(beams=2)))
    with pytest.raises(UserError, match="made with model"):
        annotate(replace(job, model=blip2))


def test_added_mended_changed_and_half_written_rows_are_done_once(finished, tmp_path):
    job, folder, rows = finished
    run = Run(shutil.copytree(job.output, tmp_path / "run"))
    picture(1).save(folder / "mended.jpg")
    rows = [{**row, "image": "mended.jpg"} if row["id"] == "half" else row for row in rows]
    rows += [{"id": "new", "image": "1.png", "question": "Who?"}]
    rows[0] = {**rows[0], "question": "Changed?"}
    job = replace(job, source=Source(write_lines(folder / "later.jsonl", rows)), output=run.folder, retry_errors=True)
    with pytest.raises(UserError, match="have changed, such as id q000000"):
        annotate(job)
    # A writer that was killed between writing its file and committing it.
    storage.write_bytes(f"{run.results}/late.parquet", storage.read_bytes(run.files()[0]))
    storage.write_bytes(f"{run.checkpoints}/late.pending.parquet", b"")
    assert annotate(replace(job, redo_changed=True)).added == 5
    stored = results(run.folder)
    assert (len(stored), stored["half"]["error"], stored["q000000"]["question"]) == (24, None, "Changed?")


def test_a_pilot_on_s3_goes_on_into_the_whole_run_through_an_outage(s3_server, bucket, blip2):
    class Outage(Progress):
        timer = threading.Timer(6, lambda: setattr(s3_server, "down", False))

        def advance(self, *_):
            if self.timer.ident is None:
                s3_server.down = True
                self.timer.start()

    for number in range(40):
        storage.write_bytes(f"{bucket}/photos/{number}.png", encode(picture(number)))
    storage.copy_tree(blip2, f"{bucket}/model")
    job = Annotation(Source(f"{bucket}/photos", ("Who?", "Where?")), f"{bucket}/run", f"{bucket}/model")
    pilot = annotate(replace(job, estimate=True, sample=10))
    assert (pilot.added, pilot.forecast(price=2)["rows"]) == (10, 70)
    assert annotate(job, Outage()).added == 70
    Outage.timer.join()
    finished = Run(job.output).finished()
    assert len(set(finished["id"].to_pylist())) == len(finished) == finished["error"].null_count == 80


def test_with_no_question_the_model_asks_its_own(smolvlm, tmp_path):
    picture(0).save(tmp_path / "photo.png")
    annotate(Annotation(Source(str(tmp_path / "photo.png")), str(tmp_path / "run"), smolvlm))
    asked = {row["question"] for row in results(tmp_path / "run").values() if not row["error"]}
    assert len(asked) == 3
    assert all(question.endswith("?") for question in asked)


def test_a_hopeless_input_is_refused_before_the_model_loads(smolvlm, tmp_path):
    path = write_lines(tmp_path / "rows.jsonl", [{"image": f"{n}.jpg", "question": "Who?"} for n in range(500)])
    with pytest.raises(UserError, match="50 of 50 rows tried failed, such as: missing image"):
        annotate(Annotation(Source(path), str(tmp_path / "run"), smolvlm))


def test_more_workers_than_cores_are_refused(finished, tmp_path):
    with pytest.raises(UserError, match="999 workers need a CPU each"):
        annotate(replace(finished[0], output=str(tmp_path), placement=Placement(workers=999)))


def test_a_given_answer_column_is_only_carried_and_rows_without_an_image_are_counted(smolvlm, tmp_path):
    picture(0).save(tmp_path / "0.png")
    row = {"image": "0.png", "question": "What color?"}
    rows = [{**row, "id": "plain"}, {**row, "id": "given", "given_answer": "zebra"}, {"id": "text", "question": "Why?"}]
    outcome = annotate(Annotation(Source(write_lines(tmp_path / "rows.jsonl", rows)), str(tmp_path / "run"), smolvlm))
    stored = results(tmp_path / "run")
    assert stored["given"]["given_answer"] == "zebra"
    for name in ("answer", "explanation", "confidence"):
        assert stored["given"][name] == stored["plain"][name]
    assert outcome.record["rows_without_image"] == 1


def test_a_copied_model_directory_is_the_same_model(finished, tmp_path):
    job, *_ = finished
    copy = shutil.copytree(job.model, tmp_path / "model", copy_function=shutil.copyfile)
    assert annotate(replace(job, model=str(copy))).added == 0


def test_explain_dataset_takes_arrays_keeps_a_users_columns_and_leaves_room_for_other_stages(ray, smolvlm, tmp_path):
    for number in range(4):
        picture(number, (40 + number, 40)).save(tmp_path / f"{number}.png")
    dataset = ray.data.read_images(str(tmp_path), include_paths=True)
    dataset = dataset.map(lambda row: {**row, "Question": "How many?", "choices": [1, 2, 3], "answer": "mine"})
    rows = revise_vqatd.explain_dataset(dataset, smolvlm, max_steps=1).map(lambda row: row).take_all()
    assert [row["input_answer"] for row in rows] == ["mine"] * 4
    with revise_vqatd.load(smolvlm, max_steps=1) as model:
        for row in rows:
            expected = model.explain(row["path"], "How many?", ["1", "2", "3"])
            assert (row["answer"], row["explanation"]) == (expected.answer, expected.explanation)


def test_explain_dataset_refuses_rows_with_no_image_column(ray):
    from revise_vqatd.pipelines.explain_dataset import rename_columns

    with pytest.raises(UserError, match="no `image` column; its columns are path, question"):
        rename_columns(pa.table({"path": ["a.png"], "question": ["Why?"]}))


@given(
    st.lists(st.tuples(st.integers(1, 12), st.integers(0, 40 << 20)), min_size=1), st.integers(1, 4), st.integers(1, 9)
)
def test_blocks_cover_every_row_once_within_their_limits(specs, max_images, max_rows):
    from revise_vqatd.pipelines.manifest import MAX_BLOCK_BYTES, cut

    images = [index for index, (row_count, _) in enumerate(specs) for _ in range(row_count)]
    spans = cut(images, [specs[index][1] for index in images], max_images, max_rows)
    blocks = [images[start : start + length] for start, length in spans]
    assert [image for block in blocks for image in block] == images
    for block in blocks:
        assert 0 < len(block) <= max_rows
        assert len(set(block)) <= max_images
        assert len(set(block)) == 1 or sum(specs[index][1] for index in set(block)) <= MAX_BLOCK_BYTES
    for index, (row_count, _) in enumerate(specs):
        assert row_count > max_rows or sum(index in block for block in blocks) == 1
