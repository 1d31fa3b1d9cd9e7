"""The launches of a call with `query_starts`."""

import torch

from graphpdl.ops.attention.call import Call
from graphpdl.ops.attention.write import prepare_queries
from graphpdl.ops.scheduling import Scheduling
from graphpdl.runtime.device import Gpu


def launch(call: Call, y: torch.Tensor, scheduling: Scheduling, gpu: Gpu) -> None:
    prepare_queries(call, y, scheduling)
    if not y.is_meta:
        raise NotImplementedError("attention: query_starts has no kernel yet")
