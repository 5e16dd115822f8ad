"""A task for VQA-TD that only the picture can solve: every question is the same, and asks for a swatch's colour."""

from pathlib import Path

import numpy as np
from PIL import Image

from revise_vqatd.data.source import Source
from revise_vqatd.pipelines.training.job import Training
from revise_vqatd.pipelines.training.recipe import Stage, VqaTdRecipe
from revise_vqatd.vqatd.design import Design
from tests.support import tiny
from tests.support.files import COLOURS, write_lines

QUESTION = "What is the color?"
THINGS = {"red": "a square", "green": "grass", "blue": "the sky"}


def swatch(seed):
    pixels = np.random.default_rng(seed).integers(0, 30, (64, 64, 3))
    pixels[..., seed % 3] += 220
    return Image.fromarray(pixels.astype(np.uint8))


def explanation(colour):
    return f"The image shows {THINGS[colour]}. Yes, it is {colour}."


def rows(folder, seeds):
    """Half of them have no choices."""
    Path(folder).mkdir(exist_ok=True)
    found = []
    for seed in seeds:
        swatch(seed).save(Path(folder, f"{seed}.png"))
        colour, choices = COLOURS[seed % 3], COLOURS if seed % 2 else None
        gold = {"answers": [colour], "explanations": [explanation(colour)]}
        found.append({"id": f"{seed:04}", "image": f"{seed}.png", "question": QUESTION, "choices": choices, **gold})
    return found


def training(folder):
    blind = {"id": "blind", "question": "How many?", "hint": "a dog", "answers": ["1"], "explanations": ["A dog."]}
    shape = {
        "slots": 4,
        "slot_width": 8,
        "layers": 2,
        "width": 32,
        "heads": 2,
        "signal": 1,
        "solver_steps": 4,
        "guidance": 0,
    }
    design = Design(text=tiny.t5(folder / "t5"), vision=tiny.detr(folder / "detr"), **shape)
    course = {"image_size": 64, "batch_size": 13, "micro_batch_size": 13}
    stages = [
        Stage(part="autoencoder", steps=120, learning_rate=4e-3, **course),
        Stage(part="denoiser", steps=200, learning_rate=6e-3, **course),
    ]
    source = Source(write_lines(folder / "rows.jsonl", [*rows(folder, range(24)), blind]))
    return Training(
        source, str(folder / "swatches"), recipe=VqaTdRecipe(design=design, stages=stages, precision="fp32")
    )
