"""Recommendations for improving a model. Each one states the evidence that it rests on."""

from collections import Counter
from collections.abc import Collection, Iterator

import scipy

from keras_ensemblekit.diagnostics.learning_curves import History, diagnose_history
from keras_ensemblekit.errors import format_truncated_list
from keras_ensemblekit.report.splits import ScoredSplit
from keras_ensemblekit.scoring.leaderboard import Leaderboard
from keras_ensemblekit.scoring.metrics.registry import METRICS
from keras_ensemblekit.scoring.predictions import Predictions
from keras_ensemblekit.scoring.sample_size import SampleSizeCurve
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal, Regression

_FAMILY_WISE_ERROR_RATE = 0.05  # For the tests of all classes together.
_MIN_RECALL_GAP = 0.05  # Between a class and all others.
# A class with more images than this multiple of the mean does not lack images.
_MAX_RELATIVE_SUPPORT = 1.1
_MAX_RELATIVE_ORDINAL_SUPPORT = 0.5  # A middle level has two neighbors, and so a lower recall.
_MAX_NAMED_CLASSES = 3


def build_recommendations(
    split: ScoredSplit,
    *,
    histories_by_model: dict[str, list[History]],
    leaderboard: Leaderboard | None,
    sample_size_curve: SampleSizeCurve | None,
    adjustable_options: Collection[str],
) -> list[str]:
    """Return the recommendations, the most urgent first.

    Args:
        split: The evidence: samples that the model did not train on.
        histories_by_model: Each model's learning curves.
        leaderboard: The scores of the ensemble's members, if known.
        sample_size_curve: The score by the number of training images, if known.
        adjustable_options: Which of `"epochs"`, `"augmentation"` and `"best"` may be named.
    """
    training = list(_recommend_training_options(histories_by_model, adjustable_options))
    if split.predictions.is_near_chance:
        # The errors of such a model are no evidence about single labels or classes.
        warning = (
            f"On these {len(split.predictions):,} images the model is no better than chance. "
            "Check that the labels match the images, and that there are enough images."
        )
        return [warning, *training]
    recommendations = [
        *_recommend_label_review(split),
        *training,
        *_recommend_more_images(split),
        *_recommend_more_labels(sample_size_curve),
        *(_recommend_more_models(leaderboard) if "best" in adjustable_options else []),
    ]
    return recommendations or ["These scores give no evidence for a particular change."]


def describe_label_errors(predictions: Predictions) -> str:
    """Return the estimated number of label errors as a sentence."""
    count = predictions.suspects().num_wrong
    if count is None:
        return "The model is too inaccurate for an estimate of the number of label errors."
    if not count:
        return "The model's errors show no significant evidence of label errors."
    estimate = f"Estimated label errors: {count:,}"
    if isinstance(predictions.task, Multilabel):
        return f"{estimate} missing or spurious labels, which confident predictions contradict."
    estimate += f" ({count / len(predictions):.1%})"
    if isinstance(predictions.task, Multiclass):
        return f"{estimate}, which even the most confident predictions contradict."
    return f"{estimate}, whose residuals exceed five standard deviations."


def _recommend_label_review(split: ScoredSplit) -> Iterator[str]:
    predictions = split.predictions
    issues = predictions.suspects()
    # A label that was reviewed and kept is still contradicted, but it is no reason for a review.
    if not all(map(split.is_reviewed, issues.ids[: issues.num_wrong or 0])):
        yield f"Review the label issues in the report. {describe_label_errors(predictions)}"
    # An ordinal or numeric target may measure just what sets near-duplicates apart, such as blur.
    if not isinstance(predictions.task, Multiclass | Multilabel):
        return
    conflicts = [indices for indices, has_conflict in split.duplicate_sets or [] if has_conflict]
    if conflicts:
        y_true, first = predictions.y_true, conflicts[0][0]
        second = next(index for index in conflicts[0] if (y_true[index] != y_true[first]).any())
        yield (
            f"Correct the conflicting labels of {sum(map(len, conflicts)):,} confirmed duplicates, "
            f"such as {predictions.ids[first]} and {predictions.ids[second]}."
        )


def _recommend_training_options(
    histories_by_model: dict[str, list[History]], options: Collection[str]
) -> Iterator[str]:
    """Yield a recommendation for each model whose folds have a majority diagnosis."""
    for model, histories in histories_by_model.items():
        kinds = Counter(diagnose_history(history).kind for history in histories)
        [(kind, count)] = kinds.most_common(1)
        if 2 * count <= len(histories):
            continue
        folds = f"in {count} of {len(histories)} folds"
        if kind in ("underfitting", "slow_start") and "epochs" in options:
            yield f"Train for more `epochs`. {model} had not converged {folds}."
        elif kind == "overfitting" and "augmentation" in options:
            yield f"Use a stronger `augmentation`. {model} overfitted {folds}."
        elif kind == "overfitting" and "epochs" in options:
            yield f"Train for fewer `epochs`. {model} overfitted {folds}."
        elif kind == "diverging" and "epochs" in options:
            yield f"Lower the `learning_rate`. The training loss of {model} rose {folds}."


def _recommend_more_images(split: ScoredSplit) -> Iterator[str]:
    """Name the small classes whose recall is below that of the others, by Fisher's exact test."""
    task = split.predictions.task
    if isinstance(task, Regression):
        return
    scores = [score for score in split.evaluation.per_class if score.support]
    total_support = sum(score.support for score in scores)
    total_correct = sum(round(score.recall * score.support) for score in scores)
    max_ratio = (
        _MAX_RELATIVE_ORDINAL_SUPPORT if isinstance(task, Ordinal) else _MAX_RELATIVE_SUPPORT
    )
    weak_classes = []
    for score in sorted(scores, key=lambda score: score.recall):
        correct_count = round(score.recall * score.support)
        other_support = total_support - score.support
        if (
            score.support > max_ratio * total_support / len(scores)
            or not other_support
            or (total_correct - correct_count) / other_support - score.recall <= _MIN_RECALL_GAP
        ):
            continue
        # Unlike a binomial test, this allows for the sampling noise in the other classes' recall.
        p_value = scipy.stats.hypergeom.cdf(
            correct_count, total_support, total_correct, score.support
        )
        if p_value < _FAMILY_WISE_ERROR_RATE / len(scores):
            recall = f"recall {score.recall:.2f}, {correct_count}/{score.support}"
            weak_classes.append(f"{score.name!r} ({recall})")
    if weak_classes:
        yield (
            f"Add images of {format_truncated_list(weak_classes, _MAX_NAMED_CLASSES)}. "
            f"The overall recall is {total_correct / total_support:.2f}."
        )


def _recommend_more_labels(curve: SampleSizeCurve | None) -> Iterator[str]:
    if curve is not None and curve.is_improving:
        yield f"Label more images. {curve.describe()}"


def _recommend_more_models(leaderboard: Leaderboard | None) -> Iterator[str]:
    """Recommend a larger ensemble only if ensembling has a significant gain on this data.

    A high error rate is no such evidence: it may be irreducible.
    """
    if leaderboard is None or len(leaderboard.members) == 1 or not leaderboard.gain.low > 0:
        return
    title = METRICS[leaderboard.metric].title if leaderboard.metric in METRICS else "the metric"
    yield (
        'Try `model="best"`, which takes longer and combines more models. On this data, the '
        f"ensemble improves {title} by {leaderboard.gain} over its best member."
    )
