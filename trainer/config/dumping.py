"""Turns Params into plain data and YAML, which read back as the same Params."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import yaml

from trainer.config import field_types, imports
from trainer.config.params import Params, class_of, path_of, stored
from trainer.config.refs import Ref
from trainer.config.schema import REQUIRED, fields_of
from trainer.core.errors import ConfigError


def to_plain(params: Params[Any], *, defaults: bool = True) -> dict[str, Any]:
    """Returns nested dicts, lists and scalars. References remain unless `params` is frozen.

    Args:
        params: What to convert.
        defaults: Whether to include the values that equal their class's default.
    """
    cls = class_of(params)
    plain = {"type": imports.name_of(cls) or repr(cls)}
    for name, field in fields_of(cls).items():
        value, path = stored(params, name), path_of(params, name)
        if value is REQUIRED or (name == "name" and value is None):
            continue
        if value is field.default and not _is_data(value):
            continue  # The class supplies it, and it may have no name.
        plain[name] = _plain(value, path, defaults)
        if not defaults and not isinstance(value, Params):
            default = field.default_value()
            if _is_data(default) and plain[name] == _plain(default, path, defaults):
                del plain[name]
    return plain


def to_yaml(plain: dict[str, Any]) -> str:
    """Writes the result of `to_plain` as a config file."""
    return yaml.dump(plain, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10_000)


def flat_items(plain: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the (dotted path, value) pairs of plain data. A list of scalars is one value."""
    if isinstance(plain, dict) and plain:
        for key, value in plain.items():
            yield from flat_items(value, f"{path}.{key}" if path else key)
    elif isinstance(plain, list) and any(isinstance(item, dict) for item in plain):
        for index, item in enumerate(plain):
            yield from flat_items(item, f"{path}[{index}]")
    else:
        yield path, plain


def to_text(value: Any) -> str:
    """Writes a plain value as one would type it in an override."""
    if isinstance(value, list):
        return f"[{','.join(map(to_text, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value)


def _is_data(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bool | int | float | str | Ref | Params | None) or _is_record(value)


def _is_record(value: Any) -> bool:
    return isinstance(field_types.from_hint(type(value)), field_types.Record)


def _plain(value: Any, path: str, defaults: bool) -> Any:
    if isinstance(value, Params):
        return to_plain(value, defaults=defaults)
    if isinstance(value, Ref):
        return str(value)
    if isinstance(value, str):
        return value.replace("${", "$${")
    if isinstance(value, bool | int | float | None):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item, f"{path}[{i}]", defaults) for i, item in enumerate(value)]
    if _is_record(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _plain(item, f"{path}.{key}", defaults) for key, item in value.items()}
    if name := imports.name_of(value):
        return {"import": name}
    raise ConfigError(
        f"{path}={value!r} cannot be written to a config file, so the run could not be resumed. "
        "Use plain data or a module-level function, or make it the field's default."
    )


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        inline = not any(isinstance(item, dict) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=inline)

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Quotes keep text such as `1e3` or `None` text in a field that has no type.
        is_ambiguous = field_types.ANY.read(data) != data or data in field_types.NULLS
        style = "'" if is_ambiguous or "," in data else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(str, _Dumper.represent_str)
