"""A traced function as one flat list of operations, from which its costs can be read."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend import core

# The operations that stand for control flow, which are ours and not JAX's.
ALLOCATE, SLICE, STORE, HOLD = "<allocate>", "<slice>", "<store>", "<hold>"
MATMULS = ("dot_general", "conv_general_dilated")


@dataclasses.dataclass(eq=False)
class Value:
    """One array of the computation, at its global shape."""

    shape: tuple[int, ...]
    itemsize: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


@dataclasses.dataclass(frozen=True)
class Operation:
    """One primitive.

    Attributes:
        name: The primitive's name.
        inputs: What it reads. `STORE` reads pairs: a value, and the array that it is written into.
        outputs: What it makes.
        params: Its parameters.
        trips: How often the loops around it run it. A loop of unknown length counts once.
        recomputed: Whether it runs only because of rematerialization.
    """

    name: str
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    params: Mapping[str, Any]
    trips: int
    recomputed: bool

    @property
    def flops(self) -> int:
        """Two for each multiply-add of a matmul or a convolution, over all trips."""
        if self.name not in MATMULS:
            return 0
        left, right = (value.shape for value in self.inputs)
        numbers = self.params["dimension_numbers"]
        if self.name == "dot_general":
            terms = math.prod(left[axis] for axis in numbers[0][0])
        else:
            # The gradient of a strided convolution dilates its input with zeros, which are no work.
            terms = math.prod(right) / right[numbers.rhs_spec[0]]
            terms /= math.prod(self.params["lhs_dilation"])
        return round(2 * terms * math.prod(self.outputs[0].shape)) * self.trips


class Timeline:
    """A jaxpr with its calls inlined, each loop's body listed once, and dead code removed."""

    def __init__(self, jaxpr: Any) -> None:
        self.operations: list[Operation] = []
        self.inputs = [_new(var) for var in _open(jaxpr).invars]
        self.outputs = self._inline(jaxpr, self.inputs, 1, False)
        needed, kept = set(self.outputs), collections.deque[Operation]()
        for operation in reversed(self.operations):
            if not operation.outputs or needed.intersection(operation.outputs):
                needed.update(operation.inputs)
                kept.appendleft(operation)
        self.operations = list(kept)

    def _inline(
        self, jaxpr: Any, inputs: Sequence[Value], trips: int, recomputed: bool
    ) -> list[Value]:
        jaxpr = _open(jaxpr)
        known = {var: _new(var) for var in jaxpr.constvars}
        known.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [_new(atom) if isinstance(atom, core.Literal) else known[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            again = recomputed or "rematted_computation" in str(equation.source_info.name_stack)
            results = self._add(equation, read(equation.invars), trips, again)
            known.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _add(self, equation: Any, inputs: list[Value], trips: int, again: bool) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        outputs = [_new(var) for var in equation.outvars]

        def emit(name: str, inputs: Sequence[Value], outputs: Sequence[Value] = ()) -> None:
            self.operations.append(Operation(name, inputs, outputs, params, trips, again))

        def store(values: Sequence[Value], targets: Sequence[Value]) -> None:
            for pair in zip(values, targets, strict=False):
                emit(STORE, pair)

        if name in ("scan", "while"):
            body = _open(params["jaxpr" if name == "scan" else "body_jaxpr"])
            inputs = inputs[params.get("cond_nconsts", 0) :]
            # What has a dimension more outside the body than inside it is scanned over.
            whole = [v for v, var in zip(inputs, body.invars, strict=True) if _is_like(v, var)]
            carried = [v for v, var in zip(outputs, body.outvars, strict=True) if _is_like(v, var)]
            fixed, stacks = whole[: len(whole) - len(carried)], inputs[len(whole) :]
            emit(HOLD, [*fixed, *stacks])
            emit(ALLOCATE, [], outputs)
            store(whole[len(fixed) :], carried)
            rows = [_new(var) for var in body.invars[len(whole) :]]
            for stack, row in zip(stacks, rows, strict=True):
                emit(SLICE, [stack], [row])
            length = params.get("length", 1)
            store(self._inline(body, [*fixed, *carried, *rows], trips * length, again), outputs)
            emit(HOLD, [*fixed, *stacks, *outputs])
        elif name == "cond" and params.get("branches_platforms"):
            return self._inline(params["branches"][-1], inputs[1:], trips, again)
        elif name == "cond":
            emit(HOLD, inputs)
            emit(ALLOCATE, [], outputs)
            longest = max(params["branches"], key=lambda branch: len(_open(branch).eqns))
            store(self._inline(longest, inputs[1:], trips, again), outputs)
            emit(HOLD, inputs)
        elif called := _callee(equation):
            return self._inline(called, inputs, trips, again)
        else:
            emit(name, inputs, outputs)
        return outputs


def _callee(equation: Any) -> Any:
    """Returns the function that a plain call runs. One with shapes of its own stays opaque."""
    inner = _open(equation.params.get("jaxpr") or equation.params.get("call_jaxpr"))
    if inner is None:
        return None
    shapes = [[_new(var).shape for var in side.invars] for side in (inner, equation)]
    return inner if shapes[0] == shapes[1] and len(inner.outvars) == len(equation.outvars) else None


def _open(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _new(var: Any) -> Value:
    dtype = getattr(var.aval, "dtype", None)
    return Value(tuple(getattr(var.aval, "shape", ())), getattr(dtype, "itemsize", 0))


def _is_like(value: Value, var: Any) -> bool:
    return value.shape == _new(var).shape
