"""`graphpdl lint`"""

from pathlib import Path
from typing import Annotated

import typer

from graphpdl.cli import common
from graphpdl.cli.terminal import as_line
from graphpdl.errors import ArgumentError
from graphpdl.runtime.files import is_stream, require_writable, write_whole

_RACE_FOUND = 1
_BAD_INPUT = 2

FilesArgument = Annotated[
    list[str],  # A Path would turn an empty name into the current folder.
    typer.Argument(
        metavar="FILE...",
        help="Cubins, PTX, fat binaries, libraries, or folders of them.",
    ),
]
StrictOption = Annotated[
    bool, typer.Option("--strict", help="Also fail on early reads and on what is undecided.")
]
NoWaitOption = Annotated[
    bool, typer.Option("--list-no-wait", help="Also list the kernels that have no wait.")
]
BaselineOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Accept the findings that are saved there.")
]
SaveOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Accept all findings, in a new baseline.")
]


def lint(
    files: FilesArgument,
    strict: StrictOption = False,
    list_no_wait: NoWaitOption = False,
    baseline: BaselineOption = None,
    save: SaveOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Look for PDL races in compiled kernels, with no GPU. Exits with 1 if there is one."""
    from graphpdl.runtime.inspect.lint import baseline as baselines
    from graphpdl.runtime.inspect.lint.run import lint as lint_files

    require_writable(save, [".json"])
    if save and save.exists() and not is_stream(save) and save.stat().st_size:
        try:
            baselines.read(save)
        except ArgumentError:
            raise ArgumentError(
                f"{save}: --save replaces only a baseline; choose another name"
            ) from None
    with common.progress("Reading kernels") as advance:
        report = lint_files(*files, strict=strict, baseline=baseline, progress=advance)
    if as_json:
        common.print_json(report.to_dict(list_no_wait))
    else:
        for line in report.lines(list_no_wait):
            print(as_line(line))
    for error in report.errors:
        common.stderr.print(f"error: {as_line(error)}")
    if report.errors:
        if save:
            common.stderr.print(f"{as_line(save)} was not written, since it would lack those files")
        raise typer.Exit(_BAD_INPUT)
    if save:
        write_whole(save, baselines.of(report.kernels))
    elif report.findings:
        raise typer.Exit(_RACE_FOUND)
