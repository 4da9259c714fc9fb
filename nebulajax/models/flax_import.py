"""Imports Flax's NNX on every supported JAX.

Flax 0.12.12 imports a private table of pytree types that JAX 0.12.2 no longer has, and only asks
whether a type is in it. Where the table is missing, JAX's public test stands in during the import.
"""

import importlib
import sys

import jax


class _PytreeTypes:
    def __contains__(self, kind: type) -> bool:
        return jax.tree_util.is_tree_node(kind)  # type: ignore[attr-defined, unused-ignore]


_private = sys.modules.get("jax._src.tree_util")
if _private and "_registry" not in vars(_private):
    vars(_private)["_registry"] = _PytreeTypes()
    try:
        importlib.import_module("flax.nnx")
    finally:
        del vars(_private)["_registry"]

from flax import nnx  # noqa: E402

__all__ = ["nnx"]
