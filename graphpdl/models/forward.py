"""A model's forward pass, over block tables that the caller owns."""

from collections.abc import Iterable

import torch

from graphpdl.formats.weight import Weight
from graphpdl.graph.pool import Pool
from graphpdl.graph.wrap import wrap
from graphpdl.models.contract import require_whole_logits
from graphpdl.pipeline.execute import execute
from graphpdl.pipeline.pipeline import Pipeline, plan_of
from graphpdl.pipeline.plan import Plan, effects_of
from graphpdl.pipeline.precompile import precompile
from graphpdl.runtime.device import runs_kernels

PADDING = -1

_CHUNKS = (64, 128, 256)  # Whole tiles of linear's, so that all three share their kernels.


class Forward:
    """A row is one token, with its position and its sequence's block table."""

    def __init__(self, pipe: Pipeline) -> None:
        self.plan, self.device, self.pool = plan_of(pipe), pipe.device, Pool()
        self.on_gpu = self.device.type == "cuda"
        held: dict[str, torch.Tensor | Weight] = {**pipe.weights, **pipe.state}
        effects = effects_of(self.plan)

        def fill(ids: torch.Tensor, positions: torch.Tensor, tables: torch.Tensor) -> None:
            execute(effects, held | {"ids": ids, "positions": positions, "block_tables": tables})

        self._held, self._weights = held, pipe.weights
        self._graphs = wrap(fill, buckets=_CHUNKS, pad={"positions": PADDING}, pool=self.pool)
        self.prefill = self._graphs if self.on_gpu else fill
        """Writes a chunk to the KV cache, and stops short of lm_head."""
        # On a GPU, attention's reference copies the cache for each row, so it gets few at once.
        few = self.on_gpu and not runs_kernels(self.device)
        self.chunk_rows = min(_CHUNKS) if few else max(_CHUNKS)

    def logits(
        self, ids: torch.Tensor, positions: torch.Tensor, tables: torch.Tensor
    ) -> torch.Tensor:
        """Eagerly, or as part of the caller's capture."""
        inputs = {"ids": ids, "positions": positions, "block_tables": tables}
        return require_whole_logits(self.plan, execute(self.plan, self._held | inputs)["logits"])

    def precompile(self, runs: Iterable[tuple[Plan, int]]) -> None:
        precompile(runs, self._weights, self.device)

    def finish(self) -> None:
        """Wait for all that is queued."""
        if self.on_gpu:
            torch.cuda.current_stream(self.device).synchronize()

    def close(self) -> None:
        self._graphs.close()
