"""A Gated DeltaNet layer between its projections: conv, gated delta rule and gated RMSNorm."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from graphpdl.formats.weight import Weight
from graphpdl.ops.checks import FLOAT32, INDICES, Checks
from graphpdl.ops.declaration import Arguments, KernelOp, noise
from graphpdl.ops.dispatch import without_autocast
from graphpdl.ops.gated_delta import checks, decode, prefill, reference
from graphpdl.ops.gated_delta.call import Call
from graphpdl.ops.layout import apart_from, as_dense, as_rows, rows_to_write
from graphpdl.ops.linear import kernels as linear
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.device import Gpu

_CONSTANTS = ("conv", "a_log", "dt_bias", "norm", "ab_weight", "ab_norm")

_op = KernelOp(writes=("conv_state", "state"))


@_op.function
def gated_delta(
    qkvz: torch.Tensor,
    ab: torch.Tensor,
    conv_state: torch.Tensor,
    state: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
    query_starts: torch.Tensor | None = None,
    *,
    conv: Weight | torch.Tensor,
    a_log: Weight | torch.Tensor,
    dt_bias: Weight | torch.Tensor,
    norm: Weight | torch.Tensor,
    eps: float = 1e-6,
    ab_weight: Weight | torch.Tensor | None = None,
    ab_norm: Weight | torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    pdl: bool = True,
    overlap_ratio: float | None = None,
) -> torch.Tensor:
    """Each row advances its sequence's states by one token, and reads them with its queries.

    `qkvz` is [rows, channels + value heads × value size]: queries, keys, values and the output's
    gate. `ab` is [rows, 2 × value heads]; with `ab_weight` it is the layer's input instead, which
    is normed by `ab_norm` and multiplied by that. The result is [rows, value heads × value size].

    `conv_state` is bf16 [slots, width, channels], and `state` float32 [slots, value heads, key
    size, value size]. `slots` has one for each row, or with `query_starts` (cu_seqlens) for each
    sequence, and no two the same. A sequence's positions are consecutive, and at 0 it starts from
    zeros. A row whose position is -1, or whose slot is out of range, only gives zeros.
    """
    check = Checks("gated_delta")
    check.tensor("qkvz", qkvz)
    checks.check_states(check, conv_state, state)
    (_, width, channels), (_, heads, _, size) = conv_state.shape, state.shape
    if qkvz.dim() != 2 or qkvz.shape[1] != channels + heads * size:
        raise check.error(
            f"qkvz has shape {list(qkvz.shape)}; expected [rows, {channels + heads * size}], with "
            f"conv_state's {channels} channels and then {heads} × {size} for the gate"
        )
    rows = len(qkvz)
    checks.check_ab(check, ab, ab_weight, ab_norm, [rows, 2 * heads])
    check.tensor("positions", positions, INDICES, shape=[rows])
    checks.check_slots(check, slots, query_starts, rows)
    check.weight("conv", conv, shape=[channels, width])
    check.weight("a_log", a_log, FLOAT32, [heads])
    check.weight("dt_bias", dt_bias, FLOAT32, [heads])
    check.weight("norm", norm, shape=[size])
    eps = check.number("eps", eps)
    check.output(out, (rows, heads * size))
    inputs = {
        "qkvz": qkvz,
        "ab": ab,
        "positions": positions,
        "slots": slots,
        "query_starts": query_starts,
        **dict(zip(_CONSTANTS, (conv, a_log, dt_bias, norm, ab_weight, ab_norm), strict=True)),
    }
    return _op.run(
        qkvz.device,
        out,
        check.scheduling(pdl, overlap_ratio),
        **{name: apart_from(value, conv_state, state) for name, value in inputs.items()},
        conv_state=conv_state,
        state=state,
        eps=eps,
    )


@_op.result
def _result(qkvz: torch.Tensor, state: torch.Tensor, **_: object) -> torch.Tensor:
    return qkvz.new_empty(qkvz.shape[0], state.shape[1] * state.shape[3])


@_op.portable
def _launch(out: torch.Tensor, scheduling: Scheduling, gpu: Gpu, **operands: Any) -> None:
    for name in (*_CONSTANTS, "query_starts"):
        if operands[name] is not None:
            operands[name] = as_dense(operands[name])
    call = Call(**operands)
    if call.ab_weight is not None and not decode.projects(call):
        ab = out.new_empty(len(out), call.ab_weight.shape[0])
        product = call.ab, call.ab_weight, None, call.ab_norm, call.eps
        linear.launch(ab, scheduling, gpu, *product, activation=None, residual=None)
        call = replace(call, ab=ab, ab_weight=None, ab_norm=None)
    call = replace(
        call,
        qkvz=as_rows(call.qkvz, vectors=True),
        ab=as_rows(call.ab, vectors=call.ab_weight is not None),
    )
    inputs = [value for value in vars(call).values() if isinstance(value, torch.Tensor | Weight)]
    with rows_to_write(out, True, inputs) as y:
        if call.query_starts is None:
            decode.launch(call, y, scheduling)
        else:
            prefill.launch(call, y, scheduling, gpu)


@_op.reference
@without_autocast
def _reference(**operands: Any) -> torch.Tensor:
    return reference.advance(Call(**operands))


@_op.examples
def _examples() -> Iterator[Arguments]:
    def layer(positions: list[int], slots: list[int], size: int, width: int = 4) -> Arguments:
        channels = (2 * 2 + 4) * size
        return {
            "qkvz": noise(len(positions), channels + 4 * size),
            "ab": noise(len(positions), 2 * 4),
            "conv_state": noise(3, width, channels),
            "state": torch.randn(3, 4, size, size),
            "positions": torch.tensor(positions),
            "slots": torch.tensor(slots, dtype=torch.int32),
            "conv": Weight(noise(channels, width)),
            "a_log": Weight(torch.randn(4)),
            "dt_bias": Weight(torch.randn(4)),
            "norm": Weight(noise(size)),
        }

    projected = {"ab_weight": Weight(noise(8, 2064)), "ab_norm": Weight(noise(2064))}
    yield layer([9, -1, 0, 2], [2, 2, 0, 3], 128) | projected | {"ab": noise(4, 2064)}
    yield layer([1, 6], [-(2**31), 1], 48, width=3) | {"norm": noise(48)}
    mixed = [*range(5, 105), -1, 105, 0, 7, 7]
    yield layer(mixed, [1, 2, 0, 3, 2], 128) | {
        "query_starts": torch.tensor([0, 102, 102, 103, 104, -1])
    }
    yield layer([0, 1, 2], [0], 48, width=2) | {"query_starts": torch.tensor([-5, 2**31 - 1]).int()}
