"""`train`, end to end: presets, frozen backbones, and every task."""

import csv
import json
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras import layers

import keras_ensemblekit as ek
from keras_ensemblekit.models import embeddings
from keras_ensemblekit.models.backbones import registry
from keras_ensemblekit.runs import embedding_cache
from tests.support.directories import read_public_files
from tests.support.images import make_images, write_class_directories, write_image
from tests.support.models import tiny_model, to_numpy

pytestmark = pytest.mark.slow

QUICK = {"num_folds": 2, "image_size": 8, "epochs": 2, "batch_size": 8}
FROZEN = {"model": "dinov2-small", "freeze": True, "image_size": 8, "num_folds": 2}


def build_color_backbone(image_size, scale=1 / 255):
    """Return a stub for a pretrained network, which embeds the mean color."""
    projection = layers.Conv2D(300, 1, kernel_initializer=keras.initializers.GlorotUniform(0))
    body = [layers.Rescaling(scale), projection, layers.GlobalAveragePooling2D()]
    return keras.Sequential([keras.Input((*image_size, 3)), *body])


def use_backbone(monkeypatch, scale):
    def build(name, image_size, **options):
        return build_color_backbone(image_size, scale)

    monkeypatch.setattr(embeddings, "build_frozen_backbone", build)


@pytest.fixture(autouse=True)
def color_backbone(monkeypatch):
    spec = SimpleNamespace(size_multiple=2)
    monkeypatch.setattr(registry, "get_backbone_spec", lambda name: spec)
    use_backbone(monkeypatch, scale=1 / 255)


@pytest.fixture
def blind_backbone(color_backbone, monkeypatch):
    use_backbone(monkeypatch, scale=0.0)


def test_auto_stores_the_ensemble_that_it_scored(dataset_path):
    run = ek.train(dataset_path / "train", "run", test=dataset_path / "test", **QUICK)
    assert [model.record.name for model in run.models] == ["frozen dinov2-small"]
    assert not Path("run/cnn/fold_1").exists()
    assert run.report.test.score().value == 1
    for predictions in (run.report.test, run.report.out_of_fold, run.predictions):
        assert "no_groups" in [caveat.code for caveat in predictions.caveats]
    assert len(list(Path("run").rglob("backbone.keras"))) == 1
    backbone = keras.saving.load_model(run.models[0].backbone_path)
    heads = [keras.saving.load_model(path) for path in run.model_paths]
    x = ek.load_images(dataset_path / "train").pixels(8)[:].astype("float32")
    outputs = np.array([to_numpy(head(backbone(x))) for head in heads])
    np.testing.assert_allclose(outputs[run.folds, np.arange(48)], run.oof_predictions, atol=1e-4)
    ensemble = keras.saving.load_model("run/ensemble.keras")
    np.testing.assert_allclose(to_numpy(ensemble(x)), outputs.mean(axis=0), atol=1e-4)


def test_candidate_that_improves_the_ensemble_is_selected(dataset_path, blind_backbone, run):
    for fold in (1, 0):
        result = ek.train(dataset_path / "train", "run", folds=[fold], **QUICK | {"epochs": 8})
        assert (result.report is None) == (fold == 1)
    assert [model.record.name for model in result.models] == ["frozen dinov2-small", "cnn"]
    assert result.model_weights[1] > 0.9
    member_values = [model.get_predictions().values for model in result.models]
    for fold in (0, 1):
        mask = result.folds == fold
        weights = ek.optimize_weights(
            result.labels[~mask], [values[~mask] for values in member_values]
        )
        expected = np.tensordot(weights, member_values, 1)[mask]
        np.testing.assert_allclose(result.oof_predictions[mask], expected, atol=1e-6)
    assert len(ek.build_ensemble(["run", run]).member_weights) == 2
    from_file, from_run = (
        ek.predict(model, dataset_path / "test") for model in ("run/ensemble.keras", "run")
    )
    np.testing.assert_allclose(from_file.values, from_run.values, atol=1e-5)


def test_repeated_call_writes_only_the_missing_report(dataset_path, capsys):
    ek.train(dataset_path / "train", "run", verbose=0, **FROZEN)
    assert capsys.readouterr() == ("", "")
    Path("run/suspects.csv").write_text("edited")
    Path("run/report.html").unlink()
    expected = read_public_files("run")
    assert ek.train(dataset_path / "train", "run", **FROZEN).report is not None
    files = read_public_files("run")
    assert files.pop("report.html") and files == expected


def test_retraining_embeds_only_new_images(dataset_path, monkeypatch):
    def train():
        return ek.train("photos", "run", overwrite=True, **FROZEN)

    def write_shard(directory, keys, values):
        counts.append(len(keys))
        return original(directory, keys, values)

    counts, original = [], embedding_cache._write_shard
    monkeypatch.setattr(embedding_cache, "_write_shard", write_shard)
    shutil.copytree(dataset_path / "train", "photos")
    Path("photos/red/000.png").rename("photos/blue/000.png")
    train()
    with Path("run/suspects.csv").open() as file:
        assert next(csv.DictReader(file))["id"] == "blue/000.png"
    Path("photos/blue/000.png").rename("photos/red/000.png")
    write_image("photos/red/new.png", make_images(1, seed=9)[0][0])
    assert train().predictions.score("accuracy").value == 1
    assert counts == [48, 1]


