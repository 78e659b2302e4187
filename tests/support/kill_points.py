"""The states in which a killed job can leave its run directory."""

import os
import shutil
from pathlib import Path


def list_paths(directory):
    """Return every file and directory but the locks, with one name for all embedding shards."""
    paths = (path.relative_to(directory) for path in Path(directory).rglob("*"))
    return sorted(
        str(path.with_stem("shard") if "embeddings" in path.parent.parent.parts else path)
        for path in paths
        if "locks" not in path.parts
    )


def record_kill_points(monkeypatch, job):
    """Run `job`, and return a copy of the directory "run" from before each rename and removal.

    A copy is exactly what a kill at that point leaves, since no cleanup handler has run.
    """
    snapshots = []

    def intercept(function):
        def copy_then_call(*args, **kwargs):
            snapshots.append(Path(f"killed_{len(snapshots)}"))
            shutil.copytree("run", snapshots[-1])
            return function(*args, **kwargs)

        return copy_then_call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, intercept(getattr(os, name)))
        job()
    # Removing an empty or absent path often leaves the same state as the step before.
    return list({tuple(list_paths(path)): path for path in snapshots}.values())
