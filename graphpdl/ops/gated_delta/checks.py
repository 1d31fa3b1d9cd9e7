"""The checks of `gated_delta`'s tensors."""

import torch

from graphpdl.ops.checks import FLOAT32, INDICES, Checks
from graphpdl.ops.linear import COLUMN_MULTIPLE
from graphpdl.ops.overlap import overlap
from graphpdl.ops.sequences import count_sequences

_SIZES = range(16, 129, 16)
_WIDTHS = range(2, 5)
_VECTOR_BYTES = 16


def check_states(check: Checks, conv_state: torch.Tensor, state: torch.Tensor) -> None:
    if check.tensor("state", state, FLOAT32).dim() != 4 or state.numel() == 0:
        raise check.error(
            f"state has shape {list(state.shape)}; expected "
            "[slots, value heads, key size, value size], none of them 0"
        )
    slots, heads, key_size, value_size = state.shape
    for name, size in (("key", key_size), ("value", value_size)):
        if size not in _SIZES:
            raise check.error(
                f"state has {name} size {size}; expected a multiple of 16 up to {_SIZES[-1]}"
            )
    shape = check.tensor("conv_state", conv_state).shape
    if len(shape) != 3 or shape[0] != slots or shape[1] not in _WIDTHS:
        raise check.error(
            f"conv_state has shape {list(shape)}; expected [{slots}, width, channels], "
            f"with a width of {_WIDTHS[0]} to {_WIDTHS[-1]}"
        )
    key_heads, rest = divmod(shape[2] - heads * value_size, 2 * key_size)
    if key_heads <= 0 or rest or heads % key_heads:
        raise check.error(
            f"conv_state has {shape[2]} channels; expected 2 × key heads × {key_size} + {heads} × "
            f"{value_size}, with key heads a divisor of the state's {heads} value heads"
        )
    for name, tensor in (("conv_state", conv_state), ("state", state)):
        steps = (tensor.stride(0) * (slots > 1), tensor.storage_offset())
        if not tensor[0].is_contiguous() or any(n * tensor.itemsize % _VECTOR_BYTES for n in steps):
            raise check.error(
                f"{name} has strides {list(tensor.stride())} at offset {tensor.storage_offset()}, "
                "and is used in place; expected each slot contiguous and aligned to 16 bytes"
            )
        check.writable(name, tensor)
    if overlap(conv_state, state):
        raise check.error("conv_state and state share memory; pass separate tensors")


def check_slots(check: Checks, slots: object, starts: torch.Tensor | None, rows: int) -> None:
    count, owner = rows, "row of qkvz"
    if starts is not None:
        count, owner = count_sequences(check, starts), "sequence of query_starts"
    if (shape := check.tensor("slots", slots, INDICES).shape) != (count,):
        raise check.error(
            f"slots has shape {list(shape)}; expected [{count}], with one for each {owner}"
        )


def check_ab(check: Checks, ab: object, weight: object, gain: object, shape: list[int]) -> None:
    """`shape` is that of a and b, side by side."""
    if weight is None:
        if gain is not None:
            raise check.error("ab_norm is given without ab_weight, whose input it norms; omit it")
        check.tensor("ab", ab, shape=shape)
        return
    x = check.tensor("ab", ab)
    if x.dim() != 2 or len(x) != shape[0] or x.shape[1] == 0 or x.shape[1] % COLUMN_MULTIPLE:
        raise check.error(
            f"ab has shape {list(x.shape)}; with ab_weight, expected [{shape[0]}, hidden], where "
            f"hidden is a positive multiple of {COLUMN_MULTIPLE}"
        )
    check.weight("ab_weight", weight, shape=[shape[1], x.shape[1]])
    if gain is not None:
        check.weight("ab_norm", gain, shape=x.shape[1:])
