"""The estimator that trains a compiled Keras model with `fit`."""

import gc
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ensemblekit import backend
from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.data.images.resizing import Size
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.models import classifier, signature
from keras_ensemblekit.models.losses import LossProbe, resolve_loss_function
from keras_ensemblekit.models.prediction import (
    measure_sample_seconds,
    predict_eagerly,
    predict_samples,
    round_up_to_replica_multiple,
)
from keras_ensemblekit.training import fingerprint
from keras_ensemblekit.training.config import ModelConfig
from keras_ensemblekit.training.estimators import compatibility, stored_models, user_callbacks
from keras_ensemblekit.training.estimators.augmentation import check_keeps_scale, resolve_augmenter
from keras_ensemblekit.training.estimators.base import (
    ArrayStore,
    DataSpec,
    Fingerprint,
    Fold,
    FoldResult,
    Verbosity,
)
from keras_ensemblekit.training.estimators.batching import (
    BatchLoader,
    TrainingBatches,
    share_inputs,
)
from keras_ensemblekit.training.estimators.fit_loop import (
    INFERENCE_COST,
    FitLoop,
    measure_step_seconds,
)
from keras_ensemblekit.training.estimators.model_factory import ModelFactory, build_variables

_MIN_PARAMETERS_TO_COLLECT = 1_000_000


