"""The choice of the next token."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from graphpdl.ops.checks import INDICES, Checks
from graphpdl.ops.declaration import Arguments, KernelOp, noise
from graphpdl.ops.dispatch import specialised
from graphpdl.ops.layout import as_rows, rows_to_write
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.arithmetic import ceil_div, next_power_of_two
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.jit.program import Geometry

NO_TOKEN = -1

_GROUP = 8  # Logits in one 16-byte load.
_MOST_THREADS = 512  # With _CLUSTER, it fixes the order of top-p's sums, and so the draws.
_THREADS = 256  # Fewer warps repeat less of a draw's bookkeeping; more hide more latency.
_MOST_HELD = 4096  # Groups to a CTA: 64 KB, so that three CTAs still share an SM.
_THREADS_PER_SM = 1024  # Leaves each 64 registers.
_CLUSTER = 8  # CTAs to a row: the most that every Hopper card takes.
_COLDEST = 1e-30  # Keeps 1 / temperature within float32.
_STRIDE = 0x9E3779B97F4A7C15
_MIXES = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))  # A shift, then a factor.

_op = KernelOp()


@dataclass(frozen=True)
class Config:
    vocab: int
    ctas: int
    threads: int
    ctas_per_sm: int
    held: int
    """The groups that a thread loads at once and, for a draw, keeps in shared memory."""
    sums: int
    """A thread's partial sums for top-p: one for each thread of the widest CTA that it replaces."""
    aligned: bool
    """Whether rows can be read 16 bytes at a time."""
    random: bool
    top_k: bool
    top_p: bool
    wide_positions: bool
    mark_empty: bool = False

    @property
    def shared_bytes(self) -> int:
        return self.held * self.threads * _GROUP * 2 if self.random else 0


@_op.function
def sample(
    logits: torch.Tensor,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    *,
    seed: int | torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    pdl: bool = True,
    overlap_ratio: float | None = None,
) -> torch.Tensor:
    """An int64 id for each row of bf16 `logits` [..., vocab]. NaN counts as -inf.

    At temperature 0 it is the first of the largest. Otherwise it is drawn from what `top_k`, then
    `top_p`, leave of softmax(logits / temperature). The draw is a pure function of `seed`, the
    row's number and its entry in `positions`. Without a seed, torch's generator gives one.
    """
    return choose(logits, temperature, top_k, top_p, seed, positions, out, pdl, overlap_ratio)


def choose(
    logits: torch.Tensor,
    temperature: float,
    top_k: int,
    top_p: float,
    seed: int | torch.Tensor | None,
    positions: torch.Tensor | None,
    out: torch.Tensor | None,
    pdl: bool = True,
    overlap_ratio: float | None = None,
    mark_empty: bool = False,
) -> torch.Tensor:
    """`sample`. With `mark_empty`, a row with nothing above -inf gives NO_TOKEN and not 0."""
    check = Checks("sample")
    *shape, vocab = check.rows("logits", logits).shape
    if vocab == 0:
        raise check.error(f"logits has shape {list(logits.shape)}; expected at least one column")
    temperature = check.number("temperature", temperature)
    top_k = min(check.integer("top_k", top_k) or vocab, vocab)
    top_p = check.number("top_p", top_p, most=1)
    seed = _checked_seed(check, seed)
    if positions is not None:
        check.tensor("positions", positions, INDICES, shape)
    check.output(out, shape, [torch.int64])
    return _op.run(
        logits.device,
        out,
        check.scheduling(pdl, overlap_ratio),
        logits=logits,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        positions=positions,
        mark_empty=mark_empty,
    )


@_op.before_tracing
def _draw_seed(
    logits: torch.Tensor, temperature: float, seed: int | torch.Tensor | None, **_: object
) -> Arguments:
    return {"seed": _seed_tensor(seed, logits.device) if temperature else None}


@_op.result
def _result(logits: torch.Tensor, **_: object) -> torch.Tensor:
    return logits.new_empty(logits.shape[:-1], dtype=torch.int64)


