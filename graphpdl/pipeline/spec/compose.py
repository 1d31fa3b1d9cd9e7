"""A pipeline's files made into one tree, by following `extends` and `use`.

This depends on no dim or config, so every block is read and checked, even in a case not taken.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from graphpdl.errors import PipelineError
from graphpdl.pipeline.spec import blocks, document
from graphpdl.pipeline.spec.document import MOST_DEPTH, Node, section
from graphpdl.pipeline.spec.schema import FILE_KEYS, require_version, step_kind
from graphpdl.pipeline.spec.sources import Source, Sources
from graphpdl.pipeline.words import choices
from graphpdl.runtime.files import is_stream
from graphpdl.runtime.shipped import BLOCKS, PIPELINES

_NOT_INHERITED = ("version", "name", "tuned")
_MERGED = ("dims", "params", "config", "supports", "skips", "split", "inputs", "weights", "state")


@dataclass(frozen=True)
class Composed:
    root: Node
    """It has no `extends`, and each `use` holds its block's weights, state and steps."""
    files: list[Path]
    """The others that were read."""
    relative: set[str]
    """The relative paths in the first file."""


def compose(path: Path, file: str, seen_at: Path | None = None) -> Composed:
    """Messages call it `file`. A draft is read as if it already lay `seen_at` its destination."""
    root = document.read(path, file)
    require_version(root)
    real = None if is_stream(path) else Path(os.path.realpath(seen_at or path))
    sources = Sources(Source(root, real))
    whole = _Composer(sources).pipeline(root, is_first=True)
    return Composed(whole, list(sources.read), sources.relative)


def files_named_by(path: Path) -> list[Path]:
    """A stream can be read only once, so it counts as naming all that it may: the shipped files."""
    if is_stream(path):
        return [*BLOCKS.values(), *PIPELINES.values()]
    with suppress(PipelineError):  # Loading says what is wrong with it.
        return compose(path, str(path)).files
    return []


class _Composer:
    def __init__(self, sources: Sources) -> None:
        self._sources, self._budget = sources, blocks.Budget()

    def pipeline(self, root: Node, is_first: bool = False) -> Node:
        own = dict(self._body(root, depth=0).entries("the file"))
        if (named := own.pop("extends", None)) is None:
            return root.holding(own)
        with self._sources.opened(named, "extends", BLOCKS | PIPELINES) as found:
            base = self.pipeline(blocks.used_from(found, named.place, self._budget))
        base.fields("a base", ["version"], [*FILE_KEYS.required, *FILE_KEYS.optional, "tuned"])
        inherited = {k: v for k, v in base.entries("the file").items() if k not in _NOT_INHERITED}
        whole = inherited | own
        for key in filter(own.__contains__, _MERGED):
            whole[key] = own[key].holding(section(inherited, key) | section(own, key))
        if is_first:
            _require_used(own, inherited, whole)
        return root.holding(whole)

    def _body(self, node: Node, depth: int) -> Node:
        """What is malformed is left for the reader to name."""
        if not isinstance(node.value, dict) or "steps" not in node.value:
            return node
        return node.holding(node.value | {"steps": self._steps(node.value["steps"], depth + 1)})

    def _steps(self, node: Node, depth: int) -> Node:
        if depth > MOST_DEPTH:
            raise node.place.error(
                f"blocks, repeats and matches nest deeper than the limit of {MOST_DEPTH} levels"
            )
        return node.holding([self._step(item, depth) for item in node.items()])

    def _step(self, node: Node, depth: int) -> Node:
        entries = node.value if isinstance(node.value, dict) else {}
        match step_kind(entries):
            case "repeat":
                return self._body(node, depth)
            case "match":
                cases = {key: case for key, case in entries.items() if key != "match"}
                for key, case in cases.items():
                    if case.is_null():
                        raise case.mismatch(f"the case {key!r}", "steps, or [] for none")
                    cases[key] = self._steps(case, depth + 1)
                return node.holding(entries | cases)
            case "use":
                with self._sources.opened(entries["use"], "use", BLOCKS) as block:
                    if (choice := blocks.as_match(block, node, self._budget)) is None:
                        body = self._body(blocks.instance(block, node, self._budget), depth)
                        return node.holding({"use": body})
                return self._step(choice, depth)
        return node


def _require_used(own: dict[str, Node], base: dict[str, Node], whole: dict[str, Node]) -> None:
    """A misspelt name would otherwise leave the base's value in force, unnoticed."""
    known = [name for key in ("dims", "params", "config") for name in section(base, key)]
    users = [v for k, v in whole.items() if k not in (*_NOT_INHERITED, "config", "supports")]
    sources = (node.value for node in section(whole, "config").values())
    users += [each["else"] for each in sources if isinstance(each, dict) and "else" in each]
    used = {*known, *(word for node in users for word in node.words())}
    for kind in ("dim", "param"):
        for name, node in section(own, f"{kind}s").items():
            if name not in used:
                raise node.place.error(
                    f"{kind} {name!r} is never used, nor is it the base's; {choices(name, known)}"
                )
