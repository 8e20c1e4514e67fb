"""Marks for `Annotated` field types, which narrow or normalise a value that has the right type."""

import contextlib
import contextvars
import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from trainer.core.errors import ConfigError

_base_folder: contextvars.ContextVar[Path] = contextvars.ContextVar("base_folder", default=Path())


@contextlib.contextmanager
def relative_to(folder: Path) -> Iterator[None]:
    """Makes relative paths that are set in this context start at `folder`."""
    token = _base_folder.set(folder)
    try:
        yield
    finally:
        _base_folder.reset(token)


def absolute(path: str) -> str:
    """Returns `path` from the root, starting at the folder of the config file being read."""
    return os.path.abspath(_base_folder.get() / os.path.expanduser(path))


class Mark:
    """The base of all marks."""

    def apply(self, value: Any, path: str) -> Any:
        """Returns the value to store, or raises a `ConfigError` that names `path`."""
        return value


@dataclasses.dataclass(frozen=True)
class Range(Mark):
    """Bounds on a number: `Annotated[float, Range(at_least=0, below=1)]`."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    def __str__(self) -> str:
        bounds = {k: v for k, v in dataclasses.asdict(self).items() if v is not None}
        return " and ".join(f"{word.replace('_', ' ')} {bound}" for word, bound in bounds.items())

    def apply(self, value: Any, path: str) -> Any:
        if (
            (self.at_least is not None and value < self.at_least)
            or (self.above is not None and value <= self.above)
            or (self.at_most is not None and value > self.at_most)
            or (self.below is not None and value >= self.below)
        ):
            raise ConfigError(f"{path} must be {self}, but got {value!r}.")
        return value


class Fixed(Mark):
    """Marks a field that gives saved arrays their meaning, so that a resume refuses a change."""


class IsRegex(Mark):
    """Marks text that must compile as a regex."""

    def apply(self, value: Any, path: str) -> Any:
        try:
            re.compile(value)
        except re.error as error:
            raise ConfigError(f"{path}='{value}' is not a valid regex: {error}.") from None
        return value


@dataclasses.dataclass(frozen=True)
class IsPath(Mark):
    """Marks a local path, which is stored absolute.

    Attributes:
        or_name: Whether text that names no existing file is a name, to be kept as it is.
    """

    or_name: bool = False

    def apply(self, value: Any, path: str) -> Any:
        if not value or "://" in value:
            raise ConfigError(f"{path} must be a local path, but got {value!r}.")
        return value if self.or_name and not os.path.exists(absolute(value)) else absolute(value)


PositiveInt = Annotated[int, Range(above=0)]
NonNegativeInt = Annotated[int, Range(at_least=0)]
PositiveFloat = Annotated[float, Range(above=0)]
NonNegativeFloat = Annotated[float, Range(at_least=0)]
Fraction = Annotated[float, Range(at_least=0, at_most=1)]
Regex = Annotated[str, IsRegex()]
FilePath = Annotated[str, IsPath()]
