"""Translates between a Hugging Face config.json and the fields of our `Decoder`.

The defaults for absent keys are those of `transformers`.
"""

import json
from collections.abc import Mapping
from typing import Any

from trainer.config import Params
from trainer.config.params import class_of
from trainer.core.errors import ConfigError
from trainer.layers import Decoder, LayerNorm, RmsNorm, Rotary

_ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
}
# An export writes the last name of each.
_ACTIVATIONS = {
    "gelu_pytorch_tanh": "gelu",
    "gelu_fast": "gelu",
    "gelu_new": "gelu",
    "gelu": "gelu_exact",
    "swish": "silu",
    "silu": "silu",
    "relu": "relu",
    "tanh": "tanh",
}


class _Settings:
    """Checked access to a config.json, or to an object in it."""

    def __init__(self, values: Mapping[str, Any], title: str, prefix: str = "") -> None:
        self.values, self._title, self._prefix = values, title, prefix

    def unsupported(self, key: str, supported: str) -> ConfigError:
        value = json.dumps(self.values.get(key))[:200]
        return ConfigError(
            f"{self._title} has {self._prefix}{key}={value} in its config.json, which is not "
            f"supported. It must be {supported}."
        )

    def choice(self, key: str, default: Any, *others: Any) -> Any:
        if (value := self.values.get(key, default)) not in (default, *others):
            raise self.unsupported(key, " or ".join(map(json.dumps, [default, *others])))
        return value

    def number(self, key: str, default: float | None = None, *, whole: bool = False) -> Any:
        value = default if self.values.get(key) is None else self.values[key]
        if type(value) not in ((int,) if whole else (int, float)) or not value > 0:  # type: ignore[operator]
            raise self.unsupported(key, f"a {'whole ' if whole else ''}number above 0")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        return self.number(key, default, whole=True)

    def activation(self, key: str, default: str) -> str:
        return _ACTIVATIONS[self.choice(key, default, *(_ACTIVATIONS.keys() - {default}))]

    def part(self, key: str) -> "_Settings":
        if not isinstance(self.values.get(key) or {}, dict):
            raise self.unsupported(key, "an object or null")
        return _Settings(self.values.get(key) or {}, self._title, f"{key}.")


def decoder_fields(config: Mapping[str, Any], title: str) -> dict[str, Any]:
    """Returns the fields of the `Decoder` that computes what `config` describes, or refuses it."""
    settings = _Settings(config, title)
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in _ARCHITECTURES:
        raise settings.unsupported("model_type", f"one of {', '.join(_ARCHITECTURES)}")
    settings.choice("architectures", [_ARCHITECTURES[kind]], None)
    for key in ("quantization_config", "auto_map"):
        settings.choice(key, None)
    settings.choice("pruned_heads", {}, None)
    return _gpt2(settings) if kind == "gpt2" else _llama(settings)


def attention_window(config: Mapping[str, Any], title: str) -> int | None:
    """Returns the length up to which a sliding window equals full attention, if there is one."""
    if config["model_type"] != "mistral" or config.get("sliding_window", 4096) is None:
        return None
    return _Settings(config, title).size("sliding_window", 4096)


def _gpt2(settings: _Settings) -> dict[str, Any]:
    settings.choice("scale_attn_weights", True)
    settings.choice("scale_attn_by_inverse_layer_idx", False)
    settings.choice("add_cross_attention", False)
    dim, epsilon = settings.size("n_embd", 768), settings.number("layer_norm_epsilon", 1e-5)
    return {
        "vocab_size": settings.size("vocab_size", 50257),
        "max_len": settings.size("n_positions", 1024),
        "dim": dim,
        "num_layers": settings.size("n_layer", 12),
        "num_heads": settings.size("n_head", 12),
        "hidden_dim": settings.size("n_inner", 4 * dim),
        "activation": settings.activation("activation_function", "gelu_new"),
        "norm": Params(LayerNorm, epsilon=epsilon, use_bias=True),
        "use_bias": True,
        "tie_embeddings": settings.choice("tie_word_embeddings", True, False),
    }


