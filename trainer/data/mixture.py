"""Several data sets in one stream."""

import dataclasses
import functools
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from trainer.config import Params, PositiveFloat
from trainer.core.errors import ConfigError, suggest
from trainer.data import splits
from trainer.data.base import BaseData, ExampleSpec
from trainer.data.splits import Batch, Split
from trainer.data.text import MASKS, Text
from trainer.data.text_codecs import Codec

# The order of the sources repeats after this many examples.
_PERIOD = 100_000


class Mixture(BaseData):
    """Sources that take turns in proportion to their weights, each through epochs of its own.

    A source's set `eval` is logged under the source's name, and another as `<source>_<set>`.

    Attributes:
        sources: The data sets by name. Their examples must have the same shapes and classes.
        weights: Each source's share of the examples, on any scale. Unset, they are equal.
    """

    sources: dict[str, Params[BaseData]] = dataclasses.field(default_factory=dict)
    weights: dict[str, PositiveFloat] | None = None

    def validate(self) -> None:
        self._check_eval_names("sources", self.sources, holds_out=False)
        for name in self.weights or {}:
            if name not in self.sources:
                raise ConfigError(
                    f"{self.param_path('weights')}.{name} is for no source. "
                    + suggest(name, self.sources)
                )
        for name in self.sources:
            if self.weights is not None and name not in self.weights:
                raise self.invalid("weights", f"lacks {name!r}. Give every source a weight.")
        if self.sources:
            _ = self._parts, self._counts

    @property
    def codec(self) -> Codec:
        """The codec that sources of text share."""
        self.example_spec()
        # Other sources have none, and neither has their mixture: that is an AttributeError.
        first: Any = self._first
        return first.codec

    def example_spec(self) -> ExampleSpec:
        return self._spec

    def count_classes(self) -> int | None:
        return self._spec.num_classes

    def train_split(self) -> Split:
        return _Epoch(self)

    def eval_splits(self) -> dict[str, Split]:
        found: dict[str, Split] = {}
        for source, part in self._parts.items():
            for name, split in part.eval_splits().items():
                name = source if name == "eval" else f"{source}_{name}"
                if name in found:
                    raise ConfigError(f"{self._title()} has two eval sets {name!r}. Rename one.")
                found[name] = _Completed(split, self._spec)
        return found

    def train_batch(self, seed: int, positions: np.ndarray) -> Batch:
        periods, offsets = np.divmod(np.asarray(positions, np.int64), _PERIOD)
        owners, turns = (array[offsets] for array in self._schedule)
        arrays = self._spec.arrays
        batch = {name: np.empty((len(owners), *a.shape), a.dtype) for name, a in arrays.items()}
        for index, (name, part) in enumerate(self._parts.items()):
            if (rows := np.flatnonzero(owners == index)).size:
                own_seed = int(splits.digest(int(seed), name)[:15], 16)
                examples = part.train_batch(
                    own_seed, periods[rows] * self._counts[name] + turns[rows]
                )
                for key, array in _completed(examples, self._spec).items():
                    batch[key][rows] = array
        return batch

    def on_device(self, batch: dict[str, Any]) -> dict[str, Any]:
        return self._first.on_device(batch)

    def epoch_size(self) -> int:
        return sum(part.epoch_size() for part in self._parts.values())

    def fingerprint(self) -> str:
        parts = {name: part.fingerprint() for name, part in self._parts.items()}
        return splits.digest(parts, self._counts)

    def describe(self, batch: Batch) -> str:
        return (
            self._first.describe(batch)
            if isinstance(self._first, Text)
            else super().describe(batch)
        )

    @functools.cached_property
    def _parts(self) -> dict[str, BaseData]:
        if not self.sources:
            path = self.param_path("sources")
            raise ConfigError(f"{path} is empty. Add one, as in {path}.books=Text.")
        return {name: self.sources[name].Instantiate() for name in sorted(self.sources)}

    @property
    def _first(self) -> BaseData:
        return next(iter(self._parts.values()))

    @functools.cached_property
    def _counts(self) -> dict[str, int]:
        """How many examples of each period every source gives."""
        weights = self.weights or dict.fromkeys(self._parts, 1.0)
        if not np.isfinite(list(weights.values())).all():
            raise self.invalid("weights", "must be finite.")
        edges = np.cumsum([Fraction(0), *(Fraction(str(weights[name])) for name in self._parts)])
        counts = np.diff([round(edge / edges[-1] * _PERIOD) for edge in edges]).tolist()
        if 0 in counts:
            raise self.invalid("weights", f"has a share that is below one in {_PERIOD:,}.")
        return dict(zip(self._parts, counts, strict=True))

    @functools.cached_property
    def _schedule(self) -> tuple[np.ndarray, np.ndarray]:
        """For each place in a period: its source, and how many turns that source has had."""
        counts = np.array(list(self._counts.values()))
        owners = np.repeat(np.arange(len(counts)), counts)
        turns = np.concatenate([np.arange(count) for count in counts])
        order = np.argsort((turns + 0.5) / counts[owners], kind="stable")
        return owners[order], turns[order]

    @functools.cached_property
    def _spec(self) -> ExampleSpec:
        specs = {name: part.example_spec() for name, part in self._parts.items()}
        # A plain file has no masks, and gets trivial ones where it meets packed documents.
        packed = any(spec.arrays.keys() >= MASKS.keys() for spec in specs.values())
        for name, spec in specs.items():
            if packed and isinstance(self._parts[name], Text):
                shape = spec.arrays["inputs"].shape
                masks = {key: jax.ShapeDtypeStruct(shape, dtype) for key, dtype in MASKS.items()}
                specs[name] = dataclasses.replace(spec, arrays=spec.arrays | masks)
        traits = {name: _traits(part, specs[name]) for name, part in self._parts.items()}
        first, *others = traits
        for name in others:
            for trait, value in traits[name].items():
                if value != traits[first][trait]:
                    raise ConfigError(
                        f"{self.param_path('sources')}: {first} and {name} differ in their {trait} "
                        f"({str(traits[first][trait])[:200]} and {str(value)[:200]}), but one "
                        "model must take both."
                    )
        return specs[first]


