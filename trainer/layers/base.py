"""`BaseLayer`: a Linen module with Lingvo's way of declaring variables and children."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self, dataclass_transform

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

from trainer.config.configurable import HasParams
from trainer.config.params import Params, build, class_of, filled
from trainer.core.nested_map import NestedMap
from trainer.core.weight_params import NON_TRAINABLE, WeightInit, WeightParams
from trainer.layers.networks import adapt_network

SUMMARIES = "summaries"


class Described(struct.PyTreeNode, nn.meta.AxisMetadata):
    """A first value with its weight params. `nn.scan` and `nn.vmap` grow the repeat prefix."""

    value: Any
    spec: WeightParams = struct.field(pytree_node=False)

    def unbox(self) -> Any:
        return self.value

    def replace_boxed(self, val: Any) -> Self:
        return self.replace(value=val)

    def add_axis(self, index: int, params: dict[Any, Any]) -> Self:
        # The size is not known here. It is read from the stacked array's shape.
        return self._with_prefix([0, *(self.spec.repeat_prefix or ())])

    def remove_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return self._with_prefix((self.spec.repeat_prefix or [])[1:])

    def _with_prefix(self, prefix: list[int]) -> Self:
        padded = [*[None] * len(prefix), *(self.spec.repeat_prefix_split_dims_mapping or ())]
        spec = dataclasses.replace(
            self.spec,
            repeat_prefix=prefix or None,
            repeat_prefix_split_dims_mapping=padded[-len(prefix) :] if prefix else None,
        )
        return self.replace(spec=spec)


@dataclass_transform(kw_only_default=True)
class BaseLayer(HasParams, nn.Module):
    """A layer. Its annotated attributes are its params, and `__call__` is its computation.

    Attributes:
        params_init: The initializer of the variables that name none.
        name: Its part of its variables' paths. A child's is given by `create_child`.
    """

    params_init: WeightInit = WeightInit()
    # `nn.jit` reads this. It would take Params of one class for equal, and reuse a stale trace.
    _fingerprint: Any = dataclasses.field(
        default=property(lambda self: hash(self.params)), init=False, repr=False, compare=False
    )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if "validate" in vars(cls):  # Flax would run `setup` first.
            cls.validate = nn.nowrap(cls.validate)  # type: ignore[method-assign]
        super().__init_subclass__(kw_only=True)

    def __post_init__(self) -> None:
        vars(self).update(_variables={}, _children=NestedMap())
        super().__post_init__()
        self.validate()

    def setup(self) -> None:
        self.create_layer_variables()

    def create_layer_variables(self) -> None:
        """Override this to call `create_variable` and `create_child`."""

    @property
    def theta(self) -> NestedMap:
        """The layer's own variables, by name."""
        self._try_setup()
        return NestedMap({name: held.value for name, held in vars(self)["_variables"].items()})

    @property
    def children(self) -> NestedMap:
        """The layer's children, by name. They are attributes too, unless a field has the name."""
        self._try_setup()
        return vars(self)["_children"]

    @nn.nowrap
    def create_variable(self, name: str, spec: WeightParams) -> None:
        """Declares a variable, which is then `self.theta.<name>`."""

        def first_value() -> Described:
            init = spec.init if spec.init not in (None, WeightInit()) else self.params_init
            assert init is not None

            def draw(key: jax.Array) -> jax.Array:
                return init.draw(key, spec.shape, spec.dtype)

            for _ in spec.repeat_prefix or ():
                draw = jax.vmap(draw)
            key = self.make_rng("params")
            keys = jax.random.split(key, (*spec.repeat_prefix,)) if spec.repeat_prefix else key
            return Described(draw(keys), dataclasses.replace(spec, init=init))

        collection = NON_TRAINABLE if NON_TRAINABLE in spec.collections else "params"
        vars(self)["_variables"][name] = self.variable(collection, name, first_value)

    @nn.nowrap
    def update_variable(self, name: str, value: jax.Array) -> None:
        """Gives a `non_trainable` variable a new value. Only a training step keeps it."""
        variable = vars(self)["_variables"][name]
        if variable.collection != NON_TRAINABLE:
            raise ValueError(f"{name!r} is trained. Declare it with collections=['non_trainable'].")
        if self.is_mutable_collection(NON_TRAINABLE) and not self.is_initializing():
            variable.value = value

    @nn.nowrap
    def create_child(self, name: str, params: Params[Any]) -> None:
        """Builds a child from the Params of a layer, or of a plain Linen or NNX network."""
        self._keep_child(name, self._build_child(name, params))

    @nn.nowrap
    def create_children(self, name: str, params: Sequence[Params[Any]]) -> None:
        """Builds a list of children, whose paths are `name[0]`, `name[1]` and so on."""
        self._keep_child(name, [self._build_child(f"{name}[{i}]", p) for i, p in enumerate(params)])

    @nn.nowrap
    def add_summary(self, name: str, value: jax.Array) -> None:
        """Logs the mean of `value` as `<layer's path>/<name>`, also from under scan or remat."""
        mean = jnp.mean(jax.lax.stop_gradient(value).astype(jnp.float32))
        self.sow(SUMMARIES, name, mean, reduce_fn=lambda _, last: last, init_fn=lambda: mean)

    @nn.nowrap
    def _build_child(self, name: str, params: Params[Any]) -> nn.Module:
        cls = class_of(params)
        if not (isinstance(cls, type) and issubclass(cls, BaseLayer)):
            return adapt_network(name, params)
        params = filled(params, name=name)
        if params.params_init == WeightInit():
            params.params_init = self.params_init
        return build(params)

    @nn.nowrap
    def _keep_child(self, name: str, child: Any) -> None:
        vars(self)["_children"][name] = child
        if name not in self.__dataclass_fields__:
            vars(self)[name] = child
