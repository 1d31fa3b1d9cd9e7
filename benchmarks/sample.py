"""`sample` over Qwen3's vocabulary, for each kind of setting and of logits.

Usage: sample.py [ROWS ...]
A replay makes 16 calls with PDL on. Each has its own seed, since top-p's work depends on the draw.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from timing import graph_us

import graphpdl as gp

VOCAB = 151_936
CALLS = 16
SETTINGS: dict[str, dict[str, Any]] = {
    "top-k 20, top-p 0.8": {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    "greedy": {},
    "temperature": {"temperature": 0.7},
    "top-p 0.9": {"temperature": 0.7, "top_p": 0.9},
    "top-k 5,000": {"temperature": 0.7, "top_k": 5000},
}
# Each is made from standard normal values.
LOGITS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "normal": lambda normal: normal,
    "peaked": lambda normal: normal * 6,
    "flat": lambda normal: normal / 100,
    "tied": lambda normal: normal.round().clamp_max(1),
}


def calls(logits: torch.Tensor, settings: Mapping[str, Any]) -> None:
    with gp.pdl(True):
        for seed in range(CALLS):
            gp.ops.sample(logits, **settings, seed=seed)


def call_us(logits: torch.Tensor, settings: Mapping[str, Any]) -> float:
    return graph_us(lambda: calls(logits, settings)) / CALLS


def main() -> None:
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, {VOCAB:,} logits to a row; µs a call")
    for rows in [int(word) for word in sys.argv[1:]] or [1, 32, 64, 256]:
        normal = torch.randn(rows, VOCAB, device="cuda")
        print(f"{f'{rows} rows':22}" + "".join(f"{kind:>8}" for kind in LOGITS))
        for name, settings in SETTINGS.items():
            times = [call_us(make(normal).bfloat16(), settings) for make in LOGITS.values()]
            print(f"  {name:20}" + "".join(f"{us:8.1f}" for us in times), flush=True)


if __name__ == "__main__":
    main()
