# h = Gemma 4's dense MLP plus its experts, each with a norm before and after it.
version: 1
weights:
  dense_gain: {shape: [hidden], dtype: bf16, from: model.layers.$i.pre_feedforward_layernorm.weight}
  router_gain: {shape: [hidden], dtype: bf16, from: model.layers.$i.router.scale}
  expert_scales: {shape: [experts], dtype: fp32, from: model.layers.$i.router.per_expert_scale}
steps:
  - {use: gated_mlp, gate_up: dense_gate_up, down: dense_down, norm: dense_gain, activation: geglu}
  - {use: post_norm, module: post_feedforward_layernorm_1, residual: null, out: dense}
  - use: moe
    width: expert_width
    activation: geglu
    gain_from: model.layers.$i.pre_feedforward_layernorm_2.weight
    router_from: model.layers.$i.router.proj.weight
    router_norm: router_gain
    router_scale: hidden ** -0.5
    expert_scales: expert_scales
    gate_up_from: model.layers.$i.experts.gate_up_proj
    down_from: model.layers.$i.experts.down_proj
    gate_up_or:               # as quantised checkpoints store them
      - model.layers.$i.moe?.experts.$e.gate_proj.weight
      - model.layers.$i.moe?.experts.$e.up_proj.weight
    down_or: model.layers.$i.moe?.experts.$e.down_proj.weight
    residual: null
    out: h
  - {use: post_norm, module: post_feedforward_layernorm_2, residual: dense, out: h}
