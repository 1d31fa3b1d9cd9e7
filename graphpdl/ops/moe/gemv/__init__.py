"""The two launches of `moe` that multiply one token at a time, with any shared expert in them."""

from dataclasses import dataclass

import torch

from graphpdl.formats.lossless import Lossless
from graphpdl.formats.nibbles import Nibbles
from graphpdl.formats.weight import Weight, packed_of, tensors_of
from graphpdl.ops.dispatch import specialised
from graphpdl.ops.epilogue import result_arguments
from graphpdl.ops.layout import as_dense, as_rows, rows_to_write
from graphpdl.ops.linear.portable.config import Coding
from graphpdl.ops.moe.block import Block, Scored, Stack, shared_stacks_of
from graphpdl.ops.moe.gemv import heuristics
from graphpdl.ops.moe.heuristics import Routing
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.arithmetic import next_power_of_two
from graphpdl.runtime.device import Gpu
from graphpdl.runtime.jit.program import Argument, PartOf


@dataclass(frozen=True, eq=False)
class Product:
    """The weights and constants of one of the two launches."""

    stack: Stack
    shared: Stack | None
    config: heuristics.Config

    @property
    def weights(self) -> list[Weight | torch.Tensor]:
        return [each.weight for each in (self.stack, self.shared) if each is not None]

    def launch(
        self, scored: Scored, arguments: dict[str, Argument], scheduling: Scheduling
    ) -> None:
        config, ids = self.config, scored.choices.ids
        name = "down" if config.is_down else "gate_up"
        early = all(isinstance(each, Weight) for each in self.weights)
        size = sum(each.nbytes for each in self.weights[1:] if isinstance(each, Weight))
        specialised(f"moe_gemv_{name}", f"moe/gemv/{name}.cuh", config).launch(
            ids.device,
            config.geometry(len(ids)),
            {
                **_tensors("", self.stack),
                "biases": self.stack.bias,
                **_tensors("shared_", self.shared),
                **arguments,
                "pacing": heuristics.pace(config, scheduling, early),
            },
            scheduling.pdl,
            self.stack.most_bytes(ids) + size,
        )


def plan(
    block: Block, stacks: tuple[Stack, Stack], routing: Routing, gpu: Gpu
) -> tuple[Product, Product] | None:
    """None for a call that other kernels take."""
    bucket, has_shared = next_power_of_two(len(block.x)), block.shared is not None
    is_four_bit = any(issubclass(stack.matrices.format, Nibbles) for stack in stacks)
    if not heuristics.pays(bucket, routing.ranked, routing.top_k, is_four_bit, has_shared):
        return None
    weighs = block.shared is not None and block.shared.router is not None
    products = []
    for stack, shared, its_routing, its_weighs in zip(
        stacks, shared_stacks_of(block), (routing, routing.given()), (weighs, False), strict=True
    ):
        if not _streams(stack) or (shared and not _streams(shared)):
            return None
        matrices = _matrix(stack), _matrix(shared) if shared else None
        if not (config := heuristics.plan(*matrices, its_weighs, its_routing, bucket, gpu)):
            return None
        products.append(Product(stack, shared, config))
    return products[0], products[1]


def launch(
    scored: Scored,
    block: Block,
    products: tuple[Product, Product],
    out: torch.Tensor,
    scheduling: Scheduling,
) -> None:
    rows, (gate_up, down) = scored.rows, products
    ids, weights = scored.choices.ids, scored.choices.weights
    residual = None if block.residual is None else as_rows(block.residual, vectors=False)
    shared = down.shared
    router = None if block.shared is None else block.shared.router
    inners: dict[str, Argument] = {
        "inner": rows.new_empty(ids.numel(), down.stack.matrices.columns),
        "shared_inner": rows.new_empty(len(rows), shared.matrices.columns) if shared else None,
    }
    first: dict[str, Argument] = {
        "shared_router": None if router is None else as_dense(router),
        "x": rows,
        "x_stride": rows.stride(0),
        **scored.routing_arguments,
    }
    gate_up.launch(scored, first | inners, scheduling)
    inputs = [*down.weights, down.stack.bias, ids, weights]
    with rows_to_write(out, False, inputs, in_place=residual) as y:
        second = {"ids": ids, "weights": weights, **result_arguments(y, residual)}
        down.launch(scored, second | inners, scheduling)


def _streams(stack: Stack) -> bool:
    """Whether the kernels can read it as it lies."""
    packed = packed_of(stack.weight)
    if isinstance(packed, Lossless) or (isinstance(packed, Nibbles) and packed.order is not None):
        return False
    return not isinstance(packed, Nibbles) or not any(
        each.data_ptr() % 16 for each in tensors_of(stack.weight)
    )


def _matrix(stack: Stack) -> heuristics.Matrix:
    return heuristics.Matrix(stack.matrices, Coding.of(packed_of(stack.weight)))


def _tensors(prefix: str, stack: Stack | None) -> dict[str, Argument]:
    names = [prefix + name for name in ("values", "scales", "zeros")]
    if stack is None:
        return dict.fromkeys(names)
    zeros = PartOf(stack.weight, getattr(packed_of(stack.weight), "zeros", None))
    return dict(zip(names, (stack.weight, stack.scales, zeros), strict=True))
