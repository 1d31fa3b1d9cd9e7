"""A transformers model's decode step over a static KV cache, compiled and wrapped."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, StaticLayer

from graphpdl.graph.wrap import wrap
from graphpdl.integrations.backend import backend
from graphpdl.runtime.arithmetic import ceil_div, next_power_of_two

# Each size costs a compilation, and each spare slot or row costs memory.
_SHORT_LENGTHS = (1024, 4096, 16384)
_ROW_MULTIPLE = 8
_LOUD = 3e4  # A value that shows through any attention weight, and that float16 holds.


class Unsuited(Exception):
    """Carries the reason for leaving a call to transformers' own loop."""


@dataclass(frozen=True)
class Shape:
    """What a step is compiled for."""

    rows: int
    length: int
    padded: bool

    @classmethod
    def holding(cls, rows: int, length: int, padded: bool) -> "Shape":
        rows = min(next_power_of_two(rows), ceil_div(rows, _ROW_MULTIPLE) * _ROW_MULTIPLE)
        fitting = (each for each in _SHORT_LENGTHS if each >= length)
        return cls(rows, next(fitting, next_power_of_two(length)), padded)


@dataclass(frozen=True, eq=False)
class _State:
    """All that a step reads and advances."""

    tokens: Tensor
    positions: Tensor
    slot: Tensor
    """Where the next keys go. Padding takes slots, so all rows share it."""
    mask: Tensor | None
    """False at the prompts' padding, and True in all later slots."""
    caches: list[tuple[Tensor, Tensor]]


class _Layer(StaticLayer):
    """One step's view of a layer's cache. It has every slot, so a window is left to the mask."""

    def __init__(self, keys: Tensor, values: Tensor, slot: Tensor) -> None:
        self.keys, self.values, self.is_initialized = keys, values, True
        self.batch_size, _, self.max_cache_len, _ = keys.shape
        self._slot, self._is_written = slot, False

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        self._is_written = True
        index = self._slot.view(1)
        for cache, states in ((self.keys, key_states), (self.values, value_states)):
            cache.index_copy_(2, index, states)  # type: ignore[union-attr]
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self._slot + 1 if self._is_written else self._slot


def _decode(model: Any, state: _State, cache_name: str) -> Tensor:
    cache = Cache(layers=[_Layer(keys, values, state.slot) for keys, values in state.caches])
    logits = model(
        input_ids=state.tokens,
        position_ids=state.positions,
        attention_mask=state.mask,
        use_cache=True,
        return_dict=True,
        **{cache_name: cache},
    ).logits
    state.slot.add_(1)
    state.positions.add_(1)
    return logits


class StaticStep:
    """The step for one shape. `example` is a dynamic cache that the model has filled."""

    def __init__(self, model: Any, cache_name: str, example: Any, shape: Shape) -> None:
        self.shape, self.filled = shape, 0

        def allocate(like: Tensor) -> Tensor:
            return like.new_zeros(shape.rows, like.shape[1], shape.length, like.shape[3])

        with _one_mode():
            tokens = torch.zeros(shape.rows, 1, dtype=torch.long, device=model.device)
            mask = tokens.new_ones(shape.rows, shape.length).bool() if shape.padded else None
            caches = [(allocate(each.keys), allocate(each.values)) for each in example.layers]
            self._state = _State(tokens, tokens.clone(), tokens.new_zeros(()), mask, caches)
            self._arguments = model, self._state, cache_name
            self._require_masks(windows_of(example))
        # torch.compile allows a code object eight shapes, so each step gets its own.
        decode = FunctionType(_decode.__code__.replace(), globals())
        compiled = torch.compile(decode, backend=backend, dynamic=False, fullgraph=True)
        self._step = wrap(compiled, static=["model", "state"], copy_outputs=False)

    def prepare(self) -> None:
        """Compile and capture, unless that is done. It spoils what was loaded."""
        with _one_mode():
            self._rewind()
            self._step.capture(*self._arguments, reset=self._rewind)

    def load(self, cache: Any, positions: Tensor, mask: Tensor | None, rows: int) -> None:
        """Go on from a dynamic cache, whose next tokens have these positions."""
        caches = [(layer.keys, layer.values) for layer in cache.layers]
        self._fill(caches, cache.get_seq_length(), positions, mask, rows)

    def take_over(self, shorter: "StaticStep", rows: int) -> None:
        """Go on from a step whose cache is full."""
        state = shorter._state
        caches = [(keys[:rows], values[:rows]) for keys, values in state.caches]
        mask = None if state.mask is None else state.mask[:rows]
        self._fill(caches, shorter.filled, state.positions[:rows], mask, rows)

    def append_to(self, cache: Any, end: int, rows: int) -> None:
        """Give a dynamic cache copies of the slots that it lacks, up to `end`."""
        span = slice(cache.get_seq_length(), end)
        for index, (keys, values) in enumerate(self._state.caches):
            cache.update(keys[:rows, :, span], values[:rows, :, span], index)

    def __call__(self, tokens: Tensor) -> Tensor:
        """The logits that follow `tokens`, good until the next call."""
        with _one_mode():
            self._state.tokens[: len(tokens), 0] = tokens
            logits = self._step(*self._arguments)
        self.filled += 1
        return logits[: len(tokens), -1]

    def close(self) -> None:
        self._step.close()

    def _rewind(self) -> None:
        for tensor in (self._state.tokens, self._state.positions, self._state.slot):
            tensor.zero_()

    def _fill(
        self,
        caches: Sequence[tuple[Tensor, Tensor]],
        filled: int,
        positions: Tensor,
        mask: Tensor | None,
        rows: int,
    ) -> None:
        state, self.filled = self._state, filled
        for targets, sources in zip(state.caches, caches, strict=True):
            for target, source in zip(targets, sources, strict=True):
                target.zero_()  # No mask hides a NaN that an earlier call has left.
                target[:rows, :, filled - source.shape[2] : filled] = source
        state.slot.fill_(filled)
        state.positions[:rows] = positions
        if state.mask is not None and mask is not None:
            state.mask.fill_(True)
            state.mask[:rows, :filled] = mask

    def _require_masks(self, windows: Sequence[int | None]) -> None:
        """Whatever the mask, a dynamic cache has no slot that is empty or has left its window."""
        values = [each for _, each in self._state.caches]
        if self._shows([each[:, :, 1] for each in values], slot=0):
            raise Unsuited("the model's mask is not causal")
        for window in {each for each in windows if each and each < self.shape.length}:
            pairs = zip(values, windows, strict=True)
            if self._shows([each[:, :, 0] for each, own in pairs if own == window], slot=window):
                raise Unsuited(f"the model's mask lacks its config's sliding window of {window}")

    def _shows(self, cached: Sequence[Tensor], slot: int) -> bool:
        """Whether these parts of the cache reach the logits of a token in that slot."""
        results = []
        for level in (_LOUD, 0):
            for each in cached:
                each.fill_(level)
            self._rewind()
            self._state.slot.fill_(slot)
            results.append(_decode(*self._arguments).float())
        loud, quiet = results
        return bool((loud - quiet).norm() > 0.05 * quiet.norm())


def windows_of(cache: Any) -> tuple[int | None, ...]:
    return tuple(getattr(layer, "sliding_window", None) for layer in cache.layers)


@contextmanager
def _one_mode() -> Iterator[None]:
    """So that a caller's inference mode neither marks the buffers nor costs a compilation."""
    with torch.inference_mode(False), torch.no_grad():
        yield