def test_backbone_with_permuted_weights_does_not_reuse_the_cache(dataset_path):
    def fit(backbone, overwrite):
        trainer = ek.KFoldTrainer(ek.Classifier(), 2, directory="run", overwrite=overwrite)
        return trainer.fit(dataset_path / "train", backbone=backbone, verbose=0)

    backbone = build_color_backbone((8, 8))
    fit(backbone, overwrite=False)
    kernel = backbone.layers[1].kernel
    kernel.assign(to_numpy(kernel)[:, :, ::-1].copy())
    with pytest.raises(ek.InputError, match="differs in: backbone"):
        fit(backbone, overwrite=False)
    run = fit(backbone, overwrite=True)
    assert ek.evaluate(run, dataset_path / "test").accuracy.value == 1
    assert len(list(Path("run/.ensemblekit/embeddings").iterdir())) == 1


def test_named_models_form_one_ensemble(dataset_path):
    models = ["dinov2-small", tiny_model]
    run = ek.train(dataset_path / "train", "run", model=models, freeze=True, **QUICK)
    names = [member.name for member in run.report.leaderboard.members]
    assert names == ["frozen dinov2-small", "tiny_model"]


def test_model_that_cannot_finish_within_the_time_limit_is_deferred(dataset_path):
    options = QUICK | {"model": ["dinov2-small", tiny_model], "freeze": True, "epochs": 10**9}
    run = ek.train(dataset_path / "train", "run", time_limit=3600, **options)
    assert [decision.status for decision in run.decisions] == ["selected", "deferred"]
    assert run.is_complete and "Deferred tiny_model" in run.report.summary()


@pytest.mark.parametrize(
    ("task", "metric", "min_score"),
    [("multilabel", "f2", 0.85), ("ordinal", "kappa", 0.85), ("regression", "rmse", None)],
)
@pytest.mark.parametrize(
    "options",
    [
        pytest.param(FROZEN, id="frozen"),
        # test_cnn.py covers every task on the other backends.
        pytest.param(
            QUICK | {"model": "cnn", "epochs": 15},
            id="cnn",
            marks=pytest.mark.backend("tensorflow"),
        ),
    ],
)
def test_every_task_from_a_table_to_predictions(task, metric, min_score, options, rng):
    levels = rng.integers(4, size=(80, 2))
    labels = {
        "multilabel": [" ".join(["any", *np.array(["red", "green"])[row > 1]]) for row in levels],
        "ordinal": levels[:, 0] + 1,
        "regression": 1000.5 + 100 * levels[:, 0],
    }[task]
    for index, (image, (red, green)) in enumerate(zip(make_images(80, classes=1)[0], levels)):
        write_image(f"data/{index}a.png", (image // 4 + [60 * red, 60 * green, 0]).astype("uint8"))
    rows = (f"{index}a,{label}" for index, label in enumerate(labels))
    Path("table.csv").write_text("\n".join(["id,answer", *rows]))
    run = ek.train("table.csv", "run", task=task, metric=metric, **options)
    assert (run.task.name, run.task.metric) == (task, metric)
    stored = json.loads(zipfile.ZipFile("run/ensemble.keras").read("ensemblekit.json"))
    assert stored["task"] == json.loads(json.dumps(run.task.get_config()))
    from_file = ek.evaluate("run/ensemble.keras", "table.csv").predictions
    for predictions in (run.predictions, from_file):
        score = predictions.score().value
        assert score < 40 if min_score is None else score > min_score
    assert ek.predict(run, "data").labels == ek.predict("run/ensemble.keras", "data").labels
    assert ek.build_ensemble([run, run]).leaderboard.metric == metric


def test_balanced_class_weight_raises_the_probability_of_a_rare_class(blind_backbone):
    is_rare = np.arange(40) % 5 == 0
    write_class_directories("photos", make_images(40)[0], is_rare, {False: "a", True: "b"})
    for class_weight, expected in ((None, 0.2), ("balanced", 0.5)):
        run = ek.train("photos", f"run-{class_weight}", class_weight=class_weight, **FROZEN)
        assert run.probabilities[:, 1].mean() == pytest.approx(expected, abs=0.05)


def test_table_options_reach_the_test_split_and_the_caveats(dataset_path):
    paths = sorted((dataset_path / "train").rglob("*.png"))
    labels = ["red", *(path.parent.name for path in paths[1:])]  # The first image is blue.
    rows = [
        f"{path},{label},{'test' if index % 4 == 3 else 'train'}"
        for index, (path, label) in enumerate(zip(paths, labels))
    ]
    Path("table.csv").write_text("\n".join(["image,label,split", *rows]))
    Path("corrections.csv").write_text(f"id,label,corrected_label\n{paths[0]},red,blue\n")
    images = ek.load_images("table.csv", split_column="split", corrections="corrections.csv")
    with pytest.raises(ek.InputError, match="either `test_fraction` or `split_column`"):
        ek.train(images, "run", test_fraction=0.2, **FROZEN)
    run = ek.train(images, "run", target_accuracy=0.5, **FROZEN)
    assert (len(run.ids), len(run.report.test)) == (36, 12)
    assert run.predictions.is_correct.all()
    assert "corrected_labels" in [caveat.code for caveat in run.report.test.caveats]
    assert ek.predict("run/ensemble.keras", dataset_path / "test").details["is_accepted"].all()
