"""Multi-head latent attention (MLA) over a paged cache, with the latent's norm, RoPE and write."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from graphpdl.formats.weight import Weight
from graphpdl.ops.attention.call import MOST_CONTEXT
from graphpdl.ops.attention.checks import check_tables
from graphpdl.ops.attention.rope import Rope
from graphpdl.ops.checks import FLOAT32, INDICES, Checks
from graphpdl.ops.declaration import Arguments, KernelOp, noise
from graphpdl.ops.dispatch import without_autocast
from graphpdl.ops.latent_attention import absorbed, checks, expanded, heuristics, reference
from graphpdl.ops.latent_attention.call import Call
from graphpdl.ops.latent_attention.write import Slots, write_cache
from graphpdl.ops.layout import apart_from, as_dense, as_rows, rows_to_write
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.reads import note_attention

_MOST_HEADS = 1024

_op = KernelOp(writes=("kv_cache",))


@_op.function
def latent_attention(
    q: torch.Tensor,
    kv: torch.Tensor,
    kv_cache: torch.Tensor,
    positions: torch.Tensor,
    block_tables: torch.Tensor,
    query_starts: torch.Tensor | None = None,
    *,
    kv_up: Weight | torch.Tensor,
    heads: int,
    kv_norm: Weight | torch.Tensor | None = None,
    eps: float = 1e-6,
    rope_theta: float = 10000.0,
    rope_frequencies: Weight | torch.Tensor | None = None,
    rope_interleaved: bool = False,
    rope_magnitude: float = 1.0,
    scale: float | None = None,
    out: torch.Tensor | None = None,
    pdl: bool = True,
    overlap_ratio: float | None = None,
) -> torch.Tensor:
    """Each row writes its latent at its position, and attends up to that position.

    `q` is [rows, heads × (key + rope)], and RoPE turns each head's last columns. `kv` is
    [rows, latent + rope]: a latent, which `kv_norm` normalises, and one RoPE key for all heads.
    `kv_cache` holds those, [blocks, block size, latent + rope]. `kv_up` is
    [heads × (key + value), latent], and makes the rest of each head's key and its value from a
    latent. The result is [rows, heads × value]. All are bf16. `rope_magnitude` multiplies the
    cosines and sines. `positions`, `block_tables` and `query_starts` are as in `attention`.
    """
    check = Checks("latent_attention")
    check.tensor("q", q)
    checks.check_cache(check, kv_cache)
    heads, (_, page, size) = check.integer("heads", heads, 1, _MOST_HEADS), kv_cache.shape
    value = checks.value_size(check, q, kv_up, size, heads)
    rows, rank = len(q), kv_up.shape[1]
    check.tensor("kv", kv, shape=[rows, size])
    check.tensor("positions", positions, INDICES, shape=[rows])
    check_tables(check, block_tables, query_starts, rows, page)
    if kv_norm is not None:
        check.weight("kv_norm", kv_norm, shape=[rank])
    if rope_frequencies is not None:
        check.weight("rope_frequencies", rope_frequencies, FLOAT32, [(size - rank) // 2])
    check.output(out, (rows, heads * value))
    inputs = {
        "q": q,
        "kv": kv,
        "positions": positions,
        "block_tables": block_tables,
        "query_starts": query_starts,
        "kv_up": kv_up,
        "kv_norm": kv_norm,
        "rope_frequencies": rope_frequencies,
    }
    numbers = {
        "eps": check.number("eps", eps),
        "formula": Rope(check.number("rope_theta", rope_theta, least=1), 1.0, 1.0, 4.0, 1.0),
        "rope_interleaved": check.flag("rope_interleaved", rope_interleaved),
        "rope_magnitude": check.number("rope_magnitude", rope_magnitude),
        "scale": (q.shape[1] // heads) ** -0.5 if scale is None else check.number("scale", scale),
    }
    y = _op.run(
        q.device,
        out,
        check.scheduling(pdl, overlap_ratio),
        **{name: apart_from(each, kv_cache) for name, each in inputs.items()},
        **numbers,
        kv_cache=kv_cache,
        heads=heads,
    )
    note_attention(kv_cache, positions, block_tables, query_starts, MOST_CONTEXT, ["kv_cache"])
    return y


@_op.result
def _result(
    q: torch.Tensor, kv: torch.Tensor, kv_up: Weight | torch.Tensor, heads: int, **_: object
) -> torch.Tensor:
    rope = kv.shape[1] - kv_up.shape[1]
    return q.new_empty(q.shape[0], kv_up.shape[0] - q.shape[1] + heads * rope)


@_op.portable
def _launch(out: torch.Tensor, scheduling: Scheduling, gpu: Gpu, **operands: Any) -> None:
    for name in ("kv_up", "kv_norm", "rope_frequencies", "query_starts"):
        operands[name] = None if operands[name] is None else as_dense(operands[name])
    call = Call(**operands)
    call = replace(
        call,
        q=as_rows(call.q, vectors=True),
        kv=as_rows(call.kv, vectors=True),
        block_tables=as_rows(call.block_tables, vectors=False),
    )
    inputs = [value for value in vars(call).values() if isinstance(value, torch.Tensor | Weight)]
    with rows_to_write(out, True, inputs) as y:
        if call.query_starts is None:
            return absorbed.launch_rows(call, y, scheduling, gpu)
        prompts = expanded.prompts_of(call)
        slots = Slots.of(call, heuristics.BRIEF_ROWS if prompts else len(y))
        write_cache(call, y, scheduling, slots, prompts)
        if prompts:
            expanded.launch(call, y, prompts, scheduling, gpu)
        absorbed.launch_slots(call, y, slots, scheduling, gpu)


@_op.reference
@without_autocast
def _reference(**operands: Any) -> torch.Tensor:
    return reference.attend(Call(**operands))


@_op.examples
def _examples() -> Iterator[Arguments]:
    def paged(positions: torch.Tensor, tables: int) -> Arguments:
        return {
            "q": noise(len(positions), 3 * (32 + 16)),
            "kv": noise(len(positions), 80 + 16),
            "kv_cache": noise(30, 16, 80 + 16),
            "positions": positions,
            "block_tables": torch.arange(tables * 10, dtype=torch.int32).view(tables, 10),
            "kv_up": Weight(noise(3 * (32 + 32), 80) / 8),
            "heads": 3,
        }

    gain, frequencies = Weight(noise(80)), Weight(torch.rand(8))
    yield paged(torch.tensor([150]), 1) | {"kv_norm": gain, "rope_interleaved": True}
    yield paged(torch.tensor([150, -1, 5]), 3) | {"kv_up": noise(3 * (32 + 16), 80) / 8}
    mixed = paged(torch.cat([torch.arange(5, 140), torch.tensor([70, 71, -1])]), 2)
    yield mixed | {"query_starts": torch.tensor([0, 135, 137]), "rope_frequencies": frequencies}
