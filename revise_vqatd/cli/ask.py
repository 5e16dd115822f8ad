"""`revise-vqatd ask`"""

import json
from contextlib import suppress
from typing import Annotated

from typer import Argument, Option

from revise_vqatd import cells
from revise_vqatd.cli import options
from revise_vqatd.errors import UserError
from revise_vqatd.records import DEFAULT_MODEL, Question, Settings

NO_IMAGE = "-"


@options.grouped
def ask(
    *,
    image: Annotated[str, Argument(help="A path or an s3:// URI, or - for a question with no picture.")],
    question: str,
    choices: Annotated[list[str] | None, Option("--choice", help="A possible answer. Repeat it for each.")] = None,
    hint: Annotated[str, Option(help="Context for the question.")] = "",
    picture: Annotated[str | None, Option(metavar="FILE.png", help="Save each step with its heat map.")] = None,
    model: options.ModelName = DEFAULT_MODEL,
    settings: Settings,
    as_json: options.Json = False,
) -> None:
    """Answer one question about one image, and say why."""
    from revise_vqatd import models
    from revise_vqatd.cli.display import Bar, out, plain
    from revise_vqatd.data import storage
    from revise_vqatd.data.images import decode
    from revise_vqatd.data.locations import read_image

    asked = Question(question, _parse_choices(choices or []), hint, heat_maps=picture is not None)
    if picture and storage.suffix(picture) != ".png":
        raise UserError(f"--picture must end in .png, not {picture}")
    location = None if image == NO_IMAGE else storage.resolve(image)
    if picture and location in (None, storage.resolve(picture)):
        raise UserError("--picture needs an image to draw on, and a name other than that image's")
    if (content := read_image(location) if location else None) is not None:
        decode(content, at_least=1)  # A broken file is refused before the model loads.
    with Bar() as bar:
        if bar.drawn:
            bar.stage("Thinking")
        reference = models.find(model)
        settings.check_effective(reference.complete(settings))
        from revise_vqatd.api import Model

        with Model(reference, settings) as loaded:
            [result] = loaded.stream([(content, asked)])
    if picture and content:
        from revise_vqatd.report.pictures import strip

        storage.write_bytes(picture, strip(content, result, reference.heat_map))
    if as_json:
        print(json.dumps({"image": location, "choices": list(asked.choices) or None, **result.as_row()}))
        return
    out.print(plain(result.sentence), style="bold")
    if len(result.steps) > 1:
        for number, step in enumerate(result.steps, 1):
            out.print(plain(f"  {number}. {step.caption}"), style="dim")
    truncation_note = "; truncated at a length limit" if result.truncated else ""
    out.print(f"Confidence {result.confidence:.2f}; stopped: {result.stopped}{truncation_note}", style="dim")


def _parse_choices(values: list[str]) -> tuple[str, ...]:
    """A single `--choice` that spells a list, as `cat|dog` does in a table, is that list."""
    if len(values) == 1:
        with suppress(ValueError):
            return tuple(cells.choices(values[0]) or values)
    return tuple(values)
