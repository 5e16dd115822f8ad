"""All that a training job's workers are told."""

import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from revise_vqatd.data import storage
from revise_vqatd.data.locations import read_image
from revise_vqatd.data.pictures import frame
from revise_vqatd.data.stores.local import DRAFT
from revise_vqatd.errors import RowError, UserError
from revise_vqatd.interfaces import ModelRef
from revise_vqatd.pipelines.training import lessons
from revise_vqatd.pipelines.training.recipe import Recipe
from revise_vqatd.records import Box, Part, Precision, Tuning

if TYPE_CHECKING:
    from revise_vqatd.pipelines.pool import Pool

STATE = "training"
"""The part of a model folder that only resuming needs."""
CHECKPOINT, PROGRESS, FEATURES, LATENTS = "checkpoint.safetensors", "progress.json", "features", "latents"
STAGES = "stages"


def tidy(folder: str) -> None:
    """Removes what a finished training no longer needs, with any checkpoint that a kill cut short."""
    state = storage.join(folder, STATE)
    for name in (CHECKPOINT, PROGRESS, FEATURES, LATENTS, STAGES, "ray"):
        storage.delete(storage.join(state, name))
    for file in storage.list_files(state, recursive=False):
        if file.uri.endswith(DRAFT):
            storage.delete(file.uri)


@dataclass(frozen=True)
class Plan:
    model: ModelRef
    recipe: Recipe
    output: str
    pool: Pool
    precision: Precision
    feature_precision: Precision
    """Cached features are made as they will be when the model is used, in int8 on a CPU."""
    part: Part | None = None
    """What a stage of VQA-TD's training teaches."""

    @property
    def state(self) -> str:
        return storage.join(self.output, STATE)

    @property
    def feature_folder(self) -> str:
        return storage.resolve(self.recipe.feature_folder or storage.join(self.state, FEATURES))

    @property
    def tuning(self) -> Tuning:
        recipe = self.recipe
        return Tuning(
            self.precision, recipe.train_vision, recipe.activation_checkpointing, recipe.feature_cache, self.part
        )

    def boxes(self, row: dict[str, Any]) -> list[Box]:
        return lessons.boxes(row, self.recipe.second_looks if "attended" in self.model.looks else 0)

    def pixels(self, row: dict[str, Any], boxes: list[Box]) -> list[bytes]:
        try:
            original = read_image(row["image"]) if boxes else b""
            return [frame(original, self.model.framing, box) for box in boxes]
        except RowError as error:
            raise UserError(f"cannot train on row {row['id']} ({row['image']}): {error}") from None

    def feature_file(self, row: dict[str, Any], box: Box) -> str:
        """Named by all that its content depends on, so that runs and models can share a folder."""
        return _file(self.feature_folder, (self.model.eyes, self.feature_precision, row["image"], row["_version"], box))

    def latent_file(self, row: dict[str, Any], explanation: str) -> str:
        return _file(storage.join(self.state, LATENTS), (row["id"], row["image"], row["question"], explanation))

    def views(self, row: dict[str, Any], explanation: str) -> list[bytes]:
        """What the learner takes with a row's words: pixels, cached features, or the latents of its chain."""
        if self.part == "denoiser":
            return [_cached(self.latent_file(row, explanation))]
        if self.recipe.feature_cache:
            return [_cached(self.feature_file(row, box)) for box in self.boxes(row)]
        return self.pixels(row, self.boxes(row))


def _file(folder: str, key: tuple[Any, ...]) -> str:
    name = hashlib.blake2b(repr(key).encode(), digest_size=16).hexdigest()
    return storage.join(folder, name[:2], f"{name}.safetensors")


def _cached(uri: str) -> bytes:
    try:
        return storage.read_bytes(uri)
    except FileNotFoundError:
        raise UserError(f"{uri} has left the feature cache; run the same command to make it again") from None
