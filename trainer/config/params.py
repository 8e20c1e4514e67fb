"""`Params`: a Fiddle config that checks every value, and knows its place in the tree."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, Self, TypeVar

import fiddle as fdl
from fiddle import history

from trainer.config.field_types import Str
from trainer.config.refs import Keys, Ref
from trainer.config.schema import REQUIRED, Field, fields_of
from trainer.core.errors import ConfigError, suggest

T = TypeVar("T")

# Fiddle records the line that set each value: the caller's, not ours.
history.add_exclude_location(os.path.join("trainer", "config", "params.py"))


class UnknownParam(ConfigError, AttributeError):
    """A name that the class does not declare."""


class Params(fdl.Config[T]):
    """The settings of one class: `Params(cls, **fields)`, or `Cls.Params()` for ours.

    Fields are attributes. A value is checked and copied when it is set. A `Ref` is evaluated
    against the root of the tree whenever it is read.
    """

    def __init__(self, cls: Callable[..., T], /, **fields: Any) -> None:
        super().__init__(cls)
        with history.suspend_tracking():
            for name, field in fields_of(cls).items():
                if field.factory is not None:
                    self._store(name, field.factory())
        self.Set(**fields)

    def Set(self, /, **fields: Any) -> Self:
        """Sets fields, and returns these same Params."""
        for name, value in fields.items():
            setattr(self, name, value)
        return self

    def Copy(self) -> "Params[T]":
        """Returns a mutable, deep copy. Until it is assigned elsewhere it keeps this one's path."""
        return _rebuild(Params, self, self.__arguments__)

    def Instantiate(self, /, **fields: Any) -> T:
        """Builds the class, with `fields` set first. Fields that hold Params stay unbuilt."""
        return build(self.Copy().Set(**fields) if fields else self)

    def __setattr__(self, name: str, value: Any) -> None:
        field_type = field_of(self, name).type
        if isinstance(value, str) and not isinstance(field_type, Str):
            value = Ref.parse(value) or value
        self._store(name, field_type.check(value, path_of(self, name)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = stored(self, name)
        if value is REQUIRED:
            raise UnknownParam(f"{path_of(self, name)} has no default, and is not set.")
        if not any(isinstance(leaf, Ref) for leaf in _leaves(value)):
            return value
        try:
            return _resolved(self, name, ())
        except ConfigError:  # The rest of the tree may not be there yet.
            return value

    def __copy__(self) -> "Params[T]":
        return self.Copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Params[T]":
        return self.Copy()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Params) and _identity(self) == _identity(other)

    def _store(self, name: str, value: Any) -> None:
        super().__setattr__(name, _adopted(value, self, name))


class FrozenParams(Params[T]):
    """The Params of a built object: resolved, immutable and hashable."""

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise ConfigError(f"{path_of(self, name)} is frozen. Change a Copy() of the Params.")

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __hash__(self) -> int:
        return hash(_identity(self))


class FrozenDict(dict[str, Any]):
    """A dict in frozen Params, which Flax must be able to hash."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def class_of(params: Params[Any]) -> Any:
    """Returns the class that `params` builds."""
    return fdl.get_callable(params)


def field_of(params: Params[Any], name: str) -> Field:
    """Returns the declaration of a field, and refuses an unknown name."""
    fields = fields_of(class_of(params))
    if name not in fields:
        # The name may be right, and at the wrong depth.
        elsewhere = [
            path_of(p, name) for p in walk(_root(params)) if name in fields_of(class_of(p))
        ]
        hint = f"Did you mean {' or '.join(elsewhere[:3])}?" if elsewhere else suggest(name, fields)
        cls = class_of(params)
        owner = cls.__name__
        subclasses: list[type] = cls.__subclasses__() if isinstance(cls, type) else []
        if not elsewhere and (fit := [c.__name__ for c in subclasses if name in fields_of(c)]):
            hint = f"{fit[0]} has it: add {path_of(params) or 'type'}={fit[0]}."
        raise UnknownParam(f"{path_of(params, name)} is not a param of {owner}. {hint}")
    return fields[name]


def stored(params: Params[Any], name: str) -> Any:
    """Returns a field's value with references unresolved, or `REQUIRED` if it has none."""
    return params.__arguments__.get(name, field_of(params, name).default)


def path_of(params: Params[Any], name: str = "") -> str:
    """Returns the path from the root to `params`, or to one of its fields."""
    parent, key = vars(params).get("_place", (None, ""))
    prefix = "" if parent is None else path_of(parent, key)
    return ".".join(filter(None, [prefix, name]))


def origin_of(params: Params[Any], name: str) -> str | None:
    """Returns where a field was last set, or None if it never was."""
    entries = params.__argument_history__.get(name)
    if not entries:
        return None
    place = entries[-1].location
    return f"{place.filename}:{place.line_number}" if place.line_number else place.filename


def walk(params: Params[Any]) -> Iterator[Params[Any]]:
    """Yields `params` and all the Params below it."""
    yield params
    for value in params.__arguments__.values():
        for leaf in _leaves(value):
            if isinstance(leaf, Params):
                yield from walk(leaf)


def freeze(params: Params[T]) -> FrozenParams[T]:
    """Resolves every reference and checks every value, as lists may have changed in place."""
    return params if isinstance(params, FrozenParams) else _frozen(params.Copy(), ())


def filled(params: Params[T], /, **fields: Any) -> Params[T]:
    """Returns a copy with the fields that a parent supplies, and refuses any that disagree."""
    copy = params.Copy().Set(**fields)
    for name, value in fields.items():
        given = params.__arguments__.get(name)
        if given is not None and getattr(freeze(params), name) != getattr(freeze(copy), name):
            raise ConfigError(
                f"{path_of(params, name)}={given} does not fit the rest of the config, which "
                f"makes it {value}. Leave it unset."
            )
    return copy


def build(params: Params[T], **extra: Any) -> T:
    """Calls the class with its frozen fields, and with `extra` arguments that are not params."""
    frozen, cls = freeze(params), class_of(params)
    for name in fields_of(cls):
        if stored(frozen, name) is REQUIRED:
            wanted = field_of(frozen, name).type
            raise ConfigError(f"{path_of(frozen, name)} is not set. {cls.__name__} needs {wanted}.")
    if not hasattr(cls, "validate") or not hasattr(cls, "Params"):
        return cls(**frozen.__arguments__, **extra)
    # The instance gets its Params before `__init__`, so that its checks can name full paths.
    instance: Any = object.__new__(cls)
    vars(instance)["_params"] = frozen
    instance.__init__(**frozen.__arguments__, **extra)
    return instance


def _root(params: Params[Any]) -> Params[Any]:
    return _root(vars(params)["_place"][0]) if "_place" in vars(params) else params


def _rebuild(kind: Any, source: Params[T], arguments: Mapping[str, Any]) -> Any:
    _, metadata = source.__flatten__()
    rebuilt = kind.__unflatten__((), metadata._replace(argument_names=()))
    if "_place" in vars(source):
        vars(rebuilt)["_place"] = vars(source)["_place"]
    for name, value in arguments.items():
        if kind is Params:
            value = _adopted(value, rebuilt, name)
            if isinstance(source, FrozenParams):  # Turns its tuples back into lists.
                with_lists = field_of(source, name).type.check(value, path_of(source, name))
                value = _adopted(with_lists, rebuilt, name)
        rebuilt.__arguments__[name] = value
    return rebuilt


def _adopted(value: Any, parent: Params[Any], key: str) -> Any:
    """Copies a value, and tells the Params in it where they now are."""
    if isinstance(value, Params):
        child: Any = value.Copy()
        vars(child)["_place"] = (parent, key)
        return child
    if type(value) in (list, tuple):
        return type(value)(_adopted(v, parent, f"{key}[{i}]") for i, v in enumerate(value))
    if isinstance(value, dict):
        return {name: _adopted(item, parent, f"{key}.{name}") for name, item in value.items()}
    return value


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return tuple(_map_leaves(function, item) for item in value)
    if isinstance(value, dict):
        return FrozenDict({key: _map_leaves(function, item) for key, item in value.items()})
    return function(value)


def _identity(params: Params[Any]) -> tuple[Any, ...]:
    values = (_map_leaves(lambda v: v, stored(params, n)) for n in fields_of(class_of(params)))
    return (class_of(params), *values)


def _frozen(params: Params[T], pending: tuple[str, ...]) -> FrozenParams[T]:
    names = [
        name
        for name, field in fields_of(class_of(params)).items()
        if name in params.__arguments__ or any(isinstance(v, Ref) for v in _leaves(field.default))
    ]
    return _rebuild(FrozenParams, params, {n: _resolved(params, n, pending) for n in names})


def _resolved(params: Params[Any], name: str, pending: tuple[str, ...]) -> Any:
    """Returns a field's frozen value. `pending` holds the paths that are waiting for it."""
    path = path_of(params, name)
    if path in pending:
        cycle = " -> ".join([*pending[pending.index(path) :], path])
        raise _BadReference(f"These references form a cycle: {cycle}. Give one of them a value.")
    pending = (*pending, path)

    def resolve(leaf: Any) -> Any:
        if isinstance(leaf, Params) and not isinstance(leaf, FrozenParams):
            return _frozen(leaf, pending)
        if not isinstance(leaf, Ref):
            return leaf
        try:
            return leaf.evaluate(lambda keys: _look_up(_root(params), keys, pending))
        except _BadReference:
            raise
        except ConfigError as error:
            raise _BadReference(f"{path}={leaf}: {error}") from None

    value = stored(params, name)
    resolved = _map_leaves(resolve, value)
    try:
        return _map_leaves(lambda v: v, field_of(params, name).type.check(resolved, path))
    except ConfigError as error:
        refs = ", ".join(str(leaf) for leaf in _leaves(value) if isinstance(leaf, Ref))
        if not refs:
            raise
        hint = " For whole numbers, divide with //." if "integer" in str(error) else ""
        raise _BadReference(f"{error} It comes from {refs}.{hint}") from None


class _BadReference(ConfigError):
    """An error that already names the reference at fault."""


def _look_up(root: Params[Any], keys: Keys, pending: tuple[str, ...]) -> Any:
    node: Any = root
    for depth, key in enumerate(keys):
        if isinstance(node, Params):
            owner, node = node, stored(node, str(key))
            if node is REQUIRED:
                raise ConfigError(f"{path_of(owner, str(key))} is not set.")
            # Params on the way stay unresolved: they may hold the very reference being evaluated.
            if depth == len(keys) - 1 or not any(isinstance(v, Params) for v in _leaves(node)):
                node = _resolved(owner, str(key), pending)
        elif (isinstance(node, list | tuple) and key in range(len(node))) or (
            isinstance(node, dict) and key in node
        ):
            node = node[key]  # type: ignore[index]
        elif dataclasses.is_dataclass(node) and key in fields_of(type(node)):
            node = getattr(node, str(key))
        else:
            raise ConfigError(f"{'.'.join(map(str, keys[:depth]))} has no {key!r}.")
    return node
