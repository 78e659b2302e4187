"""ONNX and LiteRT files: their content, and the verification that precedes their commit."""

import json
import shutil
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from click.testing import CliRunner
from keras import layers

import keras_ensemblekit as ek
from keras_ensemblekit.cli import main
from keras_ensemblekit.export import formats, verification
from tests.support.images import CLASS_NAMES, make_blobs, make_images, write_class_directories
from tests.support.models import make_constant_model, make_image_model, tiny_model

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
Interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter
pytestmark = pytest.mark.backend("tensorflow")
for_each_format = pytest.mark.parametrize("path", ["e.onnx", "e.tflite"])


def run_export(path, x):
    """Return the first output and the metadata of an export, without using this package."""
    if path.endswith(".onnx"):
        session = onnxruntime.InferenceSession(path)
        [spec] = session.get_inputs()
        properties = session.get_modelmeta().custom_metadata_map
        metadata = {key: json.loads(text) for key, text in properties.items()}
        return session.run(None, {spec.name: x})[0], metadata
    interpreter = Interpreter(path)
    interpreter.allocate_tensors()
    [spec], output = interpreter.get_input_details(), interpreter.get_output_details()[0]
    values = []
    for sample in x:
        interpreter.set_tensor(spec["index"], sample[None])
        interpreter.invoke()
        values.append(interpreter.get_tensor(output["index"])[0])
    return np.array(values), json.loads(zipfile.ZipFile(path).read("metadata.json"))


def make_hard_to_export_model():
    """Return a model with the layers that exporters reject or convert incorrectly."""
    normalization = layers.Normalization()
    normalization.adapt(make_images(4, 24)[0])
    body = [layers.Conv2D(4, 3, activation="gelu"), layers.LayerNormalization()]
    head = [layers.GlobalAveragePooling2D(), layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input((24, 30, 3)), normalization, *body, *head])


def make_wide_model():
    """Return a trained color classifier whose kernels are large enough to be quantized."""
    body = [layers.Conv2D(128, 4, 4), layers.GlobalAveragePooling2D(), layers.Dense(256, "relu")]
    model = keras.Sequential(
        [keras.Input((8, 8, 3)), layers.Rescaling(1 / 64, -2), *body, layers.Dense(3, "softmax")]
    )
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    model.fit(*make_images(30, 8), epochs=5, verbose=0)
    return model


def state_convention(model):
    return ek.Member(model, class_names=CLASS_NAMES, input_range=(0, 255), channel_order="rgb")


@for_each_format
def test_export_of_several_sizes_equals_the_keras_model(run, path, capfd):
    members = [run, state_convention(make_hard_to_export_model()), make_image_model((12, 12, 1))]
    model = ek.build_ensemble(members, output=path, weights="equal", tta="horizontal")
    captured = capfd.readouterr()
    # TensorFlow logs this once in a process, unless its log level is set as the commands set it.
    messages = [line for line in captured.err.splitlines() if "oneDNN supports" not in line]
    assert not captured.out and len(messages) <= 2
    x = make_images(3, 30, seed=5)[0][:, :24].astype("float32")
    values, metadata = run_export(path, x)
    np.testing.assert_allclose(values, model.predict(x, verbose=0), atol=1e-5)
    assert metadata["class_names"] == sorted(CLASS_NAMES) and metadata["input_size"] == [24, 30]
    assert (model.exported.sample_count, model.exported.changed_count) == (48, 0)
    assert model.exported.byte_count == Path(path).stat().st_size


