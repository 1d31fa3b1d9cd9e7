# What decoder-only models share, for `extends`. A family gives its steps, and a default for each
# name under `config`.
version: 1
dims:
  tokens: [1, 2, 4, 8, 16]
  context: 128                # the most tokens that a sequence holds
  block_size: 64              # the tokens in a page of the KV cache
  table: (context + block_size - 1) // block_size
  blocks: max(tokens) * table
  q: heads * head_size
  kv: kv_heads * head_size
config:
  layers: num_hidden_layers
  hidden: hidden_size
  width: intermediate_size
  vocab: vocab_size
  heads: num_attention_heads
  kv_heads: num_key_value_heads
  head_size: {from: head_dim, else: hidden // heads}
  tied: tie_word_embeddings
  epsilon: rms_norm_eps
  theta: rope_parameters.rope_theta
skips:                        # what a checkpoint may hold beside its text model
  vision: [vision_tower, vision_model, visual, vision_embedder, embed_vision, connector,
           multi_modal_projector, mm_projector]
  audio: [audio_tower, embed_audio]
  draft: mtp
split: {heads: evenly, kv_heads: or_repeat, vocab: or_whole}
inputs:
  ids: {shape: [tokens], dtype: int64, example: arange}
  positions: {shape: [tokens], dtype: int64, pad: -1, example: context - 1}
  block_tables: {shape: [tokens, table], dtype: int64, example: arange}
outputs: [logits]
