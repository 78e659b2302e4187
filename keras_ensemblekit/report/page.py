"""`Report`: one offline HTML page, and its summary as text."""

import html
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_ensemblekit.data.image_set import ImageSet
from keras_ensemblekit.diagnostics.learning_curves import History
from keras_ensemblekit.report.job_summary import JobSummary
from keras_ensemblekit.report.recommendations import build_recommendations
from keras_ensemblekit.report.splits import ScoredSplit
from keras_ensemblekit.scoring.caveats import Caveat, format_caveats
from keras_ensemblekit.scoring.comparison import Comparison
from keras_ensemblekit.scoring.leaderboard import Leaderboard
from keras_ensemblekit.scoring.metrics.intervals import Estimate, format_score
from keras_ensemblekit.scoring.metrics.registry import METRICS
from keras_ensemblekit.scoring.postprocessing.rejection import summarize_rejections
from keras_ensemblekit.scoring.predictions import Predictions
from keras_ensemblekit.scoring.sample_size import SampleSizeCurve
from keras_ensemblekit.utils.files import PathLike, atomic_write, check_output_path

# The reports of earlier releases have this tag too, so its name must not change.
_MODEL_NAME_TAG = re.compile(r'<meta name="ensemblekit-belongs-to" content="([^"]*)">')
_MAX_HEAD_LENGTH = 32_000


class PrimaryScore(NamedTuple):
    """The primary metric on one split, with the notes that apply to that split alone."""

    split_title: str
    metric_title: str
    score: Estimate
    baseline: str
    notes: list[str]

    def __str__(self) -> str:
        score = f"{self.metric_title} {self.score}"
        return f"{self.split_title}: {score}. Constant baseline: {self.baseline}."


