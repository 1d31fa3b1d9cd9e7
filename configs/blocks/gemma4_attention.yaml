# h = Gemma 4's attention over x, which norms each head of q, k and v.
version: 1
takes:
  head_size: head_size
  kv_heads: kv_heads
  k_equals_v: false           # whether one projection gives both
  window: null
  blocks: blocks
  block_tables: block_tables
  rope_theta: theta
  rope_from: required
weights:
  q_gain: {shape: [$head_size], dtype: bf16, from: model.layers.$i.self_attn.q_norm.weight}
  k_gain: {shape: [$head_size], dtype: bf16, from: model.layers.$i.self_attn.k_norm.weight}
steps:
  - match: $k_equals_v
    false:
      use: qkv
      rows: (heads + 2 * $kv_heads) * $head_size
      shard: [heads, $kv_heads, $kv_heads]
      from:
        - model.layers.$i.self_attn.q_proj.weight
        - model.layers.$i.self_attn.k_proj.weight
        - model.layers.$i.self_attn.v_proj.weight
    true:
      use: qkv
      rows: (heads + $kv_heads) * $head_size
      shard: [heads, $kv_heads]
      from: [model.layers.$i.self_attn.q_proj.weight, model.layers.$i.self_attn.k_proj.weight]
  - {use: attention, project: false, head_size: $head_size, kv_heads: $kv_heads, window: $window,
     blocks: $blocks, block_tables: $block_tables, rope_theta: $rope_theta, rope_from: $rope_from,
     q_norm: q_gain, k_norm: k_gain, v_norm: true, eps: epsilon, k_equals_v: $k_equals_v, scale: 1,
     residual: null, out: h}
