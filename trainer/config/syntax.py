"""Reads YAML files and `path=value` words into settings whose values are still text.

Only the field's type can tell what `1e3` or `no` means, so nothing is converted here.
"""

import codecs
import dataclasses
import re
from pathlib import Path

import yaml

from trainer.core.errors import ConfigError

_MAX_VALUES = 100_000
_MAX_DEPTH = 50


@dataclasses.dataclass(frozen=True)
class Origin:
    """A file and a line in it, or the command line."""

    source: str
    line: int = 0

    def __str__(self) -> str:
        return f"{self.source}:{self.line}" if self.line else self.source


COMMAND_LINE = Origin("command line")


@dataclasses.dataclass(frozen=True)
class Text:
    """A scalar. Quoted text is never null, a boolean or a list."""

    value: str
    quoted: bool = False


@dataclasses.dataclass(frozen=True)
class Setting:
    """`key=value`, where the key may be a dotted path. An empty key means the field itself."""

    key: str
    value: "Raw"
    origin: Origin


@dataclasses.dataclass(frozen=True)
class Block:
    """A mapping, with repeated keys kept so that they can be refused."""

    settings: tuple[Setting, ...]


Raw = Text | Block | list["Raw"]


def read_yaml_file(path: Path) -> Block:
    """Reads a config file in UTF-8, UTF-16 or Windows-1252."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", "replace")
    return read_yaml(text, str(path))


def read_yaml(text: str, source: str) -> Block:
    """Reads a whole config, which must be a mapping."""
    raw = _parse(text, source, with_lines=True)
    if not isinstance(raw, Block):
        hint = " Write `key: value`, not `key=value`." if "=" in text else ""
        raise ConfigError(f"{source} must hold settings, such as `base: tiny_lm`.{hint}")
    return raw


def read_override(word: str) -> Setting:
    """Reads `path=value`."""
    key, equals, value = word.partition("=")
    if not equals or not key.strip():
        raise ConfigError(
            f"{word!r} is not an override. Write path=value, with no spaces around =."
        )
    return Setting(key.strip(), Text(value), COMMAND_LINE)


def read_block(text: str, origin: Origin) -> Raw:
    """Reads `{key: value, ...}` from an override."""
    return _parse(text, str(origin), with_lines=False)


def split_items(text: str) -> list[Text]:
    """Splits `a,b` or `[a, b]` at the commas that no bracket or quote encloses.

    This is laxer than YAML so that regexes such as `layer_\\d{1,2}` need no quotes.
    """
    text = text.strip()
    if text.startswith("[") and _outermost(text) == [0, len(text) - 1]:
        text = text[1:-1].strip()
    elif text.startswith("(") and _outermost(text) == [0, len(text) - 1] and "|" not in text:
        inner = text[1:-1].strip()
        text = inner if any(inner[i] == "," for i in _outermost(inner)) else text
    commas = [i for i in _outermost(text) if text[i] == ","]
    items = [text[a + 1 : b].strip() for a, b in zip([-1, *commas], [*commas, None], strict=True)]
    items = items[:-1] if not items[-1] else items
    return [
        Text(item[1:-1], quoted=True) if re.fullmatch(r"'.*'|\".*\"", item) else Text(item)
        for item in items
    ]


def split_key(key: str) -> tuple[str, str]:
    """Splits the first name or index off `a.b[1].c`."""
    match = re.fullmatch(r"(?:\[(-?\d+)\]|([^.\[]+))(?:\.(.+)|(\[.+))?", key)
    if not match:
        raise ConfigError(f"{key!r} is not a path. Write names and indices as a.b.1.c or a.b[1].c.")
    return match[1] or match[2], match[3] or match[4] or ""


def _outermost(text: str) -> list[int]:
    """Returns the positions of the commas and brackets at the top level of `text`."""
    positions, depth = [], 0
    for token in re.finditer(r"""\\.|(?<![^\s,\[{(:])(?:'[^']*'|"[^"]*")|[][{}(),]""", text):
        depth -= token[0] in ("]", "}", ")")
        if depth == 0 and len(token[0]) == 1:
            positions.append(token.start())
        depth += token[0] in ("[", "{", "(")
    return positions


def _parse(text: str, source: str, with_lines: bool) -> Raw:
    def origin(mark: yaml.Mark) -> Origin:
        return Origin(source, mark.line + 1 if with_lines else 0)

    count = 0

    def convert(node: yaml.Node, depth: int) -> Raw:
        nonlocal count
        count += 1
        if count > _MAX_VALUES or depth > _MAX_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.ScalarNode):
            return (
                Text(restore(node.value), True) if node.style else Text(restore(node.value) or "~")
            )
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, depth + 1) for item in node.value]
        own: list[Setting] = []
        merged: list[Setting] = []
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ConfigError(f"{origin(key.start_mark)}: a key must be a name or a path.")
            raw = convert(value, depth + 1)
            if key.value == "<<" and isinstance(raw, Block):
                merged += raw.settings
            else:
                own.append(Setting(restore(key.value), raw, origin(key.start_mark)))
        return Block((*(m for m in merged if all(m.key != s.key for s in own)), *own))

    # YAML would take the braces of a reference inside [...] or {...} for a mapping.
    def restore(value: str) -> str:
        return value.translate({0xE000: "{", 0xE001: "}", 0xE002: "[", 0xE003: "]"})

    hide = {ord(char): 0xE000 + i for i, char in enumerate("{}[]")}
    text = re.sub(r"\$\{[^{}\n]*\}", lambda ref: ref[0].translate(hide), text)
    try:
        for token in yaml.scan(text, yaml.BaseLoader):
            if isinstance(token, yaml.TagToken):
                raise ConfigError(
                    f"{origin(token.start_mark)}: YAML tags (!...) are not allowed. "
                    "To name a class, write `type: package.module:Class`."
                )
        node = yaml.compose(text, yaml.BaseLoader)
        return Text("~") if node is None else convert(node, 0)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        assert mark is not None
        line = restore("".join(text.splitlines()[mark.line : mark.line + 1]))
        start = error.context_mark
        since = f" ({error.context}, line {start.line + 1})" if start and with_lines else ""
        hint = _advice(text, line)
        raise ConfigError(
            f"{origin(mark)}: broken YAML: {error.problem}{since}. {hint}\n    {line.strip()[:200]}"
        ) from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{source} is not a text file: {' '.join(str(error).split())}.") from None
    except RecursionError:
        raise ConfigError(
            f"{source} nests deeper than {_MAX_DEPTH} levels, or expands to over {_MAX_VALUES:,} "
            "values. Look for an alias that refers to itself."
        ) from None


def _advice(text: str, broken_line: str) -> str:
    if "\t" in broken_line:
        return "Indent with spaces."
    if found := re.search(r"(?:^ *-?|:)\xa0", text, re.MULTILINE):
        number = text.count("\n", 0, found.start()) + 1
        return f"Line {number} has a no-break space, as pasted text can. Type a plain one."
    return "Check the indentation, brackets and quotes."