@_op.portable
def _launch(
    out: torch.Tensor,
    scheduling: Scheduling,
    gpu: Gpu,
    logits: torch.Tensor,
    temperature: float,
    top_k: int,
    top_p: float,
    seed: int | torch.Tensor | None,
    positions: torch.Tensor | None,
    mark_empty: bool,
) -> None:
    vocab = logits.shape[-1]
    if temperature == 0:
        top_k, top_p, seed, positions = vocab, 1.0, 0, None
    seed = _seed_tensor(None, logits.device) if seed is None else seed
    seed_tensor, seed_value = (seed, 0) if isinstance(seed, torch.Tensor) else (None, seed)
    positions = None if positions is None else positions.reshape(-1)
    wide_positions = positions is not None and positions.dtype == torch.int64
    config = configure(vocab, temperature > 0, top_k < vocab, top_p < 1, wide_positions)
    config = replace(config if gpu.is_hopper else _in_one_cta(config), mark_empty=mark_empty)
    rows = as_rows(logits, config.aligned)
    grid, block = (len(rows) * config.ctas, 1, 1), (config.threads, 1, 1)
    cluster = (config.ctas, 1, 1) if config.ctas > 1 else None
    geometry = Geometry(grid, block, config.shared_bytes, cluster)
    with rows_to_write(out[..., None], False, [rows, seed_tensor, positions]) as ids:
        specialised("sample", "sample/sample.cuh", config).launch(
            logits.device,
            geometry,
            {
                "x": rows,
                "x_stride": rows.stride(0),
                "inverse_temperature": _inverse(temperature),
                "top_k": top_k,
                "top_p": top_p,
                "seed_tensor": seed_tensor,
                "seed": seed_value,
                "positions": positions,
                "position_stride": 0 if positions is None else positions.stride(0),
                "ids": ids,
                "id_stride": ids.stride(0),
                "trigger_phase": scheduling.trigger_phase,
            },
            scheduling.pdl,
        )


@_op.reference
def _marked_reference(logits: torch.Tensor, mark_empty: bool, **settings: Any) -> torch.Tensor:
    chosen = reference(logits, **settings)
    return chosen.where((logits > -math.inf).any(dim=-1), NO_TOKEN) if mark_empty else chosen


def reference(
    logits: torch.Tensor,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int | torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
) -> torch.Tensor:
    """The largest of logit / temperature + Gumbel noise is a draw from their softmax."""
    vocab = logits.shape[-1]
    values = logits.detach().reshape(-1, vocab).float().nan_to_num(-math.inf, math.inf, -math.inf)
    if temperature == 0:
        return values.argmax(dim=-1).reshape(logits.shape[:-1])
    top = values.amax(dim=-1, keepdim=True)
    scaled = torch.where(values == top, 0, (values - top) * _inverse(temperature))
    kept = values > -math.inf
    if 0 < top_k < vocab:
        kept &= values >= values.topk(top_k).values[:, -1:]
    if top_p < 1:
        ranked, order = values.sort(descending=True)
        mass = (scaled.exp() * kept).gather(-1, order).double().cumsum(dim=-1)
        kept &= values >= ranked.gather(-1, (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True))
    scores = scaled + _gumbel(values.shape, _seed_tensor(seed, logits.device), positions)
    return scores.masked_fill(~kept, -math.inf).argmax(dim=-1).reshape(logits.shape[:-1])


def seed_from_row(seed: int, first: int) -> int:
    """The int64 with which row i draws as row `first + i` does with `seed`.

    Row i's noise comes from hash(seed, 0) + i * _STRIDE, and each step of the hash can be undone.
    """
    start = _hash(torch.tensor(_signed(seed), device="cpu"), 0)
    word = (int(start) + first * _STRIDE) % 2**64
    for shift, factor in reversed(_MIXES):
        word = word * pow(factor, -1, 2**64) % 2**64
        word ^= word >> shift ^ word >> 2 * shift
    return _signed((word - _STRIDE) % 2**64)


