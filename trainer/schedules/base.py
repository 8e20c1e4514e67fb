"""The base of all schedules."""

import itertools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from trainer.config import Configurable
from trainer.core.errors import ConfigError


class BaseSchedule(Configurable):
    """A multiplier on the learning rate. A subclass defines `value_at`."""

    def value_at(self, step: ArrayLike) -> jax.Array:
        """Returns the multiplier after `step` updates. It must work under `jax.jit`."""
        raise NotImplementedError(f"{type(self).__name__} must define value_at(step).")

    def _require_increasing(self, name: str) -> None:
        if any(a >= b for a, b in itertools.pairwise(getattr(self, name))):
            raise self.invalid(name, "must increase from each item to the next.")

    def _require_length(self, name: str, length: int, reason: str) -> None:
        if (actual := len(getattr(self, name))) != length:
            field = self.param_path(name)
            raise ConfigError(f"{field} has {actual} items, but needs {length}: {reason}.")


def as_float(step: ArrayLike) -> jax.Array:
    return jnp.asarray(step, jnp.float32)
