"""A mixture-of-experts (MoE) block: router, top-k experts, weighted sum and residual."""

import math
from collections.abc import Iterator

import torch

from graphpdl.formats.weight import Weight, packed_of
from graphpdl.ops.checks import INDICES, Checks
from graphpdl.ops.declaration import Arguments, KernelOp, noise
from graphpdl.ops.dispatch import without_autocast
from graphpdl.ops.epilogue import Activation, Epilogue, activation_named, clamped_swiglu
from graphpdl.ops.linear import COLUMN_MULTIPLE
from graphpdl.ops.moe import kernels, shared
from graphpdl.ops.moe.block import Block, Shared
from graphpdl.ops.moe.routing import MOST_CHOICES, Choices, Router, checked_rule
from graphpdl.ops.rmsnorm import reference as rmsnorm_reference
from graphpdl.runtime.read_only import data_of

_FLOATS = (torch.float32, torch.bfloat16)
_NO_RANKING = ("softmax", None, 1, None, 1)
_NO_LOGITS = (None, None, 1, None)

_op = KernelOp(matrices=["gate_up", "down", "shared_gate_up", "shared_down"], keeps_launches=True)
_op.portable(kernels.launch)


@_op.function
def moe(
    x: torch.Tensor,
    router: Weight | torch.Tensor | None,
    gate_up: Weight | torch.Tensor,
    down: Weight | torch.Tensor,
    top_k: int = 8,
    renormalize: bool = True,
    norm: Weight | torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    *,
    eps: float = 1e-6,
    activation: str = "swiglu",
    scoring: str = "softmax",
    bias: Weight | torch.Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
    shared_gate_up: Weight | torch.Tensor | None = None,
    shared_down: Weight | torch.Tensor | None = None,
    ids: torch.Tensor | None = None,
    weights: torch.Tensor | None = None,
    first_expert: int | None = None,
    pdl: bool = True,
    overlap_ratio: float | None = None,
    prefetch_ratio: float | None = None,
    router_bias: Weight | torch.Tensor | None = None,
    router_norm: Weight | torch.Tensor | None = None,
    router_scale: float = 1.0,
    expert_scales: Weight | torch.Tensor | None = None,
    gate_up_bias: Weight | torch.Tensor | None = None,
    down_bias: Weight | torch.Tensor | None = None,
    swiglu_alpha: float = 1.0,
    swiglu_beta: float = 0.0,
    swiglu_limit: float | None = None,
    shared_router: Weight | torch.Tensor | None = None,
) -> torch.Tensor:
    """The weighted sum of each token's top-k experts on `rmsnorm(x)`, plus `residual`.

    `x` is bf16 [..., H] and `router` bf16 [E, H]. `gate_up` [E, 2W, H], gate rows first, and
    `down` [E, H, W] have any format. With `router=None`, `ids` and `weights` [..., k] are the
    routing as it stands, and an id of -1 means none. With `first_expert`, `gate_up` and `down` hold
    only some experts, from that id on, and others add nothing. `activation` is one of `linear`'s;
    if it is not gated, `gate_up` is [E, W, H]. docs/experts.md explains the rest.
    """
    check = Checks("moe")
    hidden = check.rows("x", x).shape[-1]
    function = _checked_activation(check, activation, swiglu_alpha, swiglu_beta, swiglu_limit)
    (experts,) = _check_experts(check, hidden, function.halves, gate_up, down, shared=False)
    if gate_up_bias is not None:
        check.weight("gate_up_bias", gate_up_bias, shape=gate_up.shape[:2])
    if down_bias is not None:
        check.weight("down_bias", down_bias, shape=down.shape[:2])
    common = _checked_shared(check, hidden, function, shared_gate_up, shared_down, shared_router)
    first = 0 if first_expert is None else check.integer("first_expert", first_expert, most=2**30)
    routing: Router | Choices
    if router is None:
        routing = _checked_choices(check, x, ids, weights, first)
        if _differ((scoring, bias, groups, top_groups, scale), _NO_RANKING):
            raise check.error(
                "scoring, bias, groups, top_groups and scale need a router; with ids and weights "
                "leave them out"
            )
        if _differ((router_bias, router_norm, router_scale, expert_scales), _NO_LOGITS):
            raise check.error(
                "router_bias, router_norm, router_scale and expert_scales need a router; with ids "
                "and weights leave them out"
            )
    else:
        if ids is not None or weights is not None:
            raise check.error("ids and weights take the router's place; pass router=None with them")
        if first_expert is not None:
            experts = _ranked_experts(check, router, first + experts)
        check.weight("router", router, shape=[experts, hidden])
        rule = checked_rule(check, experts, top_k, scoring, renormalize, groups, top_groups, scale)
        if bias is not None:
            check.weight("bias", bias, _FLOATS, [experts])
            if not rule.sigmoid:
                raise check.error(
                    "bias corrects sigmoid scores; pass scoring='sigmoid' with it, or pass it as "
                    "router_bias to add it to the logits"
                )
        for name, vector in (("router_bias", router_bias), ("expert_scales", expert_scales)):
            if vector is not None:
                check.weight(name, vector, _FLOATS, [experts])
        if router_norm is not None:
            check.weight("router_norm", router_norm, shape=[hidden])
        factor = check.number("router_scale", router_scale)
        routing = Router(router, bias, rule, first, router_norm, factor, router_bias, expert_scales)
    if norm is not None:
        check.weight("norm", norm, shape=[hidden])
    if residual is not None:
        check.tensor("residual", residual, shape=x.shape)
    eps = check.number("eps", eps)
    check.output(out, x.shape)
    scheduling = check.scheduling(pdl, overlap_ratio, prefetch_ratio)

    rows = x.reshape(-1, hidden)
    addend = None if residual is None else residual.reshape(rows.shape)
    block = Block(
        rows, routing, gate_up, down, function, norm, eps, addend, gate_up_bias, down_bias, common
    )
    return _op.run(x.device, out, scheduling, x=x, block=block)


