# x += a pre-norm SwiGLU MLP, tensor parallel over its width.
version: 1
takes:
  width: width                # a dim of `split`
  gate_up_from: [model.layers.$i.mlp.gate_proj.weight, model.layers.$i.mlp.up_proj.weight]
  gain_offset: null
weights:
  mlp_gain: {shape: [hidden], dtype: bf16, from: model.layers.$i.post_attention_layernorm.weight,
             offset: $gain_offset}
  gate_up: {shape: [2 * $width, hidden], dtype: auto, from: $gate_up_from,
            shard: {rows: [$width, $width]}}
  down: {shape: [hidden, $width], dtype: auto, from: model.layers.$i.mlp.down_proj.weight,
         shard: {columns: $width}}
steps:
  - {name: gate_up, op: linear, x: x, norm: mlp_gain, eps: epsilon, weight: gate_up,
     activation: swiglu, out: h}
  - {name: down, op: linear, x: h, weight: down, residual: once(x), out: x}
  - {name: down_sum, op: all_reduce, x: x, out: x}
