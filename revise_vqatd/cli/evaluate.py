"""The `evaluate` command, and the tables in which scores are printed."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from revise_vqatd.cli import options
from revise_vqatd.errors import UserError
from revise_vqatd.metrics.options import TITLES, Protocol

Scores = dict[str, Any]
_BAR_WIDTH = 30


def evaluate(
    run: Annotated[str, typer.Argument(metavar="RUN|FILE", help="A run of `annotate`, or a table of results.")],
    protocol: Annotated[Protocol, typer.Option(help="e-ViL's COCO scores, or ScienceQA's scores and groups.")] = "evil",
    against: Annotated[str | None, typer.Option(metavar="BASE", help="Compare with this run, row by row.")] = None,
    metric: options.Metrics = None,
    columns: options.Columns = None,
    encoding: options.Encoding = None,
    seed: Annotated[int, typer.Option(help="Of the bootstrap intervals.")] = 0,
    corenlp: Annotated[Path | None, typer.Option(help="SPICE: the folder of CoreNLP 3.6.0's jars.")] = None,
    bertscore_model: Annotated[str | None, typer.Option(help="BERTScore: a hub name or a folder.")] = None,
    bertscore_layer: Annotated[int | None, typer.Option(help="BERTScore: the layer to compare.")] = None,
    judge_url: Annotated[str | None, typer.Option(help="G-Eval: an OpenAI-compatible base URL.")] = None,
    judge_model: Annotated[str | None, typer.Option(help="G-Eval: the model to ask there.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Score answers and explanations against the gold columns."""
    from revise_vqatd.metrics import comparison, results, summary

    scoring = {
        "protocol": protocol,
        "metrics": options.metric_names(metric),
        "seed": seed,
        "corenlp": corenlp,
        "bertscore_model": bertscore_model,
        "bertscore_layer": bertscore_layer,
        "judge_url": judge_url,
        "judge_model": judge_model,
    }
    names = options.column_map(columns)
    if encoding and not any(results.is_text_file(path) for path in (run, against) if path):
        raise UserError("--encoding applies only to text files, not to a run, Parquet or xlsx")
    if against is None:
        scores = summary.evaluate(results.read_results(run, names, encoding), **scoring)
        scores["remaining"], show = _count_remaining(run), print_summary
    else:
        (base_rows, new_rows), notes = results.read_result_pair((against, run), names, encoding)
        scores, show = comparison.compare(base_rows, new_rows, **scoring), print_comparison
        scores["remaining"] = {"base": _count_remaining(against), "new": _count_remaining(run)}
        scores["notes"] += notes
    if as_json:
        print(json.dumps(scores, indent=2, allow_nan=False))
    else:
        show(scores)


def _count_remaining(path: str) -> int | None:
    """None for a file."""
    from revise_vqatd.data.run_status import count_remaining_rows
    from revise_vqatd.metrics.results import find_run

    return count_remaining_rows(run) if (run := find_run(path)) else None


def print_summary(scores: Scores) -> None:
    """Print what `metrics.summary.evaluate` returned."""
    _print(_summary(scores), scores["notes"])


def print_comparison(scores: Scores) -> None:
    """Print what `metrics.comparison.compare` returned."""
    _print(_comparison(scores), scores["notes"])


