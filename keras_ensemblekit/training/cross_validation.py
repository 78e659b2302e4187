"""Fit an `Estimator` on each fold, and store the models with their out-of-fold predictions."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import joblib

from keras_ensemblekit.diagnostics.learning_curves import History, diagnose_history
from keras_ensemblekit.runs.writer import ModelWriter
from keras_ensemblekit.saving.metadata import ModelMetadata, save_with_metadata
from keras_ensemblekit.training.estimators.base import Estimator, Fold
from keras_ensemblekit.training.parallel.dispatch import run_folds_in_parallel
from keras_ensemblekit.utils.logs import verbosity_scope

logger = logging.getLogger(__name__)


def cross_validate(
    estimator: Estimator,
    folds: Sequence[Fold],
    writer: ModelWriter,
    metadata: Mapping[int, ModelMetadata],
    *,
    n_jobs: int = 1,
    deadline: float | None = None,
    finish_early: bool = False,
) -> None:
    """Train those of `folds` that no process has finished yet.

    Args:
        estimator: The model, after `prepare_data`.
        folds: The training and validation indices of each fold.
        writer: Where the folds are stored.
        metadata: What each fold's model file records, by fold index.
        n_jobs: How many folds train at once.
        deadline: The `time.time()` at which training stops.
        finish_early: Whether the folds share the time until `deadline`, and each is stored as it
            is when its part has elapsed.

    Raises:
        DeadlineExceeded: If `deadline` has passed, and `finish_early` is not set.
    """
    if estimator.backbone is not None:
        writer.write_backbone(estimator.backbone.save)
    worker_count = min(joblib.effective_n_jobs(n_jobs), len(folds))
    trainer = _FoldTrainer(
        estimator=estimator,
        folds={fold.index: fold for fold in folds},
        writer=writer,
        metadata=metadata,
        worker_count=worker_count,
        deadline=deadline,
        finish_early=finish_early,
        is_verbose=logger.isEnabledFor(logging.INFO),
    )
    if worker_count > 1:
        estimator.share_data(writer.share_array)
        run_folds_in_parallel(trainer.train_fold, trainer.get_missing_folds, n_jobs)
    else:
        for fold in folds:
            trainer.train_fold(fold.index)


@dataclass(frozen=True, kw_only=True)
class _FoldTrainer:
    """The state that a worker process needs to train any of the folds."""

    estimator: Estimator
    folds: dict[int, Fold]
    writer: ModelWriter
    metadata: Mapping[int, ModelMetadata]
    worker_count: int
    deadline: float | None
    finish_early: bool
    is_verbose: bool

    def get_missing_folds(self) -> list[int]:
        missing_folds = set(self.writer.missing_folds)
        return [index for index in self.folds if index in missing_folds]

    def train_fold(self, index: int) -> None:
        with verbosity_scope(self.is_verbose), self.writer.claim_fold(index) as checkpoint_path:
            if checkpoint_path is None:
                return
            start_time, fold = time.monotonic(), self.folds[index]
            result = self.estimator.fit_fold(
                fold, checkpoint_path, self._get_fold_deadline(), self.finish_early
            )
            self.writer.write_fold(
                index,
                result.outputs,
                result.history,
                lambda path: save_with_metadata(result.model, path, self.metadata[index]),
            )
            if self.is_verbose:
                self._log_result(fold, result.history, time.monotonic() - start_time)

    def _get_fold_deadline(self) -> float | None:
        if self.deadline is None or not self.finish_early:
            return self.deadline
        round_count = math.ceil(len(self.get_missing_folds()) / self.worker_count)
        return time.time() + (self.deadline - time.time()) / round_count

    def _log_result(self, fold: Fold, history: History, seconds: float) -> None:
        predictions = self.writer.get_predictions(fold.index)
        scores = predictions.compute_summary_scores()
        text = ", ".join(f"{name} {value:.4f}" for name, value in scores.items())
        logger.info("%s: %s (%.0f s)", fold.title, text, seconds)
        if predictions.is_near_chance:
            logger.info("%s: that is near chance. Check the labels, or train longer.", fold.title)
        elif history:
            diagnosis = diagnose_history(history)
            if diagnosis.kind in ("overfitting", "diverging"):
                logger.info("%s: %s", fold.title, diagnosis.finding)
