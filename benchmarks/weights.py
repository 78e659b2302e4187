"""Measure fitting ensemble weights, and using them: weights.py speed|memory|predicting."""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from real_data import load_flowers
from scipy.optimize import minimize
from scipy.special import softmax
from timing import measure_median_seconds, print_header, print_row, run_command

import keras_ensemblekit as ek

CLASS_COUNT = 104


def simulate_members(member_count, sample_count):
    """Return labels, and the probabilities of unequal members whose errors are correlated."""
    rng = np.random.default_rng(0)
    y = rng.integers(CLASS_COUNT, size=sample_count)
    shared_noise = rng.standard_normal((sample_count, CLASS_COUNT), "float32")
    one_hot = np.eye(CLASS_COUNT, dtype="float32")[y]
    noise = (
        rng.standard_normal((sample_count, CLASS_COUNT), "float32") for _ in range(member_count)
    )
    margins = np.linspace(3.6, 4.2, member_count).tolist()
    logits = (margin * one_hot + shared_noise + own for margin, own in zip(margins, noise))
    return y, (softmax(2 * values, axis=1) for values in logits)


def get_likelihoods(y, probabilities):
    """Return each member's probability for each sample's true class, which log loss needs."""
    return probabilities[:, np.arange(len(y)), y].astype(float)


def compute_log_loss(likelihoods):
    return -np.log(likelihoods.clip(1e-15)).mean()


def solve_with_slsqp(y, probabilities):
    """The problem is convex, so one start is enough."""
    likelihoods = get_likelihoods(y, probabilities)
    return minimize(
        lambda weights: compute_log_loss(weights @ likelihoods),
        np.full(len(probabilities), 1 / len(probabilities)),
        jac=lambda weights: -likelihoods @ (1 / (weights @ likelihoods)) / len(y),
        method="SLSQP",
        bounds=[(0, 1)] * len(probabilities),
        constraints={"type": "eq", "fun": lambda weights: weights.sum() - 1},
    ).x


def select_greedily(y, probabilities):
    """Caruana's ensemble selection, with replacement."""
    likelihoods = get_likelihoods(y, probabilities)
    total, counts = np.zeros(len(y)), np.zeros(len(probabilities))
    for size in range(1, 26):
        best = np.argmin([compute_log_loss((total + member) / size) for member in likelihoods])
        total, counts[best] = total + likelihoods[best], counts[best] + 1
    return counts / 25


def measure_speed():
    y, probabilities = simulate_members(8, 20_000)
    probabilities = np.stack(list(probabilities))
    solvers = {"ours": ek.optimize_weights, "greedy": select_greedily, "SLSQP": solve_with_slsqp}
    times = measure_median_seconds(
        {name: lambda f=f: f(y, probabilities) for name, f in solvers.items()}
    )
    print_header("Solver", "Seconds", "÷ ours", "Log loss")
    for name, solve in solvers.items():
        loss = compute_log_loss(solve(y, probabilities) @ get_likelihoods(y, probabilities))
        print_row(name, f"{times[name]:.4f}", f"{times[name] / times['ours']:.1f}", f"{loss:.6f}")


def measure_memory():
    """Use real run directories, whose predictions are replaced by large ones."""
    import keras

    def model_fn():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(CLASS_COUNT, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    y, predictions = simulate_members(50, 100_000)
    with tempfile.TemporaryDirectory() as directory:
        template_run = ek.KFoldTrainer(model_fn, 2).fit(np.zeros((len(y), 1)), y, batch_size=4096)
        runs = [Path(directory, f"run{index}") for index in range(50)]
        for run, probabilities in zip(runs, predictions):
            shutil.copytree(template_run.directory, run)
            for fold in range(2):
                np.save(
                    run / f"fold_{fold}/predictions.npy", probabilities[template_run.folds == fold]
                )
        result = run_command("build", "--members", *runs, "--output", f"{directory}/e.keras")
    print_header("build, 50 runs × 100,000 samples × 104 classes", "Peak MB")
    print_row(f"{result.seconds:.0f} s", f"{result.megabytes:.0f}")


def measure_prediction():
    models = [ek.Classifier()(5, (64, 64, 3), 100) for _ in range(4)]
    built, x = ek.build_ensemble(models), load_flowers(64, "test")[0].astype("float32")
    times = measure_median_seconds(
        {
            "The built file, s": lambda: built.predict(x, verbose=0),
            "Its four members, s": lambda: [model.predict(x, verbose=0) for model in models],
        }
    )
    print_header(*times)
    print_row(*(f"{seconds:.2f}" for seconds in times.values()))


if __name__ == "__main__":
    measurements = {
        "speed": measure_speed,
        "memory": measure_memory,
        "predicting": measure_prediction,
    }
    measurements[sys.argv[1]]()
