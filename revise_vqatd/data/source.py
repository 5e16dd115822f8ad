"""What to read, as the user said it."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass, field

from revise_vqatd.errors import UserError

INPUT_COLUMNS = ("id", "image", "question", "choices", "hint", "answers", "explanations")


@dataclass(frozen=True)
class Source:
    path: str
    questions: tuple[str, ...] = ()
    """Asked of every image."""
    questions_file: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    """Our name to theirs. An empty name says that the input has no such column."""
    split: str | None = None
    images: str | None = None
    """Where a data set's photos are, or what a table's relative paths start from."""
    fraction: float | None = None
    seed: int = 0
    encoding: str | None = None
    """Of text tables and the questions file. None is UTF-8, or what a byte order mark declares."""

    def __post_init__(self) -> None:
        if unknown := [name for name in self.columns if name not in INPUT_COLUMNS]:
            raise UserError(f"--column takes OURS=THEIRS, and {unknown[0]!r} is not one of {', '.join(INPUT_COLUMNS)}")
        if self.fraction is not None and not 0 < self.fraction <= 1:
            raise UserError(f"--fraction must be above 0 and at most 1, not {self.fraction}")
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)  # Also raises for codecs that are not of text.
            except LookupError:
                raise UserError(f"--encoding {self.encoding!r} is unknown; use a codec name such as cp1252") from None
