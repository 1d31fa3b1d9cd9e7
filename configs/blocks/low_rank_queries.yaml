# For the block `latent_attention`: `latent`, and the queries h through a latent of their own.
version: 1
takes: {eps: null}
weights:
  qkv:
    shape: [q_rank + kv_rank + rope_size, hidden]
    dtype: auto
    from:
      - model.layers.$i.self_attn.q_a_proj.weight
      - model.layers.$i.self_attn.kv_a_proj_with_mqa.weight
  q_gain: {shape: [q_rank], dtype: bf16, from: model.layers.$i.self_attn.q_a_layernorm.weight}
  q_up: {shape: [heads * (key_size + rope_size), q_rank], dtype: auto,
         from: model.layers.$i.self_attn.q_b_proj.weight, shard: {rows: heads}}
steps:
  - {name: qkv, op: linear, x: x, norm: qkv_gain, eps: epsilon, weight: qkv, out: h}
  - {op: slice, x: h, start: q_rank, out: latent}
  - {name: q_latent, op: slice, x: h, stop: q_rank, out: h}
  - {name: q_up, op: linear, x: h, norm: q_gain, eps: $eps, weight: q_up, out: h}
