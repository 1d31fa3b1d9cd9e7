"""How `moe` divides its work among CTAs, and when it prefetches and triggers. All pure."""

import functools
import math
import struct
from dataclasses import dataclass
from typing import ClassVar

from graphpdl.formats.packed import Format
from graphpdl.ops.epilogue import Activation
from graphpdl.ops.linear.portable.heuristics import MOST_BLOCK_TOKENS, Load
from graphpdl.ops.scheduling import NEVER, Scheduling
from graphpdl.runtime.arithmetic import ceil_div, next_power_of_two
from graphpdl.runtime.jit.program import Geometry

CHUNK_ROWS = 16
_PIECE_BYTES = CHUNK_ROWS * 128
_MOST_PAIRS = 512
_WARPS = 8
_REGISTERS = 112  # Leaves enough of an SM's for a CTA of `linear`.
_LONE_WARPS, _LONE_REGISTERS = 12, 96  # One token's gate_up: more in flight, and room for down.
_CTA_BYTES = 112 << 10  # Under half an SM's shared memory, so that two kernels overlap on it.
_LONE_CTA_BYTES = 114 << 10  # Over half, or an early launch puts two CTAs on some SMs.
_ROWS_PER_EXPERT = 4  # On average. Past that, quantising again in every CTA costs too much.
_CHEAP_STREAM_BYTES = 640 << 20  # Of all choices. Below, that costs less than sorting them does.
_UNPACKED_ROWS = 256  # For each expert, on average. A copy costs eight reads of a 4-bit stack.
_MOST_UNPACKED_BYTES = 1280 << 20
_ROUTER_THREADS = 512
_LOGIT_TILES = ((1, 1, 8, 8), (2, 1, 16, 4), (2, 2, 8, 4), (2, 4, 8, 2), (4, 4, 4, 2))
"""The last four fields of `LogitsConfig`, from the smallest tile to the largest."""

RUN_ROWS = 32
TILE_OUTPUTS = 128
_STAGE_BYTES = 42264  # These two make up the `ExpertRing` of moe/sm90/shape.cuh.
_OUTPUT_BYTES = 8704
_EARLY_PIECE_BYTES = 4096
_EARLY_BYTES = 24 << 20  # Prefetched while the tokens are routed. L2 would not keep much more.
_CYCLES_PER_BYTE = 1 / 1600  # Between prefetches: a little under the memory bandwidth.


@dataclass(frozen=True)
class _Pace:
    """Bytes are one CTA's."""

    gate_up_lead: int
    """Left to multiply at the trigger. With more, the next kernel's loads hold this one up."""
    early_bytes: int
    """That moe_down may load before its wait."""
    cycles_per_byte: float
    """Between issuing those loads: about an SM's share of the memory bandwidth."""
    down_lead: int
    """The same for moe_down. All of it lets the next layer's weights follow with no gap."""


_ONE_TOKEN = _Pace(128 << 10, 96 << 10, 0.065, 96 << 10)
_MORE_TOKENS = _Pace(128 << 10, 144 << 10, 0.08, 96 << 10)  # Their CTAs end further apart.


@dataclass(frozen=True, kw_only=True)
class Routing:
    """The constants of moe/routing.cuh. Unless `routed`, the caller gives the ids."""

    experts: int
    """Those whose weights are held here, which start at `first_expert` of the `ranked`."""
    ranked: int
    top_k: int
    first_expert: int = 0
    routed: bool = False
    wide_ids: bool = False
    sigmoid: bool = False
    renormalize: bool = False
    bias: bool = False
    groups: int = 1
    top_groups: int = 1
    scales_experts: bool = False

    def given(self) -> "Routing":
        """For a kernel that reads the ids which an earlier one has chosen."""
        return Routing(
            experts=self.experts, ranked=self.ranked, top_k=self.top_k, wide_ids=self.wide_ids
        )


@dataclass(frozen=True)
class Matrices:
    """One expert's matrix, and how its scales lie."""

    rows: int
    columns: int
    format: Format
    activation: Activation
    is_down: bool
    scale_rows: int
    scale_columns: int
    expert_scales: int
    """From one expert's scales to the next's."""
    has_bias: bool

    @property
    def nbytes(self) -> int:
        return self.rows * self.format.row_bytes(self.columns)

    @property
    def kernel_type(self) -> str:
        """The `ExpertMatrix` of moe/sm90/shape.cuh."""
        types = (f"graphpdl::{each.kernel_type}" for each in (self.format, self.activation))
        sizes = self.rows, self.columns, self.scale_rows, self.scale_columns, self.expert_scales
        return f"ExpertMatrix<{', '.join(map(str, (*types, *sizes, int(self.has_bias))))}>"


