"""Measure the listing of a JPEG directory, and the memory for reading Parquet: sources.py.

To compare releases, run it with each on PYTHONPATH. The inputs are generated.
"""

import statistics
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import pyarrow.parquet
from timing import print_header, print_row, run_process

import keras_ensemblekit as ek

FILE_COUNT = 50_000
PARQUET_ROW_COUNTS = (2_000, 20_000)
READ_PARQUET = """
import sys, keras_ensemblekit as ek
print(sum(len(record.read_bytes()) for record in ek.load_images(sys.argv[1]).records))
"""


def measure_listing(directory):
    """Return the median CPU seconds for listing and labeling `FILE_COUNT` files."""
    for index in range(FILE_COUNT):
        path = directory / f"class_{index % 20}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    durations = []
    for _ in range(5):
        start = time.process_time()
        assert len(ek.load_images(directory).labels) == FILE_COUNT
        durations.append(time.process_time() - start)
    return statistics.median(durations)


def write_parquet(path, row_count):
    """Write distinct JPEG files of about 20 kB as one row group, the hardest case to stream."""
    pixels = np.random.default_rng(0).integers(256, size=(128, 128, 3), dtype="uint8")
    jpeg = cv2.imencode(".jpg", pixels)[1].tobytes()
    images = [{"bytes": jpeg + b"%d" % index, "path": f"{index}.jpg"} for index in range(row_count)]
    table = pyarrow.table({"image": images, "label": np.arange(row_count) % 5})
    pyarrow.parquet.write_table(table, path)


def main():
    with tempfile.TemporaryDirectory() as directory:
        print_header("Files", "CPU seconds")
        print_row(FILE_COUNT, f"{measure_listing(Path(directory, 'images')):.2f}")
        print_header("Parquet rows", "Images, MB", "Peak memory, MB")
        for row_count in PARQUET_ROW_COUNTS:
            path = Path(directory, f"{row_count}.parquet")
            write_parquet(path, row_count)
            result = run_process("-c", READ_PARQUET, path)
            print_row(row_count, f"{result.json / 1e6:.0f}", f"{result.megabytes:.0f}")


if __name__ == "__main__":
    main()
