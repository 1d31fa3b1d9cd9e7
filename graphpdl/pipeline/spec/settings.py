"""A pipeline's dims and params: the file's, then a model's config.json, then the caller's."""

from collections.abc import Collection
from typing import NamedTuple

from graphpdl.pipeline.loading.model_config import Config, Settings
from graphpdl.pipeline.spec.document import Node, section
from graphpdl.pipeline.spec.sizes import Dims, Overrides, read_dims
from graphpdl.pipeline.words import choices


class Chosen(NamedTuple):
    sizes: dict[str, Node]
    """The dims without the caller's."""
    dims: Dims
    params: dict[str, Node]
    from_model: Collection[str] = ()
    """The names whose values the model's config gave."""
    model: Settings | None = None


def read_settings(
    fields: dict[str, Node], overrides: Overrides | None, config: Config | None
) -> Chosen:
    sizes, params, entries = (section(fields, key) for key in ("dims", "params", "config"))
    for name, node in entries.items():
        if name not in sizes and name not in params:
            raise node.place.error(
                f"config: there is no dim or param {name!r}; {choices(name, sizes | params)}"
            )
        keys = node.value if isinstance(node.value, dict) else {}
        if name in sizes and "nullable" in keys and "else" not in keys:
            raise node.place.error(
                f"config: {name!r} is a dim, and without `else` only a param is nullable"
            )
    if config is None:
        return Chosen(sizes, read_dims(sizes, overrides), params)
    settings = Settings(config, entries, section(fields, "supports"))
    settings.require()  # A foreign model is named before its missing keys are.
    own = sizes | params
    found = {name: settings.value(name, own[name]) for name in entries}
    values = {name: node or entries[name].entries(name)["else"] for name, node in found.items()}
    sizes, params = ({k: values.get(k, v) for k, v in each.items()} for each in (sizes, params))
    dims = read_dims(sizes, overrides)
    settings.require_at(reach_of(dims))
    from_model = {name for name, node in found.items() if node and node is not own[name]}
    return Chosen(sizes, dims, params, from_model, settings)


def reach_of(dims: Dims) -> int | None:
    """The tokens that one sequence's block table can address, if the dims are a model's."""
    table, block_size = dims.fixed.get("table"), dims.fixed.get("block_size")
    return None if table is None or block_size is None else table * block_size
