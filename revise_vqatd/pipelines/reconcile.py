"""Compares an input with a run's stored results, to decide which rows need the model. It needs no Ray.

A result stays valid while its prompt and its image's content are unchanged. Any other difference, such as a gold
answer, a carried column, an mtime or a location, is copied into the stored row.
"""

from collections.abc import Collection, Iterator, Sequence
from enum import IntEnum
from itertools import batched
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from revise_vqatd.data import storage
from revise_vqatd.data.locations import Location
from revise_vqatd.data.run_edits import conform_table, merge_schemas, overwrite_rows, rewrite_results
from revise_vqatd.data.run_images import Row, compute_input_digest, recover_image_digest
from revise_vqatd.data.runs import DIGEST, IMAGE_DIGEST, IMAGE_SIZE, IMAGE_VERSION, RESULT, Run, from_parquet, map_files
from revise_vqatd.data.stores import MISSING
from revise_vqatd.pipelines.matching import Digests, OrphanMatcher, digest_images, has_same_image, needs_image_digest

BATCH_ROWS = 2048
IMAGE_COLUMNS = ("image", IMAGE_VERSION, IMAGE_SIZE)


class RowState(IntEnum):
    """What a run has for one input row."""

    NEW = 0
    """No result."""
    FINISHED = 1
    """An answer for this prompt and image."""
    CHANGED = 2
    """An answer for another prompt or image."""
    FAILED = 3
    """An error for this prompt and image."""
    REPAIRED = 4
    """An error for another prompt or image."""


