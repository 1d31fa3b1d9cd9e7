# Qwen3, which norms each head of q and k. Without a checkpoint it has Qwen3-0.6B's sizes.
version: 1
name: qwen3
extends: decoder
dims: {layers: 28, hidden: 1024, width: 3072, vocab: 151936, heads: 16, kv_heads: 8, head_size: 128}
params: {tied: true, epsilon: 1e-6, theta: 1000000}
config: {head_size: head_dim}
supports:
  model_type: qwen3
  hidden_act: [silu, swish]
  attention_bias: false
  use_sliding_window: false
  layer_types: full_attention
split: {width: evenly}
steps:
  - use: embed
  - repeat: layers
    weights:
      q_gain: {shape: [head_size], dtype: bf16, from: model.layers.$i.self_attn.q_norm.weight}
      k_gain: {shape: [head_size], dtype: bf16, from: model.layers.$i.self_attn.k_norm.weight}
    steps:
      - {use: attention, q_norm: q_gain, k_norm: k_gain, eps: epsilon}
      - use: mlp
  - use: lm_head
