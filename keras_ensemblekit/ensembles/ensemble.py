"""`Ensemble`: weighted members. `WeightedEnsemble`, `build_ensemble` and `predict` all use it."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Self

import keras
import numpy as np

from keras_ensemblekit.backend import Tensor
from keras_ensemblekit.data.duplicates.training_index import TrainingIndex
from keras_ensemblekit.data.examples import Examples, Inputs
from keras_ensemblekit.data.image_set import ImageSet
from keras_ensemblekit.data.images.decoding import Preparation, Size
from keras_ensemblekit.data.splitting import match_group_digests
from keras_ensemblekit.ensembles import graph
from keras_ensemblekit.ensembles.classes import assign_class_names, find_common_task
from keras_ensemblekit.ensembles.graph import MemberGraph
from keras_ensemblekit.ensembles.inputs import build_shared_inputs
from keras_ensemblekit.ensembles.loading import LoadedMember
from keras_ensemblekit.ensembles.network import Network
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.models.prediction import predict_samples
from keras_ensemblekit.saving.metadata import ImageInput, MemberWeight, ModelMetadata
from keras_ensemblekit.scoring.caveats import Caveat, find_overlap_caveats
from keras_ensemblekit.scoring.outputs import convert_to_values
from keras_ensemblekit.scoring.postprocessing.confidence_threshold import ConfidenceThreshold
from keras_ensemblekit.tasks import Task


@dataclass(frozen=True, kw_only=True)
class Ensemble:
    """An immutable combination of members. A run is one member, whose folds share its weight.

    Attributes:
        members: The members in memory.
        weights: One for each member. They sum to 1.
        task: What the ensemble predicts. The members' classes are permuted into its order.
        postprocessors: The fitted steps that follow the decision rule of `task`.
        use_maximum: Whether each output is the maximum over the members instead of their mean.
        tta: The flips over which each network is averaged.
    """

    members: tuple[LoadedMember, ...]
    weights: tuple[float, ...]
    task: Task
    postprocessors: tuple[ConfidenceThreshold, ...] = ()
    use_maximum: bool = False
    tta: str | None = None

    @classmethod
    def from_members(
        cls,
        members: Sequence[LoadedMember],
        class_names: Sequence[str] | None = None,
        tta: str | None = None,
    ) -> Self:
        """Combine `members` with equal weights.

        Only a single member keeps its decision rule and its postprocessors, since they were
        fitted to its own outputs.
        """
        named_tasks = [(member.name, member.networks[0].task) for member in members]
        if class_names is not None:
            name, task = named_tasks[0]
            task = assign_class_names(task.without_decision_rule(), class_names, name)
            named_tasks.insert(0, ("`class_names`", task))
        task = find_common_task(named_tasks)
        is_single = len(named_tasks) == 1
        return cls(
            members=tuple(members),
            weights=(1 / len(members),) * len(members),
            task=task if is_single else task.without_decision_rule(),
            postprocessors=members[0].postprocessors if is_single else (),
            tta=tta,
        )

    @property
    def networks(self) -> list[Network]:
        """The networks of all members."""
        return [network for member in self.members for network in member.networks]

    @property
    def training_index(self) -> TrainingIndex:
        """The images that any network is known to be fitted to."""
        return reduce(operator.or_, (network.training_index for network in self.networks))

    @property
    def has_groups(self) -> bool:
        """Whether any network's training data had groups."""
        return any(network.has_groups for network in self.networks)

    @property
    def ood_threshold(self) -> float | None:
        """The threshold of the network that provides the OOD score, if any does."""
        return self._rank_embedding_networks()[0].ood_threshold

    def get_image_inputs(self) -> tuple[ImageInput, ...]:
        """Return the distinct ways in which the members decode an image file."""
        return build_shared_inputs(self.networks, None, rgb_input=True).image_inputs

    def find_overlap(self, examples: Examples) -> np.ndarray:
        """Return a mask of the samples whose image or group is in a network's training set."""
        overlap_mask = self.training_index.contains(examples.fingerprints)
        networks = [member.networks[0] for member in self.members]  # Folds share their run's.
        digests = [
            network.group_digests for network in networks if network.group_digests is not None
        ]
        if digests and examples.groups is not None:
            overlap_mask |= match_group_digests(examples.groups, np.concatenate(digests))
        return overlap_mask

    def list_overlap_caveats(self, examples: Examples, overlap_count: int) -> tuple[Caveat, ...]:
        """Describe the overlap of `examples` with the training data, and what cannot be checked."""
        are_images = len(examples.fingerprints) > 0
        return find_overlap_caveats(
            overlap_count=overlap_count,
            sample_count=len(examples),
            has_training_record=not are_images
            or all(len(network.training_index) for network in self.networks),
            has_unchecked_groups=any(
                network.has_groups and (network.group_digests is None or examples.groups is None)
                for network in self.networks
            ),
        )

    def build_graph(self, rgb_input: bool = False, with_embedding: bool = False) -> MemberGraph:
        """Call the members on symbolic inputs. See `graph.build_member_graph`."""
        return graph.build_member_graph(
            [member.networks for member in self.members],
            self.task,
            tta=self.tta,
            rgb_input=rgb_input,
            embedding_networks=self._rank_embedding_networks() if with_embedding else (),
        )

    def build_model(self, rgb_input: bool = False) -> tuple[keras.Model, ModelMetadata]:
        """Build one model from built-in layers, and the metadata for its file."""
        takes_images = rgb_input or any(network.is_image_model for network in self.networks)
        member_graph = self.build_graph(rgb_input, with_embedding=takes_images)
        metadata = ModelMetadata(
            output_type=member_graph.output_type,
            task=self.task,
            image_inputs=member_graph.inputs.image_inputs,
            members=tuple(
                # A file must not reveal the directories of the machine that built it.
                MemberWeight(Path(name).name if Path(name).is_absolute() else name, weight)
                for (name, *_), weight in zip(self.members, self.weights)
            ),
            training_index=self.training_index,
            has_groups=self.has_groups,
            postprocessors=self.postprocessors,
            ood_threshold=self.ood_threshold,
        )
        core_outputs = [member_graph.embedding, member_graph.ood_score]
        core_outputs = [tensor for tensor in core_outputs if tensor is not None]
        return member_graph.build_model(self._combine(member_graph), core_outputs), metadata

    def compute_outputs(
        self, data: ImageSet | Inputs, embeddings: bool = False
    ) -> dict[str, np.ndarray]:
        """Run the ensemble on `data`.

        Returns:
            The task's `values`; `ood_score` if the ensemble has one; and `embeddings` if requested.
        """
        has_ood_score = self.ood_threshold is not None
        member_graph = self.build_graph(isinstance(data, ImageSet), embeddings or has_ood_score)
        name = " + ".join(member.name for member in self.members)
        tensors = {"values": self._combine(member_graph)}
        if has_ood_score:
            tensors["ood_score"] = member_graph.ood_score
        if embeddings:
            if member_graph.embedding is None:
                raise InputError(
                    f"{name} has no layer from which `embeddings` can be read. That requires a "
                    "functional or sequential model with a dense output layer."
                )
            tensors["embeddings"] = member_graph.embedding
        outputs = dict(zip(tensors, _run_graph(member_graph, list(tensors.values()), data)))
        return {**outputs, "values": self._to_values(name, outputs["values"], member_graph)}

    def predict_members(self, data: ImageSet | Inputs) -> list[np.ndarray]:
        """Compute the task's values for `data` with each member alone."""
        member_graph = self.build_graph(rgb_input=isinstance(data, ImageSet))
        arrays = _run_graph(member_graph, member_graph.member_values, data)
        return [
            self._to_values(member.name, array, member_graph)
            for member, array in zip(self.members, arrays)
        ]

    def replace_networks(self, networks: Sequence[Sequence[Network]]) -> Self:
        """Return a copy in which each member has the given networks."""
        members = tuple(
            member._replace(networks=tuple(member_networks))
            for member, member_networks in zip(self.members, networks)
        )
        return replace(self, members=members)

    def _rank_embedding_networks(self) -> list[Network]:
        """Order the networks: those with an OOD score first, and then by their weight."""
        weights = {
            network: member_weight * network.weight
            for member, member_weight in zip(self.members, self.weights)
            for network in member.networks
        }
        return sorted(weights, key=lambda key: (key.ood_threshold is None, -weights[key]))

    def _combine(self, member_graph: MemberGraph) -> Tensor:
        if self.use_maximum:
            return graph.build_maximum(member_graph.member_values, member_graph.output_type)
        return graph.build_weighted_sum(member_graph.member_values, self.weights)

    def _to_values(self, name: str, outputs: np.ndarray, member_graph: MemberGraph) -> np.ndarray:
        if not np.isfinite(outputs).all():
            raise InputError(f"{name} predicts NaN or infinity.")
        return convert_to_values(outputs, member_graph.output_type, self.task)


def decode_for_inputs(images: ImageSet, image_inputs: Sequence[ImageInput]) -> None:
    """Decode `images` in one pass for each preparation, instead of one for each size."""
    sizes_by_preparation: dict[Preparation, list[Size]] = defaultdict(list)
    for size, preparation in image_inputs:
        sizes_by_preparation[preparation].append(size)
    for preparation, sizes in sizes_by_preparation.items():
        images.decode(*sizes, preparation=preparation)


def _run_graph(
    member_graph: MemberGraph, tensors: list[Tensor], data: ImageSet | Inputs
) -> list[np.ndarray]:
    if not isinstance(data, ImageSet):
        return keras.tree.flatten(predict_samples(member_graph.build_model(tensors), data))
    # Each image is decoded directly to each network's size, as it was in training.
    image_inputs = member_graph.inputs.image_inputs
    decode_for_inputs(data, image_inputs)
    pixels = tuple(data.pixels(*image_input) for image_input in image_inputs)
    inputs = pixels if len(pixels) > 1 else pixels[0]
    model = member_graph.build_core_model(tensors)
    return keras.tree.flatten(predict_samples(model, inputs, title="Predicting"))
