"""Near-duplicate detection. `search.py` gives the overview."""

from keras_ensemblekit.data.duplicates.dct import are_aligned
from keras_ensemblekit.data.duplicates.fingerprints import (
    FINGERPRINT_DTYPE,
    ImageSummary,
    allocate_thumbnails,
    compute_array_fingerprints,
    compute_fingerprints,
    is_blank_in_format_1,
    summarize_image,
    upgrade_fingerprints,
)
from keras_ensemblekit.data.duplicates.graph import list_duplicate_sets
from keras_ensemblekit.data.duplicates.search import (
    DuplicateGroups,
    find_duplicates,
    match_duplicates,
)
from keras_ensemblekit.data.duplicates.training_index import TrainingIndex

__all__ = [
    "FINGERPRINT_DTYPE",
    "DuplicateGroups",
    "ImageSummary",
    "TrainingIndex",
    "allocate_thumbnails",
    "are_aligned",
    "compute_array_fingerprints",
    "compute_fingerprints",
    "find_duplicates",
    "is_blank_in_format_1",
    "list_duplicate_sets",
    "match_duplicates",
    "summarize_image",
    "upgrade_fingerprints",
]
