"""Copies of images, and similar images that are not copies. This module does not import Keras."""

import cv2
import numpy as np
from PIL import Image

from keras_ensemblekit.data import duplicates
from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.tasks import Multiclass
from tests.support.images import make_images


def make_examples(images, targets, task=None, groups=None):
    return Examples(
        inputs=LazyArray(images),
        targets=targets,
        ids=np.strings.add("sample", np.arange(len(targets)).astype(str)),
        task=task or Multiclass.from_class_count(max(targets.max() + 1, 2)),
        fingerprints=duplicates.compute_array_fingerprints(images),
        groups=groups,
    )


def summarize_as_jpegs(images, quality=90):
    options = [cv2.IMWRITE_JPEG_QUALITY, quality]
    files = [cv2.imencode(".jpg", np.ascontiguousarray(image), options)[1] for image in images]
    return [duplicates.summarize_image(file.tobytes(), cv2.imdecode(file, 1)) for file in files]


def fingerprint_as_jpegs(images, quality=90):
    return duplicates.compute_fingerprints(summarize_as_jpegs(images, quality))


def search_as_jpegs(images, quality=90):
    """Return the `DuplicateGroups` of `images`, after JPEG compression."""
    summaries = summarize_as_jpegs(images, quality)
    thumbnails = duplicates.allocate_thumbnails(len(summaries))
    thumbnails[:] = [summary.thumbnail for summary in summaries]
    fingerprints = duplicates.compute_fingerprints(summaries)
    return duplicates.find_duplicates(fingerprints, LazyArray(thumbnails))


def make_photos(count, seed=0, height=120, width=160):
    """Return distinct grayscale images that have detail at every scale, as photos do."""
    rng = np.random.default_rng(seed)
    photos = np.zeros((count, height, width), "uint8")
    for photo in photos:
        octaves = [rng.normal(size=(3 * 2**level, 4 * 2**level)) / 1.3**level for level in range(5)]
        size = (width, height)
        total = sum(cv2.resize(octave, size, interpolation=cv2.INTER_CUBIC) for octave in octaves)
        photo[:] = (128 + 30 * total).clip(10, 245)
    return photos


def crop_image(image, fraction, rng):
    """Return a random window whose sides are `fraction` of the image's."""
    height, width = np.rint(np.multiply(image.shape[:2], fraction)).astype(int)
    top, left = rng.integers(np.subtract(image.shape[:2], (height, width)) + 1)
    return image[top : top + height, left : left + width]


def rotate_image(image, degrees, **options):
    return np.asarray(Image.fromarray(image).rotate(degrees, Image.BILINEAR, **options))


def resize_copy(image, rng):
    """Return a smaller and slightly darker copy."""
    scale = rng.uniform(0.6, 1)
    resized = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return (resized * rng.uniform(0.9, 1)).astype("uint8")


def draw_page(rng):
    image = np.full((440, 340), 255, "uint8")
    for line in range(20):
        text = rng.bytes(rng.integers(12, 17)).hex(" ", 3)
        cv2.putText(image, text, (20, 30 + 20 * line), 0, 0.4, 0)
    return image


def draw_form(rng, is_flagged):
    image = np.full((440, 340), 255, "uint8")
    image[20:60, 20:320] = 60
    for line in range(8):
        cv2.rectangle(image, (20, 120 + 30 * line), (320, 150 + 30 * line), 0)
        cv2.putText(image, rng.bytes(rng.integers(2, 9)).hex(), (25, 140 + 30 * line), 0, 0.3, 0)
    return cv2.putText(image, "PAID" * is_flagged, (220, 410), 0, 0.8, 90, 2)


def draw_washer(rng, is_flagged):
    """Draw a part under an inspection camera. A flagged one has a chip."""
    x, y = 60 + rng.normal(0, 1, 2)
    radius = np.hypot(np.arange(120) - x, np.arange(120)[:, None] - y)
    image = np.where((radius > 18) & (radius < 46), 150, 60) + rng.normal(0, 4, radius.shape)
    angle = rng.uniform(0, 2 * np.pi)
    chip = (int(x + 32 * np.cos(angle)), int(y + 32 * np.sin(angle)))
    return cv2.circle(image.astype("uint8"), chip, 5 * is_flagged, 20, -1)


def draw_frame(rng, is_flagged, scene=None):
    """Draw a fixed camera's frame, with sensor noise. A flagged one has an object in view."""
    scene = make_images(1, 120)[0][0] if scene is None else scene
    image = (scene + rng.normal(0, 3, scene.shape)).clip(0, 255).astype("uint8")
    return cv2.circle(image, rng.integers(120, size=2).tolist(), 5 * is_flagged, (0, 0, 0), -1)
