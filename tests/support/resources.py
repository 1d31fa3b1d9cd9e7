"""The registers and static shared memory of a compiled kernel, from its ELF file."""

import struct
from typing import NamedTuple

_SIZED_ATTRIBUTE, _REGISTER_COUNT = 0x04, 0x2F


class Resources(NamedTuple):
    registers: int
    shared_bytes: int


def resources_of(binary):
    """For a cubin with one kernel."""
    sections = _sections(binary.cubin)
    _, shared_bytes = sections.get(f".nv.shared.{binary.symbol}", (0, 0))
    if ".nv.shared.reserved.0" in sections and shared_bytes:
        shared_bytes -= 1024  # From 9.0 on, the section starts with the part that the system keeps.
    return Resources(max(_register_counts(binary.cubin, *sections[".nv.info"])), shared_bytes)


def _sections(elf):
    """Each one's offset and size, by its name."""
    table, size, count, names_at = struct.unpack_from("<Q10xHHH", elf, 0x28)
    headers = [struct.unpack_from("<I20xQQ", elf, table + i * size) for i in range(count)]
    names = elf[headers[names_at][1] :]
    return {names[at : names.index(0, at)].decode(): tuple(place) for at, *place in headers}


def _register_counts(elf, at, size):
    end = at + size
    while at < end:
        form, attribute, length = struct.unpack_from("<BBH", elf, at)
        if attribute == _REGISTER_COUNT:
            yield struct.unpack_from("<I", elf, at + 8)[0]
        at += 4 + (length if form == _SIZED_ATTRIBUTE else 0)
