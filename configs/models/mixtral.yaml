# Mixtral. Without a checkpoint it has Mixtral-8x7B's sizes.
version: 1
name: mixtral
extends: decoder
dims: {layers: 32, hidden: 4096, vocab: 32000, heads: 32, kv_heads: 8, head_size: 128,
       width: 14336, experts: 8, top_k: 2}
params: {tied: false, epsilon: 1e-5, theta: 1000000}
config: {experts: num_local_experts, top_k: num_experts_per_tok}
supports:
  model_type: mixtral
  hidden_act: [silu, swish]
  sliding_window: null
split: {experts: evenly}
steps:
  - use: embed
  - repeat: layers
    steps:
      - use: attention
      - use: moe
        router_from: model.layers.$i.block_sparse_moe.gate.weight
        gate_up_from:
          - model.layers.$i.block_sparse_moe.experts.$e.w1.weight
          - model.layers.$i.block_sparse_moe.experts.$e.w3.weight
        down_from: model.layers.$i.block_sparse_moe.experts.$e.w2.weight
  - use: lm_head
