# gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped
# SwiGLU. Without a checkpoint it has gpt-oss-20b's sizes.
version: 1
name: gpt-oss
extends: windowed_decoder
dims: {layers: 24, hidden: 2880, width: 2880, vocab: 201088, heads: 64, kv_heads: 8, head_size: 64,
       experts: 32, top_k: 4}
params: {tied: false, epsilon: 1e-5, theta: 150000, window: 128, alpha: 1.702, limit: 7.0,
         layer_types: [sliding_attention, full_attention]}
config:
  head_size: head_dim
  window: sliding_window
  layer_types: layer_types
  experts: num_local_experts
  top_k: num_experts_per_tok
  alpha: {from: swiglu_alpha, else: 1.702}
  limit: {from: swiglu_limit, else: 7.0}
supports:
  model_type: gpt_oss
  attention_bias: true
split: {experts: evenly}
steps:
  - use: embed
  - repeat: layers
    weights:                  # gate and up are stored in turns, and bf16 experts transposed
      sinks: {shape: [heads], dtype: fp32, from: model.layers.$i.self_attn.sinks,
              shard: {heads: heads}}
      o_bias: {shape: [hidden], dtype: bf16, from: model.layers.$i.self_attn.o_proj.bias}
      router_bias: {shape: [experts], dtype: fp32, from: model.layers.$i.mlp.router.bias}
      gate_up_bias:
        shape: [experts, 2 * width]
        dtype: bf16
        from: {key: model.layers.$i.mlp.experts.gate_up_proj_bias, columns: [1, 1]}
        shard: {experts: experts}
      down_bias: {shape: [experts, hidden], dtype: bf16, shard: {experts: experts},
                  from: model.layers.$i.mlp.experts.down_proj_bias}
    steps:
      - use: qkv_bias
      - match: layer_types
        full_attention: &attention
          {use: attention, qkv_bias: qkv_bias, o_bias: once(o_bias), sinks: sinks}
        sliding_attention:
          {<<: *attention, window: window, blocks: window_blocks, block_tables: window_tables}
      - use: moe
        router_from: model.layers.$i.mlp.router.weight
        gate_up_from:
          - {key: model.layers.$i.mlp.experts.gate_up_proj, columns: [1, 1], transpose: true}
        down_from: [{key: model.layers.$i.mlp.experts.down_proj, transpose: true}]
        gate_up_or: null
        down_or: null
        router_bias: router_bias
        gate_up_bias: gate_up_bias
        down_bias: down_bias
        swiglu_alpha: alpha
        swiglu_beta: 1
        swiglu_limit: limit
  - use: lm_head
