"""The `Postprocessor` protocol."""

from typing import Protocol, Self

from keras_ensemblekit.scoring.predictions import Predictions


class Postprocessor(Protocol):
    """An immutable step after the model. It never changes the predicted values."""

    def fit(self, predictions: Predictions) -> Self:
        """Return a copy that is fitted to labeled predictions for samples outside training."""
        ...

    def apply(self, predictions: Predictions) -> Predictions:
        """Return `predictions` with other predicted labels, or with further `details`."""
        ...
