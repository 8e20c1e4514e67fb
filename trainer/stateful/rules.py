"""Keras's optimizers, as translations of their arguments into a learner's Params."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import numpy as np

from trainer import optimizers
from trainer.config import Params, dumping, overrides, syntax
from trainer.config.params import freeze
from trainer.core.errors import ConfigError, suggest
from trainer.learners import Ema, Learner, LossScale
from trainer.schedules import BaseSchedule, Constant
from trainer.stateful.base import Optimizer
from trainer.stateful.options import EMAOption, GradientsClipOption

Rate = float | Params[BaseSchedule]
_OPTIONS = {"gradients_clip_option": GradientsClipOption, "ema_option": EMAOption}


@dataclasses.dataclass(eq=False)
class _Rule(Optimizer):
    """The arguments that every rule takes. Only `learning_rate` can be changed later.

    Attributes:
        learning_rate: A number, or the Params of a schedule whose values are the rates.
        weight_decay: Decoupled weight decay.
        gradients_clip_option: How to clip gradients.
        ema_option: Whether to keep an average of the variables.
        jit_compile: Whether to compile each step; by default it is.
    """

    learning_rate: Rate = 0.001
    _: dataclasses.KW_ONLY
    weight_decay: float | None = None
    gradients_clip_option: GradientsClipOption | None = None
    ema_option: EMAOption | None = None
    jit_compile: bool | None = None

    _is_made: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name, option in _OPTIONS.items():
            if not isinstance(getattr(self, name), option | None):
                raise ConfigError(f"`{name}` must be a {option.__name__}, or None.")
        self.learner_params().Instantiate()
        vars(self)["_is_made"] = True

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Params):
            value = freeze(value)
        elif isinstance(value, np.generic | np.ndarray | jax.Array):
            value = value.tolist()
        if self._is_made and not name.startswith("_"):
            if name != "learning_rate":
                raise AttributeError(f"Only learning_rate can be set on an optimizer, not {name}.")
            dataclasses.replace(self, learning_rate=value)  # Refuses a bad one.
        super().__setattr__(name, value)

    def learner_params(self) -> Params[Learner]:
        clips = self.gradients_clip_option or GradientsClipOption()
        optimizer = self._optimizer_params().Set(
            decoupled_weight_decay=self.weight_decay,
            clip_gradient_single_norm_to_value=clips.clipnorm,
            clip_gradient_norm_to_value=clips.global_clipnorm,
            clip_gradient_value=clips.clipvalue,
        )
        if isinstance(self.learning_rate, Params):
            optimizer.Set(learning_rate=1.0, lr_schedule=self.learning_rate)
        else:
            optimizer.Set(learning_rate=self.learning_rate)
        learner = Learner.Params().Set(optimizer=optimizer)
        if (ema := self.ema_option) and ema.use_ema:
            every = ema.ema_overwrite_frequency
            learner.ema = Ema.Params().Set(decay=ema.ema_momentum, overwrite_every=every)
        return learner

    def get_config(self) -> dict[str, Any]:
        config = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if getattr(self, field.name) is not None or field.default is not None
        }
        for name, option in _OPTIONS.items():
            fields = vars(getattr(self, name) or option())
            config[name] = {key: np.asarray(value).item() for key, value in fields.items()}
        if isinstance(self.learning_rate, Params):
            config["learning_rate"] = dumping.to_plain(self.learning_rate)
        return config

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Makes an optimizer from the result of `get_config`."""
        fields = _checked(cls, config)
        for name, option in _OPTIONS.items():
            if isinstance(fields.get(name), Mapping):
                fields[name] = option(**_checked(option, fields[name]))
        if isinstance(fields.get("learning_rate"), dict):
            block = syntax.read_yaml(dumping.to_yaml(fields["learning_rate"]), "learning_rate")
            fields["learning_rate"] = overrides.apply(
                Constant.Params(), block.settings, BaseSchedule
            )
        return cls(**fields)

    def _optimizer_params(self) -> Params[Any]:
        raise NotImplementedError


@dataclasses.dataclass(eq=False)
class SGD(_Rule):
    """Keras's `SGD`, whose momentum sums the rate times the gradient."""

    learning_rate: Rate = 0.01
    momentum: float = 0.0
    nesterov: bool = False

    def _optimizer_params(self) -> Params[Any]:
        momentum = self.momentum if self.momentum or self.nesterov else None
        return Params(
            optimizers.Sgd, momentum=momentum, nesterov=self.nesterov, rate_in_momentum=True
        )


@dataclasses.dataclass(eq=False)
class Adam(_Rule):
    """Keras's `Adam`, which corrects the step size instead of the moments."""

    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7
    amsgrad: bool = False

    def _optimizer_params(self) -> Params[Any]:
        return optimizers.Adam.Params().Set(
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            amsgrad=self.amsgrad,
            bias_correction="step_size",
        )


