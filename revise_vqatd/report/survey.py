"""Counts what a report plots, and draws the rows for its gallery, in bounded time and memory."""

import logging
import random
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from revise_vqatd.data.gold import GoldAnswerError
from revise_vqatd.data.runs import IMAGE_DIGEST, READERS, STEP_ANSWERS, Run, from_parquet
from revise_vqatd.metrics.answers import credit, normalise
from revise_vqatd.metrics.labels import resolve_stored_gold
from revise_vqatd.metrics.summary import convergence

logger = logging.getLogger(__name__)

Row = dict[str, Any]
SURVEYED_ROWS = 50_000
BINS = 10
COUNTED = ["answer", "answers", "choices", "confidence", "stopped", "error", STEP_ANSWERS, IMAGE_DIGEST]


@dataclass
class Survey:
    rows: int = 0
    whole: bool = True
    """False where only some of the run's files were read."""
    changed: int = 0
    accuracy: float | None = None
    errors: Counter[str] = field(default_factory=Counter)
    convergence: dict[str, Any] | None = None
    confidence: Counter[int] = field(default_factory=Counter)
    credits: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    """Of the rows with gold answers, by their bin of confidence."""
    gallery: list[Row] = field(default_factory=list)


def survey(run: Run, shown: int, seed: int) -> Survey:
    """Changed answers and errors are rare, so beside `shown` rows of any kind, a quarter as many of each are drawn."""
    draw, files, found = random.Random(seed), run.files(), Survey()
    draw.shuffle(files)
    rows: list[Row] = []
    with ThreadPoolExecutor(READERS) as pool:
        while files and len(rows) < SURVEYED_ROWS:
            some, files = files[:READERS], files[READERS:]
            for uri, table in zip(some, pool.map(lambda uri: from_parquet(uri, COUNTED), some), strict=True):
                rows += ({**row, "place": (uri, number)} for number, row in enumerate(table.to_pylist()))
        _resolve_gold(rows)
        for row in rows:
            _count(found, row)
        found.rows, found.whole, found.convergence = len(rows), not files, convergence(rows)
        graded = [row["credit"] for row in rows if row["credit"] is not None]
        found.accuracy = fmean(graded) if graded else None
        kinds = [(rows, shown), *(([row for row in rows if row[key]], -(-shown // 4)) for key in ("changed", "error"))]
        drawn = {row["place"]: row for some, count in kinds for row in draw.sample(some, min(count, len(some)))}
        by_file = defaultdict(list)
        for (uri, _), row in drawn.items():
            by_file[uri].append(row)
        found.gallery = [row for some in pool.map(_complete, by_file, by_file.values()) for row in some]
    found.gallery.sort(key=lambda row: row["id"])
    return found


def _resolve_gold(rows: list[Row]) -> None:
    """A format 1 run may hold gold as letters or indices. If they are ambiguous, no row is graded."""
    try:
        resolve_stored_gold(rows)
    except GoldAnswerError as error:
        logger.warning("The report shows no accuracy: `answers` %s", error)
        for row in rows:
            row["answers"] = None


def _count(found: Survey, row: Row) -> None:
    answers = [step["answer"] for step in row["steps"] or () if step["answer"]]
    row["changed"] = len(answers) > 1 and normalise(answers[0]) != normalise(answers[-1])
    row["credit"] = credit(row["answer"], row["answers"], row.get("choices")) if row.get("answers") else None
    found.changed += row["changed"]
    if row["error"]:
        found.errors[row["error"].partition(":")[0]] += 1
        return
    found.confidence[place := min(BINS - 1, int(row["confidence"] * BINS))] += 1
    if row["credit"] is not None:
        found.credits[place].append(row["credit"])


def _complete(uri: str, rows: list[Row]) -> list[Row]:
    """Adds every column, and keeps the stored row by itself under `stored`, for verifying its image."""
    stored_rows = from_parquet(uri).take([row["place"][1] for row in rows]).to_pylist()
    return [
        stored | row | {"steps": stored["steps"], "stored": stored}
        for row, stored in zip(rows, stored_rows, strict=True)
    ]
