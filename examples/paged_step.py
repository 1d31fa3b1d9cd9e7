"""A decode step as a serving engine has it: a paged cache, block tables and a changing batch."""

import torch
from torch.nn.functional import scaled_dot_product_attention

import graphpdl as gp

HEADS, HEAD_SIZE, BLOCK_SIZE, BLOCKS, MOST_BLOCKS = 4, 64, 4, 16, 3
HIDDEN = HEADS * HEAD_SIZE
SCRATCH_BLOCK = 0  # No sequence owns it, so padding rows may write there.

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
gp.set_pdl(True)

gain = gp.Weight(torch.ones(HIDDEN, dtype=torch.bfloat16, device=device))
qkv_weight = gp.Weight.quantize(torch.randn(3 * HIDDEN, HIDDEN, device=device) / HIDDEN**0.5)
out_weight = gp.Weight.quantize(torch.randn(HIDDEN, HIDDEN, device=device) / HIDDEN**0.5)


def decode(x, positions, tables, cache):
    qkv = gp.ops.linear(x, qkv_weight, norm=gain).unflatten(1, (3, HEADS, HEAD_SIZE))
    blocks = tables.gather(1, positions[:, None] // BLOCK_SIZE)[:, 0]
    cache[blocks, positions % BLOCK_SIZE] = qkv[:, 1:]

    keys, values = cache[tables].flatten(1, 2).permute(2, 0, 3, 1, 4).float()
    visible = torch.arange(keys.shape[2], device=x.device) <= positions[:, None, None, None]
    mixed = scaled_dot_product_attention(qkv[:, 0, :, None].float(), keys, values, visible)
    return gp.ops.linear(mixed.flatten(1).to(x.dtype), out_weight, residual=x)


step = gp.wrap(
    decode,
    buckets=[2, 4],
    static=["cache"],
    pad={"tables": SCRATCH_BLOCK},
    pad_to={"tables": {1: MOST_BLOCKS}},
)

cache = torch.zeros(BLOCKS, BLOCK_SIZE, 2, HEADS, HEAD_SIZE, dtype=torch.bfloat16, device=device)
eager_cache = cache.clone()
owned = torch.arange(1, 1 + 4 * MOST_BLOCKS, device=device).view(4, MOST_BLOCKS)

# Sequences finish one by one, and their tables grow as they cross into a new block.
for position, batch in enumerate([4, 4, 4, 3, 3, 3, 2, 2, 1, 1]):
    x = torch.randn(batch, HIDDEN, dtype=torch.bfloat16, device=device)
    positions = torch.full((batch,), position, device=device)
    tables = owned[:batch, : position // BLOCK_SIZE + 1]
    y = step(x, positions, tables, cache)
    torch.testing.assert_close(y, decode(x, positions, tables, eager_cache), atol=0.05, rtol=0.02)

torch.testing.assert_close(cache[1:], eager_cache[1:])
print("ten steps in two buckets agree with the bare function")
if device == "cuda":
    for edge in step.graph(x, positions, tables, cache).edges:
        print(f"{edge.source} -> {edge.target}: {edge.kind}, since {edge.reason}")
