# x += a pre-norm gated MLP, tensor parallel over its width.
version: 1
takes:
  width: width                # a dim of `split`
  gain_from: model.layers.$i.post_attention_layernorm.weight
  gain_offset: null
  gate_up_from: [model.layers.$i.mlp.gate_proj.weight, model.layers.$i.mlp.up_proj.weight]
  activation: swiglu
  residual: once(x)
  out: x
weights:
  mlp_gain: {shape: [hidden], dtype: bf16, from: $gain_from, offset: $gain_offset}
steps:
  - {use: gated_mlp, width: $width, gate_up_from: $gate_up_from, norm: mlp_gain,
     activation: $activation, residual: $residual, out: $out}
