"""Lets a user's plain Linen or NNX network be a child of a layer, unchanged."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainer.config.params import Params, build, class_of, filled, freeze, path_of, stored
from trainer.config.schema import REQUIRED, fields_of
from trainer.core.errors import ConfigError
from trainer.core.weight_params import NON_TRAINABLE

# The usual names of the argument or field that selects the mode, and their value in training.
_MODE_NAMES = {
    "train": True,
    "training": True,
    "is_train": True,
    "is_training": True,
    "train_mode": True,
    "deterministic": False,
    "use_running_average": False,
}


def adapt_network(name: str, params: Params[Any]) -> nn.Module:
    """Builds a plain network as a Linen module with the given name."""
    cls = class_of(params)
    if isinstance(cls, type) and issubclass(cls, nn.Module):
        # `call_network` sets these at each call.
        modes = _mode([n for n in fields_of(cls) if stored(params, n) is REQUIRED], train=True)
        return build(filled(params, name=name, **modes))
    nnx = sys.modules.get("flax.nnx")  # Slow to import, and loaded already if the class needs it.
    if nnx and isinstance(cls, type) and issubclass(cls, nnx.Module):
        return _NnxNetwork(freeze(params), name=name)
    raise ConfigError(
        f"{path_of(params) or name} must be a layer, or a Flax Linen or NNX module, and "
        f"{cls.__name__} is none of these."
    )


def call_network(network: nn.Module, *inputs: Any, train: bool, **keywords: Any) -> Any:
    """Calls a child, and tells it the mode by whichever of the usual names it takes.

    These are `train`, `training`, `is_train`, `is_training`, `train_mode`, `deterministic` and
    `use_running_average`, as an argument or as a field. An NNX network is also put in `train()`
    or `eval()` mode.
    """
    fields = _mode([field.name for field in dataclasses.fields(network)], train)
    if fields and network.scope is not None:
        network = network.clone(parent=network.scope.rewound(), **fields)
    # Flax's `merge_param` refuses a mode that is given both ways.
    arguments = {k: v for k, v in _mode(_names(network.__call__), train).items() if k not in fields}
    return network(*inputs, **arguments, **keywords)


def takes_argument(network: nn.Module, name: str) -> bool:
    """Tells whether the child's `__call__` has an argument of that name."""
    owner = class_of(network.network) if isinstance(network, _NnxNetwork) else network
    return name in _names(owner.__call__)


def _names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _mode(names: list[str], train: bool) -> dict[str, bool]:
    return {name: train == _MODE_NAMES[name] for name in names if name in _MODE_NAMES}


class _NnxNetwork(nn.Module):
    """Holds an NNX network's variables in Linen collections.

    The network is constructed afresh in each trace, which gives it fresh random streams. The
    compiler removes the initializers whose values are replaced.
    """

    network: Params[Any]

    @nn.compact
    def __call__(self, *inputs: Any, train: bool, **keywords: Any) -> Any:
        from flax import nnx

        key = self.make_rng("params" if self.is_initializing() else "dropout")
        build_key, call_key = jax.random.split(key)
        takes_rngs = "rngs" in _names(class_of(self.network).__init__)
        with nnx.use_eager_sharding(False):
            module = build(self.network, **({"rngs": nnx.Rngs(build_key)} if takes_rngs else {}))
        passing = (nnx.RngState, nnx.Intermediate)
        statistics, nodes = [], dict(nnx.iter_graph(module))
        for keys, node in nodes.items():
            steps = jax.tree.leaves(keys)  # A dict's key may be a path, as in `nnx.WeightNorm`.
            name = "".join(f"[{k}]" if isinstance(k, int) else f"/{k}" for k in steps).lstrip("/")
            if isinstance(node, jax.Array):  # It may be random, and must not be drawn again.
                holder, kept = nodes[keys[:-1]], self.variable(NON_TRAINABLE, name, jnp.array, node)
                if isinstance(holder, nnx.Module) and isinstance(keys[-1], str):
                    setattr(holder, keys[-1], nnx.data(kept.value))
                elif hasattr(holder, "__setitem__"):
                    holder[keys[-1]] = kept.value
                else:
                    owner = class_of(self.network).__name__
                    raise ConfigError(f"{owner} holds {name} bare. Wrap it in nnx.Variable.")
            elif isinstance(node, nnx.Variable) and not isinstance(node, passing):
                collection = "params" if isinstance(node, nnx.Param) else NON_TRAINABLE
                held = self.variable(collection, name, _first_value, node)
                node.set_value(held.value)
                if collection == NON_TRAINABLE:
                    statistics.append((held, node))
        (module.train if train else module.eval)()
        names = _names(module.__call__)
        if "rngs" in names:
            keywords["rngs"] = nnx.Rngs(call_key)
        outputs = module(*inputs, **_mode(names, train), **keywords)
        if self.is_mutable_collection(NON_TRAINABLE) and not self.is_initializing():
            for held, variable in statistics:
                held.value = variable.get_value()
        return outputs


def _first_value(variable: Any) -> Any:
    metadata = variable.get_metadata()
    axes = metadata.get("out_sharding") or metadata.get("sharding_names")
    return nn.Partitioned(variable.get_value(), tuple(axes)) if axes else variable.get_value()
