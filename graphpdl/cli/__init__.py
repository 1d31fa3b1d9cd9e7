"""The command line. A command imports torch only when it runs, so that `--help` is instant."""

import logging
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from graphpdl import __version__
from graphpdl.cli import inputs, job, terminal
from graphpdl.cli.bench import bench
from graphpdl.cli.check import check
from graphpdl.cli.command import ImportOption, command, import_modules
from graphpdl.cli.doctor import doctor
from graphpdl.cli.generate import generate
from graphpdl.cli.graph import graph
from graphpdl.cli.lint import lint
from graphpdl.cli.run import run
from graphpdl.cli.schema import schema
from graphpdl.cli.terminal import stderr, stdout
from graphpdl.cli.trace import trace
from graphpdl.cli.tune import tune
from graphpdl.errors import GraphPDLError

_BAD_INPUT = 2


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """A usage error quotes the command line, and typer prints it on a console of its own."""
        try:
            return super().invoke(ctx)
        except Exception as error:  # Its class is click's or typer's, depending on the version.
            if hasattr(error, "format_message") and hasattr(error, "message"):
                error.message = terminal.as_text(error.message)
            raise


app = typer.Typer(
    cls=_Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
)
for _function in (run, bench, graph, trace, tune, check, lint, generate, doctor, schema):
    app.command()(command(_function))


def _show_version(asked: bool) -> None:
    if asked:
        stdout.print(f"graphpdl {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
    modules: ImportOption = None,
) -> None:
    """LLM decode steps as CUDA graphs whose kernels overlap through PDL."""
    import_modules(modules)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command and exit with its status."""
    in_job = False
    with terminal.checked_streams():
        try:
            if not job.is_first():
                _fall_silent()
            in_job = job.size() > 1
            _run(arguments)
        except GraphPDLError as error:
            stderr.print(f"{f'rank {job.rank()}: ' if in_job else ''}error: {error}")
            job.leave(_BAD_INPUT)
        except SystemExit as ended:
            job.leave(ended.code)
        except Exception:
            if not in_job:
                raise
            stderr.print(traceback.format_exc(), end="")
            job.leave(1)


def _run(arguments: Sequence[str] | None) -> None:
    try:
        app(args=arguments, prog_name="graphpdl")
    finally:
        inputs.forget_users_code()
        sys.stdout.flush()  # A short result meets a full disk only here.


def _fall_silent() -> None:
    """But for errors, the other ranks would say what the first does."""
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115 - it lasts as long as the command.
    logging.getLogger("graphpdl").setLevel(logging.ERROR)
