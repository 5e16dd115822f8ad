"""Matches a table's column names to INPUT_COLUMNS."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from revise_vqatd.data.formats import Chunk, Record, batch_records
from revise_vqatd.data.source import INPUT_COLUMNS


def set_aside(name: str, taken: Collection[str]) -> str:
    """A free name for an input column whose own is spoken for."""
    lower = {other.lower() for other in taken}
    name = f"input_{name}"
    return set_aside(name, taken) if name.lower() in lower else name


def _find_spellings(names: Collection[str], mapping: Mapping[str, str]) -> dict[str, list[str]]:
    """For each of INPUT_COLUMNS, the `names` that spell it, best first. `images` is a spelling of `image`."""
    by_key = defaultdict(list)
    for name in reversed(list(names)):
        by_key[name.strip().lower()].append(name)
    expected = {name: name for name in INPUT_COLUMNS if name not in mapping.values()} | dict(mapping)
    spellings = {
        canonical_name: sorted(by_key[source_name.lower()], key=lambda name: name != source_name)
        for canonical_name, source_name in expected.items()
        if source_name
    }
    if "image" in spellings and "image" not in mapping and "images" not in mapping.values():
        spellings["image"] += by_key["images"]
    return {canonical_name: found for canonical_name, found in spellings.items() if found}


def match_columns(names: Collection[str], mapping: Mapping[str, str]) -> dict[str, str]:
    """Maps each of INPUT_COLUMNS to its source name in `names`: as spelled, or else in any letter case."""
    return {canonical_name: spellings[0] for canonical_name, spellings in _find_spellings(names, mapping).items()}


def create_chunks(records: Iterable[Record], mapping: Mapping[str, str]) -> Iterator[Chunk]:
    """Where records spell one of INPUT_COLUMNS in different ways, they are given one spelling."""
    for batch in batch_records(records):
        rows = [fields for _, fields in batch]
        names = dict.fromkeys(name for row in rows for name in row)
        for best, *others in _find_spellings(names, mapping).values():
            for other in others:
                rows = [_rename_field(row, other, best) for row in rows]
                if not any(other in row for row in rows):
                    names.pop(other, None)
        yield Chunk([place for place, _ in batch], {name: [row.get(name) for row in rows] for name in names})


def _rename_field(row: dict[str, Any], old_name: str, new_name: str) -> dict[str, Any]:
    if old_name not in row or new_name in row:
        return row
    return {new_name if name == old_name else name: value for name, value in row.items()}
