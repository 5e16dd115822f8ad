"""What the recursion gains, against a random crop, and how well confidence and mining pick right answers."""

from pathlib import Path
from statistics import mean
from typing import Annotated

import typer

from benchmarks.measure import measure
from revise_vqatd.metrics.answers import credit
from revise_vqatd.metrics.summary import evaluate
from tests.support.files import read_lines, results


def report_passes(name, rows):
    passes = evaluate(rows, metrics=())["passes"]
    low, high = passes["intervals"]["gain"]
    print(
        f"  {name}: {len(rows)} rows, {passes['accuracy'][0]:.1f} to {passes['accuracy'][-1]:.1f}, "
        f"{passes['gain']:+.1f} [{low:+.1f}, {high:+.1f}], "
        f"{passes['wrong_to_right']} wrong to right, {passes['right_to_wrong']} right to wrong"
    )


def report_free_answers(runs):
    rows, kept = [], []
    for run in runs:
        stored = results(run)
        if not any(row["choices"] for row in stored.values()):
            measure("mine", run, "--output", run / "mined.jsonl", "--ignore-gold")
            rows += stored.values()
            kept += [stored[row["id"]] for row in read_lines(run / "mined.jsonl")]
    scores, credits = evaluate(rows, metrics=()), [credit(row["answer"], row["answers"]) for row in kept]
    print(f"Free answers: first pass {scores['passes']['accuracy'][0]:.1f}, surest {scores['surest']['accuracy']:.1f}")
    print(f"Mined without gold: {len(kept)} of {len(rows)} rows, accuracy {100 * mean(credits):.1f}")


def main(files: list[Path], output: Annotated[Path, typer.Option(help="Keeps the runs, so that this resumes.")]):
    for look in ("attended", "random"):
        runs = [output / f"{file.parent.name}-{file.stem}-{look}" for file in files]
        peak = max(
            measure("annotate", f, "--output", r, "--look", look).peak_gb for f, r in zip(files, runs, strict=True)
        )
        print(f"--look {look}; peak memory {peak:.2f} GB")
        for run in runs:
            report_passes(run.name, list(results(run).values()))
        report_passes("pooled", [row for run in runs for row in results(run).values()])
        if look == "attended":
            report_free_answers(runs)


if __name__ == "__main__":
    typer.run(main)
