import runpy
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_kernels.py"


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="shows what a machine with no GPU prints")
def test_without_a_gpu_it_says_that_nothing_ran(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert "0 passed, 0 racy, 2 unchecked" in printed
    assert "nothing ran" in printed


@pytest.mark.gpu
@pytest.mark.programmatic
def test_it_copies_with_both_kinds_of_edge(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert "produce -> consume: plain" in printed
    assert "produce -> consume: programmatic" in printed
    assert "2 passed, 0 racy, 0 unchecked" in printed
