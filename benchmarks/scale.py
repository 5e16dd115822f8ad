"""Time per row and peak memory of `annotate`, `mine` and `train` as the input grows, with a tiny model."""

import tempfile
from pathlib import Path

import typer

from benchmarks.measure import measure
from revise_vqatd.data import storage
from tests.support import tiny
from tests.support.files import questions, write_lines, write_run
from tests.support.s3 import serve_s3

ROWS_PER_FILE = 500
QUESTIONS_PER_IMAGE = 10
TRAINING_IMAGES = 50
"""moto answers about 200 requests a second, so the rows on S3 share a few pictures."""


def annotate(folder, model, count):
    path = write_lines(folder / "rows.jsonl", questions(folder, count, QUESTIONS_PER_IMAGE))
    return measure("annotate", path, "--output", folder / "run", "--model", model, "--max-steps", 1)


def mine_and_train(folder, model, count, bucket):
    """A random model's explanations are not worth keeping, so the run to mine is written directly."""
    pool = questions(folder, TRAINING_IMAGES, per_image=1)
    storage.copy_tree(folder, f"{bucket}/photos")
    rows = [
        {"id": str(n), "image": f"{bucket}/photos/{row['image']}", "question": "What?", "explanation": f"spot {n}"}
        for n in range(count)
        for row in [pool[n * len(pool) // count]]
    ]
    write_run(f"{bucket}/run", rows, ROWS_PER_FILE)
    yield "mine", measure("mine", f"{bucket}/run", "--output", f"{bucket}/mined.jsonl")
    (folder / "recipe.yaml").write_text("{epochs: 1, batch_size: 256, micro_batch_size: 256, train_vision: false}")
    options = ["--output", f"{bucket}/model", "--model", model, "--recipe", folder / "recipe.yaml"]
    yield "train", measure("train", "revise", f"{bucket}/mined.jsonl", *options)


def main(stage: list[str] = ("annotate", "train"), size: list[int] = (10_000, 100_000)):
    with tempfile.TemporaryDirectory() as scratch, serve_s3() as server:
        model = tiny.smolvlm(Path(scratch, "model"), terse=True)
        for count in size:
            found = {}
            if "annotate" in stage:
                found["annotate"] = annotate(Path(scratch, f"asked-{count}"), model, count)
            if "train" in stage:
                found |= mine_and_train(Path(scratch, f"taught-{count}"), model, count, server.new_bucket())
            for name, (printed, seconds, peak) in found.items():
                rate = f", {1000 / printed['questions_per_s']:.2f} ms a row" if name == "annotate" else ""
                print(f"{name}, {count:,} rows: {seconds:.0f} s in all{rate}, peak {peak:.2f} GB", flush=True)


if __name__ == "__main__":
    typer.run(main)
