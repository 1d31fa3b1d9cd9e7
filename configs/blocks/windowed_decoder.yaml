# `decoder`, for a model with sliding windows. Its windowed layers take these blocks and tables, so
# that `Decoder` can give them a cache the size of the window.
version: 1
extends: decoder
dims: {window_blocks: blocks}
inputs:
  window_tables: {shape: [tokens, table], dtype: int64, example: arange}
