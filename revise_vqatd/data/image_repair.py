"""Loads images that have all their pixels, but that Pillow's defaults refuse.

Pillow's own switches, LOAD_TRUNCATED_IMAGES and MAX_TEXT_CHUNK, are process-wide, and the first also accepts a file
that is cut inside its pixels. So the file's container is corrected instead, and Pillow decodes the result.
"""

import logging
import random
import re
import zlib
from collections.abc import Callable
from functools import cache

from PIL import Image

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
MAX_ICC_PROFILE_BYTES = 64 << 20
JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
JPEG_RESTART_MARKER = re.compile(rb"\xff[\xd0-\xd7]")
JPEG_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)
JPEG_SCAN_MARKER = 0xDA
ZERO_PADDING = bytes(8)
JPEG_FILLERS = [random.Random(seed).randbytes(4096).replace(b"\xff", b"") for seed in range(2)]
"""Noise without a marker, longer than any coded unit of pixels."""

Load = Callable[[bytes], Image.Image]

logger = logging.getLogger(__name__)


def load_repaired(data: bytes, load: Load) -> Image.Image | None:
    """For `data` on which `load` failed. None if there is no repair."""
    if data.startswith(PNG_SIGNATURE):
        return _load_png_without_text(data, load)
    return _load_jpeg_without_end_marker(data, load) if data.startswith(JPEG_START) else None


def is_zero_padded_jpeg(data: bytes) -> bool:
    """Whether the last scan runs into zeros, as after an interrupted download. Pillow would decode those as pixels."""
    if not (data.startswith(JPEG_START) and data.endswith(ZERO_PADDING)):
        return False
    last_scan = _find_last_scan(data)
    return last_scan.stop == len(data) if last_scan else not data.rstrip(b"\0").endswith(JPEG_END)


def _load_png_without_text(data: bytes, load: Load) -> Image.Image | None:
    """Drops the text chunks and passes the ICC profile separately: Pillow limits each to 1 MB."""
    kept_ranges, profile = [], None
    range_start, offset = 0, len(PNG_SIGNATURE)
    while (chunk_type := data[offset + 4 : offset + 8]).isalpha():
        end = offset + 12 + int.from_bytes(data[offset : offset + 4])
        if chunk_type in (*PNG_TEXT_CHUNKS, b"iCCP"):
            kept_ranges.append(data[range_start:offset])
            range_start = end
        if chunk_type == b"iCCP" and profile is None:
            compressed = data[offset + 8 : end - 4].partition(b"\0")[2][1:]
            profile = zlib.decompressobj().decompress(compressed, MAX_ICC_PROFILE_BYTES)
        offset = end
    if not kept_ranges:
        return None
    image = load(b"".join([*kept_ranges, data[range_start:]]))
    image.info["icc_profile"] = profile
    return image


def _load_jpeg_without_end_marker(data: bytes, load: Load) -> Image.Image | None:
    """Decodes with different bytes after the last scan. Equal pixels show that none depends on those bytes."""
    if (last_scan := _find_last_scan(data)) is None:
        return None
    scans = data[: last_scan.stop]
    if scans.endswith(ZERO_PADDING):
        scans = scans.rstrip(b"\0")
    restart_count = len(JPEG_RESTART_MARKER.findall(data, last_scan.start, last_scan.stop))
    next_restart = bytes([0xFF, 0xD0 + restart_count % 8])  # A file that is cut at a restart reads nothing without it.
    image = load(scans + JPEG_END)
    pixels = image.tobytes()
    if any(load(scans + noise + next_restart + noise + JPEG_END).tobytes() != pixels for noise in JPEG_FILLERS):
        return None
    _warn_of_end_marker()
    return image


@cache
def _warn_of_end_marker() -> None:
    logger.warning("a JPEG file has no end marker; all its pixels are there, so it is read")


def _find_last_scan(data: bytes) -> range | None:
    """The offsets of the scan that completes every component's 64 coefficients. None if no scan does."""
    offset = len(JPEG_START)
    component_count = 0
    completed: set[tuple[int, int]] = set()
    while marker := JPEG_MARKER.search(data, offset):
        offset = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        segment = data[marker.end() + 2 : offset]
        if offset > len(data) or len(segment) < 6:
            continue
        if marker[0][1] in JPEG_FRAME_MARKERS:
            component_count = segment[5]
        elif marker[0][1] == JPEG_SCAN_MARKER:
            first, last, approximation = segment[-3:]
            if approximation & 0x0F == 0:
                completed |= {(component, index) for component in segment[1:-3:2] for index in range(first, last + 1)}
            if len(completed) == 64 * component_count:
                next_marker = JPEG_MARKER.search(data, offset)
                return range(offset, next_marker.start() if next_marker else len(data))
    return None
