"""A learner that gives some variables to other optimizers."""

import dataclasses
import functools

from trainer.config import Params, Regex
from trainer.core import paths
from trainer.core.errors import ConfigError, some
from trainer.learners.learner import Learner, _Checked
from trainer.learners.routing import MAIN, Flat, Routing
from trainer.optimizers import BaseOptimizer
from trainer.optimizers.base import NORM_CLIPS


class MultiOptimizerLearner(Learner):
    """Trains the variables that a regex matches with its optimizer, and the rest with the main one.

    Attributes:
        auxiliary_optimizers: The other optimizers, each with its own rate and schedule.
        auxiliary_regex: For each of them, a regex that is searched for in variable paths.
        apply_separate_scaling: Whether each optimizer clips its own gradients by norm. Otherwise
            the main optimizer's clip covers all variables.
    """

    auxiliary_optimizers: list[Params[BaseOptimizer]] = dataclasses.field(default_factory=list)
    auxiliary_regex: list[Regex] = dataclasses.field(default_factory=list)
    apply_separate_scaling: bool = False

    _is_multi = True

    def validate(self) -> None:
        super().validate()
        if len(self.auxiliary_regex) != len(self.auxiliary_optimizers):
            raise self.invalid(
                "auxiliary_regex",
                f"needs one regex for each of {self.param_path('auxiliary_optimizers')}, "
                f"which has {len(self.auxiliary_optimizers)}.",
            )
        for optimizer in self._auxiliary_optimizers:
            for name in NORM_CLIPS:
                if getattr(optimizer, name) is not None and not self.apply_separate_scaling:
                    raise optimizer.invalid(
                        name,
                        "has no effect, since the main optimizer's clip covers all variables. "
                        f"Set {self.param_path('apply_separate_scaling')}=true.",
                    )

    @functools.cached_property
    def _auxiliary_optimizers(self) -> list[BaseOptimizer]:
        return [params.Instantiate() for params in self.auxiliary_optimizers]

    @functools.cached_property
    def _optimizers(self) -> dict[str, BaseOptimizer]:
        others = {f"auxiliary_optimizers[{i}]": o for i, o in enumerate(self._auxiliary_optimizers)}
        return {MAIN: self.optimizer.Instantiate(), **others}

    def _owners(self, trained: list[str], every_path: list[str]) -> dict[str, str]:
        owners = dict.fromkeys(trained, MAIN)
        claims: dict[str, str] = {}
        for index, pattern in enumerate(self.auxiliary_regex):
            field = self.param_path(f"auxiliary_regex[{index}]")
            setting, found = f"{field}='{pattern}'", paths.matching(pattern, every_path, field)
            if not any(path in owners for path in found):
                raise ConfigError(
                    f"{setting} matches only variables that are not trained ({some(found)}), so "
                    "its optimizer would never run. Remove both, or unfreeze the variables."
                )
            for path in filter(owners.__contains__, found):
                if path in claims:
                    raise ConfigError(
                        f"{claims[path]} and {setting} both match {path}, which can have only one "
                        "optimizer. Narrow one of them."
                    )
                claims[path], owners[path] = setting, f"auxiliary_optimizers[{index}]"
        return owners

    def _clip(self, routing: Routing, checked: _Checked) -> Flat:
        if not self.apply_separate_scaling:
            return super()._clip(routing, checked)
        clipped: Flat = {}
        for optimizer in self._optimizers.values():
            own = [path for path, owner in routing.trained.items() if owner is optimizer]
            grads, squares = (
                {p: flat[p] for p in own} for flat in (checked.grads, checked.squares)
            )
            clipped |= optimizer.clip_by_norm(grads, squares)
        return clipped