class Reconciliation:
    """The state of each input row. Constructing it only reads the run; `update_results` writes.

    `given_answer_column` names a column that is part of the prompt (Eq. 9).
    """

    def __init__(self, run: Run, table: pa.Table, given_answer_column: str | None = None) -> None:
        self.run, self.given_answer_column = run, given_answer_column
        self.rows = _add_input_digests(table)
        """The input rows, in the columns that a result file has."""
        self.states = np.full(table.num_rows, RowState.NEW, np.int8)
        self.missing_image_count = 0
        """Rows that keep their answer although their image is missing."""
        self.moved_count = 0
        """Rows that take the result of another id."""
        self._stored_schemas = run.read_schemas()
        self.schema = self._merge_schemas()
        """The one schema of all result files after `update_results`."""
        self._batches = self.rows.to_batches(BATCH_ROWS)
        self._batch_starts = np.cumsum([0, *map(len, self._batches)])
        self._updates: dict[str, int] = {}
        """For each stored id whose input columns are out of date, the index of its input row."""
        self._copied_ids: set[str] = set()
        """Those of `_updates` whose stored row also stays as it is."""
        self._obsolete_ids: set[str] = set()
        """Error rows to delete."""

        self._stored = run.finished()
        self._compare_by_id()
        orphans = self._stored.filter(~pc.field("id").isin(table["id"]))
        is_missing_image_error = pc.starts_with(orphans["error"], "missing image").fill_null(False)
        self._obsolete_ids |= set(orphans["id"].filter(is_missing_image_error).to_pylist())
        self.orphan_ids = set(orphans["id"].to_pylist()) - self._obsolete_ids
        """Stored rows that are not in the input. They are kept."""
        self._match_orphans()

    def get_mask(self, *states: RowState) -> npt.NDArray[np.bool_]:
        return np.isin(self.states, states)

    def needs_update(self) -> bool:
        return bool(self._updates or self._obsolete_ids)

    def update_results(self) -> None:
        """Gives every result file the current schema, and each valid result its current input columns."""
        if self._obsolete_ids:  # First, since a moved result may take the id of one.
            is_kept = ~pc.field("id").isin(list(self._obsolete_ids))
            rewrite_results(self.run, lambda table: table.filter(is_kept))
        if self._updates or any(schema != self.schema for schema in self._stored_schemas):
            rewrite_results(self.run, self._update_table)

    def _merge_schemas(self) -> pa.Schema:
        """A column that has only nulls on one side takes the other side's type."""
        stored = merge_schemas(self._stored_schemas)
        shared = [field for field in self.rows.schema if field.name in stored.names]
        conflicts = [field.name for field in shared if field.type != stored.field(field.name).type]
        null_in_input = [name for name in conflicts if self.rows[name].null_count == self.rows.num_rows]
        null_in_run = self.run.find_null_columns([name for name in conflicts if name not in null_in_input])
        fields = [stored.field(field.name) if field.name in null_in_input else field for field in self.rows.schema]
        output = pa.schema([*RESULT, (IMAGE_DIGEST, pa.string())])
        return merge_schemas([pa.schema(fields), output, pa.schema(f for f in stored if f.name not in null_in_run)])

    def _compare_by_id(self) -> None:
        stored_ids = self._stored["id"].combine_chunks()
        stored = self._stored.take(pc.index_in(self.rows["id"].cast(pa.large_string()), stored_ids))
        has_result = stored["id"].is_valid().to_numpy()
        has_error = stored["error"].is_valid().to_numpy()
        self.states[has_result] = np.where(has_error[has_result], RowState.FAILED, RowState.FINISHED)
        differs = pc.not_equal(stored[DIGEST], self.rows[DIGEST].cast(pa.large_string())).fill_null(False).to_numpy()
        indices = dict(zip(stored["id"].filter(differs).to_pylist(), np.flatnonzero(differs).tolist(), strict=True))
        for results in self._read_results(indices.keys()):
            own_indices = [indices[result["id"]] for result in results]
            rows = self._take_rows(own_indices).to_pylist()
            pairs = zip(results, rows, strict=True)
            digests = digest_images(row for result, row in pairs if needs_image_digest(result, row))
            for index, result, row in zip(own_indices, results, rows, strict=True):
                self._compare_row(index, result, row, digests)

    def _compare_row(self, index: int, result: Row, row: Row, digests: Digests) -> None:
        is_image_missing = row[IMAGE_VERSION] == MISSING and result["image"] is not None and not result["error"]
        has_same_prompt = self._get_prompt(result, row) == self._get_prompt(row)
        if has_same_prompt and (is_image_missing or has_same_image(result, row, digests)):
            self.missing_image_count += is_image_missing
            # Without its image a result keeps its stored location, so only another column makes it out of date.
            ignored = (*IMAGE_COLUMNS, DIGEST, "question")
            if not is_image_missing or any(result.get(name) != row[name] for name in row if name not in ignored):
                self._updates[result["id"]] = index
        else:
            self.states[index] = RowState.REPAIRED if result["error"] else RowState.CHANGED

    def _match_orphans(self) -> None:
        """Ids change, as derived ones do in a move, so rows with no answer are matched to orphans by content."""
        indices = np.flatnonzero(self.get_mask(RowState.NEW, RowState.REPAIRED)).tolist()
        if not self.orphan_ids or not indices:
            return
        orphans = [result for results in self._read_results(self.orphan_ids) for result in results]
        matcher, matches = OrphanMatcher(orphans, self._get_prompt), {}
        for batch in batched(indices, BATCH_ROWS, strict=False):
            rows = self._take_rows(batch).to_pylist()
            for index, row, result in zip(batch, rows, matcher.match_rows(rows), strict=True):
                if result:
                    matches[index] = result
                if result and self.states[index] == RowState.REPAIRED:
                    self._obsolete_ids.add(row["id"])
        # If most rows match, the input has moved. If few do, it is another input that has some duplicate images.
        if 2 * len(matches) < min(len(orphans), len(indices)):
            self._copied_ids = _find_ids_with_image(list(matches.values()))
        for index, result in matches.items():
            self.states[index] = RowState.FAILED if result["error"] else RowState.FINISHED
            self._updates[result["id"]] = index
        self.orphan_ids -= self._updates.keys() - self._copied_ids
        self.moved_count = len(matches) - len(self._copied_ids)

    def _get_prompt(self, row: Row, input_row: Row | None = None) -> tuple[Any, ...]:
        """All that the model is given besides the image. A generated question is identified by its name.

        A stored `row` holds its generated question, so the `input_row` with its id tells whether it is one.
        """
        is_generated = input_row["question"] is None if input_row else row["question"] is None
        question = row.get("question_name") if is_generated else row["question"]
        given_answer = row.get(self.given_answer_column) if self.given_answer_column else None
        return question, tuple(row["choices"] or ()), row["hint"] or "", given_answer

    def _read_results(self, ids: Collection[str]) -> Iterator[list[Row]]:
        """The stored rows with these ids, without their heat maps, a file at a time."""

        def read_file(uri: str) -> list[Row]:
            table = from_parquet(uri, attention=False)
            results = table.filter([row_id in ids for row_id in table["id"].to_pylist()]).to_pylist()
            return list(map(recover_image_digest, results))

        return filter(None, map_files(read_file, self.run.files() if ids else []))

    def _take_rows(self, indices: Sequence[int]) -> pa.Table:
        """`Table.take` would first concatenate every chunk, which is slow and overflows past 2 GB."""
        positions = np.asarray(indices, np.int64)
        batch_numbers = np.searchsorted(self._batch_starts, positions, "right") - 1
        batches = [
            self._batches[number].take(positions[batch_numbers == number] - self._batch_starts[number])
            for number in np.unique(batch_numbers)
        ]
        by_batch = np.argsort(batch_numbers, kind="stable")
        return pa.Table.from_batches(batches, self.rows.schema).take(np.argsort(by_batch))

    def _update_table(self, table: pa.Table) -> pa.Table:
        table = _add_image_digests(table, self.schema)
        stored_ids = table["id"].to_pylist()
        positions = np.array([position for position, key in enumerate(stored_ids) if key in self._updates], np.int64)
        if not len(positions):
            return table
        originals = table.filter([row_id in self._copied_ids for row_id in stored_ids])
        indices = [self._updates[stored_ids[position]] for position in positions]
        values = self._take_rows(indices).drop_columns("question")  # It is equal, or the model generated it.
        keeps_image = np.array(pc.equal(values[IMAGE_VERSION], MISSING)) & (self.states[indices] == RowState.FINISHED)
        # A stored row that keeps its image columns differs from its input row, so it must not get that row's digest.
        partial = values.filter(keeps_image).drop_columns([*IMAGE_COLUMNS, DIGEST])
        partial = partial.append_column(DIGEST, pa.repeat("", partial.num_rows))
        table = overwrite_rows(table, positions[keeps_image].tolist(), partial)
        table = overwrite_rows(table, positions[~keeps_image].tolist(), values.filter(~keeps_image))
        # A format 1 row that has moved can be verified only now, at its new location.
        return pa.concat_tables([_add_image_digests(table, self.schema), originals])


