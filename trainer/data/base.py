"""What every data set offers to the training loop."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Annotated, Any

import jax
import numpy as np

from trainer.config import Configurable, Range
from trainer.core.errors import ConfigError, DataError
from trainer.data import splits, stream
from trainer.data.splits import Batch, Split

EvalFraction = Annotated[float, Range(above=0, below=1)]


@dataclasses.dataclass(frozen=True)
class ExampleSpec:
    """What a model needs to know about the data.

    Attributes:
        arrays: The shapes and dtypes of one example as it leaves the host, with no batch axis.
        num_classes: The number of label classes, or the size of the vocabulary. None when the
            labels are values to regress on.
    """

    arrays: dict[str, jax.ShapeDtypeStruct]
    num_classes: int | None = None


class BaseData(Configurable):
    """A train split and some eval splits. Constructing one reads nothing.

    A subclass needs only `train_split` and `eval_split`.
    """

    def train_split(self) -> Split:
        """Returns the examples to train on."""
        raise ConfigError(f"{self._title()} must define train_split().")

    def eval_split(self) -> Split | None:
        """Returns the examples to evaluate on, or None if there are none."""
        return None

    def eval_splits(self) -> dict[str, Split]:
        """Returns every eval set, by the name that its metrics are logged under."""
        split = self.eval_split()
        return {} if split is None else {"eval": self._not_empty(split, "eval split")}

    def example_spec(self) -> ExampleSpec:
        """Returns the shapes of an example, by default those of the first."""
        first = self.train_batch(0, np.zeros(1, np.int64))
        arrays = {name: jax.ShapeDtypeStruct(a.shape[1:], a.dtype) for name, a in first.items()}
        return ExampleSpec(arrays, self.count_classes())

    def count_classes(self) -> int | None:
        """Returns the number of classes: by default the largest integer label, plus one.

        That takes a pass over all splits, so override it if you know the number.
        """
        return self._largest_label_plus_one

    def train_batch(self, seed: int, positions: np.ndarray) -> Batch:
        """Returns the examples at these positions of the training stream, augmented."""
        positions = np.asarray(positions, np.int64)
        batch = self._train[stream.indices_at(seed, positions, len(self._train))]
        return splits.narrowed(self.augment(batch, stream.keys_for(int(seed), -1, positions)))

    def augment(self, batch: Batch, keys: np.ndarray) -> Batch:
        """Changes a train batch on the host.

        `keys` holds a random uint64 for each example. Take all randomness from it, so that a
        resumed run sees the same examples.
        """
        return batch

    def on_device(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Changes train and eval batches inside the compiled step."""
        return batch

    def epoch_size(self) -> int:
        """Returns the number of examples in one epoch."""
        return len(self._train)

    def fingerprint(self) -> str:
        """Returns a hash of what decides the training stream, wherever the data is stored."""
        return splits.fingerprint(self._train)

    def describe(self, batch: Batch) -> str:
        """Returns a batch as text for people."""
        lines = []
        for row in range(len(next(iter(batch.values())))):
            lines.append(f"example {row}")
            lines += [f"  {name}: {summary(array[row])}" for name, array in batch.items()]
        return "\n".join(lines)

    def read_inputs(self, path: str) -> Split:
        """Returns the `inputs` in a new file, prepared as in training."""
        raise ConfigError(
            f"{self._title()} cannot read {path} for prediction. "
            "That needs read_inputs() and decode_outputs(), which tables, arrays and images have."
        )

    def decode_outputs(self, outputs: np.ndarray) -> dict[str, list[Any]]:
        """Turns a model's outputs into named columns, with one row for each example."""
        raise ConfigError(f"{self._title()} must define decode_outputs() to name predictions.")

    @functools.cached_property
    def _train(self) -> Split:
        return self._not_empty(self.train_split(), "train split")

    @functools.cached_property
    def _largest_label_plus_one(self) -> int | None:
        largest = 0
        for split in (self._train, *self.eval_splits().values()):
            for start in range(0, len(split), 256):
                labels = split[np.arange(start, min(start + 256, len(split)))].get("labels")
                if labels is None or np.asarray(labels).dtype.kind not in "iub":
                    return None
                if np.min(labels) < 0:
                    raise DataError(
                        f"{self._title()} has the label {np.min(labels)}. Number classes from 0, "
                        "or give labels as floats to regress on them."
                    )
                largest = max(largest, int(np.max(labels)))
        return largest + 1

    def _title(self) -> str:
        return f"{self.param_path() or 'data'} ({type(self).__name__})"

    def _not_empty(self, split: Split, what: str) -> Split:
        if not len(split):
            raise DataError(f"The {what} of {self._title()} is empty. It needs an example or more.")
        return split

    def _required(self, name: str, example: str) -> Any:
        """Returns a field that may stay unset until the data is read."""
        if getattr(self, name) is None:
            path = self.param_path(name)
            raise ConfigError(f"{path} is not set. Add {path}={example} to the command.")
        return getattr(self, name)

    def _check_eval_names(self, field: str, names: Iterable[str], *, holds_out: bool) -> None:
        for name in names:
            if name == "train":
                raise ConfigError(
                    f"{self.param_path(field)} names a set 'train', which is what the metrics of "
                    "training are logged under. Choose another name."
                )
            if name == "eval" and holds_out:
                raise ConfigError(
                    f"{self.param_path(field)} names a set 'eval', as the held-out split is called."
                    f" Choose another name, or add {self.param_path('eval_fraction')}=null."
                )

    def _hold_out(self, whole: Split, fraction: float | None) -> tuple[Split, dict[str, Split]]:
        """Returns a train split and the eval splits. Rows are picked at random, as files are
        often sorted, but with no seed, so that every run is evaluated on the same ones."""
        size = len(self._not_empty(whole, "train split"))
        if fraction is None:
            return whole, {}
        cut = train_size(size, fraction)
        if cut == 0:
            raise self.invalid(
                "eval_fraction",
                f"leaves none of the {size} examples to train on. Add data, lower it, or use null.",
            )
        return splits.Subset(whole, 0, cut), {"eval": splits.Subset(whole, cut, size)}


def train_size(size: int, eval_fraction: float) -> int:
    """Returns how many of `size` items are left for training, free of rounding error."""
    return math.floor(size * (1 - Fraction(str(eval_fraction))))


def summary(array: np.ndarray) -> str:
    """Returns a small array's values, or a large one's shape and range."""
    if array.size <= 32:
        return " ".join(np.array2string(array, precision=4, separator=", ").split())
    return f"{array.dtype}{list(array.shape)}, from {array.min():g} to {array.max():g}"


def printable(text: str) -> str:
    """Escapes what a terminal would act on, or not show."""
    return "".join(c if c.isprintable() and c != "\\" else repr(c)[1:-1] for c in text)
