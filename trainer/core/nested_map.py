"""A dict whose keys are also attributes."""

import copy
from collections.abc import Iterable
from typing import Any, Self

import jax

from trainer.core.errors import suggest


@jax.tree_util.register_pytree_with_keys_class
class NestedMap(dict[str, Any]):
    """A dict with attribute access, and a JAX pytree that flattens in key order."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"NestedMap has no key {name!r}. {suggest(name, map(str, self))}")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(NestedMap, name):
            raise AttributeError(f"{name!r} is a method of NestedMap. Write map[{name!r}] instead.")
        self[name] = value

    def __delattr__(self, name: str) -> None:
        if name not in self:
            raise AttributeError(f"NestedMap has no key {name!r}.")
        del self[name]

    def copy(self) -> Self:
        """Returns a shallow copy."""
        return type(self)(self)

    def DeepCopy(self) -> Self:
        """Returns a copy that shares nothing mutable with this map."""
        return copy.deepcopy(self)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        keys = tuple(sorted(self))
        return [(jax.tree_util.DictKey(key), self[key]) for key in keys], keys

    @classmethod
    def tree_unflatten(cls, keys: tuple[str, ...], values: Iterable[Any]) -> Self:
        return cls(zip(keys, values, strict=True))
