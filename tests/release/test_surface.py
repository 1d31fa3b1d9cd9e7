"""Programs and command lines written against release c6239d7 keep working."""

import json
from pathlib import Path

import pytest
from release import surface

NAMES, COMMANDS, SHIPPED = (
    json.loads((Path(__file__).parent / "c6239d7" / f"{name}.json").read_bytes())
    for name in ("names", "commands", "shipped")
)


@pytest.fixture(scope="module")
def names():
    return surface.names()


def kept(old, new):
    """What `new` has under the keys of `old`."""
    return {key: new.get(key) for key in old}


def test_every_public_name_is_there(names):
    assert NAMES.keys() - names.keys() == set()


def test_every_call_means_what_it_did(names):
    broken = [
        f"{name}: {reason}"
        for name, old in NAMES.items()
        if "parameters" in old
        for reason in surface.broken_parameters(old["parameters"], names[name]["parameters"])
    ]
    assert broken == []


def test_a_property_has_not_become_a_method(names):
    assert [name for name, old in NAMES.items() if not old and names[name]] == []


def test_every_error_is_caught_by_the_same_handlers(names):
    for name, old in NAMES.items():
        assert set(old.get("bases", ())) <= set(names[name].get("bases", ())), name


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command or "graphpdl")
def test_a_command_keeps_its_flags_and_requires_no_more(command):
    old, new = COMMANDS[command], surface.commands()[command]
    required = {flag for flag in new if new[flag]["required"]}
    assert required <= {flag for flag in old if old[flag]["required"]}
    assert kept(old, new) == {flag: old[flag] | {"required": flag in required} for flag in old}


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_pipeline_keeps_its_names_sizes_and_seeded_weights(name):
    old, new = SHIPPED[name], surface.shipped(name)
    for part in ("name", "inputs", "outputs"):
        assert new[part] == old[part]
    for part in ("dims", "weights", "state"):
        assert kept(old[part], new[part]) == old[part]
    assert [step for step in new["steps"] if step in old["steps"]] == old["steps"]


@pytest.mark.parametrize(
    ("new", "reasons"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0, **more: 0, []),
        (lambda a=0, b=1, c=2: 0, []),
        (lambda a, b=1: 0, ["c is gone"]),
        (lambda a, d=0, b=1, *, c=2: 0, ["b has moved"]),
        (lambda a, *, b=1, c=2: 0, ["b has become KEYWORD_ONLY"]),
        (lambda a, /, b=1, *, c=2: 0, ["a has become POSITIONAL_ONLY"]),
        (lambda a, b=1, *, c=3: 0, ["c defaults to 3, not 2"]),
        (lambda a, b=1, *, c=2, d: 0, ["d is new and required"]),
    ],
)
def test_only_optional_additions_pass_as_compatible(new, reasons):
    old = surface.parameters_of(lambda a, b=1, *, c=2: 0)
    assert list(surface.broken_parameters(old, surface.parameters_of(new))) == reasons
