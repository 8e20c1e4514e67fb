"""A learner and its state behind Keras's methods. All the arithmetic is the learner's."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from trainer.config import Params
from trainer.core.errors import ConfigError
from trainer.core.train_state import TrainState
from trainer.core.weight_params import OVERWRITE_WITH_GRADIENT, weight_params
from trainer.learners import Learner
from trainer.stateful.options import Variable

Values = list[jax.Array]


class Optimizer:
    """The methods that all stateful optimizers share."""

    _built: "_Built | None" = None

    def learner_params(self) -> Params[Learner]:
        """Returns the same settings as an experiment's `learner`."""
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        """Returns the settings as data that JSON can hold, for `from_config`."""
        raise NotImplementedError

    @property
    def _rule(self) -> Any:
        """The optimizer that has the `learning_rate` and `jit_compile` in force."""
        return self

    def build(self, variables: Iterable[Variable]) -> None:
        """Creates the state for the variables to train. With the same ones again, it keeps it."""
        variables = list(variables)
        if not variables or not all(isinstance(variable, Variable) for variable in variables):
            raise ConfigError("build takes a list of variables. Wrap each array in Variable().")
        if len(set(variables)) < len(variables):
            raise ConfigError("build got one variable twice. Add up its gradients instead.")
        if self._built is None:
            self._built = _Built(self.learner_params().Instantiate(), variables)
        elif self._built.trained != variables:
            raise ConfigError("This optimizer was built for other variables. Make a new one.")

    @property
    def variables(self) -> list[Variable]:
        """The optimizer's own state: counters, slots, averages. It is empty until `build`."""
        return list(self._built.own) if self._built else []

    @property
    def ema_variables(self) -> list[Variable]:
        """The average of each variable given to `build`; for an overwritten one, itself."""
        built = self._require_built()
        if "ema" not in built.state.extra:
            raise ConfigError("There is no average. Pass ema_option=EMAOption(use_ema=True).")
        return [a or v for a, v in zip(built.state.extra["ema"], built.trained, strict=True)]

    @property
    def skipped_steps(self) -> int:
        """The number of steps that changed nothing because a gradient was not finite."""
        return int(self._built.state.extra["skipped_steps"].value) if self._built else 0

    def apply(self, grads: Sequence[Any]) -> None:
        """Takes one step, given a gradient for each variable in the order of `build`."""
        built = self._require_built()
        values, own_values = self.stateless_apply(built.own, grads, built.trained)
        if any(isinstance(value, jax.core.Tracer) for value in values):
            raise ConfigError("Under jax.jit, variables cannot change. Use stateless_apply.")
        for variable, value in zip(built.trained + built.own, values + own_values, strict=True):
            variable.value = value

    def apply_gradients(self, pairs: Iterable[tuple[Any, Variable]]) -> None:
        """Takes one step, given (gradient, variable) pairs. The first call builds."""
        pairs = list(pairs)
        if self._built is None:
            self.build(variable for _, variable in pairs)
        trained = self._require_built().trained
        grads = {id(variable): grad for grad, variable in pairs}
        if len(pairs) != len(trained) or grads.keys() != set(map(id, trained)):
            raise ConfigError(
                f"apply_gradients needs one pair for each of the {len(trained)} variables that "
                "this optimizer was built for, and for no others."
            )
        self.apply([grads[id(variable)] for variable in trained])

    def stateless_apply(
        self, optimizer_values: Sequence[Any], grads: Sequence[Any], values: Sequence[Any]
    ) -> tuple[Values, Values]:
        """Returns the next (values, optimizer_values) and changes nothing, so it works in `jit`.

        Args:
            optimizer_values: The values of `self.variables`.
            grads: A gradient for each variable given to `build`.
            values: The values of those variables.
        """
        built = self._require_built()
        if built.rate != self._rule.learning_rate:
            built.use(self.learner_params().Instantiate(), self._rule.learning_rate)
        step = built.step if self._rule.jit_compile is False else built.compiled_step
        return step(
            _arrays(optimizer_values, len(built.own), "optimizer_values"),
            _arrays(grads, len(built.trained), "grads"),
            _arrays(values, len(built.trained), "values"),
        )

    def _require_built(self) -> "_Built":
        if self._built is None:
            raise ConfigError("This optimizer has no state yet. Call build(variables) first.")
        return self._built


class _Built:
    """A learner, bound to its variables.

    Attributes:
        trained: The user's variables.
        state: The rest of the train state, with a `Variable` for each array.
        own: The leaves of `state`.
        rate: The `learning_rate` for which the step was made.
    """

    rate: Any = None

    def __init__(self, learner: Learner, trained: list[Variable]) -> None:
        self.trained = trained
        self._specs = [
            weight_params(
                variable.value.shape,
                dtype=variable.value.dtype,
                collections=[OVERWRITE_WITH_GRADIENT] if variable.overwrite_with_gradient else [],
            )
            for variable in trained
        ]
        state = learner.init_state([variable.value for variable in trained], self._specs)
        self.state: TrainState = jax.tree.map(Variable, state.replace(mdl_vars=None))
        self.own, self._structure = jax.tree.flatten(self.state)

    def use(self, learner: Learner, rate: Any) -> None:
        """Makes the step, anew whenever the user has set another rate."""

        def step(own_values: Values, grads: Values, values: Values) -> tuple[Values, Values]:
            state = jax.tree.unflatten(self._structure, own_values).replace(mdl_vars=values)
            state = learner.step(state, grads, self._specs)
            return state.mdl_vars, jax.tree.leaves(state.replace(mdl_vars=None))

        self.rate, self.step, self.compiled_step = rate, step, jax.jit(step)


def _arrays(items: Iterable[Any], length: int, name: str) -> Values:
    items = list(items)
    if len(items) != length:
        raise ConfigError(f"{name} has {len(items)} items, but this optimizer needs {length}.")
    for index, item in enumerate(items):
        if item is None:
            raise ConfigError(f"{name}[{index}] is None. Leave its variable out of build().")
    return [item.value if isinstance(item, Variable) else jnp.asarray(item) for item in items]