def _llama(settings: _Settings) -> dict[str, Any]:
    settings.choice("rope_interleaved", False)
    settings.choice("partial_rotary_factor", 1.0, None)
    use_bias = settings.choice("attention_bias", False, True)
    if settings.values.get("mlp_bias", False) != use_bias:
        raise settings.unsupported("mlp_bias", f"equal to attention_bias={json.dumps(use_bias)}")
    dim, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    is_mistral = settings.values["model_type"] == "mistral"
    return {
        "vocab_size": settings.size("vocab_size"),
        "dim": dim,
        "num_layers": settings.size("num_hidden_layers"),
        "num_heads": heads,
        "num_kv_heads": settings.size("num_key_value_heads", 8 if is_mistral else heads),
        "head_dim": settings.size("head_dim", dim // heads),
        "hidden_dim": settings.size("intermediate_size"),
        "activation": settings.activation("hidden_act", "silu"),
        "gated": True,
        "norm": Params(RmsNorm, epsilon=settings.number("rms_norm_eps", 1e-6)),
        "rotary": _rotary(settings),
        "use_bias": use_bias,
        "tie_embeddings": settings.choice("tie_word_embeddings", False, True),
    }


def _rotary(settings: _Settings) -> Params[Rotary]:
    # `transformers` 5 moved `rope_scaling` and `rope_theta` into `rope_parameters`.
    rope = settings.part(
        "rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters"
    )
    rope.choice("partial_rotary_factor", 1.0, None)
    rotary = Params(Rotary, base=rope.number("rope_theta", settings.number("rope_theta", 10_000)))
    key = "rope_type" if "rope_type" in rope.values else "type"
    kind = rope.choice(key, "default", "linear", "llama3")
    if kind == "linear":  # No wavelength is below 2π, so all are stretched.
        rotary.Set(stretch=rope.number("factor"), stretch_above=2, stretch_below=1)
    elif kind == "llama3":
        length = rope.number("original_max_position_embeddings")
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if high <= low:
            raise rope.unsupported("high_freq_factor", f"above low_freq_factor={low}")
        rotary.Set(
            stretch=rope.number("factor"), stretch_above=length / low, stretch_below=length / high
        )
    return rotary


def config_of(decoder: Decoder, length: int) -> dict[str, Any]:
    """Returns the config.json of a decoder in GPT-2's or Llama's form, and refuses any other."""
    kv_heads, head_dim, hidden_dim = decoder.block_sizes()
    is_llama = decoder.rotary is not None
    needs = {
        "ngrammer=null": decoder.ngrammer is None,
        f"gated={json.dumps(is_llama)}": decoder.gated == is_llama,
    }
    norm = RmsNorm if is_llama else LayerNorm
    needs[f"norm={norm.__name__}"] = class_of(decoder.norm) is norm
    if not is_llama:
        needs["num_kv_heads=null"] = kv_heads == decoder.num_heads
        needs["head_dim=null"] = head_dim * decoder.num_heads == decoder.dim
    if unmet := [decoder.param_path(need) for need, is_met in needs.items() if not is_met]:
        raise ConfigError(
            f"transformers has no class for this model. {'Llama' if is_llama else 'GPT-2'}'s "
            f"would need {', '.join(unmet)}. Use --format safetensors."
        )
    activation = {ours: theirs for theirs, ours in _ACTIVATIONS.items()}[decoder.activation]
    kind = "llama" if is_llama else "gpt2"
    shared = {
        "model_type": kind,
        "architectures": [_ARCHITECTURES[kind]],
        "vocab_size": decoder.vocab_size,
        "tie_word_embeddings": decoder.tie_embeddings,
    }
    if decoder.rotary is None:
        return shared | {
            "n_positions": decoder.max_len,
            "n_embd": decoder.dim,
            "n_layer": decoder.num_layers,
            "n_head": decoder.num_heads,
            "n_inner": hidden_dim,
            "activation_function": activation,
            "layer_norm_epsilon": decoder.norm.epsilon,
            "embd_pdrop": decoder.dropout,
            "resid_pdrop": decoder.dropout,
            "attn_pdrop": 0.0,
        }
    return shared | {
        "max_position_embeddings": length,
        "hidden_size": decoder.dim,
        "num_hidden_layers": decoder.num_layers,
        "num_attention_heads": decoder.num_heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "intermediate_size": hidden_dim,
        "hidden_act": activation,
        "rms_norm_eps": decoder.norm.epsilon,
        "attention_bias": decoder.use_bias,
        "mlp_bias": decoder.use_bias,
        "rope_theta": decoder.rotary.base,
        "rope_scaling": _rope_scaling(decoder.rotary),
    }


def _rope_scaling(rotary: Params[Rotary]) -> dict[str, Any] | None:
    if rotary.stretch is None:
        return None
    length = max(1, round(rotary.stretch_above))
    return {
        "rope_type": "llama3",
        "factor": float(rotary.stretch),
        "original_max_position_embeddings": length,
        "low_freq_factor": length / rotary.stretch_above,
        "high_freq_factor": length / rotary.stretch_below,
    }
