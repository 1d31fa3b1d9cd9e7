"""4-bit weights for tests, with what they mean. tests/models/makers has the makers' own."""

import re

import torch
from support.models import edit_config, edit_tensors

from graphpdl.formats.int4 import Int4
from graphpdl.formats.weight import weight_of

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}


def compressed(format="pack-quantized", **weights):
    usual = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": True}
    groups = {"group_0": {"weights": usual | weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


CONFIGS = {
    "gptq": GPTQ,
    "gptq, a short last group": GPTQ | {"group_size": 128, "checkpoint_format": "gptq_v2"},
    "act-order": GPTQ | {"desc_act": True},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"},
    "compressed": compressed(),
    "mxfp4": compressed("mxfp4-pack-quantized", type="float", group_size=32),
}


def paired(codes):
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def words(codes, order=range(8)):
    eights = codes.unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << 4 * torch.arange(8)).sum(-1).to(torch.int32)


def int4(*shape, group=32, dtype=torch.float16, zeros=True, order=None, device="cpu"):
    """A Weight, and its values."""
    codes = torch.randint(16, shape)
    scales = (0.005 + torch.rand(*shape[:-1], shape[-1] // group) / 100).to(dtype)
    points = torch.randint(6, 10, scales.shape) if zeros else torch.full(scales.shape, 8)
    of_column = torch.arange(shape[-1]) // group
    meant = (codes - points[..., of_column]) * scales.float()[..., of_column]
    if order is not None:
        meant = meant.take_along_dim(order.argsort().unsqueeze(-2), -1)
    packed = Int4(
        paired(codes),
        scales,
        points.to(torch.uint8) if zeros else None,
        None if order is None else order.int(),
    )
    return weight_of(packed.copied_to(torch.device(device))), meant


def stored(kind, rows, columns, seed=0):
    """A layer's tensors by the end of their keys, and its matrix. `seed` draws its act-order."""
    config, codes = CONFIGS[kind], torch.randint(16, (rows, columns))
    if kind == "mxfp4":
        exponents = torch.randint(120, 123, (rows, columns // 32))
        meant = E2M1[codes] * 2.0 ** (exponents - 127).repeat_interleave(32, -1)
        return {"weight_packed": paired(codes), "weight_scale": exponents.byte()}, meant
    groups = torch.arange(columns) // config.get("group_size", 64)
    if kind == "act-order":
        groups = groups[torch.randperm(columns, generator=torch.Generator().manual_seed(seed))]
    scales = (0.01 + torch.rand(rows, groups.max() + 1) / 100).half()
    zeros = torch.randint(6, 10, scales.shape)
    if kind in ("gptq", "compressed"):
        zeros.fill_(8)
    meant = (codes - zeros[:, groups]) * scales.float()[:, groups]
    if kind == "compressed":
        tensors = {"weight_packed": words(codes), "weight_scale": scales}
        tensors["weight_shape"] = torch.tensor([rows, columns])
    elif kind == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        tensors = {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order)}
        tensors["scales"] = scales.T
    else:
        less = int("checkpoint_format" not in config)
        tensors = {"qweight": words(codes).T, "qzeros": words(zeros.T - less), "scales": scales.T}
        tensors["g_idx"] = groups.int()
    return {end: tensor.contiguous() for end, tensor in tensors.items()}, meant


def quantise(folder, kind, skip="nothing"):
    """Give the checkpoint random 4-bit layers. Returns what its tensors mean."""
    meant = {}

    def change(tensors):
        for key, matrix in list(tensors.items()):
            meant[key] = matrix.float()
            if re.search(r"(proj|proj_[a-z]+|w[123])\.weight$", key) and not re.search(skip, key):
                expert = int([0, *re.findall(r"experts\.(\d+)", key)][-1])
                own, meant[key] = stored(kind, *tensors.pop(key).shape, seed=expert)
                tensors.update({key.removesuffix("weight") + end: t for end, t in own.items()})

    edit_tensors(folder, change)
    edit_config(folder, quantization_config=CONFIGS[kind])
    return meant
