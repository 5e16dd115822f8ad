"""Which files an input names: one file, a folder, a data set's folder, or a pattern."""

import logging
import posixpath
import re
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import bracex
from wcmatch import glob

from revise_vqatd.data import datasets, image_files, images, outputs, splits, storage, tables
from revise_vqatd.data.companions import is_metadata
from revise_vqatd.data.formats import get_format, is_compressed, records
from revise_vqatd.data.source import Source
from revise_vqatd.data.stores import File
from revise_vqatd.errors import UserError

WILDCARD = re.compile(r"[*?\[]")
EXCEL_LOCK_FILE = re.compile(r"/~\$[^/]*\.xls[xm]$")
MAX_BRACE_NAMES = 1_000_000
PREFERENCE: tuple[Collection[str], ...] = (
    images.EXTENSIONS.union(tables.SHARDS),
    tables.PARQUET,
    records.JSON_LINES + records.SPREADSHEETS,
    (".json",),
    records.WORKBOOKS,
    records.DELIMITED_TEXT,
)
"""Of many files, the first of these kinds that is there is read. The other tables are named in a warning."""
UNREADABLE_TABLES = (".xls", ".ods", ".arrow", ".feather", ".orc", ".avro", ".tgz")
MAX_NAMED_FILES = 5

logger = logging.getLogger(__name__)


class InputFiles(NamedTuple):
    files: list[File]
    """Images, shards or tables, in order."""
    root: str
    companions: list[File]
    """The images' sidecars and metadata tables."""
    is_split_selected: bool
    """Whether the files' paths have settled --split."""
    is_directory: bool = False
    """Whether the input is a whole directory, so that `companions` is complete."""


def find_files(source: Source) -> InputFiles:
    path = source.path
    with suppress(FileNotFoundError):
        file = storage.stat(path)
        return _select_split([_readable(file)], storage.parent(path), [], source.split)
    if is_directory := storage.exists(path):
        if annotations := _annotation_files(path, source.encoding):
            return _one_split(annotations, path, source.split)
        root, files = path, outputs.exclude_outputs(storage.list_files(path, hidden=False), path)
    elif WILDCARD.search(path) or "{" in path:
        root, files = _fixed_folder(path.partition("{")[0] + "*"), _matches(path)
        files = outputs.exclude_outputs(files, root) or files  # `runs/*/results/*.parquet` asks for outputs.
    else:
        raise UserError(f"no such file or folder: {path}")
    preferred, companions = _select_preferred(files, path)
    return _select_split(preferred, root, companions, source.split)._replace(is_directory=is_directory)


def _readable(file: File) -> File:
    """A lone file with another extension is taken for a picture if it decodes as one."""
    if storage.suffix(file.uri) not in images.EXTENSIONS and get_format(file.uri) not in tables.EXTENSIONS:
        try:
            images.decode(storage.read_bytes(file.uri, images.MAX_BYTES), at_least=1)
        except UserError:
            extensions = ", ".join(tables.EXTENSIONS)
            raise UserError(f"cannot read {file.uri}: give an image, a directory, or one of {extensions}") from None
    return file


