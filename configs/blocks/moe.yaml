# x += pre-norm SwiGLU experts, `top_k` of `experts` for each token, expert parallel.
version: 1
takes:
  width: width                # of one expert
  gain_from: model.layers.$i.post_attention_layernorm.weight
  gain_offset: null
  router_from: model.layers.$i.mlp.gate.weight
  gate_up_from:
    - model.layers.$i.mlp.experts.$e.gate_proj.weight
    - model.layers.$i.mlp.experts.$e.up_proj.weight
  down_from: model.layers.$i.mlp.experts.$e.down_proj.weight
  gate_up_or: model.layers.$i.mlp.experts.gate_up_proj
  down_or: model.layers.$i.mlp.experts.down_proj
  # The rest go to the op `moe`.
  residual: once(x)
  out: x
  activation: null
  renormalize: null
  scoring: null
  groups: null
  top_groups: null
  scale: null
  router_scale: null
  swiglu_alpha: null
  swiglu_beta: null
  swiglu_limit: null
  # These are names of weights.
  bias: null
  router_bias: null
  router_norm: null
  expert_scales: null
  gate_up_bias: null
  down_bias: null
  shared_gate_up: null
  shared_down: null
  shared_router: null
weights:                      # each `or` is how transformers holds it in memory
  mlp_gain: {shape: [hidden], dtype: bf16, from: $gain_from, offset: $gain_offset}
  router:
    shape: [experts, hidden]
    dtype: bf16
    from: $router_from
    or: model.layers.$i.mlp.gate.weight
  gate_up:
    shape: [experts, 2 * $width, hidden]
    dtype: auto
    from: $gate_up_from
    or: $gate_up_or
    shard: {experts: experts}
  down:
    shape: [experts, hidden, $width]
    dtype: auto
    from: $down_from
    or: $down_or
    shard: {experts: experts}
steps:
  - {name: experts, op: moe, x: x, norm: mlp_gain, eps: epsilon, router: router, top_k: top_k,
     renormalize: $renormalize, gate_up: gate_up, down: down, first_expert: first(experts),
     activation: $activation, scoring: $scoring, bias: $bias, groups: $groups,
     top_groups: $top_groups, scale: $scale, router_bias: $router_bias, router_norm: $router_norm,
     router_scale: $router_scale, expert_scales: $expert_scales, gate_up_bias: $gate_up_bias,
     down_bias: $down_bias, swiglu_alpha: $swiglu_alpha, swiglu_beta: $swiglu_beta,
     swiglu_limit: $swiglu_limit, shared_gate_up: $shared_gate_up,
     shared_down: $shared_down, shared_router: $shared_router, residual: $residual, out: $out}
  - {name: experts_sum, op: all_reduce, x: $out, out: $out}
