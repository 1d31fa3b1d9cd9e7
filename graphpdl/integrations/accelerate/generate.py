"""The `generate` that `accelerate(compile=True)` gives a transformers model.

transformers prepares each call and runs the prefill. Only its loop over the tokens is replaced.
"""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation.utils import GENERATION_MODES_MAPPING, GenerateDecoderOnlyOutput

from graphpdl.errors import ArgumentError, GraphPDLError
from graphpdl.graph.members import Unwatched
from graphpdl.integrations.accelerate.static_step import Shape, StaticStep, Unsuited, windows_of
from graphpdl.integrations.accelerate.token_loop import decode
from graphpdl.runtime.device import log
from graphpdl.runtime.locks import Turn
from graphpdl.runtime.torch_private import hook_tables

_MOST_STEPS = 4  # Each keeps a KV cache, and one that was dropped must be compiled again.
_RESERVED_TOKENS = 2048  # Most answers end long before a generous limit.
_CACHE_NAMES = ("cache", "past_key_values")
_UNDERSTOOD = {
    *_CACHE_NAMES,
    *("attention_mask", "position_ids", "cache_position", "inputs_embeds"),
    *("use_cache", "logits_to_keep", "tokenizer", "streamer"),
}
_REPLACED_METHODS = (
    "_sample",
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
)


class Generate(Unwatched):
    """Stands in the model's `generate` attribute. A copy starts without compiled steps."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._turn = Turn("generate")
        self._steps: list[StaticStep] = []
        """Those that no call is using, the least recently used first."""
        self._setting: Hashable = None
        self._failure: str | None = None
        self._noticed: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Generate, (self.model,)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return type(self.model).generate.__get__(self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for name in (*_CACHE_NAMES, "custom_generate"):
            if kwargs.get(name) is not None:
                self.notice(f"the call brings its own {name}")
                return self.__wrapped__(*args, **kwargs)
        original: Any = type(self.model)
        twin: Any = object.__new__(_twin_class(original))
        object.__setattr__(twin, "__dict__", vars(self.model))
        object.__setattr__(twin, "_graphpdl", self)
        return original.generate(twin, *args, **kwargs)

    def notice(self, reason: str) -> None:
        if reason not in self._noticed:
            self._noticed.add(reason)
            log.warning(f"graphpdl: generate runs transformers' own loop, uncompiled: {reason}")

    def search(self, method: str, ids: Tensor, **arguments: Any) -> Any:
        """In the place of transformers' decoding method of that name."""
        with self._turn:
            try:
                _require_plain_call(method, ids, self.model, arguments)
                _require_plain_model(self.model)
                call = _Call(self, ids, **arguments)
            except Unsuited as reason:
                self.notice(str(reason))
            else:
                return call.run()
        return getattr(type(self.model), method)(self.model, ids, **arguments)

    def lend(self, shape: Shape, cache_name: str) -> StaticStep:
        """A prepared step of that shape or a longer one. Shorter ones are dropped."""
        model = self.model
        cache = DynamicCache(config=model.config.get_text_config(decoder=True))
        kind = model.device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        setting = model.device, model.dtype, autocast, windows_of(cache)
        if setting != self._setting:
            self._setting, self._failure = setting, None
            self._keep(0)
        if self._failure is not None:
            raise Unsuited(self._failure)
        step = self._take(shape)
        try:
            if step is None:
                self._keep(_MOST_STEPS - 1)
                step = StaticStep(model, cache_name, _filled(model, cache_name, cache), shape)
            step.prepare()
        except torch.OutOfMemoryError:
            self._keep(0)
            raise Unsuited(f"a static cache of {shape.length} tokens does not fit") from None
        except Exception as error:  # Whatever stops a compilation, the model still runs without.
            log.debug("graphpdl: generate has no compiled step", exc_info=True)
            first_line = str(error).strip().partition("\n")[0]
            failed = f"its step could not be compiled and captured ({first_line})"
            self._failure = first_line if isinstance(error, Unsuited) else failed
            raise Unsuited(self._failure) from error
        return step

    def take_back(self, step: StaticStep) -> None:
        self._steps.append(step)

    def _take(self, shape: Shape) -> StaticStep | None:
        for step in self._steps:
            if (step.shape.rows, step.shape.padded) == (shape.rows, shape.padded):
                self._steps.remove(step)
                if step.shape.length >= shape.length:
                    return step
                step.close()
                break
        return None

    def _keep(self, count: int) -> None:
        while len(self._steps) > count:
            self._steps.pop(0).close()


