"""Every error names the value, what was expected and the cure."""


class GraphPDLError(Exception):
    """The base of every error that graphpdl raises."""


class ArgumentError(GraphPDLError, ValueError):
    """An argument has the wrong type, shape, dtype, device or value."""


class PipelineError(GraphPDLError, ValueError):
    """A pipeline file, or the weights given for it, cannot be used."""


class CompileError(GraphPDLError):
    """A kernel does not compile, or the compiler is missing."""


class CaptureError(GraphPDLError):
    """A step did something that a CUDA graph cannot hold."""


class DeviceError(GraphPDLError):
    """The GPU, its driver or its memory cannot do what was asked."""


def require_callback(name: str, value: object, parameters: str = "no arguments") -> None:
    """For an argument that is a function or None."""
    if value is not None and not callable(value):
        raise ArgumentError(f"{name} is {value!r:.80}; expected a function of {parameters}")


def first_line(error: BaseException) -> str:
    """Of another library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0]
