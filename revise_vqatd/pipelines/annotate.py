"""The main job: stream an input through a model into a run, resuming where the last attempt ended."""

import itertools
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from revise_vqatd.data import hub, storage
from revise_vqatd.data.inputs import read_input, sample
from revise_vqatd.data.lock import exclusive
from revise_vqatd.data.run_edits import conform_table, merge_replacements, read_replacement_ids
from revise_vqatd.data.runs import FORMAT, IMAGE_DIGEST, REPLACES, RESULT, Run
from revise_vqatd.data.source import Source
from revise_vqatd.data.stores import MISSING
from revise_vqatd.errors import UserError
from revise_vqatd.interfaces import ModelRef
from revise_vqatd.pipelines import plan
from revise_vqatd.pipelines.cluster import connect, spread
from revise_vqatd.pipelines.heartbeat import Heartbeat
from revise_vqatd.pipelines.progress import Progress
from revise_vqatd.pipelines.reconcile import Reconciliation, RowState
from revise_vqatd.records import DEFAULT_MODEL, Placement, Settings

logger = logging.getLogger(__name__)

Mask = npt.NDArray[np.bool_]

ESTIMATE_ROWS = 128


@dataclass(frozen=True)
class Annotation:
    source: Source
    output: str
    model: str = DEFAULT_MODEL
    settings: Settings = field(default_factory=Settings)
    limit: int | None = None
    sample: int | None = None
    estimate: bool = False
    retry_errors: bool = False
    redo_changed: bool = False
    placement: Placement = field(default_factory=Placement)
    select: Callable[[pa.Table], pa.Table] | None = None
    """Picks or changes the input's rows."""
    given_answer_column: str | None = None
    """Eq. 9: the column that holds an answer to explain, in place of finding one."""


@dataclass(frozen=True)
class Outcome:
    record: dict[str, Any]
    """As in `run.json`."""
    added: int
    failure: str | None
    """Why the run is of no use, if nearly all of its rows failed."""

    def forecast(self, price: float) -> dict[str, Any] | None:
        """The time and cost of the rows that remain, at the last measured speed."""
        if not (rate := self.record.get("questions_per_s")):
            return None
        rows, hardware = self.record["counts"]["remaining"], self.record["hardware"]
        hours = rows / rate / 3600
        return {"rows": rows, "hours": hours, "price": price, "cost": hours * price, "hardware": hardware}


def annotate(job: Annotation, progress: Progress | None = None) -> Outcome:
    progress = progress or Progress()
    run = Run(job.output)
    if job.settings.look == "random":
        job = replace(job, settings=replace(job.settings, look_seed=job.source.seed))
    with ExitStack() as stack:
        progress.stage("Reading the input")
        table = read_input(job.source, map=spread(job.placement.address, stack))
        table = job.select(table) if job.select else table
        _refuse_foreign_folder(run)
        model, settings = plan.pin(run, job.model, job.settings)  # Refuses before the lock creates the directory.
        lock = stack.enter_context(exclusive(run.state))
        if run.record():
            run.roll_back()
            merge_replacements(run)
            model, settings = plan.pin(run, job.model, job.settings)
        if not run.files():
            table = table.slice(0, job.limit)
        reconciliation = Reconciliation(run, table, job.given_answer_column)
        _refuse_unusable_move(job, run, table, reconciliation)
        pending, selected = _select_rows(job, run, reconciliation)
        selected_count, remaining_count = int(selected.sum()), int(pending.sum())
        logger.info("%d input rows: %d need a result, %d selected", len(pending), remaining_count, selected_count)
        record = run.record() or {}
        if selected_count or reconciliation.needs_update():
            run.save(record := record | _describe_job(job, model, settings))
            reconciliation.update_results()
        if selected_count:
            rows = _build_manifest_rows(reconciliation, selected)
            run.save(record := record | _count_rows(run, reconciliation, remaining_count))
            with Heartbeat(run, progress) as heartbeat:
                heartbeat.stage("Starting Ray")
                stack.enter_context(connect(job.placement.address))
                record |= _complete(job, run, rows, model, settings, lock.check, heartbeat)
            lock.check()
            if discarded_errors := merge_replacements(run):
                row_id, error = next(iter(discarded_errors.items()))
                progress.note(f"{len(discarded_errors):,} rows keep their earlier result, such as {row_id}: {error}")
            selected_count -= len(discarded_errors)
        record |= _count_rows(run, reconciliation, remaining_count - selected_count)
        if record != run.record():
            run.save(record)
        return Outcome(record, selected_count, _describe_failure(run, record))


