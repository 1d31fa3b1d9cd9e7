"""Weights and inputs from a seed, with the same bits on every device.

Each row of a matrix is a window onto one short run of random numbers, and the rows are shuffled.
The host so draws rows + columns numbers, and the device makes the matrix with one gather.
"""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
import torch

from graphpdl.formats import fp8
from graphpdl.formats.bf16 import Plain
from graphpdl.formats.lossless import Lossless
from graphpdl.formats.nibbles import Nibbles
from graphpdl.formats.packed import Packed, bands
from graphpdl.formats.weight import Weight, weight_of
from graphpdl.pipeline.plan import Plan
from graphpdl.pipeline.spec.schema import Declared

_FP8_SPREAD = 96.0  # Of the stored values: 448 is then 4.7 deviations out.
_VECTOR_SPREAD = 0.1
_MOST_GROUPS = 4096  # That the host rounds for one 4-bit weight.
_EXCEPTION_RATE = 1.25e-4  # SmolLM2 has 1.04e-4, where many a short run of numbers has none.
_INNER_MATRICES = ("router", "gate_up", "shared_gate_up", "shared_router")
"""Their products reach no residual."""


@dataclass(frozen=True)
class Normal:
    mean: float
    deviation: float


@dataclass(frozen=True)
class _Windows:
    run: torch.Tensor
    """As bytes, since not every device gathers FP8."""
    order: torch.Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype

    def whole(self) -> torch.Tensor:
        return self._rows(self.order).view(self.shape)

    def compressed(self) -> Lossless | None:
        """The same values, which are never all wide at once."""
        pieces = (
            self._rows(matrix[band.start : band.stop])
            for matrix in self.order.view(-1, self.shape[-2])
            for band in bands(*self.shape[-2:])
        )
        return Lossless.of_rows(pieces, self.shape, self.run.device, _EXCEPTION_RATE)

    def _rows(self, picks: torch.Tensor) -> torch.Tensor:
        size = self.dtype.itemsize
        windows = self.run.unfold(0, math.prod(self.shape[-1:]) * size, size)
        return windows[picks].contiguous().view(self.dtype)


def distributions(plan: Plan) -> dict[str, Normal]:
    """For each weight, what keeps activations near 1 however deep the pipeline is.

    A matrix keeps the size of what it multiplies, and those that add to a residual together add
    that much once. A vector is a gain near 1, unless it is used as a bias. An embedding's rows
    are activations themselves, unless it is a head too.
    """
    branches = [call for call in plan.calls if "residual" in call.tensors]
    uses = [use for call in branches for use in call.tensors.items()]
    damped = {name for key, name in uses if key not in _INNER_MATRICES}
    tables = {call.tensors["table"] for call in plan.calls if call.step.op.name == "embedding"}
    tables -= {weight.fallback.name for weight in plan.weights.values() if weight.fallback}
    biases = {name for call in plan.calls for key, name in call.tensors.items() if "bias" in key}

    def distribution(weight: Declared) -> Normal:
        if len(weight.shape) < 2 or weight.name in biases:
            return Normal(0 if weight.name in biases else 1, _VECTOR_SPREAD)
        if weight.name in tables:
            return Normal(0, 1)
        terms = weight.shape[-1] * (len(branches) if weight.name in damped else 1)
        return Normal(0, terms**-0.5)

    return {name: distribution(weight) for name, weight in plan.weights.items()}


def seeded_weight(weight: Declared, normal: Normal, seed: int, device: torch.device) -> Weight:
    if not weight.dtype.is_floating_point:
        return Weight(torch.zeros(weight.shape, dtype=weight.dtype, device=device), copy=False)
    random = _generator(seed, weight.name)
    if issubclass(weight.format, Nibbles):
        return weight_of(_windows_of_groups(random, normal, weight.shape, weight.format, device))
    if weight.format is not fp8.Fp8:
        windows = _windows(random, normal, weight.shape, weight.dtype, device)
        packed = windows.compressed() if weight.format is Lossless else None
        return weight_of(packed or Plain(windows.whole()))
    # Drawn as FP8, so that a large model is never held any wider.
    values = _windows(random, Normal(0, _FP8_SPREAD), weight.shape, fp8.FP8, device).whole()
    *experts, rows, columns = weight.shape
    factors = random.uniform(0.75, 1.25, (*experts, fp8.blocks(rows), fp8.blocks(columns)))
    scales = torch.from_numpy(factors * normal.deviation / _FP8_SPREAD).float()
    return Weight(values, scales.to(device), copy=False)


def seeded_input(declared: Declared, rows: int, seed: int, device: torch.device) -> torch.Tensor:
    """Its `example`, or standard normal values. Integers are zeros: a valid id and position."""
    shape = declared.shape_at(rows)
    if declared.example == "arange":
        return torch.arange(math.prod(shape), device=device).view(shape).to(declared.dtype)
    if declared.example is not None or not declared.dtype.is_floating_point:
        return torch.full(shape, declared.example or 0, device=device).to(declared.dtype)
    values = _generator(seed, declared.name).standard_normal(shape, dtype=np.float32)
    return torch.from_numpy(values).to(declared.dtype).to(device)


def _generator(seed: int, name: str) -> np.random.Generator:
    """One for each name, so that a tensor does not depend on which others there are."""
    digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
    return np.random.default_rng(int.from_bytes(digest, "little"))


def _windows(
    random: np.random.Generator,
    normal: Normal,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> _Windows:
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    run = random.standard_normal(rows + columns - 1, dtype=np.float32)
    run = (run * normal.deviation + normal.mean).clip(-fp8.LARGEST, fp8.LARGEST)
    run_bytes = torch.from_numpy(run).to(dtype).view(torch.uint8).to(device)
    return _Windows(run_bytes, torch.from_numpy(random.permutation(rows)).to(device), shape, dtype)


def _windows_of_groups(
    random: np.random.Generator,
    normal: Normal,
    shape: tuple[int, ...],
    format: type[Nibbles],
    device: torch.device,
) -> Packed:
    """The run is one of groups that are packed already, so the matrix is never wide."""
    group = format.group_for(shape[-1])
    rows, across = math.prod(shape[:-1]), shape[-1] // group
    count = min(rows + across - 1, _MOST_GROUPS)
    wide = random.standard_normal((count, group), dtype=np.float32) * normal.deviation + normal.mean
    groups = format.pack(torch.from_numpy(wide)).copied_to(device)
    run = torch.from_numpy(random.permutation(rows + across - 1) % count).int().to(device)
    picks = run.unfold(0, across, 1)[torch.from_numpy(random.permutation(rows)).to(device)]
    return groups.map(lambda tensor: tensor.index_select(0, picks.flatten()).view(*shape[:-1], -1))