def configure(vocab: int, random: bool, top_k: bool, top_p: bool, wide_positions: bool) -> Config:
    """The number of rows plays no part, so one kernel serves them all."""
    widest = min(_MOST_THREADS, 32 * ceil_div(vocab, _GROUP * _CLUSTER * 32))
    threads = _THREADS if widest == _MOST_THREADS else widest
    return Config(
        vocab=vocab,
        ctas=_CLUSTER,
        threads=threads,
        ctas_per_sm=min(4, _THREADS_PER_SM // threads),
        held=min(ceil_div(vocab, _GROUP * _CLUSTER * threads), _MOST_HELD // threads, 32),
        sums=widest // threads,
        aligned=vocab % _GROUP == 0,
        random=random,
        top_k=top_k,
        top_p=top_p,
        wide_positions=wide_positions,
    )


def _in_one_cta(config: Config) -> Config:
    """For cards without clusters. Top-p's sums keep their order, so the draws are the same."""
    partial_sums = config.ctas * config.threads * config.sums
    sums = next_power_of_two(ceil_div(partial_sums, _THREADS_PER_SM))
    threads = partial_sums // sums
    return replace(
        config,
        ctas=1,
        threads=threads,
        ctas_per_sm=_THREADS_PER_SM // threads,
        held=min(ceil_div(config.vocab, _GROUP * threads), _MOST_HELD // threads),
        sums=sums,
    )


def _checked_seed(check: Checks, seed: object) -> int | torch.Tensor | None:
    if seed is None:
        return None
    if not isinstance(seed, torch.Tensor):
        return check.integer("seed", seed, least=-(2**63), most=2**64 - 1)
    if check.tensor("seed", seed, [torch.int64]).numel() != 1:
        raise check.error(f"seed has shape {list(seed.shape)}; expected one element")
    return seed


def _seed_tensor(seed: int | torch.Tensor | None, device: torch.device) -> torch.Tensor:
    if seed is None:
        return torch.randint(2**63 - 1, (), device=device)
    if isinstance(seed, torch.Tensor):
        return seed
    return torch.full((), _signed(seed), dtype=torch.int64, device=device)


def _inverse(temperature: float) -> float:
    return 1 / max(temperature, _COLDEST)


def _gumbel(shape: torch.Size, seed: torch.Tensor, positions: torch.Tensor | None) -> torch.Tensor:
    """The kernel's noise: a hash of seed, row, position and column."""
    rows, columns = (torch.arange(size, device=seed.device) for size in shape)
    streams = _hash(_hash(seed.reshape(1), 0), rows)
    streams = _hash(streams, 0 if positions is None else positions.reshape(-1).long())
    bits = _shifted(_hash(streams[:, None], columns), 32)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp_max(1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def _hash(state: torch.Tensor, counter: torch.Tensor | int) -> torch.Tensor:
    """Output number `counter` of SplitMix64, in int64 arithmetic that wraps around."""
    word = state + (counter + 1) * _signed(_STRIDE)
    for shift, factor in _MIXES:
        word = (word ^ _shifted(word, shift)) * _signed(factor)
    return word


def _shifted(word: torch.Tensor, bits: int) -> torch.Tensor:
    """A shift to the right that brings in zeros."""
    return (word >> bits) & ((1 << (64 - bits)) - 1)


def _signed(word: int) -> int:
    return word - 2**64 if word >= 2**63 else word


@_op.examples
def _examples() -> Iterator[Arguments]:
    yield {"logits": noise(2, 4096)}
    yield {"logits": noise(2, 7), "temperature": 1.0, "seed": 0, "positions": torch.arange(2)}
    seed = torch.tensor(5)
    yield {"logits": noise(2, 5003), "temperature": 1.0, "top_k": 5, "top_p": 0.9, "seed": seed}
    # Top-k's second pass, and several rounds of top-p.
    yield {"logits": noise(2, 32768), "temperature": 9.0, "top_k": 20000, "top_p": 0.1, "seed": 1}
