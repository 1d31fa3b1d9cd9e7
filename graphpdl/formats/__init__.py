"""`Weight`, and one file for each format in which it can hold a matrix."""

import torch

from graphpdl.formats.bf16 import Plain
from graphpdl.formats.fp8 import FP8, Fp8
from graphpdl.formats.int4 import Int4
from graphpdl.formats.lossless import Lossless
from graphpdl.formats.mxfp4 import Mxfp4
from graphpdl.formats.packed import Format, Packed

FORMATS: dict[str, Format] = {each.name: each for each in (Fp8, Plain, Int4, Mxfp4, Lossless)}


def as_packed(values: torch.Tensor, scales: torch.Tensor | None = None) -> Packed:
    """Tensors that came without a format's name."""
    return Fp8(values, scales) if values.dtype == FP8 or scales is not None else Plain(values)
