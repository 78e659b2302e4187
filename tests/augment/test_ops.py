"""Each implementation of the transforms, against NumPy, SciPy, Pillow and the others."""

import colorsys

import numpy as np
import pytest
from keras import ops
from PIL import Image, ImageEnhance, ImageOps
from scipy import ndimage, stats

from keras_ensemblekit.augment.config import AugmentationConfig, ErasingConfig
from keras_ensemblekit.augment.ops import graph, host
from keras_ensemblekit.augment.sampling.parameters import count_random_values, sample_parameters
from keras_ensemblekit.augment.sampling.trivial import Operation
from tests.augment.test_layers import ALL_TRANSFORMS, IMAGES
from tests.support.images import make_images
from tests.support.models import to_numpy

EXACT_OPERATIONS = {
    *(Operation.POSTERIZE, Operation.SOLARIZE, Operation.EQUALIZE, Operation.IDENTITY),
    *(Operation.TRANSLATE_X, Operation.TRANSLATE_Y),
}
INTERPOLATING_OPERATIONS = {Operation.SHEAR_X, Operation.SHEAR_Y, Operation.ROTATE}


def apply_on_host(config, images, random_values):
    return host.apply_transforms(config, images, None, random_values)[0]


def apply_in_graph(config, images, random_values):
    images, random_values = ops.convert_to_tensor(images), ops.convert_to_tensor(random_values)
    return to_numpy(graph.apply_transforms(config, images, None, random_values)[0])


def apply_in_torch(config, images, random_values):
    from keras_ensemblekit.augment.ops import torch_eager

    # A CPU tensor that needs gradients takes the same path as a GPU tensor.
    tensor = ops.convert_to_tensor(images).requires_grad_(images.dtype.kind == "f")
    if not torch_eager.is_supported(config, tensor):
        pytest.skip("the layer uses the graph implementation for this config")
    return to_numpy(torch_eager.apply_transforms(config, tensor, None, random_values)[0])


DEVICE_IMPLEMENTATIONS = [
    apply_in_graph,
    pytest.param(apply_in_torch, marks=pytest.mark.backend("torch")),
]
for_each_implementation = pytest.mark.parametrize("apply", [apply_on_host, *DEVICE_IMPLEMENTATIONS])


def sample_random_values(config, images):
    shape = (count_random_values(config, images.shape[3]), len(images))
    return np.random.default_rng(0).random(shape, "float32")


def augment_images(apply, images, **arguments):
    config = AugmentationConfig.from_arguments(**arguments)
    return apply(config, images, sample_random_values(config, images))


@pytest.mark.parametrize("apply", DEVICE_IMPLEMENTATIONS)
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize(
    "arguments",
    [ALL_TRANSFORMS, {"flip": "horizontal_and_vertical"}, {"crop": 0.7, "contrast": 0.5}],
    ids=["all", "flips", "crop"],
)
def test_implementation_matches_host(apply, arguments, dtype):
    images = IMAGES[:, :20].astype(dtype)
    output = augment_images(apply, images, **arguments)
    expected = augment_images(apply_on_host, images, **arguments)
    assert output.dtype == expected.dtype == dtype
    np.testing.assert_allclose(output * 1.0, expected, atol=2 if dtype == "uint8" else 0.05)


@pytest.mark.parametrize("apply", DEVICE_IMPLEMENTATIONS)
def test_implementation_matches_host_with_trivial_augment_and_mixing(apply):
    config = AugmentationConfig.from_preset(
        "strong", crop=(0.4, 1), aspect=1.3, quarter_turns=True, trivial=True, mixup=0.6, cutmix=0.6
    )
    images = make_images(21, 24)[0].astype("float32") / 127.5 - 1
    random_values = sample_random_values(config, images)
    errors = apply(config, images, random_values) - apply_on_host(config, images, random_values)
    assert np.mean(np.abs(errors) > 3 / 127.5) < 0.001  # Rounding can cross a threshold.


@pytest.mark.backend("torch")
def test_torch_noise_is_uniform():
    erasing = ErasingConfig(probability=1.0, scale=(0.3, 0.5), fill_value="noise")
    output = augment_images(apply_in_torch, IMAGES + 300, erasing=erasing)
    assert stats.kstest(output[output < 300], "uniform", (0, 255)).statistic < 0.06


@for_each_implementation
@pytest.mark.parametrize(
    ("fill_mode", "scipy_mode"),
    [
        ("reflect", "reflect"),
        ("nearest", "nearest"),
        ("wrap", "grid-wrap"),
        ("constant", "grid-constant"),
    ],
)
def test_warp_matches_scipy(apply, fill_mode, scipy_mode):
    config = AugmentationConfig.from_arguments(
        rotation=0.3, zoom=0.4, shear=0.2, translation=0.3, fill_mode=fill_mode
    )
    images = IMAGES[:, :18, :, :1]
    random_values = sample_random_values(config, images)
    matrices = sample_parameters(np, config, random_values, images.shape[1:3], 1).warp_matrices
    expected = [
        ndimage.affine_transform(
            image[..., 0], matrix[::-1, 1::-1], matrix[::-1, 2], order=1, mode=scipy_mode
        )
        for image, matrix in zip(images, matrices)
    ]
    np.testing.assert_allclose(apply(config, images, random_values)[..., 0], expected, atol=0.05)


