"""`ExportedModel`: an ONNX or LiteRT file, as `predict` and `evaluate` use it."""

from pathlib import Path

import numpy as np

from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.data.image_set import ImageSet
from keras_ensemblekit.errors import InputError, get_first_line
from keras_ensemblekit.export.metadata import deserialize_export_metadata
from keras_ensemblekit.export.runtime import convert_pixels, load_runtime
from keras_ensemblekit.saving.metadata import FORMAT_VERSION
from keras_ensemblekit.scoring.caveats import Caveat, find_overlap_caveats
from keras_ensemblekit.utils.files import check_format_version
from keras_ensemblekit.utils.progress import show_progress

_BATCH_SIZE = 8


class ExportedModel:
    """An export of an image ensemble. It predicts as an `Ensemble` does, without Keras.

    Args:
        path: An `.onnx` or `.tflite` file that `build_ensemble` wrote.
    """

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise InputError(f"{path} does not exist.")
        self.path = path
        try:
            self._runtime = load_runtime(path)
            config = self._runtime.read_metadata()
            check_format_version(path, config.get("format_version", 0), FORMAT_VERSION)
            metadata = deserialize_export_metadata(config)
        except InputError:
            raise
        except Exception as error:  # Each runtime has exception types of its own.
            raise InputError(
                f"{path} is damaged, or is not an export of keras-ensemblekit, which records its "
                f"classes and preprocessing ({type(error).__name__}: {get_first_line(error)})."
            ) from error
        if not metadata.image_inputs:
            raise InputError(f"{path} does not take images. Use the model that it was built from.")
        assert metadata.task is not None
        self.task = metadata.task
        [self.image_input] = metadata.image_inputs
        self.postprocessors = metadata.postprocessors
        self.ood_threshold = metadata.ood_threshold
        self._has_groups = metadata.has_groups

    def compute_outputs(self, images: ImageSet, embeddings: bool = False) -> dict[str, np.ndarray]:
        """Compute the task's `values` for `images`, and `ood_score` if the file has one."""
        if embeddings:
            raise InputError(
                f"{self.path} does not output `embeddings`. Use the run or its .keras file."
            )
        pixels = images.pixels(*self.image_input)
        starts = range(0, len(pixels), _BATCH_SIZE)
        results = []
        with show_progress("Predicting", len(starts)) as advance:
            for start in starts:
                batch = pixels[start : start + _BATCH_SIZE]
                results.append(
                    self._runtime.run(convert_pixels(batch, self._runtime.channel_count))
                )
                advance()
        outputs = dict(zip(("values", "ood_score"), map(np.concatenate, zip(*results))))
        if not np.isfinite(outputs["values"]).all():
            raise InputError(f"{self.path} predicts NaN or infinity.")
        return outputs

    def find_overlap(self, examples: Examples) -> np.ndarray:
        """Return an all-false mask: an export does not record its training images."""
        return np.zeros(len(examples), bool)

    def list_overlap_caveats(self, examples: Examples, overlap_count: int) -> tuple[Caveat, ...]:
        """State that the overlap of `examples` with the training data cannot be checked."""
        return find_overlap_caveats(
            overlap_count=overlap_count,
            sample_count=len(examples),
            has_training_record=False,
            has_unchecked_groups=self._has_groups,
        )
