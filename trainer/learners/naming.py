"""The names of a train state's arrays in checkpoints. They outlive any layout of the state."""

import math
from collections.abc import Mapping
from typing import Any

import jax

from trainer.core import paths
from trainer.core.train_state import TrainState
from trainer.learners.routing import Group, Routing
from trainer.optimizers.chain import ChainState
from trainer.optimizers.slots import find_slots

# State that serves all of a rule's variables is listed under each, up to this number of elements.
_SMALL = 16


class Names:
    """The names of one array. As a class of its own, it is a leaf in a tree."""

    def __init__(self, *names: str) -> None:
        self.all = names


def name_leaves(routing: Routing, specs: TrainState) -> TrainState:
    """Returns the state that `specs` describes, with `Names` as its leaves."""

    def under(prefix: str, tree: Any) -> Any:
        return jax.tree.map_with_path(lambda k, _: Names(f"{prefix}/{paths.path_name(k)}"), tree)

    chains = [
        ChainState.of(_name_slots(routing, group, state.rule), Names("counters/updates"))
        for group, state in zip(routing.groups, routing.split(specs.opt_states), strict=True)
    ]
    extra = {key: under(key, tree) for key, tree in specs.extra.items()}
    return TrainState(
        step=Names("counters/step"),
        mdl_vars=under("variables", specs.mdl_vars),
        opt_states=routing.join(chains),
        extra=extra | {"skipped_steps": Names("counters/skipped_steps")},
    )


def to_named(names: TrainState, state: TrainState) -> dict[str, Any]:
    """Returns the leaves of `state` by name."""
    by_path = paths.flatten(names)
    named: dict[str, Any] = {}
    for path, leaf in paths.flatten(state).items():
        for name in by_path[path].all:
            named.setdefault(name, leaf)
    return named


def from_named(names: TrainState, named: Mapping[str, Any]) -> TrainState:
    """Undoes `to_named`."""
    return jax.tree.map(lambda leaf: named[leaf.all[0]], names)


def _name_slots(routing: Routing, group: Group, state: Any) -> Any:
    specs, structure = jax.tree.flatten(state)
    renames = group.chain.optimizer.slot_names()
    names = []
    for slot, spec in zip(find_slots(state, routing.masked(group.specs)), specs, strict=True):
        owners = list(group.specs) if slot.owner is None else [slot.owner]
        if math.prod(spec.shape) > _SMALL:
            owners = owners[:1]
        name = renames.get(slot.name, slot.name)
        names.append(Names(*(f"slots/{path}/{name}" for path in owners)))
    return jax.tree.unflatten(structure, names)
