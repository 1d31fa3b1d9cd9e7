"""The calls that endurance.py repeats: small seeded models, and the bits that each must give.

A call's result must not depend on the calls before it, though they all share a KV cache. So each
sequence has some blocks of history, which nothing writes, and then one scratch block, in which its
rows sit from the first slot on. A row reads only history and what its own call wrote. All calls
share the scratch blocks, so a read that comes too early finds another call's keys.
"""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch

import graphpdl as gp

MOST_ROWS = 16
_TABLE = 8
_HISTORY_BLOCKS = 32
_VOCAB = 1024
_SIZES = {
    "layers": 2,
    "hidden": 512,
    "vocab": _VOCAB,
    "heads": 8,
    "kv_heads": 2,
    "head_size": 64,
    "block_size": MOST_ROWS,
    "context": _TABLE * MOST_ROWS,
    "blocks": _HISTORY_BLOCKS + MOST_ROWS,
}
# Each with its sizes and its share of the calls. Past 8 rows the experts take the grouped GEMM.
_MODELS = {
    "llama": ({"width": 1536}, 2),
    "qwen3_moe": ({"width": 256, "experts": 8, "top_k": 4}, 1),
}


@dataclass(frozen=True)
class Case:
    pipe: gp.Pipeline
    inputs: dict[str, torch.Tensor]
    expected: torch.Tensor


def make_cases(device: torch.device, buckets: Sequence[int], each: int, seed: int) -> list[Case]:
    """At least `each` different calls for every bucket of every model, whose graphs then exist."""
    chance, cases = random.Random(seed), []
    torch.manual_seed(seed)
    for name, (sizes, share) in _MODELS.items():
        dims = _SIZES | sizes | {"tokens": list(buckets)}
        pipe = gp.load(name, dims, device=device, seed=seed, precision="fp8")
        for cache in pipe.state.values():
            cache.normal_()
        for below, bucket in itertools.pairwise([0, *buckets]):
            if device.type == "cuda":
                _require_edges_to_follow_the_flag(pipe, bucket)
            for _ in range(each * share):
                inputs = _inputs(chance.randint(below + 1, bucket), chance, device)
                with gp.pdl(False):
                    cases.append(Case(pipe, inputs, pipe(**inputs)["logits"]))
    if not all(case.expected.isfinite().all() and case.expected.any() for case in cases):
        raise SystemExit("FAILED: some logits are not finite or all zero, and so prove nothing")
    return cases


class Judge:
    """Counts rows with a wrong bit on their own device, so that the host never waits for it."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self._found = torch.cat([case.expected for case in cases])
        self._wanted = torch.empty_like(self._found)
        self.wrong_rows = self._found.new_zeros((), dtype=torch.int64)

    def compare(self, cases: Sequence[Case], results: list[torch.Tensor]) -> None:
        """Takes each case at most once. Few launches serve them all, to keep the replays close."""
        rows = sum(map(len, results))
        found = torch.cat(results, out=self._found[:rows])
        wanted = torch.cat([case.expected for case in cases], out=self._wanted[:rows])
        self.wrong_rows += (found.view(torch.int16) != wanted.view(torch.int16)).any(1).sum()


def _inputs(rows: int, chance: random.Random, device: torch.device) -> dict[str, torch.Tensor]:
    scratch = chance.sample(range(_HISTORY_BLOCKS, _HISTORY_BLOCKS + MOST_ROWS), rows)
    positions: list[int] = []
    tables: list[list[int]] = []
    while len(positions) < rows:
        length, depth = chance.randint(1, rows - len(positions)), chance.randrange(_TABLE)
        table = chance.sample(range(_HISTORY_BLOCKS), _TABLE)
        table[depth] = scratch.pop()
        positions += range(depth * MOST_ROWS, depth * MOST_ROWS + length)
        tables += [table] * length
    ids = chance.choices(range(_VOCAB), k=rows)
    lists = {"ids": ids, "positions": positions, "block_tables": tables}
    return {name: torch.tensor(values, device=device) for name, values in lists.items()}


def _require_edges_to_follow_the_flag(pipe: gp.Pipeline, bucket: int) -> None:
    for flag, kind in [(True, "programmatic"), (False, "plain")]:
        with gp.pdl(flag):
            kinds = {edge.kind for edge in pipe.graph(tokens=bucket).edges}
        if kinds != {kind}:
            raise SystemExit(
                f"FAILED: with the flag at {flag}, {pipe.name} at {bucket} rows has edges that are "
                f"{' and '.join(sorted(kinds))}; expected only {kind} ones, as on a Hopper GPU"
            )
