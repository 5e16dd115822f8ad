"""What the terminal shows. Users' text is printed as text: never as markup or control codes."""

import io
import logging
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, redirect_stdout
from datetime import timedelta
from typing import Any, Self

from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from revise_vqatd.pipelines.progress import Progress

logger = logging.getLogger(__name__)

LOG_SECONDS = 30
"""Between lines of progress, where there is no terminal to draw a bar on."""

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def plain(text: object) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", str(text))


def show_rows(rows: Iterable[Mapping[str, Any]]) -> None:
    table = Table(box=None, pad_edge=False, leading=1)
    for heading in ("Image", "Question", "Answer", "Because", "Confidence"):
        table.add_column(heading, overflow="fold", justify="right" if heading == "Confidence" else "left")
    for row in rows:
        asked = [Text(plain((row["image"] or "").rpartition("/")[2]), "dim"), Text(plain(row["question"] or ""))]
        if row["error"]:
            table.add_row(*asked, "", Text(plain(row["error"]), "red"))
        else:
            answer = Text(plain(row["answer"]), "bold")
            table.add_row(*asked, answer, Text(plain(row["explanation"])), f"{row['confidence']:.2f}")
    out.print(table, soft_wrap=False)


class ConsoleHandler(logging.Handler):
    """Prints log records on standard error, above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        for line in self.format(record).splitlines():
            err.print(plain(line))


class Bar(Progress):
    """One progress bar on standard error, with the rate and the time left. In a log, a line now and then."""

    def __init__(self) -> None:
        columns = (bars.SpinnerColumn(), "{task.description}", bars.BarColumn(), "{task.fields[status]}")
        self._bars = bars.Progress(*columns, console=err, transient=True, redirect_stdout=False)
        self._stack = ExitStack()
        self._task = self._bars.add_task("", total=None, status="")
        self.drawn = err.is_terminal
        self._name, self._since, self._first, self._logged = "", 0.0, 0, 0.0

    def __enter__(self) -> Self:
        self._stack.enter_context(redirect_stdout(io.StringIO()))  # Ray prints there whenever it loses a worker.
        if self.drawn:
            self._stack.enter_context(self._bars)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def stage(self, name: str) -> None:
        self._bars.remove_task(self._task)
        self._task, self._name = self._bars.add_task(name, total=None, status=""), ""
        logger.debug("Stage: %s", name)
        if not self.drawn:
            err.print(name)

    def advance(self, name: str, done: int, total: int, detail: str = "") -> None:
        now = time.monotonic()
        if name != self._name:
            self._name, self._since, self._first, self._logged = name, now, done, now
        status = f"{done:,}/{total:,}"
        if done > self._first and now > self._since:
            rate = (done - self._first) / (now - self._since)
            status += f", {rate:.2f} a second, {timedelta(seconds=round((total - done) / rate))} left"
        status += f", {detail}" if detail else ""
        self._bars.update(self._task, description=name, completed=done, total=total, status=status)
        if not self.drawn and now - self._logged > LOG_SECONDS:
            self._logged = now
            err.print(f"{name} {status}")

    def note(self, text: str) -> None:
        logger.warning("%s", text)
