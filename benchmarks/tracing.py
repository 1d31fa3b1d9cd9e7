"""What tracing adds to a replay, at 1 token."""

import torch
from gemm_chain import MODELS

import graphpdl as gp

CASES = {
    "Llama-3.2-1B, whole step": ("llama", {}),
    "gemm_chain, Llama-3.2-1B": ("gemm_chain", {}),
    "gemm_chain, Qwen3-0.6B": ("gemm_chain", MODELS["Qwen3-0.6B"]),
    "moe_block": ("moe_block", {}),
}

if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for case, (name, dims) in CASES.items():
        found = gp.trace(gp.load(name, dims), tokens=1)
        print(
            f"{case:26} plain {found.plain.cost:+.1%}  programmatic {found.programmatic.cost:+.1%}"
        )
