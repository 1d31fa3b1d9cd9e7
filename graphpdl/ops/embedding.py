"""Rows of a table, by token id."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from graphpdl.formats.lossless import Lossless
from graphpdl.formats.weight import Weight, format_of, packed_of
from graphpdl.ops.checks import BF16, INDICES, Checks
from graphpdl.ops.declaration import Arguments, KernelOp, noise
from graphpdl.ops.dispatch import specialised
from graphpdl.ops.layout import as_rows, rows_to_write
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.arithmetic import ceil_div
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.jit.program import Geometry, PartOf
from graphpdl.runtime.read_only import data_of

_MOST_THREADS = 1024
_LOSSLESS_PARTS = ("scales", "highs", "starts", "exceptions")

_op = KernelOp(matrices=["table"])


@dataclass(frozen=True)
class Config:
    columns: int
    vector: int
    """Columns that a thread copies at once."""
    threads: int
    wide_ids: bool
    lossless: bool


@_op.function
def embedding(
    ids: torch.Tensor,
    table: Weight | torch.Tensor,
    *,
    out: torch.Tensor | None = None,
    pdl: bool = True,
    overlap_ratio: float | None = None,
) -> torch.Tensor:
    """`table[ids]`, for a bf16 or lossless table [vocab, hidden].

    An id out of range gives a row of zeros.
    """
    check = Checks("embedding")
    check.tensor("ids", ids, INDICES)
    is_lossless = isinstance(table, Weight) and format_of(table) is Lossless
    matrix = check.weight("table", table, [torch.uint8] if is_lossless else BF16)
    if matrix.dim() != 2 or len(matrix) == 0:
        raise check.error(
            f"table has shape {list(matrix.shape)}; expected [vocab, hidden] with at least one row"
        )
    check.output(out, (*ids.shape, matrix.shape[1]))
    scheduling = check.scheduling(pdl, overlap_ratio)
    return _op.run(ids.device, out, scheduling, ids=ids, table=table)


@_op.result
def _result(ids: torch.Tensor, table: Weight | torch.Tensor, **_: object) -> torch.Tensor:
    return ids.new_empty(*ids.shape, table.shape[-1], dtype=torch.bfloat16)


@_op.portable
def _launch(
    out: torch.Tensor,
    scheduling: Scheduling,
    gpu: Gpu,
    ids: torch.Tensor,
    table: Weight | torch.Tensor,
) -> None:
    vocab, columns = table.shape
    packed = packed_of(table)
    config = configure(columns, ids.dtype, isinstance(packed, Lossless))
    parts = {
        name: PartOf(table, getattr(packed, name)) if config.lossless else None
        for name in _LOSSLESS_PARTS
    }
    ids = ids.reshape(-1)
    if not isinstance(table, Weight):
        table = as_rows(table, config.vector > 1)
    with rows_to_write(out, config.vector > 1, [ids, table]) as y:
        specialised("embedding", "embedding.cuh", config).launch(
            ids.device,
            Geometry((len(ids), 1, 1), (config.threads, 1, 1)),
            {
                "ids": ids,
                "id_stride": ids.stride(0),
                "table": table,
                **parts,
                "table_rows": vocab,
                "table_stride": data_of(table).stride(0),
                "y": y,
                "y_stride": y.stride(0),
                "trigger_phase": scheduling.trigger_phase,
            },
            scheduling.pdl,
            weight_bytes=packed.row_bytes(out.numel()) if isinstance(table, Weight) else 0,
        )


@_op.reference
def reference(ids: torch.Tensor, table: Weight | torch.Tensor) -> torch.Tensor:
    packed = packed_of(table)
    nearest = ids.clamp(0, packed.shape[0] - 1)
    if isinstance(packed, Lossless):
        rows = packed.rows_at(nearest)
    else:
        rows = torch.embedding(packed.values, nearest)
    return rows.masked_fill((nearest != ids)[..., None], 0)


def configure(columns: int, id_dtype: torch.dtype, lossless: bool = False) -> Config:
    vector = 1 if columns % 8 else 8
    threads = min(_MOST_THREADS, 32 * ceil_div(columns // vector, 32))
    return Config(columns, vector, threads, id_dtype == torch.int64, lossless)


@_op.examples
def _examples() -> Iterator[Arguments]:
    ids = torch.tensor([3, -1, 0, -(2**31), 7, 2**31 - 1, 5, 8])
    for columns in (576, 1001, 2048):
        yield {"ids": ids, "table": Weight(noise(8, columns))}
        yield {"ids": ids.int().view(2, 4), "table": noise(8, columns)}
    table = noise(8, 576)
    table[3, 100:110] *= 2.0**-40  # Exceptions.
    yield {"ids": ids, "table": Weight.quantize(table, "lossless")}
