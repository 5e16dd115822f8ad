"""The one decoder: from a file's bytes to the RGB picture that a viewer would show."""

import io
import struct
import warnings
from contextlib import suppress
from functools import lru_cache, partial

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from revise_vqatd.data import image_repair
from revise_vqatd.errors import RowError

MAX_PIXELS = 120_000_000
MAX_BYTES = 100_000_000

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "TIFF", "BMP", "JPEG2000", "PPM", "ICO", "QOI", "TGA")
EXTENSIONS = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".heic", ".heif", ".hif", ".gif"}
    | {".tif", ".tiff", ".bmp", ".jp2", ".j2k", ".jpx", ".pbm", ".pgm", ".ppm", ".pnm", ".ico", ".qoi", ".tga"}
)
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
WHITE, GREY = (255, 255, 255), (96, 96, 96)

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit.


def too_large(size: int) -> RowError:
    return RowError(f"image too large: {size:,} bytes; the limit is {MAX_BYTES:,}")


def decode(data: bytes, at_least: int | None = None) -> Image.Image:
    """The first frame: upright, opaque, in sRGB, without metadata. Bad data raises a RowError, "cause: detail".

    With `at_least`, a large JPEG is decoded at a half, a quarter or an eighth, keeping both sides that long.
    """
    if not data:
        raise RowError("empty image: the file has no bytes")
    if len(data) > MAX_BYTES:
        raise too_large(len(data))
    try:
        try:
            if image_repair.is_zero_padded_jpeg(data):
                raise OSError("image file is truncated and padded with zeros")
            image = _load(data, at_least)
        except OSError, ValueError, SyntaxError:
            if (repaired := image_repair.load_repaired(data, partial(_load, at_least=at_least))) is None:
                raise
            image = repaired
        turn = _turn(image)
        image = _to_rgb(image)
    except RowError, MemoryError:
        raise
    except Image.DecompressionBombError as error:
        raise RowError(f"too many pixels: the limit is {MAX_PIXELS:,}") from error
    except UnidentifiedImageError as error:
        raise RowError(f"not an image: no known format starts with {bytes(data[:12])!r}") from error
    except Exception as error:  # Each codec has its own ways to fail.
        raise RowError(f"broken image: {' '.join(str(error).split()) or type(error).__name__}") from error
    image = image.copy() if turn is None else image.transpose(turn)
    image.info = {}
    return image


def _load(data: bytes, at_least: int | None) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise RowError(f"too many pixels: {image.width:,}×{image.height:,}; the limit is {MAX_PIXELS:,}")
    if at_least:
        image.draft(None, (at_least, at_least))
    image.load()
    return image


def _turn(image: Image.Image) -> Image.Transpose | None:
    """What EXIF asks for. Viewers ignore EXIF that they cannot read."""
    with suppress(SyntaxError, ValueError, TypeError, OSError, struct.error):
        return UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _to_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    alpha = None
    if image.has_transparency_data:
        grey = image.mode in ("1", "L", "LA")
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
        image = image.convert("L" if grey else "RGB")
    elif image.mode == "P":
        image = image.convert("RGB")
    if isinstance(profile, bytes) and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is None:
        return image
    return Image.composite(image, Image.new("RGB", image.size, _background(image, alpha)), alpha)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """16 bits are scaled. Floats and 32 bits have no set range: the smallest usual one that fits, else their own."""
    values = np.array(image, dtype=np.float32)
    values[~np.isfinite(values)] = 0
    low, high = float(values.min()), float(values.max())
    ranges = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    top = next((top for top in ranges if low >= -0.05 * top and high <= 1.05 * top), None)
    low, high = (low, high) if top is None else (0, top)
    grey = Image.fromarray(((values - low) * (255 / (high - low or 1))).clip(0, 255).round().astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where the profile is sRGB already, or is broken or made for another mode, which viewers ignore."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(source).startswith(("sRGB IEC61966", "sRGB built-in")):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, ImageCms.PyCMSError:
        return None


def _background(image: Image.Image, alpha: Image.Image) -> tuple[int, int, int]:
    """White, unless much of the outline of what is drawn would vanish on it. Light and dark both show on grey."""
    opacity = np.asarray(alpha)
    drawn = opacity > opacity.max() // 2
    around = np.pad(drawn, 1, mode="edge")
    outline = drawn & ~(around[:-2, 1:-1] & around[2:, 1:-1] & around[1:-1, :-2] & around[1:-1, 2:])
    lightness = np.asarray(image.convert("L"))[outline]
    return GREY if lightness.size and (lightness >= 215).mean() > 0.25 else WHITE
