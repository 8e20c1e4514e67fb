"""A model as pure functions of one flat dict of variables, keyed by path."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from trainer.core.errors import ConfigError
from trainer.core.weight_params import (
    NON_TRAINABLE,
    OVERWRITE_WITH_GRADIENT,
    WeightParams,
    weight_params,
)
from trainer.layers.attention import CACHE
from trainer.layers.base import SUMMARIES, Described
from trainer.models import lora
from trainer.models.base import BaseModel

Variables = dict[str, jax.Array]

# Flax collections that get gradients. All others hold statistics.
_COLLECTIONS: dict[str, list[str]] = {
    "params": [],
    "_overwrite_with_gradient": [OVERWRITE_WITH_GRADIENT],
}
# Targets keep their precision: rounding them would change what is learned.
_TARGETS = ("labels", "weights")


class Applied(NamedTuple):
    """What a model's method returned, and what it left behind."""

    result: Any
    statistics: Variables
    summaries: dict[str, jax.Array]
    cache: Any


class ModelFunctions:
    """Hides Flax's collections, boxes and random streams from the rest of the framework.

    Attributes:
        model: The model.
        specs: The weight params of each variable, by path, in the order of their creation.
        statistics: The paths of the variables that a training step may give new values.
        has_convolutions: Whether the model convolves, which XLA:CPU does slowly inside a loop.
    """

    def __init__(self, model: BaseModel, batch: Mapping[str, Any], precision: str) -> None:
        """Traces the model on the shapes in `batch`. It allocates and compiles nothing."""
        self.model = model
        self._batch, self._dtype = batch, jnp.dtype(precision)
        self._homes: dict[str, tuple[str, ...]] = {}
        self.specs: dict[str, WeightParams] = {}
        first: dict[tuple[str, ...], Any] = {}
        traced = jax.make_jaxpr(lambda: first.update(_leaves(self._init(jax.random.key(0)))))()
        self.has_convolutions = _uses(traced.jaxpr, jax.lax.conv_general_dilated_p)
        for home, leaf in first.items():
            path = "/".join(home[1:])
            if path in self._homes:
                raise ConfigError(
                    f"The collections {home[0]!r} and {self._homes[path][0]!r} both have a "
                    f"variable {path}. Rename one of them."
                )
            self._homes[path], self.specs[path] = home, _describe(home[0], leaf)
        self.statistics = [p for p, home in self._homes.items() if home[0] not in _COLLECTIONS]
        self._lora = None if model.lora is None else model.lora.Instantiate()
        self._adapters = self._lora.adapter_specs(self.specs) if self._lora else {}
        self.specs |= self._adapters

    def init(self, key: jax.Array) -> Variables:
        """Returns the first values."""
        first = _leaves(self._init(key))
        values = {path: _unboxed(first[home]) for path, home in self._homes.items()}
        values |= {path: lora.first_value(key, path, s) for path, s in self._adapters.items()}
        return {path: value.astype(self.specs[path].dtype) for path, value in values.items()}

    def cast_variables(self, variables: Variables) -> Variables:
        """Merges adapters, and casts to the precision of the computation.

        `apply` does so too. A loop of calls can do it once, before them.
        """
        exact = {NON_TRAINABLE, OVERWRITE_WITH_GRADIENT}
        return {
            path: self._cast(x) if exact.isdisjoint(self.specs[path].collections) else x
            for path, x in (self._lora.merged(variables) if self._lora else variables).items()
        }

    def cast_inputs(self, batch: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """Casts a batch's floating-point inputs to the precision of the computation."""
        return {name: x if name in _TARGETS else self._cast(x) for name, x in batch.items()}

    def apply(
        self,
        variables: Variables,
        method: str,
        *args: Any,
        key: jax.Array,
        cache: Any = None,
        **keywords: Any,
    ) -> Applied:
        """Calls a method of the model, with the variables cast to the precision of the computation.

        Args:
            variables: The variables by path.
            method: The method's name.
            *args: Its arguments.
            key: The source of all its randomness.
            cache: In decoding, the key-value cache that the last call left; `{}` at first.
            **keywords: Its keyword arguments. With `train=True` it may update statistics.
        """
        tree: dict[str, Any] = {CACHE: cache} if cache else {}
        cast = self.cast_variables(variables)
        for path, home in self._homes.items():
            node = tree
            for name in home[:-1]:
                node = node.setdefault(name, {})
            node[home[-1]] = cast[path]
        mutable = [] if cache is None else [CACHE]
        if keywords.get("train"):
            mutable += [SUMMARIES, *(name for name in tree if name not in _COLLECTIONS)]
        # Flax serves any stream that is not given from `params`.
        rngs = dict(zip(("params", "dropout"), jax.random.split(key), strict=True))
        result, changed = self.model.apply(
            tree, *args, method=method, rngs=rngs, mutable=mutable, **keywords
        )
        changed = dict(changed)
        cache, summaries = changed.pop(CACHE, None), _leaves(changed.pop(SUMMARIES, {}))
        statistics = {"/".join(home[1:]): value for home, value in _leaves(changed).items()}
        return Applied(
            result,
            {path: value.astype(variables[path].dtype) for path, value in statistics.items()},
            {"/".join(keys): jnp.mean(value) for keys, value in summaries.items()},
            cache,
        )

    def _init(self, key: jax.Array) -> Any:
        batch = {name: jnp.zeros(x.shape, x.dtype) for name, x in self._batch.items()}
        tree = self.model.init(
            {"params": key, "dropout": key},
            batch,
            train=True,
            method="compute_metrics",
            mutable=nn.DenyList(["intermediates", SUMMARIES, CACHE]),
        )
        if sown := [name for name in tree if re.fullmatch(r"(\w+_)?loss(es)?", name)]:
            raise ConfigError(
                f"The model sows into {sown[0]!r}, which nothing adds to the loss. Return those "
                "values from the network, and add them in a models.BaseModel's compute_metrics."
            )
        return tree

    def _cast(self, x: jax.Array) -> jax.Array:
        return x.astype(self._dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _leaves(tree: Any, keys: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    """Returns the arrays and boxes in nested dicts. Tuples hold sown values, not variables."""
    if isinstance(tree, Mapping):
        return {k: v for name, sub in tree.items() for k, v in _leaves(sub, (*keys, name)).items()}
    if isinstance(tree, tuple | list):
        if keys[0] in _COLLECTIONS:
            raise ConfigError(f"The variable {'/'.join(keys[1:])} must be an array, not a list.")
        return {}
    return {keys: tree}


def _uses(jaxpr: Any, primitive: Any) -> bool:
    """Tells whether a trace, or one nested in it, applies `primitive`."""
    return any(
        equation.primitive is primitive
        or any(_uses(inner, primitive) for inner in jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )


def _unboxed(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, Described | nn.Partitioned) else leaf


def _describe(collection: str, leaf: Any) -> WeightParams:
    array = _unboxed(leaf)
    if isinstance(leaf, Described):
        depth = len(leaf.spec.repeat_prefix or ())
        spec = dataclasses.replace(leaf.spec, repeat_prefix=list(array.shape[:depth]) or None)
    else:
        spec = weight_params(
            array.shape,
            dtype=array.dtype,
            collections=_COLLECTIONS.get(collection, [NON_TRAINABLE]),
            tensor_split_dims_mapping=leaf.names if isinstance(leaf, nn.Partitioned) else None,
        )
    if jnp.issubdtype(array.dtype, jnp.floating):
        return dataclasses.replace(spec, dtype=jnp.float32)
    if NON_TRAINABLE not in spec.collections:  # Integers have no gradient.
        spec.collections = [*spec.collections, NON_TRAINABLE]
    return spec
