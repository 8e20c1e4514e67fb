"""Hugging Face tokenizers, from the hub or from disk."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from trainer.core import extras
from trainer.core.errors import ConfigError, DataError
from trainer.core.hub import ModelFiles
from trainer.data import cache, splits
from trainer.data.text_codecs import Codec


class Tokenizer(Codec):
    """A tokenizer.json. The files beside it tell which token ends a document.

    Attributes:
        file: The tokenizer.json.
        files: The files beside it.

    Args:
        name: A model on the hub, a folder, or the file itself.
        eos_token: Takes the place of the end token that those files name.
        param_path: Gives the full path of a field of `Text`, for messages.
    """

    def __init__(self, name: str, eos_token: str | None, param_path: Callable[[str], str]) -> None:
        self._setting = f"{param_path('tokenizer')}={name}"
        tokenizers = extras.require("tokenizers", extra="hf", needed_by=self._setting)
        is_file = os.path.isfile(name) or (name.endswith(".json") and not os.path.isdir(name))
        place = os.path.dirname(os.path.abspath(name)) if is_file else name
        self.files = ModelFiles(place, param_path("tokenizer"))
        file = self.files.find(os.path.basename(name) if is_file else "tokenizer.json")
        if file is None:
            raise ConfigError(
                f"{self._setting} is neither a tokenizer.json, a folder that has one, nor a model "
                "with one that could be fetched from the hub. Check the name and the network."
            )
        self.file = file
        try:
            loaded = tokenizers.Tokenizer.from_str(file.read_text("utf-8-sig"))
            self._tokenizer, self._plain = _without_padding(loaded)
        except Exception as error:  # The library raises nothing narrower.
            raise ConfigError(f"{self._setting}: cannot read {file}: {error}.") from None
        self.vocab_size = max(self._tokenizer.get_vocab().values(), default=0) + 1
        self.prefix, suffix = self._special_tokens()
        if eos_token is None:
            self.eos_id = self._configured_eos(default=suffix[-1] if suffix else None)
        else:
            self.eos_id = self._tokenizer.token_to_id(eos_token)
            if self.eos_id is None:
                raise ConfigError(
                    f"{param_path('eos_token')}={eos_token} is not a token of {self._setting}."
                )
        self.identity = splits.digest(cache.content_hash([file]), self.eos_id)

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        try:
            found = self._tokenizer.encode_batch(
                list(texts), add_special_tokens=False, **self._plain
            )
        except Exception as error:
            raise DataError(f"{self._setting} cannot encode the text: {error}.") from None
        return [np.array(encoding.ids, np.uint32) for encoding in found]

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode(list(map(int, ids)), skip_special_tokens=False)

    def encode_prompt(self, text: str) -> list[int]:
        # A model needs a token to go on from, and what follows an end token is a new document.
        return super().encode_prompt(text) or ([] if self.eos_id is None else [self.eos_id])

    def _special_tokens(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns what the tokenizer's template puts before a text, and after it."""
        if not (added := tuple(self._tokenizer.encode("", **self._plain).ids)):
            return (), ()
        ids, text = tuple(self._tokenizer.encode("a", **self._plain).ids), tuple(self.encode("a"))
        cuts = range(len(added), -1, -1)
        cut = next((n for n in cuts if added[:n] + text + added[n:] == ids), len(added))
        return added[:cut], added[cut:]

    def _configured_eos(self, default: int | None) -> int | None:
        token = self.files.settings("tokenizer_config.json").get("eos_token")
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str) and (found := self._tokenizer.token_to_id(token)) is not None:
            return found
        found = self.files.settings("config.json").get("eos_token_id")
        found = found[0] if isinstance(found, list) and found else found
        return found if isinstance(found, int) and 0 <= found < self.vocab_size else default


def _without_padding(loaded: Any) -> tuple[Any, dict[str, Any]]:
    """Returns an encoder, and the arguments that keep it from padding or cutting a text."""
    if hasattr(loaded, "compile"):
        return loaded.compile(), {"padding": None, "truncation": None}
    loaded.no_padding()  # Before tokenizers 1.0, which `transformers` may still require.
    loaded.no_truncation()
    return loaded, {}