def _traits(part: BaseData, spec: ExampleSpec) -> dict[str, Any]:
    """Returns what must be equal in sources that are mixed."""
    while isinstance(part, Mixture):
        part = part._first
    names = list(getattr(part, "classes", None) or range(spec.num_classes or 0))
    return {
        "examples": sorted(f"{name} {a.dtype}{list(a.shape)}" for name, a in spec.arrays.items()),
        "number of classes": spec.num_classes,
        "class names": None if names == list(range(len(names))) else names,
        "tokenizer": part.codec.identity if isinstance(part, Text) else None,
        "on_device": type(part).on_device.__qualname__,
    }


def _completed(batch: Batch, spec: ExampleSpec) -> Batch:
    if batch.keys() == spec.arrays.keys():
        return batch
    ones = np.ones_like(batch["inputs"])
    positions = np.cumsum(ones, axis=1, dtype=np.int32) - 1
    return batch | {"weights": ones.astype(np.float32), "segment_ids": ones, "positions": positions}


@dataclasses.dataclass(frozen=True)
class _Completed:
    split: Split
    spec: ExampleSpec

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, indices: np.ndarray, /) -> Batch:
        return _completed(self.split[indices], self.spec)


@dataclasses.dataclass(frozen=True)
class _Epoch:
    """The first epoch of a mixture's stream, as a split."""

    mixture: Mixture

    def __len__(self) -> int:
        return self.mixture.epoch_size()

    def __getitem__(self, indices: np.ndarray, /) -> Batch:
        return self.mixture.train_batch(0, indices)
