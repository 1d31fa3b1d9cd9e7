"""A few small calls on a card's kernels, against the references on the CPU."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from graphpdl import ops
from graphpdl.errors import GraphPDLError, first_line
from graphpdl.formats import FORMATS
from graphpdl.formats.weight import Weight, packed_of, weight_of
from graphpdl.runtime.device import log
from graphpdl.runtime.diagnosis import Answer
from graphpdl.runtime.launches import recording

# Of the result's norm. Another order of summation flips some roundings, and e4m3's are coarse.
_BF16_ERROR, _FP8_ERROR = 2**-6, 2**-4


@dataclass(frozen=True)
class _Case:
    name: str
    op: Callable[..., torch.Tensor]
    arguments: dict[str, Any]
    allowed: float = _BF16_ERROR

    def result_on(self, device: torch.device | str) -> torch.Tensor:
        moved = {name: _copied(value, device) for name, value in self.arguments.items()}
        return self.op(**moved).cpu().double()


def compare(device: torch.device) -> Answer:
    """A call that launches no kernel shows nothing, and is not listed."""
    agreed, faults = [], []
    with _without_notices():
        for case in _cases():
            expected = case.result_on("cpu")
            try:
                with recording() as launches:
                    found = case.result_on(device)
            except (GraphPDLError, RuntimeError) as error:
                faults.append(f"{case.name} failed ({first_line(error)})")
                break  # The GPU may refuse all later work too.
            distance = float((found - expected).norm() / expected.norm())
            if not distance <= case.allowed:
                faults.append(f"{case.name} is {distance:.1%} off its reference")
            elif launches:
                agreed.append(case.name)
    if faults:
        return "broken", f"{'; '.join(faults)}. GRAPHPDL_KERNELS=reference avoids the kernels"
    return "ok", f"these agree with the references: {'; '.join(agreed)}"


def _cases() -> Iterator[_Case]:
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int, scale: float = 1.0) -> torch.Tensor:
        return (torch.randn(shape, generator=generator, device="cpu") * scale).bfloat16()

    def matrix(format: str, *shape: int) -> Weight:
        return Weight.quantize(noise(*shape, scale=shape[-1] ** -0.5), format)

    for format, rows in [*((name, 3) for name in FORMATS), ("fp8", 150), ("bf16", 150)]:
        arguments = {"x": noise(rows, 1024), "weight": matrix(format, 512, 1024)}
        allowed = _FP8_ERROR if format == "fp8" else _BF16_ERROR
        yield _Case(f"linear, {format}, {rows} rows", ops.linear, arguments, allowed)

    paged = {
        "qkv": noise(40, (8 + 2 * 2) * 64),
        "k_cache": noise(20, 16, 2, 64),
        "v_cache": noise(20, 16, 2, 64),
        "positions": torch.arange(260, 300),
        "block_tables": torch.randperm(20, generator=generator)[None].int(),
    }
    one_row = {"qkv": paged["qkv"][:1], "positions": paged["positions"][:1]}
    yield _Case("decode attention", ops.attention, paged | one_row)
    starts = {"query_starts": torch.tensor([0, 40], dtype=torch.int32)}
    yield _Case("prefill attention", ops.attention, paged | starts)

    experts = {
        "x": noise(3, 256),
        "router": matrix("bf16", 4, 256),
        "gate_up": matrix("fp8", 4, 512, 256),
        "down": matrix("fp8", 4, 256, 256),
        "top_k": 4,  # All of them, so that no near tie changes the routing.
    }
    yield _Case("moe", ops.moe, experts, _FP8_ERROR)

    draw = {"logits": noise(8, 32000, scale=3), "temperature": 0.8, "top_k": 50, "top_p": 0.9}
    yield _Case("sample", ops.sample, draw | {"seed": 0}, allowed=0)


def _copied(value: Any, device: torch.device | str) -> Any:
    """An op may write its arguments."""
    if isinstance(value, Weight):
        return weight_of(packed_of(value).map(lambda tensor: tensor.to(device)))
    return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value


@contextmanager
def _without_notices() -> Iterator[None]:
    """That the CPU runs the references is no news here."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
