# The block `attention` as Qwen3.5 has it: an output gate, QK norm, gains stored less 1, and RoPE on
# the share `rotary` of each head.
version: 1
weights:
  q_gain: {shape: [head_size], dtype: bf16, from: model.layers.$i.self_attn.q_norm.weight}
  k_gain: {shape: [head_size], dtype: bf16, from: model.layers.$i.self_attn.k_norm.weight}
steps:
  - use: attention
    gated: true
    qkv_rows: 2 * q + 2 * kv
    qkv_shard: [heads * (2 * head_size), kv_heads * head_size, kv_heads * head_size]
    gain_offset: 1
    q_norm: q_gain
    k_norm: k_gain
    norm_offset: 1
    eps: epsilon
    rope_columns: head_size * rotary
