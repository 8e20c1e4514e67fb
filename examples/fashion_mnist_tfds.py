"""Prepares Fashion-MNIST for TFDS from its four IDX files, with no download and no TensorFlow.

    python examples/fashion_mnist_tfds.py /usr/share/datasets/fashion-mnist ~/tensorflow_datasets

Then train on it with data.name=fashion_mnist_local. Copy this file to prepare images of your own.
"""

import argparse

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

from trainer import data

NAMES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot".split(",")  # noqa: SIM905


class FashionMnistLocal(tfds.core.GeneratorBasedBuilder):
    """Zalando's 70,000 pictures of clothes."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, folder, **kwargs):
        self._idx = data.Idx(path=folder)
        super().__init__(**kwargs)

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(28, 28, 1)),
            "label": tfds.features.ClassLabel(names=NAMES),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
        )

    def _split_generators(self, dl_manager):
        return {
            "train": self._generate_examples(self._idx.train_split()),
            "test": self._generate_examples(self._idx.eval_split()),
        }

    def _generate_examples(self, split):
        batch = split[np.arange(len(split))]
        for key, (image, label) in enumerate(zip(batch["inputs"], batch["labels"], strict=True)):
            # TFDS needs TensorFlow to encode an array as PNG, but not to encode a PIL image.
            yield key, {"image": Image.fromarray(image), "label": int(label)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="the folder with the four IDX files")
    parser.add_argument("data_dir", help="where TFDS keeps its data sets")
    parser.add_argument("--format", choices=["array_record", "tfrecord"], default="array_record")
    args = parser.parse_args()
    builder = FashionMnistLocal(args.folder, data_dir=args.data_dir, file_format=args.format)
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    builder.download_and_prepare(download_config=config)
