"""Create the estimators of a run's candidate models, each when it is first needed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from keras_ensemblekit.data.duplicates import TrainingIndex
from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.data.images.resizing import Size
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.runs.manifest import Decision, Manifest, ModelRecord
from keras_ensemblekit.runs.writer import ModelWriter
from keras_ensemblekit.saving.metadata import ImageInput, ModelMetadata
from keras_ensemblekit.training.config import ModelConfig, to_plain_options
from keras_ensemblekit.training.cross_validation import cross_validate
from keras_ensemblekit.training.estimators import factory
from keras_ensemblekit.training.estimators.base import DataSpec, Estimator, Fingerprint, Fold
from keras_ensemblekit.training.estimators.compatibility import resolve_task
from keras_ensemblekit.training.run_config import RunConfig
from keras_ensemblekit.training.training_data import Folds, TrainingData


def create_estimator(config: ModelConfig, data: TrainingData, run_config: RunConfig) -> Estimator:
    """Return the estimator for a resolved `config`. No image file is decoded."""
    data_spec = DataSpec(
        task=data.task,
        training_sample_count=len(data.main) - len(data.main) // run_config.num_folds,
        examples=data.main if isinstance(data.main, Examples) else None,
    )
    return factory.create_estimator(
        config,
        data_spec,
        seed=run_config.seed,
        verbose=run_config.verbose,
        cache_directory=run_config.directory,
    )


def apply_model_task(
    data: TrainingData, estimators: Sequence[Estimator], metric: str | None
) -> TrainingData:
    """Return `data` with the task that the models' output layers and losses imply."""
    examples = data.main if data.is_task_ambiguous and isinstance(data.main, Examples) else None
    task, *other_tasks = (resolve_task(estimator, data.task, examples) for estimator in estimators)
    if any(other_task != task for other_task in other_tasks):
        raise InputError(
            "Some models treat the labels as classes, and some as ordinal levels. "
            'Pass `task="ordinal"`.'
        )
    return data.replace_task(task.with_metric(metric))


@dataclass(frozen=True)
class PreparedModel:
    """A resolved config, with an estimator that has received its `examples`."""

    config: ModelConfig
    estimator: Estimator
    examples: Examples
    folds: Folds

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return self.estimator.compute_fingerprint()

    def create_record(self, name: str) -> ModelRecord:
        overrides = to_plain_options({} if self.config.freeze else self.config.overrides)
        return ModelRecord(
            name=name,
            output_type=self.estimator.output_type,
            settings=self.fingerprint.settings,
            measurements=self.fingerprint.measurements,
            # A description shows these two from the record itself.
            overrides={
                option: value
                for option, value in overrides.items()
                if option not in ("image_size", "epochs")
            },
            image_size=self.estimator.image_size,
            shares_backbone=self.estimator.backbone is not None,
        )

    def get_fold(self, index: int, model_name: str | None = None) -> Fold:
        return Fold(
            index=index,
            training_indices=self.folds.get_training_indices(index),
            validation_indices=self.folds.get_validation_indices(index),
            max_training_count=self._max_training_count,
            title=f"Fold {index}" if model_name is None else f"Fold {index} of {model_name}",
        )

    def train_folds(
        self,
        writer: ModelWriter,
        fold_indices: Sequence[int],
        deadline: float | None = None,
        finish_early: bool = False,
    ) -> None:
        """Cross-validate on the folds with these indices."""
        manifest = writer.run.manifest
        model_name = writer.record.name if len(manifest.decisions) > 1 else None
        folds = [self.get_fold(index, model_name) for index in fold_indices]
        metadata = {
            fold.index: self._create_metadata(fold, writer.record, manifest) for fold in folds
        }
        cross_validate(
            self.estimator,
            folds,
            writer,
            metadata,
            n_jobs=self.config.n_jobs or 1,
            deadline=deadline,
            finish_early=finish_early,
        )

    @cached_property
    def _max_training_count(self) -> int:
        return max(len(self.folds.get_training_indices(index)) for index in range(self.folds.count))

    def _create_metadata(
        self, fold: Fold, record: ModelRecord, manifest: Manifest
    ) -> ModelMetadata:
        image_inputs: tuple[ImageInput, ...] = ()
        if record.image_size and manifest.preparation and not record.shares_backbone:
            image_inputs = (ImageInput(record.image_size, manifest.preparation),)
        training_examples = self.examples.select_samples(fold.training_indices)
        return ModelMetadata(
            output_type=record.output_type,
            task=manifest.task,
            image_inputs=image_inputs,
            training_index=TrainingIndex.from_fingerprints(
                training_examples.fingerprints, training_examples.duplicates
            ),
            has_groups=self.examples.groups is not None,
        )


