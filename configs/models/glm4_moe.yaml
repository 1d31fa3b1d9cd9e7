# GLM-4.5 and its successors: partial RoPE, dense first layers, and then routed and shared experts.
# Without a checkpoint it has GLM-4.5-Air's sizes.
version: 1
name: glm4-moe
extends: decoder
dims: {layers: 46, dense: 1, hidden: 4096, width: 10944, vocab: 151552, heads: 96, kv_heads: 8,
       head_size: 128, experts: 128, top_k: 8, groups: 1, top_groups: 1, expert_width: 1408,
       shared: 1, shared_width: shared * expert_width}
params: {tied: false, epsilon: 1e-5, theta: 1000000, rotary: 0.5, biased: true, qk_norm: false,
         renormalize: true, routed_scale: 1.0}
config:
  dense: first_k_dense_replace
  rotary: rope_parameters.partial_rotary_factor
  biased: attention_bias
  qk_norm: use_qk_norm
  experts: n_routed_experts
  top_k: num_experts_per_tok
  groups: n_group
  top_groups: topk_group
  expert_width: moe_intermediate_size
  shared: n_shared_experts
  renormalize: norm_topk_prob
  routed_scale: routed_scaling_factor
supports:
  model_type: glm4_moe
  hidden_act: [silu, swish]
  sliding_window: null
skips: {draft: model.layers.$i}
split: {width: evenly, experts: evenly, shared_width: evenly}
steps:
  - use: embed
  - repeat: min(dense, layers)
    steps:
      - &biases {match: biased, true: {use: qkv_bias}, false: []}
      - &gains {match: qk_norm, true: {use: qk_gains}, false: []}
      - &attention
        use: attention
        rope_columns: head_size * rotary
        eps: epsilon
        qkv_bias: {match: biased, true: qkv_bias, false: null}
        q_norm: {match: qk_norm, true: q_gain, false: null}
        k_norm: {match: qk_norm, true: k_gain, false: null}
      - use: mlp
  - repeat: max(layers - dense, 0)
    start: dense
    weights:
      choice_bias: {shape: [experts], dtype: fp32,
                    from: model.layers.$i.mlp.gate.e_score_correction_bias}
    steps:
      - *biases
      - *gains
      - *attention
      - {use: shared_moe, width: expert_width, shared_width: shared_width, scoring: sigmoid,
         bias: choice_bias, groups: groups, top_groups: top_groups, scale: routed_scale,
         renormalize: renormalize}
  - use: lm_head
