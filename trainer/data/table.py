"""Tables, with one column to predict from the others."""

import dataclasses
import functools
import math
import re
import shlex
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from trainer.config import FilePath, PositiveInt
from trainer.core.console import say
from trainer.core.errors import DataError, some
from trainer.data import base, reading, sheets, splits
from trainer.data.base import EvalFraction
from trainer.data.labelled import BaseLabelled, Loaded, Task
from trainer.data.splits import Arrays, Batch, Split

MAX_CATEGORIES = 1000
_ID_NAME = r"(?i:(^|[\W_])id$)|[a-z]I[dD]$"


@dataclasses.dataclass(frozen=True)
class _Column:
    """How a column is encoded: as one of its `categories`, or else as (x - mean) / scale."""

    name: str
    holds_numbers: bool
    categories: list[Any] | None = None
    mean: float = 0.0
    scale: float = 1.0

    def encode(self, values: Any, sheet: sheets.Sheet) -> np.ndarray:
        if self.categories is None:
            return ((values - self.mean) / self.scale).astype(np.float32)
        index = {category: place for place, category in enumerate(self.categories)}
        codes = np.array([index.get(value, -1) for value in values], np.int32)
        if (unknown := np.flatnonzero(codes < 0)).size:
            raise sheet.error(
                unknown[0],
                self.name,
                f"is {sheet.cells(self.name)[unknown[0]][:40]!r}, which the training file never "
                f"has. It has {some(map(repr, self.categories), 8)}.",
            )
        return codes


@dataclasses.dataclass(frozen=True)
class _Fitted:
    features: list[_Column]
    target: _Column
    arrays: Arrays


