"""Score a trained run, and write the results that `train` and `KFoldTrainer` share."""

from dataclasses import replace
from typing import Any

from keras_ensemblekit.data.image_set import ImageSet
from keras_ensemblekit.runs import layout
from keras_ensemblekit.runs.manifest import Status
from keras_ensemblekit.runs.run import Run
from keras_ensemblekit.runs.writer import RunWriter
from keras_ensemblekit.scoring.caveats import Caveat, find_selection_caveats, find_split_caveats
from keras_ensemblekit.scoring.leaderboard import Leaderboard, build_leaderboard
from keras_ensemblekit.scoring.postprocessing.confidence_threshold import ConfidenceThreshold
from keras_ensemblekit.training.model_pool import ModelPool
from keras_ensemblekit.training.verification import verify_stored_model

# With one of these settings, a callback chooses the stored epoch by its validation score.
_EPOCH_SELECTING_SETTINGS = ("stop_training", "restore_best_weights")


def write_scores(writer: RunWriter, pool: ModelPool) -> Leaderboard:
    """Verify the stored models, fit their weights, and write the score files that are missing."""
    run = writer.read_run()
    caveats = (*find_data_caveats(pool), *_find_model_caveats(run, pool))
    leaderboard = build_leaderboard(
        [model.record.name for model in run.models],
        [replace(model.get_predictions(), caveats=caveats) for model in run.models],
        "fit",
        f"{len(pool.data.main)} out-of-fold samples",
    )
    predictions = leaderboard.predictions
    if not run.has_ensemble_config:
        for model in run.models:
            verify_stored_model(model, pool.get_model(run.manifest, model.decision))
        postprocessor_configs = []
        if (target_accuracy := pool.run_config.target_accuracy) is not None:
            threshold = ConfidenceThreshold(target_accuracy).fit(predictions)
            postprocessor_configs.append(threshold.get_config())
        writer.write_ensemble_config(leaderboard, caveats, postprocessor_configs)
    writer.write_result(layout.OUT_OF_FOLD, predictions.write_out_of_fold)
    corrections = pool.data.images.corrections if pool.data.is_file_based else []
    reviewed_ids = [correction.id for correction in corrections]
    writer.write_result(
        layout.SUSPECTS, lambda path: predictions.suspects().write(path, exclude_ids=reviewed_ids)
    )
    return leaderboard


def find_data_caveats(pool: ModelPool) -> tuple[Caveat, ...]:
    """Return what could inflate both the out-of-fold score and the test score."""
    data = pool.data
    if not isinstance(data.main, ImageSet):
        return find_split_caveats(has_groups=True)
    has_user_folds = data.cv is not None or data.main.folds is not None
    return find_split_caveats(
        has_groups=has_user_folds or pool.examples.groups is not None,
        unused_columns=data.main.unused_columns,
        corrected_label_count=sum(
            correction.label != correction.corrected_label for correction in data.main.corrections
        ),
    )


def _find_model_caveats(run: Run, pool: ModelPool) -> tuple[Caveat, ...]:
    return find_selection_caveats(
        epoch_selected_models=[
            model.record.name
            for model in run.models
            if any(map(_selects_epoch, model.record.settings.get("callbacks", ())))
        ],
        screened_models=[
            decision.name
            for decision in run.decisions
            if decision.status in (Status.SELECTED, Status.REJECTED)
            and pool.get_config(run.manifest, decision).screening
        ],
    )


def _selects_epoch(callback_settings: dict[str, Any]) -> bool:
    is_early_stopping = callback_settings["class"] == "EarlyStopping"
    return is_early_stopping or any(map(callback_settings.get, _EPOCH_SELECTING_SETTINGS))
