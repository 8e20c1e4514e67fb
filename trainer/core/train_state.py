"""All the arrays that training changes."""

import dataclasses
from typing import Any, Self

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """A pytree of arrays, or of whatever describes them: weight params, shardings, paths.

    Attributes:
        step: The number of finished steps, skipped ones included.
        mdl_vars: The model's variables.
        opt_states: The optimizers' state.
        extra: The weight average, the loss scale and the skip counters.
    """

    step: Any
    mdl_vars: Any
    opt_states: Any
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)

    def replace(self, **fields: Any) -> Self:
        """Returns a copy with other values for some fields."""
        return dataclasses.replace(self, **fields)
