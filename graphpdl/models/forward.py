"""A model's forward pass, over block tables that the caller owns."""

from collections.abc import Iterable

import torch

from graphpdl.errors import PipelineError
from graphpdl.formats.weight import Weight
from graphpdl.graph.pool import Pool
from graphpdl.models.chunks import Chunk
from graphpdl.models.contract import require_whole_logits
from graphpdl.models.cut import cut_of
from graphpdl.pipeline.execute import execute
from graphpdl.pipeline.pipeline import Pipeline, plan_of
from graphpdl.pipeline.plan import Plan, effects_of
from graphpdl.pipeline.precompile import precompile
from graphpdl.pipeline.rehearse import meta_like
from graphpdl.pipeline.sequences import STARTS, per_sequence, why_no_query_starts, with_query_starts
from graphpdl.pipeline.spec.dtypes import name_of
from graphpdl.runtime.device import runs_kernels

Inputs = dict[str, torch.Tensor]


class Forward:
    """Each method runs eagerly, or as part of the caller's capture.

    `places` are the pipeline's block tables and slots, with an entry for each sequence.
    """

    def __init__(self, pipe: Pipeline) -> None:
        self.plan, self.device, self.pool = plan_of(pipe), pipe.device, Pool()
        self.on_gpu, self.sequences = self.device.type == "cuda", self.plan.spec.dims.buckets[-1]
        self.meta_weights = {name: meta_like(weight) for name, weight in pipe.weights.items()}
        self._held: dict[str, torch.Tensor | Weight] = {**pipe.weights, **pipe.state}
        self.has_slow_attention = self.on_gpu and not runs_kernels(self.device)
        """On a GPU, attention's reference copies the cache for each row."""
        self.shares_reads = not (self.has_slow_attention or why_no_query_starts(self.plan))
        """Whether a chunk goes through `query_starts`, and not with a table for each row."""
        self._cut = cut_of(self.plan, self.meta_weights) if self.shares_reads else None
        self.fill_plan = self._for_chunks(self._cut.front if self._cut else effects_of(self.plan))
        self._by_sequence = per_sequence(self.plan) if self.shares_reads else []
        self._chunk_plan = self._for_chunks(self.plan)
        carried = [self._cut.back.spec.inputs[n] for n in self.fill_plan.spec.outputs if self._cut]
        with torch.inference_mode(False):
            self._last_rows = {
                one.name: torch.zeros(
                    one.shape_at(self.sequences), dtype=one.dtype, device=self.device
                )
                for one in carried
            }

    @property
    def resumes(self) -> bool:
        """Whether `fill` may take a prompt's last token too, and `resumed_logits` finish it."""
        return self._cut is not None

    def logits(self, ids: torch.Tensor, positions: torch.Tensor, places: Inputs) -> torch.Tensor:
        """A decode step: one row for each sequence."""
        return self._logits(self.plan, {"ids": ids, "positions": positions} | places)

    def resumed_logits(
        self, ids: torch.Tensor, positions: torch.Tensor, places: Inputs
    ) -> torch.Tensor:
        """The same for the last token that `fill` took of each sequence, from where it stopped."""
        assert self._cut is not None
        inputs = {"ids": ids, "positions": positions} | places
        carried = {name: rows[: len(ids)] for name, rows in self._last_rows.items()}
        return self._logits(self._cut.back, inputs | carried)

    def chunk_logits(self, chunk: Chunk, places: Inputs) -> torch.Tensor:
        return self._logits(self._chunk_plan, self._inputs(chunk, places))

    def fill(self, chunk: Chunk, places: Inputs) -> None:
        """Write a chunk to the KV cache, and stop there."""
        results = execute(self.fill_plan, self._held | self._inputs(chunk, places))
        if results:
            starts, ends = chunk.query_starts[:-1], chunk.query_starts[1:]
            present, last = ends > starts, (ends - 1).clamp_(min=0)
            for name, kept in self._last_rows.items():
                self._require_as_rehearsed(name, results[name], kept)
                chosen = present.view(-1, *[1] * (kept.dim() - 1))
                torch.where(chosen, results[name].index_select(0, last), kept, out=kept)

    def precompile(self, runs: Iterable[tuple[Plan, int]]) -> None:
        precompile(runs, self.meta_weights, self.device)

    def finish(self) -> None:
        """Wait for all that is queued."""
        if self.on_gpu:
            torch.cuda.current_stream(self.device).synchronize()

    def _require_as_rehearsed(self, name: str, result: torch.Tensor, kept: torch.Tensor) -> None:
        """Keeping it would otherwise broadcast or convert it."""
        if (result.dtype, result.shape[1:]) != (kept.dtype, kept.shape[1:]):
            found, meant = (f"{name_of(t.dtype)} {list(t.shape[1:])}" for t in (result, kept))
            raise PipelineError(
                f"{self.plan.spec.name}: a row of {name!r} is {found}, but was {meant} on meta "
                "tensors; let each registered op's `meta` return the shape and dtype of its result"
            )

    def _for_chunks(self, plan: Plan) -> Plan:
        return with_query_starts(plan, self.sequences) if self.shares_reads else plan

    def _inputs(self, chunk: Chunk, places: Inputs) -> Inputs:
        inputs = {"ids": chunk.ids, "positions": chunk.positions}
        for name, entries in places.items():
            inputs[name] = entries if name in self._by_sequence else entries[chunk.owners]
        return inputs | {STARTS: chunk.query_starts} if self.shares_reads else inputs

    def _logits(self, plan: Plan, inputs: Inputs) -> torch.Tensor:
        return require_whole_logits(plan, execute(plan, self._held | inputs)["logits"])
