"""`PathResolver`: find the image files that the cells of a table refer to."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from keras_ensemblekit.data.sources.directories import is_image_file
from keras_ensemblekit.data.sources.masks import is_mask_directory
from keras_ensemblekit.data.sources.names import has_image_suffix, infer_split
from keras_ensemblekit.data.sources.records import normalize_unicode
from keras_ensemblekit.data.sources.walking import walk_directory
from keras_ensemblekit.errors import InputError, format_truncated_list


class Match(NamedTuple):
    """A file whose path ends as a reference does.

    Attributes:
        location: The leading directories of `file` that the reference lacks, such as "jpeg/train".
        file: The path from the search root, or an absolute path.
        is_partial: Whether the reference has a prefix that `file` lacks, such as a server's.
    """

    location: str
    file: str
    is_partial: bool = False


class PathResolver:
    """Resolves a reference by the longest end of its path, with or without the suffix.

    Args:
        table_directory: The directory from which the table's relative paths start.
        images: The directory to search. Default: `table_directory`.
    """

    def __init__(self, table_directory: Path, images: Path | None) -> None:
        self.table_directory = table_directory
        self.root = images or table_directory
        self.has_explicit_root = images is not None

    def names_image(self, cell: str) -> bool:
        return bool(self.find_matches(cell))

    def is_image_path(self, cell: str) -> bool:
        """Return whether `cell` is an image's exact path. This needs no directory search."""
        return self._match_exactly(normalize_path(cell)) is not None

    def names_directory(self, cell: str) -> bool:
        return normalize_path(cell).rstrip("/").rpartition("/")[2] in self._directory_names

    def find_matches(self, cell: str) -> list[Match]:
        """Return the files that share the longest end of their path with `cell`."""
        reference = normalize_path(cell)
        if match := self._match_exactly(reference):
            return [match]
        if not reference:
            return []
        return next(filter(None, map(self._match_by_end, _list_url_paths(reference))), [])

    def resolve_references(self, table_name: str, references: Sequence[str]) -> list[list[Path]]:
        """Return the files that each reference of a table may denote.

        Images that are spread over directories are accepted wherever they are. But directories
        such as train/ and test/ often reuse file names, and then the table refers to only one.
        """
        matches = _remove_weaker_matches([self.find_matches(cell) for cell in references])
        locations = self._remove_mask_locations(table_name, matches)
        is_ambiguous = any(
            len(locations.intersection(match.location for match in row)) > 1 for row in matches
        )
        if is_ambiguous or {"train", "test"} <= set(map(_infer_directory_split, locations)):
            candidates = self._propose_locations(Path(table_name).stem, locations, matches)
            chosen = next(filter(None, candidates), None)
            if chosen is None and is_ambiguous:
                directories = [self.root / location for location in sorted(locations)]
                raise InputError(
                    f"The images of {table_name} could be those in "
                    f"{format_truncated_list(directories)}. Pass one of them as `images`."
                )
            locations = chosen or locations
        return [
            [self.root / match.file for match in row if match.location in locations]
            for row in matches
        ]

    def _match_exactly(self, reference: str) -> Match | None:
        if "/" in reference and has_image_suffix(reference):
            for start in (self.root, self.table_directory):
                path = start / os.path.expanduser(reference)  # noqa: PTH111  # pathlib's can raise.
                if os.path.isfile(path):  # noqa: PTH113  # Likewise.
                    is_below_root = path == self.root / reference
                    return Match("", reference if is_below_root else str(path.absolute()))
        return None

    def _match_by_end(self, reference: str) -> list[Match]:
        *directories, name = reference.split("/")
        matches_by_depth = defaultdict(list)
        for parents, file in self._files_by_name.get(name, ()):
            if not is_image_file(self.root, file):
                continue
            depth = 0
            max_depth = min(len(parents), len(directories))
            while depth < max_depth and parents[-1 - depth] == directories[-1 - depth]:
                depth += 1
            prefix, location = directories[: len(directories) - depth], parents[: -depth or None]
            if not prefix or not self._is_other_directory(prefix[-1], location):
                matches_by_depth[depth].append(Match("/".join(location), file, bool(prefix)))
        return matches_by_depth[max(matches_by_depth)] if matches_by_depth else []

    def _is_other_directory(self, name: str, location: Sequence[str]) -> bool:
        """Return whether `name` is no server prefix, but another class or split than `location`."""
        if name in location or name == self._root_name:
            return False
        splits = {infer_split(name), _infer_directory_split("/".join([self._root_name, *location]))}
        return name in self._directory_names or len(splits - {None}) > 1

    def _remove_mask_locations(self, table_name: str, matches: list[list[Match]]) -> set[str]:
        """Return the locations of `matches`, without directories of masks for the same images."""
        locations = {match.location for row in matches for match in row}
        masks = {path for path in locations if is_mask_directory(path.rpartition("/")[2])}
        if masks and masks == locations:
            raise InputError(
                f"The names in {table_name} match only files in {self.root / min(masks)}, which "
                "by its name contains masks. Pass the directory of the images as `images`."
            )
        mask_rows = [row for row in matches if any(match.location in masks for match in row)]
        paired_count = sum(any(match.location not in masks for match in row) for row in mask_rows)
        # A directory whose files have no counterpart elsewhere is a class, such as "mask".
        return locations - masks if 2 * paired_count > len(mask_rows) else locations

    def _propose_locations(
        self, table_stem: str, locations: set[str], matches: list[list[Match]]
    ) -> Iterator[set[str]]:
        """Yield the locations that each kind of evidence indicates, the strongest first."""
        yield {path for path in locations if table_stem.lower() in path.lower().split("/")}
        if split := infer_split(table_stem):
            yield {path for path in locations if _infer_directory_split(path) == split}
        yield locations & {""}
        complete = locations.intersection(*({match.location for match in row} for row in matches))
        if len(complete) == 1:
            # A larger directory may have all these names by chance, so it must have no others.
            listed_files = {match.file for row in matches for match in row}
            prefix = f"{min(complete)}/"
            files = (file for file in self._files if file.startswith(prefix))
            if all(file in listed_files for file in files if has_image_suffix(file)):
                yield complete

    @cached_property
    def _root_name(self) -> str:
        return self.root.resolve().name

    @cached_property
    def _files(self) -> list[str]:
        """All files. The content of one without an image suffix is checked only if it matches."""
        return walk_directory(self.root).files

    @cached_property
    def _directory_names(self) -> set[str]:
        """The names of the directories with images, which in DICOM often have no suffix."""
        parents = {
            normalize_unicode(parent)
            for parent, _, name in (file.rpartition("/") for file in self._files)
            if has_image_suffix(name) or "." not in name
        }
        return {name for parent in parents for name in parent.split("/")} - {""}

    @cached_property
    def _files_by_name(self) -> dict[str, list[tuple[list[str], str]]]:
        """Each file with its parent directories, under its name and under its stem."""
        index = defaultdict(list)
        for file in self._files:
            *parents, name = normalize_unicode(file).split("/")
            index[name].append((parents, file))
            if has_image_suffix(name):
                index[name.rpartition(".")[0]].append((parents, file))
        return index


