"""`BaseModel`, and the metrics that it returns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainer.checkpoints.sources import Recipe, Source
from trainer.config import Params
from trainer.core.errors import ConfigError
from trainer.data import ExampleSpec
from trainer.layers import BaseLayer
from trainer.models.lora import Lora

Batch = Mapping[str, jax.Array]


class Metric(NamedTuple):
    """Values of shape [batch, ...] and their weights. A scalar counts once for each example."""

    value: Any
    weight: Any = 1.0


class Pretrained(NamedTuple):
    """Where a model's first values are stored, and a recipe for each variable that has one."""

    place: str
    source: Source
    recipes: Mapping[str, Recipe]


class BaseModel(BaseLayer):
    """The root layer. It states metrics per example or token, and the framework averages them.

    Attributes:
        lora: Low-rank adapters, which are trained in place of the model's own variables.
    """

    lora: Params[Lora] | None = None

    def compute_metrics(self, batch: Batch, *, train: bool) -> Mapping[str, Metric]:
        """Returns the metrics by name. `learner.loss_name` picks the one to minimise."""
        raise ConfigError(f"{type(self).__name__} must define compute_metrics(batch, *, train).")

    def predict(self, batch: Batch) -> jax.Array | Mapping[str, jax.Array]:
        """Returns the outputs that `trainer predict` writes, for a batch of `inputs` alone.

        One array is taken as logits, or as values of the labels, and decoded by the data. The
        arrays of a dict are written as they are.
        """
        raise ConfigError(f"{type(self).__name__} must define predict(batch) for trainer predict.")

    @nn.nowrap
    def derive_metrics(self, means: Mapping[str, float]) -> Mapping[str, float]:
        """Returns more metrics, such as perplexity or F1, from the means. It runs on the host."""
        return {}

    @nn.nowrap
    def fit_to_data(self, example: ExampleSpec) -> Params[Any]:
        """Returns the model's Params with what the data decides filled in, or refuses the data."""
        return self.params

    @nn.nowrap
    def _pretrained(self) -> Pretrained | None:
        """Returns the stored arrays that a new run starts from, for a model that names some."""
        return None

    @nn.nowrap
    def tokens_per_example(self, example: ExampleSpec) -> int | None:
        """Returns the number of tokens in an example, if speed should be logged in tokens."""
        return None

    @nn.nowrap
    def check_mesh(self, sizes: Mapping[str, int]) -> None:
        """Refuses a mesh over which the model cannot be split."""


def weighted_sums(
    metrics: Mapping[str, Metric], is_real: jax.Array
) -> dict[str, tuple[jax.Array, jax.Array]]:
    """Returns each metric's weighted sum and total weight, over the examples that `is_real`."""
    if not isinstance(metrics, Mapping):
        raise ConfigError("compute_metrics must return a dict from names to Metric(value, weight).")
    sums = {}
    for name, metric in metrics.items():
        if not isinstance(metric, tuple) or len(metric) != 2:
            raise ConfigError(f"The metric {name!r} must be a Metric(value, weight).")
        value, weight = (jnp.asarray(part, jnp.float32) for part in metric)
        shape = value.shape or weight.shape or is_real.shape
        leading = all(w in (1, v) for w, v in zip(weight.shape, shape, strict=False))
        if shape[0] != len(is_real) or weight.ndim > len(shape) or not leading:
            raise ConfigError(
                f"The metric {name!r} has values of shape {value.shape} and weights of shape "
                f"{weight.shape}. Both must start with the batch ({len(is_real)}), or be scalars."
            )
        weight = _spread(jax.lax.stop_gradient(weight), shape) * _spread(is_real, shape)
        # Selecting, not multiplying, keeps a NaN at a padded place out of the sum.
        sums[name] = jnp.sum(jnp.where(weight != 0, value, 0) * weight), jnp.sum(weight)
    return sums


def _spread(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Broadcasts along the trailing axes, so that a weight per example covers all its tokens."""
    return jnp.broadcast_to(x.reshape(*x.shape, *[1] * (len(shape) - x.ndim)), shape)
