"""One duplicate search serves the test split, the extra data and the folds."""

import numpy as np
import pytest

from keras_ensemblekit import InputError, load_images
from keras_ensemblekit.data import examples as examples_module
from keras_ensemblekit.training.training_data import TrainingData
from tests.support.duplicates import crop_image, make_photos, resize_copy, rotate_image
from tests.support.images import make_images, write_class_directories

pytestmark = pytest.mark.backend("tensorflow")

SIZE = (8, 8)


def load_data(main, extra=None, test=None):
    test = test and load_images(test)
    return TrainingData.load(main, None, None, None, extra, test=test).decode([SIZE])


def write_photos(directory, photos, labels):
    return write_class_directories(directory, [np.dstack([photo] * 3) for photo in photos], labels)


def get_file_indices(ids):
    return np.array([int(name[-7:-4]) for name in ids])


def test_augmented_copies_share_a_split_and_a_fold_after_one_search(monkeypatch, rng):
    searches, find_duplicates = [], examples_module.find_duplicates

    def record_search(fingerprints, thumbnails):
        searches.append(len(fingerprints))
        return find_duplicates(fingerprints, thumbnails)

    monkeypatch.setattr(examples_module, "find_duplicates", record_search)
    photos = make_photos(20)
    copies = [rotate_image(photo, angle)[14:-14, 18:-18] for angle in (-25, 12) for photo in photos]
    main = write_photos("main", [*photos, *copies], np.arange(60) % 2)
    extra = write_photos("extra", [crop_image(photo, 0.8, rng) for photo in photos], [0, 1] * 10)

    data = load_data(main, extra).split(0.2)
    folds = data.assign_folds(4, seed=0)
    examples = data.decode([(12, 12)]).to_examples((12, 12), folds)

    assert searches == [80]
    sources, test_sources = (get_file_indices(part.ids) % 20 for part in (examples, data.test))
    assert len(test_sources) == 12
    assert not set(sources) & set(test_sources)
    assert len(folds.extra_indices) == 0
    assert len(set(zip(sources, folds.fold_indices, examples.group_ids))) == 16


def test_all_copies_of_a_test_image_are_excluded(capsys, rng):
    photos = make_photos(16)
    copies = [resize_copy(photos[0], rng) for _ in range(14)]
    main = write_photos("main", [*photos, *copies], np.arange(30) % 2)
    test = write_photos(
        "test", [resize_copy(photos[0], rng), crop_image(photos[1], 0.8, rng)], [0, 0]
    )
    data = load_data(main, test=test).split()
    assert sorted(get_file_indices(data.images.ids)) == list(range(2, 16))
    assert "Excluded 16 training images" in capsys.readouterr().err
    assert data.similar_test_count == 0


def test_training_data_that_is_all_in_the_test_data_is_rejected(dataset_path):
    with pytest.raises(InputError, match="All 18 training images"):
        load_data(dataset_path / "test", test=dataset_path / "test").split()


def test_a_stored_split_and_its_folds_are_restored(dataset_path):
    data = load_data(dataset_path / "train")
    stored_ids, stored_folds = np.array(data.images.ids[8:]), np.arange(40) // 20
    restored = data.restore_split(stored_ids, stored_folds, test_fraction=0.2)
    assert restored.images.ids == stored_ids.tolist()
    assert restored.test.ids == data.images.ids[:8]
    np.testing.assert_array_equal(restored.assign_folds(2, seed=0).fold_indices, stored_folds)
    assert restored.assign_folds(3, seed=0).count == 3


def test_extra_arrays_follow_the_main_samples_with_their_weights():
    images, labels = make_images(18, 16)
    data = TrainingData.load(
        images[:12],
        labels[:12],
        None,
        None,
        (images[10:], labels[10:]),
        sample_weight=np.full(12, 2),
        class_weight={0: 3},
    )
    data = data.replace_task(data.task).split()
    folds = data.assign_folds(2, seed=0)
    examples = data.to_examples(None, folds)
    assert folds.extra_indices.tolist() == list(range(2, 8))
    np.testing.assert_array_equal(examples.inputs[:], images)
    assert examples.sample_weight.tolist() == [6, 2, 2] * 4 + [3, 1, 1] * 2
    assert folds.get_training_indices(0)[-6:].tolist() == list(range(12, 18))
