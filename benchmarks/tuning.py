"""The defaults against tuned settings. Usage: tuning.py [SECONDS [CASE ...]]

SECONDS is each case's budget, 30 by default. Weights are seeded. Both sides are timed again after
the search, through `gp.load` of the written file and `gp.measure`.
"""

import sys
import tempfile
from pathlib import Path

import torch

import graphpdl as gp
from graphpdl.measure.tune import tune
from graphpdl.measure.tune.writer import save
from graphpdl.pipeline.loader import locate

CASES = {
    **{f"bucket-{n}": ("gemm_chain", "fp8", {"tokens": n}) for n in (1, 2, 4, 8, 16, 32)},
    "llama-fp8": ("llama", "fp8", {}),
    "llama-bf16": ("llama", "bf16", {}),
    "qwen3": ("qwen3", "fp8", {}),
    "chain-2560": ("gemm_chain", "fp8", {"hidden": 2560, "q": 2560, "kv": 640, "width": 6912}),
    "chain-5120": (
        "gemm_chain",
        "fp8",
        {"layers": 4, "hidden": 5120, "q": 5120, "kv": 1024, "width": 13824},
    ),
}


def compare(case: str, seconds: float) -> None:
    name, precision, dims = CASES[case]
    dims = {"tokens": 1, **dims}
    options = {"dims": dims, "precision": precision}
    pipe = gp.load(name, **options)
    result = tune(pipe, dims["tokens"], seconds)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tuned.yaml")
        save(locate(name)[0], path, result.tuning)
        tuned = gp.load(path, weights=pipe.weights, **options)
    default_us, tuned_us = (gp.measure(each).programmatic.median_us for each in (pipe, tuned))
    print(
        f"{case}: default {default_us:.1f} µs, tuned {tuned_us:.1f} µs; "
        f"the default takes {default_us / tuned_us - 1:+.1%}\n{result}\n",
        flush=True,
    )


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for case in sys.argv[2:] or CASES:
        compare(case, float(sys.argv[1]) if sys.argv[1:] else 30)
