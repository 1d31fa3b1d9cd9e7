# Qwen3.5 with experts in every layer, beside a shared one that has a sigmoid gate. Without a
# checkpoint it has Qwen3.5-35B-A3B's sizes.
version: 1
name: qwen3.5-moe
extends: qwen3_5
dims: {layers: 40, hidden: 2048, kv_heads: 2, width: 512, expert_width: 512, experts: 256, top_k: 8}
config:
  width: shared_expert_intermediate_size
  expert_width: moe_intermediate_size
  experts: num_experts
  top_k: num_experts_per_tok
supports:
  model_type: qwen3_5_moe_text
  mlp_only_layers: []
split: {experts: evenly}
steps:
  - use: embed
  - repeat: layers
    weights:
      shared_router: {shape: [1, hidden], dtype: bf16,
                      from: model.layers.$i.mlp.shared_expert_gate.weight}
    steps:
      - match: layer_types
        linear_attention: {use: gated_delta, gain_offset: 1}
        full_attention: {use: gated_attention}
      - {use: shared_moe, width: expert_width, shared_width: width, gain_offset: 1,
         shared_module: model.layers.$i.mlp.shared_expert, shared_router: shared_router,
         renormalize: true}
  - {use: lm_head, gain_offset: 1}
