# Llama 2 and 3, SmolLM2 and their kin. Without a checkpoint it has Llama-3.2-1B's sizes.
version: 1
name: llama
extends: decoder
dims: {layers: 16, hidden: 2048, width: 8192, vocab: 128256, heads: 32, kv_heads: 8, head_size: 64}
# With a config, its own RoPE scaling holds in place of the last four.
params: {tied: true, epsilon: 1e-5, theta: 500000, factor: 32, low: 1, high: 4, original: 8192}
config: {head_size: head_dim}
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
