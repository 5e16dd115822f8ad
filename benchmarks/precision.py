"""What the default precision costs against fp32.

python -m benchmarks.precision scores QUESTIONS.jsonl --output FOLDER
python -m benchmarks.precision print PHOTOS.jsonl
"""

import random
from pathlib import Path
from typing import Annotated

import typer
from PIL import ImageDraw, ImageFont

import revise_vqatd
from benchmarks.measure import measure, phone_photo, rows_of
from revise_vqatd.metrics.comparison import compare
from revise_vqatd.metrics.results import read_results
from revise_vqatd.records import DEFAULT_MODEL, Question
from tests.support.files import encode, results

app = typer.Typer()
ALONE = 24
WORDS = ("HARBOR", "7315", "Lemon", "EXIT 48", "Bakery", "9062")
LETTER_HEIGHTS = (40, 55, 70, 100)
"""In pixels, of a photo that is 3,000 high."""


@app.command()
def scores(
    questions: Path,
    output: Annotated[Path, typer.Option(help="Keeps the runs, so that this resumes.")],
    model: str = DEFAULT_MODEL,
):
    for precision in ("fp32", "auto"):
        measure("annotate", questions, "--output", output / precision, "--model", model, "--precision", precision)
    found = compare(read_results(output / "fp32"), read_results(output / "auto"), metrics=["cider", "rouge_l"])["all"]
    print(f"{found['count']} rows; fp32, the default, and the difference with its 95% interval")
    for key in ("accuracy", "cider", "rouge_l"):
        sides = (found[side] for side in ("base", "new", "difference"))
        exact, usual, change = (side if key == "accuracy" else side["unfiltered"] for side in sides)
        low, high = change["intervals"][key]
        print(f"  {key}: {exact[key]:.1f}, {usual[key]:.1f}, {change[key]:+.1f} [{low:+.1f}, {high:+.1f}]")
    same, rows = 0, [row for _, row in sorted(results(output / "auto").items())]
    with revise_vqatd.load(model) as loaded:
        for row in random.Random(0).sample(rows, ALONE):
            [alone] = loaded.explain_batch([(row["image"], Question.from_row(row))])
            same += all(getattr(alone, key) == row[key] for key in ("answer", "explanation", "confidence"))
    print(f"Asked alone, {same} of {ALONE} rows give the run's answer, explanation and confidence, to the last bit")


@app.command("print")
def small_print(photos: Path, model: str = DEFAULT_MODEL):
    """Draws a sign on each photo, enlarged to 12 megapixels, and asks what it says."""
    draw, signs = random.Random(0), [(height, word) for height in LETTER_HEIGHTS for word in WORDS]
    pairs, said, read = [], {}, {}
    for (height, word), row in zip(signs, rows_of(photos), strict=False):
        pen, font = ImageDraw.Draw(photo := phone_photo(row["image"])), ImageFont.load_default(height / 0.7)
        left, top, right, bottom = pen.textbbox(place := (draw.randint(300, 3000), draw.randint(300, 2500)), word, font)
        pen.rectangle((left - height, top - height / 2, right + height, bottom + height / 2), "white")
        pen.text(place, word, "black", font)
        pairs.append((encode(photo, "JPEG", quality=90), "What does the white sign say?"))
    for precision in ("fp32", "auto"):
        with revise_vqatd.load(model, precision=precision) as loaded:
            answers = [result.answer.lower() for result in loaded.explain_batch(pairs)]
        said[precision] = dict(zip(signs, answers, strict=True))
        read[precision] = {sign for sign, answer in zip(signs, answers, strict=True) if sign[1].lower() in answer}
        print(
            precision,
            f"of {len(WORDS)} at each height:",
            {height: sum(own == height for own, _ in read[precision]) for height in LETTER_HEIGHTS},
        )
    for sign in sorted(read["fp32"] ^ read["auto"]):
        print(f"{sign}: fp32 read {said['fp32'][sign]!r}, and the default {said['auto'][sign]!r}")


if __name__ == "__main__":
    app()
