"""Asks each picture another picture's question, and counts the answers that `mine` would be sure enough to keep."""

import random
import tempfile
from pathlib import Path

import typer

from benchmarks.measure import measure, rows_of
from revise_vqatd.revise.mining import MIN_CONFIDENCE
from tests.support.files import results, write_lines


def main(files: list[Path], count: int = 100, seed: int = 0):
    rows = list({row["image"]: row for file in files for row in rows_of(file)}.values())
    random.Random(seed).shuffle(rows)
    pairs = [{"image": row["image"], "question": rows[n - 1]["question"]} for n, row in enumerate(rows[:count])]
    with tempfile.TemporaryDirectory() as folder:
        measure("annotate", write_lines(f"{folder}/pairs.jsonl", pairs), "--output", f"{folder}/run")
        sure = [row for row in results(f"{folder}/run").values() if row["confidence"] >= MIN_CONFIDENCE]
    print(f"{len(pairs) - len(sure)} of {len(pairs)} are below a confidence of {MIN_CONFIDENCE}. The others:")
    for row in sure:
        print(f"  {Path(row['image']).name}: {row['question']} {row['answer']}, because {row['explanation']}")


if __name__ == "__main__":
    typer.run(main)
