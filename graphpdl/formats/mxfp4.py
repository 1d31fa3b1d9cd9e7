"""MXFP4, of the OCP's microscaling formats: e2m1 codes, and an e8m0 scale for each 32 columns."""

import torch
from torch import Tensor

from graphpdl.formats.nibbles import Nibbles, to_bytes, to_codes

_SIGN, _MAGNITUDE = 8, 7
_TOP_EXPONENT = 2  # Of e2m1, whose largest value is 6.
_NAN = 255
_MANTISSA_BITS = 23  # Of float32, whose exponent field is an e8m0.


class Mxfp4(Nibbles):
    name, kernel_type, groups, scale_dtypes = "mxfp4", "Mxfp4", (32,), (torch.uint8,)

    def round_(self, rows: Tensor) -> None:
        """A scale puts its group's peak in e2m1's top binade. Ties go to the even code."""
        wide = rows.unflatten(-1, (-1, self.group))
        exponents = wide.abs().amax(-1).view(torch.int32) >> _MANTISSA_BITS
        self.scales.copy_((exponents - _TOP_EXPONENT).clamp(min=0))
        size = wide.abs() / _powers(self.scales)[..., None]
        # Codes are half apart up to 2, one apart up to 4, and then two.
        codes = (2 * size).round().minimum(size.round() + 2).minimum((size / 2).round() + 4)
        signed = codes.clamp_(max=_MAGNITUDE) + _SIGN * wide.signbit()
        self.values.copy_(to_bytes(signed.to(torch.uint8).flatten(-2)))

    def dequantize(self) -> Tensor:
        """In fp16's fields a code reads as its value over 2¹⁴, so no table has to reach a GPU."""
        codes = to_codes(self.values).to(torch.int16)
        halves = ((codes & _MAGNITUDE) << 9).bitwise_or_((codes >> 3).neg_() << 15)
        wide = halves.view(torch.float16).float().mul_(2.0**14)
        grouped = wide.unflatten(-1, (self.scales.shape[-1], self.group))
        return grouped.mul_(_powers(self.scales)[..., None]).flatten(-2)

    def is_finite(self) -> bool:
        return not (self.scales == _NAN).any()


def _powers(scales: Tensor) -> Tensor:
    """As float32, in which the least of them is subnormal."""
    bits = (scales.int() << _MANTISSA_BITS).clamp_(min=1 << _MANTISSA_BITS - 1)
    return bits.view(torch.float32).masked_fill_(scales == _NAN, torch.nan)
