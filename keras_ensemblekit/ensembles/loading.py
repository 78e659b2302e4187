"""Load a member, in any form that a user may give it, as `Network`s."""

import logging
import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import keras

from keras_ensemblekit.ensembles.classes import assign_class_names
from keras_ensemblekit.ensembles.member import Member
from keras_ensemblekit.ensembles.network import CORE_MODEL_NAME, Network
from keras_ensemblekit.ensembles.ood.detector import OodDetector
from keras_ensemblekit.errors import InputError, check_argument
from keras_ensemblekit.models import signature
from keras_ensemblekit.models.backbones.keras_hub_presets import convert_hub_rescaling
from keras_ensemblekit.models.losses import LossFunction, resolve_loss_function
from keras_ensemblekit.runs import layout
from keras_ensemblekit.runs.run import Run, StoredModel, is_run_directory
from keras_ensemblekit.saving import model_file
from keras_ensemblekit.saving.metadata import ImageInput, ModelMetadata
from keras_ensemblekit.scoring.outputs import OutputType, infer_model_task
from keras_ensemblekit.scoring.postprocessing.confidence_threshold import ConfidenceThreshold
from keras_ensemblekit.tasks import Task

logger = logging.getLogger(__name__)


class LoadedMember(NamedTuple):
    """A member in memory: one network for a model, and one for each fold model of a run."""

    name: str
    networks: tuple[Network, ...]
    postprocessors: tuple[ConfidenceThreshold, ...] = ()


class _LoadedModel(NamedTuple):
    model: keras.Model
    loss: LossFunction | None
    metadata: ModelMetadata


class MemberLoader:
    """Loads the files of one member on first use, each of them once.

    Args:
        member: A `Member`, or anything that `Member` takes as its source.
        rgb_input: Whether an ensemble with this member takes RGB even if it is grayscale.

    Attributes:
        source: The model, the path of the model file, or the `Run`.
        run: `source` if that is a `Run`, and otherwise `None`.
        name: The member's name in messages and in the leaderboard.
    """

    def __init__(self, member: Any, *, rgb_input: bool = False) -> None:
        self.member = member if isinstance(member, Member) else Member(member)
        self.rgb_input = rgb_input
        source = self.member.source
        if isinstance(source, str | os.PathLike):
            source = Path(source).expanduser()
            source = Run(source) if is_run_directory(source) else source
        is_valid = isinstance(source, Path | Run | keras.Model)
        check_argument(is_valid, "members", "Keras models, model files or runs", source)
        self.source: Path | Run | keras.Model = source
        self.run = source if isinstance(source, Run) else None
        default_name = source.name if isinstance(source, keras.Model) else str(source)
        self.name = self.member.name or (str(self.run.directory) if self.run else default_name)
        self._files: dict[Path, _LoadedModel] = {}

    def load(self) -> LoadedMember:
        """Load the networks that have a weight. Later calls return the same networks."""
        return self._loaded_member

    def load_fold(self, stored_model: StoredModel, fold: int) -> Network:
        """Load one fold of one of the run's models."""
        run, backbone = stored_model.run, None
        size, preparation = stored_model.record.image_size, run.manifest.preparation
        if stored_model.backbone_path is not None:
            backbone = self._load_file(stored_model.backbone_path).model
        path = stored_model.model_paths[fold]
        loaded = self._load_file(path)
        metadata = replace(
            loaded.metadata,
            task=run.task,  # Unlike the fold's own, it has the fitted decision rule.
            image_inputs=(ImageInput(size, preparation),) if size and preparation else (),
        )
        name = f"{self.name}/{path.parent.relative_to(run.directory).as_posix()}"
        return _create_network(name, self.member, loaded._replace(metadata=metadata), backbone)

    @cached_property
    def _loaded_member(self) -> LoadedMember:
        if isinstance(self.source, Run):
            return self._load_run(self.source)
        loaded = _load_model(self.source, self.member.safe_mode)
        network = _create_network(self.name, self.member, loaded)
        return LoadedMember(self.name, (network,), loaded.metadata.postprocessors)

    def _load_run(self, run: Run) -> LoadedMember:
        detector_path = run.directory / layout.OOD_DETECTOR
        detector = OodDetector.load(detector_path) if detector_path.exists() else None
        group_digests = run.groups
        networks = []
        for stored_model, weight in zip(run.models, run.model_weights):
            for fold in range(run.num_folds) if weight else ():
                network = replace(
                    self.load_fold(stored_model, fold),
                    has_groups=group_digests is not None,
                    group_digests=group_digests,
                    weight=float(weight) / run.num_folds,
                )
                if detector and (detector.model_name, 0) == (stored_model.record.name, fold):
                    network = replace(
                        network, ood_detector=detector, ood_threshold=detector.threshold
                    )
                networks.append(network)
        postprocessors = map(ConfidenceThreshold.from_config, run.postprocessor_configs)
        return LoadedMember(self.name, tuple(networks), tuple(postprocessors))

    def _load_file(self, path: Path) -> _LoadedModel:
        if path not in self._files:
            self._files[path] = _load_model(path, self.member.safe_mode)
        return self._files[path]


