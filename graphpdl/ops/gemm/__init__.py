"""GEMMs of many rows with a weight: dense, and grouped (contiguous or masked). One launch each.

Only Hopper has the kernel. Internal: callers check the arguments. The left side `a` is in the
format of the weight's operand, as `quantize.quantize_rows` makes it, though its scales may have any
strides. K is a multiple of 16, and results are bf16, rounded once.
"""

import torch

from graphpdl.formats.packed import Packed
from graphpdl.formats.weight import packed_of
from graphpdl.ops.dispatch import deliver, takes_wgmma, target_of, without_autocast
from graphpdl.ops.epilogue import Epilogue
from graphpdl.ops.gemm.heuristics import Grouping
from graphpdl.ops.gemm.kernels import Groups, Matrix, launch
from graphpdl.ops.scheduling import DEFAULT, Scheduling

_BARE = Epilogue()


def dense(
    a: Packed,
    weight: Matrix,
    epilogue: Epilogue = _BARE,
    *,
    out: torch.Tensor | None = None,
    scheduling: Scheduling = DEFAULT,
) -> torch.Tensor:
    """`epilogue(a @ weight.T)`, for `a` [M, K] and `weight` [N, K].

    The M rows of the residual and of `out` may span several dimensions.
    """
    if not takes_wgmma(target_of(a.values.device), weight):
        y = reference(a, weight, epilogue)
        return y if out is None else deliver(y.view(out.shape), out)
    out = _new_result(a, weight, epilogue) if out is None else out
    return launch(a, weight, Groups(), epilogue, out, scheduling)


def contiguous(
    a: Packed,
    weight: Matrix,
    groups: torch.Tensor,
    alignment: int,
    epilogue: Epilogue = _BARE,
    *,
    tiled_for: int | None = None,
    out: torch.Tensor | None = None,
    scheduling: Scheduling = DEFAULT,
) -> torch.Tensor:
    """Row i is `epilogue(a[i] @ weight[groups[i]].T)`, for `weight` [E, N, K] and a bias [E, N].

    `groups` is int32 [M], and is read after the wait. Each run of `alignment` rows (64, or 128,
    which is faster for large groups) holds rows of one group and then rows of -1. Rows whose
    group is -1 or out of range are not written, and their values in `a` do not matter. A run of
    such rows costs nothing, so M may be an upper bound. `tiled_for` chooses the tiles in M's place.
    """
    out = _new_result(a, weight, epilogue) if out is None else out
    if takes_wgmma(target_of(out.device), weight):
        layout = Groups(Grouping.CONTIGUOUS, groups, alignment, tiled_for)
        return launch(a, weight, layout, epilogue, out, scheduling)
    result = out
    for group, expert in enumerate(packed_of(weight).matrices()):
        chosen = groups == group
        if not out.is_cpu or chosen.any():  # Looking at a GPU's values would ruin a capture.
            product = reference(a, expert, epilogue.of_expert(group))
            result = torch.where(chosen[:, None], product, result)
    return deliver(result, out)


def masked(
    a: Packed,
    weight: Matrix,
    counts: torch.Tensor,
    expected_rows: int,
    out: torch.Tensor,
    *,
    scheduling: Scheduling = DEFAULT,
) -> torch.Tensor:
    """`out[e, :counts[e]] = a[e, :counts[e]] @ weight[e].T`, for `a` [E, M, K].

    `counts` is int32 [E]; it is read after the wait and clamped to 0 ... M. Other rows are not
    written. `expected_rows`, a typical count, only chooses the tiles.
    """
    if takes_wgmma(target_of(out.device), weight):
        layout = Groups(Grouping.MASKED, counts, expected_rows)
        return launch(a, weight, layout, _BARE, out, scheduling)
    rows = torch.arange(out.shape[1], device=out.device)[:, None]
    result = out.detach().clone()  # A later group may read what `out` holds now.
    for group, its_out in enumerate(result):
        product = reference(a.expert(group), packed_of(weight).expert(group))
        its_out.copy_(torch.where(rows < counts[group], product, its_out))
    return deliver(result, out)


@without_autocast
def reference(a: Packed, weight: Matrix, epilogue: Epilogue = _BARE) -> torch.Tensor:
    """The dense GEMM, in float32 until its end."""
    return epilogue(a.dequantize() @ packed_of(weight).dequantize().T)


def _new_result(a: Packed, weight: Matrix, epilogue: Epilogue) -> torch.Tensor:
    outputs = weight.shape[-2] // epilogue.activation.halves
    return a.values.new_empty(a.shape[0], outputs, dtype=torch.bfloat16)
