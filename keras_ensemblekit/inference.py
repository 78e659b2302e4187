"""`predict` and `evaluate`: run a model, a run, an ensemble or an export on images or arrays.

Keras takes seconds to import and an export does not need it, so it is imported only for others.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_ensemblekit.data.examples import Examples, flatten_inputs
from keras_ensemblekit.data.image_set import ImageSet
from keras_ensemblekit.data.loading import is_image_source, load_unlabeled_images, to_image_set
from keras_ensemblekit.ensembles.member import Member
from keras_ensemblekit.errors import InputError, check_argument
from keras_ensemblekit.export.exported_model import ExportedModel
from keras_ensemblekit.export.formats import is_export_path
from keras_ensemblekit.scoring.postprocessing.base import Postprocessor
from keras_ensemblekit.scoring.predictions import Predictions

if TYPE_CHECKING:
    from keras_ensemblekit.ensembles.ensemble import Ensemble
    from keras_ensemblekit.scoring.evaluation import Evaluation

logger = logging.getLogger(__name__)

type Predictor = Ensemble | ExportedModel


def predict(model: Any, data: Any, *, embeddings: bool = False) -> Predictions:
    """Predict for every image or sample.

    Args:
        model: A Keras model or its file, a run or its directory, a `Member`, or an `.onnx` or
            `.tflite` file that `build_ensemble` wrote.
        data: An `ImageSet` or anything that `load_images` takes; or arrays, as the model takes
            them. Arrays of images may have any size. An export takes image files only.
        embeddings: Whether to also compute each sample's embedding.

    Returns:
        `Predictions`, with `ids`, `labels`, `probabilities`, `details`, `embeddings` and `to_csv`.
        The ids of arrays count from 0.

    Example:
        >>> predict("runs/first", "held_out/red").labels[:2]
        ['red', 'red']
    """
    predictor = load_predictor(model)
    if is_image_source(data):
        images = data if isinstance(data, ImageSet) else load_unlabeled_images(data)
        predictor = _detect_without_labels(predictor, images)
        predictions = _run_predictor(predictor, images, images.ids, embeddings)
    else:
        _check_takes_arrays(predictor, data)
        from keras_ensemblekit.models.arrays import convert_to_inputs

        inputs = convert_to_inputs(data)
        ids = [str(index) for index in range(len(flatten_inputs(inputs)[0]))]
        predictions = _run_predictor(predictor, inputs, ids, embeddings)
    if "is_ood" in predictions.details:
        flagged_count = predictions.details["is_ood"].sum()
        logger.info(
            "%d of %d images are flagged as out of distribution.%s",
            flagged_count,
            len(predictions),
            " `details` shows which." if flagged_count else "",
        )
    return predictions


def evaluate(
    model: Any, data: Any, y: Any = None, *, baseline: Any = None, metrics: Sequence[str] = ()
) -> "Evaluation":
    """Score a model on labeled samples, which it should not have trained on.

    Args:
        model: As for `predict`.
        data: An `ImageSet` or anything that `load_images` takes; arrays or a list of paths,
            with `y`; a pair `(x, y)`; or a `tf.data.Dataset`.
        y: The labels of arrays or of a list of paths.
        baseline: Another model, such as the previous version, for a paired comparison on the same
            samples. It may lack some of the classes.
        metrics: Further metrics by which to compare with `baseline`.

    Returns:
        An `Evaluation`. Its `seen` counts the images that the model is known to be fitted to, and
        its `comparison` holds the paired differences from `baseline`.

    Example:
        >>> evaluate("runs/first", "held_out").accuracy.value
        1.0
    """
    from keras_ensemblekit.scoring.comparison import compare_predictions
    from keras_ensemblekit.scoring.evaluation import Evaluation

    if y is not None:
        data = to_image_set(data, y) if is_image_source(data) else (data, y)
    elif is_image_source(data):
        data = to_image_set(data)
        data = data.test_split or data
    predictor = load_predictor(model)
    baseline_predictor = None if baseline is None else load_predictor(baseline)
    predictor, examples, inputs = _load_labeled_data(predictor, data)
    predictions, overlap_count = _predict_labeled(predictor, examples, inputs)
    predictions = replace(predictions, targets=examples.targets, groups=examples.groups)
    comparison = None
    if baseline_predictor is not None:
        baseline_predictor = _prepare_baseline(baseline_predictor, data)
        baseline_predictions, _ = _predict_labeled(baseline_predictor, examples, inputs)
        comparison = compare_predictions(predictions, baseline_predictions, metrics)
    return Evaluation(predictions, overlap_count, comparison=comparison)


def load_predictor(model: Any) -> Predictor:
    """Load `model`, in any form that `predict` takes. A `Predictor` is returned as it is."""
    if isinstance(model, ExportedModel):
        return model
    source = model.source if isinstance(model, Member) else model
    if is_export_path(source):
        if isinstance(model, Member) and model != replace(Member(source), name=model.name):
            raise InputError(
                f"{source} records its classes and its preprocessing, so none can be stated. "
                "State them for the members, and build the export again."
            )
        return ExportedModel(Path(source).expanduser())
    from keras_ensemblekit.ensembles.ensemble import Ensemble
    from keras_ensemblekit.ensembles.loading import MemberLoader

    return (
        model
        if isinstance(model, Ensemble)
        else Ensemble.from_members([MemberLoader(model).load()])
    )


def _run_predictor(
    predictor: Predictor, inputs: Any, ids: list[str], embeddings: bool = False
) -> Predictions:
    """Compute the predictions, and apply the thresholds that the model has."""
    outputs = predictor.compute_outputs(inputs, embeddings)
    predictions = Predictions(
        ids, outputs["values"], predictor.task, embeddings=outputs.get("embeddings")
    )
    postprocessors: Sequence[Postprocessor] = predictor.postprocessors
    for postprocessor in postprocessors:
        predictions = postprocessor.apply(predictions)
    details = {}
    is_accepted = predictions.details.get("is_accepted", np.ones(len(ids), bool))
    if predictor.ood_threshold is not None:
        details["ood_score"] = outputs["ood_score"]
        details["is_ood"] = outputs["ood_score"] > predictor.ood_threshold
        is_accepted = is_accepted & ~details["is_ood"]
    return replace(predictions, details={**details, "is_accepted": is_accepted})


def _predict_labeled(
    predictor: Predictor, examples: Examples, inputs: Any
) -> tuple[Predictions, int]:
    """Return the predictions with their caveats, and the count of samples seen in training."""
    predictions = _run_predictor(predictor, inputs, examples.ids.tolist())
    overlap_count = int(predictor.find_overlap(examples).sum())
    caveats = predictor.list_overlap_caveats(examples, overlap_count)
    return replace(predictions, caveats=caveats), overlap_count


def _load_labeled_data(predictor: Predictor, data: Any) -> tuple[Predictor, Examples, Any]:
    """Return the predictor with detected conventions, the samples, and the inputs to run it on."""
    if isinstance(predictor, ExportedModel):
        if not isinstance(data, ImageSet):
            _check_takes_arrays(predictor, data)
        size, preparation = predictor.image_input
        return predictor, data.to_examples(size, predictor.task, preparation), data
    from keras_ensemblekit.ensembles.labeled_data import load_labeled_data

    labeled_data = load_labeled_data(predictor, data)
    return labeled_data.ensemble, labeled_data.examples, labeled_data.inputs


def _prepare_baseline(baseline: Predictor, data: Any) -> Predictor:
    """Detect an external baseline's conventions: from the labels, unless it lacks some classes."""
    if not baseline.task.is_named:
        return _load_labeled_data(baseline, data)[0]
    if not isinstance(data, ImageSet):
        return baseline
    if set(data.class_names) <= set(baseline.task.class_names):
        return _load_labeled_data(baseline, data)[0]
    return _detect_without_labels(baseline, data)


def _detect_without_labels(predictor: Predictor, images: ImageSet) -> Predictor:
    if isinstance(predictor, ExportedModel):
        return predictor
    from keras_ensemblekit.ensembles.detection.conventions import detect_without_labels

    return detect_without_labels(predictor, images)


def _check_takes_arrays(predictor: Predictor, data: Any) -> None:
    is_export = isinstance(predictor, ExportedModel)
    check_argument(not is_export, "data", "image files if the model is an export", type(data))
