"""Image file formats: their suffixes, their signatures, and the limits on an image's size."""

import os
import re
from pathlib import Path

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".webp", ".avif", ".bmp"),
    *(".tif", ".tiff", ".jp2", ".ppm", ".pgm", ".heic", ".heif", ".dcm", ".dicom"),
)
HEADER_BYTES = 256
MAX_PIXELS = 500_000_000
MAX_DIMENSION = 65_535  # JPEG's limit. Resizing allocates memory in proportion to the width.

# The first match decides. A DICOM preamble may hold a TIFF header, and AVIF is a brand of HEIF.
_SIGNATURES = {
    "dicom": rb".{128}DICM",
    "jpeg": rb"\xff\xd8",
    "png": rb"\x89PNG",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "webp": rb"RIFF.{4}WEBP",
    "gif": rb"GIF8[79]a",
    "avif": rb".{4}ftyp(.{4}){0,8}avi[fs]",
    "heic": rb".{4}ftyp(hei[cxms]|hev[cx]|mif1|msf1)",
    "bmp": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "jpeg2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "netpbm": rb"P[1-6]\s+(#|\d+\s+\d)",
}
_SIGNATURE_PATTERN = re.compile(
    b"|".join(b"(?P<%s>%s)" % (name.encode(), pattern) for name, pattern in _SIGNATURES.items()),
    re.DOTALL,
)
# Files with an image's signature and no displayable image: DICOM's index, and camera raw files.
_NON_IMAGE_NAME_ENDINGS = ("dicomdir", ".arw", ".cr2", ".dng", ".nef", ".nrw", ".pef", ".srw")


def detect_format(header: bytes) -> str | None:
    """Return the image format, such as `"jpeg"`, of a file that starts with `header`."""
    match = _SIGNATURE_PATTERN.match(header)
    return match.lastgroup if match else None


def has_image_content(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a readable regular file with the signature of an image format."""
    path = Path(path)
    try:
        if path.name.lower().endswith(_NON_IMAGE_NAME_ENDINGS) or not path.is_file():
            return False
        with path.open("rb", buffering=0) as file:
            return detect_format(file.read(HEADER_BYTES)) is not None
    except OSError:
        return False


def check_dimensions(height: int, width: int) -> None:
    """Raise `ValueError` if an image exceeds `MAX_PIXELS` or `MAX_DIMENSION`."""
    if max(height, width) > MAX_DIMENSION or height * width > MAX_PIXELS:
        raise ValueError(
            f"{width} x {height} pixels exceeds the limit of {MAX_DIMENSION:,} on each axis and "
            f"{MAX_PIXELS:,} in total"
        )