class KerasFitEstimator:
    """Trains a new model from `config.model_fn` on each fold.

    The constructor builds one model for inspection, so that mistakes show before any training.

    Args:
        config: A resolved configuration.
        data: What is known about the data before it is decoded.
        seed: The run's seed.
        verbose: As for `KFoldTrainer.fit`.
        embedding_shape: The shape of a sample, if the model is the head of a frozen backbone.

    Attributes:
        loader: The source of all batches, after `prepare_data`.
    """

    backbone = None

    def __init__(
        self,
        config: ModelConfig,
        data: DataSpec,
        seed: int,
        verbose: Verbosity,
        embedding_shape: tuple[int, ...] | None = None,
    ) -> None:
        assert config.epochs is not None and config.batch_size is not None
        self._epochs = config.epochs
        self._batch_size = config.batch_size
        self._augmentation = config.augmentation
        self._callbacks = config.callbacks or ()
        self._flip_at_test_time = config.flip_at_test_time and embedding_shape is None
        self._seed = seed
        self._verbose = verbose
        self._factory = ModelFactory(config.model_fn)
        self._model_arguments = {
            "num_classes": len(data.task.class_names),
            "input_shape": embedding_shape or _get_input_shape(config, data),
            "task": data.task,
        }
        steps_per_epoch = math.ceil(data.training_sample_count / self._batch_size)
        self._typical_total_steps = steps_per_epoch * self._epochs
        model = self._factory.build(
            seed, **self._model_arguments, total_steps=self._typical_total_steps, fold=0
        )
        user_callbacks.check_callbacks(self._create_callbacks(0), model)

        self.image_size: Size | None = None
        self._is_grayscale = False
        indices = np.zeros(round_up_to_replica_multiple(1), int)
        if embedding_shape is not None:
            batch = np.zeros((len(indices), *embedding_shape), "float32")
        elif data.examples is not None:
            batch = BatchLoader(data.examples, data.examples.targets)[indices]
        else:
            size, self._is_grayscale = compatibility.resolve_image_shape(model, config.image_size)
            self.image_size = size
            batch = np.zeros((len(indices), *size, 1 if self._is_grayscale else 3), "float32")
        build_variables(model, batch)

        self.unit_count = signature.count_output_units(model, "The model")
        loss = resolve_loss_function(model.loss)
        loss_probe = None if loss is None else LossProbe(loss, self.unit_count)
        self.output_type = signature.infer_output_type(
            model, self.unit_count, loss
        ) or compatibility.infer_output_type_from_task(data.task, self.unit_count)
        self._takes_dense_targets = loss_probe.takes_dense_targets if loss_probe else None
        self._casts_inputs = signature.casts_inputs(model)
        self._has_user_code = fingerprint.has_user_code(fingerprint.serialize_model(model))
        self._model_fingerprint = fingerprint.compute_model_fingerprint(
            model, loss_probe, self._create_callbacks(0), self._epochs, self._typical_total_steps
        )
        self._is_trainable = bool(model.trainable_weights)
        self._measured_fold_seconds: float | None = None
        self._prediction_seconds: float | None = None

    def prepare_data(self, examples: Examples) -> None:
        self.loader = BatchLoader(
            examples,
            compatibility.encode_targets_for_loss(
                examples, self.unit_count, self._takes_dense_targets
            ),
            augmentation=resolve_augmenter(self._augmentation, examples),
            is_grayscale=self._is_grayscale,
            keeps_uint8=self._casts_inputs,
        )
        check_keeps_scale(self.loader)

    def compute_fingerprint(self) -> Fingerprint:
        model = self._model_fingerprint
        settings = model.settings | {"estimator": "fit"}
        settings["flip_at_test_time"] = self._flip_at_test_time
        if not self._is_trainable:
            return Fingerprint(settings, model.measurements)
        augmentation = fingerprint.compute_augmentation_fingerprint(self.loader)
        settings |= {"epochs": self._epochs, "batch_size": self._batch_size}
        return Fingerprint(
            settings | augmentation.settings, model.measurements | augmentation.measurements
        )

    def estimate_setup_seconds(self) -> float:
        return 0.0

    def estimate_fold_seconds(self, fold: Fold) -> float:
        """Time a few steps, unless a fold was trained. The next fold reuses the compiled step."""
        if self._measured_fold_seconds is None:
            start_time = time.monotonic()
            batches = self._create_batches(fold)
            model = self._get_compiled_model(fold, batches)
            build_seconds = time.monotonic() - start_time
            step_seconds = measure_step_seconds(model, batches) if self._is_trainable else 0.0
            self._prediction_seconds = INFERENCE_COST * step_seconds / self._batch_size
            # Validation after each epoch, the final prediction, and one pass to adapt the model.
            inference_count = (self._epochs + 1) * len(fold.validation_indices)
            inference_count += len(fold.training_indices)
            self._measured_fold_seconds = (
                2 * build_seconds  # Saving takes about as long as building.
                + self._epochs * len(batches) * step_seconds
                + inference_count * self._prediction_seconds
            )
        return self._measured_fold_seconds

    def estimate_prediction_seconds(self) -> float:
        if self._prediction_seconds is None:
            model = self._factory.build_for_inspection(**self._model_arguments)
            self._prediction_seconds = measure_sample_seconds(model, self.loader)
        return self._prediction_seconds * (2 if self._flip_at_test_time else 1)

    def fit_fold(
        self,
        fold: Fold,
        checkpoint_path: Path,
        deadline: float | None = None,
        finish_early: bool = False,
    ) -> FoldResult:
        start_time = time.monotonic()
        is_resumed = checkpoint_path.exists()
        batches = self._create_batches(fold)
        model = self._get_compiled_model(fold, batches)
        classifier.adapt_model(model, self.loader.examples.select_samples(fold.training_indices))
        history = {}
        if model.trainable_weights:
            is_builtin = isinstance(self._factory.model_fn, classifier.Classifier)
            loop = FitLoop(
                model=model,
                fold=fold,
                batches=batches,
                epochs=self._epochs,
                callbacks=self._create_callbacks(fold.index),
                # A fit that may end early could otherwise end without any validation.
                may_skip_validation=is_builtin and not finish_early,
                verbose=self._verbose,
            )
            history = loop.run(checkpoint_path, deadline, finish_early)
        outputs = self._predict(model, fold.validation_indices)
        try:
            stored_models.check_finite(model, outputs, fold)
        except InputError:
            checkpoint_path.unlink(missing_ok=True)
            raise
        if not is_resumed:
            self._measured_fold_seconds = time.monotonic() - start_time
        return FoldResult(self._convert_for_storage(model), outputs, history)

    def predict_from_files(
        self, stored_folds: Sequence[tuple[Fold, Path]], backbone_path: Path | None = None
    ) -> list[np.ndarray]:
        return [
            predict_eagerly(self._load_model(fold, path), self.loader, fold.validation_indices)
            for fold, path in stored_folds
        ]

    def share_data(self, store: ArrayStore) -> None:
        # Each worker gets its own copy of `model_fn`, where a shared layer would go unnoticed.
        self._factory.build_for_inspection(**self._model_arguments)
        self.loader = replace(self.loader, examples=share_inputs(self.loader.examples, store))

    def _create_callbacks(self, fold_index: int) -> list[keras.callbacks.Callback]:
        return user_callbacks.create_fold_callbacks(self._callbacks, fold_index)

    def _create_batches(self, fold: Fold) -> TrainingBatches:
        seed = int(np.random.SeedSequence([self._seed, fold.index]).generate_state(1)[0]) // 2
        return TrainingBatches(self.loader, fold, self._batch_size, seed)

    def _build_model(self, fold: Fold, batches: TrainingBatches) -> keras.Model:
        model = self._factory.build(
            batches.seed,
            **self._model_arguments,
            total_steps=len(batches) * self._epochs,
            fold=fold.index,
        )
        with backend.seed_scope(batches.seed + 1):  # A subclass may create layers as it is built.
            build_variables(model, self.loader[np.zeros(round_up_to_replica_multiple(1), int)])
        return model

    def _get_compiled_model(self, fold: Fold, batches: TrainingBatches) -> keras.Model:
        """Return a model in the fold's initial state, and free the one that this replaces."""
        model = self._factory.reuse_compiled_model(self._build_model(fold, batches))
        is_reused = model.train_function is not None
        # Models have reference cycles. A collection takes longer than a small model's fold.
        if model.count_params() >= _MIN_PARAMETERS_TO_COLLECT or (fold.index and not is_reused):
            gc.collect()
        return model

    def _predict(self, model: keras.Model, indices: np.ndarray) -> np.ndarray:
        """Return what the stored model outputs, through the function that `model` has compiled."""
        outputs = predict_samples(model, self.loader, indices, self._batch_size)
        if not self._flip_at_test_time:
            return outputs
        flipped_loader = replace(self.loader, is_flipped=True)
        return (outputs + predict_samples(model, flipped_loader, indices, self._batch_size)) / 2

    def _convert_for_storage(self, model: keras.Model) -> keras.Model:
        model = stored_models.strip_optimizer(model)
        return stored_models.add_flip_averaging(model) if self._flip_at_test_time else model

    def _load_model(self, fold: Fold, path: Path) -> keras.Model:
        """Load a stored fold, or only its weights if loading it would need user code."""
        if not self._has_user_code:
            return stored_models.load_stored_model(path)
        model = self._convert_for_storage(self._build_model(fold, self._create_batches(fold)))
        model.load_weights(path)
        return model


def _get_input_shape(config: ModelConfig, data: DataSpec) -> Any:
    """Return the `input_shape` argument of `model_fn`."""
    if data.examples is not None:
        return data.examples.input_shape
    return (*compatibility.to_size(config.image_size or signature.DEFAULT_IMAGE_SIZE), 3)