@for_each_implementation
def test_each_transform_has_its_documented_unit(apply):
    images = IMAGES[:2, :20, :20] / 2 + 40
    means = images.mean(axis=(1, 2), keepdims=True)
    cases = {
        "rotation": (0.25, np.rot90(images, axes=(1, 2))),
        "translation": (0.1, np.pad(images, [(0, 0), (2, 0), (2, 0), (0, 0)])[:, :20, :20]),
        "brightness": (0.1, images + 25.5),
        "contrast": (-0.5, (images + means) / 2),
        "saturation": (-1, np.repeat(images @ [[0.299], [0.587], [0.114]], 3, -1)),
        "warmth": (0.2, images * [1.2, 1, 0.8]),
    }
    for name, (value, expected) in cases.items():
        output = augment_images(apply, images, **{name: (value, value)}, fill_mode="constant")
        np.testing.assert_allclose(output, expected, atol=0.02, err_msg=name)


@for_each_implementation
def test_translation_alone_moves_whole_pixels(apply):
    images = IMAGES[:2, :20, :20]
    output = augment_images(apply, images, translation=(0.13, 0.17), fill_mode="wrap")
    np.testing.assert_allclose(output, np.roll(images, (3, 3), (1, 2)), atol=1e-3)


@pytest.mark.parametrize("apply", [apply_on_host, apply_in_graph])
def test_quarter_turns_move_whole_pixels(apply):
    image = IMAGES[0, :9, :9]
    outputs = augment_images(apply, np.stack([image] * 200), quarter_turns=True)
    counts = [(outputs == np.rot90(image, turns)).all(axis=(1, 2, 3)).sum() for turns in range(4)]
    assert sum(counts) == 200
    assert stats.chisquare(counts).pvalue > 0.01


def test_hue_rotates_in_the_direction_of_hsv():
    red = np.full((1, 1, 1, 3), (160, 100, 100), "float32")
    rotated = augment_images(apply_on_host, red, hue=(2 / 3, 2 / 3))[0, 0, 0]
    assert colorsys.rgb_to_hsv(*rotated)[0] == pytest.approx(1 / 3, abs=0.06)


def apply_with_pillow(image, operation, strength):
    width, height = image.size
    factor, shear = 1 + 0.99 * strength, 0.99 * strength

    def apply_affine(*matrix):
        return image.transform(image.size, Image.AFFINE, matrix, Image.BILINEAR)

    return {
        Operation.BRIGHTNESS: lambda: ImageEnhance.Brightness(image).enhance(factor),
        Operation.COLOR: lambda: ImageEnhance.Color(image).enhance(factor),
        Operation.CONTRAST: lambda: ImageEnhance.Contrast(image).enhance(factor),
        Operation.SHARPNESS: lambda: ImageEnhance.Sharpness(image).enhance(factor),
        Operation.POSTERIZE: lambda: ImageOps.posterize(image, 8 - round(6 * abs(strength))),
        Operation.SOLARIZE: lambda: ImageOps.solarize(image, 255 * (1 - abs(strength))),
        Operation.AUTOCONTRAST: lambda: ImageOps.autocontrast(image),
        Operation.EQUALIZE: lambda: ImageOps.equalize(image),
        Operation.IDENTITY: lambda: image,
        Operation.SHEAR_X: lambda: apply_affine(1, shear, -shear * height / 2, 0, 1, 0),
        Operation.SHEAR_Y: lambda: apply_affine(1, 0, 0, shear, 1, -shear * width / 2),
        Operation.TRANSLATE_X: lambda: apply_affine(1, 0, -round(width / 7 * strength), 0, 1, 0),
        Operation.TRANSLATE_Y: lambda: apply_affine(1, 0, 0, 0, 1, -round(height / 7 * strength)),
        Operation.ROTATE: lambda: image.rotate(135 * strength, Image.BILINEAR),
    }[operation]()


@for_each_implementation
@pytest.mark.parametrize(("channel_count", "high"), [(3, 255), (1, 1.0)], ids=["rgb", "gray"])
def test_trivial_augment_matches_pillow(apply, channel_count, high, rng):
    cases = [(operation, value) for operation in Operation for value in (-0.9, -0.3, 0.55, 0.97)]
    images = make_images(len(cases), 48)[0][:, :36, :, :channel_count] // 2 + 60
    images += rng.integers(20, size=images.shape, dtype="uint8")
    images[1::4, :, :, 0] = 70  # A constant channel cannot be stretched.
    config = AugmentationConfig.from_preset("trivial", value_range=(0, high))
    random_values = sample_random_values(config, images)
    operations, strengths = np.transpose(cases)
    random_values[:2] = (operations + 0.5) / len(Operation), (strengths + 1) / 2
    inputs = images if high == 255 else images / np.float32(255)
    outputs = apply(config, inputs, random_values) * (255 / high)
    for (operation, strength), image, output in zip(cases, images, outputs):
        expected = apply_with_pillow(Image.fromarray(image.squeeze()), operation, strength)
        errors = np.abs(output.squeeze() - np.array(expected))
        if operation in INTERPOLATING_OPERATIONS:  # Pillow does not interpolate at the edges.
            assert np.mean(errors > 1.5) < 0.1, operation
        else:  # Pillow rounds down at each step.
            tolerance = 0.01 if operation in EXACT_OPERATIONS else 2.01
            assert errors.max() < tolerance, (operation, strength)
