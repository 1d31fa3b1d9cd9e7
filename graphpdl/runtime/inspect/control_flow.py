"""Which instructions of a kernel a thread can reach without having waited.

Every branch is taken to go both ways, unless its predicate is known from a branch before it.
So no real path is missed, and some that are found may be impossible.
"""

import heapq
import re
from collections.abc import Iterator

from graphpdl.runtime.inspect.listing import Instruction, Listing

WAIT = "ACQBULK"
"""What `griddepcontrol.wait` compiles to."""

JUMPS = {"BRA", "JMP", "BRX", "BRXU", "JMX", "JMXU"}
_TARGET = re.compile(r"`\(([^)]+)\)")
_TABLE = re.compile(r'BRANCH_TARGETS ([^"]+)"')
_PREDICATE = re.compile(r"\bU?P(?:\d|R)\b")

_Facts = frozenset[str]
"""Guards that are known to hold, such as `P0` and `!UP1`."""


def before_wait(listing: Listing) -> list[int]:
    """The instructions that may run in a thread that has not waited, in the order of the code."""
    return sorted(_Walker(listing).walk(0)[0])


def may_wait_after(listing: Listing, start: int) -> bool:
    """Whether a thread at this instruction may yet wait, perhaps after returning to a caller."""
    reached, returns = _Walker(listing).walk(start)
    return returns or any(listing.instructions[index].mnemonic == WAIT for index in reached)


def run_by(listing: Listing, entry: int) -> tuple[set[int], bool]:
    """What runs unwaited in the function at `entry`, and whether it can return unwaited."""
    return _Walker(listing).walk(entry)


def after_wait(listing: Listing) -> set[int]:
    """The instructions that may run in a thread that has waited."""
    code = listing.instructions
    pending = [index for index, each in enumerate(code) if each.mnemonic == WAIT]
    returns = [index + 1 for index, each in enumerate(code) if each.mnemonic == "CALL"]
    if listing.functions and any(index >= min(listing.functions) for index in pending):
        pending += returns
    reached: set[int] = set()
    while pending:
        if (index := pending.pop()) in reached or index >= len(code):
            continue
        reached.add(index)
        pending += successors(listing, index)
    return reached


def successors(listing: Listing, index: int) -> list[int]:
    """Whatever its predicates are."""
    instruction = listing.instructions[index]
    following = [index + 1] if instruction.guard or not ends_path(instruction) else []
    if instruction.mnemonic in JUMPS:
        return following + jump_targets(listing, instruction)
    if instruction.mnemonic == "CALL":
        return [*following, *callees(listing, instruction)]
    return following


def ends_path(instruction: Instruction) -> bool:
    """Whether a thread that runs it never goes on to the next instruction."""
    if instruction.mnemonic in JUMPS:
        return not may_fall_through(instruction)
    if instruction.mnemonic in ("EXIT", "RET"):
        return not _PREDICATE.search(instruction.operands)
    return instruction.opcode == "BPT.TRAP"


def callees(listing: Listing, call: Instruction) -> tuple[int, ...]:
    """Where a call may go. There is nowhere if it leaves the kernel's code, as `printf` does."""
    if ".ABS" in call.opcode:
        return ()
    target = _TARGET.match(call.operands)
    if target is None:  # Through a register.
        return listing.functions
    return (listing.labels[target[1]],) if target[1] in listing.labels else ()


class _Walker:
    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._walked: dict[int, tuple[set[int], bool]] = {}

    def walk(self, entry: int) -> tuple[set[int], bool]:
        """What runs unwaited in the function at `entry`, and whether it can return unwaited."""
        if entry in self._walked:
            return self._walked[entry]
        self._walked[entry] = set(), True  # What a recursive call is assumed to do.
        reached: set[int] = set()
        returns = False
        known: dict[int, _Facts] = {}
        pending: list[tuple[int, _Facts]] = [(entry, frozenset())]
        while pending:
            index, facts = heapq.heappop(pending)  # In the code's order, few are revisited.
            if index >= len(self._listing.instructions):
                continue
            if index in known and known[index] <= facts:
                continue
            known[index] = facts = facts & known.get(index, facts)
            instruction = self._listing.instructions[index]
            run: _Facts | None = facts
            if instruction.guard:
                run = _given(facts, instruction.guard)
                if (skipped := _given(facts, _negated(instruction.guard))) is not None:
                    heapq.heappush(pending, (index + 1, skipped))
            if run is not None:
                reached.add(index)
                returns |= instruction.mnemonic == "RET"
                for successor in self._successors(index, run, reached):
                    heapq.heappush(pending, successor)
        self._walked[entry] = reached, returns
        return reached, returns

    def _successors(
        self, index: int, facts: _Facts, reached: set[int]
    ) -> Iterator[tuple[int, _Facts]]:
        instruction = self._listing.instructions[index]
        mnemonic = instruction.mnemonic
        if mnemonic in JUMPS:
            yield from ((target, facts) for target in jump_targets(self._listing, instruction))
            if may_fall_through(instruction):
                yield index + 1, facts
        elif mnemonic == "CALL":
            walks = [self.walk(callee) for callee in callees(self._listing, instruction)]
            reached.update(*(inside for inside, _ in walks))
            if not walks or any(returns for _, returns in walks):
                yield index + 1, frozenset()
        elif mnemonic in ("EXIT", "RET"):
            if _PREDICATE.search(instruction.operands):
                yield index + 1, facts
        elif mnemonic != WAIT and instruction.opcode != "BPT.TRAP":
            yield index + 1, _forgetting(facts, instruction.operands)


def jumps_out(listing: Listing) -> bool:
    """Whether a branch names a place that is not in this code, where no walk can follow it."""
    try:
        jumps = (each for each in listing.instructions if each.mnemonic in JUMPS)
        return not all(jump_targets(listing, jump) for jump in jumps)
    except KeyError:
        return True


def jump_targets(listing: Listing, jump: Instruction) -> list[int]:
    labels = listing.labels
    if table := _TABLE.search(jump.operands):
        return [labels[name.strip()] for name in table[1].split(",")]
    if jump.mnemonic in ("BRA", "JMP") and (target := _TARGET.search(jump.operands)):
        return [labels[target[1]]]
    return list(labels.values())


def may_fall_through(jump: Instruction) -> bool:
    """`BRA.DIV UR4, target` and `BRA !P1, target` have a condition beside their guard."""
    return jump.mnemonic in ("BRA", "JMP") and (
        not jump.operands.startswith("`") or jump.opcode not in ("BRA", "BRA.U", "JMP")
    )


def _negated(guard: str) -> str:
    return guard[1:] if guard.startswith("!") else f"!{guard}"


def _given(facts: _Facts, guard: str) -> _Facts | None:
    """The facts where `guard` holds too, or None if it cannot."""
    if guard.endswith("PT"):
        return None if guard.startswith("!") else facts
    return None if _negated(guard) in facts else facts | {guard}


def _forgetting(facts: _Facts, operands: str) -> _Facts:
    """Any predicate among the operands may have been written; `PR` is all of them."""
    if not facts or "P" not in operands:
        return facts
    named = _PREDICATE.findall(operands)
    if "PR" in named or "UPR" in named:
        return frozenset()
    return frozenset(fact for fact in facts if fact.lstrip("!") not in named)