def create_loaders(members: Any) -> list[MemberLoader]:
    """Create a loader for each item of the argument `members`."""
    is_valid = isinstance(members, list | tuple) and members
    check_argument(is_valid, "members", "a non-empty list", members)
    return [
        member if isinstance(member, MemberLoader) else MemberLoader(member) for member in members
    ]


def _load_model(source: Path | keras.Model, safe_mode: bool) -> _LoadedModel:
    """Load a file or copy a model, so that the user's own model is never modified."""
    if isinstance(source, Path):
        model, loss, metadata = model_file.load_model_file(source, safe_mode)
    else:
        model, loss = model_file.copy_for_inference(source)[0], getattr(source, "loss", None)
        metadata = getattr(source, "ensemble_metadata", ModelMetadata())
    if not isinstance(model, keras.Model):
        raise InputError(f"{source} holds a {type(model).__name__}, not a model.")
    if hasattr(model, "to_functional_model"):  # A `WeightedEnsemble`.
        metadata, model = model.ensemble_metadata, model.to_functional_model()
    model = _add_keras_hub_preprocessing(model)
    model.trainable = False  # Keeps BatchNormalization in inference mode under any flag.
    return _LoadedModel(model, resolve_loss_function(loss), metadata)


def _create_network(
    name: str, member: Member, loaded: _LoadedModel, backbone: keras.Model | None = None
) -> Network:
    model, metadata = loaded.model, loaded.metadata
    if signature.get_input_specs(backbone or model) is None:
        raise InputError(f"The input shape of {name} is unknown. Call it once before saving it.")
    unit_count = signature.count_output_units(model, name)
    output_type = _resolve_output_type(name, member, loaded, unit_count)
    layer_names = [layer.name for layer in model.layers]
    is_ensemble = bool(metadata.members) and CORE_MODEL_NAME in layer_names
    if is_ensemble:
        model = model.get_layer(CORE_MODEL_NAME)
    input_specs = signature.get_input_specs(backbone or model)
    layers = model.layers if isinstance(model, keras.Sequential) else []
    if backbone is None and len(layers) > 1 and isinstance(layers[0], keras.Model):
        backbone, model = layers[0], keras.Sequential(layers[1:])
    return Network(
        name=name,
        model=model,
        backbone=backbone,
        input_specs=input_specs,
        output_type=output_type,
        task=_resolve_task(name, member, metadata, output_type, unit_count),
        image_inputs=metadata.image_inputs,
        normalization=member.normalization,
        channel_order=member.channel_order,
        training_index=metadata.training_index,
        has_groups=metadata.has_groups,
        is_ensemble=is_ensemble,
        ood_threshold=metadata.ood_threshold if is_ensemble else None,
    )


def _resolve_output_type(
    name: str, member: Member, loaded: _LoadedModel, unit_count: int
) -> OutputType:
    """Use the stated output type, or else the recorded one, or else infer it."""
    output_type = OutputType(member.outputs) if member.outputs else loaded.metadata.output_type
    output_type = output_type or signature.infer_output_type(loaded.model, unit_count, loaded.loss)
    if output_type is None:
        raise InputError(
            f"Cannot infer whether {name} outputs logits or regression values. State its "
            "`outputs`: logits, sigmoid_logits or regression."
        )
    if output_type is OutputType.LOGITS and unit_count == 1:
        output_type = OutputType.SIGMOID_LOGITS
    if output_type in (OutputType.LOGITS, OutputType.SIGMOID_LOGITS):
        logger.info("%s outputs logits; they are converted to probabilities.", name)
    return output_type


def _resolve_task(
    name: str, member: Member, metadata: ModelMetadata, output_type: OutputType, unit_count: int
) -> Task:
    class_names = member.class_name_list or metadata.class_names
    if metadata.task is not None and output_type is metadata.output_type:
        task = metadata.task
    else:
        # Several names for one regression output are the levels of an ordinal task.
        is_ordinal = output_type is OutputType.REGRESSION and unit_count == 1
        levels = class_names if is_ordinal else None
        task = infer_model_task(output_type, unit_count, levels)
    return task if class_names is None else assign_class_names(task, class_names, name)


def _add_keras_hub_preprocessing(model: keras.Model) -> keras.Model:
    """A keras-hub classifier applies its preprocessor in `predict`, but not when it is nested."""
    converter = getattr(getattr(model, "preprocessor", None), "image_converter", None)
    if converter is None:
        return model
    x = images = keras.Input((None, None, 3))
    if converter.image_size is not None:
        # On Keras 3.15 the default, `training=True`, would propagate to the following layers.
        x = converter.resizing(x, training=False)
    classifier = keras.Model(model.input, model.output)
    return keras.Model(images, classifier(convert_hub_rescaling(converter)(x)))
