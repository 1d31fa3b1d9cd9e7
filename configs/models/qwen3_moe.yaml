# Qwen3 with experts in every layer. Without a checkpoint it has Qwen3-30B-A3B's sizes.
version: 1
name: qwen3-moe
extends: decoder
dims: {layers: 48, hidden: 2048, vocab: 151936, heads: 32, kv_heads: 4, head_size: 128,
       width: 768, experts: 128, top_k: 8}
params: {tied: false, renormalize: true, epsilon: 1e-6, theta: 1000000}
config:
  width: moe_intermediate_size
  experts: num_experts
  top_k: num_experts_per_tok
  renormalize: norm_topk_prob
supports:
  model_type: qwen3_moe
  hidden_act: [silu, swish]
  attention_bias: false
  use_sliding_window: false
  layer_types: full_attention
  decoder_sparse_step: 1      # these two make some layers dense
  mlp_only_layers: []
split: {experts: evenly}
steps:
  - use: embed
  - repeat: layers
    weights:
      q_gain: {shape: [head_size], dtype: bf16, from: model.layers.$i.self_attn.q_norm.weight}
      k_gain: {shape: [head_size], dtype: bf16, from: model.layers.$i.self_attn.k_norm.weight}
    steps:
      - {use: attention, q_norm: q_gain, k_norm: k_gain, eps: epsilon}
      - {use: moe, renormalize: renormalize}
  - use: lm_head
