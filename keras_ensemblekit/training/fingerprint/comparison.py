"""Compare a stored fingerprint with the current one."""

from typing import Any

import numpy as np

from keras_ensemblekit.runs.manifest import describe_changes
from keras_ensemblekit.training.estimators.base import Fingerprint
from keras_ensemblekit.training.fingerprint.configs import is_default, is_off

EMBEDDING_KEY = "embedding_key"
_UNCOMPARED_SETTINGS = {EMBEDDING_KEY, "device"}
# These use random numbers, and PyTorch has another generator on each type of device.
_DEVICE_DEPENDENT_MEASUREMENTS = {"initial_weights", "layers", "augmentation", "backbone"}
# Another machine's arithmetic changes a measurement by less than this fraction of its norm.
_TOLERANCE = 1e-3


def find_differences(stored: Fingerprint, current: Fingerprint) -> list[str]:
    """Describe what `current` would train differently from `stored`.

    A setting or measurement that `stored` lacks was not recorded, and is not compared.
    """
    names = [name for name in stored.settings if name not in _UNCOMPARED_SETTINGS]
    before = {name: stored.settings[name] for name in names}
    after = {name: _align(before[name], current.settings.get(name)) for name in names}
    differences = list(describe_changes(before, after))

    devices = {fingerprint.settings.get("device") for fingerprint in (stored, current)}
    is_other_device = len(devices - {None}) > 1
    for name, values in stored.measurements.items():
        is_reported = before.get(name) != after.get(name)
        is_comparable = name in current.measurements and not (
            is_other_device and name in _DEVICE_DEPENDENT_MEASUREMENTS
        )
        if is_comparable and not is_reported and not _are_close(values, current.measurements[name]):
            differences.append(name)
    return differences


def _align(stored: Any, current: Any, class_name: str | None = None) -> Any:
    """Return `current` with the arguments of `stored`, where a library added or removed some.

    Formats 1 and 2 also omit the arguments that are off.
    """
    if isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        return [_align(*pair) for pair in zip(stored, current)]
    if not (isinstance(stored, dict) and isinstance(current, dict)):
        return current
    class_name = current.get("class", class_name)
    aligned = dict(stored)
    for key, value in current.items():
        if key in stored:
            owner = current.get("class_name") if key == "config" else None
            aligned[key] = _align(stored[key], value, owner)
        elif not (is_off(value) or is_default(class_name, key, value)):
            aligned[key] = value
    # A config that names no class lists only the options that are on.
    is_complete = class_name is not None or "class_name" in current
    return aligned if is_complete else {key: aligned[key] for key in aligned if key in current}


def _are_close(stored: list[float], current: list[float]) -> bool:
    if len(stored) != len(current):
        return False
    return bool(np.linalg.norm(np.subtract(stored, current)) <= _TOLERANCE * np.linalg.norm(stored))
