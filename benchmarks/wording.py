"""Asks general questions in two wordings each, and compares confidence with the answer's probability."""

import random
from pathlib import Path
from statistics import median

import typer

import revise_vqatd
from benchmarks.measure import rows_of
from revise_vqatd.records import DEFAULT_MODEL

WORDINGS = (
    ("Was this photo taken indoors or outdoors?", "Is this indoors or outdoors?"),
    ("What is the weather like?", "How would you describe the weather conditions in this picture?"),
    ("What time of day is it?", "During which part of the day was the photograph captured?"),
    ("What is the main subject of this image?", "Which object is most prominent?"),
    ("What is the dominant colour?", "Which colour covers most of the frame?"),
)


def main(files: list[Path], count: int = 20, seed: int = 0, model: str = DEFAULT_MODEL):
    images = sorted({row["image"] for file in files for row in rows_of(file)})
    questions = [question for wordings in WORDINGS for question in wordings]
    pairs = [(image, question) for image in random.Random(seed).sample(images, count) for question in questions]
    with revise_vqatd.load(model) as loaded:
        results = loaded.explain_batch(pairs)
    print("Median confidence, median probability of the final answer, their difference, and the question:")
    for question in questions:
        question_results = [result for result in results if result.question == question]
        confidence = median(result.confidence for result in question_results)
        probability = median(result.steps[-1].probability for result in question_results)
        print(f"  {confidence:.3f} {probability:.3f} {confidence - probability:+.3f} {question}")


if __name__ == "__main__":
    typer.run(main)
