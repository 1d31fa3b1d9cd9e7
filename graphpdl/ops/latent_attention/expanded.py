"""The launches of the expanded form, for prompts: keys and values are made for `attention`.

Only the GPU knows the lengths, so there is room for every token that the tables can reach. That is
kept small by making a few heads at a time, in *passes*.
"""

from dataclasses import dataclass, replace

import torch

from graphpdl.ops.attention import prefill
from graphpdl.ops.dispatch import specialised
from graphpdl.ops.latent_attention import heuristics
from graphpdl.ops.latent_attention.call import ROW_THREADS, Call, Shape, as_attention
from graphpdl.ops.latent_attention.write import Prompts
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.arithmetic import ceil_div
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.jit.program import Argument, Geometry

_HEADERS = "latent_attention/expanded"
_THREADS, _SHARED_BYTES = 256, 97 << 10
_PAGE = 64  # Of the expanded heads, unless their pages are the cache's.
_LARGEST_KEY = 256  # At which `attention` has its full speed.


@dataclass(frozen=True)
class Config(Shape):
    """The kernel's constants; latent_attention/expanded/expand.cuh explains them."""

    pass_heads: int
    target_page: int
    least_ctas: int
    shared_bytes: int = _SHARED_BYTES


def prompts_of(call: Call) -> Prompts | None:
    """Room for what `write_cache` finds, or None if every row takes the absorbed form."""
    rows, (sequences, length) = len(call.q), call.block_tables.shape
    is_possible = call.value <= call.nope + call.rope <= _LARGEST_KEY
    if not is_possible or not heuristics.may_have_prompts(rows, sequences):
        return None
    mirrors = len(call.kv_cache) < sequences * length
    if not heuristics.repays(call.heads // _room_of(call, mirrors)[2], rows):
        return None
    length = length if mirrors else ceil_div(call.context, _PAGE)
    shapes = [rows], [sequences], [sequences, length]
    positions, lengths, tables = (call.q.new_empty(each, dtype=torch.int32) for each in shapes)
    return Prompts(call.q.new_empty(call.q.shape), positions, lengths, tables, mirrors)


def launch(call: Call, y: torch.Tensor, prompts: Prompts, scheduling: Scheduling, gpu: Gpu) -> None:
    key = call.rope + call.nope
    pages, page, count = _room_of(call, prompts.mirrors)
    # `attention` takes keys and values of one size, so these values begin among the keys.
    heads = y.new_empty(pages, page, count, key + call.value)
    keys, values = heads[..., :key], heads[..., -key:]
    wide = torch.empty_like(prompts.queries)
    over_prompts = replace(call, positions=prompts.positions, block_tables=prompts.tables)

    ctas = 2 if gpu.is_hopper else 1
    config = Config(**call.sizes, pass_heads=count, target_page=page, least_ctas=ctas)
    expand = specialised("latent_expand", f"{_HEADERS}/expand.cuh", config)
    geometry = Geometry((ctas * gpu.sm_count, 1, 1), (_THREADS, 1, 1), _SHARED_BYTES)
    arguments: dict[str, Argument] = {
        **call.page_arguments("latents"),
        "kv_up": call.kv_up,
        "lengths": prompts.lengths,
        "sequences": len(prompts.tables),
        "expanded_tables": prompts.tables,
        "expanded_table_length": prompts.tables.shape[1],
        "heads": heads,
        "triggers": scheduling.triggers,
    }
    pass_bytes = call.kv_up.nbytes * count // call.heads * config.early
    for first in range(0, call.heads, count):
        own = arguments | {"first_head": first}
        expand.launch(y.device, geometry, own, scheduling.pdl, pass_bytes)
        columns = slice(first * key, (first + count) * key)
        queries = prompts.queries[:, columns]
        attention = as_attention(over_prompts, queries, keys, values, write_cache=False)
        prefill.launch(attention, wide[:, columns], scheduling, gpu)

    specialised("latent_gather", f"{_HEADERS}/gather.cuh", Shape(**call.sizes)).launch(
        y.device,
        Geometry((len(y), 1, 1), (ROW_THREADS, 1, 1)),
        {
            "wide": wide,
            "prompt_positions": prompts.positions,
            "y": y,
            "y_stride": y.stride(0),
            "triggers": scheduling.triggers,
        },
        scheduling.pdl,
    )


def _room_of(call: Call, mirrors: bool) -> tuple[int, int, int]:
    """The pages, the page size and the heads of a pass."""
    own_pages = len(call.block_tables) * ceil_div(call.context, _PAGE)
    pages, page = call.kv_cache.shape[:2] if mirrors else (own_pages, _PAGE)
    head_bytes = (call.rope + call.nope + call.value) * call.q.itemsize
    count = heuristics.heads_of_a_pass(call.heads, head_bytes, len(call.q), pages * page)
    return pages, page, count
