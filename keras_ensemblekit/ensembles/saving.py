"""Save a built ensemble, and commit the file only if it reloads and predicts the same."""

import logging
import tempfile
from pathlib import Path

import keras
import numpy as np

from keras_ensemblekit.errors import InputError, format_truncated_list
from keras_ensemblekit.models import signature
from keras_ensemblekit.saving import model_file
from keras_ensemblekit.saving.metadata import ModelMetadata, save_with_metadata
from keras_ensemblekit.utils.files import atomic_write

logger = logging.getLogger(__name__)


def save_and_reload(model: keras.Model, metadata: ModelMetadata, path: Path | None) -> keras.Model:
    """Save `model` to `path`, or to a temporary file, and return it as loaded from there.

    The reload is in safe mode, and admits only code that `model` already holds.

    Raises:
        InputError: If the file does not reload, or predicts otherwise. Nothing is written.
    """
    with (
        tempfile.TemporaryDirectory() as directory,
        atomic_write(path or Path(directory, "ensemble.keras")) as temporary_path,
    ):
        save_with_metadata(model, temporary_path, metadata)
        reloaded = model_file.reload_model(model, temporary_path)
        batch = signature.make_probe_batch(
            signature.get_input_specs(model),
            sample_count=2,
            max_value=255 if metadata.image_inputs else 1,
        )
        expected = keras.ops.convert_to_numpy(model(batch))
        actual = keras.ops.convert_to_numpy(reloaded(batch))
        if not np.allclose(actual, expected, rtol=1e-3, atol=1e-4):
            raise InputError(
                "The saved ensemble does not reproduce its members' predictions, so it was not "
                "written. A member outputs NaN, is random at inference, or does not serialize "
                "all of its state."
            )
    if custom_classes := model_file.get_custom_classes(model):
        logger.warning(
            "The file loads only where these classes are registered with Keras: %s.",
            format_truncated_list(custom_classes),
        )
    return reloaded
