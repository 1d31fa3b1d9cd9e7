"""`graphpdl bench`."""

from collections import Counter

from graphpdl.cli import common
from graphpdl.cli.common import Subject, print_json, progress, stdout


def bench(
    pipeline: common.StepArgument,
    dim: common.DimOption = None,
    weights: common.WeightsOption = None,
    device: common.DeviceOption = None,
    seed: common.SeedOption = 0,
    as_json: common.JsonOption = False,
) -> None:
    """Time replays with plain and with programmatic edges, against the GPU's read ceiling."""
    import torch

    subject = common.open_step(pipeline, dim, weights, device, seed)
    pipe = subject.pipeline
    on_gpu = torch.cuda.is_available() if pipe is None else pipe.device.type == "cuda"
    (_measure if on_gpu else _plan)(subject, as_json)


def _measure(subject: Subject, as_json: bool) -> None:
    from graphpdl.measure.latency import measure

    with progress("Compiling and measuring"):
        found = measure(subject.step, *subject.args, **subject.kwargs)
    if as_json:
        print_json({**_identity(subject), "replayed": True, **found.to_dict()})
    else:
        stdout.print(f"{_title(subject)}\n\n{found}")


def _plan(subject: Subject, as_json: bool) -> None:
    """Without a GPU: run the references once, and show the edges that Hopper would get."""
    from graphpdl.runtime.flag import pdl

    kwargs = {name: value for name, value in subject.kwargs.items() if name != "reset"}
    with progress("Running the references"), pdl(True):
        subject.step(*subject.args, **kwargs)
        graph = None if subject.pipeline is None else subject.pipeline.graph()
    if as_json:
        planned = None if graph is None else graph.to_dict()
        print_json({**_identity(subject), "replayed": False, "graph": planned})
        return
    stdout.print(f"{_title(subject)}\n\nThe torch references ran once, on the CPU.")
    if graph is not None:
        stdout.print(f"Planned for Hopper: {len(graph.nodes)} kernels, {len(graph.edges)} edges")
        for (kind, reason), count in Counter((e.kind, e.reason) for e in graph.edges).items():
            stdout.print(f"  {count} {kind}: {reason}")
    stdout.print("Nothing was replayed, so there is no latency to show. That takes a GPU.")


def _identity(subject: Subject) -> dict[str, object]:
    return {"name": subject.name, "dims": _dims(subject)}


def _title(subject: Subject) -> str:
    return " ".join([subject.name, *(f"{name}={size}" for name, size in _dims(subject).items())])


def _dims(subject: Subject) -> dict[str, int]:
    """The sizes that ran: of several buckets, the smallest."""
    dims = {} if subject.pipeline is None else subject.pipeline.dims
    return {name: size if isinstance(size, int) else min(size) for name, size in dims.items()}
