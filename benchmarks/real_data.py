"""The real data that the benchmarks use."""

import gzip
import os
from pathlib import Path

import cv2
import numpy as np

DATA_PATH = Path(os.environ.get("SHARED_DATA", Path(__file__).parents[2] / "shared/data"))
FLOWERS_PATH = DATA_PATH / "flowers"
FASHION_MNIST_PATH = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def load_flowers(size, split="train", limit=None):
    """Return shuffled uint8 flower photos and their labels."""
    paths = sorted((FLOWERS_PATH / split).glob("*/*.jpg"))
    paths = [paths[i] for i in np.random.default_rng(0).permutation(len(paths))]
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    photos = [cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in paths[:limit]]
    return np.stack([cv2.resize(p, (size, size)) for p in photos]), labels[:limit]


def load_fashion_mnist(split="train"):
    """Read Fashion-MNIST from its four idx files; `split` is "train" or "t10k"."""

    def read_idx(name, header_size):
        data = gzip.decompress((FASHION_MNIST_PATH / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, "uint8", offset=header_size)

    return read_idx("images-idx3", 16).reshape(-1, 28, 28, 1), read_idx("labels-idx1", 8).astype(
        int
    )
