import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageDraw, PngImagePlugin

from revise_vqatd.data import images
from revise_vqatd.data.pictures import frame
from revise_vqatd.errors import RowError
from revise_vqatd.records import Framing
from tests.support.files import encode, picture

FRAMING = Framing(32, Image.Resampling.BICUBIC, (0.5,) * 3, (0.5,) * 3)
PHOTO = picture(0, (96, 64))


def difference(one, other):
    assert (one.mode, one.size) == ("RGB", other.size)
    return np.abs(np.asarray(one, float) - np.asarray(other.convert("RGB"), float)).mean()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "TIFF", "BMP"])
def test_every_ordinary_format(format):
    assert difference(images.decode(encode(PHOTO, format)), PHOTO) < 8


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK"])
def test_every_colour_mode(mode):
    stored = PHOTO.convert(mode)
    assert difference(images.decode(encode(stored, "TIFF")), stored) < 1


def test_16_bits_are_scaled_and_not_clipped():
    grey = PHOTO.convert("L")
    assert difference(images.decode(encode(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))), grey) == 0


@pytest.mark.parametrize("format", ["JPEG", "HEIF", "TIFF", "WEBP"])
def test_a_photo_stored_sideways_is_seen_upright(format):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    sideways = PHOTO.transpose(Image.Transpose.ROTATE_90)
    assert difference(images.decode(encode(sideways, format, exif=exif.tobytes())), PHOTO) < 8


@pytest.mark.parametrize("ink", ["black", "white"])
def test_text_on_a_transparent_background_stays_legible(ink):
    image = Image.new("RGBA", (120, 40), (0, 0, 0, 0))
    ImageDraw.Draw(image).text((5, 5), "STOP", ink, font_size=28)
    darkest, lightest = images.decode(encode(image)).convert("L").getextrema()
    assert lightest - darkest > 150


@pytest.mark.parametrize("size", [(1, 1), (500, 1)])
def test_extreme_shapes_can_be_framed_and_cropped(size):
    for box in [(0, 0, 1, 1), (3 / 8, 3 / 8, 1, 1)]:
        assert frame(encode(Image.new("RGB", size, "red")), FRAMING, box) == b"\xff\0\0" * 32 * 32


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty image"),
        (b"<html>", "not an image"),
        (encode(picture(0, (400, 400)), "JPEG")[:3000], "broken image"),
    ],
    ids=["empty", "text", "half"],
)
def test_a_bad_file_names_its_cause(content, cause):
    with pytest.raises(RowError, match=f"^{cause}:"):
        images.decode(content)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("trailer", [b"", bytes(100), b"\xff\xc0 panorama data" * 50], ids=["none", "zeros", "data"])
def test_a_jpeg_without_its_end_marker_has_all_its_pixels(progressive, trailer):
    content = encode(PHOTO, "JPEG", progressive=progressive)
    assert images.decode(content[:-2] + trailer) == images.decode(content)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}], ids=str)
@pytest.mark.parametrize("padding", [b"", bytes(4000)], ids=["none", "zeros"])
def test_a_jpeg_cut_anywhere_in_its_pixels_is_an_error(options, padding):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 24, 3), dtype=np.uint8))
    content = encode(noise, "JPEG", **options)
    for size in range(content.index(b"\xff\xda"), len(content) - 4):
        with pytest.raises(RowError):
            images.decode(content[:size] + padding)


def test_large_png_metadata_is_no_obstacle():
    (text := PngImagePlugin.PngInfo()).add_text("workflow", "x" * 3_000_000, zip=True)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + bytes(2_000_000)
    content = encode(PHOTO.transpose(Image.Transpose.ROTATE_90), pnginfo=text, icc_profile=profile, exif=exif)
    assert difference(images.decode(content), PHOTO) == 0
    with pytest.raises(ValueError, match="MAX_TEXT_CHUNK"):
        Image.open(io.BytesIO(content))
    with pytest.raises(RowError, match="broken image"):
        images.decode(content[:-60])


def test_too_many_pixels_are_refused_from_the_header():
    with pytest.raises(RowError, match="too many pixels"):
        images.decode(encode(Image.new("1", (12_000, 11_000)))[:200])


@given(st.sampled_from(["JPEG", "PNG", "GIF", "WEBP"]), st.integers(0, 10_000), st.binary(min_size=1, max_size=4))
def test_damage_gives_a_picture_or_a_row_error(format, place, noise):
    content = bytearray(encode(PHOTO, format))
    content[(place := place % len(content)) : place + len(noise)] = noise
    try:
        assert images.decode(bytes(content)).mode == "RGB"
    except RowError as error:
        assert ": " in str(error)
