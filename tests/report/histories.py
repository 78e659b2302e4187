"""Learning curves with a known diagnosis."""

import numpy as np

_EPOCHS = np.arange(20)
_FALLING = [2.0, 1.8, 1.6, 1.4, 1.2, 1.0]

OVERFITTING = {"loss": list(0.8**_EPOCHS), "val_loss": list(0.4 + 0.06 * np.abs(_EPOCHS - 6))}
UNDERFITTING = {"loss": _FALLING, "val_loss": _FALLING}
