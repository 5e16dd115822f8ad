"""`revise-vqatd report`"""

from typing import Annotated

from typer import Argument, Option


def report(
    run: Annotated[str, Argument(metavar="RUN", help="The --output of annotate.")],
    output: Annotated[str | None, Option(metavar="FILE.html", show_default="RUN/report.html")] = None,
    rows: Annotated[int, Option(min=1, max=2000, help="Rows to draw for the gallery.")] = 120,
    seed: Annotated[int, Option(help="For that draw.")] = 0,
) -> None:
    """Write one page to look through a run: plots, errors, and a gallery with heat maps."""
    from revise_vqatd.cli.display import out, plain
    from revise_vqatd.report.page import write_report

    out.print(plain(write_report(run, output, rows, seed)))
