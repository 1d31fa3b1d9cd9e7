"""The checks of `attention`'s tensors."""

import torch

from graphpdl.ops.attention.call import (
    CACHE_FORMATS,
    MOST_CONTEXT,
    VECTOR_BYTES,
    WARP_COLUMNS,
    Columns,
    byte_strides,
)
from graphpdl.ops.checks import BF16, FLOAT32, INDICES, Checks
from graphpdl.ops.layout import last_offset
from graphpdl.ops.overlap import overlap
from graphpdl.ops.sequences import count_sequences


def why_no_head_size(size: int) -> str | None:
    if size % 16 or (size > WARP_COLUMNS and size != 2 * WARP_COLUMNS):
        return (
            f"the caches have head size {size}; expected a multiple of 16 up to {WARP_COLUMNS}, "
            f"or {2 * WARP_COLUMNS}"
        )
    return None


def rope_columns(check: Checks, columns: object, size: int) -> int:
    step = 2 * _pairs_of_a_lane(size)
    if (count := check.integer("rope_columns", columns)) not in range(step, size + 1, step):
        raise check.error(
            f"rope_columns is {count}; expected a multiple of {step} up to the head size, {size}"
        )
    return count


def _pairs_of_a_lane(size: int) -> int:
    """At most. They all turn, or none does."""
    return 8 if size <= WARP_COLUMNS else 16


def check_caches(
    check: Checks, k_cache: torch.Tensor, v_cache: torch.Tensor, written: bool
) -> None:
    if check.tensor("k_cache", k_cache, list(CACHE_FORMATS)).dim() != 4 or k_cache.numel() == 0:
        raise check.error(
            f"k_cache has shape {list(k_cache.shape)}; expected "
            "[blocks, block size, kv heads, head size], none of them 0"
        )
    check.tensor("v_cache", v_cache, [k_cache.dtype], k_cache.shape)
    if problem := why_no_head_size(k_cache.shape[3]):
        raise check.error(problem)
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        steps, offset = byte_strides(cache), cache.storage_offset() * cache.itemsize
        aligned = not any(n % VECTOR_BYTES for n in (*steps, offset))
        if not (cache.stride(3) == 1 and aligned and steps == byte_strides(k_cache)):
            raise check.error(
                f"{name} has strides {list(cache.stride())} at offset {cache.storage_offset()}, "
                "and is used in place; expected both caches laid out alike, with each head's "
                "values contiguous and aligned to 16 bytes"
            )
    if last_offset(k_cache) * k_cache.itemsize >= VECTOR_BYTES << 32:
        raise check.error(f"k_cache of shape {list(k_cache.shape)} spans 64 GiB or more; split it")
    if not written:
        return
    check.writable("k_cache", k_cache)
    if overlap(k_cache, v_cache):
        raise check.error(
            "k_cache and v_cache share memory, so values would be written over keys; pass two "
            "tensors, or views of one that have no element in common"
        )


def query_heads(check: Checks, qkv: torch.Tensor, k_cache: torch.Tensor, columns: Columns) -> int:
    if qkv.dim() != 2:
        raise check.error(f"qkv has shape {list(qkv.shape)}; expected [rows, columns]")
    _, _, kv_heads, size = k_cache.shape
    heads = columns.heads(qkv, k_cache)
    width = (columns.per_head * heads + columns.per_kv_head * kv_heads) * size
    if heads <= 0 or width != qkv.shape[1] or heads % kv_heads:
        queries = "2 × heads" if columns.gated else "heads"
        cached = kv_heads if columns.k_equals_v else f"2 × {kv_heads}"
        expected = (
            f"({queries} + {cached})" if columns.write_cache else f"only the queries, {queries}"
        )
        raise check.error(
            f"qkv has {qkv.shape[1]} columns; expected {expected} × {size}, with "
            f"heads a multiple of the caches' {kv_heads} kv heads"
        )
    return heads


def check_tables(
    check: Checks, tables: torch.Tensor, starts: torch.Tensor | None, rows: int, page: int
) -> None:
    count, owner = rows, "position"
    if starts is not None:
        count, owner = count_sequences(check, starts), "sequence of query_starts"
    check.tensor("block_tables", tables, INDICES)
    if tables.dim() != 2 or len(tables) != count or tables.shape[1] == 0:
        raise check.error(
            f"block_tables has shape {list(tables.shape)}; expected [{count}, blocks of a "
            f"sequence], with one row for each {owner}"
        )
    if (context := tables.shape[1] * page) > MOST_CONTEXT:
        raise check.error(f"block_tables covers {context} tokens; expected {MOST_CONTEXT} at most")


def check_angles(check: Checks, cos: object, sin: object, rows: int, size: int) -> None:
    if cos is None or sin is None:
        raise check.error("only one of rope_cos and rope_sin is given; pass both")
    cos = check.tensor("rope_cos", cos, [*FLOAT32, *BF16])
    step = _pairs_of_a_lane(size)
    if cos.dim() != 2 or len(cos) != rows or cos.shape[1] not in range(step, size // 2 + 1, step):
        raise check.error(
            f"rope_cos has shape {list(cos.shape)}; expected [{rows}, {size // 2}], with one value "
            f"for each pair of a head, or for partial RoPE a smaller multiple of {step}"
        )
    check.tensor("rope_sin", sin, [cos.dtype], cos.shape)


def refuse_without_keys(check: Checks, **given: bool) -> None:
    for name in filter(given.get, given):
        raise check.error(f"{name} is given, but with write_cache=False there is no key; omit it")


def refuse_with_starts(check: Checks, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise check.error(
                f"{name} does not work with query_starts; omit query_starts, and give "
                "block_tables a row for each row of qkv"
            )


def check_scale(check: Checks, name: str, scale: object, k_cache: torch.Tensor) -> None:
    if k_cache.dtype == torch.bfloat16:
        raise check.error(f"{name} is given, but the caches are bfloat16; scales are for FP8 ones")
    values, kv_heads = check.weight(name, scale, FLOAT32), k_cache.shape[2]
    if values.numel() not in (1, kv_heads):
        raise check.error(
            f"{name} has shape {list(values.shape)}; expected one value, or one for each of "
            f"the {kv_heads} kv heads"
        )
