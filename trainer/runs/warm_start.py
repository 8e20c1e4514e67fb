"""`InitFrom`: which stored arrays a new run starts from."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from trainer.checkpoints.sources import Recipe
from trainer.config import Configurable, FilePath, NonNegativeInt, Regex
from trainer.core import paths
from trainer.core.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Rename:
    """Renames stored variables, as `re.sub` does.

    Attributes:
        regex: The part of a stored path to replace.
        to: What replaces it, with `\\1` for the first group.
    """

    regex: Regex
    to: str


class InitFrom(Configurable):
    """A warm start. It applies only while the run has no checkpoint of its own.

    Attributes:
        path: A workdir, or a safetensors file.
        step: Which of the workdir's checkpoints; by default the newest.
        rename: Rules that turn the stored paths into this model's, applied in order.
        take: If given, loads only this model's variables that match one of these regexes.
        leave: Leaves this model's variables that match one of these regexes fresh.
        ema: Whether to load the source's weight average in place of its variables.
        fork: Whether to take the step, the optimizer's state and the data position too.
    """

    path: FilePath
    step: NonNegativeInt | None = None
    rename: Sequence[Rename] = ()
    take: Sequence[Regex] = ()
    leave: Sequence[Regex] = ()
    ema: bool = False
    fork: bool = False

    def validate(self) -> None:
        for name in ("take", "leave", "ema") if self.fork else ():
            if getattr(self, name):
                raise self.invalid(name, "cannot go with fork, which takes the whole state.")

    def renamed(self, stored: Sequence[str]) -> dict[str, str]:
        """Returns the new path of each stored variable."""
        new = {path: path for path in stored}
        for index, rule in enumerate(self.rename):
            name = f"{self.param_path('rename')}[{index}]"
            paths.matching(rule.regex, new.values(), f"{name}.regex")
            try:
                new = {old: re.sub(rule.regex, rule.to, path) for old, path in new.items()}
            except (re.error, IndexError) as error:
                raise ConfigError(f"{name}.to='{rule.to}' is not a replacement: {error}.") from None
        sources: dict[str, str] = {}
        for old, path in new.items():
            if sources.setdefault(path, old) != old:
                raise self.invalid("rename", f"turns both {sources[path]} and {old} into {path}.")
        return new

    def selected(self, model_paths: Sequence[str]) -> list[str]:
        """Returns the model's variables that `take` and `leave` allow to be loaded."""

        taken = paths.matching_any(self.take, model_paths, self.param_path("take"))
        left = paths.matching_any(self.leave, model_paths, self.param_path("leave"))
        return [
            path for path in model_paths if (path in taken or not self.take) and path not in left
        ]


def find_recipe(name: str, shape: tuple[int, ...], shapes: Mapping[str, Any]) -> Recipe | None:
    """Finds a stored array by name, as it is or with its layers stacked or unstacked.

    `layers/w` of shape [n, ...] stands for `layers[0]/w` to `layers[n-1]/w`.
    """
    if name in shapes:
        return Recipe((name,))
    for match in re.finditer(r"\[(\d+)\]", name):
        stack, index = name[: match.start()] + name[match.end() :], int(match[1])
        if stack in shapes and index < math.prod(shapes[stack].shape[:1] or [0]):
            return Recipe((stack,), lambda stacked: stacked[index])  # noqa: B023
    for pieces in _unstacked_names(name, shape):
        if all(piece in shapes for piece in pieces):
            return Recipe(pieces, lambda *arrays: jnp.stack(arrays))
    return None


def _unstacked_names(name: str, shape: tuple[int, ...]) -> Iterator[tuple[str, ...]]:
    for slash in re.finditer("/", name) if shape else ():
        head, tail = name[: slash.start()], name[slash.start() :]
        yield tuple(f"{head}[{index}]{tail}" for index in range(shape[0]))
