"""Trains a model into a folder, resuming where the last attempt ended."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from revise_vqatd import models
from revise_vqatd.data import hub, storage
from revise_vqatd.data.inputs import Map, read_input
from revise_vqatd.data.lock import exclusive
from revise_vqatd.data.source import Source
from revise_vqatd.errors import UserError
from revise_vqatd.interfaces import ModelRef
from revise_vqatd.pipelines.cluster import connect, spread
from revise_vqatd.pipelines.progress import Progress
from revise_vqatd.pipelines.training import identity, lessons
from revise_vqatd.pipelines.training.image_check import check_images
from revise_vqatd.pipelines.training.plan import STATE, tidy
from revise_vqatd.pipelines.training.recipe import Recipe, VqaTdRecipe
from revise_vqatd.pipelines.training.starting_model import (
    apply_prompt,
    compute_vision_digest,
    find_resumed_model,
    find_starting_model,
    refuse_unused_keys,
)
from revise_vqatd.records import DEFAULT_MODEL, Placement
from revise_vqatd.vqatd.folder import VqaTd


@dataclass(frozen=True)
class Training:
    source: Source
    output: str
    model: str | None = None
    """What to start from. By default, SmolVLM for ReVisE, and the design's T5 and DETR for VQA-TD."""
    recipe: Recipe | VqaTdRecipe = field(default_factory=Recipe)
    validation: Source | None = None
    placement: Placement = field(default_factory=Placement)
    seed: int | None = None
    """Replaces the recipe's `seed`."""


def train(job: Training, progress: Progress | None = None) -> tuple[dict[str, Any], bool]:
    """Returns the facts of the training, as the model card has them, and whether there was anything to do."""
    progress, output = progress or Progress(), storage.resolve(job.output)
    if not job.validation and job.recipe.needs_validation:
        raise UserError("the recipe's decay: plateau needs --validation")
    with ExitStack() as stack:
        progress.stage("Reading the input")
        parallel_map = spread(job.placement.address, stack)
        source = job.source if job.source.fraction else replace(job.source, fraction=job.recipe.fraction)
        rows = _read(source, parallel_map, progress)
        validation = _read(job.validation, parallel_map, progress) if job.validation else None
        if card := storage.read_json(storage.join(output, hub.CARD)):
            _check_finished_training(job, card.get("training", {}), rows, parallel_map)
            return card["training"], False
        model = find_starting_model(_get_model_name(job), job.recipe, rows)
        state = storage.join(output, STATE)
        if storage.list_files(output, recursive=False, hidden=False) and not storage.exists(state):
            raise UserError(f"{output} holds other files; use an empty --output")
        lock = stack.enter_context(exclusive(state))
        if storage.exists(storage.join(output, hub.CARD)):
            raise UserError(f"another process has just finished training {output}")
        stored = identity.read_job_record(state)
        recipe = _apply_seed(job, stored)
        if stored:
            model = find_resumed_model(output, stored, model, recipe, rows)
        else:
            refuse_unused_keys(model, recipe)
        if not identity.is_format_1(stored):
            model = apply_prompt(model, recipe)

        progress.stage("Checking the images")
        rows = _prepare_rows(rows, source.path, recipe.seed, stored, parallel_map)
        if job.validation:
            validation = _prepare_rows(validation, job.validation.path, recipe.seed, stored, parallel_map)
        description = _describe_training(model, recipe, rows, validation, stored)
        if stored:
            identity.require_same_rows(output, stored, description)
            identity.require_same_validation(output, stored, description)
        else:
            identity.write_job_record(state, {**description, "revision": model.revision})

        progress.stage("Starting Ray")
        stack.enter_context(connect(job.placement.address))
        from revise_vqatd.pipelines.training import stages
        from revise_vqatd.pipelines.training.teacher import Teacher

        teacher = Teacher(rows, validation, job.placement, lock.check, progress)
        if isinstance(recipe, Recipe):
            facts = teacher.teach(teacher.plan(model, recipe, output))
        else:
            model, facts = stages.teach(teacher, model, recipe, output)
        facts = {**description, **facts}
        lock.check()
        models.seal(output, model, isinstance(recipe, Recipe) and recipe.paper, facts)
        tidy(output)
        return facts, True


def _get_model_name(job: Training) -> str:
    return hub.locate(job.model or (DEFAULT_MODEL if isinstance(job.recipe, Recipe) else job.recipe.design.text))


def _apply_seed(job: Training, stored: identity.Record) -> Recipe | VqaTdRecipe:
    """Release 0.2.0 trained with the recipe's seed whatever --seed was, so its trainings resume with that."""
    if job.seed is None or identity.is_format_1(stored):
        return job.recipe
    if job.seed < 0:
        raise UserError(f"--seed must be at least 0 for training, got {job.seed}")
    return job.recipe.model_copy(update={"seed": job.seed})


def _check_finished_training(job: Training, stored: identity.Record, rows: pa.Table, map: Map) -> None:
    """Raises a UserError unless the model in the output directory is the result of this `job`."""
    output, name, recipe = storage.resolve(job.output), _get_model_name(job), _apply_seed(job, stored)
    if "examples" not in stored:
        raise UserError(f"{output} already holds a model; use another --output")
    if name != stored["model"]:
        identity.require_same_model(output, stored, name)
    identity.require_same_recipe(output, stored, recipe)
    if not (format_1 := identity.is_format_1(stored)):
        rows = _prepare_rows(rows, job.source.path, recipe.seed, stored, map)
    identity.require_same_rows(output, stored, identity.describe_rows(rows, format_1=format_1))


def _read(source: Source, map: Map, progress: Progress) -> pa.Table:
    table = read_input(source, map)
    taught = lessons.from_input(table, source.path)
    if skipped := table.num_rows - taught.num_rows:
        progress.note(f"Leaving out {skipped:,} rows of {source.path} that lack a gold answer or explanation")
    return taught


def _prepare_rows(rows: pa.Table, path: str, seed: int, stored: identity.Record, map: Map) -> pa.Table:
    rows = check_images(rows, path, map)
    if identity.is_format_1(stored):
        return lessons.assign_format_1_crop_seeds(rows)
    return lessons.assign_row_keys(rows, seed)


def _describe_training(
    model: ModelRef, recipe: Recipe | VqaTdRecipe, rows: pa.Table, validation: pa.Table | None, stored: identity.Record
) -> identity.Record:
    """All that identifies the training, in the format of the `stored` record."""
    format_1 = identity.is_format_1(stored)
    description = {"model": model.name, **identity.describe_rows(rows, format_1=format_1), "recipe": recipe.identity()}
    if format_1:
        return description
    description["model_digest"] = hub.compute_content_digest(model.name, model.revision)
    if isinstance(model, VqaTd):
        description["vision_digest"] = compute_vision_digest(model)
    if recipe.needs_validation:
        description["validation"] = identity.describe_rows(validation)["examples"]
    return description
