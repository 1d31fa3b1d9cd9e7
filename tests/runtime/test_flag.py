import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import graphpdl as gp
from graphpdl.errors import ArgumentError


def test_blocks_nest_and_restore_the_value_that_they_found():
    gp.set_pdl(True)
    with gp.pdl(False):
        with gp.pdl(True):
            assert gp.get_pdl() is True
        assert gp.get_pdl() is False
    assert gp.get_pdl() is True


def test_a_block_restores_the_flag_after_an_error():
    with pytest.raises(KeyError), gp.pdl(True):
        raise KeyError
    assert gp.get_pdl() is False


def test_all_threads_share_the_flag():
    with ThreadPoolExecutor(1) as other:
        other.submit(gp.set_pdl, True).result()
        assert gp.get_pdl() is True
        gp.set_pdl(False)
        assert other.submit(gp.get_pdl).result() is False


@pytest.mark.parametrize("value", ["0", "false", None, 2, 1.0])
def test_anything_but_true_or_false_is_refused_and_changes_nothing(value):
    with pytest.raises(ArgumentError, match=f"True or False, not {value!r}"):
        gp.set_pdl(value)
    with pytest.raises(ArgumentError), gp.pdl(value):
        pass
    assert gp.get_pdl() is False


@pytest.mark.parametrize(("value", "expected"), [(None, False), ("0", False), ("1", True)])
def test_the_environment_gives_the_first_value(value, expected):
    environment = {key: text for key, text in os.environ.items() if key != "GRAPHPDL_PDL"}
    if value is not None:
        environment["GRAPHPDL_PDL"] = value
    command = [sys.executable, "-c", "import graphpdl; print(graphpdl.get_pdl())"]
    assert subprocess.check_output(command, env=environment, text=True).strip() == str(expected)
