"""The checks of what `Decoder` is given."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import torch

from graphpdl.errors import ArgumentError
from graphpdl.models.sampling import Sampling
from graphpdl.ops.checks import Checks


def cache_dims(max_batch: object, max_context: object) -> dict[str, Any]:
    check = Checks("Decoder")
    rows = check.integer("max_batch", max_batch, least=1)
    return {
        "tokens": [*(1 << power for power in range(rows.bit_length())), rows],
        "context": check.integer("max_context", max_context, least=1),
    }


def sampling(check: Checks, temperature: object, top_k: object, top_p: object) -> Sampling:
    given = Sampling(
        check.number("temperature", temperature),
        check.integer("top_k", top_k),
        check.number("top_p", top_p, most=1),
    )
    return given if given.temperature else Sampling()


def seed(check: Checks, given: object, sampling: Sampling) -> int:
    if given is None:
        return int(torch.randint(2**62, (), device="cpu")) if sampling.temperature else 0
    return check.integer("seed", given, least=-(2**63), most=2**64 - 1) % 2**63


def prompts(given: object, new_tokens: int, vocab: int, context: int) -> list[list[int]]:
    listed = enumerate(_listed("prompts", given, "a list of prompts, such as [[1, 2, 3]]"))
    return [prompt(f"prompts[{i}]", ids, new_tokens, vocab, context) for i, ids in listed]


def prompt(name: str, given: object, new_tokens: int, vocab: int, context: int) -> list[int]:
    ids = token_ids(name, given)
    if not ids:
        raise ArgumentError(f"{name} is empty; expected at least one token")
    if max(ids) >= vocab:
        raise ArgumentError(f"{name} has the id {max(ids)}; expected ids from 0 to {vocab - 1}")
    if (needed := len(ids) + new_tokens) > context:
        more = f" and max_new_tokens is {new_tokens}" if new_tokens else ""
        raise ArgumentError(
            f"{name} has {len(ids)} tokens{more}, but the cache holds {context}; "
            f"ask for fewer, or raise max_context to {needed}"
        )
    return ids


def token_ids(name: str, value: object) -> list[int]:
    ids = _listed(name, value, "a list of token ids")
    if {*map(type, ids)} == {int} and min(ids) >= 0:  # A tenth of the time, for a long prompt.
        return ids
    for token in ids:
        if not isinstance(token, int | Integral) or isinstance(token, bool) or token < 0:
            raise ArgumentError(f"{name} has {token!r:.80}; expected whole numbers from 0 up")
    return list(map(int, ids))


def _listed(name: str, value: object, expected: str) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise ArgumentError(f"{name} is {value!r:.80}; expected {expected}")
    return list(value)
