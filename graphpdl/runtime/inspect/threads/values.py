"""What is known of a 32-bit register, bit by bit, in each thread of a CTA."""

from typing import Any, NamedTuple

import numpy as np

THREADS = 1024
WARP = 32
ONES = 0xFFFFFFFF

LAUNCH, CTA, THREAD = range(3)
"""Scopes: a value is the same throughout a launch, throughout a CTA, or neither."""

Bits = Any
"""An integer, or an int64 array with one for each thread."""
Mask = Any
"""A bool array with an entry for each thread."""


class Value(NamedTuple):
    bits: Bits
    """Zero wherever it is not known."""
    known: Bits
    scope: int


OPAQUE = tuple(Value(0, 0, scope) for scope in (LAUNCH, CTA, THREAD))
UNKNOWN = OPAQUE[THREAD]


def constant(number: int) -> Value:
    return Value(number & ONES, ONES, LAUNCH)


def partly(bits: Bits, known: Bits, *sources: Value) -> Value:
    scope = LAUNCH
    for source in sources:
        if source.scope > scope:
            scope = source.scope
    if isinstance(known, int) and not known:
        return OPAQUE[scope]
    return Value(bits & known, known, scope)


def wholly(bits: Bits, *sources: Value) -> Value:
    """A result that is known only in threads that know every bit of its sources."""
    known = ONES
    for source in sources:
        known = known & source.known
    return partly(bits, (known == ONES) * ONES, *sources)


def _low_bits(known: Bits) -> Bits:
    """Those below the first unknown one, which no carry from it reaches."""
    return known & ~(known + 1)


def add(a: Value, b: Value) -> Value:
    return partly(a.bits + b.bits, _low_bits(a.known & b.known), a, b)


def multiply(a: Value, b: Value) -> Value:
    for factor, other in ((a, b), (b, a)):
        if (number := number_of(factor)) is not None and number & (number - 1) == 0:
            return shift_left(other, number.bit_length() - 1) if number else factor
    product = (a.bits & 0xFFFF) * b.bits + ((a.bits >> 16) * b.bits & 0xFFFF) * 0x10000
    return partly(product, _low_bits(a.known & b.known), a, b)


def invert(a: Value) -> Value:
    return partly(~a.bits, a.known, a)


def shift_left(a: Value, by: int) -> Value:
    by = min(by, 32)
    return partly(a.bits << by, (a.known << by | (1 << by) - 1) & ONES, a)


def shift_right(a: Value, by: int, signed: bool = False) -> Value:
    by = min(by, 32)
    top = ONES ^ ONES >> by
    if signed:
        return partly(a.bits >> by | (a.bits >> 31) * top, a.known >> by | (a.known >> 31) * top, a)
    return partly(a.bits >> by, a.known >> by | top, a)


def lookup(table: int, a: Value, b: Value, c: Value) -> Value:
    """LOP3: a bit is known if every way of filling in its sources' bits gives the same."""
    may_be = [(~each.bits, each.bits | ~each.known) for each in (a, b, c)]
    result = [0, 0]
    for row in range(8):
        result[table >> row & 1] |= (
            may_be[0][row >> 2] & may_be[1][row >> 1 & 1] & may_be[2][row & 1]
        )
    return partly(result[1], (result[0] ^ result[1]) & ONES, a, b, c)


def truth(a: Value) -> Value:
    """Predicates are words of all ones or all zeros."""
    nonzero = a.bits != 0
    return partly(nonzero * ONES, (nonzero | (a.known == ONES)) * ONES, a)


def select(condition: Value, a: Value, b: Value) -> Value:
    if (number := number_of(condition)) is not None:
        return a if number else b
    first, second = condition.bits | ~condition.known, ~condition.bits
    known = (a.known | ~first) & (b.known | ~second) & (condition.known | ~(a.bits ^ b.bits))
    if not isinstance(known, int) and not (known & ONES).any():
        known = 0
    return partly(a.bits & first | b.bits & second, known & ONES, condition, a, b)


def number_of(a: Value) -> int | None:
    """The value, if it is known and is no array."""
    return (
        a.bits if isinstance(a.bits, int) and isinstance(a.known, int) and a.known == ONES else None
    )


def spread(bits: Bits) -> Bits:
    return np.full(THREADS, bits) if getattr(bits, "ndim", 0) == 0 else bits


def whole_warps(threads: Mask) -> Mask:
    """Every thread of the warps that have one of these."""
    return threads.reshape(-1, WARP).any(axis=1).repeat(WARP)
