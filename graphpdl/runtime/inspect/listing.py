"""A kernel's machine instructions, each with the source lines that it was inlined from."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

INSTRUCTION_BYTES = 16

_SECTION = re.compile(r"\s*\.section\s+([^,\s]+)")
_LABEL = re.compile(r"([^\s:]+):\s*$")
_FUNCTION = re.compile(r"\s*\.type\s+([^,\s]+),@function")
_PLACE = re.compile(r'"([^"]*)", line (\d{1,10})')
INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(?:@(\S+)\s+)?([A-Z][\w.]*)([^;]*);")


@dataclass(frozen=True)
class Place:
    file: str
    """As a source would include it: `graphpdl/pdl.cuh`, `kernel.cu`."""
    line: int


@dataclass(frozen=True)
class Instruction:
    guard: str | None
    """The predicate under which it runs, such as `!P0`."""
    opcode: str
    operands: str
    places: tuple[Place, ...]
    """Its line, then the lines through which that was inlined."""
    mnemonic: str = field(init=False)
    """`LDG` for `LDG.E.128`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "mnemonic", self.opcode.partition(".")[0])


@dataclass(frozen=True)
class Listing:
    """A kernel, which starts at instruction 0, and the functions that it did not inline."""

    instructions: tuple[Instruction, ...]
    labels: dict[str, int]
    functions: tuple[int, ...]


def listings(
    lines: Iterable[str], name_file: Callable[[str], str] = str
) -> Iterator[tuple[str, Listing]]:
    """Each symbol's code in nvdisasm's output, of which only one section is held at a time."""
    symbol: str | None = None
    held: list[str] = []
    for line in lines:
        if ".section" in line and (section := _SECTION.match(line)):
            if symbol is not None:
                yield symbol, _listing(held, symbol, name_file)
            symbol, held = section[1][6:] if section[1].startswith(".text.") else None, []
        elif symbol is not None:
            held.append(line)
    if symbol is not None:
        yield symbol, _listing(held, symbol, name_file)


def _listing(lines: list[str], symbol: str, name_file: Callable[[str], str]) -> Listing:
    instructions: list[Instruction] = []
    labels: dict[str, int] = {}
    functions: list[int] = []
    places: tuple[Place, ...] = ()
    continues = False
    for line in lines:
        if found := INSTRUCTION.match(line):
            instructions.append(Instruction(found[1], found[2], found[3].strip(), places))
            continues = False
        elif line.lstrip().startswith("//## File"):
            # One line for each level of inlining, which says "inlined at" unless it is the last.
            named = [Place(name_file(path), int(at)) for path, at in _PLACE.findall(line)]
            places = (*places[:-1], *named) if continues else tuple(named)
            continues = len(named) > 1
        elif label := _LABEL.match(line):
            labels[label[1]] = len(instructions)
        elif (function := _FUNCTION.match(line)) and function[1] != symbol:
            functions.append(len(instructions))
    return Listing(
        tuple(instructions), labels, tuple(i for i in functions if i < len(instructions))
    )