@_op.result
def _result(x: torch.Tensor, **_: object) -> torch.Tensor:
    return x.new_empty(x.shape)


@_op.reference
@without_autocast
def reference(x: torch.Tensor, block: Block) -> torch.Tensor:
    """Values are rounded to bf16 after the norm, after the activation and at the end, and to FP8
    on their way into a GEMM with FP8 weights. Logits and the weighted sum are float32.
    """
    rows, routing = block.x, block.routing
    if block.norm is not None:
        rows = rmsnorm_reference(rows, block.norm, block.eps)
    if isinstance(routing, Router):
        own = rows if routing.norm is None else rmsnorm_reference(block.x, routing.norm, block.eps)
        routing = routing.choices(own)
    first = Epilogue(block.activation, block.gate_up_bias)
    y = torch.zeros_like(rows, dtype=torch.float32)
    for expert, tokens in _candidates(routing.ids, block.down.shape[0]):
        inner = first.of_expert(expert)(_product(rows[tokens], block.gate_up, expert))
        result = _product(inner, block.down, expert)
        if block.down_bias is not None:
            result = result + data_of(block.down_bias)[expert]
        chosen = routing.ids[tokens] == expert
        weight = routing.weights[tokens].float().where(chosen, 0).sum(-1, keepdim=True)
        y[tokens] += (weight * result).where(chosen.any(-1, keepdim=True), 0)
    residual = block.residual if block.shared is None else shared.reference(block, block.shared)
    return Epilogue(residual=residual)(y).view(x.shape)


@_op.examples
def _examples() -> Iterator[Arguments]:
    for tokens, activation, halves in [
        (1, "geglu", 2),
        (3, "relu", 1),
        (70, "gelu_tanh", 1),
        (300, "swiglu", 2),
    ]:
        yield {
            "x": noise(tokens, 144),
            "router": Weight(noise(8, 144)),
            "gate_up": Weight.quantize(noise(8, halves * 48, 144)),
            "down": Weight.quantize(noise(8, 144, 48)),
            "top_k": 2,
            "activation": activation,
        }
    yield {
        "x": noise(3, 160),
        "router": Weight(noise(8, 160)),
        "gate_up": Weight.quantize(noise(8, 64, 160), "lossless"),
        "down": Weight.quantize(noise(8, 160, 32), "int4"),
        "top_k": 2,
    }
    for tokens, format in [(1, "mxfp4"), (3, "fp8"), (70, "fp8"), (600, "mxfp4")]:
        common = {
            "shared_gate_up": Weight.quantize(noise(64, 160)),
            "shared_down": Weight.quantize(noise(160, 32)),
            "shared_router": Weight(noise(1, 160)),
        }
        yield {
            "x": noise(tokens, 160),
            "router": Weight(noise(8, 160)),
            "gate_up": Weight.quantize(noise(8, 192, 160), format),
            "down": Weight.quantize(noise(8, 160, 96), format),
            "top_k": 2,
            "norm": Weight(noise(160)),
            "router_norm": Weight(noise(160)),
            "router_bias": Weight(noise(8).float()),
            "expert_scales": Weight(noise(8).float()),
            "gate_up_bias": Weight(noise(8, 192)),
            "down_bias": Weight(noise(8, 160)),
            "swiglu_limit": 7.0,
            **(common if tokens < 4 else {}),
        }


