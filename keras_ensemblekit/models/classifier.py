"""`Classifier`: the built-in models that `train --model` names."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import keras

from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.errors import check_number
from keras_ensemblekit.models import cnn, fine_tuning
from keras_ensemblekit.models.defaults import CNN, MAX_DROPOUT, TrainingDefaults
from keras_ensemblekit.models.heads.model import adapt_head, build_head
from keras_ensemblekit.models.output_layers import adapt_target_scale
from keras_ensemblekit.tasks import Multiclass, Task

_LINEAR_PROBE_NAME = "ensemblekit_linear_probe"
_CNN_NAME = "ensemblekit_cnn"
_PRETRAINED_NAME = "ensemblekit_fine_tuned"
_RANDOMLY_INITIALIZED_NAME = "ensemblekit_from_scratch"

_ADAPT_FUNCTIONS: dict[str, Callable[[keras.Model, Examples], None]] = {
    _LINEAR_PROBE_NAME: adapt_head,
    _CNN_NAME: cnn.adapt_cnn,
    _PRETRAINED_NAME: fine_tuning.adapt_pretrained_model,
    _RANDOMLY_INITIALIZED_NAME: adapt_target_scale,
}


@dataclass(frozen=True)
class Classifier:
    """A `model_fn` for `KFoldTrainer` that supports every task, for pixels in 0..255.

    For embeddings instead of images, as under `fit(backbone=...)`, it builds a linear probe. That
    is fitted in closed form, so none of the arguments affects it.

    Args:
        name: `"cnn"` for a small network trained from scratch, or a name that `load_backbone`
            accepts, which is fine-tuned.
        learning_rate: The peak learning rate. Defaults to 6e-3 for `"cnn"`, 1e-4 for fine-tuning
            and 1e-3 for a backbone with random weights, times the square root of the device count.
        batch_norm: Whether `"cnn"` has BatchNorm layers.
        dropout: The dropout rate before the last layer.
        l2: The L2 penalty on the last layer's kernel.
        pretrained: `False` initializes a backbone with random weights.

    Example:
        >>> model = Classifier()(num_classes=5, input_shape=(32, 32, 3), total_steps=200)
        >>> model.output_shape
        (None, 5)
    """

    name: str = CNN
    _: KW_ONLY
    learning_rate: float | None = None
    batch_norm: bool = True
    dropout: float = 0.2
    l2: float = 0.0
    pretrained: bool = True

    def __post_init__(self) -> None:
        check_number("dropout", self.dropout, 0, MAX_DROPOUT)
        check_number("l2", self.l2)
        if self.learning_rate is not None:
            check_number("learning_rate", self.learning_rate)

    def __call__(
        self,
        num_classes: int,
        input_shape: tuple[int, ...],
        total_steps: int,
        task: Task | None = None,
    ) -> keras.Model:
        """Build and compile a new model.

        Args:
            num_classes: The number of classes. Only used without a `task`.
            input_shape: `(height, width, channels)`, or `(feature_count,)` for a linear probe.
            total_steps: The number of training steps over all epochs.
            task: What the model predicts. Defaults to one of `num_classes` classes.

        Returns:
            The compiled model, which consists of built-in Keras layers.
        """
        task = task or Multiclass.from_class_count(num_classes)
        if len(input_shape) == 1:
            model = build_head(input_shape[0], task)
            model.name = _LINEAR_PROBE_NAME
        elif self.name == CNN:
            model = cnn.build_cnn(
                input_shape,
                task,
                total_steps,
                learning_rate=self.learning_rate,
                batch_norm=self.batch_norm,
                dropout=self.dropout,
                l2=self.l2,
            )
            model.name = _CNN_NAME
        else:
            model = fine_tuning.build_backbone_classifier(
                self.name,
                input_shape,
                task,
                total_steps,
                learning_rate=self.learning_rate,
                dropout=self.dropout,
                l2=self.l2,
                pretrained=self.pretrained,
            )
            model.name = _PRETRAINED_NAME if self.pretrained else _RANDOMLY_INITIALIZED_NAME
        return model

    def adapt(self, model: keras.Model, examples: Examples) -> None:
        """Set the weights that are computed from the data. `KFoldTrainer` does this in each fold.

        Args:
            model: A new model from this classifier. Only its variables change.
            examples: The samples that it will be trained on.
        """
        adapt_model(model, examples)

    def get_training_defaults(self, sample_count: int) -> TrainingDefaults:
        """Return the default image size, epochs, batch size and augmentation of this model.

        Args:
            sample_count: The number of training samples in a fold.

        Returns:
            The settings that `ensemblekit train` uses where no option overrides them.
        """
        if self.name == CNN:
            return cnn.get_training_defaults(sample_count)
        return fine_tuning.get_training_defaults(
            self.name, sample_count, pretrained=self.pretrained
        )


def adapt_model(model: keras.Model, examples: Examples) -> None:
    """Adapt a model that `Classifier` built to `examples`, and leave any other model unchanged.

    The model's name identifies its type, so a user's `model_fn` may wrap a `Classifier`.
    """
    if adapt := _ADAPT_FUNCTIONS.get(model.name):
        adapt(model, examples)
