# Gemma 3's text model, whose gains are stored less one. Without a checkpoint it has Gemma-3-12B's
# sizes.
version: 1
name: gemma3
extends: windowed_decoder
dims: {layers: 48, hidden: 3840, width: 15360, vocab: 262208, heads: 16, kv_heads: 8,
       head_size: 256}
params:
  tied: true
  epsilon: 1e-6
  theta: 1000000
  window_theta: 10000
  window: 1024
  query_scalar: 256
  logit_cap: null
  layer_types: [sliding_attention, sliding_attention, sliding_attention, sliding_attention,
                sliding_attention, full_attention]
config:
  head_size: head_dim
  theta: rope_parameters.full_attention.rope_theta
  window_theta: rope_parameters.sliding_attention.rope_theta
  window: sliding_window
  query_scalar: query_pre_attn_scalar
  logit_cap: {from: final_logit_softcapping, nullable: true}
  layer_types: layer_types
supports:
  model_type: gemma3_text
  hidden_activation: gelu_pytorch_tanh
  attention_bias: false
  attn_logit_softcapping: null
  use_bidirectional_attention: false
  text_config.final_logit_softcapping: null   # transformers ignores it in a multimodal model
split: {width: evenly}
steps:
  - use: embed
  - {name: embed_scale, op: add, x: x, scale: hidden ** 0.5, out: x}
  - repeat: layers
    weights:
      q_gain: {shape: [head_size], dtype: bf16, from: model.layers.$i.self_attn.q_norm.weight,
               offset: 1}
      k_gain: {shape: [head_size], dtype: bf16, from: model.layers.$i.self_attn.k_norm.weight,
               offset: 1}
    steps:
      - match: layer_types
        full_attention: &attention
          {use: attention, gain_offset: 1, q_norm: q_gain, k_norm: k_gain, eps: epsilon,
           scale: query_scalar ** -0.5, rope_from: rope_parameters.full_attention,
           residual: null, out: h}
        sliding_attention:
          {<<: *attention, window: window, blocks: window_blocks, block_tables: window_tables,
           rope_theta: window_theta, rope_from: rope_parameters.sliding_attention}
      - {use: post_norm, module: post_attention_layernorm, gain_offset: 1}
      - {use: mlp, gain_from: model.layers.$i.pre_feedforward_layernorm.weight, gain_offset: 1,
         activation: geglu, residual: null, out: h}
      - {use: post_norm, module: post_feedforward_layernorm, gain_offset: 1}
  - {use: lm_head, gain_offset: 1}
  - match: logit_cap
    null: []
    otherwise: {name: logit_cap, op: add, x: logits, soft_cap: logit_cap, out: logits}
