# Gemma 4's text model, dense or with experts. Without a checkpoint it has Gemma-4-26B-A4B's sizes.
version: 1
name: gemma4
extends: windowed_decoder
dims: {layers: 30, hidden: 2816, width: 2112, vocab: 262144, heads: 16, kv_heads: 8, head_size: 256,
       full_kv_heads: 2, full_head_size: 512, experts: 128, top_k: 8, expert_width: 704}
params:
  tied: true
  epsilon: 1e-6
  theta: 1000000
  window_theta: 10000
  window: 1024
  k_equals_v: true
  has_experts: true
  logit_cap: 30
  layer_types: [sliding_attention, sliding_attention, sliding_attention, sliding_attention,
                sliding_attention, full_attention]
config:
  head_size: head_dim
  full_head_size: [per_layer_config.full_attention.head_dim, global_head_dim]
  full_kv_heads:
    from: [per_layer_config.full_attention.num_key_value_heads, num_global_key_value_heads]
    else: kv_heads
  experts: {from: num_experts, else: 0}
  top_k: {from: top_k_experts, else: 0}
  expert_width: {from: moe_intermediate_size, else: 0}
  theta: rope_parameters.full_attention.rope_theta
  window_theta: rope_parameters.sliding_attention.rope_theta
  window: sliding_window
  k_equals_v: attention_k_eq_v
  has_experts: {from: enable_moe_block, else: false}
  logit_cap: {from: final_logit_softcapping, nullable: true}
  layer_types: layer_types
supports:
  model_type: [gemma4_text, gemma4_unified_text]
  hidden_activation: gelu_pytorch_tanh
  attention_bias: false
  use_bidirectional_attention: vision
  hidden_size_per_layer_input: 0    # E2B and E4B have per-layer inputs,
  num_kv_shared_layers: 0           # and layers that share a KV cache
split: {width: evenly, full_kv_heads: or_repeat, experts: evenly}
steps:
  - use: embed
  - {name: embed_scale, op: add, x: x, scale: hidden ** 0.5, out: x}
  - repeat: layers
    weights:
      layer_scalar: {shape: [1], dtype: bf16, from: model.layers.$i.layer_scalar}
    steps:
      - match: layer_types
        full_attention:
          {use: gemma4_attention, head_size: full_head_size, kv_heads: full_kv_heads,
           k_equals_v: k_equals_v, rope_from: rope_parameters.full_attention}
        sliding_attention:
          {use: gemma4_attention, window: window, blocks: window_blocks, block_tables: window_tables,
           rope_theta: window_theta, rope_from: rope_parameters.sliding_attention}
      - {use: post_norm, module: post_attention_layernorm}
      - match: has_experts
        true: {use: gemma4_experts}
        false: {use: mlp, gain_from: model.layers.$i.pre_feedforward_layernorm.weight,
                activation: geglu, residual: null, out: h}
      - {use: post_norm, module: post_feedforward_layernorm, out_scale: layer_scalar}
  - use: lm_head
  - match: logit_cap
    null: []
    otherwise: {name: logit_cap, op: add, x: logits, soft_cap: logit_cap, out: logits}
