import gc

import pytest
import torch
from support.cards import CARD

import graphpdl as gp
from graphpdl.cli import main
from graphpdl.measure import ceiling


def pytest_collection_modifyitems(items):
    """`hopper` and `programmatic` narrow `gpu`, so a test's CPU cases run whatever the card."""
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if "gpu" in marks and (lacking := _lacking(marks)):
            item.add_marker(pytest.mark.skip(reason=f"needs {lacking}"))


def _lacking(marks):
    if CARD is None:
        return "a GPU that runs the kernels"
    if "hopper" in marks and not CARD.is_hopper:
        return "Hopper's own kernels"
    return "programmatic edges" if "programmatic" in marks and not CARD.has_pdl else None


def pytest_collection_finish():
    """Or else every full collection would walk all that torch and transformers have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the references, and on the kernels where a GPU runs them."""
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def cli(capsys):
    """Runs the command line, for its status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture(autouse=True)
def _seeded_and_with_the_flag_off():
    torch.manual_seed(0)
    with gp.pdl(False):
        yield


@pytest.fixture
def small_ceiling_buffer(monkeypatch):
    monkeypatch.setattr(ceiling, "_MOST_BYTES", 1 << 29)
