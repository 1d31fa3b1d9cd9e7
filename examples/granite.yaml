# Granite 3, which is not shipped. It is Llama with four multipliers.
version: 1
name: granite
extends: decoder
dims: {layers: 40, hidden: 2048, width: 8192, vocab: 49159, heads: 32, kv_heads: 8, head_size: 64}
params: {tied: true, epsilon: 1e-5, theta: 10000000, embed_scale: 12, softmax_scale: 0.015625,
         branch_scale: 0.22, logit_divisor: 8}
config:
  embed_scale: embedding_multiplier
  softmax_scale: attention_multiplier
  branch_scale: residual_multiplier
  logit_divisor: logits_scaling
supports:
  model_type: granite
  hidden_act: silu
  attention_bias: false
  mlp_bias: false
split: {width: evenly}
steps:
  - use: embed
  - {name: embed_scale, op: add, x: x, scale: embed_scale, out: x}
  - repeat: layers
    steps:
      - {use: attention, scale: softmax_scale, residual: null, out: h}
      - {name: attention_add, op: add, x: h, scale: branch_scale, residual: x, out: x}
      - {use: mlp, residual: null, out: h}
      - {name: mlp_add, op: add, x: h, scale: branch_scale, residual: x, out: x}
  - use: lm_head
  - {name: logit_scale, op: add, x: logits, scale: 1 / logit_divisor, out: logits}
