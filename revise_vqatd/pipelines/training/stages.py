"""VQA-TD's training as a row of stages. Each leads from one model folder to the next, so each resumes by itself."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from revise_vqatd import models
from revise_vqatd.data import hub, storage
from revise_vqatd.data.inputs import sample
from revise_vqatd.interfaces import ModelRef
from revise_vqatd.pipelines.training import features, feed
from revise_vqatd.pipelines.training.plan import FEATURES, STAGES, STATE, Plan, tidy
from revise_vqatd.pipelines.training.recipe import VqaTdRecipe
from revise_vqatd.pipelines.training.teacher import Teacher
from revise_vqatd.vqatd.folder import VqaTd

CALIBRATION_ROWS = 512


def teach(teacher: Teacher, model: ModelRef, recipe: VqaTdRecipe, output: str) -> tuple[ModelRef, dict[str, Any]]:
    """Leaves the last stage's tensors in `output`. Returns the model that they belong to, and the facts."""
    assert isinstance(model, VqaTd)
    state, history = storage.join(output, STATE), []
    recipe = recipe.model_copy(update={"feature_folder": recipe.feature_folder or storage.join(state, FEATURES)})
    for number, stage in enumerate(recipe.stages, 1):
        folder, model = storage.join(state, STAGES, str(number)), model.at_size(stage.image_size)
        if not (facts := storage.read_json(storage.join(folder, hub.CARD)).get("training")):
            plan = teacher.plan(model, recipe.of(stage), folder, stage.part)
            if not model.trained:
                plan = replace(plan, model=_calibrated(teacher, plan, storage.join(state, STAGES, "0")))
            facts = {"part": stage.part, **teacher.teach(plan)}
            teacher.check_lock()
            models.seal(folder, model, False, facts)
        history.append(facts)
        model = replace(model, name=folder, revision=hub.latest_revision(folder), trained=True)
        tidy(folder)
        if storage.exists(curves := storage.join(folder, STATE, "tensorboard")):
            storage.copy_tree(curves, storage.join(state, "tensorboard", f"{number}-{stage.part}"))
    teacher.check_lock()
    storage.write_bytes(storage.join(output, hub.TRAINED), storage.read_bytes(storage.join(model.name, hub.TRAINED)))
    totals = {key: sum(facts[key] for facts in history) for key in ("steps", "seconds")}
    totals["truncated_explanations"] = max(facts.get("truncated_explanations", 0) for facts in history)
    return model, {**totals, "loss": history[-1]["loss"], "stages": history}


def _calibrated(teacher: Teacher, plan: Plan, folder: str) -> ModelRef:
    """The model that the first stage starts from."""
    if not storage.exists(storage.join(folder, hub.TRAINED)):
        rows = sample(teacher.taught, CALIBRATION_ROWS, plan.recipe.seed)
        storage.write_bytes(storage.join(folder, hub.TRAINED), plan.pool.run(_calibrate, plan, rows))
    return replace(plan.model, name=folder, revision=hub.latest_revision(folder), trained=True)


def _calibrate(plan: Plan, rows: pa.Table) -> bytes:
    examples = feed.from_table(feed.to_table(plan, rows, [own[0] for own in rows["explanations"].to_pylist()]))
    return features.frozen_learner(replace(plan, feature_precision="fp32")).calibrate(examples)
