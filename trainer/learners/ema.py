"""The moving average of the trained variables."""

import jax
import jax.numpy as jnp

from trainer.config import Configurable, Fraction, PositiveInt


class Ema(Configurable):
    """A float32 average that starts at the initial variables and takes in each update.

    Attributes:
        decay: The share of the average that each update keeps.
        overwrite_every: The number of updates after which the variables become their average.
    """

    decay: Fraction = 0.999
    overwrite_every: PositiveInt | None = None

    def init(self, variable: jax.Array) -> jax.Array:
        """Returns the first average: a copy, so that both can be donated."""
        return jnp.array(variable, jnp.float32)

    def update(
        self, variable: jax.Array, average: jax.Array, updates: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the variable and its average, after the update number `updates` (from 1)."""
        # In this form the average of a variable that stands still is exact.
        average = average + (1 - self.decay) * (variable.astype(jnp.float32) - average)
        if self.overwrite_every is not None:
            is_due = updates % self.overwrite_every == 0
            variable = jnp.where(is_due, average.astype(variable.dtype), variable)
        return variable, average
