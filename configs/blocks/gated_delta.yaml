# x += a pre-norm Gated DeltaNet layer, tensor parallel over the heads. It needs the input `slots`,
# the dims key_size, value_size and conv_width, and key_heads and value_heads in `split`.
version: 1
takes:
  module: model.layers.$i.linear_attn
  gain_offset: null           # of the norm before the projections
weights:
  qkvz_gain: {shape: [hidden], dtype: bf16, from: model.layers.$i.input_layernorm.weight,
              offset: $gain_offset}
  qkvz:
    shape: [2 * (key_heads * key_size + value_heads * value_size), hidden]
    dtype: auto
    from: [$module.in_proj_qkv.weight, $module.in_proj_z.weight]
    shard:
      rows: [key_heads * key_size, key_heads * key_size, value_heads * value_size,
             value_heads * value_size]
  ab:
    shape: [2 * value_heads, hidden]
    dtype: bf16
    from: [$module.in_proj_a.weight, $module.in_proj_b.weight]
    shard: {rows: [value_heads, value_heads]}
  conv:
    shape: &taps [2 * key_heads * key_size + value_heads * value_size, conv_width]
    dtype: bf16
    # `columns` moves nothing. It refuses MLX's [.., conv_width, 1], whose norms' gains differ too.
    from: {key: $module.conv1d.weight, columns: [conv_width], reshape: *taps}
    shard: {rows: [key_heads * key_size, key_heads * key_size, value_heads * value_size]}
  a_log: {shape: [value_heads], dtype: fp32, from: $module.A_log, shard: {rows: value_heads}}
  dt_bias: {shape: [value_heads], dtype: fp32, from: $module.dt_bias, shard: {rows: value_heads}}
  delta_gain: {shape: [value_size], dtype: bf16, from: $module.norm.weight}
  delta_out: {shape: [hidden, value_heads * value_size], dtype: auto, from: $module.out_proj.weight,
              shard: {columns: value_heads}}
state:
  conv_state:
    shape: [max(tokens), conv_width,
            2 * share(key_heads) * key_size + share(value_heads) * value_size]
    dtype: bf16
  delta_state: {shape: [max(tokens), share(value_heads), key_size, value_size], dtype: fp32}
steps:
  - {name: qkvz, op: linear, x: x, norm: qkvz_gain, eps: epsilon, weight: qkvz, out: h}
  - {name: delta, op: gated_delta, qkvz: h, ab: x, ab_weight: ab, ab_norm: qkvz_gain,
     conv_state: conv_state, state: delta_state, positions: positions, slots: slots, conv: conv,
     a_log: a_log, dt_bias: dt_bias, norm: delta_gain, eps: epsilon, out: h}
  - {name: delta_out, op: linear, x: h, weight: delta_out, residual: once(x), out: x}
  - {name: delta_sum, op: all_reduce, x: x, out: x}
