"""Real Ray Train workers with DeepSpeed, against a bare PyTorch loop."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch

import revise_vqatd
from revise_vqatd import UserError
from revise_vqatd.data import hub, storage
from revise_vqatd.data.source import Source
from revise_vqatd.pipelines.progress import Progress
from revise_vqatd.pipelines.training.job import Training, train
from revise_vqatd.pipelines.training.recipe import Recipe
from revise_vqatd.records import Placement
from revise_vqatd.revise.folder import FAMILIES
from tests.support import bare
from tests.support.command import family, is_alive, start, wait_until
from tests.support.files import COLOURS, picture, questions, write_lines
from tests.support.weights import assert_same_weights

RECIPE = Recipe(epochs=2, batch_size=5, micro_batch_size=2, learning_rate=1e-3, precision="fp32")
TWO = Placement(workers=2)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """21 rows, so that the last batch leaves one worker with nothing. One has no picture."""
    folder = tmp_path_factory.mktemp("lessons")
    rows = questions(folder, 21)
    return Source(write_lines(folder / "rows.jsonl", [*rows[:-1], {**rows[-1], "image": None}]))


@pytest.mark.slow
def test_two_workers_killed_mid_epoch_resume_as_two_and_then_as_one(smolvlm, source, tmp_path):
    recipe, output = RECIPE.model_copy(update={"epochs": 12, "learning_rate": 2e-4}), tmp_path / "model"
    progress = output / "training/progress.json"

    def begin(workers, **keys):
        (tmp_path / "recipe.yaml").write_text(json.dumps(recipe.model_dump() | {"checkpoint_seconds": 0} | keys))
        words = ["--output", output, "--model", smolvlm, "--recipe", tmp_path / "recipe.yaml", "--workers", workers]
        return start("train", "revise", source.path, *words)

    def reach(step):
        wait_until(lambda: driver.poll() or (progress.exists() and json.loads(progress.read_text())["step"] >= step))
        assert driver.poll() is None, driver.communicate()[1]

    driver = begin(2, zero_stage=2)
    reach(2)
    family(driver, "RayTrainWorker")[0].kill()
    reach(17)
    processes = family(driver)
    driver.kill()
    assert "Trying again" in driver.communicate()[1]
    wait_until(lambda: not any(map(is_alive, processes)))  # A worker may outlive the driver by a checkpoint.
    (output / "training/.cut-short.tmp").touch()

    checkpoint = (output / "training/checkpoint.safetensors").rename(tmp_path / "aside")
    assert "checkpoint.safetensors is missing" in begin(1).communicate()[1]
    with safetensors.safe_open(checkpoint, "pt") as file:
        tensors = safetensors.torch.load_file(checkpoint) | {"weight/renamed": torch.zeros(1)}
        safetensors.torch.save_file(tensors, output / "training/checkpoint.safetensors", file.metadata())
    assert "unknown tensors, such as weight/renamed" in begin(1).communicate()[1]
    checkpoint.rename(output / "training/checkpoint.safetensors")
    assert "learning_rate 0.0002, not 0.1" in begin(1, learning_rate=0.1).communicate()[1]
    assert "for 60 steps" in begin(1).communicate()[0]
    assert_same_weights(output, bare.train(smolvlm, source, recipe))
    assert not list(output.rglob(".*.tmp"))
    assert "Nothing to do" in begin(1).communicate()[0]


@pytest.mark.usefixtures("ray")
@pytest.mark.slow
def test_blip2_trains_under_zero_3_into_s3_and_its_folder_stands_alone(blip2, source, bucket, tmp_path):
    base = shutil.copytree(blip2, tmp_path / "base")
    recipe = RECIPE.model_copy(update={"zero_stage": 3, "activation_checkpointing": True})
    facts, _ = train(Training(source, f"{bucket}/model", str(base), recipe, validation=source, placement=TWO))
    assert_same_weights(f"{bucket}/model", bare.train(blip2, source, recipe))
    assert facts["validation_losses"] == sorted(facts["validation_losses"], reverse=True)
    assert any("tfevents" in file.uri for file in storage.list_files(f"{bucket}/model"))
    shutil.rmtree(base / "first_stage")
    with revise_vqatd.load(f"{bucket}/model", paper=True) as model:
        assert len(model.explain(picture(0), "Which?", COLOURS).steps) > 1


@pytest.mark.usefixtures("ray")
@pytest.mark.slow
def test_cached_features_teach_the_same_and_their_size_is_stated_first(smolvlm, source, tmp_path):
    notes, progress = [], Progress()
    progress.note = notes.append
    frozen = RECIPE.model_copy(update={"train_vision": False})
    recipe = frozen.model_copy(update={"feature_cache": True, "feature_folder": str(tmp_path / "features")})
    train(Training(source, str(tmp_path / "model"), smolvlm, recipe), progress)
    assert_same_weights(tmp_path / "model", bare.train(smolvlm, source, frozen))
    assert "feature cache will take" in notes[0]
    assert len(storage.list_files(tmp_path / "features")) >= 10
    assert Path(tmp_path, "model/README.md").read_text().startswith("---")
    card = json.loads(Path(tmp_path, "model", hub.CARD).read_text())
    del card["kind"]  # As version 0.1.0 wrote it.
    for key in ("steps", "decay", "betas", "round_steps"):
        del card["training"]["recipe"][key]
    Path(tmp_path, "model", hub.CARD).write_text(json.dumps(card))
    assert train(Training(source, str(tmp_path / "model"), smolvlm, recipe))[1] is False
    with revise_vqatd.load(tmp_path / "model") as tuned, revise_vqatd.load(smolvlm) as base:
        assert tuned.explain(picture(0), "Which?") != base.explain(picture(0), "Which?")


@pytest.mark.usefixtures("ray")
def test_a_nan_stops_training_in_bf16_and_spares_the_last_good_checkpoint(smolvlm, source, tmp_path):
    """The embedding of one word is NaN, and the one row that uses it comes up in the third step."""
    base = shutil.copytree(smolvlm, tmp_path / "base")
    weights = safetensors.torch.load_file(base / "model.safetensors")
    token = json.loads((base / "tokenizer.json").read_text())["model"]["vocab"]["~"]
    weights["model.text_model.embed_tokens.weight"][token] = torch.nan
    safetensors.torch.save_file(weights, base / "model.safetensors")
    recipe = RECIPE.model_copy(update={"precision": "bf16", "checkpoint_seconds": 0})
    rows = questions(tmp_path, 21)
    rows[bare.order(21, recipe, epoch=0)[2][0]]["question"] = "~"
    poisoned = replace(source, path=write_lines(tmp_path / "rows.jsonl", rows))
    with pytest.raises(UserError, match="diverged: step 3"):
        train(Training(poisoned, str(tmp_path / "model"), str(base), recipe))
    assert json.loads((tmp_path / "model/training/progress.json").read_text())["step"] == 2
    saved = safetensors.torch.load_file(tmp_path / "model/training/checkpoint.safetensors")
    assert any("vision_model" in name for name in saved)
    assert all(tensor.isfinite().all() for tensor in saved.values())


@pytest.mark.usefixtures("ray")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("learner", "message"),
    [("TypeErrorLearner", "TypeError: unsupported operand"), ("OutOfMemoryLearner", "lower micro_batch_size")],
)
def test_an_error_in_a_worker_is_not_retried(smolvlm, source, tmp_path, monkeypatch, learner, message):
    failing_family = replace(FAMILIES["idefics3/llama"], learner=f"tests.support.failing:{learner}")
    monkeypatch.setitem(FAMILIES, "idefics3/llama", failing_family)
    progress = Progress()
    progress.note = pytest.fail
    with pytest.raises(UserError, match=message):
        train(Training(source, str(tmp_path / "model"), smolvlm, RECIPE), progress)


@pytest.mark.usefixtures("ray")
@pytest.mark.slow
@pytest.mark.parametrize("cause", ["interrupt", "lost lease"])
def test_workers_stop_with_the_driver_on_a_ray_that_outlives_it(smolvlm, bucket, tmp_path, cause):
    rows = questions(tmp_path, 4)
    rows[0]["explanations"] = ["dog " * 300, "a short one"]
    source = Source(write_lines(tmp_path / "rows.jsonl", rows))
    recipe = RECIPE.model_copy(update={"steps": 100_000, "round_steps": 100_000})
    notes, workers, progress = [], [], Progress()

    def stop_driver(*_):
        workers.extend(family(psutil.Process(), "RayTrainWorker"))
        if cause == "interrupt":
            raise KeyboardInterrupt
        storage.write_bytes(f"{bucket}/model/training/.lock", b"another holder")

    progress.advance, progress.note = stop_driver, notes.append
    with pytest.raises(KeyboardInterrupt) if cause == "interrupt" else pytest.raises(UserError, match="lost the lock"):
        train(Training(source, f"{bucket}/model", smolvlm, recipe), progress)
    assert workers
    wait_until(lambda: not any(map(is_alive, workers)), 30)
    assert [note.partition(".")[0] for note in notes] == ["Explanations past the length limit: 1"]
