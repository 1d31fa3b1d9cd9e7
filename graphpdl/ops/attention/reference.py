"""`attention` in torch. It never asks a GPU for a value, so that it can be captured."""

import math
from collections.abc import Iterator

import torch

from graphpdl.ops.attention.call import Call, Constant
from graphpdl.ops.attention.rope import rotate
from graphpdl.ops.rmsnorm import gain_of, inverse_rms
from graphpdl.ops.sequences import owners_of, write_rows
from graphpdl.runtime.read_only import data_of

_ROWS_AT_ONCE = 256  # Of one sequence on a CPU, whose scores take rows × context.

_Angles = tuple[torch.Tensor, torch.Tensor]  # Cosines and sines, [rows, pairs].


def attend(call: Call) -> torch.Tensor:
    """Queries and keys are rounded to bf16 once, after their norm and rotation."""
    rows, (count, page, kv_heads, size) = len(call.qkv), call.k_cache.shape
    if rows == 0:
        return call.qkv.new_empty(0, call.heads * size)
    tables = call.block_tables.long()
    owners, owned = owners_of(call.positions, call.query_starts)

    def checked(stated: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        valid = owned & (stated >= 0) & (stated < call.context)
        return stated.long().where(valid, 0), valid

    positions, real = checked(call.positions)
    own = call.positions if call.write_positions is None else call.write_positions
    angles = _angles(call, own)
    caches = (call.k_cache, call.k_scale), (call.v_cache, call.v_scale)

    heads = call.qkv.unflatten(1, (-1, size))
    step = call.columns.per_head
    asking, cached = heads[:, : step * call.heads], heads[:, step * call.heads :]
    if call.write_cache:
        k, v = cached[:, :kv_heads], cached[:, -kv_heads:]
        if call.v_norm:
            v = (v.float() * inverse_rms(v.float(), call.eps)).bfloat16()
        slots, writes = checked(own)
        page_ids = tables[owners, slots // page]
        writes &= (page_ids >= 0) & (page_ids < count)
        place = page_ids.clamp(0, count - 1), slots % page
        fresh = _prepared(call, k, call.k_norm, angles), v
        for (cache, scale), values in zip(caches, fresh, strict=True):
            write_rows(_bits(cache), place, _bits(_stored(values, cache.dtype, scale)), writes)

    queries = _prepared(call, asking[:, ::step], call.q_norm, angles)
    queries = queries.float().unflatten(1, (kv_heads, -1)) * call.scale
    mixed = torch.empty_like(queries)
    for members, pages in _sequences(tables.clamp(0, count - 1), owners, positions // page):
        keys, values = (_read(cache, scale, pages) for cache, scale in caches)
        ages = positions[members][..., None] - torch.arange(keys.shape[1], device=keys.device)
        hidden = (ages < 0) | (ages >= call.window)
        if call.mask is not None:
            hidden |= ~call.mask[members, : keys.shape[1]]
        mixed[members] = _mix(call, queries[members], keys, values, hidden)
    if call.gated:
        mixed *= asking[:, 1::2].float().sigmoid().view_as(mixed)
    return mixed.flatten(1).where(real[:, None], 0).bfloat16()


def _angles(call: Call, positions: torch.Tensor) -> _Angles | None:
    if call.rope_cos is not None and call.rope_sin is not None:
        return call.rope_cos, call.rope_sin
    if call.rope_frequencies is not None:
        frequencies = data_of(call.rope_frequencies)
    elif call.rope is not None:
        frequencies = call.rope.frequencies(2 * call.turned_pairs, positions.device)
    else:
        return None
    angles = positions[:, None].float() * frequencies
    return angles.cos() * call.rope_magnitude, angles.sin() * call.rope_magnitude


def _prepared(
    call: Call, heads: torch.Tensor, gain: Constant | None, angles: _Angles | None
) -> torch.Tensor:
    wide = heads.float()
    if gain is not None:
        wide = wide * inverse_rms(wide, call.eps) * gain_of(gain, call.norm_offset)
    if angles is not None:
        wide = rotate(wide, *angles, call.rope_interleaved)
    return wide.bfloat16()


def _stored(heads: torch.Tensor, dtype: torch.dtype, scale: Constant | None) -> torch.Tensor:
    if heads.dtype == dtype:
        return heads
    wide, largest = heads.float(), torch.finfo(dtype).max
    if scale is not None:
        wide = wide * data_of(scale).reciprocal().reshape(-1, 1)
    return wide.clamp(-largest, largest).to(dtype)


def _read(cache: torch.Tensor, scale: Constant | None, pages: torch.Tensor) -> torch.Tensor:
    """float32 [sequences, tokens, kv heads, head size]."""
    wide = _bits(cache)[pages].view(cache.dtype).flatten(1, 2).float()
    return wide if scale is None else wide * data_of(scale).reshape(-1, 1)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """torch does not index or select FP8 on every device."""
    return tensor.detach().view(torch.uint8) if tensor.itemsize == 1 else tensor.detach()


def _sequences(
    tables: torch.Tensor, owners: torch.Tensor, last_pages: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Batches of sequences: their rows [sequences, rows] and their pages [sequences, pages].

    Off a CPU every row counts as a sequence, since comparing tables would synchronise.
    """
    if not tables.is_cpu:
        yield torch.arange(len(owners), device=tables.device)[:, None], tables[owners]
        return
    distinct, numbers = tables[:, : int(last_pages.max()) + 1].unique(dim=0, return_inverse=True)
    owners = numbers[owners]
    for sequence in owners.unique():
        for members in (owners == sequence).nonzero().T.split(_ROWS_AT_ONCE, dim=1):
            yield members, distinct[sequence, : int(last_pages[members].max()) + 1][None]


def _mix(
    call: Call,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    hidden: torch.Tensor,
) -> torch.Tensor:
    """Over sequences s, their rows r and tokens t, kv heads h, their groups g, and columns d."""
    scores = torch.einsum("srhgd,sthd->shgrt", queries, keys)
    if call.soft_cap is not None:
        scores = scores.div_(call.soft_cap).tanh_().mul_(call.soft_cap)
    shares = scores.masked_fill_(hidden[:, None, None], -math.inf).softmax(dim=-1)
    if call.sinks is not None:
        sinks = data_of(call.sinks).float().reshape(*scores.shape[1:3], 1, 1)
        shares = shares * (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
    # A share of 0 would not hide a NaN, so it is taken out, and given to the rows that see it.
    mixed = torch.einsum("shgrt,sthd->srhgd", shares, values.nan_to_num(0, 0, 0))
    spoilt = (~hidden).float() @ (values * 0).sum(-1).isnan().float()
    mixed.masked_fill_(hidden.all(-1)[..., None, None, None], 0)
    return mixed.masked_fill_(spoilt[..., None, None] > 0, math.nan)
