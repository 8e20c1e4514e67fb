"""Any object with a length and an example at each index."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from trainer.config import Params, PositiveInt
from trainer.core.errors import ConfigError, DataError
from trainer.data.base import BaseData, EvalFraction
from trainer.data.records import Records
from trainer.data.splits import Split


class Source(BaseData):
    """A random-access source of your own, such as a list, a Grain source or a PyTorch data set.

    `source[i]` gives a dict of arrays or a pair (inputs, labels), and the same one every time.

    Attributes:
        source: The class or function that makes the source, with its arguments.
        num_classes: Unset, a pass over all the examples finds the largest integer label.
        eval_fraction: The share of the examples that is held out, at random, as the set `eval`.
        eval_sources: More eval sets by name.
        workers: How many of Grain's threads read examples. The source must then be thread-safe.
    """

    source: Params[Any] | None = None
    num_classes: PositiveInt | None = None
    eval_fraction: EvalFraction | None = 0.1
    eval_sources: dict[str, Params[Any]] = dataclasses.field(default_factory=dict)
    workers: PositiveInt | None = None

    def validate(self) -> None:
        holds_out = self.eval_fraction is not None
        self._check_eval_names("eval_sources", self.eval_sources, holds_out=holds_out)

    def train_split(self) -> Split:
        return self._splits[0]

    def eval_split(self) -> Split | None:
        return self._splits[1].get("eval")

    def eval_splits(self) -> dict[str, Split]:
        return dict(self._splits[1])

    def count_classes(self) -> int | None:
        return self.num_classes or super().count_classes()

    @functools.cached_property
    def _splits(self) -> tuple[Split, dict[str, Split]]:
        whole = self._open("source", self._required("source", "file.py:Class"))
        train, evals = self._hold_out(whole, self.eval_fraction)
        for name, params in self.eval_sources.items():
            split = self._open(f"eval_sources.{name}", params)
            evals[name] = self._not_empty(split, f"eval set {name!r}")
        return train, evals

    def _open(self, field: str, params: Params[Any]) -> Split:
        source, path = params.Instantiate(), self.param_path(field)
        if not hasattr(source, "__len__") or not hasattr(source, "__getitem__"):
            raise ConfigError(
                f"{path} gave a {type(source).__name__}, but a source needs __len__ and "
                "__getitem__, so that a run can resume at any example."
            )

        def read(index: int) -> Mapping[str, Any]:
            example = source[index]
            if isinstance(example, tuple | list) and len(example) == 2:
                example = dict(zip(("inputs", "labels"), example, strict=True))
            if not isinstance(example, Mapping) or not example:
                raise DataError(
                    f"{path}, example {index} is {repr(example)[:60]}, but must be a dict of "
                    "arrays or a pair (inputs, labels)."
                )
            if self.num_classes and np.max(example.get("labels", 0)) >= self.num_classes:
                raise DataError(
                    f"{path}, example {index} has the label {np.max(example['labels'])}. "
                    f"Raise {self.param_path('num_classes')} from {self.num_classes}."
                )
            return example

        return Records(read, len(source), self.workers, path)
