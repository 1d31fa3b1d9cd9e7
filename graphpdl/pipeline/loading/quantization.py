"""The quantisation settings of a config that we can read: FP8, int4 and MXFP4 weights.

Which weights are quantised, and with what scales, is read from the tensors themselves.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from graphpdl.errors import PipelineError
from graphpdl.formats.fp8 import BLOCK, Fp8
from graphpdl.formats.int4 import Int4
from graphpdl.formats.mxfp4 import Mxfp4
from graphpdl.formats.packed import Format

MODELOPT_FILE = "hf_quant_config.json"
WHOLE_ROW = -1
"""As a group size."""
ANY_MATRIX = "Linear"
"""As a target."""

_Rules = dict[str, list[Any]]

_MODELOPT = "modelopt"
_MODELOPT_BLOCKS = ["FP8_PB_WO", "fp8_pb_wo"]
_MODELOPT_ALGORITHMS = ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", *_MODELOPT_BLOCKS]
_EXEMPTIONS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_GROUP_SIZES = [*Int4.groups, WHOLE_ROW]
_INT4, _MXFP4 = "pack-quantized", "mxfp4-pack-quantized"
_FORMATS = ["float-quantized", "naive-quantized", "dense", _INT4, _MXFP4]
_BY_GROUP = ["group", "dynamic", True]
"""The act-orders of compressed-tensors that move columns."""
_SETTINGS: _Rules = {
    "quant_method": ["fp8", "compressed-tensors", "fbgemm_fp8", _MODELOPT, "gptq", "awq", "mxfp4"],
    "quant_algo": _MODELOPT_ALGORITHMS,
    "quantization.quant_algo": _MODELOPT_ALGORITHMS,
    "fmt": ["e4m3"],
    "weight_block_size": [[BLOCK, BLOCK]],
    "format": [*_FORMATS, "mixed-precision"],
    "sparsity_config.format": ["dense"],
    "transform_config": [{}],
}
_WITHOUT_METHOD: _Rules = {"bits": [], "load_in_4bit": [False], "load_in_8bit": [False]}
"""As MLX and early bitsandbytes write them."""
_FP8_GROUP: _Rules = {
    "weights.type": ["float"],
    "weights.num_bits": [8],
    "weights.symmetric": [True],
    "weights.strategy": ["tensor", "channel", "block"],
    "weights.block_structure": [[BLOCK, BLOCK], f"{BLOCK}x{BLOCK}"],
}
_GROUPS: dict[str, _Rules] = {
    _INT4: {
        "weights.type": ["int"],
        "weights.num_bits": [4],
        "weights.strategy": ["group", "channel"],
        "weights.group_size": _GROUP_SIZES,
        "weights.actorder": [*_BY_GROUP, "weight", "static", False],
        "input_activations": [],
        "output_activations": [],
    },
    _MXFP4: {
        "weights.type": ["float"],
        "weights.num_bits": [4],
        "weights.symmetric": [True],
        "weights.strategy": ["group", "tensor_group"],
        "weights.group_size": [32],
        "input_activations": [],
        "output_activations": [],
    },
}
_PACKINGS = {"gptq": ["gptq", "gptq_v2"], "awq": ["gemm", "GEMM"]}
_INTEGERS: _Rules = {
    "bits": [4],
    "w_bit": [4],
    "group_size": _GROUP_SIZES,
    "q_group_size": _GROUP_SIZES,
    "pack_dtype": ["int32"],
    "is_marlin_format": [False],
    "rotation": [],
    "activation": [],
    "adapter": [],
}
"""Of GPTQ and AWQ."""


@dataclass(frozen=True)
class Scheme:
    """What the settings add to a 4-bit checkpoint's tensors."""

    method: str | None
    group_sizes: Sequence[int]
    zeros: Literal["as they are", "each less one", "words less ones"]
    """How GPTQ's are stored."""
    has_zeros: bool
    has_act_order: bool
    """These two say that every matrix has such a tensor, so that its absence is an error."""


@dataclass(frozen=True)
class Coverage:
    """Modules whose scales, by the settings, each cover only some of a row's columns."""

    format: Format
    exempt: Sequence[str]
    """Names or patterns of those that may be stored otherwise."""
    targets: Sequence[str] = (ANY_MATRIX,)
    act_order_group: int = 0
    """The size of a group, if act-order scatters its columns."""


def settings_key(config: Mapping[str, Any]) -> str:
    """Early compressed-tensors wrote another, which matters only where codes are packed."""
    is_packed = "pack" in str(_section(config, "compression_config").get("format"))
    is_early = is_packed and not config.get("quantization_config")
    return "compression_config" if is_early else "quantization_config"


def require_kept(settings: Mapping[str, Any], precision: str) -> None:
    """Refuses from the settings alone what the tensors would be refused for."""
    formats = {"gptq": "int4", "awq": "int4", "mxfp4": "mxfp4", _INT4: "int4", _MXFP4: "mxfp4"}
    exact = ("auto", "bf16", "lossless")
    for key in ("quant_method", "format"):
        if (own := formats.get(str(settings.get(key)))) and precision not in (own, *exact):
            raise PipelineError(f"it {rounds_again(own, precision)}")


