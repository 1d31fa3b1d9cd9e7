"""What a call of `generate` did."""

from dataclasses import astuple, dataclass

from graphpdl.pipeline.plan import Plan


@dataclass(frozen=True)
class Usage:
    """What one call of `generate` did."""

    prompt_tokens: int = 0
    new_tokens: int = 0
    steps: int = 0
    prepare_seconds: float = 0.0
    """Compiling and capturing, which a later call finds done."""
    prompt_seconds: float = 0.0
    decode_seconds: float = 0.0
    bytes_read: int = 0
    """Of weights and of the KV cache, by this rank's decode steps. 0 where no kernels run."""
    first_token_seconds: float = 0.0
    """TTFT: `prompt_seconds`, and the first step's part of `decode_seconds`."""


def total(one: Usage, other: Usage) -> Usage:
    return Usage(*(a + b for a, b in zip(astuple(one), astuple(other), strict=True)))


def routing_matters(plan: Plan, rows: int) -> bool:
    """Rows may choose the same expert, and a row may choose one that another rank holds."""
    stacks = (weight for weight in plan.weights.values() if len(weight.shape) == 3)
    return rows > 1 or any(stack.own_shape[0] < stack.shape[0] for stack in stacks)
