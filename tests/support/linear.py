"""The oracle for `linear`: its documented arithmetic in float64, with none of its code."""

import torch
from support.cards import CARD
from support.ops import ROUNDING, Guarded, assert_within, bf16, exact
from support.products import ACTIVATIONS, FP8, GATED, activated

import graphpdl as gp

EVERYTHING = ("bias", "norm", "swiglu", "residual")

# What summing may lose, as a share of the root of the sum of the products' squares. FP8 wgmma keeps
# 13 bits of each 128 columns' partial sums, which are a few such roots; it truncates, so the
# losses of a block's 128 products can add up. Float32, which a CPU always uses, has ten bits more.
_WGMMA_FP8, _FLOAT32 = 2.0**-7, 2.0**-13


class Layer:
    """A weight and what is fused with it, and the same layer in float64."""

    def __init__(self, rows, columns, precision, device, fused=(), block=(128, 128)):
        self.precision, self.device, self.options = precision, device, {}
        if precision == "fp8":
            height, width = block
            down, across = torch.arange(rows) // height, torch.arange(columns) // width
            # Far apart, so that a neighbour's scale would show.
            scales = 2 ** (4 * torch.rand(down[-1] + 1, across[-1] + 1) - 2) / (64 * columns**0.5)
            values = (64 * torch.randn(rows, columns, device=device)).clamp(-448, 448).to(FP8)
            self.weight = gp.Weight(values, scales)
            self.matrix = values.float().double() * scales.to(device)[down][:, across]
        else:
            self.weight = gp.Weight(bf16(rows, columns, device=device, scale=columns**-0.5))
            self.matrix = self.weight.data.double()
        if "bias" in fused:
            self.options["bias"] = gp.Weight(bf16(rows, device=device))
        if "norm" in fused:
            self.options |= {"norm": gp.Weight(bf16(columns, device=device)), "eps": 0.01}
        for name in ACTIVATIONS.keys() & fused:
            self.options["activation"] = name
        self.width = rows // 2 if GATED.keys() & fused else rows
        self.has_residual = "residual" in fused

    def arguments(self, *tokens):
        x = bf16(*tokens, self.matrix.shape[1], device=self.device)
        x[..., ::200] *= 8  # Gives the blocks of a row different scales.
        residual = bf16(*tokens, self.width, device=self.device) if self.has_residual else None
        return {"x": x, "weight": self.weight, "residual": residual, **self.options}

    def assert_right(self, y, x, weight, residual, bias=None, norm=None, eps=0, activation=None):
        operand = self._rounded(exact(x) if norm is None else exact(x) * exact(norm))
        if norm is not None:
            operand = operand / (exact(x).square().mean(-1, keepdim=True) + eps).sqrt()
        operand = operand.to(self.device)
        value = (operand @ self.matrix.T).cpu() + (0 if bias is None else exact(bias))
        on_wgmma = self.precision == "fp8" and y.is_cuda and CARD.is_hopper
        slack = (_WGMMA_FP8 if on_wgmma else _FLOAT32) * (
            operand**2 @ self.matrix.T**2
        ).sqrt().cpu()
        if activation:
            value, slack = activated(activation, value, slack)
        value = value + (0 if residual is None else exact(residual))
        assert_within(y, value, slack + ROUNDING * (value.abs() + slack) + 1e-6)
        if value.numel() >= 1000:  # Among many values, the worst case is far from the typical one.
            assert (exact(y) - value).norm() <= ROUNDING * value.norm()

    def assert_right_at(self, *tokens):
        arguments = self.arguments(*tokens)
        guarded = Guarded((*tokens, self.width), self.device, gap=5)
        assert gp.ops.linear(**arguments, out=guarded.out) is guarded.out
        self.assert_right(guarded.out, **arguments)
        assert guarded.intact()

    def _rounded(self, x):
        """The factor is in float32 as documented, since its last bit decides ties."""
        if self.precision == "bf16":
            return x.bfloat16().double()
        blocks = []
        for block in x.float().split(128, dim=-1):
            peak = block.abs().amax(-1, keepdim=True).clamp_min(1e-4)
            blocks.append((block * (1 / peak * 448)).to(FP8).double() * peak.double() / 448)
        return torch.cat(blocks, dim=-1)
