"""The names that dtypes have in pipeline files and in messages."""

import torch

from graphpdl.formats import FORMATS
from graphpdl.formats.bf16 import Plain
from graphpdl.formats.fp8 import FP8
from graphpdl.formats.packed import Format
from graphpdl.pipeline.spec.document import Node
from graphpdl.pipeline.words import choices

_SPELLINGS = {
    torch.bfloat16: ("bf16", "bfloat16"),
    FP8: ("fp8", "float8_e4m3fn", "float8", "fp8_e4m3", "f8_e4m3", "e4m3"),
    torch.float16: ("fp16", "float16", "f16", "half"),
    torch.float32: ("fp32", "float32", "f32", "float"),
    torch.int32: ("int32", "i32"),
    torch.int64: ("int64", "i64", "long"),
    torch.uint8: ("uint8", "u8"),
    torch.bool: ("bool",),
}
PREFIX = "torch."
BY_NAME = {name: dtype for dtype, names in _SPELLINGS.items() for name in names}
ONLY_OF_WEIGHTS = [name for name in FORMATS if name not in BY_NAME]


def dtype_of(node: Node) -> torch.dtype:
    text = node.text("dtype")
    name = text.lower().removeprefix(PREFIX)
    if name not in BY_NAME:
        raise node.place.error(f"there is no dtype {text!r}; {choices(name, BY_NAME)}")
    return BY_NAME[name]


def storage_of(node: Node) -> tuple[Format, torch.dtype]:
    """A weight's `dtype` names a format, or the dtype of values that are held as they are."""
    if (name := node.text("dtype").lower()) in FORMATS:
        return FORMATS[name], dtype_for(FORMATS[name])
    dtype = dtype_of(node)
    return FORMATS.get(name_of(dtype), Plain), dtype


def dtype_for(format: Format) -> torch.dtype:
    """One whose values torch has no dtype for is made from bf16."""
    return BY_NAME.get(format.name, torch.bfloat16)


def name_of(dtype: torch.dtype) -> str:
    return _SPELLINGS[dtype][0] if dtype in _SPELLINGS else str(dtype).removeprefix(PREFIX)
