"""Images in MNIST's file format."""

import dataclasses
import re
from pathlib import Path

import numpy as np

from trainer.config import FilePath
from trainer.core.errors import DataError
from trainer.data import array_files, labelled, splits
from trainer.data.images import BaseImages
from trainer.data.labelled import Loaded
from trainer.data.splits import Arrays, Split


class Idx(BaseImages):
    """A folder with the four IDX files of MNIST, Fashion-MNIST or their like, gzipped or not.

    Attributes:
        path: The folder. Its `train` files are the train split, and its `t10k` files are `eval`.
        eval_paths: More eval sets by name, each a folder with `t10k` files.
    """

    path: FilePath | None = None
    eval_paths: dict[str, FilePath] = dataclasses.field(default_factory=dict)

    def validate(self) -> None:
        self._check_eval_names("eval_paths", self.eval_paths, holds_out=False)

    def fingerprint(self) -> str:
        return splits.digest(self._train[np.arange(len(self._train))])

    def _load(self) -> Loaded:
        path = self._required("path", "FOLDER")
        images, labels = self._read_pair("path", path, "train")
        count = int(labels.max()) + 1
        folders = {"eval": ("path", path)}
        folders |= {name: (f"eval_paths.{name}", p) for name, p in self.eval_paths.items()}
        evals: dict[str, Split] = {}
        for name, (field, folder) in folders.items():
            inputs, classes = self._read_pair(field, folder, "t10k|test")
            source = f"The test set in {folder}"
            labelled.check_classes(classes, count, source, "Are the files of one data set?")
            evals[name] = Arrays(inputs=labelled.conformed(inputs, images, source), labels=classes)
        return Loaded(Arrays(inputs=images, labels=labels), evals, range(count))

    def _read_pair(self, field: str, folder: str, split: str) -> tuple[np.ndarray, np.ndarray]:
        files = [self._find(field, Path(folder), split, kind) for kind in ("images", "labels")]
        images, labels = map(array_files.read_idx, files)
        if images.ndim < 2 or labels.shape != images.shape[:1]:
            raise DataError(
                f"{files[0]} has shape {list(images.shape)} and {files[1]} {list(labels.shape)}, "
                "but there must be one label for each image."
            )
        return images, labels.astype(np.int32)

    def _find(self, field: str, folder: Path, split: str, kind: str) -> Path:
        pattern = re.compile(rf"(\w[\w-]*-)?({split})-{kind}[-.]idx\d-ubyte(\.gz)?")
        files = sorted(folder.iterdir()) if folder.is_dir() else []
        # By their prefix, since one file may be there both packed and unpacked.
        found = {m[1]: f for f in files if f.is_file() and (m := pattern.fullmatch(f.name))}
        if len(found) == 1:
            return next(iter(found.values()))
        name = f"{split.split('|')[0]}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
        problem = f"has {'more than one' if found else 'no'} {name}" if folder.is_dir() else None
        raise DataError(
            f"{self.param_path(field)}={folder} {problem or 'is not a folder'}. "
            "Give the folder that holds the IDX files of one data set, gzipped or not."
        )
