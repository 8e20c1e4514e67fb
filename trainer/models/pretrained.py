"""Language models whose architecture and first weights are in Hugging Face's format."""

from collections.abc import Mapping
from typing import Annotated, Any

import flax.linen as nn
import jax
import numpy as np

from trainer.checkpoints.sources import Safetensors
from trainer.config import Params
from trainer.config.marks import IsPath
from trainer.core.console import say
from trainer.core.errors import ConfigError
from trainer.core.hub import ModelFiles
from trainer.data import ExampleSpec
from trainer.layers.linear import DropoutRate
from trainer.layers.stack import Remat
from trainer.models import hf_configs, hf_tensors
from trainer.models.base import BaseModel, Pretrained
from trainer.models.language import TransformerLm, require_tokens

_DROPOUTS = ("embd_pdrop", "resid_pdrop", "attn_pdrop", "attention_dropout")


class PretrainedLm(BaseModel):
    """A GPT-2, Llama or Mistral model, as a `TransformerLm` with the same variable paths.

    Attributes:
        name: A model on the Hugging Face hub, or a folder with config.json and safetensors files.
        dropout: As in `TransformerLm`. The rates in config.json are not used.
        scan_layers: As in `TransformerLm`.
        remat: As in `TransformerLm`.
        fuse_attention: As in `TransformerLm`.
    """

    _field_hints = {"name": Annotated[str, IsPath(or_name=True)] | None}

    dropout: DropoutRate = 0.0
    scan_layers: bool = False
    remat: Remat = None
    fuse_attention: bool = True

    def validate(self) -> None:
        self.refuse_unless(False, "variables that start at random", "params_init")

    @nn.nowrap
    def files(self) -> ModelFiles:
        """Returns the model's files."""
        if self.name is None:
            path = self.param_path("name")
            raise ConfigError(
                f"{path} is not set. Add {path}=FOLDER, or a model on the hub, such as "
                f"{path}=openai-community/gpt2."
            )
        return ModelFiles(self.name, self.param_path("name"))

    @nn.nowrap
    def decoder(self) -> Params[Any]:
        """Returns the Params of the `TransformerLm` that config.json describes."""
        files = self.files()
        config = files.config()
        own = ("name", "lora", "dropout", "scan_layers", "remat", "fuse_attention")
        params: Any = Params(_Loaded, **hf_configs.decoder_fields(config, files.title))
        # Messages should name its fields as they would this model's.
        vars(params)["_place"] = vars(self.params).get("_place", (None, ""))
        return params.Set(
            window=hf_configs.attention_window(config, files.title),
            **{name: getattr(self, name) for name in own},
        )

    @nn.nowrap
    def check_mesh(self, sizes: Mapping[str, int]) -> None:
        self.decoder().Instantiate().check_mesh(sizes)

    @nn.nowrap
    def fit_to_data(self, example: ExampleSpec) -> Params[Any]:
        require_tokens(self, example)
        params = self.decoder()
        if (example.num_classes or 0) > params.vocab_size:
            raise self.invalid(
                "name",
                f"knows {params.vocab_size} tokens, but the data has {example.num_classes}. "
                "Set data.tokenizer to the model's own.",
            )
        limit, length = params.Instantiate().longest_input(), example.arrays["inputs"].shape[0]
        if length > (limit or length):
            raise self.invalid(
                "name", f"takes up to {limit} tokens, not {length}. Lower data.seq_len."
            )
        return params


class _Loaded(TransformerLm):
    """What a `PretrainedLm` becomes. `window` is that of sliding-window attention, if any."""

    window: int | None = None

    @nn.nowrap
    def longest_input(self) -> int | None:
        return self.window or self.max_len

    @nn.nowrap
    def _pretrained(self) -> Pretrained:
        files = ModelFiles(self.name or "", self.param_path("name"))
        source, config = Safetensors(files.weights()), files.config()
        recipes = hf_tensors.recipes(self, source.shapes, files.title)
        if self.tie_embeddings and hf_tensors.HEAD in source.shapes:
            host = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
            (table,) = recipes["embedding/emb_var"].names
            both = source.read(dict.fromkeys([table, hf_tensors.HEAD], host))
            if not np.array_equal(both[table], both[hf_tensors.HEAD]):
                raise ConfigError(
                    f"{files.title} has tied embeddings, but its {hf_tensors.HEAD} differs from "
                    f'{table}. Put "tie_word_embeddings": false in its config.json.'
                )
        if rates := [f"{key}={config[key]}" for key in _DROPOUTS if config.get(key)]:
            ours = f"{self.param_path('dropout')}={self.dropout:g}"
            say(f"Training uses {ours}, and not config.json's {', '.join(rates)}.")
        return Pretrained(files.name, source, recipes)