class Table(BaseLabelled):
    """A CSV or TSV file with a header.

    Numbers are standardized with the mean and deviation of the train split, and so is the target
    of a regression. Columns of text become one-hot vectors.

    Attributes:
        path: The file, gzipped or not.
        target: The column to predict.
        task: Unset, a target of text is for classification and one with fractions is for
            regression. Whole numbers could be either, so they need this field.
        features: The columns to predict from. Unset, they are all the others, sorted by name.
        exclude: Columns to leave out, such as ids and dates, in place of listing `features`.
        categorical: Columns that hold categories, although some of their cells look like numbers.
        eval_fraction: The share of the rows that is held out, at random, as the set `eval`.
        eval_paths: More eval sets by name, each a file with the same columns.
        header_line: The line with the names of the columns. Unset, it is searched for.
        decimal: The decimal point. Unset, each file's numbers must show which it is.
        encoding: The encoding of the files. Unset, UTF-8, UTF-16 and Windows-1252 are told apart.
    """

    path: FilePath | None = None
    target: str | None = None
    task: Task | None = None
    features: list[str] | None = None
    exclude: list[str] = dataclasses.field(default_factory=list)
    categorical: list[str] = dataclasses.field(default_factory=list)
    eval_fraction: EvalFraction | None = 0.1
    eval_paths: dict[str, FilePath] = dataclasses.field(default_factory=dict)
    header_line: PositiveInt | None = None
    decimal: Literal[".", ","] | None = None
    encoding: reading.Encoding | None = None

    def validate(self) -> None:
        self.refuse_unless(self.features is None, "features=null", "exclude")
        self._check_eval_names("eval_paths", self.eval_paths, holds_out=bool(self.eval_fraction))

    def fingerprint(self) -> str:
        # Standardized values alone would hide a change of units or of class names.
        columns = [*self._fitted.features, self._fitted.target]
        meanings = [(c.categories, f"{c.mean:.6g}", f"{c.scale:.6g}") for c in columns]
        return splits.digest(self._train[np.arange(len(self._train))], meanings)

    def read_inputs(self, path: str) -> Split:
        sheet = self._sheet(path, "FILE", [column.name for column in self._fitted.features])
        return _encode(sheet, self._fitted.features, None)

    def decode_outputs(self, outputs: np.ndarray) -> dict[str, list[Any]]:
        target = self._fitted.target
        if target.categories is None:
            outputs = np.asarray(outputs, np.float64) * target.scale + target.mean
        return super().decode_outputs(outputs)

    def describe(self, batch: Batch) -> str:
        lines = ["Numbers are standardized, with their own values in brackets."]
        for row, (inputs, label) in enumerate(zip(batch["inputs"], batch["labels"], strict=True)):
            cells, start = [], 0
            for column in self._fitted.features:
                stop = start + len(column.categories or [None])
                value = inputs[start:stop].argmax() if column.categories else inputs[start]
                cells.append(_describe(column, value))
                start = stop
            lines += [f"example {row}", f"  labels: {_describe(self._fitted.target, label)}"]
            lines.append(f"  inputs: {', '.join(cells)}")
        return "\n".join(lines)

    def _load(self) -> Loaded:
        fitted = self._fitted
        train, evals = self._hold_out(fitted.arrays, self.eval_fraction)
        for name, path in self.eval_paths.items():
            sheet = self._sheet(path, self.param_path(f"eval_paths.{name}"), [fitted.target.name])
            evals[name] = _encode(sheet, fitted.features, fitted.target)
        return Loaded(train, evals, fitted.target.categories)

    def _sheet(self, path: str, param: str, wanted: Sequence[str]) -> sheets.Sheet:
        dialect = sheets.Dialect(self.encoding, self.header_line, self.decimal, self.param_path)
        return sheets.Sheet(reading.existing_file(path, param), wanted, dialect)

    @functools.cached_property
    def _fitted(self) -> _Fitted:
        path, target = self._required("path", "FILE.csv"), self._required("target", "COLUMN")
        sheet = self._sheet(path, self.param_path("path"), [target])
        target = sheet.find(target)
        features = self._feature_names(sheet, target)
        names = [*features, target]
        categorical = set(map(sheet.find, self.categorical))
        if idle := sorted(categorical.difference(names)):
            raise self.invalid("categorical", f"names {idle[0]!r}, which is not a feature.")
        numbers = sheet.numbers([n for n in names if n not in categorical and sheet.has_numbers(n)])
        everything = np.arange(len(sheet.lines))
        train, _ = self._hold_out(Arrays(rows=everything), self.eval_fraction)
        rows = train[everything[: len(train)]]["rows"]

        def fit(name: str, has_categories: bool) -> _Column:
            if has_categories:
                values = (
                    numbers[name].astype(int).tolist() if name in numbers else sheet.cells(name)
                )
                return _Column(name, name in numbers, categories=sorted(set(values)))
            values = numbers[name][rows]
            is_constant = values.min() == values.max()
            scale = 1.0 if is_constant else float(values.std())
            return _Column(name, True, mean=float(values.mean()), scale=scale)

        columns = [fit(name, name not in numbers) for name in features]
        for column in columns:
            count, fix = len(column.categories or ()), self._how_to_leave_out(column.name)
            if count > MAX_CATEGORIES:
                raise DataError(
                    f"{path}: column {column.name!r} has over {MAX_CATEGORIES} different texts, "
                    f"too many for categories. {fix}"
                )
            if count > max(len(everything) // 2, 20):
                say(
                    f"{path}: column {column.name!r} has {count} different texts in "
                    f"{len(everything)} rows, as an id would, and each becomes an input. {fix}"
                )
            has_id_name = column.name in numbers and re.search(_ID_NAME, column.name)
            if has_id_name and len(np.unique(numbers[column.name])) == len(everything):
                say(f"{path}: column {column.name!r} looks like an id, and is an input. {fix}")
        label = fit(target, self._is_classification(sheet, target, numbers.get(target)))
        if len(label.categories or ()) == 1:
            raise DataError(
                f"{path}: column {target!r} has one class, so there is nothing to learn."
            )
        return _Fitted(columns, label, _encode(sheet, columns, label, numbers))

    def _how_to_leave_out(self, name: str) -> str:
        if self.features is not None:
            return f"To leave it out, remove it from {self.param_path('features')}."
        names = ",".join(f'"{column}"' for column in [*self.exclude, name])
        override = shlex.quote(f"{self.param_path('exclude')}=[{names}]")
        return f"To leave it out, add {override}."

    def _feature_names(self, sheet: sheets.Sheet, target: str) -> list[str]:
        if self.features is None:
            left_out = set(map(sheet.find, self.exclude))
            if target in left_out:
                raise self.invalid("exclude", "must not name the target.")
            names = [name for name in sheet.data_columns() if name not in {target, *left_out}]
            names.sort(key=str.casefold)
        else:
            names = list(map(sheet.find, self.features))
            if target in names or len(set(names)) < len(names):
                raise self.invalid("features", "must name each column once, and not the target.")
        if not names:
            raise DataError(
                f"{sheet.path} needs a column to predict {target!r} from, and has none."
            )
        return names

    def _is_classification(
        self, sheet: sheets.Sheet, target: str, numbers: np.ndarray | None
    ) -> bool:
        task = self.param_path("task")
        if numbers is None:
            if self.task == "regression":
                problem = f"is text, such as {sheet.cells(target)[0][:40]!r}"
                raise sheet.error(0, target, f"{problem}. Use {task}=classification.")
            return True
        odd = np.flatnonzero((numbers != np.floor(numbers)) | (np.abs(numbers) > 2**53))
        if odd.size and self.task == "classification":
            raise sheet.error(
                odd[0],
                target,
                f"is {numbers[odd[0]]:g}, which is no class number. Use {task}=regression, "
                f"or list the column in {self.param_path('categorical')}.",
            )
        if not odd.size and self.task is None:
            raise DataError(
                f"{sheet.path}: column {target!r} holds whole numbers, which could be classes or "
                f"amounts. Add {task}=classification or {task}=regression."
            )
        return self.task == "classification"


def _encode(
    sheet: sheets.Sheet,
    features: list[_Column],
    target: _Column | None,
    numbers: dict[str, np.ndarray] | None = None,
) -> Arrays:
    columns = [*features, *filter(None, [target])]
    numbers = numbers or sheet.numbers([column.name for column in columns if column.holds_numbers])

    def encode(column: _Column) -> np.ndarray:
        values = numbers[column.name] if column.holds_numbers else sheet.cells(column.name)
        return column.encode(values, sheet)

    parts = [
        np.eye(len(c.categories), dtype=np.float32)[encode(c)] if c.categories else encode(c)
        for c in features
    ]
    return Arrays(inputs=np.column_stack(parts), **({"labels": encode(target)} if target else {}))


def _describe(column: _Column, value: Any) -> str:
    if column.categories:
        return base.printable(f"{column.name}={column.categories[int(value)]}")
    # float32 keeps about six digits of the standardized value, and the rest would be noise.
    own = round(float(value) * column.scale + column.mean, 5 - round(math.log10(column.scale)))
    return base.printable(f"{column.name}={value:.4g} [{own:.12g}]")
