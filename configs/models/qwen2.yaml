# Qwen2 and Qwen2.5, whose q, k and v have biases. Without a checkpoint it has Qwen2.5-0.5B's sizes.
version: 1
name: qwen2
extends: decoder
dims: {layers: 24, hidden: 896, width: 4864, vocab: 151936, heads: 14, kv_heads: 2, head_size: 64}
params: {tied: true, epsilon: 1e-6, theta: 1000000}
supports:
  model_type: qwen2
  hidden_act: [silu, swish]
  use_sliding_window: false
  layer_types: full_attention
split: {width: evenly}
steps:
  - use: embed
  - repeat: layers
    weights:
      qkv_bias:
        shape: [q + 2 * kv]
        dtype: bf16
        from:
          - model.layers.$i.self_attn.q_proj.bias
          - model.layers.$i.self_attn.k_proj.bias
          - model.layers.$i.self_attn.v_proj.bias
        shard: {rows: [heads, kv_heads, kv_heads]}
    steps:
      - {use: attention, qkv_bias: qkv_bias}
      - use: mlp
  - use: lm_head