def _print(parts: Iterator[str | Table], notes: list[str]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    for part in (*parts, *notes):
        console.print(part, soft_wrap=isinstance(part, str))


def _summary(scores: Scores) -> Iterator[str | Table]:
    yield f"Rows: {scores['count']:,} ({scores['graded']:,} with gold answers, {scores['errors']:,} failed)"
    if scores.get("remaining"):
        yield _describe_remaining("The run", scores["remaining"])
    if scores["truncated"]:
        yield f"Rows truncated at a token limit: {scores['truncated']:,}"
    yield f"Accuracy: {_estimate(scores, 'accuracy')}"
    if surest := scores["surest"]:
        yield f"Accuracy of the surest {surest['percent']}%: {_estimate(surest, 'accuracy')}"
    if groups := scores["groups"]:
        rows = [(name, f"{group['count']:,}", _estimate(group, "accuracy")) for name, group in groups.items()]
        yield _table(("Group", "Rows", "Accuracy"), rows)
    if scores["unfiltered"]["count"]:
        sides = (scores["filtered"], scores["unfiltered"])
        yield _table(("Explanations", "Filtered (right answers)", "Unfiltered"), _score_rows(*sides))
    if (passes := scores["passes"]) and len(passes["accuracy"]) > 1:
        yield "Accuracy by pass: " + ", ".join(f"{accuracy:.2f}" for accuracy in passes["accuracy"])
        yield f"Gain over the first pass: {_estimate(passes, 'gain', '+')}; {_flips(passes)}"
    if convergence := scores["convergence"]:
        shares = {steps: rows / convergence["count"] for steps, rows in convergence["steps"].items()}
        shares["never"] = convergence["unsettled"] / convergence["count"]
        rows = [(steps, f"{share:.1%}", "#" * round(share * _BAR_WIDTH)) for steps, share in shares.items()]
        yield _table(("Settled at step", "Rows", ""), rows)
    yield "Brackets hold 95% bootstrap intervals."


def _comparison(scores: Scores) -> Iterator[str | Table]:
    for side, row_count in scores.get("remaining", {}).items():
        if row_count:
            yield _describe_remaining(f"The {side} run", row_count)
    if any(scores["unpaired"].values()):
        yield "Left out: {base:,} rows only in the base run, {new:,} only in the new one".format(**scores["unpaired"])
    yield from _describe_changes(scores["changes"])
    base, new = scores["all"]["base"], scores["all"]["new"]
    if not (base["graded"] or base["unfiltered"]["count"]):
        yield f"All paired rows: {scores['count']:,}. Neither run has gold `answers` or `explanations`."
        yield _table(("", "Base", "New", ""), _count_rows(base, new))
        yield "Brackets hold 95% bootstrap intervals."
        return
    for key, title in (("all", "All paired rows"), ("base_wrong", "Rows that the base got wrong")):
        part = scores[key]
        yield f"{title}: {part['count']:,}; {_flips(part)}"
        if not part["count"]:
            continue
        base, new, difference = part["base"], part["new"], part["difference"]
        rows = [
            *_count_rows(base, new),
            ("Accuracy", _value(base, "accuracy"), _value(new, "accuracy"), _estimate(difference, "accuracy", "+")),
        ]
        for subset in ("unfiltered", "filtered") if key == "all" else ("unfiltered",):
            rows.append((f"Rows, {subset}", f"{base[subset]['count']:,}", f"{new[subset]['count']:,}", ""))
            rows += [
                (f"  {name}", _value(base[subset], k), _value(new[subset], k), _estimate(difference[subset], k, "+"))
                for k, name in _computed(base[subset], new[subset])
            ]
        yield _table(("", "Base", "New", "Difference"), rows)
    if groups := scores["groups"]:
        group_rows = [
            (
                name,
                f"{group['count']:,}",
                _value(group, "base"),
                _value(group, "new"),
                _estimate(group, "difference", "+"),
            )
            for name, group in groups.items()
        ]
        yield _table(("Group", "Rows", "Base", "New", "Difference"), group_rows)
    yield "Brackets hold 95% bootstrap intervals. Rows that the base got wrong flatter any change: judge by all rows."


def _describe_remaining(subject: str, row_count: int) -> str:
    return (
        f"{subject} is unfinished: {row_count:,} {'row remains' if row_count == 1 else 'rows remain'}, not scored here"
    )


def _describe_changes(changes: Scores) -> Iterator[str]:
    for key in ("answers", "explanations"):
        if changes[key] is not None:
            yield f"Changed {key}, %: {_estimate(changes, key)}"
    if changes["base_confidence"] is not None:
        yield f"Mean confidence: {_value(changes, 'base_confidence')} base, {_value(changes, 'new_confidence')} new"


def _count_rows(base: Scores, new: Scores) -> list[tuple[str, ...]]:
    """The table rows for failed and truncated results."""
    rows = []
    for key, title in (("errors", "Failed rows"), ("truncated", "Truncated rows")):
        if base[key] is not None or new[key] is not None:
            rows.append((title, *("n/a" if side[key] is None else f"{side[key]:,}" for side in (base, new)), ""))
    return rows


def _score_rows(filtered: Scores, unfiltered: Scores) -> list[tuple[str, str, str]]:
    return [
        ("Rows", f"{filtered['count']:,}", f"{unfiltered['count']:,}"),
        *((name, _estimate(filtered, key), _estimate(unfiltered, key)) for key, name in _computed(unfiltered)),
    ]


def _computed(*sides: Scores) -> list[tuple[str, str]]:
    return [(key, title) for key, title in TITLES.items() if any(side[key] is not None for side in sides)]


def _table(headers: tuple[str, ...], rows: list[Any]) -> Table:
    table = Table(*headers, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    return table


def _flips(scores: Scores) -> str:
    return f"{scores['wrong_to_right']:,} wrong to right, {scores['right_to_wrong']:,} right to wrong"


def _value(scores: Scores, key: str, sign: str = "") -> str:
    return "n/a" if scores[key] is None else f"{scores[key]:{sign}.2f}"


def _estimate(scores: Scores, key: str, sign: str = "") -> str:
    interval = scores["intervals"].get(key)
    return _value(scores, key, sign) + (f" [{interval[0]:{sign}.1f}, {interval[1]:{sign}.1f}]" if interval else "")
