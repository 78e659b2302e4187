"""From the arguments of `train` to model configs. No test here imports Keras."""

import pytest

import keras_ensemblekit as ek
from keras_ensemblekit.training.image_statistics import ImageStatistics, measure_images
from keras_ensemblekit.training.presets import PRESETS, create_model_configs
from keras_ensemblekit.training.selection_context import SelectionContext
from tests.support.images import make_images, write_class_directories


def build_model():
    raise AssertionError("A config does not build its model.")


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_starts_with_a_model_that_is_always_trained(preset):
    first, *others = create_model_configs([preset], False, {})
    assert not first.is_optional and all(config.screening for config in others)


def test_override_replaces_the_value_of_every_model():
    configs = create_model_configs(["best", build_model], False, {"epochs": 7, "dropout": None})
    assert {(config.epochs, config.dropout) for config in configs} == {(7, None)}


def test_freeze_applies_to_named_pretrained_networks_only():
    configs = create_model_configs(["ResNet50", "cnn", build_model], True, {})
    assert [config.name for config in configs] == ["frozen ResNet50", "cnn", "build_model"]
    assert [config.freeze for config in configs] == [True, False, False]


@pytest.mark.parametrize(
    ("models", "freeze", "options", "message"),
    [
        ([], False, {}, "at least one model"),
        (["auto", "cnn"], False, {}, "cnn twice"),
        (["auto"], True, {}, "`freeze` needs a pretrained network"),
        (["ResNet50"], True, {"augmentation": "light"}, "takes no `augmentation`"),
        (["ResNet50"], False, {"batch_norm": False}, "`batch_norm` is an option"),
        ([build_model], False, {"dropout": 0.1}, "omit `dropout`"),
        (["cnn"], False, {"dropout": 1.5}, "Received: dropout=1.5"),
        (["cnn"], False, {"epochs": 0}, "Received: epochs=0"),
        (["missing.py:build"], False, {}, r"missing\.py"),
    ],
)
def test_invalid_request_is_rejected(models, freeze, options, message):
    with pytest.raises(ek.InputError, match=message):
        create_model_configs(models, freeze, options)


@pytest.mark.parametrize(
    ("image_count", "median_size", "expected"),
    [
        (500, 400, [224, 224]),
        (1500, 400, [182, 224]),
        (500, 150, [154, 160]),
        (9000, 28, [140, 160]),
    ],
)
def test_auto_adapts_the_image_size_to_the_data(image_count, median_size, expected):
    statistics = ImageStatistics(image_count=image_count, median_size=median_size, aspect_ratio=1)
    assert [config.size_rule(statistics) for config in PRESETS["auto"][:2]] == expected


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((30, 40), (140, 140)), ((20, 40), (98, 196)), ((90, 10), (238, 84))],
)
def test_extreme_aspect_ratio_is_kept_at_equal_area(shape, expected):
    images, labels = make_images(6, size=90)
    path = write_class_directories("photos", images[:, : shape[0], : shape[1]], labels)
    assert measure_images(ek.load_images(path)).match_aspect_ratio(140, 14) == expected


def test_cnn_is_skipped_on_large_images_before_any_prediction():
    images = ek.load_images(write_class_directories("photos", *make_images(6, size=130)))
    cnn = PRESETS["auto"][-1]
    assert "128 px" in cnn.condition(SelectionContext(images, earlier_models=None))
