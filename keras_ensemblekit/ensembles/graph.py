"""Build the graph that runs all members to comparable float32 outputs, from built-in layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
from keras import layers, ops

from keras_ensemblekit.backend import Tensor
from keras_ensemblekit.ensembles.classes import find_column_order
from keras_ensemblekit.ensembles.embeddings import add_embedding_output
from keras_ensemblekit.ensembles.inputs import SharedInputs, build_shared_inputs
from keras_ensemblekit.ensembles.network import CORE_MODEL_NAME, Network
from keras_ensemblekit.ensembles.ood.graph import build_ood_score
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.export.resizing import resize_images
from keras_ensemblekit.models import signature
from keras_ensemblekit.saving.metadata import ImageInput, ModelMetadata, select_largest_input
from keras_ensemblekit.saving.model_file import convert_to_float32
from keras_ensemblekit.scoring.outputs import OutputType
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal, Task

_ACTIVATIONS = {OutputType.LOGITS: "softmax", OutputType.SIGMOID_LOGITS: "sigmoid"}


class NetworkOutputs(NamedTuple):
    """The outputs of one network. A built ensemble's core has them in this order."""

    values: Tensor
    embedding: Tensor | None = None
    ood_score: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class MemberGraph:
    """The symbolic inputs and outputs of all members, before they are combined.

    Attributes:
        inputs: The inputs that they share.
        member_values: One tensor for each member, in the class order of the ensemble.
        output_type: What those tensors hold.
        embedding: The embedding of one network, if it was requested and a network has one.
        ood_score: The out-of-distribution score of that embedding, if the network has one.
    """

    inputs: SharedInputs
    member_values: list[Tensor]
    output_type: OutputType
    embedding: Tensor | None
    ood_score: Tensor | None

    def build_core_model(self, outputs: Any) -> keras.Model:
        """Build the model from inputs at the members' own sizes to `outputs`."""
        inputs = self.inputs.tensors
        is_single = isinstance(inputs, list) and len(inputs) == 1
        return keras.Model(inputs[0] if is_single else inputs, outputs, name=CORE_MODEL_NAME)

    def build_model(self, outputs: Any, core_outputs: Sequence[Tensor] = ()) -> keras.Model:
        """Build the model to `outputs` that takes images of any size, or the members' arrays.

        Args:
            outputs: A tensor or a list of tensors.
            core_outputs: Further tensors that only the nested core outputs, after the single
                tensor `outputs`. That keeps their layers in a saved file.
        """
        if not self.inputs.image_inputs:
            model = self.build_core_model(outputs)
            model.name = "ensemble"
            return model
        core = self.build_core_model([outputs, *core_outputs] if core_outputs else outputs)
        images = keras.Input((None, None, core.inputs[0].shape[-1]), name="images", dtype="float32")
        results = _call_on_resized_images(core, images, self.inputs.image_inputs)
        return keras.Model(images, results[0] if core_outputs else results, name="ensemble")


def build_member_graph(
    members: Sequence[Sequence[Network]],
    task: Task,
    *,
    tta: str | None = None,
    rgb_input: bool = False,
    embedding_networks: Sequence[Network] = (),
) -> MemberGraph:
    """Call every network on shared inputs, and convert its outputs to the values of `task`.

    Args:
        members: The networks of each member.
        task: The ensemble's task.
        tta: The flips over which each network is averaged.
        rgb_input: Whether the input is an RGB image even if no network requires that.
        embedding_networks: The first of these that has an embedding provides the graph's.
    """
    networks = [network for member in members for network in member]
    inputs = build_shared_inputs(networks, tta, rgb_input)
    embedding_network, embedding_model = _find_embedding_model(embedding_networks)
    backbones = _SharedBackbones()
    outputs = {}
    for index, (network, views) in enumerate(zip(networks, inputs.views)):
        if network.backbone is not None:
            views = backbones.call(network.backbone, views)
        model = (
            embedding_model if embedding_model and network is embedding_network else network.model
        )
        model.name = f"member_{index}"
        outputs[network] = _call_network(network, model, views)

    # If every member has one unit for two classes, so does the ensemble.
    has_one_unit = isinstance(task, Multiclass) and all(
        output.values.shape[-1] == 1 for output in outputs.values()
    )
    member_values = []
    for member in members:
        values = [
            _convert_to_task(outputs[network].values, network, task, has_one_unit)
            for network in member
        ]
        member_values.append(build_weighted_sum(values, [network.weight for network in member]))
    if has_one_unit or isinstance(task, Multilabel):
        output_type = OutputType.SIGMOID
    else:
        output_type = OutputType.SOFTMAX if isinstance(task, Multiclass) else OutputType.REGRESSION
    _, embedding, ood_score = outputs[embedding_network] if embedding_network else (None,) * 3
    return MemberGraph(
        inputs=inputs,
        member_values=member_values,
        output_type=output_type,
        embedding=embedding,
        ood_score=ood_score,
    )


