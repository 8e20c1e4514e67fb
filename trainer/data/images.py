"""Labelled inputs that may be images: their augmentation, scaling and display."""

from typing import Any

import numpy as np

from trainer.config import PositiveInt
from trainer.data import array_files, stream
from trainer.data.labelled import BaseLabelled, conformed
from trainer.data.splits import Arrays, Batch, Split

_SHADES = np.array(list(" .:-=+*#%@"))


class BaseImages(BaseLabelled):
    """Inputs that may be images. Those of uint8 become float32 in [0, 1] on the device.

    Attributes:
        flip: Whether to mirror half of the training images from left to right.
        crop_padding: Pads each training image with this many zeros on every side, then crops it
            to its old size at a random place.
    """

    flip: bool = False
    crop_padding: PositiveInt | None = None

    def augment(self, batch: Batch, keys: np.ndarray) -> Batch:
        if not self.flip and self.crop_padding is None:
            return batch
        images = batch["inputs"]
        if images.ndim not in (3, 4):
            raise self.invalid(
                "flip" if self.flip else "crop_padding",
                f"needs images, as [height, width] or [height, width, channels], but an input "
                f"has shape {list(images.shape[1:])}. Turn it off.",
            )
        if margin := self.crop_padding:
            padding = [(0, 0), (margin, margin), (margin, margin), (0, 0)][: images.ndim]
            crops = np.lib.stride_tricks.sliding_window_view(
                np.pad(images, padding), (1, *images.shape[1:])
            )
            top, left = (stream.integers(keys, draw, 2 * margin + 1) for draw in (0, 1))
            images = crops[np.arange(len(images)), top, left].reshape(images.shape)
        if self.flip:
            mirrored, images = stream.integers(keys, 2, 2) == 1, images.copy()
            images[mirrored] = images[mirrored, :, ::-1]
        return batch | {"inputs": images}

    def on_device(self, batch: dict[str, Any]) -> dict[str, Any]:
        if batch["inputs"].dtype != np.uint8:
            return batch
        return {**batch, "inputs": batch["inputs"].astype(np.float32) / 255}

    def read_inputs(self, path: str) -> Split:
        return self._read_inputs(path, "inputs")

    def _read_inputs(self, path: str, key: str) -> Split:
        known = self._train[np.zeros(1, np.int64)]["inputs"]
        inputs = array_files.read_inputs(path, key, known.shape[1:])
        return Arrays(inputs=conformed(inputs, known, path))

    def _describe_inputs(self, inputs: np.ndarray) -> list[str]:
        lines = super()._describe_inputs(inputs)
        if inputs.dtype != np.uint8 or inputs.ndim not in (2, 3):
            return lines
        stride = -(-inputs.shape[1] // 64)
        # A character is about twice as tall as it is wide.
        grey = np.atleast_3d(inputs)[:: 2 * stride, ::stride].mean(axis=2)
        return lines + ["  |" + "".join(row) + "|" for row in _SHADES[(grey / 25.6).astype(int)]]
