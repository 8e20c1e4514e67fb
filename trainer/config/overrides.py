"""Applies settings from files and the command line to Params, reading each by its field's type."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fiddle import history

from trainer.config import field_types as types
from trainer.config import imports, syntax
from trainer.config.params import Params, class_of, field_of, path_of, stored
from trainer.config.refs import Ref
from trainer.config.schema import REQUIRED, fields_of
from trainer.config.syntax import Block, Origin, Raw, Setting, Text
from trainer.core.console import say
from trainer.core.errors import ConfigError, suggest


def apply(params: Params[Any], settings: Sequence[Setting], base: type) -> Params[Any]:
    """Returns a copy of `params`, whose class is a `base`, with the settings applied.

    Their order does not matter: a class is swapped, and a list replaced, before anything in it
    is set.
    """
    return _update(params.Copy(), types.Template(base=base), list(settings), "", None)


class _Located(ConfigError):
    """An error that already says which line is at fault."""


@contextlib.contextmanager
def _at(origin: Origin) -> Iterator[None]:
    """Attributes the values that are set, and the errors that are raised, to `origin`."""
    try:
        with history.custom_location(lambda: history.Location(origin.source, origin.line, None)):
            yield
    except _Located:
        raise
    except ConfigError as error:
        raise _Located(f"{origin}: {error}" if origin.line else str(error)) from None


def _update(
    current: Any, kind: types.FieldType, settings: list[Setting], path: str, parent: Any
) -> Any:
    """Returns the new value of the field at `path`, given all the settings at or below it."""
    if isinstance(kind, types.Union):
        return _update_union(current, kind, settings, path, parent)
    if type(kind) is types.FieldType:
        kind = _guess_type(current, settings)
    whole, parts = _separate(kind, settings, path)
    if whole is not None:
        with _at(whole.origin):
            current = _read(current, kind, whole, path, parent)
        if current is None and parts:
            raise ConfigError(f"{path} is set to null, so {path}.{parts[0].key} would do nothing.")
    if not parts:
        return current
    with _at(parts[0].origin):
        if isinstance(kind, types.Template):
            return _update_params(current, kind, parts, path, parent)
        if isinstance(kind, types.Record):
            return _update_record(current, kind, parts, path)
        if isinstance(kind, types.Items):
            return _update_items(current, kind, parts, path, parent)
        if isinstance(kind, types.Dict):
            return _update_dict(current, kind, parts, path, parent)
        raise ConfigError(f"{path} is {kind}, so it has no {parts[0].key!r} to set.")


def _separate(
    kind: types.FieldType, settings: list[Setting], path: str
) -> tuple[Setting | None, list[Setting]]:
    """Returns the setting of the field as a whole, if there is one, and those of its parts."""
    has_parts = isinstance(kind, types.Template | types.Record | types.Dict | types.Items)
    wholes, parts = [], []
    pending = list(settings)
    while pending:
        setting = pending.pop(0)
        value = setting.value
        if setting.key == "type" and isinstance(kind, types.Template):
            wholes.append(setting)
        elif setting.key:
            parts.append(setting)
        elif has_parts and _is_plain(value, "{") and not isinstance(kind, types.Items):
            assert isinstance(value, Text)
            pending.insert(
                0, Setting("", syntax.read_block(value.value, setting.origin), setting.origin)
            )
        elif has_parts and isinstance(value, Block) and value.settings:
            escape = isinstance(kind, types.Dict)
            pending[:0] = [_Entry(**vars(s)) if escape else s for s in value.settings]
        else:
            wholes.append(setting)
    if len(wholes) > 1:
        places = dict.fromkeys(str(setting.origin) for setting in wholes)
        raise _Located(f"{path or 'type'} is set twice ({' and '.join(places)}). Keep one.")
    return (wholes[0] if wholes else None), parts


class _Entry(Setting):
    """A setting from inside a mapping field, whose key is taken whole, dots and all."""


def _is_plain(value: Raw, start: str) -> bool:
    return isinstance(value, Text) and not value.quoted and value.value.lstrip().startswith(start)


def _grouped(parts: list[Setting]) -> dict[str, list[Setting]]:
    groups: dict[str, list[Setting]] = {}
    for part in parts:
        with _at(part.origin):
            first, rest = (part.key, "") if isinstance(part, _Entry) else syntax.split_key(part.key)
        groups.setdefault(first, []).append(Setting(rest, part.value, part.origin))
    return groups


def _read(current: Any, kind: types.FieldType, setting: Setting, path: str, parent: Any) -> Any:
    value = setting.value
    if isinstance(value, Text):
        if not value.quoted and value.value in types.NULLS:
            return kind.check(None, path)
        if ref := Ref.parse(value.value):
            return ref
        if isinstance(kind, types.Template):
            return _swap(current, imports.find_class(value.value, kind.base, path), path, parent)
        if not isinstance(kind, types.Items):
            return kind.check(_read_scalar(kind, value, path), path)
        value = [value] if value.quoted else list(syntax.split_items(value.value))
    if isinstance(value, list):
        if not isinstance(kind, types.Items):
            raise ConfigError(f"{path} must be {kind}, but got a list.")
        items = [
            _update(None, kind.item(i), [Setting("", v, setting.origin)], f"{path}[{i}]", parent)
            for i, v in enumerate(value)
        ]
        return kind.check(items, path)
    if _import_spec(value):
        return kind.check(imports.load_object(_import_spec(value), path), path)
    if isinstance(kind, types.Template):
        return _update_params(current, kind, [], path, parent)
    if isinstance(kind, types.Dict):
        return {}
    raise ConfigError(f"{path} must be {kind}, but got a mapping.")


def _read_scalar(kind: types.FieldType, text: Text, path: str) -> Any:
    if "${" in text.value.replace("$${", ""):
        raise ConfigError(
            f"{path}={text.value}: a reference must be the whole value, with any arithmetic "
            "inside it, as in ${4 * model.dim}. For the characters themselves, write $${."
        )
    word = text.value.replace("$${", "${")
    if type(kind) is types.Instance and ":" in word:
        return imports.load_object(word, path)
    return word if text.quoted and type(kind) is types.FieldType else kind.read(word)


def _import_spec(value: Raw) -> str:
    """Returns the name in `{import: module:name}`, which stands for any Python object."""
    match value:
        case Block(settings=(Setting(key="import", value=Text(value=spec)),)):
            return spec
    return ""


def _guess_type(current: Any, settings: list[Setting]) -> types.FieldType:
    """Chooses a type for a field that has none, from what it holds and what it is given."""
    first = settings[0]
    value = first.value
    if not first.key and _is_plain(value, "{"):
        assert isinstance(value, Text)
        value = syntax.read_block(value.value, first.origin)
        settings[0] = Setting("", value, first.origin)
    if _import_spec(value):
        return types.ANY
    keys = [s.key for s in (*settings, *(value.settings if isinstance(value, Block) else ()))]
    if isinstance(current, Params) or "type" in keys:
        return types.Template(base=object, optional=True)
    was_list = isinstance(current, list | tuple) and not isinstance(value, Block)
    if was_list or (not first.key and (isinstance(value, list) or _is_plain(value, "["))):
        return types.Items(items=(types.ANY,), optional=True)
    if isinstance(value, Block) or (first.key and (isinstance(current, dict) or current is None)):
        return types.Dict(values=types.ANY, optional=True)
    return types.ANY


def _update_union(
    current: Any, kind: types.Union, settings: list[Setting], path: str, parent: Any
) -> Any:
    # Text fits anything, so it comes last, unless the only other reading is a list of one.
    bracketed = _is_plain(settings[0].value, "[")

    def rank(option: types.FieldType) -> int:
        if isinstance(option, types.Items):
            return 0 if bracketed else 3
        return 2 if isinstance(option, types.Str) else 1

    errors = []
    for option in sorted(kind.options, key=rank):
        try:
            option = dataclasses.replace(option, optional=kind.optional)
            return _update(current, option, list(settings), path, parent)
        except ConfigError as error:
            errors.append(error)
    is_scalar = not settings[0].key and isinstance(settings[0].value, Text)
    raise errors[0 if is_scalar else -1]


def _place(params: Params[Any], path: str, parent: Any) -> Params[Any]:
    if parent is not None:
        vars(params)["_place"] = (parent, path.removeprefix(path_of(parent)).lstrip("."))
    return params


def _swap(old: Any, cls: Callable[..., Any], path: str, parent: Any) -> Params[Any]:
    """Changes the class. Settings carry over if a base class of both declares them."""
    if isinstance(old, Params) and class_of(old) is cls:
        return old
    new = _place(Params(cls), path, parent)
    if not isinstance(old, Params):
        return new
    bases: list[Any] = [
        b for b in getattr(cls, "__mro__", ()) if b in getattr(class_of(old), "__mro__", ())
    ]
    common = {name for b in bases if hasattr(b, "__dataclass_fields__") for name in fields_of(b)}
    dropped = []
    for name, field in fields_of(class_of(old)).items():
        value = stored(old, name)
        if value is REQUIRED or _same(value, field.default_value()):
            continue
        if name in common:
            setattr(new, name, value)
            new.__argument_history__[name] = list(old.__argument_history__[name])
        else:
            shown = class_of(value).__name__ if isinstance(value, Params) else value
            dropped.append(f"{name}={shown}")
    if dropped:
        change = f"{class_of(old).__name__} to {cls.__name__}"
        say(f"Changing {path} from {change} dropped {', '.join(dropped)}.")
    return new


def _same(a: Any, b: Any) -> bool:
    return list(a) == list(b) if {type(a), type(b)} <= {list, tuple} else bool(a == b)


def _update_params(
    current: Any, kind: types.Template, parts: list[Setting], path: str, parent: Any
) -> Params[Any]:
    if not isinstance(current, Params):
        known = imports.built_in_classes(kind.base)
        if kind.base not in known.values():
            raise ConfigError(f"{path} needs a `type` first. {suggest('', known)}")
        current = _place(Params(kind.base), path, parent)
    for name, group in _grouped(parts).items():
        with _at(group[0].origin):
            field_type, old = field_of(current, name).type, stored(current, name)
            old = None if old is REQUIRED else old
            new = _update(old, field_type, group, path_of(current, name), current)
            if new is not old or not isinstance(new, Params):
                setattr(current, name, new)
    return current


def _update_record(current: Any, kind: types.Record, parts: list[Setting], path: str) -> Any:
    fields = fields_of(kind.cls)
    values = {n: getattr(current, n) for n in fields} if isinstance(current, kind.cls) else {}
    for name, group in _grouped(parts).items():
        if name not in fields:
            raise ConfigError(f"{path}.{name} is not a param of {kind}. {suggest(name, fields)}")
        values[name] = _update(values.get(name), fields[name].type, group, f"{path}.{name}", None)
        if isinstance(values[name], Ref):
            raise ConfigError(f"{path}.{name} cannot be a reference. Refer to all of {path}.")
    for name, field in fields.items():
        if name not in values and field.default_value() is REQUIRED:
            raise ConfigError(f"{path}.{name} is not set. It must be {field.type}.")
    return kind.cls(**values)


def _update_items(
    current: Any, kind: types.Items, parts: list[Setting], path: str, parent: Any
) -> list[Any]:
    items = list(current) if isinstance(current, list | tuple) else []
    groups: dict[int, list[Setting]] = {}
    for key, group in _grouped(parts).items():
        if not key.removeprefix("-").isdecimal():
            raise ConfigError(f"{path} is a list, so it needs an index: {path}.0.{key}.")
        if int(key) not in range(-len(items), len(items)):
            raise ConfigError(
                f"{path} has {len(items)} items, so there is no index {key}. "
                "Indices start at 0; to add an item, set the whole list."
            )
        groups.setdefault(int(key) % len(items), []).extend(group)
    for index, group in groups.items():
        items[index] = _update(items[index], kind.item(index), group, f"{path}[{index}]", parent)
    return items


def _update_dict(
    current: Any, kind: types.Dict, parts: list[Setting], path: str, parent: Any
) -> dict[str, Any]:
    entries = dict(current) if isinstance(current, dict) else {}
    for key, group in _grouped(parts).items():
        entries[key] = _update(entries.get(key), kind.values, group, f"{path}.{key}", parent)
    return entries
