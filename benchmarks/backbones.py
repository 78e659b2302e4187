"""The embedding pass against `transformers`, and linear probes against scikit-learn.

python backbones.py speed    # On the backend that KERAS_BACKEND names.
python backbones.py heads
python backbones.py sizes
"""

import sys
import timeit
from functools import partial

import numpy as np
from real_data import load_flowers
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import print_header, print_row, time_call

import keras_ensemblekit as ek
from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.models import embeddings
from keras_ensemblekit.tasks import Multiclass

BACKBONE = "dinov2-small"
IMAGE_SIZE = 140
IMAGE_COUNT = 640
REFERENCE_IMAGE_COUNT = 64
REFERENCE_BATCH_SIZES = (4, 16)


def compute_embeddings(images):
    backbone = embeddings.build_frozen_backbone(BACKBONE, images.shape[1:3])
    return embeddings.compute_embeddings(backbone, images)


def count_flops_per_image(config):
    """Count the floating-point operations of the matrix products."""
    width, patch_count = config.hidden_size, (IMAGE_SIZE // config.patch_size) ** 2
    token_count = patch_count + 1
    block = token_count * ((4 + 2 * config.mlp_ratio) * width**2 + 2 * token_count * width)
    return 2 * (patch_count * 3 * config.patch_size**2 * width + config.num_hidden_layers * block)


def measure_peak_flops():
    """Return the best float32 rate of NumPy's BLAS on a large product, on all cores."""
    matrix = np.ones((3072, 3072), "float32")
    return 2 * len(matrix) ** 3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=4))


def compare_speed():
    """Compare at each precision that the CPU supports. Only our time includes tracing."""
    import torch
    from transformers import Dinov2Model

    images = load_flowers(IMAGE_SIZE, limit=IMAGE_COUNT)[0]
    backbone = embeddings.build_frozen_backbone(BACKBONE, (IMAGE_SIZE, IMAGE_SIZE))
    model = Dinov2Model.from_pretrained(f"facebook/{BACKBONE}")
    pixels = (images[:REFERENCE_IMAGE_COUNT] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    pixels = torch.tensor(pixels, dtype=torch.float32).permute(0, 3, 1, 2).contiguous()

    @torch.inference_mode()
    def run_reference(dtype, batch_size):
        batches = pixels.to(dtype).split(batch_size)
        return torch.cat([model(batch).pooler_output for batch in batches]).float()

    expected = run_reference(torch.float32, max(REFERENCE_BATCH_SIZES))
    peak_rate = measure_peak_flops() / count_flops_per_image(model.config)
    print_header("Pass", "Images per second", "Of the float32 peak", "Class token's lowest cosine")

    def print_result(title, rate, outputs):
        class_tokens = torch.as_tensor(outputs[: len(expected), : expected.shape[1]])
        cosine = torch.cosine_similarity(class_tokens, expected).min()
        print_row(title, f"{rate:.1f}", f"{rate / peak_rate:.0%}", f"{cosine:.4f}")

    dtypes = [torch.float32, torch.bfloat16] if embeddings._has_cpu_bfloat16() else [torch.float32]
    for dtype in dtypes:
        model.to(dtype)
        for batch_size in REFERENCE_BATCH_SIZES:
            seconds, outputs = time_call(partial(run_reference, dtype, batch_size))
            print_result(
                f"transformers, {dtype}, batch {batch_size}", len(pixels) / seconds, outputs
            )
        embeddings._has_cpu_bfloat16 = lambda dtype=dtype: dtype == torch.bfloat16
        seconds, outputs = time_call(partial(embeddings.compute_embeddings, backbone, images))
        print_result(f"ensemblekit, {dtype}", len(images) / seconds, outputs)


def fit_linear_probe(x, y):
    task, classifier = Multiclass.from_class_count(y.max() + 1), ek.Classifier()
    model = classifier(y.max() + 1, x.shape[1:], 1, task)
    classifier.adapt(
        model, Examples(inputs=LazyArray(x), targets=y, ids=np.arange(len(y)), task=task)
    )
    return model.predict_on_batch


def fit_scikit_learn(x, y):
    search = LogisticRegressionCV(
        Cs=np.logspace(-3, 1, 5), cv=3, scoring="neg_log_loss", max_iter=200
    )
    return make_pipeline(StandardScaler(), search).fit(x, y).predict_proba


def compare_heads():
    """Fit both to the same subsets of the training split, and score them on its other photos."""
    images, y = load_flowers(IMAGE_SIZE)
    x = compute_embeddings(images)
    rng = np.random.default_rng(0)
    indices_by_class = [np.flatnonzero(y == label) for label in np.unique(y)]
    print_header("Photos per class", "Head", "Accuracy", "Log loss", "Seconds")
    for count_per_class, repetition_count in [(8, 8), (64, 3), (400, 1)]:
        subsets = [
            np.concatenate(
                [rng.permutation(indices)[:count_per_class] for indices in indices_by_class]
            )
            for _ in range(repetition_count)
        ]
        for name, fit in [("ensemblekit", fit_linear_probe), ("scikit-learn", fit_scikit_learn)]:
            results = []
            for indices in subsets:
                seconds, predict = time_call(partial(fit, x[indices], y[indices]))
                probabilities, targets = predict(np.delete(x, indices, 0)), np.delete(y, indices)
                accuracy = (probabilities.argmax(axis=1) == targets).mean()
                results.append([accuracy, log_loss(targets, probabilities), seconds])
            print_row(count_per_class, name, *(f"{mean:.3f}" for mean in np.mean(results, axis=0)))


def compare_sizes():
    print_header("Image size", "Out-of-fold accuracy", "Log loss")
    for image_size in (112, 126, 140, 154, 224):
        images, y = load_flowers(image_size)
        run = ek.KFoldTrainer(ek.Classifier(), 5).fit(compute_embeddings(images), y, verbose=0)
        accuracy = (run.oof_predictions.argmax(axis=1) == y).mean()
        print_row(image_size, f"{accuracy:.3f}", f"{log_loss(y, run.oof_predictions):.3f}")


if __name__ == "__main__":
    {"speed": compare_speed, "heads": compare_heads, "sizes": compare_sizes}[sys.argv[1]]()
