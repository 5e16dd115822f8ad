"""How long a user waits, for every command and interface. Each time is the whole wait, with start-up."""

import csv
import json
import random
import tarfile
import tempfile
import time
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import typer

import revise_vqatd
from benchmarks.measure import phone_photo, rows_of
from revise_vqatd.data.images import decode
from revise_vqatd.data.locations import read_image
from revise_vqatd.records import DEFAULT_MODEL
from tests.support import tiny
from tests.support.command import run
from tests.support.files import encode, results, write_lines, write_run
from tests.support.server import serving

QUESTION = "What is in the picture?"
FEW, MANY_PICTURES, MANY_ROWS = 12, 2_000, 100_000
TWO_STEPS = {
    "revise": {"steps": 2, "batch_size": 4, "train_vision": False, "feature_cache": True},
    "vqatd": {"stages": [{"part": part, "steps": 2, "batch_size": 4} for part in ("autoencoder", "denoiser")]},
}


@contextmanager
def timed(*title):
    began = time.perf_counter()
    yield
    print(f"{', '.join(map(str, title))}: {time.perf_counter() - began:.1f} s", flush=True)


def formats(folder, photos):
    """The same question about the same JPEGs, as each kind of input."""
    (folder / "photos").mkdir(parents=True)
    rows = [{"id": str(n), "image": f"photos/{n}.jpg", "question": QUESTION} for n in range(len(photos))]
    with tarfile.open(folder / "rows.tar", "w") as shard, (folder / "rows.csv").open("w", newline="") as sheet:
        csv.writer(sheet).writerows([rows[0].keys(), *(row.values() for row in rows)])
        for row, photo in zip(rows, photos, strict=True):
            (folder / row["image"]).write_bytes(photo)
            shard.add(folder / row["image"], row["image"])
    write_lines(folder / "rows.jsonl", rows)
    cells = [photo + b"%d" % number for number, photo in enumerate(photos)]  # Equal bytes would be decoded once.
    pq.write_table(pa.Table.from_pylist(rows).set_column(1, "image", pa.array(cells)), folder / "rows.parquet")
    tables = {kind: [folder / f"rows.{kind}"] for kind in ("jsonl", "csv", "parquet")}
    return tables | {kind: [folder / kind, "--question", QUESTION] for kind in ("photos", "rows.tar")}


def three_questions(rows):
    """Each about a picture that the model has not seen."""
    long = " ".join(row["question"] for row in rows)[:3000]
    return {
        "one question": (read_image(rows[0]["image"]), QUESTION),
        "12 megapixels": (encode(phone_photo(rows[1]["image"]), "JPEG", quality=90), QUESTION),
        "3,000 characters": (read_image(rows[2]["image"]), f"{long} {QUESTION}"),
    }


def ask(models, rows, folder):
    for name, model in models.items():
        run("ask", rows[3]["image"], QUESTION, "--model", model)
        for title, (photo, question) in three_questions(rows).items():
            (folder / "photo").write_bytes(photo)
            with timed("ask", name, title):
                run("ask", folder / "photo", question, "--model", model)


def api(models, rows, _):
    repeated = [(row["image"], other["question"]) for row in rows[4:8] for other in rows[:8]]
    for name, model in models.items():
        with revise_vqatd.load(model) as loaded:
            loaded.explain(rows[3]["image"], QUESTION)
            for title, pair in three_questions(rows).items():
                with timed("API", name, title):
                    loaded.explain(*pair)
            with timed("API", name, "32 shuffled rows about 4 pictures"):
                loaded.explain_batch(random.Random(0).sample(repeated, len(repeated)))


def http(models, rows, _):
    began = time.perf_counter()
    with serving(*(f"--model={name}={model}" for name, model in models.items())) as server:
        print(f"serve, both models, until ready: {time.perf_counter() - began:.1f} s")
        for name in models:
            server.explain(read_image(rows[3]["image"]), QUESTION, model=name)
            for title, pair in three_questions(rows).items():
                with timed("HTTP", name, title):
                    server.explain(*pair, model=name).raise_for_status()


def annotate(models, rows, folder):
    inputs = formats(folder, [encode(decode(read_image(row["image"])), "JPEG") for row in rows[:FEW]])
    for name, model in models.items():
        for kind, words in inputs.items():
            with timed("annotate", name, f"{FEW} rows", kind):
                run("annotate", *words, "--output", folder / name / kind, "--model", model)
        answered = [row | results(folder / name / "csv")[str(n)] for n, row in enumerate(rows[:FEW])]
        look_through(folder / name / "run", answered, name)


def large(_, rows, folder):
    """A tiny model, so that the rest is what is timed."""
    photos = [encode(decode(read_image(row["image"])).resize((640, 480)), "JPEG") for row in rows[:50]]
    model = tiny.smolvlm(folder / "model", terse=True)
    for kind, words in formats(folder, list(islice(cycle(photos), MANY_PICTURES))).items():
        with timed("annotate", "tiny model", f"{MANY_PICTURES:,} pictures", kind):
            run("annotate", *words, "--output", folder / "runs" / kind, "--model", model, "--max-steps", 1)
    draw, words = random.Random(0), " ".join(row["explanations"][0] for row in rows).split()
    made = [
        {**rows[n * len(rows) // MANY_ROWS], "id": str(n), "explanation": " ".join(draw.choices(words, k=10))}
        for n in range(MANY_ROWS)
    ]
    look_through(folder / "run", made, "made-up results")


def look_through(folder, rows, name):
    write_run(str(folder), rows, rows_per_file=500)
    for words in (("mine", "--output", folder / "mined.jsonl", "--ignore-gold"), ("evaluate",), ("report",)):
        with timed(words[0], name, f"{len(rows):,} rows"):
            run(words[0], folder, *words[1:])


def train(_, rows, folder):
    source = write_lines(folder / "rows.jsonl", rows[:8])
    for kind, recipe in TWO_STEPS.items():
        (folder / "recipe.yaml").write_text(json.dumps(recipe))
        with timed("train", kind, "8 rows, 2 steps of each stage"):
            run("train", kind, source, "--recipe", folder / "recipe.yaml", "--output", folder / kind)


PARTS = {part.__name__: part for part in (ask, api, http, annotate, large, train)}


def main(questions: Path, vqatd: str, part: list[str] = tuple(PARTS)):
    """QUESTIONS has photos and gold explanations. VQATD is a trained model's folder."""
    for name in part:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[name]({"revise": DEFAULT_MODEL, "vqatd": vqatd}, rows_of(questions), Path(folder))


if __name__ == "__main__":
    typer.run(main)
