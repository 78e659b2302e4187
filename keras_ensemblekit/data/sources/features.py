"""Separate the encoded image of a shard's record from its other features."""

from keras_ensemblekit.data.images.formats import HEADER_BYTES, detect_format
from keras_ensemblekit.errors import InputError

type Features = dict[str, object]

_IMAGE_FEATURE = "image"


def pop_image(features: Features, record_name: str) -> bytes:
    """Remove all encoded images from `features`, and return the main one."""
    names = sorted(features)
    images = {
        name: value
        for name, value in features.items()
        if isinstance(value, bytes)
        and (name == _IMAGE_FEATURE or detect_format(value[:HEADER_BYTES]))
    }
    if _IMAGE_FEATURE not in images and len(images) != 1:
        raise InputError(
            f"{record_name}: expected one feature with the bytes of an image file, or one named "
            f"{_IMAGE_FEATURE!r}. Received features: {names}"
        )
    for name in images:
        del features[name]
    return images[_IMAGE_FEATURE if _IMAGE_FEATURE in images else min(images)]


def decode_text(value: object) -> object:
    """Return a feature's value with its byte strings decoded."""
    if isinstance(value, list):
        return list(map(decode_text, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value
