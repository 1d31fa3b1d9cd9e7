"""`Decoder`: a published checkpoint, decoded with one graph replay for each token."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from graphpdl.errors import ArgumentError, PipelineError, require_callback
from graphpdl.models import arguments
from graphpdl.models.contract import require_finite_routers, require_model, warn_of_unread
from graphpdl.models.files import ModelFiles, pipeline_for
from graphpdl.models.pages import WINDOW_BLOCKS, WINDOW_TABLES, Pages
from graphpdl.models.token_loop import TokenLoop
from graphpdl.models.usage import Usage, total
from graphpdl.ops.checks import Checks
from graphpdl.pipeline.loader import check_sizes, load, read_plan, require_precision
from graphpdl.pipeline.loading.kv_cache import check_kv_cache, require_kv_cache
from graphpdl.pipeline.loading.model_config import capped
from graphpdl.pipeline.loading.quantization import require_kept
from graphpdl.pipeline.loading.weights import Progress
from graphpdl.pipeline.parallel.stored_check import require_whole_blocks
from graphpdl.pipeline.pipeline import Pipeline, plan_of
from graphpdl.runtime.device import resolve
from graphpdl.runtime.locks import Turn
from graphpdl.runtime.ranks import ranks_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Decoder:
    """Generates with a model's pipeline. Its edges follow the PDL flag, like any other step's."""

    def __init__(self, pipeline: Pipeline, stop: Iterable[int] = ()) -> None:
        """From a pipeline that is loaded already, such as one with seeded weights."""
        if not isinstance(pipeline, Pipeline):
            raise ArgumentError(
                f"Decoder: pipeline is a {type(pipeline).__name__}; expected what gp.load returns. "
                "For a folder or a hub name, call Decoder.from_pretrained"
            )
        require_model(plan_of(pipeline))
        self._pipeline, self._stop = pipeline, tuple(arguments.token_ids("stop", stop))
        self._loop, spec = TokenLoop(pipeline), plan_of(pipeline).spec
        self._ranks, self._vocab = spec.ranks, spec.dims.fixed["vocab"]
        require_finite_routers(pipeline)
        self._usage, self._turn = Usage(), Turn("another call of this Decoder")
        self._caller: threading.Thread | None = None
        self._files: ModelFiles | None = None
        warn_of_unread(pipeline)

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        precision: str = "auto",
        max_batch: int = 1,
        max_context: int = 4096,
        pipeline: str | os.PathLike[str] | None = None,
        group: dist.ProcessGroup | None = None,
        *,
        device: torch.device | str | int | None = None,
        progress: Progress | None = None,
        revision: str | None = None,
        kv_cache: str = "auto",
    ) -> Decoder:
        """Load a folder or a hub name, with a KV cache of `max_batch` sequences of `max_context`.

        `precision` is "fp8", "bf16", "int4", "mxfp4", or "auto" for what the checkpoint has;
        embedding and lm_head stay bf16. "lossless" packs those and the rest with no bit changed.
        `pipeline` replaces the shipped one for the model's type. With a `group` it is tensor
        parallel; all ranks must make the same calls, and get the same results.
        `revision` is a branch, tag or commit on the hub, from which all its files then come.
        `kv_cache` is "bf16", "fp8", or "auto" for what the checkpoint declares.
        """
        device = resolve(device)
        ranks = ranks_of(group, device)
        with ranks.together("commits of the model") as same:
            require_precision(precision)
            require_kv_cache(kv_cache)
            require_callback("progress", progress, "done and total")
            dims = arguments.cache_dims(max_batch, max_context)
            files = model if isinstance(model, ModelFiles) else ModelFiles(model, revision)
            config = capped(files.config(), dims["context"])
            pipeline = pipeline_for(config) if pipeline is None else pipeline
            try:  # Before the long download.
                plan = read_plan(pipeline, None, None, config, ranks)[1]
                require_model(plan)
                check_kv_cache(plan, kv_cache)
                require_kept(plan.spec.quantization, precision)
                require_whole_blocks(plan)
                check_sizes(plan)
                if WINDOW_TABLES in plan.spec.inputs:
                    plan = read_plan(pipeline, dims, None, config, ranks)[1]
                    dims[WINDOW_BLOCKS] = Pages.of(plan, WINDOW_TABLES).blocks_for()
            except PipelineError as error:
                raise PipelineError(f"{os.fspath(model)}: {error}") from None
            stop, weights = files.stop_tokens(config), files.weights(config)
            same += [files.commit, stop]
        options: dict[str, Any] = {"precision": precision, "kv_cache": kv_cache, "group": group}
        options |= {"config": config, "progress": progress}
        decoder = cls(load(pipeline, dims, weights, device=device, **options), stop)
        decoder._files = files
        return decoder

    @property
    def pipeline(self) -> Pipeline:
        return self._pipeline

    @property
    def device(self) -> torch.device:
        return self._pipeline.device

    @property
    def max_batch(self) -> int:
        return self._loop.batch.rows

    @property
    def max_context(self) -> int:
        return plan_of(self._pipeline).spec.dims.fixed["context"]

    @property
    def stop(self) -> tuple[int, ...]:
        """The tokens that end a sequence, unless `generate` is given others."""
        return self._stop

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """transformers' tokenizer for the checkpoint, from the same revision as the weights."""
        if self._files is None:
            raise ArgumentError(
                "a Decoder made from a pipeline has no tokenizer; call Decoder.from_pretrained"
            )
        return self._files.tokenizer

    @property
    def usage(self) -> Usage:
        """Of the last `generate`."""
        return self._usage

    def generate(
        self,
        prompts: Iterable[Iterable[int]],
        max_new_tokens: int = 32,
        *,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Iterable[int] | None = None,
        on_token: Callable[[int, int], object] | None = None,
        until: Callable[[int, int], object] | None = None,
        progress: Progress | None = None,
    ) -> list[list[int]]:
        """The new ids for each prompt, up to and including a stop token. Greedy by default.

        `on_token(prompt's index, id)` is called as they arrive. So is `until`, which ends that
        sequence by returning true. Without a `seed`, torch's generator gives one. More than
        `max_batch` prompts are taken a batch at a time. `progress(done, total)` counts the prompts'
        tokens as prefill takes them.
        """
        with self._turn, self._alone():
            with self._ranks.together("arguments of generate") as same:
                check = Checks("generate")
                count = check.integer("max_new_tokens", max_new_tokens)
                sampling = arguments.sampling(check, temperature, top_k, top_p)
                seed = arguments.seed(check, seed, sampling)
                given = self._stop if stop is None else stop
                ends = frozenset(arguments.token_ids("stop", given))
                require_callback("on_token", on_token, "an index and an id")
                require_callback("until", until, "an index and an id")
                require_callback("progress", progress, "done and total")
                checked = arguments.prompts(prompts, count, self._vocab, self.max_context)
                same += [checked, count, sampling, sorted(ends)]
            seed = self._ranks.first(seed)
            results: list[list[int]] = [[] for _ in checked]
            self._usage, prompt_tokens = Usage(), sum(map(len, checked))

            def take(index: int, token: int) -> bool:
                results[index].append(token)
                if on_token is not None:
                    on_token(index, token)
                enough = until is not None and until(index, token)
                return not enough and token not in ends

            def report(done: int) -> None:
                if progress is not None:
                    progress(self._usage.prompt_tokens + done, prompt_tokens)

            with self._loop.in_use() as rows:
                for first in range(0, len(checked) if count else 0, rows):
                    batch = checked[first : first + rows]
                    used = self._loop.decode(batch, first, count, sampling, seed, take, report)
                    self._usage = total(self._usage, used)
        return results

    def logits(self, ids: Iterable[int], chunk: int = 1) -> torch.Tensor:
        """bf16 [len(ids), vocab]: the scores of the token after each of `ids`.

        They come token by token through the graph, or, much faster, `chunk` rows at a time.
        """
        with self._turn, self._alone():
            with self._ranks.together("arguments of logits") as same:
                chunk = Checks("logits").integer("chunk", chunk, least=1)
                prompt = arguments.prompt("ids", ids, 0, self._vocab, self.max_context)
                same += [prompt, chunk]
            with self._loop.in_use():
                return self._loop.logits(prompt, chunk)

    def close(self) -> None:
        """Free the captured graphs, its pipeline's too. A later call captures again."""
        with self._turn, self._alone():
            self._loop.close()
            self._pipeline.close()

    def __repr__(self) -> str:
        return (
            f"Decoder({self._pipeline.name!r}, max_batch={self.max_batch}, "
            f"max_context={self.max_context}, device='{self.device}')"
        )

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Calls share the KV cache, so one cannot begin inside another."""
        if self._caller is threading.current_thread():
            raise ArgumentError(
                "this Decoder is generating; lazy prompts, progress, until and on_token must not "
                "call it"
            )
        try:
            self._caller = threading.current_thread()
            yield
        finally:
            self._caller = None


def for_one_call(decoder: Decoder) -> Decoder:
    """It then compiles and captures only the chunks that its prompts need."""
    decoder._loop.prefill.captures_all = False
    return decoder
