# Declares `qkv_bias`, for the block `attention`.
version: 1
weights:
  qkv_bias:
    shape: [q + 2 * kv]
    dtype: bf16
    from:
      - model.layers.$i.self_attn.q_proj.bias
      - model.layers.$i.self_attn.k_proj.bias
      - model.layers.$i.self_attn.v_proj.bias
    shard: {rows: [heads, kv_heads, kv_heads]}
steps: []
