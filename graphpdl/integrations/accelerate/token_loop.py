"""Greedy search and sampling with transformers' results, and with the GPU never waiting.

The step for a token is launched before the host has seen that token. Logits processors, stopping
criteria and random draws never run ahead, so only the last step can be in vain.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria, StoppingCriteriaList

_RUN_ON_THE_HOST = (EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria)
"""These take ids on any device, and on the GPU would add a dozen kernels to each token."""


@dataclass(frozen=True)
class Decoded:
    sequences: Tensor
    scores: tuple[Tensor, ...] | None
    logits: tuple[Tensor, ...] | None


def decode(
    ids: Tensor,
    logits: Tensor,
    step: Callable[[Tensor], Tensor],
    run_ahead: int,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
) -> Decoded:
    """Extend `ids`, given their last `logits`. At most `run_ahead` steps are launched early."""
    keeps = config.return_dict_in_generate
    all_scores: Any = () if keeps and config.output_scores else None
    all_logits: Any = () if keeps and config.output_logits else None
    ends = _Ends(ids, criteria, config)
    while True:
        logits = logits.to(torch.float32, copy=True)
        scores = processors(ids, logits)
        all_scores = None if all_scores is None else (*all_scores, scores)
        all_logits = None if all_logits is None else (*all_logits, logits)
        if config.do_sample:
            tokens = ends.padded(scores.softmax(-1).multinomial(1)[:, 0])
        else:
            tokens = ends.padded(scores.argmax(-1))
        ids = torch.cat([ids, tokens[:, None]], dim=1)
        ends.send(ids, tokens, all_scores)
        run_ahead -= 1
        early = step(tokens) if run_ahead >= 0 else None
        seen, is_over = ends.receive()
        if streamer is not None:
            streamer.put(seen)
        if is_over:
            return Decoded(ids, all_scores, all_logits)
        logits = step(tokens) if early is None else early


class _Ends:
    """Brings each token to the host, which keeps track of the rows that have ended."""

    def __init__(self, ids: Tensor, criteria: Any, config: Any) -> None:
        self._on_host = StoppingCriteriaList(c for c in criteria if type(c) in _RUN_ON_THE_HOST)
        self._others = StoppingCriteriaList(c for c in criteria if type(c) not in _RUN_ON_THE_HOST)
        pads = any(hasattr(each, "eos_token_id") for each in criteria)
        self._pad = int(config._pad_token_tensor) if pads else None
        self._ids, self._device = ids.cpu(), ids.device
        self._tokens, self._stopped = (
            torch.zeros(len(ids), dtype=dtype, device="cpu", pin_memory=ids.is_cuda)
            for dtype in (torch.long, torch.bool)
        )
        self._ended = torch.zeros_like(self._stopped)
        self._ended_on_device: Tensor | None = None
        self._arrival = torch.cuda.Event() if ids.is_cuda else None

    def padded(self, tokens: Tensor) -> Tensor:
        if self._pad is None or self._ended_on_device is None:
            return tokens
        return tokens.masked_fill(self._ended_on_device, self._pad)

    def send(self, ids: Tensor, tokens: Tensor, scores: Any) -> None:
        self._tokens.copy_(tokens, non_blocking=True)
        if self._others:
            self._stopped.copy_(self._others(ids, scores), non_blocking=True)
        if self._arrival is not None:
            self._arrival.record(torch.cuda.current_stream(self._device))

    def receive(self) -> tuple[Tensor, bool]:
        """The tokens that were sent, and whether all rows have ended."""
        if self._arrival is not None:
            self._arrival.synchronize()
        tokens = self._tokens.clone()
        self._ids = torch.cat([self._ids, tokens[:, None]], dim=1)
        ended = self._ended | self._stopped | self._on_host(self._ids, None)
        if ended.all():
            return tokens, True
        if not ended.equal(self._ended):
            self._ended, self._ended_on_device = ended, ended.to(self._device)
        return tokens, False
