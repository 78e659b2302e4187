"""Save five keras.applications networks with Keras 2, and compare the loaded models' outputs."""

import itertools
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import print_header, print_row, run_process

APPLICATION_MODULES = {
    "MobileNetV2": "mobilenet_v2",
    "EfficientNetB0": "efficientnet",
    "DenseNet121": "densenet",
    "ResNet50": "resnet50",
    "VGG16": "vgg16",
}
SHAPE = (64, 64, 3)


def write_models(name, directory):
    """Write the files. Run this in a separate process, so that loading cannot use Keras 2."""
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    import tf_keras as keras

    keras.utils.set_random_seed(0)
    pixels = np.random.default_rng(0).uniform(0, 255, (16, 4, 4, 3)).astype("float32")
    pixels = pixels.repeat(16, axis=1).repeat(16, axis=2)
    preprocess = getattr(keras.applications, APPLICATION_MODULES[name]).preprocess_input
    for is_nested, includes_preprocessing in itertools.product([False, True], repeat=2):
        images = keras.Input(SHAPE)
        x = preprocess(images) if includes_preprocessing else images
        input_options = {"input_shape": SHAPE} if is_nested else {"input_tensor": x}
        base = getattr(keras.applications, name)(include_top=False, weights=None, **input_options)
        features = keras.layers.GlobalAveragePooling2D()(base(x) if is_nested else base.output)
        features = keras.layers.BatchNormalization(epsilon=1e-6)(features)
        model = keras.Model(images, keras.layers.Dense(5, "softmax")(features))
        inputs = pixels if includes_preprocessing else preprocess(pixels.copy())
        # With the batch's own statistics, random weights give outputs that depend on the image.
        for layer in model.submodules:
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.momentum = 0.0
        model(inputs, training=True)
        for layer in base.layers[: len(base.layers) // 2]:
            layer.trainable = False
        stem = directory / f"{is_nested}_{includes_preprocessing}"
        np.savez(stem, inputs=inputs, outputs=model(inputs, training=False).numpy())
        model.save(f"{stem}.h5")
        if '"__ellipsis__"' not in model.to_json():  # Keras 2 cannot write that to a .keras file.
            model.save(f"{stem}.keras")


def main():
    import keras

    from keras_ensemblekit.saving import model_file

    print_header("Network", "Files", "Largest difference", "Smallest range across images")
    for name in APPLICATION_MODULES:
        with tempfile.TemporaryDirectory() as directory:
            run_process(__file__, name, directory)
            differences, spreads = [], []
            for path in [*Path(directory).glob("*.h5"), *Path(directory).glob("*.keras")]:
                case = np.load(path.with_suffix(".npz"))
                outputs = keras.ops.convert_to_numpy(
                    model_file.load_model_file(path)[0](case["inputs"])
                )
                differences.append(np.abs(outputs - case["outputs"]).max())
                spreads.append(np.ptp(case["outputs"], axis=0).max())
            print_row(name, len(differences), f"{max(differences):.0e}", f"{min(spreads):.2f}")


if __name__ == "__main__":
    write_models(sys.argv[1], Path(sys.argv[2])) if len(sys.argv) > 1 else main()
