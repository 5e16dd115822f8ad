"""What a run keeps and redoes when its input is edited, moved or copied, and when its job is killed.

Most tests call `annotate` with its Ray Data stage replaced by a function of the prompt and image, so that hundreds of
reruns take seconds and a kill can hit any write. The last one runs the same operations on Ray, with real kills.
"""

import itertools
import os
import random
import shutil
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import revise_vqatd
from revise_vqatd import RowError, UserError
from revise_vqatd.data import storage
from revise_vqatd.data.images import decode
from revise_vqatd.data.inputs import read_input
from revise_vqatd.data.locations import read_image
from revise_vqatd.data.rows import digest
from revise_vqatd.data.run_status import get_status
from revise_vqatd.data.runs import IMAGE_DIGEST, RESULT, Run
from revise_vqatd.data.source import Source
from revise_vqatd.pipelines import annotate as pipeline
from revise_vqatd.pipelines.annotate import Annotation, annotate
from revise_vqatd.pipelines.mine import Mining, mine
from tests.support.command import start, wait_until
from tests.support.files import encode, picture, read_lines, results, write_lines


class SimulatedKill(BaseException):
    pass


def compute_answer(content, question):
    return f"{digest(content)} {question}"


class InProcessExecutor:
    """Stands in for the Ray Data stage. After `writes_until_kill` storage operations, every further one raises."""

    def __init__(self, monkeypatch):
        self.answered, self.writes_until_kill, self.block_numbers = [], None, itertools.count()
        monkeypatch.setattr(pipeline, "_complete", self.complete)
        monkeypatch.setattr(pipeline, "connect", lambda _: nullcontext())
        for name in ("write_bytes", "delete"):
            monkeypatch.setattr(storage, name, self.make_killable(getattr(storage, name)))

    def make_killable(self, operation):
        def call(uri, *arguments):
            if self.writes_until_kill is not None and "heartbeat" not in uri:
                self.writes_until_kill -= 1
                if self.writes_until_kill < 0:
                    raise SimulatedKill
            return operation(uri, *arguments)

        return call

    def complete(self, _job, run, rows, _model, run_settings, *_):
        for batch in rows.to_batches(2):
            block, name = pa.table(batch), f"{next(self.block_numbers):04}"
            outputs = pa.Table.from_pylist(
                [*map(self.answer, block.to_pylist())], pa.schema([*RESULT, (IMAGE_DIGEST, pa.string())])
            )
            for field in outputs.schema:
                block = block.append_column(field, outputs[field.name])
            storage.write_bytes(marker := f"{run.checkpoints}/{name}.pending.parquet", b"")
            run.write_block(f"{name}.parquet", block)
            storage.delete(marker)
        return {"settings": asdict(run_settings), "hardware": "test", "questions_per_s": 1.0}

    def answer(self, row):
        self.answered.append(row)
        content = None
        try:
            decode(content := read_image(row["image"]))
        except RowError as error:
            return {"error": str(error), IMAGE_DIGEST: content and digest(content)}
        answer = compute_answer(content, row["question"])
        result = {"answer": answer, "explanation": f"it has spots {answer[::-1]}", "steps": [{"answer": answer}]}
        return {**result, "confidence": 1.0, "stopped": "confident", IMAGE_DIGEST: digest(content)}


@pytest.fixture
def executor(monkeypatch):
    return InProcessExecutor(monkeypatch)