class _Call:
    """One greedy or sampled call. Making it borrows a step, and changes no argument."""

    def __init__(
        self,
        owner: Generate,
        ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        tokenizer: Any = None,
        **inputs: Any,
    ) -> None:
        self._owner, self._ids, self._inputs, self._streamer = owner, ids, inputs, streamer
        self._config = generation_config
        self._processors, self._criteria = logits_processor, stopping_criteria
        self._cache_name = next(name for name in _CACHE_NAMES if name in inputs)
        self._positions = inputs["position_ids"][:, -1:] + 1
        mask = inputs.get("attention_mask")
        self._mask = None if mask is None or mask.all() else mask
        embeddings = inputs.get("inputs_embeds")
        self._prompt = (ids if embeddings is None else embeddings).shape[1]
        if mask is not None and mask.shape != (len(ids), self._prompt):
            raise Unsuited("attention_mask has another shape than the prompt")
        self._most_steps = max(0, stopping_criteria.max_length - ids.shape[1] - 1)
        self._step = self._borrow(self._prompt + min(self._most_steps, _RESERVED_TOKENS))

    def run(self) -> Any:
        try:
            return self._run()
        finally:
            if self._ids.is_cuda:  # A step may still be running, and the next call's stream differ.
                torch.cuda.current_stream(self._ids.device).synchronize()
            self._owner.take_back(self._step)

    def _run(self) -> Any:
        model, ids, config = self._owner.model, self._ids, self._config
        cache = self._inputs[self._cache_name]
        logits = model._prefill(ids, config, self._inputs).logits[:, -1].clone()
        self._step.load(cache, self._positions, self._mask, len(ids))
        if not config.return_dict_in_generate:
            cache.layers.clear()
        # A step in vain must not look up a position that the model has not learnt.
        limit = getattr(model.config, "max_position_embeddings", None)
        room = self._most_steps if limit is None else limit - int(self._positions.max())
        done = decode(
            ids,
            logits,
            self._advance,
            min(self._most_steps, room),
            self._processors,
            self._criteria,
            config,
            self._streamer,
        )
        if self._streamer is not None:
            self._streamer.end()
        if not config.return_dict_in_generate:
            return done.sequences
        steps = done.sequences.shape[1] - ids.shape[1] - 1
        self._step.append_to(cache, self._prompt + steps, len(ids))
        return GenerateDecoderOnlyOutput(**vars(done), **{self._cache_name: cache})

    def _advance(self, tokens: Tensor) -> Tensor:
        if self._step.filled == self._step.shape.length:
            try:
                longer = self._borrow(self._step.filled + 1)
            except Unsuited as reason:
                raise GraphPDLError(f"generate: the KV cache is full, and {reason}") from reason
            longer.take_over(self._step, len(tokens))
            self._step.close()
            self._step = longer
        return self._step(tokens)

    def _borrow(self, length: int) -> StaticStep:
        shape = Shape.holding(len(self._ids), length, self._mask is not None)
        return self._owner.lend(shape, self._cache_name)


