"""Running torch code under `backend="graphpdl"`, beside the same code run eagerly."""

from collections import Counter

import torch

import graphpdl as gp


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