def test_onnx_runtime_fuses_transformer_operations():
    block = [layers.LayerNormalization(), layers.Dense(8, "gelu"), layers.Dense(2, "softmax")]
    ek.build_ensemble([keras.Sequential([keras.Input((4,)), *block])], output="e.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "fused.onnx"
    onnxruntime.InferenceSession("e.onnx", options)
    op_types = {node.op_type for node in onnx.load("fused.onnx").graph.node}
    assert "LayerNormalization" in op_types and "Erf" not in op_types


@for_each_format
def test_int8_is_smaller_accurate_and_independent_of_the_batch(dataset_path, path):
    member = make_wide_model()
    model = ek.build_ensemble(
        [state_convention(member)], data=dataset_path / "test", output=path, int8=True
    )
    assert model.exported.sample_count == 18
    assert model.exported.byte_count < 1.6 * member.count_params()
    x, y = make_images(9, 8, seed=7)
    x = x.astype("float32")
    values = run_export(path, x)[0]
    np.testing.assert_array_equal(values.argmax(axis=1), y)
    # An outlier would widen an activation scale that the batch shares.
    batch_with_outlier = np.concatenate([x, np.full_like(x[:1], 5000)])
    np.testing.assert_array_equal(run_export(path, batch_with_outlier)[0][:-1], values)
    np.testing.assert_array_equal(run_export(path, x[:1])[0], values[:1])


def test_int8_that_changes_predicted_labels_is_rejected(dataset_path):
    # The class depends on weights far smaller than one beside them, which int8 rounds to zero.
    kernel = np.zeros((64, 3, 128), "float32")
    kernel[:, :, :3], kernel[:, :, 3] = np.eye(3) / 64, 1000
    kernel[0, :, :3], kernel[1, :, :3] = 1000, 0
    first, last = layers.Dense(128), layers.Dense(3, "softmax")
    mask_corner = layers.Rescaling(np.float32(np.arange(192) >= 3).tolist())
    model = keras.Sequential([keras.Input((8, 8, 3)), layers.Flatten(), mask_corner, first, last])
    first.kernel.assign(kernel.reshape(192, 128))
    last.kernel.assign(np.eye(128, 3))
    Path("e.onnx").write_text("the old file")
    with pytest.raises(ek.InputError, match=r"changes 12 of 18 predicted labels \(66.7%\)"):
        ek.build_ensemble(
            [state_convention(model)],
            data=dataset_path / "test",
            output="e.onnx",
            int8=True,
            overwrite=True,
        )
    assert [path.read_text() for path in Path().iterdir()] == ["the old file"]


def test_float_export_that_differs_is_rejected(monkeypatch):
    monkeypatch.setattr(verification, "predict_samples", lambda _, x: np.full((len(x), 2), 0.51))
    with pytest.raises(ek.InputError, match="differ from the Keras model's by up to 0.01"):
        ek.build_ensemble([make_constant_model([0, 0], "softmax")], output="e.onnx")
    assert not list(Path().iterdir())


def test_reference_is_computed_without_tf32(monkeypatch):
    import tensorflow as tf

    is_tf32_enabled = tf.config.experimental.tensor_float_32_execution_enabled

    def predict_as_a_gpu_would(model, samples):
        return np.full((len(samples), 2), 0.5016 if is_tf32_enabled() else 0.5)

    monkeypatch.setattr(verification, "predict_samples", predict_as_a_gpu_would)
    assert is_tf32_enabled()
    model = ek.build_ensemble([make_constant_model([0, 0], "softmax")], output="e.onnx")
    assert model.exported.max_difference == 0 and is_tf32_enabled()


def test_one_unit_and_inputs_that_are_not_images(dataset_path):
    ek.build_ensemble([make_constant_model([np.log(4)], "sigmoid")], output="e.onnx")
    values, metadata = run_export("e.onnx", make_blobs(2)[0])
    np.testing.assert_allclose(values, [[0.2, 0.8]] * 2, atol=1e-6)
    assert metadata["class_names"] == ["0", "1"] and "input_size" not in metadata
    with pytest.raises(ek.InputError, match="does not take images"):
        ek.predict("e.onnx", dataset_path / "test")


@for_each_format
def test_mixed_precision_member(path):
    keras.config.set_dtype_policy("mixed_float16")
    member = make_hard_to_export_model()
    keras.config.set_dtype_policy("float32")
    ek.build_ensemble([member], output=path)
    x = make_images(3, 30)[0][:, :24].astype("float32")
    np.testing.assert_allclose(run_export(path, x)[0], member.predict(x, verbose=0), atol=5e-3)


@for_each_format
def test_unsupported_operation_is_named(path):
    inputs = keras.Input((4, 4))
    outputs = layers.Dense(2, "softmax")(layers.Flatten()(keras.ops.inv(inputs)))
    with pytest.raises(ek.InputError, match=r"does not support \(MatrixInverse\)"):
        ek.build_ensemble([keras.Model(inputs, outputs)], output=path)
    assert not list(Path().iterdir())


def test_command_verifies_a_run_on_its_training_images():
    photos = write_class_directories("photos", *make_images(24))
    ek.KFoldTrainer(tiny_model, 2, directory="run").fit(photos, image_size=8, verbose=0)
    command = ["build", "--members", "run", "--output", "model.onnx", "--int8", "--force"]
    result = CliRunner().invoke(main, command)
    assert "MB. One prediction takes" in result.stdout and "24 of 24 images" in result.stdout
    shutil.rmtree(photos)
    result = CliRunner().invoke(main, command)
    assert "verified on real images, and there are none. Pass --data" in result.stderr


def test_missing_requirements_are_reported_before_any_work(monkeypatch):
    with pytest.raises(ek.InputError, match="requires an `output` that ends in .onnx or .tflite"):
        ek.build_ensemble(["absent.keras"], output="e.keras", int8=True)
    monkeypatch.setattr(formats, "find_spec", lambda name: name != "tf2onnx")
    monkeypatch.setattr(keras.config, "backend", lambda: "jax")
    with pytest.raises(ek.InputError, match=r"\.\[export\].*KERAS_BACKEND=tensorflow"):
        ek.build_ensemble(["absent.keras"], output="e.onnx")


def test_keras_compiles_and_exports_the_built_file(run):
    import tensorflow as tf

    members = [run, make_image_model(first=[ek.RandomErasing(1.0)]), make_image_model((12, 12, 1))]
    ek.build_ensemble(members, weights="equal", tta="horizontal", output="e.keras")
    model, x = keras.saving.load_model("e.keras"), make_images(1, 20)[0].astype("float32")
    expected = model.predict_on_batch(x)
    signature = [keras.InputSpec("float32", (None, 20, 20, 3), name="images")]
    for export_format, path in {
        "onnx": "e.onnx",
        "litert": "e.tflite",
        "tf_saved_model": "e",
    }.items():
        model.export(path, export_format, False, signature)
    np.testing.assert_allclose(run_export("e.onnx", x)[0], expected, atol=1e-5)
    runner = Interpreter("e.tflite").get_signature_runner()
    [values] = runner(**dict.fromkeys(runner.get_input_details(), x)).values()
    np.testing.assert_allclose(values, expected, atol=1e-5)
    saved_model = tf.saved_model.load("e")
    np.testing.assert_allclose(saved_model.serve(x), expected, atol=1e-5)
    model.compile(jit_compile=True)
    np.testing.assert_allclose(model.predict_on_batch(x), expected, atol=1e-5)
