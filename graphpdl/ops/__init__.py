"""Ops: plain functions that launch on the current stream, each with a torch reference."""

from graphpdl.ops.linear import linear
from graphpdl.ops.rmsnorm import rmsnorm

__all__ = ["linear", "rmsnorm"]
