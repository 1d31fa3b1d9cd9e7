"""The quantisation settings of a config that mean FP8 values times scales, which is what we read.

Which weights are FP8, and with what scales, is read from the tensors themselves.
"""

from collections.abc import Mapping
from typing import Any

from graphpdl.formats.fp8 import BLOCK

MODELOPT_FILE = "hf_quant_config.json"

_MODELOPT = "modelopt"
_MODELOPT_ALGORITHMS = ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "fp8_pb_wo"]
_SETTINGS: dict[str, list[Any]] = {
    "quant_method": ["fp8", "compressed-tensors", "fbgemm_fp8", _MODELOPT],
    "quant_algo": _MODELOPT_ALGORITHMS,
    "quantization.quant_algo": _MODELOPT_ALGORITHMS,
    "fmt": ["e4m3"],
    "weight_block_size": [[BLOCK, BLOCK]],
    "format": ["float-quantized", "naive-quantized", "dense"],
    "sparsity_config.format": ["dense"],
    "transform_config": [{}],
}
_WEIGHTS: dict[str, list[Any]] = {
    "type": ["float"],
    "num_bits": [8],
    "symmetric": [True],
    "strategy": ["tensor", "channel", "block"],
    "block_structure": [[BLOCK, BLOCK], f"{BLOCK}x{BLOCK}"],
}


def allowed_settings(settings: object) -> dict[str, list[Any]]:
    """The values that each dotted key of a `quantization_config` may have, besides null."""
    if not isinstance(settings, Mapping):
        return {}
    rules = dict(_SETTINGS)
    groups = settings.get("config_groups")
    for group in groups if isinstance(groups, Mapping) else ():
        rules |= {f"config_groups.{group}.weights.{key}": v for key, v in _WEIGHTS.items()}
    return rules


def with_modelopt(settings: object, from_its_file: Mapping[str, Any]) -> object:
    """A `quantization_config`, with what Model Optimizer wrote in a file of its own."""
    own = settings or {}
    if not isinstance(own, Mapping) or own.get("quant_method", _MODELOPT) != _MODELOPT:
        return settings
    return {**from_its_file, "quant_method": _MODELOPT, **own}