@dataclass(kw_only=True)
class Report:
    """A model's scores, its training, and recommendations.

    Each part that is given gets a section. Recommendations and the label review use the out-of-fold
    samples if there are any, so that nothing is chosen on the test split.

    Attributes:
        out_of_fold: The training samples, each predicted by a model that did not train on it.
        test: Held-out samples, predicted by the ensemble.
        source: A description of the samples of `test`.
        leaderboard: The members' scores and weights.
        comparison: The paired comparison of `test` with a baseline model.
        sample_size_curve: The out-of-fold score by the number of training images.
        histories_by_model: Each fold's history, by model name. A linear probe has none.
        training_images: The images of `out_of_fold`.
        test_images: The images of `test`.
        image_paths: Without `training_images`, a path or `None` for each `out_of_fold` sample.
        duplicate_ids: An integer for each sample of `out_of_fold`, or without it of `test`, which
            is equal for confirmed duplicates only.
        augmentation_preview: Images and their augmented versions, as for `plots.augmentation`.
        job: The trained models and their cost.
        notes: Sentences to show beside the scores.
        suspects_file: The file that lists the label issues, if one was written.
        model_name: The name of the one ensemble file that the report describes.
        format_message: Applied to caveats, notes and recommendations, which name Python keywords.

    Example:
        >>> from keras_ensemblekit.tasks import Regression
        >>> targets = np.arange(20.0)[:, None]
        >>> test = Predictions([""] * 20, targets + 0.5, Regression(("size",)), targets)
        >>> report = Report(test=test, source="20 test images")
        >>> report.save("example.html", overwrite=True)
        >>> print(report.summary())
        Scores (95% confidence interval)
          20 test images: RMSE 0.5000 (0.5000 to 0.5373). Constant baseline: 5.7663.
        Recommendations
          These scores give no evidence for a particular change.
    """

    out_of_fold: Predictions | None = None
    test: Predictions | None = None
    source: str = ""
    leaderboard: Leaderboard | None = None
    comparison: Comparison | None = None
    sample_size_curve: SampleSizeCurve | None = None
    histories_by_model: dict[str, list[History]] = field(default_factory=dict)
    training_images: ImageSet | None = None
    test_images: ImageSet | None = None
    image_paths: Sequence[PathLike | None] | None = None
    duplicate_ids: np.ndarray | None = None
    augmentation_preview: np.ndarray | None = None
    job: JobSummary | None = None
    notes: list[str] = field(default_factory=list)
    suspects_file: PathLike | None = None
    model_name: str | None = None
    format_message: Callable[[str], str] = str

    def summary(self) -> str:
        """Format the top of the page as text.

        Returns:
            The last lines of `ensemblekit train`.
        """
        splits = self._build_splits()
        score_lines = []
        for score in self._build_primary_scores(splits):
            score_lines += [str(score), *(f"  {note}" for note in score.notes)]
        sections = {
            "Scores (95% confidence interval)": [*score_lines, *self._build_notes(splits)],
            "Training": [" ".join(self.job.describe())] if self.job else [],
            "Recommendations": self._build_recommendations(splits),
        }
        return "\n".join(
            "\n  ".join([heading, *lines]) for heading, lines in sections.items() if lines
        )

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the page.

        Args:
            path: The HTML file to write.
            overwrite: Replace `path` if it exists.
        """
        from keras_ensemblekit.report.rendering import render_page  # It imports matplotlib.

        path = check_output_path(path, overwrite)
        splits = self._build_splits()
        page = render_page(
            splits,
            report=self,
            primary_scores=self._build_primary_scores(splits),
            notes=self._build_notes(splits),
            recommendations=self._build_recommendations(splits),
            histories_by_model=self._select_validated_histories(),
        )
        with atomic_write(path) as temporary_path:
            temporary_path.write_text(page, encoding="utf-8", errors="replace")

    def _build_splits(self) -> list[ScoredSplit]:
        """Return the scored splits. The first is the one for recommendations and the review."""
        splits = []
        if self.out_of_fold is not None:
            split = ScoredSplit(
                title=f"Out of fold, {len(self.out_of_fold):,} images",
                predictions=self.out_of_fold,
                images=self.image_paths if self.training_images is None else self.training_images,
                duplicate_ids=self.duplicate_ids,
            )
            splits.append(split)
        if self.test is not None:
            split = ScoredSplit(
                title=self.source or f"{len(self.test):,} test images",
                predictions=self.test,
                images=self.test_images,
                duplicate_ids=None if splits else self.duplicate_ids,
            )
            splits.append(split)
        return splits

    def _select_validated_histories(self) -> dict[str, list[History]]:
        return {
            model: histories
            for model, histories in self.histories_by_model.items()
            if histories and all(history.get("val_loss") for history in histories)
        }

    def _build_primary_scores(self, splits: list[ScoredSplit]) -> list[PrimaryScore]:
        """Score every split by the primary metric of the first, so that they are comparable."""
        shared_caveats = _find_shared_caveats(splits)
        scores = []
        for split in splits:
            predictions, metric = split.predictions, splits[0].predictions.metric
            caveats = [caveat for caveat in predictions.all_caveats if caveat not in shared_caveats]
            notes = [*summarize_rejections(predictions).format_lines(), *format_caveats(caveats)]
            score = PrimaryScore(
                split_title=split.title,
                metric_title=METRICS[metric].title,
                score=predictions.score(metric),
                baseline=format_score(predictions.constant_score(metric)),
                notes=list(map(self.format_message, notes)),
            )
            scores.append(score)
        return scores

    def _build_notes(self, splits: list[ScoredSplit]) -> list[str]:
        """Return the sentences that apply to all scores."""
        caveats = _find_shared_caveats(splits)
        notes = [f"Caveat for both scores: {caveat.message}" for caveat in caveats]
        if splits:
            predictions = splits[0].predictions
            if predictions.metric not in (predictions.task.metric, predictions.task.metrics[0]):
                fraction = predictions.class_counts.max() / len(predictions)
                notes.append(
                    f"The majority class has {fraction:.0%} of the images, so accuracy is not the "
                    f"primary metric. It is {predictions.score('accuracy').value_text}."
                )
        return list(map(self.format_message, [*notes, *self.notes]))

    def _build_recommendations(self, splits: list[ScoredSplit]) -> list[str]:
        if not splits:
            return []
        recommendations = build_recommendations(
            splits[0],
            histories_by_model=self._select_validated_histories(),
            leaderboard=self.leaderboard,
            sample_size_curve=self.sample_size_curve,
            adjustable_options=self.job.adjustable_options if self.job else (),
        )
        return list(map(self.format_message, recommendations))


def read_report_model_name(path: PathLike) -> str | None:
    """Return the `model_name` of the report at `path`, or `None` if there is no such report."""
    if not Path(path).is_file():
        return None
    with Path(path).open(encoding="utf-8", errors="replace") as file:
        match = _MODEL_NAME_TAG.search(file.read(_MAX_HEAD_LENGTH))
    return html.unescape(match[1]) if match else None


def _find_shared_caveats(splits: list[ScoredSplit]) -> list[Caveat]:
    """Return the caveats that both splits have, which are shown once."""
    if len(splits) < 2:
        return []
    first, second = (split.predictions.all_caveats for split in splits)
    return [caveat for caveat in first if caveat in second]
