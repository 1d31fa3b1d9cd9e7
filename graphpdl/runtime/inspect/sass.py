"""What compiled code does to global memory before its wait.

The rule: it only prefetches into L2, or reads through one of our helpers named `early_*`. Opcodes
do not tell a weight from an activation, so the helpers are recognised by their source lines.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from graphpdl.runtime.inspect.accesses import Kind, is_generic, is_read_only_load, kind_of
from graphpdl.runtime.inspect.control_flow import before_wait, may_wait_after
from graphpdl.runtime.inspect.disassembly import disassemble
from graphpdl.runtime.inspect.listing import Instruction, Listing, Place
from graphpdl.runtime.jit.compiler import SOURCE_FILE, Binary, headers

_TENSOR_MAP = re.compile(r"\[UR\d+\], \[UR(\d+)\]")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_HELPER = re.compile(r"__device__[^;{}()]*\bearly_\w+\s*\([^;]*?\)[\w\s]*\{")


@dataclass(frozen=True)
class Access:
    opcode: str
    kind: Kind
    """Atomics are writes. A call that leaves the kernel's code, such as `printf`, is unknown."""
    file: str
    line: int
    never_waits: bool
    """The thread that makes it does not wait afterwards either."""

    @property
    def is_read_only_load(self) -> bool:
        return is_read_only_load(self.opcode)

    @property
    def is_generic(self) -> bool:
        return is_generic(self.opcode)

    def __str__(self) -> str:
        return f"{self.opcode} at {self.file}:{self.line}"


@dataclass(frozen=True)
class Report:
    waits: bool
    """Whether a thread can reach a wait."""
    early_accesses: tuple[Access, ...]
    """Those that break the rule: reachable without a wait, and no prefetch or helper's read."""


@functools.lru_cache(maxsize=256)
def inspect(binary: Binary) -> Report:
    """Inspect code for compute capability 9.0 or more; before that there is no wait."""
    return analyse(disassemble(binary))


def analyse(listing: Listing) -> Report:
    accesses: dict[tuple[str, Place], Access] = {}
    for index in before_wait(listing):
        instruction = listing.instructions[index]
        kind = kind_of(instruction, listing)
        if kind is None or (kind == "read" and _is_helpers_read(listing, index)):
            continue
        place = _place_to_blame(instruction.places)
        if (key := (instruction.opcode, place)) not in accesses:
            never_waits = not may_wait_after(listing, index)
            accesses[key] = Access(instruction.opcode, kind, place.file, place.line, never_waits)
    return Report(may_wait_after(listing, 0), tuple(accesses.values()))


def _place_to_blame(places: tuple[Place, ...]) -> Place:
    """The innermost line of the source that was given, or else of our headers."""
    given = [place for place in places if place.file == SOURCE_FILE]
    ours = [place for place in places if place.file in headers()]
    return next(iter([*given, *ours, *places]), Place(SOURCE_FILE, 0))


def _is_helpers_read(listing: Listing, index: int) -> bool:
    """NVRTC 13.5 may give the second of two TMA loads a neighbouring instruction's line. It reads
    the same weight as the first if it runs straight after it, with the same tensor map.
    """
    read = listing.instructions[index]
    if any(map(_is_in_helper, read.places)):
        return True
    if (register := _map_register(read)) is None:
        return False
    mentions = re.compile(rf"\bUR(?:{register}|{register + 1})\b").search
    start = max((at for at in listing.labels.values() if at <= index), default=0)
    for before in reversed(range(start, index)):
        earlier = listing.instructions[before]
        if _map_register(earlier) == register and earlier.guard == read.guard:
            return _is_helpers_read(listing, before)
        if earlier.mnemonic == "CALL" or mentions(earlier.operands):
            break
    return False


def _map_register(instruction: Instruction) -> int | None:
    """The first of the two registers that hold the address of a TMA load's tensor map."""
    found = instruction.mnemonic == "UTMALDG" and _TENSOR_MAP.match(instruction.operands)
    return int(found[1]) if found else None


def _is_in_helper(place: Place) -> bool:
    return any(place.line in lines for lines in _helpers().get(place.file, ()))


@functools.cache
def _helpers() -> dict[str, list[range]]:
    return {name: list(helper_lines(text)) for name, text in headers().items()}


def helper_lines(header: str) -> Iterator[range]:
    """The lines of each function in `header` whose name starts with `early_`."""
    code = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), header)
    for definition in _HELPER.finditer(code):
        end, depth = definition.end(), 1
        while depth:
            depth += {"{": 1, "}": -1}.get(code[end], 0)
            end += 1
        yield range(code.count("\n", 0, definition.start()) + 1, code.count("\n", 0, end) + 2)
