"""All that a command prints passes through here, so that users' text stays text.

That covers `print`, both consoles, warnings and log records. Output that cannot be written becomes
an error like any other, unless its reader has left.
"""

import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from rich.console import Console
from rich.segment import Segment

from graphpdl.errors import GraphPDLError

# Control characters but for tab and newline; those that break or reorder a line; lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_READER_LEFT = 141  # What a shell reports for SIGPIPE, as after `| head`.


def as_text(text: str) -> str:
    """With Python's escapes for whatever a terminal would obey."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def as_line(name: object) -> str:
    """For a name in a table, where a newline would pass for another row."""
    return as_text(str(name)).replace("\n", r"\n").replace("\t", r"\t")


class _Stream:
    """Stands in for a standard stream, which Python leaves as None if it was closed."""

    def __init__(self, stream: TextIO | None) -> None:
        self.stream = stream or open(os.devnull, "w")  # noqa: SIM115

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class _Checked(_Stream):
    """Takes any character in any encoding. Losing results is an error; losing messages is not."""

    def __init__(self, stream: TextIO | None, holds_results: bool) -> None:
        super().__init__(stream)
        self._holds_results = holds_results

    def write(self, text: str) -> int:
        encoding = self.stream.encoding or "utf-8"
        with self._checking():
            self.stream.write(str.encode(text, encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._checking():
            self.stream.flush()

    @contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Or else Python would fail again at its exit, on what is left in the buffer.
            with suppress(OSError), open(os.devnull, "w") as null:
                os.dup2(null.fileno(), self.stream.fileno())
            if self._holds_results and isinstance(error, BrokenPipeError):
                raise SystemExit(_READER_LEFT) from None
            if self._holds_results:
                raise GraphPDLError(
                    f"cannot write to stdout: {error.strerror}; the output is incomplete"
                ) from None


class _Escaping(_Stream):
    def write(self, text: str) -> int:
        self.stream.write(as_text(text))
        return len(text)

    def writelines(self, lines: Any) -> None:
        self.write("".join(lines))

    def isatty(self) -> bool:
        """So that libraries send no colours, which would appear as escapes."""
        return False


class _Console(Console):
    """Strings are never markup; style them with `rich.text.Text`."""

    def __init__(self, stderr: bool) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=stderr)

    @property  # type: ignore[misc]
    def file(self) -> Any:
        """Text is escaped as it is rendered, and the styles around it must get through."""
        file = super().file
        return file.stream if isinstance(file, _Escaping) else file

    def render_str(self, text: str, **options: Any) -> Any:
        """rich would drop a few control characters, and so show two names alike."""
        return super().render_str(as_text(text), **options)

    def render(self, *arguments: Any, **options: Any) -> Iterator[Segment]:
        for part in super().render(*arguments, **options):
            yield part if part.control else Segment(as_text(part.text), part.style)


stdout = _Console(stderr=False)
stderr = _Console(stderr=True)


class _Record(logging.LogRecord):
    def getMessage(self) -> str:
        return as_text(super().getMessage())


@contextmanager
def checked_streams() -> Iterator[None]:
    """Around the whole program, its help included."""
    results, messages = _Checked(sys.stdout, True), _Checked(sys.stderr, False)
    with redirect_stdout(cast(TextIO, results)), redirect_stderr(cast(TextIO, messages)):
        yield


@contextmanager
def escaping() -> Iterator[None]:
    """Around a command. stderr itself is left open to the progress bars of libraries."""
    record, format_warning = logging.getLogRecordFactory(), warnings.formatwarning

    def formatted(message: Warning | str, *where: Any, **named: Any) -> str:
        """Ours would name a line of typer's as their caller."""
        is_ours = str(message).startswith("graphpdl: ")
        return as_text(f"{message}\n" if is_ours else format_warning(message, *where, **named))

    logging.setLogRecordFactory(_Record)
    warnings.formatwarning = cast(Any, formatted)
    try:
        with redirect_stdout(cast(TextIO, _Escaping(sys.stdout))):
            yield
    finally:
        logging.setLogRecordFactory(record)
        warnings.formatwarning = format_warning
