"""Which images the duplicate search groups, and at which level."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from sklearn.datasets import load_digits

from keras_ensemblekit import load_images
from keras_ensemblekit.data import duplicates
from keras_ensemblekit.data.duplicates import thumbnail_matcher
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.data.stratification import assign_splits
from tests.support.duplicates import (
    crop_image,
    draw_form,
    draw_frame,
    draw_page,
    draw_washer,
    fingerprint_as_jpegs,
    make_examples,
    make_photos,
    resize_copy,
    rotate_image,
    search_as_jpegs,
)
from tests.support.images import make_images, write_image


def assert_same_groups(actual, expected):
    np.testing.assert_array_equal(actual[:, None] == actual, expected[:, None] == expected)


@pytest.mark.parametrize("kind", ["photos", "pages"])
def test_resized_and_reoriented_copies_are_duplicates(kind, rng):
    originals = make_images(20, 96)[0] if kind == "photos" else [draw_page(rng) for _ in range(20)]
    transforms = [
        lambda image: cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA),
        np.fliplr,
        np.flipud,
        np.rot90,
        lambda image: np.rot90(image, 3)[::-1],
    ]
    copies = [transform(image) for transform in transforms for image in originals[:10]]
    groups = search_as_jpegs([*originals, *copies], quality=70)
    expected = np.append(np.arange(20), np.tile(np.arange(10), len(transforms)))
    assert_same_groups(groups.near_duplicate_ids, expected)
    assert_same_groups(groups.confirmed_ids, expected)
    has_copy = duplicates.match_duplicates(*map(fingerprint_as_jpegs, (originals, copies)))
    assert has_copy.tolist() == [True] * 10 + [False] * 10


GEOMETRIC_TRANSFORMS = {
    "crop": lambda image, rng: crop_image(image, 0.75, rng),
    "stretched crop": lambda image, rng: cv2.resize(
        crop_image(image, (0.75, 0.9), rng), (160, 120)
    ),
    "flipped crop": lambda image, rng: np.fliplr(crop_image(image, 0.8, rng)),
    "rotation": lambda image, rng: rotate_image(image, rng.choice([-25, 25])),
    "white fill": lambda image, rng: rotate_image(image, 20, fillcolor=255),
    "expanded": lambda image, rng: rotate_image(image, rng.uniform(-25, 25), expand=True),
    "rotated crop": lambda image, rng: rotate_image(image, 25)[14:-14, 18:-18],
}


@pytest.mark.parametrize("name", GEOMETRIC_TRANSFORMS)
def test_cropped_and_rotated_copies_are_duplicates(name, rng):
    photos = make_photos(20)
    groups = search_as_jpegs(
        [*photos, *(GEOMETRIC_TRANSFORMS[name](image, rng) for image in photos)]
    )
    assert_same_groups(groups.near_duplicate_ids, np.tile(np.arange(20), 2))
    assert len(set(groups.probable_ids[:20])) == 20
    assert np.mean(groups.probable_ids[:20] == groups.probable_ids[20:]) >= 0.95


def test_copies_are_grouped_without_their_original(rng):
    copies = [
        crop_image(rotate_image(photo, rng.uniform(-25, 25)), 0.8, rng)
        for photo in make_photos(10)
        for _ in range(3)
    ]
    assert_same_groups(search_as_jpegs(copies).near_duplicate_ids, np.arange(30) // 3)


def test_other_exposures_share_a_group(rng):
    def expose(texture):
        lighting = rng.uniform(0.4, 1.2) * np.linspace(*rng.uniform(0.5, 1.5, 2), 160)
        image = (110 + texture / 4) * lighting + rng.normal(0, 2, texture.shape)
        return crop_image(image.clip(0, 255).astype("uint8"), 0.98, rng)

    images = [expose(texture) for texture in make_photos(15) for _ in range(3)]
    assert_same_groups(search_as_jpegs(images).near_duplicate_ids, np.arange(45) // 3)


@pytest.mark.parametrize("copy_count", [12, 14, 31])
def test_any_number_of_copies_is_one_group(copy_count, rng):
    images = [resize_copy(photo, rng) for photo in make_photos(3) for _ in range(copy_count)]
    groups = search_as_jpegs(images, quality=80)
    assert_same_groups(groups.near_duplicate_ids, np.arange(len(images)) // copy_count)
    assert_same_groups(groups.confirmed_ids, groups.near_duplicate_ids)


def test_the_copies_of_a_crop_join_those_of_its_original(rng):
    photos = make_photos(14)
    sources = [photos[0], crop_image(photos[0], 0.75, rng)]
    copies = [resize_copy(source, rng) for source in sources for _ in range(6)]
    groups = search_as_jpegs([*photos[1:], *copies])
    assert_same_groups(groups.near_duplicate_ids, np.arange(25).clip(max=13))


@pytest.mark.parametrize("draw", [draw_form, draw_washer, draw_frame])
def test_similar_images_are_neither_excluded_nor_merged(draw, rng):
    labels = np.arange(130) % 2
    groups = search_as_jpegs([draw(rng, int(label)) for label in labels])
    assert np.isin(groups.probable_ids[:100], groups.probable_ids[100:]).sum() <= 2
    is_test = assign_splits(labels[:100], groups.near_duplicate_ids[:100], [0.8, 0.2], 0) == 1
    np.testing.assert_allclose(np.bincount(labels[:100][is_test]), 10, atol=2)


@pytest.mark.parametrize("shift", [0, 2])
def test_the_frames_of_several_cameras_with_rare_objects_stay_distinct(shift, rng):
    def capture(scene, index):
        top, left = shift * (index // 4), shift * (index % 4)
        image = draw_frame(rng, 0, scene[top : top + 112, left : left + 152])
        return cv2.circle(image, rng.integers(40, 80, 2).tolist(), 6, 0, -1) if index < 2 else image

    groups = search_as_jpegs([capture(scene, i) for scene in make_photos(6) for i in range(16)])
    assert np.bincount(groups.near_duplicate_ids).max() <= 12
    assert len(set(groups.probable_ids)) >= 90
    assert len(set(groups.confirmed_ids)) == 96


def test_one_scene_with_only_sensor_noise_is_not_one_group(rng):
    scene = make_photos(1)[0]
    groups = search_as_jpegs([draw_frame(rng, 0, scene) for _ in range(30)])
    assert len(set(groups.near_duplicate_ids)) >= 25


def test_a_crack_on_a_shared_pattern_is_not_a_confirmed_duplicate():
    patterns = make_photos(15)
    cracked = [cv2.line(pattern.copy(), (60, 40), (85, 60), 20, 1) for pattern in patterns]
    groups = search_as_jpegs([*patterns, *cracked])
    assert_same_groups(groups.near_duplicate_ids, np.tile(np.arange(15), 2))
    assert len(set(groups.confirmed_ids)) == 30


def test_digits_and_blank_images_do_not_chain():
    digits = np.concatenate([load_digits().images, np.zeros((20, 8, 8))])[..., None]
    images = np.concatenate([digits, digits[:3]])
    ids = make_examples(images, np.zeros(len(images), int)).find_duplicates().group_ids
    assert np.bincount(ids).max() == 2
    np.testing.assert_array_equal(ids[:3], ids[-3:])


def test_objects_on_one_background_are_not_duplicates():
    images = np.zeros((20, 96, 96, 3), "uint8")
    for index, image in enumerate(images):
        cv2.circle(image, (48, 48), 30, (200, 200, 200), -1)
        # The square keeps two positions of the dot from being flips or rotations of each other.
        cv2.rectangle(image, (38, 22), (44, 28), (0, 0, 0), -1)
        cv2.circle(image, (33 + index % 5 * 7, 38 + index // 5 * 8), 4, (0, 0, 0), -1)
    assert len(set(make_examples(images, np.zeros(20, int)).find_duplicates().group_ids)) == 20


def test_a_float_array_among_other_inputs_is_searched_like_files(rng):
    photos = make_photos(14)
    crops = [cv2.resize(crop_image(photo, 0.8, rng), (160, 120)) for photo in photos]
    images = np.concatenate([photos, crops])[..., None] / 127.5 - 1
    examples = make_examples(images, np.zeros(28, int))
    inputs = {"age": LazyArray(np.ones((28, 1))), "image": examples.inputs}
    group_ids = replace(examples, inputs=inputs).find_duplicates().group_ids
    assert_same_groups(group_ids, np.tile(np.arange(14), 2))


@pytest.mark.parametrize("shape", [(0, 64, 64), (1, 64, 64), (2, 48, 3000), (3, 1, 1)])
def test_degenerate_sets_have_no_duplicates(shape, rng):
    groups = search_as_jpegs(rng.integers(256, size=shape, dtype="uint8"))
    assert groups.near_duplicate_ids.tolist() == list(range(shape[0]))


def test_the_result_does_not_depend_on_threads_or_memory_mapping(monkeypatch, rng):
    photos = make_photos(20)
    images = [*photos, *(crop_image(photo, 0.8, rng) for photo in photos)]
    expected = search_as_jpegs(images)

    def run_in_reverse(work, count):
        for index in reversed(range(count)):
            work(index)

    monkeypatch.setattr(thumbnail_matcher, "run_in_threads", run_in_reverse)
    for module in ("fingerprints", "keypoints", "thumbnail_matcher"):
        monkeypatch.setattr(f"{duplicates.__name__}.{module}.MEMORY_BUDGET", 0)
    np.testing.assert_equal(vars(search_as_jpegs(images)), vars(expected))


def test_the_versions_of_an_augmented_export_share_a_group():
    names = ["cat/a_jpg.rf.1f3c", "cat/a_jpg.rf.77b0", "cat/b_jpg.rf.0a0a", "dog/a_jpg.rf.5e5e"]
    for name, image in zip(names, make_images(4, 8)[0]):
        write_image(f"data/{name}.jpg", image)
    assert load_images("data").to_examples(8).group_ids.tolist() == [0, 0, 1, 2]


def test_the_fingerprints_of_format_1_still_find_duplicates():
    stored = np.load(Path(__file__).parents[2] / "fixtures/format_1/built_in/rows.npz")
    fingerprints = duplicates.upgrade_fingerprints(stored["fingerprints"])
    np.testing.assert_array_equal(fingerprints["digest"], stored["fingerprints"]["digest"])
    resaved = fingerprints.copy()
    resaved["digest"] += 1
    assert duplicates.match_duplicates(resaved[:3], fingerprints).all()
    assert duplicates.are_aligned(resaved, fingerprints)
    assert not duplicates.are_aligned(resaved[::-1], fingerprints)
