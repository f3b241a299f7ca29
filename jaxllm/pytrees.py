"""Frozen dataclasses that JAX can trace. They are `flax.struct`'s, except in a command."""

import dataclasses
from typing import Any, Self, dataclass_transform

# Flax lets a caller's code serialize these. The command line has no such code, and turns this off
# to save a fifth of a second of imports.
with_flax = True


def field(pytree_node: bool = True, **options: Any) -> Any:
    """A dataclass's field. One that is no `pytree_node` is static: a new value compiles anew."""
    return dataclasses.field(metadata={"pytree_node": pytree_node}, **options)


@dataclass_transform(field_specifiers=(field,))
class PyTreeNode:
    def __init_subclass__(cls, **options: Any) -> None:
        if with_flax:
            from flax import struct

            struct.dataclass(cls, **options)
            return
        import jax

        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, **options)(cls))  # type: ignore[arg-type]
        static = [x.name for x in fields if not x.metadata.get("pytree_node", True)]
        traced = [x.name for x in fields if x.name not in static]
        jax.tree_util.register_dataclass(cls, traced, static)
        cls.replace = PyTreeNode.replace  # type: ignore[method-assign]  # its own, as flax has it

    def replace(self, **updates: Any) -> Self:
        return dataclasses.replace(self, **updates)  # type: ignore[type-var]
