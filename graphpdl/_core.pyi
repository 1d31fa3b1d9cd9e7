from collections.abc import Sequence, Sized

from graphpdl.errors import DeviceError

class DriverError(DeviceError): ...

class Node:
    handle: int
    kind: str
    symbol: str
    grid: list[int]
    block: list[int]
    shared_bytes: int
    parameters: list[bytes]

class Edge:
    source: int
    target: int
    programmatic: bool
    def __init__(self, source: int, target: int, programmatic: bool) -> None: ...

class Launch:
    def __init__(
        self,
        context: int,
        function: int,
        grid: Sequence[int],
        block: Sequence[int],
        shared_bytes: int,
        cluster: Sequence[int] | None,
        cooperative: bool,
        may_start_early: bool,
        arguments: Sequence[bytes],
        slots: Sequence[tuple[int, int, bool]],
        /,
    ) -> None: ...
    def launch(self, stream: int, /) -> int: ...
    def relaunch(self, stream: int, addresses: Sequence[int], /) -> None: ...

class CallReader:
    def __init__(
        self, exchange: object, tensor_types: tuple[type, ...], weight_type: type, /
    ) -> None: ...
    def read(
        self, args: tuple[object, ...], kwargs: dict[str, object], /
    ) -> tuple[bytes, list[int]] | None: ...

def exchange_pdl(enabled: bool, /) -> bool: ...
def get_pdl() -> bool: ...
def sm_limit(stream: int, /) -> int: ...
def read_nodes(graph: int, /) -> list[Node]: ...
def read_edges(graph: int, /) -> list[Edge]: ...
def count_captured(stream: int, /) -> int: ...
def retype_edges(graph: int, wanted: Sequence[Edge], /) -> None: ...
def same_members(
    tables: tuple[object, ...], keys: tuple[object, ...], members: tuple[object, ...], /
) -> bool: ...
def layouts(exchange: object, tensors: tuple[object, ...], /) -> bytes | None: ...
def same_sizes(tables: tuple[Sized, ...], sizes: tuple[int, ...], /) -> bool: ...
