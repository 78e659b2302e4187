"""The `WeightedEnsemble` model."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras import ops

from keras_ensemblekit import backend
from keras_ensemblekit.backend import Tensor
from keras_ensemblekit.ensembles import graph
from keras_ensemblekit.ensembles.detection.conventions import detect_without_labels
from keras_ensemblekit.ensembles.ensemble import Ensemble
from keras_ensemblekit.ensembles.loading import create_loaders
from keras_ensemblekit.errors import InputError, check_argument, check_choice, check_integer
from keras_ensemblekit.models import signature
from keras_ensemblekit.models.arrays import convert_to_inputs
from keras_ensemblekit.models.prediction import predict_samples, round_up_to_replica_multiple
from keras_ensemblekit.saving.metadata import ModelMetadata, select_largest_input
from keras_ensemblekit.saving.migrations import migrate_weighted_ensemble
from keras_ensemblekit.scoring.metrics.registry import MetricFunction
from keras_ensemblekit.scoring.outputs import OutputType, convert_to_targets, infer_model_task
from keras_ensemblekit.scoring.weights import check_weights, optimize_weights

_LOSSES = {
    OutputType.SOFTMAX: "sparse_categorical_crossentropy",
    OutputType.SIGMOID: "binary_crossentropy",
    OutputType.REGRESSION: "mse",
}
_FIT_KEYWORDS = {"epochs", "batch_size", "sample_weight", "callbacks", "verbose"}
_DEFAULT_EPOCHS = 5
_STEPS_TO_CONVERGE = 500
_MAX_BATCH_SIZE = 4096
_KERAS_BATCH_SIZE = 32
_LEARNING_RATE = 0.2
_ZERO_WEIGHT_LOGIT = -1e4


class _Mixer(keras.layers.Layer):
    """Computes the weighted mean over axis 1. A softmax keeps the weights on the simplex."""

    def __init__(self, member_count: int, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.logits = self.add_weight((member_count,), "zeros", name="logits")

    def call(self, stacked: Tensor) -> Tensor:
        shape = (-1,) + (1,) * (len(stacked.shape) - 2)
        # Not `ops.softmax`, which warns if there is one member.
        weights = ops.exp(self.logits - ops.logsumexp(self.logits))
        return ops.sum(stacked * ops.reshape(weights, shape), axis=1)


@keras.saving.register_keras_serializable("keras_ensemblekit")
class WeightedEnsemble(keras.Model):
    """A weighted average of trained models, in which only the weights are trainable.

    It holds frozen copies of its members, which always run in inference mode.
    For a file that loads without this package, use `build_ensemble`.

    Args:
        members: Models, model files, runs or `Member`s. A run is one member, whose folds share
            its weight. To weight the folds, pass `run.model_paths`.
        member_weights: Non-negative numbers, which are normalized to sum to 1. Default: equal.
            Pass validation scores for weights in proportion to them.
        class_names: The class names, in output order.
        rule: `"mean"`, or `"max"` for each class's highest probability.
        **kwargs: The arguments of `keras.Model`, such as `name`.

    Example:
        >>> def make_constant_model(*probabilities):
        ...     bias = keras.initializers.Constant(np.log(probabilities).tolist())
        ...     layer = keras.layers.Dense(2, "softmax", bias_initializer=bias)
        ...     return keras.Sequential([keras.Input((1,)), layer])
        >>> members = [make_constant_model(0.9, 0.1), make_constant_model(0.5, 0.5)]
        >>> WeightedEnsemble(members).optimize_weights(np.zeros((5, 1)), [0, 0, 0, 0, 1]).round(2)
        array([0.75, 0.25])
    """

    # The weights file of a saved model is keyed by the attribute names `members` and `mixer`.
    members: keras.Model  # It has an output for each member.

    def __init__(
        self,
        members: Any,
        member_weights: Sequence[float] | None = None,
        *,
        class_names: Sequence[str] | None = None,
        rule: str = "mean",
        **kwargs: Any,
    ) -> None:
        metadata = kwargs.pop("metadata", None)  # From a config, whose members are already joined.
        super().__init__(**{**kwargs, "dtype": "float32"})
        check_choice("rule", rule, ["mean", "max"])
        if metadata is None:
            members, metadata = _join_members(members, class_names)
        self.members = members
        self.members.trainable = False
        self.ensemble_metadata: ModelMetadata = metadata
        self.class_names = metadata.class_names and list(metadata.class_names)
        self.rule = rule
        self.mixer = _Mixer(len(self.members.outputs), name="mixer")
        self.mixer.built = self.built = True
        if member_weights is not None:
            check_argument(rule == "mean", "rule", '"mean" to use weights', rule)
            self.member_weights = member_weights

    @property
    def member_weights(self) -> np.ndarray:
        """The weight of each member. They are non-negative, and sum to 1."""
        logits = ops.convert_to_numpy(self.mixer.logits).astype(float)
        weights = np.exp(logits - logits.max())
        return weights / weights.sum()

    @member_weights.setter
    def member_weights(self, values: Any) -> None:
        values = check_weights("member_weights", values, self.mixer.logits.shape[0])
        logits = np.full(len(values), _ZERO_WEIGHT_LOGIT)
        np.log(values / values.max(), out=logits, where=values > 0)
        self.mixer.logits.assign(logits.astype("float32"))

    @keras.Model.trainable.setter
    def trainable(self, value: bool) -> None:
        keras.Model.trainable.fset(self, value)
        self.members.trainable = False

    @property
    def _output_type(self) -> OutputType:
        assert self.ensemble_metadata.output_type is not None
        return self.ensemble_metadata.output_type

    def call(self, inputs: Any) -> Tensor:
        with backend.preserve_training_flag(self):
            tensors = keras.tree.flatten(self.members(inputs, training=False))
        if self.rule == "max":
            return graph.build_maximum(tensors, self._output_type)
        return self.mixer(ops.stack(tensors, axis=1))

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return self.members.outputs[0].shape

    def optimize_weights(
        self,
        x: Any,
        y: Any = None,
        metric: str | MetricFunction = "log_loss",
        sample_weight: Any = None,
    ) -> np.ndarray:
        """Predict once, then set the weights that score best.

        Args:
            x: Samples that no member trained on, or a dataset of (inputs, targets).
            y: Their targets, unless `x` is a dataset.
            metric: As for `ek.optimize_weights`. For regression the default is `"mse"`.
            sample_weight: One non-negative number for each sample.

        Returns:
            The new `member_weights`.
        """
        stacked, y = self._predict_labeled(x, y)
        if metric == "log_loss" and self._output_type is OutputType.REGRESSION:
            metric = "mse"
        self.member_weights = optimize_weights(
            y, stacked.swapaxes(0, 1), metric=metric, sample_weight=sample_weight
        )
        return self.member_weights

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Learn the weights by gradient descent.

        After `compile`, this is Keras's `fit`. Without it, the members predict once, and the
        weights minimize the log loss, or for regression the squared error.

        Args:
            x: Samples that no member trained on, or a dataset of (inputs, targets).
            y: Their targets, unless `x` is a dataset.
            *args: The arguments of Keras's `fit`, after `compile` only.
            **kwargs: Without `compile`: `epochs`, `batch_size`, `sample_weight`, `callbacks` and
                `verbose`, as in Keras. Without `epochs`, it takes enough steps to converge.

        Returns:
            Keras's `History`.
        """
        if self.compiled:
            return super().fit(x, y, *args, **kwargs)
        if args or set(kwargs) - _FIT_KEYWORDS:
            raise InputError(
                f"Without `compile`, `fit` takes only the keywords {sorted(_FIT_KEYWORDS)}. "
                f"Received: {len(args)} further positional arguments and {sorted(kwargs)}"
            )
        stacked, y = self._predict_labeled(x, y)
        sample_weight = np.ones(len(y))
        if kwargs.get("sample_weight") is not None:
            sample_weight = check_weights("sample_weight", kwargs["sample_weight"], len(y))
        length = _resolve_fit_length(len(y), kwargs.get("epochs"), kwargs.get("batch_size"))
        inputs = keras.Input(stacked.shape[1:], dtype="float32")
        mixing_model = keras.Model(inputs, self.mixer(inputs))
        step_count = length.epochs * length.steps_per_epoch
        schedule = keras.optimizers.schedules.CosineDecay(_LEARNING_RATE, step_count)
        optimizer = keras.optimizers.Adam(schedule, beta_2=0.99, epsilon=1e-12)
        mixing_model.compile(optimizer, _LOSSES[self._output_type])
        self.member_weights = np.ones(stacked.shape[1])
        targets = self._encode_targets(y, unit_count=stacked.shape[-1])
        return mixing_model.fit(
            _generate_batches(
                [stacked, targets, sample_weight.astype("float32")], length.batch_size
            ),
            epochs=length.epochs,
            steps_per_epoch=length.steps_per_epoch,
            shuffle=False,
            callbacks=kwargs.get("callbacks"),
            verbose=kwargs.get("verbose", "auto"),
        )

    def to_functional_model(self) -> keras.Model:
        """Fix the current weights in built-in layers.

        Returns:
            A model that shares the members, and predicts as this one does.
        """
        inputs = signature.get_input_specs(self.members)
        tensors = keras.tree.flatten(self.members(inputs))
        if self.rule == "max":
            return keras.Model(inputs, graph.build_maximum(tensors, self._output_type))
        return keras.Model(inputs, graph.build_weighted_sum(tensors, self.member_weights.tolist()))

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            "members": keras.saving.serialize_keras_object(self.members),
            "metadata": self.ensemble_metadata.get_config(),
            "rule": self.rule,
            "member_weights": self.member_weights.tolist() if self.rule == "mean" else None,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        members = keras.saving.deserialize_keras_object(config["members"])
        config = migrate_weighted_ensemble(config, unit_count=members.outputs[0].shape[-1])
        metadata_config = keras.saving.deserialize_keras_object(config["metadata"])
        metadata = ModelMetadata.from_config(metadata_config)
        return cls(**{**config, "members": members, "metadata": metadata})

    def _encode_targets(self, y: np.ndarray, unit_count: int) -> np.ndarray:
        if self._output_type is not OutputType.SOFTMAX and y[0].size == unit_count:
            return y.reshape(len(y), unit_count).astype("float32")
        return convert_to_targets(y, infer_model_task(self._output_type, unit_count, None))

    def _predict_labeled(self, x: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return `_predict_members` and the targets. A dataset may shuffle, so it is read once."""
        check_argument(self.rule == "mean", "rule", '"mean" to fit weights', self.rule)
        if y is not None:
            return self._predict_members(x), np.asarray(y)
        check_argument(not isinstance(x, np.ndarray | dict), "y", "the targets of `x`", y)
        batches = list(itertools.islice(x, len(x)))
        stacked = np.concatenate([self._predict_members(batch[0]) for batch in batches])
        return stacked, np.concatenate([batch[1] for batch in batches])

    def _predict_members(self, x: Any) -> np.ndarray:
        """Return the members' outputs, with shape (samples, members, units)."""
        outputs = predict_samples(self.members, convert_to_inputs(x))
        return np.stack(keras.tree.flatten(outputs), axis=1)


def _join_members(
    members: Any, class_names: Sequence[str] | None
) -> tuple[keras.Model, ModelMetadata]:
    """Build one model with an output for each member, and the metadata of their combination."""
    loaded_members = [loader.load() for loader in create_loaders(members)]
    ensemble = Ensemble.from_members(loaded_members, class_names)
    if any(network.image_inputs for network in ensemble.networks):
        # One member takes 0..255 from files, so the others need their own normalization.
        ensemble = detect_without_labels(ensemble)
    member_graph = ensemble.build_graph()
    # The model has one input, which it resizes for each member.
    largest = select_largest_input(member_graph.inputs.image_inputs)
    metadata = ModelMetadata(
        output_type=member_graph.output_type,
        task=ensemble.task,
        image_inputs=(largest,) if largest else (),
        training_index=ensemble.training_index,
        has_groups=ensemble.has_groups,
    )
    return member_graph.build_model(member_graph.member_values), metadata


class _FitLength(NamedTuple):
    epochs: int
    steps_per_epoch: int
    batch_size: int


def _resolve_fit_length(
    sample_count: int, epochs: int | None, batch_size: int | None
) -> _FitLength:
    if epochs is None and batch_size is None:
        steps_per_epoch = _STEPS_TO_CONVERGE // _DEFAULT_EPOCHS
        return _FitLength(_DEFAULT_EPOCHS, steps_per_epoch, min(sample_count, _MAX_BATCH_SIZE))
    batch_size = min(sample_count, check_integer("batch_size", batch_size or _KERAS_BATCH_SIZE))
    steps_per_epoch = math.ceil(sample_count / batch_size)
    if epochs is None:
        epochs = math.ceil(_STEPS_TO_CONVERGE / steps_per_epoch)
    return _FitLength(check_integer("epochs", epochs), steps_per_epoch, batch_size)


def _generate_batches(
    arrays: Sequence[np.ndarray], batch_size: int
) -> Iterator[tuple[np.ndarray, ...]]:
    """Cycle through one fixed permutation of the samples, in full batches."""
    order = np.random.default_rng(0).permutation(len(arrays[0]))
    batch_size = round_up_to_replica_multiple(batch_size)
    for start in itertools.count(step=batch_size):
        indices = order.take(range(start, start + batch_size), mode="wrap")
        yield tuple(array[indices] for array in arrays)
