"""`revise-vqatd annotate`"""

import json
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from revise_vqatd.cli import options
from revise_vqatd.errors import UserError
from revise_vqatd.records import DEFAULT_MODEL, Placement, Settings

if TYPE_CHECKING:
    from revise_vqatd.pipelines.annotate import Outcome

SHOWN_ROWS = 8
ROW_NOTES = {
    "rows_without_image": "have no image, and were answered from their text alone",
    "rows_with_missing_image": "keep their result although their image is now missing",
    "rows_not_in_input": "of the run are not in this input, and are kept",
}


@options.grouped
def annotate(
    *,
    source: options.Input,
    output: Annotated[str, Option(metavar="RUN", help="A folder or URI. The same command resumes it.")],
    limit: Annotated[int | None, Option(min=1, help="Only the first N rows.")] = None,
    sample: Annotated[int | None, Option(min=1, help="A seeded pilot of N rows from all over the input.")] = None,
    estimate: Annotated[bool, Option("--estimate", help="Time a sample, and forecast the whole job.")] = False,
    price: Annotated[
        float | None, Option(min=0, help="For --estimate: what the hardware costs an hour.", show_default="1")
    ] = None,
    retry_errors: Annotated[bool, Option("--retry-errors", help="Try the rows with an error again.")] = False,
    redo_changed: Annotated[bool, Option("--redo-changed", help="Replace results whose input has changed.")] = False,
    questions: options.Questions = None,
    questions_file: options.QuestionsFile = None,
    columns: options.Columns = None,
    split: options.Split = None,
    images: options.Images = None,
    encoding: options.Encoding = None,
    fraction: options.Fraction = None,
    seed: options.Seed = 0,
    model: options.ModelName = DEFAULT_MODEL,
    settings: Settings,
    placement: Placement,
    as_json: options.Json = False,
) -> None:
    """Answer and explain every question of an input, on Ray Data."""
    from revise_vqatd.cli.display import Bar
    from revise_vqatd.data.source import Source
    from revise_vqatd.pipelines import annotate as pipeline

    if price is not None and not estimate:
        raise UserError("--price has no effect without --estimate")
    column_map = options.column_map(columns)
    job = pipeline.Annotation(
        Source(source, tuple(questions or ()), questions_file, column_map, split, images, fraction, seed, encoding),
        output,
        model,
        settings,
        limit=limit,
        sample=sample,
        estimate=estimate,
        retry_errors=retry_errors,
        redo_changed=redo_changed,
        placement=placement,
    )
    with Bar() as bar:
        outcome = pipeline.annotate(job, bar)
    forecast = outcome.forecast(1.0 if price is None else price) if estimate else None
    if as_json:
        print(json.dumps({**outcome.record, "added": outcome.added, "estimate": forecast}))
    else:
        _summarise(output, outcome, forecast)
    if outcome.failure:
        raise UserError(outcome.failure)


def _summarise(output: str, outcome: Outcome, forecast: dict[str, Any] | None) -> None:
    from revise_vqatd.cli.display import out, plain, show_rows
    from revise_vqatd.data.runs import Run

    run, record = Run(output), outcome.record
    counts = record["counts"]
    show_rows(run.head(SHOWN_ROWS))
    out.print()
    if outcome.added:
        out.print(
            f"Annotated {outcome.added:,} rows at {record['questions_per_s']:.2f} a second on {record['hardware']}."
        )
    elif not counts["remaining"]:
        out.print("Nothing to do: these rows are finished.")
    out.print(plain(f"{counts['rows']:,} rows, {counts['errors']:,} with an error, are in {run.results}"))
    for cause, count in record["errors"].items():
        out.print(plain(f"  {count:,} × {cause}"))
    for key, description in ROW_NOTES.items():
        if record[key]:
            out.print(f"{record[key]:,} rows {description}.")
    if forecast:
        duration = f"{hours:,.1f} hours" if (hours := forecast["hours"]) >= 1 else f"{60 * hours:.1f} minutes"
        out.print(
            f"The other {forecast['rows']:,} rows would take {duration} on {forecast['hardware']}, "
            f"and cost {forecast['cost']:,.2f} at a --price of {forecast['price']:g} an hour."
        )
    elif counts["remaining"]:
        out.print(f"{counts['remaining']:,} rows remain: run again, with no --sample, to annotate them.")
