"""The command line. A command imports torch only when it runs, so that `--help` is instant."""

import logging
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated

import typer

from graphpdl import __version__
from graphpdl.cli import job
from graphpdl.cli.bench import bench
from graphpdl.cli.check import check
from graphpdl.cli.common import import_users, stderr, stdout
from graphpdl.cli.doctor import doctor
from graphpdl.cli.generate import generate
from graphpdl.cli.graph import graph
from graphpdl.cli.run import run
from graphpdl.cli.schema import schema
from graphpdl.cli.trace import trace
from graphpdl.cli.tune import tune
from graphpdl.errors import GraphPDLError

_BAD_INPUT = 2

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(run)
app.command()(bench)
app.command()(graph)
app.command()(trace)
app.command()(tune)
app.command()(check)
app.command()(generate)
app.command()(doctor)
app.command()(schema)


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
    modules: Annotated[
        list[str] | None,
        typer.Option(
            "--import", metavar="MODULE", help="Import it first, for the ops it registers."
        ),
    ] = None,
) -> None:
    """LLM decode steps as CUDA graphs whose kernels overlap through PDL."""
    for module in modules or ():
        job.take_own_gpu()
        import_users(module)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command and exit with its status."""
    in_job = False
    try:
        if not job.is_first():
            _fall_silent()
        in_job = job.size() > 1
        app(args=arguments, prog_name="graphpdl")
    except GraphPDLError as error:
        stderr.print(f"{f'rank {job.rank()}: ' if in_job else ''}error: {error}")
        job.leave(_BAD_INPUT)
    except SystemExit as ended:
        job.leave(ended.code)
    except Exception:
        if not in_job:
            raise
        traceback.print_exc()
        job.leave(1)


def _fall_silent() -> None:
    """But for errors, the other ranks would say what the first does."""
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115 - it lasts as long as the process.
    logging.getLogger("graphpdl").setLevel(logging.ERROR)
