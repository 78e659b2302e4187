"""Score submissions made from competition files: competitions.py DIRECTORY [NAME...].

DIRECTORY has `competitions/NAME/` and `solutions/NAME.csv`. The package runs `train`, then
`predict`. The peer is scikit-learn on the embeddings of the same frozen backbone, tuned by
cross-validation.
"""

import csv
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import MultiLabelBinarizer, StandardScaler
from timing import print_header, print_row, run_command

import keras_ensemblekit as ek
from keras_ensemblekit.data.loading import load_unlabeled_images
from keras_ensemblekit.models import embeddings

BACKBONE = "dinov2-small"
IMAGE_SIZE = 224  # What `train` uses for so few images.
# What a competition's page tells its entrants, as keywords of `load_images`.
COMPETITIONS = {
    "numbered": {"metric": "accuracy"},
    "in_names": {"metric": "log_loss", "label_pattern": r"([a-z]+)\.\d+"},
    "rare": {"metric": "roc_auc", "group_column": "patient_id"},
    "one_hot": {"metric": "roc_auc"},
    "column_each": {"metric": "log_loss"},
    "tags": {"metric": "f2"},
    "flags": {"metric": "roc_auc"},
    "grades": {"metric": "kappa"},
    "amounts": {"metric": "rmse", "label_column": "Score"},
}


def read_table(path):
    with path.open(newline="") as file:
        columns, *rows = csv.reader(file)
    return columns, np.array(rows)


def compute_score(metric, targets, cells):
    """Score predicted `cells` against `targets`. Both are a table's columns without the ids."""
    if metric == "f2":
        tags = [[cell.split() for cell in table[:, 0]] for table in (targets, cells)]
        to_multi_hot = MultiLabelBinarizer().fit(tags[0] + tags[1]).transform
        return metrics.fbeta_score(*map(to_multi_hot, tags), beta=2, average="samples")
    targets, cells = targets.astype(float).squeeze(), cells.astype(float).squeeze()
    if metric == "kappa":
        return metrics.cohen_kappa_score(targets, cells, weights="quadratic")
    functions = {
        "accuracy": metrics.accuracy_score,
        "log_loss": metrics.log_loss,
        "roc_auc": metrics.roc_auc_score,
        "rmse": metrics.root_mean_squared_error,
    }
    return functions[metric](targets, cells)


def run_commands(source, sample, options):
    flags = [
        text for key, value in options.items() for text in ("--" + key.replace("_", "-"), value)
    ]
    with tempfile.TemporaryDirectory() as directory:
        run, submission = Path(directory, "run"), Path(directory, "submission.csv")
        print(run_command("train", source, "--output", run, *flags).output, file=sys.stderr)
        run_command("predict", run, sample, "--output", submission)
        return read_table(submission)


def predict_with_scikit_learn(backbone, source, sample, options):
    """Return the cells of the peer's submission."""
    training, test = ek.load_images(source, **options), load_unlabeled_images(sample)
    y, names = training.labels, np.array(training.class_names)
    x, x_test = (
        embeddings.compute_embeddings(backbone, images.pixels(IMAGE_SIZE))
        for images in (training, test)
    )
    scaler = StandardScaler().fit(x)
    x, x_test = scaler.transform(x), scaler.transform(x_test)
    if options["metric"] in ("rmse", "kappa"):
        values = RidgeCV(np.logspace(0, 5, 11)).fit(x, y).predict(x_test).reshape(-1, 1)
        return values.round().clip(0, y.max()) if options["metric"] == "kappa" else values

    # Projecting the embeddings onto their span changes no result, and saves most of the time.
    span = np.linalg.svd(x, full_matrices=False)[2].T
    x, x_test = x @ span, x_test @ span

    def predict_probabilities(y):
        penalties = {"C": np.logspace(-4, 0, 5)}
        model = GridSearchCV(LogisticRegression(max_iter=500), penalties, scoring="neg_log_loss")
        return model.fit(x, y).predict_proba(x_test)

    if y.ndim == 2:
        values = np.stack([predict_probabilities(column)[:, 1] for column in y.T], axis=1)
    else:
        values = predict_probabilities(y)
    if options["metric"] == "f2":  # 0.2 is the threshold that entrants usually take for F2.
        return np.array([[" ".join(names[scores > 0.2])] for scores in values])
    if options["metric"] == "accuracy":
        return names[values.argmax(axis=1), None]
    columns = read_table(sample)[0][1:]
    return (
        values[:, 1:]
        if len(columns) == 1
        else values[:, [list(names).index(name) for name in columns]]
    )


def main(directory, *names):
    backbone = embeddings.build_frozen_backbone(BACKBONE, (IMAGE_SIZE, IMAGE_SIZE))
    print_header("Competition", "Metric", "keras_ensemblekit", "scikit-learn")
    for name in names or COMPETITIONS:
        options, files = COMPETITIONS[name], Path(directory, "competitions", name)
        source = files / ("train" if "label_pattern" in options else "train.csv")
        sample = files / "sample_submission.csv"
        columns, solution = read_table(Path(directory, "solutions", f"{name}.csv"))
        submitted_columns, submission = run_commands(source, sample, options)
        assert submitted_columns == columns
        assert (submission[:, 0] == solution[:, 0]).all()
        submissions = (
            submission[:, 1:],
            predict_with_scikit_learn(backbone, source, sample, options),
        )
        scores = (compute_score(options["metric"], solution[:, 1:], cells) for cells in submissions)
        print_row(name, options["metric"], *(f"{value:.4f}" for value in scores))


if __name__ == "__main__":
    main(*sys.argv[1:])
