"""Two classes, a 25% test split and four folds: what regularization and weighting gain.

binary.py DATA CLASS CLASS, where DATA holds one directory for each class.
"""

import argparse

import numpy as np

import keras_ensemblekit as ek

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("classes", nargs=2)
parser.add_argument("--epochs", type=int, default=30)
options = parser.parse_args()

images = ek.load_images(options.data).select(options.classes)
training, test = images.split(0.25)


def print_scores(title, model):
    evaluation = ek.evaluate(model, test)
    print(f"{title:38} accuracy {evaluation.accuracy}   log loss {evaluation.log_loss.value:.3f}")


runs = []
for name, model_fn, augmentation in [
    ("unregularized", ek.Classifier(batch_norm=False, dropout=0), None),
    ("BatchNorm", ek.Classifier(dropout=0), None),
    ("augmentation, dropout and L2", ek.Classifier(dropout=0.5, l2=1e-3), "geometric"),
]:
    run = ek.KFoldTrainer(model_fn, 4).fit(
        training, image_size=64, epochs=options.epochs, batch_size=20, augmentation=augmentation
    )
    runs.append(ek.Member(run, name=name))
    print_scores(name, run)

print_scores("equal weights", ek.build_ensemble(runs, weights="equal"))
print_scores(
    "weights fitted on training data", ek.build_ensemble(runs, data=training, allow_seen_data=True)
)
fitted = ek.build_ensemble(runs)
print_scores("weights fitted on validation folds", fitted)
weakest_index = np.argmax([member.score.value for member in fitted.leaderboard.members])
print_scores(
    f"equal, without {runs.pop(weakest_index).name}", ek.build_ensemble(runs, weights="equal")
)
print(fitted.leaderboard)
