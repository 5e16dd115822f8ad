"""Reruns the ReVisE paper's Tables 1 to 7. Tables that share a folder share their models and runs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from revise_vqatd import models
from revise_vqatd.data import storage
from revise_vqatd.data.inputs import read_input
from revise_vqatd.data.source import Source
from revise_vqatd.errors import UserError
from revise_vqatd.metrics.comparison import compare
from revise_vqatd.metrics.published import TABLES
from revise_vqatd.metrics.results import read_results
from revise_vqatd.pipelines.annotate import Annotation
from revise_vqatd.pipelines.cluster import connect
from revise_vqatd.pipelines.progress import Progress
from revise_vqatd.pipelines.self_training import SHOTS, SelfTraining, annotate_or_fail, has_gold, learn_from
from revise_vqatd.pipelines.training.job import Training, train
from revise_vqatd.pipelines.training.recipe import FEW_SHOT, Recipe, read_recipe
from revise_vqatd.records import DEFAULT_MODEL, Placement, Precision, Settings

FRACTION = 0.05
"""Of each training split but VQA-X's, which is used whole."""


@dataclass(frozen=True)
class Experiment:
    table: int
    data_set: str
    train: Source
    test: Source
    output: str
    model: str = DEFAULT_MODEL
    """A base model is first fine-tuned. A trained one is taken as it is."""
    recipe: str | None = None
    limit: int | None = None
    """Of the test rows."""
    mine_limit: int | None = None
    """Of the training rows that self-training searches."""
    precision: Precision = "auto"
    scoring: dict[str, Any] = field(default_factory=dict)
    """Fields of `metrics.options.Options`."""
    placement: Placement = field(default_factory=Placement)


def rerun(experiment: Experiment, progress: Progress | None = None) -> dict[str, Any]:
    """For each row of the table: its `published` scores, ours on the paper's `subset`, and ours on `all` rows."""
    table = TABLES[experiment.table]
    if experiment.data_set not in table.scores:
        raise UserError(f"Table {experiment.table} covers {', '.join(table.scores)}, not {experiment.data_set}")
    lab = _Lab(experiment, progress or Progress())
    with connect(experiment.placement.address):
        runs = {label: ROWS[experiment.table](lab, label) for label in table.scores[experiment.data_set]}
        first = lab.test("one-pass", max_steps=1) if table.scope == "base_wrong" else None
    lab.progress.stage("Scoring")
    rows = {}
    notes: dict[str, None] = {}
    for label, run in runs.items():
        scores = compare(read_results(first or run), read_results(run), **experiment.scoring)
        whole = scores["all"]["new"]
        subset = scores["base_wrong"]["new"]["unfiltered"] if first else whole["filtered"]
        everything = {**whole["unfiltered"], "accuracy": whole["accuracy"]}
        rows[label] = {"published": table.scores[experiment.data_set][label], "subset": subset, "all": everything}
        notes |= dict.fromkeys(scores["notes"])
    return {
        "table": experiment.table,
        "title": table.title,
        "scope": table.scope,
        "model": experiment.model,
        "test": experiment.test.path,
        "shots": lab.shots,
        "rows": rows,
        "notes": list(notes),
    }


class _Lab:
    """Each method makes one model or run, unless the folder has it already, and returns where it is."""

    def __init__(self, experiment: Experiment, progress: Progress) -> None:
        self.experiment, self.progress = experiment, progress
        penalty = -1.0 if experiment.data_set == "aokvqa" else 1.0
        self.settings = Settings(precision=experiment.precision, paper=True, length_penalty=penalty)
        share = None if experiment.data_set == "vqax" else FRACTION
        self.recipe = read_recipe(experiment.recipe, Recipe(fraction=share)).model_copy(update={"paper": True})
        self.start = models.find(experiment.model)
        self.test_rows = read_input(experiment.test).slice(0, experiment.limit)
        if not has_gold(self.test_rows):
            raise UserError(f"--test {experiment.test.path} has no gold `answers` to score against")
        self.shots: dict[str, int] = {}
        if experiment.table == 6 and "implicit" not in self.start.looks:
            raise UserError("Table 6 varies BLIP-2's Q-Former; give a BLIP-2 --model")
        if experiment.table == 7 and self.start.trained:
            raise UserError("Table 7 varies the fine-tuning; give a base --model")

    def tuned(self, fraction: float | None = None) -> str:
        if self.start.trained:
            return self.start.name
        recipe = self.recipe.model_copy(update={"fraction": fraction or self.recipe.fraction})
        job = self.experiment
        output = self._place(f"tuned-{recipe.fraction or 1:.0%}".removesuffix("%"))
        train(Training(job.train, output, job.model, recipe, placement=job.placement), self.progress)
        return output

    def test(self, name: str, model: str | None = None, **changes: Any) -> str:
        return self._annotate(self.experiment.test, self.experiment.limit, name, model or self.tuned(), changes)

    def self_trained(self, shots: int, control: bool = False) -> str:
        """Tested in one pass, like the model that it is compared with."""
        job, model, name = self.experiment, self.tuned(), f"{shots}-shot{'-control' * control}"
        searched = self._annotate(job.train, job.mine_limit, "searched", model, {})
        output = self._place(f"{name}-model")
        stage = SelfTraining(job.train, output, model, self.settings, shots, control=control, placement=job.placement)
        recipe = FEW_SHOT.model_copy(update={"paper": True})
        self.shots[name] = learn_from(searched, stage, recipe, self.test_rows, self.progress)[0]["kept"]
        return self.test(name, output, max_steps=1)

    def _annotate(self, source: Source, limit: int | None, name: str, model: str, changes: dict[str, Any]) -> str:
        settings, placement = replace(self.settings, **changes), self.experiment.placement
        self.progress.note(f"Run: {name}")
        annotate_or_fail(
            Annotation(source, self._place(name), model, settings, limit, placement=placement), self.progress
        )
        return self._place(name)

    def _place(self, name: str) -> str:
        return storage.join(storage.resolve(self.experiment.output), name)


def _table_3(lab: _Lab, label: str) -> str:
    if label == "no self-training":
        return lab.test("one-pass", max_steps=1)
    return lab.self_trained(SHOTS, control=label == "without ReVisE")


ROWS: dict[int, Callable[[_Lab, str], str]] = {
    1: lambda lab, _: lab.test("revise"),
    2: lambda lab, label: lab.test("revise") if label == "with ReVisE" else lab.test("one-pass", max_steps=1),
    3: _table_3,
    4: lambda lab, label: lab.test(label.replace(" ", "-"), max_steps=int(label.split()[0])),
    5: lambda lab, label: lab.self_trained(int(label.removesuffix("-shot"))),
    6: lambda lab, label: lab.test("revise" if label == "explicit" else label, look=label),
    7: lambda lab, label: lab.test(f"revise-{label[:-1]}", lab.tuned(int(label[:-1]) / 100)),
}
"""By table: the run behind each of its rows, from the row's label in `metrics.published`."""
