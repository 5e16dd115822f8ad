"""Data sets in their own layouts, known by the fields of their records."""

from collections.abc import Iterator
from itertools import chain

from revise_vqatd.data.columns import set_aside
from revise_vqatd.data.datasets import aokvqa, esnlive, scienceqa, vcr, vqax
from revise_vqatd.data.datasets.layout import Context, Layout
from revise_vqatd.data.formats import Record
from revise_vqatd.data.source import Source
from revise_vqatd.data.stores import File

LAYOUTS = (vqax.LAYOUT, aokvqa.LAYOUT, esnlive.CSV_LAYOUT, esnlive.JSON_LAYOUT, vcr.LAYOUT, scienceqa.LAYOUT)


def recognise(record: Record) -> Layout | None:
    return next((layout for layout in LAYOUTS if layout.keys <= record[1].keys()), None)


def convert(records: Iterator[Record], file: File, source: Source) -> Iterator[Record]:
    """A data set's records in our columns. Other tables pass through, as do those that the user maps."""
    if (first := next(records, None)) is None:
        return
    records = chain([first], records)
    layout = recognise(first)
    if layout is None or source.columns.get("image") or source.columns.get("question"):
        yield from records
        return
    context = Context(file.uri, source)
    published_keys = layout.keys.union(layout.other_keys)
    for place, fields in records:
        try:
            row = layout.convert(fields, context)
            added = {name: value for name, value in fields.items() if name not in published_keys}
            yield (
                place,
                row | {set_aside(name, fields) if name in row else name: value for name, value in added.items()},
            )
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            problem = f"no {error}" if isinstance(error, KeyError) else error
            raise place.error(file, f"not a record of {layout.name}: {problem}") from error
