# The two GEMMs of a gated MLP over x, tensor parallel over its width. `mlp` uses it.
version: 1
takes:
  width: width                # a dim of `split`
  gate_up_from: [model.layers.$i.mlp.gate_proj.weight, model.layers.$i.mlp.up_proj.weight]
  gate_up: gate_up            # what to call the two weights and their steps
  down: down
  norm: null                  # the name of a weight
  activation: swiglu
  residual: null
  out: h
weights:
  $gate_up: {shape: [2 * $width, hidden], dtype: auto, from: $gate_up_from,
             shard: {rows: [$width, $width]}}
  $down: {shape: [hidden, $width], dtype: auto, from: model.layers.$i.mlp.down_proj.weight,
          shard: {columns: $width}}
steps:
  - {name: $gate_up, op: linear, x: x, norm: $norm, eps: epsilon, weight: $gate_up,
     activation: $activation, out: h}
  - {name: $down, op: linear, x: h, weight: $down, residual: $residual, out: $out}
  - {name: "${down}_sum", op: all_reduce, x: $out, out: $out}
