from dataclasses import replace

import cv2
import numpy as np
import pytest
from sklearn.datasets import load_digits

from keras_ensemblekit.data.flip_invariance import evaluate_flip_invariance, is_flip_invariant
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.tasks import Multilabel, Ordinal, Regression
from tests.support.duplicates import make_examples
from tests.support.images import make_images


def is_invariant(images, targets, task=None, groups=None):
    # The images are distinct, so only the test of duplicates needs to pay for a search.
    examples = make_examples(images, targets, task, groups)
    return is_flip_invariant(replace(examples, fingerprints=examples.fingerprints[:0]))


def draw_hooks(images, points_left, size, rng):
    """Return `images` with a hook at a random position in each."""
    images = images.copy()
    for image, is_left in zip(images, points_left):
        x, y = rng.integers(size, len(image) - size, 2)
        corners = [(x, y - size), (x, y), (x - size if is_left else x + size, y)]
        cv2.polylines(image, [np.array(corners)], False, (255, 255, 255), max(1, size // 4))
    return images


def test_colors_are_invariant_in_every_task(capsys):
    images, labels = make_images(150, 32)
    one_hot = np.eye(3, dtype="float32")[labels]
    assert is_invariant(images, labels)
    assert capsys.readouterr().err.startswith("Horizontal flip enabled")
    assert is_invariant(images, labels, Ordinal.from_class_count(3))
    assert is_invariant(images, one_hot, Multilabel.from_class_count(3))
    assert is_invariant(images, 1e6 * one_hot[:, :2], Regression.from_class_count(2))


def test_digits_are_not_invariant():
    digits = load_digits()
    examples = make_examples(digits.images[..., None] * 255 / 16, digits.target)
    result = evaluate_flip_invariance(examples)
    assert not result.is_invariant
    assert str(result).startswith("Horizontal flip disabled: a flip increases the error for")


@pytest.mark.parametrize("hook_size", [2, 20])  # Too small for the features, and clearly visible.
@pytest.mark.parametrize("seed", range(2))
def test_two_mirrored_classes_among_others_are_not_invariant(hook_size, seed):
    rng = np.random.default_rng(seed)
    images, labels = make_images(300, 64, seed)
    points_left = rng.random(300) < 0.5
    images = draw_hooks(images, points_left, hook_size, rng)
    assert is_invariant(images, labels)
    labels[(labels == 0) & points_left] = 3
    assert not is_invariant(images, labels)
    one_hot = np.eye(4, dtype="float32")[labels]
    assert not is_invariant(images, one_hot, Multilabel.from_class_count(4))


def test_two_rare_mirrored_classes_count_in_a_large_set(rng):
    images, labels = make_images(4000, 16)
    images[-20:] = rng.integers(0, 60, (20, 16, 16, 3))
    images[-20:-10, :, :4] = images[-10:, :, -4:] = 255
    labels[-20:] = np.repeat([3, 4], 10)
    assert not is_invariant(images, labels)


def test_duplicates_add_no_evidence():
    images, labels = make_images(40, 32, classes=1)[0], np.arange(40) % 2
    assert not is_flip_invariant(make_examples(images.repeat(10, axis=0), labels.repeat(10)))


def test_a_vertical_position_is_invariant_and_a_horizontal_one_is_not(rng):
    images = rng.integers(0, 99, (200, 32, 32, 3), "uint8")
    positions = rng.integers(4, 28, (200, 2))
    for image, position in zip(images, positions):
        cv2.circle(image, position, 4, (255, 255, 255), -1)
    assert not is_invariant(images, positions * 1.0, Regression(("x", "y")))
    assert is_invariant(images, positions[:, 1:] * 1.0, Regression(("y",)))


def test_invariance_needs_evidence(rng):
    images, labels = make_images(90, 16)
    assert not is_invariant(images, rng.permutation(labels))
    assert not is_invariant(images[:4], labels[:4])
    assert not is_invariant(images, labels * 0)
    assert not is_invariant(images * 0, labels)
    assert not is_invariant(images, labels, groups=np.arange(90) % 2)


def test_inputs_that_are_not_images_are_rejected():
    examples = replace(make_examples(*make_images(9)), inputs=LazyArray(np.zeros((9, 4))))
    with pytest.raises(InputError, match="grayscale or RGB"):
        evaluate_flip_invariance(examples)
