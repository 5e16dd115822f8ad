"""The engine in fp32, all questions in one batch, against transformers on each by itself. Real weights."""

from pathlib import Path

import typer

import revise_vqatd
from benchmarks.measure import rows_of
from revise_vqatd import Question, models
from revise_vqatd.data.images import decode
from revise_vqatd.data.locations import read_image
from revise_vqatd.records import DEFAULT_MODEL
from tests.support import reference


def main(files: list[Path], limit: int = 4, model: str = DEFAULT_MODEL):
    pairs = [
        (decode(read_image(row["image"])), Question.from_row(row)) for file in files for row in rows_of(file, limit)
    ]
    plain = reference.SmolVLM(models.find(model).fetch(paper=False).base)
    for beams in (1, 5):
        with revise_vqatd.load(model, precision="fp32", max_steps=1, beams=beams) as engine:
            ours = [(r.answer, r.explanation, r.truncated) for r in engine.explain_batch(pairs)]
        theirs = [plain.first_pass(image, question, beams) for image, question in pairs]
        different = [pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]]
        print(
            f"{beams} beams: {len(pairs) - len(different)} of {len(pairs)} the same", *different, sep="\n", flush=True
        )


if __name__ == "__main__":
    typer.run(main)
