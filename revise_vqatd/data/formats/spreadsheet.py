"""CSV and TSV as spreadsheets save them. Every cell stays text, so 007 is not 7."""

import csv
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice

from revise_vqatd.data.formats import Place, Record, text_lines
from revise_vqatd.data.stores import File

DELIMITERS = ",;\t|"
TITLE_LINES = 20

csv.field_size_limit(1 << 30)


def read(file: File, expected: Collection[str], encoding: str | None = None) -> Iterator[Record]:
    """The rows below the header, which is the early line with the most `expected` names."""
    lines = text_lines(file, encoding)
    head = list(islice(lines, TITLE_LINES))
    titles, delimiter = _find_header(head, {name.lower() for name in expected})
    rows = _rows(file, chain(head[titles:], lines), delimiter, titles)
    yield from name_cells(file, rows, f"quote cells that hold {delimiter!r}")


def name_cells(file: File, rows: Iterable[tuple[Place, list[str]]], advice: str) -> Iterator[Record]:
    """Records from a header row and the rows below it. `advice` ends the error for a row that is too long."""
    header: list[str] = []
    for place, cells in rows:
        if not any(cells) or cells == header:
            continue
        if not header:
            header = cells
            if twice := [name for name, count in Counter(header).items() if name and count > 1]:
                raise place.error(file, f"two columns are named {twice[0]!r}")
            continue
        if any(cells[len(header) :]):
            raise place.error(file, f"{len(cells)} cells under {len(header)} names; {advice}")
        named = zip(header, chain(cells, [""] * len(header)), strict=False)
        yield place, {name or f"column_{n}": cell or None for n, (name, cell) in enumerate(named, 1) if name or cell}


def _rows(file: File, lines: Iterator[str], delimiter: str, titles: int) -> Iterator[tuple[Place, list[str]]]:
    """Strictly, because an unclosed quote would otherwise swallow the rows below it."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = titles + 1
    try:
        for cells in reader:
            yield Place("line", line_number, 0, sum(map(len, cells))), [cell.strip() for cell in cells]
            line_number = titles + reader.line_num + 1
    except csv.Error as error:
        problem = f'bad quoting ({error}); write a quote inside a quoted cell as ""'
        raise Place("line", line_number).error(file, problem) from None


def _find_header(lines: list[str], expected: set[str]) -> tuple[int, str]:
    """The header's index and delimiter. Where no line has an expected name, the header is the first with text."""
    splits = [
        (number, delimiter, names)
        for number, line in enumerate(lines)
        for delimiter in DELIMITERS
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        if (names := {cell.strip().lower() for cell in cells} - {""}) and not line.startswith("sep=")
    ]
    best = max(splits, key=lambda split: (len(split[2] & expected), -split[0], len(split[2])), default=(0, ","))
    return best[0], best[1]
