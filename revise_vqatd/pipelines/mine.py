"""Streams a run through the mining rules, into a JSON Lines file that `train` reads."""

import hashlib
import heapq
import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from revise_vqatd.data import storage
from revise_vqatd.data.gold import GoldAnswerError
from revise_vqatd.data.locations import read_image
from revise_vqatd.data.rows import digest
from revise_vqatd.data.run_images import verify_image
from revise_vqatd.data.run_status import count_remaining_rows, warn_about_orphans
from revise_vqatd.data.runs import Run, from_parquet, map_files, read_footers
from revise_vqatd.data.tables import JSON_LINES
from revise_vqatd.errors import RowError, UserError
from revise_vqatd.metrics.labels import resolve_stored_gold
from revise_vqatd.pipelines.cluster import connect
from revise_vqatd.pipelines.progress import Progress
from revise_vqatd.revise import mining

logger = logging.getLogger(__name__)

ASKED = ("id", "image", "question", "choices", "hint")
VERDICTS = pa.schema(
    {**dict.fromkeys(("dropped", "id", "wording", "line", "image_error"), pa.string()), "unverified": pa.bool_()}
)
UNUSABLE_IMAGE = "image is missing or has changed"
BLOCK_ROWS = 1000
MAX_LOCAL_ROWS = 50_000
"""Without an address, a run of at most this many rows is mined in this process, sooner than Ray would start."""
MIN_REPEATS = 3
ROWS_PER_REPEAT = 1000


@dataclass(frozen=True)
class Mining:
    run: str
    output: str
    shots: int | None = None
    min_confidence: float = mining.MIN_CONFIDENCE
    max_repeats: int | None = None
    """Of one explanation. By default, one row in a thousand, and at least three."""
    use_gold: bool = True
    seed: int = 0
    address: str | None = None
    held_out: frozenset[str] = frozenset()
    """The digests of pictures that must not be trained on."""