def _select_rows(job: Annotation, run: Run, reconciliation: Reconciliation) -> tuple[Mask, Mask]:
    """Masks of the input rows that need a result, and of those that this attempt annotates. Nothing is written."""
    rows = reconciliation.rows
    in_scope = within_limit = np.arange(rows.num_rows) < (job.limit or rows.num_rows)
    if job.sample and not job.estimate:
        in_scope = _find_ids(rows, sample(rows.select(["id"]).slice(0, job.limit), job.sample, job.source.seed))
    changed_ids = rows["id"].filter(reconciliation.get_mask(RowState.CHANGED) & in_scope).sort()
    if len(changed_ids) and not job.redo_changed:
        raise UserError(
            f"the image, question, choices or hint of {len(changed_ids):,} finished rows have changed, such as id "
            f"{', '.join(changed_ids[:3].to_pylist())}; pass --redo-changed to answer them again, "
            "or use another --output"
        )
    pending = reconciliation.get_mask(RowState.NEW, RowState.CHANGED, RowState.REPAIRED)
    if job.retry_errors:
        pending |= reconciliation.get_mask(RowState.FAILED)
    if reconciliation.get_mask(RowState.NEW)[~within_limit].all():
        pending &= within_limit  # Rows past --limit remain only in a run that has already gone past it.
    selected = pending & in_scope
    if job.estimate:
        candidates = rows.select(["id", "image"]).filter(selected)
        selected = _find_ids(rows, _sample_images(candidates, job.sample or ESTIMATE_ROWS, job.source.seed))
    if selected.any():
        plan.refuse_hopeless(rows.select(["image", "question", "choices", "hint"]).filter(in_scope))
    return pending, selected


def _find_ids(table: pa.Table, subset: pa.Table) -> Mask:
    return pc.is_in(table["id"], subset["id"].combine_chunks()).to_numpy()


def _refuse_unusable_move(job: Annotation, run: Run, table: pa.Table, reconciliation: Reconciliation) -> None:
    """Refuses an input that seems to have moved, if annotating it would add rows beside the same stored ones."""
    recorded_input = storage.resolve((run.record() or {}).get("input", job.source.path))
    new_rows = table.select(["image", "_version", "_derived_id"]).filter(reconciliation.get_mask(RowState.NEW))
    may_have_moved = reconciliation.orphan_ids and pc.any(new_rows["_derived_id"]).as_py()
    if may_have_moved and pc.all(pc.equal(new_rows["_version"], MISSING)).as_py() and not reconciliation.moved_count:
        raise UserError(
            f"the images of all {new_rows.num_rows:,} new rows are missing, such as {new_rows['image'][0]}, and "
            f"{len(reconciliation.orphan_ids):,} rows of the run are not in the input; "
            "if the input has moved, move its images too or pass --images"
        )
    has_other_path = recorded_input != storage.resolve(job.source.path)
    has_moved = reconciliation.moved_count or (has_other_path and may_have_moved)
    if job.source.fraction and has_moved:
        raise UserError(
            f"the input has moved from {recorded_input}, and --fraction draws rows by their ids, which have changed, "
            "so it would draw other rows; move it back, or drop --fraction"
        )


def _describe_job(job: Annotation, model: ModelRef, settings: Settings) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "model": model.name,
        "revision": model.revision,
        "model_digest": hub.compute_content_digest(model.name, model.revision),
        "settings": asdict(settings),
        "input": storage.resolve(job.source.path),
        "heat_map": model.heat_map,
    }


def _count_rows(run: Run, reconciliation: Reconciliation, remaining_count: int) -> dict[str, Any]:
    """The counts of `run.json`."""
    finished = run.finished()
    errors = finished["error"].drop_null().to_pylist()
    return {
        "counts": {"rows": finished.num_rows, "errors": len(errors), "remaining": remaining_count},
        "errors": plan.count_causes(errors),
        "rows_without_image": finished["image"].null_count,
        "rows_with_missing_image": reconciliation.missing_image_count,
        "rows_not_in_input": len(reconciliation.orphan_ids),
    }


