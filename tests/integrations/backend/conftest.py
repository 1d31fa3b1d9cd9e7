import pytest
import torch

from graphpdl.integrations import backend


@pytest.fixture(autouse=True)
def _afresh():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def without_inductor(monkeypatch):
    """What is left runs eagerly, since Inductor takes seconds over each piece on a CPU."""
    monkeypatch.setattr(backend.pieces, "compile_part", lambda module, *_: module.forward)
    monkeypatch.setattr(backend, "compile_whole", lambda module, *_: module.forward)
