import base64

import cv2
import numpy as np
import pytest
from PIL import Image

from keras_ensemblekit import load_images
from keras_ensemblekit.data.duplicates import TrainingIndex
from tests.support.duplicates import (
    draw_form,
    draw_frame,
    draw_washer,
    fingerprint_as_jpegs,
    make_photos,
    resize_copy,
    search_as_jpegs,
)
from tests.support.images import make_images, write_image


def test_an_image_is_recognized_however_it_is_saved(rng):
    images = [*make_images(20)[0], *(cv2.merge([draw_washer(rng, 0)] * 3) for _ in range(20))]
    for index, image in enumerate(images):
        write_image(f"jpeg/{index:02}.jpg", image)
        write_image(f"png/{index:02}.png", np.asarray(Image.open(f"jpeg/{index:02}.jpg")))
    fingerprints = load_images("jpeg").fingerprints
    index = (
        TrainingIndex.from_fingerprints(fingerprints[::2])
        | TrainingIndex.create_empty()
        | TrainingIndex.from_fingerprints(fingerprints[:1])
    )
    text = index.to_text()
    assert len(index) == 20
    assert len(base64.b64decode(text)) == 49 * len(index)

    expected = [True, False] * 20
    converted = load_images("png").fingerprints
    assert TrainingIndex.from_text(text).contains(converted).tolist() == expected
    recompressed = fingerprint_as_jpegs([image[..., ::-1] for image in images[:20]], quality=80)
    assert index.contains(recompressed).tolist() == expected[:20]
    digests = base64.b64encode(fingerprints["digest"][::2].tobytes()).decode()
    assert TrainingIndex.from_format_1(digests).contains(fingerprints).tolist() == expected


def test_an_image_is_recognized_in_any_orientation():
    images = make_images(40)[0]
    index = TrainingIndex.from_fingerprints(fingerprint_as_jpegs(images[::2]))
    for view in (images[:, :, ::-1], images[:, ::-1], np.rot90(images, axes=(1, 2))):
        assert index.contains(fingerprint_as_jpegs(view)).tolist() == [True, False] * 20


@pytest.mark.parametrize("copy_count", [12, 31])
def test_an_image_with_many_copies_in_training_is_recognized(copy_count, rng):
    photos = make_photos(6)
    copies = [resize_copy(photo, rng) for photo in photos[:3] for _ in range(copy_count)]
    index = TrainingIndex.from_fingerprints(fingerprint_as_jpegs(copies), search_as_jpegs(copies))
    new_copies = fingerprint_as_jpegs([resize_copy(photo, rng) for photo in photos])
    assert index.contains(new_copies).tolist() == [True] * 3 + [False] * 3


@pytest.mark.parametrize("draw", [draw_form, draw_washer, draw_frame])
def test_similar_images_are_not_recognized(draw, rng):
    fingerprints = fingerprint_as_jpegs([draw(rng, index % 2) for index in range(130)])
    index = TrainingIndex.from_fingerprints(fingerprints[:100])
    assert index.contains(fingerprints[100:]).sum() <= 1
