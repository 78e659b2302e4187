import keras
import numpy as np
import pytest
from keras import layers

import keras_ensemblekit as ek
from keras_ensemblekit.models.backbones import applications, registry
from tests.support.images import make_images
from tests.support.models import to_numpy

RESNET = "hf://timm/resnet18.a1_in1k"


@pytest.fixture
def keras_hub():
    return pytest.importorskip("keras_hub", exc_type=ImportError)


@pytest.mark.parametrize("family", ["densenet", "efficientnet", "resnet", "xception"])
def test_application_includes_its_normalization(family, monkeypatch):
    def build_identity(input_shape, **options):
        return keras.Sequential([keras.Input(input_shape), layers.Identity()])

    preprocess = getattr(keras.applications, family).preprocess_input
    application = applications.Application("Net", build_identity, preprocess)
    monkeypatch.setattr(applications, "list_applications", lambda: {"net": application})
    images = make_images(2, 8)[0].astype("float32")
    actual = to_numpy(ek.load_backbone("Net", 8)(images))
    np.testing.assert_allclose(actual, preprocess(images.copy()), atol=1e-4)


@pytest.mark.backend("tensorflow")
def test_application_is_found_by_name():
    names = set(applications.list_applications())
    assert {"densenet201", "efficientnetb7", "mobilenetv3small"} < names
    model = ek.Classifier("MobileNet", pretrained=False)(5, (40, 40, 3), 100)
    assert (model.input_shape, model.output_shape) == ((None, 40, 40, 3), (None, 5))


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("resnet18", RESNET),
        ("dinov2", "dinov2-"),
        ("efficientnet_b0", "efficientnet-b0"),
        ("mobilenet_v3_smal", "MobileNetV3Small"),
    ],
)
def test_unknown_name_is_rejected_with_the_nearest_names(name, nearest):
    with pytest.raises(ek.InputError, match=f"The nearest names are .*{nearest}"):
        ek.load_backbone(name)


@pytest.mark.backend("tensorflow")
def test_failed_application_download_is_an_error(monkeypatch):
    def fail_to_download(**options):
        raise Exception("URL fetch failure")

    fail_to_download.__module__ = keras.applications.DenseNet201.__module__
    monkeypatch.setattr(keras.applications, "DenseNet201", fail_to_download)
    with pytest.raises(ek.InputError, match="Cannot load DenseNet201.*URL fetch failure"):
        ek.load_backbone("DenseNet201")


@pytest.mark.backend("tensorflow")
def test_keras_hub_model_matches_the_built_in_one_and_needs_only_keras(keras_hub, monkeypatch):
    images = make_images(2, 64)[0].astype("float32")
    expected = to_numpy(ek.load_backbone(RESNET, 64)(images))
    monkeypatch.setattr(registry, "_SPEC_FACTORIES", ())
    backbone = ek.load_backbone(RESNET, 64)
    np.testing.assert_allclose(to_numpy(backbone(images)), expected, atol=1e-3)
    assert "keras_hub" not in backbone.to_json()


@pytest.mark.backend("tensorflow")
def test_keras_hub_classifier_as_a_member_matches_its_predict(keras_hub):
    classifier = keras_hub.models.ImageClassifier.from_preset(
        RESNET, num_classes=3, activation="softmax"
    )
    images = make_images(2, 100)[0].astype("float32")
    actual = to_numpy(ek.build_ensemble([classifier])(images))
    np.testing.assert_allclose(actual, classifier.predict(images, verbose=0), atol=1e-4)


@pytest.mark.backend("tensorflow")
def test_unknown_name_is_rejected_before_any_image_is_decoded(dataset_path, monkeypatch):
    monkeypatch.delattr("keras_ensemblekit.data.image_set.decode_images")
    with pytest.raises(ek.InputError, match="nearest names"):
        ek.train(dataset_path / "train", "run", model="resnet")
