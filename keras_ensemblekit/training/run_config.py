"""`RunConfig`: the options of a job that do not belong to one model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from keras_ensemblekit.errors import InputError, check_choice, check_integer
from keras_ensemblekit.runs import layout
from keras_ensemblekit.runs.manifest import MAX_FOLDS
from keras_ensemblekit.training.estimators.base import Verbosity

MAX_SEED = 2**32 - 1


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Where a run is stored, and how it is split. `train` documents most attributes.

    Attributes:
        directory: The absolute path of the run directory.
        requested_folds: The indices of the folds that this job trains. `None` for all.
        results: The names of the files that complete the run.
    """

    directory: Path
    num_folds: int
    seed: int
    overwrite: bool
    verbose: Verbosity
    metric: str | None = None
    target_accuracy: float | None = None
    requested_folds: Sequence[int] | None = None
    results: tuple[str, ...] = layout.SCORE_FILES

    def __post_init__(self) -> None:
        check_integer("num_folds", self.num_folds, 2, MAX_FOLDS)
        check_integer("seed", self.seed, 0, MAX_SEED)
        check_choice("verbose", self.verbose, ["auto", 0, 1, 2])

    def get_fold_indices(self, fold_count: int) -> list[int]:
        """Return the indices of the folds to train, of the `fold_count` that the data has."""
        if self.requested_folds is None:
            return list(range(fold_count))
        indices = list(self.requested_folds)
        if len(set(indices)) < len(indices) or not set(indices) <= set(range(fold_count)):
            raise InputError(
                f"`folds` must contain unique indices in [0, {fold_count - 1}]. To assign each "
                f"sample to a fold, use `cv`. Received: folds={indices[: fold_count + 1]}"
            )
        return [int(index) for index in indices]


def check_single_test_source(
    test: object, test_fraction: float | None, has_split_column: bool = False
) -> None:
    """Reject more than one way to define the test split."""
    is_given = {
        "`test`": test is not None,
        "`test_fraction`": test_fraction is not None,
        "`split_column`": has_split_column,
    }
    names = [name for name in is_given if is_given[name]]
    if len(names) > 1:
        raise InputError(f"Pass either {names[0]} or {names[1]}, not both.")
