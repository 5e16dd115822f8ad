"""The most that this CPU could do on `benchmarks.speed`'s workloads: their operations, at its best int8 rate."""

import timeit
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch
import typer

import revise_vqatd
from benchmarks.measure import rows_of
from revise_vqatd.decoding import lanes, products
from revise_vqatd.decoding.decoder import Decoder
from revise_vqatd.revise.smolvlm import SmolVLM

GIGA_OPERATIONS = {"pictures": 215, "tokens": 0.63, "scored tokens": 0.095}
"""Of SmolVLM-500M: the vision tower and connector, the language model's layers, and its head."""


def best_rate():
    """Billions of operations a second: a bare product of the vision tower's shape on one core, times the cores."""
    product = products.pack(torch.randint(-63, 64, (3072, 768), dtype=torch.int8), torch.ones(3072))
    inputs = torch.randint(255, (1024, 768), dtype=torch.uint8)
    with lanes.threads(1):
        seconds = min(timeit.repeat(lambda: product(inputs), number=1, repeat=100))
    return 2 * 1024 * 768 * 3072 / seconds / 1e9 * torch.get_num_threads()


def count(rows, **settings):
    counts, read, encode = Counter(), Decoder._read, SmolVLM._encode_images

    def reading(decoder, questions):
        for feed in (feed for feeds in questions for feed in feeds):
            counts.update({"tokens": len(feed.tokens), "scored tokens": bool(feed.top) + len(feed.targets)})
        return read(decoder, questions)

    def encoding(backbone, images):
        encoded.extend(images)
        return encode(backbone, images)

    with patch.object(Decoder, "_read", reading), patch.object(SmolVLM, "_encode_images", encoding):
        encoded = []
        with revise_vqatd.load(**settings) as model:
            counts.clear(), encoded.clear()
            model.explain_batch((row["image"], revise_vqatd.Question.from_row(row)) for row in rows)
    return counts + Counter(pictures=len(encoded))


def main(one_per_image: Path, many_per_image: Path, limit: int = 32):
    rate, few = best_rate(), rows_of(one_per_image, limit)
    print(f"{rate:,.0f} billion operations a second")
    for title, (rows, settings) in {
        "One question per image": (few, {"max_steps": 1}),
        "Many questions per image": (rows_of(many_per_image, 2 * limit), {"max_steps": 1}),
        "Five beams": (few, {"max_steps": 1, "beams": 5}),
        "The default recursion": (few, {}),
    }.items():
        cost = sum(GIGA_OPERATIONS[kind] * number for kind, number in count(rows, **settings).items()) / len(rows)
        print(f"{title}: {cost:.0f} billion a question, so at most {rate / cost:.1f} a second", flush=True)


if __name__ == "__main__":
    typer.run(main)
