"""Fill in the options of a `ModelConfig` that neither the user nor a preset has set."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from keras_ensemblekit import backend
from keras_ensemblekit.augment.config import PRESETS
from keras_ensemblekit.augment.layers.augmentation import Augmentation
from keras_ensemblekit.data import flip_invariance
from keras_ensemblekit.data.image_set import ImageSet
from keras_ensemblekit.data.images.resizing import Size
from keras_ensemblekit.models import embeddings
from keras_ensemblekit.models.backbones import registry
from keras_ensemblekit.models.classifier import Classifier
from keras_ensemblekit.models.defaults import CNN, TrainingDefaults
from keras_ensemblekit.models.signature import DEFAULT_IMAGE_SIZE
from keras_ensemblekit.training.config import CLASSIFIER_OPTIONS, NO_AUGMENTATION, ModelConfig
from keras_ensemblekit.training.estimators.compatibility import resolve_image_shape, to_size
from keras_ensemblekit.training.estimators.model_factory import ModelFactory
from keras_ensemblekit.training.image_statistics import ImageStatistics, measure_images
from keras_ensemblekit.training.training_data import TrainingData
from keras_ensemblekit.utils.threads import get_usable_cores

_USER_MODEL_DEFAULTS = TrainingDefaults(
    image_size=DEFAULT_IMAGE_SIZE,
    epochs=15,
    batch_size=32,
    augmentation={name: value for name, value in PRESETS["light"].items() if name != "flip"},
)
# A small dataset needs the best embeddings, which at the full size still take only seconds.
_MAX_SMALL_DATASET_SIZE = 500
# Starting a worker takes some seconds, which about this many training pixels repay.
_MIN_PIXELS_FOR_WORKERS = 40_000_000
_FLIP_TEST_IMAGE_SIZE = 64


class ImageSizeResolver:
    """Chooses the (height, width) at which each model takes `images`, before they are decoded."""

    def __init__(self, images: ImageSet) -> None:
        self._images = images
        self._sizes: dict[str, Size] = {}

    def resolve(self, config: ModelConfig) -> Size:
        if isinstance(config.image_size, tuple):
            return config.image_size
        if config.name not in self._sizes:
            self._sizes[config.name] = self._choose_size(config)
        return self._sizes[config.name]

    @cached_property
    def _statistics(self) -> ImageStatistics:
        return measure_images(self._images)

    def _choose_size(self, config: ModelConfig) -> Size:
        if config.is_pretrained:
            # An unknown name is rejected before decoding, which can take minutes.
            multiple = registry.get_backbone_spec(str(config.model)).size_multiple
            if config.image_size is None and config.size_rule is not None:
                length = config.size_rule(self._statistics)
                return self._statistics.match_aspect_ratio(length, multiple)
        size = to_size(config.image_size or _get_default_image_size(config, len(self._images)))
        if not config.is_user_defined:
            return size
        model = ModelFactory(config.model_fn).build_for_inspection(
            num_classes=len(self._images.class_names),
            input_shape=(*size, 3),
            task=self._images.task,
        )
        return resolve_image_shape(model, config.image_size)[0]


@dataclass(frozen=True)
class ConfigResolver:
    """Resolves the configs of `train` for one dataset.

    Attributes:
        data: The training split.
        size_resolver: Chooses each model's image size.
        decoded_sizes: The sizes at which `data` is already decoded.
        num_folds: The requested number of folds.
        n_jobs: The user's number of parallel folds, or `None` for each model's default.
    """

    data: TrainingData
    size_resolver: ImageSizeResolver
    decoded_sizes: list[Size]
    num_folds: int
    n_jobs: int | None

    def resolve(self, config: ModelConfig) -> ModelConfig:
        """Return `config` with a `model_fn`, and with every option that an estimator reads."""
        size = self.size_resolver.resolve(config)
        flip_at_test_time = config.flip_at_test_time and self._is_flip_invariant
        if config.freeze:
            return _resolve_frozen(config, size, flip_at_test_time)
        image_count = len(self.data.images)
        training_count = image_count - image_count // self.num_folds
        defaults = _get_training_defaults(config, training_count)
        epochs = config.epochs or defaults["epochs"]
        n_jobs = self.n_jobs or _get_default_job_count(
            config, pixel_count=training_count * size[0] * size[1] * epochs
        )
        device_count = backend.count_replicas() if n_jobs == 1 else 1  # A worker has one device.
        return replace(
            config,
            model=config.model if config.is_user_defined else _create_classifier(config),
            image_size=config.image_size if config.is_user_defined else size,
            epochs=epochs,
            batch_size=config.batch_size or defaults["batch_size"] * device_count,
            augmentation=self._resolve_augmentation(config, defaults),
            flip_at_test_time=flip_at_test_time,
            n_jobs=n_jobs,
        )

    def _resolve_augmentation(self, config: ModelConfig, defaults: TrainingDefaults) -> Any:
        if config.augmentation is not None:
            return None if config.augmentation == NO_AUGMENTATION else config.augmentation
        arguments: dict[str, Any] = {**defaults["augmentation"], "trivial": config.trivial_augment}
        return Augmentation(flip="horizontal" if self._is_flip_invariant else None, **arguments)

    @cached_property
    def _is_flip_invariant(self) -> bool:
        # The nearest decoded size is used, so that no file is read again.
        size = min(self.decoded_sizes, key=lambda size: abs(min(size) - _FLIP_TEST_IMAGE_SIZE))
        return flip_invariance.is_flip_invariant(self.data.get_main_and_extra(size)[0])


def _resolve_frozen(config: ModelConfig, size: Size, average_flips: bool) -> ModelConfig:
    backbone = embeddings.build_frozen_backbone(
        str(config.model),
        size,
        pretrained=config.pretrained is not False,
        average_flips=average_flips,
    )
    return replace(
        config,
        model=Classifier(),
        backbone=backbone,
        image_size=size,
        epochs=1,
        batch_size=_USER_MODEL_DEFAULTS["batch_size"],
        augmentation=None,
        flip_at_test_time=False,  # The backbone averages the embeddings instead.
        n_jobs=1,
    )


def _get_default_image_size(config: ModelConfig, image_count: int) -> int:
    if not config.freeze:
        return _get_training_defaults(config, image_count)["image_size"]
    if image_count <= _MAX_SMALL_DATASET_SIZE:
        return DEFAULT_IMAGE_SIZE
    return embeddings.get_default_image_size(str(config.model))


def _get_training_defaults(config: ModelConfig, sample_count: int) -> TrainingDefaults:
    if config.is_user_defined:
        return _USER_MODEL_DEFAULTS
    return _create_classifier(config).get_training_defaults(sample_count)


def _create_classifier(config: ModelConfig) -> Classifier:
    values = {name: getattr(config, name) for name in CLASSIFIER_OPTIONS}
    options = {name: value for name, value in values.items() if value is not None}
    return Classifier(str(config.model), **options)


def _get_default_job_count(config: ModelConfig, pixel_count: int) -> int:
    """One small network cannot keep several cores busy, but several of them can."""
    has_one_cpu = backend.get_accelerator() is None and backend.count_replicas() == 1
    use_workers = config.model == CNN and has_one_cpu and pixel_count >= _MIN_PIXELS_FOR_WORKERS
    return len(get_usable_cores()) if use_workers else 1
