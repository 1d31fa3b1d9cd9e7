"""Top-k routing of tokens to experts: the rule, its checks and its torch reference."""

from dataclasses import dataclass

import torch

from graphpdl.formats.weight import Weight
from graphpdl.ops.checks import Checks
from graphpdl.runtime.read_only import data_of

MOST_EXPERTS = 1024
MOST_CHOICES = 32
"""Of experts for a token, and of groups: a warp holds one in each lane."""

_LOWEST = torch.finfo(torch.float32).min


@dataclass(frozen=True)
class Rule:
    """How a router's logits become `top_k` experts and their weights."""

    top_k: int
    sigmoid: bool = False
    renormalize: bool = True
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Router:
    matrix: Weight | torch.Tensor
    bias: Weight | torch.Tensor | None
    rule: Rule
    first_expert: int
    """The matrix's row for the first of the experts that are held here."""
    norm: Weight | torch.Tensor | None = None
    """A gain of its own, in place of the experts'."""
    logit_scale: float = 1.0
    logit_bias: Weight | torch.Tensor | None = None
    expert_scales: Weight | torch.Tensor | None = None

    def choices(self, rows: torch.Tensor) -> "Choices":
        """For rows that have had their norm. Ids count from `first_expert`."""
        logits = rows.float() @ data_of(self.matrix).float().T * self.logit_scale
        if self.logit_bias is not None:
            logits = logits + data_of(self.logit_bias)
        chosen = choose(logits, self.rule, None if self.bias is None else data_of(self.bias))
        weights = chosen.weights
        if self.expert_scales is not None:
            weights = weights * data_of(self.expert_scales)[chosen.ids]
        return Choices(chosen.ids - self.first_expert, weights)


@dataclass(frozen=True, eq=False)
class Choices:
    """Each [tokens, top_k]."""

    ids: torch.Tensor
    weights: torch.Tensor


def checked_rule(
    check: Checks,
    experts: int,
    top_k: object,
    scoring: object,
    renormalize: object,
    groups: object,
    top_groups: object,
    scale: object,
) -> Rule:
    if scoring not in ("softmax", "sigmoid"):
        raise check.error(f"scoring is {scoring!r}; expected 'softmax' or 'sigmoid'")
    if not isinstance(renormalize, bool):
        raise check.error(f"renormalize is {renormalize!r}; expected True or False")
    if experts > MOST_EXPERTS:
        raise check.error(
            f"router has {experts} experts, and at most {MOST_EXPERTS} can be ranked; "
            "route them yourself and pass ids and weights"
        )
    groups = check.integer("groups", groups, 1, MOST_CHOICES)
    if groups > 1 and scoring != "sigmoid":
        raise check.error(f"groups is {groups}, which needs scoring='sigmoid'")
    if groups > 1 and (experts % groups or experts < 2 * groups):
        raise check.error(
            f"groups is {groups}; expected a number that cuts the {experts} experts into equal "
            "groups of two or more"
        )
    kept = groups if top_groups is None else check.integer("top_groups", top_groups, 1, groups)
    top_k = check.integer("top_k", top_k, 1, min(MOST_CHOICES, experts // groups * kept))
    return Rule(
        top_k, scoring == "sigmoid", renormalize, groups, kept, check.number("scale", scale)
    )


def choose(logits: torch.Tensor, rule: Rule, bias: torch.Tensor | None = None) -> Choices:
    """The routing, from float32 logits [tokens, experts].

    NaN counts as the lowest number, and a tie goes to the lower id.
    """
    logits = logits.nan_to_num(_LOWEST)
    scores = logits.sigmoid() if rule.sigmoid else logits.softmax(-1)
    merits = scores if rule.sigmoid else logits
    if bias is not None:
        merits = (merits + bias).nan_to_num(_LOWEST)
    if rule.top_groups < rule.groups:
        grouped = merits.unflatten(-1, (rule.groups, -1))
        best = _best(grouped.topk(2).values.sum(-1), rule.top_groups)
        kept = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter(-1, best, True)
        merits = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(-2)
    ids = _best(merits, rule.top_k)
    weights = scores.gather(-1, ids)
    if rule.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return Choices(ids, weights * rule.scale)


def _best(merits: torch.Tensor, count: int) -> torch.Tensor:
    return merits.sort(dim=-1, descending=True, stable=True).indices[..., :count]
