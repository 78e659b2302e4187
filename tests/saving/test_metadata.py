"""The keys of `ensemblekit.json`, and its migration from earlier formats. No Keras is needed."""

import json
import zipfile
from pathlib import Path

import pytest

from keras_ensemblekit.data.images.decoding import Preparation
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.saving.metadata import (
    ImageInput,
    MemberWeight,
    ModelMetadata,
    read_metadata,
)
from keras_ensemblekit.scoring.outputs import OutputType
from keras_ensemblekit.scoring.postprocessing.confidence_threshold import ConfidenceThreshold
from keras_ensemblekit.tasks import Multiclass

FIXTURES = Path(__file__).parents[1] / "fixtures"
METADATA = ModelMetadata(
    output_type=OutputType.SOFTMAX,
    task=Multiclass(("a", "b")),
    image_inputs=(ImageInput((8, 12), Preparation()),),
    members=(MemberWeight("run", 1.0),),
    has_groups=True,
    postprocessors=(ConfidenceThreshold(0.9, 0.7, 0.5),),
    ood_threshold=2.5,
)
INFORMATIVE_KEYS = ("written_by", "python_version", "keras_version")


def write_and_read(config):
    with zipfile.ZipFile("m.keras", "w") as archive:
        archive.writestr("ensemblekit.json", json.dumps(config))
    return read_metadata(Path("m.keras"))


def test_format_3_keys_and_round_trip():
    config = METADATA.get_config()
    assert write_and_read(config).get_config() == config
    assert all(config.pop(key) for key in INFORMATIVE_KEYS)
    assert config == {
        "format_version": 3,
        "outputs": "softmax",
        "class_names": ["a", "b"],
        "task": METADATA.task.get_config(),
        "inputs": [{"size": [8, 12], "preparation": Preparation().get_config()}],
        "members": [{"name": "run", "weight": 1.0}],
        "training_index": "",
        "has_groups": True,
        "postprocessors": [METADATA.postprocessors[0].get_config()],
        "ood_threshold": 2.5,
    }


@pytest.mark.parametrize("path", ["format_1/ensemble.keras", "format_2/two_models/ensemble.keras"])
def test_earlier_formats_are_migrated(path):
    stored = json.loads(zipfile.ZipFile(FIXTURES / path).read("ensemblekit.json"))
    metadata = read_metadata(FIXTURES / path)
    assert metadata.class_names == stored["class_names"]
    assert [member.name for member in metadata.members] == [m["name"] for m in stored["members"]]
    assert len(metadata.training_index) > 0
    assert len(metadata.image_inputs) == len(stored.get("inputs", []))
    assert (metadata.postprocessors, metadata.ood_threshold) == ((), None)


def test_newer_format_is_rejected():
    with pytest.raises(InputError, match="format version 4"):
        write_and_read({**METADATA.get_config(), "format_version": 4})


@pytest.mark.parametrize("value", [7, "!", [[]], {"a": 1}])
def test_invalid_entries_are_rejected_or_change_nothing(value):
    config = METADATA.get_config()
    accepted_keys = set()
    for key in config:
        try:
            metadata = write_and_read({**config, key: value})
        except (ValueError, TypeError, KeyError, AttributeError):  # `load_model_file` names these.
            continue
        assert metadata.get_config() == config
        accepted_keys.add(key)
    assert accepted_keys <= {*INFORMATIVE_KEYS, "training_index"}  # Base64 ignores "!".