@dataclass(frozen=True)
class StreamConfig(Routing, Matrices):
    """The constants of moe_gate_up and moe_down; moe/stream.cuh explains them."""

    tokens: int
    """A power of two, and no less than the tokens of a call."""
    ctas: int
    pieces: int
    parts: int
    shared_bytes: int
    warps: int
    registers: int

    @property
    def geometry(self) -> Geometry:
        return Geometry((self.ctas, 1, 1), (32 * self.warps, 1, 1), self.shared_bytes)

    @property
    def chunk_bytes(self) -> int:
        return self.pieces * _PIECE_BYTES

    @property
    def task_bytes(self) -> int:
        return CHUNK_ROWS * self.format.row_bytes(self.columns) // self.parts


@dataclass(frozen=True)
class TileConfig:
    """The constants of moe_experts; moe/sm90/shape.cuh explains them."""

    gate_up: Matrices
    down: Matrices
    stages: int = 3
    draw_lead: int = 3
    """A tile's stages that are still to be issued when the next ticket is drawn."""
    shared_bytes: int = stages * _STAGE_BYTES + _OUTPUT_BYTES

    def geometry(self, sm_count: int) -> Geometry:
        return Geometry((sm_count, 1, 1), (288, 1, 1), self.shared_bytes)


@dataclass(frozen=True)
class Logits:
    """What a router's kernel computes."""

    hidden: int
    experts: int
    norm: bool
    own_norm: bool
    """Whether the experts' rows take another gain than the router's."""
    scaled: bool
    bias: bool


@dataclass(frozen=True)
class RouterConfig(Logits):
    kernel: ClassVar[str] = "router"
    threads: int
    cta_experts: int


@dataclass(frozen=True)
class LogitsConfig(Logits):
    """The constants of moe_logits, which does moe_router's work for many tokens."""

    kernel: ClassVar[str] = "logits"
    token_tiles: int
    expert_tiles: int
    warps: int
    batch: int


def streams(tokens: int, routing: Routing, expert_bytes: int) -> bool:
    """Whether the kernels for a few tokens serve, and else the choices are sorted by expert."""
    pairs = next_power_of_two(tokens) * routing.top_k
    cheap = pairs * expert_bytes * routing.experts <= _CHEAP_STREAM_BYTES * routing.ranked
    rows_per_expert = _ROWS_PER_EXPERT if cheap else 1
    return tokens == 1 or pairs <= min(_MOST_PAIRS, rows_per_expert * routing.ranked)


