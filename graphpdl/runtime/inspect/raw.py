"""Listings of many kernels from one run of nvdisasm, which takes ten kernels' time to start.

Their code is joined and read as raw instructions. Those have no source lines, and addresses where
a cubin's have labels.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from graphpdl.runtime.inspect import tools
from graphpdl.runtime.inspect.control_flow import JUMPS
from graphpdl.runtime.inspect.elf import Function
from graphpdl.runtime.inspect.listing import INSTRUCTION, INSTRUCTION_BYTES, Instruction, Listing

_LAST_NUMBER = re.compile(r"(.*, |)(0x[0-9a-f]+)$")


def disassemble_together(
    functions: Sequence[tuple[Path, Function]], capability: int, folder: Path
) -> Iterator[Listing | None]:
    """One for each function, or None where it takes its cubin to tell where control goes."""
    joined, text = folder / "joined.bin", folder / "joined.txt"
    with joined.open("wb") as output:
        for path, function in functions:
            with path.open("rb") as cubin:
                cubin.seek(function.start)
                output.write(cubin.read(function.size))
    with text.open("wb") as output:
        options = ["--binary", f"SM{capability}a", "--no-dataflow"]
        tools.run("nvdisasm", options, joined, folder, output)
    with text.open(errors="replace") as lines:
        found, base = filter(None, map(INSTRUCTION.match, lines)), 0
        for _, function in functions:
            own = list(itertools.islice(found, function.size // INSTRUCTION_BYTES))
            is_aligned = bool(own) and f"/*{base:04x}*/" in own[0][0]
            is_whole = is_aligned and len(own) * INSTRUCTION_BYTES == function.size
            yield _labelled(own, function, base) if is_whole and not function.is_relocated else None
            base += function.size


def _labelled(lines: Iterable[re.Match[str]], function: Function, base: int) -> Listing | None:
    instructions: list[Instruction] = []
    targets: set[int] = set()
    called: set[int] = set()
    for line in lines:
        guard, opcode, operands = line[1], line[2], line[3].strip()
        mnemonic = opcode.partition(".")[0]
        if mnemonic == "BRA" or opcode.startswith("CALL.REL"):
            if not (parts := _LAST_NUMBER.match(operands)):
                return None
            target = int(parts[2], 16) - base
            (targets if mnemonic == "BRA" else called).add(target)
            operands = f"{parts[1]}`(.L{target})"
        elif mnemonic in JUMPS:
            if not (table := function.jump_tables.get(len(instructions) * INSTRUCTION_BYTES)):
                return None
            targets.update(table)
            names = ",".join(f".L{each}" for each in table)
            operands += f' (*"BRANCH_TARGETS {names}"*)'
        instructions.append(Instruction(guard, opcode, operands, ()))
    if any(at % INSTRUCTION_BYTES or not 0 <= at < function.size for at in targets | called):
        return None
    labels = {f".L{at}": at // INSTRUCTION_BYTES for at in targets | called}
    functions = tuple(at // INSTRUCTION_BYTES for at in sorted(called))
    return Listing(tuple(instructions), labels, functions)
