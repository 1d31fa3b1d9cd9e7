"""Which of Dynamo's graphs can be rewritten at all."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from graphpdl.integrations.backend.traced import UnsupportedError, name_of
from graphpdl.runtime.device import runs_kernels
from graphpdl.runtime.torch_private import is_higher_order, tree_leaves

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_IDLE = ("_set_grad_enabled", "_log_api_usage_once", "_sdpa_kernel")


class Admitted(NamedTuple):
    graph: fx.Graph
    """A copy, without its changes of mode."""
    in_inference_mode: bool
    """Whether all of it ran in one of its own."""
    grad_mode: bool | None
    """The one that it leaves behind."""


def admitted(module: fx.GraphModule, inputs: Sequence[Any]) -> Admitted:
    """Raises `UnsupportedError` with the reason if the graph is not a step of bf16 inference."""
    _require_inference(module, inputs)
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    grad_mode, scopes = None, []
    for node in list(graph.nodes):
        if node.op in ("call_module", "get_attr") or is_higher_order(node.target):
            raise UnsupportedError(f"it holds {name_of(node)}, which is not a plain tensor op")
        name = name_of(node) if node.op.startswith("call_") else ""
        if name.startswith("as_strided"):
            raise UnsupportedError(f"it calls {name}, which depends on where results lie in memory")
        if name == "_set_grad_enabled":
            grad_mode = bool(node.args[0])
        if name in _IDLE:
            graph.erase_node(node)
        elif name == "_enter_autocast":
            scopes.append(node)
    for node in reversed(list(graph.nodes)):
        if not node.users and (
            _asks_of_the_device(node) or name_of(node) == "_backend_from_string"
        ):
            graph.erase_node(node)
    for scope in scopes:
        _drop_idle_autocast(graph, scope)
    return Admitted(graph, _drop_inference_mode(graph), grad_mode)


def _require_inference(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    for node in module.graph.nodes:
        for value in tree_leaves(node.meta.get("example_value")):
            sizes = (*value.shape, *value.stride()) if _is_dense(value) else [value]
            if any(isinstance(size, _SYMBOLS) for size in sizes):
                raise UnsupportedError(
                    "its sizes or numbers are symbolic; for a decode step, compile with "
                    "dynamic=False and keep the position in a tensor"
                )
            if torch.is_tensor(value) and not _is_dense(value):
                raise UnsupportedError("it has sparse or nested tensors")
            if torch.is_tensor(value) and node.op != "placeholder" and value.grad_fn is not None:
                raise UnsupportedError("it needs gradients; for inference use torch.no_grad()")
    tensors = [each for each in inputs if torch.is_tensor(each)]
    for tensor in tensors:
        if type(tensor) not in (torch.Tensor, nn.Parameter):
            raise UnsupportedError(f"it takes a {type(tensor).__name__}, and not a plain tensor")
    devices = {each.device for each in tensors if each.dtype == torch.bfloat16 or _is_fp8(each)}
    if not devices:
        raise UnsupportedError("it has no bfloat16 or FP8 weights")
    device, *others = sorted(devices, key=str)
    if others:
        raise UnsupportedError(f"its tensors are on both {device} and {others[0]}")
    if device.type != "cpu" and not runs_kernels(device):
        raise UnsupportedError(f"graphpdl's kernels do not run on {device}")


def _is_dense(value: Any) -> bool:
    return torch.is_tensor(value) and value.layout == torch.strided and not value.is_nested


def _is_fp8(tensor: torch.Tensor) -> bool:
    return tensor.dtype == torch.float8_e4m3fn


def _asks_of_the_device(node: fx.Node) -> bool:
    """As `get_device_capability` does. Dynamo has used the answer, and left the question."""
    if node.target is operator.getitem:
        return _asks_of_the_device(node.all_input_nodes[0])
    module = getattr(node.target, "__module__", None)
    return module == "torch.cuda" and name_of(node).startswith(("get_device_", "is_"))


def _drop_inference_mode(graph: fx.Graph) -> bool:
    body = [node for node in graph.nodes if node.op.startswith("call_")]
    scopes = [node for node in body if name_of(node) == "_enter_inference_mode"]
    if not scopes:
        return False
    if (
        scopes[0] is not body[0]
        or body[-1] not in body[0].users
        or not all(s.args[0] for s in scopes)
    ):
        raise UnsupportedError("only a part of it is in inference mode")
    for scope in scopes:
        for node in (*scope.users, scope):
            graph.erase_node(node)
    return True


def _drop_idle_autocast(graph: fx.Graph, scope: fx.Node) -> None:
    """Models turn autocast off around their RoPE, whether it is on or not."""
    device, _, enabled, *_ = scope.args
    ends = list(scope.users)
    is_closed = [name_of(end) for end in ends] == ["_exit_autocast"]
    if enabled or torch.is_autocast_enabled(str(device)) or not is_closed:
        raise UnsupportedError("it turns autocast on or off")
    graph.erase_node(ends[0])
    graph.erase_node(scope)