def rounds_again(stored: str, precision: str) -> str:
    return (
        f"is stored as {stored}, which {precision} would round again; let its precision be auto, "
        f"{stored} or bf16"
    )


def scheme_of(settings: Mapping[str, Any]) -> Scheme:
    """Of settings that are allowed."""
    method, sizes = settings.get("quant_method"), []
    zeros: Any = "as they are"
    if method in ("gptq", "awq"):
        layers = [settings, *_entries(settings, "dynamic").values()]
        if _size_in(settings):
            sizes = list(filter(None, map(_size_in, layers)))
        if (settings.get("checkpoint_format") or settings.get("format")) != "gptq_v2":
            by_gptqmodel = "gptqmodel" in str(_section(settings, "meta").get("quantizer"))
            zeros = "words less ones" if by_gptqmodel else "each less one"
        has_zeros = True
        has_act_order = all(each.get("desc_act", settings.get("desc_act")) for each in layers)
    else:
        groups = _entries(settings, "config_groups").values()
        layers = [_section(g, "weights") for g in groups if _format_of(g, settings) == _INT4]
        sizes = [_size_in(each) or WHOLE_ROW for each in layers if each]
        has_zeros = bool(layers) and all(each.get("symmetric") is False for each in layers)
        has_act_order = bool(layers) and all(each.get("actorder") in _BY_GROUP for each in layers)
    return Scheme(method, sizes or _GROUP_SIZES, zeros, has_zeros, has_act_order)


def coverage_of(settings: Mapping[str, Any]) -> list[Coverage]:
    """Of settings that are allowed. gpt-oss's MXFP4 names no targets, and so has none."""
    levels = settings, _section(settings, "quantization")
    exempt = [name for each in levels for key in _EXEMPTIONS for name in _names_in(each.get(key))]
    if settings.get("quant_method") in ("gptq", "awq"):
        targets = _names_in(settings.get("modules_in_block_to_quantize")) or [ANY_MATRIX]
        scatters = settings.get("desc_act") and not settings.get("static_groups")
        exempt += _section(settings, "dynamic")
        return [Coverage(Int4, exempt, targets, _size_in(settings) if scatters else 0)]
    algorithms = (each.get("quant_algo") for each in levels)
    if settings.get("weight_block_size") or any(each in _MODELOPT_BLOCKS for each in algorithms):
        return [Coverage(Fp8, exempt)]
    found, groups = [], _entries(settings, "config_groups").values()
    for group in groups:
        weights = _section(group, "weights")
        blocks = Fp8 if weights.get("strategy") == "block" else None
        if format := {_INT4: Int4, _MXFP4: Mxfp4}.get(_format_of(group, settings), blocks):
            others = _names_in([each.get("targets") for each in groups if each is not group])
            targets = _names_in(group.get("targets"))
            scatters = format is Int4 and weights.get("actorder") in _BY_GROUP
            size = _size_in(weights) if scatters else 0
            found.append(Coverage(format, exempt + others, targets, size))
    return found


def allowed_settings(settings: object) -> dict[tuple[str, ...], list[Any]]:
    """The values that each path into a `quantization_config` may have, besides null."""
    if not isinstance(settings, Mapping):
        return {}
    method = settings.get("quant_method")
    if method not in ("gptq", "awq"):
        rules = _under((), _SETTINGS if method else _SETTINGS | _WITHOUT_METHOD)
        for name, group in _entries(settings, "config_groups").items():
            own = _GROUPS.get(_format_of(group, settings), _FP8_GROUP)
            rules |= _under(("config_groups", name), {"format": _FORMATS} | own)
        return rules
    packings = _PACKINGS[method]
    own = _INTEGERS | dict.fromkeys(("checkpoint_format", "format", "version"), packings)
    if settings.get("backend") == "llm-awq":  # The others are kernels, and this one a packing.
        own["backend"] = ["autoawq"]
    rules = _under((), own)
    for pattern in _entries(settings, "dynamic"):
        rules |= _under(("dynamic", pattern), own)
    return rules


def with_modelopt(settings: object, from_its_file: Mapping[str, Any]) -> object:
    """A `quantization_config`, with what Model Optimizer wrote in a file of its own."""
    own = settings or {}
    if not isinstance(own, Mapping) or own.get("quant_method", _MODELOPT) != _MODELOPT:
        return settings
    return {**from_its_file, "quant_method": _MODELOPT, **own}


def _under(start: tuple[str, ...], rules: _Rules) -> dict[tuple[str, ...], list[Any]]:
    return {(*start, *key.split(".")): allowed for key, allowed in rules.items()}


def _section(settings: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return found if isinstance(found := settings.get(key), Mapping) else {}


def _entries(settings: Mapping[str, Any], key: str) -> dict[str, Mapping[str, Any]]:
    section = _section(settings, key)
    return {name: _section(section, name) for name in section}


def _names_in(value: object) -> list[str]:
    """Those of a list, or of a list of lists."""
    if isinstance(value, list):
        return [name for item in value for name in _names_in(item)]
    return [value] if isinstance(value, str) else []


def _format_of(group: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    return str(group.get("format") or settings.get("format"))


def _size_in(settings: Mapping[str, Any]) -> int:
    return int(settings.get("group_size") or settings.get("q_group_size") or 0)
