# h = the queries, keys and values of a normed x, in one GEMM. `attention` uses it.
version: 1
takes: {rows: required, shard: required, from: required, bias: null, gain_offset: null}
weights:
  qkv_gain: {shape: [hidden], dtype: bf16, from: model.layers.$i.input_layernorm.weight,
             offset: $gain_offset}
  qkv: {shape: [$rows, hidden], dtype: auto, from: $from, shard: {rows: $shard}}
steps:
  - {name: qkv, op: linear, x: x, norm: qkv_gain, eps: epsilon, weight: qkv, bias: $bias, out: h}
