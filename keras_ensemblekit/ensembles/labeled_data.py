"""Load labeled data for an ensemble, and use the labels to complete what its members omit."""

from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_ensemblekit.data.examples import Examples, Inputs
from keras_ensemblekit.data.image_set import ImageSet
from keras_ensemblekit.data.loading import is_image_source, to_image_set
from keras_ensemblekit.ensembles.classes import assign_class_names
from keras_ensemblekit.ensembles.detection.conventions import detect_from_labels
from keras_ensemblekit.ensembles.ensemble import Ensemble, decode_for_inputs
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.models.arrays import convert_pair_to_examples
from keras_ensemblekit.tasks import Multiclass, Task


class LabeledData(NamedTuple):
    """Labeled samples, encoded for `ensemble`.

    Attributes:
        ensemble: The ensemble, with the class names and input conventions that the data shows.
        examples: The samples.
        images: The same samples as image files, or `None` for arrays.
    """

    ensemble: Ensemble
    examples: Examples
    images: ImageSet | None

    @property
    def inputs(self) -> ImageSet | Inputs:
        """The samples in the form that the ensemble predicts on."""
        return self.examples.inputs if self.images is None else self.images


def load_labeled_data(ensemble: Ensemble, data: Any) -> LabeledData:
    """Load `data`, which is images, a pair `(x, y)` or a dataset, for scoring `ensemble`."""
    task, name = ensemble.task, ensemble.members[0].name
    if not is_image_source(data):
        task = task if task.is_named else _name_classes_from_arrays(task, data, name)
        examples = convert_pair_to_examples("data", data, task)
        return LabeledData(replace(ensemble, task=task), examples, None)
    images = to_image_set(data)
    images = images.test_split or images
    task = task if task.is_named else _name_classes_from_images(task, images, name)
    images.encode_targets(task)  # Rejects unknown classes before any image is decoded.
    image_inputs = ensemble.get_image_inputs()
    decode_for_inputs(images, image_inputs)
    ensemble = detect_from_labels(replace(ensemble, task=task), images)
    size, preparation = image_inputs[0]
    return LabeledData(ensemble, images.to_examples(size, task, preparation), images)


def _name_classes_from_images(task: Task, images: ImageSet, model_name: str) -> Task:
    """Give an unnamed task the data's classes, in the order in which Keras's loaders index them."""
    if not isinstance(task, Multiclass):
        has_same_outputs = images.task.output_count == task.output_count and (
            images.task.get_head_config().activation == task.get_head_config().activation
        )
        return images.task if has_same_outputs else task
    if len(images.class_names) == len(task.class_names):
        return assign_class_names(task, images.class_names, model_name)
    if not set(images.class_names) <= set(task.class_names):
        raise InputError(
            f"{model_name} has {len(task.class_names)} classes and does not name them, but the "
            f"data has {len(images.class_names)}. State its `class_names`: one for each class "
            "in output order, with any placeholder for an unused output."
        )
    return task


def _name_classes_from_arrays(task: Task, data: Any, model_name: str) -> Task:
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    class_names = getattr(data, "class_names", None)
    if is_pair and not keras.ops.is_tensor(data[1]) and np.asarray(data[1]).dtype.kind in "OSU":
        class_names = np.unique(data[1]).tolist()
    return task if class_names is None else assign_class_names(task, class_names, model_name)
