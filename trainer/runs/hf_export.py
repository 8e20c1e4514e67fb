"""Writes a language model as a folder that `transformers` loads."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.numpy

from trainer.checkpoints.sources import Checkpoint
from trainer.config import dumping
from trainer.core.console import say
from trainer.core.errors import ConfigError, RunError, some
from trainer.core.files import TEMPORARY_PREFIX, set_usual_mode
from trainer.core.hub import ModelFiles
from trainer.data import BaseData, Mixture, Text
from trainer.data.tokenizer import Tokenizer
from trainer.models import PretrainedLm, TransformerLm, hf_configs, hf_tensors
from trainer.runs.changes import differences, under
from trainer.runs.experiment import build_experiment
from trainer.runs.exporting import read_variables, say_what_is_used
from trainer.runs.loading import HOOKS, with_overrides
from trainer.runs.trained import saved_params
from trainer.runs.workdir import Workdir

_TOKENIZER_FILES = ("special_tokens_map.json", "chat_template.jinja")


def export_hf(
    workdir: str, out: Path, step: int | None, ema: bool, overrides: Sequence[str] = ()
) -> Path:
    """Writes the config, the tokenizer and float32 weights with any adapters merged.

    The overrides may only say where files have moved to.
    """
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(f"{out} exists and is not an empty folder. Choose another name.")
    store = Workdir.existing(workdir).store
    texts, tensors = store.load(lambda saved: _convert(saved, ema, overrides), step)[0]
    # Until all is written the files stand in a hidden folder, and the config comes out last.
    temporary = out / f"{TEMPORARY_PREFIX}{os.getpid()}"
    try:
        temporary.mkdir(parents=True)
        safetensors.numpy.save_file(tensors, temporary / "model.safetensors", {"format": "pt"})
        for name, content in texts.items():
            (temporary / name).write_bytes(content)
        for file in sorted(temporary.iterdir(), key=lambda file: file.name == "config.json"):
            set_usual_mode(file)
            file.replace(out / file.name)
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(f"Could not write {out}: {error}.") from None
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
    return out


def _convert(
    checkpoint: Checkpoint, ema: bool, overrides: Sequence[str]
) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Returns the small files by name, and the tensors. It reads none of the training data."""
    experiment = build_experiment(with_overrides(saved_params(checkpoint, overrides), overrides))
    changes = differences(checkpoint.manifest.run["settings"], dumping.to_plain(experiment.params))
    others = [change for change in changes if not (change.is_move or under([change], *HOOKS))]
    if overrides and others:
        raise ConfigError(f"An export takes only the new paths of moved files: {some(others)}.")
    model, text = experiment.model.Instantiate(), _text_of(experiment.data.Instantiate())
    if type(model) not in (TransformerLm, PretrainedLm):
        raise ConfigError(
            f"--format hf needs a TransformerLm or a PretrainedLm, and this model is a "
            f"{type(model).__name__}. Use --format safetensors."
        )
    decoder: Any
    if isinstance(model, PretrainedLm):
        decoder, source = model.decoder().Instantiate(), model.files()
        config, files = source.config(), _copies(source, "generation_config.json")
    else:
        sizes = {"vocab_size": "embedding", "max_len": "positions"}
        tables = {k: checkpoint.shapes.get(f"variables/{v}/emb_var") for k, v in sizes.items()}
        decoder = model.params.Instantiate(**{k: t.shape[0] for k, t in tables.items() if t})
        config, files = hf_configs.config_of(decoder, text.seq_len if text else 2048), {}
        config |= {"bos_token_id": None, "eos_token_id": text.codec.eos_id if text else None}
    config |= dict.fromkeys(("dtype", "torch_dtype"), "float32")
    files |= {"config.json": _json(config), **_tokenizer_files(text)}
    variables = read_variables(checkpoint, ema)
    if model.lora is not None:
        variables = model.lora.Instantiate().merged(variables)
    say_what_is_used(checkpoint.manifest.step, ema)
    return files, hf_tensors.tensors(decoder, variables)


def _text_of(data: BaseData) -> Text | None:
    if isinstance(data, Mixture):
        return _text_of(next(iter(data.sources.values())).Instantiate())
    return data if isinstance(data, Text) else None


def _tokenizer_files(text: Text | None) -> dict[str, bytes]:
    if text is None or text.vocab_size is not None:
        say("The data has no tokenizer, so the folder has none.")
        return {}
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    if not isinstance(codec := text.codec, Tokenizer):
        return {
            "tokenizer.json": _json(_byte_tokenizer()),
            "tokenizer_config.json": _json(settings),
        }
    files = _copies(codec.files, *_TOKENIZER_FILES) | {"tokenizer.json": codec.file.read_bytes()}
    given = codec.files.settings("tokenizer_config.json")
    if codec.eos_id is not None and (text.eos_token or "eos_token" not in given):
        given["eos_token"] = text.eos_token or codec.decode([codec.eos_id])
    return files | {"tokenizer_config.json": _json(settings | given)}


def _byte_tokenizer() -> dict[str, Any]:
    """Returns a tokenizer.json whose ids are the bytes of UTF-8."""
    # A byte-level vocabulary spells each byte that is not a visible character as one from 256 on.
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    letters = [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    vocabulary = {letter: byte for byte, letter in enumerate(letters)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def _copies(source: ModelFiles, *names: str) -> dict[str, bytes]:
    return {name: file.read_bytes() for name in names if (file := source.find(name))}


def _json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