def install(module: nn.Module) -> None:
    """Give a `Generate` to each transformers model in `module` that can generate."""
    models: list[Any] = [each for each in module.modules() if isinstance(each, GenerationMixin)]
    if not models:
        raise ArgumentError(
            f"accelerate: compile=True speeds up transformers' generate, which "
            f"{type(module).__name__} does not have. For a step of your own, use "
            "gp.wrap(torch.compile(step, backend='graphpdl'))"
        )
    for model in models:
        if "generate" not in vars(model) or isinstance(model.generate, Generate):
            model.generate = Generate(model)  # Older graphs would keep the old weights alive.
        else:
            log.warning("graphpdl: generate was replaced on the instance, and stays uncompiled")


@functools.cache
def _twin_class(original: type) -> type:
    """transformers looks for its decoding methods in the class, and the model's must stay its own.

    So a call runs on a twin that shares the model's attributes, and has a class of the same name.
    """

    def redirected(method: str) -> Callable[..., Any]:
        @functools.wraps(getattr(original, method))
        def search(twin: Any, ids: Tensor, **arguments: Any) -> Any:
            return twin._graphpdl.search(method, ids, **arguments)

        return search

    methods = {m: redirected(m) for m in GENERATION_MODES_MAPPING.values() if hasattr(original, m)}
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original.__name__, (original,), {**methods, **names, "__slots__": ("_graphpdl",)})


def _filled(model: Any, cache_name: str, cache: Any) -> Any:
    """The cache after one token, which shows each layer's heads and dtype."""
    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    model(input_ids=token, use_cache=True, **{cache_name: cache})
    for layer in cache.layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or layer.keys is None:
            raise Unsuited("not all of the model's layers cache just keys and values")
    return cache


def _require_plain_call(method: str, ids: Tensor, model: Any, arguments: dict[str, Any]) -> None:
    if method != "_sample":
        raise Unsuited(f"it uses {method.strip('_').replace('_', ' ')}")
    given = {name: value for name, value in arguments.items() if value is not None}
    config, criteria = given.pop("generation_config"), given.pop("stopping_criteria")
    del given["logits_processor"]
    for name in ("output_attentions", "output_hidden_states", "is_assistant", "disable_compile"):
        if getattr(config, name, False):
            raise Unsuited(f"{name} is set")
    if config.cache_implementation not in (None, "dynamic"):
        raise Unsuited(f"cache_implementation is {config.cache_implementation!r}; leave it out")
    cache = next((given[name] for name in _CACHE_NAMES if name in given), None)
    if type(cache) is not DynamicCache:
        raise Unsuited("it has no cache of keys and values alone")
    if getattr(cache, "_is_user_defined", False) or cache.get_seq_length():
        raise Unsuited("the model's generate brings its own cache")
    for name in sorted(given.keys() - _UNDERSTOOD):
        if given[name] is not False:
            raise Unsuited(f"the call passes {name}")
    if "position_ids" not in given or given["position_ids"].dim() != 2:
        raise Unsuited("the model does not take one position for each token")
    if criteria.max_length is None:
        raise Unsuited("the call has no max_length")
    if ids.device != model.device:
        raise Unsuited(f"the prompt is on {ids.device} and the model on {model.device}")


def _require_plain_model(model: Any) -> None:
    for name in _REPLACED_METHODS:
        if inspect.getattr_static(model, name) is not vars(GenerationMixin)[name]:
            raise Unsuited(f"the model has its own {name}")
    if not getattr(model, "_can_compile_fullgraph", False):
        raise Unsuited("transformers does not declare that the model compiles")
    if (attention := model.config._attn_implementation) not in ("sdpa", "eager"):
        raise Unsuited(f"its attention is {attention}; load it with attn_implementation='sdpa'")
    if any(module.training for module in model.modules()):
        raise Unsuited("the model is in training mode; call model.eval()")
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise Unsuited("the model is spread over several devices")
    for module in (None, *model.modules()):
        for hook in (hook for table in hook_tables(module) for hook in table.values()):
            # transformers leaves its own behind after output_hidden_states, and they do nothing.
            if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
                raise Unsuited("the model has forward hooks, which a replay would not call")
