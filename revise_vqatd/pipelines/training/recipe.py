"""How to train, as a YAML file says it."""

import difflib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from revise_vqatd.data import storage
from revise_vqatd.errors import UserError
from revise_vqatd.records import Part
from revise_vqatd.vqatd.design import DETR_STRIDE, Design

FREE = {"micro_batch_size", "zero_stage", "activation_checkpointing", "feature_folder", "checkpoint_seconds"}
"""The keys that may change when a run is resumed. The others decide what is learnt."""
PLATEAU_CUT = 0.1
SHIPPED = Path(__file__).with_name("recipes")
"""Links to the recipes in `jobs/`, so that a wheel holds them."""


class _Keys(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("steps", "fraction", "feature_folder", mode="before", check_fields=False)
    @classmethod
    def _parse_none(cls, value: Any) -> Any:
        """YAML reads `none` as text, but the user means null."""
        return None if isinstance(value, str) and value.strip().lower() in ("none", "null", "") else value


class Course(_Keys):
    """One run of the optimiser."""

    epochs: int = Field(default=6, ge=1)
    steps: int | None = Field(default=None, ge=1)
    """In place of `epochs`."""
    batch_size: int = Field(default=32, ge=1)
    """Examples in one step, over all workers."""
    learning_rate: float = Field(default=1e-5, gt=0)
    warmup: float = Field(default=0.05, ge=0, lt=1)
    """The share of steps over which the rate rises."""
    decay: Literal["cosine", "plateau"] = "cosine"
    """`plateau` cuts the rate tenfold whenever the validation loss fails to fall."""
    betas: list[float] = Field(default=[0.9, 0.999], min_length=2, max_length=2)
    weight_decay: float = Field(default=0.05, ge=0)
    max_gradient_norm: float = Field(default=1.0, gt=0)
    round_steps: int = Field(default=1, ge=1)
    """A round is the fewest whole epochs that hold this many steps. Each ends with a validation and a checkpoint."""
    micro_batch_size: int = Field(default=8, ge=1)
    """The most examples that a worker holds at once. Gradients accumulate to make up the batch."""

    @model_validator(mode="after")
    def _betas_are_shares(self) -> Self:
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError("betas must be at least 0 and less than 1")
        return self

    def steps_per_epoch(self, examples: int) -> int:
        return math.ceil(examples / self.batch_size)

    def rate_at(self, step: int, steps: int, validation_losses: Sequence[float] = ()) -> float:
        rising = math.ceil(self.warmup * steps)
        if step < rising:
            return self.learning_rate * (step + 1) / (rising + 1)
        if self.decay == "plateau":
            cuts = sum(loss >= min(validation_losses[:n]) for n, loss in enumerate(validation_losses) if n)
            return self.learning_rate * PLATEAU_CUT**cuts
        return self.learning_rate * (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


class _Job(_Keys):
    """What holds for a whole training, of either model."""

    fraction: float | None = Field(default=None, gt=0, le=1)
    """A seeded share of the input."""
    seed: int = Field(default=0, ge=0)
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 where the hardware has it. Updates are always added in fp32."""
    zero_stage: Literal[1, 2, 3] = 1
    feature_folder: str | None = None
    """A path or URI where the features are kept for other runs. Without one, they are deleted at the end."""
    checkpoint_seconds: float = Field(default=300, ge=0)

    @field_validator("fraction", mode="before")
    @classmethod
    def _parse_all(cls, value: Any) -> Any:
        return None if value == "all" else value

    def identity(self) -> dict[str, Any]:
        return self.model_dump(exclude={**dict.fromkeys(FREE, True), "stages": {"__all__": FREE}})


class Recipe(_Job, Course):
    """For ReVisE. The defaults are the paper's fine-tuning (Section 4.1)."""

    train_vision: bool = True
    second_looks: float = Field(default=0.25, ge=0, le=1)
    """The share of rows that SmolVLM sees with a crop, as in its later passes."""
    paper: bool = False
    """Train with the paper's prompt."""
    activation_checkpointing: bool = False
    feature_cache: bool = False
    """Run the frozen vision encoder once for each picture, and store what it gives."""

    @model_validator(mode="after")
    def _cache_needs_frozen_vision(self) -> Self:
        if self.feature_cache and self.train_vision:
            raise ValueError("feature_cache needs train_vision: false")
        if self.feature_folder and not self.feature_cache:
            raise ValueError("feature_folder needs feature_cache: true")
        return self

    @property
    def needs_validation(self) -> bool:
        return self.decay == "plateau"


class Stage(Course):
    """One part of VQA-TD, trained at one resolution."""

    part: Part
    image_size: int = Field(default=256, ge=DETR_STRIDE, le=1024, multiple_of=DETR_STRIDE)
    learning_rate: float = Field(default=4e-4, gt=0)
    betas: list[float] = Field(default=[0.9, 0.98], min_length=2, max_length=2)
    weight_decay: float = Field(default=0, ge=0)
    round_steps: int = Field(default=300, ge=1)


class VqaTdRecipe(_Job):
    """The defaults are the CPU recipe."""

    design: Design = Design()
    stages: list[Stage] = Field(
        default=[
            Stage(part="autoencoder", epochs=4, batch_size=16),
            Stage(part="denoiser", epochs=24, batch_size=48, micro_batch_size=48, learning_rate=2e-3, round_steps=700),
        ],
        min_length=1,
    )

    @model_validator(mode="after")
    def _stages_make_a_model(self) -> Self:
        if self.zero_stage == 3:
            raise ValueError("zero_stage must be 1 or 2: ZeRO 3 cannot load VQA-TD's smallest tensors")
        parts = [stage.part for stage in self.stages]
        if not self.design.diffuses and "denoiser" in parts:
            raise ValueError("with latent_dropout: 1 there is no diffusion, so no stage may train the denoiser")
        if self.design.diffuses and parts[-1] != "denoiser":
            raise ValueError("the last stage must train the denoiser, since the autoencoder moves its latents")
        return self

    @property
    def needs_validation(self) -> bool:
        return any(stage.decay == "plateau" for stage in self.stages)

    def of(self, stage: Stage) -> Recipe:
        """A stage as the shared loop runs it: on stored features, which all stages have in common."""
        shared = self.model_dump(include=set(_Job.model_fields)) | stage.model_dump(include=set(Course.model_fields))
        return Recipe(**shared, train_vision=False, feature_cache=True, second_looks=0)


FEW_SHOT = Recipe(learning_rate=1e-6, batch_size=8, train_vision=False, feature_cache=True)
"""Section 3.3: self-training on a few rows that the recursion put right."""
BULK = Recipe(epochs=1, batch_size=16, learning_rate=2e-5, train_vision=False)
"""Self-training on every row that was mined without gold answers."""


def read_recipe[AnyRecipe: (Recipe, VqaTdRecipe)](path: str | None, default: AnyRecipe) -> AnyRecipe:
    """The keys of a YAML file, or of a recipe that ships with the package, over those of `default`."""
    if path is None:
        return default
    shipped = {file.stem: file for file in sorted(SHIPPED.glob("*.yaml"))}
    try:
        content = storage.read_bytes(shipped.get(path, path))
        keys = yaml.safe_load(content) or {}
    except FileNotFoundError:
        raise UserError(f"no such recipe: {path}; give a YAML file, or one of {', '.join(shipped)}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(keys, dict):
        raise UserError(f"{path} must hold keys and values, such as `seed: 3`")
    try:
        recipe = default.model_validate(default.model_dump(exclude_unset=True) | keys)
    except ValidationError as error:
        raise UserError(f"{path}: {_describe(error.errors()[0], type(default))}") from None
    _refuse_repeated_keys(path, yaml.compose(content, yaml.SafeLoader))
    return recipe


def _refuse_repeated_keys(path: str, node: yaml.Node | None) -> None:
    """PyYAML silently keeps only the last value of a repeated key."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _refuse_repeated_keys(path, item)
    elif isinstance(node, yaml.MappingNode):
        seen_keys = set()
        for key, value in node.value:
            if key.value in seen_keys:
                raise UserError(f"{path}, line {key.start_mark.line + 1}: the key {key.value} is repeated")
            seen_keys.add(key.value)
            _refuse_repeated_keys(path, value)


def _describe(problem: Any, kind: type[BaseModel]) -> str:
    names = [f"stage {part + 1}" if isinstance(part, int) else part for part in problem["loc"] if part != "stages"]
    if problem["type"] not in ("extra_forbidden", "invalid_key"):
        return ": ".join([*names, problem["msg"].removeprefix("Value error, ")])
    nested: dict[str, type[BaseModel]] = {"design": Design, "stages": Stage}
    owner = nested.get(problem["loc"][0], kind) if problem["loc"][1:] else kind
    if owner is VqaTdRecipe and problem["loc"][-1] in Stage.model_fields:
        return f"{problem['loc'][-1]} belongs to a stage: put it in an item of `stages`"
    close = difflib.get_close_matches(str(problem["loc"][-1]).lower(), owner.model_fields, n=1)
    advice = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(owner.model_fields)}"
    return ": ".join([*names[:-1], f"unknown key {problem['loc'][-1]}; {advice}"])