def mine(job: Mining, progress: Progress | None = None) -> dict[str, Any]:
    """Returns the counts of `rows`, of those `kept`, and of those `dropped` for each reason."""
    progress, run = progress or Progress(), Run(job.run)
    if storage.suffix(job.output) not in JSON_LINES:
        raise UserError(f"--output must end in .jsonl, not {job.output}")
    if not run.record() or not (files := run.files()):
        raise UserError(f"{run.folder} is not a run with results; give the --output of annotate")
    _refuse_to_overwrite(job.output)
    rows = sum(footer.num_rows for footer in read_footers(run.results))
    warn_about_orphans(run)
    if remaining_count := count_remaining_rows(run):
        logger.warning("%s is unfinished: %s rows remain, and are not mined", run.folder, f"{remaining_count:,}")
    dropped: Counter[str] = Counter()
    with ExitStack() as stack:
        if job.address or rows > MAX_LOCAL_ROWS:
            progress.stage("Starting Ray")
            stack.enter_context(connect(job.address))
            verdicts = _judge_on_ray(job, run, files, rows)
        else:
            verdicts = map_files(partial(_judge_file, job), files)
        output = stack.enter_context(storage.open_output(job.output))
        passed = _passed(verdicts, rows, dropped, progress)
        kept = 0
        for row in _drawn(
            _capped(passed, job.max_repeats or max(MIN_REPEATS, rows // ROWS_PER_REPEAT), dropped), job, dropped
        ):
            output.write(row["line"].encode() + b"\n")
            kept += 1
    return {"rows": kept + dropped.total(), "kept": kept, "dropped": dict((+dropped).most_common())}


def _refuse_to_overwrite(uri: str) -> None:
    """An earlier output of `mine` may be replaced. A table of someone's labels may not."""
    if storage.exists(uri):
        with storage.open_input(storage.stat(uri)) as stream:
            if (first := stream.readline()) and b'"mined": true' not in first:
                raise UserError(f"{uri} exists, and mine did not write it; use another --output")


def _judge_on_ray(job: Mining, run: Run, files: list[str], rows: int) -> Iterator[pa.Table]:
    import ray

    from revise_vqatd.pipelines import blocks
    from revise_vqatd.pipelines import pool as pools

    pools.require_visible_everywhere(pools.local_folders([run.results], from_parquet(files[0], ["image"])))
    size = max(1, BLOCK_ROWS * len(files) // max(rows, 1))
    judge = partial(_judge_block, job, ray.put(pa.array(files)), size)
    dataset = blocks.in_order(-(-len(files) // size), judge)
    try:
        yield from dataset.iter_batches(batch_size=None, batch_format="pyarrow")
    except (UserError, ray.exceptions.RayError) as error:
        raise pools.cause_of(error) from None


def _judge_block(job: Mining, files: Any, size: int, number: int) -> pa.Table:
    import ray

    return pa.concat_tables(_judge_file(job, uri) for uri in ray.get(files).slice(number * size, size).to_pylist())


def _judge_file(job: Mining, uri: str) -> pa.Table:
    verdicts: list[dict[str, Any]] = []
    image_digests: dict[str, str] = {}
    rows = from_parquet(uri, attention=False).to_pylist()
    for row, graded_row in zip(rows, _resolve_gold(rows) if job.use_gold else rows, strict=True):
        if reason := mining.fault(graded_row, job.min_confidence, use_gold=job.use_gold):
            verdicts.append({"dropped": reason})
            continue
        try:
            is_verified = not row["image"] or _verify_row_image(row, image_digests)
        except RowError as error:
            verdicts.append({"dropped": UNUSABLE_IMAGE, "image_error": f"row {row['id']}: {error}"})
            continue
        if (image_digest := image_digests.get(row["image"])) in job.held_out:
            verdicts.append({"dropped": "picture is in the validation set"})
        else:
            verdicts.append({**_kept(row, image_digest), "unverified": not is_verified})
    return pa.Table.from_pylist(verdicts, VERDICTS)


def _resolve_gold(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Copies of `rows` in which gold is a choice's text. A format 1 run may hold letters or indices."""
    copies = [dict(row) for row in rows]
    try:
        resolve_stored_gold(copies)
    except GoldAnswerError as error:
        raise UserError(
            f"row {rows[error.row_index]['id']}: `answers` {error}, and run annotate again; or pass --ignore-gold"
        ) from None
    return copies


def _verify_row_image(row: dict[str, Any], image_digests: dict[str, str]) -> bool:
    """`verify_image`, which reads each location once and adds its digest to `image_digests`."""
    if row["image"] not in image_digests:
        image_digests[row["image"]] = digest(read_image(row["image"]))
    return verify_image(row, image_digests[row["image"]])


def _kept(row: dict[str, Any], image_digest: str | None) -> dict[str, str]:
    """The model's own words take the place of the gold columns. `train` checks the image against its digest."""
    fields = {name: row[name] for name in ASKED} | {"image_digest": image_digest}
    fields |= {"answers": [row["answer"]], "explanations": [row["explanation"]], "mined": True}
    line = json.dumps({name: value for name, value in fields.items() if value is not None})
    return {"id": row["id"], "wording": mining.wording(row["explanation"]), "line": line}


def _passed(
    verdicts: Iterable[pa.Table], total: int, dropped: Counter[str], progress: Progress
) -> Iterator[dict[str, str]]:
    seen = passed_count = unverified_count = 0
    image_errors: list[str] = []
    for block in verdicts:
        dropped.update(block["dropped"].drop_null().to_pylist())
        yield from block.filter(block["dropped"].is_null()).to_pylist()
        seen += block.num_rows
        passed_count += block["dropped"].null_count
        image_errors = image_errors or block["image_error"].drop_null().to_pylist()
        unverified_count += block["unverified"].to_pylist().count(True)
        progress.advance("Mining", seen, max(seen, total))
    if image_errors:
        message = (
            f"cannot mine {dropped[UNUSABLE_IMAGE]:,} rows, such as {image_errors[0]}. "
            "Run annotate again with the current input, which updates the locations of moved images"
        )
        if dropped[UNUSABLE_IMAGE] > passed_count:
            raise UserError(message)
        logger.warning("%s", message)
    if unverified_count:
        logger.warning(
            "The images of %s rows were copied or modified since they were annotated, and a format 1 run has no "
            "digest to compare them with",
            f"{unverified_count:,}",
        )


def _capped(rows: Iterable[dict[str, str]], most: int, dropped: Counter[str]) -> Iterator[dict[str, str]]:
    counts: Counter[int] = Counter()
    for row in rows:
        counts[key := hash(row["wording"])] += 1
        if counts[key] > most:
            dropped["explanation is too common"] += 1
        else:
            yield row


def _drawn(rows: Iterable[dict[str, str]], job: Mining, dropped: Counter[str]) -> Iterable[dict[str, str]]:
    """A seeded choice of `shots` rows. A larger draw holds every smaller one."""
    if job.shots is None:
        return rows

    def rank(row: dict[str, str]) -> bytes:
        dropped["past --shots"] += 1
        return hashlib.sha256(f"{job.seed} {row['id']}".encode()).digest()

    chosen = heapq.nsmallest(job.shots, rows, key=rank)
    dropped["past --shots"] -= len(chosen)
    return chosen
