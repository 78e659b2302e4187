"""`SelectionContext`: what the condition of a candidate model may base its decision on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from keras_ensemblekit.data.image_set import ImageSet
from keras_ensemblekit.runs.run import StoredModel
from keras_ensemblekit.scoring.leaderboard import cross_fit_ensemble
from keras_ensemblekit.scoring.predictions import Predictions


class PredictionsUnavailableError(Exception):
    """Raised when a decision needs folds that another process has yet to train."""


@dataclass(frozen=True)
class SelectionContext:
    """The training split, and the results of the candidates that precede one candidate.

    Attributes:
        images: The training images. A condition never sees the test split.
        earlier_models: The preceding models that were selected, or `None` while a preceding
            candidate is undecided.
    """

    images: ImageSet
    earlier_models: Sequence[StoredModel] | None

    @cached_property
    def predictions(self) -> Predictions:
        """The cross-fitted out-of-fold predictions of the ensemble of `earlier_models`."""
        return cross_fit_ensemble(self.get_member_predictions())

    def get_member_predictions(self, fold: int | None = None) -> list[Predictions]:
        """Return each earlier model's out-of-fold predictions, for all folds or for one."""
        if self.earlier_models is None or any(
            model.missing_folds if fold is None else fold in model.missing_folds
            for model in self.earlier_models
        ):
            raise PredictionsUnavailableError
        return [model.get_predictions(fold) for model in self.earlier_models]