@functools.lru_cache(maxsize=1024)
def plan_stream(matrices: Matrices, routing: Routing, tokens: int, sm_count: int) -> StreamConfig:
    tokens = next_power_of_two(tokens)
    pairs, tiles = tokens * routing.top_k, matrices.rows // CHUNK_ROWS
    row_pieces = ceil_div(matrices.format.row_bytes(matrices.columns), 128)
    # A chunk of over four pieces takes one token at a time, so it suits experts with few tokens.
    most_pieces = 4 if not matrices.is_down or pairs > min(routing.ranked, 128) else 6
    chunks = ceil_div(row_pieces, most_pieces)
    pieces = ceil_div(row_pieces, chunks)
    part_bytes = 4 * pairs * CHUNK_ROWS
    buffer_bytes = _WARPS * pieces * _PIECE_BYTES
    schedule_bytes = 16 * pairs + 256  # With moe_down's weights.
    most_parts = min(_WARPS, (_CTA_BYTES - buffer_bytes - schedule_bytes) // part_bytes)
    parts = ceil_div(chunks, ceil_div(chunks, most_parts))
    shared_bytes = buffer_bytes + parts * part_bytes + schedule_bytes
    count, warps, registers = tiles, _WARPS, _REGISTERS
    if not matrices.is_down and tiles <= sm_count:
        count, shared_bytes = min(sm_count, tiles * pairs), _LONE_CTA_BYTES
        if tokens == 1:
            warps, registers = _LONE_WARPS, _LONE_REGISTERS
    return StreamConfig(
        **vars(matrices),
        **vars(routing),
        tokens=tokens,
        ctas=count,
        pieces=pieces,
        parts=parts,
        shared_bytes=shared_bytes,
        warps=warps,
        registers=registers,
    )


def pace(config: StreamConfig, scheduling: Scheduling, early_weight: bool) -> bytes:
    """The `ExpertPacing` of moe/stream.cuh."""
    usual = _ONE_TOKEN if config.tokens == 1 else _MORE_TOKENS
    if (overlap_ratio := scheduling.overlap_ratio) is not None:
        trigger = (1.0, -1) if overlap_ratio == NEVER else (overlap_ratio, 0)
    else:
        lead = usual.down_lead if config.is_down else usual.gate_up_lead
        trigger = (1.0, lead // config.task_bytes)
    share = scheduling.prefetch_share if early_weight else 0.0
    most = usual.early_bytes // config.chunk_bytes if share else 0
    cycles = int(config.chunk_bytes * usual.cycles_per_byte)
    return struct.pack("fifii", *trigger, share, most, cycles)


def pace_tiles(gate_up_bytes: int, scheduling: Scheduling, sm_count: int) -> bytes:
    """The `TilePacing` of moe/sm90/experts.cuh."""
    share = 1.0 if scheduling.overlap_ratio is None else scheduling.overlap_ratio
    round_bytes = _EARLY_PIECE_BYTES * sm_count
    pieces = int(scheduling.prefetch_share * min(_EARLY_BYTES, gate_up_bytes)) // round_bytes
    cycles = int(round_bytes * _CYCLES_PER_BYTE)
    return struct.pack("fii", share if scheduling.triggers else 2.0, pieces, cycles)


def plan_router(
    tokens: int, logits: Logits, sm_count: int
) -> tuple[RouterConfig | LogitsConfig, Geometry]:
    """More experts to a CTA spare reads of x, and fewer spread the router over more SMs."""
    hidden, experts = logits.hidden, logits.experts
    vectors = ceil_div(hidden, 8 * _ROUTER_THREADS)
    threads = 32 * ceil_div(hidden, 8 * 32 * vectors)
    cta_experts = max(1, min(2 * next_power_of_two(tokens), 8 // vectors))
    across = ceil_div(experts, cta_experts)
    if tokens > 8 and across * next_power_of_two(tokens) > 2 * sm_count:
        return _plan_logits(tokens, logits, sm_count)
    config = RouterConfig(**vars(logits), threads=threads, cta_experts=cta_experts)
    return config, Geometry((across, tokens, 1), (threads, 1, 1))


def _plan_logits(tokens: int, logits: Logits, sm_count: int) -> tuple[LogitsConfig, Geometry]:
    """The smallest tiles that the GPU holds all at once, since larger ones only spare reads."""
    for token_tiles, expert_tiles, warps, batch in _LOGIT_TILES:
        config = LogitsConfig(
            **vars(logits),
            token_tiles=token_tiles,
            expert_tiles=expert_tiles,
            warps=warps,
            batch=batch,
        )
        height, across = 8 * config.token_tiles, ceil_div(logits.experts, 16 * config.expert_tiles)
        if across * ceil_div(next_power_of_two(tokens), height) <= sm_count:
            break
    return config, Geometry((ceil_div(tokens, height), across, 1), (32 * config.warps, 1, 1))


def sort_warps(tokens: int, top_k: int) -> int:
    """No more than the choices need, so that moe_experts fits beside them and prefetches."""
    return min(32, max(8, next_power_of_two(next_power_of_two(tokens) * top_k) // 128))


def typical_rows(tokens: int, routing: Routing) -> int:
    """What the grouped GEMM is tiled for, so that a bucket's tokens share its kernels."""
    return plan_rows(next_power_of_two(tokens), routing)[1]


def plan_rows(tokens: int, routing: Routing) -> tuple[int, int]:
    """The alignment of an expert's rows, and the most rows in all. moe_experts takes runs of
    RUN_ROWS, and the grouped GEMM longer ones."""
    expected = next_power_of_two(tokens) * routing.top_k / routing.ranked
    alignment = RUN_ROWS if expected <= RUN_ROWS else 64 if expected < 128 else 128
    return alignment, _most_rows(tokens, routing, alignment)


def unpacks(tokens: int, routing: Routing, matrices: Matrices) -> bool:
    """Whether a bf16 copy of a 4-bit stack pays, for wgmma."""
    expected = next_power_of_two(tokens) * routing.top_k / routing.ranked
    size = 2 * routing.experts * matrices.rows * matrices.columns
    return expected >= _UNPACKED_ROWS and size <= _MOST_UNPACKED_BYTES


def plan_portable_rows(tokens: int, routing: Routing) -> tuple[int, int]:
    alignment = portable_load(tokens, routing).block_tokens
    return alignment, _most_rows(tokens, routing, alignment)


def portable_load(tokens: int, routing: Routing) -> Load:
    """Blocks that seldom overflow, since an expert's second block reads its weights again."""
    bucket = next_power_of_two(tokens)
    expected = bucket * routing.top_k / routing.ranked
    size = min(bucket, next_power_of_two(math.ceil(1.5 * expected) + 2), MOST_BLOCK_TOKENS)
    unchosen = max(0.0, 1 - routing.top_k / routing.ranked) ** bucket
    used = math.ceil(routing.experts * (1 - unchosen))
    return Load(size, used * math.ceil(expected / size), used)


def _most_rows(tokens: int, routing: Routing, alignment: int) -> int:
    pairs = tokens * routing.top_k
    padding = min(pairs, routing.experts) * (alignment - 1)
    return (pairs + padding) // alignment * alignment
