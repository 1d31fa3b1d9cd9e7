# Declares `q_gain` and `k_gain`, for the `q_norm` and `k_norm` of the block `attention`.
version: 1
weights:
  q_gain: {shape: [head_size], dtype: bf16, from: model.layers.$i.self_attn.q_norm.weight}
  k_gain: {shape: [head_size], dtype: bf16, from: model.layers.$i.self_attn.k_norm.weight}
steps: []
