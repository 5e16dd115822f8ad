"""Coloured boxes that stand for VCR's references to people and objects (ReVisE, Appendix B)."""

import io
import json
from collections.abc import Sequence

from PIL import ImageDraw

from revise_vqatd.data import images
from revise_vqatd.errors import RowError

COLOURS = {
    "red": (255, 0, 0),
    "yellow": (255, 255, 0),
    "blue": (0, 0, 255),
    "green": (0, 200, 0),
    "purple": (140, 0, 200),
    "orange": (255, 140, 0),
    "cyan": (0, 255, 255),
    "pink": (255, 130, 200),
    "brown": (130, 70, 20),
    "white": (255, 255, 255),
    "black": (0, 0, 0),
    "gray": (128, 128, 128),
}


def draw(picture: bytes, metadata: bytes, objects: Sequence[int]) -> bytes:
    """The picture with these objects of its VCR metadata outlined, in the order of COLOURS."""
    image = images.decode(picture)
    pen = ImageDraw.Draw(image)
    try:
        frame = json.loads(metadata)
        scale = (image.width / frame["width"], image.height / frame["height"]) * 2
        for number, colour in zip(objects, COLOURS.values(), strict=False):
            box = [edge * factor for edge, factor in zip(frame["boxes"][number], scale, strict=False)]
            pen.rectangle(box, outline=colour, width=max(2, max(image.size) // 128))
    except (ValueError, LookupError, TypeError, ZeroDivisionError) as error:
        raise RowError(f"broken boxes: the metadata beside the picture does not fit it ({error!r})") from error
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=95, subsampling=0)
    return encoded.getvalue()
