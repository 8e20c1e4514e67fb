"""The base of every class that is built from Params."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, dataclass_transform

from trainer.config import params as params_lib
from trainer.config.schema import fields_of
from trainer.core.errors import ConfigError


def template(cls: Callable[..., Any], /, **fields: Any) -> Any:
    """Declares the default of a field that holds Params: `rule: Params[Base] = template(Adam)`."""
    return dataclasses.field(default_factory=lambda: params_lib.Params(cls, **fields))


class HasParams:
    """What `Configurable` shares with layers, which Flax turns into dataclasses itself."""

    @classmethod
    def Params(cls) -> params_lib.Params[Self]:
        """Returns the class's default Params."""
        return params_lib.Params(cls)

    @property
    def params(self) -> params_lib.Params[Self]:
        """The frozen Params of this instance."""
        if "_params" not in vars(self):
            values = {name: getattr(self, name) for name in fields_of(type(self))}
            vars(self)["_params"] = params_lib.freeze(params_lib.Params(type(self), **values))
        return vars(self)["_params"]

    def validate(self) -> None:
        """Override this to refuse values that don't fit each other. It runs on construction."""

    def param_path(self, name: str = "") -> str:
        """Returns the full path of a field, such as `learner.optimizer.beta1`."""
        return params_lib.path_of(self.params, name)

    def invalid(self, name: str, problem: str) -> ConfigError:
        """Returns the error `<full path>=<value> <problem>`, for the caller to raise."""
        value = getattr(self, name)
        shown = "null" if value is None else list(value) if isinstance(value, tuple) else value
        return ConfigError(f"{self.param_path(name)}={shown} {problem}")

    def refuse_unless(self, in_use: bool, needs: str, *names: str) -> None:
        """Unless `in_use`, refuses any of these fields that is set, as it would be ignored."""
        for name in () if in_use else names:
            default = fields_of(type(self))[name].default_value()
            if getattr(self, name) != (tuple(default) if isinstance(default, list) else default):
                raise self.invalid(name, f"would be ignored without {needs}.")


@dataclass_transform(kw_only_default=True)
class Configurable(HasParams):
    """Makes each subclass a dataclass whose annotated attributes are its frozen params.

    Document them under `Attributes:` in the docstring. Keep derived values in
    `functools.cached_property`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        dataclasses.dataclass(cls, kw_only=True, eq=False)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) and name in fields_of(type(self)):
            raise AttributeError(f"{self.param_path(name)} is frozen. Build another instance.")
        vars(self)[name] = value

    def __post_init__(self) -> None:
        # An instance that was constructed directly gets the same checked, frozen values.
        vars(self).update(self.params.__arguments__)
        self.validate()
