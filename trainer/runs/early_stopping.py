"""Ends a run whose evaluations have stopped improving."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from trainer.config import Configurable, NonNegativeFloat, PositiveInt


class EarlyStopping(Configurable):
    """Finishes the run after some evaluations in a row bring no new best.

    Attributes:
        metric: The eval metric, as `name`, or `set/name` for a named set.
        mode: Whether its `min` or its `max` is best. Usual names need none.
        patience: How many evaluations in a row may fail to improve.
        min_delta: By how much an evaluation must beat the best to count as better.
    """

    metric: str = "loss"
    mode: Literal["min", "max"] | None = None
    patience: PositiveInt = 3
    min_delta: NonNegativeFloat = 0.0

    def is_due(self, steps: Sequence[int], costs: Mapping[int, float]) -> bool:
        """Takes the evaluated steps in order, and the cost of those where it is finite."""
        best, waited = math.inf, 0
        for step in steps:
            cost = costs.get(step, math.inf)
            best, waited = (cost, 0) if cost < best - self.min_delta else (best, waited + 1)
        return waited >= self.patience
