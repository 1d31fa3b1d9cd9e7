# SmolLM3, which is not shipped; new_architecture.py runs it. It is Llama, but for layers without RoPE.
version: 1
name: smollm3
extends: decoder
# These hold only where there is no config.json.
dims: {layers: 36, hidden: 2048, width: 11008, vocab: 128256, heads: 16, kv_heads: 4, head_size: 128}
params: {tied: true, epsilon: 1e-6, theta: 5000000, rotates: [1, 1, 1, 0]}
config: {rotates: no_rope_layers}   # despite its name, 1 is a layer with RoPE
supports:  # Refuse whatever the steps below would get wrong in silence.
  model_type: smollm3
  hidden_act: silu
  attention_bias: false
  mlp_bias: false
  use_sliding_window: false
  layer_types: full_attention
split: {width: evenly}
steps:
  - use: embed
  - repeat: layers
    steps:
      - {use: attention, rope: {match: rotates, 1: true, 0: false}}
      - use: mlp
  - use: lm_head
