"""The results that are built from a run's stored models: detector, ensemble and report."""

import time
import timeit
from dataclasses import replace
from functools import partial
from pathlib import Path

import keras
import numpy as np

from keras_ensemblekit.augment.preview import create_preview
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.ensembles.build import build_ensemble
from keras_ensemblekit.ensembles.loading import MemberLoader
from keras_ensemblekit.ensembles.member import Member
from keras_ensemblekit.ensembles.ood.fitting import fit_run_detector
from keras_ensemblekit.inference import evaluate
from keras_ensemblekit.models.prediction import round_up_to_replica_multiple
from keras_ensemblekit.report.job_summary import JobSummary
from keras_ensemblekit.report.page import Report
from keras_ensemblekit.runs import embedding_cache, layout, migrations
from keras_ensemblekit.runs.run import Run, StoredModel
from keras_ensemblekit.runs.writer import RunWriter
from keras_ensemblekit.scoring.caveats import find_test_caveats
from keras_ensemblekit.scoring.leaderboard import Leaderboard
from keras_ensemblekit.scoring.postprocessing.confidence_threshold import ConfidenceThreshold
from keras_ensemblekit.scoring.sample_size import SampleSizeCurve
from keras_ensemblekit.training.estimators.keras_fit import KerasFitEstimator
from keras_ensemblekit.training.fingerprint import EMBEDDING_KEY
from keras_ensemblekit.training.model_pool import ModelPool
from keras_ensemblekit.training.presets import includes_preset
from keras_ensemblekit.training.sample_size_curve import compute_probe_curve
from keras_ensemblekit.training.scores import find_data_caveats
from keras_ensemblekit.utils.logs import message_formatter

_TIMED_CALL_COUNT = 3


def create_loader(writer: RunWriter) -> MemberLoader:
    # The files are this job's, so any code in them is the user's.
    member = Member(writer.read_run(), name=writer.output_directory.name, safe_mode=False)
    return MemberLoader(member, rgb_input=True)


def write_ood_detector(writer: RunWriter, pool: ModelPool, loader: MemberLoader) -> None:
    """Fit and write the out-of-distribution detector of a run on image files, unless it exists."""
    manifest = writer.read_run().manifest
    # An existing ensemble file would not receive it.
    paths = (writer.directory / name for name in (layout.OOD_DETECTOR, layout.ENSEMBLE))
    if migrations.is_legacy(manifest) or any(path.exists() for path in paths):
        return
    detector = fit_run_detector(loader, pool.data.images, partial(_read_embeddings, pool))
    if detector is not None:
        writer.write_result(layout.OOD_DETECTOR, detector.save)


def write_ensemble(writer: RunWriter, pool: ModelPool) -> keras.Model:
    """Build the run's ensemble, and write its file unless that exists."""
    loader = create_loader(writer)
    write_ood_detector(writer, pool, loader)

    def build(path: Path | None) -> keras.Model:
        return build_ensemble([loader], output=path)

    model = writer.write_result(layout.ENSEMBLE, build)
    return build(None) if model is None else model


def write_report(
    writer: RunWriter,
    pool: ModelPool,
    leaderboard: Leaderboard,
    model: keras.Model,
    start_time: float,
) -> Report:
    """Score `model` on the test split, and write the report unless it exists."""
    run, data = writer.read_run(), pool.data
    assert pool.examples.duplicates is not None
    report = Report(
        out_of_fold=leaderboard.predictions,
        leaderboard=leaderboard if len(run.models) > 1 else None,
        histories_by_model=run.histories_by_model,
        training_images=data.images,
        duplicate_ids=pool.examples.duplicates.confirmed_ids[: len(data.images)],
        augmentation_preview=_create_augmentation_preview(run, pool),
        sample_size_curve=_compute_sample_size_curve(run, pool),
        notes=_list_notes(run),
        model_name=layout.ENSEMBLE,
        suspects_file=layout.SUSPECTS,
        format_message=message_formatter.get(),
    )
    if data.test is not None:
        predictions = evaluate(model.ensemble, data.test).predictions
        test_caveats = find_test_caveats(similar_image_count=data.similar_test_count)
        caveats = dict.fromkeys([*predictions.caveats, *find_data_caveats(pool), *test_caveats])
        report.test = replace(predictions, caveats=tuple(caveats))
        report.test_images = data.test
        report.source = f"{len(data.test)} held-out test images"
    report.job = JobSummary(
        models=[stored.record.description for stored in run.models],
        options={"folds": str(run.num_folds), "seed": str(run.manifest.settings.seed)},
        seconds_per_image=_measure_seconds_per_image(model, run),
        seconds=time.time() - start_time,
        file_bytes=(run.directory / layout.ENSEMBLE).stat().st_size,
        adjustable_options=_get_adjustable_options(run, pool),
    )
    writer.write_result(layout.REPORT, report.save)
    return report


def _read_embeddings(pool: ModelPool, stored: StoredModel) -> LazyArray | None:
    """Return the cached embeddings of a model with a frozen backbone, or else `None`."""
    model = pool.get_model(stored.run.manifest, stored.decision)
    key = model.fingerprint.settings.get(EMBEDDING_KEY)
    if key is None:
        return None
    return embedding_cache.read_embeddings(model.examples.inputs, pool.run_config.directory, key)


def _compute_sample_size_curve(run: Run, pool: ModelPool) -> SampleSizeCurve | None:
    """Refit the first linear probe on subsets. In `train`, every frozen model is one."""
    stored = next((model for model in run.models if model.record.shares_backbone), None)
    if stored is None:
        return None
    examples = pool.get_model(run.manifest, stored.decision).examples
    return compute_probe_curve(stored.get_predictions(), examples, _read_embeddings(pool, stored))


def _list_notes(run: Run) -> list[str]:
    reasons = [decision.reason for decision in run.decisions if decision.reason]
    thresholds = map(ConfidenceThreshold.from_config, run.postprocessor_configs)
    return reasons + [threshold.describe() for threshold in thresholds]


def _create_augmentation_preview(run: Run, pool: ModelPool) -> np.ndarray | None:
    """Return training images as the first augmented model of the ensemble received them."""
    for stored in run.models:
        estimator = pool.get_model(run.manifest, stored.decision).estimator
        if isinstance(estimator, KerasFitEstimator) and estimator.loader.augmentation is not None:
            assert estimator.image_size is not None
            augmenter, targets = estimator.loader.augmentation, estimator.loader.targets
            return create_preview(pool.data.images, augmenter, estimator.image_size, targets)
    return None


def _get_adjustable_options(run: Run, pool: ModelPool) -> set[str]:
    options = {"epochs", "augmentation"} if run.histories_by_model else set()
    return options if includes_preset(pool.configs, "best") else options | {"best"}


def _measure_seconds_per_image(model: keras.Model, run: Run) -> float:
    size = max(stored.record.image_size or (1, 1) for stored in run.models)
    batch = np.zeros((round_up_to_replica_multiple(1), *size, 3), "float32")  # One per device.
    model.predict_on_batch(batch)  # The first call compiles.
    durations = timeit.repeat(
        lambda: model.predict_on_batch(batch), repeat=_TIMED_CALL_COUNT, number=1
    )
    return min(durations)
