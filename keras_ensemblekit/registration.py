"""Register this package's serializable classes with Keras, in either import order."""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

import wrapt

_PACKAGE = "keras_ensemblekit"
CLASS_MODULES = {
    "Augmentation": "augment.layers.augmentation",
    "ConvolutionMuon": "optimizers",
    "LayerwiseAdamW": "optimizers",
    "OverfitMonitor": "callbacks",
    "RandomErasing": "augment.layers.random_erasing",
    "WarmupDecay": "schedules",
    "WeightedEnsemble": "ensembles.weighted_ensemble",
}


@dataclass(frozen=True)
class _LazyClass:
    """A proxy that imports the class on deserialization. The import replaces this registration.

    An eager import would be circular when a module of this package is the first to import Keras.
    """

    name: str

    def from_config(self, config: dict[str, Any]) -> Any:
        module = import_module(f"{_PACKAGE}.{CLASS_MODULES[self.name]}")
        return getattr(module, self.name).from_config(config)


@wrapt.when_imported("keras")
def _register_lazy_classes(keras: ModuleType) -> None:
    registered = keras.saving.get_custom_objects()
    for name in CLASS_MODULES:
        registered.setdefault(f"{_PACKAGE}>{name}", _LazyClass(name))
