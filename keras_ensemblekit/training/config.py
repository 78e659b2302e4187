"""`ModelConfig`: one model and its training options. It is validated without importing Keras."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_ensemblekit.errors import InputError, check_integer, check_number
from keras_ensemblekit.models.defaults import CNN, MAX_DROPOUT
from keras_ensemblekit.training.estimators.base import Callbacks, ModelFn
from keras_ensemblekit.training.image_statistics import ImageStatistics
from keras_ensemblekit.training.selection_context import SelectionContext
from keras_ensemblekit.utils.references import is_file_reference

if TYPE_CHECKING:
    import keras

NO_AUGMENTATION = "none"
CLASSIFIER_OPTIONS = ("learning_rate", "batch_norm", "dropout", "l2", "pretrained")
# The options that `train` applies to every model of a run.
MODEL_OPTIONS = ("image_size", "epochs", "batch_size", "augmentation", *CLASSIFIER_OPTIONS)
FROZEN_AUGMENTATION_MESSAGE = (
    "A frozen backbone embeds each image once, so it takes no `augmentation`."
)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """One model, and how each of its folds is trained.

    An option comes from the user's overrides, else from a preset, else from the model's defaults.
    It is `None` until one of these has set it. `train` and `KFoldTrainer.fit` document the options
    that they share with this class.

    Attributes:
        name: The model's name in the run and in the leaderboard.
        model: `"cnn"`, a name that `load_backbone` takes, or a `model_fn`, which may still be a
            `file.py:function` reference. After resolution it is always a `model_fn`.
        freeze: Whether the pretrained network is frozen, and only a linear probe is fitted.
        backbone: The frozen network. Resolution builds it if `freeze` is set.
        size_rule: Chooses the image size from the data, unless `image_size` is set. The images
            then also keep an extreme aspect ratio.
        trivial_augment: Whether TrivialAugment is added to the default augmentation.
        flip_at_test_time: Whether the model averages over an image and its horizontal flip.
            Resolution disables it unless the labels are invariant to that flip.
        screening: Whether the model is kept only if it improves the models before it.
        condition: Returns the reason to skip the model, or `None` to train it.
        overrides: The options that the user gave `train`.
    """

    name: str
    model: str | ModelFn
    freeze: bool = False
    backbone: "keras.Model | None" = None
    image_size: int | tuple[int, int] | None = None
    size_rule: Callable[[ImageStatistics], int] | None = None
    epochs: int | None = None
    batch_size: int | None = None
    augmentation: Any = None
    callbacks: Callbacks = ()
    learning_rate: float | None = None
    batch_norm: bool | None = None
    dropout: float | None = None
    l2: float | None = None
    pretrained: bool | None = None
    trivial_augment: bool = False
    flip_at_test_time: bool = False
    n_jobs: int | None = None
    screening: bool = False
    condition: Callable[[SelectionContext], str | None] | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name))
        if not isinstance(self.image_size, tuple | None):
            check_integer("image_size", self.image_size)
        check_number("learning_rate", self.learning_rate or 0)
        check_number("dropout", self.dropout or 0, 0, MAX_DROPOUT)
        check_number("l2", self.l2 or 0)
        if self.backbone is not None and self.augmentation is not None:
            raise InputError(FROZEN_AUGMENTATION_MESSAGE)

    @property
    def model_fn(self) -> ModelFn:
        """The function that builds the model. Only a resolved config has one."""
        assert not isinstance(self.model, str)
        return self.model

    @property
    def is_user_defined(self) -> bool:
        return callable(self.model) or is_file_reference(self.model)

    @property
    def is_pretrained(self) -> bool:
        return not self.is_user_defined and self.model != CNN

    @property
    def is_optional(self) -> bool:
        """Whether the selection may exclude the model even without a time limit."""
        return self.screening or self.condition is not None

    def get_requested_options(self) -> dict[str, Any]:
        """Return the options that are set, as plain data, by which two requests are compared."""
        names = ("model", "freeze", *MODEL_OPTIONS, "trivial_augment", "flip_at_test_time")
        return to_plain_options({name: getattr(self, name) for name in names}) | (
            {"model": "custom" if self.is_user_defined else get_model_name(self.model)}
        )


def to_plain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `options` that are not `None`, with `"custom"` for an object or a file's path."""
    return {
        name: value
        if isinstance(value, str | int | float) and not is_file_reference(value)
        else "custom"
        for name, value in options.items()
        if value is not None
    }


def get_model_name(model: str | ModelFn) -> str:
    """Return the default name of a model, which does not contain a directory's full path."""
    if isinstance(model, str):
        return Path(model).resolve().name if Path(model).is_dir() else model
    name = getattr(model, "name", None) or getattr(model, "__name__", "")
    return name if isinstance(name, str) and name and name != "<lambda>" else "model"
