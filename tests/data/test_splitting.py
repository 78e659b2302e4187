"""Folds, the test split and extra data keep groups and near-duplicates together."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.model_selection import GroupKFold, ShuffleSplit, StratifiedKFold

from keras_ensemblekit import InputError, load_images
from keras_ensemblekit.data import splitting
from tests.support.duplicates import make_examples
from tests.support.images import make_images, write_class_directories


def test_folds_depend_only_on_the_data_and_the_seed(dataset_path):
    def assign_folds(image_size, seed):
        images = load_images(dataset_path / "train", dataset_path / "train")
        return splitting.assign_folds(images.to_examples(image_size), 3, seed)

    folds = assign_folds(8, seed=1)
    np.testing.assert_array_equal(folds[:48], folds[48:])
    np.testing.assert_array_equal(assign_folds(100, seed=1), folds)
    assert (assign_folds(8, seed=2) != folds).any()


@pytest.fixture(scope="module")
def examples():
    """Twelve samples, of which the first two are duplicates and the next two share a group."""
    images, labels = make_images(12, 16)
    images[1] = images[0]
    return make_examples(images, labels, groups=np.array(list("abccdefghijk")))


def test_label_conflict_names_two_duplicates_whose_labels_differ(capsys):
    images, labels = make_images(12, 16)
    images[[3, 6, 7]] = images[0]  # Only the last copy has another label.
    splitting.assign_folds(make_examples(images, labels), 2, 0)
    assert "conflicting labels: sample0 = sample7." in capsys.readouterr().err


def test_given_folds_are_kept_and_what_spans_them_is_logged(examples, capsys):
    assert splitting.assign_folds(examples, 5, 0, cv=[3, 7] * 6).tolist() == [0, 1] * 6
    messages = capsys.readouterr().err
    assert "1 sets of duplicates span the given folds" in messages
    assert "conflicting labels: sample0 = sample1." in messages
    assert "1 groups span the given folds, which inflates the scores: c." in messages


@pytest.mark.parametrize("splitter", [StratifiedKFold(2), GroupKFold(3)])
def test_a_splitter_gives_its_own_folds(examples, splitter):
    folds = splitting.assign_folds(examples, 5, 0, cv=splitter)
    groups = examples.groups if isinstance(splitter, GroupKFold) else None
    for fold, (_, validation) in enumerate(splitter.split(folds, examples.targets, groups)):
        assert np.flatnonzero(folds == fold).tolist() == validation.tolist()


@pytest.mark.parametrize(
    ("cv", "message"),
    [
        (ShuffleSplit(2), "validates each sample once"),
        ([0, 1], "each of the 12 samples"),
        (3, "each of the 12 samples"),
        ([0] * 12, "every sample is in fold 0"),
        ([-1, 0, 1] * 4, "`extra_data`"),
    ],
)
def test_invalid_folds_are_rejected(examples, cv, message):
    with pytest.raises(InputError, match=message):
        splitting.assign_folds(examples, 5, 0, cv=cv)


def test_a_dominant_group_is_rejected_by_name():
    groups = np.array(["unknown"] * 380 + [f"patient {index}" for index in range(20)])
    examples = make_examples(*make_images(400, 8), groups=groups).find_duplicates()
    message = "'unknown' holds 380 of the 400 samples.*no_groups"
    for num_folds in (2, 5):
        with pytest.raises(InputError, match=message):
            splitting.assign_folds(examples, num_folds, 0)
    with pytest.raises(InputError, match=message):
        splitting.select_test_samples(examples, 0.2, 0)
    assert splitting.assign_folds(examples, 5, 0, cv=groups == "unknown").sum() == 380


def test_two_uneven_groups_make_two_folds_but_not_three():
    examples = make_examples(*make_images(20, 8), groups=np.repeat(["north", "south"], [12, 8]))
    assert sorted(np.bincount(splitting.assign_folds(examples, 2, 0))) == [8, 12]
    with pytest.raises(InputError, match=r"3 splits from 2 groups \(north, south\)"):
        splitting.assign_folds(examples, 3, 0)


def test_an_extra_sample_never_trains_the_fold_that_validates_its_group():
    images, labels = make_images(10)
    images[6] = np.fliplr(images[0])
    main = make_examples(images[:6], labels[:6], groups=np.array(list("aabbcc")))
    extra = make_examples(images[6:], labels[6:], groups=np.array(list("xxBz")))
    folds = np.array([0, 0, 1, 1, 2, 2])
    mask = splitting.compute_extra_training_mask(main.concatenate(extra), folds)
    assert mask.astype(int).tolist() == [[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 1]]
    ungrouped = main.concatenate(replace(extra, groups=None))
    assert splitting.compute_extra_training_mask(ungrouped, folds)[1:].all()


def test_the_test_split_survives_renaming_relabeling_and_adding():
    def get_test_names():
        return {Path(name).stem.removeprefix("x") for name in load_images("data").split(0.2)[1].ids}

    images, labels = make_images(150, 16)
    write_class_directories("data", images[:120], labels[:120])
    expected = get_test_names()
    assert len(expected) == 24
    for path in list(Path("data").glob("*/0[0-4]*")):
        path.rename(path.with_name(f"x{path.name}"))
    assert get_test_names() == expected

    shutil.move("data/red/060.png", "data/blue/060.png")
    assert len(get_test_names() - expected) <= 2

    shutil.rmtree("data")
    write_class_directories("data", images, labels)
    assert len({name for name in get_test_names() - expected if int(name) < 120}) <= 5


def test_a_group_keeps_its_side_when_its_images_change():
    def get_test_groups(seed):
        write_class_directories(str(seed), make_images(60, 16, seed)[0], np.arange(60) // 20)
        paths = sorted(Path(str(seed)).glob("*/*"), key=lambda path: path.name)
        images = load_images(paths, labels=[path.parent.name for path in paths])
        examples = replace(images.to_examples(None), groups=(np.arange(60) // 4).astype(str))
        return examples.groups[splitting.select_test_samples(examples, 0.2, 0)].tolist()

    assert len(get_test_groups(0)) == 12
    assert get_test_groups(0) == get_test_groups(1)


def test_the_test_split_needs_two_images_on_each_side(dataset_path):
    with pytest.raises(InputError, match="at least 2 of the 48 images"):
        load_images(dataset_path / "train").split(0.001)


def test_a_stored_group_is_recognized_in_another_spelling():
    digests = splitting.hash_groups(np.array(["003", "7.0", "P1", "12"]))
    groups = np.array(["3", "7", "p1", "12", "30", "p2", "3"])
    is_stored = splitting.match_group_digests(groups, digests)
    assert is_stored.tolist() == [True, True, True, True, False, False, True]
    assert not splitting.match_group_digests(np.array(["x"]), digests).any()
