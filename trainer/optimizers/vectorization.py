"""Runs a rule on each slice of stacked variables, so that a stack trains as its layers would."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from trainer.core.weight_params import DimSplit, WeightParams

__all__ = ["NO_PREFIX_KEY"]

NO_PREFIX_KEY = "no_prefix"


def prefix_key(spec: WeightParams) -> str:
    """Names the group of variables stacked and split alike: `p#2#i-1` for [2] split [-1]."""
    if not spec.repeat_prefix:
        return NO_PREFIX_KEY
    splits = spec.repeat_prefix_split_dims_mapping or [-1] * len(spec.repeat_prefix)
    return f"p#{'.'.join(map(str, spec.repeat_prefix))}#{'.'.join(map(_encode, splits))}"


def over_prefix(function: Callable[..., Any], stack: WeightParams | None) -> Callable[..., Any]:
    """Maps `function` over the repeat prefix of `stack`, if there is one."""
    for _ in (stack and stack.repeat_prefix) or ():
        function = jax.vmap(function)
    return function


def one_slice(spec: WeightParams) -> WeightParams:
    """Describes one layer of a stacked variable."""
    return dataclasses.replace(spec, repeat_prefix=None, repeat_prefix_split_dims_mapping=None)


def whole_stack(spec: WeightParams) -> WeightParams:
    """Describes a stacked variable as one array with no prefix."""
    if not spec.repeat_prefix:
        return spec
    return dataclasses.replace(
        one_slice(spec), shape=spec.full_shape, tensor_split_dims_mapping=spec.full_split
    )


def stacked_like(spec: WeightParams, stack: WeightParams) -> WeightParams:
    """Gives `spec` the repeat prefix of `stack`."""
    return dataclasses.replace(
        spec,
        repeat_prefix=stack.repeat_prefix,
        repeat_prefix_split_dims_mapping=stack.repeat_prefix_split_dims_mapping,
    )


def _encode(split: DimSplit) -> str:
    if split is None:
        return ""
    if isinstance(split, str | int):
        return f"{'s' if isinstance(split, str) else 'i'}{split}"
    return "t" + ",".join(map(_encode, split))