class ModelPool:
    """Holds the data, the folds and the candidate models of one job.

    An optional candidate costs nothing, not even a download, until `get_model` is called for it.

    Args:
        configs: The candidates, in order.
        estimators: The resolved config and the estimator of each candidate that is not optional,
            by its index. They exist already, so that a mistake in one shows before any training.
        data: The training data, after `TrainingData.split`.
        run_config: The options of the job.
        resolve: Resolves any other config.
    """

    def __init__(
        self,
        configs: Sequence[ModelConfig],
        estimators: Mapping[int, tuple[ModelConfig, Estimator]],
        data: TrainingData,
        run_config: RunConfig,
        resolve: Callable[[ModelConfig], ModelConfig] = lambda config: config,
    ) -> None:
        self.configs, self.data, self.run_config = configs, data, run_config
        self._resolve = resolve
        self.folds = data.assign_folds(
            run_config.num_folds, run_config.seed, bool(run_config.verbose)
        )
        self.fold_indices = run_config.get_fold_indices(self.folds.count)
        self._models = {
            (index, ""): self._prepare_model(config, estimator)
            for index, (config, estimator) in estimators.items()
        }
        # What the samples' labels, ids and groups are read from. These do not depend on the model.
        first_model = next(iter(self._models.values()))
        self.examples = first_model.examples
        self.image_size: Size | None = first_model.estimator.image_size

    def get_config(self, manifest: Manifest, decision: Decision) -> ModelConfig:
        """Return the unresolved config to which a decision of `manifest` refers."""
        reduction: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in decision.reduction.items()
        }
        return replace(self.configs[_get_config_index(manifest, decision)], **reduction)

    def get_model(self, manifest: Manifest, decision: Decision) -> PreparedModel:
        """Return the model to which a decision of `manifest` refers."""
        key = _get_model_key(manifest, decision)
        if key not in self._models:
            config = self._resolve(self.get_config(manifest, decision))
            estimator = create_estimator(config, self.data, self.run_config)
            self._models[key] = self._prepare_model(config, estimator)
        return self._models[key]

    def release_model(self, manifest: Manifest, decision: Decision) -> None:
        """Free the memory of a model that was excluded."""
        self._models.pop(_get_model_key(manifest, decision), None)

    def _prepare_model(self, config: ModelConfig, estimator: Estimator) -> PreparedModel:
        if estimator.image_size is not None:
            self.data = self.data.decode([estimator.image_size])
        examples = self.data.to_examples(estimator.image_size, self.folds)
        estimator.prepare_data(examples)
        return PreparedModel(config, estimator, examples, self.folds)


def _get_config_index(manifest: Manifest, decision: Decision) -> int:
    """Decisions match configs by position, so that a renamed `model_fn` resumes its run."""
    names = [other.name for other in manifest.decisions if not other.reduction]
    return 0 if decision.reduction else names.index(decision.name)


def _get_model_key(manifest: Manifest, decision: Decision) -> tuple[int, str]:
    return _get_config_index(manifest, decision), str(decision.reduction or "")
