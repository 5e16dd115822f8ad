"""Algorithm 2, end to end: annotate, mine, train, and compare the new model with the old. Every stage resumes."""

import json
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from revise_vqatd import models
from revise_vqatd.data import storage
from revise_vqatd.data.inputs import read_input, sample
from revise_vqatd.data.locations import read_image
from revise_vqatd.data.rows import digest
from revise_vqatd.data.runs import Run
from revise_vqatd.data.source import Source
from revise_vqatd.errors import RowError, UserError
from revise_vqatd.metrics.answers import normalise
from revise_vqatd.metrics.comparison import compare
from revise_vqatd.metrics.results import Row, read_results
from revise_vqatd.pipelines.annotate import Annotation, annotate
from revise_vqatd.pipelines.cluster import connect
from revise_vqatd.pipelines.mine import Mining, mine
from revise_vqatd.pipelines.progress import Progress
from revise_vqatd.pipelines.training.job import Training, train
from revise_vqatd.pipelines.training.plan import STATE
from revise_vqatd.pipelines.training.recipe import BULK, FEW_SHOT, Recipe, read_recipe
from revise_vqatd.records import DEFAULT_MODEL, Placement, Settings

SHOTS = 32
HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 500
"""Pictures."""

Select = Callable[[pa.Table], pa.Table]


@dataclass(frozen=True)
class SelfTraining:
    source: Source
    output: str
    model: str = DEFAULT_MODEL
    settings: Settings = field(default_factory=Settings)
    shots: int | None = None
    """By default 32 with gold answers, and every kept row without."""
    recipe: str | None = None
    """A file whose keys replace those of the few-shot or the bulk recipe."""
    validation: Source | None = None
    """Without it, a tenth of the input's pictures are held out."""
    control: bool = False
    """Eq. 9: train on explanations of the given gold answer, for the same rows."""
    placement: Placement = field(default_factory=Placement)


def self_train(job: SelfTraining, progress: Progress | None = None) -> dict[str, Any]:
    """Returns what was `mined`, the facts of the `training`, the `comparison` if there is gold, and a `verdict`."""
    progress, state = progress or Progress(), storage.join(storage.resolve(job.output), STATE)
    if models.find(job.model).kind != "revise":
        raise UserError(f"self-train is for ReVisE; for {job.model}, run annotate, mine and `train vqatd --model`")
    progress.stage("Reading the input")
    table = read_input(job.source)
    gold = has_gold(table)
    if job.control and not gold:
        raise UserError(f"--control explains gold answers, and {job.source.path} has no `answers`")
    recipe = read_recipe(job.recipe, (FEW_SHOT if gold else BULK).model_copy(update={"paper": job.settings.paper}))
    validation = read_input(job.validation) if job.validation else table.filter(_of_pictures(_hold_out(table, job)))
    apart = ~_of_pictures(validation)
    if not table.filter(apart).num_rows:
        raise UserError(
            f"every picture of {job.source.path} is needed for validation; give more, or other --validation"
        )
    with ExitStack() as stack:
        stack.enter_context(connect(job.placement.address))
        runs = {name: storage.join(state, name) for name in ("annotated", "before", "after")}
        common = Annotation(job.source, runs["annotated"], job.model, job.settings, placement=job.placement)
        annotate_or_fail(replace(common, select=lambda rows: rows.filter(apart)), progress)
        shots = job.shots or (SHOTS if gold else None)
        mined, facts = learn_from(runs["annotated"], replace(job, shots=shots), recipe, validation, progress)
        held_out = replace(common, source=job.validation or job.source, select=lambda _: validation)
        annotate_or_fail(replace(held_out, output=runs["before"]), progress)
        annotate_or_fail(replace(held_out, output=runs["after"], model=job.output), progress)
    progress.stage("Comparing")
    before, after = read_results(runs["before"]), read_results(runs["after"])
    comparison = compare(before, after) if has_gold(validation) else None
    outcome = {
        "mined": mined,
        "training": facts,
        "comparison": comparison,
        "verdict": _verdict(before, after, comparison),
    }
    storage.write_bytes(storage.join(state, "outcome.json"), json.dumps(outcome, indent=2).encode())
    return outcome


