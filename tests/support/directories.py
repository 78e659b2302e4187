"""Snapshots of directories."""

from pathlib import Path


def read_public_files(directory):
    """Return the bytes of each file below `directory`, except in a run's private directory."""
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in paths
        if ".ensemblekit" not in path.parts
    }
