"""Recognize the segmentation masks that a dataset stores next to its images."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import numpy as np

from keras_ensemblekit.data.images.decoding import decode_thumbnail
from keras_ensemblekit.data.sources.names import split_words
from keras_ensemblekit.data.sources.records import ImageRecord
from keras_ensemblekit.errors import InputError

_MASK_WORDS = ("mask", "trimap", "segmentation", "seg", "groundtruth", "gt", "annotation", "label")
_MASK_WORD = rf"({'|'.join(_MASK_WORDS)})s?"
_MASK_DIRECTORY = re.compile(rf"(lung|binary|semantic|instance)?({_MASK_WORD})+(class|map)?s?")
# A mask word in a lowercase file name. An image may have several masks: x_mask_1.png.
_MASK_AFFIX = re.compile(rf"(?<![a-z]){_MASK_WORD}(?![a-z])")
_MASK_NUMBER = re.compile(rf"(?<=[\W_]){_MASK_WORD}[\W_]?\d+$")
_IGNORED_IN_STEM = re.compile(rf"(?<![a-z])({_MASK_WORD}|image|img)(?![a-z])|^[\W_]+|[\W_]+$")
_COMPARED_PAIR_COUNT = 8
_MAX_COMPARED_SIZE = 1024
_MAX_EDGE_RATIO = 0.5


def is_mask_directory(name: str) -> bool:
    """Return whether a directory's whole name denotes masks, unlike "with_mask"."""
    return _MASK_DIRECTORY.fullmatch("".join(split_words(name))) is not None


def find_masks(root: Path, files: Sequence[str]) -> set[str]:
    """Return the masks among `files`, which are image paths relative to `root`.

    A name alone is not enough, since "mask" is also a class of face photos. So names propose sets
    of (mask, image) pairs, and a set is accepted if its masks are much flatter than its images.
    """
    masks: set[str] = set()
    for pairs in filter(None, _propose_pairs(files).values()):
        sampled_pairs = pairs[:: len(pairs) // _COMPARED_PAIR_COUNT + 1]
        edges = np.array([[_measure_edges(root / file) for file in pair] for pair in sampled_pairs])
        mask_edges, image_edges = edges[~np.isnan(edges).any(axis=1)].sum(axis=0)
        if mask_edges < _MAX_EDGE_RATIO * image_edges:
            masks.update(mask for mask, _ in pairs)
    return masks


def _propose_pairs(files: Sequence[str]) -> dict[str, list[tuple[str, str]]]:
    """Return (possible mask, image) pairs, by the naming convention that relates them."""
    if not _may_include_masks(files):
        return {}
    files_by_directory = defaultdict(list)
    for file in files:
        files_by_directory[file.rpartition("/")[0]].append(file)

    pairs = defaultdict(list)
    masks_by_directory: dict[tuple[str, ...], list[str]] = defaultdict(list)
    images_by_ancestor: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for directory, siblings in files_by_directory.items():
        parts = tuple(directory.split("/")) if directory else ()
        depth = next((depth for depth, name in enumerate(parts) if is_mask_directory(name)), None)
        if depth is not None:
            masks_by_directory[parts[: depth + 1]] += siblings
            continue
        for ancestor_depth in range(len(parts) + 1):
            images_by_ancestor[parts[:ancestor_depth]] += siblings
        if _may_include_masks([file.rpartition("/")[2] for file in siblings]):
            for convention, mask, image in _pair_sidecar_files(siblings):
                pairs[convention].append((mask, image))

    for parts, masks in masks_by_directory.items():
        images = images_by_ancestor[parts[:-1]]
        image_by_stem = {_get_base_stem(file): file for file in images}
        counterparts = [image_by_stem.get(_get_base_stem(file)) for file in masks]
        # A top-level directory may be a class, unless its names mirror those of the images.
        if len(parts) > 1 or 2 * counterparts.count(None) < len(masks):
            pairs[f"{parts[-1]}/"] += [
                (mask, counterpart or other)
                for mask, counterpart, other in zip(masks, counterparts, cycle(images))
            ]
    return pairs


def _may_include_masks(files: Sequence[str]) -> bool:
    """Return whether any name has a mask word, or PNG files are mixed with others. This is fast."""
    text = "\n".join([*files, ""]).lower()
    has_mask_word = any(word in text for word in (*_MASK_WORDS, "truth"))
    return has_mask_word or 0 < text.count(".png\n") < len(files)


def _pair_sidecar_files(files: Sequence[str]) -> list[tuple[str, str, str]]:
    """Return (convention, possible mask, image) for x_mask.png or x.png next to x.jpg."""
    affixes = {file: _MASK_AFFIX.search(file.rpartition("/")[2].lower()) for file in files}
    # PNG files come first, so that a file of another format replaces them as the image.
    unmarked = sorted((file for file in files if not affixes[file]), key=_is_png, reverse=True)
    image_by_stem = {_get_base_stem(file): file for file in unmarked}
    pairs = []
    for file, affix in affixes.items():
        image = image_by_stem.get(_get_base_stem(file))
        if image and affix:
            pairs.append((affix[0], file, image))
        elif image and _is_png(file) and not _is_png(image):
            pairs.append((".png", file, image))
    return pairs


def _is_png(file: str) -> bool:
    return file.lower().endswith(".png")


def _get_base_stem(file: str) -> str:
    """Return the part of a file's name that an image and its mask have in common."""
    stem = file.rpartition("/")[2].rpartition(".")[0].lower()
    return _IGNORED_IN_STEM.sub("", _MASK_NUMBER.sub("", stem)).strip("_-. ")


def _measure_edges(path: Path) -> float:
    """Return the fraction of pixels that differ from their right neighbor. NaN if unreadable."""
    try:
        pixels = decode_thumbnail(ImageRecord(path.name, path), _MAX_COMPARED_SIZE)
    except InputError:
        return np.nan
    is_edge = (pixels[:, 1:] != pixels[:, :-1]).any(axis=2)
    return float(is_edge.mean()) if is_edge.size else np.nan
