"""Label tables for tests that list images without decoding them."""

from pathlib import Path

from keras_ensemblekit import load_images


def touch_images(directory, stems):
    """Create empty JPEG files. Listing does not read pixels."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    for stem in stems:
        Path(directory, f"{stem}.jpg").touch()


def load_table(text, name="train.csv", **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return load_images(name, **options)


def load_columns(header, rows, name="train.csv", **options):
    """Load semicolon-separated columns, after adding an id column and its image files."""
    stems = [f"im{index}" for index in range(len(rows))]
    touch_images(".", stems)
    lines = [f"id;{header}", *(f"{stem};{row}" for stem, row in zip(stems, rows))]
    return load_table("\n".join(lines), name, **options)


def list_paths_and_labels(images):
    return [
        (record.path.resolve().relative_to(Path.cwd()).as_posix(), record.label)
        for record in images.records
    ]
