"""Decides whether a stored result is about an input row's image, and finds such a result under another id."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import islice

from revise_vqatd.data.locations import Location, read_image
from revise_vqatd.data.rows import compute_embedded_version, digest
from revise_vqatd.data.run_images import OWN_QUESTION_NAMES, Row, has_embedded_image, has_image_version
from revise_vqatd.data.runs import IMAGE_DIGEST, IMAGE_SIZE, IMAGE_VERSION, map_files
from revise_vqatd.data.stores import MISSING
from revise_vqatd.errors import RowError

Digests = Mapping[str, str | None]
"""The content digest of each image location that was read, or None if it is unreadable."""

MAX_CANDIDATES = 8
"""Results without a digest that one row is compared with under each key. It keeps matching linear in time."""


class OrphanMatcher:
    """Gives each input row at most one stored result with the same prompt and image, and each result to one row."""

    def __init__(self, orphans: Iterable[Row], get_prompt: Callable[[Row], Hashable]) -> None:
        self._get_prompt = get_prompt
        self._candidates: dict[Hashable, dict[str, Row]] = defaultdict(dict)
        self._sizes: set[Hashable] = set()
        for result in orphans:
            for key in self._get_result_keys(result):
                self._candidates[key][result["id"]] = result
            if result.get(IMAGE_DIGEST):
                self._sizes.add((self._get_result_prompt(result), result[IMAGE_SIZE]))

    def match_rows(self, rows: Sequence[Row]) -> list[Row | None]:
        """Only an image that has the size of a result's image is read."""
        digests = digest_images(row for row in rows if (self._get_prompt(row), row[IMAGE_SIZE]) in self._sizes)
        return [self._match_row(row, digests) for row in rows]

    def _match_row(self, row: Row, digests: Digests) -> Row | None:
        prompt, content_digest = self._get_prompt(row), digests.get(row["image"])
        keys = _get_keys(prompt, row["image"], content_digest) if content_digest else []
        for key in (*keys, *_get_keys(prompt, row["image"], None)):
            for result in islice(self._candidates.get(key, {}).values(), MAX_CANDIDATES):
                if has_same_image(result, row, digests):
                    for result_key in self._get_result_keys(result):
                        del self._candidates[result_key][result["id"]]
                    return result
        return None

    def _get_result_keys(self, result: Row) -> list[Hashable]:
        return _get_keys(self._get_result_prompt(result), result["image"], result.get(IMAGE_DIGEST))

    def _get_result_prompt(self, result: Row) -> Hashable:
        is_generated = result.get("question_name") in OWN_QUESTION_NAMES
        return self._get_prompt({**result, "question": None} if is_generated else result)


def _get_keys(prompt: Hashable, location: str | None, content_digest: str | None) -> list[Hashable]:
    """Lookup keys, most specific first: the location's last path components, and then the content alone."""
    components = tuple((location or "").split("/"))
    depths = (3, 2, 1, 0) if content_digest else (3, 2, 1)
    return list(dict.fromkeys((prompt, content_digest, components[::-1][:depth]) for depth in depths))


def has_same_image(result: Row, row: Row, digests: Digests) -> bool:
    """`digests` must hold the row's image wherever `needs_image_digest` is true."""
    if result["image"] is None or row["image"] is None:
        return result["image"] == row["image"]
    if result.get(IMAGE_DIGEST):
        return not needs_image_digest(result, row) or digests[row["image"]] == result[IMAGE_DIGEST]
    if _get_image_name(result) == _get_image_name(row) and has_image_version(result, row[IMAGE_VERSION]):
        return True
    return row[IMAGE_VERSION] != MISSING and has_embedded_image(result, row["image"])


def needs_image_digest(result: Row, row: Row) -> bool:
    """False where there is no digest to compare with, or the row's version proves that the image is unchanged."""
    if not row["image"] or not result.get(IMAGE_DIGEST):
        return False
    is_same_file = (result["image"], result.get(IMAGE_VERSION)) == (row["image"], row[IMAGE_VERSION])
    return not is_same_file and row[IMAGE_VERSION] != compute_embedded_version(result[IMAGE_DIGEST], row["image"])


def digest_images(rows: Iterable[Row]) -> Digests:
    def digest_image(location: str) -> str | None:
        try:
            return digest(read_image(location))
        except RowError:
            return None

    locations = list(dict.fromkeys(row["image"] for row in rows if row["image"]))
    return dict(zip(locations, map_files(digest_image, locations), strict=True))


def _get_image_name(row: Row) -> str:
    """The base name of an image file or shard member. An image in a table's cell has the empty name."""
    location = Location.parse(row["image"])
    return "" if location.column else posixpath.basename(location.member or location.file)
