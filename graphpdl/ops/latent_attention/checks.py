"""The checks of `latent_attention`'s tensors."""

import torch

from graphpdl.ops.attention.call import VECTOR_BYTES, byte_strides
from graphpdl.ops.checks import Checks
from graphpdl.ops.layout import last_offset

_MULTIPLE = 16
_LARGEST_RANK, _LARGEST_ROPE, _LARGEST_HEAD = 512, 64, 256


def _why_no_latent(size: int, rank: int) -> str | None:
    """For a cache of `size` columns, and a `kv_up` of `rank`."""
    if not _fits(rank, _LARGEST_RANK):
        return f"kv_up has {rank} columns, the latent's; expected {_sizes(_LARGEST_RANK)}"
    if not _fits(size - rank, _LARGEST_ROPE):
        return (
            f"kv_cache has {size} columns and kv_up {rank}, which leaves {size - rank} for the "
            f"RoPE key; expected {_sizes(_LARGEST_ROPE)}"
        )
    return None


def check_cache(check: Checks, cache: torch.Tensor) -> None:
    if check.tensor("kv_cache", cache).dim() != 3 or cache.numel() == 0:
        raise check.error(
            f"kv_cache has shape {list(cache.shape)}; expected "
            "[blocks, block size, latent + RoPE key], none of them 0"
        )
    steps = *byte_strides(cache)[:2], cache.storage_offset() * cache.itemsize
    if cache.stride(2) != 1 or any(step % VECTOR_BYTES for step in steps):
        raise check.error(
            f"kv_cache has strides {list(cache.stride())} at offset {cache.storage_offset()}, and "
            "is used in place; expected each token's values contiguous and aligned to 16 bytes"
        )
    if last_offset(cache) * cache.itemsize >= VECTOR_BYTES << 32:
        raise check.error(f"kv_cache of shape {list(cache.shape)} spans 64 GiB or more; split it")
    check.writable("kv_cache", cache)


def value_size(check: Checks, q: torch.Tensor, kv_up: object, size: int, heads: int) -> int:
    """Of a head's result, once `q` and `kv_up` are seen to fit a cache of `size` columns."""
    shape = list(check.weight("kv_up", kv_up).shape)
    if len(shape) != 2:
        raise check.error(f"kv_up has shape {shape}; expected [heads × (key + value), latent]")
    if problem := _why_no_latent(size, shape[1]):
        raise check.error(problem)
    if q.dim() != 2:
        raise check.error(f"q has shape {list(q.shape)}; expected [rows, columns]")
    rope = size - shape[1]
    nope = q.shape[1] // heads - rope
    if q.shape[1] % heads or not _fits(nope, _LARGEST_HEAD):
        raise check.error(
            f"q has {q.shape[1]} columns; expected {heads} heads × (key + {rope}), with key "
            f"{_sizes(_LARGEST_HEAD)}"
        )
    value = shape[0] // heads - nope
    if shape[0] % heads or not _fits(value, _LARGEST_HEAD):
        raise check.error(
            f"kv_up has {shape[0]} rows; expected {heads} heads × ({nope} + value), with value "
            f"{_sizes(_LARGEST_HEAD)}"
        )
    return value


def _fits(size: int, largest: int) -> bool:
    return 0 < size <= largest and size % _MULTIPLE == 0


def _sizes(largest: int) -> str:
    return f"a multiple of {_MULTIPLE} from {_MULTIPLE} to {largest}"
