# x += pre-norm GQA with NeoX RoPE over a paged KV cache, tensor parallel over the heads.
version: 1
takes:
  qkv_from:
    - model.layers.$i.self_attn.q_proj.weight
    - model.layers.$i.self_attn.k_proj.weight
    - model.layers.$i.self_attn.v_proj.weight
  qkv_bias: null              # the name of a weight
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
  eps: null
  scale: null
  rope: null
  rope_from: rope_parameters  # with a config, its scaling replaces the four below theta
  rope_theta: theta
  rope_factor: null
  rope_low_freq_factor: null
  rope_high_freq_factor: null
  rope_original_context: null
weights:
  qkv_gain: {shape: [hidden], dtype: bf16, from: model.layers.$i.input_layernorm.weight}
  qkv: {shape: [q + 2 * kv, hidden], dtype: auto, from: $qkv_from,
        shard: {rows: [heads, kv_heads, kv_heads]}}
  o: {shape: [hidden, q], dtype: auto, from: model.layers.$i.self_attn.o_proj.weight,
      shard: {columns: heads}}
state:
  keys: {shape: [blocks, block_size, share(kv_heads), head_size], dtype: auto,
         scale_from: $k_scale_from}
  values: {shape: [blocks, block_size, share(kv_heads), head_size], dtype: auto,
           scale_from: $v_scale_from}
steps:
  - {name: qkv, op: linear, x: x, norm: qkv_gain, eps: epsilon, weight: qkv, bias: $qkv_bias, out: h}
  - {name: attention, op: attention, qkv: h, k_cache: keys, v_cache: values, positions: positions,
     block_tables: block_tables, window: $window, q_norm: $q_norm, k_norm: $k_norm, eps: $eps,
     scale: $scale, rope: $rope, rope_from: $rope_from, rope_theta: $rope_theta,
     rope_factor: $rope_factor, rope_low_freq_factor: $rope_low_freq_factor,
     rope_high_freq_factor: $rope_high_freq_factor, rope_original_context: $rope_original_context,
     out: h}
  - {name: o, op: linear, x: h, weight: o, residual: once(x), out: x}
  - {name: o_sum, op: all_reduce, x: x, out: x}
