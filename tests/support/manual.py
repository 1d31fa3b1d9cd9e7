"""The README and the pages of docs/: their blocks, commands, links and anchors."""

import re
import shlex
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_FENCE = re.compile(r"^( *)```(.*)\n((?:.*\n)*?)\1```$", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    """Of the opening fence."""
    language: str
    marks: frozenset[str]
    """The words after the language."""
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    def heading(self, pattern):
        """What `pattern` captures of a comment on the first line."""
        found = re.match(rf"# {pattern}\n", self.text)
        return found and found[1]

    def code(self):
        """Compiled so that a traceback shows the page's own line."""
        return compile("\n" * self.line + self.text, str(self.page), "exec")

    def commands(self):
        """The words of each simple command, without comments."""
        for line in self.text.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            for joins, command in groupby(words, {"&&", "||", "|", ";", ">"}.__contains__):
                if not joins:
                    yield list(command)


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    for fence in _FENCE.finditer(text):
        indent, info, body = fence.groups()
        language, *marks = info.split() or [""]
        body = re.sub(rf"(?m)^{indent}", "", body)
        yield Block(page, text.count("\n", 0, fence.start()) + 1, language, frozenset(marks), body)


def links_of(page):
    """Those that stay within the project."""
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", _prose(page)) if "://" not in link]


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", _prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def _prose(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))
