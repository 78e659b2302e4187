"""Each augmentation recipe in each library, with equal work.

A peer is a function without arguments that augments one batch, and waits for the result.
"""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import cv2
import keras
import numpy as np
from keras import layers

import keras_ensemblekit as ek
from keras_ensemblekit.utils.threads import get_usable_cores

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
BACKEND = keras.config.backend()
RECIPES = ["erasing", "noise", "strong", "geometric", "cutmix", "mixup", "trivial"]
MIXING_RECIPES = ("cutmix", "mixup")
CROP_FRACTION = 250 / 331
MAX_ROTATION = 40 / 360
CLASS_COUNT = 10
ERASING_RANGES = {"scale": (0.02, 0.33), "ratio": (0.3, 3.3)}


def create_layer(recipe):
    if recipe in ("erasing", "noise"):
        return ek.RandomErasing(fill_value="noise" if recipe == "noise" else 0.0)
    if recipe in MIXING_RECIPES:
        return ek.Augmentation(**{recipe: 1.0})
    return ek.Augmentation.from_preset(recipe)


def create_one_hot_labels(images):
    return np.eye(CLASS_COUNT, dtype="float32")[np.arange(len(images)) % CLASS_COUNT]


def create_keras_layers(recipe, size):
    if recipe in ("erasing", "noise"):
        # Keras draws each image's probability from 0..factor, so 1.0 erases half of them.
        return [layers.RandomErasing(1.0, fill_value=None if recipe == "noise" else 0.0)]
    if recipe in MIXING_RECIPES:
        return [layers.MixUp(alpha=1.0) if recipe == "mixup" else layers.CutMix((1.0, 1.0))]
    if recipe == "trivial":
        return [layers.RandAugment(num_ops=1)]
    if recipe == "geometric":
        return [
            layers.RandomFlip("horizontal"),
            layers.RandomRotation(MAX_ROTATION),
            layers.RandomTranslation(0.2, 0.2),
            layers.RandomZoom(0.2),
        ]
    crop_size = round(size * CROP_FRACTION)
    # `RandomCrop` does not compile on JAX. There Keras gets a fixed crop, which is less work.
    crop = (
        layers.Cropping2D((size - crop_size) // 2)
        if BACKEND == "jax"
        else layers.RandomCrop(crop_size, crop_size)
    )
    return [
        crop,
        layers.RandomFlip(),  # Before the resize, there are fewer pixels.
        layers.RandomSaturation((0.0, 2 / 3)),
        layers.RandomBrightness(0.5),
        layers.RandomContrast(0.5),
        layers.RandomHue(0.5),
        layers.Resizing(size, size),
        layers.RandomErasing(0.6, fill_value=0.0),
    ]


def compile_layers(stack, images, has_labels=False, use_xla=False):
    """Return a peer that runs layers in `tf.function`, in `jax.jit`, or eagerly on PyTorch."""
    batch = keras.ops.convert_to_tensor(images, "float32")
    if has_labels:
        batch = {
            "images": batch,
            "labels": keras.ops.convert_to_tensor(create_one_hot_labels(images)),
        }
    if BACKEND == "tensorflow":
        return _compile_tf_function(stack, batch, use_xla)
    pipeline = layers.Pipeline(stack)
    if BACKEND == "torch":
        return add_synchronization(lambda: pipeline(batch, training=True))
    import jax

    pipeline.built = True  # None of these layers has weights.
    function = jax.jit(lambda state, x: pipeline.stateless_call([], state, x, training=True))
    state = [variable.value for variable in pipeline.non_trainable_variables]
    return lambda: jax.block_until_ready(function(state, batch))


def supports_xla(layer):
    """On TensorFlow, XLA has no kernels for Keras's warps and for its Beta distribution."""
    is_unsupported = isinstance(layer, layers.MixUp | layers.CutMix | layers.RandAugment)
    return layer.supports_jit and not is_unsupported


def _compile_tf_function(stack, batch, use_xla):
    """With `use_xla`, compile each sequence of layers that XLA supports into one program."""
    import tensorflow as tf

    def chain_steps(steps):
        def apply_steps(x):
            for step in steps:
                x = step(x.copy() if isinstance(x, dict) else x, training=True)
            return x

        return apply_steps

    def compile_steps(steps):
        function = tf.function(chain_steps(steps), jit_compile=True, autograph=False)
        return lambda x, training: function(x)

    groups = itertools.groupby(stack, lambda layer: use_xla and supports_xla(layer))
    segments = [
        [compile_steps(list(steps))] if is_supported else list(steps)
        for is_supported, steps in groups
    ]
    is_fully_compiled = use_xla and all(map(supports_xla, stack))
    steps = stack if is_fully_compiled else list(itertools.chain(*segments))
    function = tf.function(chain_steps(steps), jit_compile=is_fully_compiled, autograph=False)
    return lambda: function(batch)


def add_synchronization(function):
    """Wrap a PyTorch function so that it waits for the GPU."""
    import torch

    if not torch.cuda.is_available():
        return function
    return lambda: (function(), torch.cuda.synchronize())


def create_keras_cv_peers(recipe, images):
    from keras_cv import layers as cv

    size, value_range = images.shape[1], (0, 255)
    stacks = {
        "erasing": lambda: [cv.RandomCutout((0.1, 0.5), (0.1, 0.5))],
        "noise": lambda: [cv.RandomCutout((0.1, 0.5), (0.1, 0.5), fill_mode="gaussian_noise")],
        "geometric": lambda: [
            cv.RandomFlip("horizontal"),
            cv.RandomRotation(MAX_ROTATION),
            cv.RandomTranslation(0.2, 0.2),
            cv.RandomZoom(0.2),
        ],
        "strong": lambda: [
            cv.RandomFlip("horizontal_and_vertical"),
            cv.RandomCropAndResize((size, size), (CROP_FRACTION**2, CROP_FRACTION**2), (1.0, 1.0)),
            cv.RandomSaturation((0.0, 2 / 3)),
            cv.RandomBrightness(0.5),
            cv.RandomContrast(value_range, 0.5),
            cv.RandomHue(0.5, value_range),
            cv.RandomCutout((0.1, 0.5), (0.1, 0.5)),
        ],
        "cutmix": lambda: [cv.CutMix()],
        "mixup": lambda: [cv.MixUp(1.0)],
        "trivial": lambda: [cv.RandAugment(value_range, augmentations_per_image=1)],
    }
    return {"keras-cv": compile_layers(stacks[recipe](), images, recipe in MIXING_RECIPES)}


def create_tf_image_peers(recipe, images):
    import tensorflow as tf

    if recipe != "strong":
        return {}
    size = images.shape[1]

    def augment_image(image):
        image = tf.image.random_crop(
            image, (round(size * CROP_FRACTION), round(size * CROP_FRACTION), 3)
        )
        image = tf.image.random_flip_up_down(tf.image.random_flip_left_right(image))
        image = tf.image.random_saturation(tf.cast(image, "float32") / 255, 0, 2)
        image = tf.image.random_contrast(tf.image.random_brightness(image, 0.5), 0.5, 1.5)
        image = tf.clip_by_value(tf.image.random_hue(image, 0.25), 0, 1)
        return tf.image.resize(image, (size, size))  # It has no erasing.

    # Not an endless dataset, which would prefetch while another peer is timed.
    dataset = tf.data.Dataset.from_tensor_slices(images).map(augment_image, len(get_usable_cores()))
    return {"tf.image": dataset.batch(len(images)).get_single_element}


def create_albumentations_pipeline(recipe, size):
    import albumentations as A

    if recipe in ("erasing", "noise"):  # Faster without `Compose`.
        return A.Erasing(**ERASING_RANGES, fill="random" if recipe == "noise" else 0, p=0.5)
    if recipe == "geometric":
        ranges = {"scale": (0.8, 1.2), "translate_percent": (-0.2, 0.2), "rotate": (-40, 40)}
        affine = A.Affine(**ranges, keep_ratio=True, border_mode=cv2.BORDER_REFLECT, p=1)
        return A.Compose([A.HorizontalFlip(), affine])
    if recipe == "strong":
        steps = [
            A.RandomCrop(round(size * CROP_FRACTION), round(size * CROP_FRACTION)),
            A.HorizontalFlip(),
            A.VerticalFlip(),
            A.ColorJitter(0.5, 0.5, 1.0, 0.25, p=1),  # Before the resize, on fewer pixels.
            A.Resize(size, size),
            A.Erasing(**ERASING_RANGES, p=0.3),
        ]
        return A.Compose(steps)
    shift = (-size // 7, size // 7)
    operations = [
        A.NoOp(p=1),
        A.Affine(shear={"x": (-45, 45), "y": (0, 0)}, p=1),
        A.Affine(shear={"x": (0, 0), "y": (-45, 45)}, p=1),
        A.Affine(translate_px={"x": shift, "y": (0, 0)}, interpolation=cv2.INTER_NEAREST, p=1),
        A.Affine(translate_px={"x": (0, 0), "y": shift}, interpolation=cv2.INTER_NEAREST, p=1),
        A.Rotate(135, p=1),
        A.RandomBrightnessContrast(0.99, 0, p=1),
        A.ColorJitter(0, 0, 0.99, 0, p=1),
        A.RandomBrightnessContrast(0, 0.99, p=1),
        A.Sharpen(p=1),
        A.Posterize((2, 7), p=1),
        A.Solarize((0, 1), p=1),
        A.AutoContrast(p=1),
        A.Equalize(p=1),
    ]
    return A.OneOf(operations, p=1)


def create_albumentations_peers(recipe, images):
    """Return a peer for each way to use threads. The faster one depends on the recipe and size."""
    if recipe in MIXING_RECIPES:
        return {}
    pipeline, core_count = (
        create_albumentations_pipeline(recipe, images.shape[1]),
        len(get_usable_cores()),
    )
    pool = ThreadPoolExecutor(core_count)

    def augment_batch(thread_count, opencv_thread_count):
        result = np.empty_like(images)

        def augment_slice(first):
            for index in range(first, len(images), thread_count):
                result[index] = pipeline(image=images[index])["image"]

        cv2.setNumThreads(opencv_thread_count)
        list(pool.map(augment_slice, range(thread_count))) if thread_count > 1 else augment_slice(0)
        cv2.setNumThreads(-1)

    return {
        "Albumentations, OpenCV's threads": lambda: augment_batch(1, -1),
        "Albumentations, a thread a core": lambda: augment_batch(core_count, 1),
    }


def convert_to_torch(images, dtype):
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.from_numpy(images.astype(dtype)).permute(0, 3, 1, 2).contiguous().to(device)


def create_torchvision_peers(recipe, images):
    import torch
    from torchvision.transforms import v2

    size, bilinear = images.shape[1], v2.InterpolationMode.BILINEAR
    steps = {
        "erasing": [v2.RandomErasing()],
        "noise": [v2.RandomErasing(value="random")],
        "geometric": [
            v2.RandomHorizontalFlip(),
            v2.RandomAffine(40, (0.2, 0.2), (0.8, 1.2), interpolation=bilinear),
        ],
        "strong": [
            v2.RandomCrop(round(size * CROP_FRACTION)),
            v2.RandomHorizontalFlip(),
            v2.RandomVerticalFlip(),
            v2.ColorJitter(0.5, 0.5, 1.0, 0.25),
            v2.Resize(size),
            v2.RandomErasing(0.3),
        ],
        "trivial": [v2.TrivialAugmentWide(interpolation=bilinear)],
    }
    if recipe not in steps:
        return {}
    pipeline, batch = v2.Compose(steps[recipe]), convert_to_torch(images, "uint8")
    return {
        "torchvision": add_synchronization(
            lambda: torch.stack([pipeline(image) for image in batch])
        )
    }


def create_timm_peers(recipe, images, in_place=False):
    from timm.data.mixup import FastCollateMixup
    from timm.data.random_erasing import RandomErasing

    if recipe in MIXING_RECIPES:
        # Its fastest form with parameters for each image: uint8 in, uint8 out.
        alphas = {
            "mixup_alpha": float(recipe == "mixup"),
            "cutmix_alpha": float(recipe == "cutmix"),
        }
        collate = FastCollateMixup(
            **alphas, mode="elem", label_smoothing=0, num_classes=CLASS_COUNT
        )
        planes = np.ascontiguousarray(images.transpose(0, 3, 1, 2))
        pairs = [(image, index % CLASS_COUNT) for index, image in enumerate(planes)]
        return {"timm": lambda: collate(pairs)}
    if recipe not in ("erasing", "noise"):
        return {}
    batch = convert_to_torch(images, "float32" if recipe == "noise" else "uint8")
    erase = RandomErasing(mode="pixel" if recipe == "noise" else "const", device=batch.device)
    return {"timm": add_synchronization(lambda: erase(batch if in_place else batch.clone()))}


def create_kornia_peers(recipe, images):
    import kornia.augmentation as K
    import torch

    size = images.shape[1]
    steps = {
        "erasing": [K.RandomErasing()],
        "geometric": [
            K.RandomHorizontalFlip(),
            K.RandomAffine(40, (0.2, 0.2), (0.8, 1.2), padding_mode="reflection", p=1),
        ],
        "strong": [
            K.RandomHorizontalFlip(),
            K.RandomVerticalFlip(),
            K.RandomResizedCrop(
                (size, size), (CROP_FRACTION**2, CROP_FRACTION**2), (1, 1), cropping_mode="resample"
            ),
            K.ColorJiggle(0.5, 0.5, 1.0, 0.25, p=1),
            K.RandomErasing(p=0.3),
        ],
    }
    batch = convert_to_torch(images, "float32") / 255
    if recipe in MIXING_RECIPES:
        mix = K.RandomMixUpV2 if recipe == "mixup" else K.RandomCutMixV2
        layer = mix(data_keys=["input", "class"], p=1)
        labels = torch.arange(len(images), device=batch.device) % CLASS_COUNT
        return {"Kornia": add_synchronization(lambda: layer(batch, labels))}
    if recipe not in steps:
        return {}
    pipeline = torch.nn.Sequential(*steps[recipe])
    return {"Kornia": add_synchronization(lambda: pipeline(batch))}


def create_graph_peers(recipe, images):
    """Return, by name, every installed peer that runs inside a model."""
    stack, has_labels = create_keras_layers(recipe, images.shape[1]), recipe in MIXING_RECIPES
    peers = {"Keras": compile_layers(stack, images, has_labels)}
    if BACKEND == "tensorflow":
        if any(map(supports_xla, stack)):
            peers["Keras, XLA"] = compile_layers(stack, images, has_labels, use_xla=True)
        if find_spec("keras_cv"):
            peers |= create_keras_cv_peers(recipe, images)
    return peers


def create_torch_peers(recipe, images):
    """Return, by name, every installed PyTorch peer. They run on the GPU if there is one."""
    factories = {
        "torchvision": create_torchvision_peers,
        "timm": create_timm_peers,
        "kornia": create_kornia_peers,
    }
    peers = {}
    for package, create_peers in factories.items():
        if find_spec(package):
            peers |= create_peers(recipe, images)
    return peers


def create_host_peers(recipe, images):
    """Return, by name, every installed peer that runs in an input pipeline."""
    peers = create_torch_peers(recipe, images)
    if find_spec("albumentations"):
        peers |= create_albumentations_peers(recipe, images)
    if BACKEND == "tensorflow":
        peers |= create_tf_image_peers(recipe, images)
    return peers
