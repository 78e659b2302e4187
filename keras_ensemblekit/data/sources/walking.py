"""List the files below a directory."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from keras_ensemblekit.data.sources.names import has_image_suffix
from keras_ensemblekit.errors import format_truncated_list

_SYSTEM_NAMES = ("__MACOSX", "@eaDir")


@dataclass
class FileTree:
    """The content of a directory, as sorted POSIX paths relative to it.

    Attributes:
        files: Regular files and broken links.
        hidden: Hidden and system files and directories, which are not entered.
        special: FIFOs, sockets and devices.
        errors: A message for each entry that cannot be listed safely.
    """

    files: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)
    special: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def walk_directory(root: Path) -> FileTree:
    """List everything below `root`, following each symbolic link to a directory once."""
    tree = FileTree()
    linked_directories: set[Path] = set()

    def visit_directory(prefix: str, real_paths: tuple[Path, ...]) -> None:
        try:
            entries = sorted(os.scandir(root / prefix), key=lambda entry: entry.name)
        except OSError as error:
            tree.errors.append(f"{root / prefix} cannot be listed: {error.strerror}.")
            return
        for entry in entries:
            name = entry.name
            if name.startswith(".") or name in _SYSTEM_NAMES:
                tree.hidden.append(prefix + name)
                continue
            try:
                is_file = entry.is_file()
            except OSError as error:
                tree.errors.append(f"{entry.path} cannot be read: {error.strerror}.")
                continue
            if is_file:
                tree.files.append(prefix + name)
            elif entry.is_dir():
                visit_subdirectory(entry, prefix, real_paths)
            elif not Path(entry.path).exists():  # A broken link is reported when it is decoded.
                tree.files.append(prefix + name)
            else:
                tree.special.append(prefix + name)
                if has_image_suffix(name):
                    tree.errors.append(f"{entry.path} is not a regular file. Remove it.")

    def visit_subdirectory(
        entry: os.DirEntry[str], prefix: str, real_paths: tuple[Path, ...]
    ) -> None:
        real_path = real_paths[-1] / entry.name
        if entry.is_symlink():
            real_path = real_path.resolve()
            is_cycle = any(path.is_relative_to(real_path) for path in real_paths)
            if is_cycle or real_path in linked_directories:
                reason = "contains the link" if is_cycle else "another link also points to"
                tree.errors.append(
                    f"{entry.path} is a symbolic link to {real_path}, which {reason}. Remove it."
                )
                return
            linked_directories.add(real_path)
        visit_directory(f"{prefix}{entry.name}/", (*real_paths, real_path))

    visit_directory("", (root.resolve(),))
    return tree


def format_ignored_files(root: Path, files_by_kind: Mapping[str, Collection[str]]) -> list[str]:
    """Return a notice that counts the ignored files of each kind, or none if there are none."""
    counts = [
        f"{kind}: {len(files)} ({format_truncated_list(files, 3)})"
        for kind, files in files_by_kind.items()
        if files
    ]
    return [f"Ignored in {root}, {'; '.join(counts)}."] if counts else []
