"""`revise-vqatd status`"""

import json
from dataclasses import asdict
from datetime import timedelta
from typing import Annotated

from typer import Argument

from revise_vqatd.cli import options


def status(
    run: Annotated[str, Argument(metavar="RUN", help="The --output of annotate.")], as_json: options.Json = False
) -> None:
    """Show a run's progress, and whether a process is writing to it."""
    from revise_vqatd.cli.display import out, plain
    from revise_vqatd.data.run_status import get_status
    from revise_vqatd.data.runs import Run

    state = get_status(Run(run))
    if as_json:
        print(json.dumps(asdict(state)))
        return
    out.print(f"Rows: {state.rows:,}, {state.errors:,} with an error")
    out.print(f"Remaining: {state.remaining:,}")
    if state.questions_per_s:
        out.print(f"Rate: {state.questions_per_s:.2f} questions a second")
    if state.seconds_left:
        out.print(f"Time left: {timedelta(seconds=round(state.seconds_left))} at that rate")
    if state.writer_alive:
        out.print(plain(f"Writer: alive ({state.stage})" if state.stage else "Writer: alive"))
    else:
        out.print("Writer: none; run the same annotate command to resume" if state.remaining else "Writer: none")
    if state.logs:
        out.print(plain(f"Logs: {state.logs}"))
