"""Recall, false matches and time of the duplicate search.

Usage:
    duplicates.py copies [DATASET...]     Transformed copies. Default: the flowers, and drawn pages.
    duplicates.py groups DATASET          Known groups, from DATASET/origins.txt.
    duplicates.py similar [DATASET...]    Similar images that are all distinct.
    duplicates.py scaling [COUNT...]      Time and recall by dataset size. Default: 8000 80000.
    duplicates.py small                   Fashion-MNIST, whose images have 28 px.

A DATASET has the directories `train/CLASS/`, and for `similar` also `test/CLASS/`.
"""

import csv
import sys
import time
from itertools import batched, chain
from pathlib import Path

import cv2
import numpy as np
from data import PHOTO_PATHS
from PIL import Image
from real_data import FLOWERS_PATH, load_fashion_mnist
from timing import print_header, print_row

import keras_ensemblekit as ek
from keras_ensemblekit.data import duplicates, splitting
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.data.stratification import assign_splits, sample_by_hash

RNG = np.random.default_rng(0)
MAX_COPY_COUNT = 200  # For each transform.


def describe_as_jpegs(images, count):
    """Return the fingerprints and thumbnails of `count` images, after JPEG compression."""
    fingerprints, thumbnails = [], duplicates.allocate_thumbnails(count)
    for batch in batched(enumerate(images), 256, strict=False):
        summaries = []
        for index, image in batch:
            file = encode_jpeg(image, 90)
            summaries.append(duplicates.summarize_image(file.tobytes(), cv2.imdecode(file, 1)))
            thumbnails[index] = summaries[-1].thumbnail
        fingerprints.append(duplicates.compute_fingerprints(summaries))
    return np.concatenate(fingerprints), LazyArray(thumbnails)


def encode_jpeg(image, quality):
    return cv2.imencode(".jpg", np.ascontiguousarray(image), [cv2.IMWRITE_JPEG_QUALITY, quality])[1]


def read_images(directory):
    return [cv2.imread(str(path)) for path in sorted(Path(directory).glob("*/*"))]


def shrink_image(image, scale, interpolation=cv2.INTER_AREA):
    return cv2.resize(image, None, None, scale, scale, interpolation)


def crop_image(image, fractions):
    height, width = np.rint(np.multiply(image.shape[:2], fractions)).astype(int)
    top, left = RNG.integers(np.subtract(image.shape[:2], (height, width)) + 1)
    return image[top : top + height, left : left + width]


def rotate_image(image, expand=False):
    degrees = RNG.choice([-25, 25])
    return np.asarray(Image.fromarray(image).rotate(degrees, Image.BILINEAR, expand=expand))


def rotate_and_crop(image):
    top, left = np.rint(np.multiply(image.shape[:2], 0.125)).astype(int)
    return rotate_image(image)[top:-top, left:-left]


TRANSFORMS = {
    "Half the size": lambda image: shrink_image(image, 0.5),
    "0.6 of the size, without averaging": lambda image: shrink_image(image, 0.6, cv2.INTER_LINEAR),
    "Three quarters, at JPEG quality 55": lambda image: cv2.imdecode(
        encode_jpeg(shrink_image(image, 0.75), 55), 1
    ),
    "Flipped, or rotated by 90°": lambda image: (np.fliplr, np.rot90)[RNG.integers(2)](image),
    "Brighter and warmer": lambda image: cv2.transform(image, np.diag([1, 1.1, 1.2])),
    "Gamma of 0.5 or 2": lambda image: (255 * (image / 255) ** RNG.choice([0.5, 2])).astype("u1"),
    "Cropped by 25% of each side": lambda image: crop_image(image, 0.75),
    "Cropped by up to 25%, and stretched back": lambda image: cv2.resize(
        crop_image(image, RNG.uniform(0.75, 1, 2)), image.shape[1::-1]
    ),
    "Cropped by 20%, and flipped": lambda image: np.fliplr(crop_image(image, 0.8)),
    "Rotated by 25°": rotate_image,
    "Rotated by 25°, on a larger canvas": lambda image: rotate_image(image, expand=True),
    "Rotated by 25°, and cropped by 25%": rotate_and_crop,
}


