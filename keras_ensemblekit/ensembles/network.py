"""`Network`: one trained Keras model, with all that an ensemble must know about it."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_ensemblekit.backend import Tensor
from keras_ensemblekit.data.duplicates.training_index import TrainingIndex
from keras_ensemblekit.ensembles.normalization import (
    BYTE_RANGE,
    InputConvention,
    InputNormalization,
)
from keras_ensemblekit.ensembles.ood.detector import OodDetector
from keras_ensemblekit.saving.metadata import ImageInput
from keras_ensemblekit.scoring.outputs import OutputType
from keras_ensemblekit.tasks import Task

# In a built image ensemble, the model that follows the resizing. Part of the file format.
CORE_MODEL_NAME = "blend"

type ImageShape = tuple[int | None, int | None, int]  # (height, width, channels)


@dataclass(frozen=True, kw_only=True, eq=False)
class Network:
    """A private copy of one trained model: a model file, or one fold of a run.

    Attributes:
        name: Its name in messages.
        model: The whole model, or the part that follows `backbone`.
        backbone: Its first part, which other networks may share.
        input_specs: Its symbolic inputs, in the structure that it takes.
        output_type: What its last layer outputs.
        task: The meaning of its outputs, in its own class order.
        image_inputs: How files were decoded for each input in training. Empty if unknown.
        normalization: The stated or detected normalization of its inputs.
        channel_order: The stated or detected channel order of its inputs.
        training_index: The images that it is known to be fitted to.
        has_groups: Whether those images had groups.
        group_digests: The digests of those groups, which only a run stores.
        is_ensemble: Whether `model` is the core of a built ensemble. It then takes one image at
            several sizes, and may output an embedding and an OOD score after its values.
        weight: Its fraction of its member's weight. The folds of a run share that weight.
        ood_detector: The statistics of its embeddings, if its run has them for this network.
        ood_threshold: The threshold of `ood_detector`, or of a built ensemble's OOD score.
    """

    name: str
    model: keras.Model
    backbone: keras.Model | None
    input_specs: Any
    output_type: OutputType
    task: Task
    image_inputs: tuple[ImageInput, ...]
    normalization: InputNormalization | None
    channel_order: str | None
    training_index: TrainingIndex
    has_groups: bool
    is_ensemble: bool
    group_digests: np.ndarray | None = None
    weight: float = 1.0
    ood_detector: OodDetector | None = None
    ood_threshold: float | None = None

    @property
    def convention(self) -> InputConvention:
        """How RGB pixels in 0..255 are converted for it."""
        return InputConvention(self.normalization or BYTE_RANGE, self.channel_order or "rgb")

    @property
    def image_shapes(self) -> list[ImageShape] | None:
        """The shape of each input as an image, or `None` if it cannot take an image."""
        specs = keras.tree.flatten(self.input_specs)
        shapes = [shape for shape in map(_get_image_shape, specs) if shape is not None]
        takes_one_image = len(specs) == 1 or self.is_ensemble
        return shapes if takes_one_image and len(shapes) == len(specs) else None

    @property
    def takes_color(self) -> bool:
        """Whether it takes images with three channels."""
        return any(channel_count == 3 for _, _, channel_count in self.image_shapes or [])

    @property
    def is_image_model(self) -> bool:
        """Whether its input is unambiguously an image.

        (28, 28) could also be a sequence, and (3, 8, 8) a stack of three grids.
        """
        if self.image_shapes is None:
            return False
        is_stated = self.normalization is not None or self.channel_order is not None
        shapes = [spec.shape for spec in keras.tree.flatten(self.input_specs)]
        return is_stated or any(len(shape) == 4 and shape[3] in (1, 3) for shape in shapes)


def _get_image_shape(spec: Tensor) -> ImageShape | None:
    match spec.shape[1:]:
        case (height, width):
            return height, width, 1
        case (height, width, 1 | 3 as channel_count) | (1 | 3 as channel_count, height, width):
            return height, width, channel_count
    return None
