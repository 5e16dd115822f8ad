"""What describes a data set, and where its photos are."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from revise_vqatd import cells
from revise_vqatd.data import storage
from revise_vqatd.data.source import Source


class Context:
    """What lies around an annotation file."""

    def __init__(self, uri: str, source: Source) -> None:
        self.folder, self.split = storage.parent(uri), source.split
        self.roots = [storage.resolve(source.images)] if source.images else [self.folder, storage.parent(self.folder)]
        self.cache: dict[Any, Any] = {}

    def photo(self, name: str, *folders: str) -> str:
        """`name` in the first of the usual `folders` that exists, or else directly in the first root."""
        if folders not in self.cache:
            places = (storage.join(root, folder) for root in self.roots for folder in (*folders, "images"))
            self.cache[folders] = next(filter(storage.exists, places), self.roots[0])
        return storage.join(self.cache[folders], name)


def select_choice(choices: list[Any], record: dict[str, Any], index_key: str) -> Any:
    """The item at the zero-based index in `record[index_key]`, which may have been saved as 1.0 or "1"."""
    index = cells.text(record[index_key]) or ""
    if not index.isdecimal() or int(index) >= len(choices):
        raise ValueError(f"`{index_key}` is {record[index_key]!r}; expected an index from 0 to {len(choices) - 1}")
    return choices[int(index)]


@dataclass(frozen=True)
class Layout:
    name: str
    files: str
    """A glob for the names that its authors gave the annotation files."""
    keys: frozenset[str]
    """The fields that mark one of its records."""
    convert: Callable[[dict[str, Any], Context], dict[str, Any]]
    """From one of its records to our columns."""
    other_keys: Collection[str] = ()
    """The other fields of the published files. A field that is in neither set was added by the user, and is kept."""
