"""Ops: plain functions that launch on the current stream, each with a torch reference."""

from graphpdl.ops.attention import attention
from graphpdl.ops.embedding import embedding
from graphpdl.ops.linear import linear
from graphpdl.ops.moe import moe
from graphpdl.ops.rmsnorm import rmsnorm
from graphpdl.ops.sample import sample

__all__ = ["attention", "embedding", "linear", "moe", "rmsnorm", "sample"]
