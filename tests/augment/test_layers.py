"""The layers: when they are active, their inputs and generators, and their arguments."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import ops
from scipy import stats

import keras_ensemblekit as ek
from tests.support.images import make_images
from tests.support.models import to_numpy

ALL_TRANSFORMS = {
    "flip": "horizontal_and_vertical", "rotation": 0.1, "translation": 0.1, "zoom": 0.2,
    "shear": 0.1, "crop": 0.9, "brightness": 0.1, "contrast": 0.3, "saturation": 0.4, "hue": 0.2,
    "warmth": 0.1, "erasing": 0.7,
}  # fmt: skip
IMAGES = make_images(6, 24)[0].astype("float32")
SUPPORTS_XLA = keras.config.backend() != "torch"


def create_erasing(**arguments):
    return ek.RandomErasing(1.0, **arguments)


def create_augmentation(**arguments):
    return ek.Augmentation(**ALL_TRANSFORMS, **arguments)


def call_layer(layer, *inputs):
    return keras.tree.map_structure(to_numpy, layer(*inputs))


def call_transform(layer, *inputs):
    return layer.transform(*inputs)


for_each_layer = pytest.mark.parametrize("create_layer", [create_erasing, create_augmentation])
for_each_entry_point = pytest.mark.parametrize("apply", [call_layer, call_transform])


def measure_boxes(images):
    """Return the height and width of the zero region in each image."""
    is_erased = images[..., 0] == 0
    return is_erased.any(axis=2).sum(axis=1), is_erased.any(axis=1).sum(axis=1)


def create_constant_images(count):
    """Fill each image with its index, so that the mean of a mixed image is its correct label."""
    values = np.arange(count, dtype="float32")
    return np.broadcast_to(values[:, None, None, None], (count, 20, 28, 3)).copy(), values


@for_each_layer
def test_layer_is_active_only_in_training_and_direct_calls(create_layer):
    layer = create_layer()
    model = keras.Sequential([keras.Input(IMAGES.shape[1:]), layer])
    for output in (model(IMAGES), model.predict(IMAGES, verbose=0), layer(IMAGES, training=False)):
        np.testing.assert_array_equal(to_numpy(output), IMAGES)
    pipeline = keras.layers.Pipeline([layer])
    for output in (layer(IMAGES), model(IMAGES, training=True), pipeline(IMAGES)):
        assert not np.array_equal(to_numpy(output), IMAGES)


@for_each_layer
def test_layer_is_active_in_compiled_fit(create_layer):
    model = keras.Sequential([create_layer(), keras.layers.Rescaling(1), keras.layers.PReLU()])
    model.compile("sgd", "mae", jit_compile=SUPPORTS_XLA)
    assert model.evaluate(IMAGES, IMAGES, verbose=0) == 0
    assert model.fit(IMAGES, IMAGES, verbose=0).history["loss"][0] > 1
    assert model.jit_compile == SUPPORTS_XLA


@for_each_layer
def test_saving_preserves_config(create_layer):
    layer = create_layer(seed=3, value_range=(-1, 1))
    keras.Sequential([keras.Input((8, 8, 3)), layer]).save("model.keras")
    loaded = keras.saving.load_model("model.keras").layers[0]
    assert (loaded.augmentation_config, loaded.seed) == (layer.augmentation_config, 3)


@for_each_layer
@for_each_entry_point
def test_seed_is_reproducible_and_calls_differ(create_layer, apply):
    layer = create_layer(seed=1)
    first_output = apply(layer, IMAGES)
    np.testing.assert_array_equal(first_output, apply(create_layer(seed=1), IMAGES))
    assert not np.array_equal(first_output, apply(layer, IMAGES))


@for_each_layer
@for_each_entry_point
def test_output_stays_in_value_range_and_input_is_unchanged(create_layer, apply):
    images = IMAGES / 255
    output = apply(create_layer(value_range=(0, 1)), images)
    np.testing.assert_array_equal(images, IMAGES / 255)
    assert output.min() >= 0 and 0.5 < output.max() <= 1


@for_each_layer
def test_overwrite_input_gives_the_same_pixels(create_layer):
    images = IMAGES.copy()
    output = create_layer(seed=0).transform(images, overwrite_input=True)
    np.testing.assert_array_equal(output, create_layer(seed=0).transform(IMAGES))
    assert (output is images) == (create_layer is create_erasing)


@for_each_layer
@for_each_entry_point
def test_single_image_and_channels_first(create_layer, apply):
    batch = IMAGES[:1]
    expected = apply(create_layer(seed=0), batch)[0]
    np.testing.assert_allclose(apply(create_layer(seed=0), batch[0]), expected, atol=1e-3)
    output = apply(create_layer(seed=0, data_format="channels_first"), batch.transpose(0, 3, 1, 2))
    np.testing.assert_allclose(output[0].transpose(1, 2, 0), expected, atol=1e-3)


@for_each_layer
def test_dynamic_image_size(create_layer):
    activation = keras.layers.PReLU(shared_axes=[1, 2])
    model = keras.Sequential([keras.Input((None, None, 3)), create_layer(), activation])
    model.compile("sgd", "mae")
    for size in (12, 20, 16):
        images = IMAGES[:, :size, :size]
        assert model.train_on_batch(images, images) > 0


@pytest.mark.parametrize("size", [12, None])
def test_trivial_augment_propagates_gradients(size):
    activation = keras.layers.PReLU(shared_axes=[1, 2])
    layer = ek.Augmentation(trivial=True, crop=(0.5, 1))
    model = keras.Sequential([keras.Input((size, size, 3)), activation, layer])
    model.compile("sgd", "mae", jit_compile=SUPPORTS_XLA)
    images = make_images(32, 12)[0].astype("float32")
    assert 1 < model.train_on_batch(images, images) < 255
    assert np.isfinite(model.get_weights()[0]).all()


@pytest.mark.backend("torch")
@pytest.mark.parametrize("fill_mode", ["reflect", "wrap"])
def test_gradients_reach_the_input(fill_mode):
    images = ops.convert_to_tensor(IMAGES).requires_grad_()
    ek.Augmentation(zoom=0.1, fill_mode=fill_mode)(images).sum().backward()
    assert images.grad.sum() > 0


@for_each_layer
def test_parallel_tf_data_calls_differ(create_layer):
    tf = pytest.importorskip("tensorflow")
    dataset = tf.data.Dataset.from_tensors(make_images(1)[0][0].astype("float32")).repeat(40)
    single = dataset.map(create_layer(), num_parallel_calls=4)
    batched = dataset.batch(4).map(create_layer().transform, num_parallel_calls=4).unbatch()
    images = [image for source in (single, single, batched) for image in source.as_numpy_iterator()]
    assert len({image.tobytes() for image in images}) == 120


@for_each_layer
def test_calls_on_threads_differ(create_layer):
    layer, images = create_layer(), make_images(1)[0]
    with ThreadPoolExecutor(4) as pool:
        assert len({output.tobytes() for output in pool.map(layer.transform, [images] * 60)}) == 60


def augment_in_worker(layer):
    return layer.transform(IMAGES).tobytes(), to_numpy(layer(IMAGES)).tobytes()


@pytest.mark.slow
@pytest.mark.backend("jax")  # The generator is NumPy's on every backend.
def test_seeded_layer_differs_between_forkserver_workers():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # Import Keras once, not in each worker.
    with ProcessPoolExecutor(2, context, max_tasks_per_child=1) as pool:
        first, second = pool.map(augment_in_worker, [create_erasing(seed=1)] * 2)
    assert len({*first, *second}) == 4


@pytest.mark.backend("tensorflow")
def test_layer_is_inactive_in_saved_model():
    import tensorflow as tf

    model = keras.Sequential([keras.Input(IMAGES.shape[1:]), create_erasing()])
    model.export("saved_model", verbose=False)
    np.testing.assert_array_equal(tf.saved_model.load("saved_model").serve(IMAGES), IMAGES)


@pytest.mark.backend("jax", "torch")
def test_transform_keeps_a_tensor_on_its_device():
    layer = ek.Augmentation.from_preset("strong")
    output = layer.transform(ops.convert_to_tensor(IMAGES), rng=np.random.default_rng(0))
    assert ops.is_tensor(output)
    expected = layer.transform(IMAGES, rng=np.random.default_rng(0))
    np.testing.assert_allclose(to_numpy(output), expected, atol=0.05)


@for_each_entry_point
@pytest.mark.parametrize("size", [(40, 40), (64, 512)])
def test_erased_boxes_follow_their_distributions(apply, size):
    layer = ek.RandomErasing(0.7, scale=(0.02, 0.04), ratio=(0.5, 2.0), seed=0)
    heights, widths = measure_boxes(apply(layer, np.ones((600, *size, 1), "float32")))
    is_erased = heights > 0
    assert stats.binomtest(int(is_erased.sum()), 600, 0.7).pvalue > 1e-3
    heights, widths = heights[is_erased], widths[is_erased]
    assert stats.kstest(heights * widths / np.prod(size), "uniform", (0.02, 0.02)).statistic < 0.12
    assert stats.kstest(np.log2(heights / widths), "uniform", (-1, 2)).statistic < 0.12


@for_each_entry_point
@pytest.mark.parametrize("channel_count", [1, 5])
def test_fill_values_replace_only_the_boxes(apply, channel_count, rng):
    images = rng.uniform(300, 400, (8, 20, 20, channel_count)).astype("float32")

    def get_fills(fill_value, **arguments):
        output = apply(create_erasing(fill_value=fill_value, **arguments), images)
        is_erased = (output < 300).all(axis=-1)
        np.testing.assert_array_equal(output[~is_erased], images[~is_erased])
        return [image[mask] for image, mask in zip(output, is_erased)]

    color = list(range(channel_count))
    assert all((fill == color).all() for fill in get_fills(color))
    assert all(len(np.unique(fill, axis=0)) == 1 for fill in get_fills("color"))
    assert max(len(np.unique(fill, axis=0)) for fill in get_fills("color", count=3)) == 3
    noise = np.concatenate(get_fills("noise", scale=(0.3, 0.5))).ravel()
    assert stats.kstest(noise, "uniform", (0, 255)).statistic < 0.06


def test_box_positions_are_exact_under_bfloat16():
    keras.config.set_dtype_policy("mixed_bfloat16")
    output = create_erasing(scale=(0.01, 0.02))(np.ones((100, 16, 1000, 1), "float32"))
    assert keras.backend.standardize_dtype(output.dtype) == "bfloat16"
    left = (to_numpy(ops.cast(output, "float32"))[..., 0] == 0).any(axis=1).argmax(axis=1)
    assert set(left[left > 512] % 4) == {0, 1, 2, 3}


def test_noise_after_rescaling_matches_the_pixels_in_compiled_fit():
    erasing = create_erasing(fill_value="noise")
    model = keras.Sequential([keras.layers.Rescaling(1 / 255), erasing, keras.layers.PReLU()])
    model.compile("sgd", "mae", jit_compile=SUPPORTS_XLA)
    assert 0.01 < model.fit(IMAGES, IMAGES / 255, verbose=0).history["loss"][0] < 0.2


@for_each_entry_point
def test_default_value_range_adapts_to_rescaled_pixels(apply):
    arguments = {"zoom": 0.2, "brightness": 0.3, "erasing": create_erasing(fill_value="color")}

    def augment(images):
        return apply(ek.Augmentation(**arguments, fill_mode="constant", seed=0), images)

    expected = augment(IMAGES)
    np.testing.assert_allclose(augment(IMAGES / 255) * 255, expected, atol=0.05)
    np.testing.assert_allclose((augment(IMAGES / 127.5 - 1) + 1) * 127.5, expected, atol=0.05)
    for centered in (IMAGES - 120, (IMAGES - IMAGES.mean()) / IMAGES.std()):
        output = augment(centered)
        assert centered.min() <= output.min() < 0 < output.max() <= centered.max()
    assert augment((IMAGES > 99).astype("float32")).max() <= 1
    dark_except_top_row = np.concatenate([IMAGES[:, :1], IMAGES[:, 1:] / 255], axis=1)
    for in_default_range in (IMAGES * 0, IMAGES / 60, dark_except_top_row):
        assert augment(in_default_range).max() > 100


@for_each_entry_point
@pytest.mark.parametrize(
    "arguments",
    [{"mixup": 1}, {"cutmix": 1}, {"mixup": 0.9, "cutmix": 0.9, "crop": (0.5, 1), "rotation": 0.1}],
    ids=["mixup", "cutmix", "both"],
)
def test_mixed_labels_match_the_pixels(apply, arguments):
    images, values = create_constant_images(41)
    layer = ek.Augmentation(**arguments)
    mixed, labels = apply(layer, images, np.eye(41, dtype="int32"))
    np.testing.assert_allclose(labels @ values, mixed.mean(axis=(1, 2, 3)), atol=1e-3)
    np.testing.assert_allclose(labels.sum(axis=1), 1, atol=1e-6)
    assert np.mean(labels.diagonal() < 1) > 0.9
    mixed, targets = apply(layer, images, values[:, None])
    np.testing.assert_allclose(targets[:, 0], mixed.mean(axis=(1, 2, 3)), atol=1e-3)


def test_mixing_probabilities_and_weights():
    images, values = create_constant_images(2000)
    layer = ek.Augmentation(mixup=0.2, cutmix=0.5, value_range=(0, 2000), seed=0)
    mixed, targets = layer.transform(images, values[:, None])
    weights = (targets[:, 0] - values) / (values[::-1] - values)
    has_cutmix = (np.ptp(mixed, axis=(1, 2, 3)) > 0) | (weights == 1)
    has_mixup = ~has_cutmix & (weights != 0)
    assert has_cutmix.mean() == pytest.approx(0.5, abs=0.04)
    assert has_mixup.mean() == pytest.approx(0.2, abs=0.04)
    assert stats.kstest(weights[has_mixup], "uniform").pvalue > 0.01
    assert stats.kstest(weights[has_cutmix], "uniform").statistic < 0.07


@for_each_entry_point
def test_class_index_is_sampled_by_mixing_weight(apply):
    classes = np.repeat(np.array([0, 7], "int32"), 2000)
    images = np.broadcast_to(classes[:, None, None, None], (4000, 2, 2, 1)).astype("float32")
    mixed, labels = apply(ek.Augmentation(mixup=1.0, seed=0), images, classes)
    assert labels.dtype == "int32" and set(labels) == {0, 7}
    weights = mixed[:, 0, 0, 0] / 7
    for low in (0, 0.25, 0.5, 0.75):
        is_in_bin = (low <= weights) & (weights < low + 0.25)
        assert np.mean(labels[is_in_bin] == 7) == pytest.approx(low + 0.125, abs=0.05)


def test_labels_keep_float32_under_mixed_precision():
    keras.config.set_dtype_policy("mixed_bfloat16")
    _, labels = ek.Augmentation(mixup=1.0)(IMAGES[:2], np.full(2, 1234.5, "float32"))
    assert to_numpy(labels).tolist() == [1234.5, 1234.5]


def test_mixing_in_tf_data_and_in_dicts():
    tf = pytest.importorskip("tensorflow")
    images, values = create_constant_images(8)
    layer = ek.Augmentation(cutmix=1.0)
    pairs = tf.data.Dataset.from_tensor_slices((images, np.eye(8, dtype="int32"))).batch(8)
    dicts = pairs.map(lambda x, y: {"images": x, "labels": y}).map(layer)
    batches = [*pairs.map(layer), *pairs.map(layer.transform), *map(dict.values, dicts)]
    outputs = keras.layers.Pipeline([layer])({"images": images, "labels": np.eye(8)})
    batches.append(map(to_numpy, outputs.values()))
    for mixed, labels in batches:
        assert not np.array_equal(mixed, images)
        np.testing.assert_allclose(np.array(labels) @ values, np.mean(mixed, (1, 2, 3)), atol=1e-3)


def test_labels_pass_through_without_mixing():
    layer, labels = ek.Augmentation(flip="horizontal"), ["cat", "dog"]
    assert layer.transform(IMAGES[:2], labels)[1] is labels
    assert layer(IMAGES[:2], labels)[1] is labels


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer, x: keras.Sequential([keras.Input(x.shape[1:]), layer]), "inside a model"),
        (lambda layer, x: keras.Sequential([layer])(x, training=True), "inside a model"),
        (lambda layer, x: layer.transform(x), "needs their labels"),
        (lambda layer, x: layer({"images": x}), "needs their labels"),
        (lambda layer, x: layer.transform(x[0], [1]), "a batch"),
        (lambda layer, x: layer.transform(x, [1, 2, 3]), "2 images"),
        (lambda layer, x: layer.transform(x, ["cat", "dog"]), "must be numeric"),
        (lambda layer, x: layer.transform(x, np.array([0.0, 2.0])), "class indices or regression"),
        (lambda layer, x: layer(x, np.array([0.0, 2.0], "f4")), "class indices or regression"),
    ],
)
def test_mixing_rejects_missing_or_ambiguous_labels(call, message):
    with pytest.raises(ek.InputError, match=message):
        call(ek.Augmentation(mixup=0.5), IMAGES[:2])


@pytest.mark.parametrize("key", ["bounding_boxes", "segmentation_masks"])
def test_geometric_transform_rejects_spatial_annotations(key):
    inputs = {"images": IMAGES, key: "anything"}
    assert ek.Augmentation(brightness=0.1)(inputs)[key] == "anything"
    with pytest.raises(ek.InputError, match=key):
        ek.Augmentation(flip="horizontal")(inputs)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ek.RandomErasing(1.5), "from 0 to 1.*probability=1.5"),
        (lambda: ek.RandomErasing(scale=(0.5, 0.1)), "scale"),
        (lambda: ek.RandomErasing(fill_value="pink"), "fill_value"),
        (lambda: ek.RandomErasing()(np.ones((4, 4))), r"shape=\(4, 4\)"),
        (lambda: ek.RandomErasing(fill_value=[1, 2]).transform(IMAGES), "2 channels"),
        (lambda: ek.Augmentation(rotation=40), "rotation=40"),
        (lambda: ek.Augmentation(crop=(0.9, 0.5)), "crop"),
        (lambda: ek.Augmentation(aspect=0), "aspect=0"),
        (lambda: ek.Augmentation(mixup=2), "mixup=2"),
        (lambda: ek.Augmentation(quarter_turns=3), "quarter_turns=3"),
        (lambda: ek.Augmentation(trivial=True).transform(np.ones((4, 4, 2))), "RGB or grayscale"),
        (lambda: ek.Augmentation.from_preset("heavy"), "'light'"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_arguments_are_mutable_attributes():
    layer = create_augmentation(mixup=0.5)
    assert {name: getattr(layer, name) for name in ALL_TRANSFORMS} == ALL_TRANSFORMS
    assert ek.Augmentation.from_config(layer.get_config()).mixup == 0.5
    erasing = create_erasing(count=2)
    assert (erasing.probability, erasing.count, erasing.scale) == (1.0, 2, (0.02, 0.33))
    assert not np.array_equal(erasing.transform(IMAGES), IMAGES)
    erasing.probability = 0.0
    np.testing.assert_array_equal(erasing.transform(IMAGES), IMAGES)


def test_generator_reproduces_release_0_1_0():
    """A stored run resumes to the uninterrupted result only while this holds."""
    images = np.random.default_rng(0).uniform(0, 255, (4, 9, 9, 3)).astype("float32")
    output = create_augmentation().transform(images, rng=np.random.default_rng(1))
    means = output.mean(axis=(1, 2, 3))
    np.testing.assert_allclose(means, [124.06, 94.01, 102.64, 107.16], atol=0.02)
    np.testing.assert_allclose(output[:, 1, 7, 0], [250.58, 53.29, 160.15, 124.56], atol=0.02)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(9, 13, 3), (1, 1, 3), (2, 7, 1)])
def test_transform_accepts_any_dtype_size_and_layout(dtype, shape, rng):
    images, labels = rng.uniform(20, 255, (61, *shape)).astype(dtype), np.eye(61)
    erasing = ek.RandomErasing(fill_value="noise")
    arguments = {"trivial": True, "erasing": erasing, "mixup": 0.3, "cutmix": 0.3, "seed": 0}
    output, _ = ek.Augmentation(**arguments).transform(images, labels)
    assert output.dtype == dtype and output.min() >= 0 and output.max() <= 255
    layer = ek.Augmentation(**arguments, data_format="channels_first")
    channels_first, _ = layer.transform(images.transpose(0, 3, 1, 2).copy(), labels)
    np.testing.assert_array_equal(channels_first.transpose(0, 2, 3, 1), output)


def test_layers_compose_with_keras_cv():
    cv_layers = pytest.importorskip("keras_cv", exc_type=ImportError).layers
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensors({"images": IMAGES + 1, "labels": np.eye(6, dtype="f4")})
    light = ek.Augmentation.from_preset("light")
    for layer in (cv_layers.RandomFlip(), light, cv_layers.MixUp(), create_erasing()):
        dataset = dataset.map(layer)
    [batch] = dataset.as_numpy_iterator()
    assert (measure_boxes(batch["images"])[0] > 0).all()
    np.testing.assert_allclose(batch["labels"].sum(axis=1), 1, rtol=1e-5)
