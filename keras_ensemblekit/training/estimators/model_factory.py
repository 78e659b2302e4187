"""Build a new model for each fold, and check that it shares no state with an earlier one."""

import inspect
import uuid
from typing import Any
from weakref import WeakValueDictionary

import keras

from keras_ensemblekit import backend
from keras_ensemblekit.errors import InputError, check_argument
from keras_ensemblekit.models.signature import compute_config_digest
from keras_ensemblekit.schedules import resolve_total_steps
from keras_ensemblekit.training.estimators.base import ModelFn
from keras_ensemblekit.training.fingerprint import has_user_code, serialize_model

_AVAILABLE_ARGUMENTS = ("num_classes", "input_shape", "total_steps", "fold", "task")
_INSPECTION_TOTAL_STEPS = 1000

# In a worker, the factory of its last fold, which holds the compiled model.
_unpickled_factories: dict[uuid.UUID, "ModelFactory"] = {}


class ModelFactory:
    """Calls `model_fn` with the arguments that it names."""

    def __init__(self, model_fn: ModelFn) -> None:
        check_argument(
            callable(model_fn) and not isinstance(model_fn, keras.Model),
            "model_fn",
            "a function that returns a new, compiled model",
            model_fn,
        )
        self.model_fn = model_fn
        signature = inspect.signature(model_fn)
        self._argument_names = [name for name in _AVAILABLE_ARGUMENTS if _takes(signature, name)]
        try:
            signature.bind(**dict.fromkeys(self._argument_names))
        except TypeError as error:
            raise InputError(
                f"`model_fn` can take {', '.join(_AVAILABLE_ARGUMENTS)}: {error}."
            ) from None
        self._id = uuid.uuid4()
        self._returned_objects: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._compiled_model: keras.Model | None = None
        self._compiled_digest: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_factory, (self._id, self.model_fn)

    def build(self, seed: int, *, total_steps: int, **arguments: Any) -> keras.Model:
        """Return a new, compiled model whose initial state depends only on `seed`."""
        arguments["total_steps"] = total_steps
        with backend.seed_scope(seed):
            model = self.model_fn(**{name: arguments[name] for name in self._argument_names})
        if not isinstance(model, keras.Model) or getattr(model, "optimizer", None) is None:
            raise InputError(f"`model_fn` must return a compiled Keras model. Received: {model!r}")
        self._check_is_new(model)
        resolve_total_steps(model.optimizer, total_steps)
        return model

    def build_for_inspection(self, **arguments: Any) -> keras.Model:
        """Return a model that will not be trained."""
        return self.build(0, **arguments, total_steps=_INSPECTION_TOTAL_STEPS, fold=0)

    def reuse_compiled_model(self, new_model: keras.Model) -> keras.Model:
        """Return the previous model with the variables of `new_model`, which avoids recompilation.

        If anything but their variables could differ, return `new_model`. It must be built.
        """
        config = serialize_model(new_model)
        digest = compute_config_digest(config)
        previous = self._compiled_model
        if (
            previous is not None
            and digest == self._compiled_digest
            and "fold" not in self._argument_names
            and not has_user_code(config)
            and not _has_adapted_layers(new_model)
            # A callback may have frozen layers or compiled the model again.
            and digest == compute_config_digest(serialize_model(previous))
            and len(_get_variables(previous)) == len(_get_variables(new_model))
        ):
            for variable, source in zip(_get_variables(previous), _get_variables(new_model)):
                variable.assign(source.numpy())
            return previous
        self._compiled_model = new_model
        self._compiled_digest = digest
        return new_model

    def _check_is_new(self, model: keras.Model) -> None:
        components = [("model", model), ("optimizer", model.optimizer)]
        components += [("trainable layers", variable) for variable in model.trainable_variables]
        for name, component in components:
            if self._returned_objects.get(id(component)) is component:
                raise InputError(
                    f"`model_fn` returned the same {name} twice, so each fold would be scored on "
                    f"samples that an earlier one trained on. Create the {name} inside `model_fn`."
                )
        self._returned_objects.update((id(component), component) for _, component in components)


def build_variables(model: keras.Model, batch: Any) -> None:
    """Create the variables of `model` and of its optimizer, if they do not exist yet."""
    if not model.built:
        model(keras.tree.map_structure(keras.ops.convert_to_tensor, batch))
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)


def _unpickle_factory(factory_id: uuid.UUID, model_fn: ModelFn) -> ModelFactory:
    """Return the same factory for every fold that this process receives, so it compiles once."""
    factory = _unpickled_factories.get(factory_id) or ModelFactory(model_fn)
    _unpickled_factories.clear()
    _unpickled_factories[factory_id] = factory
    return factory


def _takes(signature: inspect.Signature, name: str) -> bool:
    """Return whether to pass `name`. A `task` with a default value is the user's own argument."""
    parameter = signature.parameters.get(name)
    if parameter is None:
        return False
    return name != "task" or parameter.default in (None, parameter.empty)


def _get_variables(model: keras.Model) -> list[keras.Variable]:
    return [*model.variables, *model.optimizer.variables]


def _has_adapted_layers(model: keras.Model) -> bool:
    """Return whether a layer may hold statistics that the compiled step treats as constants."""
    return any(hasattr(layer, "adapt") for layer in backend.flatten_layers(model))
