"""The options that state what a model file does not record, and the set-up for loading models."""

import os
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from keras_ensemblekit.cli.command import PATH, combine_options, option
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.export.formats import is_export_path
from keras_ensemblekit.utils.process import import_keras

if TYPE_CHECKING:
    from keras_ensemblekit.ensembles.member import Member

_SECTION = "External models"

member_options = combine_options(
    option(
        "--class-names",
        type=(PATH, str),
        multiple=True,
        metavar="MODEL A,B,C",
        help="Class names of a model in output order, or a file with one on each line.",
        section=_SECTION,
    ),
    option(
        "--input-range",
        type=(PATH, float, float),
        multiple=True,
        metavar="MODEL LOW HIGH",
        help="Pixel range that a model was trained on, such as 0 1. Default: detected.",
        section=_SECTION,
    ),
    option(
        "--preprocessing",
        type=(PATH, str),
        multiple=True,
        metavar="MODEL MODE",
        help="Instead of a range, the mode of Keras's preprocess_input: caffe, torch or tf.",
        section=_SECTION,
    ),
    option(
        "--channel-order",
        type=(PATH, str),
        multiple=True,
        metavar="MODEL rgb|bgr",
        help="Order in which its training images were read; cv2.imread gives bgr. "
        "Default: detected from labels, else rgb.",
        section=_SECTION,
    ),
    option(
        "--outputs",
        type=(PATH, str),
        multiple=True,
        metavar="MODEL TYPE",
        help="Output type of a model: logits, sigmoid_logits or regression. Default: inferred.",
        section=_SECTION,
    ),
    option(
        "--import",
        "modules",
        multiple=True,
        metavar="MODULE",
        help="Module or .py file that defines custom layers.",
        section=_SECTION,
    ),
    option(
        "--no-safe-mode",
        "safe_mode",
        flag_value=False,
        default=True,
        help="Trust the model files, and let them run the code of their Lambda layers.",
        section=_SECTION,
    ),
)


def create_members(
    paths: Sequence[Path],
    *,
    class_names: Sequence[tuple[Path, str]],
    outputs: Sequence[tuple[Path, str]],
    preprocessing: Sequence[tuple[Path, str]],
    channel_order: Sequence[tuple[Path, str]],
    input_range: Sequence[tuple[Path, float, float]],
    safe_mode: bool,
) -> list["Member"]:
    """Create a `Member` for each of `paths` from the values of `member_options`, without Keras."""
    from keras_ensemblekit.ensembles.member import Member

    for path, *_ in (*class_names, *outputs, *preprocessing, *channel_order, *input_range):
        if path not in paths:
            raise InputError(f"{path} is not one of the models given.")
    names_by_path = {path: _parse_class_names(text) for path, text in class_names}
    range_by_path = {path: (low, high) for path, low, high in input_range}
    return [
        Member(
            path,
            outputs=dict(outputs).get(path),
            input_range=range_by_path.get(path),
            preprocessing=dict(preprocessing).get(path),
            channel_order=dict(channel_order).get(path),
            class_names=names_by_path.get(path),
            safe_mode=safe_mode,
        )
        for path in paths
    ]


def check_report_path(report: Path, model_paths: Sequence[Path]) -> None:
    """Raise an `InputError` if writing `report` would replace one of the models."""
    for path in model_paths:
        if report.expanduser().resolve() == path.expanduser().resolve():
            raise InputError(f"`report` would replace the model {path}. Choose another path.")


@contextmanager
def keras_scope(paths: Sequence[Path], modules: Sequence[str], device: str) -> Generator[None]:
    """Check the models at `paths`, then import Keras and `modules`, and select `device`."""
    from keras_ensemblekit.runs.run import Run, is_run_directory
    from keras_ensemblekit.saving.file_checks import check_model_file

    for path in paths:
        if is_run_directory(path):
            Run(path).check_finished()
        else:
            check_model_file(path)
    import_keras()
    from keras_ensemblekit.distribution import strategy_scope
    from keras_ensemblekit.models.user_code import import_objects

    for module in modules:
        import_objects(module)
    with strategy_scope(device):
        yield


@contextmanager
def inference_scope(paths: Sequence[Path], modules: Sequence[str], device: str) -> Generator[None]:
    """Enter `keras_scope`, unless all `paths` are exports, which run without Keras."""
    if keras_paths := [path for path in paths if not is_export_path(path)]:
        with keras_scope(keras_paths, modules, device):
            yield
    elif device in ("auto", "cpu"):
        yield
    else:
        raise InputError(f'An export runs on the CPU. Omit `device="{device}"`.')


def _parse_class_names(text: str) -> list[str]:
    from keras_ensemblekit.data.sources.class_names import read_class_names
    from keras_ensemblekit.data.sources.records import normalize_unicode

    if os.path.isfile(text):  # noqa: PTH113 (`Path` raises for a list longer than a file name.)
        return read_class_names(Path(text))
    if "," not in text and Path(text).suffix:
        raise InputError(f"{text} does not exist.")
    return [normalize_unicode(name.strip()) for name in text.split(",")]
