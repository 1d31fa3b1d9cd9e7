"""One call run for real, with the padding and the results that a replay would give."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

from graphpdl.graph.buckets import Layout
from graphpdl.graph.buffers import copy_back, differs, padded
from graphpdl.graph.call import Call
from graphpdl.graph.capture import casting_afresh
from graphpdl.graph.results import arrive_late, take_apart, trimmed
from graphpdl.graph.watch import Watch
from graphpdl.runtime.device import is_capturing
from graphpdl.runtime.torch_private import version_of


@dataclass(frozen=True)
class Run:
    result: Any
    watch: Watch
    """As the step left things."""
    written: set[int]
    """The call's tensors that the step wrote to, among those that were copied."""
    devices: list[torch.device]
    """Of its outputs."""


def run_eagerly(
    function: Callable[..., Any],
    call: Call,
    layout: Layout,
    look: Callable[[], Watch],
    *,
    rehearsal: bool,
    written: Collection[int] = (),
) -> Run:
    """A rehearsal copies even unpadded tensors, to run on the strides that the capture will have.

    `written` are tensors that earlier runs were seen to write to.
    """
    inputs = [
        padded(tensor, shape, fill) if rehearsal or tensor.shape != shape else tensor
        for tensor, shape, fill in zip(call.tensors, layout.shapes, layout.fills, strict=True)
    ]
    versions = {i: version_of(each) for i, each in enumerate(inputs) if each is not call.tensors[i]}
    with casting_afresh():
        result = call.invoke(function, inputs)
    watch = look()
    template, outputs = take_apart(result, inputs, watch)
    # torch counts only its own writes; another kernel's show in the values.
    changed = {
        index
        for index, version in versions.items()
        if index in written
        or version_of(inputs[index]) != version
        or (not is_capturing() and differs(inputs[index], call.tensors[index]))
    }
    if not is_capturing() and arrive_late(outputs):
        for gpu in {None, *(t.device for t in (*inputs, *watch.tensors) if t.is_cuda)}:
            torch.cuda.current_stream(gpu).synchronize()
    copies = [output.clone() for output in trimmed(outputs, layout)]
    for index in changed:
        copy_back(inputs[index], call.tensors[index])
    devices = [output.device for output in outputs]
    return Run(template.fill(copies, call.tensors, watch), watch, changed, devices)