def draw_page():
    image = np.full((880, 680, 3), 255, "uint8")
    for line in range(36):
        words = ("".join(RNG.choice(list("etaoinshrdlu"), RNG.integers(2, 9))) for _ in range(14))
        length = RNG.integers(70, 80) if RNG.random() < 0.85 else RNG.integers(5, 70)
        cv2.putText(
            image, " ".join(words)[:length], (50, 70 + 21 * line), 0, 0.45, 0, 1, cv2.LINE_AA
        )
    return image


def measure_copies(*paths):
    """Each original gets at most one copy, so that no copy is found through another."""
    datasets = {
        Path(path).name: read_images(Path(path, "train")) for path in paths or [FLOWERS_PATH]
    }
    if not paths:
        datasets["pages"] = [draw_page() for _ in range(600)]
    columns, transforms = [], list(TRANSFORMS.values())
    for images in datasets.values():
        copy_count = min(len(images) // len(transforms), MAX_COPY_COUNT)
        sources = RNG.permutation(len(images))[: copy_count * len(transforms)]
        copies = [transforms[i // copy_count](images[source]) for i, source in enumerate(sources)]
        groups = duplicates.find_duplicates(
            *describe_as_jpegs(images + copies, len(images) + len(copies))
        )
        for ids in (groups.near_duplicate_ids, groups.probable_ids):
            is_found = ids[sources] == ids[len(images) :]
            columns.append(is_found.reshape(len(transforms), -1).mean(axis=1))
    print_header(
        "Copies", *chain.from_iterable((f"{name}: grouped", "excluded") for name in datasets)
    )
    for name, recalls in zip(TRANSFORMS, zip(*columns)):
        print_row(name, *(f"{recall:.1%}" for recall in recalls))


def measure_groups(path):
    with Path(path, "origins.txt").open() as file:
        group_by_file = {
            line["file"]: line["group"] for line in csv.DictReader(file, delimiter="\t")
        }
    examples = ek.load_images(Path(path, "train")).to_examples(None)
    true_groups = np.array([group_by_file[f"train/{name}"] for name in examples.ids])
    examples = examples.find_duplicates()
    folds = splitting.assign_folds(examples, 5, seed=0, verbose=False)
    leaks = [(folds[true_groups == group] != fold).any() for group, fold in zip(true_groups, folds)]
    print_header("Images whose true group spans folds", "Largest group", "Largest true group")
    largest_true = np.unique_counts(true_groups).counts.max()
    print_row(f"{np.mean(leaks):.1%}", np.bincount(examples.group_ids).max(), largest_true)


def add_noise(image):
    return (image * RNG.uniform(0.9, 1.1) + RNG.normal(0, 3, image.shape)).clip(0, 255).astype("u1")


def draw_frame(is_flagged):
    """Draw a fixed camera's frame, with or without an object in view."""
    image = add_noise(cv2.resize(cv2.imread(str(PHOTO_PATHS[9])), (320, 240)))
    return cv2.circle(image, RNG.integers((320, 240)).tolist(), 10 * is_flagged, (30, 30, 30), -1)


def draw_chart(is_flagged):
    """Draw a noisy wave on one pair of axes, with or without a spike."""
    image = np.full((240, 400), 255, "uint8")
    image[20:221:40, 30:380] = image[20:221, 30:381:50] = 120
    heights = 120 + 30 * np.sin(np.arange(70) / 4) + RNG.normal(0, 5, 70)
    heights[RNG.integers(70)] -= 60 * is_flagged
    points = np.stack([30 + 5 * np.arange(70), heights], axis=1).astype("int32")
    return cv2.polylines(image, [points], False, 0, 1, cv2.LINE_AA)


def draw_board(is_flagged):
    """Draw one circuit board, slightly misaligned, with or without a missing part."""
    image = np.full((300, 400, 3), (40, 110, 30), "uint8")
    parts = np.random.default_rng(0).integers((20, 20, 8, 8), (350, 250, 30, 30), (40, 4))
    for left, top, width, height in RNG.permutation(parts)[is_flagged:]:
        image[top : top + height, left : left + width] = 30 + 7 * width
    transform = cv2.getRotationMatrix2D((200, 150), RNG.normal(0, 0.3), 1)
    transform[:, 2] += RNG.normal(0, 1, 2)
    return add_noise(cv2.warpAffine(image, transform, (400, 300)))


def measure_similar_images(*paths):
    """Search 100 training and 30 test images of each drawn kind, and each of `paths`."""
    datasets, labels = {}, np.arange(130) % 2
    for name, draw in {"frames": draw_frame, "charts": draw_chart, "boards": draw_board}.items():
        datasets[name] = *describe_as_jpegs(map(draw, labels.tolist()), 130), labels[:100]
    for path in map(Path, paths):
        training, test = (
            ek.load_images(path / name).to_examples(None) for name in ("train", "test")
        )
        both = training.concatenate(test)
        datasets[path.name] = both.fingerprints, both.thumbnails, training.targets
    print_header("Images", "Excluded", "Taken for training images", "Largest group", "Test split")
    for name, (fingerprints, thumbnails, labels) in datasets.items():
        count = len(labels)
        ids = duplicates.find_duplicates(fingerprints, thumbnails).probable_ids
        training = fingerprints[:count]
        groups = duplicates.find_duplicates(training, thumbnails.select_samples(np.arange(count)))
        index = duplicates.TrainingIndex.from_fingerprints(training, groups)
        is_test = sample_by_hash(labels, groups.near_duplicate_ids, training["picture"], 0.2, 0)
        print_row(
            name,
            np.isin(ids[:count], ids[count:]).sum(),
            index.contains(fingerprints[count:]).sum(),
            np.bincount(groups.near_duplicate_ids).max(),
            " and ".join(map(str, np.bincount(labels[is_test], minlength=2))),
        )


def measure_scaling(*counts):
    """Hide 500 photos and a crop of each among images that blend other photos."""
    photos = read_images(FLOWERS_PATH / "train")
    RNG.shuffle(photos)
    originals, others = photos[:500], [cv2.resize(photo, (96, 96)) for photo in photos[500:]]
    copies = [crop_image(photo, 0.75) for photo in originals]

    def blend_photos():
        indices = RNG.integers(len(others), size=4)
        crops = [
            cv2.resize(crop_image(others[i], RNG.uniform(0.5, 1, 2)), (64, 64)) for i in indices
        ]
        return np.mean(crops, axis=0).astype("uint8")

    print_header("Images", "Search, s", "Search, core-seconds", "Crops found", "Folds, s")
    for count in map(int, counts or (8_000, 80_000)):
        images = chain(originals, copies, (blend_photos() for _ in range(count - 1000)))
        fingerprints, thumbnails = describe_as_jpegs(images, count)
        start, cpu_start = time.perf_counter(), time.process_time()
        ids = duplicates.find_duplicates(fingerprints, thumbnails).near_duplicate_ids
        search_end, cpu_seconds = time.perf_counter(), time.process_time() - cpu_start
        assign_splits(np.arange(count) % 104, ids, [1.0] * 5, 0)
        print_row(
            count,
            f"{search_end - start:.1f}",
            f"{cpu_seconds:.1f}",
            f"{np.mean(ids[:500] == ids[500:1000]):.1%}",
            f"{time.perf_counter() - search_end:.1f}",
        )


def measure_small_images():
    fingerprints = duplicates.compute_array_fingerprints(load_fashion_mnist()[0])
    sizes = np.bincount(duplicates.find_duplicates(fingerprints).near_duplicate_ids)
    print_header("Fashion-MNIST images in groups", "Largest group")
    print_row(sizes[sizes > 1].sum(), sizes.max())


if __name__ == "__main__":
    {
        "copies": measure_copies,
        "groups": measure_groups,
        "similar": measure_similar_images,
        "scaling": measure_scaling,
        "small": measure_small_images,
    }[sys.argv[1]](*sys.argv[2:])
