"""The launch that writes many rows to the cache, and shares sequences between the two forms."""

from dataclasses import dataclass

import torch

from graphpdl.ops.dispatch import specialised
from graphpdl.ops.latent_attention.call import ROW_THREADS, Call, Shape
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.jit.program import Argument, Geometry


@dataclass(frozen=True)
class Config(Shape):
    """The kernel's constants; latent_attention/write.cuh explains them."""

    ragged: bool
    expands: bool
    wide_starts: bool
    threads: int = ROW_THREADS


@dataclass(frozen=True, eq=False)
class Slots:
    """For the sequences of `brief_rows` at most, as latent_attention/plan.cuh says. All int32."""

    brief_rows: int
    rows: torch.Tensor
    positions: torch.Tensor
    tables: torch.Tensor

    @classmethod
    def of(cls, call: Call, brief_rows: int) -> "Slots":
        count = min(len(call.q), len(call.block_tables) * brief_rows)
        return cls(brief_rows, *(call.q.new_empty(count, dtype=torch.int32) for _ in range(3)))

    def __getitem__(self, part: slice) -> "Slots":
        return Slots(self.brief_rows, self.rows[part], self.positions[part], self.tables[part])


@dataclass(frozen=True, eq=False)
class Prompts:
    """For the other sequences."""

    queries: torch.Tensor
    positions: torch.Tensor
    lengths: torch.Tensor
    tables: torch.Tensor
    mirrors: bool


def write_cache(
    call: Call,
    y: torch.Tensor,
    scheduling: Scheduling,
    slots: Slots | None = None,
    prompts: Prompts | None = None,
) -> None:
    """With `query_starts` it fills `slots` and `prompts`, and zeroes the padding rows of `y`."""
    starts, sequences = call.query_starts, len(call.block_tables)
    config = Config(
        **call.shape,
        ragged=starts is not None,
        expands=prompts is not None,
        wide_starts=starts is not None and starts.dtype == torch.int64,
    )
    arguments: dict[str, Argument] = {
        **call.row_arguments(),
        **call.page_arguments(),
        "starts": starts,
        "sequences": sequences,
        "rows": len(y),
        "brief_rows": slots.brief_rows if slots else None,
        "slot_rows": slots.rows if slots else None,
        "slot_positions": slots.positions if slots else None,
        "slot_tables": slots.tables if slots else None,
        "slots": len(slots.rows) if slots else None,
        "lengths": prompts.lengths if prompts else None,
        "expanded_tables": prompts.tables if prompts else None,
        "expanded_table_length": prompts.tables.shape[1] if prompts else None,
        "mirrors": prompts.mirrors if prompts else None,
        "prompt_positions": prompts.positions if prompts else None,
        "prompt_queries": prompts.queries if prompts else None,
        "y": y,
        "y_stride": y.stride(0),
        "triggers": scheduling.triggers,
    }
    geometry = Geometry((len(y) + (sequences + 1) * config.ragged, 1, 1), (ROW_THREADS, 1, 1))
    specialised("latent_write", "latent_attention/write.cuh", config).launch(
        y.device, geometry, arguments, scheduling.pdl
    )
