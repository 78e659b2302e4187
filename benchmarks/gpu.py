"""Check correctness and measure speed on a GPU, with generated images and no network access.

The backend is taken from KERAS_BACKEND. The peers are PyTorch libraries: Kornia, torchvision and
timm. Each part runs in its own process, so a failure or a timeout does not stop the others.

    KERAS_BACKEND=jax python gpu.py --weights weights
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from timing import measure_median_seconds, print_header, print_row

import keras_ensemblekit as ek
from keras_ensemblekit.utils.process import import_keras

CLASS_COUNT = 5
CONVOLUTIONAL_BACKBONES = {
    "efficientnet-b0": "efficientnet_b0.ra_in1k",
    "mobilenetv3-large": "mobilenetv3_large_100.ra_in1k",
}
TIMM_NAMES = {"dinov2-small": "vit_small_patch14_dinov2", **CONVOLUTIONAL_BACKBONES}


def generate_images(count, size):
    """Return distinct, smooth uint8 images whose class determines their tint, and the classes."""
    rng, labels = np.random.default_rng(0), np.arange(count) % CLASS_COUNT
    tints = rng.uniform(0, 100, (CLASS_COUNT, 3))
    coarse = (rng.uniform(0, 150, (count, 12, 12, 3)) + tints[labels, None, None]).astype("uint8")
    images = [cv2.resize(image, (size, size), interpolation=cv2.INTER_CUBIC) for image in coarse]
    return np.stack(images), labels


def write_random_weights(directory):
    """Write the backbones that the default job may select, in their published file formats."""
    import timm
    import transformers

    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    transformers.Dinov2Model(config).save_pretrained(directory / "dinov2-small")
    for name, timm_name in CONVOLUTIONAL_BACKBONES.items():
        timm.models.save_for_hf(
            timm.create_model(timm_name), directory / name, safe_serialization=True
        )


def check_correctness(options):
    import keras

    results = []

    def report_check(name, value, limit):
        results.append(value <= limit)
        print_row(name, f"{value:.2g}", limit, "passed" if results[-1] else "FAILED")

    print_header("Check", "Value", "Limit", "Result")
    images, labels = generate_images(640, 32)
    batch = images[:64].astype("float32")
    one_hot_labels = np.eye(CLASS_COUNT, dtype="float32")[labels[:64]]
    with ek.strategy_scope(options.device):
        for preset in ("geometric", "strong", "trivial"):
            layer = ek.Augmentation.from_preset(preset, mixup=0.3, cutmix=0.3)
            expected, _ = layer.transform(batch, one_hot_labels, rng=np.random.default_rng(0))
            tensor = keras.ops.convert_to_tensor(batch)
            output, _ = layer.transform(tensor, one_hot_labels, rng=np.random.default_rng(0))
            errors = np.abs(keras.ops.convert_to_numpy(output) - expected)
            # Rounding can move a pixel across a threshold of TrivialAugment.
            report_check(f"{preset}: pixels that differ from the host's", np.mean(errors > 3), 1e-3)

    def create_model(num_classes, input_shape):
        layers = keras.layers
        body = [layers.Rescaling(1 / 255), ek.RandomErasing(fill_value="noise")]
        body += [layers.Conv2D(16, 3, activation="relu"), layers.BatchNormalization(momentum=0.8)]
        head = [layers.GlobalAveragePooling2D(), layers.Dense(num_classes, "softmax")]
        model = keras.Sequential([keras.Input(input_shape), *body, *head])
        model.compile(
            keras.optimizers.Adam(ek.WarmupDecay(0.03)), "sparse_categorical_crossentropy"
        )
        return model

    with ek.strategy_scope(options.device, mixed_precision=True):
        run = ek.KFoldTrainer(create_model, 2).fit(
            images, labels, epochs=6, batch_size=32, augmentation="geometric", verbose=0
        )
    error_rate = np.mean(run.oof_predictions.argmax(axis=1) != labels)
    report_check("Out-of-fold error rate under mixed precision", error_rate, 0.1)
    predictions = []
    for device in (options.device, "cpu"):
        with ek.strategy_scope(device):
            predictions.append(ek.build_ensemble([run]).predict(batch, verbose=0))
    difference = np.abs(predictions[0] - predictions[1]).max()
    report_check("Largest difference from the CPU's probabilities", difference, 0.01)
    if not all(results):
        sys.exit(1)


def time_augmentation(options):
    import augmentation_peers as peers
    import keras

    print_header("Recipe", "px", "÷ fastest peer", "÷ Kornia", "Images a second")
    with ek.strategy_scope(options.device):
        images, _ = generate_images(options.batch_size, options.image_size)
        copy = peers.compile_layers([keras.layers.Rescaling(2.0)], images, use_xla=True)
        for recipe in peers.RECIPES:
            layer, has_labels = peers.create_layer(recipe), recipe in peers.MIXING_RECIPES
            ours = {"layer": peers.compile_layers([layer], images, has_labels, use_xla=True)}
            if peers.BACKEND == "torch":  # Like the peers, this skips Keras's cost for each call.
                inputs = [images.astype("float32"), peers.create_one_hot_labels(images)]
                transform = partial(layer.transform, *map(keras.ops.convert_to_tensor, inputs))
                ours["transform"] = peers.add_synchronization(transform)
            others = peers.create_torch_peers(recipe, images)
            seconds = measure_median_seconds({**ours, **others, "copy": copy}, 3, 0.1)
            speedups = {name: seconds[name] / min(map(seconds.get, ours)) for name in others}
            print_row(
                recipe,
                options.image_size,
                f"{min(speedups.values()):.1f}" if speedups else "no peer",
                f"{speedups['Kornia']:.1f}" if "Kornia" in speedups else "",
                "; ".join(f"{name} {len(images) / value:,.0f}" for name, value in seconds.items()),
            )


def time_default_job(options):
    with tempfile.TemporaryDirectory() as directory:
        for index, (image, label) in enumerate(zip(*generate_images(options.image_count, 256))):
            path = Path(directory, "photos", f"class_{label}", f"{index}.jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(path), image)
        start = time.perf_counter()
        with ek.strategy_scope(options.device):
            run = ek.train(Path(directory, "photos"), Path(directory, "run"))
        print_header("Images", "Seconds", "Out-of-fold accuracy")
        accuracy = np.mean(run.oof_predictions.argmax(axis=1) == run.labels)
        print_row(options.image_count, f"{time.perf_counter() - start:.1f}", f"{accuracy:.3f}")


def time_fine_tuning(options):
    """Compare whole epochs of `KFoldTrainer` with its bare step, and with a timm loop."""
    import keras

    from keras_ensemblekit import backend

    batch_size, step_count = options.batch_size, options.steps
    # Four of five folds are the training set, which has `step_count` batches.
    images, labels = generate_images(batch_size * step_count * 5 // 4, options.image_size)
    classifier = ek.Classifier(options.backbone)
    print_header("Loop", "Images a second", "÷ bare step")

    def measure_speed(fit):
        """Time the last whole epoch. The first one includes compilation."""
        starts = []
        fit(keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: starts.append(time.time())))
        return batch_size * step_count / (starts[-1] - starts[-2])

    def fit_bare_step(timer):
        model = classifier(CLASS_COUNT, images.shape[1:], 3 * step_count)
        batch = (images[:batch_size].astype("float32"), labels[:batch_size].astype("int32"))
        if backend.supports_device_batches():
            batch = tuple(map(keras.ops.convert_to_tensor, batch))
        dataset = backend.create_dataset(lambda index: batch, step_count)
        model.fit(dataset, epochs=3, callbacks=[timer], shuffle=False, verbose=0)

    def fit_fold(timer):
        ek.KFoldTrainer(classifier, 5).fit(
            images,
            labels,
            epochs=3,
            batch_size=batch_size,
            augmentation="light",
            callbacks=lambda fold: [timer],
            cv=np.arange(len(labels)) // CLASS_COUNT % 5,
            folds=[0],
            verbose=0,
        )

    with ek.strategy_scope(options.device, mixed_precision=options.device != "cpu"):
        bare_speed = measure_speed(fit_bare_step)
        print_row("Bare step on one batch", f"{bare_speed:,.0f}", "100%")
        speed = measure_speed(fit_fold)
        print_row(
            "KFoldTrainer, with augmentation and validation",
            f"{speed:,.0f}",
            f"{speed / bare_speed:.0%}",
        )
    speed = measure_timm_speed(images[:batch_size], labels[:batch_size], options)
    print_row("timm loop on one batch", f"{speed:,.0f}", f"{speed / bare_speed:.0%}")


def measure_timm_speed(images, labels, options):
    """Return the images a second of an eager loop with bfloat16 and fused AdamW."""
    import timm
    import torch

    device = "cpu" if options.device == "cpu" else "cuda"
    torch.backends.cudnn.benchmark = True
    is_transformer = options.backbone not in CONVOLUTIONAL_BACKBONES
    size_argument = {"img_size": options.image_size} if is_transformer else {}
    model = timm.create_model(
        TIMM_NAMES[options.backbone], num_classes=CLASS_COUNT, **size_argument
    )
    model = model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    pixels = torch.from_numpy(images).to(device).permute(0, 3, 1, 2)
    targets = torch.from_numpy(labels).to(device)

    def train_epoch():
        for _ in range(options.steps):
            with torch.autocast(device, torch.bfloat16, enabled=device != "cpu"):
                loss = torch.nn.functional.cross_entropy(model(pixels / 255), targets)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        loss.item()  # Wait for the device.

    return (
        len(images) * options.steps / measure_median_seconds({"epoch": train_epoch}, 1, 0)["epoch"]
    )


PARTS = {
    "correctness": check_correctness,
    "augmentation": time_augmentation,
    "default-job": time_default_job,
    "fine-tuning": time_fine_tuning,
}


def run_part(part, environment, timeout_seconds):
    """Run one part in a new process, and return whether it succeeded."""
    print(f"\n## {part}", flush=True)
    start = time.perf_counter()
    command = [sys.executable, "-u", __file__, *sys.argv[1:], "--worker", part]
    try:
        exit_code = subprocess.run(command, env=environment, timeout=timeout_seconds).returncode
        outcome = f"FAILED with exit code {exit_code}" if exit_code else "finished"
    except subprocess.TimeoutExpired:
        outcome = "TIMED OUT"
    print(f"\n{part} {outcome} after {time.perf_counter() - start:.0f} s", flush=True)
    return outcome == "finished"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add_integer = partial(add, type=int, metavar="N")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="parts to run")
    add("--weights", type=Path, help="directory of backbones (default: random weights)")
    add("--device", choices=["gpu", "cpu"], default="gpu", help="cpu only tries out the script")
    add("--backbone", choices=TIMM_NAMES, default="dinov2-small", help="network to fine-tune")
    add_integer("--image-size", default=224, help="for augmentation and fine-tuning")
    add_integer("--batch-size", default=128, help="for augmentation and fine-tuning")
    add_integer("--steps", default=40, help="batches in an epoch of fine-tuning")
    add_integer("--image-count", default=2710, help="images of the default job")
    add_integer("--timeout", default=140, help="seconds after which a part is stopped")
    add("--worker", choices=PARTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        import_keras()
        PARTS[options.worker](options)
        return
    with tempfile.TemporaryDirectory() as directory:
        if options.weights is None and {"default-job", "fine-tuning"} & set(options.parts):
            write_random_weights(Path(directory))
        weights_directory = str(options.weights or directory)
        environment = os.environ | {"ENSEMBLEKIT_WEIGHTS": weights_directory, "HF_HUB_OFFLINE": "1"}
        outcomes = [run_part(part, environment, options.timeout) for part in options.parts]
    sys.exit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()
