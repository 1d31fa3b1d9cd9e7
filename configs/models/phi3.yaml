# Phi-3 and Phi-4, which store q, k and v as one tensor, and gate and up as another. Without a
# checkpoint it has Phi-3-mini's sizes.
version: 1
name: phi3
extends: windowed_decoder
dims: {layers: 32, hidden: 3072, width: 8192, vocab: 32064, heads: 32, kv_heads: 32,
       head_size: hidden / heads}
params: {tied: false, epsilon: 1e-5, theta: 10000, window: 2047, rotary: 1}
config:
  window: {from: sliding_window, nullable: true}
  rotary: {from: rope_parameters.partial_rotary_factor, else: 1}
supports:
  model_type: phi3
  hidden_act: [silu, swish]
  layer_types: null
split: {width: evenly}
steps:
  - use: embed
  - repeat: layers
    steps:
      - {use: attention, window: window, blocks: window_blocks, block_tables: window_tables,
         rope_columns: head_size * rotary, qkv_from: model.layers.$i.self_attn.qkv_proj.weight}
      - {use: mlp, gate_up_from: model.layers.$i.mlp.gate_up_proj.weight}
  - use: lm_head
