"""`revise-vqatd train` and `revise-vqatd self-train`"""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from revise_vqatd.cli import options
from revise_vqatd.errors import UserError
from revise_vqatd.records import DEFAULT_MODEL, Kind, Placement, Settings

if TYPE_CHECKING:
    from revise_vqatd.data.source import Source

Output = Annotated[str, Option(metavar="MODEL", help="A folder or URI. The same command resumes it.")]
Validation = Annotated[str | None, Option(metavar="INPUT", help="Rows to measure on.", rich_help_panel=options.INPUT)]
ValidationSplit = Annotated[
    str | None, Option(help="Their split, of --validation or else of INPUT.", rich_help_panel=options.INPUT)
]


@options.grouped
def train(
    *,
    kind: Annotated[Kind, Argument(help="The kind of model.")],
    source: options.Input,
    output: Output,
    recipe: options.RecipeFile = None,
    validation: Validation = None,
    validation_split: ValidationSplit = None,
    columns: options.Columns = None,
    split: options.Split = None,
    images: options.Images = None,
    encoding: options.Encoding = None,
    fraction: options.Fraction = None,
    seed: Annotated[
        int | None,
        Option(
            help="For --fraction, the order of the rows, crops and noise.",
            show_default="the recipe's",
            rich_help_panel=options.INPUT,
        ),
    ] = None,
    model: Annotated[
        str | None,
        Option(help="What to start from.", show_default="SmolVLM, or T5 and DETR", rich_help_panel=options.MODEL),
    ] = None,
    paper: Annotated[bool, Option("--paper", help="ReVisE's published prompt.", rich_help_panel=options.MODEL)] = False,
    placement: Placement,
    as_json: options.Json = False,
) -> None:
    """Train a model on answers with explanations, on Ray Train with DeepSpeed."""
    from revise_vqatd.cli.display import Bar
    from revise_vqatd.data.source import Source
    from revise_vqatd.pipelines.training import job as pipeline
    from revise_vqatd.pipelines.training.recipe import Recipe, VqaTdRecipe, read_recipe

    rows = Source(source, (), None, options.column_map(columns), split, images, fraction, seed or 0, encoding)
    if paper and kind == "vqatd":
        raise UserError("VQA-TD's published training is a recipe: pass --recipe jobs/vqatd-paper.yaml, not --paper")
    chosen = read_recipe(recipe, Recipe()) if kind == "revise" else read_recipe(recipe, VqaTdRecipe())
    chosen = chosen.model_copy(update={"paper": True} if paper else {})
    held_out = _validation(rows, validation, validation_split)
    job = pipeline.Training(rows, output, model, chosen, held_out, placement, seed)
    with Bar() as bar:
        facts, worked = pipeline.train(job, bar)
    if as_json:
        print(json.dumps(facts))
    elif worked:
        _print_training(facts, output)
    else:
        print("Nothing to do: this training is finished.")


@options.grouped
def self_train(
    *,
    source: options.Input,
    output: Output,
    shots: Annotated[
        int | None, Option(min=1, help="Rows to train on.", show_default="32 with gold answers, or else all kept")
    ] = None,
    control: Annotated[bool, Option("--control", help="Eq. 9: learn from explanations of the given answer.")] = False,
    recipe: options.RecipeFile = None,
    validation: Validation = None,
    validation_split: ValidationSplit = None,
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
    """Annotate, mine and train, then compare the new model with the old."""
    from revise_vqatd.cli.display import Bar
    from revise_vqatd.cli.evaluate import print_comparison
    from revise_vqatd.cli.mine import print_mined
    from revise_vqatd.data.source import Source
    from revise_vqatd.pipelines import self_training as pipeline

    asked = tuple(questions or ())
    rows = Source(source, asked, questions_file, options.column_map(columns), split, images, fraction, seed, encoding)
    job = pipeline.SelfTraining(
        rows,
        output,
        model,
        settings,
        shots=shots,
        recipe=recipe,
        validation=_validation(replace(rows, questions=(), questions_file=None), validation, validation_split),
        control=control,
        placement=placement,
    )
    with Bar() as bar:
        outcome = pipeline.self_train(job, bar)
    if as_json:
        print(json.dumps(outcome))
        return
    print_mined(outcome["mined"])
    _print_training(outcome["training"], output)
    if outcome["comparison"]:
        print_comparison(outcome["comparison"])
    print(outcome["verdict"])


def _validation(rows: Source, path: str | None, split: str | None) -> Source | None:
    """Read as the input is, but whole."""
    return replace(rows, path=path or rows.path, split=split, fraction=None) if path or split else None


def _print_training(facts: dict[str, Any], output: str) -> None:
    print(f"Trained on {facts['rows']:,} rows for {facts['steps']:,} steps, to a loss of {facts['loss']:.3f}.")
    if truncated_count := facts.get("truncated_explanations"):
        print(f"Explanations truncated at the length limit: {truncated_count:,}")
    for stage in facts.get("stages", [facts]):
        if losses := stage.get("validation_losses"):
            subject = f"Validation loss of the {stage['part']}" if "part" in stage else "Validation loss"
            print(f"{subject}, at the start and after each round: {', '.join(f'{loss:.3f}' for loss in losses)}")
    print(f"Use it with --model {output}")
