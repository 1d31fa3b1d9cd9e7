# DeepSeek-V3, R1 and Kimi K2: latent attention, dense first layers, and then routed and shared
# experts. Without a checkpoint it has DeepSeek-V3's sizes.
version: 1
name: deepseek-v3
extends: decoder
dims: {layers: 61, dense: 3, hidden: 7168, width: 18432, vocab: 129280,
       heads: 128, kv_heads: heads, head_size: key_size + rope_size,
       q_rank: 1536, kv_rank: 512, key_size: 128, rope_size: 64, value_size: 128,
       experts: 256, top_k: 8, groups: 8, top_groups: 4, expert_width: 2048, shared: 1,
       shared_width: shared * expert_width, has_q_rank: 'min(q_rank, 1)'}
params: {tied: false, epsilon: 1e-6, theta: 10000, interleaved: true, renormalize: true,
         routed_scale: 2.5}
config:
  dense: first_k_dense_replace
  q_rank: {from: q_lora_rank, nullable: true, else: 0}
  kv_rank: kv_lora_rank
  key_size: qk_nope_head_dim
  rope_size: qk_rope_head_dim
  value_size: v_head_dim
  head_size: {from: qk_head_dim, else: key_size + rope_size}
  interleaved: {from: rope_interleave, nullable: true, else: false}
  experts: n_routed_experts
  top_k: num_experts_per_tok
  groups: n_group
  top_groups: topk_group
  expert_width: moe_intermediate_size
  shared: n_shared_experts
  renormalize: norm_topk_prob
  routed_scale: routed_scaling_factor
supports:
  model_type: [deepseek_v3, kimi_k2]
  hidden_act: [silu, swish]
  attention_bias: false
  scoring_func: sigmoid       # these three are read only by the checkpoints' own code
  topk_method: noaux_tc
  moe_layer_freq: 1
  sliding_window: null
skips: {draft: model.layers.$i}
split: {width: evenly, experts: evenly, shared_width: evenly}
steps:
  - use: embed
  - repeat: min(dense, layers)
    steps:
      - {use: latent_attention, rope_interleaved: interleaved}
      - use: mlp
  - repeat: max(layers - dense, 0)
    start: dense
    weights:
      choice_bias: {shape: [experts], dtype: fp32,
                    from: model.layers.$i.mlp.gate.e_score_correction_bias}
    steps:
      - {use: latent_attention, rope_interleaved: interleaved}
      - {use: shared_moe, width: expert_width, shared_width: shared_width, scoring: sigmoid,
         bias: choice_bias, groups: groups, top_groups: top_groups, scale: routed_scale,
         renormalize: renormalize}
  - use: lm_head
