import os
from pathlib import Path

import pytest

from keras_ensemblekit import InputError
from keras_ensemblekit.utils import files


def test_failed_atomic_write_keeps_the_previous_file_and_leaves_no_other():
    path = Path("model.keras")
    path.write_text("previous")
    with pytest.raises(KeyboardInterrupt), files.atomic_write(path) as temporary_path:
        temporary_path.write_text("partial")
        assert files.is_temporary_file(temporary_path) and temporary_path.suffix == ".keras"
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in Path().iterdir()] == [(path.name, "previous")]


@pytest.mark.parametrize("name", ["model.keras", ".notes.tmp", "backup-0123abcd.tmp.csv"])
def test_user_file_is_not_a_temporary_file(name):
    assert not files.is_temporary_file(Path(name))


def test_output_below_a_file_is_rejected():
    Path("file").touch()
    with pytest.raises(InputError, match="file is not a directory"):
        files.check_output_path("file/run/model.keras", overwrite=False)


def test_read_only_output_is_rejected(monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root ignores permission bits.
    with pytest.raises(InputError, match="is read-only"):
        files.check_output_path("new/model.keras", overwrite=False)
