"""Images as data URIs, which keep the report one offline file."""

import base64
import math
from collections.abc import Sequence

import cv2
import numpy as np

_JPEG_QUALITY = 80
_MAX_THUMBNAIL_BYTES = 3_000_000  # For all thumbnails together: the page stays under 5 MB.
_DOWNSCALE_HEADROOM = 0.95
_MAX_SHEET_SIDE = 1200
_SHEET_GAP_FRACTION = 1 / 24


def encode_thumbnails(images: Sequence[np.ndarray | None]) -> list[str | None]:
    """Encode RGB images as data URIs, all downscaled if they exceed the byte budget together."""
    max_side = max((max(image.shape[:2]) for image in images if image is not None), default=0)
    while True:
        uris = [None if image is None else _encode_jpeg(image, max_side) for image in images]
        byte_count = sum(len(uri) for uri in uris if uri)
        if byte_count <= _MAX_THUMBNAIL_BYTES:
            return uris
        scale = _DOWNSCALE_HEADROOM * math.sqrt(_MAX_THUMBNAIL_BYTES / byte_count)
        max_side = int(max_side * scale)


def encode_contact_sheet(images: np.ndarray) -> str:
    """Encode the result of `build_contact_sheet` as a data URI."""
    return _encode_jpeg(build_contact_sheet(images), _MAX_SHEET_SIDE)


def build_contact_sheet(images: np.ndarray) -> np.ndarray:
    """Tile images of shape `(rows, columns, height, width, 3)` into one, with white gaps."""
    gap = max(1, round(images.shape[3] * _SHEET_GAP_FRACTION))
    padded = np.pad(images, [(0, 0), (0, 0), (0, gap), (0, gap), (0, 0)], constant_values=255)
    return np.vstack([np.hstack(list(row)) for row in padded])


def encode_data_uri(subtype: str, content: bytes) -> str:
    """Encode `content` as a data URI of the media type `image/subtype`."""
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"


def _encode_jpeg(image: np.ndarray, max_side: int) -> str:
    height, width = image.shape[:2]
    if (scale := max_side / max(height, width)) < 1:
        size = (max(round(width * scale), 1), max(round(height * scale), 1))
        image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    _, encoded = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
    return encode_data_uri("jpeg", encoded.tobytes())
