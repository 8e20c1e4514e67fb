"""The variables that stateful optimizers change, and the options that they all take."""

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from trainer.core.errors import ConfigError


class Variable:
    """An array that an optimizer replaces at each step.

    Attributes:
        overwrite_with_gradient: Whether a step sets it to its gradient.
    """

    def __init__(self, value: Any, overwrite_with_gradient: bool = False) -> None:
        self.value = value
        self.overwrite_with_gradient = overwrite_with_gradient

    @property
    def value(self) -> jax.Array:
        """The present value. Python's integers are taken for floats."""
        return self._value

    @value.setter
    def value(self, value: ArrayLike) -> None:
        array = jnp.asarray(value)
        is_typed = hasattr(value, "dtype")
        self._value = jnp.asarray(array, array.dtype if is_typed else jnp.result_type(array, float))

    def __repr__(self) -> str:
        flag = ", overwrite_with_gradient=True" if self.overwrite_with_gradient else ""
        return f"Variable({self.value!r}{flag})"


@dataclasses.dataclass(frozen=True)
class GradientsClipOption:
    """How to clip gradients. At most one of the two norms may be set.

    Attributes:
        clipnorm: The largest norm of each variable's gradient.
        global_clipnorm: The largest norm of all gradients together.
        clipvalue: The largest size of each element.
    """

    clipnorm: float | None = None
    global_clipnorm: float | None = None
    clipvalue: float | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and not (isinstance(limit, numbers.Real) and float(limit) > 0):
                raise ConfigError(f"`{name}` must be above 0, or None for no clip. Got {limit!r}.")
        if self.clipnorm is not None and self.global_clipnorm is not None:
            raise ConfigError("`clipnorm` and `global_clipnorm` exclude each other. Set only one.")


@dataclasses.dataclass(frozen=True)
class EMAOption:
    """Whether and how to keep a moving average of the variables.

    Attributes:
        use_ema: Whether to keep it.
        ema_momentum: The share of the average that each update keeps.
        ema_overwrite_frequency: The number of updates after which the variables become it.
    """

    use_ema: bool = False
    ema_momentum: float = 0.99
    ema_overwrite_frequency: int | None = None

    def __post_init__(self) -> None:
        momentum, every = self.ema_momentum, self.ema_overwrite_frequency
        if not (isinstance(momentum, numbers.Real) and 0 <= float(momentum) <= 1):
            raise ConfigError(f"`ema_momentum` must be in the range [0, 1]. Got {momentum!r}.")
        if every is not None and not (isinstance(every, numbers.Integral) and every > 0):
            raise ConfigError(
                f"`ema_overwrite_frequency` must be an integer above 0, or None. Got {every!r}."
            )
