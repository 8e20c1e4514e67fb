"""Text for language models."""

import dataclasses
import functools
import itertools
import sysconfig
from pathlib import Path
from typing import Annotated, Literal

import jax
import numpy as np

from trainer.config import FilePath, PositiveInt, Range
from trainer.config.marks import IsPath
from trainer.core.errors import DataError
from trainer.data import base, corpus, documents, reading, splits, text_codecs
from trainer.data.base import BaseData, EvalFraction, ExampleSpec
from trainer.data.splits import Batch, Split

MASKS = {"weights": np.float32, "segment_ids": np.int32, "positions": np.int32}


class Text(BaseData):
    """Text, tokenized once and cut into windows. The labels are the next tokens.

    A plain file is one document, and so is each record of JSON Lines. Documents are packed end
    to end, and `segment_ids` keeps attention from crossing their borders.

    Attributes:
        path: A file, a folder or a glob, of plain text, JSON Lines (.jsonl), token ids (.npy,
            .bin) or TFDS shards. Files may be gzipped. Unset, it is the source of Python's
            standard library.
        seq_len: The number of tokens in an example.
        tokenizer: A model on the Hugging Face hub, a folder or a tokenizer.json. Unset, the
            tokens are the bytes of UTF-8.
        eos_token: The token that ends each document, for a tokenizer that does not name it.
        eval_fraction: The share of the tokens, at the end, that is held out as the set `eval`.
        eval_paths: More eval sets by name, each a file, a folder or a glob.
        text_field: The field of a record that holds its text.
        encoding: The encoding of the files. Unset, UTF-8, UTF-16 and Windows-1252 are told apart.
        vocab_size: The size of the vocabulary, for token ids that come without their tokenizer.
        token_dtype: The type of the ids in .bin files, which are little-endian.
    """

    path: FilePath | None = None
    seq_len: PositiveInt = 64
    tokenizer: Annotated[str, IsPath(or_name=True)] | None = None
    eos_token: str | None = None
    eval_fraction: EvalFraction | None = 0.1
    eval_paths: dict[str, FilePath] = dataclasses.field(default_factory=dict)
    text_field: str = "text"
    encoding: reading.Encoding | None = None
    vocab_size: Annotated[int, Range(above=0, below=2**31)] | None = None
    token_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None

    def validate(self) -> None:
        self._check_eval_names("eval_paths", self.eval_paths, holds_out=bool(self.eval_fraction))
        if self.vocab_size is not None and self.tokenizer is not None:
            raise self.invalid("vocab_size", "is decided by the tokenizer. Set it to null.")
        if self.eos_token is not None and self.tokenizer is None:
            raise self.invalid(
                "eos_token", f"has no effect without {self.param_path('tokenizer')}."
            )

    @functools.cached_property
    def codec(self) -> text_codecs.Codec:
        """Turns text into this data's ids, and back. It does not read the corpus."""
        if self.tokenizer is not None:
            from trainer.data.tokenizer import Tokenizer

            return Tokenizer(self.tokenizer, self.eos_token, self.param_path)
        if self.vocab_size is not None:
            return text_codecs.Numerals(self.vocab_size)
        return text_codecs.Bytes()

    def example_spec(self) -> ExampleSpec:
        dtypes = {"inputs": np.int32, "labels": np.int32} | (MASKS if self._masked else {})
        arrays = {name: jax.ShapeDtypeStruct((self.seq_len,), d) for name, d in dtypes.items()}
        return ExampleSpec(arrays, self.count_classes())

    def count_classes(self) -> int:
        return self.codec.vocab_size

    def train_split(self) -> Split:
        return self._windows(self._corpus, "path", self.path, 0, self._cut)

    def eval_split(self) -> Split | None:
        if self.eval_fraction is None:
            return None
        self.epoch_size()  # If there is too little to train on, that is the thing to report.
        return self._windows(self._corpus, "path", self.path, self._cut, len(self._corpus.tokens))

    def eval_splits(self) -> dict[str, Split]:
        return super().eval_splits() | self._named_evals

    def fingerprint(self) -> str:
        layout = (self.seq_len, self._cut, self.epoch_size(), self.codec.vocab_size)
        return splits.digest(self._corpus.content_hash, layout)

    def describe(self, batch: Batch) -> str:
        lines = ["The loss is on the tokens in «». Each line is one document."]
        for row in range(len(batch["inputs"])):
            lines.append(f"example {row}")
            lines += self._describe_example({name: array[row] for name, array in batch.items()})
        return "\n".join(lines)

    def _describe_example(self, example: Batch) -> list[str]:
        ones = np.ones(len(example["inputs"]), np.int32)
        tokens = [example["inputs"][0], *example["labels"]]
        scored = [False, *(example.get("weights", ones) > 0)]
        segments = list(example.get("segment_ids", ones))
        # The last label is never an input, so it has no segment, and matters only if it is scored.
        segments += segments[-1:] * bool(scored[-1])
        lines = []
        for segment, places in itertools.groupby(range(len(segments)), segments.__getitem__):
            line = "" if segment else f"({segments.count(0)} tokens of padding)"
            for has_loss, run in itertools.groupby(places if segment else [], scored.__getitem__):
                text = base.printable(self.codec.decode(tokens[place] for place in run))
                text = text.replace("«", "\\xab").replace("»", "\\xbb")
                line += f"«{text}»" if has_loss else text
            lines.append(f"  {line}")
        return lines

    @functools.cached_property
    def _masked(self) -> bool:
        return any(map(_has_documents, [self.path, *self.eval_paths.values()]))

    @functools.cached_property
    def _files(self) -> dict[str, list[Path]]:
        """The files of each field that names some."""
        paths = {"path": self.path} | {f"eval_paths.{k}": v for k, v in self.eval_paths.items()}
        files = {
            field: reading.find_files(path, self.param_path(field))
            if path
            else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
            for field, path in paths.items()
        }
        every = list(itertools.chain(*files.values()))
        if self.text_field != "text" and not any(map(documents.has_records, every)):
            raise self.invalid("text_field", "has no effect, as no file's name ends in .jsonl.")
        if self.token_dtype is not None and ".bin" not in map(reading.suffix_of, every):
            raise self.invalid("token_dtype", "has no effect, as no file's name ends in .bin.")
        return files

    def _prepare(self, field: str, path: str | None) -> corpus.Corpus:
        reader = documents.Reader(
            vocab_size=self.codec.vocab_size,
            takes_text=self.vocab_size is None,
            text_field=self.text_field,
            encoding=self.encoding,
            token_dtype=self.token_dtype,
            param_path=self.param_path,
        )
        return corpus.prepare(self._files[field], reader, self.codec, joined=path is None)

    @functools.cached_property
    def _corpus(self) -> corpus.Corpus:
        return self._prepare("path", self.path)

    @functools.cached_property
    def _cut(self) -> int:
        """Where the train split ends."""
        size, starts = len(self._corpus.tokens), self._corpus.starts
        if self.eval_fraction is None:
            return size
        cut = base.train_size(size, self.eval_fraction)
        if self._corpus.has_prompts:
            cut = int(starts[starts.searchsorted(cut, side="right") - 1])
        return cut

    @functools.cached_property
    def _named_evals(self) -> dict[str, Split]:
        found = {}
        for name, path in self.eval_paths.items():
            text = self._prepare(f"eval_paths.{name}", path)
            found[name] = self._windows(text, f"eval_paths.{name}", path, 0, len(text.tokens))
        return found

    def _windows(
        self, text: corpus.Corpus, field: str, path: str | None, start: int, stop: int
    ) -> Split:
        padded = _has_documents(path)
        windows = corpus.Windows(
            text, start, stop, self.seq_len, padded=padded, masked=self._masked
        )
        if len(windows):
            return windows
        size, fixes = len(text.tokens), ["Use more text"]
        problem = f"it has {stop - start} tokens"
        if stop - start < size:
            problem = (
                f"its {'eval' if start else 'train'} split has {stop - start} of {size} tokens"
            )
            fixes.append(f"change {self.param_path('eval_fraction')} (null turns it off)")
        if padded:
            problem += ", with none to predict"
        else:
            problem += f", and one window takes {self.seq_len + 1}"
            fixes += [f"lower {self.param_path('seq_len')}"] * (stop - start > 1)
        setting = f"{self.param_path(field)}={path or 'null'}"
        raise DataError(f"{setting} is too short: {problem}. {', or '.join(fixes)}.")


def _has_documents(path: str | None) -> bool:
    """Tells from its name alone whether a path can hold more than one document."""
    return path is not None and (reading.is_many(path) or documents.has_records(path))
