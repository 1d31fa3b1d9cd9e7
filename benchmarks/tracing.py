"""What tracing adds to a replay."""

import torch
from gemm_chain import MODELS

import graphpdl as gp

CASES = {
    "Llama-3.2-1B, whole step": ("llama", {}, 1),
    "gemm_chain, Llama-3.2-1B": ("gemm_chain", {}, 1),
    "gemm_chain, Qwen3-0.6B": ("gemm_chain", MODELS["Qwen3-0.6B"], 1),
    "the same, 16 tokens": ("gemm_chain", MODELS["Qwen3-0.6B"], 16),
    "moe_block": ("moe_block", {}, 1),
}

if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for case, (name, dims, tokens) in CASES.items():
        found = gp.trace(gp.load(name, dims), tokens=tokens)
        print(
            f"{case:26} plain {found.plain.cost:+.1%}  programmatic {found.programmatic.cost:+.1%}"
        )
