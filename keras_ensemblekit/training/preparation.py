"""The steps of `train` before its run is opened: configs, data, and the pool of models."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from keras_ensemblekit.data.image_set import ImageSet
from keras_ensemblekit.data.images.resizing import Size
from keras_ensemblekit.data.loading import is_image_source, to_image_set
from keras_ensemblekit.errors import check_argument
from keras_ensemblekit.models.user_code import import_function
from keras_ensemblekit.runs import migrations
from keras_ensemblekit.scoring.postprocessing.confidence_threshold import check_target_accuracy
from keras_ensemblekit.training.config import ModelConfig
from keras_ensemblekit.training.estimators.base import ModelFn
from keras_ensemblekit.training.model_pool import ModelPool, apply_model_task, create_estimator
from keras_ensemblekit.training.presets import create_model_configs, format_option_names
from keras_ensemblekit.training.resolution import ConfigResolver, ImageSizeResolver
from keras_ensemblekit.training.run_config import RunConfig, check_single_test_source
from keras_ensemblekit.training.run_setup import decode_and_split, find_legacy_run
from keras_ensemblekit.training.training_data import ClassWeight, TrainingData
from keras_ensemblekit.utils.files import PathLike, check_outside_datasets
from keras_ensemblekit.utils.process import enable_gpu_memory_growth
from keras_ensemblekit.utils.references import is_file_reference

logger = logging.getLogger(__name__)

_GRADIENT_DESCENT_OPTIONS = ("epochs", "batch_size", "learning_rate", "dropout", "l2")


def create_configs(
    model: str | ModelFn | Sequence[str | ModelFn],
    freeze: bool,
    run_config: RunConfig,
    **options: Any,
) -> list[ModelConfig]:
    """Return the candidates for the arguments of `train`, with the user's functions imported."""
    models: list[Any] = [model] if isinstance(model, str) or callable(model) else list(model)
    models = [import_function(str(item)) if is_file_reference(item) else item for item in models]
    run = find_legacy_run(run_config)
    if run is not None:
        migrations.check_can_resume(run.directory, run.manifest, all(map(callable, models)))
        defaults = migrations.get_default_overrides(run.manifest)
        options |= {name: value for name, value in defaults.items() if options[name] is None}
    return create_model_configs(models, freeze, options)


def load_training_data(
    data: Any,
    *,
    task: str | None,
    metric: str | None,
    corrections: PathLike | None,
    test: Any,
    test_fraction: float | None,
    extra_data: Any,
    class_weight: ClassWeight,
) -> TrainingData:
    """List the images and read their labels. No image is decoded yet."""
    expected = "images. For arrays, use `KFoldTrainer`"
    check_argument(is_image_source(data), "data", expected, type(data))
    check_single_test_source(test, test_fraction)
    if corrections is not None:
        expected = "passed to `load_images`, since `data` is an ImageSet"
        check_argument(not isinstance(data, ImageSet), "corrections", expected, corrections)
        data, task = to_image_set(data, task=task, metric=metric, corrections=corrections), None
    dataset = TrainingData.load(data, None, task, metric, extra_data, class_weight=class_weight)
    test_split = dataset.images.test_split
    check_single_test_source(test, test_fraction, has_split_column=test_split is not None)
    return replace(dataset, test=test_split if test is None else to_image_set(test))


def create_model_pool(
    configs: Sequence[ModelConfig],
    data: TrainingData,
    run_config: RunConfig,
    test_fraction: float | None,
    n_jobs: int | None,
) -> ModelPool:
    """Decode and split the images, and create the models that are trained in any case."""
    check_outside_datasets(run_config.directory, data.dataset_paths)
    if run_config.target_accuracy is not None:
        check_target_accuracy(run_config.target_accuracy, data.task)
    if n_jobs not in (None, 1):
        enable_gpu_memory_growth()
    size_resolver = ImageSizeResolver(data.images)
    # An optional pretrained network is not looked up yet, since it may never be needed.
    image_sizes = {
        config.name: size_resolver.resolve(config)
        for config in configs
        if not (config.is_optional and config.is_pretrained)
    }
    decoded_sizes = _choose_sizes_to_decode(configs, image_sizes)
    data = decode_and_split(data, decoded_sizes, run_config, test_fraction)
    resolver = ConfigResolver(
        data=data,
        size_resolver=size_resolver,
        decoded_sizes=decoded_sizes,
        num_folds=run_config.num_folds,
        n_jobs=n_jobs,
    )
    required_configs = {
        index: resolver.resolve(config)
        for index, config in enumerate(configs)
        if not config.is_optional
    }
    estimators = {
        index: (config, create_estimator(config, data, run_config))
        for index, config in required_configs.items()
    }
    data = apply_model_task(
        data, [estimator for _, estimator in estimators.values()], run_config.metric
    )
    _log_candidates(configs, image_sizes, data)
    return ModelPool(configs, estimators, data, run_config, resolver.resolve)


def _choose_sizes_to_decode(
    configs: Sequence[ModelConfig], image_sizes: dict[str, Size]
) -> list[Size]:
    """A second pass over the files costs more than an unused size, unless that one is larger."""
    required_sizes = [image_sizes[config.name] for config in configs if not config.is_optional]
    max_area = max(height * width for height, width in required_sizes)
    return [size for size in dict.fromkeys(image_sizes.values()) if size[0] * size[1] <= max_area]


def _log_candidates(
    configs: Sequence[ModelConfig], image_sizes: dict[str, Size], data: TrainingData
) -> None:
    unused_options = format_option_names(_GRADIENT_DESCENT_OPTIONS, configs[0].overrides)
    if unused_options and all(config.freeze for config in configs):
        logger.warning("These options have no effect on a linear probe: %s.", unused_options)
    models = ", ".join(
        "{} at {} x {} px".format(config.name, *image_sizes[config.name])
        for config in configs
        if not config.is_optional
    )
    logger.info("Training on %d images, %s: %s.", len(data.images), data.task.description, models)
    if optional_names := [config.name for config in configs if config.is_optional]:
        logger.info("Further candidates: %s.", ", ".join(optional_names))
