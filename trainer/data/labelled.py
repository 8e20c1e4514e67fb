"""What data sets of inputs and labels share: classes, predictions and checks."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from trainer.core.errors import ConfigError, DataError
from trainer.data import base
from trainer.data.base import BaseData
from trainer.data.splits import Batch, Split

Task = Literal["classification", "regression"]


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A data set once it has been opened. `classes` holds their names, or None for regression."""

    train: Split
    evals: dict[str, Split]
    classes: Sequence[Any] | None


class BaseLabelled(BaseData, abc.ABC):
    """Inputs, each with a class or with values to regress on."""

    @abc.abstractmethod
    def _load(self) -> Loaded:
        """Opens the data. It is called once."""

    @functools.cached_property
    def _loaded(self) -> Loaded:
        loaded = self._load()
        self._not_empty(loaded.train, "train split")
        for name, split in loaded.evals.items():
            self._not_empty(split, f"eval set {name!r}")
        return loaded

    @property
    def classes(self) -> Sequence[Any] | None:
        """The name of each class, or None for regression."""
        return self._loaded.classes

    def train_split(self) -> Split:
        return self._loaded.train

    def eval_split(self) -> Split | None:
        return self._loaded.evals.get("eval")

    def eval_splits(self) -> dict[str, Split]:
        return dict(self._loaded.evals)

    def count_classes(self) -> int | None:
        return None if self.classes is None else len(self.classes)

    def decode_outputs(self, outputs: np.ndarray) -> dict[str, list[Any]]:
        outputs = np.asarray(outputs, np.float64)
        if self.classes is None:
            return as_columns("prediction", outputs)
        if outputs.shape[1:] != (len(self.classes),):
            raise ConfigError(
                f"{self._title()} has {len(self.classes)} classes and needs a logit for each, "
                f"but the model's output for one example has shape {list(outputs.shape[1:])}. "
                "For other outputs, have the model's predict return a dict of arrays."
            )
        odds = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        return {
            "prediction": [self.classes[best] for best in outputs.argmax(axis=1)],
            "probability": (1 / odds.sum(axis=1)).tolist(),
        }

    def describe(self, batch: Batch) -> str:
        lines = []
        for row, (inputs, label) in enumerate(zip(batch["inputs"], batch["labels"], strict=True)):
            text = base.summary(label)
            if self.classes is not None and not label.ndim and self.classes[label] != label:
                text += f" ({base.printable(str(self.classes[label]))})"
            lines += [f"example {row}", f"  labels: {text}", *self._describe_inputs(inputs)]
        return "\n".join(lines)

    def _describe_inputs(self, inputs: np.ndarray) -> list[str]:
        return [f"  inputs: {base.summary(inputs)}"]


def as_columns(name: str, values: np.ndarray) -> dict[str, list[Any]]:
    """Returns the column `name`, or with several values for each example, `name_0` and so on."""
    columns = values.reshape(len(values), -1).T.tolist()
    if len(columns) == 1:
        return {name: columns[0]}
    return {f"{name}_{index}": column for index, column in enumerate(columns)}


def conformed(rows: np.ndarray, known: np.ndarray, source: str) -> np.ndarray:
    """Returns `rows` in the shape and dtype of the `known` ones, if that keeps their meaning."""
    shape = known.shape[1:]
    fits = rows.ndim and rows.shape[1:] in (shape, shape[:-1] if shape[-1:] == (1,) else shape)
    # Only uint8 is scaled on the device, so it cannot stand for another type, nor another for it.
    alike = (rows.dtype == np.uint8) == (known.dtype == np.uint8)
    if not (fits and alike and (known.dtype.kind == "f" or np.can_cast(rows.dtype, known.dtype))):
        raise DataError(
            f"{source} holds examples of {rows.dtype}{list(rows.shape[1:])}, "
            f"but those for training are {known.dtype}{list(shape)}. Save them alike."
        )
    return rows.reshape(len(rows), *shape).astype(known.dtype, copy=False)


def check_classes(labels: np.ndarray, count: int, source: str, fix: str) -> None:
    """Refuses labels that are not among the `count` classes."""
    wrong = np.argwhere((labels < 0) | (labels >= count) | (labels != np.floor(labels)))
    if len(wrong):
        raise DataError(
            f"{source}, example {wrong[0][0]}: the label {labels[tuple(wrong[0])]} is not a class "
            f"from 0 to {count - 1}. {fix}"
        )
