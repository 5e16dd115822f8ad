"""`annotate` against its peers, on the same questions, in one run. Loading a model is left out on every side."""

import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Annotated

import torch  # noqa: F401 (before our package, so that the peers keep OpenMP's own settings)
import typer

from benchmarks.measure import measure, rows_of
from benchmarks.peers.batches import Row
from benchmarks.peers.llama import llama_cpp
from benchmarks.peers.one_pass import OnePass
from benchmarks.peers.recursion import Recursion
from revise_vqatd import Question, models
from revise_vqatd.data.locations import read_image
from revise_vqatd.data.pictures import prepare
from revise_vqatd.metrics.answers import credit
from revise_vqatd.records import DEFAULT_MODEL
from tests.support.files import results


def describe(name, rows, rate):
    """A choice is matched loosely, because the peers write it freely."""
    accuracy = 100 * mean(credit(row["answer"], row["answers"]) for row in rows)
    words = mean(len(row["explanation"].split()) for row in rows)
    print(f"  {name}: {rate:.2f} a second, accuracy {accuracy:.1f}, {words:.1f} words", flush=True)


def race(title, path, count, peers, options):
    rows, rates = rows_of(path, count), []
    print(f"{title}, {len(rows)} rows")
    for name, peer in peers.items():
        began, answered = time.perf_counter(), peer(rows)
        rates.append(len(rows) / (time.perf_counter() - began))
        describe(name, answered, rates[-1])
    with tempfile.TemporaryDirectory() as run:
        rate = measure("annotate", path, "--output", run, "--limit", count, *options).printed["questions_per_s"]
        describe("annotate", results(run).values(), rate)
    print(f"  {rate / max(rates):.2f}× the fastest peer", flush=True)


def recur(loop, rows):
    pictures = {image: prepare(read_image(image), loop.framing) for image in {row["image"] for row in rows}}
    loop(asked := [Row(pictures[row["image"]], Question.from_row(row)) for row in rows])
    last = (own.steps[-1] for own in asked)
    return [row | {"answer": s.answer, "explanation": s.explanation} for row, s in zip(rows, last, strict=True)]


def main(
    one_per_image: Path,
    many_per_image: Path,
    limit: int = 32,
    model: str = DEFAULT_MODEL,
    gguf: Annotated[Path | None, typer.Option(help="The model's files for llama-server, which is then a peer.")] = None,
):
    loop, once = OnePass(model), ["--model", model, "--max-steps", 1]
    with llama_cpp(gguf) if gguf else nullcontext() as llama:
        peers = {"transformers": partial(loop, beams=1)} | ({"llama.cpp": llama} if llama else {})
        for peer in peers.values():
            peer(rows_of(one_per_image)[-1:])
        race("One question per image", one_per_image, limit, peers, once)
        race("Many questions per image", many_per_image, 2 * limit, peers, once)
    race("Five beams", one_per_image, limit, {"transformers": partial(loop, beams=5)}, [*once, "--beams", 5])
    peers = {"transformers": partial(recur, Recursion(models.find(model).fetch(paper=False)))}
    race("The default recursion", one_per_image, limit, peers, ["--model", model])


if __name__ == "__main__":
    typer.run(main)