def learn_from(
    run: str, job: SelfTraining, recipe: Recipe, validation: pa.Table, progress: Progress
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Mines `run`, less the pictures of `validation`, and trains on the rest. Returns the counts and facts of each."""
    state = storage.join(storage.resolve(job.output), STATE)
    rows = storage.join(state, "mined.jsonl")
    held_out = _contents(validation)
    mining = Mining(run, rows, job.shots, seed=job.source.seed, address=job.placement.address, held_out=held_out)
    if not (counts := mine(mining, progress))["kept"]:
        reasons = ", ".join(f"{count:,} × {reason}" for reason, count in counts["dropped"].items())
        raise UserError(f"nothing to train on: all {counts['rows']:,} rows were dropped ({reasons})")
    if job.shots and counts["kept"] < job.shots:
        progress.note(f"Only {counts['kept']} rows qualify, not {job.shots}")
    if job.control:
        rows = _explain_given_answers(rows, storage.join(state, "control"), job, progress)
    training = Training(Source(rows), job.output, job.model, recipe, placement=job.placement)
    facts, _ = train(replace(training, seed=job.source.seed or None), progress)
    return counts, facts


def annotate_or_fail(job: Annotation, progress: Progress) -> None:
    if failure := annotate(job, progress).failure:
        raise UserError(failure)


def _explain_given_answers(mined: str, run: str, job: SelfTraining, progress: Progress) -> str:
    """Eq. 9: the same rows, explained in a single pass by a model that is told the answer."""

    def give(rows: pa.Table) -> pa.Table:
        return rows.append_column("given_answer", pc.list_element(rows["answers"], 0))

    settings = replace(job.settings, max_steps=1, look=None)
    annotation = Annotation(Source(mined), run, job.model, settings, placement=job.placement)
    annotate_or_fail(replace(annotation, select=give, given_answer_column="given_answer"), progress)
    with storage.open_output(uri := f"{run}.jsonl") as output:
        for _, table in Run(run).tables(["id", "image", "question", "choices", "hint", "answers", "explanation"]):
            for row in table.to_pylist():
                output.write(json.dumps({"explanations": [row.pop("explanation")], **row}).encode() + b"\n")
    return uri


def has_gold(table: pa.Table) -> bool:
    return "answers" in table.column_names and len(pc.list_flatten(table["answers"])) > 0


def _hold_out(table: pa.Table, job: SelfTraining) -> pa.Table:
    pictures = pa.table({"id": pc.unique(table["image"]).drop_null()})
    count = min(MOST_HELD_OUT, math.ceil(HELD_OUT_SHARE * pictures.num_rows))
    if not count:
        raise UserError(f"{job.source.path} has no pictures to hold out; give --validation")
    return sample(pictures, count, job.source.seed).rename_columns(["image"])


def _of_pictures(table: pa.Table) -> pc.Expression:
    return pc.field("image").isin(pc.unique(table["image"]).drop_null())


def _contents(table: pa.Table) -> frozenset[str]:
    """Digests of the pictures, which also find their copies under other names."""
    digests = set()
    for location in pc.unique(table["image"]).drop_null().to_pylist():
        with suppress(RowError):
            digests.add(digest(read_image(location)))
    return frozenset(digests)


def _verdict(before: list[Row], after: list[Row], comparison: dict[str, Any] | None) -> str:
    if comparison is None:
        pairs = zip(before, after, strict=True)
        changed = sum(normalise(old["answer"] or "") != normalise(new["answer"] or "") for old, new in pairs)
        return (
            f"The new model changed {changed:,} of {len(before):,} held-out answers. Whether it is better or worse "
            "cannot be told without gold answers: give --validation."
        )
    difference = comparison["all"]["difference"]
    changes = [_change("accuracy", difference, "accuracy"), _change("CIDEr", difference["unfiltered"], "cider")]
    return f"On {comparison['count']:,} validation rows, the new model is {' and '.join(filter(None, changes))}."


def _change(name: str, difference: dict[str, Any], key: str) -> str | None:
    if (change := difference[key]) is None:
        return None
    if round(change, 1) == 0:
        return f"the same in {name}"
    low, high = difference["intervals"].get(key) or (-math.inf, math.inf)
    doubt = ", which may be chance" if low <= 0 <= high else ""
    return f"{'better' if change > 0 else 'WORSE'} in {name} ({change:+.1f}{doubt})"
