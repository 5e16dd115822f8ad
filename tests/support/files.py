"""Seeded pictures and tables of questions."""

import io
import json
import random
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from revise_vqatd.data import storage
from revise_vqatd.data.locations import read_image
from revise_vqatd.data.rows import TEXTS, digest
from revise_vqatd.data.runs import DIGEST, IMAGE_DIGEST, RESULT, Run, to_parquet
from revise_vqatd.errors import RowError

COLOURS = ["red", "green", "blue"]
THINGS = ["square", "circle", "dog", "cat", "man", "woman", "street", "field", "sky", "water", "grass", "table"]


def picture(seed, size=(48, 40)):
    cells = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.NEAREST)


def encode(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def questions(folder, count, per_image=2):
    """Writes the pictures, and returns rows with gold columns. Every other row has choices."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    rows = []
    for number in range(count):
        draw, name = random.Random(number), f"{number // per_image}.png"
        if number % per_image == 0:
            picture(number).save(Path(folder, name))
        colour, (thing, other) = draw.choice(COLOURS), draw.sample(THINGS, 2)
        rows.append(
            {
                "id": f"q{number:06}",
                "image": name,
                "question": f"What color is the {thing}?",
                "choices": COLOURS if number % 2 else None,
                "answers": [colour],
                "explanations": [f"the {other} has {colour} stripes"],
            }
        )
    return rows


def results(run):
    """The rows of a run by id, read as a user's own tools would. An id that is there twice fails."""
    rows = pq.read_table(Run(str(run)).results).to_pylist()
    by_id = {row["id"]: row for row in rows}
    assert len(by_id) == len(rows)
    return by_id


def predictions(run):
    """What the model said about each row."""
    return {key: (row["answer"], row["explanation"], row["stopped"], row["error"]) for key, row in results(run).items()}


@cache
def digest_image(location):
    with suppress(RowError):
        return location and digest(read_image(location))


def write_run(folder, rows, rows_per_file):
    """A run as `annotate` would have left it, of rows that a model answered with confidence."""
    run = Run(folder)
    asked = {**dict.fromkeys(("id", "image", "question", "hint", DIGEST, IMAGE_DIGEST), pa.string()), "choices": TEXTS}
    asked |= {name: TEXTS for name in ("answers", "explanations") if name in rows[0]}
    result = {"answer": "dog", "confidence": 0.99, "stopped": "confident", "steps": [{"answer": "dog"}]}
    for start in range(0, len(rows), rows_per_file):
        some = [
            result | row | {IMAGE_DIGEST: digest_image(row.get("image"))} for row in rows[start : start + rows_per_file]
        ]
        table = pa.Table.from_pylist(some, pa.unify_schemas([pa.schema(asked), RESULT]))
        storage.write_bytes(f"{run.results}/{start:08}.parquet", to_parquet(table))
    run.save({"counts": {"rows": len(rows)}})
