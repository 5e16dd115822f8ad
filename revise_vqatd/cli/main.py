"""The `revise-vqatd` command. Each subcommand imports its heavy parts only when it runs."""

import functools
import inspect
import logging
import os
import shutil
import signal
import sys
from collections.abc import Callable
from importlib.metadata import version
from platform import python_version
from typing import Annotated, Any, NoReturn

import typer

from revise_vqatd import logs
from revise_vqatd.cli.annotate import annotate
from revise_vqatd.cli.ask import ask
from revise_vqatd.cli.display import ConsoleHandler, err, plain
from revise_vqatd.cli.evaluate import evaluate
from revise_vqatd.cli.mine import mine
from revise_vqatd.cli.options import set_parameters
from revise_vqatd.cli.report import report
from revise_vqatd.cli.serve import serve
from revise_vqatd.cli.status import status
from revise_vqatd.cli.table import table
from revise_vqatd.cli.train import self_train, train
from revise_vqatd.decoding.memory import collect_rarely
from revise_vqatd.errors import TransientError, UserError

logger = logging.getLogger(f"{logs.PACKAGE}.cli")

DISTRIBUTION = "revise-vqatd"
JOB_COMMANDS = (annotate, mine, train, self_train, serve, table)
"""The commands that keep a log directory when they fail."""
INTERRUPTED_STATUS = 130

Verbose = Annotated[bool, typer.Option("--verbose", help="Print debug logs and tracebacks on standard error.")]

console_handler = ConsoleHandler(logging.WARNING)


def _enable_verbose(verbose: bool) -> None:
    if verbose:
        console_handler.setLevel(logging.DEBUG)
        console_handler.setFormatter(logging.Formatter(logs.FORMAT))


def _print_version(requested: bool) -> None:
    if requested:
        print(f"{DISTRIBUTION} {version(DISTRIBUTION)}")
        raise typer.Exit


def _with_logging(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a subcommand --verbose and, if it is a job, a log directory once its options have parsed."""

    @functools.wraps(command)
    def run(verbose: bool, **options: Any) -> None:
        _enable_verbose(verbose)
        if command in JOB_COMMANDS:
            logs.open_log_directory()
        logger.info("%s %s, Python %s: %s", DISTRIBUTION, version(DISTRIBUTION), python_version(), command.__name__)
        command(**options)

    parameters = list(inspect.signature(command).parameters.values())
    parameters.append(inspect.Parameter("verbose", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Verbose))
    set_parameters(run, parameters)
    return run


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for subcommand in (ask, annotate, status, mine, train, self_train, evaluate, report, serve, table):
    app.command()(_with_logging(subcommand))


@app.callback()
def configure(
    verbose: Verbose = False,
    _version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Answers questions about images, with reasons."""
    _enable_verbose(verbose)


@logs.log_to(console_handler)
def main(arguments: list[str] | None = None) -> NoReturn:
    collect_rarely()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    for ending in (signal.SIGINT, signal.SIGTERM):  # A shell starts its background jobs with SIGINT ignored.
        signal.signal(ending, signal.default_int_handler)
    try:
        exit_status = app(arguments, standalone_mode=False)
    except typer.TyperException as error:
        _fail(error.format_message(), status=2)
    except TransientError as error:
        _fail(f"{error}. Finished work is kept; run the same command to go on")
    except (UserError, OSError) as error:
        _fail(str(error))
    except Exception as error:
        if not logs.get_log_directory():
            raise
        _fail(f"unexpected {type(error).__name__}: {str(error).strip().rpartition('\n')[2]}")
    if log_directory := logs.get_log_directory():
        if exit_status == INTERRUPTED_STATUS:
            _fail("interrupted. Finished work is kept; run the same command to go on", INTERRUPTED_STATUS)
        shutil.rmtree(log_directory, ignore_errors=True)
    sys.exit(exit_status)


def _fail(message: str, status: int = 1) -> NoReturn:
    """Prints one last line, with the cause and the log directory. The traceback goes to the log."""
    if message:
        logger.debug("Failed: %s", message, exc_info=sys.exception())
        log_directory = logs.get_log_directory()
        err.print(plain(f"Error: {message}. Logs: {log_directory}" if log_directory else f"Error: {message}"))
    sys.exit(status)


if __name__ == "__main__":
    main()
