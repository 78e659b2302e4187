"""Messages that explain why a model does not load, and what to do about it."""

import re
from collections.abc import Iterator

from keras_ensemblekit.errors import get_first_line
from keras_ensemblekit.saving.bytecode import BytecodeVersionError
from keras_ensemblekit.saving.embedded_code import UntrustedCodeError
from keras_ensemblekit.saving.keras_2 import TranslationError

_UNKNOWN_CLASS = re.compile(r"(?:Could not locate \w+|Unknown \w+:|deserialize \w+) '([^']+)'")
_UNDEFINED_NAME = re.compile(r"name '(\w+)' is not defined")
_ANSI_ESCAPE = re.compile(r"\x1b\[\d+m")
_TENSORFLOW_HUB_LAYER = "KerasLayer"


def explain_load_error(error: BaseException) -> str:
    """Return the cause of `error` and the fix, to follow "Cannot load PATH: "."""
    if isinstance(error, TranslationError):
        return (
            f"Keras 2 wrote it, and it uses {error}, which cannot be translated to Keras 3. "
            "Build the model in Keras 3, load these weights into it, and save that as .keras."
        )
    if isinstance(error, BytecodeVersionError):
        return (
            f"it has a Lambda layer whose bytecode {error}. In the Python version that saved it, "
            "replace that layer with built-in layers or keras.ops, and save the model again."
        )
    if isinstance(error, UntrustedCodeError):
        return (
            "the saved config contains code that is not a layer's function. A model file can "
            "hide code in data that safe mode accepts, so remove any member of unknown origin."
        )
    if undefined_name := _UNDEFINED_NAME.search(" ".join(map(str, _iterate_causes(error)))):
        return (
            f"a Lambda layer in it uses the global name {undefined_name[1]!r}, which is not saved "
            "with a model. Replace that layer with built-in layers or keras.ops, and save the "
            "model again."
        )
    message = _ANSI_ESCAPE.sub("", str(error))
    if class_names := _UNKNOWN_CLASS.findall(message):
        return _explain_unknown_class(class_names[-1])
    if "safe_mode" in message or "unsafe_deserialization" in message:
        return (
            "it has a Lambda layer, which would run code from the file. If you trust the file, "
            "give this member `safe_mode=False`."
        )
    cause = get_first_line(message.rpartition("Exception encountered:")[2])
    return f"it is damaged, or not a model that this Keras reads ({type(error).__name__}: {cause})."


def _explain_unknown_class(class_name: str) -> str:
    if class_name.rpartition(">")[2] == _TENSORFLOW_HUB_LAYER:
        return (
            "it uses a TensorFlow Hub layer (KerasLayer), which runs only in Keras 2 and whose "
            "network is not stored in the file. Train a replacement on a built-in backbone: "
            "ensemblekit train DATA --output RUN --model mobilenetv3-large"
        )
    return (
        f"it uses {class_name}, which is not part of Keras 3. First `import` the module that "
        "defines and registers it."
    )


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__
