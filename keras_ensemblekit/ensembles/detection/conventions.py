"""Detect what external models do not record: their input convention and their class order.

A wrong guess at either loses most of a model's accuracy, and raises no error.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import keras
import numpy as np

from keras_ensemblekit.data.image_set import ImageSet
from keras_ensemblekit.data.stratification import interleave_strata
from keras_ensemblekit.ensembles.classes import assign_class_names
from keras_ensemblekit.ensembles.detection.comparison import (
    MIN_SAMPLES_PER_CLASS,
    ClassOrder,
    Trial,
    list_sorted_orders,
    select_plausible_trials,
)
from keras_ensemblekit.ensembles.detection.layer_statistics import (
    ConventionEstimate,
    estimate_convention,
    generate_synthetic_batches,
)
from keras_ensemblekit.ensembles.ensemble import Ensemble
from keras_ensemblekit.ensembles.graph import MemberGraph, build_member_graph
from keras_ensemblekit.ensembles.loading import LoadedMember
from keras_ensemblekit.ensembles.network import Network
from keras_ensemblekit.ensembles.normalization import InputConvention, list_conventions
from keras_ensemblekit.errors import InputError, format_truncated_list
from keras_ensemblekit.models.prediction import predict_samples
from keras_ensemblekit.scoring.outputs import convert_to_values
from keras_ensemblekit.tasks import Multiclass, Regression, Task

logger = logging.getLogger(__name__)

_SAMPLE_COUNT = 192
_MAX_SAMPLE_COUNT = 512  # Many classes need more samples to show their order.
_MAX_CLASSES_SHOWN = 12
_REGRESSION_TOLERANCE = 1e-3
_IF_WRONG = "If that is wrong, state its `input_range` or `preprocessing`, and its `channel_order`."


def detect_from_labels(ensemble: Ensemble, images: ImageSet) -> Ensemble:
    """Set each member's input convention and class order to those that best fit labeled `images`.

    Raises:
        InputError: If the class names are numbers, and the images do not show their order.
    """
    return ensemble.replace_networks(
        [_detect_member_from_labels(member, images, ensemble.task) for member in ensemble.members]
    )


def detect_without_labels(ensemble: Ensemble, images: ImageSet | None = None) -> Ensemble:
    """Set each member's input convention from its layers.

    Args:
        ensemble: An ensemble that will take image files.
        images: The images that it will predict on, if they are known.

    Raises:
        InputError: If a member's layers give no evidence, and the plausible conventions give
            different predictions.
    """
    return ensemble.replace_networks(
        [_detect_member(member, images, ensemble.task) for member in ensemble.members]
    )


class _MemberProbe:
    """Runs one member under any input convention.

    Attributes:
        candidates: The conventions that agree with what is stated or recorded.
    """

    def __init__(self, member: LoadedMember) -> None:
        self.name = member.name
        self.networks = member.networks
        first = self.networks[0]
        self.is_order_known = first.task.is_named or not isinstance(first.task, Multiclass)
        self.candidates = _list_candidates(first)

    @property
    def unlabeled_candidates(self) -> list[InputConvention]:
        """Only labels show the channel order, so without them it is the stated one or RGB."""
        channel_order = self.candidates[0].channel_order
        return [option for option in self.candidates if option.channel_order == channel_order]

    @cached_property
    def estimate(self) -> ConventionEstimate | None:
        size = self._graph.inputs.image_inputs[0].size
        return estimate_convention(self._model, size, self.unlabeled_candidates)

    def sample_pixels(self, images: ImageSet | None, indices: np.ndarray) -> list[np.ndarray]:
        """Return a batch for each input: the samples at `indices`, or else synthetic images."""
        image_inputs = self._graph.inputs.image_inputs
        if images is None:
            return [np.concatenate(generate_synthetic_batches(size)) for size, _ in image_inputs]
        return [images.pixels(*image_input)[indices] for image_input in image_inputs]

    def predict(
        self, pixels: list[np.ndarray], convention: InputConvention, task: Task
    ) -> np.ndarray:
        inputs = tuple(convention.apply(batch.astype("float32")) for batch in pixels)
        outputs = predict_samples(self._model, inputs if len(inputs) > 1 else inputs[0])
        return convert_to_values(outputs, self._graph.output_type, task)

    @cached_property
    def _graph(self) -> MemberGraph:
        networks = [
            replace(network, normalization=None, channel_order=None) for network in self.networks
        ]
        return build_member_graph([networks], networks[0].task, rgb_input=True)

    @cached_property
    def _model(self) -> keras.Model:
        return self._graph.build_core_model(self._graph.member_values[0])


def _list_candidates(network: Network) -> list[InputConvention]:
    if network.image_inputs or network.is_ensemble:  # It was trained or built by this package.
        return [network.convention]
    candidates = list_conventions(network.takes_color)
    if network.normalization is not None:
        candidates = [option._replace(normalization=network.normalization) for option in candidates]
    if network.channel_order is not None:
        candidates = [option._replace(channel_order=network.channel_order) for option in candidates]
    return list(dict.fromkeys(candidates))


def _detect_member_from_labels(
    member: LoadedMember, images: ImageSet, ensemble_task: Task
) -> Sequence[Network]:
    probe, networks = _MemberProbe(member), member.networks
    if len(probe.candidates) == 1 and probe.is_order_known:
        return networks
    task = networks[0].task if networks[0].task.is_named else ensemble_task
    targets = images.encode_targets(task)
    count = np.clip(MIN_SAMPLES_PER_CLASS * len(task.class_names), _SAMPLE_COUNT, _MAX_SAMPLE_COUNT)
    indices = interleave_strata(task.compute_strata(targets))[:count]
    pixels = probe.sample_pixels(images, indices)
    trials = select_plausible_trials(
        [
            Trial(
                convention=convention,
                values=probe.predict(pixels, convention, task),
                targets=targets[indices],
                task=task,
                is_order_known=probe.is_order_known,
            )
            for convention in probe.candidates
        ]
    )
    chosen = _choose_trial(probe, trials)
    if not probe.is_order_known:
        if chosen.class_order is None:
            raise _create_class_order_error(member.name, ensemble_task)
        networks = _assign_class_order(member, chosen.class_order)
    if len(probe.candidates) > 1:
        logger.info(_describe_choice(member.name, chosen, trials))
    return _assign_convention(networks, chosen.convention)


def _choose_trial(probe: _MemberProbe, trials: list[Trial]) -> Trial:
    """Where the labels leave several conventions, the layers decide, or else the lowest error."""
    if len(trials) > 1 and probe.estimate is not None:
        for trial in trials:
            if trial.convention.normalization == probe.estimate.convention.normalization:
                return trial
    return min(trials, key=lambda trial: trial.mean_error)


def _describe_choice(name: str, chosen: Trial, trials: list[Trial]) -> str:
    samples = f"{len(chosen.targets)} images"
    if isinstance(chosen.task, Multiclass):
        samples += f" ({chosen.correct_count} correct)"
    choice = f"{name} gets pixels as {chosen.convention.description}"
    if alternatives := [trial.convention.description for trial in trials if trial is not chosen]:
        return (
            f"{choice}, but on {samples} these are not significantly worse: "
            f"{format_truncated_list(alternatives)}. {_IF_WRONG}"
        )
    return f"{choice}, as detected on {samples}."


def _detect_member(member: LoadedMember, images: ImageSet | None, task: Task) -> Sequence[Network]:
    probe = _MemberProbe(member)
    _report_unnamed_classes(probe, task)
    candidates = probe.unlabeled_candidates
    if len(candidates) == 1:
        return member.networks
    if probe.estimate is None:
        _check_conventions_agree(probe, images)
        return _assign_convention(member.networks, candidates[0])
    convention, reason = probe.estimate
    if reason is not None:
        description = convention.description
        logger.info("%s gets pixels as %s: %s. %s", member.name, description, reason, _IF_WRONG)
    return _assign_convention(member.networks, convention)


def _check_conventions_agree(probe: _MemberProbe, images: ImageSet | None) -> None:
    """Raise an `InputError` if the choice among the candidates changes a prediction."""
    task = probe.networks[0].task
    indices = np.sort(np.random.default_rng(0).permutation(len(images or []))[:_SAMPLE_COUNT])
    pixels = probe.sample_pixels(images, indices)
    default, *alternatives = probe.unlabeled_candidates
    expected = task.predict_labels(probe.predict(pixels, default, task))
    for convention in alternatives:
        labels = task.predict_labels(probe.predict(pixels, convention, task))
        are_equal = np.isclose(labels, expected, rtol=_REGRESSION_TOLERANCE, atol=0)
        if changed_count := np.sum(~are_equal.reshape(len(labels), -1).all(axis=1)):
            raise InputError(
                f"{probe.name} does not record how its inputs were normalized, and "
                f"{default.description} and {convention.description} give different predictions "
                f"for {changed_count} of {len(labels)} {'images' if images else 'synthetic images'}"
                ". State its `input_range` or `preprocessing`, or build an ensemble from it with "
                "labeled images, from which the normalization is detected."
            )
    logger.info(
        "%s gets pixels as %s. The other normalizations give the same predicted labels here, "
        "but perhaps other probabilities. %s",
        probe.name,
        default.description,
        _IF_WRONG,
    )


def _report_unnamed_classes(probe: _MemberProbe, task: Task) -> None:
    if task.is_named and not probe.is_order_known:
        if len(list_sorted_orders(task.class_names)) > 1:
            raise _create_class_order_error(probe.name, task)
        logger.warning(
            "%s does not name its classes. Assuming %s, in that order. If that is wrong, state "
            "its `class_names`.",
            probe.name,
            format_truncated_list(task.class_names, _MAX_CLASSES_SHOWN),
        )
    elif not (task.is_named or isinstance(task, Regression)):
        logger.info(
            "%s does not name its classes, so they are numbered from 0 in output order. To name "
            "them, state its `class_names`.",
            probe.name,
        )


def _assign_class_order(member: LoadedMember, order: ClassOrder) -> tuple[Network, ...]:
    source = "Using sorted order" if order in list_sorted_orders(order) else "Detected from labels"
    names = format_truncated_list(order, _MAX_CLASSES_SHOWN)
    logger.info("%s does not name its classes. %s: %s.", member.name, source, names)
    task = assign_class_names(member.networks[0].task, order, member.name)
    return tuple(replace(network, task=task) for network in member.networks)


def _assign_convention(networks: Sequence[Network], convention: InputConvention) -> list[Network]:
    return [replace(network, **convention._asdict()) for network in networks]


def _create_class_order_error(name: str, task: Task) -> InputError:
    as_text, as_numbers = (
        format_truncated_list(order, 4) for order in list_sorted_orders(task.class_names)
    )
    return InputError(
        f"{name} does not name its classes, and nothing shows whether they are sorted as text "
        f"({as_text}) or as numbers ({as_numbers}). State its `class_names`."
    )
