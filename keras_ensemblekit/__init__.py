"""Augmentation, schedules, k-fold training and ensembles for Keras 3."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from keras_ensemblekit import registration as registration
from keras_ensemblekit.utils.import_errors import explain_backend_errors
from keras_ensemblekit.utils.logs import configure_logger
from keras_ensemblekit.version import __version__ as __version__

if TYPE_CHECKING:
    from keras_ensemblekit.augment.layers.augmentation import Augmentation as Augmentation
    from keras_ensemblekit.augment.layers.random_erasing import RandomErasing as RandomErasing
    from keras_ensemblekit.callbacks import LearningRateLogger as LearningRateLogger
    from keras_ensemblekit.callbacks import OverfitMonitor as OverfitMonitor
    from keras_ensemblekit.data.examples import Examples as Examples
    from keras_ensemblekit.data.image_set import ImageSet as ImageSet
    from keras_ensemblekit.data.loading import load_images as load_images
    from keras_ensemblekit.diagnostics.label_issues import Suspects as Suspects
    from keras_ensemblekit.distribution import strategy_scope as strategy_scope
    from keras_ensemblekit.ensembles.build import build_ensemble as build_ensemble
    from keras_ensemblekit.ensembles.member import Member as Member
    from keras_ensemblekit.ensembles.weighted_ensemble import WeightedEnsemble as WeightedEnsemble
    from keras_ensemblekit.errors import InputError as InputError
    from keras_ensemblekit.inference import evaluate as evaluate
    from keras_ensemblekit.inference import predict as predict
    from keras_ensemblekit.models.backbones.registry import load_backbone as load_backbone
    from keras_ensemblekit.models.classifier import Classifier as Classifier
    from keras_ensemblekit.runs.run import Run as Run
    from keras_ensemblekit.schedules import WarmupDecay as WarmupDecay
    from keras_ensemblekit.scoring.evaluation import Evaluation as Evaluation
    from keras_ensemblekit.scoring.metrics.intervals import Estimate as Estimate
    from keras_ensemblekit.scoring.predictions import Predictions as Predictions
    from keras_ensemblekit.scoring.weights import optimize_weights as optimize_weights
    from keras_ensemblekit.training.pipeline import TrainedRun as TrainedRun
    from keras_ensemblekit.training.pipeline import train as train
    from keras_ensemblekit.training.trainer import KFoldTrainer as KFoldTrainer

# Each name is imported on first use, because importing Keras takes seconds.
_MODULES = {
    "Augmentation": "augment.layers.augmentation",
    "Classifier": "models.classifier",
    "Estimate": "scoring.metrics.intervals",
    "Evaluation": "scoring.evaluation",
    "Examples": "data.examples",
    "ImageSet": "data.image_set",
    "InputError": "errors",
    "KFoldTrainer": "training.trainer",
    "LearningRateLogger": "callbacks",
    "Member": "ensembles.member",
    "OverfitMonitor": "callbacks",
    "Predictions": "scoring.predictions",
    "RandomErasing": "augment.layers.random_erasing",
    "Run": "runs.run",
    "Suspects": "diagnostics.label_issues",
    "TrainedRun": "training.pipeline",
    "WarmupDecay": "schedules",
    "WeightedEnsemble": "ensembles.weighted_ensemble",
    "build_ensemble": "ensembles.build",
    "evaluate": "inference",
    "load_backbone": "models.backbones.registry",
    "load_images": "data.loading",
    "optimize_weights": "scoring.weights",
    "predict": "inference",
    "strategy_scope": "distribution",
    "train": "training.pipeline",
}
__all__ = list(_MODULES)

configure_logger()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with explain_backend_errors():
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
