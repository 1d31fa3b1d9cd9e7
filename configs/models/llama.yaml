# Llama 2 and 3, SmolLM2 and their kin. Without a checkpoint it has Llama-3.2-1B's sizes.
version: 1
name: llama
extends: decoder
dims: {layers: 16, hidden: 2048, width: 8192, vocab: 128256, heads: 32, kv_heads: 8, head_size: 64}
params: {tied: true, epsilon: 1e-5, theta: 500000, factor: 32, low: 1, high: 4, original: 8192}
config:
  head_size: head_dim
  factor: {from: rope_parameters.factor, else: 1}   # 1 leaves RoPE unscaled
  low: {from: rope_parameters.low_freq_factor, else: 1}
  high: {from: rope_parameters.high_freq_factor, else: 4}
  original: [rope_parameters.original_max_position_embeddings, max_position_embeddings]
supports:
  model_type: llama
  hidden_act: [silu, swish]
  attention_bias: false
  mlp_bias: false
  sliding_window: null
  layer_types: full_attention
split: {width: evenly}
steps:
  - use: embed
  - repeat: layers
    steps:
      - {use: attention, rope_factor: factor, rope_low_freq_factor: low,
         rope_high_freq_factor: high, rope_original_context: original}
      - use: mlp
  - use: lm_head
