# The block `moe` with a shared expert, which is tensor parallel over its width.
version: 1
takes:
  shared_width: required      # a dim of `split`
  shared_module: model.layers.$i.mlp.shared_experts
  # The rest go to the block `moe`.
  width: width
  gain_offset: null
  renormalize: null
  scoring: null
  bias: null
  groups: null
  top_groups: null
  scale: null
  shared_router: null
weights:
  shared_gate_up:
    shape: [2 * $shared_width, hidden]
    dtype: auto
    from: [$shared_module.gate_proj.weight, $shared_module.up_proj.weight]
    shard: {rows: [$shared_width, $shared_width]}
  shared_down:
    shape: [hidden, $shared_width]
    dtype: auto
    from: $shared_module.down_proj.weight
    shard: {columns: $shared_width}
steps:
  - {use: moe, width: $width, gain_offset: $gain_offset, renormalize: $renormalize,
     scoring: $scoring, bias: $bias, groups: $groups, top_groups: $top_groups, scale: $scale,
     shared_gate_up: shared_gate_up, shared_down: shared_down, shared_router: $shared_router}
