# x += pre-norm multi-head latent attention (MLA), tensor parallel over the heads. Every rank keeps
# the whole latent cache. It needs the dims kv_rank, key_size, rope_size, value_size and q_rank,
# and has_q_rank, which is 1 or 0.
version: 1
takes:
  eps: null                   # of the latents' norms
  # The rest go to the op `latent_attention`.
  rope_from: rope_parameters
  rope_theta: theta
  rope_interleaved: null
weights:
  qkv_gain: {shape: [hidden], dtype: bf16, from: model.layers.$i.input_layernorm.weight}
  kv_gain: {shape: [kv_rank], dtype: bf16, from: model.layers.$i.self_attn.kv_a_layernorm.weight}
  kv_up: {shape: [heads * (key_size + value_size), kv_rank], dtype: bf16,
          from: model.layers.$i.self_attn.kv_b_proj.weight, shard: {rows: heads}}
  o: {shape: [hidden, heads * value_size], dtype: auto,
      from: model.layers.$i.self_attn.o_proj.weight, shard: {columns: heads}}
state:
  latents: {shape: [blocks, block_size, kv_rank + rope_size], dtype: bf16}
steps:
  - match: has_q_rank
    1: {use: low_rank_queries, eps: $eps}
    0: {use: direct_queries}
  - {name: attention, op: latent_attention, q: h, kv: latent, kv_cache: latents,
     positions: positions, block_tables: block_tables, kv_up: kv_up, heads: share(heads),
     kv_norm: kv_gain, eps: $eps, scale: (key_size + rope_size) ** -0.5, rope_from: $rope_from,
     rope_theta: $rope_theta, rope_interleaved: $rope_interleaved, out: h}
  - {name: o, op: linear, x: h, weight: o, residual: once(x), out: x}
  - {name: o_sum, op: all_reduce, x: x, out: x}
