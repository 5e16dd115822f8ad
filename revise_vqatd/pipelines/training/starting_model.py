"""Finds the model that a training starts from, and checks that the recipe fits it."""

from dataclasses import replace

import pyarrow as pa

from revise_vqatd import models
from revise_vqatd.data import hub
from revise_vqatd.errors import UserError
from revise_vqatd.interfaces import ModelRef
from revise_vqatd.pipelines.training import identity, lessons
from revise_vqatd.pipelines.training.recipe import Recipe, VqaTdRecipe
from revise_vqatd.records import NAMES, Kind
from revise_vqatd.revise.folder import Backboned
from revise_vqatd.vqatd.folder import VqaTd


def find_starting_model(
    name: str,
    recipe: Recipe | VqaTdRecipe,
    rows: pa.Table,
    revision: str | None = None,
    vision_revision: str | None = None,
) -> ModelRef:
    expected_kind: Kind = "revise" if isinstance(recipe, Recipe) else "vqatd"
    revision = revision or hub.latest_revision(name)
    if isinstance(recipe, VqaTdRecipe) and not (hub.fetch(name, revision, hub.SETTINGS) / hub.CARD).exists():
        if recipe.stages[0].part != "autoencoder":
            raise UserError("the first stage of a new model must train the autoencoder")
        design = recipe.design.model_copy(update={"text": name})
        revisions = (revision, vision_revision)
        return VqaTd.untrained(design, recipe.stages[0].image_size, lessons.steps_needed(rows), revisions)
    model = models.find(name, revision)
    if model.kind != expected_kind:
        raise UserError(f"{name} is a {NAMES[model.kind]} model; use `train {model.kind}`")
    if isinstance(model, VqaTd) and isinstance(recipe, VqaTdRecipe):
        return model.redesigned(recipe.design, lessons.steps_needed(rows))
    return model


def find_resumed_model(
    output: str, stored: identity.Record, latest: ModelRef, recipe: Recipe | VqaTdRecipe, rows: pa.Table
) -> ModelRef:
    """The model that the training began with: hub repositories at their revisions of then, directories unchanged."""
    identity.require_same_model(output, stored, latest.name)
    identity.require_same_recipe(output, stored, recipe)
    revision = latest.revision if hub.is_folder(latest.name) else stored["revision"]
    model = find_starting_model(latest.name, recipe, rows, revision, stored.get("vision_digest"))
    if isinstance(model, VqaTd) and stored.get("vision_digest") not in (None, compute_vision_digest(model)):
        raise UserError(
            f"cannot resume {output}: the files of the model at {model.design.vision} have changed in content since "
            "training began. Restore them, or use another --output"
        )
    return model


def compute_vision_digest(model: VqaTd) -> str:
    return hub.compute_content_digest(model.design.vision, model.vision_revision)


def refuse_unused_keys(model: ModelRef, recipe: Recipe | VqaTdRecipe) -> None:
    if isinstance(recipe, Recipe):
        if "second_looks" in recipe.model_fields_set and recipe.second_looks and "attended" not in model.looks:
            raise UserError(f"second_looks does not apply to {model.name}, which is never shown crops; remove the key")
    elif isinstance(model, VqaTd) and model.design.diffuses != recipe.design.diffuses:
        raise UserError(
            f"{model.name} has latent_dropout: 1, so it uses no denoiser. Set design.latent_dropout in the recipe: "
            "1 to train only the autoencoder, or less to add a denoiser"
        )


def apply_prompt(model: ModelRef, recipe: Recipe | VqaTdRecipe) -> ModelRef:
    """`paper: true` also applies to a model that was first trained with the default prompt."""
    if isinstance(model, Backboned) and isinstance(recipe, Recipe) and recipe.paper:
        return replace(model, paper_prompt=True)
    return model
