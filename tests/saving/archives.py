"""Helpers that edit saved `.keras` archives. This module does not import Keras."""

import json
import zipfile

# `lambda x: x / 255.0`, marshalled by each Python version and encoded as Keras encodes it.
SERIALIZED_LAMBDAS = {
    "3.10": (
        "YwEAAAAAAAAAAAAAAAEAAAACAAAAQwAAAHMIAAAAfABkARsAUwApAk5nAAAAAADgb0CpACkB2gF4"
        "cgAAAAByAAAAAPoIbW9kZWwucHnaCDxsYW1iZGE+AQAAAHMCAAAACAA="
    ),
    "3.11": (
        "YwEAAAAAAAAAAAAAAAIAAAADAAAA8wwAAACXAHwAZAF6CwAAUwApAk5nAAAAAADgb0CpACkB2gF4"
        "cwEAAAAg+ghtb2RlbC5wefoIPGxhbWJkYT5yBAAAAAEAAABzCgAAAIAAiCGIZYkpgADzAAAAAA=="
    ),
    "3.12": (
        "YwEAAAAAAAAAAAAAAAIAAAADAAAA8wwAAACXAHwAZAF6CwAAUwApAk5nAAAAAADgb0CpACkB2gF4"
        "cwEAAAAg+ghtb2RlbC5wedoIPGxhbWJkYT5yBAAAAAEAAABzCAAAAIAAiCGIZYop8wAAAAA="
    ),
    "3.13": (
        "YwEAAAAAAAAAAAAAAAIAAAADAAAA8wwAAACVAFUAUwEtCwAAJAApAk5nAAAAAADgb0CpACkB2gF4"
        "cwEAAAAg2ghtb2RlbC5wedoIPGxhbWJkYT5yBAAAAAEAAABzCAAAAIAAiCGIZYop8wAAAAA="
    ),
    "3.14": (
        "YwEAAAAAAAAAAAAAAAIAAAADAAAA8xQAAACAAFYAUgAsCwAAAAAAAAAAAAAjACkBZwAAAAAA4G9A"
        "qQApAdoBeHMBAAAAJtoIbW9kZWwucHnaCDxsYW1iZGE+cgQAAAABAAAAcwgAAACAAIghiGWOKfMA"
        "AAAA"
    ),
    "3.15": (
        "YwEAAAAAAAAAAAAAAAIAAAADAAAA8xYAAACAAAAAVQBRACoLAAAAAAAAAAAAACEAKQFnAAAAAADg"
        "b0CpACkB2gF4cwEAAAAm2ghtb2RlbC5wedoIPGxhbWJkYT5yBAAAAAEAAABzCAAAAIEAiCGIZY4p"
        "8wAAAAA="
    ),
}


def edit_entry(path, entry_name, edit):
    """Replace the content of one entry of the archive with `edit(content)`."""
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    entries[entry_name] = edit(entries[entry_name])
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content)


def edit_config(path, edit):
    """Call `edit` on the archive's config, which it modifies in place."""

    def edit_json(content):
        config = json.loads(content)
        edit(config)
        return json.dumps(config)

    edit_entry(path, "config.json", edit_json)
