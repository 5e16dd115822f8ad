"""One run of the loop on a cluster, with the caches that it needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from revise_vqatd import models
from revise_vqatd.data import storage
from revise_vqatd.errors import UserError
from revise_vqatd.interfaces import ModelRef
from revise_vqatd.pipelines import pool as pools
from revise_vqatd.pipelines.progress import Progress
from revise_vqatd.pipelines.retries import persist
from revise_vqatd.pipelines.training import features
from revise_vqatd.pipelines.training.plan import CHECKPOINT, PROGRESS, STATE, Plan
from revise_vqatd.pipelines.training.recipe import Recipe
from revise_vqatd.records import Part, Placement, Precision, Settings

RECORDED_FACTS = ("steps", "seconds", "loss", "validation_losses", "truncated_explanations")


@dataclass
class Teacher:
    taught: pa.Table
    validation: pa.Table | None
    placement: Placement
    check_lock: Callable[[], None]
    progress: Progress
    _precisions: tuple[Precision, Precision] | None = None

    def plan(self, model: ModelRef, recipe: Recipe, output: str, part: Part | None = None) -> Plan:
        """Fits the work to the cluster, and caches the features of its pictures."""
        state = storage.join(output, STATE)
        if storage.exists(storage.join(state, PROGRESS)) and not storage.exists(storage.join(state, CHECKPOINT)):
            raise UserError(
                f"{storage.join(state, CHECKPOINT)} is missing; restore it, or delete {state} to start over"
            )
        pool = self._pool(model, recipe)
        if (self.placement.workers or 0) > pool.workers:
            self.progress.note(f"Using {pool.workers} workers, not {self.placement.workers}: that is the batch_size")
        folders = [state, storage.resolve(recipe.feature_folder or output), model.name, *model.bases]
        pools.require_visible_everywhere(pools.local_folders(folders, self.taught))
        if not self._precisions:
            self.progress.stage("Loading the model")
            self._precisions = persist(lambda: pool.run(_precisions, model, recipe), lambda: 0, self.progress)
        plan = Plan(model, recipe, output, pool, *self._precisions, part)
        if recipe.feature_cache:
            persist(lambda: features.fill(plan, self._rows, self.progress, self.check_lock), lambda: 0, self.progress)
        return plan

    def teach(self, plan: Plan) -> dict[str, Any]:
        """Leaves the trained tensors in the plan's output, and returns the facts of the run."""
        if plan.part == "denoiser":
            fill_latents = partial(features.fill_latents, plan, self._rows, self.progress, self.check_lock)
            persist(fill_latents, lambda: 0, self.progress)
        self.progress.stage("Starting the workers")
        from revise_vqatd.pipelines.training.launch import launch

        launch(
            plan,
            self.taught,
            self.validation,
            lambda: self._pool(plan.model, plan.recipe),
            self.check_lock,
            self.progress,
        )
        record = storage.read_json(storage.join(plan.state, PROGRESS))
        facts = {key: record[key] for key in RECORDED_FACTS if key in record}
        return {"precision": plan.precision, **facts}

    @property
    def _rows(self) -> pa.Table:
        return self.taught if self.validation is None else pa.concat_tables([self.taught, self.validation])

    def _pool(self, model: ModelRef, recipe: Recipe) -> pools.Pool:
        pool = pools.fit(model.parameters, self.placement)
        return replace(pool, workers=min(pool.workers, recipe.batch_size))


def _precisions(model: ModelRef, recipe: Recipe) -> tuple[Precision, Precision]:
    """Run on a worker's node: fetches the weights, and returns the precision of training and of cached features."""
    from revise_vqatd.decoding.precision import best_device, has_fast_bf16

    model.fetch(recipe.paper)
    if recipe.precision != "auto":
        return recipe.precision, recipe.precision
    training: Precision = "bf16" if has_fast_bf16(best_device()) else "fp32"
    return training, models.settle(model, Settings()).precision if model.kind == "revise" else training
