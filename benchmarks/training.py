"""Steps a second of `train` with one worker, against a bare PyTorch loop, and with the feature cache."""

import json
import tempfile
from pathlib import Path

import typer

from benchmarks.measure import measure, rows_of
from revise_vqatd.data.source import Source
from revise_vqatd.pipelines.training.recipe import Recipe, read_recipe
from revise_vqatd.records import DEFAULT_MODEL
from tests.support import bare
from tests.support.files import write_lines


def main(source: Path, recipe: str = "jobs/revise-cpu.yaml", limit: int = 32, model: str = DEFAULT_MODEL):
    cached = read_recipe(recipe, Recipe())
    uncached, found = cached.model_copy(update={"feature_cache": False}), {}
    with tempfile.TemporaryDirectory() as folder:
        rows = write_lines(f"{folder}/rows.jsonl", rows_of(source, limit))
        for name, chosen in {"uncached": uncached, "cached": cached}.items():
            (file := Path(folder, f"{name}.yaml")).write_text(json.dumps(chosen.model_dump()))
            options = ["--output", f"{folder}/{name}", "--model", model, "--recipe", file, "--workers", 1]
            facts, seconds, _ = found[name] = measure("train", "revise", rows, *options)
            print(f"train, {name}: {facts['steps'] / facts['seconds']:.4f} steps a second, {seconds:.0f} s in all")
        facts, took = found["uncached"].printed, []
        bare.train(model, Source(rows), uncached.model_copy(update={"precision": facts["precision"]}), took)
    print(f"bare loop, uncached: {facts['steps'] / took[0]:.4f} steps a second")


if __name__ == "__main__":
    typer.run(main)
