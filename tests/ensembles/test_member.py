"""`Member` validates what is stated about a model. No Keras is needed."""

from pathlib import Path

import pytest

import keras_ensemblekit as ek


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("\ufeffred\r\ngreen \r\n\r\nblue", ["red", "green", "blue"]),
        ("0: red\n1: green\n2: blue\n", ["red", "green", "blue"]),
        ("1 euro\n2 euro\n", ["1 euro", "2 euro"]),
        ("0\n1\n", ["0", "1"]),
        ("cafe\u0301\nshark, white\n", ["caf\u00e9", "shark, white"]),
    ],
)
def test_class_names_from_a_file(content, expected):
    Path("labels.txt").write_bytes(content.encode())
    assert ek.Member("m.keras", class_names="labels.txt").class_name_list == expected


@pytest.mark.parametrize(
    "stated",
    [
        {"channel_order": "grb"},
        {"outputs": "probabilities"},
        {"input_range": (1, 0)},
        {"class_names": ["a", ""]},
        {"preprocessing": "tf", "input_range": (0, 1)},
    ],
)
def test_invalid_arguments_are_rejected_by_name(stated):
    with pytest.raises(ek.InputError, match=f"`{next(iter(stated))}` must be"):
        ek.Member("m.keras", **stated)
