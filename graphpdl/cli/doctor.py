"""`graphpdl doctor`"""

import dataclasses

import typer
from rich.text import Text

from graphpdl.cli import common

_BROKEN = 1
_STYLES = {"ok": "green", "limited": "yellow", "broken": "bold red"}


def doctor(as_json: common.JsonOption = False) -> None:
    """Show the GPU, driver, compiler and cache, and what will run here."""
    from graphpdl.measure.agreement import compare
    from graphpdl.runtime.diagnosis import diagnose

    with common.progress("Trying the compiler and the kernels"):
        facts = diagnose(compare)
    ok = all(fact.status != "broken" for fact in facts)
    if as_json:
        common.print_json({"ok": ok, "facts": [dataclasses.asdict(fact) for fact in facts]})
    else:
        for fact in facts:
            status = Text(f"{fact.status:9}", _STYLES[fact.status])
            common.stdout.print(Text.assemble(f"{fact.name:14}", status, fact.detail))
    if not ok:
        raise typer.Exit(_BROKEN)
