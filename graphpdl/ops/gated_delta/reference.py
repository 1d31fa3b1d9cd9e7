"""`gated_delta` in torch, a token at a time. It never waits for a GPU, so a graph can hold it."""

import torch
from torch.nn.functional import silu, softplus

from graphpdl.errors import ArgumentError
from graphpdl.ops.gated_delta.call import Call
from graphpdl.ops.linear import reference as projection
from graphpdl.ops.rmsnorm import inverse_rms
from graphpdl.ops.sequences import owners_of, write_rows
from graphpdl.runtime.read_only import data_of

_L2_EPS = 1e-6


def advance(call: Call) -> torch.Tensor:
    rows, shape = len(call.qkvz), call.shape
    qkv, z = call.qkvz.tensor_split([call.conv_state.shape[2]], dim=1)
    if not rows:
        return z.clone()
    owners, is_owned = owners_of(call.positions, call.query_starts)
    slots, positions = call.slots[owners].long(), call.positions.long()
    real = is_owned & (positions >= 0) & (slots >= 0) & (slots < len(call.state))
    if real.is_cpu:
        _require_own_slots(call, owners[real])
    each_row = (qkv, *_gates(call), slots.where(real, 0), positions.where(real, 0), real)
    at_once = rows if call.query_starts is None else 1
    turns = zip(*(tensor.split(at_once) for tensor in each_row), strict=True)
    mixed = torch.cat([_step(call, *turn) for turn in turns]).bfloat16()
    normed = mixed.float() * inverse_rms(mixed, call.eps) * data_of(call.norm).float()
    gated = normed.view(rows, shape.heads * shape.value_size) * silu(z.float())
    return gated.where(real[:, None], 0).bfloat16()


def _require_own_slots(call: Call, owners: torch.Tensor) -> None:
    slots, counts = call.slots[owners.unique()].unique(return_counts=True)
    if shared := slots[counts > 1].tolist():
        users = "rows" if call.query_starts is None else "sequences"
        raise ArgumentError(
            f"gated_delta: several {users} have the slot {shared[0]}; give each sequence its own, "
            "and pass query_starts for several rows of one"
        )


def _gates(call: Call) -> tuple[torch.Tensor, torch.Tensor]:
    """The decay and beta of each row and value head."""
    ab = call.ab
    if call.ab_weight is not None:
        ab = projection(ab, call.ab_weight, norm=call.ab_norm, eps=call.eps)
    a, b = ab.float().chunk(2, dim=1)
    rate = data_of(call.a_log).exp() * softplus(a + data_of(call.dt_bias))
    return torch.exp(-rate), b.sigmoid()


def _step(
    call: Call,
    qkv: torch.Tensor,
    decay: torch.Tensor,
    beta: torch.Tensor,
    slots: torch.Tensor,
    positions: torch.Tensor,
    real: torch.Tensor,
) -> torch.Tensor:
    """One token for each of several sequences: [rows, value heads, value size]."""
    shape = call.shape
    keys = shape.key_heads * shape.key_size
    q, k, v = _convolved(call, qkv, slots, positions, real).tensor_split([keys, 2 * keys], dim=1)
    q, k = (_unit(each.unflatten(1, (shape.key_heads, -1)), shape.group) for each in (q, k))
    state = call.state[slots].where((positions > 0).view(-1, 1, 1, 1), 0) * decay[..., None, None]
    delta = beta[..., None] * (v.unflatten(1, (shape.heads, -1)) - (state * k).sum(2))
    state += k * delta[:, :, None]
    write_rows(call.state, (slots,), state, real)
    return (state * q).sum(2) * shape.key_size**-0.5


def _convolved(
    call: Call, qkv: torch.Tensor, slots: torch.Tensor, positions: torch.Tensor, real: torch.Tensor
) -> torch.Tensor:
    width = call.conv_state.shape[1]
    write_rows(call.conv_state, (slots, positions % width), qkv, real)
    taps = positions[:, None] + torch.arange(1 - width, 1, device=qkv.device)
    window = call.conv_state[slots[:, None], taps % width].where(taps[..., None] >= 0, 0)
    return silu((window.float() * data_of(call.conv).float().T).sum(1)).bfloat16().float()


def _unit(heads: torch.Tensor, group: int) -> torch.Tensor:
    """L2-normed, as a column for each value head."""
    unit = heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + _L2_EPS)
    return unit[:, :, None].expand(-1, -1, group, -1).flatten(1, 2)[..., None]
