"""The training loop, as each Ray Train worker runs it. It is the same for every model."""

import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
import torch
import torch.distributed as dist
from torch.utils.tensorboard import SummaryWriter

from revise_vqatd.data import storage
from revise_vqatd.errors import RowError, UserError
from revise_vqatd.interfaces import Learner
from revise_vqatd.pipelines import pool as pools
from revise_vqatd.pipelines.training import checkpoint, feed, lessons
from revise_vqatd.pipelines.training.plan import Plan
from revise_vqatd.pipelines.training.stepper import Stepper
from revise_vqatd.pipelines.training.supervisor import wait_until_lock_held
from revise_vqatd.records import Example, Question

REPORT_SECONDS = 0.5


@dataclass(frozen=True)
class Work:
    plan: Plan
    lessons: ray.ObjectRef
    validation: ray.ObjectRef | None
    supervisor: Any
    """The handle of a `Supervisor` actor."""


def run(work: Work) -> None:
    plan, recipe = work.plan, work.plan.recipe
    ray.get(work.supervisor.register_worker.remote(ray.get_runtime_context().current_actor))
    pools.use_threads(plan.pool.threads)
    rank, workers, count = dist.get_rank(), dist.get_world_size(), ray.get(work.lessons).num_rows
    per_epoch = recipe.steps_per_epoch(count)
    per_round, steps = per_epoch * math.ceil(recipe.round_steps / per_epoch), recipe.steps or per_epoch * recipe.epochs
    learner = plan.model.learner(recipe.paper, plan.tuning)
    stepper = Stepper(learner, plan)
    record: dict[str, Any] = {"step": 0, "saved": 0, "steps": steps, "seconds": 0.0}
    with checkpoint.latest(plan) as found:
        if found:
            file, record = found
            checkpoint.check_shapes(plan, file, stepper.get_state_shapes())
            stepper.restore(file, record["step"])
    if "truncated_explanations" not in record:
        record["truncated_explanations"] = round(stepper.add_up(_count_truncated(work, learner))[0])
    with _Journal(work, record).opened() as journal:
        if work.validation and not record["step"]:
            journal.validated(_validation_loss(work, stepper))
        saved_at = time.monotonic()
        while (start := record["step"]) < steps:
            end = min(steps, start - start % per_round + per_round)
            epochs = np.arange(start, end) // per_epoch
            order = np.concatenate([lessons.order(count, recipe, epoch, rank, workers) for epoch in np.unique(epochs)])
            order = order[start % per_epoch :][: end - start]
            for step, examples in enumerate(feed.steps(plan, work.lessons, order, epochs), start):
                rate = recipe.rate_at(step, steps, record.get("validation_losses", ()))
                torch.manual_seed(hash((recipe.seed, step, rank)))
                own = stepper.learn(
                    examples, min(recipe.batch_size, count - step % per_epoch * recipe.batch_size), rate
                )
                loss, due = stepper.add_up(own, time.monotonic() - saved_at >= recipe.checkpoint_seconds)
                if not math.isfinite(loss):
                    raise checkpoint.diverged(step + 1)
                journal.stepped(loss, rate)
                if work.validation and step + 1 == end:
                    journal.validated(_validation_loss(work, stepper))
                if due or step + 1 == end:
                    journal.save(stepper.state())
                    saved_at = time.monotonic()
    if rank == 0:
        wait_until_lock_held(work.supervisor)
        with checkpoint.latest(plan) as found:
            assert found
            checkpoint.export(plan, found[0], learner)


def _count_truncated(work: Work, learner: Learner) -> int:
    """Of this worker's share of the explanations. A row that cannot be tokenized is found here, before step 1."""
    rows = ray.get(work.lessons)
    share = math.ceil(rows.num_rows / dist.get_world_size())
    count = 0
    for batch in rows.slice(dist.get_rank() * share, share).to_batches(10_000):
        for row in batch.to_pylist():
            question = Question.from_row(row)
            try:
                count += sum(
                    learner.is_truncated(Example(question, row["answer"], text, ())) for text in row["explanations"]
                )
            except RowError as error:
                raise UserError(f"cannot train on row {row['id']}: {error}") from None
    return count


def _validation_loss(work: Work, stepper: Stepper) -> float:
    assert work.validation
    count = ray.get(work.validation).num_rows
    order = lessons.order(count, work.plan.recipe, None, dist.get_rank(), dist.get_world_size())
    torch.manual_seed(work.plan.recipe.seed)  # The same noise each time, so that only the model has changed.
    own = sum(map(stepper.measure, feed.steps(work.plan, work.validation, order, np.zeros(len(order), np.int64))))
    return stepper.add_up(own)[0] / count


class _Journal:
    """Keeps the run's record. On the first worker, it also writes checkpoints, curves and reports."""

    def __init__(self, work: Work, record: dict[str, Any]) -> None:
        self.work, self.record, self.curves = work, record, storage.join(work.plan.state, "tensorboard")
        self.writer: SummaryWriter | None = None
        self._reported = self._stepped = time.monotonic()

    @contextmanager
    def opened(self) -> Iterator[_Journal]:
        with tempfile.TemporaryDirectory() as draft:
            if dist.get_rank() == 0:
                folder = draft if storage.is_remote(self.curves) else self.curves
                self.writer = SummaryWriter(folder, purge_step=self.record["step"] + 1, flush_secs=10)
            try:
                yield self
            finally:
                if self.writer:
                    self.writer.close()

    def stepped(self, loss: float, rate: float) -> None:
        now, record = time.monotonic(), self.record
        smooth = 0.9 * record.get("loss", loss) + 0.1 * loss
        record.update(step=record["step"] + 1, loss=smooth, seconds=record["seconds"] + now - self._stepped)
        self._stepped = now
        if self.writer:
            self.writer.add_scalar("loss/train", loss, record["step"])
            self.writer.add_scalar("learning_rate", rate, record["step"])
            if now - self._reported > REPORT_SECONDS:
                self._report()

    def validated(self, loss: float) -> None:
        self.record.setdefault("validation_losses", []).append(loss)
        self._stepped = time.monotonic()
        if self.writer:
            self.writer.add_scalar("loss/validation", loss, self.record["step"])

    def save(self, state: dict[str, torch.Tensor]) -> None:
        self.record["saved"] = self.record["step"]
        if self.writer:
            wait_until_lock_held(self.work.supervisor)
            checkpoint.save(self.work.plan, state, self.record)
            self.writer.flush()
            if storage.is_remote(self.curves):
                storage.copy_tree(self.writer.log_dir, self.curves)
            self._report()

    def _report(self) -> None:
        self._reported = time.monotonic()
        ray.get(self.work.supervisor.report_record.remote(self.record))
