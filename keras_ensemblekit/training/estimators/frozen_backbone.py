"""A frozen backbone, whose embeddings are computed once for the heads of all folds."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.data.images.resizing import Size
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.models.embeddings import compute_embeddings
from keras_ensemblekit.models.prediction import measure_sample_seconds, predict_eagerly
from keras_ensemblekit.runs import embedding_cache
from keras_ensemblekit.training import fingerprint
from keras_ensemblekit.training.config import ModelConfig
from keras_ensemblekit.training.estimators.base import (
    ArrayStore,
    DataSpec,
    DeadlineExceeded,
    Estimator,
    Fingerprint,
    Fold,
    FoldResult,
    Verbosity,
    is_past,
)
from keras_ensemblekit.training.estimators.batching import BatchLoader
from keras_ensemblekit.training.estimators.compatibility import resolve_image_shape
from keras_ensemblekit.training.estimators.stored_models import load_stored_model

_TRACING_SECONDS = 3.0  # Compiling the backbone for the embedding pass.


class FrozenBackboneEstimator:
    """Fits `head`, another estimator, on the cached embeddings of `config.backbone`."""

    def __init__(
        self,
        config: ModelConfig,
        data: DataSpec,
        head: Estimator,
        verbose: Verbosity,
        cache_directory: Path,
    ) -> None:
        assert config.backbone is not None
        self.backbone: keras.Model = config.backbone
        self.output_type = head.output_type
        self.unit_count = head.unit_count
        self.image_size: Size | None = None
        self._is_grayscale = False
        if data.examples is None:
            self.image_size, self._is_grayscale = resolve_image_shape(
                self.backbone, config.image_size
            )
        self._head = head
        self._verbose = verbose
        self._cache_directory = cache_directory
        self._is_head_ready = False

    def __getstate__(self) -> dict[str, Any]:
        """Omit the backbone and the images. After `share_data`, a worker needs only the head."""
        return {**vars(self), "backbone": None, "_loader": None}

    def prepare_data(self, examples: Examples) -> None:
        self._loader = BatchLoader(examples, examples.targets, is_grayscale=self._is_grayscale)
        self._is_head_ready = False
        shape = (len(examples), *self.backbone.outputs[0].shape[1:])
        self._prepare_head(LazyArray(np.broadcast_to(np.float32(0), shape)))  # A placeholder.

    def compute_fingerprint(self) -> Fingerprint:
        head, backbone = self._head.compute_fingerprint(), self._backbone_fingerprint
        return Fingerprint(
            head.settings | backbone.settings, head.measurements | backbone.measurements
        )

    def estimate_setup_seconds(self) -> float:
        missing_count = embedding_cache.count_missing(
            self._loader.examples.inputs, self._cache_directory, self._embedding_key
        )
        return _TRACING_SECONDS + missing_count * self._sample_seconds if missing_count else 0.0

    def estimate_fold_seconds(self, fold: Fold) -> float:
        return self._head.estimate_fold_seconds(fold)

    def estimate_prediction_seconds(self) -> float:
        return self._sample_seconds + self._head.estimate_prediction_seconds()

    def fit_fold(
        self,
        fold: Fold,
        checkpoint_path: Path,
        deadline: float | None = None,
        finish_early: bool = False,
    ) -> FoldResult:
        self._load_embeddings(None if finish_early else deadline)
        return self._head.fit_fold(fold, checkpoint_path, deadline, finish_early)

    def predict_from_files(
        self, stored_folds: Sequence[tuple[Fold, Path]], backbone_path: Path | None = None
    ) -> list[np.ndarray]:
        if backbone_path is None:  # In format 1, each fold's file holds a copy of the backbone.
            return [
                predict_eagerly(load_stored_model(path), self._loader, fold.validation_indices)
                for fold, path in stored_folds
            ]
        indices = np.concatenate([fold.validation_indices for fold, _ in stored_folds])
        embeddings = self._embed_from_file(backbone_path, indices)
        positions = np.zeros(len(self._loader), int)
        positions[indices] = np.arange(len(indices))
        self._is_head_ready = False
        self._prepare_head(LazyArray(embeddings, indices=positions))
        return self._head.predict_from_files(stored_folds)

    def share_data(self, store: ArrayStore) -> None:
        self._load_embeddings(deadline=None)
        self._head.share_data(store)

    @cached_property
    def _backbone_fingerprint(self) -> Fingerprint:
        return fingerprint.compute_backbone_fingerprint(self.backbone)

    @property
    def _embedding_key(self) -> str:
        return self._backbone_fingerprint.settings[fingerprint.EMBEDDING_KEY]

    @cached_property
    def _sample_seconds(self) -> float:
        return measure_sample_seconds(self.backbone, self._loader)

    def _prepare_head(self, embeddings: LazyArray) -> None:
        self._head.prepare_data(replace(self._loader.examples, inputs=embeddings, is_decoded=False))

    def _load_embeddings(self, deadline: float | None) -> None:
        """Give the head its embeddings, and compute those that are not in the cache."""
        if self._is_head_ready:
            return

        def compute(indices: np.ndarray) -> np.ndarray:
            title = f"Computing the embeddings of {len(indices)} images" if self._verbose else None
            images: Any = _InterruptibleImages(self._loader.select_samples(indices), deadline)
            try:
                return compute_embeddings(self.backbone, images, title)
            except Exception as error:
                if images.is_interrupted:  # TensorFlow wraps the exception in one of its own.
                    raise DeadlineExceeded from error
                raise

        inputs = self._loader.examples.inputs
        self._prepare_head(
            embedding_cache.get_embeddings(
                inputs, self._cache_directory, self._embedding_key, compute
            )
        )
        self._is_head_ready = True

    def _embed_from_file(self, path: Path, indices: np.ndarray) -> np.ndarray:
        """Run the stored backbone, or only its weights if loading it would need user code."""
        if not fingerprint.has_user_code(fingerprint.serialize_model(self.backbone)):
            return predict_eagerly(load_stored_model(path), self._loader, indices)
        original_weights = self.backbone.get_weights()
        try:
            self.backbone.load_weights(path)
            return predict_eagerly(self.backbone, self._loader, indices)
        finally:
            self.backbone.set_weights(original_weights)


class _InterruptibleImages:
    """The batches of `loader`, until `deadline`."""

    def __init__(self, loader: BatchLoader, deadline: float | None) -> None:
        self._loader = loader
        self._deadline = deadline
        self.is_interrupted = False

    def __len__(self) -> int:
        return len(self._loader)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        if is_past(self._deadline):
            self.is_interrupted = True
            raise DeadlineExceeded
        return self._loader[indices]
