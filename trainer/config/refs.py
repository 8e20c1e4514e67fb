"""References to other params, with arithmetic."""

import ast
import dataclasses
import operator
import re
from collections.abc import Callable
from typing import Any

from trainer.core.errors import ConfigError

_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    # In floats, so that a huge power overflows instead of filling the memory.
    ast.Pow: lambda base, exponent: float(base) ** exponent,
}
_UNARY: dict[type, Callable[[Any], Any]] = {ast.USub: operator.neg, ast.UAdd: operator.pos}
_DOTTED_INDEX = re.compile(r"([A-Za-z_]\w*|\])\.(\d+)\b")

Keys = tuple[str | int, ...]


@dataclasses.dataclass(frozen=True)
class Ref:
    """A value computed from other params whenever it is read, so that it follows overrides.

    Attributes:
        expression: Paths from the root, numbers and `+ - * / // % **`, as in `4 * model.dim`.
    """

    expression: str

    def __post_init__(self) -> None:
        self._check(self._parse())

    def __str__(self) -> str:
        return f"${{{self.expression}}}"

    @classmethod
    def parse(cls, text: str) -> "Ref | None":
        """Returns the reference that `${...}` spells, or None for any other text."""
        match = re.fullmatch(r"\$\{([^{}]*)\}", text.strip())
        return cls(match[1].strip()) if match else None

    def evaluate(self, look_up: Callable[[Keys], Any]) -> Any:
        """Returns the value, given a function from a path's keys to that param's value."""

        def value(node: ast.expr) -> Any:
            if isinstance(node, ast.BinOp):
                return _BINARY[type(node.op)](number(node.left), number(node.right))
            if isinstance(node, ast.UnaryOp):
                return _UNARY[type(node.op)](number(node.operand))
            return node.value if isinstance(node, ast.Constant) else look_up(self._keys(node))

        def number(node: ast.expr) -> float:
            found = value(node)
            if type(found) not in (int, float):
                raise ConfigError(f"{ast.unparse(node)} is {found!r}, not a number.")
            return found

        try:
            return value(self._parse())
        except ArithmeticError as error:
            raise ConfigError(f"The arithmetic fails: {error}.") from None

    def _parse(self) -> ast.expr:
        try:
            return ast.parse(_DOTTED_INDEX.sub(r"\1[\2]", self.expression), mode="eval").body
        except (SyntaxError, ValueError, RecursionError):
            raise self._refusal() from None

    def _check(self, node: ast.expr) -> None:
        if isinstance(node, ast.BinOp) and type(node.op) in _BINARY:
            self._check(node.left)
            self._check(node.right)
        elif isinstance(node, ast.UnaryOp) and type(node.op) in _UNARY:
            self._check(node.operand)
        elif not (isinstance(node, ast.Constant) and type(node.value) in (int, float)):
            self._keys(node)

    def _keys(self, node: ast.expr) -> Keys:
        match node:
            case ast.Name(id=name):
                return (name,)
            case ast.Attribute(value=owner, attr=name):
                return (*self._keys(owner), name)
            case ast.Subscript(value=owner, slice=ast.Constant(value=int(index))):
                return (*self._keys(owner), index)
        raise self._refusal()

    def _refusal(self) -> ConfigError:
        return ConfigError(
            f"{self} is not a reference. Use only paths, numbers, brackets and + - * / // % **, "
            "as in ${4 * model.dim}."
        )
