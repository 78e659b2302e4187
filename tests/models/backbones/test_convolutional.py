"""The convolutional backbones compute what timm computes."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_ensemblekit as ek
from keras_ensemblekit.models.backbones import registry
from keras_ensemblekit.models.backbones.convolutional.architectures import ARCHITECTURES
from keras_ensemblekit.models.backbones.convolutional.builder import LayerBuilder
from keras_ensemblekit.models.backbones.hub import SHORT_NAMES
from keras_ensemblekit.models.backbones.spec import BuildOptions
from keras_ensemblekit.models.embeddings import build_frozen_backbone
from tests.support.images import make_images
from tests.support.models import to_numpy

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")

IMAGE_SIZE = (70, 45)  # Odd sizes at several strides expose a difference in padding.
IMAGES = make_images(2, 70)[0][:, :, :45].astype("float32")


def normalize_images(model):
    settings = model.pretrained_cfg
    normalized = (IMAGES / 255 - settings["mean"]) / settings["std"]
    return torch.tensor(normalized.transpose(0, 3, 1, 2), dtype=torch.float32)


def save_random_model(architecture):
    """Save a timm model to the current directory, with no weight at its initial 0 or 1."""
    torch.manual_seed(0)
    model = timm.create_model(architecture)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(module.weight, 0.3, 0.6)
            module.momentum = 1.0
        if getattr(module, "bias", None) is not None:
            torch.nn.init.normal_(module.bias, std=0.3)
    with torch.no_grad():
        model(torch.randn(4, 3, 64, 64))  # Sets the moving statistics.
    timm.models._hub.save_for_hf(model, ".", safe_serialization=True)
    return model.eval()


@torch.no_grad()
def compute_timm_embeddings(model):
    feature_map = model.forward_features(normalize_images(model))
    return model.forward_head(feature_map, pre_logits=True).numpy()


def assert_close(actual, expected):
    assert np.abs(expected[0] - expected[1]).max() > 0.01 * np.abs(expected).max()
    np.testing.assert_allclose(to_numpy(actual), expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    "architecture",
    [
        "resnet26",
        pytest.param("densenet121", marks=pytest.mark.backend("tensorflow")),
        pytest.param("tf_efficientnet_b2", marks=pytest.mark.backend("tensorflow")),
        "tf_mobilenetv3_small_100",
    ],
)
def test_embeddings_match_timm(architecture):
    model = save_random_model(architecture)
    assert_close(ek.load_backbone(".", IMAGE_SIZE)(IMAGES), compute_timm_embeddings(model))


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_convolution_shapes_match_timm(architecture):
    class ShapeRecorder(LayerBuilder):
        """Records the shapes without creating the layers that have weights."""

        def apply_convolution(self, x, module, filters, *, kernel_size=1, **options):
            channels = x.shape[-1]
            shapes[module] = (filters or channels, channels if filters else 1, kernel_size)
            return keras.KerasTensor((None, 8, 8, filters or channels))

        def apply_batch_norm(self, x, module, activation):
            return x

        def apply_stem(self, images, module, norm_module, filters):
            return self.apply_convolution(images, module, filters, kernel_size=7)

    shapes = {}
    options = BuildOptions(pretrained=False, frozen=False)
    recorder = ShapeRecorder(options=options, epsilon=1e-5, pads_like_tensorflow=False)
    ARCHITECTURES[architecture](recorder, keras.Input((8, 8, 3)))
    with torch.device("meta"):
        model = timm.create_model(architecture)
    assert shapes == {
        name: tuple(module.weight.shape[:3])
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Conv2d)
    }


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("efficientnet-b0", marks=pytest.mark.backend("tensorflow")),
        "mobilenetv3-large",
        pytest.param("hf://timm/resnet18.a1_in1k", marks=pytest.mark.backend("tensorflow")),
    ],
)
def test_frozen_backbone_pools_timm_feature_maps(name):
    backbone = build_frozen_backbone(name, IMAGE_SIZE)
    repository_id = SHORT_NAMES[name].repository_id if name in SHORT_NAMES else name
    model = timm.create_model(repository_id.rpartition("/")[2], pretrained=True).eval()
    with torch.no_grad():
        last_map, feature_maps = model.forward_intermediates(normalize_images(model))
    expected = []
    for feature_map in [last_map, *feature_maps[-2:-5:-1]]:
        values = feature_map.flatten(2).numpy()
        expected += [values.mean(axis=2), values.max(axis=2), np.sqrt(values.var(axis=2) + 1e-6)]
    assert_close(backbone(IMAGES), np.hstack(expected))
    assert not any(isinstance(layer, keras.layers.BatchNormalization) for layer in backbone.layers)
    assert "keras_ensemblekit" not in backbone.to_json()


@pytest.mark.backend("tensorflow")
def test_modified_architecture_is_not_built_as_the_original(monkeypatch):
    monkeypatch.setattr(registry, "import_keras_hub", lambda: None)
    config = {"architecture": "resnet18", "model_args": {"output_stride": 8}}
    Path("config.json").write_text(json.dumps(config))
    with pytest.raises(ek.InputError, match="built-in architecture.*hub. extra"):
        ek.load_backbone("./")


@pytest.mark.backend("tensorflow")
@pytest.mark.slow
def test_frozen_backbone_exports_to_onnx():
    pytest.importorskip("tf2onnx")
    save_random_model("mobilenetv3_small_100")
    backbone = build_frozen_backbone(".", (32, 48))
    head = keras.layers.Dense(3, "softmax")
    model = keras.Sequential([keras.Input((32, 48, 3)), backbone, head])
    assert ek.build_ensemble([model], output="model.onnx").exported.max_difference < 1e-4
