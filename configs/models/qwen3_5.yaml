# Qwen3.5's text model: Gated DeltaNet layers, with gated attention in every fourth. Without a
# checkpoint it has Qwen3.5-9B's sizes.
version: 1
name: qwen3.5
extends: decoder
dims: {layers: 32, hidden: 4096, width: 12288, vocab: 248320, heads: 16, kv_heads: 4,
       head_size: 256, key_heads: 16, value_heads: 32, key_size: 128, value_size: 128, conv_width: 4}
params:
  tied: false
  epsilon: 1e-6
  theta: 10000000
  rotary: 0.25
  layer_types: [linear_attention, linear_attention, linear_attention, full_attention]
config:
  head_size: head_dim
  rotary: rope_parameters.partial_rotary_factor
  layer_types: layer_types
  key_heads: linear_num_key_heads
  value_heads: linear_num_value_heads
  key_size: linear_key_head_dim
  value_size: linear_value_head_dim
  conv_width: linear_conv_kernel_dim
supports:
  model_type: qwen3_5_text
  hidden_act: [silu, swish]
  attention_bias: false
  attn_output_gate: true
  output_gate_type: [silu, swish]
split: {width: evenly, key_heads: evenly, value_heads: evenly}
inputs:
  slots: {shape: [tokens], dtype: int64, example: arange}
steps:
  - use: embed
  - repeat: layers
    steps:
      - match: layer_types
        linear_attention: {use: gated_delta, gain_offset: 1}
        full_attention: {use: gated_attention}
      - {use: mlp, gain_offset: 1}
  - {use: lm_head, gain_offset: 1}
