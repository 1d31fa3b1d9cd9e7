"""The card that the GPU tests run on, and cards to plan for on meta tensors."""

import torch

from graphpdl.runtime.device import Gpu, gpu_of, why_references


def _card():
    if not torch.cuda.is_available():
        return None
    gpu = gpu_of(torch.device("cuda", 0))
    return None if why_references(gpu, torch.version.cuda) else gpu


CARD = _card()
"""As the environment has it behave; None where no kernels run."""

EDGE_WITH_THE_FLAG = "plain" if CARD and not CARD.has_pdl else "programmatic"

OTHERS = {
    "8.0": Gpu("A100", (8, 0), 108, 40 << 20, 163 << 10, memory_gb_s=2039, clock_mhz=1410),
    "8.6": Gpu("RTX 3090", (8, 6), 82, 6 << 20, 99 << 10, memory_gb_s=936, clock_mhz=1695),
    "8.9": Gpu("RTX 4090", (8, 9), 128, 72 << 20, 99 << 10, memory_gb_s=1008, clock_mhz=2520),
    "10.0": Gpu("B200", (10, 0), 148, 126 << 20, 227 << 10, memory_gb_s=7700, clock_mhz=1965),
    "12.0": Gpu("RTX 5090", (12, 0), 170, 96 << 20, 99 << 10, memory_gb_s=1792, clock_mhz=2407),
}
"""Their shared memory is as in NVIDIA's <cuda/__device/arch_traits.h>."""
