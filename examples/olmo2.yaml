# OLMo 2, which is not shipped. Its norms come after each block, and it norms all of q and all of k.
# Those span the heads, so it runs on one rank.
version: 1
name: olmo2
extends: decoder
dims: {layers: 32, hidden: 4096, width: 11008, vocab: 100352, heads: 32, kv_heads: 32,
       head_size: 128}
params: {tied: false, epsilon: 1e-6, theta: 500000}
supports:
  model_type: olmo2
  hidden_act: silu
  attention_bias: false
split: {width: evenly}
steps:
  - use: embed
  - repeat: layers
    weights:
      qkv:
        shape: [q + 2 * kv, hidden]
        dtype: auto
        from:
          - model.layers.$i.self_attn.q_proj.weight
          - model.layers.$i.self_attn.k_proj.weight
          - model.layers.$i.self_attn.v_proj.weight
        shard: {rows: [heads, kv_heads, kv_heads]}
      q_gain: {shape: [q], dtype: bf16, from: model.layers.$i.self_attn.q_norm.weight}
      k_gain: {shape: [kv], dtype: bf16, from: model.layers.$i.self_attn.k_norm.weight}
    steps:
      - {name: qkv, op: linear, x: x, weight: qkv, out: h}
      - {name: q_norm, op: rmsnorm, x: h, start: 0, weight: q_gain, eps: epsilon, out: h}
      - {name: k_norm, op: rmsnorm, x: h, start: q, weight: k_gain, eps: epsilon, out: h}
      - {use: attention, project: false, residual: null, out: h}
      - {use: post_norm, module: post_attention_layernorm}
      - use: gated_mlp
      - {use: post_norm, module: post_feedforward_layernorm}
  - use: lm_head