def _select_preferred(files: list[File], path: str) -> tuple[list[File], list[File]]:
    """The files to read, and the companions of the images among them."""
    files = [file for file in files if not EXCEL_LOCK_FILE.search(file.uri)]
    uris = {file.uri for file in files}
    formats = [_get_readable_format(file.uri, uris) for file in files]
    extensions = next((extensions for extensions in PREFERENCE if not set(extensions).isdisjoint(formats)), None)
    if extensions is None:
        raise UserError(f"no images, uncompressed shards or tables in {path}")
    preferred = [file for file, extension in zip(files, formats, strict=True) if extension in extensions]
    others = [file for file, extension in zip(files, formats, strict=True) if extension not in extensions]
    companions = []
    if others and (loose_images := [file for file in preferred if storage.suffix(file.uri) in images.EXTENSIONS]):
        companions = [file for file in others if is_metadata(file.uri)]
        companions += [file for group in image_files.find_sidecars(loose_images, others).values() for file in group]
    read_uris = {file.uri for file in companions}
    table_formats = (*tables.EXTENSIONS, *UNREADABLE_TABLES)
    if skipped := [file.uri for file in others if file.uri not in read_uris and get_format(file.uri) in table_formats]:
        more = f" and {len(skipped) - MAX_NAMED_FILES:,} more" if len(skipped) > MAX_NAMED_FILES else ""
        logger.warning(
            f"reading {len(preferred):,} files such as {preferred[0].uri}, and not "
            f"{', '.join(skipped[:MAX_NAMED_FILES])}{more}. To read a table, give it as the input"
        )
    return preferred, companions


def _get_readable_format(uri: str, uris: set[str]) -> str | None:
    """None for a compressed image or shard, and for the compressed copy of a file in `uris`."""
    if not is_compressed(uri):
        return storage.suffix(uri)
    extension = get_format(uri)
    return None if extension in PREFERENCE[0] or posixpath.splitext(uri)[0] in uris else extension


def _fixed_folder(pattern: str) -> str:
    return storage.parent(WILDCARD.split(pattern, maxsplit=1)[0] + "*")


def _matches(pattern: str) -> list[File]:
    """Braces name files that must all be there. Wildcards take what they find."""
    try:
        names = bracex.expand(pattern, limit=MAX_BRACE_NAMES)
    except bracex.ExpansionLimitException:
        raise UserError(f"{pattern} names more than {MAX_BRACE_NAMES:,} files") from None
    listings: dict[tuple[str, bool], dict[str, File]] = {}
    found: dict[str, File] = {}
    for name in names:
        folder = _fixed_folder(name) if WILDCARD.search(name) else storage.parent(name)
        rest = name.removeprefix(folder).lstrip("/")
        deep = "/" in rest or "**" in rest
        if (folder, deep) not in listings:
            files = storage.list_files(folder, recursive=deep, hidden=False)
            listings[folder, deep] = {file.uri.removeprefix(folder).lstrip("/"): file for file in files}
        listing = listings[folder, deep]
        if WILDCARD.search(rest):
            matched = [listing[key] for key in glob.globfilter(listing, rest, flags=glob.GLOBSTAR)]
        elif not (matched := [listing[rest]] if rest in listing else storage.list_files(name, hidden=False)):
            raise UserError(f"no such file or folder: {name}")
        found |= {file.uri: file for file in matched}
    if not found:
        raise UserError(f"no file matches {pattern}")
    return list(found.values())


def _annotation_files(folder: str, encoding: str | None) -> list[File]:
    """The files at the top of a folder that have both a data set's names and its records."""
    files = {posixpath.basename(file.uri): file for file in storage.list_files(folder, recursive=False)}
    for layout in datasets.LAYOUTS:
        named = [files[name] for name in glob.globfilter(files, layout.files, flags=glob.BRACE | glob.IGNORECASE)]
        with suppress(UserError, StopIteration):
            if named and datasets.recognise(next(records.read_records(named[0], layout.keys, encoding))) is layout:
                return named
    return []


def _one_split(files: list[File], directory: str, split: str | None) -> InputFiles:
    selected = _select_split(files, directory, [], split)
    if len(selected.files) > 1:
        names = ", ".join(posixpath.basename(file.uri) for file in selected.files)
        raise UserError(f"{directory} has several splits ({names}): choose one with --split, or give its file")
    return selected


def _select_split(files: list[File], root: str, companions: list[File], split: str | None) -> InputFiles:
    """All `files` if no path names `split`. A `split` column must then select the rows."""
    selected = [] if split is None else splits.select_files(files, root, split)
    return InputFiles(selected or files, root, companions, bool(selected))
