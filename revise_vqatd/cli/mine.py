"""`revise-vqatd mine`"""

import json
from typing import Annotated, Any

from typer import Argument, Option

from revise_vqatd.cli import options
from revise_vqatd.revise.mining import MIN_CONFIDENCE


def mine(
    run: Annotated[str, Argument(metavar="RUN", help="The output of annotate.")],
    output: Annotated[str, Option(metavar="FILE.jsonl", help="An input for train.")],
    shots: Annotated[int | None, Option(min=1, help="Keep a seeded choice of this many rows.")] = None,
    min_confidence: Annotated[float, Option(min=0, max=1, help="For rows without gold answers.")] = MIN_CONFIDENCE,
    max_repeats: Annotated[
        int | None, Option(min=1, help="Of one explanation.", show_default="0.1% of the rows, at least 3")
    ] = None,
    ignore_gold: Annotated[bool, Option("--ignore-gold", help="Judge rows as if they had no gold answers.")] = False,
    seed: options.Seed = 0,
    address: options.Address = None,
    as_json: options.Json = False,
) -> None:
    """Pick the explanations of a run that are worth training on."""
    from revise_vqatd.cli.display import Bar
    from revise_vqatd.pipelines import mine as pipeline

    job = pipeline.Mining(run, output, shots, min_confidence, max_repeats, not ignore_gold, seed, address)
    with Bar() as bar:
        counts = pipeline.mine(job, bar)
    if as_json:
        print(json.dumps(counts))
    else:
        print_mined(counts)


def print_mined(counts: dict[str, Any]) -> None:
    print(f"Kept {counts['kept']:,} of {counts['rows']:,} rows." + (" Dropped:" if counts["dropped"] else ""))
    for reason, count in counts["dropped"].items():
        print(f"  {count:,} × {reason}")