def normalize_path(cell: str) -> str:
    """Return one spelling of a path, whichever operating system wrote it."""
    return cell.replace("\\", "/").removeprefix("./")


def _list_url_paths(reference: str) -> Iterator[str]:
    """Yield `reference`, then the paths that it contains as a URL, in its path or its query."""
    yield reference
    if "?" in reference or "%" in reference:
        path, _, query = reference.partition("?")
        values = [parameter.partition("=")[2] for parameter in query.split("&")]
        for text in [path, *filter(has_image_suffix, values)]:
            yield normalize_path(normalize_unicode(unquote(text)))


def _remove_weaker_matches(matches: list[list[Match]]) -> list[list[Match]]:
    """Remove partial matches into a directory that other references match by a longer path.

    If `dog/2.jpg` matches with its directory, then `cat/1.jpg` does not denote `dog/1.jpg`.
    """
    if not any(match.is_partial for row in matches for match in row):
        return matches
    shortest_location: dict[str, int] = {}
    for match in (match for row in matches for match in row):
        parent, length = match.file.rpartition("/")[0], len(match.location)
        shortest_location[parent] = min(length, shortest_location.get(parent, length))

    def is_strongest(match: Match) -> bool:
        return len(match.location) == shortest_location[match.file.rpartition("/")[0]]

    return [[item for item in row if not item.is_partial or is_strongest(item)] for row in matches]


def _infer_directory_split(path: str) -> str | None:
    """Return the split that the innermost such directory of `path` names."""
    return next(filter(None, map(infer_split, reversed(path.split("/")))), None)
