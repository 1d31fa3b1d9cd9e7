# Mistral, with or without a sliding window. Without a checkpoint it has Mistral-7B-v0.1's sizes.
version: 1
name: mistral
extends: windowed_decoder
dims: {layers: 32, hidden: 4096, width: 14336, vocab: 32000, heads: 32, kv_heads: 8, head_size: 128}
params: {tied: false, epsilon: 1e-5, theta: 10000, window: 4096}
config: {window: {from: sliding_window, nullable: true}}
supports:
  model_type: mistral
  hidden_act: [silu, swish]
  layer_types: null           # with them, transformers takes it for another model
split: {width: evenly}
steps:
  - use: embed
  - repeat: layers
    steps:
      - {use: attention, window: window, blocks: window_blocks, block_tables: window_tables}
      - use: mlp
  - use: lm_head