def _candidates(ids: torch.Tensor, experts: int) -> Iterator[tuple[int, torch.Tensor | slice]]:
    """Experts, with the tokens that may have chosen them. Off a CPU, looking would synchronise."""
    if ids.device.type != "cpu":
        yield from ((expert, slice(None)) for expert in range(experts))
        return
    for expert in ids.unique().tolist():
        if 0 <= expert < experts:
            yield expert, (ids == expert).any(-1)


def _product(rows: torch.Tensor, stack: Weight | torch.Tensor, expert: int) -> torch.Tensor:
    matrix = packed_of(stack).expert(expert)
    return matrix.operand().pack_rows(rows).dequantize() @ matrix.dequantize().T


def _differ(given: tuple[object, ...], defaults: tuple[object, ...]) -> bool:
    return any(isinstance(each, torch.Tensor) for each in given) or given != defaults


def _checked_activation(
    check: Checks, name: str | None, alpha: object, beta: object, limit: object
) -> Activation:
    if name is None:
        raise check.error("activation is None; expected a name, such as 'swiglu'")
    function = activation_named(name, "moe")
    if not _differ((alpha, beta, limit), (1, 0, None)):
        return function
    if name != "swiglu":
        raise check.error(
            f"swiglu_alpha, swiglu_beta and swiglu_limit need activation='swiglu', not {name!r}"
        )
    return clamped_swiglu(
        check.number("swiglu_alpha", alpha),
        check.number("swiglu_beta", beta, -math.inf),
        math.inf if limit is None else check.number("swiglu_limit", limit),
    )


def _checked_shared(
    check: Checks,
    hidden: int,
    activation: Activation,
    gate_up: Weight | torch.Tensor | None,
    down: Weight | torch.Tensor | None,
    router: Weight | torch.Tensor | None,
) -> Shared | None:
    if gate_up is None and down is None:
        if router is not None:
            raise check.error("shared_router weights a shared expert; pass shared_gate_up with it")
        return None
    _check_experts(check, hidden, activation.halves, gate_up, down, shared=True)
    assert gate_up is not None
    assert down is not None
    if router is not None:
        check.weight("shared_router", router, shape=[1, hidden])
    return Shared(gate_up, down, router)


def _check_experts(
    check: Checks, hidden: int, halves: int, gate_up: object, down: object, shared: bool
) -> list[int]:
    """Returns the sizes that come before a matrix's own: the number of experts, if any."""
    prefix, stacked = ("shared_", "") if shared else ("", "experts, ")
    shape = list(check.matrix(f"{prefix}gate_up", gate_up).shape)
    is_whole = len(shape) == (2 if shared else 3) and 0 not in shape
    if not is_whole or shape[-1] != hidden or shape[-2] % halves:
        rows = "width" if halves == 1 else "2 * width"
        raise check.error(
            f"{prefix}gate_up has shape {shape}; expected [{stacked}{rows}, {hidden}], "
            f"since x has {hidden} columns"
        )
    width = shape[-2] // halves
    check.matrix(f"{prefix}down", down, [*shape[:-2], hidden, width])
    if hidden % COLUMN_MULTIPLE or width % COLUMN_MULTIPLE:
        raise check.error(
            f"x has {hidden} columns and {prefix}down has {width}, but both must be multiples of "
            f"{COLUMN_MULTIPLE}; pad them with zeros"
        )
    return shape[:-2]


def _ranked_experts(check: Checks, router: object, least: int) -> int:
    shape = list(check.weight("router", router).shape)
    if len(shape) != 2 or shape[0] < least:
        raise check.error(
            f"router has shape {shape}, but first_expert puts the last expert of gate_up at "
            f"{least - 1}; expected a row for every expert"
        )
    return shape[0]


def _checked_choices(
    check: Checks, x: torch.Tensor, ids: object, weights: object, first: int
) -> Choices:
    if ids is None or weights is None:
        raise check.error("router is None; pass a router, or else both ids and weights")
    chosen = check.tensor("ids", ids, INDICES)
    shape = chosen.shape
    if len(shape) != x.dim() or shape[:-1] != x.shape[:-1] or not 1 <= shape[-1] <= MOST_CHOICES:
        raise check.error(
            f"ids has shape {list(shape)}; expected {list(x.shape[:-1])} followed by 1 to "
            f"{MOST_CHOICES} choices"
        )
    shares = check.tensor("weights", weights, _FLOATS, shape)
    chosen = chosen - first if first else chosen
    return Choices(chosen.reshape(-1, shape[-1]), shares.reshape(-1, shape[-1]))
