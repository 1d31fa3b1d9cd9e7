# x += pre-norm SwiGLU experts, `top_k` of `experts` for each token, expert parallel.
version: 1
takes:
  width: width                # of one expert
  renormalize: null           # goes to the op `moe`
  router_from: model.layers.$i.mlp.gate.weight
  gate_up_from:
    - model.layers.$i.mlp.experts.$e.gate_proj.weight
    - model.layers.$i.mlp.experts.$e.up_proj.weight
  down_from: model.layers.$i.mlp.experts.$e.down_proj.weight
weights:                      # each `or` is how transformers holds it in memory
  mlp_gain: {shape: [hidden], dtype: bf16, from: model.layers.$i.post_attention_layernorm.weight}
  router:
    shape: [experts, hidden]
    dtype: bf16
    from: $router_from
    or: model.layers.$i.mlp.gate.weight
  gate_up:
    shape: [experts, 2 * $width, hidden]
    dtype: auto
    from: $gate_up_from
    or: model.layers.$i.mlp.experts.gate_up_proj
    shard: {experts: experts}
  down:
    shape: [experts, hidden, $width]
    dtype: auto
    from: $down_from
    or: model.layers.$i.mlp.experts.down_proj
    shard: {experts: experts}
steps:
  - {name: experts, op: moe, x: x, norm: mlp_gain, eps: epsilon, router: router, top_k: top_k,
     renormalize: $renormalize, gate_up: gate_up, down: down, first_expert: first(experts),
     residual: once(x), out: x}
  - {name: experts_sum, op: all_reduce, x: x, out: x}
