"""The walk's arithmetic on thread indices, against Python's on the same expressions."""

import random

import numpy as np
import pytest
from support import foreign

from graphpdl.runtime.inspect import elf, raw
from graphpdl.runtime.inspect.threads import walk

THREADS = np.arange(128, dtype=np.int32)
FORMS = [
    *(f"({{a}} {operator} {{b}})" for operator in "+-*&|^"),
    "({a} >> {shift})",
    "({a} * (1 << {shift}))",
    "({a} + {number})",
    "({a} & {number})",
    "min({a}, {b})",
    "max({a}, {number})",
    "where({a} < {number}, {a}, {b})",
]
IN_CPP = "auto where = [](bool c, int a, int b) { return c ? a : b; }; "
IN_PYTHON = {"t": THREADS, "min": np.minimum, "max": np.maximum, "where": np.where}


def expression(draw, depth):
    """Of `t`, and now and then of `n`, which the walk cannot know."""
    if not depth:
        return draw.choice(["t"] * 6 + ["(t - 64)", "warp", "n"])
    a, b = expression(draw, depth - 1), expression(draw, depth - 1)
    return draw.choice(FORMS).format(a=a, b=b, shift=draw.randrange(6), number=draw.randint(-9, 70))


def condition(draw):
    one, other = (
        f"({expression(draw, 2)} {draw.choice(['<', '>=', '==', '!='])} {draw.randrange(40)})"
        for _ in range(2)
    )
    return draw.choice([one, f"({one} & {other})", f"({one} | {other})"])


@pytest.mark.parametrize("capability", [90, 100, 120])
def test_no_thread_that_writes_early_is_missed_and_most_sets_are_exact(capability, tmp_path):
    draw = random.Random(capability)
    conditions = {f"k{number}_": (condition(draw), condition(draw)) for number in range(40)}
    kernels = {
        name: (f"{IN_CPP} if {waits} WAIT; if {writes} y[i] = 0;", None)
        for name, (waits, writes) in conditions.items()
    }
    (path := tmp_path / "k.cubin").write_bytes(foreign.cubin(kernels, f"sm_{capability}"))
    functions = elf.read_cubin(path.read_bytes()).functions
    listings = raw.disassemble_together([(path, each) for each in functions], capability, tmp_path)
    exact = []
    for function, listing in zip(functions, listings, strict=True):
        [(waits, writes)] = [pair for name, pair in conditions.items() if name in function.symbol]
        doubting = walk._Walk(listing, walk.Launch(len(THREADS)), trusting=False)
        doubting.run()
        found = np.zeros(len(THREADS), bool)
        for _, threads in doubting.accesses.values():
            found |= threads[: len(THREADS)]
        for n in (-3, 0, 1, 37):
            names = IN_PYTHON | {"warp": THREADS // 32, "n": np.full_like(THREADS, n)}
            early = eval(f"~{waits} & {writes}", names)
            assert not (early & ~found).any(), (waits, writes, n)
        if "n" not in (waits + writes).replace("min", ""):
            exact.append((early == found).all())
    assert sum(exact) >= 0.8 * len(exact) > 0, exact
