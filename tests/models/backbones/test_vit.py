"""The vision transformers compute what `transformers` computes."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import safetensors.numpy

import keras_ensemblekit as ek
from keras_ensemblekit.models.embeddings import build_frozen_backbone
from tests.support.images import make_images
from tests.support.models import to_numpy

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
TINY = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 4}


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    """Tiny models whose weights are all random, and the directories that they are saved in."""
    torch.manual_seed(0)
    settings = {"intermediate_size": 20, **TINY}
    text_settings = {"vocab_size": 4, "bos_token_id": 0, "eos_token_id": 2, **settings}
    models = {
        "dinov2": transformers.Dinov2Model(transformers.Dinov2Config(image_size=20, **TINY)),
        "vit": transformers.ViTForImageClassification(
            transformers.ViTConfig(image_size=20, **settings)
        ),
        # Its 16 patches would also fit a square grid.
        "rectangular_vit": transformers.ViTModel(
            transformers.ViTConfig(image_size=[8, 32], **settings)
        ),
        "siglip": transformers.SiglipModel(
            transformers.SiglipConfig(
                vision_config={"image_size": 20, **settings}, text_config=text_settings
            )
        ),
    }
    references = {}
    for name, model in models.items():
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.5)
        directory = tmp_path_factory.mktemp(name)
        model.save_pretrained(directory)
        (directory / "preprocessor_config.json").write_text(json.dumps(IMAGENET))
        references[name] = getattr(model, "vision_model", model.base_model).eval(), directory
    return references


@torch.no_grad()
def run_reference(model, images, **options):
    normalized = (images / 255 - IMAGENET["image_mean"]) / IMAGENET["image_std"]
    return model(torch.tensor(normalized.transpose(0, 3, 1, 2), dtype=torch.float32), **options)


@pytest.mark.parametrize(
    ("name", "image_size", "options"),
    [
        ("dinov2", (20, 20), {}),
        ("dinov2", (9, 31), {}),
        ("vit", (20, 20), {}),
        ("vit", (9, 31), {"interpolate_pos_encoding": True}),
        ("rectangular_vit", (8, 32), {}),
        ("siglip", (20, 20), {}),
        ("siglip", (9, 31), {"interpolate_pos_encoding": True}),
    ],
)
def test_embeddings_match_transformers(references, name, image_size, options, rng):
    model, directory = references[name]
    images = rng.uniform(0, 255, (3, *image_size, 3)).astype("float32")
    outputs = run_reference(model, images, **options)
    expected = outputs.pooler_output if name == "siglip" else outputs.last_hidden_state[:, 0]
    actual = to_numpy(ek.load_backbone(str(directory), image_size)(images))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_frozen_backbone_pools_each_depth_and_needs_only_keras(references, rng):
    model, directory = references["dinov2"]
    images = rng.uniform(0, 255, (3, 16, 12, 3)).astype("float32")
    expected = []
    for tokens in run_reference(model, images, output_hidden_states=True).hidden_states[:0:-1]:
        tokens = model.layernorm(tokens).detach().numpy()
        patches = tokens[:, 1:]
        expected += [tokens[:, 0], patches.mean(1), np.sqrt(patches.var(1) + 1e-6)]
    build_frozen_backbone(str(directory), (16, 12)).save("backbone.keras")
    loaded = keras.saving.load_model("backbone.keras")
    np.testing.assert_allclose(loaded.predict(images, verbose=0), np.hstack(expected), atol=1e-4)
    assert "keras_ensemblekit" not in loaded.to_json()


def test_pretrained_dinov2_matches_transformers():
    images = make_images(2, 70)[0][:, :56].astype("float32")
    backbone = ek.load_backbone("dinov2-small", (56, 70))
    model = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small")
    expected = run_reference(model, images).pooler_output
    np.testing.assert_allclose(to_numpy(backbone(images)), expected, atol=5e-4)


@pytest.mark.backend("tensorflow")
def test_bfloat16_checkpoint_loads(references):
    directory = references["vit"][1]
    tensors = safetensors.numpy.load_file(directory / "model.safetensors")
    rounded = {name: tensor.astype("bfloat16") for name, tensor in tensors.items()}
    safetensors.numpy.save_file(rounded, "model.safetensors")
    shutil.copy(directory / "config.json", ".")
    gamma = ek.load_backbone(".", 8).get_layer("final_norm").gamma
    np.testing.assert_allclose(gamma.numpy(), tensors["vit.layernorm.weight"], rtol=0.01)


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize(
    ("changes", "image_size", "message"),
    [
        ({"use_swiglu_ffn": True}, 8, "use_swiglu_ffn=True. Only False"),
        ({"patch_size": [4, 2]}, 8, "Only square patches"),
        ({"image_size": 16}, 8, "implies 16 position embeddings. Received: 25"),
        ({"num_hidden_layers": 3}, 8, "has no tensor 'encoder.layer.2"),
        ({}, 3, "`image_size` must be at least 4"),
    ],
)
def test_unsupported_config_is_rejected(references, changes, image_size, message):
    shutil.copytree(references["dinov2"][1], "model")
    config_path = Path("model/config.json")
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | changes))
    with pytest.raises(ek.InputError, match=message):
        ek.load_backbone("model", image_size)


@pytest.mark.backend("tensorflow")
def test_missing_or_damaged_weights_are_rejected(references):
    shutil.copy(references["dinov2"][1] / "config.json", ".")
    with pytest.raises(ek.InputError, match="has no model.safetensors"):
        ek.load_backbone(".", 8)
    Path("model.safetensors").write_bytes(b"version https://git-lfs")
    with pytest.raises(ek.InputError, match="Cannot load .* weights are complete"):
        ek.load_backbone(".", 8)
