"""What data sets of inputs and labels share: predictions, and the handling of images."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from trainer.config import PositiveInt
from trainer.core.errors import ConfigError, DataError
from trainer.data import array_files, base, stream
from trainer.data.base import BaseData
from trainer.data.splits import Arrays, Batch, Split

Task = Literal["classification", "regression"]
MAX_CLASSES = 2**20

_SHADES = np.array(list(" .:-=+*#%@"))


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
            columns = outputs.reshape(len(outputs), -1).T.tolist()
            if len(columns) == 1:
                return {"prediction": columns[0]}
            return {f"prediction_{index}": column for index, column in enumerate(columns)}
        if outputs.shape[1:] != (len(self.classes),):
            raise ConfigError(
                f"{self._title()} has {len(self.classes)} classes and needs a logit for each, "
                f"but the model's output for one example has shape {list(outputs.shape[1:])}."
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


class BaseImages(BaseLabelled):
    """Inputs that may be images. Those of uint8 become float32 in [0, 1] on the device.

    Attributes:
        flip: Whether to mirror half of the training images from left to right.
        crop_padding: Pads each training image with this many zeros on every side, then crops it
            to its old size at a random place.
    """

    flip: bool = False
    crop_padding: PositiveInt | None = None

    def augment(self, batch: Batch, keys: np.ndarray) -> Batch:
        if not self.flip and self.crop_padding is None:
            return batch
        images = batch["inputs"]
        if images.ndim not in (3, 4):
            raise self.invalid(
                "flip" if self.flip else "crop_padding",
                f"needs images, as [height, width] or [height, width, channels], but an input "
                f"has shape {list(images.shape[1:])}. Turn it off.",
            )
        if margin := self.crop_padding:
            padding = [(0, 0), (margin, margin), (margin, margin), (0, 0)][: images.ndim]
            crops = np.lib.stride_tricks.sliding_window_view(
                np.pad(images, padding), (1, *images.shape[1:])
            )
            top, left = (stream.integers(keys, draw, 2 * margin + 1) for draw in (0, 1))
            images = crops[np.arange(len(images)), top, left].reshape(images.shape)
        if self.flip:
            mirrored, images = stream.integers(keys, 2, 2) == 1, images.copy()
            images[mirrored] = images[mirrored, :, ::-1]
        return batch | {"inputs": images}

    def on_device(self, batch: dict[str, Any]) -> dict[str, Any]:
        if batch["inputs"].dtype != np.uint8:
            return batch
        return {**batch, "inputs": batch["inputs"].astype(np.float32) / 255}

    def read_inputs(self, path: str) -> Split:
        return self._read_inputs(path, "inputs")

    def _read_inputs(self, path: str, key: str) -> Split:
        known = self._train[np.zeros(1, np.int64)]["inputs"]
        inputs = array_files.read_inputs(path, key, known.shape[1:])
        return Arrays(inputs=conformed(inputs, known, path))

    def _describe_inputs(self, inputs: np.ndarray) -> list[str]:
        lines = super()._describe_inputs(inputs)
        if inputs.dtype != np.uint8 or inputs.ndim not in (2, 3):
            return lines
        stride = -(-inputs.shape[1] // 64)
        # A character is about twice as tall as it is wide.
        grey = np.atleast_3d(inputs)[:: 2 * stride, ::stride].mean(axis=2)
        return lines + ["  |" + "".join(row) + "|" for row in _SHADES[(grey / 25.6).astype(int)]]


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