def _describe_failure(run: Run, record: dict[str, Any]) -> str | None:
    counts = record["counts"]
    if counts["errors"] <= plan.HOPELESS * counts["rows"]:
        return None
    return plan.describe_failures(run.finished()["error"].drop_null().to_pylist(), f"{counts['rows']:,} rows")


def _build_manifest_rows(reconciliation: Reconciliation, selected: Mask) -> pa.Table:
    """The selected rows in the run's schema, each marked with whether it replaces a stored result."""
    input_fields = [field for field in reconciliation.schema if field.name not in (*RESULT.names, IMAGE_DIGEST)]
    rows = conform_table(reconciliation.rows.filter(selected), pa.schema(input_fields))
    return rows.append_column(REPLACES, pa.array(~reconciliation.get_mask(RowState.NEW)[selected]))


def _complete(
    job: Annotation,
    run: Run,
    rows: pa.Table,
    model: ModelRef,
    settings: Settings,
    check_lock: Callable[[], None],
    progress: Progress,
) -> dict[str, Any]:
    """Commits a result for each of `rows`, retrying after transient faults. Returns the new keys of `run.json`."""
    import ray

    from revise_vqatd.pipelines import pool as pools
    from revise_vqatd.pipelines.execution import execute
    from revise_vqatd.pipelines.retries import persist
    from revise_vqatd.pipelines.stage import RunContext, block_limits
    from revise_vqatd.pipelines.tally import watching

    needs = pools.local_folders([run.state, model.name, *model.bases], rows)
    pools.require_visible_everywhere(needs)
    spread_out = model.parameters < pools.SMALL_MODEL and rows.num_rows > block_limits(model, gpu=False)[0]
    pool = pools.fit(model.parameters, job.placement, 1 if spread_out else pools.THREADS)
    progress.stage("Loading the model")
    settings, hardware = persist(partial(pool.run, pools.prepare_model, model, settings), lambda: 0, progress)
    run.save({**(run.record() or {}), "settings": asdict(settings)})
    pool = replace(pool, workers=min(pool.workers, -(-rows.num_rows // block_limits(model, pool.gpu)[0])))
    logger.info("Annotating with %s on %s: %s", model.name, hardware, pool)
    total, attempts = rows.num_rows, itertools.count()

    def attempt() -> None:
        left = _find_uncommitted_rows(run, rows) if next(attempts) else rows
        if left.num_rows:
            execute(run, left, model, settings, pool, RunContext(tally, needs, job.given_answer_column))

    with watching(lambda done: progress.advance("Annotating", min(done, total), total), check_lock) as tally:
        persist(attempt, lambda: ray.get(tally.written.remote())[0], progress)
        written, seconds = ray.get(tally.written.remote())
    progress.advance("Annotating", total, total)
    storage.delete(run.manifest)
    count, unit = (pool.workers, "GPU") if pool.gpu else (pool.workers * pool.threads, "core")
    return {
        "settings": asdict(settings),
        "hardware": f"{hardware}, {count} {unit}{'s' * (count > 1)}",
        "questions_per_s": written / seconds if seconds else None,
    }


def _find_uncommitted_rows(run: Run, rows: pa.Table) -> pa.Table:
    run.roll_back()
    is_stored = pc.field("id").isin(run.finished()["id"]) & ~pc.field(REPLACES)
    is_replaced = pc.field("id").isin(pa.array(read_replacement_ids(run), pa.string()))
    return rows.filter(~is_stored & ~is_replaced)


def _sample_images(rows: pa.Table, count: int, seed: int) -> pa.Table:
    """About `count` rows, as whole images: their questions share work, so stray rows would time another job."""
    images = pc.unique(pc.coalesce(rows["image"], rows["id"]))
    if rows.num_rows <= count:
        return rows
    drawn = sample(pa.table({"id": images}), max(1, round(count * len(images) / rows.num_rows)), seed)["id"]
    return rows.filter(pc.is_in(pc.coalesce(rows["image"], rows["id"]), drawn.combine_chunks())).slice(0, 4 * count)


def _refuse_foreign_folder(run: Run) -> None:
    if run.record() is None and storage.list_files(run.results):
        raise UserError(f"{run.results} holds files, but there is no run.json beside it; use another --output")
