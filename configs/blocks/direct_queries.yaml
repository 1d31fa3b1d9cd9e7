# For the block `latent_attention`: `latent`, and the queries h straight from x.
version: 1
weights:
  qkv:
    shape: [heads * (key_size + rope_size) + kv_rank + rope_size, hidden]
    dtype: auto
    from:
      - model.layers.$i.self_attn.q_proj.weight
      - model.layers.$i.self_attn.kv_a_proj_with_mqa.weight
    shard: {rows: [heads * (key_size + rope_size), whole(kv_rank + rope_size)]}
steps:
  - {name: qkv, op: linear, x: x, norm: qkv_gain, eps: epsilon, weight: qkv, out: h}
  - {op: slice, x: h, start: share(heads) * (key_size + rope_size), out: latent}
  - {name: queries, op: slice, x: h, stop: share(heads) * (key_size + rope_size), out: h}
