"""From an image in any accepted form to the square of pixels that a model sees."""

import hashlib
import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image

from revise_vqatd.data import embedded, storage
from revise_vqatd.data.images import decode
from revise_vqatd.data.locations import read_image
from revise_vqatd.errors import RowError, UserError
from revise_vqatd.records import Box, Framing, Picture

OVERSAMPLING = 2
"""A JPEG is shrunk while decoding only as far as leaves this many pixels for each one of the model's, each way."""
TIFF_MODES = frozenset({"CMYK", "F", "I", "LAB", "PA"})
"""Pillow modes that TIFF stores and PNG does not."""
CONVERTED_MODES = {"HSV": "RGB", "YCbCr": "RGB", "RGBX": "RGB", "RGBa": "RGBA", "La": "LA"}
"""Pillow modes that are converted before encoding, and the mode that each becomes."""


def read_image_bytes(image: object) -> bytes:
    """Returns the encoded bytes of a path, URI, bytes, Pillow image, NumPy array or Hugging Face struct.

    Pillow images and arrays are encoded losslessly. Any other type, or an unreadable image, raises a RowError.
    """
    image = embedded.content(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        return _encode_pillow_image(image)
    if isinstance(image, np.ndarray):
        return _encode_pillow_image(_convert_array(image))
    if isinstance(image, str) and embedded.is_inline(image):
        return embedded.to_bytes(image)
    if isinstance(image, str | os.PathLike):
        return read_image(_resolve_location(os.fsdecode(image)))
    raise RowError(
        f"not an image: expected a path, URI, bytes, Pillow image or NumPy array, got {type(image).__name__}"
    )


def compute_pixel_digest(image: Image.Image | np.ndarray) -> bytes:
    """Identifies the current content of a mutable image, several times faster than `read_image_bytes` encodes it."""
    if isinstance(image, np.ndarray):
        pixels, metadata = image.tobytes(), repr((image.shape, image.dtype))
    else:
        with _report_broken_image():
            pixels = image.tobytes()
            metadata = repr((image.size, image.mode, image.getpalette("RGBA"), image.info, dict(image.getexif())))
    return hashlib.sha256(pixels).digest() + hashlib.sha256(metadata.encode()).digest()


@contextmanager
def _report_broken_image() -> Iterator[None]:
    """Pillow reads lazily, so a corrupt or closed file fails when its pixels are first used."""
    try:
        yield
    except (OSError, ValueError, SyntaxError) as error:
        raise RowError(f"broken image: {error}") from error


def _resolve_location(location: str) -> str:
    if not location.strip():
        raise RowError("missing image: the path is empty")
    try:
        return storage.resolve(location)
    except UserError as error:
        raise RowError(f"image not fetched: {error}") from error


def _encode_pillow_image(image: Image.Image) -> bytes:
    file = io.BytesIO()
    with _report_broken_image():
        image.load()
        metadata = {"exif": image.getexif(), "icc_profile": image.info.get("icc_profile")}
        if image.mode in CONVERTED_MODES:
            image = image.convert(CONVERTED_MODES[image.mode])
        image.save(file, "TIFF" if image.mode in TIFF_MODES else "PNG", compress_level=0, **metadata)
    return file.getvalue()


def _convert_array(array: np.ndarray) -> Image.Image:
    """Converts an array of shape [height, width] or [height, width, channel], with 1 to 4 channels in RGB order."""
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)
    if not has_image_shape or not array.size or array.dtype.kind not in "biuf":
        raise RowError(
            "not an image: expected a numeric array of shape (height, width) or (height, width, 1 to 4 channels), "
            f"got shape {array.shape} and dtype {array.dtype}"
        )
    if array.dtype == np.uint8:
        return Image.fromarray(array)
    if array.ndim == 2 and array.dtype.kind != "b":  # `decode` scales single-channel images of any range.
        return Image.fromarray(array if array.dtype == np.uint16 else array.astype(np.float32))
    return Image.fromarray(_scale_to_uint8(array))


def _scale_to_uint8(array: np.ndarray) -> np.ndarray:
    """The full scale is 65535 for uint16, 1 for booleans and for floats that are at most 1, and otherwise 255."""
    minimum, maximum = array.min(), array.max()
    if array.dtype == np.uint16:
        full_scale = 65535
    elif array.dtype.kind in "bf" and maximum <= 1:
        full_scale = 1
    else:
        full_scale = 255
    if not 0 <= minimum <= maximum <= full_scale:
        raise RowError(
            f"not an image: expected {array.dtype} values from 0 to 1 or from 0 to 255, got {minimum} to {maximum}"
        )
    return (array.astype(np.float32) * (255 / full_scale)).round().astype(np.uint8)


def frame(original: bytes, framing: Framing, box: Box = (0, 0, 1, 1)) -> bytes:
    """The RGB pixels of `box`, cut from the file itself and stretched to the model's square."""
    left, top, right, bottom = box
    image = decode(original, at_least=math.ceil(OVERSAMPLING * framing.size / min(right - left, bottom - top)))
    region = (left * image.width, top * image.height, right * image.width, bottom * image.height)
    return image.resize((framing.size, framing.size), Image.Resampling(framing.resample), region).tobytes()


def prepare(original: bytes, framing: Framing) -> Picture:
    return Picture(frame(original, framing), original)
