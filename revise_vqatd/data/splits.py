"""Which split a file is in, by its path. A file is in at most one."""

import logging
import posixpath
import re
from collections import defaultdict

from revise_vqatd.data.stores import File

ALIASES = {"training": "train", "testing": "test", "dev": "val", "valid": "val", "validation": "val"}
STANDARD_NAMES = frozenset({*ALIASES, *ALIASES.values()})

logger = logging.getLogger(__name__)


def normalize_split(name: str) -> str:
    name = name.strip().lower()
    return ALIASES.get(name, name)


def select_files(files: list[File], root: str, split: str) -> list[File]:
    """The files whose outermost path component below `root` that names a split names this one."""
    names = sorted({*STANDARD_NAMES, split.lower()}, key=len, reverse=True)
    pattern = re.compile(rf"(?<![a-z])(?:{'|'.join(map(re.escape, names))})(?![a-z])", re.IGNORECASE)
    paths = [file.uri.removeprefix(root).lstrip("/") for file in files]
    directories = {directory: directory.split("/") for directory in map(posixpath.dirname, paths)}
    children = defaultdict(set)
    for components in directories.values():
        for depth, name in enumerate(components):
            children[tuple(components[:depth])].add(name.lower())

    def find_splits(name: str) -> set[str]:
        return set(map(normalize_split, pattern.findall(name)))

    def find_directory_splits(components: list[str]) -> set[str] | None:
        """None if the file's name decides."""
        shared_splits = None
        for depth, name in enumerate(components):
            siblings = children[tuple(components[:depth])]
            splits = find_splits(name)
            if len(splits) == 1 and (len(siblings) > 1 or pattern.fullmatch(name)):
                return splits
            if len(splits) == 1:
                shared_splits = shared_splits or splits  # Such as `dev_data/`, above `train/` and `test/`.
            elif not STANDARD_NAMES.isdisjoint(siblings):
                return set()  # Such as `unlabeled/`, beside `train/` and `test/`.
        return shared_splits

    directory_splits = {directory: find_directory_splits(components) for directory, components in directories.items()}
    expected = normalize_split(split)
    selected: list[File] = []
    ambiguous: list[File] = []
    for file, path in zip(files, paths, strict=True):
        directory, name = posixpath.split(path)
        splits = directory_splits[directory]
        splits = find_splits(name) if splits is None else splits
        if expected in splits:
            (selected if len(splits) == 1 else ambiguous).append(file)
        elif not splits and expected in find_splits(path):
            ambiguous.append(file)
    if selected and ambiguous:
        logger.warning(f"not reading {len(ambiguous):,} files whose split is unclear, such as {ambiguous[0].uri}")
    return selected