class EditableInput:
    """A table in a directory that can be edited, moved and copied. Every image has distinct content."""

    def __init__(self, root, *, has_ids, is_embedded=False, row_count=4):
        self.root, self.has_ids, self.is_embedded = Path(root), has_ids, is_embedded
        self.serial = itertools.count()
        self.directory = self.root / f"input-{next(self.serial)}"
        (self.directory / "images").mkdir(parents=True)
        self.rows, self.contents = [], {}
        for _ in range(row_count):
            self.add_row()

    def add_row(self):
        number = next(self.serial)
        row = {"image": f"images/{number}.png", "question": "What?"}
        self.rows.append(row | {"id": str(number)} if self.has_ids else row)
        self.replace_image(-1)

    def replace_image(self, index, *, is_broken=False):
        number, name = next(self.serial), self.rows[index]["image"]
        self.contents[name] = b"broken %d" % number if is_broken else encode(picture(number))
        (self.directory / name).write_bytes(self.contents[name])
        os.utime(self.directory / name, (number, number))

    def relocate(self, *, is_copy):
        target = self.root / f"input-{next(self.serial)}"
        if is_copy:
            shutil.copytree(self.directory, target, copy_function=shutil.copyfile)
        else:
            self.directory.rename(target)
        self.directory = target

    def save(self):
        if not self.is_embedded:
            return Source(write_lines(self.directory / "rows.jsonl", self.rows))
        rows = [row | {"image": self.contents[row["image"]]} for row in self.rows]
        names = dict.fromkeys(name for row in rows for name in row)
        pq.write_table(
            pa.table({name: [row.get(name) for row in rows] for name in names}), self.directory / "t.parquet"
        )
        return Source(str(self.directory / "t.parquet"))


def read_stored(output):
    """Each file by itself, since files may differ in schema after a kill."""
    return [row for _, table in Run(output).tables() for row in table.to_pylist()]


EDITS = ["gold", "column", "question", "image", "break", "add", "remove", "sort", "move", "copy"]


def apply_random_edit(data, generator):
    edit, index, number = generator.choice(EDITS), generator.randrange(3), next(data.serial)
    changes = {
        "gold": {"answers": [str(number)]},
        "column": {f"note{index}": number},
        "question": {"question": f"{number}?"},
    }
    data.rows[index] |= changes.get(edit, {})
    if edit in ("image", "break"):
        data.replace_image(index, is_broken=edit == "break")
    elif edit in ("add", "remove"):
        data.add_row()
        del data.rows[index : index + (edit == "remove")]
    elif edit == "sort":
        data.rows.reverse()
    elif edit in ("move", "copy"):
        data.relocate(is_copy=edit == "copy")


def rerun_and_check(job, data, executor, *, writes_until_kill=None, hides_images=False):
    """Runs `job`, and checks what must hold after any attempt, complete or not."""
    Run(job.output).roll_back()
    before, images = read_stored(job.output), data.directory / "images"
    executor.answered, executor.writes_until_kill = [], writes_until_kill
    if hides_images:
        images.rename(images.with_name("hidden"))
    try:
        with suppress(SimulatedKill):
            annotate(job)
    except UserError as error:
        assert ("new rows are missing" in str(error) and hides_images) or (
            "pass --redo-changed" in str(error) and not job.redo_changed
        )
    finally:
        executor.writes_until_kill = None
        if hides_images:
            images.with_name("hidden").rename(images)
    after = read_stored(job.output)
    assert len({row["id"] for row in after}) == len(after), "an id is stored twice"
    assert sum(not row["error"] for row in after) >= sum(not row["error"] for row in before)
    current = {compute_answer(data.contents[row["image"]], row["question"]) for row in data.rows}
    valid = current & {row["answer"] for row in before}
    assert valid <= {row["answer"] for row in after}, "a valid result was lost"
    if not hides_images:
        redone = {compute_answer(read_image(row["image"]), row["question"]) for row in executor.answered}
        assert not redone & valid, "a valid result was made again"
    status = get_status(Run(job.output))
    assert (status.rows, status.errors) == (len(after), sum(bool(row["error"]) for row in after))


@pytest.mark.parametrize("seed", range(60))
def test_no_sequence_of_edits_moves_kills_and_reruns_loses_doubles_or_redoes_a_result(
    smolvlm, executor, tmp_path, seed
):
    generator = random.Random(seed)
    data = EditableInput(tmp_path, has_ids=seed % 2 == 0, is_embedded=seed % 3 == 0)
    job = Annotation(data.save(), str(tmp_path / "run"), smolvlm)
    rerun_and_check(job, data, executor)
    for _ in range(8):
        for _ in range(generator.randrange(4)):
            apply_random_edit(data, generator)
        options = {name: generator.random() < 0.6 for name in ("redo_changed", "retry_errors")}
        options |= generator.choice([{}, {}, {}, {"estimate": True, "sample": 2}, {"sample": 2}, {"limit": 3}])
        rerun_and_check(
            replace(job, source=data.save(), **options),
            data,
            executor,
            writes_until_kill=generator.choice([None, generator.randrange(12)]),
            hides_images=generator.random() < 0.2,
        )
    rerun_and_check(replace(job, source=data.save(), redo_changed=True), data, executor)
    stored = results(job.output)
    for row in read_input(data.save()).to_pylist():
        result, content = stored[row["id"]], read_image(row["image"])
        if not content.startswith(b"broken"):
            assert result["answer"] == compute_answer(content, row["question"])
            assert all(result[name] == value for name, value in row.items() if not name.startswith("_"))


