"""Dynamic loss scaling, which keeps float16 gradients in range."""

from typing import Annotated

import jax
import jax.numpy as jnp

from trainer.config import Configurable, PositiveInt, Range

_FLOOR, _CEILING = 1.0, 2.0**48


class LossScale(Configurable):
    """A factor on the loss, which is halved by each step that is not finite.

    It stays between 1 and 2⁴⁸, or `initial_scale` if that is outside them.

    Attributes:
        initial_scale: The first factor.
        dynamic_growth_steps: The number of finite steps in a row that double it.
    """

    initial_scale: Annotated[float, Range(above=0, below=1e38)] = 2.0**15
    dynamic_growth_steps: PositiveInt = 2000

    def init(self) -> dict[str, jax.Array]:
        return {
            "scale": jnp.asarray(self.initial_scale, jnp.float32),
            "good_steps": jnp.zeros((), jnp.int32),
        }

    def update(self, state: dict[str, jax.Array], is_finite: jax.Array) -> dict[str, jax.Array]:
        scale, good_steps = state["scale"], jnp.where(is_finite, state["good_steps"] + 1, 0)
        grows = good_steps >= self.dynamic_growth_steps
        scale = jnp.where(is_finite, jnp.where(grows, scale * 2, scale), scale / 2)
        bounds = min(_FLOOR, self.initial_scale), max(_CEILING, self.initial_scale)
        return {"scale": jnp.clip(scale, *bounds), "good_steps": jnp.where(grows, 0, good_steps)}
