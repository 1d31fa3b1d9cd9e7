"""The launches of the absorbed form, which reads the cache as it lies: absorb, attend, project."""

from dataclasses import dataclass, replace

import torch

from graphpdl.ops.dispatch import specialised
from graphpdl.ops.latent_attention import heuristics
from graphpdl.ops.latent_attention.call import ROW_THREADS, Call, Shape
from graphpdl.ops.latent_attention.heuristics import SLICE_COLUMNS
from graphpdl.ops.latent_attention.write import Slots, write_cache
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.arithmetic import ceil_div
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.jit.program import Argument, Geometry

_ABSORBED_ROWS = 32  # That a CTA of `latent_absorb` takes at once.
_BLIND_PARTIALS = 8  # What `latent_project` reads of a lone row, however few it has.


@dataclass(frozen=True)
class AbsorbConfig(Shape):
    """The kernel's constants; latent_attention/absorbed/absorb.cuh explains them."""

    ragged: bool
    writes: bool


def launch_rows(call: Call, y: torch.Tensor, scheduling: Scheduling, gpu: Gpu) -> None:
    """For a call with a table for each row."""
    most = heuristics.rows_of_a_launch(call.context)
    if len(y) <= most:
        return _Launches(call, y, None, scheduling, gpu).run(writes=True)
    write_cache(call, y, scheduling)
    for rows in _parts(len(y), most):
        q, positions, tables = call.q[rows], call.positions[rows], call.block_tables[rows]
        part = replace(call, q=q, kv=call.kv[rows], positions=positions, block_tables=tables)
        _Launches(part, y[rows], None, scheduling, gpu).run(writes=False)


def launch_slots(
    call: Call, y: torch.Tensor, slots: Slots, scheduling: Scheduling, gpu: Gpu
) -> None:
    """For the brief sequences of a call with `query_starts`, whose rows are in the cache."""
    for part in _parts(len(slots.rows), heuristics.rows_of_a_launch(call.context)):
        own = slots[part]
        _Launches(replace(call, positions=own.positions), y, own, scheduling, gpu).run(writes=False)


def _parts(count: int, most: int) -> list[slice]:
    return [slice(first, first + most) for first in range(0, count, most)]


class _Launches:
    """`call.positions` has an entry for each slot, which without `slots` is a row."""

    def __init__(
        self, call: Call, y: torch.Tensor, slots: Slots | None, scheduling: Scheduling, gpu: Gpu
    ) -> None:
        self._call, self._y, self._scheduling, self._gpu = call, y, scheduling, gpu
        self._count, self._ragged = len(call.positions), slots is not None
        self._slices = ceil_div(call.rank, SLICE_COLUMNS)
        self._config = heuristics.attend_config(
            call.sizes, self._ragged, self._count, call.context, gpu
        )
        self._workers, enough = heuristics.workers_of(self._config, self._count, call.context, gpu)
        partials = max(self._count + self._workers, _BLIND_PARTIALS)
        width = ceil_div(call.rank + call.rope, SLICE_COLUMNS) * SLICE_COLUMNS
        self._offered: dict[str, Argument] = {
            **call.row_arguments(),
            **call.page_arguments(),
            "kv_up": call.kv_up,
            "slots": self._count,
            "slot_rows": slots.rows if slots else None,
            "slot_tables": slots.tables if slots else None,
            "queries": y.new_empty(self._count, call.heads, width),
            "partials": y.new_empty(partials, call.heads, self._slices * SLICE_COLUMNS),
            "log_totals": y.new_empty(partials, call.heads, dtype=torch.float32),
            "splits": y.new_empty(self._count, 2, dtype=torch.int32),
            "scale": call.score_scale,
            "least_share": heuristics.least_share(self._config, self._count),
            "split_cost": heuristics.SPLIT_COST,
            "enough_workers": enough,
            "y": y,
            "y_stride": y.stride(0),
            "triggers": scheduling.triggers,
        }

    def run(self, writes: bool) -> None:
        call, count, gpu = self._call, self._count, self._gpu
        absorbers = call.heads * self._slices
        copies = heuristics.copies_of(absorbers, ceil_div(count, _ABSORBED_ROWS), 4, gpu)
        self._launch(
            "absorbed/absorb",
            AbsorbConfig(**call.shape, ragged=self._ragged, writes=writes),
            Geometry((absorbers + ceil_div(count, copies), copies, 1), (ROW_THREADS, 1, 1)),
            self._bytes_of(call.nope),
        )

        attend = self._config
        grid = attend.teams, self._workers, 1
        geometry = Geometry(grid, (32 * attend.warps, 1, 1), attend.shared_bytes)
        self._launch("sm90/attend_wide" if attend.is_wide else "absorbed/attend", attend, geometry)

        project = heuristics.project_config(call.sizes, attend, count, gpu)
        turns = ceil_div(count, project.turn_rows)
        copies = heuristics.copies_of(project.head_ctas * call.heads, turns, 2, gpu)
        grid = project.head_ctas, call.heads, copies
        geometry = Geometry(grid, (32 * self._slices, 1, 1), project.shared_bytes)
        self._launch("absorbed/project", project, geometry, self._bytes_of(call.value))

    def _bytes_of(self, head_rows: int) -> int:
        """Of those rows of each head in `kv_up`, if it counts as a weight."""
        call = self._call
        return call.kv_up.nbytes * head_rows // (call.nope + call.value) * self._config.early

    def _launch(self, path: str, config: Shape, geometry: Geometry, weight_bytes: int = 0) -> None:
        """The kernel of the header at `path` is named after it."""
        name = path.rpartition("/")[2]
        program = specialised(f"latent_{name}", f"latent_attention/{path}.cuh", config)
        arguments = {key: self._offered[key] for key in program.parameter_names}
        program.launch(self._y.device, geometry, arguments, self._scheduling.pdl, weight_bytes)