def build_export_model(model: keras.Model, metadata: ModelMetadata) -> keras.Model:
    """Adapt a built ensemble for export: in float32, with one input of a fixed size.

    Returns:
        A model whose input has the largest size that a member takes. It outputs a list: the
        task's values, and the OOD score if the ensemble has one.
    """
    if len(model.inputs) > 1:
        raise InputError("Only an ensemble with one input can be exported. Write a .keras file.")
    model = convert_to_float32(model)
    [spec] = model.inputs
    if image_input := select_largest_input(metadata.image_inputs):
        inputs = keras.Input((*image_input.size, spec.shape[-1]), dtype="float32", name="images")
        core = model.get_layer(CORE_MODEL_NAME)
        outputs = _call_on_resized_images(core, inputs, metadata.image_inputs)
    else:
        inputs = keras.Input(spec.shape[1:], dtype=spec.dtype, name="inputs")
        outputs = model(keras.tree.pack_sequence_as(model.input, [inputs]))
    values, _, ood_score = NetworkOutputs(*keras.tree.flatten(outputs))
    if isinstance(metadata.task, Multiclass) and values.shape[-1] == 1:
        values = _expand_to_two_classes(values)
    return keras.Model(inputs, [values] if ood_score is None else [values, ood_score])


def build_weighted_sum(tensors: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Sum `tensors` with fixed `weights`, which sum to 1."""
    if len(tensors) == 1:
        return tensors[0]
    terms = [
        layers.Rescaling(float(weight), dtype="float32")(x) for x, weight in zip(tensors, weights)
    ]
    return layers.Add(dtype="float32")(terms)


def build_maximum(tensors: Sequence[Tensor], output_type: OutputType) -> Tensor:
    """Take the elementwise maximum of `tensors`, renormalized if they are a softmax's."""
    maximum = layers.Maximum(dtype="float32")(list(tensors)) if len(tensors) > 1 else tensors[0]
    return _normalize_to_unit_sum(maximum) if output_type is OutputType.SOFTMAX else maximum


class _SharedBackbones:
    """Stores and runs identical backbones once, however many heads they have."""

    def __init__(self) -> None:
        self._backbones: list[keras.Model] = []
        self._outputs: dict[tuple[int, int], Tensor] = {}

    def call(self, backbone: keras.Model, views: list[Any]) -> list[Tensor]:
        for known in self._backbones:
            if signature.are_models_identical(known, backbone):
                backbone = known
                break
        else:
            backbone.name = f"backbone_{len(self._backbones)}"
            self._backbones.append(backbone)
        for x in views:
            if (id(backbone), id(x)) not in self._outputs:
                self._outputs[id(backbone), id(x)] = backbone(x)
        return [self._outputs[id(backbone), id(x)] for x in views]


def _find_embedding_model(
    networks: Sequence[Network],
) -> tuple[Network, keras.Model] | tuple[None, None]:
    for network in networks:
        if model := add_embedding_output(network):
            return network, model
    return None, None


def _call_network(network: Network, model: keras.Model, views: list[Any]) -> NetworkOutputs:
    """Average the activated outputs over `views`. The embedding is that of the unflipped view."""
    results = [NetworkOutputs(*keras.tree.flatten(model(x))) for x in views]
    activated = [_apply_activation(result.values, network.output_type) for result in results]
    values = layers.Average(dtype="float32")(activated) if len(views) > 1 else activated[0]
    _, embedding, ood_score = results[0]
    if embedding is not None:
        embedding = _cast_to_float32(embedding)
        if network.ood_detector is not None:
            ood_score = build_ood_score(embedding, network.ood_detector)
    return NetworkOutputs(values, embedding, ood_score)


def _call_on_resized_images(
    core: keras.Model, images: Tensor, image_inputs: Sequence[ImageInput]
) -> Any:
    """Call `core` with `images` resized for each of its inputs, as they were in training."""
    resized = [
        resize_images(images, spec.shape[1:3], image_input.preparation.antialias)
        for spec, image_input in zip(core.inputs, image_inputs)
    ]
    return core(resized if len(resized) > 1 else resized[0])


def _expand_to_two_classes(probability: Tensor) -> Tensor:
    """Convert the single unit of a binary classifier to a probability for each class."""
    return layers.Concatenate(dtype="float32")([_build_complement(probability), probability])


def _apply_activation(x: Tensor, output_type: OutputType) -> Tensor:
    x = _cast_to_float32(x)
    if len(x.shape) == 1:
        x = layers.Reshape((1,), dtype="float32")(x)
    return layers.Activation(_ACTIVATIONS.get(output_type, "linear"), dtype="float32")(x)


def _convert_to_task(x: Tensor, network: Network, task: Task, has_one_unit: bool) -> Tensor:
    """Convert activated outputs as `scoring.outputs.convert_to_values` converts arrays."""
    column_order = find_column_order(network.task, task)
    if has_one_unit:
        return _build_complement(x) if column_order else x
    has_classes = (
        isinstance(task, Multiclass | Ordinal) and network.output_type is not OutputType.REGRESSION
    )
    if has_classes and x.shape[-1] == 1:
        x = _expand_to_two_classes(x)
    elif has_classes and network.output_type not in (OutputType.SOFTMAX, OutputType.LOGITS):
        x = _normalize_to_unit_sum(x)
    if has_classes and isinstance(task, Ordinal):
        levels = [float(level) for level in range(x.shape[-1])]
        return ops.sum(layers.Rescaling(levels, dtype="float32")(x), axis=-1, keepdims=True)
    return ops.take(x, column_order, axis=-1) if column_order else x


def _cast_to_float32(x: Tensor) -> Tensor:
    return x if x.dtype == "float32" else ops.cast(x, "float32")


def _build_complement(probability: Tensor) -> Tensor:
    return layers.Rescaling(-1.0, 1.0, dtype="float32")(probability)


def _normalize_to_unit_sum(x: Tensor) -> Tensor:
    return x / ops.sum(x, axis=-1, keepdims=True)
