"""Low-rank adapters, as a change to the variables that works for any model."""

import dataclasses
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from trainer.config import Configurable, Fixed, Params, PositiveFloat, PositiveInt, Regex
from trainer.config.params import path_of
from trainer.core import paths
from trainer.core.errors import ConfigError
from trainer.core.weight_params import (
    NON_TRAINABLE,
    OVERWRITE_WITH_GRADIENT,
    WeightInit,
    WeightParams,
)

_DOWN, _UP = "/lora_a", "/lora_b"
_ADAPTERS = "/lora_[ab]$"


class Lora(Configurable):
    """Uses `w + (alpha / rank) · a @ b` in place of some matrices `w` (arXiv:2106.09685).

    The adapters are the variables `<path of w>/lora_a` and `<path of w>/lora_b`. All others are
    frozen, unless `learner.bprop_variable_inclusion` names them.

    Attributes:
        regex: Regexes of the matrices to adapt.
        rank: The rank of the change to each.
        alpha: Scales the change.
    """

    regex: Sequence[Regex] = ("attention/(query|value)/",)
    rank: PositiveInt = 8
    alpha: Annotated[PositiveFloat, Fixed()] = 16.0

    def validate(self) -> None:
        if not self.regex:
            raise self.invalid("regex", f"adapts nothing. Give one, or {self.param_path()}=null.")

    def adapter_specs(self, specs: Mapping[str, WeightParams]) -> dict[str, WeightParams]:
        """Describes the adapters, each stacked and split as the matching side of its matrix is."""
        untrained = {NON_TRAINABLE, OVERWRITE_WITH_GRADIENT}
        matrices = [
            path
            for path, spec in specs.items()
            if len(spec.shape) > 1 and untrained.isdisjoint(spec.collections)
        ]
        chosen = paths.matching_any(self.regex, matrices, self.param_path("regex"))
        adapters = {}
        for path in filter(chosen.__contains__, matrices):
            spec = specs[path]
            (*inputs, outputs), split = spec.shape, spec.tensor_split_dims_mapping
            adapters[path + _DOWN] = dataclasses.replace(
                spec,
                shape=(*inputs, self.rank),
                init=WeightInit.Uniform(math.prod(inputs) ** -0.5),
                tensor_split_dims_mapping=split and [*split[:-1], None],
            )
            adapters[path + _UP] = dataclasses.replace(
                spec,
                shape=(self.rank, outputs),
                init=WeightInit.Constant(0.0),
                tensor_split_dims_mapping=split and [None, split[-1]],
            )
        return adapters

    def merged(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the variables with each adapter added to its matrix, in float32, and removed."""
        merged = {p: x for p, x in variables.items() if not p.endswith((_DOWN, _UP))}
        for path, w in merged.items():
            if path + _DOWN in variables:
                down, up = variables[path + _DOWN], variables[path + _UP]
                change = down.reshape(*up.shape[:-2], -1, self.rank) @ (self.alpha / self.rank * up)
                merged[path] = w.astype(jnp.float32) + change.reshape(w.shape)
        return merged


def first_value(key: jax.Array, path: str, spec: WeightParams) -> jax.Array:
    """Draws an adapter, the same whichever other adapters there are."""
    assert spec.init is not None
    key = jax.random.fold_in(key, zlib.crc32(path.encode()) >> 1)
    return spec.init.draw(key, spec.full_shape, spec.dtype)


def train_adapters(learner: Params[Any]) -> None:
    """Makes a learner train only the adapters, and what it is told to include besides."""
    if learner.bprop_variable_exclusion:
        raise ConfigError(
            f"{path_of(learner, 'bprop_variable_exclusion')} cannot go with model.lora, which "
            "freezes all but the adapters. To train more, use bprop_variable_inclusion."
        )
    if _ADAPTERS not in learner.bprop_variable_inclusion:
        learner.bprop_variable_inclusion = [*learner.bprop_variable_inclusion, _ADAPTERS]
