"""Classifiers and regressors around any network: ours, or a user's plain Linen or NNX module."""

import math
from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainer.config import Params, PositiveFloat, PositiveInt, Range, template
from trainer.config.params import class_of, stored
from trainer.config.schema import REQUIRED, fields_of
from trainer.core.errors import ConfigError
from trainer.data import ExampleSpec
from trainer.layers import Mlp, call_network
from trainer.losses import robust_loss
from trainer.models.base import BaseModel, Batch, Metric

_IF_ONE_HOT = "If they are one-hot, store their argmax instead"


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns −log softmax(logits)[label] in float32, and keeps split logits split."""
    logits = logits.astype(jnp.float32)
    is_label = labels[..., None].astype(jnp.int32) == jnp.arange(logits.shape[-1])
    return jax.nn.logsumexp(logits, -1) - jnp.sum(jnp.where(is_label, logits, 0), -1)


class BaseNetworkModel(BaseModel):
    """A network from `inputs` to outputs, and a loss against `labels`.

    Attributes:
        network: A layer, or a plain Linen or NNX module. The data supplies its fields
            `input_shape`, `num_outputs` and `num_classes`, and a language model's `vocab_size`,
            if they are left unset.
    """

    network: Params[Any] = template(Mlp)

    def create_layer_variables(self) -> None:
        self.create_child("network", self.network)

    def __call__(self, inputs: jax.Array, *, train: bool, **keywords: Any) -> jax.Array:
        outputs = call_network(self.children.network, inputs, train=train, **keywords)
        if not isinstance(outputs, jax.Array):
            raise ConfigError(
                f"{class_of(self.network).__name__} must return one array, but returned a "
                f"{type(outputs).__name__}. For other results, subclass models.BaseModel."
            )
        return outputs

    def predict(self, batch: Batch) -> jax.Array:
        return self(batch["inputs"], train=False)

    @nn.nowrap
    def _fit_network(self, example: ExampleSpec, num_outputs: int) -> Params[Any]:
        known = dict.fromkeys(self._output_size_fields(), num_outputs)
        params = self.params.Copy()
        for name, value in {**known, "input_shape": example.arrays["inputs"].shape}.items():
            declared = name in fields_of(class_of(params.network))
            if declared and stored(params.network, name) in (None, REQUIRED):
                setattr(params.network, name, value)
        return params

    @nn.nowrap
    def _output_size_fields(self) -> list[str]:
        return ["num_outputs", "num_classes"]

    @nn.nowrap
    def _wrong_outputs(self, outputs: jax.Array, wanted: str) -> ConfigError:
        network = f"{self.param_path('network')} ({class_of(self.network).__name__})"
        return ConfigError(f"{network} returns the shape {list(outputs.shape)}, but {wanted}.")


def require_labels(model: BaseModel, example: ExampleSpec, *, classes: bool) -> None:
    """Refuses data that lacks `inputs` and `labels`, or whose labels are of the other kind."""
    name = type(model).__name__
    if not {"inputs", "labels"} <= set(example.arrays):
        found = ", ".join(example.arrays)
        raise ConfigError(f"{name} needs `inputs` and `labels`, but the data gives {found}.")
    if classes and example.num_classes is None:
        fix = "Try model=Regressor."
        if example.arrays["labels"].ndim:
            fix += f" {_IF_ONE_HOT}."
        raise ConfigError(f"{name} needs classes, but the labels are numbers. {fix}")
    if not classes and example.num_classes is not None:
        raise ConfigError(
            f"{name} needs numbers, but the labels are classes. Try model=Classifier."
        )


class Classifier(BaseNetworkModel):
    """Cross-entropy on a network's logits. It reports `loss` and `accuracy`.

    Attributes:
        num_classes: The number of classes; by default the data's.
        label_smoothing: The share of the target that is spread evenly over the classes.
    """

    num_classes: PositiveInt | None = None
    label_smoothing: Annotated[float, Range(at_least=0, below=1)] = 0.0

    @nn.nowrap
    def fit_to_data(self, example: ExampleSpec) -> Params[Any]:
        require_labels(self, example, classes=True)
        found = example.num_classes or 0
        if (self.num_classes or found) < found:
            raise self.invalid("num_classes", f"is too few: the data has {found}.")
        count = self.num_classes or found
        return self._fit_network(example, count).Set(num_classes=count)

    def compute_metrics(self, batch: Batch, *, train: bool) -> dict[str, Metric]:
        logits, labels = self._logits(batch, train=train), batch["labels"]
        if logits.shape[:-1] != labels.shape or logits.shape[-1] < (self.num_classes or 0):
            wanted = [*labels.shape, self.num_classes]
            need = f"the labels need logits of the shape {wanted}"
            if logits.ndim == labels.ndim > 1:
                need += f". {_IF_ONE_HOT}"
            raise self._wrong_outputs(logits, need)
        loss = cross_entropy(logits, labels)
        if self.label_smoothing:
            uniform = -jnp.mean(jax.nn.log_softmax(logits.astype(jnp.float32)), -1)
            loss += self.label_smoothing * (uniform - loss)
        weights = batch.get("weights", 1.0)
        # The argmax of NaNs is 0, which would pass for a guess.
        correct = jnp.where(jnp.isnan(loss), jnp.nan, jnp.argmax(logits, -1) == labels)
        return {"loss": Metric(loss, weights), "accuracy": Metric(correct, weights)}

    def _logits(self, batch: Batch, *, train: bool) -> jax.Array:
        return self(batch["inputs"], train=train)


class Regressor(BaseNetworkModel):
    """The robust loss (arXiv:1701.03077) on a network's errors. It also reports `mse` and `mae`.

    Attributes:
        alpha: The loss's shape: 2 is half the squared error, 1 a smooth absolute error and 0 the
            Cauchy loss. The lower it is, the less outliers count.
        scale: The size of error at which the loss stops being quadratic.
    """

    alpha: float = 2.0
    scale: PositiveFloat = 1.0

    @nn.nowrap
    def fit_to_data(self, example: ExampleSpec) -> Params[Any]:
        require_labels(self, example, classes=False)
        return self._fit_network(example, math.prod(example.arrays["labels"].shape))

    def compute_metrics(self, batch: Batch, *, train: bool) -> dict[str, Metric]:
        outputs, labels = self(batch["inputs"], train=train), batch["labels"]
        if outputs.size != labels.size or len(outputs) != len(labels):
            raise self._wrong_outputs(outputs, f"the labels have the shape {list(labels.shape)}")
        error = outputs.reshape(labels.shape).astype(jnp.float32) - labels
        weights = batch.get("weights", 1.0)
        return {
            "loss": Metric(robust_loss(error, self.alpha, self.scale), weights),
            "mse": Metric(error * error, weights),
            "mae": Metric(jnp.abs(error), weights),
        }
