"""Arrays that were saved with `numpy.savez`."""

import dataclasses

import numpy as np

from trainer.config import FilePath, PositiveInt
from trainer.core.console import say
from trainer.core.errors import DataError, some
from trainer.data import array_files, labelled, reading, splits
from trainer.data.base import EvalFraction
from trainer.data.images import BaseImages
from trainer.data.labelled import Loaded, Task
from trainer.data.splits import Arrays, Split

_MAX_CLASSES = 2**20


class Npz(BaseImages):
    """An array of inputs and one of labels in a .npz file. They are used as they are.

    Attributes:
        path: The file.
        inputs_key: The name of the array of inputs.
        labels_key: The name of the array of labels.
        task: Unset, integer labels are classes, and floating-point labels are for regression.
        num_classes: Unset, it is the largest label in `path`, plus one.
        eval_fraction: The share of the examples that is held out, at random, as the set `eval`.
        eval_paths: More eval sets by name, each a .npz file with arrays of the same names.
        eval_keys: More eval sets by name, each the names of its inputs and labels in `path`.
    """

    path: FilePath | None = None
    inputs_key: str = "inputs"
    labels_key: str = "labels"
    task: Task | None = None
    num_classes: PositiveInt | None = None
    eval_fraction: EvalFraction | None = 0.1
    eval_paths: dict[str, FilePath] = dataclasses.field(default_factory=dict)
    eval_keys: dict[str, tuple[str, str]] = dataclasses.field(default_factory=dict)

    def validate(self) -> None:
        for field in ("eval_paths", "eval_keys"):
            self._check_eval_names(field, getattr(self, field), holds_out=bool(self.eval_fraction))
        if both := sorted(self.eval_paths.keys() & self.eval_keys.keys()):
            raise self.invalid("eval_keys", f"names {both[0]!r}, as eval_paths does. Rename one.")
        if self.num_classes is not None and self.task == "regression":
            raise self.invalid("num_classes", "has no effect on regression. Set it to null.")

    def fingerprint(self) -> str:
        rows = np.arange(len(self._train))
        chunks = (self._train[rows[start : start + 1024]] for start in rows[::1024])
        return splits.digest([splits.digest(chunk) for chunk in chunks])

    def read_inputs(self, path: str) -> Split:
        return self._read_inputs(path, self.inputs_key)

    def _load(self) -> Loaded:
        path, keys = self._required("path", "FILE.npz"), (self.inputs_key, self.labels_key)
        inputs, labels = self._read("path", path, keys)
        count = self.num_classes
        if count is None and self.task != "regression" and (self.task or labels.dtype.kind != "f"):
            count = min(max(int(labels.max()), 0) + 1, _MAX_CLASSES)
        labels = self._as_labels(labels, count, path)
        train, evals = self._hold_out(Arrays(inputs=inputs, labels=labels), self.eval_fraction)
        others = {name: (f"eval_paths.{name}", p, keys) for name, p in self.eval_paths.items()}
        others |= {name: ("path", path, pair) for name, pair in self.eval_keys.items()}
        for name, (field, file, pair) in others.items():
            x, y = self._read(field, file, pair)
            y = self._as_labels(y, count, file)
            evals[name] = Arrays(
                inputs=labelled.conformed(x, inputs, f"{pair[0]!r} in {file}"),
                labels=labelled.conformed(y, labels, f"{pair[1]!r} in {file}"),
            )
        used = set(keys).union(*self.eval_keys.values())
        if unused := sorted(set(array_files.array_names(path)) - used):
            say(f"{path} also holds {some(unused)}, which this run does not read.")
            if len(unused) > 1:
                param = self.param_path("eval_keys")
                say(f"To evaluate on a pair of arrays, add {param}.test=INPUTS,LABELS.")
        return Loaded(train, evals, None if count is None else range(count))

    def _read(self, field: str, path: str, keys: tuple[str, str]) -> tuple[np.ndarray, np.ndarray]:
        file = reading.existing_file(path, self.param_path(field))
        if reading.suffix_of(file) == ".npy":
            raise DataError(f"{file} holds one array. Save inputs and labels with numpy.savez.")
        hint = (
            f"Name the arrays in {self.param_path('inputs_key')} and labels_key. "
            "With no labels, name the inputs in both."
        )
        inputs, labels = (array_files.read_numpy(file, key, hint) for key in keys)
        if len(inputs) != len(labels):
            raise DataError(
                f"{file} has {len(inputs)} rows in {keys[0]!r} and {len(labels)} in {keys[1]!r}, "
                "but there must be one label for each input."
            )
        return inputs, labels[:, 0] if labels.shape[1:] == (1,) else labels

    def _as_labels(self, labels: np.ndarray, count: int | None, file: str) -> np.ndarray:
        if count is None:
            return labels.astype(np.float32)
        fix = "Number them from 0" if labels.min() < 0 else f"Set {self.param_path('num_classes')}"
        fix += f", or use {self.param_path('task')}=regression."
        labelled.check_classes(labels, count, file, fix)
        return labels.astype(np.int32)
