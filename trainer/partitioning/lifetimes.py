"""Which of a computation's values take memory, and for how long, once XLA has fused what it can."""

import collections
from collections.abc import Mapping

from trainer.partitioning.timeline import HOLD, SLICE, STORE, Timeline, Value

# These give another view of the same bytes.
_VIEWS = {"reshape", "squeeze", "transpose", "sharding_constraint", "stop_gradient", "copy", "name"}
# XLA computes these inside whatever reads them, even if that means doing so several times.
_CHEAP = {
    SLICE, "abs", "add", "add_any", "and", "broadcast_in_dim", "clamp", "concatenate",
    "convert_element_type", "dynamic_slice", "eq", "ge", "gt", "integer_pow", "iota", "is_finite",
    "le", "lt", "max", "min", "mul", "ne", "neg", "not", "or", "pad", "rev", "select_n", "sign",
    "slice", "split", "square", "sub",
}  # fmt: skip
# It computes these inside their reader if they have only one.
_COSTLY = {
    "bitcast_convert_type", "cos", "div", "erf", "erfc", "exp", "expm1", "gather", "log", "log1p",
    "logistic", "pow", "random_bits", "rsqrt", "shift_right_logical", "sin", "sqrt", "tanh",
}  # fmt: skip
# These need memory for their result, but none for a fused input.
_FUSING = {STORE, "reduce_sum", "reduce_max", "reduce_min", "argmax", *_CHEAP, *_COSTLY}


def lifetimes(timeline: Timeline) -> tuple[dict[Value, tuple[int, int]], Mapping[Value, Value]]:
    """Returns the first and last operation of each temporary array, and what each view shows.

    The inputs and outputs are no temporaries: the outputs take the place of the donated inputs.
    """
    shown: dict[Value, Value] = {}
    homes: dict[Value, Value] = {}
    readers: dict[Value, list[str]] = collections.defaultdict(list)
    for operation in timeline.operations:
        inputs = [shown.get(value, value) for value in operation.inputs]
        if operation.name in _VIEWS:
            shown[operation.outputs[0]] = inputs[0]
            continue
        for value in set(inputs):
            readers[value].append(operation.name)
        if operation.name == STORE and inputs[0].shape == inputs[1].shape:
            homes[inputs[0]] = inputs[1]

    spans: dict[Value, tuple[int, int]] = {}
    fused: dict[Value, set[Value]] = {}
    made: set[Value] = set()
    results = {shown.get(value, value) for value in timeline.outputs}
    for time, operation in enumerate(timeline.operations):
        if operation.name in _VIEWS:
            continue
        inputs = [shown.get(value, value) for value in operation.inputs]
        sources = {source for value in inputs for source in fused.get(value, [value])}
        for source in sources & spans.keys():
            spans[source] = spans[source][0], time
        for value in operation.outputs:
            made.add(value)
            if value in results:
                continue
            if homes.get(value) in made:  # It is computed where it is to be stored.
                fused[value] = fused.get(homes[value], {homes[value]})
            elif _is_fused(operation.name, value, sources, readers[value]):
                fused[value] = sources
            else:
                spans[value] = time, time
    return spans, shown


def _is_fused(name: str, value: Value, sources: set[Value], readers: list[str]) -> bool:
    # XLA moves a broadcast into the loop that reads it.
    if not _FUSING.issuperset(set(readers) - ({HOLD} if name == "broadcast_in_dim" else set())):
        return False
    if len(readers) <= 1:
        return name in _CHEAP or name in _COSTLY
    large = [source for source in sources if source.nbytes >= value.nbytes]
    return name in _CHEAP and len(large) <= 1
