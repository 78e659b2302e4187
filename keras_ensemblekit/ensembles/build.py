"""`build_ensemble`: combine members into one verified model file."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ensemblekit.data.duplicates.training_index import TrainingIndex
from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.data.image_set import ImageSet
from keras_ensemblekit.data.sources.records import ImageRecord
from keras_ensemblekit.ensembles import arguments, validation
from keras_ensemblekit.ensembles.detection.conventions import detect_without_labels
from keras_ensemblekit.ensembles.ensemble import Ensemble
from keras_ensemblekit.ensembles.graph import build_export_model
from keras_ensemblekit.ensembles.loading import MemberLoader, create_loaders
from keras_ensemblekit.ensembles.saving import save_and_reload
from keras_ensemblekit.ensembles.validation import ValidationPredictions
from keras_ensemblekit.errors import InputError, format_truncated_list
from keras_ensemblekit.export.conversion import export_model
from keras_ensemblekit.export.formats import check_output_format, is_export_path
from keras_ensemblekit.report.page import Report
from keras_ensemblekit.saving.metadata import ModelMetadata
from keras_ensemblekit.scoring.leaderboard import (
    FITTED_WEIGHT_RULES,
    Leaderboard,
    WeightRule,
    build_leaderboard,
)
from keras_ensemblekit.scoring.metrics.registry import MetricFunction
from keras_ensemblekit.scoring.postprocessing.confidence_threshold import ConfidenceThreshold
from keras_ensemblekit.utils.files import PathLike, check_output_path
from keras_ensemblekit.utils.logs import message_formatter

logger = logging.getLogger(__name__)


def build_ensemble(
    members: Sequence[Any],
    *,
    data: Any = None,
    weights: str | Sequence[float] | None = None,
    metric: str | MetricFunction | None = None,
    tta: str | None = None,
    target_accuracy: float | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    allow_seen_data: bool = False,
    int8: bool = False,
) -> keras.Model:
    """Combine trained models into one model of built-in layers, which takes images of any size.

    Args:
        members: Models, `.keras` or `.h5` files, runs, other ensembles, or `Member`s. A run is
            one member, whose folds share its weight.
        data: Labeled samples that no member trained on: an `ImageSet`, its path, or `(x, y)`.
            Without it, runs are weighted on their out-of-fold predictions, and files equally.
        weights: A number for each member, or a rule: `"fit"`, `"equal"`, `"score"` (in
            proportion to `metric`) or `"max"` (each class's highest probability).
        metric: The metric to which the weights and the decision rule are fitted: a name, or a
            function `(y_true, y_pred)`. Default: the runs' metric, or else log loss or MSE.
        tta: Test-time flips to average over: `"horizontal"`, `"vertical"` or
            `"horizontal_and_vertical"`.
        target_accuracy: Fit and store a confidence threshold, above which the predictions reach
            this accuracy with 95% confidence. It requires runs or `data`.
        output: A `.keras`, `.onnx` or `.tflite` file to write. It is verified first.
        overwrite: Whether `output` may exist.
        allow_seen_data: Whether to accept `data` that a member trained on.
        int8: Whether an `.onnx` or `.tflite` file has 8-bit weights. It is verified on `data` or
            on a run's images, and rejected if more than 2% of the predicted labels change.

    Returns:
        The model, with the attributes `class_names`, `member_weights` (one for each member
        given), `leaderboard` and `report`. The last two are `None` without predictions to score.
        `exported` holds the measurements of an `.onnx` or `.tflite` file, or is `None`.

    Example:
        >>> def make_constant_model(*probabilities):
        ...     bias = keras.initializers.Constant(np.log(probabilities).tolist())
        ...     layer = keras.layers.Dense(2, "softmax", bias_initializer=bias)
        ...     return keras.Sequential([keras.Input((1,)), layer])
        >>> members = [make_constant_model(0.9, 0.1), make_constant_model(0.5, 0.5)]
        >>> build_ensemble(members, weights=[3, 1]).predict(np.zeros((1, 1)), verbose=0).round(2)
        array([[0.8, 0.2]], dtype=float32)
    """
    loaders = create_loaders(members)
    rule = arguments.parse_weight_rule(weights, len(loaders))
    arguments.check_fit_options(metric, tta, target_accuracy)
    check_output_format(output, int8, keras.config.backend())
    datasets = [Path(data)] if isinstance(data, str | Path) else getattr(data, "dataset_paths", ())
    path = None if output is None else check_output_path(output, overwrite, datasets)

    predictions = _collect_predictions(loaders, data, rule, tta, allow_seen_data)
    leaderboard = None
    if predictions is not None:
        leaderboard = build_leaderboard(
            _get_titles(loaders),
            predictions.members,
            "fit" if rule is None else rule,
            predictions.description,
            metric,
        )
    member_weights = _get_member_weights(rule, leaderboard, len(loaders))
    ensemble = _create_ensemble(loaders, member_weights, predictions, tta)
    ensemble = replace(ensemble, use_maximum=isinstance(rule, str) and rule == "max")
    # A single run already has the decision rule that its out-of-fold predictions would give.
    if leaderboard and not (len(loaders) == 1 and data is None and metric is None):
        ensemble = replace(ensemble, task=leaderboard.task)
    ensemble = _update_postprocessors(ensemble, leaderboard, target_accuracy)

    labeled_data = predictions.data if predictions else None
    images = labeled_data.images if labeled_data else None
    rgb_input = images is not None or any(loader.rgb_input for loader in loaders)
    model, metadata = ensemble.build_model(rgb_input)
    if labeled_data and leaderboard and (target_accuracy or _has_fitted_values(leaderboard)):
        metadata = _record_as_training_data(metadata, labeled_data.examples)
    exported = None
    if path is not None and is_export_path(path):
        images = images or _find_run_images(loaders)
        exported = export_model(build_export_model(model, metadata), metadata, path, int8, images)
    else:
        model = save_and_reload(model, metadata, path)
    # Bypasses Keras's attribute tracking, which would try to save these.
    vars(model).update(
        class_names=metadata.class_names,
        member_weights=member_weights,
        leaderboard=leaderboard,
        report=_create_report(loaders, ensemble, predictions, leaderboard, path),
        exported=exported,
        ensemble=ensemble,
        ensemble_metadata=metadata,
    )
    return model


def _collect_predictions(
    loaders: list[MemberLoader],
    data: Any,
    rule: WeightRule | None,
    tta: str | None,
    allow_seen_data: bool,
) -> ValidationPredictions | None:
    """Return predictions to fit to, or `None` if there are none and `rule` requires none."""
    named_runs = [(loader.name, loader.run) for loader in loaders if loader.run]
    if data is not None:
        ensemble = Ensemble.from_members([loader.load() for loader in loaders], tta=tta)
        runs = [run for _, run in named_runs]
        return validation.predict_on_data(ensemble, runs, data, allow_seen_data)
    requires_scores = isinstance(rule, str) and rule in FITTED_WEIGHT_RULES
    if len(named_runs) < len(loaders):
        if requires_scores:
            raise InputError(f'`weights="{rule}"` requires labeled `data` for model files.')
        if rule is None and len(loaders) > 1:
            logger.info("Using equal weights. To fit them, pass `data` that no member trained on.")
        return None
    try:
        predictions = validation.collect_out_of_fold(named_runs)
    except validation.IncomparableRunsError:
        if rule is None or requires_scores:
            raise
        return None
    if tta:
        return replace(predictions, description=f"{predictions.description}, without flips")
    return predictions


def _get_titles(loaders: list[MemberLoader]) -> list[str]:
    """Return the leaderboard's names. A run that the user did not name shows its models."""
    return [
        f"{loader.name} ({loader.run.description})"
        if loader.run and not loader.member.name
        else loader.name
        for loader in loaders
    ]


def _get_member_weights(
    rule: WeightRule | None, leaderboard: Leaderboard | None, member_count: int
) -> np.ndarray:
    if leaderboard is not None:
        return leaderboard.weights
    weights = rule if isinstance(rule, np.ndarray) else np.ones(member_count)
    return weights / weights.sum()


def _create_ensemble(
    loaders: list[MemberLoader],
    weights: np.ndarray,
    predictions: ValidationPredictions | None,
    tta: str | None,
) -> Ensemble:
    """Combine the members that have a weight. Without labeled data, the others are never loaded."""
    if dropped := [loader.name for loader, weight in zip(loaders, weights) if not weight]:
        logger.info("Dropped, with a weight of 0: %s.", format_truncated_list(dropped))
    indices = np.flatnonzero(weights)
    if predictions and predictions.data:  # Its members have their detected conventions.
        members = [predictions.data.ensemble.members[index] for index in indices]
        ensemble = Ensemble.from_members(members, tta=tta)
    else:
        ensemble = Ensemble.from_members([loaders[index].load() for index in indices], tta=tta)
        if any(_takes_image_files(loaders[index]) for index in indices):
            ensemble = detect_without_labels(ensemble)
    return replace(ensemble, weights=tuple(weights[indices].tolist()))


def _takes_image_files(loader: MemberLoader) -> bool:
    """Models in memory and runs on arrays take their arrays unchanged, also in an ensemble."""
    if loader.run:
        return loader.run.manifest.preparation is not None
    return isinstance(loader.source, Path) and loader.load().networks[0].is_image_model


def _update_postprocessors(
    ensemble: Ensemble, leaderboard: Leaderboard | None, target_accuracy: float | None
) -> Ensemble:
    """Fit the confidence threshold, or keep a member's own if its predictions are unchanged."""
    if target_accuracy is not None:
        if leaderboard is None:
            raise InputError(
                "`target_accuracy` requires predictions to fit the threshold to. Pass labeled "
                "`data`, or members that are runs on the same samples and groups."
            )
        threshold = ConfidenceThreshold(target_accuracy).fit(leaderboard.predictions)
        logger.info(threshold.describe())
        return replace(ensemble, postprocessors=(threshold,))
    is_unchanged = not ensemble.tta and ensemble.task == ensemble.networks[0].task
    if len(ensemble.members) == 1 and is_unchanged:
        return ensemble
    if names := [member.name for member in ensemble.members if member.postprocessors]:
        logger.warning(
            "The confidence threshold of %s does not hold for this ensemble, and is not stored. "
            "Pass `target_accuracy` to fit a new one.",
            format_truncated_list(names),
        )
    return replace(ensemble, postprocessors=())


def _has_fitted_values(leaderboard: Leaderboard) -> bool:
    """Return whether the weights or the decision rule depend on the scored samples."""
    has_fitted_weights = leaderboard.rule in FITTED_WEIGHT_RULES and len(leaderboard.members) > 1
    return has_fitted_weights or leaderboard.task != leaderboard.task.without_decision_rule()


def _record_as_training_data(metadata: ModelMetadata, examples: Examples) -> ModelMetadata:
    training_index = TrainingIndex.from_fingerprints(examples.fingerprints, examples.duplicates)
    return replace(
        metadata,
        training_index=metadata.training_index | training_index,
        has_groups=metadata.has_groups or examples.groups is not None,
    )


def _find_run_images(loaders: list[MemberLoader]) -> ImageSet | None:
    """Return the training images of the first run whose files still exist."""
    for loader in loaders:
        paths = loader.run.image_paths if loader.run else []
        if records := [ImageRecord(str(path), path) for path in paths if path is not None]:
            return ImageSet(records, [])
    return None


def _create_report(
    loaders: list[MemberLoader],
    ensemble: Ensemble,
    predictions: ValidationPredictions | None,
    leaderboard: Leaderboard | None,
    path: Path | None,
) -> Report | None:
    if predictions is None or leaderboard is None:
        return None
    runs = {loader.name: loader.run for loader in loaders if loader.run}
    report = Report(
        source=predictions.description,
        leaderboard=leaderboard,
        histories_by_model={
            name if len(run.models) == 1 else f"{name}/{model_name}": histories
            for name, run in runs.items()
            for model_name, histories in run.histories_by_model.items()
        },
        notes=[postprocessor.describe() for postprocessor in ensemble.postprocessors],
        format_message=message_formatter.get(),
        model_name=None if path is None else path.name,
    )
    if predictions.data is not None:
        _, examples, images = predictions.data
        return replace(
            report,
            test=leaderboard.predictions,
            test_images=images,
            duplicate_ids=examples.duplicates.confirmed_ids if examples.duplicates else None,
        )
    run = next(iter(runs.values()))
    duplicate_ids = run.duplicate_ids
    return replace(
        report,
        out_of_fold=leaderboard.predictions,
        image_paths=run.image_paths,
        duplicate_ids=None if duplicate_ids is None else duplicate_ids[: len(run.ids)],
    )
