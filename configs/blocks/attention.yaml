# x += pre-norm GQA with RoPE over a paged KV cache, tensor parallel over the heads.
version: 1
takes:
  head_size: head_size        # with another one, or other kv heads, give qkv_rows too
  kv_heads: kv_heads          # a dim of `split`
  blocks: blocks
  block_tables: block_tables
  project: true               # with false, the caller has left qkv in h
  residual: once(x)           # for another ending, give null and `out: h`
  out: x
  gain_offset: null           # of the norm before qkv
  qkv_from:
    - model.layers.$i.self_attn.q_proj.weight
    - model.layers.$i.self_attn.k_proj.weight
    - model.layers.$i.self_attn.v_proj.weight
  qkv_rows: q + 2 * kv
  qkv_shard: [heads, kv_heads, kv_heads]
  qkv_bias: null              # the name of a weight
  o_bias: null                # the same, in once(...) if the model is split
  k_scale_from:               # of an FP8 cache; the first that the checkpoint has counts
    - model.layers.$i.self_attn.k_scale               # compressed-tensors and vLLM
    - model.layers.$i.self_attn.k_proj.k_scale        # Model Optimizer
    - model.layers.$i.self_attn.qkv_proj.k_scale
    - model.layers.$i.self_attn.kv_scale              # their earlier releases
    - model.layers.$i.self_attn.k_proj.output_scale
  v_scale_from:
    - model.layers.$i.self_attn.v_scale
    - model.layers.$i.self_attn.v_proj.v_scale
    - model.layers.$i.self_attn.qkv_proj.v_scale
    - model.layers.$i.self_attn.kv_scale
    - model.layers.$i.self_attn.v_proj.output_scale
  # The rest go to the op `attention`.
  window: null
  q_norm: null
  k_norm: null
  norm_offset: null
  eps: null
  scale: null
  rope: null
  rope_from: rope_parameters  # with a config, its scaling replaces the four below theta
  rope_theta: theta
  rope_factor: null
  rope_low_freq_factor: null
  rope_high_freq_factor: null
  rope_original_context: null
  rope_columns: null          # partial RoPE; with a config, head_size * partial_rotary_factor
  rope_interleaved: null
  soft_cap: null
  sinks: null
  v_norm: null
  gated: null                 # this and the next change what qkv holds, so give its rows too
  k_equals_v: null
weights:
  o: {shape: [hidden, heads * $head_size], dtype: auto,
      from: model.layers.$i.self_attn.o_proj.weight, shard: {columns: heads}}
state:
  keys: {shape: [$blocks, block_size, share($kv_heads), $head_size], dtype: auto,
         scale_from: $k_scale_from}
  values: {shape: [$blocks, block_size, share($kv_heads), $head_size], dtype: auto,
           scale_from: $v_scale_from}
steps:
  - match: $project
    false: []
    true:
      use: qkv
      from: $qkv_from
      bias: $qkv_bias
      gain_offset: $gain_offset
      rows: $qkv_rows
      shard: $qkv_shard
  - {name: attention, op: attention, qkv: h, k_cache: keys, v_cache: values, positions: positions,
     block_tables: $block_tables, window: $window, q_norm: $q_norm, k_norm: $k_norm, eps: $eps,
     scale: $scale, rope: $rope, rope_from: $rope_from, rope_theta: $rope_theta,
     rope_factor: $rope_factor, rope_low_freq_factor: $rope_low_freq_factor,
     rope_high_freq_factor: $rope_high_freq_factor, rope_original_context: $rope_original_context,
     rope_columns: $rope_columns, rope_interleaved: $rope_interleaved, norm_offset: $norm_offset,
     soft_cap: $soft_cap, sinks: $sinks, v_norm: $v_norm, gated: $gated, k_equals_v: $k_equals_v,
     out: h}
  - {name: o, op: linear, x: h, weight: o, bias: $o_bias, residual: $residual, out: $out}
  - {name: o_sum, op: all_reduce, x: $out, out: $out}
