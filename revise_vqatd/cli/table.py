"""`revise-vqatd table`"""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from revise_vqatd.cli import options
from revise_vqatd.metrics.options import TITLES
from revise_vqatd.records import DEFAULT_MODEL, Placement

SUBSETS = {"filtered": "right answers", "base_wrong": "first wrong"}


def table(
    number: Annotated[int, Argument(min=1, max=7, help="Of the table in the ReVisE paper.")],
    data_set: Annotated[Literal["vqax", "esnlive", "aokvqa", "vcr"], Argument(help="Whose figures to compare with.")],
    train: Annotated[str, Option(metavar="INPUT", help="The rows to fine-tune and self-train on.")],
    test: Annotated[str, Option(metavar="INPUT", help="The rows to score.")],
    output: Annotated[str, Option(help="A folder or URI for the models and runs. Tables may share one.")],
    recipe: options.RecipeFile = None,
    limit: Annotated[int | None, Option(min=1, help="Score only the first N test rows.")] = None,
    mine_limit: Annotated[int | None, Option(min=1, help="Mine only the first N training rows.")] = None,
    metric: options.Metrics = None,
    corenlp: Annotated[Path | None, Option(help="SPICE: the folder of CoreNLP 3.6.0's jars.")] = None,
    judge_url: Annotated[str | None, Option(help="G-Eval: an OpenAI-compatible base URL.")] = None,
    judge_model: Annotated[str | None, Option(help="G-Eval: the model to ask there.")] = None,
    images: options.Images = None,
    model: options.ModelName = DEFAULT_MODEL,
    precision: options.PrecisionName = "auto",
    paper: Annotated[bool, Option("--paper", help="Always on.", hidden=True)] = True,
    address: options.Address = None,
    workers: options.Workers = None,
    device: options.DeviceName = "auto",
    as_json: options.Json = False,
) -> None:
    """Rerun one of the paper's tables under --paper, beside its published figures."""
    from revise_vqatd.cli.display import Bar
    from revise_vqatd.data.source import Source
    from revise_vqatd.metrics.options import Options
    from revise_vqatd.pipelines.tables import Experiment, rerun

    scoring: dict[str, Any] = {"metrics": options.metric_names(metric), "corenlp": corenlp}
    scoring |= {"judge_url": judge_url, "judge_model": judge_model}
    Options(**scoring)  # A misspelt metric is refused before the work, not after it.
    experiment = Experiment(
        number,
        data_set,
        Source(train, images=images),
        Source(test, images=images),
        output,
        model,
        recipe,
        limit=limit,
        mine_limit=mine_limit,
        precision=precision,
        scoring=scoring,
        placement=Placement(address, workers, device),
    )
    with Bar() as bar:
        result = rerun(experiment, bar)
    if as_json:
        print(json.dumps(result))
    else:
        _print(result)


def _print(result: dict[str, Any]) -> None:
    from rich import box
    from rich.table import Table

    from revise_vqatd.cli.display import out, plain

    first = next(iter(result["rows"].values()))
    keys = [key for key in first["published"] if first["all"][key] is not None]
    shown = Table("", "Rows", "Accuracy", *(TITLES[key] for key in keys), box=box.SIMPLE_HEAD, pad_edge=False)
    sides = {"published": "published", "subset": SUBSETS[result["scope"]], "all": "all rows"}
    for label, row in result["rows"].items():
        shown.add_row(label, style="bold")
        for side, name in sides.items():
            figures = ("" if row[side].get(key) is None else f"{row[side][key]:.1f}" for key in ("accuracy", *keys))
            shown.add_row(f"  {name}", str(row[side].get("count", "")), *figures)
    out.print(f"Table {result['table']}: {result['title']}")
    out.print(plain(f"Ours: {result['model']} on {result['test']}."))
    out.print(f"Published: BLIP-2 on the test split, {SUBSETS[result['scope']]} only.")
    out.width = max(out.width, 120)
    out.print(shown, soft_wrap=False)
    for line in (
        *(f"{name} found {rows} rows to train on." for name, rows in result["shots"].items()),
        *result["notes"],
    ):
        out.print(plain(line))
