"""Peak additional memory in batches, with the output, on Linux: augmentation_memory.py RECIPE."""

import re
import sys
from functools import partial
from pathlib import Path

import augmentation_peers as peers
from real_data import load_flowers
from timing import print_row


def read_status_bytes(name):
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure_peak_bytes(function):
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = read_status_bytes("VmRSS")
    function()
    return read_status_bytes("VmHWM") - before


recipe, images = sys.argv[1], load_flowers(331, limit=256)[0]
layer = peers.create_layer(recipe)
peers.compile_layers([layer], images[:2])()  # Starts the compiler.
host = measure_peak_bytes(partial(layer.transform, images)) / images.nbytes
graph = measure_peak_bytes(peers.compile_layers([layer], images)) / (4 * images.nbytes)
print_row(recipe, f"host {host:.1f}", f"graph {graph:.1f}")
