"""Locates the pretrained bases of a trained model, and verifies that they are the files it was trained on."""

import logging
import os
from fnmatch import fnmatch

from revise_vqatd.data import hub, storage
from revise_vqatd.errors import UserError

logger = logging.getLogger(__name__)

BASE_MAP_VARIABLE = "REVISE_VQATD_BASE_MAP"
"""`OLD=NEW` pairs, separated by semicolons. A base at or below the directory OLD is read from NEW."""

FileDigests = dict[str, str]


def compute_base_digests(name: str, revision: str) -> FileDigests | None:
    """What a trained model records about a base directory. None for a hub repository, which its revision pins.

    A trained model has its own copy of `first_stage/`, so that is left out.
    """
    if not hub.is_folder(name):
        return None
    digests = hub.compute_file_digests(name, revision)
    return {path: digest for path, digest in digests.items() if not path.startswith(f"{hub.FIRST_STAGE}/")}


def resolve_base(model: str, base: str, revision: str, expected: FileDigests | None) -> tuple[str, str]:
    """The current location and revision of `base`, from what the trained `model` recorded about it."""
    recorded_location = hub.locate(base)
    if not hub.is_folder(recorded_location):
        return recorded_location, revision
    location = _apply_base_map(recorded_location)
    if not storage.exists(location):
        raise UserError(
            f"the base of {model} is missing at {location}. "
            f"If it was moved, set {BASE_MAP_VARIABLE}={recorded_location}=NEW_DIRECTORY"
        )
    current_revision = hub.latest_revision(location)
    if storage.is_remote(location) and current_revision == revision:
        return location, revision  # On S3, a revision is a digest of ETags, which depend on the content.
    if expected is None:
        expected = _recall_digests(recorded_location, revision, location, current_revision)
    if expected is None:
        logger.warning(
            "Cannot verify the base of %s: the files at %s have other sizes or modification times than in training, "
            "and release 0.2.0 recorded no content digest. If its weights were replaced, the answers are wrong.",
            model,
            location,
        )
    elif changed_path := _find_changed_file(compute_base_digests(location, current_revision) or {}, expected):
        raise UserError(
            f"the base at {location} is not the one that {model} was trained on: {changed_path} differs. "
            f"Restore it, or set {BASE_MAP_VARIABLE}={recorded_location}=DIRECTORY to a copy of the original"
        )
    return location, current_revision


def _find_changed_file(actual: FileDigests, expected: FileDigests) -> str | None:
    """An added file counts only if it holds weights."""
    weight_files = {path for path in actual if any(fnmatch(path, pattern) for pattern in hub.WEIGHTS)}
    return next((path for path in sorted({*expected, *weight_files}) if actual.get(path) != expected.get(path)), None)


def _recall_digests(recorded_location: str, revision: str, location: str, current_revision: str) -> FileDigests | None:
    """For a model that recorded only sizes and mtimes: the base's digests, cached when those first matched."""
    cache_key = ("base", recorded_location, revision)
    digests = hub.read_cached_digests(cache_key)
    if digests is None and current_revision == revision and (digests := compute_base_digests(location, revision)):
        hub.write_cached_digests(cache_key, digests)
    return digests


def _apply_base_map(location: str) -> str:
    """The longest matching OLD applies."""
    replacements = {}
    for pair in filter(None, os.environ.get(BASE_MAP_VARIABLE, "").split(";")):
        # A recorded path may itself contain "=", so it is tried whole first.
        if pair.startswith(f"{location}="):
            old, new = location, pair.removeprefix(f"{location}=")
        else:
            old, _, new = pair.partition("=")
        if not old.strip() or not new.strip():
            raise UserError(f"{BASE_MAP_VARIABLE} takes OLD_DIRECTORY=NEW_DIRECTORY pairs, got {pair!r}")
        replacements[storage.resolve(old.strip())] = storage.resolve(new.strip())
    for old in sorted(replacements, key=len, reverse=True):
        if f"{location}/".startswith(f"{old}/"):
            return replacements[old] + location.removeprefix(old)
    return location
