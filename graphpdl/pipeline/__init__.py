"""Steps described in YAML: text -> tree -> spec -> plan -> checks -> weights -> Pipeline."""

from graphpdl.pipeline.loader import load
from graphpdl.pipeline.pipeline import Pipeline, as_step
from graphpdl.pipeline.registry import register_op

__all__ = ["Pipeline", "as_step", "load", "register_op"]
