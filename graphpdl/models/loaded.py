"""What `Runner` and `Decoder` share: a model's pipeline, and how a checkpoint becomes one."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from graphpdl.errors import ArgumentError, PipelineError, require_callback
from graphpdl.models.contract import require_model
from graphpdl.models.files import ModelFiles, pipeline_for
from graphpdl.pipeline.loader import check_sizes, load, read_plan, require_precision
from graphpdl.pipeline.loading.given_state import require_state
from graphpdl.pipeline.loading.kv_cache import check_kv_cache, require_kv_cache
from graphpdl.pipeline.loading.model_config import capped
from graphpdl.pipeline.loading.quantization import require_kept
from graphpdl.pipeline.parallel.stored_check import require_stored_split
from graphpdl.pipeline.pipeline import Pipeline, plan_of
from graphpdl.pipeline.plan import Plan
from graphpdl.runtime.device import resolve
from graphpdl.runtime.ranks import ranks_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Dims = dict[str, Any]


class LoadedModel:
    def __init__(self, pipeline: Pipeline, user: str) -> None:
        """`user` is the public class, for errors."""
        if not isinstance(pipeline, Pipeline):
            raise ArgumentError(
                f"{user}: pipeline is a {type(pipeline).__name__}; expected what gp.load returns. "
                f"For a folder or a hub name, call {user}.from_pretrained"
            )
        require_model(plan_of(pipeline), user)
        self._pipeline, self._user, spec = pipeline, user, plan_of(pipeline).spec
        self._ranks, self._dims, self._vocab = spec.ranks, spec.dims, spec.dims.fixed["vocab"]
        self._stop: tuple[int, ...] = ()
        self._files: ModelFiles | None = None

    @property
    def pipeline(self) -> Pipeline:
        return self._pipeline

    @property
    def device(self) -> torch.device:
        return self._pipeline.device

    @property
    def max_batch(self) -> int:
        return self._dims.buckets[-1]

    @property
    def max_context(self) -> int:
        return self._dims.fixed["context"]

    @property
    def stop(self) -> tuple[int, ...]:
        """The tokens that end a sequence of this model."""
        return self._stop

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """transformers' tokenizer for the checkpoint, from the same revision as the weights."""
        if self._files is None:
            raise ArgumentError(
                f"a {self._user} made from a pipeline has no tokenizer; "
                f"call {self._user}.from_pretrained"
            )
        return self._files.tokenizer

    def __repr__(self) -> str:
        return (
            f"{self._user}({self._pipeline.name!r}, max_batch={self.max_batch}, "
            f"max_context={self.max_context}, device='{self.device}')"
        )


def open_checkpoint(
    user: str,
    model: str | os.PathLike[str],
    revision: str | None,
    pipeline: str | os.PathLike[str] | None,
    sizes: Callable[[], Dims],
    fit: Callable[[Plan], Dims],
    **options: Any,
) -> tuple[Pipeline, ModelFiles, tuple[int, ...]]:
    """The loaded pipeline, the checkpoint's files and its stop tokens. `options` are `load`'s.

    `sizes` checks the caller's arguments and makes dims of them. `fit` gets the plan with those
    dims, and refuses it or returns further ones. If either fails on one rank, all stop.
    """
    options["device"] = device = resolve(options["device"])
    ranks = ranks_of(options["group"], device)
    with ranks.together("commits of the model") as same:
        require_precision(options["precision"])
        require_kv_cache(options["kv_cache"])
        require_callback("progress", options["progress"], "done and total")
        require_state(options.get("state"))
        dims = sizes()
        files = model if isinstance(model, ModelFiles) else ModelFiles(model, revision)
        config = capped(files.config(), dims["context"])
        pipeline = pipeline_for(config) if pipeline is None else pipeline
        try:  # Before the long download.
            plan = read_plan(pipeline, None, None, config, ranks)[1]
            require_model(plan, user)
            check_kv_cache(plan, options["kv_cache"])
            require_kept(plan.spec.quantization, options["precision"])
            require_stored_split(plan)
            check_sizes(plan, options["precision"])
            dims |= fit(read_plan(pipeline, dims, None, config, ranks)[1])
        except PipelineError as error:
            raise PipelineError(f"{os.fspath(model)}: {error}") from None
        stop, weights = files.stop_tokens(config), files.weights(config)
        same += [files.commit, stop]
    return load(pipeline, dims, weights, config=config, **options), files, tuple(stop)
