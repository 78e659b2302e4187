"""Check that the stored models are the ones whose predictions were scored."""

from dataclasses import replace

import numpy as np

from keras_ensemblekit.errors import InputError
from keras_ensemblekit.runs.run import StoredModel
from keras_ensemblekit.scoring.outputs import OutputType, apply_activation
from keras_ensemblekit.training.model_pool import PreparedModel

SAMPLES_PER_FOLD = 2
# Of a probability, or of a regression output's standard deviation. It admits 16-bit arithmetic.
_TOLERANCE = 0.05
_FLOAT16_RESOLUTION = 1e-3


def verify_stored_model(stored: StoredModel, model: PreparedModel) -> None:
    """Load the files of `stored`, which must reproduce its out-of-fold outputs on a sample."""
    stored_folds, expected_outputs = [], []
    for index, path in enumerate(stored.model_paths):
        fold = model.get_fold(index)
        sample_count = len(fold.validation_indices)
        positions = np.unique(np.linspace(0, sample_count - 1, SAMPLES_PER_FOLD, dtype=int))
        sample = replace(fold, validation_indices=fold.validation_indices[positions])
        stored_folds.append((sample, path))
        expected_outputs.append(stored.get_outputs(index)[positions])
    outputs = model.estimator.predict_from_files(stored_folds, stored.backbone_path)
    output_type = stored.record.output_type
    actual, expected = (
        apply_activation(np.concatenate(arrays), output_type)
        for arrays in (outputs, expected_outputs)
    )
    tolerance: float | np.ndarray = _TOLERANCE
    if output_type is OutputType.REGRESSION:
        tolerance = _TOLERANCE * stored.get_outputs().std(axis=0)
        tolerance = tolerance + _FLOAT16_RESOLUTION * np.abs(expected)
    errors = np.abs(actual - expected)
    if not np.all(errors <= tolerance):
        raise InputError(
            f"The stored files of {stored.record.name} do not reproduce its out-of-fold "
            f"predictions (an output differs by {errors.max():.3g}), so no score was written. "
            "Either the model is random at inference or loses state when it is saved, or a file "
            f"in {stored.directory} was changed. Fix the cause, and train in another directory."
        )