@dataclasses.dataclass(eq=False)
class AdamW(_Rule):
    """Keras's `AdamW`: its `Adam`, with `weight_decay` on."""

    weight_decay: float | None = 0.004
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7
    amsgrad: bool = False

    def _optimizer_params(self) -> Params[Any]:
        return Adam(0, self.beta_1, self.beta_2, self.epsilon, self.amsgrad)._optimizer_params()


@dataclasses.dataclass(eq=False)
class Adagrad(_Rule):
    """Keras's `Adagrad`."""

    initial_accumulator_value: float = 0.1
    epsilon: float = 1e-7

    def _optimizer_params(self) -> Params[Any]:
        first = self.initial_accumulator_value
        return Params(optimizers.Adagrad, initial_accumulator_value=first, epsilon=self.epsilon)


@dataclasses.dataclass(eq=False)
class Adadelta(_Rule):
    """Keras's `Adadelta`."""

    rho: float = 0.95
    epsilon: float = 1e-7

    def _optimizer_params(self) -> Params[Any]:
        return Params(optimizers.Adadelta, rho=self.rho, epsilon=self.epsilon)


@dataclasses.dataclass(eq=False)
class RMSprop(_Rule):
    """Keras's `RMSprop`."""

    rho: float = 0.9
    momentum: float = 0.0
    epsilon: float = 1e-7
    centered: bool = False

    def _optimizer_params(self) -> Params[Any]:
        return optimizers.RMSProp.Params().Set(
            rho=self.rho,
            momentum=self.momentum or None,
            epsilon=self.epsilon,
            centered=self.centered,
        )


@dataclasses.dataclass(eq=False)
class Ftrl(_Rule):
    """Keras's `Ftrl`."""

    learning_rate_power: float = -0.5
    initial_accumulator_value: float = 0.1
    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0
    l2_shrinkage_regularization_strength: float = 0.0
    beta: float = 0.0

    def _optimizer_params(self) -> Params[Any]:
        return optimizers.Ftrl.Params().Set(
            learning_rate_power=self.learning_rate_power,
            initial_accumulator_value=self.initial_accumulator_value,
            l1=self.l1_regularization_strength,
            l2=self.l2_regularization_strength,
            l2_shrinkage=self.l2_shrinkage_regularization_strength,
            beta=self.beta,
        )


_RULES = {cls.__name__: cls for cls in (SGD, Adam, AdamW, Adagrad, Adadelta, RMSprop, Ftrl)}


class LossScaleOptimizer(Optimizer):
    """Runs another optimizer on the gradients of a scaled loss, and adapts the scale.

    Every other setting belongs to the inner optimizer. The state is this one's.
    """

    def __init__(
        self,
        inner_optimizer: Optimizer,
        initial_scale: float = 2.0**15,
        dynamic_growth_steps: int = 2000,
        **others: Any,
    ) -> None:
        if others:
            raise ConfigError(
                f"LossScaleOptimizer does not support `{'`, `'.join(others)}`. It takes only "
                "inner_optimizer, initial_scale and dynamic_growth_steps: give other settings to "
                "the inner optimizer."
            )
        if not isinstance(inner_optimizer, _Rule):
            raise ConfigError(f"`inner_optimizer` must be one of {', '.join(_RULES)}.")
        self._inner = inner_optimizer
        self._scaling = LossScale.Params().Instantiate(
            initial_scale=initial_scale, dynamic_growth_steps=dynamic_growth_steps
        )

    @property
    def inner_optimizer(self) -> Optimizer:
        return self._inner

    @property
    def loss_scale(self) -> jax.Array | float:
        """The factor by which to multiply the loss for the next step."""
        if self._built is None:
            return self._scaling.initial_scale
        return self._built.state.extra["loss_scale"]["scale"].value

    def learner_params(self) -> Params[Learner]:
        return self._inner.learner_params().Set(loss_scale=self._scaling.params)

    def get_config(self) -> dict[str, Any]:
        return {
            "inner_optimizer": {"type": type(self._inner).__name__, **self._inner.get_config()},
            "initial_scale": self._scaling.initial_scale,
            "dynamic_growth_steps": self._scaling.dynamic_growth_steps,
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Makes an optimizer from the result of `get_config`."""
        inner = dict(config.get("inner_optimizer", {}))
        if (name := inner.pop("type", "")) not in _RULES:
            raise ConfigError(f"inner_optimizer has the type {name!r}. {suggest(name, _RULES)}")
        return cls(**{**config, "inner_optimizer": _RULES[name].from_config(inner)})

    @property
    def _rule(self) -> Optimizer:
        return self._inner

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise AttributeError(
                f"{name} cannot be set. The rate is inner_optimizer.learning_rate."
            )
        super().__setattr__(name, value)


def _checked(cls: Any, config: Mapping[str, Any]) -> dict[str, Any]:
    known = [field.name for field in dataclasses.fields(cls)]
    for key in config:
        if key not in known:
            raise ConfigError(
                f"`{key}` is not an argument of {cls.__name__}. {suggest(key, known)}"
            )
    return dict(config)
