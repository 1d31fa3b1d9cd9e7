"""Attention over a paged KV cache, with QK norm, RoPE and the cache write fused in."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from graphpdl.formats.weight import Weight
from graphpdl.ops.attention import checks, decode, prefill, reference
from graphpdl.ops.attention.call import MOST_CONTEXT, Call, Columns
from graphpdl.ops.attention.rope import Rope
from graphpdl.ops.checks import BF16, FLOAT32, INDICES, Checks
from graphpdl.ops.declaration import Arguments, KernelOp, noise
from graphpdl.ops.dispatch import without_autocast
from graphpdl.ops.layout import apart_from, as_rows, rows_to_write
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.reads import note_attention

_USUAL_ROPE = Rope(10000.0, 1.0, 1.0, 4.0, 8192)
_SOFT_CAPS = 1e-6, 1e6  # The kernels divide by it, and multiply again.

_op = KernelOp(writes=("k_cache", "v_cache"))


@_op.function
def attention(
    qkv: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    positions: torch.Tensor,
    block_tables: torch.Tensor,
    query_starts: torch.Tensor | None = None,
    window: int | None = None,
    *,
    q_norm: Weight | torch.Tensor | None = None,
    k_norm: Weight | torch.Tensor | None = None,
    eps: float = 1e-6,
    rope: bool = True,
    rope_theta: float = _USUAL_ROPE.theta,
    rope_factor: float = _USUAL_ROPE.factor,
    rope_low_freq_factor: float = _USUAL_ROPE.low_freq_factor,
    rope_high_freq_factor: float = _USUAL_ROPE.high_freq_factor,
    rope_original_context: float = _USUAL_ROPE.original_context,
    rope_frequencies: Weight | torch.Tensor | None = None,
    scale: float | None = None,
    k_scale: Weight | torch.Tensor | None = None,
    v_scale: Weight | torch.Tensor | None = None,
    write_cache: bool = True,
    out: torch.Tensor | None = None,
    pdl: bool = True,
    overlap_ratio: float | None = None,
    norm_offset: float = 0.0,
    rope_cos: torch.Tensor | None = None,
    rope_sin: torch.Tensor | None = None,
    rope_interleaved: bool = False,
    write_positions: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
    rope_columns: int | None = None,
    rope_magnitude: float = 1.0,
    soft_cap: float | None = None,
    sinks: Weight | torch.Tensor | None = None,
    v_norm: bool = False,
    k_equals_v: bool = False,
    gated: bool = False,
) -> torch.Tensor:
    """Each row writes its key and value at its position, and attends up to that position.

    `qkv` is [rows, (heads + 2 × kv heads) × head size] and the result [rows, heads × head size].
    The caches are [blocks, block size, kv heads, head size], in bf16 or FP8. `block_tables` has a
    table for each row, or with `query_starts` (cu_seqlens) for each sequence. Rows of one sequence
    see each other causally. A row whose position is -1, or past its table, writes nothing and
    gives zeros. With `write_cache=False`, `qkv` holds only the queries, and with `k_equals_v` the
    queries and the keys. With `gated`, each query is followed by its head's output gate.

    Without `query_starts`, a row may bring its angles (`rope_cos` and `rope_sin`), its slot
    (`write_positions`, and `positions` then only names the last key that it attends to), and a
    `mask` that is False for keys to leave out.
    """
    check = Checks("attention")
    rope, write_cache = check.flag("rope", rope), check.flag("write_cache", write_cache)
    check.tensor("qkv", qkv)
    checks.check_caches(check, k_cache, v_cache, write_cache)
    v_norm, k_equals_v = check.flag("v_norm", v_norm), check.flag("k_equals_v", k_equals_v)
    gated = check.flag("gated", gated)
    heads = checks.query_heads(check, qkv, k_cache, Columns(write_cache, k_equals_v, gated))
    rows, (_, page, _, size) = len(qkv), k_cache.shape
    check.tensor("positions", positions, INDICES, shape=[rows])
    checks.check_tables(check, block_tables, query_starts, rows, page)
    window = MOST_CONTEXT if window is None else check.integer("window", window, least=1)
    for name, gain in (("q_norm", q_norm), ("k_norm", k_norm)):
        if gain is not None:
            check.weight(name, gain, shape=[size])
    if not write_cache:
        checks.refuse_without_keys(
            check, k_norm=k_norm is not None, v_norm=v_norm, k_equals_v=k_equals_v
        )
    for name, cache_scale in (("k_scale", k_scale), ("v_scale", v_scale)):
        if cache_scale is not None:
            checks.check_scale(check, name, cache_scale, k_cache)
    eps = check.number("eps", eps)
    scale = size**-0.5 if scale is None else check.number("scale", scale)
    if soft_cap is not None:
        soft_cap = check.number("soft_cap", soft_cap, *_SOFT_CAPS)
    if sinks is not None:
        check.weight("sinks", sinks, [*BF16, *FLOAT32], [heads])
    columns = size if rope_columns is None else checks.rope_columns(check, rope_columns, size)
    rope_magnitude = check.number("rope_magnitude", rope_magnitude)
    formula = Rope(
        check.number("rope_theta", rope_theta, least=1),
        check.number("rope_factor", rope_factor, least=1),
        check.number("rope_low_freq_factor", rope_low_freq_factor),
        check.number("rope_high_freq_factor", rope_high_freq_factor),
        check.number("rope_original_context", rope_original_context, least=1),
    )
    if formula.high_freq_factor <= formula.low_freq_factor:
        raise check.error(
            f"rope_high_freq_factor is {rope_high_freq_factor}; expected more than "
            f"rope_low_freq_factor, which is {rope_low_freq_factor}"
        )
    if rope_frequencies is not None:
        check.weight("rope_frequencies", rope_frequencies, FLOAT32, [columns // 2])
        if formula.factor != 1:
            raise check.error(
                f"rope_factor is {rope_factor}, but rope_frequencies are used as they are; "
                "scale them, and omit rope_factor"
            )
    norm_offset = check.number("norm_offset", norm_offset, least=-math.inf)
    interleaved = check.flag("rope_interleaved", rope_interleaved) and rope
    if rope_cos is not None or rope_sin is not None:
        checks.check_angles(check, rope_cos, rope_sin, rows, size)
        is_computed = rope_frequencies is not None or rope_columns is not None
        if not rope or is_computed or formula != _USUAL_ROPE or rope_magnitude != 1:
            raise check.error(
                "rope_cos and rope_sin are used as they are; omit rope=False, rope_frequencies, "
                "rope_columns, rope_magnitude, rope_theta and RoPE's scaling"
            )
    if write_positions is not None:
        check.tensor("write_positions", write_positions, INDICES, shape=[rows])
        if not write_cache:
            raise check.error("write_positions is given, but write_cache is False; omit it")
    if mask is not None:
        check.tensor("mask", mask, [torch.bool], [rows, block_tables.shape[1] * page])
    by_row = {
        "rope_cos": rope_cos,
        "rope_sin": rope_sin,
        "write_positions": write_positions,
        "mask": mask,
    }
    if query_starts is not None:
        checks.refuse_with_starts(check, **by_row)
    check.output(out, (rows, heads * size))
    inputs = {
        "qkv": qkv,
        "positions": positions,
        "block_tables": block_tables,
        "query_starts": query_starts,
        "q_norm": q_norm,
        "k_norm": k_norm,
        "rope_frequencies": rope_frequencies if rope else None,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "sinks": sinks,
        **by_row,
    }
    y = _op.run(
        qkv.device,
        out,
        check.scheduling(pdl, overlap_ratio),
        **{name: apart_from(value, k_cache, v_cache) for name, value in inputs.items()},
        k_cache=k_cache,
        v_cache=v_cache,
        window=min(window, MOST_CONTEXT),
        eps=eps,
        rope=formula if rope else None,
        scale=scale,
        write_cache=write_cache,
        norm_offset=norm_offset,
        rope_interleaved=interleaved,
        rope_columns=columns if rope else size,
        rope_magnitude=rope_magnitude if rope else 1.0,
        soft_cap=soft_cap,
        v_norm=v_norm,
        k_equals_v=k_equals_v,
        gated=gated,
    )
    note_attention(k_cache, positions, block_tables, query_starts, window)
    return y


@_op.result
def _result(
    qkv: torch.Tensor,
    k_cache: torch.Tensor,
    write_cache: bool,
    k_equals_v: bool,
    gated: bool,
    **_: object,
) -> torch.Tensor:
    heads = Columns(write_cache, k_equals_v, gated).heads(qkv, k_cache)
    return qkv.new_empty(qkv.shape[0], heads * k_cache.shape[3])


@_op.portable
def _launch(out: torch.Tensor, scheduling: Scheduling, gpu: Gpu, **operands: Any) -> None:
    call = Call(**operands)
    starts = call.query_starts
    call = replace(
        call,
        qkv=as_rows(call.qkv, vectors=True),
        block_tables=as_rows(call.block_tables, vectors=False),
        mask=None if call.mask is None else as_rows(call.mask, vectors=False),
        query_starts=None if starts is None else starts.contiguous(),
    )
    inputs = [value for value in vars(call).values() if isinstance(value, torch.Tensor | Weight)]
    with rows_to_write(out, True, inputs) as y:
        (decode if starts is None else prefill).launch(call, y, scheduling, gpu)


@_op.reference
@without_autocast
def _reference(**operands: Any) -> torch.Tensor:
    return reference.attend(Call(**operands))


@_op.examples
def _examples() -> Iterator[Arguments]:
    def paged(dtype: torch.dtype = torch.bfloat16) -> Arguments:
        return {
            "qkv": noise(3, (6 + 2 * 2) * 64),
            "k_cache": noise(8, 16, 2, 64).to(dtype),
            "v_cache": noise(8, 16, 2, 64).to(dtype),
            "positions": torch.tensor([63, -1, 5]),
            "block_tables": torch.tensor([[0, 2, 4, 6], [-1] * 4, [7, 1, 3, 5]], dtype=torch.int32),
        }

    gain, scales = Weight(noise(64)), Weight(torch.tensor([0.5, 2.0]))
    yield paged()
    yield paged() | {"q_norm": gain, "k_norm": gain}
    yield paged(torch.float8_e4m3fn) | {"k_scale": scales, "v_scale": torch.tensor(0.25)}
    yield paged() | {"window": 20, "rope_frequencies": Weight(torch.rand(32))}
    yield paged() | {"qkv": noise(3, 6 * 64), "write_cache": False, "rope": False}
    yield paged() | {"query_starts": torch.tensor([0, 2, 2, 3]), "q_norm": gain}
    yield paged(torch.float8_e4m3fn) | {"query_starts": torch.tensor([0, 1, 1, 3]), "window": 20}
    static = paged() | {
        "k_cache": noise(3, 2, 70, 64).transpose(1, 2),
        "v_cache": noise(3, 2, 70, 64).transpose(1, 2),
        "block_tables": torch.arange(3)[:, None],
        "write_positions": torch.tensor([20, 69, 70]),
        "mask": torch.rand(3, 70) < 0.7,
    }
    yield static | {"rope_cos": noise(3, 16), "rope_sin": noise(3, 16)}
    yield static | {"rope_interleaved": True, "k_norm": gain, "norm_offset": 1.0}
    partial = {"rope_columns": 32, "rope_magnitude": 1.2, "soft_cap": 5.0, "v_norm": True}
    gated = {"qkv": noise(3, (2 * 6 + 2) * 64), "gated": True, "k_equals_v": True}
    everything = paged() | partial | gated | {"sinks": Weight(noise(6))}
    yield everything
    yield everything | {"query_starts": torch.tensor([0, 2, 2, 3]), "rope_interleaved": True}
