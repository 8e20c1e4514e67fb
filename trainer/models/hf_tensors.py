"""Translates between the tensors of a Hugging Face model and the variables of our `Decoder`."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.checkpoints.sources import Recipe
from trainer.core.errors import ConfigError, some
from trainer.layers import Decoder

HEAD = "lm_head.weight"

# Older files hold these constants, which the architecture determines.
_BUFFERS = re.compile(r"\.attn\.(masked_)?bias$|\.rotary_emb\.inv_freq$")


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where a variable is in a tensor: all of it, its transpose, or a third of its last axis."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False
    third: int | None = None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        if self.third is not None:
            return (*self.shape[:-1], 3 * self.shape[-1])
        return self.shape[::-1] if self.transposed else self.shape

    def view(self, tensor: Any) -> Any:
        if self.third is not None:
            return tensor[..., self.third * self.shape[-1] : (self.third + 1) * self.shape[-1]]
        return tensor.T if self.transposed else tensor


def _places(decoder: Decoder) -> dict[str, _Place]:
    """Returns the place of each variable of the unrolled decoder, by path."""
    kv_heads, head, hidden = decoder.block_sizes()
    dim, queries, keys = decoder.dim, head * decoder.num_heads, head * kv_heads
    is_gpt2, vocabulary = decoder.rotary is None, decoder.vocab_size or 0
    column = 0 if is_gpt2 else 1
    # Each of our layers, its name in GPT-2 and in Llama, and its shape.
    block = [
        ("attention_norm", ("ln_1", "input_layernorm"), (dim,)),
        ("attention/query", ("attn.c_attn", "self_attn.q_proj"), (dim, queries)),
        ("attention/key", ("attn.c_attn", "self_attn.k_proj"), (dim, keys)),
        ("attention/value", ("attn.c_attn", "self_attn.v_proj"), (dim, keys)),
        ("attention/output", ("attn.c_proj", "self_attn.o_proj"), (queries, dim)),
        ("feed_forward_norm", ("ln_2", "post_attention_layernorm"), (dim,)),
        ("feed_forward/gate", ("", "mlp.gate_proj"), (dim, hidden)),
        ("feed_forward/up", ("mlp.c_fc", "mlp.up_proj"), (dim, hidden)),
        ("feed_forward/down", ("mlp.c_proj", "mlp.down_proj"), (hidden, dim)),
    ]
    thirds = {"query": 0, "key": 1, "value": 2} if is_gpt2 else {}
    layers = [
        (f"transformer/layers[{i}]/{ours}", f"{('h', 'layers')[column]}.{i}.{names[column]}", shape)
        for i in range(decoder.num_layers)
        for ours, names, shape in block
        if names[column]
    ]
    root = ("transformer.", "model.")[column]
    table = root + ("wte.weight", "embed_tokens.weight")[column]
    places = {"embedding/emb_var": _Place(table, (vocabulary, dim))}
    if is_gpt2:
        places["positions/emb_var"] = _Place(f"{root}wpe.weight", (decoder.max_len or 0, dim))
    for path, name, shape in [*layers, ("final_norm", ("ln_f", "norm")[column], (dim,))]:
        is_matrix, third = len(shape) == 2, thirds.get(path.rpartition("/")[2])
        weight = _Place(f"{root}{name}.weight", shape, is_matrix and not is_gpt2, third)
        places[f"{path}/{'w' if is_matrix else 'scale'}"] = weight
        if is_gpt2 or (is_matrix and decoder.use_bias):
            places[f"{path}/b"] = _Place(f"{root}{name}.bias", shape[-1:], third=third)
    if not decoder.tie_embeddings:
        places["output/w"] = _Place(HEAD, (dim, vocabulary), transposed=True)
    return places


def _stacked(path: str) -> tuple[str, int | None]:
    """Returns the path that a variable has under scan, and its index in that stack."""
    match = re.search(r"\[(\d+)\]", path)
    return (path.replace(match[0], ""), int(match[1])) if match else (path, None)


def recipes(decoder: Decoder, shapes: Mapping[str, Any], title: str) -> dict[str, Recipe]:
    """Returns how to make each variable from stored tensors, and refuses any that don't fit."""
    groups: dict[str, list[_Place]] = {}
    for path, place in _places(decoder).items():
        # A file may lack the root's name, and may hold a tied table under the head's name.
        names = [place.name, place.name.partition(".")[2]]
        names += [HEAD] if decoder.tie_embeddings and path == "embedding/emb_var" else []
        name = next((name for name in names if name in shapes), None)
        if name is None:
            raise ConfigError(
                f"{title} lacks the tensor {place.name}, which its config.json needs."
            )
        found = shapes[name]
        if found.shape != place.stored_shape or not jnp.issubdtype(found.dtype, jnp.floating):
            raise ConfigError(
                f"{title} has {name} as {found.dtype}{list(found.shape)}, but its config.json "
                f"needs floats of shape {list(place.stored_shape)}."
            )
        key = _stacked(path)[0] if decoder.scan_layers else path
        groups.setdefault(key, []).append(dataclasses.replace(place, name=name))
    known = {HEAD, *(place.name for group in groups.values() for place in group)}
    if extra := [name for name in shapes if name not in known and not _BUFFERS.search(name)]:
        raise ConfigError(f"{title} has tensors that its architecture does not: {some(extra)}.")
    return {
        path: Recipe(
            tuple(place.name for place in group),
            functools.partial(_stack, group[0]) if "/layers/" in path else group[0].view,
        )
        for path, group in groups.items()
    }


def _stack(place: _Place, *layers: jax.Array) -> jax.Array:
    return jnp.stack([place.view(tensor) for tensor in layers])


def tensors(decoder: Decoder, variables: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Returns the float32 tensors for `transformers`. Biases that GPT-2 needs and we lack are 0."""
    found: dict[str, np.ndarray] = {}
    for path, place in _places(decoder).items():
        path, index = _stacked(path) if decoder.scan_layers else (path, None)
        tensor = found.setdefault(place.name, np.zeros(place.stored_shape, np.float32))
        if path in variables or not path.endswith("/b"):
            value = np.asarray(variables[path])
            place.view(tensor)[...] = value if index is None else value[index]
    return found
