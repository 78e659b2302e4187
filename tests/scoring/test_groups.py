"""Groups reach the predictions of a run and of an evaluation."""

from pathlib import Path

import numpy as np
import pytest

import keras_ensemblekit as ek
from tests.support.images import CLASS_NAMES, make_images, write_image
from tests.support.models import tiny_model

pytestmark = pytest.mark.backend("tensorflow")


def write_patient_table(name, patients, seed):
    images, labels = make_images(len(patients), seed=seed)
    lines = ["file,label,group"]
    for index, (image, label, patient) in enumerate(zip(images, labels, patients)):
        write_image(f"{name}/{index}.png", image)
        lines.append(f"{name}/{index}.png,{CLASS_NAMES[label]},patient {patient}")
    Path(f"{name}.csv").write_text("\n".join(lines))
    return f"{name}.csv"


def test_run_stores_its_groups_and_detects_overlap():
    table = write_patient_table("train", np.arange(36) // 3, seed=1)
    run = ek.KFoldTrainer(tiny_model, 2).fit(table, image_size=8, verbose=0)
    assert np.bincount(ek.Run(run.directory).predictions.groups).tolist() == [3] * 12
    overlapping_table = write_patient_table("later", [0, 0, 1, *range(20, 29)], seed=2)
    evaluation = ek.evaluate(run, overlapping_table)
    assert evaluation.seen == 3
    assert evaluation.predictions.groups.max() == 10
    with pytest.raises(ek.InputError, match="3 of the 12 .*groups"):
        ek.build_ensemble([run, run], data=overlapping_table)
