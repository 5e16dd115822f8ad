"""The progress of a run, computed from its files by any process, during a job or after a kill."""

import logging
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from revise_vqatd.data import storage
from revise_vqatd.data.lock import is_locked
from revise_vqatd.data.runs import Run, from_parquet, list_parquet_files, map_files, read_footers
from revise_vqatd.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunStatus:
    rows: int
    """Committed results, including those with an error."""
    errors: int
    remaining: int
    questions_per_s: float | None
    """The rate of the latest attempt."""
    seconds_left: float | None
    """For the remaining rows at that rate."""
    writer_alive: bool
    stage: str | None
    """What a live writer is doing."""
    logs: str | None
    """The log directory of a writer that is running, or that failed or was killed, on that writer's host."""


def get_status(run: Run) -> RunStatus:
    writer_alive = is_locked(run.state)
    if not (record := run.record()):
        raise UserError(f"{run.folder} is not a run: it has no run.json; give the --output of annotate")
    warn_about_orphans(run)
    row_count, error_count = _count_results(run)
    remaining_count = _count_remaining(run, record, row_count)
    heartbeat = storage.read_json(run.heartbeat_file)
    rate = heartbeat.get("questions_per_s") or record.get("questions_per_s")
    return RunStatus(
        rows=row_count,
        errors=error_count,
        remaining=remaining_count,
        questions_per_s=rate,
        seconds_left=remaining_count / rate if rate else None,
        writer_alive=writer_alive,
        stage=heartbeat.get("stage") if writer_alive else None,
        logs=heartbeat.get("logs"),
    )


def count_remaining_rows(run: Run) -> int:
    """The number of input rows that have no up-to-date result, as of the latest attempt's input."""
    return _count_remaining(run, run.record() or {}, _count_results(run)[0])


def warn_about_orphans(run: Run) -> None:
    """Logs how many of the run's rows are not in its latest input, for a command that reads them all."""
    if orphan_count := (run.record() or {}).get("rows_not_in_input"):
        logger.warning("%s includes %s rows that are not in its latest input", run.folder, f"{orphan_count:,}")


def _count_results(run: Run) -> tuple[int, int]:
    """The number of rows and of error rows, from the files' footers alone."""
    counts = [(footer.num_rows, _count_errors(footer)) for footer in read_footers(run.results)]
    return sum(rows for rows, _ in counts), sum(errors for _, errors in counts)


def _count_errors(footer: pq.FileMetaData) -> int:
    index = [column.path for column in footer.schema].index("error")
    groups = map(footer.row_group, range(footer.num_row_groups))
    return footer.num_rows - sum(group.column(index).statistics.null_count for group in groups)


def _count_remaining(run: Run, record: dict[str, Any], row_count: int) -> int:
    """An attempt saves its counts before it writes, so each row committed since then is one fewer to do."""
    if record.get("format") == 1 and (manifest_files := list_parquet_files(run.manifest)):
        # Format 1 saved its counts only at the end of an attempt. The manifest is what a killed one had to do.
        tables = map_files(lambda file: from_parquet(file.uri, ["id"]), manifest_files)
        unfinished = pa.concat_tables(tables).filter(~pc.field("id").isin(run.finished()["id"]))
        return unfinished.num_rows
    if "remaining" not in (counts := record.get("counts", {})):
        return 0
    replacement_count = sum(footer.num_rows for footer in read_footers(run.replacements))
    return max(0, counts["remaining"] - (row_count - counts["rows"]) - replacement_count)
