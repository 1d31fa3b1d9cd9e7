"""What one instruction does to global memory."""

from typing import Literal

from graphpdl.runtime.inspect.control_flow import callees
from graphpdl.runtime.inspect.listing import Instruction, Listing

Kind = Literal["read", "write", "unknown"]

_READS = {"LD", "LDG", "LDGSTS", "LDGMC", "UTMALDG", "SULD", "TEX", "TLD", "TLD4", "TXD"}
_WRITES = {
    "ST",
    "STG",
    "ATOM",
    "ATOMG",
    "RED",
    "REDG",
    "USTGR",
    "UREDGR",
    "UTMASTG",
    "UTMAREDG",
    "SUST",
    "SUATOM",
    "SURED",
}
_BULK = {"UBLKCP", "UBLKRED"}
_ALL = {*_READS, *_WRITES, *_BULK, "CALL", "CCTL"}


def kind_of(instruction: Instruction, listing: Listing) -> Kind | None:
    """None for prefetches, and for what stays in shared, local or constant memory.

    A generic access counts as global: where the compiler can prove otherwise, it says so.
    """
    if instruction.mnemonic not in _ALL:
        return None
    mnemonic, *modifiers = instruction.opcode.split(".")
    if mnemonic in _BULK:
        destination, source = [*modifiers, "G", "G"][:2]
        return "write" if destination == "G" else "read" if source == "G" else None
    if mnemonic == "CALL":
        return None if callees(listing, instruction) else "unknown"
    if mnemonic == "CCTL":  # A line prefetched into L1 can go stale; RML2 discards one.
        return "read" if "PF1" in modifiers else "write" if "RML2" in modifiers else None
    if mnemonic in ("LD", "ST") and "desc[" not in instruction.operands and "MMIO" not in modifiers:
        return None  # How `shared::cluster` is spelt: without global memory's descriptor.
    return "write" if mnemonic in _WRITES else "read" if mnemonic in _READS else None


def is_read_only_load(opcode: str) -> bool:
    """Whether it is the kind of load that the compiler may move above the wait."""
    return "CONSTANT" in opcode.split(".")


def is_generic(opcode: str) -> bool:
    """Whether its address might turn out to be in shared memory."""
    return opcode.partition(".")[0] in ("LD", "ST", "ATOM") and ".MMIO" not in opcode
