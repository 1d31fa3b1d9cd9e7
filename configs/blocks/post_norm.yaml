# x += h, normed by one of the layer's modules.
version: 1
takes:
  module: required            # it names the weight and the step too
  gain_offset: null
  # The rest go to the op `add`.
  x: h
  residual: x
  out_scale: null
  out: x
weights:
  $module: {shape: [hidden], dtype: bf16, from: model.layers.$i.$module.weight,
            offset: $gain_offset}
steps:
  - {name: $module, op: add, x: $x, norm: $module, eps: epsilon, residual: $residual,
     out_scale: $out_scale, out: $out}
