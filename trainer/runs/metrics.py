"""Means from per-step sums, and the ranking of evaluations by one metric."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from trainer.checkpoints.retention import Checkpointing
from trainer.config import Configurable
from trainer.core.errors import suggest
from trainer.writers.jsonl import Row

Sums = dict[str, list[float]]

_LOWER_IS_BETTER = r"loss|perplexity|error|\b(r?mse|mae|nll|wer)\b"
_HIGHER_IS_BETTER = r"accuracy|precision|recall|\b(acc|f1|auc|r2|bleu)\b"


def add(totals: Sums, sums: Mapping[str, Sequence[float]]) -> None:
    """Adds one step, in float64 and in order, so that no grouping of steps changes a total."""
    for name, (value, weight) in sums.items():
        total = totals.setdefault(name, [0.0, 0.0])
        total[0] += value
        total[1] += weight


def means(totals: Sums, model: Any) -> dict[str, float]:
    """Returns the weighted means, `loss` first, and what the model derives from them."""
    names = sorted(totals, key=lambda name: name != "loss")
    found = {n: totals[n][0] / totals[n][1] if totals[n][1] else math.nan for n in names}
    try:
        derived = model.derive_metrics(found)
    except ZeroDivisionError:  # Early in a run, say, no positive is predicted and F1 is 0/0.
        derived = {}
    return {**found, **{name: float(value) for name, value in derived.items()}}


def full_name(split: str, metric: str) -> str:
    """Returns how params refer to a metric of an eval set."""
    return metric if split == "eval" else f"{split}/{metric}"


def better_mode(metric: str) -> str | None:
    """Returns `min` or `max` for the usual names of metrics, and None for any other."""
    words = metric.rpartition("/")[2].replace("_", " ").lower()
    if re.search(_LOWER_IS_BETTER, words):
        return "min"
    return "max" if re.search(_HIGHER_IS_BETTER, words) else None


@dataclasses.dataclass(frozen=True)
class Objective:
    """An eval metric, and whether its `min` or `max` is best."""

    metric: str
    mode: str

    @classmethod
    def checked(
        cls, owner: Configurable, metric_field: str, mode_field: str, known: Sequence[str] | None
    ) -> Self:
        """Reads an objective from two params, and refuses a metric that is never measured."""
        metric = getattr(owner, metric_field).removeprefix("eval/")
        if known is not None and metric not in known:
            raise owner.invalid(metric_field, f"is not an eval metric. {suggest(metric, known)}")
        mode = getattr(owner, mode_field) or better_mode(metric)
        if mode is None:
            fix = owner.param_path(mode_field)
            raise owner.invalid(metric_field, f"could be best low or high. Add {fix}=min or max.")
        return cls(metric, mode)

    @classmethod
    def of_best(cls, policy: Checkpointing, known: Sequence[str] | None = None) -> Self | None:
        """Returns what `keep_best` ranks by, if it is on."""
        return cls.checked(policy, "best_metric", "best_mode", known) if policy.keep_best else None

    def costs(self, rows: Iterable[Row]) -> dict[int, float]:
        """Returns the metric at each step where it is finite, signed so that low is good."""
        return {
            row["step"]: value if self.mode == "min" else -value
            for row in rows
            if row["split"] != "train"
            for name, value in row.items()
            if full_name(row["split"], name) == self.metric
            and value is not None
            and math.isfinite(value)
        }
