"""How barriers, polling loops and conditions are spelt in machine code."""

import numpy as np

from graphpdl.runtime.inspect.accesses import kind_of
from graphpdl.runtime.inspect.control_flow import JUMPS, WAIT
from graphpdl.runtime.inspect.listing import Instruction, Listing
from graphpdl.runtime.inspect.threads import values
from graphpdl.runtime.inspect.threads.barriers import CLUSTER
from graphpdl.runtime.inspect.threads.execute import (
    decode,
    read,
)
from graphpdl.runtime.inspect.threads.state import State
from graphpdl.runtime.inspect.threads.values import (
    ONES,
)

MEETINGS = {"BAR", "UCGABAR_ARV", "UCGABAR_WAIT"}
WARP_MEETINGS = {"WARPSYNC", "BSYNC"}
CONTROL = {*JUMPS, *MEETINGS, *WARP_MEETINGS, WAIT, "CALL", "EXIT", "RET", "BPT"}
ARRIVALS = ("SYNCS.ARRIVE", "ARRIVES", "UTCBAR")
COMPLETIONS = (*ARRIVALS, "UTMALDG", "UBLKCP", "UBLKRED", "STAS", "REDAS")
TRY_WAIT = "SYNCS.PHASECHK"
_LONGEST_POLL = 16


def only_waits(listing: Listing, start: int, end: int) -> bool:
    """Whether a branch over these instructions skips a wait and nothing else of note."""
    if not 0 < end - start <= _LONGEST_POLL:
        return False
    skipped = listing.instructions[start:end]
    control = [each.mnemonic for each in skipped if each.mnemonic in CONTROL]
    return control == [WAIT] and not any(kind_of(each, listing) for each in skipped)


def polls(listing: Listing, start: int, end: int) -> bool:
    """Whether this is a loop that reads one address until another thread changes it."""
    if not 0 <= end - start <= _LONGEST_POLL:
        return False
    loop = listing.instructions[start:end]
    loads = [each for each in loop if each.mnemonic == "LDS" or ".STRONG" in each.opcode]
    if len(loads) != 1 or not loads[0].mnemonic.startswith(("LD", "ATOM")):
        return False
    moved = {name for each in loop if each.mnemonic != "MOV" for name in decode(each).written}
    terms = loads[0].operands.rpartition("[")[2].partition("]")[0].replace(".64", "")
    return "CAS" not in loads[0].opcode and moved.isdisjoint(terms.split("+"))


def mbarrier(instruction: Instruction) -> str:
    """Its offset, which tells a kernel's mbarriers apart whichever register holds their base."""
    return instruction.operands.partition("]")[0].rpartition("+")[2]


def condition(instruction: Instruction) -> str | None:
    """The predicate that `BRA !P1, target` has beside its guard."""
    first = instruction.operands.partition(",")[0]
    is_plain = instruction.opcode in ("BRA", "BRA.U")
    return first if is_plain and first.lstrip("!U").startswith("P") else None


def barrier_of(instruction: Instruction, state: State) -> tuple[int | None, int | None]:
    """Its number and size, or no number unless both are known and the same in every thread."""
    if instruction.mnemonic != "BAR":
        return CLUSTER, None
    numbers = []
    for operand in decode(instruction).sources:
        if "P" not in operand:
            value = read(state.registers, operand)
            bits = values.spread(np.where(value.known == ONES, value.bits, -1))[state.threads]
            numbers.append(int(bits[0]) if (bits == bits[0]).all() else -1)
    if not numbers or min(numbers) < 0 or numbers[0] >= CLUSTER:
        return None, None
    return numbers[0], (numbers[1] or None) if numbers[1:] else None
