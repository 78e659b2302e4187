"""The distributions of the transform parameters."""

import numpy as np
import pytest
from scipy import stats

from keras_ensemblekit.augment.config import AugmentationConfig
from keras_ensemblekit.augment.sampling.parameters import count_random_values, sample_parameters

HEIGHT = 300
WIDTH = 400


def sample_batch(**arguments):
    config = AugmentationConfig.from_arguments(**arguments)
    random_values = np.random.default_rng(0).random((count_random_values(config, 3), 2000))
    return sample_parameters(np, config, random_values, (HEIGHT, WIDTH), 3)


def sample_crops(**arguments):
    """Return the left, top, width and height of each crop, as fractions of the image size."""
    matrices = sample_batch(**arguments).warp_matrices
    corners = (matrices @ [-0.5, -0.5, 1] + 0.5) / (WIDTH, HEIGHT)
    return *corners.T, matrices[:, 0, 0], matrices[:, 1, 1]


def test_crop_area_aspect_and_position_are_uniform():
    left, _, width, height = sample_crops(crop=(0.3, 0.8), aspect=4 / 3)
    assert stats.kstest(width * height, "uniform", (0.09, 0.55)).pvalue > 0.01
    assert stats.kstest(np.log(width / height) / np.log(4 / 3), "uniform", (-1, 2)).pvalue > 0.01
    assert stats.kstest(left / (1 - width), "uniform").pvalue > 0.01


@pytest.mark.parametrize("crop", [1.0, (0.1, 1.0)])
def test_crop_stays_inside_the_image(crop):
    left, top, width, height = sample_crops(crop=crop, aspect=(2, 3))
    assert min(left.min(), top.min()) > -1e-6
    assert max((left + width).max(), (top + height).max()) < 1 + 1e-6
    assert (width / height).min() >= 2


def test_trivial_operations_are_equally_likely():
    operations = sample_batch(trivial=True).trivial.operation.astype(int)
    assert stats.chisquare(np.bincount(operations, minlength=14)).pvalue > 0.01
