# logits from x: the final norm and the lm_head, which is the embedding if the param `tied` is true.
version: 1
takes: {gain_offset: null}
weights:
  head_gain: {shape: [hidden], dtype: bf16, from: model.norm.weight, offset: $gain_offset}
  head: {shape: [vocab, hidden], dtype: bf16, from: lm_head.weight, else: embed, when: tied,
         shard: {rows: vocab}}
steps:
  - {name: head, op: linear, x: x, norm: head_gain, eps: epsilon, weight: head, out: logits}
  - {name: gather, op: all_gather, x: logits, columns: vocab, out: logits}