@pytest.fixture
def finished(smolvlm, executor, tmp_path):
    """A finished run of one question about a directory of six images."""
    data = EditableInput(tmp_path, has_ids=False, row_count=6)
    job = Annotation(Source(str(data.directory), ("What?",)), str(tmp_path / "run"), smolvlm)
    annotate(job)
    return data, job


@pytest.mark.parametrize("is_copy", [False, True])
def test_a_moved_or_copied_directory_keeps_its_results_at_the_new_location(finished, is_copy):
    data, job = finished
    data.relocate(is_copy=is_copy)
    outcome = annotate(replace(job, source=Source(str(data.directory), ("What?",))))
    assert (outcome.added, outcome.record["counts"]["rows"], outcome.record["rows_not_in_input"]) == (0, 6, 0)
    assert all(row["image"].startswith(f"{data.directory}/") for row in results(job.output).values())


def test_a_renamed_file_is_recognized_and_a_deleted_one_is_kept_and_counted(finished):
    data, job = finished
    (data.directory / data.rows[0]["image"]).rename(data.directory / "renamed.png")
    (data.directory / data.rows[1]["image"]).unlink()
    outcome = annotate(job)
    assert (outcome.added, outcome.record["counts"]["rows"], outcome.record["rows_not_in_input"]) == (0, 6, 1)


def test_another_directory_with_the_same_file_names_is_added(finished, tmp_path):
    data, job = finished
    data.relocate(is_copy=True)
    for index in range(6):
        data.replace_image(index)
    outcome = annotate(replace(job, source=Source(str(data.directory), ("What?",))))
    assert (outcome.added, outcome.record["counts"]["rows"], outcome.record["rows_not_in_input"]) == (6, 12, 6)


def test_a_fraction_of_a_moved_input_is_refused(finished):
    data, job = finished
    data.relocate(is_copy=False)
    with pytest.raises(UserError, match="the input has moved"):
        annotate(replace(job, source=Source(str(data.directory), ("What?",), fraction=0.5)))


def test_rows_that_gain_ids_or_question_names_keep_their_results(smolvlm, executor, tmp_path):
    data = EditableInput(tmp_path, has_ids=False)
    job = Annotation(data.save(), str(tmp_path / "run"), smolvlm)
    annotate(job)
    data.rows = [row | {"id": f"row-{index}"} for index, row in enumerate(data.rows)]
    assert annotate(replace(job, source=data.save())).added == 0
    assert sorted(results(job.output)) == [row["id"] for row in data.rows]


def test_a_duplicate_image_in_another_input_shares_the_result_and_does_not_take_it(finished):
    data, job = finished
    original_images = {row["image"] for row in results(job.output).values()}
    data.relocate(is_copy=True)
    for index in range(1, 6):
        data.replace_image(index)
    outcome = annotate(replace(job, source=Source(str(data.directory), ("What?",))))
    assert (outcome.added, outcome.record["counts"]["rows"]) == (5, 12)
    assert original_images < {row["image"] for row in results(job.output).values()}


def test_a_table_that_moved_without_its_images_is_refused(smolvlm, executor, tmp_path):
    job = Annotation((data := EditableInput(tmp_path, has_ids=False)).save(), str(tmp_path / "run"), smolvlm)
    annotate(job)
    with pytest.raises(UserError, match="the images of all 4 new rows are missing"):
        annotate(replace(job, source=Source(write_lines(tmp_path / "rows.jsonl", data.rows))))


def test_a_limit_does_not_make_an_unfinished_run_look_finished(finished):
    job = replace(finished[1], output=f"{finished[1].output}-pilot")
    assert annotate(replace(job, sample=4)).record["counts"]["remaining"] == 2
    counts = annotate(replace(job, limit=1)).record["counts"]
    assert counts["rows"] + counts["remaining"] == 6


