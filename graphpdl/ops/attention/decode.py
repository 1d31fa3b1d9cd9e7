"""The launches of a call with a table for each row, which is the form for decode."""

from dataclasses import replace
from typing import Any

import torch

from graphpdl.ops.attention import decode_heuristics as heuristics
from graphpdl.ops.attention.call import Call
from graphpdl.ops.attention.write import write_cache
from graphpdl.ops.dispatch import specialised
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.jit.program import Argument


def launch(call: Call, y: torch.Tensor, scheduling: Scheduling, gpu: Gpu) -> None:
    rows, keys = len(y), min(call.context, call.window)
    fused = call.write_cache and heuristics.fuses_writes(rows, keys)
    if call.write_cache and not fused:
        written = call.positions if call.write_positions is None else call.write_positions
        write_cache(replace(call, positions=written), scheduling, gpu)
    plan = heuristics.plan(call.shape, fused, rows, keys, gpu)
    program = specialised("attention", "attention/decode/attention.cuh", plan.config)
    writes, mask = call.write_positions, call.mask
    common: dict[str, Argument] = {
        "partials": y.new_empty(plan.workspace_bytes // 4, dtype=torch.float32),
        "tickets": y.new_empty(plan.ctas, dtype=torch.int64),
        "y_stride": y.stride(0),
        **call.softmax_arguments(),
        "least_share": plan.least_share,
        "split_cost": plan.split_cost,
        "enough_workers": plan.enough_workers,
        "trigger_phase": plan.trigger_phase(scheduling),
        "brief_keys": plan.config.brief_keys,
        "write_stride": 0 if writes is None else writes.stride(0),
        "mask_stride": 0 if mask is None else mask.stride(0),
    }
    for first in range(0, rows, plan.rows):
        part, its_y = (call, y) if rows == plan.rows else _rows_of(call, y, first, plan.rows)
        own: dict[str, Argument] = {
            **part.head_arguments(),
            **part.page_arguments(),
            "y": its_y,
            "rows": len(its_y),
            "write_positions": part.write_positions,
            "mask": part.mask,
        }
        program.launch(y.device, plan.geometry, common | own, scheduling.pdl)


def _rows_of(call: Call, y: torch.Tensor, first: int, count: int) -> tuple[Call, torch.Tensor]:
    rows = slice(first, first + count)
    qkv, positions, tables = call.qkv[rows], call.positions[rows], call.block_tables[rows]
    others: dict[str, Any] = {name: value[rows] for name, value in call.by_row.items()}
    return replace(call, qkv=qkv, positions=positions, block_tables=tables, **others), y[rows]
