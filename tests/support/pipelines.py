"""Small pipelines for tests."""

import re
import textwrap
from pathlib import Path

import graphpdl as gp
from graphpdl.runtime.shipped import BLOCKS, PIPELINES

SMALL_LLAMA = {"layers": 2, "hidden": 192, "width": 320, "vocab": 512, "heads": 6, "kv_heads": 2}
SMALL_ARGUMENTS = ["rmsnorm_gemm", "--dim", "hidden=256", "--dim", "width=512"]
"""`small_pipeline`, on the command line."""
RELEASED_LLAMA = Path(__file__).parents[1] / "release" / "c6239d7" / "llama.yaml"
"""It is written out in one file."""
MLP = """\
version: 1
name: mlp
dims: {tokens: [1, 4], hidden: 128, width: 256, layers: 2}
inputs:
  x: {shape: [tokens, hidden], dtype: bf16}
steps:
  - repeat: layers
    weights:
      gain: {shape: [hidden], dtype: bf16, from: layers.$i.norm}
      gate_up: {shape: [2 * width, hidden], dtype: fp8, from: [layers.$i.gate, layers.$i.up]}
      down: {shape: [hidden, width], dtype: fp8, from: layers.$i.down}
    steps:
      - {op: linear, x: x, norm: gain, eps: 1e-5, weight: gate_up, activation: swiglu, out: h}
      - {op: linear, x: h, weight: down, residual: x, out: x}
outputs: [x]
"""


def load_text(folder, text, device="cpu", **options):
    path = folder / "mlp.yaml"
    path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
    return gp.load(path, device=device, **options)


def small_pipeline(device):
    return gp.load("rmsnorm_gemm", dims={"hidden": 256, "width": 512}, device=device)


def edited_copy(folder, model, old, new):
    """The path of a copy of a shipped model and its blocks, edited wherever they say `old`."""
    named, files, left = r"\b(use|extends): (\w+)", {}, {"own": PIPELINES[model]}
    while left:
        name, path = left.popitem()
        left |= {used: BLOCKS[used] for _, used in re.findall(named, path.read_text())}
        files[name] = re.sub(named, r"\1: \2.yaml", path.read_text())
    assert any(old in text for text in files.values())
    for name, text in files.items():
        (folder / f"{name}.yaml").write_text(text.replace(old, new, 1))
    return folder / "own.yaml"


def edited(old, new, text=MLP):
    assert old in text
    return text.replace(old, new, 1)
