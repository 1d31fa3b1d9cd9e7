"""The threads that may be at a place in the code, and what they know there."""

from dataclasses import dataclass

import numpy as np

from graphpdl.runtime.inspect.threads import values
from graphpdl.runtime.inspect.threads.execute import (
    Registers,
    read,
)
from graphpdl.runtime.inspect.threads.values import (
    OPAQUE,
    THREAD,
    UNKNOWN,
    Mask,
)


@dataclass
class State:
    threads: Mask
    registers: Registers
    scattered: bool = False
    """Whether an unknown condition may have parted threads of one CTA."""

    def of(self, threads: Mask, scattered: bool = False) -> "State":
        return State(threads, dict(self.registers), self.scattered or scattered)

    def forget(self) -> None:
        """As after a call to unknown code."""
        self.registers = {k: v for k, v in self.registers.items() if k.startswith("SR_")}


def where(state: State, guard: str | None) -> Mask:
    if guard is None:
        return state.threads
    holds = read(state.registers, guard)
    return state.threads & ((holds.bits != 0) | (holds.known == 0))


def join(old: State, new: State, widen: bool) -> State | None:
    """What holds in both, or None if that is `old`."""
    threads, both = old.threads | new.threads, old.threads & new.threads
    scattered = old.scattered or new.scattered
    is_same_crowd = bool((old.threads == new.threads).all())
    changed = scattered != old.scattered or bool((threads != old.threads).any())
    registers: Registers = {}
    for name, a in old.registers.items():
        b = new.registers.get(name, UNKNOWN)
        if a is b:
            registers[name] = a
            continue
        if b is UNKNOWN and is_same_crowd:
            changed = True
            continue
        scope = max(a.scope, b.scope) if is_same_crowd and not scattered else THREAD
        agreed = a.known & b.known & ~(a.bits ^ b.bits)
        if isinstance(agreed, int) and (is_same_crowd or agreed == a.known == b.known):
            has_lost, value = agreed != a.known, values.partly(a.bits, agreed, OPAQUE[scope])
        else:
            has_lost = bool(((agreed != a.known) & both).any())
            known = np.where(both, agreed, np.where(old.threads, a.known, b.known)) * threads
            bits = np.where(old.threads, a.bits, b.bits)
            value = values.partly(bits, known if known.any() else 0, OPAQUE[scope])
        if has_lost and widen:
            value = OPAQUE[scope]
        changed |= has_lost or scope != a.scope
        if value is not UNKNOWN:
            registers[name] = value
    return State(threads, registers, scattered) if changed else None