def _add_image_digests(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Conforms `table` to `schema`. Format 1 rows are verified first, as that needs their original columns."""
    conformed = conform_table(table, schema)
    lacks_digest = pc.and_(conformed[IMAGE_DIGEST].is_null(), conformed["image"].is_valid()).to_numpy()
    if not lacks_digest.any():
        return conformed
    results = map(recover_image_digest, table.drop_columns("steps").filter(lacks_digest).to_pylist())
    values = pa.Table.from_pylist(list(results), pa.schema([schema.field(IMAGE_DIGEST), schema.field(IMAGE_SIZE)]))
    return overwrite_rows(conformed, np.flatnonzero(lacks_digest).tolist(), values)


def _find_ids_with_image(results: Sequence[Row]) -> set[str]:
    """The ids of those `results` whose image file still exists, or that have no image."""
    uris = {result["id"]: Location.parse(result["image"]).file for result in results if result["image"]}
    files = dict(zip(uris, storage.stat_files(list(uris.values())), strict=True))
    return {result["id"] for result in results if not result["image"] or files[result["id"]].version != MISSING}


def _add_input_digests(table: pa.Table) -> pa.Table:
    batches = table.drop_columns(["_size", "_derived_id"]).to_batches(BATCH_ROWS)
    digests = [pa.array(map(compute_input_digest, batch.to_pylist()), pa.string()) for batch in batches]
    table = table.drop_columns("_derived_id").rename_columns({"_version": IMAGE_VERSION, "_size": IMAGE_SIZE})
    return table.append_column(DIGEST, pa.chunked_array(digests, pa.string()))
