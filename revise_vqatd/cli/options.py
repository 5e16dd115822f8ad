"""Options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from revise_vqatd.errors import UserError
from revise_vqatd.metrics.options import METRICS
from revise_vqatd.records import Device, Look, Placement, Precision, Sampler, Settings

MODEL, INPUT, CLUSTER = "Model", "Input", "Cluster"

Input = Annotated[str, Argument(metavar="INPUT", help="A folder of images, a table, shards, a glob or a data set.")]
Json = Annotated[bool, Option("--json", help="Print only JSON.")]

RecipeFile = Annotated[
    str | None, Option("--recipe", metavar="FILE|NAME", help="Settings in YAML, or a name such as revise-cpu.")
]
Metrics = Annotated[
    list[str] | None, Option("--metric", help=f"Only these, repeated or with commas: {', '.join(METRICS)}, or all.")
]

PrecisionName = Annotated[Precision, Option(help="fp32 is the exact reference.", rich_help_panel=MODEL)]
ModelName = Annotated[str, Option("--model", help="A hub name, or a folder or URI.", rich_help_panel=MODEL)]

Questions = Annotated[
    list[str] | None, Option("--question", help="Ask this of every image. May be repeated.", rich_help_panel=INPUT)
]
QuestionsFile = Annotated[
    str | None,
    Option("--questions", metavar="FILE", help="A file of questions for every image.", rich_help_panel=INPUT),
]
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="OURS=THEIRS", help="Read a column by another name.", rich_help_panel=INPUT),
]
Split = Annotated[str | None, Option(help="The split of a data set in its own layout.", rich_help_panel=INPUT)]
Images = Annotated[str | None, Option(help="Where that data set's photos are.", rich_help_panel=INPUT)]
Encoding = Annotated[
    str | None, Option(help="Of text tables, such as cp1252.", show_default="UTF-8 or the BOM's", rich_help_panel=INPUT)
]
Fraction = Annotated[float | None, Option(help="Use a seeded share of the rows, as 0.05.", rich_help_panel=INPUT)]
Seed = Annotated[int, Option(help="For every random draw: of rows, crops and batches.", rich_help_panel=INPUT)]

Address = Annotated[
    str | None, Option(envvar="RAY_ADDRESS", help="A Ray cluster.", show_default="embedded", rich_help_panel=CLUSTER)
]
Workers = Annotated[
    int | None, Option(min=1, help="Model workers.", show_default="all that fit", rich_help_panel=CLUSTER)
]
DeviceName = Annotated[Device, Option(help="auto takes GPUs if Ray has or can add any.", rich_help_panel=CLUSTER)]


def _of_model(help: str, *names: str, default: str | bool = True) -> Any:
    return Option(*names, help=help, show_default=default, rich_help_panel=MODEL)


def _settings(
    max_steps: Annotated[
        int | None, _of_model("The most passes, or steps of a chain; 1 is a single pass.", default="the model's own")
    ] = None,
    beams: Annotated[int | None, _of_model("Width of the beam search.", default="1")] = None,
    precision: PrecisionName = "auto",
    paper: Annotated[bool, _of_model("The published algorithm and settings.", "--paper")] = False,
    look: Annotated[
        Look | None, _of_model("How later passes look. SmolVLM: attended, random. BLIP-2: explicit, implicit.")
    ] = None,
    length_penalty: Annotated[float, _of_model("For beam search, as in transformers.")] = 1.0,
    sampler: Annotated[Sampler | None, _of_model("VQA-TD: how latents are drawn, if at all.", default="dpm")] = None,
    solver_steps: Annotated[int | None, _of_model("VQA-TD: the sampler's steps.", default="the model's own")] = None,
    guidance: Annotated[float | None, _of_model("VQA-TD: s in Eq. 8.", default="the model's own")] = None,
    chains: Annotated[int | None, _of_model("VQA-TD: chains that vote on the answer.", default="1")] = None,
    heat_maps: Annotated[
        bool, _of_model("BLIP-2: add Grad-CAM, at a cost. Others always have maps.", "--heat-maps")
    ] = False,
) -> Settings:
    return Settings(**locals())


def _placement(address: Address = None, workers: Workers = None, device: DeviceName = "auto") -> Placement:
    return Placement(address, workers, device)


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command all the options of its `settings` and `placement`, and hands it each as one object."""
    signature = inspect.signature(command, eval_str=True)
    makers: dict[str, Callable[..., Any]] = {"settings": _settings, "placement": _placement}
    groups = {name: inspect.signature(make, eval_str=True).parameters for name, make in makers.items()}
    flat = [own for name, one in signature.parameters.items() for own in groups.get(name, {name: one}).values()]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        for name in groups.keys() & signature.parameters.keys():
            given[name] = makers[name](**{key: given.pop(key) for key in groups[name]})
        command(**given)

    set_parameters(run, flat)
    return run


def set_parameters(wrapper: Callable[..., None], parameters: list[inspect.Parameter]) -> None:
    """Declares the options that Typer passes to `wrapper` as keywords."""
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    wrapper.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


def column_map(pairs: list[str] | None) -> dict[str, str]:
    for pair in pairs or ():
        if "=" not in pair:
            raise UserError(f"--column takes OURS=THEIRS, as in question=prompt, not {pair!r}")
    names = [pair.partition("=")[0] for pair in pairs or ()]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"--column {repeated[0]}= is given more than once")
    return dict(pair.split("=", 1) for pair in pairs or ())


def metric_names(given: list[str] | None) -> list[str] | None:
    names = [name.strip() for some in given or () for name in some.split(",")]
    return [each for name in names for each in (METRICS if name == "all" else [name])] or None
