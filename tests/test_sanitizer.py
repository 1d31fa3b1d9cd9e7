"""compute-sanitizer's three tools on every kernel. With `-n`, the groups run side by side."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.every_kernel import FAULTS, GROUPS, HOPPERS_TILINGS, plant
from support.sanitizer import digest, is_clean, sanitize

from graphpdl.runtime.jit.program import intercepting

KERNELS = Path(__file__).parent.parent / "csrc" / "kernels"
PLANTED = {
    "memcheck": ("overrun", "Invalid __global__ write"),
    "racecheck": ("race", "Race reported"),
    "synccheck": ("wrong_mask", "Barrier error"),
}
# Each synchronises in a way of its own. A change of tilings must not lose one unnoticed.
VARIANTS = {
    "linear, one CTA to a tile": lambda c: c.kSplit == 1 and c.kBallast,
    "linear, a ring that wraps": lambda c: c.Format == "Fp8" and c.kPanelSteps > c.kStages,
    "linear, several tiles": lambda c: c.kSplit == 1 and c.kClusterTiles > 1,
    "linear, several tiles in a cluster": lambda c: c.kSplit > 1 and c.kClusterTiles > 1,
    "linear, CTAs that own no output": lambda c: c.kSplit in (3, 6) and c.kNorm,
    "linear, no ballast": lambda c: not c.kBallast,
    "gemm, split": lambda c: c.kSplit > 1,
    "gemm, paired": lambda c: c.kPaired and c.Format == "Fp8",
    "gemm, two warpgroups": lambda c: c.kHeight == 128 and not c.kPaired,
    "gemm, contiguous": lambda c: c.kGrouping == 1,
    "gemm, masked": lambda c: c.kGrouping == 2,
    "gemm, scales word by word": lambda c: c.Format == "Fp8" and not c.kAlignedScales,
    "attention, one CTA": lambda c: c.kCluster == 1 and c.kShares,
    "attention, a cluster": lambda c: c.kCluster > 1 and c.kShares,
    "attention, after a launch that writes": lambda c: not c.kWrites,
    "attention, an FP8 cache": lambda c: c.Format == "Fp8",
    "attention_prefill, one CTA": lambda c: c.kCluster == 1 and c.Format == "Bf16",
    "attention_prefill, a pair": lambda c: c.kCluster == 2,
    "attention_prefill, a widening relay": lambda c: c.Format == "Fp8",
    "moe_logits, several tiles of tokens": lambda c: c.kTokenTiles > 1,
    "moe_gate_up, one token": lambda c: c.kTokens == 1,
    "moe_gate_up, given ids": lambda c: c.kTokens > 1 and not c.kRouted,
    "sample, many exchanges": lambda c: c.kTopK and c.kTopP,
}

needs_the_tool = pytest.mark.skipif(
    not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"
)


@pytest.mark.gpu
@needs_the_tool
@pytest.mark.parametrize(
    "group", [pytest.param(g, marks=[pytest.mark.hopper] * (g in HOPPERS_TILINGS)) for g in GROUPS]
)
@pytest.mark.parametrize("tool", PLANTED)
def test_a_tool_finds_nothing_whatever_the_ids_and_counts(tool, group):
    output = sanitize(tool, group)
    if not is_clean(output):
        pytest.fail(digest(output), pytrace=False)


@pytest.mark.gpu
@needs_the_tool
@pytest.mark.parametrize("tool", PLANTED)
def test_a_tool_sees_its_planted_fault(tool):
    fault, words = PLANTED[tool]
    output = sanitize(tool, fault)
    if is_clean(output) or words not in digest(output):
        pytest.fail(digest(output), pytrace=False)


@pytest.fixture(scope="module")
def launched():
    """Each launch that the groups would make on Hopper: its kernel, and its constants."""
    calls = []
    with torch.device("meta"), intercepting(calls.append):
        for cases in GROUPS.values():
            for case in cases:
                case()

    def constants(source):
        numbers = {k: int(v) for k, v in re.findall(r"(k\w+) = (\d+);", source)}
        return SimpleNamespace(**numbers, **dict(re.findall(r"(\w+) = graphpdl::(\w+)", source)))

    programs = [call.program for call in calls]
    return [(re.match(r"graphpdl::(\w+)", p.entry)[1], constants(p.source)) for p in programs]


def test_the_groups_launch_every_kernel(launched):
    source = re.sub(r"//.*", "", "".join(path.read_text() for path in KERNELS.rglob("*.cuh")))
    names = re.findall(r"__global__\s+void\s+(?:__\w+__\(.*\)\s+)?(\w+)\(", source)
    assert len(names) == source.count("__global__")
    assert {name for name, _ in launched} == set(names)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_groups_launch_each_variant(launched, variant):
    kernel = variant.partition(",")[0]
    assert any(VARIANTS[variant](config) for name, config in launched if name == kernel)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_compiles(fault):
    assert plant(fault).name == "graphpdl::planted"


def test_reports_of_one_fault_are_shown_once_and_are_never_clean():
    def barrier(thread):
        return (
            "========= Barrier error detected. Divergent thread(s) in block.\n"
            "=========     at void graphpdl::gemm<Config>(float *)+0x1a0 in /a/b/gemm.cuh:61\n"
            f"=========     by thread ({thread},0,0) in block (0,0,0)\n=========\n"
        )

    start, summary = "========= COMPUTE-SANITIZER\n", "========= ERROR SUMMARY: 0 errors\n"
    faulty = f"{start}{barrier(0)}{barrier(1)}finished\n{summary}"
    assert digest(faulty).splitlines()[:2] == [
        "  2× Barrier error detected. Divergent thread in block.",
        "     at void gemm in gemm.cuh:61",
    ]
    assert is_clean(f"{start}finished\n{summary}")
    assert not any(map(is_clean, [faulty, start + summary, "finished"]))
