"""The tensors that stand for a matrix in a 4-bit checkpoint, and how each maker lays them out.

An int32 word holds eight codes, from its lowest nibble up unless that is said otherwise.

| Maker | Codes | Scales | Zero points |
|---|---|---|---|
| GPTQ | [K/8, N] | [groups, N] | [groups, N/8]; v1 stores each less one |
| AWQ | [K, N/8], even rows first | [groups, N] | [groups, N/8], likewise |
| compressed-tensors | [N, K/8] | [N, groups] | [N/8, groups]. Experts may be stacked |
| its MXFP4 | bytes [N, K/2] | [N, K/32] | |
| gpt-oss | bytes [.., N, K/32, 16] | [.., N, K/32] | |
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from graphpdl.errors import ArgumentError
from graphpdl.formats.int4 import MIDDLE, Int4
from graphpdl.formats.mxfp4 import Mxfp4
from graphpdl.formats.nibbles import to_bytes, to_codes
from graphpdl.formats.packed import bands
from graphpdl.pipeline.loading.deferred import Deferred, Part, Stacked
from graphpdl.pipeline.loading.quantization import WHOLE_ROW, Scheme
from graphpdl.runtime.arithmetic import ceil_div

_OF_A_LAYER = {"codes": "qweight", "scales": "scales", "zeros": "qzeros", "order": "g_idx"}
"""What takes the place of the word `weight` in a key."""
_COMPRESSED = {
    "codes": "_packed",
    "scales": "_scale",
    "zeros": "_zero_point",
    "order": "_g_idx",
    "shape": "_shape",
}
_BLOCKS = [{"codes": f"{joint}blocks", "scales": f"{joint}scales"} for joint in "_."]
_WORDS, _BYTES, _INDICES = [torch.int32], [torch.uint8], [torch.int32, torch.int64]
_ONE_IN_EACH_NIBBLE = 0x11111111

Unpack = Callable[[range, torch.device], Tensor]
"""Gives the uint8 codes or zero points of some rows."""


def keys_for(key: str, given: Mapping[str, object]) -> dict[str, str]:
    """By role, the keys that may hold the matrix `key` in 4 bits. Empty if it has no codes."""
    if key in given:
        return {}
    spellings = [(key, suffixes) for suffixes in (_COMPRESSED, *_BLOCKS)]
    if key.rpartition(".")[2] == "weight":
        spellings.append((key.removesuffix("weight"), _OF_A_LAYER))
    for stem, suffixes in spellings:
        if stem + suffixes["codes"] in given:
            return {role: stem + suffix for role, suffix in suffixes.items()}
    return {}


def four_bit_part(keys: dict[str, str], given: Mapping[str, object], scheme: Scheme) -> Part:
    """Checks every shape and dtype. Only zero points and act-order are looked at."""
    stored = _Stored(keys, given, scheme)
    if keys["codes"].endswith(_OF_A_LAYER["codes"]):
        if scheme.method not in ("gptq", "awq"):
            raise ArgumentError(
                f"{keys['codes']!r} cannot be read without a quantization_config that says "
                '"gptq" or "awq"; pass the model\'s config.json as `config`'
            )
        return _gptq(stored) if scheme.method == "gptq" else _awq(stored)
    if keys["codes"].endswith("blocks"):
        outer = stored.tensor("codes", _BYTES, dims=(3, 4)).shape[:-1]
        return _mxfp4(stored, stored.tensor("codes", _BYTES, [(*outer, 16)]).flatten(-2))
    codes = stored.tensor("codes", _WORDS + _BYTES, dims=(2, 3))
    if codes.dtype in _BYTES:
        return _mxfp4(stored, codes)
    if codes.dim() == 2:
        return _compressed(stored, codes)
    return Stacked.of(list(map(_compressed, stored.by_expert(len(codes)), codes)))


class _Stored:
    def __init__(self, keys: dict[str, str], given: Mapping[str, object], scheme: Scheme) -> None:
        self.keys, self.scheme, self._given = keys, scheme, given

    def has(self, role: str) -> bool:
        return role in self.keys and self.keys[role] in self._given

    def by_expert(self, count: int) -> list["_Stored"]:
        """Each one's tensors. Makers differ in what a stack's `shape` holds, so it is left out."""
        stacks = {key: self._given[key] for role, key in self.keys.items() if self.has(role)}
        stacks.pop(self.keys["shape"], None)
        experts: list[dict[str, object]] = [{} for _ in range(count)]
        for key, stack in stacks.items():
            if not isinstance(stack, Tensor) or stack.shape[:1] != (count,):
                raise ArgumentError(
                    f"{key!r} is no tensor with an entry for each of {count} experts"
                )
            for expert, own in zip(experts, stack, strict=True):
                expert[key] = own
        return [_Stored(self.keys, expert, self.scheme) for expert in experts]

    def tensor(
        self,
        role: str,
        dtypes: Sequence[torch.dtype],
        shapes: Sequence[tuple[int, ...]] = (),
        dims: tuple[int, ...] = (2,),
    ) -> Tensor:
        """It has one of `shapes`, or without them one of those numbers of dimensions."""
        key = self.keys[role]
        if not self.has(role):
            raise ArgumentError(f"{self.keys['codes']!r} means nothing without {key!r}")
        value = self._given[key]
        if not isinstance(value, Tensor) or value.is_meta or value.layout != torch.strided:
            raise ArgumentError(f"{key!r} is no dense tensor with values")
        if value.dtype not in dtypes:
            raise ArgumentError(f"{key!r} is {value.dtype}; expected {_either(dtypes)}")
        if not (value.shape in shapes if shapes else value.dim() in dims and value.numel()):
            expected = _either(list(map(list, shapes))) or f"{_either(dims)} dimensions"
            raise ArgumentError(f"{key!r} has shape {list(value.shape)}; expected {expected}")
        return value.detach()

    def scales(self, rows: int, columns: int, transposed: bool) -> tuple[Tensor, int]:
        """As [N, groups], and the columns of a group, of which the last may have fewer."""
        Int4.group_for(columns)
        sizes = (columns if size == WHOLE_ROW else size for size in self.scheme.group_sizes)
        by_count = {ceil_div(columns, size): size for size in sizes}
        shapes = [(count, rows) if transposed else (rows, count) for count in by_count]
        scales = self.tensor("scales", Int4.scale_dtypes, shapes)
        scales = scales.T if transposed else scales
        return scales, by_count[scales.shape[1]]

    def act_order(self, columns: int, size: int) -> Tensor | None:
        if not self.has("order") and not (self.scheme.has_act_order and size < columns):
            return None
        groups = self.tensor("order", _INDICES, [(columns,)])
        in_order = torch.arange(columns, dtype=groups.dtype, device=groups.device) // size
        is_unset = self.scheme.method != "gptq" and bool((groups == -1).all())
        if is_unset or groups.equal(in_order):
            return None
        if not groups.sort().values.equal(in_order):
            raise ArgumentError(f"{self.keys['order']!r} does not give each group {size} columns")
        return groups


def _gptq(stored: _Stored) -> Part:
    words = stored.tensor("codes", _WORDS)
    rows, columns = words.shape[1], 8 * len(words)
    scales, size = stored.scales(rows, columns, transposed=True)
    zeros = stored.tensor("zeros", _WORDS, [(scales.shape[1], ceil_div(rows, 8))])

    def zero_points(own: Tensor) -> Tensor:
        # A zero point of 0 makes the two kinds of v1 differ.
        if stored.scheme.zeros == "words less ones":
            return _nibbles(own + _ONE_IN_EACH_NIBBLE)
        return _nibbles(own) + 1 & 15 if stored.scheme.zeros == "each less one" else _nibbles(own)

    return _int4(
        (rows, columns),
        lambda band, device: _nibbles(words[:, band.start : band.stop].to(device).T),
        scales,
        _across_words(zeros, zero_points),
        size,
        stored.act_order(columns, size),
    )


def _awq(stored: _Stored) -> Part:
    words = stored.tensor("codes", _WORDS)
    rows, columns = 8 * words.shape[1], len(words)
    scales, size = stored.scales(rows, columns, transposed=True)
    zeros = stored.tensor("zeros", _WORDS, [(scales.shape[1], rows // 8)])

    def in_order(own: Tensor) -> Tensor:
        return _nibbles(own).unflatten(-1, (-1, 2, 4)).mT.flatten(-3)

    codes, zero_points = (_across_words(each, in_order) for each in (words, zeros))
    return _int4((rows, columns), codes, scales, zero_points, size, stored.act_order(columns, size))


def _compressed(stored: _Stored, words: Tensor) -> Deferred:
    rows, columns = len(words), 8 * words.shape[1]
    if stored.has("shape"):
        meant = stored.tensor("shape", _INDICES, [(2,)]).tolist()
        if meant != [rows, columns]:
            raise ArgumentError(
                f"{stored.keys['shape']!r} is {meant}, but the words hold {[rows, columns]} codes "
                "of 4 bits"
            )
    scales, size = stored.scales(rows, columns, transposed=False)
    zeros: Unpack | None = None
    if stored.has("zeros") or stored.scheme.has_zeros:
        if stored.tensor("zeros", [*_WORDS, torch.int8]).dtype == torch.int8:  # Earlier releases.
            signed = stored.tensor("zeros", [torch.int8], [scales.shape])
            zeros = _by_rows(signed, lambda own: (own + MIDDLE).view(torch.uint8))
        else:
            shape = ceil_div(rows, 8), scales.shape[1]
            zeros = _across_words(stored.tensor("zeros", _WORDS, [shape]).T, _nibbles)
    codes = _by_rows(words, _nibbles)
    return _int4((rows, columns), codes, scales, zeros, size, stored.act_order(columns, size))


def _mxfp4(stored: _Stored, values: Tensor) -> Part:
    for role in ("zeros", "order"):
        if stored.has(role):
            raise ArgumentError(f"{stored.keys[role]!r} has no meaning in MXFP4")
    *outer, columns = Mxfp4(values).shape
    shape = *outer, columns // Mxfp4.group_for(columns)
    scales = stored.tensor("scales", [*_BYTES, torch.float8_e8m0fnu], [shape])
    return Mxfp4(values, scales.view(torch.uint8))


def _int4(
    shape: tuple[int, int],
    codes: Unpack,
    scales: Tensor,
    zeros: Unpack | None,
    size: int,
    act_order: Tensor | None,
) -> Deferred:
    """Where `size` does not divide K, or is all of it, each scale serves several smaller groups."""
    rows, columns = shape
    group = Int4.group_for(math.gcd(size, columns))
    if zeros is not None:
        looked_at = (zeros(band, scales.device) for band in bands(rows, scales.shape[1]))
        zeros = None if all((each == MIDDLE).all() for each in looked_at) else zeros
    meta = Int4.empty(shape, group, torch.device("meta"))
    layout = replace(
        meta,
        scales=meta.scales.new_empty(meta.scales.shape, dtype=scales.dtype),
        zeros=None if zeros is None else meta.zeros,
        order=None if act_order is None else meta.values.new_empty(columns, dtype=torch.int32),
    )

    def read(device: torch.device) -> Int4:
        whole = layout.map(lambda tensor: torch.empty_like(tensor, device=device))
        sources = torch.arange(0, columns, group, device=device) // size
        whole.scales.copy_(scales.to(device)[:, sources])
        if zeros is not None and whole.zeros is not None:
            whole.zeros.copy_(zeros(range(rows), device)[:, sources])
        if act_order is not None and whole.order is not None:
            whole.order.copy_(act_order.argsort(stable=True))
        for band in bands(rows, columns):
            own = codes(band, device)
            own = own if whole.order is None else own[:, whole.order]
            whole.values[band.start : band.stop] = to_bytes(own)
        return whole

    return Deferred(layout, read, act_order)


def _by_rows(stored: Tensor, unpack: Callable[[Tensor], Tensor]) -> Unpack:
    return lambda band, device: unpack(stored[band.start : band.stop].to(device))


def _across_words(words: Tensor, unpack: Callable[[Tensor], Tensor]) -> Unpack:
    """For [.., N/8], where each word holds eight rows. A band starts on a word."""

    def rows(band: range, device: torch.device) -> Tensor:
        own = words[:, band.start // 8 : ceil_div(band.stop, 8)].to(device)
        return unpack(own)[:, : len(band)].T

    return rows


def _nibbles(words: Tensor) -> Tensor:
    """Int32 [.., n] as uint8 [.., 8n]."""
    return to_codes(words.clone(memory_format=torch.contiguous_format).view(torch.uint8))


def _either(options: Sequence[object]) -> str:
    return " or ".join(map(str, options))
