"""Small synthetic datasets. This module does not import Keras."""

from pathlib import Path

import cv2
import numpy as np

CLASS_NAMES = ["red", "green", "blue"]


def make_images(count, size=64, seed=0, classes=3):
    """Return smooth, distinct RGB images and their labels. The label is the brightest channel."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    coarse = rng.uniform(0, 150, (count, 12, 12, 3)) + 100 * np.eye(3)[labels % 3, None, None]
    images = [cv2.resize(image, (size, size), interpolation=cv2.INTER_CUBIC) for image in coarse]
    return np.clip(images, 0, 255).astype("uint8"), labels


def write_image(path, image):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(cv2.imencode(Path(path).suffix, image[..., ::-1])[1].tobytes())


def write_class_directories(root, images, labels, names=CLASS_NAMES):
    for index, (image, label) in enumerate(zip(images, labels)):
        write_image(Path(root, names[label], f"{index:03}.png"), image)
    return Path(root)


def make_blobs(count=60, classes=3, seed=0):
    """Return four-dimensional Gaussian clusters and their labels."""
    rng = np.random.default_rng(seed)
    y = np.arange(count) % classes
    return (3 * np.eye(classes, 4)[y] + rng.normal(size=(count, 4))).astype("float32"), y
