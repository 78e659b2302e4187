"""Time and memory of reading images. Usage: data.py reading|large."""

import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from real_data import FLOWERS_PATH
from timing import measure_median_seconds, print_header, print_row, run_command, time_call

import keras_ensemblekit as ek

PHOTO_PATHS = sorted(FLOWERS_PATH.glob("train/*/*.jpg"))


def write_photos(directory, transform, count):
    for path in PHOTO_PATHS[:: len(PHOTO_PATHS) // count][:count]:
        target = Path(directory, path.parent.name, path.name)
        target.parent.mkdir(exist_ok=True)
        cv2.imwrite(str(target), transform(cv2.imread(str(path))), [cv2.IMWRITE_JPEG_QUALITY, 90])


def generate_crops(count, image_size):
    """Yield distinct images, each a blend of random crops of two photos."""
    rng = np.random.default_rng(0)
    photos = [cv2.resize(cv2.imread(str(path)), (160, 160)) for path in PHOTO_PATHS]

    def sample_crop():
        top, left = rng.integers(60, size=2)
        return photos[rng.integers(len(photos))][top : top + 100, left : left + 100]

    for _ in range(count):
        blend = cv2.addWeighted(sample_crop(), 0.5, sample_crop(), 0.5, 0)
        yield cv2.resize(blend, (image_size, image_size))


def write_crops(directory, count, classes):
    for index, image in enumerate(generate_crops(count, 100)):
        Path(directory, str(index % classes)).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(f"{directory}/{index % classes}/{index}.jpg", image)


def measure_reading():
    """Read to 224 px, against Keras. The larger photos are the flowers enlarged, with grain."""
    import keras
    import tensorflow as tf

    def create_enlargement(width, height):
        grain = np.random.default_rng(0).integers(0, 12, (height, width, 3), "uint8")
        return lambda image: cv2.add(cv2.resize(image, (width, height)), grain)

    def create_dataset(directory, **options):
        return keras.utils.image_dataset_from_directory(
            directory, image_size=(224, 224), verbose=False, **options
        )

    def create_cached_dataset(directory, dtype):
        """Reshuffled for each pass, as `read_image_set` is."""
        images = create_dataset(directory, batch_size=None)
        images = images.map(lambda x, y: (tf.cast(x, dtype), y)).cache()
        batches = images.shuffle(len(PHOTO_PATHS)).batch(32, num_parallel_calls=tf.data.AUTOTUNE)
        batches = batches.map(lambda x, y: (tf.cast(x, "float32"), y), tf.data.AUTOTUNE)
        return batches.prefetch(tf.data.AUTOTUNE)

    def read_dataset(dataset, pass_count):
        for _ in range(pass_count):
            for _ in dataset:
                pass

    def read_image_set(directory, pass_count):
        pixels, rng = ek.load_images(directory).pixels(224), np.random.default_rng(0)
        for _ in range(pass_count):
            for indices in np.array_split(rng.permutation(len(pixels)), len(pixels) // 32):
                pixels[indices].astype("float32")

    print_header("Photos", "Keras, one pass, s", "First pass ÷ Keras", "20 passes ÷ Keras, cached")
    for name, transform, count in [
        ("160 px", lambda image: image, 1280),
        ("500 px", create_enlargement(500, 375), 1280),
        ("12 megapixels", create_enlargement(4000, 3000), 32),
    ]:
        with tempfile.TemporaryDirectory() as directory:
            write_photos(directory, transform, count)
            first_pass = measure_median_seconds(
                {
                    "keras": lambda: read_dataset(create_dataset(directory), 1),
                    "ensemblekit": lambda: read_image_set(directory, 1),
                }
            )
            keras_seconds = min(
                time_call(lambda t=dtype: read_dataset(create_cached_dataset(directory, t), 20))[0]
                for dtype in ("uint8", "float32")
            )
            seconds, _ = time_call(lambda: read_image_set(directory, 20))
        print_row(
            f"{count} × {name}",
            f"{first_pass['keras']:.2f}",
            f"{first_pass['ensemblekit'] / first_pass['keras']:.2f}",
            f"{seconds / keras_seconds:.2f}",
        )


def measure_large_job():
    """Train on 80,000 images at 331 px, with a model so small that the data dominates."""
    options = ["--model", f"{__file__}:build_small_model", "--image-size", 331]
    options += ["--epochs", 1, "--folds", 2]
    with tempfile.TemporaryDirectory() as directory:
        write_crops(f"{directory}/data", 80_000, classes=104)
        result = run_command("train", f"{directory}/data", "--output", f"{directory}/run", *options)
    print_header("Seconds", "Peak private memory, MB")
    print_row(f"{result.seconds:.0f}", f"{result.megabytes:.0f}")


def build_small_model(num_classes, input_shape):
    import keras

    model = keras.Sequential(
        [
            keras.Input(input_shape),
            keras.layers.MaxPooling2D(1, 40),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Flatten(),
            keras.layers.Dense(num_classes, "softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


if __name__ == "__main__":
    {"reading": measure_reading, "large": measure_large_job}[sys.argv[1]]()
