"""`train`: from labeled images to a run, its ensemble and its report."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_ensemblekit import backend
from keras_ensemblekit.report.page import Report
from keras_ensemblekit.runs import layout
from keras_ensemblekit.runs.opening import check_run_directory
from keras_ensemblekit.runs.run import Run
from keras_ensemblekit.training.artifacts import write_ensemble, write_report
from keras_ensemblekit.training.config import MODEL_OPTIONS
from keras_ensemblekit.training.estimators.base import ModelFn, Verbosity
from keras_ensemblekit.training.preparation import (
    create_configs,
    create_model_pool,
    load_training_data,
)
from keras_ensemblekit.training.run_config import RunConfig
from keras_ensemblekit.training.run_setup import open_training_run
from keras_ensemblekit.training.scores import write_scores
from keras_ensemblekit.training.selection import select_models
from keras_ensemblekit.training.time_limit import TimeLimit
from keras_ensemblekit.training.training_data import ClassWeight
from keras_ensemblekit.utils.files import PathLike
from keras_ensemblekit.utils.logs import verbosity_scope


class TrainedRun(Run):
    """The `Run` that `train` returns, with its report.

    Args:
        directory: The run directory.
        report: The value of the attribute.

    Attributes:
        report: What `report.html` shows: `out_of_fold` and `test` are `Predictions`, and
            `summary()` returns the command's last lines. `None` while folds are missing.

    Example:
        >>> run = train("photos", "runs/cnn", model="cnn", num_folds=2, image_size=8, epochs=1)
        >>> len(run.report.out_of_fold)
        48
    """

    def __init__(self, directory: PathLike, report: Report | None = None) -> None:
        super().__init__(directory)
        self.report = report


def train(
    data: Any,
    output: PathLike,
    *,
    model: str | ModelFn | Sequence[str | ModelFn] = "auto",
    time_limit: float | TimeLimit | None = None,
    target_accuracy: float | None = None,
    task: str | None = None,
    metric: str | None = None,
    corrections: PathLike | None = None,
    test: Any = None,
    test_fraction: float | None = None,
    extra_data: Any = None,
    class_weight: ClassWeight = None,
    freeze: bool = False,
    num_folds: int = 5,
    folds: Sequence[int] | None = None,
    n_jobs: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
    verbose: Verbosity = "auto",
    image_size: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    augmentation: Any = None,
    learning_rate: float | None = None,
    batch_norm: bool | None = None,
    dropout: float | None = None,
    l2: float | None = None,
    pretrained: bool | None = None,
) -> TrainedRun:
    """Cross-validate models on labeled images, and write `ensemble.keras` and a report.

    This is what `ensemblekit train` does. After an interruption, the same call resumes from the
    last checkpoint. The arguments from `image_size` on apply to every model of the run. By
    default, each model has its own values.

    Args:
        data: An `ImageSet`, or anything that `load_images` takes.
        output: The run directory.
        model: `"auto"`, `"best"`, `"cnn"`, a name that `load_backbone` takes, or a `model_fn`.
            The models of a list form one ensemble.
        time_limit: The seconds within which the call returns. Models that do not fit are
            deferred, and a later call with a larger limit adds them to the run.
        target_accuracy: Fit a confidence threshold above which predictions reach this accuracy,
            with 95% confidence, and store it in the ensemble.
        task: `"multiclass"`, `"multilabel"`, `"ordinal"` or `"regression"`. By default it is
            inferred from the labels.
        metric: The metric to which the ensemble's weights, thresholds and cut points are fitted.
        corrections: The `corrections.csv` of a report's label review, which is applied to the
            labels of `data`. No file of the dataset is modified.
        test: Images on which the ensemble is scored. Nothing is fitted to them.
        test_fraction: Instead of `test`, the fraction of `data` to hold out as the test split.
        extra_data: Images that are added to every fold's training set, and never validate.
        class_weight: `"balanced"`, or a dict of weights by class name or index.
        freeze: Whether to fit only a linear probe on the pretrained networks that `model` names.
        num_folds: At least 2. It is ignored if the data has a fold column.
        folds: The indices of the folds to train now, so that several machines can share a run.
        n_jobs: How many folds train at once. By default one for each core for `"cnn"` on a CPU,
            and otherwise 1.
        seed: The seed of the test split, the folds, the initial weights and the augmentation.
        overwrite: Whether to replace a run in `output`. It stays until the new one is complete.
        verbose: `"auto"` for progress bars and a line for each fold, 1 or 2 for Keras's output,
            or 0 for warnings only.
        image_size: The height and width to which images are resized.
        epochs: The number of passes over a fold's training set.
        batch_size: The number of samples in a step, over all devices.
        augmentation: What `KFoldTrainer.fit` takes, or `"none"`.
        learning_rate: The peak learning rate of the built-in models.
        batch_norm: Whether `"cnn"` has batch normalization.
        dropout: The dropout rate before the last layer of the built-in models.
        l2: The L2 penalty on the kernel of that layer.
        pretrained: `False` starts a named network from random weights.

    Returns:
        The run, with its `report`.

    Example:
        >>> run = train("photos", "run", model="cnn", num_folds=2, image_size=8, epochs=1)
        >>> (run.directory / "ensemble.keras").exists(), len(run.report.out_of_fold)
        (True, 48)
    """
    model_options = {name: value for name, value in locals().items() if name in MODEL_OPTIONS}
    limit = time_limit if isinstance(time_limit, TimeLimit | None) else TimeLimit(time_limit)
    start_time = time.time() if limit is None else limit.start_time
    run_config = RunConfig(
        directory=Path(output).expanduser().absolute(),
        num_folds=num_folds,
        seed=seed,
        overwrite=overwrite,
        verbose=verbose,
        metric=metric,
        target_accuracy=target_accuracy,
        requested_folds=folds,
        results=layout.RESULT_FILES,
    )
    check_run_directory(run_config.directory, overwrite)
    configs = create_configs(model, freeze, run_config, **model_options)
    report = None
    with verbosity_scope(verbose), backend.preserve_random_state():
        dataset = load_training_data(
            data,
            task=task,
            metric=metric,
            corrections=corrections,
            test=test,
            test_fraction=test_fraction,
            extra_data=extra_data,
            class_weight=class_weight,
        )
        pool = create_model_pool(configs, dataset, run_config, test_fraction, n_jobs)
        with open_training_run(pool) as writer:
            if select_models(writer, pool, limit).is_trained:
                with writer.lock_results():
                    leaderboard = write_scores(writer, pool)
                    ensemble = write_ensemble(writer, pool)
                    report = write_report(writer, pool, leaderboard, ensemble, start_time)
    return TrainedRun(writer.get_current_directory(), report)
