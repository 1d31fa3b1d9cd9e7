"""Which calls the GEMV kernels take, and how they divide them. moe/gemv/shape.cuh has the words."""

import functools
import struct
from dataclasses import dataclass, replace

from graphpdl.ops.linear.portable.config import BALLASTED_WARPS, Coding
from graphpdl.ops.moe.heuristics import Matrices, Routing
from graphpdl.ops.scheduling import NEVER, Scheduling
from graphpdl.runtime.arithmetic import ceil_div
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.jit.program import Geometry

_UNIT_ROWS, _TASK_ROW_BYTES = 8, 256
_MOST_TOKENS = 2  # Tokens do not share their reads of an expert.
_MOST_RANKED = 512  # The clerk holds a token's scores in registers.
_WARPS, _REGISTERS = 11, 72  # With the clerk, they leave room for a CTA of `linear`.
_LONE_REGISTERS = 128  # Where a CTA has its SM to itself.
_MARGIN_BYTES = 1024
_DEPTHS = (4, 3, 2)
_GATE_UP_LEAD, _DOWN_LEAD = 48, 66  # Tasks left at the trigger.


@dataclass(frozen=True)
class Matrix:
    """The `GemvMatrix` of moe/gemv/shape.cuh."""

    of: Matrices
    coding: Coding
    cta_units: int = 0

    @property
    def kernel_type(self) -> str:
        of, coding = self.of, self.coding
        types = (f"graphpdl::{t.kernel_type}" for t in (of.format, of.activation, coding.scale))
        sizes = of.rows, of.columns, coding.group, of.scale_rows, of.scale_columns, of.expert_scales
        numbers = map(int, (*sizes, coding.zeros, of.has_bias, self.cta_units))
        return f"GemvMatrix<{', '.join(map(str, (*types, *numbers)))}>"

    @property
    def units(self) -> int:
        return self.of.rows // _UNIT_ROWS

    @property
    def ctas(self) -> int:
        return ceil_div(self.units, self.cta_units)

    @property
    def cta_rows(self) -> int:
        return self.cta_units * _UNIT_ROWS

    @property
    def task_columns(self) -> int:
        return 8 * _TASK_ROW_BYTES // self.of.format.bits

    @property
    def unit_tasks(self) -> int:
        return ceil_div(self.of.columns, self.task_columns)

    @property
    def slot_bytes(self) -> int:
        across, coding = self.of.scale_columns, self.coding
        groups = self.task_columns // coding.group if across > 1 else 1
        sizes = [coding.scale.size] * (across > 0) + [1] * coding.zeros
        skews = {size: bool(across * size % 4) * (4 - size) for size in sizes}
        words = sum(ceil_div(groups * size + skews[size], 4) | 1 for size in sizes)
        return 128 * ceil_div(_UNIT_ROWS * (_TASK_ROW_BYTES + 4 * words), 128)

    def operand_bytes(self, rows: int) -> int:
        columns, bits = rows * self.unit_tasks * self.task_columns, self.of.format.operand().bits
        return 128 * ceil_div(columns * bits // 8 + (columns // 32 if bits == 8 else 16), 128)

    def sums_bytes(self, runs: int, warps: int) -> int:
        return 4 * runs * self.cta_rows * min(self.unit_tasks, warps)


@dataclass(frozen=True, kw_only=True)
class Config(Routing):
    stack: Matrix
    shared: Matrix
    """Without a shared expert, the stack's again."""
    has_shared: bool
    weighs_shared: bool
    is_down: bool
    warps: int
    registers: int
    ballast: bool
    depth: int = 0
    shared_bytes: int = 0

    def geometry(self, tokens: int) -> Geometry:
        warps = BALLASTED_WARPS[self.registers] if self.ballast else self.warps + 1
        ctas = max(self.stack.ctas, self.shared.ctas)
        return Geometry((ctas, tokens, 1), (32 * warps, 1, 1), self.shared_bytes)

    def bytes_for(self, depth: int) -> int:
        """Of `GemvMemory`."""
        stack, shared, top_k = self.stack, self.shared, self.top_k
        has_operand = self.has_shared and (self.is_down or stack.of.format != shared.of.format)
        return (
            self.warps * depth * max(stack.slot_bytes, shared.slot_bytes)
            + stack.operand_bytes(top_k if self.is_down else 1)
            + shared.operand_bytes(1) * has_operand
            + stack.sums_bytes(top_k, self.warps)
            + shared.sums_bytes(1, self.warps) * self.has_shared
            + 2 * stack.cta_rows * (3 if self.is_down else top_k)
            + 1536
        )


def pays(bucket: int, ranked: int, top_k: int, is_four_bit: bool, has_shared: bool) -> bool:
    """They spare 4-bit experts a sort, and a shared expert its own launches."""
    seldom_meet = bucket == 1 or (bucket <= _MOST_TOKENS and 2 * bucket * top_k <= ranked)
    return (is_four_bit or has_shared) and seldom_meet and ranked <= _MOST_RANKED


@functools.lru_cache(maxsize=1024)
def plan(
    stack: Matrix, shared: Matrix | None, weighs: bool, routing: Routing, bucket: int, gpu: Gpu
) -> Config | None:
    """One CTA for each SM, in half of its shared memory if it can be. None if it does not fit."""
    ctas = max(1, gpu.sm_count // bucket)
    stack, other = (
        replace(each, cta_units=ceil_div(each.units, ctas)) for each in (stack, shared or stack)
    )
    config = Config(
        **vars(routing),
        stack=stack,
        shared=other,
        has_shared=shared is not None,
        weighs_shared=weighs,
        is_down=stack.of.is_down,
        warps=_WARPS,
        registers=_LONE_REGISTERS,
        ballast=False,
    )
    # Started early, two CTAs must not share an SM. gate_up takes just over half of its shared
    # memory, since ballast would not fit beside the router, and down takes what is left.
    half = gpu.half_shared_bytes + (-_MARGIN_BYTES if config.is_down else _MARGIN_BYTES)
    if not gpu.has_pdl or not (sharing := _within(config, half)):
        return _within(config, gpu.shared_bytes)
    if config.is_down:
        return replace(sharing, registers=_REGISTERS, ballast=True)
    return replace(sharing, registers=_REGISTERS, shared_bytes=half)


def _within(config: Config, room: int) -> Config | None:
    for depth in _DEPTHS:
        if (size := config.bytes_for(depth)) <= room:
            return replace(config, depth=depth, shared_bytes=size)
    return None


def pace(config: Config, scheduling: Scheduling, early_weights: bool) -> bytes:
    """The `GemvPacing` of moe/gemv/shape.cuh."""
    if (ratio := scheduling.overlap_ratio) is None:
        trigger = 1.0, _DOWN_LEAD if config.is_down else _GATE_UP_LEAD
    else:
        trigger = (1.0, -1) if ratio == NEVER else (ratio, 0)
    early = scheduling.early_stages(config.depth) if early_weights else 0
    return struct.pack("fii", *trigger, early)
