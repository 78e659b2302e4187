"""The baseline for `KFoldTrainer`: four folds of a small CNN with plain Keras and scikit-learn."""

import keras
import numpy as np
from keras import layers
from sklearn.model_selection import StratifiedKFold

FOLD_COUNT = 4
CLASS_COUNT = 5


def build_cnn(image_size, is_augmented):
    augmentation = [
        layers.RandomFlip("horizontal"),
        layers.RandomRotation(0.08),
        layers.RandomZoom(0.15),
        layers.RandomTranslation(0.1, 0.1),
    ]
    body = [*(augmentation if is_augmented else []), layers.Rescaling(1 / 255)]
    for width in (16, 32, 64, 64):
        body += [layers.Conv2D(width, 3, padding="same"), layers.BatchNormalization()]
        body += [layers.ReLU(), layers.MaxPooling2D()]
    hidden = layers.Dense(64, "relu", kernel_regularizer=keras.regularizers.L2(1e-3))
    head = [layers.Flatten(), layers.Dropout(0.5), hidden, layers.Dense(CLASS_COUNT, "softmax")]
    model = keras.Sequential([keras.Input((image_size, image_size, 3)), *body, *head])
    model.compile(keras.optimizers.Adam(1e-3), "sparse_categorical_crossentropy", metrics=["acc"])
    return model


def cross_validate(x, y, epochs, is_augmented=True):
    """Return the out-of-fold predictions."""
    predictions = np.zeros((len(y), CLASS_COUNT))
    splitter = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=0)
    for training_indices, validation_indices in splitter.split(x, y):
        model = build_cnn(x.shape[1], is_augmented)
        model.fit(
            x[training_indices],
            y[training_indices],
            validation_data=(x[validation_indices], y[validation_indices]),
            epochs=epochs,
            verbose=0,
        )
        predictions[validation_indices] = model.predict(x[validation_indices], verbose=0)
    return predictions
