"""The file and directory names in a run directory."""

MANIFEST = "run.json"
SAMPLES = "rows.npz"

# The results, which are written when all folds are finished.
ENSEMBLE_CONFIG = "blend.json"
OUT_OF_FOLD = "oof.csv"
SUSPECTS = "suspects.csv"
ENSEMBLE = "ensemble.keras"
REPORT = "report.html"
OOD_DETECTOR = "ood.npz"  # Optional: it needs image files, and a model with embeddings.
SCORE_FILES = (ENSEMBLE_CONFIG, OUT_OF_FOLD, SUSPECTS)  # What `KFoldTrainer` writes.
RESULT_FILES = (*SCORE_FILES, ENSEMBLE, REPORT)  # What `train` writes.

# In a model's directory.
BACKBONE = "backbone.keras"

# In a fold's directory, which holds either a whole model or the head for the shared backbone.
MODEL = "model.keras"
HEAD = "head.keras"
PREDICTIONS = "predictions.npy"
HISTORY = "history.json"

# No user file is below this directory, so its content can be removed without inspection.
PRIVATE = ".ensemblekit"
LOCKS = f"{PRIVATE}/locks"
WORK = f"{PRIVATE}/work"  # Checkpoints and temporary files.
EMBEDDINGS = f"{PRIVATE}/embeddings"
STAGED_RUN = f"{PRIVATE}/next"  # A run in training, which will replace the current one.
COMMITTED_RUN = f"{PRIVATE}/ready"  # A run whose files are being moved into the run directory.
CHECKPOINT = "checkpoint.npz"


def get_fold_name(fold_index: int) -> str:
    return f"fold_{fold_index}"
