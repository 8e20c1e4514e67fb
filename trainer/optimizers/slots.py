"""Finds out, for any Optax transformation, whose each array of its state is and how to split it."""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np
import optax

from trainer.core import paths
from trainer.core.weight_params import DimSplit, WeightParams, weight_params

# State that belongs to no variable is split over the mesh from this number of elements on.
_LARGE = 1024


class ShardedGradientTransformation(optax.GradientTransformation):
    """An Optax transformation that also describes its state.

    Attributes:
        init_partition_spec: Takes the variables' weight params, and returns a tree that mirrors
            the state with weight params as leaves.
    """

    init_partition_spec: Callable[[Any], Any]

    def __new__(
        cls,
        init: Callable[..., Any],
        update: Callable[..., Any],
        init_partition_spec: Callable[[Any], Any],
    ) -> Self:
        # It stays a pair, since Optax code may unpack it as `init, update`.
        self = super().__new__(cls, init, update)
        self.init_partition_spec = init_partition_spec
        return self


@dataclasses.dataclass(frozen=True)
class Slot:
    """One leaf of a rule's state.

    Attributes:
        owner: The path of the variable that it belongs to, or None if it serves them all.
        name: The field that holds it, unique among the slots that serve one variable.
    """

    owner: str | None
    name: str


def find_slots(state: Any, variables: Any) -> list[Slot]:
    """Describes the leaves of `state`, in order. `variables` is any tree with their structure."""
    structure: Any
    places, structure = jax.tree.flatten_with_path(variables, is_leaf=lambda node: node is None)

    def mirrors_variables(node: Any) -> bool:
        try:
            structure.flatten_up_to(node)
        except (TypeError, ValueError):
            return False
        return True

    found: list[tuple[str | None, str]] = []
    for outer, node in jax.tree.leaves_with_path(state, is_leaf=mirrors_variables):
        fields = [key for key in outer if not isinstance(key, jax.tree_util.SequenceKey)][-1:]
        if not mirrors_variables(node):
            found.append((None, _name(fields)))
            continue
        for (keys, variable), entry in zip(places, structure.flatten_up_to(node), strict=True):
            owner = None if variable is None else paths.path_name(keys)
            inside = jax.tree.leaves_with_path(entry)
            found += [(owner, _name([*fields, *inner])) for inner, _ in inside]

    slots = []
    uses = collections.Counter[tuple[str | None, str]]()
    shared = collections.Counter(name for owner, name in found if owner is None)
    for owner, name in found:
        uses[owner, name] += 1
        number = uses[owner, name] + (0 if owner is None else shared[name])
        slots.append(Slot(owner, name if number == 1 else f"{name}.{number}"))
    return slots


def derive_specs(init: Callable[[Any], Any], specs: Any) -> Any:
    """Returns weight params for the state that `init` makes, split as the variables are.

    A slot's dimension is split like the variable's dimension of the same size. To tell a square
    matrix's rows from its columns, `init` is also traced with all dimensions made distinct.
    """
    variables = paths.flatten(specs)
    state = _trace(init, specs, tuple)
    leaves = jax.tree.leaves(state)
    structure: Any = jax.tree.structure(state)
    try:
        probes = structure.flatten_up_to(_trace(init, specs, _distinct))
    except (AssertionError, TypeError, ValueError):  # The rule depends on the exact sizes.
        probes = [None] * len(leaves)

    derived = []
    slots = find_slots(state, specs)
    for slot, leaf, probe in zip(slots, leaves, probes, strict=True):
        owners = list(variables.values()) if slot.owner is None else [variables[slot.owner]]
        like = max(owners, key=lambda spec: math.prod(spec.shape), default=weight_params(()))
        split: list[DimSplit] = [None] * leaf.ndim
        if slot.owner is not None:
            split = _matched(like, leaf.shape, getattr(probe, "shape", ()))
        if leaf.size > (_LARGE if slot.owner is None else max(like.shape, default=1)):
            split = split if leaf.shape == like.shape and slot.owner else _spread(like, leaf, split)
        is_mapped = like.tensor_split_dims_mapping is not None
        derived.append(
            weight_params(
                leaf.shape,
                dtype=leaf.dtype,
                device_mesh=like.device_mesh,
                tensor_split_dims_mapping=split if is_mapped else None,
            )
        )
    return structure.unflatten(derived)


def _name(keys: Sequence[Any]) -> str:
    name = jax.tree_util.keystr(tuple(keys), simple=True, separator="_")
    return name.replace("/", "_") or "state"


def _trace(init: Callable[[Any], Any], specs: Any, resize: Callable[[Any], Any]) -> Any:
    shapes = jax.tree.map(lambda spec: jax.ShapeDtypeStruct(resize(spec.shape), spec.dtype), specs)
    return jax.eval_shape(init, shapes)


def _distinct(shape: Sequence[int]) -> tuple[int, ...]:
    """Breaks ties between sizes, keeping their order."""
    sizes, previous = list(shape), 0
    for axis in np.argsort(shape, kind="stable"):
        sizes[axis] = previous = max(shape[axis], previous + 1)
    return tuple(sizes)


def _matched(variable: WeightParams, shape: Sequence[int], probe: Sequence[int]) -> list[DimSplit]:
    if tuple(shape) == tuple(variable.shape):
        return variable.full_split
    if len(probe) != len(shape):
        return [None] * len(shape)
    sizes = zip(variable.shape, _distinct(variable.shape), strict=True)
    unused = dict(zip(sizes, variable.full_split, strict=True))
    return [unused.pop(size, None) for size in zip(shape, probe, strict=True)]


def _spread(variable: WeightParams, slot: Any, split: list[DimSplit]) -> list[DimSplit]:
    """Gives each of the variable's mesh axes that the slot lacks to a dimension it divides."""
    sizes: dict[Any, int] = dict(enumerate(np.shape(variable.device_mesh)))
    sizes |= jax.sharding.get_abstract_mesh().shape
    dims = [_axes(dim) for dim in split]
    for axis in (axis for dim in variable.full_split for axis in _axes(dim)):
        if axis not in sizes or any(axis in dim for dim in dims):
            continue
        for size, dim in zip(slot.shape, dims, strict=True):
            if size % math.prod(sizes.get(other, 1) for other in [*dim, axis]) == 0:
                dim.append(axis)
                break
    return [tuple(dim) if len(dim) > 1 else dim[0] if dim else None for dim in dims]


def _axes(split: DimSplit) -> list[str | int]:
    if split is None or split == -1:
        return []
    return [split] if isinstance(split, str | int) else list(split)
