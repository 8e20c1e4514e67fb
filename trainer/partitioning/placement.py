"""Decides how each variable is split: by the user's rules, its layer's mapping, or a default."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from trainer.core import paths
from trainer.core.errors import ConfigError, some
from trainer.core.weight_params import DimSplit, WeightParams
from trainer.partitioning.mesh import Mesh
from trainer.partitioning.sharding import Axes, axes_of, check_mesh_shape, dividing

# Below this many elements, gathering an array costs more than splitting it saves.
_SMALLEST_TO_SPLIT = 4096


def place_variables(
    specs: Mapping[str, WeightParams], mesh: Mesh, sizes: Mapping[str, int]
) -> tuple[dict[str, WeightParams], list[str]]:
    """Returns weight params whose mappings name axes that divide, and notices for the user."""
    rules = _rules_by_path(specs, mesh)
    placed = {}
    misfits: dict[tuple[int, Axes], list[str]] = {}
    for path, spec in specs.items():
        check_mesh_shape(spec, tuple(sizes.values()), path)
        depth = len(spec.repeat_prefix or ())
        splits: Sequence[DimSplit] = spec.full_split
        owner = path
        if path in rules:
            owner, split = rules[path]
            if len(split) != len(spec.shape):
                raise ConfigError(
                    f"{owner} has {len(split)} entries, but {path} has the shape "
                    f"{list(spec.shape)}. Give one for each dimension, or narrow the regex."
                )
            splits = [*splits[:depth], *split]
        elif spec.tensor_split_dims_mapping is None:
            taken = {a for split in splits for a in axes_of(split, list(sizes), owner)}
            splits = [*splits[:depth], *_default_split(spec.shape, sizes, taken)]
        wanted = [axes_of(split, list(sizes), owner) for split in splits]
        used = [axis for axes in wanted for axis in axes]
        if len(set(used)) < len(used):
            raise ConfigError(f"{owner} uses a mesh axis twice: {list(splits)}.")
        dims: list[DimSplit] = []
        for size, axes in zip(spec.full_shape, wanted, strict=True):
            kept = dividing(size, axes, sizes)
            if kept != axes and path in rules:
                raise ConfigError(f"{owner} cannot split {path}: {_misfit(size, axes, sizes)}.")
            if kept != axes and math.prod(spec.shape) >= _SMALLEST_TO_SPLIT:
                misfits.setdefault((size, axes), []).append(path)
            dims.append(kept[0] if len(kept) == 1 else kept or None)
        placed[path] = dataclasses.replace(
            spec,
            tensor_split_dims_mapping=dims[depth:],
            repeat_prefix_split_dims_mapping=dims[:depth] if depth else None,
        )
    notices = [
        f"Not fully split: {some(found, 2)}, where {_misfit(size, axes, sizes)}."
        for (size, axes), found in misfits.items()
    ]
    return placed, notices


def _rules_by_path(
    specs: Mapping[str, WeightParams], mesh: Mesh
) -> dict[str, tuple[str, Sequence[DimSplit]]]:
    rules: dict[str, tuple[str, Sequence[DimSplit]]] = {}
    for index, rule in enumerate(mesh.rules):
        name = f"{mesh.param_path('rules')}[{index}]"
        for path in paths.matching(rule.regex, specs, f"{name}.regex"):
            if path in rules:
                other = rules[path][0].removesuffix(".split")
                raise ConfigError(f"{path} matches both {other} and {name}. Narrow one regex.")
            rules[path] = (f"{name}.split", rule.split)
    return rules


def _default_split(shape: Sequence[int], sizes: Mapping[str, int], taken: set[str]) -> list[Axes]:
    """Puts `mdl` on the last dimension that it divides, and `data` on the largest one left."""
    dims: list[Axes] = [()] * len(shape)
    if math.prod(shape) < _SMALLEST_TO_SPLIT:
        return dims
    last_first = list(reversed(range(len(shape))))
    for axis in ("mdl", "data"):
        order = last_first
        if axis == "data":
            order = sorted(range(len(shape)), key=lambda i: (bool(dims[i]), -shape[i]))
        fits = [i for i in order if axis in dividing(shape[i], (*dims[i], axis), sizes)]
        if fits and sizes[axis] > 1 and axis not in taken:
            dims[fits[0]] += (axis,)
    return dims


def _misfit(size: int, axes: Axes, sizes: Mapping[str, int]) -> str:
    parts = math.prod(sizes[axis] for axis in axes)
    named = " × ".join(f"mesh.{axis}={sizes[axis]}" for axis in axes if sizes[axis] > 1)
    return f"a dimension of {size} does not divide by {named} ({-(-size // parts) * parts} would)"
