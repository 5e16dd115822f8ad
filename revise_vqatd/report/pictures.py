"""Heat maps: as overlays for a page, and as one picture of all of a result's steps."""

import base64
import io
import math
import textwrap
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from revise_vqatd.data.images import decode
from revise_vqatd.records import Result, Step

RAMP = np.array([(12, 14, 40, 150), (70, 30, 120, 120), (230, 80, 60, 110), (255, 235, 120, 130)])
"""RGBA, from the coldest cell to the hottest. The cold parts are dimmed, so that the hot ones stand out."""
OVERLAY = 48
PANEL, MARGIN, LINE, COLUMNS = 360, 16, 20, 4
LINE_CHARACTERS = 46


def heat_map(attention: Sequence[float]) -> Image.Image:
    """A small RGBA square, to be stretched over the picture. Colours are relative to this map's own range."""
    grid = np.reshape(np.array(attention, dtype=np.float32), (math.isqrt(len(attention)), -1))
    grid = (grid - grid.min()) / (np.ptp(grid) or 1)
    smooth = np.asarray(Image.fromarray(grid).resize((OVERLAY, OVERLAY), Image.Resampling.BICUBIC))
    channels = [np.interp(smooth, np.linspace(0, 1, len(RAMP)), channel) for channel in RAMP.T]
    return Image.fromarray(np.stack(channels, 2).astype(np.uint8))


def thumbnail(original: bytes, side: int) -> Image.Image:
    """Upright, as the model saw it."""
    image = decode(original, at_least=side)
    image.thumbnail((side, side))
    return image


def data_url(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "WEBP", quality=75, method=1)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"


def strip(original: bytes, result: Result, label: str) -> bytes:
    """A PNG with a panel for each step that has a heat map. The words of a step without one go under the last panel."""
    photo = thumbnail(original, PANEL).convert("RGBA")
    panels: list[tuple[Image.Image, list[str]]] = []
    for number, step in enumerate(result.steps, 1):
        if step.attention or not panels:
            panels.append((_panel(photo, step), []))
        panels[-1][1].extend(textwrap.wrap(f"{number}. {step.caption}", LINE_CHARACTERS))
    columns = min(COLUMNS, len(panels))
    heading = [
        line for text in (result.question, result.sentence) for line in textwrap.wrap(text, columns * LINE_CHARACTERS)
    ]
    footing = textwrap.wrap(f"Heat map: {label}.", columns * LINE_CHARACTERS)
    top, row = 2 * MARGIN + LINE * len(heading), photo.height + 2 * MARGIN + LINE * max(len(own) for _, own in panels)
    bottom = top + row * math.ceil(len(panels) / columns)
    sheet = Image.new("RGB", (MARGIN + columns * (PANEL + MARGIN), bottom + LINE * len(footing) + MARGIN), "white")
    _write(sheet, MARGIN, MARGIN, heading, "black")
    for index, (panel, caption) in enumerate(panels):
        left, upper = MARGIN + index % columns * (PANEL + MARGIN), top + index // columns * row
        sheet.paste(panel, (left, upper))
        _write(sheet, left, upper + photo.height + MARGIN // 2, caption, "black")
    _write(sheet, MARGIN, bottom, footing, "dimgray")
    sheet.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _panel(photo: Image.Image, step: Step) -> Image.Image:
    panel = photo.copy()
    if step.attention:
        panel.alpha_composite(heat_map(step.attention).resize(photo.size, Image.Resampling.BICUBIC))
    if step.box:
        corners = np.multiply(step.box, [photo.width - 1, photo.height - 1] * 2)
        ImageDraw.Draw(panel).rectangle(corners.tolist(), outline="white", width=2)
    return panel


def _write(sheet: Image.Image, left: int, top: int, lines: list[str], colour: str) -> None:
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for number, line in enumerate(lines):
        pen.text((left, top + number * LINE), line, colour, font)
