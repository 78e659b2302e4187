"""The images that the report shows, and the data of its label review."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keras_ensemblekit.data.sources.tables import escape_formula
from keras_ensemblekit.diagnostics.label_issues import compute_label_confidence
from keras_ensemblekit.report.images import encode_thumbnails
from keras_ensemblekit.report.splits import DuplicateSet, ScoredSplit
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal
from keras_ensemblekit.utils.threads import run_in_threads

_THUMBNAIL_SIDE = 448
_MAX_LABEL_ISSUES = 84
_MAX_ERRORS = 21
_MAX_DUPLICATE_SETS = 8
_MAX_CARDS_PER_DUPLICATE_SET = 3
_MAX_CELL_CARDS = 60  # For each split.
_MAX_CARDS_PER_DIAGONAL_CELL = 2
_MAX_MATRIX_CLASSES = 12  # With more classes, only the most frequent confusions have a cell.
_MAX_CONFUSED_PAIRS = 10


@dataclass(eq=False, kw_only=True)
class Card:
    """One sample, as the page shows it.

    Attributes:
        index: The card's index in `Gallery.cards`.
        split: The split that contains the sample.
        sample_index: The sample's index in that split.
        label: The given label.
        predicted_label: The model's label, which the review suggests.
        confidence: The probability of `predicted_label`, if the task has one.
        image: The thumbnail as a data URI, or `None` if the file cannot be read.
    """

    index: int
    split: ScoredSplit
    sample_index: int
    label: str
    predicted_label: str
    confidence: float | None
    image: str | None = None

    @property
    def sample_id(self) -> str:
        return self.split.predictions.ids[self.sample_index]


class ConfusionCell(NamedTuple):
    """The samples with one true and one predicted class. `cards` shows the first few."""

    label: str
    predicted_label: str
    sample_count: int
    row_fraction: float
    cards: list[Card]


class Gallery:
    """Selects the samples of each section of the page, and loads their thumbnails.

    Only the first split can be reviewed: changing test labels to the model's suggestions would
    inflate the test score.

    Attributes:
        cards: All selected samples, each once.
        label_issues: The most probable label issues of the first split.
        errors: The worst errors of the second split, if there is one.
        duplicates: Sets of confirmed duplicates in the first split, each with its cards.
        confusion_cells: For each split, its cells by (true, predicted) class index.
    """

    def __init__(self, splits: Sequence[ScoredSplit]) -> None:
        self._review_split = first = splits[0]
        self._cards: dict[tuple[ScoredSplit, int, str], Card] = {}
        self.label_issues = self._add_cards(
            first, first.label_issue_indices[:_MAX_LABEL_ISSUES], use_decision_rule=False
        )
        self.errors = [
            card
            for split in splits[1:]
            for card in self._add_cards(split, split.evaluation.mistakes[:_MAX_ERRORS])
        ]
        self.duplicates = [
            (duplicates, self._add_cards(first, _select_duplicates(first, duplicates)))
            for duplicates in (first.duplicate_sets or [])[:_MAX_DUPLICATE_SETS]
        ]
        self.confusion_cells = {split: self._build_confusion_cells(split) for split in splits}
        self.cards = list(self._cards.values())
        self._load_thumbnails()

    @property
    def has_matrix(self) -> bool:
        """Whether `confusion_cells` holds every non-empty cell."""
        return len(self._review_split.predictions.class_names) <= _MAX_MATRIX_CLASSES

    def build_script_data(self) -> dict[str, Any]:
        """Return the JSON that `review.js` reads."""
        split = self._review_split
        task = split.predictions.task
        class_names = list(task.class_names) if isinstance(task, Multiclass | Ordinal) else None
        texts = set(class_names or ()).union(*split.corrections.values())
        for card in self.cards:
            texts |= {card.sample_id, card.label, card.predicted_label}
        cards = [
            {
                "id": card.sample_id,
                "label": card.label,
                "predictedLabel": card.predicted_label,
                "confidence": card.confidence,
                "isReviewable": card.split is split,
                "image": card.image,
            }
            for card in self.cards
        ]
        return {
            "storageKey": f"ensemblekit-review-{_compute_label_digest(split)}",
            "cards": cards,
            "classNames": class_names,
            "appliedCorrections": list(split.corrections.values()),
            "escapedCells": sorted(
                (text, escaped) for text in texts if (escaped := escape_formula(text)) != text
            ),
        }

    def _add_cards(
        self, split: ScoredSplit, sample_indices: np.ndarray, use_decision_rule: bool = True
    ) -> list[Card]:
        """Return a card for each sample, reusing those of other sections."""
        predictions, task = split.predictions, split.predictions.task
        values = predictions.values[sample_indices]
        if use_decision_rule:
            y_pred = predictions.decisions[sample_indices]
        else:
            y_pred = task.without_decision_rule().predict_labels(values)
        confidences = [None] * len(values)
        if isinstance(task, Multiclass | Multilabel):
            confidences = compute_label_confidence(y_pred, values).tolist()
        labels = task.decode(predictions.y_true[sample_indices])
        cards = []
        for sample_index, label, predicted_label, confidence in zip(
            sample_indices.tolist(), labels, task.decode(y_pred), confidences
        ):
            card = Card(
                index=len(self._cards),
                split=split,
                sample_index=sample_index,
                label=label,
                predicted_label=predicted_label,
                confidence=confidence,
            )
            cards.append(self._cards.setdefault((split, sample_index, predicted_label), card))
        return cards

    def _build_confusion_cells(self, split: ScoredSplit) -> dict[tuple[int, int], ConfusionCell]:
        """Return the cells, the most frequent first. They share the card budget in turn."""
        predictions = split.predictions
        if not isinstance(predictions.task, Multiclass | Ordinal):
            return {}
        correct_indices = np.flatnonzero(predictions.is_correct & self.has_matrix)
        indices = np.concatenate([split.evaluation.mistakes, correct_indices])
        pairs = zip(predictions.y_true[indices].tolist(), predictions.decisions[indices].tolist())
        indices_by_pair = defaultdict(list)
        for pair, sample_index in zip(pairs, indices.tolist()):
            indices_by_pair[pair].append(sample_index)
        ranking = sorted(indices_by_pair.items(), key=lambda item: -len(item[1]))
        if not self.has_matrix:
            ranking = ranking[:_MAX_CONFUSED_PAIRS]

        # Every cell gets at least one card, and then all get as many more as the budget allows.
        limits = np.array(
            [
                min(len(indices), _MAX_CARDS_PER_DIAGONAL_CELL if row == column else len(indices))
                for (row, column), indices in ranking
            ]
        )
        max_card_count = _MAX_CELL_CARDS
        while max_card_count > 1 and limits.clip(max=max_card_count).sum() > _MAX_CELL_CARDS:
            max_card_count -= 1
        names, class_counts = predictions.class_names, predictions.class_counts
        return {
            (row, column): ConfusionCell(
                label=names[row],
                predicted_label=names[column],
                sample_count=len(indices),
                row_fraction=len(indices) / class_counts[row],
                cards=self._add_cards(split, np.array(indices[: min(limit, max_card_count)])),
            )
            for ((row, column), indices), limit in zip(ranking, limits)
        }

    def _load_thumbnails(self) -> None:
        images: list[np.ndarray | None] = [None] * len(self.cards)

        def load_thumbnail(index: int) -> None:
            card = self.cards[index]
            images[index] = card.split.load_thumbnail(card.sample_index, _THUMBNAIL_SIDE)

        run_in_threads(load_thumbnail, len(self.cards))
        for card, uri in zip(self.cards, encode_thumbnails(images)):
            card.image = uri


def _select_duplicates(split: ScoredSplit, duplicates: DuplicateSet) -> np.ndarray:
    """Return the first few samples of a set. If labels conflict, two of them show that."""
    indices = duplicates.sample_indices
    y_true = split.predictions.y_true[indices].reshape(len(indices), -1)
    is_first_of_label = np.isin(range(len(indices)), np.unique(y_true, True, axis=0)[1])
    return indices[np.argsort(~is_first_of_label, kind="stable")][:_MAX_CARDS_PER_DUPLICATE_SET]


def _compute_label_digest(split: ScoredSplit) -> str:
    """Identify the reviewed data, so that marks never carry over to other images or labels."""
    predictions = split.predictions
    digest = hashlib.sha256(repr((predictions.ids, predictions.class_names)).encode())
    digest.update(np.ascontiguousarray(predictions.y_true))
    return digest.hexdigest()[:16]
