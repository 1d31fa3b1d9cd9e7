"""Running torch code under `backend="graphpdl"`, beside the same code run eagerly."""

import copy
import statistics
from collections import Counter

import torch
import transformers

import graphpdl as gp

STEPS, PROMPT, CONTEXT = 3, 5, 40


def compiled(step):
    return torch.compile(step, backend="graphpdl", dynamic=False, fullgraph=True)


def fusions(explanation):
    return Counter(" ".join((each.op, *each.parts)) for each in explanation.fused)


def reasons(explanation):
    return " ".join(explanation.notes())


def error(found, expected):
    """Relative, in the Euclidean norm."""
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def explained(step, *arguments, tolerance=0.015, may_fail=False):
    """Checks the results, and what is written to the arguments, against an eager run."""
    copies = [each.clone() for each in arguments]
    with torch.no_grad():
        expected = step(*copies)
        with gp.explain() as explanation:
            found = compiled(step)(*arguments)
    assert "failed" not in reasons(explanation) or may_fail, explanation
    found, expected = (each if isinstance(each, tuple) else (each,) for each in (found, expected))
    for ours, theirs in zip((*found, *arguments), (*expected, *copies), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert ours.equal(theirs) or (ours.is_floating_point() and error(ours, theirs) < tolerance)
    return explanation


def seeded(config, device, **options):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # Gains start all equal, which would hide a mix-up.
            parameter.data += torch.randn_like(parameter) / 4
    return model.to(device).eval()


@torch.no_grad()
def decoded(model, tokens, prepare=lambda step: step):
    """The logits of the last steps. The first row's prompt is padded on the left."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=CONTEXT)
    mask = torch.ones(len(tokens), CONTEXT, dtype=torch.bool, device=tokens.device)
    mask[0, :2] = False
    model(tokens[:, :PROMPT], attention_mask=mask[:, :PROMPT], past_key_values=cache)
    step = prepare(lambda ids: model(ids, attention_mask=mask, past_key_values=cache).logits)
    return torch.cat([step(tokens[:, [i]]) for i in range(PROMPT, tokens.shape[1])], 1)


def typical_error(found, expected):
    """Of the median token, since any rounding may send one that is near a tie to another expert."""
    return statistics.median(map(error, found.flatten(0, 1), expected.flatten(0, 1)))


def compare(model, rows, prepare=compiled):
    """Ours may be no further from float32 than torch's own bf16 is, within a margin for chance."""
    tokens = torch.randint(400, (rows, PROMPT + STEPS), device=model.device)
    exact, eager = decoded(copy.deepcopy(model).float(), tokens), decoded(model, tokens)
    with gp.explain() as explanation:
        found = decoded(model, tokens, prepare)
    measure = typical_error if hasattr(model.config, "num_experts_per_tok") else error
    assert measure(found, exact) < 1.5 * measure(eager, exact) < 0.2
    return explanation
