"""Writes a fixture of 4-bit matrices that a maker's own code packed and then dequantised.

    PYTHONPATH=FOLDER python tests/models/makers/write.py NAME

FOLDER holds the package that NAME gives, as `pip install --no-deps --target FOLDER` leaves it, or
GPTQModel's unpacked source. Only the modules that pack are run, since the rest need a GPU.
"""

import ast
import importlib.util
import json
import math
import sys
import tempfile
import types
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch
import transformers.pytorch_utils
from safetensors.torch import save_file
from torch import nn

ROWS, COLUMNS = 32, 128


def without_init(*packages):
    for name in packages:
        folders = importlib.util.find_spec(name).submodule_search_locations
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = list(folders)


def drawn(size, zeros, shuffled=False, dtype=torch.float16):
    """A layer that lies on its grid, with scales and zero points [N, groups], and its g_idx."""
    groups = torch.arange(COLUMNS, dtype=torch.int32) // size
    groups = groups[torch.randperm(COLUMNS)] if shuffled else groups
    scales = (0.01 + torch.rand(ROWS, COLUMNS // size) / 50).to(dtype)
    points = torch.randint(*zeros, scales.shape).float()
    layer = nn.Linear(COLUMNS, ROWS, bias=False, dtype=dtype)
    codes = torch.randint(16, (ROWS, COLUMNS))
    layer.weight.data = ((codes - points[:, groups]) * scales[:, groups]).to(dtype)
    return layer, scales, points, groups


def auto_gptq():
    without_init("auto_gptq", "auto_gptq.nn_modules")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    for size, zeros, shuffled in [(64, (8, 9), False), (32, (1, 16), True), (-1, (1, 16), False)]:
        layer = QuantLinear(4, size, COLUMNS, ROWS, bias=False)
        layer.pack(*drawn(layer.group_size, zeros, shuffled))
        config = {"quant_method": "gptq", "bits": 4, "group_size": size, "desc_act": shuffled}
        yield config, layer.state_dict(), layer(torch.eye(COLUMNS).half()).T


def gptqmodel():
    root = Path(importlib.util.find_spec("gptqmodel").submodule_search_locations[0])
    scope = {"t": torch, "torch": torch, "nn": nn, "np": np, "math": math, "_ConvNd": nn.Conv1d}
    scope |= {"transformers": transformers, "THREADPOOLCTL": MagicMock(), "log": MagicMock()}
    scope |= {"BaseQuantLinear": nn.Module, "QuantizeConfig": object}

    def function(file, name):
        nodes = ast.walk(ast.parse((root / file).read_text()))
        node = next(each for each in nodes if getattr(each, "name", None) == name)
        exec(compile(ast.Module([node], []), file, "exec"), scope)
        return scope[name]

    for format in ("gptq_v2", "gptq"):
        layer, (wide, *grid) = nn.Module(), drawn(32, (0, 16), shuffled=True)
        vars(layer).update(bits=4, maxq=15, pack_factor=8, pack_dtype_bits=32, planar=False)
        vars(layer).update(pack_np_math_dtype=np.uint32, pack_np_dtype=np.int32)
        vars(layer).update(pack_dtype=torch.int32, qzero_format=MagicMock())
        function("nn_modules/qlinear/__init__.py", "pack_original")(layer, wide, *grid)
        if format == "gptq":
            function("utils/model.py", "convert_gptq_v2_to_v1_format_module")(layer, layer)
        config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
        config |= {"checkpoint_format": format, "meta": {"quantizer": ["gptqmodel:7.7.0"]}}
        yield config, layer.state_dict(), wide.weight.data  # Which lies on its grid.


def autoawq():
    without_init("awq", "awq.modules", "awq.modules.linear", "awq.utils")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    wide, scales, zeros, _ = drawn(64, (0, 16))
    layer = WQLinear_GEMM.from_linear(wide, 4, 64, scales=scales.T, zeros=zeros.T)
    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}
    meant = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 64).T
    yield config, layer.state_dict(), meant


def _compressed_config(format, arguments):
    group = {
        "targets": ["Linear"],
        "weights": json.loads(json.dumps(arguments.model_dump(), default=str)),
    }
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"g": group}}


def compressed_tensors():
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    for format, settings in [
        ("pack-quantized", {"group_size": 128, "actorder": "weight"}),
        ("pack-quantized", {"group_size": 32, "symmetric": False}),
        ("pack-quantized", {"strategy": "channel", "symmetric": False}),
        ("mxfp4-pack-quantized", {"group_size": 32, "type": "float", "scale_dtype": torch.uint8}),
    ]:
        arguments = QuantizationArgs(num_bits=4, **settings)
        zeros = (8, 9) if arguments.symmetric else (0, 16)
        wide, scales, points, _ = drawn(
            settings.get("group_size", 128), zeros, dtype=torch.bfloat16
        )
        if "mxfp4" in format:
            scales = scales.log2().round().exp2()
        tensors = {"weight": wide.weight.data, "weight_scale": scales}
        tensors["weight_zero_point"] = (points - 8).to(torch.int8)
        scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
        compressor = BaseCompressor.get_value_from_registry(format)
        tensors = compressor.compress(tensors, scheme)
        meant = compressor.decompress(tensors, scheme)["weight"]
        yield _compressed_config(format, arguments), tensors, meant


def compressed_tensors_with_g_idx():
    """Later releases no longer write `actorder: group`."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    arguments = QuantizationArgs(num_bits=4, group_size=32, actorder="group")
    wide, scales, _, groups = drawn(32, (8, 9), shuffled=True)
    compressor = PackedQuantizationCompressor()
    tensors = compressor.compress_weight(wide.weight.data, scales, arguments, g_idx=groups)
    tensors |= {"weight_scale": scales, "weight_g_idx": groups}
    meant = compressor.decompress_weight(tensors, arguments)
    yield _compressed_config("pack-quantized", arguments), tensors, meant


def gpt_oss():
    without_init("gpt_oss", "gpt_oss.torch")
    from gpt_oss.torch.weights import Checkpoint

    tensors = {
        "weight.blocks": torch.randint(256, (2, 16, COLUMNS // 32, 16), dtype=torch.uint8),
        "weight.scales": torch.randint(110, 135, (2, 16, COLUMNS // 32), dtype=torch.uint8),
    }
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, f"{folder}/model.safetensors")
        meant = Checkpoint(folder, torch.device("cpu"))._get_mxfp4_tensor(*tensors)
    yield {"quant_method": "mxfp4"}, tensors, meant


MAKERS = {
    "auto-gptq-0.7.1": auto_gptq,
    "gptqmodel-7.7.0": gptqmodel,
    "autoawq-0.2.7": autoawq,
    "compressed-tensors-0.21.0": compressed_tensors,
    "compressed-tensors-0.11.0": compressed_tensors_with_g_idx,
    "gpt-oss-0.0.9": gpt_oss,
}

if __name__ == "__main__":
    torch.manual_seed(0)
    stored, configs = {}, {}
    for case, (config, tensors, meant) in enumerate(MAKERS[sys.argv[1]]()):
        configs[str(case)] = json.dumps(config)
        for key, tensor in {**tensors, "meant": meant}.items():
            stored[f"{case}.{key}"] = tensor.detach().contiguous()
    save_file(stored, Path(__file__).with_name(f"{sys.argv[1]}.safetensors"), configs)
