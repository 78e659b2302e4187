"""The exportable form of antialiased resizing."""

import keras
import numpy as np
from PIL import Image

from keras_ensemblekit.export.resizing import resize_antialiased


def test_matches_pillow_and_compiles(rng):
    images = keras.Input((None, None, 3))
    keras.Model(images, resize_antialiased(images, (7, 10))).save("m.keras")
    model = keras.saving.load_model("m.keras")
    model.compile(jit_compile=keras.config.backend() != "torch")
    for size in [(7, 10), (45, 31), (3, 23)]:
        x = rng.uniform(0, 255, (2, *size, 3)).astype("float32")
        expected = Image.fromarray(x[1, ..., 2]).resize((10, 7), Image.BILINEAR)
        np.testing.assert_allclose(model.predict_on_batch(x)[1, ..., 2], expected, atol=1e-3)