@pytest.mark.parametrize(
    ("first", "second", "expected"), [(None, 3, 3), (None, ["a"], ["a"]), (["a"], "b", "b"), ("a", ["b"], '["b"]')]
)
def test_a_carried_column_may_change_type(smolvlm, executor, tmp_path, first, second, expected):
    data = EditableInput(tmp_path, has_ids=True)
    for value in (first, second):
        data.rows = [row | {"note": value} for row in data.rows]
        annotate(Annotation(data.save(), str(tmp_path / "run"), smolvlm))
    assert [row["note"] for row in results(tmp_path / "run").values()] == [expected] * 4


def test_missing_images_change_nothing_even_with_redo_changed(smolvlm, executor, tmp_path):
    data = EditableInput(tmp_path, has_ids=True, row_count=60)
    job = Annotation(data.save(), str(tmp_path / "run"), smolvlm, redo_changed=True)
    annotate(job)
    files = storage.list_files(Run(job.output).results)
    (data.directory / "images").rename(data.directory / "renamed")
    outcome = annotate(job)
    assert (outcome.added, outcome.record["rows_with_missing_image"], outcome.failure) == (0, 60, None)
    assert storage.list_files(Run(job.output).results) == files


def test_a_question_and_a_column_of_another_type_can_be_added(smolvlm, executor, tmp_path):
    data = EditableInput(tmp_path, has_ids=True)
    data.rows[0]["grade"] = 3
    job = Annotation(data.save(), str(tmp_path / "run"), smolvlm)
    annotate(job)
    data.rows[0]["grade"] = "third"
    assert annotate(replace(job, source=replace(data.save(), questions=("Where?",)))).added == 4
    stored = results(job.output)
    assert [row["question_name"] for row in stored.values()].count("Where?") == 4
    assert stored[data.rows[0]["id"]]["grade"] == "third"


def test_annotate_updates_the_locations_in_a_resorted_table_so_that_mine_pairs_them_again(smolvlm, executor, tmp_path):
    data = EditableInput(tmp_path, has_ids=False, is_embedded=True)
    job = Annotation(data.save(), str(tmp_path / "run"), smolvlm)
    annotate(job)
    data.rows.reverse()
    data.save()
    mining = Mining(job.output, str(tmp_path / "mined.jsonl"))
    with pytest.raises(UserError, match="changed image"):
        mine(mining)
    assert annotate(job).added == 0
    assert mine(mining)["kept"] == 4
    for row in read_lines(mining.output):
        assert row["answers"] == [compute_answer(read_image(row["image"]), "What?")]


@pytest.mark.slow
def test_edits_moves_and_real_kills_on_ray_end_in_the_results_of_the_final_input(smolvlm, tmp_path):
    generator, data = random.Random(0), EditableInput(tmp_path, has_ids=False, row_count=450)
    run = Run(str(tmp_path / "run"))

    def start_job():
        options = ["--model", smolvlm, "--max-steps", "1", "--precision", "fp32", "--redo-changed"]
        return start("annotate", data.save().path, "--output", run.folder, *options)

    def wait_for_job():
        stderr = (driver := start_job()).communicate(timeout=600)[1]
        assert driver.returncode == 0, stderr

    wait_for_job()
    for index in generator.sample(range(450), 400):
        data.replace_image(index)
    driver = start_job()
    wait_until(lambda: storage.list_files(run.replacements, hidden=False))
    driver.kill()
    driver.communicate()
    assert len(results(run.folder)) == 450
    wait_for_job()
    data.relocate(is_copy=True)
    data.rows[0]["answers"] = ["corrected"]
    wait_for_job()
    stored = {row["image"]: row for row in results(run.folder).values()}
    assert len(stored) == 450
    assert stored[str(data.directory / data.rows[0]["image"])]["answers"] == ["corrected"]
    with revise_vqatd.load(smolvlm, max_steps=1, precision="fp32") as model:
        locations = generator.sample(sorted(stored), 40)
        expected = model.explain_batch((location, "What?") for location in locations)
    assert [stored[location]["explanation"] for location in locations] == [result.explanation for result in expected]
